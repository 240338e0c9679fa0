"""What shared code asks of a method's Trainer. A Trainer that does not extend `Traits` gets the answers given here."""

from typing import Any, ClassVar, Protocol, runtime_checkable

from hftrain.config.schema import Config


class Traits:
    packs: ClassVar[bool] = False
    """It takes the packed pass, which needs less memory."""
    loss_depends_on_batch: ClassVar[bool] = False
    """An example's loss depends on the others in its pass, so the batch size is part of a score."""
    evaluation_repeats: ClassVar[bool] = False
    """Evaluation draws no random numbers, so the same weights and data always get the same scores."""
    unbuilt_options: ClassVar[tuple[str, ...]] = ()
    """Keys under `trainer` whose `_target_` entries the Trainer binds itself. The others are built for it."""


def traits_of(trainer_class: Any) -> type[Traits]:
    return trainer_class if isinstance(trainer_class, type) and issubclass(trainer_class, Traits) else Traits


@runtime_checkable
class ChecksConfig(Protocol):
    @classmethod
    def check_config(cls, config: Config) -> None:
        """Raise UserError for settings that cannot work. It runs before any weights are loaded."""


@runtime_checkable
class HasExampleLosses(Protocol):
    def example_losses(self, dataset: Any) -> list[tuple[float, int]]:
        """Each example's summed loss and what it is divided by, on every rank. `evaluate` shows the worst."""


class KeepsRunningSums:
    """For a Trainer that logs means of its own. Each checkpoint keeps their sums, so that a resume logs the same."""

    unlogged: Any
