import random

import pytest

import hftrain
from tests import tiny
from tests.methods.conftest import broken_and_whole, case, sft_adapter, tiny_bert  # noqa: F401
from tests.publish.conftest import hub  # noqa: F401

CLASSES = {"colour": tiny.WORDS[:3], "animal": tiny.WORDS[3:6], "number": tiny.WORDS[6:9]}


@pytest.fixture(scope="session")
def labelled():
    """Distinct texts, whose words all show their class."""

    def labelled(count, seed=0):
        rng, rows = random.Random(seed), {}
        while len(rows) < count:
            label = list(CLASSES)[len(rows) % 3]
            text = " ".join(rng.choices(CLASSES[label], k=rng.randint(3, 7) if seed else rng.randint(8, 10)))
            rows.setdefault(text, {"text": text, "label": label})
        return list(rows.values())

    return labelled


@pytest.fixture
def classify(tiny_bert, labelled, tmp_path):  # noqa: F811
    """Trains with nothing set but the model, the data, the method and the given overrides."""

    def classify(*overrides, train=None, held_out=None, name="run"):
        words = ["method=classify", f"model.name={tiny_bert}", f"output_dir={tmp_path / name}"]
        words += [f"data.train={tiny.write_jsonl(tmp_path / 'train.jsonl', train or labelled(96))}"]
        if held_out != []:
            words += [f"data.eval={tiny.write_jsonl(tmp_path / 'eval.jsonl', held_out or labelled(60, 1))}"]
        return hftrain.train([*words, *map(str, overrides)])

    return classify
