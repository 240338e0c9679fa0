import gc
import json
import shutil
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from hftrain import Interrupted, UserError
from hftrain.config.compose import load_config
from hftrain.runs.folder import read_metrics, read_state
from hftrain.runs.lifecycle import open_run
from tests import tiny
from tests.runs.helpers import At, at, curve, hook, plain_trainer, same_weights, saved_steps, snapshot, weights


def test_a_stop_at_every_step_changes_nothing(train, interrupt, out, unbroken):
    for step in range(1, 6):
        interrupt(step)
        state = read_state(out)
        assert (state["status"], state["exit_code"], state["step"]) == ("interrupted", 75, step)
        assert not (out / "final").exists()
    result = train()
    assert same_weights(out / "final", unbroken / "final")
    assert curve(out) == curve(unbroken)
    assert [row[0] for row in curve(out)] == [0, 1, 2, 3, 4, 6, 6]
    assert result.metrics["train_loss"] == read_state(unbroken)["metrics"]["train_loss"]
    assert read_state(out)["run_id"] == state["run_id"]
    assert [start["step"] for start in read_state(out)["starts"]] == [0, 1, 2, 3, 4, 5]
    elapsed = [row["elapsed"] for row in read_metrics(out)]
    assert elapsed == sorted(elapsed)


@pytest.mark.parametrize("kind", ["peft=lora peft.lora_dropout=0.2", "data.streaming=true args.max_steps=6"])
@pytest.mark.slow_after(1)
def test_adapters_and_streams_resume_exactly(train, interrupt, out, tmp_path, kind):
    train(*kind.split(), f"output_dir={tmp_path}/reference")
    interrupt(2, *kind.split())
    train(*kind.split())
    assert same_weights(out / "final", tmp_path / "reference/final")


def test_any_trainer_ends_where_stock_trainer_does(job, out, tmp_path):
    """Stock Trainer, with accumulation and with none of hftrain's callbacks, is the reference."""

    def arguments(folder):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        return TrainingArguments(folder, eval_strategy="epoch", use_cpu=True, disable_tqdm=True, **options)

    def start(*callbacks):
        trainer = plain_trainer(arguments(out))
        for callback in callbacks:
            trainer.add_callback(callback)
        with open_run(load_config([*job, f"output_dir={out}"]), trainer.args, "data", {}) as run:
            run.train(trainer)
            trained = weakref.ref(trainer.model)
            del trainer
            gc.collect()
            assert trained() is None, "the export needs this memory"
            return weights(run.final_checkpoint)

    stock = plain_trainer(arguments(tmp_path / "stock"))
    stock.train()
    for step in range(1, 6):
        with pytest.raises(Interrupted):
            start(At(step, "SIGUSR1"))
    torch.testing.assert_close(start(), stock.model.state_dict(), rtol=0, atol=0)


def test_a_crash_goes_back_to_the_last_checkpoint(train, out, unbroken):
    with pytest.raises(RuntimeError, match="fire"):
        train("args.save_steps=2", *at(4, "crash"))
    assert (read_state(out)["status"], read_state(out)["exit_code"]) == ("failed", 1)
    assert "the machine caught fire" in (out / "train.log").read_text()
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    train("args.save_steps=5")
    assert curve(out) == curve(unbroken)
    assert saved_steps(out) == [2, 5, 6]


def test_a_rerun_only_completes_what_is_left(train, out, tmp_path):
    notes, gate = tmp_path / "notes", tmp_path / "gate"
    hooks = [*hook("a", path=notes, text="a"), *hook("b", path=notes, text="b", fail_unless=gate)]
    with pytest.raises(Exception, match="not yet"):
        train("args.max_steps=4", *hooks)
    before, exported = (out / "metrics.jsonl").read_bytes(), (out / "final").stat().st_ino
    gate.touch()
    for path in out.glob("checkpoint-*"):
        shutil.rmtree(path)
    first, second = train("args.max_steps=4", *hooks), train("args.max_steps=4", *hooks)
    assert notes.read_text() == "a\nb\n"
    assert ((out / "metrics.jsonl").read_bytes(), (out / "final").stat().st_ino) == (before, exported)
    assert first.metrics == second.metrics and first.metrics["step"] == 4 and "eval_loss" in first.metrics
    assert read_state(out)["status"] == "finished"


def test_a_deleted_export_is_written_again(train, out, unbroken):
    shutil.copytree(unbroken, out, ignore=shutil.ignore_patterns("final"))
    train()
    assert same_weights(out / "final", unbroken / "final")
    assert len(read_state(out)["starts"]) == 1


def test_raising_the_length_continues_on_the_new_schedule(train, out):
    train("args.max_steps=2", "args.logging_steps=1")
    short = weights(out / "final")
    train("args.max_steps=5", "args.logging_steps=1")
    rates = [row["learning_rate"] for row in read_metrics(out) if "loss" in row]
    assert rates == pytest.approx([1e-3, 0.5e-3, 0.6e-3, 0.4e-3, 0.2e-3])
    assert same_weights(out / "final", out / "checkpoint-5")
    torch.testing.assert_close(weights(out / "final-2"), short)
    before = snapshot(out)
    with pytest.raises(UserError, match=r"at step 5, but .* end at step 3"):
        train("args.max_steps=3")
    assert snapshot(out) == before


def test_the_same_length_in_other_words_trains_no_step(train, out, unbroken):
    shutil.copytree(unbroken, out)
    train("args.max_steps=6")
    assert curve(out) == curve(unbroken) and saved_steps(out) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("seed=1", "seed: 42 -> 1"),
        ("train_batch_size=2", "train_batch_size: 4 -> 2"),
        ("args.learning_rate=0.5", "args.learning_rate: 0.001 -> 0.5"),
        ("data.shuffle=false", "data.shuffle: true -> false"),
        ("peft=lora", 'peft.name: "none" -> "lora"'),
    ],
)
def test_a_changed_run_is_refused_and_left_alone(train, out, unbroken, change, shown):
    shutil.copytree(unbroken, out)
    before = snapshot(out)
    with pytest.raises(UserError, match=shown):
        train(change)
    assert snapshot(out) == before


def test_data_is_known_by_its_content(train, interrupt, out, tmp_path, unbroken):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.chat_rows(11))
    interrupt(2, f"data.train={data}")
    tiny.write_jsonl(data, tiny.chat_rows(11, seed=5))
    with pytest.raises(UserError, match=r"data \(content\)"):
        train(f"data.train={data}")
    train()
    assert same_weights(out / "final", unbroken / "final")


def test_an_accepted_change_really_applies(train, interrupt, out):
    interrupt(2)
    with pytest.raises(UserError, match="even with accept_changes"):
        train("peft=lora", "accept_changes=true")
    changes = ("args.learning_rate=6e-3", "args.weight_decay=0.25", "args.adam_beta2=0.9", "args.logging_steps=1")
    interrupt(4, *changes, "accept_changes=true")
    train(*changes)
    rates = [row["learning_rate"] for row in read_metrics(out) if "loss" in row]
    assert rates[2:] == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])
    decayed, plain = torch.load(out / "checkpoint-6/optimizer.pt")["param_groups"]
    assert (decayed["weight_decay"], plain["weight_decay"], decayed["betas"][1]) == (0.25, 0, 0.9)


@pytest.mark.parametrize("mode", ["continue", "fork"])
def test_resume_from_continues_another_folder(train, interrupt, out, unbroken, mode):
    source = (f"resume_from={unbroken}/checkpoint-2", f"resume_mode={mode}")
    before = snapshot(unbroken)
    interrupt(4, *source)
    train(*source)
    assert same_weights(out / "final", unbroken / "final") and curve(out) == curve(unbroken)
    assert (read_state(out)["run_id"] == read_state(unbroken)["run_id"]) == (mode == "continue")
    assert [start["step"] for start in read_state(out)["starts"]] == [2, 4]
    assert snapshot(unbroken) == before


def test_resume_from_a_finished_run_exports_it(train, out, unbroken):
    train(f"resume_from={unbroken}")
    assert same_weights(out / "final", unbroken / "final") and curve(out) == curve(unbroken)


def test_weights_start_a_new_run(train, out, unbroken):
    train(f"resume_from={unbroken}", "resume_mode=weights", "args.learning_rate=0", "args.max_steps=1")
    assert same_weights(out / "final", unbroken / "final")
    assert read_state(out)["step"] == 1 and read_state(out)["run_id"] != read_state(unbroken)["run_id"]


def test_an_adapter_keeps_the_weights_that_it_started_on(train, interrupt, out, unbroken, tmp_path):
    source = (f"resume_from={unbroken}", "resume_mode=weights", "peft=lora")
    train(*source, f"output_dir={tmp_path}/reference")
    interrupt(2, *source)
    train(*source)
    assert same_weights(out / "final", tmp_path / "reference/final")


def test_a_resume_from_without_a_checkpoint_is_an_error(train, tmp_path, unbroken):
    (tmp_path / "empty").mkdir()
    cases = {tmp_path / "typo": "does not exist", tmp_path / "empty": "no checkpoint", unbroken / "final": "=weights"}
    for path, message in cases.items():
        with pytest.raises(UserError, match=message):
            train(f"resume_from={path}")


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.slow_after(1)
def test_a_plain_trainers_checkpoint_continues(job, train, out, tmp_path, in_place):
    old = out if in_place else tmp_path / "old"
    model = AutoModelForCausalLM.from_pretrained(load_config(job).model.name)
    args = TrainingArguments(old, max_steps=3, save_steps=1, use_cpu=True, disable_tqdm=True)
    Trainer(model, args, train_dataset=[{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8).train()
    optimizer = old / "checkpoint-3/optimizer.pt"
    optimizer.write_bytes(optimizer.read_bytes()[:-100])
    train("args.save_steps=1", "args.save_total_limit=1", *([] if in_place else [f"resume_from={old}"]))
    assert read_state(out)["starts"][0]["step"] == 2
    assert torch.load(out / "checkpoint-6/optimizer.pt")["state"][0]["step"] == 6
    assert curve(out)[1][3] == pytest.approx(1e-3 * 3 / 6)
    assert json.loads((old / "checkpoint-1/trainer_state.json").read_text())["global_step"] == 1


def test_early_stopping_remembers_its_patience(train, interrupt, out):
    early = [
        *("callbacks.score._target_=tests.runs.helpers.Score", "callbacks.score.scores=[1,5,4,3,2,1]"),
        *("callbacks.early._target_=transformers.EarlyStoppingCallback", "callbacks.early.early_stopping_patience=2"),
        *("args.eval_steps=1", "args.metric_for_best_model=score", "args.load_best_model_at_end=false"),
    ]
    interrupt(3, *early)
    assert train(*early).metrics["step"] == 4
    assert train(*early).metrics["step"] == 4
    assert same_weights(out / "final", out / "checkpoint-4")
