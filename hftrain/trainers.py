"""Make a method's Trainer, to train a model or only to score one."""

import inspect
from functools import partial
from typing import Any

import datasets
import torch
from pydantic import TypeAdapter, ValidationError

from hftrain.batching.row_losses import RowLosses
from hftrain.batching.trainer import StepTrainer
from hftrain.config.calling import UserFunction
from hftrain.config.schema import Config
from hftrain.config.section import Target
from hftrain.config.targets import bind
from hftrain.data.mixing import Mixture
from hftrain.data.prepared import PreparedData
from hftrain.data.stream import Stream
from hftrain.devices.engine import check_engine
from hftrain.errors import UserError
from hftrain.models.kinds import kind_of
from hftrain.models.trainable import ModelPlan, build_model
from hftrain.traits import ChecksConfig, trainer_class, traits_of


def is_step_trainer(entry: Target) -> bool:
    return issubclass(traits_of(trainer_class(entry)), StepTrainer)


def check_trainer(config: Config) -> None:
    """Before any weights are loaded: the Trainer's options, and its own `check_config`."""
    target = _bound(config.trainer).func
    check_options(config.trainer)
    if isinstance(target, ChecksConfig):
        target.check_config(config)


def check_options(trainer: Target) -> None:
    target, options = trainer_class(trainer), trainer.options
    # Users' own annotations were never enforced, and need not be true.
    parameters = inspect.signature(target).parameters if trainer.target.startswith("hftrain.") else {}
    for name in parameters.keys() & options.keys():
        try:
            TypeAdapter(parameters[name].annotation).validate_python(options[name], strict=True)
        except ValidationError as error:
            raise UserError(f"trainer.{name}={options[name]!r}: {error.errors()[0]['msg']}.") from error


def plan_model(config: Config, data: PreparedData) -> ModelPlan:
    return ModelPlan(
        kind_of(config.method.model),
        config.model,
        config.peft,
        head=data.encoder.model_settings if data.encoder else {},
        vocabulary=len(data.tokenizer) if data.new_token_ids else 0,
        new_token_ids=data.new_token_ids,
        stop_token_ids=data.stop_token_ids,
    )


def initial_model(plan: ModelPlan, args: Any, weights_from: str | None = None) -> Any:
    """A copy of the model as it is before any training, such as DPO's reference."""
    gpus = [args.device] if args.device.type == "cuda" else []  # New weights are drawn where they are loaded.
    with torch.random.fork_rng(devices=gpus):  # GRPO has by now given each rank a seed of its own.
        torch.default_generator.manual_seed(args.seed)
        if gpus:
            torch.cuda.manual_seed(args.seed)
        return build_model(plan, args, weights_from)


def make_trainer(config: Config, model: Any, plan: ModelPlan, args: Any, data: PreparedData) -> Any:
    """`plan` builds the model again as it was before training, for a Trainer that asks for `load_initial`."""
    by_step = is_step_trainer(config.trainer)
    train, held_out = data.train, list(data.eval.values())
    if isinstance(train, Stream) and not by_step:
        raise UserError(f"method={config.method.name} cannot resume a stream exactly. Remove data.streaming.")
    places = None
    if isinstance(train, Mixture) and not by_step:  # Such a Trainer chooses the order itself, and gets the first epoch.
        places = train.epoch_indices(0, config.seed, config.data.shuffle)
        train = train.examples.select(places, keep_in_memory=True)
    if len(held_out) > 1:
        # Given several, a plain Trainer reports no overall loss, and TRL's metrics describe only the last.
        held_out = [data.eval if by_step or config.dataset else datasets.concatenate_datasets(held_out)]
    processor = data.encoder and data.encoder.media_processor
    always = {"model": model, "args": args, "train_dataset": train, "processing_class": processor or data.tokenizer}
    always |= {"eval_dataset": held_out[0] if held_out else None} | ({"run_config": config} if by_step else {})
    make = UserFunction(partial(_bound(config.trainer), **always), "trainer")
    try:
        trainer = make(run_config=config, data=data, load_initial=partial(initial_model, plan, args))
    except TypeError as error:  # Through `**kwargs`, a misspelt option shows only now.
        for name in (name for name in config.trainer.options if f"unexpected keyword argument '{name}'" in str(error)):
            raise UserError(f"method={config.method.name} has no option trainer.{name}.") from error
        raise
    if isinstance(trainer, StepTrainer):
        trainer.task_encoder = data.encoder
    if isinstance(row_losses := getattr(trainer, "row_losses", None), RowLosses) and data.encoder:
        row_losses.expect(train, data.fingerprint, places)
    check_engine(trainer)
    return trainer


def _bound(entry: Target) -> partial[Any]:
    options = entry.options
    # Nested `_target_` entries are built, but rewards are functions that the Trainer calls later.
    unbuilt = {"rewards": options.pop("rewards")} if "rewards" in options else {}
    return partial(bind(Target(_target_=entry.target, **options), "trainer"), **unbuilt)
