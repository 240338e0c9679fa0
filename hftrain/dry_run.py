"""Look before training: `dry_run=true` sizes a job, and `debug=true` tries a few steps of it."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import EarlyStoppingCallback, PrinterCallback, TrainerCallback
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from hftrain.batching.memory import free_memory
from hftrain.batching.trainer import StepTrainer
from hftrain.build import Job, build_trainer
from hftrain.console import is_main_process, log
from hftrain.errors import HftrainError
from hftrain.fit import fit_or_refuse, make_fit
from hftrain.result import RunResult
from hftrain.sizing import estimate_job, model_without_weights
from hftrain.summary import as_size, describe, parameter_counts

_DEBUG_STEPS = 3


def dry_run(job: Job) -> RunResult:
    config, args, summary = job.config, job.args, job.data.summary
    with tempfile.TemporaryDirectory() as scratch:
        args.output_dir, args.report_to = scratch, []  # Trainer creates its folder when it is built.
        # Sizes come from a model without weights, since the real one may be what does not fit.
        model = build_trainer(job).model if config.model.target else model_without_weights(job.model, args)
        describe(job, model)
        steps, (trainable, total) = job.steps, parameter_counts(model)
        metrics: dict[str, float] = {"steps": steps, "trainable_parameters": trainable, "parameters": total}
        if summary.get("tokens") and summary.get("examples"):
            examples = (
                steps * config.train_batch_size if args.max_steps > 0 else args.num_train_epochs * summary["examples"]
            )
            metrics["tokens"] = round(summary["tokens"] * examples / summary["examples"])
            log.info("Tokens     %s over the whole run", f"{metrics['tokens']:,}")

        problem = make_fit(job, model)
        need = estimate_job(job, model)
        in_use = psutil.Process().memory_info().rss if args.device.type == "cpu" else 0
        metrics |= {"memory_bytes": need.total + in_use, "checkpoint_bytes": need.checkpoint}
        parts = ", ".join(f"{name} {as_size(getattr(need, name))}" for name in ("weights", "optimizer", "activations"))
        log.info(
            "Memory     about %s a process, of %s available (%s)",
            *(as_size(need.total + in_use), as_size(free_memory(args.device)), parts),
        )
        disk = _free_disk(Path(config.output_dir).absolute())
        log.info("Disk       about %s a checkpoint, of %s free", as_size(need.checkpoint), as_size(disk))
        if 2 * need.checkpoint > disk:
            log.warning("The disk must hold two checkpoints at once. Choose another output_dir, or peft=lora.")
        if problem:
            log.warning("%s\nThe weights were not loaded.", problem)
        elif not config.model.target:
            trainer = build_trainer(job)
            if isinstance(trainer, StepTrainer) and not trainer.is_deepspeed_enabled and not trainer.is_fsdp_enabled:
                trainer.prepare()
    log.info("Dry run: nothing was trained, and nothing was written to %s.", config.output_dir)
    return RunResult(Path(config.output_dir), metrics=metrics, config=config.to_dict())


def debug_run(job: Job) -> RunResult:
    folder, args = Path(job.config.output_dir, "debug"), job.args
    args.output_dir, args.report_to, args.load_best_model_at_end = str(folder), [], False
    args.max_steps, args.logging_steps = min(job.steps, _DEBUG_STEPS), 1
    args.save_strategy, args.eval_strategy = SaveStrategy.NO, IntervalStrategy.NO
    fit_or_refuse(job)
    trainer = build_trainer(job)
    describe(job, trainer.model)
    for unwanted in (PrinterCallback, EarlyStoppingCallback):  # Nothing is evaluated.
        trainer.remove_callback(unwanted)
    trainer.add_callback(_ProfileLastStep(folder))
    with torch.autograd.detect_anomaly():
        metrics = trainer.train().metrics
    return RunResult(folder, metrics=metrics, config=job.config.to_dict())


class _ProfileLastStep(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.profiler = torch.profiler.profile()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == state.max_steps - 1 and is_main_process():
            torch.set_anomaly_enabled(state.max_steps == 1)  # Its checks would fill the profile.
            self.profiler.start()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs:
            log.info(
                "step %d  loss %.4f  gradient norm %.4g", state.global_step, logs["loss"], logs.get("grad_norm", 0)
            )
            if not torch.tensor(logs["loss"]).isfinite():
                raise HftrainError(f"The loss is {logs['loss']} at step {state.global_step}.")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not is_main_process():
            return
        self.profiler.stop()
        order = "self_cpu_time_total" if args.device.type == "cpu" else "self_device_time_total"
        (self.folder / "profile.txt").write_text(self.profiler.key_averages().table(sort_by=order, row_limit=30))
        self.profiler.export_chrome_trace(str(self.folder / "trace.json"))
        log.info("No anomaly. The last step's profile is in %s, beside trace.json.", self.folder / "profile.txt")


def _free_disk(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
