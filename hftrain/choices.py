"""The rate, the length, the warm-up and the final checkpoint of a run whose user has not set them."""

import math
from typing import Any

from transformers.trainer_utils import IntervalStrategy, has_length

from hftrain.config.defaults import saved_choices
from hftrain.config.groups import method_file, own_file_wins
from hftrain.config.paths import CONFIG_DIR
from hftrain.config.schema import Config, MethodConfig
from hftrain.data.prepared import PreparedData
from hftrain.models.trainable import adapter_learning_rate
from hftrain.runs.stored import Choice
from hftrain.traits import StartingPoint, trainer_class, traits_of

_BERT_BASE = 12 * 12 * 768**2
_MOST_EPOCHS = 10
_WARM_UP_SHARE, _LONGEST_WARM_UP = 0.06, 500
_WITHOUT_WARM_UP = ("constant", "reduce_lr_on_plateau", "greedy")
_EVALUATIONS = 4  # In a run of one epoch, to see which way it is going.
_TRAINED_FOR_EACH_EVALUATED = 2  # Evaluating an example costs a third of training on it.


class Choices:
    """Writes each choice into `config.args`. A run that continues takes those that it started with."""

    def __init__(self, config: Config) -> None:
        self.config, self.made = config, dict[str, Choice]()
        self.usual_rate = 0.0
        """What suits the model, whether or not the user has set another."""
        self._saved = saved_choices(config)
        self._point = traits_of(trainer_class(config.trainer)).starting_point if config.auto_settings else None

    def for_model(self, model_config: Any) -> None:
        """Before the arguments are built, because DeepSpeed copies the rate from them."""
        config, point = self.config, traits_of(trainer_class(self.config.trainer)).starting_point
        fixed = self.usual_rate = getattr(config.method, config.rate_key) or adapter_learning_rate(model_config)
        why = None
        if point and point.rate and model_config and _has_the_methods_rate(config):
            is_full = config.peft.name == "none"
            self.usual_rate, why = _full_rate(point.rate, model_config) if is_full else _adapter_rate(model_config)
        if self._saved is not None:
            self._repeat("learning_rate")
        elif why and config.auto_settings:
            self._choose("learning_rate", self.usual_rate, why)
        config.args.setdefault("learning_rate", fixed)

    def for_data(self, args: Any, data: PreparedData) -> None:
        if self._saved is not None:
            self._repeat("num_train_epochs", "warmup_steps")
        elif self._point:
            self._choose_length(self._point, args, data)
        self._apply(args, "num_train_epochs", "warmup_steps")
        if self._point and data.eval and args.eval_strategy != "no":
            self._choose_evaluation(self._point, args, data)

    def _choose_length(self, point: StartingPoint, args: Any, data: PreparedData) -> None:
        if point.epochs and args.max_steps <= 0 and has_length(data.train):
            rows = len(data.train)
            self._choose("num_train_epochs", epochs_for(rows, point.epochs), f"for {rows:,} examples")
            self._apply(args, "num_train_epochs")
        has_own_schedule = args.deepspeed_plugin and "scheduler" in args.deepspeed_plugin.deepspeed_config
        if args.lr_scheduler_type not in _WITHOUT_WARM_UP and not has_own_schedule:
            steps = total_steps(args, data.train, self.config.train_batch_size)
            if count := min(int(steps * _WARM_UP_SHARE), _LONGEST_WARM_UP):
                self._choose("warmup_steps", count, f"for {steps:,} steps")

    def _choose_evaluation(self, point: StartingPoint, args: Any, data: PreparedData) -> None:
        """These change nothing that is learnt, so they follow each start's held-out data."""
        given = self.config.args
        steps = total_steps(args, data.train, self.config.train_batch_size)
        trained, held_out = steps * self.config.train_batch_size, data.held_out_count
        is_seldom = not has_length(data.train) or trained < len(data.train) + self.config.train_batch_size
        is_cheap = trained >= _TRAINED_FOR_EACH_EVALUATED * _EVALUATIONS * held_out and not self.config.evaluation.names
        if is_seldom and is_cheap and not given.keys() & {"eval_strategy", "eval_steps", "save_strategy"}:
            args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, math.ceil(steps / _EVALUATIONS)
        if "load_best_model_at_end" in given:
            return
        if point.metric == "reward" and self.config.evaluation.patience and not args.metric_for_best_model:
            return  # Patience watches the loss, and GRPO's does not say which checkpoint is the best.
        self._choose("load_best_model_at_end", True, "since there are held-out rows")
        if not args.metric_for_best_model:
            metric, is_greater = self._metric(point)
            args.metric_for_best_model = metric
            args.greater_is_better = given.get("greater_is_better", is_greater)
            if metric != "loss":
                self._choose("metric_for_best_model", metric, "for this task")
                given.setdefault("greater_is_better", is_greater)

    def _metric(self, point: StartingPoint) -> tuple[str, bool]:
        """A user's own function may be better high or low, and a user's own Trainer may measure anything."""
        evaluation = self.config.evaluation
        if evaluation.patience or not self.config.trainer.target.startswith("hftrain."):
            return "loss", False
        return (evaluation.main_metric, True) if evaluation.main_metric else (point.metric, point.greater_is_better)

    def _choose(self, name: str, value: Any, why: str) -> None:
        if name not in self.config.args:
            self.config.args[name], self.made[name] = value, Choice(value=value, why=why)

    def _repeat(self, *names: str) -> None:
        for name, choice in (self._saved or {}).items():
            if name in names:
                self._choose(name, choice["value"], choice["why"])

    def _apply(self, args: Any, *names: str) -> None:
        for name in self.made.keys() & names:
            setattr(args, name, self.made[name]["value"])


def epochs_for(rows: int, at_1000_rows: float) -> int:
    """A hundred times the rows get ten times the steps."""
    return min(max(round(at_1000_rows * math.sqrt(1000 / rows)), 1), _MOST_EPOCHS)


def total_steps(args: Any, train: Any, batch_size: int) -> int:
    if args.max_steps > 0:
        return args.max_steps
    per_epoch = len(train) / batch_size
    drops_last = args.dataloader_drop_last or hasattr(args, "num_generations")  # GRPO always does.
    return math.ceil(args.num_train_epochs * (int(per_epoch) if drops_last else math.ceil(per_epoch)))


def _has_the_methods_rate(config: Config) -> bool:
    """A rate that the user wrote under `method`, or in a method's file of their own, is theirs."""
    name, key = config.method.name, config.rate_key
    is_ours = (CONFIG_DIR / "method" / f"{name}.yaml").is_file() and not own_file_wins("method", name)
    return is_ours and getattr(MethodConfig(**method_file(name)["method"]), key) == getattr(config.method, key)


def _full_rate(for_bert_base: float, model_config: Any) -> tuple[float, str]:
    """The power gives BERT-large 0.4 of BERT-base's rate, as is usual."""
    text = model_config.get_text_config()
    layers = getattr(text, "num_hidden_layers", 0) + (
        getattr(text, "num_decoder_layers", getattr(text, "decoder_layers", 0)) if text.is_encoder_decoder else 0
    )
    if not (width := getattr(text, "hidden_size", 0)) or not layers:
        return for_bert_base, "for this task"
    factor = min(max((_BERT_BASE / (12 * layers * width**2)) ** (2 / 3), 1 / 8), 4)
    return float(f"{for_bert_base * factor:.2g}"), f"for {layers} layer{'s' * (layers != 1)} of width {width:,}"


def _adapter_rate(model_config: Any) -> tuple[float, str]:
    width = getattr(model_config.get_text_config(), "hidden_size", None)
    return adapter_learning_rate(model_config), f"for an adapter of width {width:,}" if width else "for an adapter"
