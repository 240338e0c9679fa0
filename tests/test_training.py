"""Whole runs in one process."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import hftrain
from hftrain.models.trainable import adapter_learning_rate
from tests import reference, tiny
from tests.processes import ROOT
from tests.tiny import load_trained


def logged(folder, key="loss"):
    return [row[key] for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) if key in row]


def masked_by_hand(tokenizer, row):
    prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer(row["messages"][-1]["content"] + "<|im_end|>")["input_ids"]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


@pytest.mark.parametrize(
    "how", ["packing.token_budget=32", "packing.enabled=false", "args.per_device_train_batch_size=1"]
)
@pytest.mark.slow_after(1)
def test_a_run_ends_at_the_weights_of_plain_pytorch(how, basic, tiny_llama, tmp_path):
    result = hftrain.train([*basic, how, "data.shuffle=false", "args.max_steps=7", "args.logging_steps=1"])
    examples = [masked_by_hand(tiny.make_tokenizer(), row) for row in tiny.chat_rows(22)]
    steps = [examples[start : start + 4] for start in (0, 4, 8, 12, 16, 20, 0)]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    assert logged(tmp_path / "run") == pytest.approx(reference.train(model, steps, 1e-3), abs=1e-5)
    reference.assert_saved_weights_equal(result.model_dir, model)


@pytest.mark.parametrize("adapter", ["lora", "qlora"])
@pytest.mark.slow_after(1)
def test_an_adapter_learns_and_loads_with_plain_peft(adapter, basic, chats, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model", hidden_size=64, intermediate_size=128, initializer_range=0.1)
    options = [f"model.name={model}", f"peft={adapter}", "peft.r=4", f"data.eval={chats}", "args.eval_on_start=true"]
    result = hftrain.train([*basic, *options, "args.max_steps=12", "args.learning_rate=1e-2"])
    losses = logged(tmp_path / "run", "eval_loss")
    assert losses[-1] < losses[0] - 1
    assert "packed rows" in capsys.readouterr().err
    reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(result.model_dir)
    examples = [masked_by_hand(tiny.make_tokenizer(), row) for row in tiny.chat_rows(22)]
    tolerance = 1e-4 if adapter == "lora" else 0.3
    assert reference.step_loss(reloaded, examples).item() == pytest.approx(losses[-1], abs=tolerance)


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_a_run_can_start_from_another_runs_adapter(adapter, basic, chats, tmp_path):
    first = hftrain.train([*basic, "peft=lora", f"data.eval={chats}"])
    options = [f"model.name={first.output_dir}", f"output_dir={tmp_path / 'next'}", f"peft={adapter}"]
    hftrain.train([*basic, *options, f"data.eval={chats}", "args.eval_on_start=true"])
    losses = logged(tmp_path / "next", "eval_loss")
    assert losses[0] == pytest.approx(first.metrics["eval_loss"], abs=1e-5) and losses[-1] < losses[0]


def test_an_adapter_remembers_the_changes_to_its_base_models_config(basic, tmp_path):
    rope = ["model.config.rope_parameters.rope_type=linear", "model.config.rope_parameters.factor=4.0"]
    first = hftrain.train([*basic, "peft=lora", *rope])
    second = hftrain.train([*basic, "peft=lora", f"model.name={first.output_dir}", f"output_dir={tmp_path / 'next'}"])
    expected = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    assert load_trained(second.model_dir).config.rope_parameters == expected


def test_an_adapters_default_learning_rate_follows_the_models_width(basic):
    rates = [adapter_learning_rate(transformers.LlamaConfig(hidden_size=width)) for width in (576, 2048, 4096, 8192)]
    assert rates == [1e-3, 4e-4, 2e-4, 2e-4]
    options = [*(word for word in basic if "learning_rate" not in word), "peft=lora"]
    for _ in range(2):  # The rerun must not take the filled-in rate for a change.
        result = hftrain.train(options)
    assert logged(result.output_dir, "learning_rate")[0] == result.config["args"]["learning_rate"] == 1e-3


def test_new_tokens_on_top_of_an_adapter_are_trained_or_refused(basic, tmp_path):
    first = hftrain.train([*basic, "peft=lora"])
    tokens = [f"<extra{number}>" for number in range(30)]
    options = [*basic, f"model.name={first.output_dir}", f"model.new_tokens={json.dumps(tokens)}"]
    with pytest.raises(hftrain.UserError, match="cannot learn new tokens"):
        hftrain.train([*options, "peft=lora", f"output_dir={tmp_path / 'adapter'}"])
    merged = hftrain.train([*options, f"output_dir={tmp_path / 'merged'}"])
    assert load_trained(merged.model_dir).config.vocab_size == len(tiny.make_tokenizer()) + 30


def test_trained_weights_stay_float32_under_mixed_precision(basic):
    result = hftrain.train([*basic, "peft=lora", "peft.modules_to_save=[lm_head]", "args.bf16=true"])
    saved = reference.load_file(result.model_dir / "adapter_model.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", ["none", "lora", "qlora"])
@pytest.mark.parametrize("how", ["args.fp16=true", "args.activation_checkpointing=true", "args.use_liger_kernel=true"])
def test_a_gpu_learns_on_the_fast_path(adapter, how, basic, chats, tmp_path, capsys):
    if "liger" in how:
        pytest.importorskip("liger_kernel")
    model = tiny.save_model(tmp_path / "model", hidden_size=64, intermediate_size=128, initializer_range=0.1)
    options = [f"model.name={model}", f"peft={adapter}", how, f"data.eval={chats}", "args.eval_on_start=true"]
    hftrain.train([*basic, *options, "args.max_steps=24", "args.learning_rate=1e-2"])
    losses = logged(tmp_path / "run", "eval_loss")
    assert losses[-1] < losses[0] - 1 and "packed rows" in capsys.readouterr().err


@pytest.mark.parametrize("trainer", ["hftrain.batching.trainer.StepTrainer", "transformers.Trainer"])
@pytest.mark.slow_after(1)
def test_the_example_with_a_plain_module_learns(trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/custom_model", tmp_path / "example"))
    result = hftrain.train(["waves.yaml", f"trainer._target_={trainer}", "args.label_names=[frequency]"])
    assert result.metrics["eval_loss"] < 0.02
    assert (result.model_dir / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["args.learning_rte=1"], "Did you mean args.learning_rate?"),
        (["args.max_steps=soon"], "args.max_steps='soon'"),
        (["args.lr_scheduler_type=cosin"], "cosine"),
        (["args.per_device_train_batch_size=3"], "train_batch_size=6"),
        (["args.per_device_train_batch_size=2", "args.gradient_accumulation_steps=4"], "train_batch_size=8"),
        (["args.eval_steps=2"], "needs eval data"),
        (["args.label_smoothing_factor=0.1"], "label_smoothing_factor"),
        (["peft=lora", "peft.lora_alfa=1"], "peft.lora_alpha"),
        (["peft=lora", "peft.target_modules=[nothing]"], "nothing"),
        (["data.max_length=4096"], "512"),
        (["model.config.attention_dropuot=0.1"], "attention_dropout"),
        (["model.dtype=float16"], "cannot be trained"),
        (["model.attn_implementation=flash_attention_3"], "Cannot load the model"),
        (["model.name=./nowhere"], "not a folder"),
        (["callbacks.a._target_=nowhere.Callback"], "callbacks.a._target_"),
    ],
)
def test_bad_settings_stop_the_run_before_it_trains(overrides, named, basic, tmp_path):
    with pytest.raises(hftrain.UserError) as caught:
        hftrain.train([*basic, *overrides])
    assert named in str(caught.value)
    assert not list(tmp_path.glob("run/checkpoint-*"))


def test_the_model_is_checked_against_the_data_and_the_method(basic, tmp_path):
    with pytest.raises(hftrain.UserError, match="only 200 embeddings"):
        hftrain.train([*basic, f"model.name={tiny.save_model(tmp_path / 'small', vocab_size=200)}"])
    bert = tiny.save_model(tmp_path / "bert", "bert", auto_class=transformers.AutoModelForMaskedLM)
    with pytest.raises(hftrain.UserError, match="needs a causal language model"):
        hftrain.train([*basic, f"model.name={bert}"])


def test_a_dry_run_reports_what_the_real_run_does_and_writes_nothing(basic, tmp_path):
    options = [*basic, "peft=lora", "args.max_steps=-1", "args.num_train_epochs=2"]
    planned = hftrain.train([*options, "dry_run=true"]).metrics
    assert not (tmp_path / "run").exists()
    hftrain.train(options)
    checkpoint = tmp_path / f"run/checkpoint-{planned['steps']}"
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    assert (state["max_steps"], state["num_input_tokens_seen"]) == (12, planned["tokens"])
    adapter = reference.load_file(checkpoint / "adapter_model.safetensors")
    assert planned["trainable_parameters"] == sum(tensor.numel() for tensor in adapter.values())
    written = sum((checkpoint / name).stat().st_size for name in ("adapter_model.safetensors", "optimizer.pt"))
    assert planned["checkpoint_bytes"] == pytest.approx(written, rel=0.25)


def test_a_dry_run_sizes_a_model_that_does_not_fit_without_loading_it(basic, tmp_path, capsys):
    huge = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128}
    transformers.LlamaConfig(**huge, dtype="float16").save_pretrained(tmp_path / "huge")
    tiny.make_tokenizer().save_pretrained(tmp_path / "huge")
    assert hftrain.train([*basic, f"model.name={tmp_path / 'huge'}", "dry_run=true"]).metrics["memory_bytes"] > 6e12
    printed = capsys.readouterr().err
    assert "will probably not fit" in printed
    assert torch.cuda.is_available() or "cpu, float32" in printed, "the run's precision, not the saved one"


def test_debug_profiles_a_few_steps_and_leaves_no_run(basic, tmp_path):
    result = hftrain.train([*basic, "debug=true"])
    assert "AdamW.step" in (result.output_dir / "profile.txt").read_text()
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["debug"]
    assert not torch.is_anomaly_enabled()
