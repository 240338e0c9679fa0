"""Scores from before a change to the evaluation never compete with later ones."""

import json
import os
from pathlib import Path

import pytest

from hftrain.runs import checkpoints
from hftrain.runs.basis import changes_scores
from hftrain.runs.folder import read_state
from hftrain.runs.format_1.held_out import judge_files
from hftrain.runs.listing import list_runs
from hftrain.runs.resume import Start
from tests import tiny
from tests.runs.helpers import same_weights, scored

SCORES = scored([9, 8, 1, 3, 2, 1])
STOCK = ["callbacks.early._target_=transformers.EarlyStoppingCallback", "callbacks.early.early_stopping_patience=3"]


@pytest.fixture
def held_out(tmp_path):
    """Two sets of one size, which differ only in their last row."""
    rows = tiny.chat_rows(41, seed=3)
    return [f"data.eval={tiny.write_jsonl(tmp_path / f'{last}.jsonl', [*rows[:39], rows[last]])}" for last in (39, 40)]


def test_the_search_starts_again_with_other_held_out_data(train, interrupt, out, held_out, capsys):
    interrupt(2, *SCORES, *STOCK, held_out[0])
    interrupt(5, *SCORES, *STOCK, held_out[1])
    result = train(*SCORES, *STOCK, held_out[1])
    assert capsys.readouterr().err.count("The evaluation has changed") == 1
    assert (result.metrics["step"], result.metrics["eval_score"]) == (6, 3)
    assert same_weights(out / "final", out / "checkpoint-4")
    assert list_runs(out)[0]["best_step"] == 4


def test_the_search_goes_on_when_only_the_files_name_or_the_rate_changes(train, interrupt, out, held_out, tmp_path):
    interrupt(2, *SCORES, held_out[0])
    moved = (tmp_path / "39.jsonl").rename(tmp_path / "moved.jsonl")
    train(*SCORES, f"data.eval={moved}", "args.learning_rate=2e-3", "accept_changes=true")
    assert read_state(out)["final_checkpoint"] == "checkpoint-1"


@pytest.mark.parametrize(("first", "second", "last_step"), [(0, 0, 3), (0, 1, 5), (1, 0, 5)])
@pytest.mark.slow_after(1)
def test_patience_counts_from_the_change(train, interrupt, held_out, first, second, last_step):
    words = ["evaluation.patience=2", "args.eval_steps=1", "args.learning_rate=0"]
    interrupt(2, *words, held_out[first])
    assert train(*words, held_out[second]).metrics["step"] == last_step


def test_which_settings_change_what_a_score_means():
    old = {"seed": 1, "args.learning_rate": 1, "data.shuffle": True, "trainer.rewards.a.weight": 1}
    assert not changes_scores(old, old | {"args.learning_rate": 2, "args.weight_decay": 1, "data.shuffle": False})
    for change in ({"seed": 2}, {"args.beta": 0.5}, {"trainer.rewards.a.weight": 2}):
        assert changes_scores(old, old | change)


@pytest.mark.parametrize(
    ("newer", "now", "verdict"),
    [([], "eval", "same"), (["eval"], "eval", "newer"), (["eval", "train"], "eval", "unknown"), ([], "b", "changed")],
)
def test_format_1s_held_out_data_is_judged_by_its_files(tmp_path, monkeypatch, newer, now, verdict):
    def summary(held_out):
        return {"sources": [{"path": "train"}], "eval_sources": [{"path": held_out}]}

    monkeypatch.chdir(tmp_path)
    for name in ("train", "eval", "b"):
        Path(name).write_text(name)
        os.utime(name, (2e9, 2e9) if name in newer else (1e9, 1e9))
    starts = [{"step": 0, "time": "2026-01-01T00:00:00.000+00:00"}]
    Path("run.json").write_text(json.dumps({"format_version": 1, "starts": starts, "data": summary("eval")}))
    start = Start("id", Path("checkpoint-4"), {"step": 4, "settings": {}, "best": {"value": 1}})
    assert judge_files(start, summary(now), has_patience=False) == verdict


@pytest.mark.parametrize(("seed", "best"), [(1, "checkpoint-1"), (2, "checkpoint-4")])
@pytest.mark.slow_after(1)
def test_a_checkpoint_without_a_digest_is_scored_again(train, interrupt, out, unbroken, tmp_path, seed, best):
    words = [*SCORES, f"data.eval={tiny.write_jsonl(tmp_path / 'eval.jsonl', tiny.chat_rows(3, seed=1))}"]
    interrupt(2, *words)
    manifest = checkpoints.read_manifest(out / "checkpoint-2")
    checkpoints.write_manifest(out / "checkpoint-2", {key: value for key, value in manifest.items() if key != "basis"})
    tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.chat_rows(3, seed=seed))
    train(*words)
    assert read_state(out)["final_checkpoint"] == best
    assert same_weights(out / "checkpoint-6", unbroken / "checkpoint-6")
