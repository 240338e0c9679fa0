"""hftrain evaluate: score a run, a checkpoint or a Hub model, beside its base model."""

import argparse
import contextlib
import dataclasses
import gc
import json
import math
import sys
import tempfile
from collections.abc import Sequence
from textwrap import shorten
from typing import Any

from rich.console import Console
from rich.table import Table

from hftrain.config.compose import overridden_keys
from hftrain.config.data import DataConfig
from hftrain.config.schema import Config
from hftrain.console import is_main_process, log
from hftrain.data.sources import find_sources
from hftrain.devices.engine import is_sharded, world_size
from hftrain.errors import UserError
from hftrain.evaluation.subject import Model, Subject, find_subject
from hftrain.runs.exported import check_weights
from hftrain.runs.folder import write_json
from hftrain.runs.quality import EVALUATION, quality_scores

EXAMPLES = """\
examples:
  hftrain evaluate runs/a
  hftrain evaluate runs/a data.eval=test.csv evaluation.metrics=exact_match --json
  hftrain evaluate HuggingFaceTB/SmolLM2-135M-Instruct data.eval=test.csv"""

# These belong to training, or to the devices that it ran on.
_TRAINING_ARGS = (
    *("deepspeed", "fsdp", "gradient_accumulation", "report_to", "save_", "load_best"),
    *("metric_for_best", "eval_strategy", "eval_steps", "eval_on_start", "use_vllm"),
)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="hftrain evaluate",
        description="Score a model on held-out data, by default its run's, beside the model that it started from.\n"
        "A finished run's result is kept in RUN/evaluation.json, for the report and the card.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("run", metavar="RUN", help="a run, a checkpoint, a model folder or a Hub id")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the run's config")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else on stdout")
    parser.add_argument("--no-base", action="store_true", help="leave out the base model, which halves the time")
    arguments = parser.parse_intermixed_args(argv)
    if is_sharded():
        raise UserError("hftrain evaluate runs on one process, or on several with accelerate_configs/ddp.yaml.")

    # Libraries print to stdout, and Trainer makes its output folder.
    with contextlib.redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as scratch:
        subject = find_subject(arguments.run, arguments.overrides)
        check_weights(subject.trained.name)
        subject.base = None if arguments.no_base else subject.base
        if subject.base:
            check_weights(subject.base.name)
        keys = overridden_keys(arguments.overrides)
        result = _evaluate(subject, _for_evaluation(subject.trained.config, keys, scratch))
    if not is_main_process():
        return
    if subject.result_of:  # First, so that a closed pipe loses nothing.
        path = subject.result_of / EVALUATION
        try:
            write_json(path, result)
        except OSError as error:
            log.warning("Cannot write %s: %s.", path, error.strerror)
        else:
            log.info("Wrote %s. To see its samples: hftrain report %s", path, subject.result_of)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        _print_table(result)


def _for_evaluation(config: Config, overridden: set[str], scratch: str) -> Config:
    config = config.model_copy(deep=True, update={"output_dir": scratch, "callbacks": {}})
    if config.method.name != "kto":  # KTO's loss depends on the examples in a pass.
        config.args.pop("per_device_train_batch_size", None)
        config.train_batch_size = world_size()
    config.args = {name: value for name, value in config.args.items() if not name.startswith(_TRAINING_ARGS)}
    config.evaluation.patience = None
    if "evaluation.max_examples" not in overridden:
        config.evaluation.max_examples = None
    data = config.data
    if "data.eval" in overridden or not data.train:
        data.eval_fraction = 0.0
    if not (data.eval or data.eval_fraction or config.dataset):
        raise UserError("There is no held-out data to score. Name some, as in data.eval=test.jsonl.")
    find_sources(data, "eval")  # A wrong path is refused before torch is imported.
    if data.eval and data.train and not _training_data_is_at_hand(data):
        data.train, data.streaming = None, False
    return config


def _training_data_is_at_hand(data: DataConfig) -> bool:
    """It shows whether the held-out rows were trained on, but a run can be scored where it is absent."""
    try:
        return not data.streaming and bool(find_sources(data, "train"))
    except UserError:
        log.info("The training data is not here, so the held-out rows are not checked against it.")
        return False


def _evaluate(subject: Subject, config: Config) -> dict[str, Any]:
    from hftrain.build import plan_job
    from hftrain.evaluation.reply_metrics import Task, can_generate

    if config.method.name == "classify" and not config.data.train:  # Then only the model knows all its labels.
        config.model.name = subject.trained.name
    job = plan_job(config)
    _check_labels(job, subject.trained)
    if not job.data.eval:
        raise UserError("There is no held-out data to score. Name some, as in data.eval=test.jsonl.")
    settings, task = config.evaluation, None
    if settings.names or (can_generate(config, job.tokenizer) and not config.model.target):
        task = Task(config, job.tokenizer, job.data, settings.max_examples if settings.names else settings.samples)

    scores, replies, worst = _score(job, subject.trained, task)
    base_scores, base_replies = None, None
    if subject.base:
        gc.collect()
        base_scores, base_replies, _ = _score(job, subject.base, task)
    examples = sum(len(dataset) for dataset in job.data.eval.values())
    return scores | {
        "base": base_scores,
        "model": subject.trained.name,
        "base_model": subject.base and subject.base.name,
        "data": {"sources": list(job.data.eval), "examples": examples, "answered": len(replies)},
        "generation": task and {"max_new_tokens": task.max_new_tokens},
        "samples": task.samples(replies, base_replies) if task else [],
        "worst": worst,
    }


def _check_labels(job: Any, model: Model) -> None:
    """A classifier would load with labels in another order, or with a new head, and give meaningless scores."""
    from transformers import PreTrainedConfig

    wanted = getattr(job.data.encoder, "labels", None)
    if not wanted or model.config.model.target:
        return
    revision = None if model.weights else model.config.model.revision
    saved = (
        PreTrainedConfig.get_config_dict(model.name.removesuffix("/ema"), revision=revision)[0].get("id2label") or {}
    )
    known = [saved[index] for index in sorted(saved, key=int)]
    if known != wanted:
        raise UserError(
            f"The labels of {model.name} ({shorten(', '.join(known), 200) or 'none'}) are not those of the data "
            f"({shorten(', '.join(wanted), 200)}). Use data with the labels that it was trained on."
        )


def _score(job: Any, model: Model, task: Any) -> tuple[dict[str, Any], list[Any], list[dict[str, Any]]]:
    """The model's metrics, its replies and its worst examples."""
    from hftrain.build import build_trainer
    from hftrain.config.evaluation import EvaluationConfig
    from hftrain.evaluation.losses import held_out_losses
    from hftrain.models.load import grow_embeddings
    from hftrain.models.trainable import weight_dtype
    from hftrain.progress import counting

    log.info("Scoring %s", model.name)
    # A base model has no adapter, but must not take more memory than it did under one.
    dtype = str(weight_dtype(job.config, job.args)).removeprefix("torch.")
    changes = {
        "model": model.config.model.model_copy(update={"dtype": dtype}),
        "peft": model.config.peft,
        "evaluation": EvaluationConfig(),
    }
    trainer = build_trainer(dataclasses.replace(job, config=job.config.model_copy(update=changes)), model.weights)
    trainer.callback_handler.callbacks = []
    if not job.config.model.target:  # A lone model's base may lack tokens that the model was given.
        grow_embeddings(trainer.model, job.data.summary.get("max_token_id", 0) + 1)
    scores, worst = held_out_losses(trainer, job.data.eval, job.tokenizer, job.config)
    replies = []
    if task and task.questions:
        with counting("Answering", len(task.questions)) as advance:
            replies = task.answer(trainer, lambda count: advance(count * trainer.args.world_size))
        scores |= task.score(replies)
        if job.config.evaluation.names and (cut := sum(not reply.stopped for reply in replies)):
            log.info(
                "%d of %d replies were cut at evaluation.max_new_tokens=%d.", cut, len(replies), task.max_new_tokens
            )
    finite = {name: value if math.isfinite(value) else None for name, value in quality_scores(scores).items()}
    return finite, replies, worst


def _print_table(result: dict[str, Any]) -> None:
    columns = {"base": result["base"], "trained": result} if result["base"] else {"value": result}
    table = Table("metric", box=None, pad_edge=False)
    for title in columns:
        table.add_column(title, justify="right")
    for name in (name for name in result if name.startswith("eval_")):
        values = [scores.get(name) for scores in columns.values()]
        table.add_row(name, *("-" if value is None else f"{value:.4f}" for value in values))
    console = Console(markup=False, highlight=False)
    console.print(table)
    console.print(f"on {result['data']['examples']:,} examples of {', '.join(result['data']['sources'])}")
