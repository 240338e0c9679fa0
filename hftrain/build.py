"""Build what a run needs from its config: first all but the weights, then the model and the Trainer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import IntervalStrategy, has_length

from hftrain.adapting import fit_to_model
from hftrain.choices import Choices, total_steps
from hftrain.config.calling import UserFunction
from hftrain.config.schema import Config
from hftrain.config.section import Target
from hftrain.data.prepare import load_data
from hftrain.data.prepared import PreparedData
from hftrain.devices.arguments import training_arguments
from hftrain.errors import UserError
from hftrain.evaluation.callback import metric_callbacks
from hftrain.evaluation.estimates import KeepEstimates
from hftrain.evaluation.reply_metrics import ReplyMetrics
from hftrain.models.load import check_model_fits, hide_library_progress
from hftrain.models.saving import SaveModelSettings
from hftrain.models.trainable import ModelPlan, build_model, check_vocabulary, lora_options
from hftrain.runs.stored import Choice
from hftrain.runs.tracking import check_trackers
from hftrain.trainers import check_trainer, is_step_trainer, make_trainer, plan_model


@dataclass
class Job:
    """Everything but the weights."""

    config: Config
    args: Any
    data: PreparedData
    model: ModelPlan
    model_config: Any = None
    """That of `model.name`. Reading it again may cost a request to the Hub."""
    chosen: dict[str, Choice] = field(default_factory=dict)
    usual_rate: float = 0.0

    @property
    def steps(self) -> int:
        return total_steps(self.args, self.data.train, self.config.train_batch_size)


def plan_job(config: Config) -> Job:
    transformers.set_seed(config.seed)
    hide_library_progress()
    fit_to_model(config)
    check_trainer(config)
    _callback_makers(config.callbacks)
    lora_options(config.peft)
    model_config = check_model_fits(config.method, config.model)
    choices = Choices(config)
    choices.for_model(model_config)
    args = training_arguments(config, splits_steps=is_step_trainer(config.trainer))
    check_trackers(args)
    data = load_data(config)
    _check_schedule(config.args, args, data)
    choices.for_data(args, data)
    job = Job(config, args, data, plan_model(config, data), model_config, choices.made, choices.usual_rate)
    if model_config:
        check_vocabulary(job.model, data.summary.get("max_token_id", 0))
        if model_config.get_text_config() is not model_config and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # Text never reaches a multimodal model's other towers.
    return job


def build_trainer(job: Job, weights_from: str | Path | None = None) -> Any:
    config, data = job.config, job.data
    transformers.set_seed(config.seed)  # New weights must not depend on whether the data came from the cache.
    model = build_model(job.model, job.args, weights_from, to_train=True)
    trainer = make_trainer(config, model, job.model, job.args, data)
    replies = ReplyMetrics.of(config, data, config.evaluation.max_examples) if config.evaluation.names else None
    scores_first = bool(replies or config.auto_settings)  # The verdict compares with the untrained model.
    own_callbacks = [make(trainer=trainer) for make in _callback_makers(config.callbacks)]
    for callback in [
        SaveModelSettings(config.model, job.model.kind),
        *metric_callbacks(config.evaluation, replies, trainer, scores_first and "eval_on_start" not in config.args),
        KeepEstimates(trainer, replies, data.held_out_count),
        *own_callbacks,
    ]:
        if not isinstance(callback, transformers.TrainerCallback):
            raise UserError(f"callbacks: {callback!r} is not a TrainerCallback. Plain functions belong under hooks.")
        trainer.add_callback(callback)
    return trainer


def _callback_makers(entries: dict[str, Target]) -> list[UserFunction]:
    return [UserFunction.of(entry, f"callbacks.{name}") for name, entry in entries.items()]


def _check_schedule(given: dict[str, Any], args: Any, data: PreparedData) -> None:
    if not has_length(data.train) and args.max_steps <= 0:
        raise UserError("Streamed data has no length, so it needs args.max_steps.")
    if data.eval:
        return
    for name in ("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end", "metric_for_best_model"):
        if given.get(name) not in (None, False, "no"):
            raise UserError(f"args.{name} needs eval data. Set data.eval, or hold some out with data.eval_fraction.")
    args.eval_strategy, args.do_eval = IntervalStrategy.NO, False
