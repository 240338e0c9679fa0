"""Build the arguments, the tokenizer, the data, the model and the Trainer from a config."""

import hashlib
import inspect
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import safetensors.torch
import torch
import transformers
from pydantic import TypeAdapter, ValidationError
from transformers.trainer_utils import IntervalStrategy, has_length

from hftrain.batching.trainer import StepTrainer
from hftrain.config.schema import Config
from hftrain.config.section import Target
from hftrain.config.targets import accepts, bind, locate
from hftrain.data.mixing import Mixture
from hftrain.data.prepare import prepare_data
from hftrain.data.prepared import PreparedData
from hftrain.data.stream import Stream
from hftrain.data.tokenizer import load_tokenizer
from hftrain.devices.arguments import build_arguments
from hftrain.devices.engine import check_engine
from hftrain.errors import UserError
from hftrain.evaluation.callback import task_callbacks
from hftrain.models.load import context_length, hide_library_progress, load_model_config
from hftrain.models.saving import SaveModelSettings
from hftrain.models.trainable import (
    adapter_learning_rate,
    add_adapter,
    check_vocabulary,
    load_trainable,
    lora_options,
    set_stop_tokens,
)


@dataclass
class Job:
    """Everything but the weights."""

    config: Config
    args: Any
    tokenizer: Any
    data: PreparedData


def plan_job(config: Config) -> Job:
    transformers.set_seed(config.seed)
    hide_library_progress()
    _check_trainer(config)
    for name, entry in config.callbacks.items():
        bind(entry, f"callbacks.{name}")
    lora_options(config)
    if "learning_rate" not in config.args:
        config.args["learning_rate"] = adapter_learning_rate(None if config.model.target else load_model_config(config))
    args = build_arguments(config, splits_steps=_is_step_trainer(config))
    context = context_length(config)
    tokenizer = load_tokenizer(config) if config.model.name or config.tokenizer else None
    data = _user_dataset(config.dataset) if config.dataset else prepare_data(config, tokenizer, context)
    if isinstance(data.train, Stream):
        data.train.content_fingerprint = data.fingerprint
    _check_schedule(config, args, data)
    if not config.model.target:
        model_config = load_model_config(config)
        check_vocabulary(config, model_config, tokenizer, data.summary, data.new_token_ids)
        if model_config.get_text_config() is not model_config and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # Text never reaches a multimodal model's other towers.
    return Job(config, args, tokenizer, data)


def build_trainer(job: Job, weights_from: str | Path | None = None) -> Any:
    config, data = job.config, job.data
    transformers.set_seed(config.seed)  # New weights must not depend on whether the data came from the cache.
    make_trainer = _bind_trainer(config)
    extras = {"run_config": config, "data": data, "load_initial": partial(_initial_model, job)}
    wanted = {name: value for name, value in extras.items() if accepts(make_trainer, name)}
    trainer = make_trainer(
        model=_build_model(job, weights_from),
        args=job.args,
        train_dataset=data.train if _is_step_trainer(config) else _for_plain_trainer(config, data.train),
        eval_dataset=_eval_dataset(config, data),
        processing_class=job.tokenizer,
        **wanted | ({"run_config": config} if _is_step_trainer(config) else {}),
    )
    check_engine(trainer)
    makers = [bind(entry, f"callbacks.{name}") for name, entry in config.callbacks.items()]
    own_callbacks = [make(trainer=trainer) if accepts(make, "trainer") else make() for make in makers]
    for callback in [
        SaveModelSettings(config.model),
        *task_callbacks(config, job.tokenizer, data, trainer),
        *own_callbacks,
    ]:
        if not isinstance(callback, transformers.TrainerCallback):
            raise UserError(f"callbacks: {callback!r} is not a TrainerCallback. Plain functions belong under hooks.")
        trainer.add_callback(callback)
    return trainer


def model_config_for(job: Job) -> Any:
    """The model's config, with what the data decides, such as a classifier's labels."""
    model_config = load_model_config(job.config)
    model_config.update(getattr(job.data.encoder, "model_settings", {}))
    return model_config


def _bind_trainer(config: Config) -> Any:
    """Nested `_target_` entries are built, but for `rewards`: those are functions that the trainer calls later."""
    options = config.trainer.options
    later = {"rewards": options.pop("rewards")} if "rewards" in options else {}
    return partial(bind(Target(_target_=config.trainer.target, **options), "trainer"), **later)


def _check_trainer(config: Config) -> None:
    """Before any weights are loaded: the types of a built-in method's options, and a trainer's own `check_config`."""
    target = _bind_trainer(config).func
    parameters = inspect.signature(target).parameters if config.trainer.target.startswith("hftrain.") else {}
    for name in parameters.keys() & config.trainer.options.keys():
        try:
            TypeAdapter(parameters[name].annotation).validate_python(value := config.trainer.options[name], strict=True)
        except ValidationError as error:
            raise UserError(f"trainer.{name}={value!r}: {error.errors()[0]['msg']}.") from error
    if hasattr(target, "check_config"):
        target.check_config(config)


def _initial_model(job: Job) -> Any:
    """Another copy of the model as it is before any training, such as DPO's reference."""
    with torch.random.fork_rng(devices=[]):  # GRPO has by now given each rank a seed of its own.
        torch.default_generator.manual_seed(job.config.seed)
        return _build_model(job, None)


def _build_model(job: Job, weights_from: str | Path | None) -> Any:
    config, data = job.config, job.data
    if config.model.target:
        model = bind(Target(_target_=config.model.target, **config.model.options), "model")()
        if weights_from and config.peft.name == "none":
            safetensors.torch.load_model(model, Path(weights_from, "model.safetensors"))
        elif weights_from:
            raise UserError("An adapter on model._target_ cannot start from saved weights. Resume its run instead.")
        return add_adapter(model, config, data.new_token_ids)
    vocabulary = len(job.tokenizer) if data.new_token_ids else 0
    model = load_trainable(config, job.args, model_config_for(job), vocabulary, data.new_token_ids, weights_from)
    set_stop_tokens(model, data.stop_token_ids)
    return model


def _is_step_trainer(config: Config) -> bool:
    target = locate(config.trainer.target, "trainer._target_")
    return isinstance(target, type) and issubclass(target, StepTrainer)


def _eval_dataset(config: Config, data: PreparedData) -> Any:
    parts = list(data.eval.values())
    if len(parts) < 2:
        return parts[0] if parts else None
    # Given several, a plain Trainer reports no overall loss, and TRL's metrics describe only the last.
    return data.eval if _is_step_trainer(config) or config.dataset else datasets.concatenate_datasets(parts)


def _for_plain_trainer(config: Config, train: Any) -> Any:
    if config.data.streaming:
        raise UserError(f"method={config.method.name} cannot resume a stream exactly. Remove data.streaming.")
    return train.fixed(config.seed, config.data.shuffle) if isinstance(train, Mixture) else train


def _user_dataset(entry: Target) -> PreparedData:
    built = bind(entry, "dataset")()
    splits = built if isinstance(built, dict) else {"train": built}
    if "train" not in splits or (has_length(splits["train"]) and not len(splits["train"])):
        raise UserError("dataset._target_ must return a dataset with examples, or {'train': ..., 'eval': ...}.")
    train, held_out = splits["train"], splits.get("eval")
    summary, sample = {}, []
    if has_length(train):
        summary = {"examples": len(train)}
        # Items may be costly or randomly augmented, so only a datasets.Dataset is told apart by its content.
        sample = [len(train), getattr(train, "_fingerprint", None)]
    return PreparedData(
        train=train,
        eval=held_out if isinstance(held_out, dict) else {} if held_out is None else {"eval": held_out},
        fingerprint=hashlib.sha256(json.dumps(sample).encode()).hexdigest(),
        summary=summary,
    )


def _check_schedule(config: Config, args: Any, data: PreparedData) -> None:
    if not has_length(data.train) and args.max_steps <= 0:
        raise UserError("Streamed data has no length, so it needs args.max_steps.")
    if data.eval:
        return
    for name in ("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end", "metric_for_best_model"):
        if config.args.get(name) not in (None, False, "no"):
            raise UserError(f"args.{name} needs eval data. Set data.eval, or hold some out with data.eval_fraction.")
    args.eval_strategy, args.do_eval = IntervalStrategy.NO, False
