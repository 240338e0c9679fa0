"""Folders and Hub data sets of pictures and clips: every file is read, reported as left out, or refused."""

import io
import json
import os
import shutil
import sys
import tracemalloc
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import hftrain
from hftrain.config.compose import load_config
from hftrain.data.sources import read_records
from hftrain.errors import UserError
from hftrain.rows.purpose import purpose_of
from tests.data.test_sources import hub_set, server  # noqa: F401
from tests.methods import cases
from tests.tasks import pictures, speech

CLASSES = ["blue", "blue", "green", "green", "red", "red"]
PNG, WAV = pictures.data_of(pictures.rows(1, 0)[0]["image"]), speech.as_bytes(speech.tone("a", 0.3))


def records(source, *more, part="train", method="classify_image"):
    config = load_config([f"method={method}", "model.name=org/model", f"data.train={source}", *more])
    config.data.eval = config.data.train
    return read_records(config.data, part, purpose_of(config.method))


def labels(*arguments, **options):
    return [record.values["label"] for record in records(*arguments, **options)]


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr("hftrain.console.log.info", lambda text, *values: lines.append(text % values))
    return lines


@pytest.fixture
def classes(tmp_path):
    pictures.save_classes(tmp_path / "set")
    return tmp_path / "set"


def test_a_class_may_be_a_link(classes, tmp_path):
    (classes / "red").rename(tmp_path / "elsewhere")
    (classes / "red").symlink_to(tmp_path / "elsewhere")
    (classes / "red" / "back").symlink_to(classes)
    (classes / "up").symlink_to(tmp_path)
    assert labels(classes) == CLASSES


def test_a_picture_may_show_a_licence(classes):
    (classes / "red" / "0.png").rename(classes / "red" / "licence.png")
    assert labels(classes) == CLASSES


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
@pytest.mark.parametrize(
    ("name", "message"),
    [("red/gone.png", "does not exist"), (b"red/caf\xe9.png", "not UTF-8"), (b"r\xe9d/1.png", "not UTF-8")],
)
@pytest.mark.slow_after(1)
def test_a_broken_link_or_an_undecodable_name_is_a_bad_row(classes, job, name, message):
    (path := classes / os.fsdecode(name)).parent.mkdir(exist_ok=True)
    path.symlink_to(classes / ("blue/2.png" if isinstance(name, bytes) else "nothing"))
    for source in (classes, f"'{classes}/*/*.png'"):
        with pytest.raises(UserError, match=message):
            labels(source)
    skip = "data.skip_bad_rows=true"
    run = hftrain.train([*job("classify_image"), f"data.train={classes}", skip]).output_dir
    rows = hftrain.predict(run, classes, [skip])
    assert [row["prediction"] is None for row in rows].count(True) == 1
    json.dumps(rows, ensure_ascii=False).encode()


def test_splits_beside_a_cover_and_a_split_with_one_class(tmp_path, said):
    for split in ("train", "val"):
        pictures.save_classes(tmp_path / split)
    for label in ("red", "blue"):
        shutil.rmtree(tmp_path / "val" / label)
    (tmp_path / "cover.png").write_bytes(PNG)
    assert labels(tmp_path) == CLASSES
    assert said == [
        f"data.train reads 6 of the files in {tmp_path}, and not cover.png, val/green/1.png, val/green/4.png."
    ]
    assert labels(tmp_path, part="eval") == labels(tmp_path / "val") == ["green"] * 2


def test_classes_may_lie_at_different_depths(classes):
    (classes / "red" / "dark").mkdir()
    (classes / "red" / "3.png").rename(classes / "red" / "dark" / "3.png")
    assert labels(classes, "data.columns.label=folder") == [*CLASSES[:-1], "red/dark"]


def test_a_layout_that_cannot_be_read_says_what_would_do(classes):
    with pytest.raises(UserError, match="gets its label from its subfolder"):
        labels(classes / "red")
    with pytest.raises(UserError, match="holds pictures, which need method=classify_image"):
        labels(classes, method="transcribe")
    (classes / "classes.json").write_text('{"0": "red"}')
    with pytest.raises(UserError, match="without this file, move it out"):
        labels(classes)


def test_rows_that_a_metadata_file_displaces_are_named(classes, said):
    for name in ("metadata.csv", "more.csv"):
        (classes / name).write_text("file_name,label\nred/0.png,a\n")
    assert labels(classes) == ["a"] and said[-1].endswith("more.csv.")


def test_a_stream_mixes_the_classes_and_resumes_exactly(job, tmp_path, broken_and_whole):
    pictures.save_classes(tmp_path / "set", 18)
    words = [*job("classify_image"), f"data.train={tmp_path / 'set'}", "data.streaming=true", "data.shuffle_buffer=6"]
    assert len({example["label"] for example in islice(hftrain.inspect(words)._inspection.data.train, 6)}) > 1
    resumed, whole = broken_and_whole(words)
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)


def test_a_hub_imagefolder(hub_set):  # noqa: F811
    hub_set.update({f"data/{name}.png": PNG for name in ("train/cat/1", "train/dog/é 1", "test/dog/2")})
    assert labels("me/set") == ["cat", "dog"] and labels("me/set", part="eval") == ["dog"]


def test_a_hub_audiofolder_names_only_its_own_files(hub_set, job):  # noqa: F811
    hub_set.update({"train/clips/1.wav": WAV, "test/1.wav": WAV, "test/metadata.csv": b"file_name,text\n1.wav,c\n"})
    hub_set["train/metadata.csv"] = b"file_name,text\nclips/1.wav,a\nclips/2.wav,b\n../../3.wav,b\n"
    words = [*job("transcribe"), "data.train=me/set", "data.eval=me/set"]
    with pytest.raises(UserError, match=r"line 3: clips/2\.wav is not among the data set's files"):
        hftrain.inspect(words)
    assert [each["label"] for each in hftrain.inspect([*words, "data.skip_bad_rows=true"]).examples()] == ["a"]


def test_a_hub_data_set_with_the_bytes_inside(hub_set):  # noqa: F811
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = [{"image": {"bytes": PNG, "path": "/home/author/1.png"}, "label": 1}]
    datasets.Dataset.from_list(rows).cast(features).to_parquet(file := io.BytesIO())
    hub_set["data/train-00000-of-00001.parquet"] = file.getvalue()
    (record,) = records("me/set")
    assert (record.values["image"].data, record.values["label"]) == (PNG, "dog")


def test_a_parquet_file_is_not_held_in_memory(tmp_path):
    rng = np.random.default_rng(0)
    table = pa.table({"image": [rng.bytes(10_000) for _ in range(3000)], "label": ["a"] * 3000})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet", write_batch_size=32)
    rows = records(tmp_path / "rows.parquet")
    tracemalloc.start()
    try:
        assert sum(1 for _ in rows) == 3000 and tracemalloc.get_traced_memory()[1] < table.nbytes / 3
    finally:
        tracemalloc.stop()
