"""One start of a run: take the folder, train from the right place, do each later task once, record the outcome."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config

from hftrain.config.defaults import defaults_version, saved_choices
from hftrain.config.schema import Config
from hftrain.console import is_main_process, log
from hftrain.devices.engine import engine_name
from hftrain.errors import UserError
from hftrain.models.source import weights_identity
from hftrain.runs import checkpoints, disk, ranks
from hftrain.runs import folder as files
from hftrain.runs.basis import basis_of_scores, scores_continue
from hftrain.runs.best import whole_best
from hftrain.runs.changes import settings_of
from hftrain.runs.exported import record_of_weights
from hftrain.runs.flow import Checkpointing, StepFlow, check_saving, take_over_saving
from hftrain.runs.format_1.held_out import judge_files
from hftrain.runs.metrics import repair_log, rewind_log, summarize
from hftrain.runs.progress_bar import ProgressReport
from hftrain.runs.record import RunState, environment, first_state, logging_to, write_config
from hftrain.runs.restore import KeepEpochOrder, Restore, shuffles_with_global_generator
from hftrain.runs.resume import Start, StartRequest, no_step_left, past_the_end, plan_start
from hftrain.runs.saved_names import resume_with_saved_names
from hftrain.runs.saver import Saver
from hftrain.runs.secrets import redact
from hftrain.runs.stop import Stop, stop_signals
from hftrain.runs.stored import Choice, Manifest, RunJson
from hftrain.runs.tracking import tracking


@contextlib.contextmanager
def open_run(
    config: Config,
    args: Any,
    data_fingerprint: str,
    data_summary: dict[str, Any],
    chosen: dict[str, Choice] | None = None,
) -> Iterator["Run"]:
    """Every rank enters together. Ranks do not wait for each other on exit, so rank 0 may stay to export."""
    check_saving(args)
    devices = checkpoints.Devices(engine_name(), args.world_size, is_deepspeed_zero3_enabled())
    request = StartRequest.of(config, data_fingerprint, devices)
    folder = request.folder
    record, recording = RunState(folder, {}), contextlib.ExitStack()
    with stop_signals() as stop, disk.explained(folder), contextlib.ExitStack() as held:

        def take_folder() -> tuple[Start, RunJson]:
            held.enter_context(files.locked(folder))
            held.enter_context(logging_to(folder))
            start = plan_start(request)
            start.held_out = judge_files(start, data_summary, bool(config.evaluation.patience))
            record.state = files.read_state(folder) if files.is_run(folder) else first_state(folder)
            recording.enter_context(record.outcome(stop))  # Before the broadcast to the other ranks, which can fail.
            if start.needs_training or "engine" not in record.state:
                record.state |= RunJson(engine=devices.engine, world_size=devices.world_size) | environment()
            record.state |= RunJson(
                defaults=defaults_version(config), chosen=(saved_choices(config) or {}) | (chosen or {})
            )
            record.update(run_id=start.run_id, status="running", exit_code=None, error=None, data=data_summary)
            write_config(config)
            record.take_failures()  # Any that are there are from an earlier start.
            return start, record.state

        with stop.timing(at_once=False), recording:  # From here on, every outcome is recorded.
            with _unless_stopped(stop):
                start, record.state = ranks.from_main(take_folder)
            if not is_main_process():
                recording.enter_context(record.outcome(stop))
            run = Run(config, request, start, record, stop, settings_of(config, data_fingerprint))
            with stop.timing(at_once=True):
                stop.check()
                if not start.needs_training:
                    log.info("%s has finished training, at step %d.", folder, start.step)
                    run.end_training(start.manifest)
                yield run


@contextlib.contextmanager
def _unless_stopped(stop: Stop) -> Iterator[None]:
    """Waiting for another rank fails if it got the signal a moment earlier and has left. Report that as the stop."""
    try:
        yield
    except RuntimeError:
        stop.check()
        raise


class _NothingToTrain(Exception):
    """Leaves Trainer's loop, which would take one step even when none is left."""


class _OnBegin(TrainerCallback):
    def __init__(self, call: Callable[[int], None]) -> None:
        self.call = call

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.call(state.max_steps)


class Run:
    """A run whose folder this process holds."""

    def __init__(
        self,
        config: Config,
        request: StartRequest,
        start: Start,
        record: RunState,
        stop: Stop,
        settings: dict[str, Any],
    ) -> None:
        self.folder, self.needs_training, self.weights_from = record.folder, start.needs_training, start.weights_from
        self.resumes = start.checkpoint is not None
        self._config, self._request, self._start, self._record, self._stop = config, request, start, record, stop
        identity = Manifest(
            run_id=start.run_id,
            settings=settings,
            defaults=record.state["defaults"],
            chosen=record.state["chosen"],
            length=request.length,
            base_weights=start.base_weights,
            base_identity=start.base_weights and weights_identity(start.base_weights),
        )
        self._saver = Saver(record, start.manifest, identity, config.args, config.checkpoints.keep_every)

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self._record.state.get("metrics", {}))

    @property
    def final_checkpoint(self) -> Path:
        """The last checkpoint, or the best with args.load_best_model_at_end."""
        path = self.folder / str(self._record.state["final_checkpoint"])
        if problem := checkpoints.why_broken(path):
            raise UserError(
                f"{path} cannot be exported: {problem if path.exists() else 'it was deleted'}. Restore it, or run the "
                "same command again to go back to the checkpoint before it."
            )
        return path

    def train(self, trainer: Trainer) -> None:
        """Train to the end, or save a checkpoint and raise Interrupted."""
        resume_from = self._start.checkpoint and str(self._start.checkpoint)
        with self._stop.timing(at_once=False), contextlib.ExitStack() as stack:
            with _unless_stopped(self._stop):
                ranks.wait_for_all(trainer.args.device)
            take_over_saving(trainer.args, self._config.args, self._start)
            self._add_callbacks(trainer, stack)
            resume_with_saved_names(trainer)
            stack.push(self._saver.discard_unfinished)
            try:
                trainer.train(resume_from_checkpoint=resume_from)
            except _NothingToTrain:
                log.info("%s is already at the last step.", resume_from)
            except KeyError as error:
                if "metric_for_best_model" in str(error):
                    raise UserError(f"args.metric_for_best_model: {error.args[0]}") from error
                raise
            self.end_training(self._saver.latest | self._saver.identity)

    def _add_callbacks(self, trainer: Trainer, stack: contextlib.ExitStack) -> None:
        config, start, record, saver = self._config, self._start, self._record, self._saver
        basis = basis_of_scores(trainer, config.evaluation, config.args, record.state["data"].get("eval_fingerprint"))
        restore = Restore(trainer, start)
        checkpointing = Checkpointing(trainer, saver, self._stop, config.checkpoints, config.time_limit)
        checkpointing.later_wins_a_tie = config.auto_settings and not config.evaluation.patience

        def begin(max_steps: int) -> None:
            scores_since = start.manifest.get("scores_since", 0)
            if not scores_continue(start, trainer, basis, saver.identity["settings"]):
                if start.manifest.get("best") or (config.evaluation.patience and "settings" in start.manifest):
                    log.warning("The evaluation has changed, so the search for the best checkpoint starts again.")
                restore.forget_scores, checkpointing.best, scores_since = True, None, start.step
            self._resume(max_steps)
            saver.scoring = Manifest(basis=basis, scores_since=scores_since)
            record.begin_training(start.step, max_steps, scores_since)
            if is_main_process():
                stack.enter_context(tracking(trainer, config.tracking, config.to_dict(), record))

        replaced = (DefaultFlowCallback, PrinterCallback, ProgressCallback)
        others = [callback for callback in trainer.callback_handler.callbacks if type(callback) not in replaced]
        others += [KeepEpochOrder(trainer)] if shuffles_with_global_generator(trainer.args) else []
        progress = [stack.enter_context(contextlib.closing(ProgressReport()))] if is_main_process() else []
        trainer.callback_handler.callbacks = [
            *(_OnBegin(begin), restore, StepFlow()),
            *others,
            *(saver.metrics_log, *progress, checkpointing),
        ]

    def _resume(self, max_steps: int) -> None:
        """Trainer has loaded the checkpoint, if there is one, and only now knows the run's length."""
        start, checkpoint = self._start, self._start.checkpoint
        if start.step > max_steps:
            raise past_the_end(checkpoint, start.step, max_steps)
        if checkpoint and start.step == max_steps and start.settings_changed:
            raise no_step_left(checkpoint)
        if is_main_process():
            rewind_log(self.folder, checkpoint, start.manifest)
        if checkpoint and start.step == max_steps:
            if is_main_process() and checkpoint.parent != self.folder:
                self._saver.copy_as_last(checkpoint)
            raise _NothingToTrain
        if checkpoint:
            log.info("Resuming from %s, at step %d of %d.", checkpoint, start.step, max_steps)

    def end_training(self, manifest: Manifest) -> None:
        """Record that training is over. This is the last time that the ranks wait for each other."""

        def conclude() -> RunJson:
            last = self.folder / f"checkpoint-{manifest['step']}"
            if self.needs_training:  # The best may have been damaged since it was saved, days ago.
                manifest["best"] = whole_best(self.folder, last, manifest)
            final = self._request.final_checkpoint(manifest)
            repair_log(self.folder, last, manifest)
            if self._request.exports_best and (best := manifest.get("best")):
                log.info("The best checkpoint is %s, with %s %.4f.", final, best["metric"], best["value"])
            elif self._request.exports_best:
                log.warning("No best checkpoint was kept while this run trained, so the last one is its result.")
            rows = files.read_metrics(self.folder)
            metrics = summarize(rows, checkpoints.step_of(final), manifest.get("scores_since", 0))
            self._record.end_training(manifest, final, metrics)
            return self._record.state

        self._record.state = ranks.from_main(conclude)
        unset_hf_deepspeed_config()  # Under ZeRO-3, an export or a hook that loads a model would wait for all ranks.

    def once(self, name: str, task: Callable[[], Any]) -> Any:
        """Do a task unless an earlier start completed it. A result that is text is remembered."""
        done = self._record.state["done"]
        if name not in done:
            self._stop.check()
            # An export or a push is safely redone. A hook may not be, so a signal waits for it.
            with self._stop.timing(at_once=not name.startswith("hook:")):
                result = task()
                done[name] = redact(result) if isinstance(result, str) else None
                # After every task, because a hook may rewrite the export.
                self._record.update(**record_of_weights(self.folder / "final"))
        return done[name]
