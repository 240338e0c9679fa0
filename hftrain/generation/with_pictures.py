"""Prompts that have pictures. The model takes their pixels in its first pass, and its cache stands for them after."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hftrain.devices.transfer import in_precision


class PicturePrompt(list[int]):
    """Token ids. Each of `pictures` says where its file is, and which tokens stand for it."""

    def __init__(self, ids: Iterable[int], pictures: Sequence[dict[str, Any]]) -> None:
        super().__init__(ids)
        self.pictures = pictures


def innermost(model: Any, method: str) -> Any:
    """That method of the model, or None. The classes around the one that has it only pass the call on."""
    owners = [module for module in model.modules() if hasattr(type(module), method)]
    return getattr(owners[-1], method) if owners else None


def grid_positions(model: Any, ids: Tensor, mask: Tensor, inputs: dict[str, Any]) -> Tensor | None:
    """Where Qwen2-VL and its kin put each token, on three axes: a picture's have rows and columns. Else None."""
    if not (find := innermost(model, "get_rope_index")):
        return None
    layout = {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
    return find(input_ids=ids, attention_mask=mask, **layout)[0]


def first_inputs(model: Any, processor: Any, prompts: Sequence[PicturePrompt], mask: Tensor) -> dict[str, Any]:
    """For prompts that are padded on the left, as `mask` says."""
    found = processor.inputs([(prompt, prompt.pictures) for prompt in prompts])
    inputs = dict(found.pixels)
    for name, values in found.by_token.items():
        rows = zip(torch.as_tensor(values), prompts, strict=True)
        inputs[name] = torch.stack([row.roll(mask.shape[1] - len(prompt)) for row, prompt in rows])
    inputs = {name: value.to(mask.device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return in_precision(inputs, model.get_input_embeddings().weight.dtype)
