"""What a run gives to hooks and to Python callers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class RunResult:
    output_dir: Path
    model_dir: Path | None = None
    """The exported model; None with save_final_model=false, in a dry run and on ranks other than 0."""
    metrics: dict[str, float] = field(default_factory=dict)
    hub_url: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """The resolved config, as in config.yaml."""
