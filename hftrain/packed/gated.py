"""A gated MLP keeps four wide tensors for backward. Two are cheap to compute from the others, so backward does that."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP

from hftrain.devices.patches import forward_replaced


def gated_layers(model: nn.Module) -> list[nn.Module]:
    """The MLPs with the same `forward` as Llama's, such as Qwen's and Gemma's, and no weights in their activation."""
    return [
        layer
        for layer in model.modules()
        if _code(type(layer).forward) == _code(LlamaMLP.forward)
        and "forward" not in vars(layer)
        and isinstance(layer.act_fn, nn.Module)
        and not layer.act_fn.state_dict()
    ]


def lean_gated_layers(model: nn.Module) -> AbstractContextManager[None]:
    return forward_replaced(gated_layers(model), _forward)


def _code(function: Any) -> Any:
    return hasattr(function, "__code__") and (function.__code__.co_code, function.__code__.co_names)


def _view(recipe: Callable[[], Tensor], shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    return recipe().as_strided(shape, stride)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    gate, up = layer.gate_proj(inputs), layer.up_proj(inputs)
    activated = layer.act_fn(gate)
    dtype = activated.dtype
    activated_again = cache(lambda: layer.act_fn(gate.detach()).to(dtype))
    # How to compute each tensor that is not kept, by its address.
    recipes: dict[int, Callable[[], Tensor]] = {activated.data_ptr(): activated_again}

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        """What backward calls to get the tensor."""
        if recipe := recipes.get(saved.data_ptr()):
            return partial(_view, recipe, saved.shape, saved.stride())
        return saved.detach().detach  # Kept, but without its graph, which would make a reference cycle.

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda recipe: recipe()):
        product = activated * up
        recipes[product.data_ptr()] = lambda: activated_again() * up.detach()
        return layer.down_proj(product)
