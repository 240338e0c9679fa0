"""When one of these fails, the library has changed and its patch in hftrain/patches.py can go."""

import inspect
import platform
import subprocess
import sys

import peft
import pytest
import torch

from hftrain.devices.patches import lora_in_place
from tests import families


def test_deepspeed_still_builds_its_shared_memory_op_unless_it_is_marked_incompatible():
    from deepspeed.comm.torch import build_shm_op

    source = inspect.getsource(build_shm_op)
    assert "__compatible_ops__" in source and "builder.load()" in source and "environ" not in source


def test_trl_still_leaves_the_head_unregistered_under_zero3():
    from trl.trainer import utils

    source = inspect.getsource(utils)
    assert "lm_head.weight" in source and "register_external_parameter" not in source


def test_trl_still_misses_a_wrapped_heads_bias_and_llama_4s_backbone():
    head = peft.utils.TrainableTokensWrapper(torch.nn.Linear(2, 3), "default", [0])
    llama4 = families.make_family("llama4_text")
    assert not hasattr(head, "bias") and llama4.base_model is llama4


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_glibc_still_gives_freed_memory_back_unless_told_to_keep_it():
    script = """
import ctypes, psutil
from hftrain.devices.patches import keep_freed_memory

def kept_megabytes():
    libc, before = ctypes.CDLL(None), psutil.Process().memory_info().rss
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    blocks = [ctypes.memset(libc.malloc(2**22), 1, 2**22) for _ in range(50)]
    for block in blocks:
        libc.free(block)
    return (psutil.Process().memory_info().rss - before) // 2**20

plain = kept_megabytes()
keep_freed_memory()
print(plain, kept_megabytes())
"""
    plain, patched = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert plain < 50 and patched > 150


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
