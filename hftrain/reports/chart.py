"""A line chart as self-contained SVG, for the model card and the report."""

import html
import math
from collections.abc import Mapping, Sequence

Point = tuple[float, float]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Colour-blind safe.
WIDTH, LEFT, RIGHT, TOP, BOTTOM = 640, 64, 608, 36, 256
MAX_POINTS = 1000
MAX_LABEL = 80


def line_chart(series: Mapping[str, Sequence[Point]], title: str, marks: Sequence[float] = ()) -> str:
    """One line for each label, and a dashed vertical line at each mark. Points that are not finite are left out."""
    lines = {label: [p for p in points if all(map(math.isfinite, p))] for label, points in series.items()}
    lines = {label: _thin(points) for label, points in lines.items() if points}
    xs = [x for points in lines.values() for x, _ in points] or [0, 1]
    ys = [y for points in lines.values() for _, y in points] or [0, 1]
    x_ticks, y_ticks = _ticks(xs, smallest_step=1 if all(x == int(x) for x in xs) else 0), _ticks(ys)

    def across(x: float) -> float:
        return round(LEFT + (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (RIGHT - LEFT), 1)

    def down(y: float) -> float:
        return round(BOTTOM - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (BOTTOM - TOP), 1)

    parts = [f'<text x="{LEFT}" y="22" font-size="15" font-weight="bold">{_text(title)}</text>']
    for y in y_ticks:
        parts.append(f'<path d="M{LEFT} {down(y)}H{RIGHT}" stroke="#e4e4e4"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{down(y) + 4:g}" text-anchor="end">{_number(y)}</text>')
    parts += [f'<text x="{across(x)}" y="{BOTTOM + 18}" text-anchor="middle">{_number(x)}</text>' for x in x_ticks]
    parts.append(f'<text x="{(LEFT + RIGHT) // 2}" y="{BOTTOM + 34}" text-anchor="middle">step</text>')
    for mark in marks:
        if x_ticks[0] <= mark <= x_ticks[-1]:
            parts.append(f'<path d="M{across(mark)} {TOP}V{BOTTOM}" stroke="#888" stroke-dasharray="4 4"/>')

    legend_x, legend_y = LEFT, BOTTOM + 54
    for label, points in lines.items():
        index = list(series).index(label)  # A label keeps its colour in a chart where another has no points.
        colour = COLOURS[index % len(COLOURS)]
        dashes = ' stroke-dasharray="6 3"' if index >= len(COLOURS) else ""
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-linejoin="round"{dashes}'
        path = " ".join(f"{across(x)},{down(y)}" for x, y in points)
        parts.append(f'<polyline points="{path}" {stroke}/>')
        if len(points) <= 20:
            parts += [f'<circle cx="{across(x)}" cy="{down(y)}" r="3" fill="{colour}"/>' for x, y in points]
        label = label if len(label) <= MAX_LABEL else "…" + label[-MAX_LABEL:]
        width = 40 + 7 * len(label)
        if legend_x > LEFT and legend_x + width > WIDTH:
            legend_x, legend_y = LEFT, legend_y + 18
        parts.append(f'<path d="M{legend_x} {legend_y - 4}h18" {stroke}/>')
        parts.append(f'<text x="{legend_x + 24}" y="{legend_y}">{_text(label)}</text>')
        legend_x += width

    height = legend_y + 12
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}" '
        f'role="img" font-family="sans-serif" font-size="12" fill="#222"><title>{_text(title)}</title>'
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>{"".join(parts)}</svg>'
    )


def _ticks(values: Sequence[float], smallest_step: float = 0) -> list[float]:
    """A few round numbers that enclose the values."""
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-5):
        margin = abs(low) / 10 or 1
        low, high = low - margin, high + margin
    rough = (high - low) / 6
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(smallest_step, next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough))
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _thin(points: list[Point]) -> list[Point]:
    """At most about MAX_POINTS points. Each stretch keeps its lowest and highest, so that spikes still show."""
    if len(points) <= MAX_POINTS:
        return points
    size = math.ceil(2 * len(points) / MAX_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = sorted(points[start : start + size], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)


def _text(label: str) -> str:
    """XML has no way to write a control character."""
    return html.escape("".join(character if character.isprintable() else "\ufffd" for character in label))


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 and value == int(value) else f"{value:.6g}"
