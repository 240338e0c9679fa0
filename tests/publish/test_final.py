import json
import shutil
import textwrap

import peft
import pytest
import torch
import transformers
import yaml
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import hftrain
from hftrain.config.compose import load_config
from hftrain.config.schema import Config
from hftrain.errors import HftrainError
from hftrain.models.kinds import kind_of
from hftrain.models.saving import SaveModelSettings
from hftrain.publish.card import loading_hint
from hftrain.publish.model_files import replacing
from hftrain.publish.privacy import public_config
from tests import tiny
from tests.publish.cards import export_final, use

TOKEN = "hf_" + "a1B2" * 9


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def export(run, checkpoint="checkpoint-4", *overrides):
    export_final(run / checkpoint, run, load_config([str(run / "config.yaml"), *overrides]))


def test_final_holds_the_trained_model_and_nothing_else(full_run):
    final = full_run / "final"
    assert set(contents(final)) == {
        *("model.safetensors", "config.json", "generation_config.json", "README.md", "config.yaml", "loss.svg"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    loaded = use(final)
    for name, value in load_file(full_run / "checkpoint-4" / "model.safetensors").items():
        assert loaded["model"].state_dict()[name].equal(value)
    assert loaded["tokenizer"].chat_template == tiny.CHATML


@pytest.mark.parametrize("run", ["full_run", "lora_run"])
def test_nothing_private_is_exported(run, request, tmp_path_factory):
    run = request.getfixturevalue(run)
    hook = ["hooks.a._target_=hftrain.hooks.run_command", "hooks.a.command=notify private-host"]
    export(run, "checkpoint-4", f"args.run_name={TOKEN}", *hook)
    for name, data in contents(run / "final").items():
        assert TOKEN.encode() not in data and b"private-host" not in data, name
        # An adapter cannot be loaded without the path of a base model that is on this disk only.
        assert (str(tmp_path_factory.getbasetemp()).encode() in data) == (name == "adapter_config.json"), name
    assert not {"base_model", "datasets"} & ModelCard.load(run / "final" / "README.md").data.to_dict().keys()


@pytest.mark.parametrize(
    ("given", "published"),
    [
        ("/home/ann/data/a.jsonl", "a.jsonl"),
        ("~/models/base/", "base"),
        ("../gone/shard-*.parquet", "shard-*.parquet"),
        ("private/gone.csv", "gone.csv"),
        ("https://ann:secret@files.example/x/a.csv?sig=abc", "a.csv"),
        ("org/data-set", "org/data-set"),
        ("Answer yes/no.", "Answer yes/no."),
        ("/no_think", "/no_think"),
        ("</s>", "</s>"),
    ],
)
def test_paths_are_cut_and_other_text_is_kept(given, published):
    assert public_config({"data": {"train": [{"path": given}]}}) == {"data": {"train": [{"path": published}]}}


def test_the_published_config_repeats_the_run(full_run, tiny_llama, chats, tmp_path, monkeypatch):
    work = tmp_path / "elsewhere"
    shutil.copytree(tiny_llama, work / tiny_llama.name)
    shutil.copy(chats, work)
    shutil.copy(full_run / "final" / "config.yaml", work)
    monkeypatch.chdir(work)
    repeated = hftrain.train(["config.yaml"]).model_dir
    assert contents(repeated)["model.safetensors"] == contents(full_run / "final")["model.safetensors"]


def test_the_card_scores_the_step_that_was_exported(full_run):
    rows = [{"step": step, "eval_loss": loss, "eval_runtime": 9} for step, loss in [(0, 5.5), (2, 1.25), (4, 3.5)]]
    tiny.write_jsonl(full_run / "metrics.jsonl", rows)
    export(full_run, "checkpoint-2")
    card = (full_run / "final" / "README.md").read_text()
    assert "| Metric | Before | After |\n| --- | --- | --- |\n| loss | 5.5 | 1.25 |\n\n" in card


def test_users_text_stays_text_in_the_card(full_run):
    system = 'Say "hi" \\ ```\n```\n<script>{x}</script>\nname = "other"'
    config = load_config([str(full_run / "config.yaml")])
    config.data.system, config.data.train = system, "a|b <img src=x> *c*.csv"
    export_final(full_run / "checkpoint-4", full_run, config)
    card = (full_run / "final" / "README.md").read_text()

    from markdown_it import MarkdownIt

    markdown = MarkdownIt().enable("table")
    html = markdown.render(ModelCard(card).text)
    assert "<script" not in html and "<td>a|b &lt;img src=x&gt; *c*.csv</td>" in html
    blocks = {token.info: token.content for token in markdown.parse(card) if token.type == "fence"}
    assert yaml.safe_load(blocks["yaml"])["data"]["system"] == system
    variables = {}
    exec(blocks["python"].replace('name = "."', f"name = {str(full_run / 'final')!r}"), variables)
    assert variables["messages"][0] == {"role": "system", "content": system}


def test_the_loading_hint_runs_from_anywhere(lora_run):
    variables = {}
    exec(textwrap.dedent(loading_hint(lora_run / "final")), variables)
    assert isinstance(variables["model"], peft.PeftModel)


@pytest.mark.parametrize("run", ["full_run", "lora_run"])
@pytest.mark.parametrize("damage", ["missing", "nan", "empty", "truncated", "absent"])
@pytest.mark.slow_after(2)
def test_a_bad_checkpoint_leaves_the_earlier_export(run, damage, request):
    run = request.getfixturevalue(run)
    before = contents(run / "final")
    [file] = (run / "checkpoint-2").glob("*model.safetensors")
    weights = {name: value.clone() for name, value in load_file(file).items()}
    name = max(weights)
    if damage == "missing":
        del weights[name]
    else:
        weights[name] = {"nan": weights[name] * torch.nan, "empty": torch.empty(0)}.get(damage, weights[name])
    save_file(weights, file, {"format": "pt"})
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:-9])
    if damage == "absent":
        file.unlink()
    with pytest.raises(HftrainError, match="checkpoint-2 failed its check"):
        export(run, "checkpoint-2")
    assert contents(run / "final") == before
    assert not list(run.glob(".final*"))


def test_a_kill_between_the_renames_loses_nothing(full_run):
    before = contents(full_run / "final")
    (full_run / "final").rename(full_run / ".final.old")
    (full_run / ".final.partial").mkdir()
    with pytest.raises(OSError, match="disk full"), replacing(full_run / "final"):
        raise OSError("disk full")
    assert contents(full_run / "final") == before


def test_a_continued_run_exports_its_new_weights(full_run):
    hftrain.train([str(full_run / "config.yaml"), f"output_dir={full_run}", "args.max_steps=6"])
    final = contents(full_run / "final")
    assert final["model.safetensors"] == contents(full_run / "checkpoint-6")["model.safetensors"]
    assert b"| Steps | 6 |" in final["README.md"]


def test_averaged_weights_are_the_ones_exported(full_run):
    (full_run / "checkpoint-4" / "ema").mkdir()
    averaged = shutil.copy(full_run / "checkpoint-2" / "model.safetensors", full_run / "checkpoint-4" / "ema")
    export(full_run)
    with open(averaged, "rb") as file:
        assert contents(full_run / "final")["model.safetensors"] == file.read()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow_after(1)
def test_an_adapter_with_a_new_stop_token_stops_in_the_cards_snippet(tmp_path, tied, capsys):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=tied, initializer_range=0.3)
    (tmp_path / "template.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<|done|>"))
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": "Hello!", "completion": "red"}] * 2)
    result = hftrain.train(
        [
            *(f"model.name={base}", f"data.train={data}", f"output_dir={tmp_path / 'run'}", "peft=lora"),
            *(f"model.chat_template={tmp_path / 'template.jinja'}", "model.new_tokens=['<|done|>']"),
            *("train_batch_size=2", "args.max_steps=70", "args.learning_rate=1e-2"),
        ]
    )
    capsys.readouterr()
    used = use(result.model_dir)
    assert capsys.readouterr().out == "red\n"
    assert used["output"][0, -1] == used["tokenizer"].convert_tokens_to_ids("<|done|>")


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(
    ("kind", "labels"),
    [("masked_lm", None), ("sequence_classification", ["a", "b", "c"]), ("sequence_classification", ["score"])],
)
def test_other_kinds_of_model_load_from_their_card(kind, labels, adapter, tmp_path, capsys):
    base, run = tmp_path / "base", tmp_path / "run"
    tokenizer = tiny.make_tokenizer()
    tokenizer.mask_token = "<|im_start|>"
    tiny.make_model("bert", transformers.AutoModelForMaskedLM).save_pretrained(base)
    if labels:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(labels)))
    else:
        model = transformers.AutoModelForMaskedLM.from_pretrained(base)
    if adapter:
        head = {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]} if labels else {}
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **head))
    model.save_pretrained(run / "checkpoint-1")
    tokenizer.save_pretrained(run / "checkpoint-1")
    args = transformers.TrainingArguments(str(run), use_cpu=True)
    SaveModelSettings(Config(model={"name": str(base)}).model, kind_of(kind)).on_save(
        args, transformers.TrainerState(global_step=1), None, model=model
    )
    (run / "run.json").write_text(json.dumps({"format_version": 1}))

    export_final(run / "checkpoint-1", run, Config(method={"model": kind}, model={"name": str(base)}))

    capsys.readouterr()
    loaded = use(run / "final")["model"]
    printed = capsys.readouterr().out.strip()
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(loaded(input_ids=ids).logits, model.eval()(input_ids=ids).logits)
    if labels:
        assert printed in labels if len(labels) > 1 else abs(float(printed)) < 10


def test_an_adapter_that_leaves_out_a_new_layer_is_refused(tmp_path):
    tiny.make_model("bert", transformers.AutoModelForMaskedLM).save_pretrained(tmp_path / "base")  # It has no pooler.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "checkpoint-1")
    with pytest.raises(HftrainError, match="random at each load"):
        export_final(tmp_path / "checkpoint-1", tmp_path, Config(method={"model": "sequence_classification"}))


class Line(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x)[:, 0] - labels).pow(2).mean()}


def points():
    return [{"x": torch.tensor([float(i), 1.0]), "labels": torch.tensor(2.0 * i)} for i in range(8)]


def test_a_plain_module_loads_from_its_card(tmp_path):
    result = hftrain.train(
        [
            *(f"model._target_={__name__}.Line", "model.width=2", f"dataset._target_={__name__}.points"),
            *(
                "trainer._target_=transformers.Trainer",
                f"output_dir={tmp_path}",
                "train_batch_size=4",
                "args.max_steps=2",
            ),
        ]
    )
    assert set(contents(result.model_dir)) == {"model.safetensors", "README.md", "config.yaml", "loss.svg"}
    trained = load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    assert use(result.model_dir)["model"].layer.weight.equal(trained["layer.weight"])
