"""When to log, evaluate, save and stop.

Everything that belongs to a step happens once, in that order, before the next step. A checkpoint therefore
holds all that its step did, and is never written to again.
"""

import math
import time
from typing import Any

import torch
from transformers import DefaultFlowCallback, Trainer, TrainerCallback

from hftrain.config.checkpointing import CheckpointsConfig, saving_arguments, seconds
from hftrain.console import log
from hftrain.devices.engine import own_part
from hftrain.errors import Diverged, Interrupted, UserError
from hftrain.runs import checkpoints, ranks
from hftrain.runs.folder import STOP_FILE
from hftrain.runs.quality import watched_metric
from hftrain.runs.resume import Start
from hftrain.runs.saver import Saver
from hftrain.runs.stop import Stop
from hftrain.runs.stored import Manifest, Score
from hftrain.traits import KeepsRunningSums

_OVERFLOW_REMEDY = " Some models overflow in fp16: set model.dtype=float32 without args.fp16, or use a GPU with bf16."
_STEPS_BETWEEN_NAN_CHECKS = {"cpu": 1, "other": 10}


def check_saving(args: Any) -> None:
    if args.save_only_model:
        raise UserError(
            "args.save_only_model leaves out what a run needs to resume. Remove it; args.save_total_limit=1 and the "
            "hook that deletes checkpoints save disk space."
        )
    if args.save_on_each_node:
        raise UserError("args.save_on_each_node is not supported. Put output_dir on a disk that every node shares.")
    if args.metric_for_best_model and args.eval_strategy == "no":
        raise UserError(
            f"Finding the best checkpoint by {args.metric_for_best_model} needs evaluation. Set data.eval, and leave "
            "args.eval_strategy at epoch or steps."
        )


def take_over_saving(args: Any, user_args: dict[str, Any], start: Start) -> None:
    """Turn off what Trainer would do differently, or a second time."""
    for name, value in saving_arguments(user_args).items():
        setattr(args, name, value)
    args.resume_from_checkpoint = start.checkpoint and str(start.checkpoint)
    args.logging_nan_inf_filter = args.restore_callback_states_from_checkpoint = False
    args.eval_on_start &= start.step == 0
    if args.ignore_data_skip:
        log.warning("args.ignore_data_skip is not used, because a resume would then repeat examples.")
        args.ignore_data_skip = False


class StepFlow(DefaultFlowCallback):
    """Trainer's schedule, with the work of an epoch's end moved into that epoch's last step."""

    epoch_ended_at = -1

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        super().on_step_end(args, state, control, **kwargs)
        if float(state.epoch).is_integer() or control.should_training_stop:
            self.on_epoch_end(args, state, control, **kwargs)
        return control

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        # on_step_end has handled this epoch, unless the data is a stream.
        if self.epoch_ended_at != state.global_step:
            self.epoch_ended_at = state.global_step
            super().on_epoch_end(args, state, control, **kwargs)
        return control


class Checkpointing(TrainerCallback):
    """Must be the last callback: it overrules the others' requests, and lists their files in the manifest."""

    later_wins_a_tie = False
    """On few held-out rows, accuracy stands still while the model gets better."""

    def __init__(
        self, trainer: Trainer, saver: Saver, stop: Stop, options: CheckpointsConfig, time_limit: str | None
    ) -> None:
        self.trainer, self.saver, self.stop, self.options, self.time_limit = trainer, saver, stop, options, time_limit
        self.folder = saver.folder
        self.saved_step = self.evaluated_step = saver.latest.get("step", 0)
        self.saved_at = time.monotonic()
        self.stop_reason: str | None = None
        self.scheduled = False
        self.metric = watched_metric(trainer.args) if trainer.args.metric_for_best_model else None
        self.best = saver.latest.get("best") if self.metric else None
        self.score: Score | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, every = state.global_step, self.options.every
        reason = self._reason_to_stop(state)
        overdue = every is not None and time.monotonic() - self.saved_at >= seconds(every)
        # Reading the loss waits for the device. A NaN stays in this sum until it is logged, so none is missed.
        waits_anyway = control.should_log or control.should_save or control.should_training_stop or reason or overdue
        is_due = waits_anyway or step % _STEPS_BETWEEN_NAN_CHECKS["cpu" if args.device.type == "cpu" else "other"] == 0
        loss = self.trainer._tr_loss.item() if is_due else 0.0
        stopping, saving, diverged = ranks.total([bool(reason), overdue, not math.isfinite(loss)], args.device)
        if diverged:
            raise self._diverged(f"The loss is NaN or infinite at step {step}")
        if stopping and not control.should_training_stop:
            self.stop_reason = reason or "a signal to another process"
        self.scheduled = control.should_save
        keep_every = self.options.keep_every
        control.should_save |= bool(stopping or saving or (keep_every and step % keep_every == 0))
        self._settle_requests(args, state, control)

    def _reason_to_stop(self, state: Any) -> str | None:
        if self.stop.reason or not state.is_world_process_zero:
            return self.stop.reason
        if self.time_limit and time.monotonic() - self.stop.started >= seconds(self.time_limit):
            return f"time_limit={self.time_limit}"
        return f"the file {self.folder / STOP_FILE}" if (self.folder / STOP_FILE).exists() else None

    def _settle_requests(self, args: Any, state: Any, control: Any) -> None:
        """However training ends, its last step is logged, evaluated and saved. No step is saved twice."""
        if control.should_training_stop:
            control.should_log |= args.logging_strategy != "no"
            control.should_evaluate = self.evaluated_step != state.global_step and (
                control.should_evaluate or args.eval_strategy != "no"
            )
            control.should_save = True
        control.should_save &= self.saved_step != state.global_step

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._settle_requests(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._settle_requests(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        step = self.evaluated_step = state.global_step
        value = ranks.from_main(lambda: metrics.get(watched_metric(args))) if self.metric and step else None
        self.score = None
        if self.metric and value is not None and math.isfinite(value):
            greater = bool(args.greater_is_better)
            name = f"checkpoint-{step}"
            self.score = Score(metric=self.metric, value=float(value), checkpoint=name, greater_is_better=greater)
            sign = 1 if greater else -1
            gain = sign * (value - self.best["value"]) if self.best else math.inf
            if gain > 0 or (gain == 0 and self.later_wins_a_tie):
                self.best = self.score
                control.should_save = True
        control.should_save |= self._was_signalled(args)
        self._settle_requests(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, model: torch.nn.Module, **kwargs: Any) -> None:
        step = state.global_step
        checkpoint = self.folder / f"checkpoint-{step}"
        # Summing also waits until every rank has written its files.
        diverged, loss = ranks.total([not _is_finite(model), self.trainer._tr_loss.item()], args.device)
        if diverged:
            raise self._diverged(f"The weights are NaN or infinite after step {step}, so they were not kept")
        if state.is_local_process_zero and not state.is_world_process_zero:  # Rank 0 syncs with the manifest.
            checkpoints.sync_files(checkpoint)
        ranks.wait_for_all(args.device)
        manifest: Manifest = {
            "step": step,
            "last": control.should_training_stop,
            "scheduled": self.scheduled,
            "best": self.best,
            "score": self.score if self.evaluated_step == step else None,
            "unlogged": self.trainer.unlogged if isinstance(self.trainer, KeepsRunningSums) else None,
            "unlogged_loss": {"sum": loss / args.world_size, "since": self.trainer._globalstep_last_logged},
        }
        ranks.from_main(lambda: self.saver.complete(checkpoint, manifest))
        self.saved_step, self.saved_at = step, time.monotonic()
        if self._was_signalled(args) and not control.should_training_stop:
            raise Interrupted(
                f"Stopped by {self.stop_reason} at step {step} of {state.max_steps}, and saved {checkpoint}. "
                "The same command continues the run."
            )

    def _was_signalled(self, args: Any) -> bool:
        """A signal that came during an evaluation or a save must not wait for another step."""
        if ranks.total([bool(self.stop.reason)], args.device)[0]:
            self.stop_reason = self.stop_reason or self.stop.reason or "a signal to another process"
        return bool(self.stop_reason)

    def _diverged(self, problem: str) -> Diverged:
        kept = f" The checkpoint of step {self.saved_step} is untouched." if self.saved_step else ""
        return Diverged(
            f"{problem}.{kept} Lower args.learning_rate (with accept_changes=true to continue this run), or find the "
            f"operation with debug=true.{_OVERFLOW_REMEDY if self.trainer.args.fp16 else ''}"
        )


def _is_finite(model: torch.nn.Module) -> bool:
    return all(own_part(parameter).isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
