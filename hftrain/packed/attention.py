"""Attention over a prefix tree, plugged into transformers' AttentionInterface."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from hftrain.devices.transfer import to_device
from hftrain.packed.blocks import Window, make_blocks
from hftrain.packed.layouts import PackedRow
from hftrain.packed.sequences import EFFICIENT, VARLEN, Sequences, attend_sequences, make_sequences
from hftrain.packed.tiles import LONGEST_EXAMPLE, TILED, Tile, attend_tiles, make_tiles

NAME = "hftrain_tree"


class Unsupported(NotImplementedError):
    """The model asks for something that this kernel cannot do."""


@dataclass
class RowInUse:
    row: PackedRow
    kernel: str
    """VARLEN or EFFICIENT on a GPU, TILED on a CPU; or sdpa or eager, which make a call for each block."""
    calls: list[Any] | None = None
    """For the probe: what each layer passed to `attend`."""


current_row: ContextVar[RowInUse] = ContextVar("current_row")


@contextmanager
def tree_attention(config: Any) -> Iterator[None]:
    """Hold this across backward too: activation checkpointing runs the layers again."""
    previous, config._attn_implementation = config._attn_implementation, NAME
    try:
        yield
    finally:
        config._attn_implementation = previous


class TreeMask:
    """Stands in for the mask of one kind of layer. As an argument, it survives activation checkpointing."""

    def __init__(self, in_use: RowInUse, window: Window | None, dtype: torch.dtype, device: torch.device) -> None:
        self.in_use, self.window, self.dtype, self.device = in_use, window, dtype, device

    @cached_property
    def blocks(self) -> tuple[list[int], list[int], Tensor, list[Tensor | None]]:
        """Query counts, key counts, all key indices, and additive masks. Every layer of this kind shares them."""
        # A mask costs a CPU little, but keeps a GPU from its fastest kernel.
        smallest, ratio = (128, 32) if self.device.type == "cpu" else (512, 2)
        blocks = make_blocks(self.in_use.row, smallest, self.window, self.in_use.kernel == "eager", ratio)
        masks = [None if block.allowed is None else self._additive(block.allowed) for block in blocks]
        keys = to_device(np.concatenate([block.keys for block in blocks]), self.device)
        return [block.queries for block in blocks], [len(block.keys) for block in blocks], keys, masks

    @cached_property
    def sequences(self) -> Sequences:
        return make_sequences(self.in_use.row, self.window, self.device)

    @cached_property
    def tiles(self) -> list[Tile]:
        """None suit a row with a long example."""
        row = self.in_use.row
        return make_tiles(row, self.window) if row.positions.max() < LONGEST_EXAMPLE else []

    def _additive(self, allowed: np.ndarray) -> Tensor:
        mask = torch.zeros((1, 1, *allowed.shape), dtype=self.dtype, device=self.device)
        return mask.masked_fill_(to_device(~allowed, self.device), -torch.inf)


def _make_mask(mask_function: Callable[..., Tensor], dtype: torch.dtype, device: Any, **settings: Any) -> TreeMask:
    if settings.get("use_vmap"):
        raise Unsupported("the model adds to the causal mask")
    size, chunk = settings.get("local_size"), getattr(settings.get("config"), "attention_chunk_size", None)
    return TreeMask(current_row.get(), Window(size, size != chunk) if size else None, dtype, device)


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: TreeMask, **kwargs: Any
) -> tuple[Tensor, None]:
    """What each attention layer calls in the place of its usual kernel."""
    mask, in_use = attention_mask, attention_mask.in_use
    if in_use.kernel != "eager" and any(kwargs.get(name) is not None for name in ("softcap", "s_aux")):
        raise Unsupported("only the model's own eager attention knows its soft cap and sinks")
    if in_use.calls is not None:
        in_use.calls.append((module, (query, key, value), mask, kwargs))
    key, value = _with_trunk(module, key, value, in_use.row)
    has_one_call = in_use.kernel == VARLEN or (in_use.kernel == EFFICIENT and mask.sequences.reach is None)
    if has_one_call and not kwargs.get("dropout"):
        return attend_sequences(in_use.kernel, query, key, value, mask.sequences, kwargs.get("scaling")), None
    if in_use.kernel == TILED and mask.tiles and not kwargs.get("dropout"):
        return attend_tiles(query, key, value, mask.tiles, kwargs.get("scaling")), None

    query_counts, key_counts, key_indices, masks = mask.blocks
    if len(masks) > 1 or key_counts[0] < key.shape[2]:
        key, value = key.index_select(2, key_indices), value.index_select(2, key_indices)
    kernel = sys.modules[type(module).__module__].eager_attention_forward if in_use.kernel == "eager" else _sdpa
    parts = zip(query.split(query_counts, 2), key.split(key_counts, 2), value.split(key_counts, 2), masks, strict=True)
    outputs = [kernel(module, *part, **kwargs)[0] for part in parts]
    return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()), None


def _with_trunk(module: nn.Module, key: Tensor, value: Tensor, row: PackedRow) -> tuple[Tensor, Tensor]:
    """Keep a trunk's keys and values, or put them before those of a row that continues it."""
    if row.states is not None and module not in row.states:
        row.states[module] = [KeptAcrossPasses(key), KeptAcrossPasses(value)]
    if row.trunk is None or row.trunk.states is None:
        return key, value
    keys, values = (kept.live if row.ends_trunk else kept.copy for kept in row.trunk.states[module])
    return torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)


class KeptAcrossPasses:
    """A tensor that several passes use, such as a trunk's keys, kept so that backward runs through it only once.

    They use the detached `copy`, where their gradients add up. The last uses `live`, which passes that sum on.
    """

    def __init__(self, live: Tensor) -> None:
        self.live = live
        self.copy = copy = live.detach().requires_grad_(live.requires_grad)
        if live.requires_grad:
            live.register_hook(lambda gradient: gradient if copy.grad is None else gradient + copy.grad)


def _sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor]:
    ancestors = key.shape[2] - query.shape[2] if mask is None else 0
    if ancestors:  # The causal kernel aligns the first query with the first key.
        query = functional.pad(query.transpose(1, 2), (0, 0, 0, 0, ancestors, 0)).transpose(1, 2)
    if query.is_cuda and (mask is not None or not has_flash_attention(query.device, value.dtype)):
        # No other kernel takes grouped heads, so CUDA would fall back to its quadratic one.
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=None if mask is None else mask.to(query.dtype),
        dropout_p=kwargs.get("dropout", 0.0),
        is_causal=mask is None,
        scale=kwargs.get("scaling"),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    output = output.transpose(1, 2)
    return (output[:, ancestors:] if ancestors else output,)


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, _make_mask)
