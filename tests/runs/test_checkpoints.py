import shutil
from types import SimpleNamespace

import pytest

from hftrain import UserError
from hftrain.errors import HftrainError
from hftrain.runs import checkpoints, flow, folder
from hftrain.runs.changes import check_devices
from tests.runs.helpers import at, curve, same_weights, saved_steps, snapshot, weights


def test_any_missing_or_short_file_breaks_a_checkpoint(unbroken, out):
    shutil.copytree(unbroken, out)
    files = [path for path in (out / "checkpoint-6").rglob("*") if path.is_file()]
    assert {"optimizer.pt", "scheduler.pt", "rng_state.pth", "model.safetensors"} < {path.name for path in files}
    for path in files:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        assert checkpoints.newest_whole(out).name == "checkpoint-5", path
        path.unlink()
        assert checkpoints.newest_whole(out).name == "checkpoint-5", path
        path.write_bytes(content)
        assert checkpoints.newest_whole(out).name == "checkpoint-6"


def test_the_run_falls_back_and_says_so(train, interrupt, out, unbroken, capsys):
    interrupt(4, "args.save_steps=2")
    (out / "checkpoint-4/optimizer.pt").unlink()
    (out / "checkpoint-5").mkdir()
    train()
    assert "checkpoint-4 is broken: optimizer.pt is missing" in capsys.readouterr().err
    assert (out / "broken-checkpoint-4/model.safetensors").exists() and (out / "unfinished-checkpoint").exists()
    assert same_weights(out / "final", unbroken / "final") and curve(out) == curve(unbroken)


@pytest.mark.parametrize("lost", ["checkpoint-2/rng_state.pth", "checkpoint-2/complete.json", "checkpoint-2"])
def test_it_never_restarts_from_zero_unasked(train, interrupt, out, lost):
    interrupt(2)
    (out / lost).rename(out.parent / "lost")
    before = snapshot(out)
    with pytest.raises(UserError, match="no whole checkpoint is left"):
        train()
    assert snapshot(out) == before


def test_a_kill_in_the_first_save_starts_again(train, out, unbroken):
    with pytest.raises(RuntimeError):
        train(*at(2, "crash"), "seed=7")  # Nothing was saved, so nothing binds the next start to this seed.
    (out / "checkpoint-2").mkdir()
    train()
    assert same_weights(out / "final", unbroken / "final") and curve(out) == curve(unbroken)


def test_a_lost_run_json_is_rebuilt(train, interrupt, out, unbroken):
    interrupt(3)
    run_id = folder.read_state(out)["run_id"]
    (out / "run.json").write_text("{")
    with pytest.raises(UserError, match="Delete it"):
        train()
    (out / "run.json").unlink()
    train()
    assert folder.read_state(out)["run_id"] == run_id and curve(out) == curve(unbroken)


def test_a_full_disk_costs_no_earlier_checkpoint(train, out):
    with pytest.raises(OSError, match="No space"):
        train("args.save_steps=2", "args.save_total_limit=1", "args.load_best_model_at_end=false", *at(4, "full_disk"))
    assert saved_steps(out) == [2] and not checkpoints.why_broken(out / "checkpoint-2")


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ([], [6]),
        (["args.save_strategy=no"], [6]),
        (["args.save_strategy=epoch"], [3, 6]),
        (["checkpoints.every=0.0001s"], [5, 6]),
        (["checkpoints.every=0.0001s", "args.save_steps=2"], [2, 4, 5, 6]),
        (["args.save_steps=1", "args.save_total_limit=1", "checkpoints.keep_every=4"], [4, 6]),
    ],
)
def test_what_is_saved_and_kept(train, out, unbroken, settings, kept):
    train(*settings, "args.load_best_model_at_end=false")
    assert saved_steps(out) == kept
    assert same_weights(out / "final", unbroken / "final")


def test_the_best_checkpoint_is_kept_and_exported(train, interrupt, out):
    best = [
        *("callbacks.score._target_=tests.runs.helpers.Score", "callbacks.score.scores=[1,5,4,3,2,1]"),
        *("args.eval_steps=1", "args.metric_for_best_model=score", "args.load_best_model_at_end=true"),
        *("args.save_steps=5", "args.save_total_limit=1"),
    ]
    interrupt(3, *best)
    result = train(*best)
    assert saved_steps(out) == [2, 6]
    assert same_weights(out / "final", out / "checkpoint-2")
    assert result.metrics["eval_score"] == 5


def test_the_best_checkpoint_needs_one_key(train, out):
    result = train("args.load_best_model_at_end=true")
    assert result.metrics["eval_loss"] == min(row[2] for row in curve(out) if row[2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["args.metric_for_best_model=acuracy"], "eval_loss"),
        (["args.load_best_model_at_end=true", "data.eval=null"], "data.eval"),
        (["args.save_only_model=true"], "needs to resume"),
        (["checkpoints.every=soon"], "not a length of time"),
        (["time_limit=1:00"], "not a length of time"),
    ],
)
def test_bad_saving_settings(train, settings, message):
    with pytest.raises(UserError, match=message):
        train(*settings)


@pytest.mark.parametrize("fp16", [False, True])
def test_nan_in_fp16_names_a_remedy_that_a_t4_has(fp16):
    callback = SimpleNamespace(saved_step=0, trainer=SimpleNamespace(args=SimpleNamespace(fp16=fp16)))
    assert ("model.dtype=float32" in str(flow.Checkpointing._diverged(callback, "NaN"))) == fp16


@pytest.mark.parametrize(("step", "message"), [(3, "loss is NaN or infinite at step 4"), (4, "weights are NaN")])
def test_nan_stops_the_run_and_is_never_saved(train, out, step, message):
    with pytest.raises(HftrainError, match=message) as caught:
        train("args.save_steps=2", "args.load_best_model_at_end=false", *at(step, "nan_weights"))
    assert caught.value.exit_code == 1 and folder.read_state(out)["status"] == "failed"
    assert saved_steps(out) == [2] and not (out / "final").exists()
    assert all(tensor.isfinite().all() for tensor in weights(out / "checkpoint-2").values())


def test_one_live_run_per_folder(train, out):
    with folder.locked(out), pytest.raises(UserError, match="Another run is using"):
        train()
    train("args.max_steps=1")


def test_resume_never_refuses_a_used_folder(train, out):
    train("resume=never", "args.max_steps=1")
    before = snapshot(out)
    with pytest.raises(UserError, match="resume=never"):
        train("resume=never", "args.max_steps=1")
    assert snapshot(out) == before


def test_a_users_own_files_are_not_replaced(train, out):
    out.mkdir()
    (out / "config.yaml").write_text("# mine\n")
    train("args.max_steps=1")
    assert (out / "earlier-config.yaml").read_text() == "# mine\n"


def test_optimizer_state_is_never_dropped_silently(tmp_path):
    (tmp_path / "global_step2").mkdir()
    for rank in (0, 1):
        (tmp_path / f"rng_state_{rank}.pth").touch()
        (tmp_path / f"global_step2/zero_pp_rank_{rank}_mp_rank_00_model_states.pt").touch()
    same = checkpoints.Devices("deepspeed", world_size=2, zero3=True)
    check_devices(tmp_path, same)
    for change in ({"world_size": 4}, {"zero3": False}, {"engine": "ddp", "zero3": False}):
        with pytest.raises(UserError, match=r"ZeRO-3 on 2 processes.*resume_mode=weights"):
            check_devices(tmp_path, same._replace(**change))
