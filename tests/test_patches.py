"""When one of these fails, the library has changed and its patch in hftrain/patches.py can go."""

import inspect

import peft
import torch

from hftrain.patches import lora_in_place


def test_deepspeed_still_builds_its_shared_memory_op_unless_it_is_marked_incompatible():
    from deepspeed.comm.torch import build_shm_op

    source = inspect.getsource(build_shm_op)
    assert "__compatible_ops__" in source and "builder.load()" in source and "environ" not in source


def test_trl_still_leaves_the_head_unregistered_under_zero3():
    from trl.trainer import utils

    source = inspect.getsource(utils)
    assert "lm_head.weight" in source and "register_external_parameter" not in source


def test_peft_still_makes_more_full_size_tensors_for_the_same_result():
    layers = torch.nn.Sequential(torch.nn.Linear(64, 4096))
    model = peft.get_peft_model(layers, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    inputs = torch.randn(2, 64, 64)

    def output_and_bytes():
        with torch.profiler.profile(profile_memory=True) as profile:
            output = model(inputs)
        return output, sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    expected, plain_bytes = output_and_bytes()
    with lora_in_place(model):
        output, patched_bytes = output_and_bytes()
    torch.testing.assert_close(output, expected)
    assert plain_bytes > 2 * patched_bytes
