"""The lines that describe a job before it starts."""

from typing import Any

from transformers.trainer_utils import has_length

from hftrain.batching.model_size import parameter_count
from hftrain.build import Job
from hftrain.console import log
from hftrain.devices.engine import engine_name, world_size
from hftrain.devices.precision import suggest_bf16


def parameter_counts(model: Any) -> tuple[int, int]:
    """Trainable, and all."""
    counts = [(parameter_count(parameter), parameter.requires_grad) for parameter in model.parameters()]
    return sum(count for count, trainable in counts if trainable), sum(count for count, _ in counts)


def as_size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def describe(job: Job, model: Any) -> None:
    config, args, data = job.config, job.args, job.data
    trainable, total = parameter_counts(model)
    tuning = "full tuning" if config.peft.name == "none" else config.peft.name
    precision = (
        "bf16" if args.bf16 else "fp16" if args.fp16 else str(next(model.parameters()).dtype).removeprefix("torch.")
    )
    amounts = [f"{len(data.train):,} examples" if has_length(data.train) else "a stream"]
    if data.summary.get("tokens"):
        amounts.append(f"{data.summary['tokens']:,} tokens")
    if data.summary.get("supervised_tokens"):
        amounts.append(f"{data.summary['supervised_tokens']:,} supervised")
    if data.eval:
        amounts.append(f"{data.held_out_count:,} held out")
    log.info("Model      %s (%s, %s)", config.model.name or config.model.target, config.method.name, tuning)
    log.info("Trainable  %s of %s parameters (%.2f%%)", f"{trainable:,}", f"{total:,}", 100 * trainable / total)
    log.info("Data       %s", ", ".join(amounts))
    log.info(
        "Batch      %d examples a step, %s steps, learning rate %g",
        *(config.train_batch_size, f"{job.steps:,}", args.learning_rate),
    )
    for number, (name, choice) in enumerate(job.chosen.items()):
        log.info("%-10s args.%s=%s, %s", "" if number else "Chosen", name, str(choice["value"]).lower(), choice["why"])
    log.info("Engine     %s, %d x %s, %s", engine_name(), world_size(), args.device.type, precision)
    suggest_bf16(args, config.model.dtype, config.args)
