import math
import random
import re
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from hftrain.reports.before_after import logged_scores
from hftrain.reports.chart import line_chart


def lines(svg):
    groups = [group for group in ElementTree.fromstring(svg).iterfind(".//{*}g") if "line-" in group.get("id", "")]
    paths = [group.find("{*}path").get("d") for group in groups]
    return [[(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", path)] for path in paths]


def texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_points_lie_where_the_axes_say():
    svg = line_chart({"a": [(20, 1), (40, 6), (100, 3)]}, "t")
    ticks = {}
    for group in ElementTree.fromstring(svg).iterfind(".//{*}g"):
        if found := re.fullmatch(r"([xy])tick_\d+", group.get("id", "")):
            ticks[found[1], float(group.find(".//{*}text").text)] = float(group.find(".//{*}use").get(found[1]))
    assert lines(svg) == [[(ticks["x", x], ticks["y", y]) for x, y in [(20, 1), (40, 6), (100, 3)]]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "label", ['</text><script>alert("&")</script>\x1b', r"$\lr$ and $2", "_a", "学習率", "a --> b"]
)
def test_labels_stay_text(label):
    assert texts(line_chart({label: [(1, 1)]}, label)).count(label.replace("\x1b", "\ufffd")) == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("points", [[], [(1, 0)], [(1, 2e-5), (2, 2e-5)], [(1, math.nan), (2, math.inf), (3, -1e12)]])
def test_odd_series_stay_inside_the_frame(points):
    svg = line_chart({"a": points}, "t", marks=[1, 99])
    *_, width, height = map(float, ElementTree.fromstring(svg).get("viewBox").split())
    drawn = [point for line in lines(svg) for point in line]
    assert len(drawn) == sum(math.isfinite(y) for _, y in points)
    assert all(0 < x < width and 0 < y < height for x, y in drawn)


def test_a_long_run_is_thinned_and_keeps_its_spike():
    rng = random.Random(0)
    points = [(step, 60 if step == 12345 else rng.random()) for step in range(50_000)]
    line, level = lines(line_chart({"a": points, "b": [(0, 60), (1, 60)]}, "t"))
    assert len(line) < 4000
    assert min(y for _, y in line) == level[0][1]


def test_the_same_points_give_the_same_bytes_and_the_users_matplotlib_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    first = line_chart({"a": [(1, 2), (3, 4)]}, "t")
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        settings = matplotlib.rcParams.copy()
        assert line_chart({"a": [(1, 2), (3, 4)]}, "t") == first
        assert dict.items(matplotlib.rcParams) == dict.items(settings)
    assert "date" not in first


@pytest.mark.parametrize(("scores_since", "before"), [(0, {"eval_loss": 5}), (3, {}), (8, {"eval_loss": 5})])
def test_scores_from_before_a_change_of_evaluation_are_not_compared(scores_since, before):
    rows = [{"step": 0, "eval_loss": 5, "eval_runtime": 1}, {"step": 8, "loss": 2}, {"step": 8, "eval_loss": 3}]
    assert logged_scores(rows, 8, {"scores_since": scores_since}) == (before, {"eval_loss": 3})
