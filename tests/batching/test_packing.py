"""Seeded properties of the step plan and the packer, checked by walking each row's tree."""

import random
from collections import Counter

import pytest

from hftrain.batching.plan import StepPlan
from hftrain.packed.layouts import to_items
from hftrain.packed.packing import Limits, computed_tokens, pack, padded_groups, split_by_rank
from tests.reference import random_examples


def predictions(row, before=()):
    """Each target with its example and all the tokens that it is predicted from."""
    for source, target, owner in zip(row.sources, row.targets, row.owners, strict=True):
        path = [key for key in range(source + 1) if source < row.subtree_ends[key]]
        assert row.positions[path].tolist() == list(range(len(before), len(before) + len(path)))
        yield owner, (*before, *row.input_ids[0, path].tolist()), target


@pytest.mark.parametrize("seed", range(60))
def test_every_target_is_predicted_once_from_exactly_its_own_context(seed):
    rng = random.Random(seed)
    examples = random_examples(seed, count=rng.randint(2, 30), prefix=rng.choice([1, 10, 80]))
    limits = Limits(rng.choice([8, 64, 256]), rng.choice([None, 3]), trunks=seed % 3 > 0)
    found = Counter()
    for share in split_by_rank(to_items(examples), rng.randint(1, 5)):
        for row in pack(share, limits):
            found.update(predictions(row, row.trunk.input_ids[0].tolist() if row.trunk else ()))
            if row.ends_trunk:
                found.update(predictions(row.trunk))
            assert len(set(row.owners)) <= (limits.examples or len(examples))
    assert found == Counter(
        (index, tuple(example["input_ids"][:at]), label)
        for index, example in enumerate(examples)
        for at, label in enumerate(example["labels"])
        if at and label != -100
    )


def family(prefix, count, own=20):
    return [{"input_ids": [*prefix, *[1000 + number] * (own + 1)]} for number in range(count)]


@pytest.mark.parametrize("count", [16, 160])
def test_prefixes_longer_than_the_budget_are_computed_once_a_step(count):
    examples = family([1] + [2] * 600, count) + family([1] + [3] * 600, count)
    rows = pack(to_items(examples), Limits(256))
    assert computed_tokens(rows) == 2 * (601 + 20 * count)
    assert max(row.input_ids.size for row in rows) <= 256, "memory must not grow with the batch"


def test_short_examples_fill_the_gaps_that_long_ones_leave():
    examples = [{"input_ids": [number] * (length + 1)} for number, length in enumerate([60, 60, 60, 40, 40, 40])]
    assert [row.input_ids.size for row in pack(to_items(examples), Limits(100))] == [100, 100, 100]


def test_a_gap_does_not_part_examples_that_share_a_prefix():
    examples = [{"input_ids": [1] * 56}, {"input_ids": [2] * 51}, *family([3] * 30, 2, own=10)]
    assert computed_tokens(pack(to_items(examples), Limits(100, trunks=False))) == 55 + 50 + 30 + 2 * 10


def test_ranks_get_equal_work_and_keep_prefixes_together():
    examples = family([2] * 100, 4, own=50) + family([3] * 100, 20, own=10)
    random.Random(0).shuffle(examples)
    shares = split_by_rank(to_items(examples), 2)
    assert [{item.ids[0] for item in share} for share in shares] == [{2}, {3}]


def test_padded_batches_stay_within_the_budget():
    lengths = random.Random(0).choices(range(1, 120), k=50)
    groups = [group for share in padded_groups(lengths, Limits(100), 3) for group in share]
    assert sorted(index for group in groups for index in group) == list(range(50))
    assert all(len(group) == 1 or len(group) * max(lengths[index] for index in group) <= 100 for group in groups)


def test_an_epoch_has_every_example_once_and_can_be_entered_at_any_step():
    plan = StepPlan(range(22), 4, seed=1, shuffle=True)
    first = list(plan)
    assert [len(step) for step in first] == [4, 4, 4, 4, 4, 2]
    assert sorted(index for step in first for index in step) == list(range(22))
    plan.skip_once = 4
    assert list(plan) == first[4:]
    plan.epoch = 1
    assert list(plan) != first
    assert next(iter(StepPlan(range(22), 4, seed=1, shuffle=False))) == [0, 1, 2, 3]
