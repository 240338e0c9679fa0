"""Saving and tracking."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, PositiveInt

from hftrain.config.section import Section

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"


def seconds(duration: str) -> float:
    """The length of `90`, `90s`, `45m`, `1h30m` or `2d`."""
    text = duration.strip().lower()
    text += "s" if text.replace(".", "", 1).isdigit() else ""
    total = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
    if not re.fullmatch(f"(?:{_PART})+", text) or total == 0:
        raise ValueError(f"'{duration}' is not a length of time. Write it like 90s, 45m, 1h30m or 2d.")
    return total


def _checked(duration: str) -> str:
    seconds(duration)
    return duration


Duration = Annotated[str, AfterValidator(_checked)]


class CheckpointsConfig(Section):
    every: Duration | None = "15m"
    """Save when this long has passed since the last checkpoint, on top of `args.save_steps`. `null` turns it off."""
    keep_every: PositiveInt | None = None
    """Save at each multiple of this many steps, and never delete those checkpoints."""


class TrackingConfig(Section):
    project: str | None = None
    """The W&B project. The default is `WANDB_PROJECT`, or else `hftrain`."""
    group: str | None = None
    """The W&B group. The trials of a sweep get the name of the sweep's folder."""
    name: str | None = None
    """The run's name in W&B. The default is `args.run_name`, or else the name of `output_dir`."""
    log_code: bool = False
    """Upload the Python files under the working directory to W&B."""


def saving_arguments(args: dict[str, Any]) -> dict[str, Any]:
    """What to lay over the user's `args`, because `hftrain.runs` keeps, deletes and picks checkpoints itself."""
    taken_over: dict[str, Any] = {"load_best_model_at_end": False, "save_total_limit": None}
    if args.get("load_best_model_at_end") or args.get("save_strategy") == "best":
        taken_over["metric_for_best_model"] = args.get("metric_for_best_model") or "loss"
    if args.get("save_strategy") == "best":
        taken_over["save_strategy"] = "no"
    return taken_over
