"""The pictures of one step. Each goes through the vision tower once, in the first pass that needs it."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hftrain.data.picture_processor import PictureInputs, PictureProcessor
from hftrain.devices.transfer import in_precision, to_device
from hftrain.generation.with_pictures import grid_positions, innermost
from hftrain.media.stored import Stored
from hftrain.models.vision_language import picture_token_id
from hftrain.packed.attention import KeptAcrossPasses
from hftrain.packed.layouts import FIRST_PICTURE_ID, Batch, PackedRow, picture_ids
from hftrain.records import Example


def alone(ids: Sequence[int], picture: Stored) -> tuple[list[int], list[Stored]]:
    """A picture's own tokens, and one after them, which shows at what position the text goes on."""
    start, stop = picture["start"], picture["stop"]
    return [*ids[start:stop], 0], [picture | {"start": 0, "stop": stop - start}]


@dataclass(eq=False)
class StepPicture:
    ids: np.ndarray
    stored: Stored
    processor: PictureProcessor
    inputs: PictureInputs | None = None
    """A loader's worker may have made them."""
    moves: np.ndarray | None = None
    """If positions have several axes: how far the next token is from each of these, on each axis."""
    features: KeptAcrossPasses | None = None

    def load(self, module: Any) -> PictureInputs:
        self.inputs = self.inputs or self.processor.inputs([alone(self.ids.tolist(), self.stored)])
        if self.moves is None:
            ids = torch.tensor([[*self.ids, 0]])
            by_token = {name: torch.as_tensor(values) for name, values in self.inputs.by_token.items()}
            positions = grid_positions(module, ids, torch.ones_like(ids), self.inputs.pixels | by_token)
            self.moves = np.zeros((0, len(self.ids)), np.int64) if positions is None else np.diff(positions[:, 0])
        return self.inputs

    def encode(self, module: Any, device: torch.device) -> Tensor:
        """A row for each of its tokens that stands for pixels. Qwen3-VL's later layers get more, which follows."""
        assert self.inputs
        find = innermost(module, "get_image_features")
        pixels = {
            name: value for name, value in self.inputs.pixels.items() if name in inspect.signature(find).parameters
        }
        pixels = {name: to_device(value, device) if torch.is_tensor(value) else value for name, value in pixels.items()}
        found = find(**in_precision(pixels, module.get_input_embeddings().weight.dtype), return_dict=True)
        layers = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in each]) for each in layers], 1)
        if len(features) != (self.ids == picture_token_id(module.config)).sum():
            raise ValueError("The vision tower does not give one vector for each of the picture's tokens.")
        return features


class StepPictures:
    def __init__(self, examples: Sequence[Example], processor: PictureProcessor) -> None:
        first_ids, found = picture_ids(examples), {}
        for example in examples:
            for each in example.get("pictures", ()):
                if each["content"] not in found or "loaded" in each:
                    ids = np.asarray(example["input_ids"][each["start"] : each["stop"]])
                    stored = each | {"start": 0, "stop": len(ids)}
                    found[each["content"]] = StepPicture(ids, stored, processor, each.get("loaded"))
        self._pictures = [found[content] for content in first_ids]
        self._first_ids = np.array(list(first_ids.values()), np.int64)

    def find(self, ids: np.ndarray) -> list[tuple[StepPicture, np.ndarray, np.ndarray]]:
        """Each picture in these ids, with its places there, and which of its tokens is at each."""
        places = np.flatnonzero(ids >= FIRST_PICTURE_ID)
        numbers = np.searchsorted(self._first_ids, ids[places], side="right") - 1
        own = {number: places[numbers == number] for number in np.unique(numbers).tolist()}
        return [(self._pictures[number], at, ids[at] - self._first_ids[number]) for number, at in own.items()]

    def share_out(self, shares: list[list[Any]], in_step: bool) -> None:
        """Tell each rank's passes what they may keep. Sharded ranks work `in_step`, so they can keep nothing."""
        for share in shares:
            later: set[StepPicture] = set()
            for batch in reversed(share):
                trunk = batch.trunk if isinstance(batch, PackedRow) else None
                used = self._used_by(batch) | (self._used_by(trunk) if trunk else set())
                batch.pictures = PassPictures(self, used if in_step else used - later)
                if trunk and batch.ends_trunk:  # A trunk's backward pass is that of its last row.
                    trunk.pictures = batch.pictures
                later |= used
        for number in range(max(map(len, shares))) if in_step else ():
            passes = [share[number] for share in shares if number < len(share)]
            most = max(len(self._used_by(batch)) for batch in passes)
            for batch in passes:
                batch.pictures.tower_calls = most

    def _used_by(self, batch: Batch) -> set[StepPicture]:
        return {picture for picture, _, _ in self.find(batch.input_ids.ravel())}


@dataclass
class PassPictures:
    step: StepPictures
    last_use: set[StepPicture]
    """The pictures that no later pass takes over from this one."""
    tower_calls: int = 0
    """Sharded ranks must all call the vision tower this often."""
