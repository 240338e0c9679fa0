"""When to log, evaluate, save and stop.

Everything that belongs to a step happens once, in that order, before the next step. A sealed checkpoint therefore
holds all that its step did, and is never written to again.
"""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import DefaultFlowCallback, Trainer, TrainerCallback

from hftrain.config.checkpointing import seconds
from hftrain.config.schema import Config
from hftrain.devices.engine import own_part
from hftrain.errors import Diverged, Interrupted
from hftrain.runs import checkpoints, ranks
from hftrain.runs.basis import watched_metric
from hftrain.runs.folder import STOP_FILE
from hftrain.runs.resume import Start
from hftrain.runs.stop import Stop
from hftrain.traits import KeepsRunningSums


class StepFlow(DefaultFlowCallback):
    """Trainer's schedule, with the work of an epoch's end moved into that epoch's last step."""

    closed_step = -1

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        super().on_step_end(args, state, control, **kwargs)
        if float(state.epoch).is_integer() or control.should_training_stop:
            self.on_epoch_end(args, state, control, **kwargs)
        return control

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if self.closed_step != state.global_step:  # Only a stream's epoch ends unannounced.
            self.closed_step = state.global_step
            super().on_epoch_end(args, state, control, **kwargs)
        return control


class Checkpointing(TrainerCallback):
    """Must be the last callback: it overrules the others' requests, and seals what they wrote."""

    def __init__(
        self, trainer: Trainer, config: Config, start: Start, stop: Stop, seal: Callable[[Path, dict[str, Any]], None]
    ) -> None:
        self.trainer, self.config, self.stop, self.seal = trainer, config, stop, seal
        self.folder = Path(config.output_dir)
        self.saved_step = self.evaluated_step = start.step
        self.saved_at = time.monotonic()
        self.stop_reason: str | None = None
        self.scheduled = False
        self.metric = watched_metric(trainer.args) if trainer.args.metric_for_best_model else None
        self.best: dict[str, Any] | None = start.manifest.get("best") if self.metric else None
        self.score: dict[str, Any] | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, every = state.global_step, self.config.checkpoints.every
        reason = self._reason_to_stop(state)
        overdue = every is not None and time.monotonic() - self.saved_at >= seconds(every)
        loss = self.trainer._tr_loss.item()
        stopping, saving, diverged = ranks.total([bool(reason), overdue, not math.isfinite(loss)], args.device)
        if diverged:
            raise self._diverged(f"The loss is NaN or infinite at step {step}")
        if stopping and not control.should_training_stop:
            self.stop_reason = reason or "a signal to another process"
        self.scheduled = control.should_save
        keep_every = self.config.checkpoints.keep_every
        control.should_save |= bool(stopping or saving or (keep_every and step % keep_every == 0))
        self._close_if_last(args, state, control)

    def _reason_to_stop(self, state: Any) -> str | None:
        limit = self.config.time_limit
        if self.stop.reason or not state.is_world_process_zero:
            return self.stop.reason
        if limit and time.monotonic() - self.stop.started >= seconds(limit):
            return f"time_limit={limit}"
        return f"the file {self.folder / STOP_FILE}" if (self.folder / STOP_FILE).exists() else None

    def _close_if_last(self, args: Any, state: Any, control: Any) -> None:
        """However training ends, its last step is logged, evaluated and saved."""
        if control.should_training_stop:
            control.should_log |= args.logging_strategy != "no"
            control.should_evaluate = self.evaluated_step != state.global_step and (
                control.should_evaluate or args.eval_strategy != "no"
            )
            control.should_save = True
        control.should_save &= self.saved_step != state.global_step

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close_if_last(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close_if_last(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        step = self.evaluated_step = state.global_step
        value = ranks.from_main(lambda: metrics.get(watched_metric(args))) if self.metric and step else None
        self.score = None
        if value is not None and math.isfinite(value):
            self.score = {"metric": self.metric, "value": float(value), "checkpoint": f"checkpoint-{step}"}
            self.score["greater_is_better"] = bool(args.greater_is_better)
            sign = 1 if args.greater_is_better else -1
            if self.best is None or sign * value > sign * self.best["value"]:
                self.best = self.score
                control.should_save = True
        control.should_save |= self._was_signalled(args)
        self._close_if_last(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, model: torch.nn.Module, **kwargs: Any) -> None:
        step = state.global_step
        checkpoint = self.folder / f"checkpoint-{step}"
        # This sum is also the point at which every rank has written its files.
        diverged, loss = ranks.total([not _is_finite(model), self.trainer._tr_loss.item()], args.device)
        if diverged:
            raise self._diverged(f"The weights are NaN or infinite after step {step}, so they were not kept")
        if state.is_local_process_zero and not state.is_world_process_zero:  # Rank 0 syncs as it seals.
            checkpoints.sync_files(checkpoint)
        ranks.wait_for_all(args.device)
        manifest = {
            "step": step,
            "last": control.should_training_stop,
            "scheduled": self.scheduled,
            "best": self.best,
            "score": self.score if self.evaluated_step == step else None,
            "unlogged": self.trainer.unlogged if isinstance(self.trainer, KeepsRunningSums) else None,
            "unlogged_loss": {"sum": loss / args.world_size, "since": self.trainer._globalstep_last_logged},
        }
        ranks.from_main(lambda: self.seal(checkpoint, manifest))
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
            f"{problem}.{kept} Lower args.learning_rate (with accept_changes=true to continue this run), use bf16 "
            "rather than fp16, or find the operation with debug=true."
        )


def _is_finite(model: torch.nn.Module) -> bool:
    return all(own_part(parameter).isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
