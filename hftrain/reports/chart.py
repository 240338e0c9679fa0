"""A line chart as self-contained SVG, for the model card and the report."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Colour-blind safe.
_LEGEND_CHARACTERS = 72  # In one line.
_STYLE = {
    "text.parse_math": False,  # A label may have a `$`.
    "svg.fonttype": "none",  # Text stays text, and the browser draws it in any script.
    "svg.hashsalt": "hftrain",  # Otherwise the ids are random.
    "path.simplify_threshold": 0.5,  # Points that change a line by less than half a pixel are left out.
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 7),
}


def line_chart(series: Mapping[str, Sequence[tuple[float, float]]], title: str, marks: Sequence[float] = ()) -> str:
    """One line for each label, and a dashed vertical line at each mark. Points that are not finite are left out."""
    from matplotlib import style  # Slow to import, and only one rank draws.
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # matplotlib's font only measures the text.
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        labels = []
        for index, (label, points) in enumerate(series.items()):  # A label has the same colour in every chart.
            if finite := [point for point in points if all(map(math.isfinite, point))]:
                shape = ("o" if len(finite) <= 20 else "") + ("-" if index < len(COLOURS) else "-.")
                axes.plot(*zip(*finite, strict=True), shape, color=COLOURS[index % len(COLOURS)], gid=f"line-{index}")
                labels.append(_shown(label))
        columns = max(1, _LEGEND_CHARACTERS // (8 + max(map(len, labels), default=0)))
        figure.legend(axes.get_lines(), labels, loc="outside lower left", ncols=columns, frameon=False)
        figure.set_size_inches(6.6, 3.2 + 0.22 * math.ceil(len(labels) / columns))
        for mark in marks:
            axes.axvline(mark, color="#888888", linestyle="--", linewidth=1)
        axes.set_title(_shown(title), loc="left", fontweight="bold")
        axes.set_xlabel("step")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(color="#e4e4e4")
        file = io.StringIO()
        figure.savefig(file, format="svg", metadata={"Title": _shown(title), "Date": None, "Creator": None})
    # Without the XML prolog, it can also stand inside a page.
    return '<svg role="img"' + file.getvalue().partition("<svg")[2]


def _shown(label: str) -> str:
    """The end of a long label, without the control characters that XML has no way to write."""
    label = label if len(label) <= _LEGEND_CHARACTERS else "…" + label[-_LEGEND_CHARACTERS:]
    return "".join(character if character.isprintable() else "\ufffd" for character in label)
