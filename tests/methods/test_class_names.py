"""Labels are not invented."""

from collections import Counter

import pytest

from hftrain.errors import UserError
from hftrain.methods.classify.class_names import class_names, in_order
from tests import tiny
from tests.methods.cases import trainer_for


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["Billing", "Billing", "billing", "Billing ", "BILLING\u00a0", "Bug"], ["Billing", "Bug"]),
        (["1", "1.0", "+1", "0.0", "0", "10", "2"], ["0", "1", "2", "10"]),
        (["True", "True", "1", "false", "0", "0"], ["0", "True"]),
        (["007", "7", "TRUE", "true", "true"], ["007", "7", "true"]),
        (["Café", "Cafe\u0301", "lost  card", "lost card"], ["Café", "lost card"]),
        (
            ["Paris, France", "Lyon, France", "Rome, Italy", "[UNK]"],
            ["Lyon, France", "Paris, France", "Rome, Italy", "[UNK]"],
        ),
        (list(map(str, range(77))) * 2, list(map(str, range(77)))),
    ],
)
def test_spellings_of_one_class(labels, classes):
    assert in_order(class_names(Counter(labels), dict.fromkeys(labels, "line 2"))) == classes


@pytest.mark.parametrize(
    ("labels", "method"),
    [
        (["4.25", "3.5", "1", "n/a"], "regress"),
        (["12.3%", "7%"], "regress"),
        (list(map(str, range(101))), "regress"),
        (["4,25", "3,5", "1"], "regress"),
        ([str(price * 37) for price in range(40)], "regress"),
        (['["bug"]', '["bug", "billing"]'], "multilabel"),
        (["[0, 1]", "[1, 0]"], "multilabel"),
        (["bug", "billing", "bug;billing"], "multilabel"),
        (["1", "2", "1,2"], "multilabel"),
        (["a|b", "b|c", "c|a"], "multilabel"),
    ],
)
def test_scores_and_lists_are_refused(labels, method):
    with pytest.raises(UserError, match=rf"line 2: .*method={method}.*data\.classes=as_written"):
        class_names(Counter(labels), dict.fromkeys(labels, "line 2"))


def test_held_out_rows_may_spell_a_class_differently(case, tmp_path):
    files = {"train": ["Billing", "billing", "Billing", "Bug"], "eval": ["BUG ", "billing"]}
    words = case("classify")
    for part, labels in files.items():
        path = tiny.write_jsonl(tmp_path / f"{part}.jsonl", [{"text": "red", "label": label} for label in labels])
        words.append(f"data.{part}={path}")
    trainer = trainer_for(words)
    assert trainer.model.config.id2label == {0: "Billing", 1: "Bug"} and list(trainer.eval_dataset["label"]) == [1, 0]
    apart = trainer_for([*words, "data.eval=null", "data.classes=as_written"])
    assert list(apart.model.config.id2label.values()) == ["Billing", "Bug", "billing"]
