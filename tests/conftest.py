import gc
import os
import sys
import tempfile
from collections import Counter

import pytest

from hftrain.console import set_up_output

# Set before torch and the Hub client are imported, and inherited by the processes that tests start.
_HOME = tempfile.TemporaryDirectory(prefix="hftrain-tests-")
os.environ.update(
    HF_HOME=_HOME.name,
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    PATH=os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
)
os.environ.pop("HF_TOKEN", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of those processes would compile hftrain again.
set_up_output()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            seen[item.function] += 1
            if seen[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.slow)


def pytest_runtest_logstart():
    """Each run collects garbage several times, and need not search what earlier tests have imported or cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random Llama with a ChatML tokenizer."""
    from tests import tiny

    return tiny.save_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """A JSONL file of 22 chats, a number that no usual batch size divides."""
    from tests import tiny

    return tiny.write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", tiny.chat_rows(22))


@pytest.fixture
def basic(tiny_llama, chats, tmp_path):
    """Overrides for a four-step run in tmp_path/run. Later overrides win."""
    return [
        f"model.name={tiny_llama}",
        f"data.train={chats}",
        f"output_dir={tmp_path / 'run'}",
        "train_batch_size=4",
        "args.max_steps=4",
        "args.learning_rate=1e-3",
    ]
