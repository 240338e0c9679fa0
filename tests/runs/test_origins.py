"""What a run starts from is what it resumes on, and nothing of the user's is lost on the way."""

import shutil

import pytest

from hftrain import Interrupted, UserError
from hftrain.config.compose import load_config
from hftrain.runs.folder import read_state
from tests import tiny
from tests.runs.helpers import at, curve, same_weights, saved_steps


@pytest.mark.parametrize("start", ["model.name={}", "resume_from={} resume_mode=weights"])
def test_an_adapter_does_not_resume_on_other_base_weights(start, train, interrupt, tmp_path):
    options = ["peft=lora", *start.format(tiny.save_model(tmp_path / "base")).split()]
    interrupt(2, *options)
    tiny.save_model(tmp_path / "base", initializer_range=0.05)
    with pytest.raises(UserError, match=r"model \(content\)|has other weights"):
        train(*options)


def test_a_model_is_known_by_its_weights_and_not_by_its_folders_name(job, train, interrupt, unbroken, out, tmp_path):
    interrupt(2)
    other = tiny.save_model(tmp_path / "other/model", initializer_range=0.05)
    with pytest.raises(UserError, match="even with accept_changes"):
        train(f"model.name={other}", "accept_changes=true")
    train(f"model.name={shutil.copytree(load_config(job).model.name, tmp_path / 'moved')}")
    assert same_weights(out / "final", unbroken / "final")


def test_new_settings_on_a_finished_run_elsewhere_are_refused(train, unbroken, out):
    with pytest.raises(UserError, match="would apply to no step"):
        train(f"resume_from={unbroken}", "args.learning_rate=1e-2", "accept_changes=true")
    assert not (out / "final").exists()


def test_runs_from_different_origins_get_different_default_folders(job):
    assert len({load_config([*job, f"resume_from={name}"]).output_dir for name in ("a", "b", "null")}) == 3


def test_checkpoints_copied_into_a_run_are_never_taken_for_unfinished_saves(train, unbroken, out):
    with pytest.raises(RuntimeError):
        train(*at(1, "crash"))
    for name in ("checkpoint-2", "checkpoint-4"):
        shutil.copytree(unbroken / name, out / name, ignore=shutil.ignore_patterns("complete.json"))
    with pytest.raises(UserError, match="no whole checkpoint"):
        train()
    assert saved_steps(out) == [2, 4]


def test_a_signal_during_an_evaluation_stops_at_that_step(train, unbroken, out):
    with pytest.raises(Interrupted):
        train(*at(3, "signal_in_evaluation"))
    assert read_state(out)["checkpoint_step"] == 3
    train()
    assert same_weights(out / "final", unbroken / "final") and curve(out) == curve(unbroken)


def test_scores_on_other_eval_data_do_not_compete_for_best(train, interrupt, out, tmp_path):
    best = ["args.load_best_model_at_end=true", "args.eval_steps=1"]
    interrupt(3, *best)
    harder = tiny.write_jsonl(tmp_path / "harder.jsonl", [{"prompt": "?", "completion": "#%&XQZ~^|"}])
    earlier = read_state(out)["best"]["value"]
    assert train(*best, f"data.eval={harder}").metrics["eval_loss"] > earlier
    assert read_state(out)["final_checkpoint"] > "checkpoint-3"
