"""Real launches on two processes end at the weights of plain PyTorch in one."""

import json
import os
import subprocess
import sys
import zipfile

import peft
import pytest
import torch
import transformers
import yaml

from tests import reference, tiny
from tests.processes import ROOT, command, hftrain_cli

# Ten examples in steps of three: the last step has one, so a rank gets no supervised token.
EXAMPLES = [e for e in reference.random_examples(7, count=20, prefix=20) if set(e["labels"][1:]) != {-100}][:10]
STEPS = [EXAMPLES[start : start + 3] for start in (0, 3, 6, 9, 0)]


@pytest.fixture
def overrides(basic, tmp_path):
    data = tiny.write_jsonl(tmp_path / "ids.jsonl", EXAMPLES)
    settings = ["train_batch_size=3", "args.max_steps=5", "data.shuffle=false", "packing.token_budget=16"]
    return [*basic, *settings, f"data.train={data}", f"data.eval={data}", "args.logging_steps=1"]


def check_run(folder, model, engine, processes=2):
    state = json.loads((folder / "run.json").read_text())
    assert (state["status"], state["engine"], state["world_size"]) == ("finished", engine, processes)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    losses = reference.train(model, STEPS, 1e-3)
    assert [row["loss"] for row in rows if "loss" in row] == pytest.approx(losses, abs=1e-4)
    assert state["metrics"]["eval_loss"] == pytest.approx(reference.step_loss(model, EXAMPLES).item(), abs=1e-4)


def check_full_run(folder, base, engine, processes=2):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    check_run(folder, model, engine, processes)
    reference.assert_saved_weights_equal(folder / "final", model, tolerance=1e-4)
    assert not [path for path in (folder / "final").iterdir() if path.suffix in (".bin", ".py")]


@pytest.mark.parametrize(
    "file", ["ddp", "deepspeed_zero1", "deepspeed_zero2", "deepspeed_zero3", "deepspeed_zero3_offload"]
)
@pytest.mark.slow_after(1)
def test_each_accelerate_file_trains_exactly(file, overrides, tiny_llama, tmp_path):
    done = hftrain_cli(*overrides, engine=file, env={"WANDB_MODE": "disabled"})
    check_full_run(tmp_path / "run", tiny_llama, file.split("_")[0])
    # Accelerate's launcher imports DeepSpeed, which prints one line, before hftrain starts.
    assert len(done.stdout.splitlines()) <= file.startswith("deepspeed")
    assert "packed rows" in done.stderr and done.stderr.count("Finished") == 1


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.slow
def test_zero3_with_every_parameter_partitioned(adapter, overrides, tiny_llama, tmp_path):
    """By default DeepSpeed leaves small parameters whole, and a tiny model has no others."""
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    automatic = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": zero, **automatic}))
    start = tiny_llama
    if adapter == "lora":
        start = tmp_path / "adapter"
        options = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), options).save_pretrained(
            start
        )
    extra = [f"args.deepspeed={tmp_path / 'zero.json'}", f"model.name={start}", f"peft={adapter}"]
    hftrain_cli(*overrides, *extra, "args.activation_checkpointing=true", engine="ddp")
    if adapter == "none":
        check_full_run(tmp_path / "run", tiny_llama, "deepspeed")
        return
    model = peft.AutoPeftModelForCausalLM.from_pretrained(start, is_trainable=True)
    check_run(tmp_path / "run", model, "deepspeed")
    saved = reference.load_file(tmp_path / "run/final/adapter_model.safetensors")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(model), atol=1e-4, rtol=0)


FSDP_ON_A_CPU = """
from accelerate import DistributedType, accelerator, state
from hftrain.cli.main import main

plain = state.AcceleratorState.__init__
def forced(self, *args, fsdp_plugin=None, **kwargs):
    plain(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        self.distributed_type = state.PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        self.fsdp_plugin = fsdp_plugin
state.AcceleratorState.__init__ = forced

prepare = accelerator.fsdp2_prepare_model
def checked(engine, model):
    print(f"rank {engine.process_index} holds weights: {not any(weight.is_meta for weight in model.parameters())}")
    return prepare(engine, model)
accelerator.fsdp2_prepare_model = checked
main()
"""


@pytest.mark.parametrize(("file", "setting"), [("fsdp2", "args.fsdp=false"), ("ddp", "args.fsdp=true")])
@pytest.mark.slow
def test_fsdp2_trains_exactly_when_accelerate_is_made_to_allow_it_on_a_cpu(
    file, setting, overrides, tiny_llama, tmp_path
):
    (tmp_path / "forced.py").write_text(FSDP_ON_A_CPU)
    launch = [*command(file)[:-2], str(tmp_path / "forced.py"), *overrides, setting, "args.use_cpu=true"]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "rank 0 holds weights: True" in done.stdout and "rank 1 holds weights: False" in done.stdout
    check_full_run(tmp_path / "run", tiny_llama, "fsdp")


def test_getting_another_engine_than_the_one_asked_for_is_an_error(basic, monkeypatch):
    import hftrain

    with monkeypatch.context() as patch, pytest.raises(hftrain.UserError, match="asked for fsdp"):
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        hftrain.train([*basic, "args.use_cpu=true"])
    # What `accelerate launch --cpu --num_processes 2` gives its one process.
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(hftrain.UserError, match="started one"):
        hftrain.train(basic)


@pytest.mark.gpu
@pytest.mark.parametrize("file", sorted(path.stem for path in (ROOT / "accelerate_configs").glob("*.yaml")))
def test_each_accelerate_file_trains_exactly_on_gpus(file, overrides, tiny_llama, tmp_path):
    processes = min(torch.cuda.device_count(), 2)
    hftrain_cli(*overrides, "model.dtype=float32", engine=file, processes=processes)
    kind = yaml.safe_load((ROOT / "accelerate_configs" / f"{file}.yaml").read_text())["distributed_type"].lower()
    check_full_run(
        tmp_path / "run", tiny_llama, kind.replace("multi_gpu", "ddp" if processes > 1 else "single"), processes
    )


def test_a_wheel_finds_its_configs_and_trains_in_another_folder(basic, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    wheel = next(tmp_path.glob("*.whl"))
    assert "hftrain/py.typed" in zipfile.ZipFile(wheel).namelist()
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--target",
        tmp_path / "site",
        wheel,
    ]
    subprocess.run(pip, check=True)
    assert (tmp_path / "site/hftrain/accelerate_configs/ddp.yaml").is_file()
    (tmp_path / "site/hftrain/cfgs/peft/lora.yaml").write_text("name: lora\nr: 3\ntarget_modules: all-linear\n")
    script = [sys.executable, tmp_path / "site/bin/hftrain", *basic, "peft=lora"]
    subprocess.run(script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert json.loads((tmp_path / "run/final/adapter_config.json").read_text())["r"] == 3
