"""What shared code asks of a method's Trainer. A Trainer that does not extend `Traits` gets the answers given here."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from hftrain.config.schema import Config
from hftrain.config.section import Target
from hftrain.config.targets import locate
from hftrain.headline import Headline


@dataclass(frozen=True)
class MemoryUse:
    """What a method holds besides its model and a plain pass."""

    head: Literal["plain", "lean", "trl"] = "plain"
    """What computes the logits: the model, all at once; or `packed.head` or TRL, in pieces."""
    views: int = 1
    """How many times a pass holds each example."""
    reference: bool = False
    """Full tuning keeps a frozen copy of the model."""
    other_models: tuple[str, ...] = ()
    """The names of further frozen models."""
    sampled_tokens: int = 0
    """The most that the model adds to an example by itself."""
    sampled_at_once: int = 0
    cpu_tokens: int | None = None
    """The most tokens in a pass on a CPU, where the usual number does not suit."""


@dataclass(frozen=True)
class StartingPoint:
    """What `hftrain.choices` starts from. docs/defaults.md has the rules and how they were found."""

    rate: float | None = None
    """For full tuning of a model as large as BERT-base. None leaves the rate that the method's YAML gives."""
    epochs: float | None = None
    """For 1,000 examples."""
    metric: str = "loss"
    """What picks the best checkpoint."""
    greater_is_better: bool = False


class Traits:
    starting_point: ClassVar[StartingPoint | None] = None
    """None keeps the defaults of its arguments."""
    packs: ClassVar[bool] = False
    """It takes the packed pass, which needs less memory."""
    splits_examples: ClassVar[bool] = False
    """The texts of one example may go in different passes, so a pass need hold no more than `data.max_length`."""
    ignores_padding: ClassVar[bool] = False
    """Nothing reads the model's outputs at the positions that its attention masks hide, so they may be skipped."""
    loss_depends_on_batch: ClassVar[bool] = False
    """An example's loss depends on the others in its pass, so the batch size is part of a score."""
    evaluation_repeats: ClassVar[bool] = False
    """Evaluation draws no random numbers, so the same weights and data always get the same scores."""

    def headline(self, scores: dict[str, float], held_out: int) -> Headline | None:
        """What sums up the evaluation that gave these scores, of so many examples. None stands for their loss."""
        return None

    @classmethod
    def fit_config(cls, config: Config) -> None:
        """Change the method's classes to suit the model, before any data is read."""

    @classmethod
    def memory_use(cls, config: Config, args: Any) -> MemoryUse:
        return MemoryUse(head="lean" if cls.packs and not args.torch_compile else "plain")


def trainer_class(entry: Target) -> Any:
    """What `trainer._target_` names. It may also be a function that returns a Trainer."""
    return locate(entry.target, "trainer._target_")


def traits_of(cls: Any) -> type[Traits]:
    return cls if isinstance(cls, type) and issubclass(cls, Traits) else Traits


@runtime_checkable
class ChecksConfig(Protocol):
    @classmethod
    def check_config(cls, config: Config) -> None:
        """Raise UserError for settings that cannot work. It runs before any weights are loaded."""


class KeepsRunningSums:
    """For a Trainer that logs means of its own. Each checkpoint keeps their sums, so that a resume logs the same."""

    unlogged: Any
