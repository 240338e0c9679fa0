"""One start of a run: take the folder, train from the right place, do each later task once, record the outcome."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config

from hftrain.config.checkpointing import saving_arguments
from hftrain.config.defaults import defaults_version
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
from hftrain.runs.flow import Checkpointing, StepFlow
from hftrain.runs.held_out import judge_files, turns_out_changed
from hftrain.runs.metrics import MetricsLog, log_mark, rebuilt_rows, rows_before, summarize
from hftrain.runs.order import KeepEpochOrder, shuffles_with_global_generator
from hftrain.runs.progress_bar import ProgressReport
from hftrain.runs.quality import EVALUATION
from hftrain.runs.record import RunState, environment, first_state, keep_as, logging_to, now, write_config
from hftrain.runs.restore import Restore
from hftrain.runs.resume import Start, final_checkpoint, length_of, no_step_left, past_the_end, plan_start
from hftrain.runs.secrets import redact
from hftrain.runs.stop import Stop, stop_signals
from hftrain.runs.tracking import tracking

DEFAULT_KEEP_LAST = 2
_NEW_SEARCH = "The evaluation has changed, so the search for the best checkpoint starts again."


@contextlib.contextmanager
def open_run(config: Config, args: Any, data_fingerprint: str, data_summary: dict[str, Any]) -> Iterator["Run"]:
    """Every rank enters together. Leaving is no collective, so rank 0 may stay to export."""
    _check_saving(config, args)
    folder = Path(config.output_dir)
    devices = {"engine": engine_name(), "world_size": args.world_size, "zero3": is_deepspeed_zero3_enabled()}
    record, recorded = RunState(folder, {}), contextlib.ExitStack()
    with stop_signals() as stop, disk.explained(folder), contextlib.ExitStack() as held:

        def take_folder() -> tuple[Start, dict[str, Any]]:
            held.enter_context(files.locked(folder))
            held.enter_context(logging_to(folder))
            start = plan_start(config, data_fingerprint, devices)
            start.held_out = judge_files(start, data_summary, bool(config.evaluation.patience))
            record.state = files.read_state(folder) if files.is_run(folder) else first_state(folder)
            recorded.enter_context(record.outcome(stop))  # Already now, because telling the other ranks can fail.
            if start.needs_training or "engine" not in record.state:
                record.state |= {"engine": devices["engine"], "world_size": args.world_size, **environment()}
            record.state["defaults"] = defaults_version(config)
            record.update(run_id=start.run_id, status="running", exit_code=None, error=None, data=data_summary)
            write_config(config)
            record.take_failures()
            return start, record.state

        with stop.timing(at_once=False), recorded:  # From here on, every outcome is recorded.
            with _unless_stopped(stop):
                start, record.state = ranks.from_main(take_folder)
            if not is_main_process():
                recorded.enter_context(record.outcome(stop))
            run = Run(config, start, record, stop, data_fingerprint)
            with stop.timing(at_once=True):
                stop.check()
                if not start.needs_training:
                    log.info("%s has finished training, at step %d.", folder, start.step)
                    run.end_training(start.manifest)
                yield run


@contextlib.contextmanager
def _unless_stopped(stop: Stop) -> Iterator[None]:
    """A collective fails when another rank got the signal a moment earlier, and has left."""
    try:
        yield
    except RuntimeError:
        stop.check()
        raise


def _check_saving(config: Config, args: Any) -> None:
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


class _NothingToTrain(Exception):
    """Leaves Trainer's loop, which would take one step even when none is left."""


class _OnBegin(TrainerCallback):
    def __init__(self, call: Callable[[Any], None]) -> None:
        self.call = call

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.call(state)


class Run:
    def __init__(self, config: Config, start: Start, record: RunState, stop: Stop, data_fingerprint: str) -> None:
        self.config, self.record = config, record
        self.folder = record.folder
        self.needs_training = start.needs_training
        self.weights_from = start.weights_from
        self._start, self._stop = start, stop
        self._manifest = start.manifest
        self._metrics_log = MetricsLog(self.folder, start.manifest.get("elapsed", 0.0))
        self._scoring = {key: value for key, value in start.manifest.items() if key in ("basis", "scores_since")}
        self._identity = {
            "run_id": start.run_id,
            "settings": settings_of(config, data_fingerprint),
            "defaults": record.state["defaults"],
            "length": length_of(config),
            "base_weights": start.base_weights,
            "base_identity": start.base_weights and weights_identity(start.base_weights),
        }

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self.record.state.get("metrics", {}))

    @property
    def final_checkpoint(self) -> Path:
        """The last checkpoint, or the best with args.load_best_model_at_end."""
        path = self.folder / self.record.state["final_checkpoint"]
        if problem := checkpoints.why_broken(path):
            raise UserError(
                f"{path} cannot be exported: {problem if path.exists() else 'it was deleted'}. Restore it, or run the "
                "same command again to go back to the checkpoint before it."
            )
        return path

    def train(self, trainer: Trainer) -> None:
        """Train to the end, or raise Interrupted once a checkpoint is sealed."""
        resume_from = self._start.checkpoint and str(self._start.checkpoint)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._stop.timing(at_once=False))
            with _unless_stopped(self._stop):
                ranks.wait_for_all(trainer.args.device)
            self._attach(trainer, stack)
            stack.push(self._discard_unfinished_save)
            try:
                trainer.train(resume_from_checkpoint=resume_from)
            except _NothingToTrain:
                log.info("%s is already at the last step.", resume_from)
            except KeyError as error:
                if "metric_for_best_model" in str(error):
                    raise UserError(f"args.metric_for_best_model: {error.args[0]}") from error
                raise
            self.end_training(self._manifest | self._identity)

    def _attach(self, trainer: Trainer, stack: contextlib.ExitStack) -> None:
        args, start = trainer.args, self._start
        for name, value in saving_arguments(self.config.args).items():
            setattr(args, name, value)
        args.resume_from_checkpoint = start.checkpoint and str(start.checkpoint)
        args.logging_nan_inf_filter = args.restore_callback_states_from_checkpoint = False
        args.eval_on_start &= start.step == 0
        if args.ignore_data_skip:
            log.warning("args.ignore_data_skip is not used, because a resume would then repeat examples.")
            args.ignore_data_skip = False
        basis = basis_of_scores(trainer, self.config, self.record.state["data"].get("eval_fingerprint"))
        new_scores = not scores_continue(start, trainer, basis, self._identity["settings"])
        scoring = {"basis": basis, "scores_since": start.step if new_scores else start.manifest.get("scores_since", 0)}
        if new_scores:
            if start.manifest.get("best") or (self.config.evaluation.patience and "settings" in start.manifest):
                log.warning(_NEW_SEARCH)
            start = replace(start, manifest=start.manifest | {"best": None})
        restore = Restore(trainer, start, new_scores)
        checkpointing = Checkpointing(trainer, self.config, start, self._stop, self._seal)

        def begin(state: Any) -> None:
            if not new_scores and turns_out_changed(start, trainer):
                log.warning(_NEW_SEARCH)
                restore.forget_scores, checkpointing.best, scoring["scores_since"] = True, None, start.step
            self._begin(state, scoring)
            if is_main_process():
                stack.enter_context(tracking(trainer, self.config, self.record.state))

        replaced = (DefaultFlowCallback, PrinterCallback, ProgressCallback)
        others = [callback for callback in trainer.callback_handler.callbacks if type(callback) not in replaced]
        others += [KeepEpochOrder(trainer)] if shuffles_with_global_generator(args) else []
        progress = [stack.enter_context(contextlib.closing(ProgressReport()))] if is_main_process() else []
        trainer.callback_handler.callbacks = [
            *(_OnBegin(begin), restore, StepFlow()),
            *others,
            *(self._metrics_log, *progress, checkpointing),
        ]

    def _begin(self, state: Any, scoring: dict[str, Any]) -> None:
        """The model is built and the checkpoint is loaded, so this start now replaces what came after it."""
        start = self._start
        if start.step > state.max_steps:
            raise UserError(past_the_end(start.checkpoint, start.step, state.max_steps))
        if start.checkpoint and start.step == state.max_steps and start.settings_changed:
            raise UserError(no_step_left(start.checkpoint))
        if is_main_process() and not (start.checkpoint and self._repair_metrics(start.checkpoint, start.manifest)):
            files.write_metrics(self.folder, rows_before(start.checkpoint, start.manifest) if start.checkpoint else [])
        if start.checkpoint and start.step == state.max_steps:
            if is_main_process() and start.checkpoint.parent != self.folder:
                copy = shutil.copytree(start.checkpoint, self.folder / ".copying", dirs_exist_ok=True)
                manifest = {"step": start.step, "last": True, "best": start.manifest.get("best")}
                self._seal(copy.rename(self.folder / f"checkpoint-{start.step}"), manifest)
            raise _NothingToTrain
        if start.checkpoint:
            log.info("Resuming from %s, at step %d of %d.", start.checkpoint, start.step, state.max_steps)
        self._retire_results()
        self._scoring = scoring
        entry = {"step": start.step, "time": now(), "world_size": self.record.state["world_size"]}
        self.record.update(
            step=start.step,
            max_steps=state.max_steps,
            starts=[*self.record.state["starts"], entry],
            trained=None,
            final_checkpoint=None,
            metrics={},
            # Later checkpoints have been set aside, so a save of their step is a new one.
            checkpoint_step=min(self.record.state.get("checkpoint_step", 0), start.step),
            scores_since=scoring["scores_since"],
        )

    def _repair_metrics(self, checkpoint: Path, manifest: dict[str, Any]) -> bool:
        """Whether metrics.jsonl had to be rebuilt."""
        if (rows := rebuilt_rows(checkpoint, manifest)) is None:
            return False
        if (self.folder / files.METRICS).exists():
            checkpoints.set_aside(self.folder / files.METRICS)
        files.write_metrics(self.folder, rows)
        return True

    def _retire_results(self) -> None:
        """The export and its scores describe other weights from now on, so they move to names with their step."""
        step = Path(self.record.state.get("final_checkpoint") or "checkpoint-0").name.rpartition("-")[2]
        for path in (self.folder / "final", self.folder / EVALUATION):
            if is_main_process() and path.exists():
                kept = keep_as(path, f"{path.stem}-{step}{path.suffix}")
                log.info("The earlier %s is now %s.", path.name, kept)
                if kept.is_dir():
                    weights = {key: self.record.state.get(key) for key in ("final_checksums", "final_sizes")}
                    self.record.state.setdefault("earlier_exports", {})[kept.name] = weights
        self.record.state |= {"done": {}, "final_checksums": None}

    def _seal(self, checkpoint: Path, manifest: dict[str, Any]) -> None:
        """On rank 0, once every rank has written its files."""
        if (
            manifest.get("unlogged_loss")
            and checkpoints.layout(checkpoint)["world_size"] < self.record.state["world_size"]
        ):
            raise UserError(f"{checkpoint} lacks some ranks' files. Put output_dir on a disk that every node shares.")
        files.sync(self.folder / files.METRICS)
        manifest = manifest | self._identity | self._scoring
        manifest |= {"elapsed": self._metrics_log.elapsed, "log": log_mark(self.folder)}
        checkpoints.write_manifest(checkpoint, manifest)
        self._manifest = manifest
        self.record.update(step=manifest["step"], checkpoint_step=manifest["step"], best=manifest.get("best"))
        log.debug("Saved %s", checkpoint)
        self._prune()

    def _prune(self) -> None:
        limit, keep_every = self.config.args.get("save_total_limit"), self.config.checkpoints.keep_every
        # As in Trainer, checkpoints that the user scheduled stay unless the user also limits them.
        keep_scheduled = not limit and not self.config.args.keys().isdisjoint({"save_steps", "save_strategy"})
        protected = [
            path
            for path in checkpoints.list_checkpoints(self.folder)
            if (keep_every and checkpoints.step_of(path) % keep_every == 0)
            or (keep_scheduled and checkpoints.read_manifest(path).get("scheduled"))
            or path.name == (self._manifest.get("best") or {}).get("checkpoint")
        ]
        checkpoints.prune(self.folder, limit if limit and limit > 0 else DEFAULT_KEEP_LAST, protected)

    def _discard_unfinished_save(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """After a failed save, give the space back. A full disk is reported in a line of its own."""
        say = log.debug if disk.why_no_room(error) else log.warning
        for path in checkpoints.list_checkpoints(self.folder) if is_main_process() else []:
            if checkpoints.step_of(path) > self._manifest.get("step", 0) and not checkpoints.has_manifest(path):
                checkpoints.remove(path)
                say("Removed the unfinished %s. Earlier checkpoints stay.", path)

    def end_training(self, manifest: dict[str, Any]) -> None:
        """Record that training is over. The last collective of a run."""

        def conclude() -> dict[str, Any]:
            last = self.folder / f"checkpoint-{manifest['step']}"
            if self.needs_training:  # The best may have been saved days ago.
                manifest["best"] = whole_best(self.folder, last, manifest)
            final = final_checkpoint(self.config, manifest)
            name = final.name if final.parent == self.folder else str(final)
            if self.record.state.get("final_checkpoint") not in (None, name):
                self._retire_results()
            if not (self.folder / "final").is_dir():
                self.record.state["done"].pop("export", None)
                self.record.state["final_checksums"] = None
            self._repair_metrics(last, manifest)
            rows = files.read_metrics(self.folder)
            if self.config.args.get("load_best_model_at_end"):
                if best := manifest.get("best"):
                    log.info("The best checkpoint is %s, with %s %.4f.", final, best["metric"], best["value"])
                else:
                    log.warning("No best checkpoint was kept while this run trained, so the last one is its result.")
            self.record.update(
                step=manifest["step"],
                checkpoint_step=manifest["step"],
                trained={key: value for key, value in manifest.items() if key not in ("files", "checksums")},
                best=manifest.get("best"),
                final_checkpoint=name,
                metrics=summarize(rows, checkpoints.step_of(final), manifest.get("scores_since", 0)),
            )
            return self.record.state

        self.record.state = ranks.from_main(conclude)
        unset_hf_deepspeed_config()  # Under ZeRO-3, an export or a hook that loads a model would wait for all ranks.

    def once(self, name: str, task: Callable[[], Any]) -> Any:
        """Do a task unless an earlier start completed it. A result that is text is remembered."""
        done = self.record.state["done"]
        if name not in done:
            self._stop.check()
            # An export or a push is safely redone. A hook may not be, so a signal waits for it.
            with self._stop.timing(at_once=not name.startswith("hook:")):
                result = task()
                done[name] = redact(result) if isinstance(result, str) else None
                # A hook may rewrite the export.
                self.record.update(**record_of_weights(self.folder / "final"))
        return done[name]
