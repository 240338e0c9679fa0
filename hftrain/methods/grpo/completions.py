"""GRPO can train for several steps on one generation's completions, so a checkpoint between them must hold those."""

import math
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers import TrainerCallback

from hftrain.console import log


class KeepCompletions(TrainerCallback):
    """Alone, TRL resumes by sampling again, from weights that have moved since."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._is_mid_generation(args):
            checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
            torch.save(self.trainer._buffered_inputs, _own_file(checkpoint, args))

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **kwargs: Any) -> None:
        if not args.resume_from_checkpoint:
            return
        # TRL counts passes as if every step had equally many, but an epoch's last step can have fewer.
        passes, per_step = len(train_dataloader), args.gradient_accumulation_steps
        epochs, steps = divmod(state.global_step, math.ceil(passes / per_step))
        self.trainer._step = epochs * passes + steps * per_step
        if not self._is_mid_generation(args):
            self.trainer._buffered_inputs = []  # With None, TRL would go back to its own count.
        elif (path := _own_file(Path(args.resume_from_checkpoint), args)).is_file():
            saved = torch.load(path, map_location="cpu", weights_only=True)
            self.trainer._buffered_inputs = send_to_device(saved, args.device)
        else:
            log.warning(
                "%s is partway through a generation, and has no completions for these processes and batch sizes. "
                "They are sampled again, so the run will differ slightly from an unbroken one.",
                args.resume_from_checkpoint,
            )

    def _is_mid_generation(self, args: Any) -> bool:
        return bool(self.trainer._step % (args.steps_per_generation * args.num_iterations))


def _own_file(checkpoint: Path, args: Any) -> Path:
    """Named after the way in which a generation is cut up, because it fits no other."""
    batches = f"{args.steps_per_generation}x{args.per_device_train_batch_size}"
    return checkpoint / f"completions-{batches}-{args.process_index}-of-{args.world_size}.pt"
