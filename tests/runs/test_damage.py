"""No damaged file is trusted, and none is deleted."""

import errno
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hftrain
from hftrain import UserError
from hftrain.commands import chat, evaluate, export, push
from hftrain.runs import checkpoints, checksums, folder
from hftrain.runs.exported import check_weights
from hftrain.runs.unchecked import is_readable
from tests.runs.helpers import at, curve, flip, same_weights, saved_steps, scored, snapshot

FORMAT_1 = Path(__file__).parent / "format_1"


def test_any_flipped_bit_breaks_a_checkpoint(train, out):
    train("args.max_steps=2", "args.save_steps=1", "callbacks.ema._target_=hftrain.methods.ema.Ema")
    rng = random.Random(0)
    files = sorted(path for path in (out / "checkpoint-2").rglob("*") if path.is_file())
    assert {out / "checkpoint-2/ema/model.safetensors", out / "checkpoint-2/complete.json"} < set(files)
    manifest = checkpoints.read_manifest(out / "checkpoint-2")
    for path in files:
        content = path.read_bytes()
        for _ in range(500 if path.name == checkpoints.MANIFEST else 5):
            flip(path, rng.randrange(8 * len(content)))
            # A flip may leave the manifest's meaning as it was: 1e-3 is 1E-3.
            is_same = path.name == checkpoints.MANIFEST and checkpoints.read_manifest(path.parent) == manifest
            assert is_same or checkpoints.why_broken(out / "checkpoint-2"), path
            path.write_bytes(content)
    assert checkpoints.newest_whole(out).name == "checkpoint-2"


def test_a_flipped_version_is_damage_and_no_newer_format(unbroken, out):
    shutil.copytree(unbroken, out)
    for path in (out / "checkpoint-6/complete.json", out / "run.json"):
        path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 3', 1))
    assert checkpoints.newest_whole(out).name == "checkpoint-5"
    with pytest.raises(UserError, match="is damaged"):
        folder.read_state(out)


def test_each_damaged_checkpoint_is_kept_and_the_one_before_is_used(train, interrupt, out, unbroken, capsys):
    damaged = []
    for name in ("model.safetensors", "optimizer.pt"):
        interrupt(4, "args.save_steps=2")
        flip(out / "checkpoint-4" / name)
        damaged.append((out / "checkpoint-4" / name).read_bytes())
    train()
    assert "optimizer.pt does not match its checksum. Moved it to broken-checkpoint-4.2" in capsys.readouterr().err
    kept = ["broken-checkpoint-4/model.safetensors", "broken-checkpoint-4.2/optimizer.pt"]
    assert [(out / name).read_bytes() for name in kept] == damaged
    assert same_weights(out / "final", unbroken / "final") and curve(out) == curve(unbroken)


@pytest.mark.parametrize(("name", "number"), [("optimizer.pt", errno.EIO), ("complete.json", errno.EACCES)])
@pytest.mark.slow_after(1)
def test_an_unreadable_checkpoint_is_set_aside(train, interrupt, out, unbroken, monkeypatch, name, number):
    interrupt(3, "args.save_steps=2")
    real_open = Path.open

    def failing_open(path, *args, **kwargs):
        if path == out / "checkpoint-3" / name:
            raise OSError(number, "cannot be read")
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", failing_open)
    train("args.load_best_model_at_end=false")  # Or step 3 would be saved again.
    assert (out / "broken-checkpoint-3" / name).is_file() and same_weights(out / "final", unbroken / "final")


@pytest.mark.parametrize(
    ("name", "bit"),
    [("optimizer.pt", 40_000), ("rng_state.pth", 60_000), ("model.safetensors", 65), ("trainer_state.json", 56)],
)
def test_format_1_is_checked_as_far_as_its_files_allow(tmp_path, name, bit):
    checkpoint = shutil.copytree(FORMAT_1 / "run", tmp_path / "run") / "checkpoint-2"
    plain = shutil.copytree(checkpoint, tmp_path / "checkpoint-2", ignore=shutil.ignore_patterns("complete.json"))
    for path in (checkpoint, plain):
        assert checkpoints.why_broken(path) is None
        flip(path / name, bit)
        assert name in checkpoints.why_broken(path)


def test_no_flip_lets_an_unloadable_file_of_format_1_pass(tmp_path):
    checkpoint = shutil.copytree(FORMAT_1 / "run/checkpoint-2", tmp_path / "checkpoint-2")
    path, rng = checkpoint / "scheduler.pt", random.Random(0)
    content, expected = path.read_bytes(), torch.load(path)
    for _ in range(300):
        flip(path, rng.randrange(8 * len(content)))
        assert not is_readable(path) or torch.load(path) == expected
        path.write_bytes(content)


def test_a_damaged_checkpoint_does_not_count_among_those_kept(train, out):
    train("args.save_steps=1", "args.save_total_limit=2", *at(6, "flip_previous"))
    assert saved_steps(out) == [4, 6] and (out / "broken-checkpoint-5").is_dir()


def test_a_save_reads_no_earlier_checkpoint(train, monkeypatch):
    read, of_file = [], checksums.of_file
    monkeypatch.setattr(checksums, "of_file", lambda path: read.append(path) or of_file(path))
    train("args.save_steps=1", "args.save_total_limit=2", "save_final_model=false")
    assert len(read) == len(set(read)) > 0


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.slow_after(1)
def test_the_next_best_replaces_a_damaged_best(train, interrupt, out, stopped):
    words = [*scored([1, 2, 9, 5, 3, 4]), "args.save_steps=1"]
    if stopped:
        interrupt(5, *words)
        flip(out / "checkpoint-3/model.safetensors")
    result = train(*words, *([] if stopped else at(4, "flip_previous")))
    assert result.metrics["eval_score"] == 5 and same_weights(out / "final", out / "checkpoint-4")
    assert (out / "broken-checkpoint-3").is_dir()


def test_damaged_weights_are_used_for_nothing(train, unbroken, out, tmp_path):
    source = shutil.copytree(unbroken, tmp_path / "source")
    for name in ("final", "checkpoint-6"):
        flip(source / name / "model.safetensors")
        for words in ([f"resume_from={source / name}", "resume_mode=weights"], [f"model.name={source / name}"]):
            with pytest.raises(UserError, match="does not match its checksum"):
                train(*words)
        with pytest.raises(UserError, match="does not match its checksum"):
            export.main([str(source / name), str(tmp_path / "exported")])
        for command in (evaluate, chat):
            with pytest.raises(UserError, match="does not match its checksum"):
                command.main([str(source / name)])
    with pytest.raises(UserError, match="does not match its checksum"):
        push.main([str(source), "hub.repo=me/model"])
    (source / "checkpoint-5/optimizer.pt").unlink()  # The weights need none.
    train(f"model.name={source}/checkpoint-5", "args.max_steps=1")


def test_a_damaged_export_is_set_aside_and_written_again(train, unbroken, out):
    shutil.copytree(unbroken, out)
    (out / "final/README.md").write_text("My own card")
    train()
    assert (out / "final/README.md").read_text() == "My own card"
    flip(out / "final/model.safetensors")
    train()
    assert same_weights(out / "final", unbroken / "final") and not same_weights(out / "final", out / "broken-final")
    assert len(folder.read_state(out)["starts"]) == 1


def test_a_damaged_log_is_rebuilt(train, interrupt, out, unbroken):
    interrupt(3)
    for _ in ("unfinished", "finished"):
        log = out / "metrics.jsonl"
        flip(log, 8 * (log.read_bytes().index(b'"loss": ') + 8))
        result = train()
        assert curve(out) == curve(unbroken)
        assert result.metrics["train_loss"] == folder.read_state(unbroken)["metrics"]["train_loss"]
    assert len(list(out.glob("broken-metrics.jsonl*"))) == 2


def test_a_damaged_row_after_the_checkpoint_is_not_kept(train, interrupt, out, unbroken):
    interrupt(3)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 0, "loss": 1.0}\n')  # A 4 with one bit flipped.
    train()
    assert curve(out) == curve(unbroken)


def test_a_flipped_bit_in_run_json_is_refused_or_harmless(train, unbroken, out):
    shutil.copytree(unbroken, out)
    content, state, rng = (out / "run.json").read_bytes(), folder.read_state(out), random.Random(0)
    deciding = ("run_id", "step", "checkpoint_step", "trained", "final_checkpoint", "done", "defaults", "starts")
    for _ in range(500):
        flip(out / "run.json", rng.randrange(8 * len(content)))
        try:
            found = folder.read_state(out)
        except UserError as error:
            assert "is damaged" in str(error)
        else:
            assert [found[key] for key in deciding] == [state[key] for key in deciding]
        (out / "run.json").write_bytes(content)
    (out / "run.json").write_bytes(content.replace(b'"checkpoint-6"', b'"checkpoint-4"'))
    before = snapshot(out)
    with pytest.raises(UserError, match="Delete it"):
        train()
    assert snapshot(out) == before


def test_the_hook_deletes_no_damaged_checkpoint(unbroken, out):
    from hftrain.hooks import delete_checkpoints

    shutil.copytree(unbroken, out)
    flip(out / "checkpoint-3/optimizer.pt")
    delete_checkpoints(hftrain.RunResult(out, metrics={}, config={}))
    assert saved_steps(out) == [3, 6]


def test_the_base_beside_an_adapter_is_checked(train, out):
    train("peft=lora", "model.new_tokens=[zzz]", "args.max_steps=1")
    for damage in (flip, Path.unlink):
        damage(out / "final/base_model.safetensors")
        with pytest.raises(UserError, match=r"base_model\.safetensors"):
            check_weights(out)


def test_rebuilding_run_json_keeps_the_users_files(train, unbroken, out):
    shutil.copytree(unbroken, out)
    (out / "final/NOTES.md").write_text("mine")
    (out / "run.json").unlink()
    train()
    assert (out / "earlier-final/NOTES.md").read_text() == "mine" and same_weights(out / "final", unbroken / "final")


def test_weights_that_the_user_saved_again_are_used(train, unbroken, out, tmp_path, capsys):
    shutil.copytree(unbroken, out, ignore=shutil.ignore_patterns("checkpoint-*"))
    flip(out / "final/model.safetensors")
    with pytest.raises(UserError, match=r"from a backup.*use the copy"):
        check_weights(out)
    check_weights(shutil.copytree(out / "final", out / "final-copy"))
    AutoModelForCausalLM.from_pretrained(unbroken / "final").bfloat16().save_pretrained(out / "final")
    before = snapshot(out / "final")
    export.main([str(out), str(tmp_path / "exported")])
    train()
    assert "is used unchecked" in capsys.readouterr().err and snapshot(out / "final") == before
    assert same_weights(tmp_path / "exported", out / "final")
    os.truncate(out / "final/model.safetensors", 5000)
    with pytest.raises(UserError, match="is damaged"):
        check_weights(out)


def test_weights_added_to_a_checkpoint_are_refused(train, interrupt, unbroken, out):
    interrupt(2, "peft=lora")
    for name in ("model.safetensors", "config.json"):
        shutil.copy(unbroken / "final" / name, out / "checkpoint-2")
    with pytest.raises(UserError, match=r"without model\.safetensors, config\.json"):
        train("peft=lora")
    (out / "checkpoint-2/merged").mkdir()
    for name in ("model.safetensors", "config.json"):
        (out / "checkpoint-2" / name).rename(out / "checkpoint-2/merged" / name)
    train("peft=lora")
    assert [start["step"] for start in folder.read_state(out)["starts"]] == [0, 2]


def test_damage_is_found_on_indirect_routes(job, train, out, tmp_path):
    ema = "callbacks.ema._target_=hftrain.methods.ema.Ema"
    train(ema, "args.max_steps=1")
    train(ema, "args.max_steps=2")
    adapter = tmp_path / "adapter"
    hftrain.train([*job, f"model.name={out}", "peft=lora", "args.max_steps=1", f"output_dir={adapter}"])
    for damaged, used in [
        ("final/model.safetensors", adapter),
        ("final-1/model.safetensors", out / "final-1"),
        ("checkpoint-2/ema/model.safetensors", out / "checkpoint-2/ema"),
        ("checkpoint-1/config.json", out / "checkpoint-1"),
    ]:
        check_weights(used)
        flip(out / damaged)
        with pytest.raises(UserError, match="does not match its checksum"):
            check_weights(used)
        with pytest.raises(UserError, match="does not match its checksum"):
            export.main([str(used), str(tmp_path / "exported")])
    with pytest.raises(UserError, match="does not match its checksum"):
        train("method=rlt", f"trainer.student={out}", f"output_dir={tmp_path / 'rlt'}")


def test_export_names_a_damaged_key_of_the_config(unbroken, out, tmp_path):
    config = shutil.copytree(unbroken, out) / "config.yaml"
    config.write_text(config.read_text().replace("train_on", "train_oo"))
    with pytest.raises(UserError, match=r"config\.yaml is damaged at 'data\.train_oo'"):
        export.main([str(out), str(tmp_path / "exported")])
