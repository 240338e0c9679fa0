"""Finish Trainer's resume. Alone, it forgets some state, and lets the checkpoint overrule the config."""

from typing import Any

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from hftrain.runs.metrics import EARLIER
from hftrain.runs.resume import Start

_OPTIMIZER_SETTINGS = ("lr", "initial_lr", "weight_decay", "betas", "eps", "momentum")


class Restore(TrainerCallback):
    def __init__(self, trainer: Trainer, start: Start, forget_scores: bool) -> None:
        self.trainer = trainer
        self.start = start
        self.forget_scores = forget_scores
        self.configured: list[dict[str, Any]] = []
        if start.reschedule:
            self._note_configured_optimizer()

    def _note_configured_optimizer(self) -> None:
        """No event falls between building the optimizer and loading the old settings over it, but this call does."""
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
        if self.start.reschedule:
            self._apply_configured_optimizer()
        if self.forget_scores:
            self._forget_scores(state)

    def _forget_scores(self, state: Any) -> None:
        """Everything that waits for a score to improve begins again."""
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        state.log_history = [
            {EARLIER * name.startswith("eval_") + name: value for name, value in row.items()}
            for row in state.log_history
        ]
        for callback in self.trainer.callback_handler.callbacks:
            if isinstance(callback, EarlyStoppingCallback):
                callback.early_stopping_patience_counter = 0
        scheduler = getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        if hasattr(scheduler, "num_bad_epochs"):  # It lowers the learning rate on a plateau.
            scheduler.best, scheduler.num_bad_epochs = float("inf" if scheduler.mode == "min" else "-inf"), 0

    def _restore_callbacks(self, state: Any) -> None:
        """Such as early stopping's count. Trainer's own option for this also reorders them and restores old options."""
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
