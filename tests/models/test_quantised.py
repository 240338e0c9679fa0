"""4-bit bases, against the same weights dequantised under plain PEFT."""

import json
import shutil

import peft
import pytest
import torch
import transformers
import yaml
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

import hftrain
import hftrain.hooks
from hftrain.build import build_trainer, plan_job
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.saved import SavedModel
from tests import reference, tiny
from tests.evaluation import parts
from tests.methods import cases

bitsandbytes = pytest.importorskip("bitsandbytes")
EXAMPLES = reference.random_examples(3, count=4, prefix=20)


def in_4_bits(folder, used=False):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    if used:
        with torch.no_grad():
            model(torch.tensor([[3, 4]]))
    return model


def dequantised(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, layer in in_4_bits(folder).named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            model.get_submodule(name).weight.data = weight.cpu()
    return model


def with_lora(model):
    settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, settings)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), hidden_size=64, initializer_range=0.1)


@pytest.fixture(scope="module")
def prequantised(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prequantised")
    in_4_bits(base).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


class CompareGradients(transformers.TrainerCallback):
    def __init__(self, plain):
        self.plain, self.errors = plain, []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.plain.load_state_dict(trained, strict=False)
        self.plain.zero_grad()
        reference.step_loss(self.plain, EXAMPLES).backward()
        expected = torch.cat([self.plain.get_parameter(name).grad.flatten() for name in trained])
        found = torch.cat([weight.grad.flatten().cpu() for weight in trained.values()])
        self.errors.append(((found - expected).norm() / expected.norm()).item())

    def on_evaluate(self, args, state, control, model, **kwargs):
        model.generate(input_ids=torch.tensor([[3, 4]], device=args.device), max_new_tokens=2)


@pytest.mark.parametrize("start", ["qlora", "prequantised", "continued", "own, already used"])
def test_gradients_are_those_of_the_dequantised_model_before_and_after_an_evaluation(
    start, base, prequantised, basic, tmp_path
):
    with_lora(transformers.AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "adapter")
    own = ["model._target_=tests.models.test_quantised.in_4_bits", f"+model.folder={base}", "+model.used=true"]
    tokenizer = ["tokenizer._target_=tests.tiny.make_tokenizer"]
    model = {
        "qlora": [f"model.name={base}", "peft=qlora"],
        "prequantised": [f"model.name={prequantised}", "peft=lora"],
        "continued": [f"model.name={tmp_path / 'adapter'}", "peft=qlora"],
        "own, already used": ["model.name=null", *own, *tokenizer, "peft=lora"],
    }[start]
    data = tiny.write_jsonl(tmp_path / "ids.jsonl", EXAMPLES)
    steps = ["args.max_steps=2", "args.eval_steps=1", "args.max_grad_norm=0", "args.learning_rate=1e-2"]
    words = [*basic, *model, *steps, f"data.train={data}", f"data.eval={data}", "model.dtype=float32"]
    trainer = build_trainer(plan_job(load_config(words)))
    trainer.add_callback(compare := CompareGradients(with_lora(dequantised(base))))
    trainer.train()
    tolerance = 0.03 if "used" in start else 1e-4  # Repacking has rounded its scales to 16 bits.
    assert compare.errors == pytest.approx([0, 0], abs=tolerance)


IDS = torch.tensor([[1, 40, 41, 300, 2]])


def train(folder, model, chats, *overrides):
    steps = ["train_batch_size=4", "args.max_steps=2", "args.learning_rate=1e-2", "args.use_cpu=true"]
    hftrain.train([f"model.name={model}", f"data.train={chats}", f"output_dir={folder}", *steps, *overrides])
    return folder


def as_trained(base, run):
    return peft.PeftModel.from_pretrained(dequantised(base), run / "final")


@pytest.fixture(scope="module")
def qlora_run(base, chats, tmp_path_factory):
    return train(tmp_path_factory.mktemp("qlora") / "run", base, chats, "peft=qlora", "args.learning_rate=1e-4")


@pytest.fixture
def _default_device_is_not_the_cpu(monkeypatch):
    """transformers puts 4-bit weights on a GPU unless it is told otherwise. The meta device stands in for one."""
    monkeypatch.setattr(Bnb4BitHfQuantizer, "update_device_map", lambda self, given: given or {"": "meta"})


def test_a_run_on_a_prequantised_base_is_checked_scored_merged_and_trained_further(
    base, prequantised, chats, tmp_path, request, capsys
):
    plain, tokenizer = dequantised(base), tiny.make_tokenizer()
    loss_before = parts.plain_eval_loss(plain, tokenizer, parts.read_chats(chats))
    request.getfixturevalue("_default_device_is_not_the_cpu")
    run = train(tmp_path / "run", prequantised, chats, "peft=lora")
    plain = peft.PeftModel.from_pretrained(plain, run / "final")

    main(["evaluate", str(run), f"data.eval={chats}", "evaluation.samples=0", "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["base"]["eval_loss"] == pytest.approx(loss_before, abs=1e-4)
    assert scores["eval_loss"] == pytest.approx(
        parts.plain_eval_loss(plain, tokenizer, parts.read_chats(chats)), abs=1e-4
    )

    main(["export", str(run), str(tmp_path / "merged")])
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    further = train(tmp_path / "full", run, chats, "args.learning_rate=0")
    for folder in (tmp_path / "merged", further / "final"):
        torch.testing.assert_close(parts.load(folder)[0](IDS).logits, plain(IDS).logits, atol=1e-4, rtol=0)


def test_prequantised_weights_cannot_be_tuned_in_full(prequantised, chats, tmp_path):
    with pytest.raises(hftrain.UserError, match="cannot be trained"):
        train(tmp_path / "run", prequantised, chats)


@pytest.mark.parametrize(("start", "adapter"), [("base", "qlora"), ("prequantised", "lora")])
@pytest.mark.parametrize("new", ["head", "tokens"])
@pytest.mark.slow_after(1)
def test_a_new_head_or_new_tokens_on_4_bits_reload_as_they_were_trained(start, adapter, new, chats, tmp_path, request):
    data, setting = chats, "model.new_tokens=['<tool>']"
    if new == "head":
        data, setting = tiny.write_jsonl(tmp_path / "rows.jsonl", cases.rows("classify", 8)), "method=classify"
    run = train(tmp_path / "run", request.getfixturevalue(start), data, f"peft={adapter}", setting, f"data.eval={data}")
    trained = json.loads((run / "run.json").read_text())["metrics"]["eval_loss"]
    assert hftrain.evaluate(run, ["evaluation.samples=0"])["eval_loss"] == pytest.approx(trained, abs=1e-4)
    main(["export", str(run), str(tmp_path / "merged")])
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    auto = transformers.AutoModelForSequenceClassification if new == "head" else transformers.AutoModelForCausalLM
    by_transformers = auto.from_pretrained(run / "final").train()  # In eval mode, it may round to 16 bits.
    expected = auto.from_pretrained(tmp_path / "merged")(IDS).logits
    torch.testing.assert_close(by_transformers(IDS).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("command", ["chat", "predict"])
def test_commands_answer_with_the_4_bit_base(command, qlora_run, base, chats, tmp_path):
    asked = parts.read_chats(chats)[:6]
    rows = tiny.write_jsonl(tmp_path / "in.jsonl", [{"messages": chat[:-1]} for chat in asked])
    main([command, str(qlora_run), f"--input={rows}", f"--output={tmp_path / 'out.jsonl'}", "--max-new-tokens=6"])
    found = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().split("\n")[:-1]]
    expected, unquantised = (
        [parts.plain_reply(model, tiny.make_tokenizer(), chat[:-1], 6) for chat in asked]
        for model in (as_trained(base, qlora_run), peft.AutoPeftModelForCausalLM.from_pretrained(qlora_run / "final"))
    )
    assert [row["reply" if command == "chat" else "prediction"] for row in found] == expected != unquantised


def test_an_adapter_without_its_run_still_gets_4_bits_unless_it_is_told_otherwise(qlora_run, base, tmp_path):
    alone = shutil.copytree(qlora_run / "final", tmp_path / "elsewhere" / "adapter")
    original = peft.AutoPeftModelForCausalLM.from_pretrained(alone)
    for name in (alone, qlora_run):
        for overrides, expected in (([], as_trained(base, qlora_run)), (["peft=lora"], original)):
            model = SavedModel.find(str(name), overrides).load(tiny.make_tokenizer(), "cpu")
            torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=0)


def test_the_harness_scores_the_4_bit_base(qlora_run, base, tmp_path):
    pytest.importorskip("lm_eval")
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": "what is"}])
    task = {"task": "one", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    task |= {"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": " cat"}
    (tmp_path / "one.yaml").write_text(yaml.safe_dump(task))
    config = yaml.safe_load((qlora_run / "config.yaml").read_text())
    result = hftrain.RunResult(tmp_path, model_dir=qlora_run / "final", config=config)
    hftrain.hooks.lm_eval(result, "one", str(tmp_path), bootstrap_iters=0)
    ids = torch.tensor([tiny.make_tokenizer()("what is cat")["input_ids"]])
    expected = -as_trained(base, qlora_run)(ids).logits[0, -2].log_softmax(-1)[ids[0, -1]]
    scored = json.loads((tmp_path / "lm_eval.json").read_text())["results"]["one"]
    assert scored["perplexity,none"] == pytest.approx(expected.exp().item(), rel=1e-3)
