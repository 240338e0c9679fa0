import pytest


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def settings(tiny_llama):
    """For a three-step run in ./run, but for its data."""
    args = {"max_steps": 3, "learning_rate": 1e-3}
    return {"model.name": tiny_llama, "output_dir": "run", "train_batch_size": 4, "args": args}
