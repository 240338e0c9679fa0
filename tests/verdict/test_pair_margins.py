"""What `reward` and `dpo` keep of each pair: exact held-out scores, the worst pairs, and the doubtful ones."""

import random

import datasets
import numpy as np
import pytest
import torch
import transformers

import hftrain
from hftrain.methods.reward import RewardTrainer
from hftrain.reports.finished_run import FinishedRun
from tests import tiny
from tests.processes import hftrain_cli
from tests.runs.helpers import at
from tests.verdict.test_doubtful_rows import review, sums
from tests.verdict.test_verdict import verdict

SWAPPED = {"chosen": "no", "rejected": "yes"}
SHARE = {"reward": "eval_accuracy", "dpo": "eval_rewards/accuracies"}


@pytest.fixture
def pairs(labelled):
    return lambda count, seed=0: [
        {"prompt": row["text"], "chosen": "yes", "rejected": "no"} for row in labelled(count, seed)
    ]


@pytest.fixture
def train(pairs, tiny_llama, tmp_path):
    """Trains on 100 preferences in two weighted files. `wrong` has the prompts of the five that are swapped."""
    rows, wrong = pairs(100), random.Random(0).sample(range(100), 5)
    rows = [row | SWAPPED if index in wrong else row for index, row in enumerate(rows)]
    a, b = (tiny.write_jsonl(tmp_path / name, part) for name, part in (("a.jsonl", rows[:60]), ("b.jsonl", rows[60:])))
    words = [f"model.name={tiny_llama}", "args.learning_rate=1e-2", "args.num_train_epochs=3"]
    words += [f"data.train=[{{path:{a},weight:3}},{{path:{b},weight:2}}]"]

    def train(method, *more, name="run"):
        return hftrain.train([*train.words(method), f"output_dir={tmp_path / name}", *more])

    train.words = lambda method: [f"method={method}", *words, *["args.beta=1"] * (method == "dpo")]
    train.wrong = {f"{a}, line {n + 1}" if n < 60 else f"{b}, line {n - 59}": rows[n]["prompt"] for n in wrong}
    return train


@pytest.mark.parametrize("method", SHARE)
@pytest.mark.slow_after(1)
def test_swapped_pairs_are_found_also_after_a_stop(method, train):
    with pytest.raises(hftrain.Interrupted):
        train(method, *at(9, "SIGTERM"))
    resumed, whole = train(method), train(method, name="whole")
    assert (sums(resumed) == sums(whole)).all()
    assert {row["place"]: row["prompt"] for row in review(whole)["suspects"]} == train.wrong
    assert {row["reference"] for row in review(whole)["suspects"]} == {"Chosen: no\nRejected: yes"}


@pytest.mark.parametrize("method", SHARE)
@pytest.mark.slow_after(1)
def test_a_short_last_batch_counts_only_its_pairs(method, train, pairs, tmp_path):
    *right, last = pairs(25, 1)
    held_out = tiny.write_jsonl(tmp_path / "eval.jsonl", [*right, last | SWAPPED])
    run = train(method, f"data.eval={held_out}", "args.num_train_epochs=1")
    assert run.metrics[SHARE[method]] == 24 / 25 and "96.0% on 25" in verdict(run).lines[0]
    scored = hftrain.evaluate(run.output_dir, ["evaluation.samples=25", "evaluation.max_new_tokens=1"], base=False)
    assert scored["worst"][0]["place"] == f"{held_out}, line 25"
    assert np.mean([row["loss"] for row in scored["worst"]]) == pytest.approx(scored["eval_loss"], abs=1e-5)


def test_rounding_does_not_rank_the_pairs_of_a_base_model(train, pairs):
    run = train("dpo", "peft=lora", "args.max_steps=1")
    base = hftrain.evaluate(run.output_dir, ["evaluation.max_new_tokens=1"], eval_data=pairs(25, 1))["base"]
    assert base["eval_rewards/accuracies"] == 0


def test_a_pairs_loss_is_the_models_own(train, pairs):
    run, rows = train("reward", "args.max_steps=1"), pairs(3, 1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.model_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model_dir)

    def reward(prompt, answer):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0, 0]

    margins = {row["prompt"]: reward(row["prompt"], "yes") - reward(row["prompt"], "no") for row in rows}
    worst = hftrain.evaluate(run.output_dir, eval_data=rows, base=False)["worst"]
    expected = {prompt: -torch.nn.functional.logsigmoid(margin).item() for prompt, margin in margins.items()}
    assert {row["prompt"]: row["loss"] for row in worst} == pytest.approx(expected, abs=1e-5)


def test_long_answers_are_shown_where_they_differ(train):
    start = "red one " * 50
    rows = [{"prompt": "cat", "chosen": start + "yes", "rejected": start + "no"}]
    (worst,) = hftrain.evaluate(train("reward", "args.max_steps=1").output_dir, eval_data=rows, base=False)["worst"]
    chosen, rejected = worst["reference"].splitlines()
    assert chosen.startswith("Chosen: … ") and chosen.endswith("one yes") and rejected.endswith("one no")


class Doubles(RewardTrainer):
    def __init__(self, *, run_config, **kwargs):
        super().__init__(run_config=run_config, **kwargs)
        self.train_dataset = datasets.concatenate_datasets([self.train_dataset] * 2)


class Reverses(RewardTrainer):
    def _prepare_dataset(self, dataset, *args):
        return dataset.select(range(len(dataset))[::-1])


class Hinge(RewardTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert inputs.keys() == {"input_ids", "attention_mask"}
        chosen, rejected = model(**inputs).logits.chunk(2)
        return torch.relu(1 - chosen + rejected).mean()


@pytest.mark.parametrize("name", ["Doubles", "Reverses", "Hinge"])
def test_a_subclass_with_its_own_rows_or_loss_trains_and_lists_none(name, train):
    run = train("reward", f"trainer._target_={__name__}.{name}", "args.num_train_epochs=1")
    assert run.model_dir.is_dir() and review(run)["suspects"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("method", "engine"), [("reward", "deepspeed_zero3"), ("dpo", "ddp")])
def test_two_processes_count_each_pair_once(method, engine, train, pairs, tmp_path):
    *right, last = pairs(25, 1)
    held_out = tiny.write_jsonl(tmp_path / "eval.jsonl", [*right, last | SWAPPED])
    hftrain_cli(*train.words(method), f"data.eval={held_out}", f"output_dir={tmp_path / 'run'}", engine=engine)
    run = FinishedRun(tmp_path / "run")
    assert run.standing.after["value"] == 24 / 25
    assert {row["place"] for row in run.review["suspects"]} == train.wrong.keys()
