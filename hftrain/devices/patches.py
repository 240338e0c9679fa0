"""Changes to how a library itself behaves. Each has a test that fails once it is no longer needed.

Other modules wrap only objects of the run at hand: its model's layers (kernels/), head (packed/forward) and forward
pass (methods/dpo), and methods of its Trainer (models/ema, runs/restore).
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.utils import TrainableTokensWrapper
from transformers import modeling_utils
from transformers.integrations import deepspeed as zero_settings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def skip_deepspeed_shared_memory_op() -> None:
    """On a CPU, DeepSpeed spends a minute compiling a reduce kernel, and hangs on the lock that a killed build left."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def keep_freed_memory() -> None:
    """glibc returns each pass's activations to the kernel, and the next pass pays to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_TRIM_THRESHOLD, 2**31 - 1), (_M_MMAP_THRESHOLD, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Undo `keep_freed_memory`. The threshold is the highest that glibc would choose by itself."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**26)
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def comparing_whole_weights() -> Iterator[None]:
    """Loading ties two weights if they are equal. Under ZeRO-3 all look empty, so Flan-T5 would lose its own head."""
    own = modeling_utils._tied_params_are_equal

    def are_equal(source: Any, target: Any) -> bool:
        if not hasattr(source, "ds_tensor"):
            return own(source, target)
        from deepspeed import zero

        with zero.GatheredParameters([source, target]):
            return own(source, target)

    modeling_utils._tied_params_are_equal = are_equal
    try:
        yield
    finally:
        modeling_utils._tied_params_are_equal = own


@contextmanager
def outside_zero3() -> Iterator[None]:
    """To load a model whole on every rank. `set_zero3_state` only builds it whole, and leaves some weights random."""
    own, zero_settings._hf_deepspeed_config_weak_ref = zero_settings._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        zero_settings._hf_deepspeed_config_weak_ref = own


def forget_unused_renamings(model: Any) -> None:
    """Saving undoes what loading renamed. Under ZeRO-3 it would undo every rule, and write `model.model.layers`."""
    if rules := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [rule for rule in rules if rule.was_used()]


@contextmanager
def sparing_sharded_sinusoids() -> Iterator[None]:
    """Loading Whisper computes its positions from their weight's shape, which under ZeRO-3 is an empty shard's."""
    from transformers.models.whisper import modeling_whisper

    own = modeling_whisper.sinusoids
    modeling_whisper.sinusoids = lambda *shape: torch.empty(0) if shape == (0,) else own(*shape)
    try:
        yield
    finally:
        modeling_whisper.sinusoids = own


@contextmanager
def accepting_no_video() -> Iterator[None]:
    """Qwen2-VL's processor, like many, insists on one for video, which needs torchvision. Pictures need neither."""
    from transformers import ProcessorMixin

    own = ProcessorMixin.check_argument_for_proper_class
    checked: Any = ProcessorMixin
    checked.check_argument_for_proper_class = lambda self, name, part: "video" in name or own(self, name, part)
    try:
        yield
    finally:
        checked.check_argument_for_proper_class = own


class _NoVideo(dict[str, Any]):
    num_frames = fps = None  # SmolVLM2's processor reads these for any chat.


def processor_without_video(name: str, **options: Any) -> Any:
    from transformers import AutoProcessor

    with accepting_no_video():
        return AutoProcessor.from_pretrained(name, video_processor=_NoVideo(), **options)


def keep_head_gathered(model: Any) -> None:
    """TRL reads the head's weight outside the head's own call, so ZeRO-3 would not have it whole in backward."""
    head = model.get_output_embeddings()
    for parameter in head.parameters() if head is not None else ():
        if hasattr(parameter, "ds_tensor"):
            from deepspeed.runtime.zero import register_external_parameter

            register_external_parameter(model, parameter)


def fit_to_trl_head(model: Any) -> None:
    """TRL computes log-probabilities from a model's `base_model` and its head's `weight` and `bias`."""
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):  # It passes on the weight alone.
        vars(head)["bias"] = head.original_module.bias
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if hasattr(inner, "model") and inner.base_model is inner:  # Llama 4 names a part that it does not have.
        inner.base_model_prefix = "model"


def avoid_cudnn_attention() -> None:
    """On an H100, torch prefers cuDNN's attention, which builds a plan for each new shape. Most passes have one."""
    torch.backends.cuda.enable_cudnn_sdp(False)
