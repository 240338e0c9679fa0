"""The `slurm.*` keys."""

import math
import re
from typing import Annotated

from pydantic import AfterValidator, NonNegativeInt, PositiveInt, field_validator, model_validator

from hftrain.config.checkpointing import seconds
from hftrain.config.section import Section


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it goes into an #SBATCH line, so it cannot hold a line break.")
    return text


OneLine = Annotated[str, AfterValidator(_one_line)]


def minutes(time: str) -> int:
    if time.endswith(("s", "m", "h", "d")):
        return math.ceil(seconds(time) / 60)
    if found := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", time):
        days, hours, whole_minutes, rest = (int(part or 0) for part in found.groups())
        return days * 1440 + hours * 60 + whole_minutes + math.ceil(rest / 60)
    # A bare number is refused: Slurm takes it for minutes, and time_limit for seconds.
    raise ValueError(f"'{time}' is not a time. Write 90m, 12h, 2d or 1-12:00:00.")


class SlurmConfig(Section):
    nodes: PositiveInt = 1
    """Nodes that `hftrain submit` asks for."""
    gpus: NonNegativeInt = 0
    """GPUs on each node."""
    cpus: PositiveInt | None = None
    """CPU cores on each node. By default, four for each process."""
    memory: str | None = None
    """Memory on each node, such as `64G`."""
    time: str | None = None
    """The job's time limit, such as `90m`, `12h` or `1-12:00:00`. A run that needs longer is requeued."""
    partition: OneLine | None = None
    """As in `sbatch`."""
    account: OneLine | None = None
    """As in `sbatch`."""
    constraint: OneLine | None = None
    """As in `sbatch`."""
    options: dict[OneLine, bool | OneLine] = {}
    """Any other `sbatch` option, such as `slurm.options.qos=high` or `slurm.options.exclusive=true`."""
    setup: list[str] = []
    """Shell lines that the job runs first, such as `module load cuda`."""
    processes: PositiveInt | None = None
    """Training processes on each node. By default, one for each GPU."""
    accelerate_config: str | None = None
    """A name from `accelerate_configs/`, such as `deepspeed_zero3`, or a file. Several processes default to `ddp`."""
    save_seconds: PositiveInt = 180
    """How long before the time limit the run is told to save. It must cover one step and one save."""
    retries: NonNegativeInt = 2
    """How often a crashed run is started again. Errors in the config or the data are never retried."""

    @field_validator("memory")
    @classmethod
    def _has_a_unit(cls, memory: str | None) -> str | None:
        if memory is not None and not re.fullmatch(r"\d+[MGT]B?|0", memory, re.IGNORECASE):
            raise ValueError(f"'{memory}' is not an amount of memory. Write a whole number and a unit, such as 64G.")
        return memory

    @field_validator("time")
    @classmethod
    def _is_a_time(cls, time: str | None) -> str | None:
        if time is not None:
            minutes(time)
        return time

    @model_validator(mode="after")
    def _leaves_time_to_train(self) -> "SlurmConfig":
        if self.time is not None and minutes(self.time) * 60 <= self.save_seconds + 60:
            raise ValueError(
                f"slurm.time={self.time} leaves no time to train: Slurm tells the run to save up to "
                f"{self.save_seconds + 60} s before the limit. Raise it, or lower slurm.save_seconds."
            )
        return self
