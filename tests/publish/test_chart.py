import math
import random
from xml.etree import ElementTree

import pytest

from hftrain.reports.chart import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, line_chart


def lines(svg):
    found = ElementTree.fromstring(svg).findall("{*}polyline")
    return [[tuple(map(float, point.split(","))) for point in line.get("points").split()] for line in found]


def test_points_lie_where_the_axes_say():
    assert lines(line_chart({"a": [(0, 0), (50, 3), (100, 6)]}, "t")) == [
        [(LEFT, BOTTOM), ((LEFT + RIGHT) / 2, (TOP + BOTTOM) / 2), (RIGHT, TOP)]
    ]


def test_labels_stay_text():
    label = '</text><script>alert("&")</script>\x1b'
    root = ElementTree.fromstring(line_chart({label: [(1, 1)]}, label))
    assert [text.text for text in root.findall("{*}text")].count(label[:-1] + "\ufffd") == 2


@pytest.mark.parametrize("points", [[], [(1, 0)], [(1, 2e-5), (2, 2e-5)], [(1, math.nan), (2, math.inf), (3, -1e12)]])
def test_odd_series_stay_inside_the_frame(points):
    drawn = [point for line in lines(line_chart({"a": points}, "t", marks=[1, 99])) for point in line]
    assert len(drawn) == sum(math.isfinite(y) for _, y in points)
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in drawn)


def test_a_long_run_is_thinned_and_keeps_its_spike():
    rng = random.Random(0)
    points = [(step, 60 if step == 12345 else rng.random()) for step in range(50_000)]
    [line] = lines(line_chart({"a": points}, "t"))
    assert len(line) <= MAX_POINTS + 2
    assert min(y for _, y in line) == TOP
