"""Two ways to run a vision-language model on a pass that has pictures. `picture_probe` chooses between them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hftrain.data.picture_processor import PictureProcessor
from hftrain.devices.transfer import in_precision
from hftrain.methods.vision_sft.step_pictures import StepPicture
from hftrain.models.vision_language import picture_token_id, vision_tower
from hftrain.packed.attention import KeptAcrossPasses
from hftrain.packed.forward import Forward
from hftrain.packed.layouts import Batch, PackedRow, PaddedBatch

Found = list[tuple[StepPicture, np.ndarray, np.ndarray]]


@dataclass
class PictureForward(Forward):
    processor: PictureProcessor = field(kw_only=True)

    def pictures_in(self, batch: Batch) -> tuple[np.ndarray, Found]:
        """The batch's real ids, flat, and its pictures."""
        ids = batch.input_ids.ravel().copy()
        found = batch.pictures.step.find(ids)
        for picture, places, tokens in found:
            ids[places] = picture.ids[tokens]
        return ids, found

    @contextmanager
    def sparing_a_frozen_tower(self) -> Iterator[None]:
        """Activation checkpointing makes the tower's input need a gradient, which nothing would use."""
        was_enabled = torch.is_grad_enabled()
        with ExitStack() as stack:
            if was_enabled and (tower := self._frozen_tower) is not None:
                stack.callback(torch.set_grad_enabled, True)
                stack.enter_context(tower.register_forward_pre_hook(lambda *_: _set_gradients(False)))
                stack.enter_context(tower.register_forward_hook(lambda *_: _set_gradients(True)))
            yield

    @cached_property
    def _frozen_tower(self) -> nn.Module | None:
        tower = vision_tower(self.module)
        return None if tower is None or any(weight.requires_grad for weight in tower.parameters()) else tower


class OwnForward(PictureForward):
    """The model is given one example and its pixels, as its processor makes them. That suits any model."""

    def call(self, model: nn.Module, batch: Batch, calls: list[Any] | None = None, **inputs: Any) -> Any:
        ids, found = self.pictures_in(batch)
        starts = sorted(
            ((start, picture) for picture, places, tokens in found for start in places[tokens == 0].tolist()),
            key=lambda pair: pair[0],
        )
        pictures = [picture.stored | {"start": start, "stop": start + len(picture.ids)} for start, picture in starts]
        if not pictures and batch.pictures.tower_calls:  # After the text, a picture changes nothing.
            more, (dummy,) = self.processor.dummy
            pictures, ids = [dummy | {"start": len(ids), "stop": len(ids) + len(more)}], np.append(ids, more)
        if not pictures:
            return super().call(model, batch, calls)
        made = self.processor.inputs([(ids.tolist(), pictures)])
        own = made.pixels | made.by_token | {"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]}
        own = {name: self.tensor(value) if hasattr(value, "shape") else value for name, value in own.items()}
        with self.sparing_a_frozen_tower():
            return super().call(
                model, batch, calls, **in_precision(own, self.module.get_input_embeddings().weight.dtype)
            )


class SharedForward(PictureForward):
    """The model is given no pixels. Each picture's vectors are made once, and replace its tokens' embeddings."""

    def call(self, model: nn.Module, batch: Batch, calls: list[Any] | None = None, **inputs: Any) -> Any:
        ids, found = self.pictures_in(batch)
        by_token: dict[str, np.ndarray] = {}
        for picture, places, tokens in found:
            for name, values in picture.load(self.module).by_token.items():
                by_token.setdefault(name, np.zeros_like(ids))[places] = values[0, tokens]
        own = {name: values.reshape(batch.input_ids.shape) for name, values in (by_token | {"input_ids": ids}).items()}
        if (positions := _grid_positions(batch, found)) is not None:
            own["position_ids"] = positions
        with ExitStack() as stack:
            if found or batch.pictures.tower_calls:
                stack.enter_context(self._spliced(batch, ids, found))
            outputs = super().call(model, batch, calls, **{name: self.tensor(values) for name, values in own.items()})
        is_trunk = isinstance(batch, PackedRow) and batch.states is not None
        for picture in () if is_trunk else batch.pictures.last_use:
            picture.features = picture.inputs = None
        return outputs

    @contextmanager
    def _spliced(self, batch: Batch, ids: np.ndarray, found: Found) -> Iterator[None]:
        """The tower runs inside the model's own call, because that is where DDP, ZeRO-3 and FSDP expect it."""
        token = picture_token_id(self.module.config)
        places, rows, count = self.tensor(np.flatnonzero(ids == token)), np.zeros_like(ids), 0
        for picture, at, tokens in found:
            rows[at] = count + np.cumsum(picture.ids == token)[tokens] - 1
            count += int((picture.ids == token).sum())
        made: list[Tensor] = []

        def replace_embeddings(_: nn.Module, __: Any, embedded: Tensor) -> Tensor | None:
            if embedded.shape[:-1] != batch.input_ids.shape:
                return None
            with self.sparing_a_frozen_tower():
                features = [self._features(picture, batch) for picture, _, _ in found]
                features += [
                    self._dummy.encode(self.module, self.device) for _ in range(batch.pictures.tower_calls - len(found))
                ]
            made.append(torch.cat(features).to(embedded.dtype)[self.tensor(rows[ids == token])])
            return embedded.flatten(0, 1).index_copy(0, places, made[0][:, 0]).view_as(embedded)

        def add_to_later_layers(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if not made or made[0].shape[1] == 1:
                return None
            mask = self.tensor((ids == token).reshape(batch.input_ids.shape))
            return args, kwargs | {"visual_pos_masks": mask, "deepstack_visual_embeds": made[0].unbind(1)[1:]}

        with (
            self.module.get_input_embeddings().register_forward_hook(replace_embeddings),
            self.module.get_decoder().register_forward_pre_hook(add_to_later_layers, with_kwargs=True),
        ):
            yield

    def _features(self, picture: StepPicture, batch: Batch) -> Tensor:
        if picture.features is None:
            picture.features = KeptAcrossPasses(picture.encode(self.module, self.device))
            assert picture.inputs
            picture.inputs.pixels = {}
        return picture.features.live if picture in batch.pictures.last_use else picture.features.copy

    @cached_property
    def _dummy(self) -> StepPicture:
        ids, (stored,) = self.processor.dummy
        picture = StepPicture(np.asarray(ids), stored, self.processor)
        picture.load(self.module)
        return picture


def _set_gradients(enabled: bool) -> None:
    torch.set_grad_enabled(enabled)


def _grid_positions(batch: Batch, found: Found) -> np.ndarray | None:
    """A token's position on each axis is the sum of the moves of the tokens before it in its example."""
    in_trunk = []
    if isinstance(batch, PackedRow) and batch.trunk:
        in_trunk = batch.pictures.step.find(batch.trunk.input_ids.ravel())
    moves = [picture.moves for picture, _, _ in found + in_trunk if picture.moves is not None]
    if not moves or not len(moves[0]):
        return None
    beyond = np.zeros((len(moves[0]), batch.input_ids.size), np.int64)  # Beyond the usual move of one.
    for (_, places, tokens), own in zip(found, moves, strict=False):
        beyond[:, places] = own[:, tokens] - 1
    if isinstance(batch, PaddedBatch):
        rows = beyond.reshape(-1, *batch.input_ids.shape)
        return np.arange(batch.input_ids.shape[1]) + rows.cumsum(2) - rows
    assert isinstance(batch, PackedRow)
    changes = np.pad(beyond, ((0, 0), (1, 0)))  # A move counts from the next token to the end of its subtree.
    np.subtract.at(changes.T, batch.subtree_ends, beyond.T)
    for (_, _, tokens), own in zip(in_trunk, moves[len(found) :], strict=True):
        changes[:, 0] += (own[:, tokens] - 1).sum(1)
    return (batch.positions + changes.cumsum(1)[:, :-1])[:, None]
