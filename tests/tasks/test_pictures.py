"""Pictures as people keep them, and `method=classify_image` beyond what every task has."""

import base64
import csv
import io
import json
import multiprocessing
import os
import random
import shutil
import struct
import subprocess
import sys
import zlib

import datasets
import numpy as np
import pandas
import pytest
import torch
import transformers
from PIL import Image

import hftrain
from hftrain.cli.main import main
from hftrain.errors import Interrupted, UserError
from hftrain.media.pictures import decode_picture
from hftrain.records import BadRow
from hftrain.runs.folder import read_metrics
from tests import tiny
from tests.methods import cases
from tests.tasks import pictures


@pytest.fixture
def words(model_for, tmp_path):
    return [
        *("method=classify_image", f"model.name={model_for('classify_image')}", f"output_dir={tmp_path / 'run'}"),
        *("train_batch_size=3", "args.max_steps=4", "args.logging_steps=1", "args.learning_rate=1e-2"),
    ]


def contents(inspected):
    """Each example's label and decoded pixels, in no order."""
    data = inspected._inspection.data
    return sorted(
        (data.encoder.describe(example)["label"], decode_picture(data.encoder.bytes_of(example)).tobytes())
        for example in data.train
    )


def write_csv(path, header, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return path


def test_every_layout_gives_the_same_examples(words, tmp_path, monkeypatch):
    files = pictures.save_classes(tmp_path / "set" / "train")
    pictures.save_classes(tmp_path / "set" / "test", seed=1)
    for litter in (".DS_Store", "red/Thumbs.db", "red/._0.png", "red/desktop.ini"):
        (tmp_path / "set" / "train" / litter).write_bytes(b"\0")
    expected = sorted((label, Image.open(path).tobytes()) for path, label in files.items())
    relative = [(path.relative_to(tmp_path).as_posix(), label) for path, label in files.items()]

    (hub_layout := tmp_path / "imagefolder" / "train").mkdir(parents=True)
    for path in files:
        shutil.copy(path, hub_layout)
    write_csv(hub_layout / "metadata.csv", ["file_name", "label"], [(path.name, each) for path, each in files.items()])
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(pictures.COLOURS)))
    inside = [{"image": {"bytes": path.read_bytes()}, "label": label} for path, label in files.items()]
    dataset = datasets.Dataset.from_list(inside).cast(features)
    dataset.to_parquet(tmp_path / "inside.parquet")
    typed = [(" " + name.replace("/", "\\"), label) for name, label in relative]
    for source in (
        tmp_path / "set",
        tmp_path / "set" / "train",
        f"'{tmp_path}/set/train/*/*.png'",
        hub_layout.parent,
        tmp_path / "inside.parquet",
        write_csv(tmp_path / "list.csv", ["image", "label"], relative),
        write_csv(tmp_path / "windows.csv", ["File Name", "Class"], typed, ";"),
        tiny.write_jsonl(tmp_path / "urls.jsonl", pictures.rows(6, 0)),
    ):
        assert contents(hftrain.inspect([*words, f"data.train={source}"])) == expected, source

    monkeypatch.chdir(tmp_path)
    opened = [(Image.open(path), label) for path, label in files.items()]
    for given in (
        dataset,
        pandas.read_parquet(tmp_path / "inside.parquet").assign(label=list(files.values())),
        [{"image": name, "label": label} for name, label in relative],
        [{"image": image, "label": label} for image, label in opened],
        [{"image": np.asarray(image), "label": label} for image, label in opened],
        [{"image": torch.tensor(np.asarray(image)).permute(2, 0, 1), "label": label} for image, label in opened],
    ):
        assert contents(hftrain.inspect(words, train_data=given)) == expected


def test_a_folder_named_train_may_be_a_class(words, tmp_path):
    pictures.save_classes(tmp_path / "vehicles")
    (tmp_path / "vehicles" / "red").rename(tmp_path / "vehicles" / "train")
    found = contents(hftrain.inspect([*words, f"data.train={tmp_path / 'vehicles'}"]))
    assert {label for label, _ in found} == {"blue", "green", "train"}


def test_folders_within_folders_are_classes_only_on_request(words, tmp_path):
    for kind in ("light", "dark"):
        pictures.save_classes(tmp_path / "nested" / kind, 3)
    source = f"data.train={tmp_path / 'nested'}"
    with pytest.raises(UserError, match=r"it has no label\. The columns are: image, folder\."):
        hftrain.inspect([*words, source])
    assert contents(hftrain.inspect([*words, source, "data.columns.label=folder"]))[0][0] == "dark/blue"


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_turned_upright(orientation):
    upright = np.random.default_rng(0).integers(0, 255, (4, 6, 3), np.uint8)
    turned = upright.transpose(1, 0, 2) if orientation > 4 else upright
    # From the EXIF standard: which side of the view the stored first row and first column are.
    rows, columns = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}.get(orientation, (1, 1))
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = pictures.as_bytes(Image.fromarray(turned[::rows, ::columns]), exif=exif)
    assert np.array_equal(decode_picture(data), upright)


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (10, 20, 30, 255)), "PNG", (10, 20, 30)),
        (Image.new("RGB", (8, 8), (10, 20, 30)).quantize(), "GIF", (10, 20, 30)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
        (Image.new("I;16", (8, 8), 128 * 257), "PNG", (128, 128, 128)),
        (Image.new("I;16", (8, 8), 128 * 257), "TIFF", (128, 128, 128)),
        (Image.new("1", (8, 8), 1), "BMP", (255, 255, 255)),
    ],
)
def test_every_mode_keeps_its_colour(image, kind, expected):
    assert decode_picture(pictures.as_bytes(image, kind)).getpixel((3, 3)) == pytest.approx(expected, abs=2)


def claiming(width, height):
    """A small PNG whose header gives another size."""
    data = pictures.as_bytes(Image.new("L", (8, 8)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (300, 300, 3), np.uint8))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"bad\.png does not exist"),
        (b"<html>Not found</html>", r"bad\.png is not a JPEG"),
        (pictures.as_bytes(NOISE, "JPEG")[:9000], r"bad\.png is damaged"),
        (claiming(9000, 9000), "9,000 by 9,000, more than the limit of 64,000,000 pixels"),
        (claiming(90000, 90000), "far more than the limit"),
        (claiming(1, 5000), "100 times as long"),
    ],
    ids=["missing", "page", "cut", "large", "huge", "thin"],
)
def test_a_bad_file_is_reported_with_its_row_before_training(words, tmp_path, content, message):
    rows = [(path, label) for path, label in pictures.save_classes(tmp_path / "set").items()]
    if content:
        (tmp_path / "bad.png").write_bytes(content)
    words.append(f"data.train={write_csv(tmp_path / 'list.csv', ['image', 'label'], [*rows, ('bad.png', 'red')])}")
    with pytest.raises(UserError, match=rf"list\.csv, line 8: its picture .*{message}"):
        hftrain.train(words)
    assert not (tmp_path / "run").exists()
    assert len(contents(hftrain.inspect([*words, "data.skip_bad_rows=true"]))) == 6


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"])
def test_a_damaged_file_decodes_or_is_a_bad_row(kind):
    rng, whole, outcomes = random.Random(0), pictures.as_bytes(NOISE.resize((24, 24)), kind), set()
    for _ in range(150):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        try:
            outcomes.add(decode_picture(bytes(data)).mode)
        except BadRow:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}


def test_a_moved_folder_resumes_and_a_changed_picture_does_not(words, tmp_path):
    files = pictures.save_classes(tmp_path / "set")
    words += [*cases.signal_at(2), f"output_dir={tmp_path / 'broken'}"]
    with pytest.raises(Interrupted):
        hftrain.train([*words, f"data.train={tmp_path / 'set'}"])
    shutil.copytree(tmp_path / "set", tmp_path / "moved")
    first = next(iter(files))
    first.write_bytes(pictures.as_bytes(Image.open(first).rotate(180)))
    with pytest.raises(UserError, match="accept_changes"):
        hftrain.train([*words, f"data.train={tmp_path / 'set'}"])
    assert hftrain.train([*words, f"data.train={tmp_path / 'moved'}"]).model_dir


@pytest.mark.parametrize("workers", [0, 1])
def test_a_picture_that_changes_during_training_stops_the_run(words, tmp_path, workers):
    files = pictures.save_classes(tmp_path / "set")
    words.append(f"args.dataloader_num_workers={workers}")

    class Overwrite(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            next(iter(files)).write_bytes(pictures.as_bytes(NOISE))

    with pytest.raises(UserError, match=r"0\.png has changed since the start") as error:
        hftrain.train([*words, f"data.train={tmp_path / 'set'}"], callbacks=[Overwrite()])
    assert "Traceback" not in str(error.value)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a signal's sender is unknown")
def test_a_sigterm_to_every_process_still_saves(words, tmp_path):
    pictures.save_classes(tmp_path / "set", 12)
    others, workers = set(multiprocessing.active_children()), []

    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            workers.extend(set(multiprocessing.active_children()) - others)
            subprocess.run(["sh", "-c", f"kill -TERM {workers[0].pid} {os.getpid()}; sleep 0.3"], check=True)
            assert workers[0].is_alive()
            workers[0].terminate()  # As its parent does when it exits.
            workers[0].join(10)
            assert workers[0].exitcode == 0

    with pytest.raises(Interrupted, match="SIGTERM at step 1"):
        hftrain.train(
            [*words, f"data.train={tmp_path / 'set'}", "args.dataloader_num_workers=1"], callbacks=[Preempt()]
        )
    assert (tmp_path / "run" / "checkpoint-1").is_dir()


def test_workers_draw_the_same_crops_also_after_a_resume(words, tmp_path, broken_and_whole, monkeypatch):
    monkeypatch.setattr("hftrain.console.log.warning", lambda *words: pytest.fail(words[0]))
    pictures.save_classes(tmp_path / "set", 9)
    words += [f"data.train={tmp_path / 'set'}", "args.max_steps=7", "trainer.augment=crop_and_flip"]
    words += ["model.new_head=random"]
    resumed, _ = broken_and_whole([*words, "args.dataloader_num_workers=1"], step=4)
    alone, plain = (
        cases.weights(hftrain.train([*words, *more, f"output_dir={tmp_path / str(len(more))}"]).model_dir)
        for more in ([], ["trainer.augment=none"])
    )
    torch.testing.assert_close(cases.weights(resumed.model_dir), alone, rtol=0, atol=0)
    assert not plain["classifier.weight"].equal(alone["classifier.weight"])


@pytest.mark.parametrize("family", pictures.SIZES)
def test_loss_and_gradient_equal_the_models_own_on_any_split(family, words, tmp_path):
    """With its batch statistics frozen, for ResNet."""
    files, folder = pictures.save_classes(tmp_path / "set"), pictures.save_model(tmp_path / "model", family)
    words += [f"model.name={folder}", f"data.train={tmp_path / 'set'}", "trainer.augment=none", "train_batch_size=6"]
    result = hftrain.train([*words, "args.max_steps=1", "args.learning_rate=0", "args.per_device_train_batch_size=2"])

    model = transformers.AutoModelForImageClassification.from_pretrained(result.model_dir)
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(list(map(Image.open, files)), return_tensors="pt")
    loss = model(**inputs, labels=torch.tensor([model.config.label2id[label] for label in files.values()])).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
    logged = read_metrics(result.output_dir)[0]
    assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)


@pytest.mark.parametrize(
    "more",
    [["peft=lora", "args.activation_checkpointing=true"], ["peft=qlora"], ["model.dtype=bfloat16"], ["args.bf16=true"]],
    ids=" ".join,
)
@pytest.mark.slow_after(1)
def test_leaner_ways_train_and_predict(more, job):
    result = hftrain.train([*job("classify_image"), *more, "args.max_steps=12"])
    rows = pictures.rows(3, 5)
    assert [row["prediction"] for row in hftrain.predict(result.output_dir, rows)] == list(pictures.COLOURS)


def test_predict_takes_a_folder_a_picture_and_images_in_memory(job, tmp_path, capsys):
    run, files = (
        hftrain.train([*job("classify_image"), "args.max_steps=12"]).output_dir,
        pictures.save_classes(tmp_path / "new"),
    )
    for source, count in ((tmp_path / "new", 6), (next(iter(files)), 1)):
        capsys.readouterr()
        main(["predict", str(run), "--input", str(source)])
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert len(rows) == count and all(files[tmp_path / row["image"]] == row["prediction"] for row in rows)
    (row,) = hftrain.predict(run, [{"id": 7, "image": (image := Image.open(next(iter(files))))}])
    assert row["image"] is image and (row["id"], row["prediction"]) == (7, "red") and 1 / 3 < row["score"] <= 1


def test_pages_show_thumbnails_and_keep_names_as_text(words, tmp_path):
    pictures.save_classes(tmp_path / "set")
    (tmp_path / "set" / "red").rename(tmp_path / "set" / "<b>red")
    words += [f"data.train={tmp_path / 'set'}", f"data.eval={tmp_path / 'set'}"]
    main(["inspect", *words, "--html", str(tmp_path / "examples.html")])
    worst = hftrain.evaluate(hftrain.train(words).output_dir)["worst"][0]
    main(["report", str(tmp_path / "run")])
    for page in (tmp_path / "examples.html", tmp_path / "run" / "report.html"):
        text = page.read_text()
        assert '<img src="data:image/jpeg;base64,' in text and "&lt;b&gt;red" in text and "<b>red" not in text
    thumbnail = Image.open(io.BytesIO(base64.b64decode(worst["preview"].partition(",")[2])))
    assert thumbnail.size == Image.open(tmp_path / "set" / worst["reference"] / worst["prompt"]).size


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("https://example.invalid/a.png", "is a link, which hftrain does not fetch"),
        ("a.wav", "is a clip, and this method needs a picture"),
        ("data:image/png,abc", "not a whole data URL"),
        (["a.png", "b.png"], "of one picture"),
        (np.zeros((8, 8, 3)), "A picture is uint8"),
    ],
)
def test_what_is_no_picture_is_refused(words, value, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        hftrain.inspect(words, train_data=[{"image": value, "label": "a"}, *pictures.rows(3, 0)])


def test_another_method_or_model_names_the_one_that_fits(words, tmp_path, tiny_llama):
    pictures.save_classes(tmp_path / "set")
    with pytest.raises(UserError, match="holds pictures, which need method=classify_image"):
        hftrain.train([*words, "method=classify", f"data.train={tmp_path / 'set'}"])
    with pytest.raises(UserError, match=r"It suits method=classify_image\."):
        hftrain.train([*words, "method=classify"], train_data=cases.rows("classify", 4))
    with pytest.raises(UserError, match="needs an image model"):
        hftrain.train([*words, f"model.name={tiny_llama}", f"data.train={tmp_path / 'set'}"])


def test_a_processors_numbers_are_not_taken_for_a_picture(tiny_llama):
    rows = [row | {"input_features": np.zeros((2, 2))} for row in tiny.chat_rows(3)]
    assert hftrain.inspect([f"model.name={tiny_llama}", "data.ignore=[input_features]"], train_data=rows)
