"""The `evaluation.*` keys."""

from importlib.util import find_spec

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from hftrain.config.section import Section, Target
from hftrain.errors import did_you_mean, missing_extra

METRICS = (
    *("exact_match", "final_number", "valid_json", "tool_calls"),
    *("chrf", "bleu", "rouge1", "rouge2", "rougeL", "stop_rate"),
)
NEED_NO_REFERENCE = ("valid_json", "stop_rate")
# These came after the first release, whose users may have functions of their names.
_LATER_METRICS = ("rouge1", "rouge2", "rougeL", "tool_calls")
_LIBRARIES = dict.fromkeys(("chrf", "bleu"), "sacrebleu") | dict.fromkeys(("rouge1", "rouge2", "rougeL"), "rouge_score")


def is_an_error(metric: str) -> bool:
    """Whether it is one of hftrain's measures that are better low. transformers knows that only of a loss."""
    return metric.endswith("rmse") or metric.rpartition("_")[2] in ("wer", "cer", "kl")


class EvaluationConfig(Section):
    metrics: list[str] = []
    """Scores of generated replies, such as `exact_match`, `chrf`, `bleu` or `rougeL`. evaluation.md has all."""
    functions: dict[str, Target] = {}
    """`evaluation.functions.NAME._target_`: your own score of `(reply, reference)`. Its mean is `eval_NAME`."""
    max_examples: PositiveInt | None = 200
    """Held-out prompts to answer at each evaluation during training; `null` for all."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply. By default it is half as long again as the longest reference, plus 8."""
    batch_size: PositiveInt = 32
    """Prompts that each process answers at once."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row that don't improve `args.metric_for_best_model`, or else the loss."""
    samples: NonNegativeInt = 8
    """How many replies, and how many of the worst examples, `hftrain evaluate` keeps."""

    @property
    def names(self) -> list[str]:
        """Every task metric that was asked for."""
        return [*self.metrics, *self.functions]

    @property
    def main_metric(self) -> str | None:
        """The first that compares a reply with its reference."""
        return next((name for name in self.metrics if name not in NEED_NO_REFERENCE), None)

    @field_validator("metrics", mode="before")
    @classmethod
    def _one_metric_is_a_list(cls, metrics: object) -> object:
        return [metrics] if isinstance(metrics, str) else metrics or []

    @field_validator("metrics")
    @classmethod
    def _are_known(cls, metrics: list[str]) -> list[str]:
        for name in metrics:
            if name not in METRICS:
                raise ValueError(
                    f"'{name}' is not a task metric.{did_you_mean(name, METRICS)} Choose from {', '.join(METRICS)}, "
                    "or add your own with evaluation.functions.NAME._target_=."
                )
            if name in _LIBRARIES and not find_spec(_LIBRARIES[name]):
                raise missing_extra(f"evaluation.metrics={name}", "metrics")
        return list(dict.fromkeys(metrics))

    @field_validator("functions")
    @classmethod
    def _names_are_free(cls, functions: dict[str, Target]) -> dict[str, Target]:
        for name in functions:
            if name in (*METRICS, "loss", "runtime") and name not in _LATER_METRICS:
                raise ValueError(f"eval_{name} is one of hftrain's own metrics. Give your function another name.")
        return functions

    @model_validator(mode="after")
    def _names_differ(self) -> "EvaluationConfig":
        for name in self.functions.keys() & self.metrics:
            raise ValueError(f"eval_{name} is in evaluation.metrics too. Give your function another name.")
        return self
