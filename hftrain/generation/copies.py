"""Several replies to each prompt, with one copy of the prompt's keys and values, and none of them ever moved.

A cache that is repeated for each reply, and grows by copying, costs more in memory traffic than the model's weights do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from hftrain.generation.prefix import prefix_states

_NAME = "hftrain_copies"
_FIRST_ROOM = 32  # Tokens of each reply. The room doubles as it is needed.
_current: ContextVar["Copies"] = ContextVar("copies")


class Copies:
    """Each prompt has the same number of slots. A reply that has ended leaves the batch, and its slot stays empty."""

    def __init__(self, cache: Any, mask: Tensor, counts: list[int]) -> None:
        """`cache` and `mask` have a row for each prompt, which gets so many replies."""
        self.prompts = [(layer.keys, layer.values) for layer in cache.layers]
        self.prefix = prefix_states()
        self.hidden = torch.zeros(mask.shape, device=mask.device).masked_fill_(mask == 0, -torch.inf)[:, None, None]
        self.width, self.length = max(counts), 0
        places = [(row, slot) for row, count in enumerate(counts) for slot in range(count)]
        self.rows, self.slots = torch.tensor(places, device=mask.device).T
        self._own: dict[int, Tensor] = {}

    def keep(self, live: Tensor) -> None:
        self.rows, self.slots = self.rows[live], self.slots[live]

    @contextmanager
    def next_token(self, model: Any) -> Iterator[None]:
        """In this block, the model is given one token of each reply, and no cache."""
        config = model.config.get_text_config()
        previous, config._attn_implementation = config._attn_implementation, _NAME
        token = _current.set(self)
        self.length += 1
        try:
            yield
        finally:
            _current.reset(token)
            config._attn_implementation = previous

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None) -> Tensor:
        """Letters: prompt, key head, slot, query head of its group, key, feature."""
        keys, values = (part.to(query.dtype) for part in self.prompts[layer])
        own_keys, own_values = self._extended(layer, key.to(query.dtype), value.to(query.dtype))
        count, heads, _, width = keys.shape
        queries = query.new_zeros(count, heads, self.width, query.shape[1] // heads, width)
        queries[self.rows, :, self.slots] = query[:, :, 0].unflatten(1, (heads, -1)) * scale
        flat = queries.flatten(2, 3)
        scores = [flat @ keys.mT, (queries @ own_keys.mT).flatten(2, 3)]
        if self.prefix:
            prefix_keys, prefix_values = (part.to(query.dtype) for part in self.prefix[layer])
            scores.append(torch.einsum("phqf,hkf->phqk", flat, prefix_keys))
        joined = torch.cat(scores, -1).float()
        joined = torch.tanh(joined / cap) * cap if cap else joined
        joined[..., : keys.shape[2]] += self.hidden
        weights = joined.softmax(-1).to(query.dtype).split([part.shape[-1] for part in scores], -1)
        output = weights[0] @ values + (weights[1].unflatten(2, (self.width, -1)) @ own_values).flatten(2, 3)
        if self.prefix:
            output += torch.einsum("phqk,hkf->phqf", weights[2], prefix_values)
        return output.unflatten(2, (self.width, -1))[self.rows, :, self.slots].flatten(1, 2)[:, None]

    def _extended(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """The replies' own keys and values, with the new token's."""
        new = torch.cat([key, value], -1)[:, :, 0]
        if layer not in self._own:
            self._own[layer] = new.new_zeros(len(self.hidden), new.shape[1], self.width, _FIRST_ROOM, new.shape[2])
        if self.length > (own := self._own[layer]).shape[3]:
            own = self._own[layer] = torch.cat([own, torch.zeros_like(own)], 3)
        own[self.rows, :, self.slots, self.length - 1] = new
        return own[:, :, :, : self.length].split([key.shape[-1], value.shape[-1]], -1)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return _current.get().attend(module.layer_idx, query, key, value, scale, kwargs.get("softcap")), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, lambda **_: None)
