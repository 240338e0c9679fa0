"""Functions, classes and objects that no dotted path leads to."""

import asyncio
import json
import signal
from pathlib import Path

import pytest
from transformers import TrainerCallback

import hftrain
from hftrain import Interrupted, RunResult, UserError
from hftrain.methods.sft import SftEncoder, SftTrainer
from tests import tiny

ROWS = tiny.chat_rows(8)


class Steps(TrainerCallback):
    def __init__(self, stop_at=None):
        self.seen, self.stop_at = [], stop_at

    def on_step_begin(self, args, state, control, **kwargs):
        self.seen.append(state.global_step + 1)
        if self.seen[-1] == self.stop_at:
            signal.raise_signal(signal.SIGINT)


def test_callbacks_metrics_and_hooks(settings):
    first, second, events = Steps(), Steps(), []

    class WithTrainer(TrainerCallback):
        def __init__(self, trainer):
            events.append(type(trainer))

    def seven(reply, reference):
        return 7

    result = hftrain.train(
        settings | {"evaluation.functions.three": lambda reply, reference: 3, "evaluation.max_new_tokens": 2},
        train_data=ROWS,
        eval_data=ROWS[:2],
        callbacks=[first, second, WithTrainer],
        metrics=["exact_match", seven],
        hooks={"keep": lambda result: events.append(result.model_dir)},
    )
    assert first.seen == second.seen == [1, 2, 3]
    assert events == [SftTrainer, result.model_dir]
    assert [result.metrics[f"eval_{name}"] for name in ("seven", "three", "exact_match")] == [7, 3, 0]


def test_rewards_have_weights_and_may_be_async_within_an_event_loop(settings):
    async def two(completions):
        return [2.0] * len(completions)

    sizes = {"args.num_generations": 2, "args.max_completion_length": 2, "args.logging_steps": 1}
    rewards = [(two, 0.25), {"_target_": lambda completions: [1.0] * len(completions), "weight": 3}]

    async def cell():
        hftrain.train(settings | sizes | {"method": "grpo"}, train_data=ROWS, rewards=rewards)

    asyncio.run(cell())
    row = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert (row["rewards/two/mean"], row["reward"]) == (2, 3.5)


def test_the_same_call_continues_with_new_objects_and_their_absence_is_explained(settings):
    def call(steps, **more):
        class Halved(SftTrainer):
            def __init__(self, part, **kwargs):
                assert part == 0.5
                super().__init__(**kwargs)

        own = {"trainer": {"_target_": Halved, "part": {"_target_": lambda: 0.5}}, "output_dir": ""}
        return hftrain.train(settings | own | more, train_data=ROWS, callbacks=[steps])

    with pytest.raises(Interrupted):
        call(Steps(stop_at=1))
    (stored,) = Path("runs").glob("*/config.yaml")
    with pytest.raises(UserError, match=r"trainer._target_: '__main__.given_Halved' is an object of the notebook"):
        hftrain.train(stored)
    resumed, whole = call(steps := Steps()), call(Steps(), output_dir="whole")
    assert steps.seen == [2, 3]
    assert len({(result.model_dir / "model.safetensors").read_bytes() for result in (resumed, whole)}) == 1


def test_the_cache_never_hides_a_changed_encoder(settings):
    def examples(copies):
        class Repeating(SftEncoder):
            def encode_batch(self, records):
                return [found * copies for found in super().encode_batch(records)]

        own = {"method.encoder": Repeating, "output_dir": f"run{copies}", "save_final_model": False}
        result = hftrain.train(settings | own, train_data=ROWS)
        return json.loads((result.output_dir / "run.json").read_text())["data"]["examples"]

    assert (examples(1), examples(2)) == (8, 16)


def test_a_result_shows_text_as_text():
    page = RunResult(Path("<b>run"), metrics={"<script>": 0.25})._repr_html_()
    assert "&lt;b&gt;run" in page and "0.25" in page and "<script>" not in page and "None" not in page
