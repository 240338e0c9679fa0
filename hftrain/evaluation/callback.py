"""Task metrics and early stopping, as callbacks for any Trainer."""

import math
import time
from typing import Any

from transformers import TrainerCallback

from hftrain.config.evaluation import METRICS, EvaluationConfig
from hftrain.console import log
from hftrain.errors import UserError
from hftrain.evaluation.randomness import RandomState
from hftrain.evaluation.reply_metrics import ReplyMetrics


def metric_callbacks(
    settings: EvaluationConfig, replies: ReplyMetrics | None, trainer: Any, scores_first: bool
) -> list[TrainerCallback]:
    """Add these before any callback that reads the metrics of an evaluation."""
    args = trainer.args
    watched = (args.metric_for_best_model or "loss").removeprefix("eval_")
    if watched in METRICS and watched not in settings.names and not _may_score_by_itself(trainer):
        raise UserError(f"args.metric_for_best_model={watched} is not computed. Add evaluation.metrics=[{watched}].")
    if settings.patience and trainer.eval_dataset is None:
        raise UserError("evaluation.patience needs eval data. Set data.eval, or hold some out with data.eval_fraction.")
    if settings.patience and args.eval_strategy == "no":
        raise UserError("evaluation.patience needs evaluations. Set args.eval_strategy to epoch or steps.")
    callbacks: list[TrainerCallback] = []
    if replies:
        callbacks.append(ScoreReplies(replies, trainer))
    if scores_first and args.eval_strategy != "no":
        args.eval_on_start = True
        callbacks.append(UndoFirstEvaluation())
    if settings.patience:
        callbacks.append(EarlyStop(f"eval_{watched}", settings.patience))
    return callbacks


def _may_score_by_itself(trainer: Any) -> bool:
    """A Trainer of the user's own may compute ROUGE, in `compute_metrics`, `eval_scores` or `evaluate`."""
    methods = [getattr(trainer, name, None) for name in ("eval_scores", "evaluate")]
    packages = {getattr(method, "__module__", "").partition(".")[0] for method in methods if method}
    return trainer.compute_metrics is not None or not packages <= {"hftrain", "transformers", "trl"}


class ScoreReplies(TrainerCallback):
    def __init__(self, replies: ReplyMetrics, trainer: Any) -> None:
        self.replies, self.trainer = replies, trainer
        self.scored_step = -1
        self.scores: dict[str, float] = {}

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        if self.scored_step != state.global_step:  # A plain Trainer calls this once for each eval source.
            started, random_state = time.perf_counter(), RandomState()
            self.scores = self.replies.score(self.replies.answer(self.trainer))
            random_state.restore()  # A user's function may draw numbers.
            self.scored_step = state.global_step
            self.trainer.log(self.scores | {"eval_generation_runtime": round(time.perf_counter() - started, 3)})
        metrics.update(self.scores)


class UndoFirstEvaluation(TrainerCallback):
    """Scoring the untrained model must not shift training's random numbers, but a DataLoader draws one."""

    before: RandomState | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.before = RandomState() if args.eval_on_start else None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.before:
            self.before.restore()
        self.before = None


class EarlyStop(TrainerCallback):
    """It has no state of its own: it reads the log history, which every checkpoint holds."""

    def __init__(self, metric: str, patience: int) -> None:
        self.metric, self.patience = metric, patience

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        sign = 1 if args.greater_is_better else -1
        history = {row["step"]: row[self.metric] for row in state.log_history if self.metric in row and row["step"]}
        steps = list(history)
        if not steps:
            return
        best = max(steps, key=lambda step: sign * history[step] if math.isfinite(history[step]) else -math.inf)
        if len(steps) - 1 - steps.index(best) >= self.patience and not control.should_training_stop:
            log.info("Stopping early: %s has not improved on %.4f, at step %d.", self.metric, history[best], best)
            control.should_training_stop = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Only by now has every source of the last evaluation been logged.
        last = [row for row in state.log_history[-64:] if row["step"] == state.global_step]
        names = sorted({name for row in last for name in row if name.startswith("eval_")})
        if names and self.metric not in names:
            raise UserError(
                f"evaluation.patience watches {self.metric}, which is not computed. Set args.metric_for_best_model "
                f"to one of: {', '.join(names)}."
            )
