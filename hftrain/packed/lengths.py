"""Models in which the length of a pass changes every token's result. The probe's examples are too short to show it."""

import math
from typing import Any

from torch import nn

_CACHED_LENGTH = "max_seq_len_cached"


def text_config(module: Any) -> Any:
    """The config of the language model, also within a multimodal one. A plain torch module has none."""
    config: Any = getattr(module, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def rope_boundary(module: nn.Module) -> float:
    """The most tokens that an example can have and still get the RoPE frequencies of a short one.

    Under LongRoPE and dynamic NTK, transformers chooses the frequencies of a whole pass by its last position.
    """
    config = text_config(module)
    rope = getattr(config, "rope_parameters", None) or {}
    boundaries = [math.inf]
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:  # Or by kind of layer.
        kind = settings.get("rope_type") or "default"
        if kind == "longrope" or (kind != "default" and "long_mscale" in settings):  # Phi-MoE's scale switches too.
            boundaries.append(settings["original_max_position_embeddings"])
        if "dynamic" in kind:
            boundaries.append(config.max_position_embeddings)
    return min(boundaries)


def forget_longest_pass(rope: Any) -> None:
    """Dynamic NTK keeps the frequencies of its longest pass, so an example's loss would depend on those before it."""
    for prefix in [name.removesuffix(_CACHED_LENGTH) for name in vars(rope) if name.endswith(_CACHED_LENGTH)]:
        if getattr(rope, prefix + _CACHED_LENGTH) > getattr(rope, "original_max_seq_len", math.inf):
            setattr(rope, prefix + _CACHED_LENGTH, rope.original_max_seq_len)
            setattr(rope, prefix + "inv_freq", getattr(rope, prefix + "original_inv_freq"))
