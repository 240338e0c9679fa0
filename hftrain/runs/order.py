"""Some of Trainer's samplers shuffle with the global generator, so a resume within an epoch would shuffle anew."""

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from hftrain.console import log


def shuffles_with_global_generator(args: Any) -> bool:
    strategy = args.train_sampling_strategy
    return strategy == "group_by_length" or (strategy == "random" and not args.accelerator_config.use_seedable_sampler)


class KeepEpochOrder(TrainerCallback):
    """Saves the generator as the epoch found it. Trainer loads the checkpoint's own once the epoch is shuffled."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.at_begin: torch.Tensor | None = None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.at_begin is None and (checkpoint := args.resume_from_checkpoint):
            # For several processes, Accelerate gives a random sampler a generator of its own.
            is_kept = args.world_size == 1 or args.train_sampling_strategy != "random"
            if is_kept and float(state.epoch).is_integer():
                self.trainer._load_rng_state(checkpoint)
            elif is_kept and _own_file(checkpoint, args).is_file():
                torch.set_rng_state(torch.load(_own_file(checkpoint, args), weights_only=True))
            else:
                log.warning("The order of the examples was not saved, so the run will differ from an unbroken one.")
        self.at_begin = torch.get_rng_state()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch.save(self.at_begin, _own_file(Path(args.output_dir, f"checkpoint-{state.global_step}"), args))


def _own_file(checkpoint: str | Path, args: Any) -> Path:
    return Path(checkpoint, f"epoch_order_{args.process_index}.pt")
