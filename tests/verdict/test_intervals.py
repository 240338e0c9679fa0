"""The confidence intervals, beside SciPy's and by how often they hold the truth."""

import itertools

import numpy as np
import pytest
from scipy import stats

from hftrain.evaluation.estimates import estimate_of
from hftrain.headline import Headline
from hftrain.methods.search.rankings import chance_mrr
from hftrain.reports.intervals import gain, gain_over_baseline, interval_of
from hftrain.reports.standing import Standing
from hftrain.traits import Traits


def estimate(values, is_share=False):
    class Scorer(Traits):
        def headline(self, scores, held_out):
            return Headline("x", True, len(values), lambda kept: values[kept].mean(), is_share=is_share)

    return estimate_of(Scorer(), {"eval_x": values.mean()}, None, [], len(values))


@pytest.mark.parametrize(("right", "count"), [(0, 20), (20, 20), (44, 48), (847, 1000)])
def test_a_shares_interval_is_wilsons(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert interval_of(estimate(np.arange(count) < right, is_share=True)) == pytest.approx(expected, abs=1e-4)


def test_with_one_example_in_each_part_they_are_students():
    before, after = np.random.default_rng(0).normal(size=(2, 20))
    assert interval_of(estimate(after)) == pytest.approx(stats.ttest_1samp(after, 0).confidence_interval(), abs=1e-4)
    paired = stats.ttest_rel(after, before).confidence_interval()
    assert gain(estimate(after), estimate(before)) == pytest.approx(paired, abs=1e-4)


@pytest.mark.parametrize("count", [33, 300])
def test_95_in_100_hold_the_true_gain(count):
    rng, held = np.random.default_rng(0), 0
    for _ in range(400):
        before = rng.exponential(5, count)
        low, high = gain(estimate(before + rng.normal(0.1, 0.3, count)), estimate(before))
        held += low < 0.1 < high
    assert 0.92 < held / 400 < 0.98


def test_a_baseline_is_compared_on_the_same_examples():
    answers, noise = np.random.default_rng(0).normal(size=(2, 20))
    guesses = (answers + noise) / 2

    def measures(answers, guesses):
        return {"x": np.mean(np.subtract(answers, guesses) ** 2)}

    class Scorer(Traits):
        def headline(self, scores, held_out):
            return Headline.of_measures("x", False, measures, list(zip(answers, guesses, strict=True)), ("zero", 0))

    found = estimate_of(Scorer(), {"eval_x": measures(answers, guesses)["x"]}, None, [], 20)
    paired = stats.ttest_rel(answers**2, (answers - guesses) ** 2).confidence_interval()
    assert gain_over_baseline(found) == pytest.approx(paired, abs=1e-4)


def test_a_gain_on_every_example_is_not_certain():
    low, high = gain(estimate(np.ones(40), is_share=True), estimate(np.zeros(40), is_share=True))
    assert 0.9 < low < 1 < high


def test_equal_scores_are_not_given_an_interval_of_no_width():
    (line,) = Standing(estimate(np.zeros(40)), None).lines()
    assert line == "X is 0.00 on 40 held-out examples, which all score alike and so give no interval."


def test_fewer_than_20_examples_give_none():
    assert interval_of(estimate(np.ones(19), is_share=True)) is None


@pytest.mark.parametrize(("passages", "relevant"), [(1, 1), (5, 1), (6, 2), (4, 4)])
def test_a_random_orders_mrr_is_the_mean_over_all_orders(passages, relevant):
    orders = itertools.permutations([True] * relevant + [False] * (passages - relevant))
    assert chance_mrr(passages, relevant) == pytest.approx(np.mean([1 / (1 + order.index(True)) for order in orders]))
