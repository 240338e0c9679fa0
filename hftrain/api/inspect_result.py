"""What `hftrain.inspect` returns."""

import io
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from hftrain.inspection import Inspection
from hftrain.masking import masked

_PAGE = '<pre style="font-family: monospace; white-space: pre-wrap">{code}</pre>'


class InspectResult:
    """Prints as `hftrain inspect` does, and shows itself in a notebook with the trained tokens in green."""

    def __init__(self, inspection: Inspection, count: int) -> None:
        self._inspection = inspection
        # Written now, while the call's names for its data and its objects hold.
        self._text = masked(_shown(inspection, count, None).export_text()).rstrip()
        self._page = masked(_shown(inspection, count, "standard").export_html(code_format=_PAGE, inline_styles=True))

    def examples(self) -> Iterator[dict[str, Any]]:
        """Every training example in order, as `hftrain inspect --json` prints it."""
        return self._inspection.examples()

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._page


def _shown(inspection: Inspection, count: int, colours: Any) -> Console:
    plain: dict[str, Any] = dict.fromkeys(("markup", "emoji", "highlight", "no_color", "force_jupyter"), False)
    out = Console(file=io.StringIO(), record=True, color_system=colours, soft_wrap=True, **plain)
    inspection.show(out, count)
    return out
