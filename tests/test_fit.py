"""A job fits or is refused before its weights load. The device's memory is made up; the runs are real."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import hftrain
from hftrain import fit, sizing
from hftrain.build import plan_job
from hftrain.config.compose import load_config
from hftrain.sizing import SizedJob
from tests import tiny
from tests.methods import cases

GB = 10**9


@pytest.fixture
def memory(monkeypatch):
    def set_memory(free, swap=0):
        monkeypatch.setattr(fit.Room, "of", lambda args: fit.Room(int(free), swap, 0))

    return set_memory


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    """It has no weights, so loading them would fail. A few wide layers are quicker to build than many."""
    folder = tmp_path_factory.mktemp("8b")
    widths = {"hidden_size": 8192, "intermediate_size": 28672, "num_key_value_heads": 8, "vocab_size": 64128}
    transformers.LlamaConfig(**widths, num_hidden_layers=8, max_position_embeddings=8192).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    rows = [{"input_ids": [5] * length, "labels": [5] * length} for length in [50] * 20 + [8000]]
    data = tiny.write_jsonl(folder / "rows.jsonl", rows)
    return [f"model.name={folder}", f"data.train={data}", "data.max_length=8192", "args.bf16=true"]


@pytest.fixture
def gpu_job():
    def gpu_job(words):
        job = plan_job(load_config(words))
        vars(job.args)["_setup_devices"] = torch.device("cuda")
        assert job.args.device.type == "cuda"
        return job

    return gpu_job


def just_too_little(words):
    return SizedJob.of(plan_job(load_config(words))).least().total


@pytest.mark.parametrize(("card", "is_on"), [(80 * GB, False), (32 * GB, True)])
def test_one_long_example_turns_checkpointing_on_where_it_is_needed(card, is_on, llama_8b, gpu_job, memory, capsys):
    memory(card)
    fit.fit_or_refuse(job := gpu_job([*llama_8b, "peft=lora"]))
    assert job.args.activation_checkpointing == job.args.gradient_checkpointing == is_on
    assert capsys.readouterr().err.count("activation checkpointing is on") == is_on


@pytest.mark.parametrize(
    ("card", "given", "expected"),
    [
        (32 * GB, [], ["peft=lora", "peft=qlora", "8 such devices"]),
        (17 * GB, ["peft=lora"], ["peft=qlora", "2 such devices"]),
        (32 * GB, ["peft=lora", "args.activation_checkpointing=false"], ["args.activation_checkpointing=true"]),
        (11 * GB, ["peft=qlora"], ["data.max_length=4096"]),
    ],
)
def test_a_refusal_names_settings_that_are_then_accepted(card, given, expected, llama_8b, gpu_job, memory):
    memory(card)
    with pytest.raises(hftrain.UserError, match="memory_check=warn") as refusal:
        fit.fit_or_refuse(gpu_job([*llama_8b, *given]))
    remedies = re.findall(r"^  (.*?)(?:,.*| +about.*)$", str(refusal.value), re.MULTILINE)
    assert remedies[: len(expected)] == expected
    for remedy in (remedy for remedy in remedies if "=" in remedy):
        assert fit.make_fit(gpu_job([*llama_8b, *given, "data.overflow=truncate", *remedy.split()])) is None


def test_the_refusal_comes_before_the_weights_and_leaves_the_folder_usable(llama_8b, basic, memory):
    memory(GB)
    with pytest.raises(hftrain.UserError, match="No setting would make it fit"):
        hftrain.train([*basic, *llama_8b])
    assert hftrain.train([*basic, "save_final_model=false"]).metrics["train_loss"]


def test_there_are_three_ways_past_a_refusal(basic, memory, tmp_path, capsys):
    words = [*basic, "save_final_model=false"]
    memory(1000)
    hftrain.train([*words, "memory_check=warn", "args.max_steps=1"])
    hftrain.train([*words, "args.max_steps=2"])  # It has fitted before.
    assert capsys.readouterr().err.count("will probably not fit") == 2
    memory(1000, swap=GB)
    hftrain.train([*words, f"output_dir={tmp_path / 'swapping'}", "args.max_steps=1"])
    assert "Memory is tight" in capsys.readouterr().err


def test_automatic_checkpointing_keeps_the_runs_name_and_its_resume_exact(basic, memory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny.save_model(tmp_path / "deep", num_hidden_layers=4, attention_dropout=0.1)
    words = [*(word for word in basic if "output_dir" not in word), f"model.name={model}", *cases.signal_at(2)]
    memory(just_too_little(words))
    whole = hftrain.train(words)
    assert whole.output_dir == Path(load_config(words).output_dir)
    assert "activation_checkpointing" not in whole.config["args"]
    with pytest.raises(hftrain.Interrupted):
        hftrain.train([*words, "output_dir=broken"])
    resumed = hftrain.train([*words, "output_dir=broken"])
    assert capsys.readouterr().err.count("activation checkpointing is on") == 3
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), atol=0, rtol=0)
    memory(GB)  # On a larger device it goes on without.
    hftrain.train([*words, "output_dir=broken", "args.max_steps=5", "save_final_model=false"])
    assert "activation checkpointing" not in capsys.readouterr().err


@pytest.mark.parametrize("method", cases.METHODS)
def test_every_method_is_sized_with_the_models_that_it_loads(method, tiny_llama, tmp_path):
    bert = cases.save_bert(tmp_path / "bert")
    job = plan_job(load_config(cases.overrides(method, tmp_path, tiny_llama, bert)))
    sized, trainer = SizedJob.of(job), cases.build_trainer(job)
    models = filter(
        None, (getattr(trainer, name, None) for name in ("model", "ref_model", "student", "_teacher_model"))
    )
    assert sized.least().weights == sum(weight.nbytes for model in models for weight in model.parameters())
    bound = SizedJob.at_most(job)
    assert bound is None or bound.least().total > 0.9 * sized.least().total
    assert sizing.estimate_job(job).activations > 0


def test_a_job_with_plenty_of_room_builds_no_second_model(basic, monkeypatch):
    monkeypatch.setattr(sizing, "model_without_weights", lambda *_: pytest.fail("This slows the start."))
    assert fit.make_fit(plan_job(load_config(basic))) is None


def test_a_model_that_cannot_be_built_without_weights_still_trains(basic, memory, monkeypatch, capsys):
    memory(1000)
    monkeypatch.setattr(sizing, "model_without_weights", lambda *_: torch.zeros((), device="meta").item())
    hftrain.train([*basic, "args.max_steps=1", "save_final_model=false"])
    assert "The memory is not checked" in capsys.readouterr().err


def test_qlora_warns_of_fused_experts(basic, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "moe", "qwen3_moe", num_experts=4, num_experts_per_tok=2)
    fit.fit_or_refuse(plan_job(load_config([*basic, f"model.name={model}", "peft=qlora"])))
    assert "fused experts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("optim", "free"), [("paged_adamw_8bit", 36), ("galore_adamw_8bit_layerwise", 22), ("adalomo", 22)]
)
def test_an_optimizer_that_saves_memory_is_not_refused_for_what_it_saves(optim, free, llama_8b, gpu_job, memory):
    memory(free * GB)
    job = gpu_job([*llama_8b, "model.dtype=bfloat16", "data.max_length=256", "data.overflow=drop"])
    assert fit.make_fit(job)
    job.args.optim = optim
    assert fit.make_fit(job) is None


def test_a_lone_process_is_not_refused_for_an_example_that_its_stream_might_have(llama_8b, gpu_job, memory, tmp_path):
    memory(22 * GB)
    rows = tiny.write_jsonl(tmp_path / "short.jsonl", [{"input_ids": [5] * 50, "labels": [5] * 50}] * 20)
    job = gpu_job([*llama_8b, "peft=lora", f"data.train={rows}", "data.streaming=true", "args.max_steps=2"])
    assert fit.make_fit(job) is None and not job.args.activation_checkpointing
