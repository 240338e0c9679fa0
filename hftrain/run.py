"""The whole story of a run: build, resume, train, export, push, hooks, verdict."""

import gc
from functools import partial
from pathlib import Path

from hftrain import out_of_memory
from hftrain.batching.memory import release_cached_memory
from hftrain.batching.trainer import StepTrainer
from hftrain.build import Job, build_trainer, plan_job
from hftrain.config.schema import Config
from hftrain.console import is_main_process, log
from hftrain.data.corrections import check_reading, explaining_refusals
from hftrain.dry_run import debug_run, dry_run
from hftrain.fit import fit_or_refuse, remedy_for_training
from hftrain.hooks import resolve_hooks
from hftrain.models.kinds import kind_of
from hftrain.publish.card import loading_hint
from hftrain.publish.exporter import export_model
from hftrain.publish.upload import check_write_access, push_final
from hftrain.reports.finished_run import FinishedRun
from hftrain.reports.verdict import verdict_of
from hftrain.result import RunResult
from hftrain.reviewing import keep_review, try_replies
from hftrain.runs.lifecycle import Run, open_run
from hftrain.runs.review import Review, only_a_warning
from hftrain.summary import describe

_EXPORT_REMEDY = (
    "Training has finished, but final/ is not written. Run the same command where there is more memory, or add "
    "save_final_model=false."
)


def run(config: Config) -> RunResult:
    # Everything that can be wrong with the config or the data fails here, before the weights are loaded.
    hooks = resolve_hooks(config.hooks, config.save_final_model and kind_of(config.method.model).continues_text)
    if config.hub.repo and not (config.dry_run or config.debug):
        check_write_access(config.hub)
    with explaining_refusals(config.output_dir):
        job = plan_job(config)
    if config.dry_run or config.debug:
        with out_of_memory.explained(remedy_for_training(job)):
            return dry_run(job) if config.dry_run else debug_run(job)

    check_reading(config, job.data)
    with open_run(config, job.args, job.data.fingerprint, job.data.summary, job.chosen) as current:
        found = _train(job, current) if current.needs_training else None
        result = RunResult(Path(config.output_dir), metrics=current.metrics, config=config.to_dict())
        if not is_main_process():
            return result
        gc.collect()  # The export is reloaded to check it, so the trained model must be gone first.
        release_cached_memory()  # A hook's command may need the device.

        if config.save_final_model:
            final = result.output_dir / "final"
            with out_of_memory.explained(_EXPORT_REMEDY):
                current.once("export", lambda: export_model(current.final_checkpoint, final, config, result.output_dir))
            result.model_dir = final
        with only_a_warning("The review of the rows"):
            keep_review(job, found)
        if config.hub.repo:
            result.hub_url = current.once(f"push:{config.hub.repo}", lambda: push_final(result.output_dir, config.hub))
        for name, hook in hooks.items():
            current.once(f"hook:{name}", partial(hook, result))
        _say_goodbye(result)
    return result


def _train(job: Job, current: Run) -> Review:
    fit_or_refuse(job, current.resumes)
    with out_of_memory.explained(remedy_for_training(job)):
        trainer = build_trainer(job, weights_from=current.weights_from)
        describe(job, trainer.model)
        if not current.resumes and isinstance(trainer, StepTrainer) and (head := trainer.start_head()):
            log.info("New head   starts from %s", head)
        current.train(trainer)
    with only_a_warning("A look at its replies"):
        return try_replies(job, trainer)
    return {}


def _say_goodbye(result: RunResult) -> None:
    log.info("Finished. The run is in %s", result.output_dir)
    if result.hub_url:
        log.info("On the Hub: %s", result.hub_url)
    if result.model_dir:
        log.info("The model is in %s. Load it with:\n\n%s", result.model_dir, loading_hint(result.model_dir))
    with only_a_warning("The verdict"):
        log.info("\n%s", verdict_of(FinishedRun(result.output_dir)))
