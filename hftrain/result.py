"""What a run gives to hooks and to Python callers."""

from dataclasses import dataclass, field
from html import escape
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

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        rows = {"output_dir": self.output_dir, "model_dir": self.model_dir, "hub_url": self.hub_url}
        rows |= {name: f"{value:,.6g}" if isinstance(value, float) else value for name, value in self.metrics.items()}
        cell = '<td style="text-align: left"><code>{}</code></td>'  # A notebook looks for no formula in code.
        lines = [
            f"<tr>{cell.format(escape(name))}{cell.format(escape(str(value)))}</tr>"
            for name, value in rows.items()
            if value is not None
        ]
        return f"<table>{''.join(lines)}</table>"
