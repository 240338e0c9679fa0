import pytest

import hftrain
from hftrain.errors import Interrupted
from tests import tiny


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("held-out") / "test.jsonl", tiny.chat_rows(7, seed=1))


@pytest.fixture(scope="session")
def trained(tiny_llama, held_out, tmp_path_factory):
    """A finished run that has learnt to end its replies, and was interrupted once, at step 20."""
    folder = tmp_path_factory.mktemp("trained")
    overrides = [
        *(f"model.name={tiny_llama}", f"output_dir={folder / 'run'}", f"data.eval={held_out}"),
        f"data.train={tiny.write_jsonl(folder / 'train.jsonl', tiny.chat_rows(160))}",
        *("args.max_steps=60", "args.learning_rate=1e-2", "args.eval_steps=20", "args.save_steps=20"),
        "evaluation.metrics=[exact_match,stop_rate,chrf]",
    ]
    with pytest.raises(Interrupted):
        hftrain.train([*overrides, "callbacks.stop._target_=tests.evaluation.parts.StopAt", "callbacks.stop.step=20"])
    return hftrain.train(overrides).output_dir
