"""Let a batch attend to one copy of the keys and values of the prefix that its prompts share.

Repeating them for each row would cost more in memory traffic, at every new token, than the rest of the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

_NAME = "hftrain_shared_prefix"
_QUERIES_AT_ONCE = 256
_states: ContextVar[list[tuple[Tensor, Tensor]]] = ContextVar("prefix_states")


@contextmanager
def after_prefix(model: Any, cache: Any) -> Iterator[None]:
    """In this block, every row that the model is given continues the one row that `cache` holds."""
    config = model.config.get_text_config()
    previous, config._attn_implementation = config._attn_implementation, _NAME
    token = _states.set([(layer.keys[0], layer.values[0]) for layer in cache.layers])
    try:
        yield
    finally:
        _states.reset(token)
        config._attn_implementation = previous


def prefix_states() -> list[tuple[Tensor, Tensor]]:
    """Each layer's keys and values, within `after_prefix`."""
    return _states.get([])


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    if kwargs.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    prefix_keys, prefix_values = (part.to(query.dtype) for part in _states.get()[module.layer_idx])  # type: ignore[index]
    key, value = key.to(query.dtype), value.to(query.dtype)
    # Letters: batch row, key head, query head of its group, query, key, feature.
    query = query.unflatten(1, (key.shape[1], -1)) * (kwargs.get("scaling") or query.shape[-1] ** -0.5)
    outputs = []
    for queries, mask in zip(query.split(_QUERIES_AT_ONCE, 3), attention_mask.split(_QUERIES_AT_ONCE, 2), strict=True):
        to_prefix = torch.einsum("bhgqf,hkf->bhgqk", queries, prefix_keys)
        scores = torch.cat([to_prefix, torch.einsum("bhgqf,bhkf->bhgqk", queries, key)], dim=-1).float()
        if cap := kwargs.get("softcap"):
            scores = torch.tanh(scores / cap) * cap
        scores[..., -key.shape[2] :] += mask[:, :, None]
        shared, own = scores.softmax(-1).to(value.dtype).split([prefix_keys.shape[1], key.shape[2]], dim=-1)
        outputs.append(
            torch.einsum("bhgqk,hkf->bqhgf", shared, prefix_values) + torch.einsum("bhgqk,bhkf->bqhgf", own, value)
        )
    return torch.cat(outputs, dim=1).flatten(2, 3).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, eager_mask)
