import pytest

import hftrain.run
from tests import tiny


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Overrides for two epochs of three steps, with dropout, several passes a step, and evaluation."""
    inputs = tmp_path_factory.mktemp("inputs")
    return [
        f"model.name={tiny.save_model(inputs / 'model', attention_dropout=0.2)}",
        f"data.train={tiny.write_jsonl(inputs / 'train.jsonl', tiny.chat_rows(11))}",
        f"data.eval={tiny.write_jsonl(inputs / 'eval.jsonl', tiny.chat_rows(3, seed=1))}",
        *("train_batch_size=4", "packing.token_budget=64", "args.num_train_epochs=2"),
        *("args.learning_rate=1e-3", "args.logging_steps=2"),
    ]


@pytest.fixture(scope="session")
def unbroken(job, tmp_path_factory):
    """That job's folder, with a checkpoint at each step. Read it only."""
    return hftrain.train([*job, f"output_dir={tmp_path_factory.mktemp('unbroken')}", "args.save_steps=1"]).output_dir


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(job, out):
    return lambda *overrides: hftrain.train([*job, f"output_dir={out}", *map(str, overrides)])


@pytest.fixture
def interrupt(train):
    """Train until a signal in this step."""
    from tests.runs.helpers import at

    def interrupt(step, *overrides):
        with pytest.raises(hftrain.Interrupted):
            train(*at(step, "SIGTERM"), *overrides)

    return interrupt
