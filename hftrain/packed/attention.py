"""Attention over a prefix tree, plugged into transformers' AttentionInterface."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, modeling_flash_attention_utils

from hftrain.packed.blocks import Window, branch_keys, make_blocks
from hftrain.packed.layouts import PackedRow

NAME = "hftrain_tree"
FLASH = "flash_attention_2"
current_row: ContextVar[tuple[PackedRow, str]] = ContextVar("current_row")
"""The row being run, and its kernel: sdpa, eager or FLASH."""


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

    def __init__(
        self, mask_function: Callable[..., Tensor], dtype: torch.dtype, device: torch.device, **settings: Any
    ) -> None:
        if settings.get("use_vmap"):
            raise NotImplementedError("it adds to the causal mask")
        self.row, self.kernel = current_row.get()
        self.dtype, self.device = dtype, device
        self.window = None

        def allows(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
            return mask_function(0, 0, self.tensor(queries), self.tensor(keys)).cpu().numpy()

        if size := settings.get("local_size"):
            # Not `mask_function` for a sliding window: a multimodal model's indexes the row, which lacks the trunk.
            slides = size != getattr(settings.get("config"), "attention_chunk_size", None)
            self.window = Window(size, (lambda queries, keys: queries - keys < size) if slides else allows)

    def tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    @cached_property
    def blocks(self) -> tuple[list[int], list[int], Tensor, list[Tensor | None]]:
        """Query counts, key counts, all key indices, and additive masks. Every layer of this kind shares them."""
        # A mask costs a CPU little, but keeps a GPU from its fastest kernel.
        smallest, ratio = (128, 32) if self.device.type == "cpu" else (512, 2)
        blocks = make_blocks(self.row, smallest, self.window, self.kernel == "eager", ratio)
        masks = [None if block.allowed is None else self._additive(block.allowed) for block in blocks]
        keys = self.tensor(np.concatenate([block.keys for block in blocks]))
        return [block.queries for block in blocks], [len(block.keys) for block in blocks], keys, masks

    @cached_property
    def sequences(self) -> tuple[Tensor, dict[str, Any]] | None:
        """Each branch as one sequence for FlashAttention; None if that would copy much of a shared prefix."""
        keys = [branch_keys(self.row, branch) for branch in self.row.branches]
        if sum(map(len, keys)) > 2 * self.row.input_ids.size:
            return None
        counts = {"q": [branch.stop - branch.start for branch in self.row.branches], "k": list(map(len, keys))}
        bounds = {f"cu_seq_lens_{side}": self.tensor(np.cumsum([0, *sizes])).int() for side, sizes in counts.items()}
        longest = {f"max_length_{side}": max(sizes) for side, sizes in counts.items()}
        return self.tensor(np.concatenate(keys)), bounds | longest

    def _additive(self, allowed: np.ndarray) -> Tensor:
        mask = torch.zeros((1, 1, *allowed.shape), dtype=self.dtype, device=self.device)
        return mask.masked_fill_(self.tensor(~allowed), -torch.inf)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: TreeMask, **kwargs: Any
) -> tuple[Tensor, None]:
    """What each attention layer calls in the place of its usual kernel."""
    mask = attention_mask
    if mask.kernel != "eager" and any(kwargs.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("only the model's own eager attention knows its soft cap and sinks")
    key, value = _with_trunk(module, key, value, mask.row)
    flash_knows_window = kwargs.get("sliding_window") == (mask.window.size if mask.window else None)
    if mask.kernel == FLASH and flash_knows_window and mask.sequences:
        return _flash(query, key, value, *mask.sequences, kwargs), None

    query_counts, key_counts, key_indices, masks = mask.blocks
    if len(masks) > 1 or key_counts[0] < key.shape[2]:
        key, value = key.index_select(2, key_indices), value.index_select(2, key_indices)
    kernel = sys.modules[type(module).__module__].eager_attention_forward if mask.kernel == "eager" else _sdpa
    parts = zip(query.split(query_counts, 2), key.split(key_counts, 2), value.split(key_counts, 2), masks, strict=True)
    outputs = [kernel(module, *part, **kwargs)[0] for part in parts]
    return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()), None


def _with_trunk(module: nn.Module, key: Tensor, value: Tensor, row: PackedRow) -> tuple[Tensor, Tensor]:
    """Keep a trunk's keys and values, or put them before those of a row that continues it."""
    if row.states is not None and module not in row.states:
        row.states[module] = [_TrunkState(key), _TrunkState(value)]
    if row.trunk is None or row.trunk.states is None:
        return key, value
    keys, values = (kept.live if row.ends_trunk else kept.copy for kept in row.trunk.states[module])
    return torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)


class _TrunkState:
    """A trunk's keys or values, kept so that backward runs through the trunk only once.

    Its rows use the detached `copy`, where their gradients add up. The last row uses `live`, which passes that sum on.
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
    if query.is_cuda and (mask is not None or value.dtype == torch.float32):
        # With grouped heads, CUDA would fall back to its quadratic kernel.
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


def _flash(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, bounds: dict[str, Any], kwargs: dict[str, Any]
) -> Tensor:
    """FlashAttention aligns the last query with the last key, so a branch sees its ancestors with no mask."""
    parts = (query, key.index_select(2, keys), value.index_select(2, keys))
    return modeling_flash_attention_utils._flash_attention_forward(
        *(part.transpose(1, 2).to(value.dtype) for part in parts),
        None,
        query_length=query.shape[2],
        is_causal=True,
        dropout=kwargs.get("dropout", 0.0),
        softmax_scale=kwargs.get("scaling"),
        sliding_window=kwargs.get("sliding_window"),
        attn_implementation=FLASH,
        **bounds,
    )


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, TreeMask)
