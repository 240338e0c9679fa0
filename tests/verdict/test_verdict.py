"""The verdict on good runs and on runs that are spoilt on purpose. The commands that it gives are run."""

import html
import random
import shlex
import shutil
from collections import Counter

import numpy as np
import pytest

import hftrain
from hftrain.cli.main import main
from hftrain.methods.classify import ClassifyEncoder, ClassifyTrainer
from hftrain.reports.finished_run import FinishedRun
from hftrain.reports.verdict import verdict_of
from hftrain.runs.folder import read_state
from hftrain.runs.review import ESTIMATES, REVIEW
from tests import tiny
from tests.methods import cases
from tests.processes import ROOT
from tests.runs.helpers import hook
from tests.tasks.tasks import CASES, NAMES
from tests.verdict.test_intervals import estimate

FROM_NOTHING = ["model.new_head=random", "args.learning_rate=3e-3"]


def verdict(run):
    return verdict_of(FinishedRun(getattr(run, "output_dir", run)))


def follow(found):
    """Run the verdict's command, and give its run folder."""
    for command in found.command.split(" && "):
        program, *words = shlex.split(command)
        assert program == "hftrain"
        main(words)
    return type(ROOT)(words[-1].removeprefix("output_dir="))


def shuffled(rows, share=1.0):
    rng = random.Random(0)
    return [
        row | {"label": rng.choice(["colour", "animal", "number"])} if rng.random() < share else row for row in rows
    ]


def test_a_good_run_says_so_at_its_end_and_atop_its_report(classify):
    run = classify(*FROM_NOTHING, name="a <b> run")
    found = verdict(run)
    assert found.course == "levelled off"
    assert found.lines[0] == "Accuracy is 100.0% on 60 held-out examples (95% interval: 94.0% to 100.0%)."
    assert found.lines[1].startswith("That is better than before training (")
    assert found.lines[1].endswith(", and better than always giving the commonest label (33.3%).")
    assert str(found) in (run.output_dir / "train.log").read_text()
    follow(found)
    page = (run.output_dir / "report.html").read_text()
    assert "<b> run" not in page and html.unescape(page).index(found.lines[1]) < page.index("Status")


def test_a_rate_that_is_far_too_low(classify):
    found = verdict(classify("model.new_head=random", "args.learning_rate=1e-9"))
    assert found.course == "learnt nothing" and "not clearly different from before training" in found.lines[1]
    assert found.advice == "Next, try the rate that suits this model:"
    assert read_state(follow(found))["metrics"]["eval_loss"] < 1.1


def test_a_run_that_has_hardly_begun_has_not_levelled_off(classify):
    found = verdict(classify("model.new_head=random", "args.learning_rate=1e-5"))
    assert found.course != "levelled off" and found.advice == "Next, try the rate that suits this model:"


def test_a_rate_that_is_far_too_high(classify):
    found = verdict(classify("args.learning_rate=1"))
    assert found.course == "harmed" and "worse than before training" in found.lines[1]
    assert read_state(follow(found))["metrics"]["eval_accuracy"] > 0.9


def test_labels_that_have_nothing_to_do_with_the_texts(classify, labelled, capsys):
    rows = shuffled(labelled(156))
    found = verdict(classify(*FROM_NOTHING, "args.num_train_epochs=30", train=rows[:96], held_out=rows[96:]))
    assert found.course == "learnt nothing" and "although its training loss fell" in str(found)


def test_a_run_that_ends_too_soon_is_continued(tiny_llama, tmp_path):
    rows = [tiny.write_jsonl(tmp_path / f"{seed}.jsonl", tiny.chat_rows(64, seed)) for seed in (0, 1)]
    words = [
        f"model.name={tiny_llama}",
        f"data.train={rows[0]}",
        f"data.eval={rows[1]}",
        f"output_dir={tmp_path / 'run'}",
    ]
    found = verdict(hftrain.train([*words, "args.num_train_epochs=3"]))
    assert found.course == "still improving"
    state = read_state(follow(found))
    assert [start["step"] for start in state["starts"]] == [0, 12] and state["step"] == 24


@pytest.mark.parametrize("keeps_best", [True, False])
@pytest.mark.slow_after(1)
def test_a_run_that_learns_its_rows_by_heart(keeps_best, tiny_llama, tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": str(n), "completion": " ".join(rng.choices(tiny.WORDS[:9], k=6))} for n in range(46)]
    files = [tiny.write_jsonl(tmp_path / f"{n}.jsonl", part) for n, part in enumerate((rows[:6], rows[6:]))]
    words = [
        f"model.name={tiny_llama}",
        f"data.train={files[0]}",
        f"data.eval={files[1]}",
        f"output_dir={tmp_path / 'run'}",
    ]
    words += ["args.max_steps=100", "args.eval_steps=20", "args.learning_rate=1e-2"]
    words += [] if keeps_best else ["args.load_best_model_at_end=false", "evaluation.max_new_tokens=2"]
    run = hftrain.train(words)
    found = verdict(run)
    assert found.course == "overfitted" and ("That step's model is the result." in str(found)) == keeps_best
    if not keeps_best:
        assert "cut off" in str(found) and "looks better" not in str(found)
        assert read_state(follow(found))["metrics"]["eval_loss"] < run.metrics["eval_loss"]


@pytest.mark.parametrize("held_out", [0, 9])
@pytest.mark.slow_after(1)
def test_with_too_few_held_out_rows_it_does_not_judge(held_out, classify, labelled):
    found = verdict(classify("args.max_steps=12", *FROM_NOTHING, train=labelled(120), held_out=labelled(held_out, 1)))
    assert found.course == "unknown" and ("too few to tell" if held_out else "No rows were held out") in found.lines[0]
    assert "on 24 held-out examples (95% interval" in verdict(follow(found)).lines[0]


def test_a_perfect_score_with_few_rare_rows_is_not_called_nothing(classify, labelled):
    rows = labelled(150, 1)
    held_out = [row for row in rows if row["label"] == "colour"][:46] + [
        row for row in rows if row["label"] == "animal"
    ][:2]
    found = verdict(classify(*FROM_NOTHING, held_out=held_out))
    assert found.lines[0].startswith("Accuracy is 100.0%") and "more held-out rows are needed" in found.lines[2]
    assert found.course == "unknown" and "put 192 or more rows" in found.advice


def test_a_gain_that_is_likely_but_unsure_is_not_called_nothing(classify):
    run = classify("args.learning_rate=1e-9")
    before, after = (estimate((np.arange(56) >= wrong) * 1.0, is_share=True) for wrong in (9, 5))
    baseline = {"baseline": {"name": "guessing", "value": 0.3}}
    scores = [before | baseline | {"step": 0}, after | baseline | {"step": read_state(run.output_dir)["step"]}]
    tiny.write_jsonl(run.output_dir / "estimates.jsonl", scores)
    tiny.write_jsonl(run.output_dir / "metrics.jsonl", [{"step": s["step"], "eval_x": s["value"]} for s in scores])
    found = verdict(run)
    assert "not clearly different from before training" in found.lines[1] and found.course == "unknown"


def test_without_a_score_only_a_flat_loss_is_doubted(case, tmp_path):
    words = [*case("sft"), "data.eval=null", "args.max_steps=12", "save_final_model=false"]
    slow = hftrain.train([*words, "args.learning_rate=4e-4"])
    losses = FinishedRun(slow.output_dir).losses
    assert 0.9 < losses[-1] / losses[0] < 0.97 and verdict(slow).course == "unknown"
    still = hftrain.train([*words, "args.learning_rate=1e-9", f"output_dir={tmp_path / 'still'}"])
    assert "It may have learnt nothing: the training loss began at" in str(verdict(still))


def test_a_limit_on_the_scored_replies_is_not_taken_for_the_held_out_rows(case, tmp_path):
    rows = [*cases.rows("sft", 12), *({"prompt": str(n), "completion": "yes"} for n in range(28))]
    held_out = tiny.write_jsonl(tmp_path / "many.jsonl", rows)
    words = [*case("sft"), f"data.eval={held_out}", "evaluation.metrics=exact_match", "evaluation.max_examples=16"]
    run = hftrain.train([*words, "args.max_steps=30"])
    assert not FinishedRun(run.output_dir).is_flattered and verdict(run).advice == "Next, score all the held-out rows:"
    follow(verdict(run))
    assert "95% interval" in verdict(run).lines[0]


def test_a_trial_does_not_replace_the_published_model(classify, hub):
    run = classify("model.new_head=random", "args.learning_rate=1e-9", "hub.repo=me/model")
    assert "hub.repo=null" in verdict(run).command


def ready_examples():
    return [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8


def test_ready_examples_are_told_how_to_hold_some_out(tiny_llama, tmp_path):
    words = [f"model.name={tiny_llama}", f"dataset._target_={__name__}.ready_examples", f"output_dir={tmp_path}"]
    run = hftrain.train([*words, "args.learning_rate=1e-2"])
    assert "dataset._target_ return" in verdict(run).advice
    with pytest.raises(hftrain.UserError, match=r"dataset\._target_ return"):
        hftrain.evaluate(run.output_dir)


def test_a_later_evaluation_stands_in_for_held_out_rows(classify, labelled, tmp_path, capsys):
    run = classify(*FROM_NOTHING, held_out=[])
    main(["evaluate", str(run.output_dir), f"data.eval={tiny.write_jsonl(tmp_path / 'new.jsonl', labelled(30, 1))}"])
    assert "\n".join(verdict(run).lines[:2]) in capsys.readouterr().out and "30 held-out" in str(verdict(run))
    follow(verdict(run))


def test_rows_that_were_held_out_but_not_scored(classify):
    run = classify(*FROM_NOTHING, "args.eval_strategy=no")
    assert verdict(run).lines[0].startswith("The final model has no held-out score")
    follow(verdict(run))
    assert "better than before training" in verdict(run).lines[1] and verdict(run).course == "unknown"


def test_a_fork_knows_its_start_and_gives_a_command_that_starts_anew(classify):
    words = ["model.new_head=random", "args.learning_rate=1e-9", "args.save_steps=6"]
    origin = classify(*words, "args.num_train_epochs=2").output_dir
    found = verdict(classify(*words, f"resume_from={origin / 'checkpoint-6'}", "resume_mode=fork", name="fork"))
    assert "before training" in found.lines[1] and read_state(follow(found))["starts"][0]["step"] == 0


def test_a_run_that_was_given_functions_gets_no_command_line(case):
    words = [*case("classify"), "model.new_head=random", "args.learning_rate=1e-9", "args.max_steps=20"]
    run = hftrain.train(words, hooks=[lambda result: None])
    assert verdict(run).command.startswith("# In your call of hftrain.train, set args.learning_rate=")


class Probabilities(ClassifyTrainer):
    def guesses(self, outputs):
        return outputs["logits"].softmax(-1)

    def measures(self, labels, guesses):
        return {"accuracy": sum(guess[label] > 0.5 for label, guess in zip(labels, guesses, strict=True)) / len(labels)}


class Uncountable(ClassifyEncoder):
    def count_classes(self, examples):
        raise TypeError("these labels are lists")


def test_a_users_own_classes_cost_no_run(classify, tmp_path):
    own = [f"trainer._target_={__name__}.Probabilities", f"method.encoder={__name__}.Uncountable"]
    run = classify(*own, *hook("note", path=tmp_path / "called"), "args.max_steps=2")
    assert (tmp_path / "called").exists() and verdict(run).lines[0].startswith("The loss is")
    assert "left out: TypeError: these labels are lists" in (run.output_dir / "train.log").read_text()


def test_held_out_rows_that_were_trained_on_are_named(classify, labelled):
    found = verdict(classify("args.max_steps=2", held_out=labelled(30)))
    assert "30 held-out examples were also trained on" in str(found) and "data.eval=FILE" in found.command


def test_replies_that_never_stop(case, tmp_path):
    assert "4 of 4 replies never stopped" in str(verdict(hftrain.train([*case("sft"), "args.learning_rate=1e-9"])))
    run = hftrain.train([*case("sft"), "args.max_steps=30", f"output_dir={tmp_path / 'good'}"])
    assert "All 4 replies that were tried stopped by themselves." in verdict(run).lines


def test_replies_that_the_users_limit_cuts_off(case, tmp_path):
    words = [*case("sft"), "args.max_steps=30", "evaluation.metrics=exact_match", "evaluation.max_new_tokens=1"]
    run = hftrain.train(words)
    assert "4 of 4 replies were cut off at 1 token" in str(verdict(run))
    follow(verdict(run))
    assert hftrain.evaluate(run.output_dir, ["evaluation.max_new_tokens=null"])["estimate"]["unfinished"]["count"] == 0


def test_rows_that_lose_their_ends(case):
    found = verdict(hftrain.train([*case("classify"), "data.max_length=4"]))
    assert "cut short by data.max_length=4" in str(found) and "cut short" not in str(verdict(follow(found)))


def test_completions_that_are_cut_off(case):
    found = verdict(hftrain.train(case("grpo")))
    assert "of the completions in the second half" in str(found) and "args.max_completion_length=8" in found.command


def test_classes_and_their_confusions_are_those_of_the_served_model(classify, labelled):
    held_out = shuffled(labelled(60, 1), 0.5)
    run = FinishedRun(classify(train=labelled(96)[:-2], held_out=held_out).output_dir)
    guesses = [row["prediction"] for row in hftrain.predict(run.folder, held_out)]
    pairs = Counter(zip([row["label"] for row in held_out], guesses, strict=True))
    assert run.review["classes"] == {"animal": 31, "colour": 32, "number": 31}
    assert {(a, b): n for a, b, n in run.standing.after["confused"]} == {p: n for p, n in pairs.items() if p[0] != p[1]}
    counts = Counter(row["label"] for row in held_out)
    assert run.standing.after["classes"] == {name: [count, pairs[name, name]] for name, count in counts.items()}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_after(2)
def test_every_task_has_an_interval_around_its_logged_measure(name, tmp_path):
    task = CASES[name]
    held_out = tiny.write_jsonl(tmp_path / "many.jsonl", task.rows(40, 1))
    words = task.words(tmp_path, task.save_model(tmp_path / "model"))
    result = hftrain.train([*words, f"data.eval={held_out}", "args.max_steps=1", "save_final_model=false"])
    after = FinishedRun(result.output_dir).standing.after
    assert after["value"] == result.metrics[f"eval_{after['metric']}"]
    if after["count"] >= 20:
        assert sum(after["without_part"]) / 20 == pytest.approx(after["value"], rel=0.05, abs=0.02)
        assert "before training" in verdict(result).lines[1]
    assert after["baseline"] or after["metric"] == "loss"


@pytest.mark.parametrize("method", ["dpo", "kto", "reward", "mlm_u", "contraclm", "distill"])
@pytest.mark.slow_after(1)
def test_every_other_method_is_compared_with_its_start(method, case, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "many.jsonl", cases.rows(method, 24, seed=1))
    found = verdict(hftrain.train([*case(method), f"data.eval={held_out}", "save_final_model=false"]))
    assert "95% interval" in found.lines[0]
    assert ("before training" in found.lines[1]) == (method != "dpo")  # There, every pair starts as a tie.


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"step": 60}\n{"step"'])
@pytest.mark.slow_after(1)
def test_damaged_files_cost_only_their_lines(damage, classify):
    run = classify("args.max_steps=2").output_dir
    for name in (ESTIMATES, REVIEW):
        (run / name).write_text(damage)
    main(["report", str(run)])
    assert verdict(run).lines[0].startswith("The loss is") and "no interval" in verdict(run).lines[0]


def test_a_released_run_gets_one_too(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/runs/format_1", tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    assert "Verdict" in (hftrain.train(["run/config.yaml", "time_limit=null"]).output_dir / "train.log").read_text()
