"""An exponential moving average of the trained weights, which is what gets evaluated and exported."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from hftrain.console import log
from hftrain.devices.engine import own_part
from hftrain.devices.shards import drop_gathered, load_parts, save_parts
from hftrain.errors import UserError

_STATE = "ema_state"


class Ema(TrainerCallback):
    """With `warm_up`, the decay at step n is at most (1 + n) / (10 + n), so that the first weights soon fade."""

    def __init__(self, trainer: Trainer, decay: float = 0.999, warm_up: bool = True) -> None:
        if not isinstance(decay, float | int) or not 0 < decay < 1:
            raise UserError(f"The EMA callback has decay={decay}. It should be between 0 and 1, such as 0.999.")
        self.trainer, self.decay, self.warm_up = trainer, decay, warm_up
        self.parameters: list[Tensor] = []
        self.average: list[Tensor] = []
        self.in_use = False
        # No event comes before an evaluation, and the callbacks that generate after it need the average too.
        trainer.evaluate = self.averaged()(trainer.evaluate)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = self.trainer.model
        drop_gathered(model)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.average = [own_part(parameter).to(torch.float32, copy=True) for parameter in self.parameters]
        if args.resume_from_checkpoint and not load_parts(self.average, _STATE, model, args):
            log.warning("%s has no moving average, so one starts from its weights.", args.resume_from_checkpoint)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        decay = min(self.decay, (1 + step) / (10 + step)) if self.warm_up else self.decay
        for average, parameter in zip(self.average, self.parameters, strict=True):
            average.lerp_(own_part(parameter).float(), 1 - decay)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # ema/ is a model to export, in the weights' own type. Resuming needs the float32 state.
        save_parts(self.average, _STATE, self.trainer.model, args, state.global_step)
        with self.averaged():
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}", "ema")
            self.trainer.save_model(str(folder), _internal_call=True)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the average in the model for a while."""
        if self.in_use or not self.average:
            yield
            return
        trained = [own_part(parameter).to("cpu", copy=True) for parameter in self.parameters]
        self.in_use = True
        try:
            self._set(self.average)
            yield
        finally:
            self._set(trained)
            self.in_use = False

    def _set(self, values: list[Tensor]) -> None:
        drop_gathered(self.trainer.model)
        for parameter, value in zip(self.parameters, values, strict=True):
            own_part(parameter).copy_(value)
        if getattr(self.trainer, "use_vllm", False):  # TRL sends the weights to vLLM only when the step has changed.
            self.trainer._last_loaded_step = -1
