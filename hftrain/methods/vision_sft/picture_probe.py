"""Find out, on the real model, whether a picture can be shared and packed, and still give what its own pass gives."""

from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from hftrain.console import log
from hftrain.data.picture_processor import PictureProcessor
from hftrain.kernels.agreement import distance
from hftrain.methods.vision_sft.picture_passes import OwnForward, PictureForward, SharedForward
from hftrain.methods.vision_sft.step_pictures import StepPictures
from hftrain.out_of_memory import is_out_of_memory
from hftrain.packed.forward import Forward
from hftrain.packed.layouts import Batch, pack_row, pad_batch, to_items
from hftrain.packed.probe import has_low_precision
from hftrain.records import IGNORE

_WORDS = 4  # Before the picture. As many follow it.


def choose_picture_forward(trainer: Any, for_text: Forward, processor: PictureProcessor, enabled: bool) -> Forward:
    """The fastest exact way, given the one that suits text alone. One line says which it is."""
    common = {"module": for_text.module, "device": for_text.device, "sharded": for_text.sharded, "processor": processor}
    own = OwnForward(transform=for_text.transform, **common)
    shared = [
        SharedForward(kernel=kernel, transform=for_text.transform, **common) for kernel in (None, for_text.kernel)
    ]
    chosen, reason = 0, "packing.enabled=false" if not enabled else "args.torch_compile needs the model's own pass"
    if enabled and not trainer.args.torch_compile:
        was_training = trainer.model.training
        trainer.model.eval()
        try:
            with torch.no_grad(), trainer.accelerator.autocast():
                tolerance = 6e-2 if has_low_precision(for_text.module, trainer.args) else 2e-4
                chosen, reason = _exact_ways(trainer.model, own, shared[: 1 + bool(for_text.kernel)], tolerance)
        finally:
            trainer.model.train(was_training)
    chosen = min(gather_object([chosen]))
    if chosen == 2:
        log.info("Pictures   each is encoded once a step, and its tokens are computed once")
    elif chosen == 1:
        log.info("Pictures   each is encoded once a step, but their rows are padded%s", reason and f": {reason}")
    else:
        log.info("Pictures   each row has a pass of its own: %s", reason or "the ranks disagree")
    return [own, *shared][chosen]


def _exact_ways(model: nn.Module, own: OwnForward, ways: list[SharedForward], tolerance: float) -> tuple[int, str]:
    """How many of the ways are exact, and why the next is not."""
    ids, (picture,) = own.processor.dummy
    words = np.random.default_rng(0).integers(own.vocabulary // 8, own.vocabulary // 2, 3 * _WORDS).tolist()
    shown = [picture | {"start": _WORDS, "stop": _WORDS + len(ids)}]
    examples = [
        {
            "input_ids": [*words[:_WORDS], *ids, *ending],
            "labels": [IGNORE] * (_WORDS + len(ids)) + ending,
            "pictures": shown,
            "subject": "",
        }
        for ending in (words[_WORDS:-_WORDS], words[-_WORDS:])
    ]
    items = to_items(examples)
    alone, *batches = [pack_row(items) if way.kernel else pad_batch(items[-1:]) for way in [own, *ways]]
    StepPictures(examples, own.processor).share_out([[alone, *batches]], in_step=False)

    def hidden_states(forward: PictureForward, batch: Batch) -> list[Tensor]:
        """Those of the last item: of the start that both have, and of its own ending."""
        with forward.attention(), forward.head_replaced(lambda hidden, _: hidden):
            states = forward.call(model, batch)["logits"][0].float().cpu()
        return [states[: _WORDS + len(ids)], states[1 - _WORDS :]]

    expected = hidden_states(own, alone)
    for number, way in enumerate(ways):
        try:
            found = hidden_states(way, batches[number])
        except Exception as error:  # A model that takes pictures in another way can fail in any way.
            if is_out_of_memory(error):
                raise
            log.debug("The picture probe failed", exc_info=True)
            found = None
        if found is None or not all(each < tolerance for each in map(distance, found, expected)):
            packed = "a picture's tokens attend otherwise than text does"
            return number, packed if way.kernel else "the model does more with one than put it among the embeddings"
    return len(ways), ""
