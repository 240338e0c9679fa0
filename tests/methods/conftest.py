import pytest

import hftrain
from hftrain.errors import Interrupted
from tests.methods import cases


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return cases.save_bert(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture
def case(tmp_path, tiny_llama, tiny_bert):
    """Overrides for a method's tiny task, which trains into tmp_path/run."""
    return lambda method: cases.overrides(method, tmp_path, tiny_llama, tiny_bert)


@pytest.fixture(scope="session")
def sft_adapter(tmp_path_factory, tiny_llama):
    """A finished SFT run whose adapter makes it clearly differ from its base."""
    words = cases.overrides("sft", tmp_path_factory.mktemp("sft"), tiny_llama, None)
    return hftrain.train([*words, "peft=lora", "args.max_steps=8"]).output_dir


@pytest.fixture
def broken_and_whole(tmp_path):
    """Train twice, once stopped by a signal and resumed, and give both results."""

    def train(words, step=2):
        words = [*words, *cases.signal_at(step)]
        with pytest.raises(Interrupted, match=f"SIGUSR1 at step {step} "):
            hftrain.train([*words, f"output_dir={tmp_path / 'broken'}"])
        return hftrain.train([*words, f"output_dir={tmp_path / 'broken'}"]), hftrain.train(words)

    return train
