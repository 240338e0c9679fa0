"""A vision-language model's own processor: the text that stands for a picture, and the inputs for its pixels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hftrain.config.schema import ModelConfig
from hftrain.errors import UserError, did_you_mean
from hftrain.media.stored import Stored, bytes_of, digest
from hftrain.models.vision_language import picture_settings, processor_files, processor_source

Shown = tuple[Sequence[int], Sequence[Stored]]
"""Token ids, and their pictures. The tokens of each are `start:stop`."""


@dataclass(frozen=True)
class Spelling:
    text: str
    """What the processor writes in place of the template's one token for a picture."""
    ids: list[int]
    """Its tokens from the first control token to the last. The words around a picture cannot change these."""


@dataclass
class PictureInputs:
    by_token: dict[str, np.ndarray]
    """Such as `token_type_ids`. Each has a row for each text, padded on the right."""
    pixels: dict[str, Any]
    """`pixel_values`, and what goes with them."""


class PictureProcessor:
    """It loads when it is first needed, so text alone needs no library for pictures."""

    def __init__(self, source: ModelConfig) -> None:
        self.source = source

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker loads its own."""
        return {"source": self.source}

    @cached_property
    def own(self) -> Any:
        import hftrain.media.pictures  # noqa: F401  It names the extra, if Pillow is missing.
        from hftrain.devices.patches import processor_without_video

        name, revision = processor_source(self.source)
        options = {"revision": revision, "trust_remote_code": self.source.trust_remote_code}
        try:
            own = processor_without_video(name, **options)
            images = own.image_processor
        except ImportError as error:
            raise UserError(f"Cannot load the processor of '{name}': {' '.join(str(error).split())}") from error
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f"model.name: cannot load the processor of '{name}': {str(error).strip().splitlines()[0]}\n"
                "Name a model that was saved with its processor."
            ) from error
        if self.source.processor_config:
            own.image_processor = self._changed(images, own._merge_kwargs()["images_kwargs"])
        return own

    def _changed(self, images: Any, overruled: Collection[str]) -> Any:
        from hftrain.media.pictures import decode_picture, sample_picture

        known = {*images.to_dict(), *images.valid_kwargs.__annotations__}
        for key in self.source.processor_config:
            if key not in known:
                hint = did_you_mean(key, known, "model.processor_config.")
                raise UserError(f"model.processor_config.{key} is not a setting of this model's processor.{hint}")
            if key in overruled:
                raise UserError(
                    f"model.processor_config.{key} would have no effect: the processor overrules it. Remove it."
                )
        try:
            changed = type(images).from_dict(picture_settings(processor_files(self.source)))
            changed([[decode_picture(sample_picture())]])
        except Exception as error:  # It checks no setting, and fails wherever one is used.
            raise UserError(
                f"model.processor_config: the processor cannot work with {self.source.processor_config}: {error}"
            ) from error
        return changed

    def spelling(self, picture: Any) -> Spelling:
        options = {"add_special_tokens": False, "return_text_replacement_offsets": True}
        found = self.own(text=[self.own.image_token], images=[[picture]], **options)
        ids, control = list(found["input_ids"][0]), self.own.tokenizer.added_tokens_decoder
        edges = [at for at, token in enumerate(ids) if token in control and control[token].content.strip()]
        return Spelling(found["text_replacement_offsets"][0][0]["replacement"], ids[edges[0] : edges[-1] + 1])

    def inputs(self, rows: Sequence[Shown]) -> PictureInputs:
        """For these texts as one batch. Each has at least one picture."""
        import torch

        from hftrain.media.pictures import decode_picture

        images = [[decode_picture(bytes_of(picture)) for picture in pictures] for _, pictures in rows]
        texts = [self.own.image_token * len(each) for each in images]
        with torch.autocast("cpu", enabled=False):
            found = dict(
                self.own(text=texts, images=images, add_special_tokens=False, padding=True, return_tensors="pt")
            )
        own_ids = found.pop("input_ids")
        names = [name for name, value in found.items() if "type_ids" in name and value.shape == own_ids.shape]
        by_token = {name: np.zeros((len(rows), max(len(ids) for ids, _ in rows)), np.int64) for name in names}
        for row, (ids, pictures) in enumerate(rows):
            places = [slice(picture["start"], picture["stop"]) for picture in pictures]
            for place, own in zip(places, find_each(own_ids[row].tolist(), [ids[at] for at in places]), strict=True):
                for name in names:
                    by_token[name][row, place] = found[name][row, own]
        return PictureInputs(by_token, {k: v for k, v in found.items() if k not in (*names, "attention_mask")})

    @cached_property
    def dummy(self) -> Shown:
        """For probes, and for a rank that has no picture when the others need its part of the vision tower."""
        from hftrain.media.pictures import decode_picture, sample_picture

        data = sample_picture()
        ids = self.spelling(decode_picture(data)).ids
        return ids, [{"file": "", "path": None, "data": data, "content": digest(data), "start": 0, "stop": len(ids)}]


def find_each(ids: list[int], wanted: Sequence[Sequence[int]]) -> list[slice]:
    """Where these stretches are, one after the other. It raises ValueError if one is missing."""
    places, at = [], 0
    for stretch in map(list, wanted):
        while ids[(at := ids.index(stretch[0], at)) : at + len(stretch)] != stretch:
            at += 1
        places.append(slice(at, at + len(stretch)))
        at += len(stretch)
    return places
