"""`method=` changes the objective and nothing else."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import hftrain
from hftrain.commands import inspect
from hftrain.config.compose import load_config
from hftrain.config.groups import choices
from hftrain.config.paths import CONFIG_DIR
from hftrain.config.targets import locate
from hftrain.errors import UserError
from hftrain.runs.folder import read_metrics, read_state
from tests import tiny
from tests.methods import cases
from tests.processes import ROOT, free_port, hftrain_cli
from tests.tasks import tasks

SAMPLING = ("grpo", "rlt")


def test_the_list_is_complete():
    assert sorted({*cases.METHODS, *tasks.METHODS}) == choices("method")


@pytest.mark.parametrize("method", cases.METHODS)
@pytest.mark.slow_after(1)
def test_inspect_lora_stop_resume_export_card_and_hook(method, case, broken_and_whole, capsys):
    words = [*case(method), "peft=lora", "hooks.note._target_=tests.methods.cases.note_result", "args.max_steps=6"]
    inspect.main([*words, "--json"])
    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    for example, row in zip(shown, cases.rows(method, 12), strict=True):
        assert len(example["input_ids"]) == len(example["labels"])
        assert next(iter(row.values())) in example["text"]
        assert bool(example["trained"]) == (method not in ("classify", "reward", *SAMPLING))

    resumed, whole = broken_and_whole(words, step=4)  # In the second epoch.
    assert (resumed.model_dir / "adapter_config.json").is_file()
    trained = cases.weights(resumed.model_dir)
    assert any(tensor.any() for name, tensor in trained.items() if "lora_B" in name)
    torch.testing.assert_close(trained, cases.weights(whole.model_dir), rtol=0, atol=0)
    assert [row["step"] for row in read_metrics(resumed.output_dir) if "loss" in row] == [1, 2, 3, 4, 5, 6]
    assert f"- {method}\n" in (resumed.model_dir / "README.md").read_text()
    assert (resumed.output_dir / "hook.txt").read_text() == "final"

    again = cases.trainer_for(words, resumed.model_dir).evaluate()
    if method in SAMPLING:
        assert again["eval_kl"] > 1e-4  # The reference is not the loaded weights.
    else:
        assert again["eval_loss"] == pytest.approx(resumed.metrics["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("method", "measure", "gain"),
    [
        ("classify", "eval_accuracy", 0.25),
        ("contraclm", "eval_loss", -1),
        ("mlm_u", "eval_loss", -1),
        ("dpo", "eval_rewards/margins", 0.5),
        ("kto", "eval_rewards/margins", 0.5),
        ("reward", "eval_margin", 1),
        ("grpo", "eval_reward", 0.5),
        ("rlt", "eval_reward", 1),
    ],
)
@pytest.mark.slow_after(1)
def test_it_improves_its_own_measure(method, measure, gain, case, tmp_path):
    words = [*case(method), "args.max_steps=15", "args.eval_on_start=true", "args.eval_steps=15"]
    words += ["model.new_head=random"]
    if method in SAMPLING:
        words += ["args.beta=0", "args.lr_scheduler_type=constant", "args.num_generations_eval=16"]
    if method == "grpo":
        words += ["args.num_generations=16", "args.max_completion_length=1", "args.learning_rate=3e-2"]
    if method == "rlt":  # A teacher whose explanations surprise the student.
        words += [f"model.name={tiny.save_model(tmp_path / 'teacher', initializer_range=0.5)}", "train_batch_size=2"]
        words += [
            "args.num_generations=8",
            "args.num_generations_eval=8",
            "args.max_steps=8",
            "args.learning_rate=3e-2",
        ]
    result = hftrain.train(words)
    before, after = (row[measure] for row in read_metrics(result.output_dir) if measure in row)
    assert (after - before) / gain > 1


@pytest.mark.slow
def test_every_method_on_two_processes(case, tmp_path):
    # One example a pass on two ranks, beside whole steps on one.
    exact = ("classify", "contraclm", "mlm_u", "dpo", "reward")
    sgd = ["args.optim=sgd", "args.learning_rate=0.05", "args.max_grad_norm=0"]
    jobs = {method: [*case(method), *sgd] for method in cases.METHODS}
    jobs["contraclm-passes"] = [*jobs["contraclm"], "args.per_device_train_batch_size=1"]
    jobs["contraclm-idle-rank"] = [*jobs["contraclm"], "train_batch_size=11"]
    (tmp_path / "jobs.json").write_text(json.dumps([[*w, f"output_dir={tmp_path / name}"] for name, w in jobs.items()]))
    script = "import hftrain, json, sys\nfor words in json.load(open(sys.argv[1])): hftrain.train(words)"
    (tmp_path / "loop.py").write_text(script)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    launch += [f"--master_port={free_port()}", tmp_path / "loop.py", tmp_path / "jobs.json"]
    done = subprocess.run(launch, capture_output=True, text=True, cwd=ROOT, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]

    for name, words in jobs.items():
        state = read_state(tmp_path / name)
        assert (state["status"], state["world_size"], state["step"]) == ("finished", 2, 4), name
        if name.split("-")[0] in exact:
            whole = [word for word in words if "per_device" not in word]
            alone = hftrain.train([*whole, f"output_dir={tmp_path / f'{name}-alone'}"])
            on_two = cases.weights(tmp_path / name / "final")
            torch.testing.assert_close(on_two, cases.weights(alone.model_dir), rtol=0, atol=2e-5, msg=name)
            for key in ("loss", "eval_loss", "eval_macro_f1", "sequence_loss"):
                found = [
                    [row[key] for row in read_metrics(run) if key in row] for run in (tmp_path / name, alone.output_dir)
                ]
                assert found[0] == pytest.approx(found[1], abs=1e-4), (name, key)


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("classify", {"text": "red", "team": "x"}, "needs a text and a label. The columns are: text, team"),
        ("mlm_u", {"prompt": "red"}, "needs a text, or a prompt and a completion"),
        ("dpo", {"prompt": "red", "completion": "yes"}, "needs a prompt, a chosen and a rejected answer"),
        ("reward", {"text": "red"}, "needs a prompt, a chosen and a rejected answer"),
        ("kto", {"prompt": "red", "completion": "yes"}, "needs a prompt, a completion and a true or false label"),
        ("kto", {"prompt": "red", "completion": "yes", "label": "fine"}, "true or false .* not 'fine'"),
        ("grpo", {"input_ids": [5, 6]}, "needs a prompt"),
        ("rlt", {"question": "red"}, "needs a question and a solution"),
        ("rlt", {"question": "red", "solution": " "}, "the solution is empty"),
    ],
)
def test_wrong_columns_say_what_is_needed(method, row, message, case, tmp_path):
    data = tiny.write_jsonl(tmp_path / "wrong.jsonl", [row])
    with pytest.raises(UserError, match=f"wrong.jsonl, line 1: .*{message}"):
        hftrain.train([*case(method), f"data.train={data}", "data.eval=null"])


@pytest.mark.parametrize(
    ("method", "word", "message"),
    [
        ("mlm_u", "model.name={llama}", "needs a masked language model"),
        ("contraclm", "model.name={bert}", "needs a causal language model"),
        ("dpo", "model.name={bert}", "needs a causal language model"),
        ("contraclm", "trainer.temprature=1", "Did you mean trainer.temperature"),
        ("contraclm", "trainer.temperature=0", "trainer.temperature=0: .*greater than 0"),
        ("contraclm", "trainer.views=twice", "trainer.views='twice': .*two_passes"),
        ("mlm_u", "trainer.rate=15", "trainer.rate=15"),
        ("dpo", "args.truncation_mode=keep_end", "use data.overflow"),
        ("kto", "train_batch_size=1", "method=kto: .*batch size"),
        ("grpo", "trainer.rewards=null", "needs a reward"),
        ("grpo", "trainer.rewards.words.wieght=2", "trainer.rewards.words.wieght"),
        ("grpo", "trainer.rewards.words._target_=hftrain.methods.rewards.regex", "words.pattern is required"),
        ("grpo", "train_batch_size=16", "16 prompts, but the data has 12"),
        ("grpo", "args.max_completion_length=512", "the model's context is 512"),
        ("rlt", "trainer.student=null", "needs trainer.student"),
        ("rlt", "trainer.student={bert}", "another vocabulary"),
    ],
)
def test_wrong_settings_say_what_is_needed(method, word, message, case, tiny_llama, tiny_bert):
    with pytest.raises(UserError, match=message):
        hftrain.train([*case(method), word.format(llama=tiny_llama, bert=tiny_bert)])


def test_a_missing_trl_names_the_extra(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    for name in ("with_trl", "methods.dpo"):
        monkeypatch.delitem(sys.modules, f"hftrain.{name}", raising=False)
        monkeypatch.delattr(f"hftrain.{name}", raising=False)
    with pytest.raises(UserError, match=r"pip install '\.\[trl\]'"):
        hftrain.train(case("dpo"))


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (CONFIG_DIR / "recipe").glob("*.yaml")))
def test_a_recipe_composes_and_names_real_things(recipe):
    from hftrain.devices.arguments import training_arguments
    from hftrain.models.trainable import lora_options
    from hftrain.trainers import _bound

    config = load_config([f"recipe={recipe}", "model.name=org/model", "data.train=rows.jsonl"])
    training_arguments(config, splits_steps=False)
    lora_options(config.peft)
    _bound(config.trainer)
    rewards = config.trainer.options.get("rewards", {}).values()
    targets = [hook.target for hook in config.hooks.values()] + [reward["_target_"] for reward in rewards]
    for target in (config.method.encoder, config.trainer.target, *targets):
        assert callable(locate(target, recipe))


def test_a_method_that_was_written_for_the_first_release(case, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "methods" / "released_method", tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    words = [*case("classify"), "args.max_steps=1", "args.eval_on_start=false", "model.new_head=random"]
    plain = hftrain.train([*words, "data.shuffle=false", f"output_dir={tmp_path / 'plain'}"])
    runs = [
        hftrain.train(
            [*words[1:], "method=focal", "data.shuffle=false", f"trainer.gamma={gamma}", f"output_dir={gamma}"]
        )
        for gamma in (0, 2)
    ]
    expected, same, lower = (read_metrics(run.output_dir)[0]["loss"] for run in (plain, *runs))
    assert same == pytest.approx(expected, abs=1e-5)
    assert lower < expected / 2


def test_long_texts_fit_an_encoder_that_counts_positions_from_two(case, tmp_path):
    settings = {"auto_class": transformers.AutoModelForMaskedLM, "max_position_embeddings": 34, "pad_token_id": 1}
    roberta = tiny.save_model(tmp_path / "roberta", "roberta", **settings)
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": "red " * 60, "label": label} for label in "abab"])
    result = hftrain.train([*case("classify"), f"model.name={roberta}", f"data.train={data}", "data.eval=null"])
    assert read_state(result.output_dir)["data"]["longest"] == 32


@pytest.mark.slow
def test_a_moving_average_and_a_reference_model_under_zero3(case, tmp_path):
    pytest.importorskip("deepspeed")
    from scripts.kill_cases import ZERO3

    (tmp_path / "zero3.json").write_text(json.dumps(ZERO3))
    words = [*case("dpo"), "callbacks.ema._target_=hftrain.methods.ema.Ema", "args.learning_rate=1e-3"]
    hftrain_cli(*words, f"args.deepspeed={tmp_path / 'zero3.json'}", engine="ddp")
    alone = hftrain.train([*words, f"output_dir={tmp_path / 'alone'}"])
    assert read_state(tmp_path / "run")["metrics"]["eval_loss"] == pytest.approx(alone.metrics["eval_loss"], abs=1e-4)
    torch.testing.assert_close(cases.weights(tmp_path / "run/final"), cases.weights(alone.model_dir), rtol=0, atol=2e-4)


@pytest.mark.parametrize("defined_in", ["cfgs", "file"])
@pytest.mark.slow_after(1)
def test_a_users_method_keeps_a_name_that_hftrain_has_taken_since(defined_in, case, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "methods" / "released_method", tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = Path("cfgs/method/focal.yaml").read_text().replace("name: focal", "name: regress")
    Path("cfgs/method/regress.yaml" if defined_in == "cfgs" else "mine.yaml").write_text(text)
    words = ["method=regress" if defined_in == "cfgs" else "mine.yaml", *case("classify")[1:], "args.max_steps=1"]
    result = hftrain.train(words)
    assert result.config["trainer"] == {"_target_": "focal.FocalTrainer", "gamma": 2.0}
    assert hftrain.evaluate(result.output_dir)["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
    assert load_config(["method=tag", *words[1:]]).method.model == "token_classification"
