"""Linear layers with their LoRA update, as one step of autograd.

PEFT makes three more tensors of the output's size, and keeps a float32 copy of 16-bit inputs.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from hftrain.kernels.products import add_product, compute_dtype, is_autocast_on, product, suits_onednn

_FEW_ROWS = range(16, 65)


def is_faster_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and suits_onednn(layer.weight)


def linear_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if not suits_onednn(inputs) or compute_dtype(layer.weight) != torch.float32:
        return nn.Linear.forward(layer, inputs)
    rows = inputs.reshape(-1, inputs.shape[-1])
    return _Linear.apply(rows, layer.weight, layer.bias).view(*inputs.shape[:-1], len(layer.weight))


def is_plain_lora(layer: Any) -> bool:
    """LoRA with no variant, dropout or bias of its own, on a frozen linear layer of any precision down to 4 bits."""
    if type(layer) not in (_loaded("peft.tuners.lora", "Linear"), _loaded("peft.tuners.lora.bnb", "Linear4bit")):
        return False
    base = layer.base_layer
    return (
        (type(base.weight) is nn.Parameter if type(base) is nn.Linear else _is_4_bit(base))
        and "forward" not in vars(base)
        and not layer.lora_variant
        and all(isinstance(dropout, nn.Identity) for dropout in layer.lora_dropout.values())
        and all(up.bias is None for up in layer.lora_B.values())
    )


def lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    names, base = layer.active_adapters, layer.base_layer
    weight, bias = base.weight, base.bias
    has_one_adapter = len(names) == 1 and names[0] in layer.lora_A and not (layer.disable_adapters or layer.merged)
    quantisation = getattr(weight, "quant_state", None)
    dtype = compute_dtype(weight if quantisation is None else inputs)
    # Without autocast there is no loss scaling, and an adapter's small gradients would vanish in float16.
    underflows = dtype == torch.float16 and not is_autocast_on(inputs.device)
    if weight.requires_grad or underflows or not has_one_adapter:
        return type(layer).forward(layer, inputs)
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    factors = layer.lora_A[names[0]].weight, layer.lora_B[names[0]].weight, layer.scaling[names[0]]
    if quantisation is None and _are_few_new_tokens(rows, weight, factors[0]):
        outputs = _with_weights_first(rows, weight, bias, *factors)
    else:
        outputs = _Lora.apply(rows, weight, quantisation, None if bias is None else bias.to(dtype), *factors)
    outputs = outputs.view(*inputs.shape[:-1], outputs.shape[1])
    return outputs if quantisation is None else outputs.to(inputs.dtype)  # As bitsandbytes does.


def _are_few_new_tokens(rows: Tensor, *weights: Tensor) -> bool:
    is_plain = not torch.is_grad_enabled() and rows.is_cpu and not suits_onednn(rows)
    return is_plain and len(rows) in _FEW_ROWS and all(each.dtype == torch.float32 for each in (rows, *weights))


def _with_weights_first(rows: Tensor, weight: Tensor, bias: Any, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """For so few rows, torch's own products on a CPU are faster this way round."""
    outputs = (weight @ rows.T).addmm_(up, down @ rows.T, alpha=scale).T.contiguous()
    return outputs if bias is None else outputs.add_(bias)


def _loaded(module: str, name: str) -> Any:
    """A model can have layers of a library only once that is imported, and importing takes seconds."""
    return getattr(sys.modules.get(module), name, None)


def _is_4_bit(base: Any) -> bool:
    is_its_class = type(base) is _loaded("bitsandbytes.nn", "Linear4bit")
    return is_its_class and getattr(base.weight, "quant_state", None) is not None


def _dense(weight: Tensor, quantisation: Any, dtype: torch.dtype) -> Tensor:
    """Made again for backward, so that no second copy of the model is held between the two."""
    if quantisation is not None:
        weight = sys.modules["bitsandbytes"].functional.dequantize_4bit(weight.data, quantisation)
    return weight.to(dtype)


def _project(rows: Tensor, down: Tensor, up: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    down = down.to(rows.dtype)
    return down, (up * scale).to(rows.dtype), product(rows, down)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (rows, weight), (for_rows, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(gradient, weight.T) if for_rows else None,
            product(gradient.T, rows.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


class _Lora(torch.autograd.Function):
    """It computes in the precision of `rows`. Autograd casts each gradient to that of its parameter."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        quantisation: Any,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        ctx.constants = weight, quantisation, scale, down, up
        down, up, low = _project(rows, down, up, scale)
        ctx.factors = down, up
        ctx.save_for_backward(rows, low)
        return add_product(product(low, up, bias), rows, _dense(weight, quantisation, rows.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (rows, low), (down, up), (weight, quantisation, scale, *trained) = ctx.saved_tensors, ctx.factors, ctx.constants
        if torch.is_grad_enabled():  # A gradient penalty differentiates this pass too, and what was kept has no graph.
            down, up, low = _project(rows, trained[0], trained[1], scale)
        low_gradient = product(gradient, up.T)
        rows_gradient = None
        if ctx.needs_input_grad[0]:
            dense = _dense(weight, quantisation, rows.dtype)
            rows_gradient = add_product(product(low_gradient, down.T), gradient, dense.T)
        bias_gradient = gradient.sum(0) if ctx.needs_input_grad[3] else None
        # With the thin factor first, the wide one is not transposed in memory.
        down_gradient, up_gradient = product(low_gradient.T, rows.T), product(low.T, gradient.T).T * scale
        return rows_gradient, None, None, bias_gradient, down_gradient, up_gradient, None
