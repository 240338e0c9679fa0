"""No file holds a credential, every file holds the text, and no run takes a mark for a value."""

import ast
import os
import random
import string
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

import hftrain
from hftrain.cli.main import main
from hftrain.cluster.handover import Handover
from hftrain.config.compose import load_config, to_yaml
from hftrain.publish.card import read_snippet
from hftrain.publish.privacy import public_config
from hftrain.runs.changes import settings_of
from hftrain.runs.folder import read_config
from hftrain.runs.secrets import redact
from tests import tiny
from tests.processes import hftrain_cli
from tests.runs.helpers import hook

TOKEN = "hf_" + "a1B2" * 9
PROSE = [
    *("See https://h.test/help?key=billing&token=abc", "/no_think/ Be brief and/or kind", "Bearer responsibilities"),
    *("Log in as https://ann:pass@h.test", "Write <redacted> for names", "Use ?sig=<redacted>", "~/notes and ../x"),
    *("/think/", "Save it as out/result.json", "password=swordfish", "Größe: 100% #1", "load_model(model, x)"),
]
PARAMETERS = ["auth", "jwt", "token", "sig", "X-Amz-Signature", "apiKey", "code", "key", "t", "access", "session_id"]


def plant(rng, host):
    """Settings with a marker in each place where a credential can be, and with prose in each place for text."""
    markers = []

    def marker():
        markers.append("".join(rng.choices(string.ascii_letters, k=13)) + str(rng.randrange(10)))
        return markers[-1]

    def url(name):
        query = "&".join(f"{parameter}={marker()}" for parameter in rng.sample(PARAMETERS, 3))
        return f"http://{marker()}:{marker()}@{host}/{name}?{query}&{marker()}#{marker()}"

    def prose(choices=PROSE):
        return " ".join(rng.sample(choices, rng.randint(1, 3)))

    def arguments():
        named = {rng.choice(["api_key", "password", "judge_token"]): marker(), "headers": {"X-Api-Key": marker()}}
        text = prose([line for line in PROSE if "https://" not in line])
        return named | {"url": url("x"), "message": f"Get http://{host}/x?sig={marker()} now", "text": text}

    settings = {
        "model": {"new_tokens": [rng.choice(PROSE)], "chat_template": f"{{# {prose()} #}}{tiny.CHATML}"},
        "data": {"train": [{"path": url("a.jsonl"), "system": prose()}], "eval": url("a.jsonl"), "system": prose()},
        "args": {"run_name": url("x"), "report_to": "tensorboard"},
        "hooks": {
            "own": {"_target_": "builtins.dict", **arguments()},
            "shell": {"_target_": "hftrain.hooks.run_command", "command": f"true '{url('x')}' --password {marker()}"},
        },
        "callbacks": {"own": {"_target_": "tests.secrets.test_stored.callback", **arguments()}},
        "slurm": {"setup": [f"export MY_API_KEY={marker()}", "true 'https://h.test/?token=$MY_API_KEY'"]},
    }
    return settings, markers


def callback(**arguments):
    return tiny.transformers.TrainerCallback()


def texts(values):
    data, model = values["data"], values["model"]
    own = [data["train"][0]["system"], values["callbacks"]["own"]["text"]]
    return [*own, data["system"], model["new_tokens"], model["chat_template"]]


def everything_in(folder):
    """Each name and each file's content, unpacked."""
    parts = []
    for path in Path(folder).rglob("*"):
        parts.append(str(path).encode())
        if path.is_file() and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                parts += map(archive.read, archive.namelist())
        elif path.is_file():
            parts.append(path.read_bytes())
    return b"\n".join(parts).decode(errors="replace")


def write_job(settings, folder):
    (path := folder / "job.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("seed", range(12))
def test_stored_settings_lose_every_marker_and_no_text(seed, tmp_path, monkeypatch):
    settings, markers = plant(random.Random(seed), "h.test")
    settings["model"]["name"] = "org/model"
    config = load_config([write_job(settings, tmp_path)])
    values, handover = config.to_dict(), Handover(config)
    files = [to_yaml(redact(values)), to_yaml(public_config(values)), handover.config_file(values)]
    stored = "\n".join([*files, str(settings_of(config, "")), *map(handover.shell_line, config.slurm.setup)])
    assert [marker for marker in markers if marker in stored] == []
    for name, value in handover.environment.items():
        monkeypatch.setenv(name, value)
    for file in files:
        Path("stored.yaml").write_text(file, encoding="utf-8")
        assert texts(load_config(["stored.yaml"]).to_dict()) == texts(settings)
    assert load_config(["stored.yaml"]) == config


def test_no_file_of_a_job_or_an_export_holds_a_marker(serve, basic, tmp_path_factory, capsys):
    rows = "".join(f'{{"prompt": "{word}", "completion": "yes"}}\n' for word in tiny.WORDS[:4])
    settings, markers = plant(random.Random(0), serve({"a.jsonl": rows.encode()}).host)
    job = write_job(settings, tmp_path_factory.mktemp("own-files"))
    words = [word for word in basic if not word.startswith("data.train")]
    said = hftrain_cli("submit", "--local", job, *words, "args.max_steps=1", "evaluation.samples=1").stderr
    main(["evaluate", "run", f"data.eval={settings['data']['eval']}", "--no-base"])
    main(["report", "run"])
    main(["export", "run", "exported"])
    main(["submit", "--print", job, *words])
    written = everything_in(".") + said + "".join(capsys.readouterr())
    assert "training_args.bin" in written and "tfevents" in written and "/downloads/" in written
    assert [marker for marker in markers if marker in written] == []
    for folder in ("run", "run/final", "exported"):
        assert texts(read_config(folder)) == texts(settings)
    snippet = ast.parse(read_snippet(Path("exported"), "exported"))
    assert settings["data"]["system"] in [node.value for node in ast.walk(snippet) if isinstance(node, ast.Constant)]

    with pytest.raises(hftrain.UserError, match=r"data\.train=VALUE data\.eval=VALUE .*hooks\.own\.url=VALUE"):
        hftrain.train(["run/config.yaml"])
    for command in (
        ["evaluate", "run"],
        ["submit", "--print", "run/config.yaml"],
        ["-m", "run/config.yaml", "seed=1,2"],
    ):
        with pytest.raises(SystemExit, match="2"):
            main(command)
        assert "data.eval=" in capsys.readouterr().err


def test_sbatch_gets_the_credentials_only_in_its_environment(basic, tmp_path_factory, monkeypatch, capsys):
    own = tmp_path_factory.mktemp("bin")
    (own / "sbatch").write_text(f"#!/bin/sh\nenv > {own}/environment\necho Submitted batch job 7\n")
    (own / "sbatch").chmod(0o755)
    (own / "srun").symlink_to(own / "sbatch")
    monkeypatch.setenv("PATH", str(own) + os.pathsep + os.environ["PATH"])
    words = ["submit", *basic, "data.train=https://ann:hunter2@h.test/a.csv", "slurm.setup=['export HF_TOKEN=hunter3']"]
    main(words)
    assert "hunter" not in everything_in("run") + str(os.environ)
    assert all(secret in (own / "environment").read_text() for secret in ("ann:hunter2@", "HF_TOKEN=hunter3"))
    with pytest.raises(SystemExit, match="2"):
        main([*words, "slurm.options.export=NONE"])
    assert "Add ALL" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("word", "named"),
    [
        (f"data.system=Use {TOKEN}", "data.system holds a Hugging Face token"),
        (f"model.new_tokens=[{TOKEN}]", "model.new_tokens holds a Hugging Face token"),
        ("data.columns.prompt={q} ${oc.env:MY_SECRET}", "environment variable MY_SECRET"),
        ("model.config.api_key=open-sesame", "model.config.api_key holds a credential"),
    ],
)
def test_a_secret_in_trained_text_is_refused(basic, word, named, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "open-sesame-12345")
    with pytest.raises(hftrain.UserError, match=named) as caught:
        hftrain.train([*basic, word])
    assert TOKEN not in str(caught.value) and "sesame" not in str(caught.value) and not os.listdir()


def test_a_secret_that_is_given_again_reaches_its_hook(basic):
    words = [*basic, "args.max_steps=1", "save_final_model=false"]
    hftrain.train([*words, *hook("a", path="note", text=f"with {TOKEN}")])
    with pytest.raises(hftrain.UserError, match=r"hooks\.a\.text=VALUE"):
        hftrain.train(["run/config.yaml", "args.max_steps=2"])
    hftrain.train(["run/config.yaml", "args.max_steps=2", f"hooks.a.text=with {TOKEN}"])
    assert Path("note").read_text() == f"with {TOKEN}\n" * 2 and TOKEN not in everything_in("run")


def test_a_traceback_shows_no_credential(capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    main(["--cfg", "model.name=m", "data.train=d", "hooks.a._target_=a.b", "hooks.a.password=hunter22"])
    sys.excepthook(ValueError, ValueError("hunter22 was refused"), None)
    assert capsys.readouterr().err == "ValueError: <redacted> was refused\n"


@pytest.mark.parametrize(
    ("arguments", "published"),
    [
        (
            {"token": "</answer>", "pattern": r"/\d+/", "prefix": "/no_think/", "sep": "/", "end": "..", "yes": "a/b"},
            {},
        ),
        ({"model": "/no_think/ Be brief and/or kind", "config": "/think/", "fmt": "yes/no.txt"}, {}),
        ({"model": "Say yes/no.txt", "config": "/tmp/ is full and/or gone", "student": "org/name"}, {}),
        (
            {"model": "/gone/ann/base", "config": "~/My Files/a", "x": "/gone/a.csv"},
            {"model": "base", "config": "a", "x": "a.csv"},
        ),
        ({"rows": "https://h.test/a.csv;token=abc"}, {"rows": "a.csv"}),
        ({"cache": "~/gone/cache", "vocab_file": "/gone/a/b"}, {"cache": "cache", "vocab_file": "b"}),
        ({"password": 123456, "auth": ["ann", "pw"]}, {"password": "<redacted>", "auth": ["<redacted>"] * 2}),
    ],
)
def test_an_arguments_role_decides_what_is_published(arguments, published):
    assert public_config({"trainer": arguments}) == {"trainer": arguments | published}
