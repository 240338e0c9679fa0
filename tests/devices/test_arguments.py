"""The engine and the precision that a job gets, on this CPU and on stubbed devices."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import PartialState
from accelerate.state import AcceleratorState

import hftrain
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.console import show_messages
from hftrain.devices import arguments
from hftrain.devices.engine import engine_name, is_sharded, launch_settings_kept
from hftrain.devices.precision import cpu_has_bf16, hardware_defaults
from hftrain.runs.lifecycle import open_run


@pytest.fixture(autouse=True)
def _own_launch():
    with launch_settings_kept():
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def zero2(tmp_path):
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": 2}}))
    return f"args.deepspeed={tmp_path / 'zero.json'}"


def stub_cpu(monkeypatch, feature):
    real = torch.cpu.get_capabilities()
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {**real, "avx512_bf16": 0, "amx_bf16": 0, "bf16": 0, feature: 1}
    )
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)


def test_a_deepspeed_file_is_the_engine_though_a_gpu_makes_transformers_delete_its_variable(basic, zero2, monkeypatch):
    pytest.importorskip("deepspeed")
    started = []

    def on_a_gpu(**options):
        started.append(options)
        return PartialState(cpu=True)

    monkeypatch.setattr(arguments, "_start_deepspeed", lambda on_cpu: None)
    monkeypatch.setattr(transformers.training_args, "PartialState", on_a_gpu)
    config = load_config([*basic, zero2, "args.use_cpu=false"])
    args = arguments.training_arguments(config, splits_steps=True)
    assert "cpu" not in started[0]  # So transformers took the branch that deletes it.
    assert (engine_name(), is_sharded()) == ("deepspeed", True)
    with open_run(config, args, "data", {}) as run:
        assert json.loads((run.folder / "run.json").read_text())["engine"] == "deepspeed"


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("by_launcher", [True, False])
def test_fsdp_sends_rank_0s_weights_only_in_full_tuning(adapter, by_launcher, basic, monkeypatch):
    monkeypatch.setattr(transformers.training_args, "PartialState", lambda **options: state)
    state = SimpleNamespace(device=torch.device("cpu"), distributed_type="FSDP")
    monkeypatch.setenv("LOCAL_RANK", "0")
    if by_launcher:
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    arguments.training_arguments(load_config([*basic, f"peft={adapter}", f"args.fsdp={not by_launcher}"]), True)
    assert (engine_name(), os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"]) == ("fsdp", str(adapter == "none").lower())


def test_a_method_knows_the_engine_before_the_arguments_are_built(basic, zero2):
    with pytest.raises(hftrain.UserError, match="not safe for this method under deepspeed"):
        hftrain.train([*basic, zero2, "method=kto", "args.precompute_ref_log_probs=true"])


def test_a_refused_engine_does_not_reach_the_next_call(basic, zero2, tmp_path):
    pytest.importorskip("deepspeed")
    with pytest.raises(hftrain.UserError, match="needs a launcher"):
        hftrain.train([*basic, zero2])
    with pytest.raises(hftrain.UserError, match="fsdp needs a launcher"):
        hftrain.train([*basic, "args.fsdp=true"])
    hftrain.train([*basic, "args.max_steps=1"])
    assert json.loads((tmp_path / "run/run.json").read_text())["engine"] == "single"


def test_a_trials_precision_does_not_reach_the_next_trial(basic, tmp_path, capsys):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    words = [word for word in basic if not word.startswith("output_dir")]
    main(["-m", *words, "args.max_steps=1", "model.dtype=float32,auto", f"hydra.sweep.dir={tmp_path / 'sweep'}"])
    engines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Engine")]
    assert [line.split()[-1] for line in engines] == ["float32", "bf16"]


@pytest.mark.parametrize(
    ("native", "launch", "dtype", "given", "computes", "said"),
    [
        (True, "bf16", "auto", {}, "bf16", ""),
        (True, "no", "auto", {}, "bf16", ""),
        (True, "bf16", "float32", {}, "no", ""),
        (False, "no", "auto", {}, "fp16", ""),
        (False, "bf16", "auto", {}, "fp16", "so it computes in fp16"),
        (False, "bf16", "auto", {"fp16": False}, "no", "so it computes in float32"),
        (False, "bf16", "auto", {"bf16": True}, "bf16", "Remove args.bf16=true"),
        (False, "no", "bfloat16", {}, "bf16", "Remove model.dtype=bfloat16"),
    ],
)
def test_precision_on_a_stubbed_gpu(native, launch, dtype, given, computes, said, monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    os.environ["ACCELERATE_MIXED_PRECISION"] = launch
    with show_messages():
        values = hardware_defaults(dtype, given) | given
    assert (values["bf16"], values["fp16"]) == (computes == "bf16", computes == "fp16")
    assert os.environ["ACCELERATE_MIXED_PRECISION"] in ("no", computes)
    lines = capsys.readouterr().err.splitlines()
    assert [said in line for line in lines] == [True] * bool(said)


@pytest.mark.parametrize("feature", ["avx512_bf16", "amx_bf16", "bf16", "avx512_f"])
def test_which_cpus_have_bf16(feature, monkeypatch):
    stub_cpu(monkeypatch, feature)
    assert cpu_has_bf16() == (feature != "avx512_f")


@pytest.mark.parametrize(
    ("feature", "setting", "tips", "warnings"),
    [
        ("avx512_bf16", "seed=1", 1, 0),
        ("avx512_bf16", "args.bf16=true", 0, 0),
        ("avx512_bf16", "args.bf16=false", 0, 0),
        ("avx2", "seed=1", 0, 0),
        ("avx2", "args.bf16=true", 0, 1),
    ],
)
def test_a_cpu_is_told_whether_bf16_suits_it(feature, setting, tips, warnings, basic, monkeypatch, capsys):
    stub_cpu(monkeypatch, feature)
    hftrain.train([*basic, setting, "args.use_cpu=true", "args.max_steps=1", "save_final_model=false"])
    said = capsys.readouterr().err
    assert (said.count("faster with args.bf16=true"), said.count("CPU lacks bf16")) == (tips, warnings)


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_bf16_resumes_to_the_same_bits(adapter, basic, tmp_path):
    words = [*basic, f"peft={adapter}", "args.bf16=true", "args.use_cpu=true", "args.save_steps=2"]
    whole = hftrain.train(words)
    resumed = hftrain.train([*words, f"output_dir={tmp_path / 'b'}", f"resume_from={whole.output_dir}/checkpoint-2"])
    [weights] = whole.model_dir.glob("*.safetensors")
    assert weights.read_bytes() == (resumed.model_dir / weights.name).read_bytes()
