"""The memory estimate, against the peak that torch's CPU allocator reports for the same job."""

import gc
import random
from itertools import accumulate

import pytest
import torch
import transformers

from hftrain.batching.model_size import Layers, ModelSize
from hftrain.build import build_trainer, plan_job
from hftrain.config.compose import load_config
from hftrain.sizing import SizedJob, estimate_job
from tests import tiny

WIDTHS = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 6, "vocab_size": 1024}
PRECISIONS = {
    "float32": [],
    "autocast": ["args.bf16=true"],
    "16-bit weights": ["model.dtype=bfloat16"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("wide"), **WIDTHS)


def job_for(model, folder, *words, length=256, rows=None):
    """Each step has two passes, so that the second meets the first one's gradients."""
    rng = random.Random(0)
    examples = [[rng.randrange(3, 320) for _ in range(length)] for _ in range(2)]
    data = tiny.write_jsonl(folder / "rows.jsonl", rows or [{"input_ids": ids, "labels": ids} for ids in examples])
    given = [f"model.name={model}", f"data.train={data}", f"output_dir={folder / 'run'}", "train_batch_size=2"]
    more = ["args.max_steps=2", "args.use_cpu=true", f"packing.token_budget={length}"]
    return plan_job(load_config([*given, *more, *words]))


def measured_peak(job):
    job.args.save_strategy = "no"
    trainer = build_trainer(job)
    models = filter(None, (trainer.model, getattr(trainer, "ref_model", None)))
    weights = sum(weight.nbytes for model in models for weight in model.parameters())
    gc.collect()  # What an earlier test left must not be freed within the count.
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.train()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return weights + max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def assert_close(job, low=0.95, high=1.1):
    estimate, peak = estimate_job(job).tensors, measured_peak(job)
    assert low < estimate / peak < high


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow_after(1)
def test_the_estimate_is_near_the_peak(packed, precision, adapter, model, tmp_path):
    assert_close(job_for(model, tmp_path, f"peft={adapter}", f"packing.enabled={packed}", *PRECISIONS[precision]))


def test_the_estimate_is_near_the_peak_with_checkpointing(model, tmp_path):
    words = ["args.activation_checkpointing=true", "packing.enabled=false", "args.bf16=true"]
    assert_close(job_for(model, tmp_path, *words), low=0.9, high=1.25)


def test_the_estimate_counts_a_reference_model_and_trls_head(model, tmp_path):
    rng = random.Random(0)
    texts = [[" ".join(rng.choices(tiny.WORDS[:9], k=count)) for count in (10, 100, 100)] for _ in range(2)]
    pairs = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in texts]
    assert_close(job_for(model, tmp_path, "method=dpo", "args.per_device_train_batch_size=1", rows=pairs), 0.9, 1.2)


def test_qlora_leaves_fused_experts_unquantised(tmp_path):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    job = job_for(tiny.save_model(tmp_path / "moe", "qwen3_moe", hidden_size=128, **experts), tmp_path, "peft=qlora")
    loaded = sum(weight.nbytes for weight in build_trainer(job).model.parameters())
    assert SizedJob.of(job).footprint.weights == pytest.approx(loaded, rel=0.01)


def test_a_model_whose_layers_differ_has_widths():
    config = transformers.AutoConfig.for_model("gemma4_text")
    assert Layers.of(config).attention == config.num_attention_heads * config.per_layer_config[0].head_dim


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "gemma2", "phi3"])
def test_the_bound_that_spares_the_estimate_is_a_bound(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    assert 0.99 < ModelSize.at_most(model.config).trained / model.num_parameters() < 1.6
