"""Rows in memory are read as the same rows in a file are."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import hftrain
from hftrain import UserError
from hftrain.api.given_rows import save_rows
from hftrain.api.isolation import isolated
from hftrain.cli.main import main
from hftrain.config.data import SourceConfig
from hftrain.readers.files import read_file
from hftrain.rows.file_options import file_options
from hftrain.rows.purpose import CHATS
from tests import tiny

saved = isolated(lambda data: Path(save_rows(data, "train_data")))


def read_back(data):
    return [values for _, values in read_file(saved(data), file_options(SourceConfig(path="rows"), CHATS))]


def weights(result):
    return (result.model_dir / "model.safetensors").read_bytes()


def test_each_kind_of_data_gives_the_weights_of_a_file(settings, chats):
    rows = tiny.chat_rows(22)
    expected = weights(hftrain.train(overrides=settings | {"data.train": chats}))
    dataset = datasets.Dataset.from_list(rows)
    for name, data in {"list": rows, "dataset": dataset, "frame": dataset.to_pandas()}.items():
        assert weights(hftrain.train(settings | {"output_dir": name}, train_data=data)) == expected


def test_a_frame_s_cells():
    frame = pd.DataFrame(
        {
            "text": ["007", None],
            "mixed": [5, "5"],
            "label": pd.Categorical(["b", None], categories=["a", "b"]),
            "score": np.array([0.1, np.nan], "float32"),
            "count": pd.array([2**60 + 1, pd.NA], "Int64"),
            "ids": [np.array([1, 2]), np.array([{"a": np.bool_(True)}])],
            "day": pd.to_datetime(["2024-01-02 03:04", None]),
            7: ["é\u2028", "NaN"],
        },
        index=[9, 4],
    )
    first = {"text": "007", "mixed": 5, "label": "b", "score": 0.1, "count": 2**60 + 1, "ids": [1, 2]}
    first |= {"day": "2024-01-02 03:04:00", "7": "é\u2028"}
    assert read_back(frame) == [first, dict.fromkeys(first) | {"mixed": "5", "ids": [{"a": True}], "7": "NaN"}]
    assert saved(frame) == saved(frame.reset_index(drop=True)) != saved(frame[::-1])


def test_a_named_index_is_reported(capsys):
    assert read_back(pd.DataFrame({"id": [3], "text": ["a"]}).set_index("id")) == [{"text": "a"}]
    assert "train_data: the index (id) is not read" in capsys.readouterr().err


def test_rows_may_differ_in_their_keys_and_types():
    rows = [{"text": "a", "label": 1}, {"label": "1", "more": {"b": [1, "x"]}}, {"text": 2.5}]
    assert read_back(rows) == rows


def test_one_row_is_never_taken_for_a_table():
    for row in ({"prompt": ["a", "b"], "completion": ["c", "d"]}, {"data": [{"text": "a"}, {"text": "b"}]}):
        assert read_back([row]) == [row]


def test_a_dataset_s_names_selection_and_format_count():
    dataset = datasets.Dataset.from_dict({"text": list("abcd"), "label": [0, 1, 1, 0]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    chosen = dataset.filter(lambda row: row["text"] != "b").select([2, 1])
    assert read_back(chosen) == [{"text": "d", "label": "no"}, {"text": "c", "label": "yes"}]
    assert saved(chosen) == saved(chosen.flatten_indices()) == saved(chosen.with_format("torch"))
    assert read_back(chosen.with_format("numpy", columns=["text"])) == [{"text": "d"}, {"text": "c"}]
    shouted = chosen.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert read_back(shouted) == [{"text": "D"}, {"text": "C"}]


def test_a_damaged_copy_is_replaced():
    saved([{"text": "whole"}]).write_text('{"text": "wh')
    assert read_back([{"text": "whole"}]) == [{"text": "whole"}]


GOOD = [{"prompt": "a", "completion": "b"}] * 6


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([*GOOD, {"prompt": "a", "completion": b"b"}], "train_data, row 7: 'completion' holds a value of type bytes"),
        ([*GOOD, {"messages": [{"role": "king", "content": "a"}]}], "train_data, row 7: "),
        ([*GOOD, {"prompt": "a", "completion": "\ud83d"}], "train_data, row 7: it has half of a surrogate pair"),
        (datasets.Dataset.from_dict({"messages": ["[{"]}), "train_data, row 1: "),
        ([*GOOD, "text"], "train_data, row 7: a row must be a dict"),
        ([{"messages": "[{"}], "train_data, row 1: "),
        ([], "train_data has no rows"),
        ({"text": ["a"]}, "not dict. For a dict of columns"),
        (iter(GOOD), "give list(rows)"),
        (pd.Series(["a"]), "not Series"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(GOOD)), "Choose one of its splits: train"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns are named 'text'"),
    ],
)
def test_errors_name_the_argument_and_the_row(settings, data, message):
    with pytest.raises(UserError) as error:
        hftrain.train(settings, train_data=data)
    assert message in str(error.value) and "hftrain/rows" not in str(error.value)


def test_commands_find_the_rows_again_and_the_model_does_not_name_their_folder(settings, capsys):
    result = hftrain.train(settings, train_data=tiny.chat_rows(8), eval_data=pd.DataFrame(tiny.chat_rows(3, seed=1)))
    folder = str(Path(result.config["data"]["train"]).parent.parent)
    assert folder not in capsys.readouterr().err
    assert not [file for file in result.model_dir.iterdir() if folder.encode() in file.read_bytes()]
    main(["evaluate", "run", "--json", "--no-base"])
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(result.metrics["eval_loss"])
    assert folder not in Path("run/evaluation.json").read_text()
    assert hftrain.train(["run/config.yaml", "args.max_steps=4"]).model_dir == result.model_dir
