"""Finish Trainer's resume. Alone, it forgets some state, and lets the checkpoint overrule the config."""

from pathlib import Path
from typing import Any

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from hftrain.console import log
from hftrain.runs.metrics import EARLIER
from hftrain.runs.resume import Start

_OPTIMIZER_SETTINGS = ("lr", "initial_lr", "weight_decay", "betas", "eps", "momentum")


class Restore(TrainerCallback):
    def __init__(self, trainer: Trainer, start: Start) -> None:
        self.trainer = trainer
        self.start = start
        self.forget_scores = False
        self.configured: list[dict[str, Any]] = []
        if start.optimizer_outdated:
            self._note_configured_optimizer()

    def _note_configured_optimizer(self) -> None:
        """Note the new optimizer's settings before the saved ones overwrite them. No callback runs at that moment."""
        create_scheduler = self.trainer.create_scheduler

        def create_and_note(*args: Any, **kwargs: Any) -> Any:
            scheduler = create_scheduler(*args, **kwargs)
            groups = getattr(self.trainer.optimizer, "param_groups", [])
            self.configured = [{key: group[key] for key in _OPTIMIZER_SETTINGS if key in group} for group in groups]
            return scheduler

        self.trainer.create_scheduler = create_and_note

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)
        self._restore_callbacks(state)
        if unlogged := self.start.manifest.get("unlogged_loss"):
            # The next logged loss is then the mean over the same steps as in an unbroken run.
            self.trainer._tr_loss += unlogged["sum"]
            self.trainer._globalstep_last_logged = unlogged["since"]
        if sums := self.start.manifest.get("unlogged"):  # A method's own, such as those behind its mean reward.
            self.trainer.unlogged = sums
        if self.start.optimizer_outdated:
            self._apply_configured_optimizer()
        if self.forget_scores:
            self._forget_scores(state)

    def _forget_scores(self, state: Any) -> None:
        """Everything that waits for a score to improve begins again."""
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        state.log_history = [
            {EARLIER + name if name.startswith("eval_") else name: value for name, value in row.items()}
            for row in state.log_history
        ]
        for callback in self.trainer.callback_handler.callbacks:
            if isinstance(callback, EarlyStoppingCallback):
                callback.early_stopping_patience_counter = 0
        scheduler = getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        if hasattr(scheduler, "num_bad_epochs"):  # It lowers the learning rate on a plateau.
            scheduler.best, scheduler.num_bad_epochs = float("inf" if scheduler.mode == "min" else "-inf"), 0

    def _restore_callbacks(self, state: Any) -> None:
        """Restore state such as early stopping's count. Trainer's own way reorders them and undoes new options."""
        callbacks = [item for item in self.trainer.callback_handler.callbacks if isinstance(item, ExportableState)]
        for name in {type(callback).__name__ for callback in callbacks}:
            same_class = [callback for callback in callbacks if type(callback).__name__ == name]
            saved = state.stateful_callbacks.setdefault(name, {})
            latest = saved[-len(same_class) :] if isinstance(saved, list) else [saved]
            for callback, stored in zip(same_class, latest, strict=False):
                for attribute, value in stored.get("attributes", {}).items():
                    setattr(callback, attribute, value)
        state.stateful_callbacks.setdefault("TrainerControl", {})

    def _apply_configured_optimizer(self) -> None:
        groups = self.trainer.optimizer.param_groups
        for group, settings in zip(groups, self.configured, strict=True):
            group.update(settings)
        scheduler = getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [group.get("initial_lr", group["lr"]) for group in groups]
        if hasattr(scheduler, "lr_lambdas"):
            for group, base, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
                group["lr"] = base * factor(scheduler.last_epoch)
        scheduler._last_lr = [group["lr"] for group in groups]


def shuffles_with_global_generator(args: Any) -> bool:
    """With such a sampler, a resume within an epoch would shuffle anew, unless `KeepEpochOrder` is on."""
    strategy = args.train_sampling_strategy
    return strategy == "group_by_length" or (strategy == "random" and not args.accelerator_config.use_seedable_sampler)


class KeepEpochOrder(TrainerCallback):
    """Saves the generator's state at the epoch's start, to shuffle with it again. Trainer then loads the step's."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.at_begin: torch.Tensor | None = None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.at_begin is None and (checkpoint := args.resume_from_checkpoint):
            # For several processes, Accelerate gives a random sampler a generator of its own.
            can_restore = args.world_size == 1 or args.train_sampling_strategy != "random"
            if can_restore and float(state.epoch).is_integer():
                self.trainer._load_rng_state(checkpoint)
            elif can_restore and _own_file(checkpoint, args).is_file():
                torch.set_rng_state(torch.load(_own_file(checkpoint, args), weights_only=True))
            else:
                log.warning("The order of the examples was not saved, so the run will differ from an unbroken one.")
        self.at_begin = torch.get_rng_state()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch.save(self.at_begin, _own_file(Path(args.output_dir, f"checkpoint-{state.global_step}"), args))


def _own_file(checkpoint: str | Path, args: Any) -> Path:
    return Path(checkpoint, f"epoch_order_{args.process_index}.pt")
