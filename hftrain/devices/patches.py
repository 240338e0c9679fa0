"""Changes to how a library itself behaves. Each has a test that fails once it is no longer needed.

Other modules wrap only objects of the run at hand: its model's head (batching/forward), MLPs (batching/gated) and
forward pass (methods/dpo), and methods of its Trainer (methods/ema, runs/restore).
"""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.utils import TrainableTokensWrapper
from torch import Tensor, nn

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


@contextmanager
def forward_replaced(layers: Sequence[nn.Module], forward: Callable[..., Tensor]) -> Iterator[None]:
    for layer in layers:
        layer.forward = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def onednn_linears(model: nn.Module) -> AbstractContextManager[None]:
    """For inference. With AVX-512, oneDNN multiplies float32 faster than torch's default, most of all on AMD's CPUs."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # They are read at its first use.
        os.environ.setdefault(name, "16")  # A kernel is kept for each shape, and the default 1,024 take 300 MB.
    suits = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    layers = [layer for layer in model.modules() if suits and type(layer) is nn.Linear and "forward" not in vars(layer)]
    on_cpu = [layer for layer in layers if layer.weight.is_cpu and layer.weight.dtype == torch.float32]
    return forward_replaced(on_cpu, _onednn_forward)


def _onednn_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.dim() < 2 or not inputs.numel():
        return nn.Linear.forward(layer, inputs)
    return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")


def lora_in_place(model: nn.Module) -> AbstractContextManager[None]:
    """Add each plain LoRA update into its layer's output, where PEFT makes three more tensors of that size.

    Those temporaries fragment the heap: without them a CPU run's peak memory is a fifth lower.
    """
    return forward_replaced([layer for layer in model.modules() if _is_plain_lora(layer)], _lora_forward)


def _is_plain_lora(layer: Any) -> bool:
    if type(layer) is not lora.Linear or "forward" in vars(layer) or layer.lora_variant:
        return False
    base, names = layer.base_layer, layer.active_adapters
    return (
        type(base) is nn.Linear
        and not any(parameter.requires_grad for parameter in base.parameters())
        and len(names) == 1
        and names[0] in layer.lora_A
        and isinstance(layer.lora_dropout[names[0]], nn.Identity)
        and layer.lora_B[names[0]].bias is None
        and base.weight.dtype == layer.lora_A[names[0]].weight.dtype
    )


def _lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged or torch.is_autocast_enabled(inputs.device.type):
        return lora.Linear.forward(layer, inputs)
    name, base = layer.active_adapters[0], layer.base_layer
    factors = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
    return _Lora.apply(inputs.flatten(0, -2), base.weight, base.bias, *factors).unflatten(0, inputs.shape[:-1])


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        low = (inputs @ down.T).mul_(scale)
        ctx.save_for_backward(inputs, weight, down, up, low)
        ctx.scale = scale
        return nn.functional.linear(inputs, weight, bias).addmm_(low, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        inputs, weight, down, up, low = ctx.saved_tensors
        low_gradient = (gradient @ up).mul_(ctx.scale)
        inputs_gradient = (gradient @ weight).addmm_(low_gradient, down) if ctx.needs_input_grad[0] else None
        return inputs_gradient, None, None, low_gradient.T @ inputs, (low.T @ gradient).T, None
