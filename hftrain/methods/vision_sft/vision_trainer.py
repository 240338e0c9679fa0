"""`SftTrainer`, with each picture encoded once a step, however many of its rows ask about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from torch import Tensor

from hftrain.batching.loader import Step, StepLoader
from hftrain.batching.media_trainer import loader_workers
from hftrain.data.picture_processor import PictureProcessor
from hftrain.methods.sft import SftTrainer
from hftrain.methods.vision_sft.picture_passes import OwnForward, PictureForward
from hftrain.methods.vision_sft.picture_probe import choose_picture_forward
from hftrain.methods.vision_sft.step_pictures import StepPictures, alone
from hftrain.methods.vision_sft.vision_encoder import VisionEncoder
from hftrain.packed.forward import Forward
from hftrain.packed.layouts import FILLER, pack_row, pad_batch, to_items
from hftrain.packed.packing import pack, padded_groups, split_by_rank
from hftrain.records import Example
from hftrain.traits import StartingPoint


class VisionTrainer(SftTrainer):
    starting_point = StartingPoint(rate=1e-4, epochs=1)
    _for_pictures: Forward | None
    _has_pictures = False
    """Whether the step or the evaluation at hand has any. One that has none is run as any text is."""

    @cached_property
    def processor(self) -> PictureProcessor:
        return cast(VisionEncoder, self.task_encoder).processor

    def prepare(self) -> None:
        super().prepare()
        self._for_text, self._for_pictures = self.forward, None
        if _has_pictures(self.train_dataset):  # Otherwise this waits for the first picture, which may never come.
            self._choose_forward(True)

    def training_step(self, model: Any, inputs: Step, num_items_in_batch: Any = None) -> Tensor:
        self._has_pictures = any(example["pictures"] for example in inputs["examples"])
        return super().training_step(model, inputs, num_items_in_batch)

    def eval_chunks(self, dataset: Any) -> Iterator[list[Example]]:
        self._has_pictures = _has_pictures(dataset)
        return super().eval_chunks(dataset)

    def passes(self) -> Any:
        self._choose_forward(self._has_pictures)
        return super().passes()

    def _choose_forward(self, has_pictures: bool) -> None:
        if has_pictures and not self._for_pictures:
            enabled = self.run_config.packing.enabled
            self._for_pictures = choose_picture_forward(self, self._for_text, self.processor, enabled)
        self.forward = (has_pictures and self._for_pictures) or self._for_text

    def split(self, examples: Sequence[Example]) -> list[list[Any]]:
        if not isinstance(self.forward, PictureForward):
            return super().split(examples)
        items, in_step = to_items(examples, self.limits.rope_boundary), self.forward.sharded
        shares = [self._passes(share) for share in split_by_rank(items, self.args.world_size)]
        count = max(1, *map(len, shares)) if in_step else 1
        layout = pack_row if self.forward.kernel else pad_batch
        shares = [share + [layout([FILLER]) for _ in range(count - len(share))] for share in shares]
        StepPictures(examples, self.processor).share_out(shares, in_step)
        return shares

    def _passes(self, items: list[Any]) -> list[Any]:
        if self.forward.kernel:
            return pack(items, self.limits)
        if isinstance(self.forward, OwnForward):
            return [pad_batch([item]) for item in items]
        (groups,) = padded_groups([len(item.ids) for item in items], self.limits, 1)
        return [pad_batch([items[index] for index in group]) for group in groups]

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if not isinstance(loader, StepLoader) or not _has_pictures(self.train_dataset):
            return loader
        if (subjects := _subjects(self.train_dataset)) is not None:
            loader.plan.keep_together(subjects, self.run_config.data.rows_together)
        workers = loader_workers(self.run_config, self.args)
        share = _OwnShare(self.processor, self.args.process_index, self.args.world_size)
        return StepLoader(loader.plan, workers, share) if workers else loader


@dataclass
class _OwnShare:
    """For a loader's worker: processes the pictures of a rank's examples, each once."""

    processor: PictureProcessor
    rank: int
    ranks: int

    def __call__(self, examples: list[Example], step: int) -> list[Example]:
        seen = set()
        for item in split_by_rank(to_items(examples), self.ranks)[self.rank]:
            for picture in examples[item.index]["pictures"]:
                if picture["content"] not in seen:
                    seen.add(picture["content"])
                    picture["loaded"] = self.processor.inputs([alone(examples[item.index]["input_ids"], picture)])
        return examples


def _subjects(dataset: Any) -> np.ndarray | None:
    """Each example's. A stream's are not known, and a mixture has an order of its own."""
    if not hasattr(dataset, "select_columns"):
        return None
    return dataset.select_columns("subject").with_format("arrow")[:]["subject"].to_numpy()


def _has_pictures(dataset: Any) -> bool:
    subjects = _subjects(getattr(dataset, "examples", dataset))
    return subjects is not None and any(subjects)
