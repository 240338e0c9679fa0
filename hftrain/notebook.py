"""Progress in a notebook: one output that is redrawn. It needs no widgets."""

import math
import time
from html import escape

_SECONDS_BETWEEN_DRAWS = 0.5


class NotebookBar:
    def __init__(self, total: int | None, title: str = "", done: int = 0) -> None:
        from IPython.display import display

        self.total, self.title = total, title
        self.done, self.status = done, ""
        self._drawn_at = -math.inf
        self._output = display(self, display_id=True)

    def update(self, done: int, status: str = "") -> None:
        self.done, self.status = min(done, self.total or done), status
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_DRAWS:
            self._output.update(self)
            self._drawn_at = time.monotonic()

    def stop(self) -> None:
        self._output.update(self)

    def __repr__(self) -> str:
        count = f"{self.done:,}/{self.total:,}" if self.total else f"{self.done:,}"
        return "  ".join(filter(None, [self.title, count, self.status]))

    def _repr_html_(self) -> str:
        bar = f'<progress value="{self.done}" max="{self.total}"></progress> ' if self.total else ""
        return f'<pre style="white-space: pre-wrap">{bar}{escape(repr(self))}</pre>'
