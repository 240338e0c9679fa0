"""One class for each picture, with any image model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from hftrain.batching.class_means import start_from_class_means
from hftrain.batching.media_trainer import MediaBatch, MediaTrainer
from hftrain.data.media_encoder import MEDIA_COLUMNS, MediaEncoder
from hftrain.errors import UserError
from hftrain.media.pictures import decode_picture, random_crop, thumbnail_url
from hftrain.methods.classify import ClassifyEncoder, classification_scores
from hftrain.models.head_labels import labels_in
from hftrain.models.load import load_model_config
from hftrain.models.source import model_json, resolve_model
from hftrain.records import Example, Record
from hftrain.traits import StartingPoint

_USUAL_PATCH = 16  # By this a convolutional network's pictures are counted in tokens too.
_ENOUGH_TO_CHECK = (64, 64)


class ImageEncoder(MediaEncoder, ClassifyEncoder):
    schema = pa.schema(MEDIA_COLUMNS | {"label": pa.int32()})
    medium = "image"

    def label_of(self, record: Record) -> str | None:
        return record.values["label"]

    def known_labels(self) -> list[str]:
        """Only those of a fine-tuned head, which has a `problem_type`. ImageNet's has `lemon` and `orange` too."""
        saved = model_json(resolve_model(str(self.config.model.name)), "config.json", self.config.model.revision)
        return labels_in(saved) if saved.get("problem_type") else []

    def settings(self) -> Any:
        return [self.labels, self._positions]

    def encode(self, record: Record) -> list[Example]:
        return [inputs | {"label": self.id_of(record.values["label"])} for inputs in self.inputs(record)]

    def inputs(self, record: Record) -> list[Example]:
        columns, _ = self.examine(record.values["image"], lambda data: decode_picture(data, _ENOUGH_TO_CHECK))
        return [columns | {"positions": self._positions}]

    def load(self, example: Example, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        picture, augment = decode_picture(self.bytes_of(example)), self.config.trainer.options.get("augment", "none")
        if rng and augment != "none":
            picture = random_crop(picture, rng, may_flip=augment == "crop_and_flip")
        return {"pixel_values": self._pixels(picture)}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        batch = {"pixel_values": torch.from_numpy(np.stack([each["pixel_values"] for each in self.loaded(examples)]))}
        return batch | (
            {"labels": torch.tensor([each["label"] for each in examples])} if "label" in examples[0] else {}
        )

    def describe(self, example: Example) -> dict[str, Any]:
        return MediaEncoder.describe(self, example | {"label": self.labels[example["label"]]})

    def preview(self, example: Example) -> str:
        return thumbnail_url(self.bytes_of(example))

    def _pixels(self, picture: Any) -> np.ndarray:
        return self.processor(picture, return_tensors="pt")["pixel_values"][0].numpy()

    @cached_property
    def _positions(self) -> int:
        from PIL import Image

        wide, tall = (self._pixels(Image.new("RGB", size)).shape for size in ((96, 64), (64, 96)))
        if wide != tall:
            raise UserError(
                f"The processor of {self.config.model.name} keeps each picture's shape, so pictures cannot share a "
                "pass. In a copy of the model, give its preprocessor_config.json a `size` with a height and a width."
            )
        config = load_model_config(self.model_source)
        patch = getattr(getattr(config, "vision_config", config), "patch_size", None)
        patch = patch if isinstance(patch, int) and patch >= 8 else _USUAL_PATCH  # Small patches are soon pooled.
        return max(wide[1] * wide[2] // patch**2, 1)


class ImageTrainer(MediaTrainer):
    starting_point = StartingPoint(rate=1.2e-5, epochs=2, metric="accuracy", greater_is_better=True)

    def start_head(self) -> str | None:
        return start_from_class_means(self)

    def __init__(self, augment: Literal["none", "crop", "crop_and_flip"] = "crop", **kwargs: Any) -> None:
        """The option is checked by this signature, and used by the encoder."""
        super().__init__(**kwargs)

    def summed_loss(self, model: nn.Module, batch: MediaBatch) -> Tensor:
        logits = model(pixel_values=batch.inputs["pixel_values"])["logits"].float()
        smoothing = self.args.label_smoothing_factor if model.training else 0.0
        losses = functional.cross_entropy(logits, batch.inputs["labels"], reduction="none", label_smoothing=smoothing)
        self.note_losses(batch.indices, losses[: batch.size])
        if not model.training:
            self.note_guesses(batch, [cast(ImageEncoder, self.encoder).labels[at] for at in logits.argmax(-1).tolist()])
        return losses[: batch.size].sum()

    def measures(self, answers: list[str], guesses: list[str]) -> dict[str, float]:
        return classification_scores(list(zip(answers, guesses, strict=True)))
