"""When one of these fails, the library has changed and its patch in hftrain/devices/patches.py can go."""

import inspect
import platform
import subprocess
import sys

import peft
import pytest
import torch

from hftrain.config.compose import load_config
from hftrain.devices.arguments import training_arguments
from tests import families, tiny


def test_deepspeed_still_builds_its_shared_memory_op_unless_it_is_marked_incompatible():
    from deepspeed.comm.torch import build_shm_op

    source = inspect.getsource(build_shm_op)
    assert "__compatible_ops__" in source and "builder.load()" in source and "environ" not in source


def test_loading_still_takes_zero3s_way_for_a_model_that_was_built_whole():
    from transformers import PreTrainedModel

    source = inspect.getsource(PreTrainedModel._load_pretrained_model)
    assert "is_deepspeed_zero3_enabled()" in source and "_is_ds_init_called" not in source


def test_a_processor_still_insists_on_one_for_video():
    import transformers

    with pytest.raises((TypeError, AttributeError), match=r"video_processor|VIDEO_PROCESSOR"):
        transformers.Qwen2VLProcessor(transformers.Qwen2VLImageProcessorPil(), tiny.make_tokenizer(), None)


def test_zero3_still_keeps_the_renamings_that_it_did_not_use():
    from transformers.integrations import deepspeed

    source = inspect.getsource(deepspeed._load_state_dict_into_zero3_model)
    assert "_weight_conversions = weight_mapping" in source and "was_used" not in source


def test_transformers_still_compares_tied_weights_without_gathering_them():
    from transformers import modeling_utils

    functions = (modeling_utils._tied_params_are_equal, modeling_utils.PreTrainedModel.tie_weights)
    source = "".join(map(inspect.getsource, functions))
    assert source.count("_tied_params_are_equal(") == 2 and "GatheredParameters" not in source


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


def test_a_job_turns_off_cudnn_attention_which_torch_still_allows(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    training_arguments(load_config(["model.name=unused", "data.train=unused", f"output_dir={tmp_path}"]), True)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
