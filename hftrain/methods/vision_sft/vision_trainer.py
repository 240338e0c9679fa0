"""`SftTrainer`, with each picture encoded once a step, however many of its rows ask about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from pydantic import PositiveInt

from hftrain.batching.loader import StepLoader
from hftrain.batching.media_trainer import loader_workers
from hftrain.data.picture_processor import PictureProcessor
from hftrain.methods.sft import SftTrainer
from hftrain.methods.vision_sft.picture_passes import OwnForward, PictureForward
from hftrain.methods.vision_sft.picture_probe import choose_picture_forward
from hftrain.methods.vision_sft.step_pictures import StepPictures, alone
from hftrain.methods.vision_sft.vision_encoder import VisionEncoder
from hftrain.models.vision_language import save_processor
from hftrain.packed.layouts import FILLER, pack_row, pad_batch, to_items
from hftrain.packed.packing import pack, padded_groups, split_by_rank
from hftrain.records import Example


class VisionTrainer(SftTrainer):
    def __init__(self, rows_together: PositiveInt = 4, **kwargs: Any) -> None:
        """A shuffle keeps up to `rows_together` rows about one picture next to each other, so they share its work."""
        super().__init__(**kwargs)
        self.rows_together = rows_together

    @cached_property
    def processor(self) -> PictureProcessor:
        return cast(VisionEncoder, self.task_encoder).processor

    def prepare(self) -> None:
        super().prepare()
        held_out = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if any(map(_may_have_pictures, [self.train_dataset, *held_out])):
            self.forward = choose_picture_forward(self, self.forward, self.processor, self.run_config.packing.enabled)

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
        if not isinstance(loader, StepLoader) or not _may_have_pictures(self.train_dataset):
            return loader
        if (subjects := _subjects(self.train_dataset)) is not None:
            loader.plan.keep_together(subjects, self.rows_together)
        workers = loader_workers(self.run_config, self.args)
        share = _OwnShare(self.processor, self.args.process_index, self.args.world_size)
        return StepLoader(loader.plan, workers, share) if workers else loader

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            save_processor(self.processor.source, Path(output_dir or self.args.output_dir))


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


def _may_have_pictures(dataset: Any) -> bool:
    if dataset is None:
        return False
    subjects = _subjects(getattr(dataset, "examples", dataset))
    return subjects is None or any(subjects)
