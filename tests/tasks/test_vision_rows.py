"""Chats with pictures as people keep them: their layouts, masks and mistakes, and the commands that show them."""

import base64
import csv
import io
import json

import datasets
import numpy as np
import pytest
import transformers

import hftrain
from hftrain.cli.main import main
from hftrain.errors import Interrupted, UserError
from tests import tiny
from tests.methods import cases
from tests.tasks import pictures, vision_models
from tests.tasks.test_vision_passes import model_of, words  # noqa: F401

RED, GREEN = (pictures.as_bytes(pictures.picture(colour, np.random.default_rng(0))) for colour in ("red", "green"))
URL = f"data:image/png;base64,{base64.b64encode(RED).decode()}"
ASKED, ANSWER = {"type": "text", "text": "what is"}, {"role": "assistant", "content": "red"}
WORDS_ONLY = tiny.CHATML.replace("m['content']", "m['content'][-1].text")
ROW = {"image": "red.png", "prompt": "what is", "completion": "red"}


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER]}


def llava(question, **columns):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "red"}], **columns}


@pytest.fixture
def examples(words, tmp_path):  # noqa: F811
    """What rows, or a file's path, become: each example's ids, labels and pictures."""
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "green.png").write_bytes(GREEN)

    def read(rows, *settings, family="llava"):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return contents(hftrain.inspect([*words(family), f"data.train={path}", *settings]))

    return read


def contents(inspected):
    return [
        (each["input_ids"], each["labels"], [(one["content"], one["start"], one["stop"]) for one in each["pictures"]])
        for each in inspected._inspection.data.train
    ]


def test_every_layout_gives_the_same_example(examples, words, tmp_path):  # noqa: F811
    (expected,) = examples([ROW])
    rows = [
        chat({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, ASKED),
        chat({"type": "input_image", "image_url": URL}, ASKED),
        chat(
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}},
            ASKED,
        ),
        *(chat({"type": "image", key: "red.png"}, ASKED) for key in ("image", "path", "url")),
        chat({"type": "image"}, ASKED) | {"images": ["red.png"]},
        chat({"type": "image", "text": None, "index": 0}, ASKED | {"index": None}) | {"images": [URL]},
        chat(ASKED) | {"image": "red.png"},
        chat({"type": "image", "image": "red.png"}, ASKED) | {"image": "red.png"},
        llava("<image>\nwhat is", image="red.png"),
        llava("<image>what is", Images=["red.png"]),
        {"instruction": "<image>what is", "input": "", "output": "red", "images": ["red.png"]},
        {"file_name": "red.png", "question": "what is", "answer": "red"},
        {"photo": "red.png", "text": "what is", "label": "red"},
        {"prompt": [{"type": "image", "image": "red.png"}, ASKED], "completion": "red"},
    ]
    assert examples(rows) == [expected] * len(rows)

    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [[cell, "what is", "red"] for cell in ("red.png", "['red.png']", '["red.png"]')]
        csv.writer(file, delimiter=";").writerows([["Images", "Question", "Answer"], *cells])
    assert examples(tmp_path / "rows.csv") == [expected] * 3
    turns = [{"role": "user", "content": [{"type": "image", "text": None}, ASKED]}]
    turns.append(ANSWER | {"content": [{"type": "text", "text": "red"}]})
    table = datasets.Dataset.from_list([{"messages": turns, "images": [{"bytes": RED, "path": "r.png"}]}])
    table.cast_column("images", datasets.List(datasets.Image())).to_parquet(tmp_path / "rows.parquet")
    assert examples(tmp_path / "rows.parquet") == [expected]
    (tmp_path / "set" / "red").mkdir(parents=True)
    (tmp_path / "set" / "red" / "a.png").write_bytes(RED)
    assert examples(tmp_path / "set", "data.columns.prompt=<image>what is") == [expected]

    opened = vision_models.opened(URL)
    given = [
        ROW | {"image": opened},
        ROW | {"image": np.asarray(opened)},
        chat({"type": "image", "image": opened}, ASKED),
    ]
    assert [each[:2] for each in contents(hftrain.inspect(words("llava"), train_data=given))] == [expected[:2]] * 3


def test_pictures_keep_their_order_and_their_place_and_text_mixes_with_them(examples):
    red, green = ({"type": "image", "image": f"{name}.png"} for name in ("red", "green"))
    found = examples(
        [
            chat(green, ASKED, red),
            llava("<image>\nwhat is\n<image>", images=["green.png", "red.png"]),
            chat(green, ASKED, {"type": "image"}) | {"images": ["red.png"]},
            chat({"type": "image", "index": 1}, ASKED, {"type": "image", "index": 0})
            | {"images": ["red.png", "green.png"]},
            *(llava("what is", **columns) for columns in ({}, {"image": None}, {"images": []}, {"image": ""})),
        ]
    )
    assert found[:4] == [found[0]] * 4 and found[4:] == [found[4]] * 4 and found[4][2] == []
    assert found[0][2][1][0] == examples([ROW])[0][2][0][0] != found[0][2][0][0]


@pytest.mark.parametrize("column", ["caption", "text", "label"])
@pytest.mark.slow_after(1)
def test_a_picture_with_no_prompt_is_answered_with_its_caption(column, examples):
    assert examples([{"image": "red.png", column: "red"}]) == examples([chat({"type": "image", "image": "red.png"})])
    assert examples([{"image": "red.png", column: "red"}], "data.columns.prompt=<image>what is") == examples([ROW])


def test_a_processor_that_spells_several_pictures_otherwise_is_given_only_one(examples, monkeypatch):
    own = transformers.LlavaProcessor.replace_image_token

    def shorter_if_several(processor, inputs, image_idx, **options):  # As LLaVA-OneVision's does.
        return own(processor, inputs, image_idx, **options).replace("<image>", "", len(inputs["pixel_values"]) - 1)

    monkeypatch.setattr(transformers.LlavaProcessor, "replace_image_token", shorter_if_several)
    with pytest.raises(UserError, match="line 2: it has several pictures"):
        examples([ROW, ROW | {"image": ["red.png", "green.png"]}], "data.system=a")


@pytest.mark.parametrize("family", vision_models.FAMILIES)
def test_only_answers_are_trained_and_never_a_picture(family, examples, model_of):  # noqa: F811
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_of(family))
    turns = [*chat({"type": "image", "image": "red.png"}, ASKED)["messages"]]
    turns += [{"role": "user", "content": [ASKED, {"type": "image", "image": "green.png"}]}, ANSWER | {"content": "no"}]
    ((ids, labels, shown),) = examples([{"messages": turns}], family=family)
    assert tokenizer.decode([label for label in labels if label != -100]) == "red<|im_end|>no<|im_end|>"
    ((same, labels, _),) = examples([{"messages": turns}], "data.train_on=everything", family=family)
    in_pictures = {at for _, start, stop in shown for at in range(start, stop)}
    assert same == ids and {at for at, label in enumerate(labels[:-1]) if label == -100} - {0} == in_pictures


def test_a_long_chat_is_never_cut_inside_a_picture(examples, capsys):
    turns = [*chat({"type": "image", "image": "red.png"}, ASKED)["messages"] * 2]
    ((ids, labels, shown),) = examples([{"messages": turns}])
    first_answer = next(at for at, label in enumerate(labels) if label != -100)
    for length in (shown[1][1], shown[1][1] + 1, shown[1][2] - 1, shown[1][2]):
        for overflow in ("auto", "split"):
            ((cut, _, kept),) = examples(
                [{"messages": turns}], f"data.max_length={length}", f"data.overflow={overflow}"
            )
            assert (cut, kept) == ((ids[:length], shown) if length == shown[1][2] else (ids[: shown[1][1]], shown[:1]))
    assert "1 row truncated" in capsys.readouterr().err
    with pytest.raises(UserError, match="prompt alone fills"):
        examples([{"messages": turns}], f"data.max_length={first_answer - 8}")


def test_a_mark_without_pictures_stays_text(examples, capsys):
    ((ids, _, shown),) = examples([llava("what is <image>")])
    assert not shown and examples([ROW])[0][0][5] not in ids
    assert "with <image> or <img> but no column of pictures" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (ROW | {"image": "lost.png"}, [], r"lost\.png does not exist"),
        (ROW | {"image": "rows.jsonl"}, [], "rows.jsonl is not a JPEG"),
        (ROW | {"image": "https://example.invalid/a.png"}, [], "is a link"),
        (llava("<image><image>", images=["red.png"]), [], "2 places for a picture .* 'images' has 1"),
        (llava("<image>", images=[]), [], "1 place for a picture .* 'images' has 0"),
        (chat({"type": "image"}, ASKED), [], "but the row has none"),
        (chat({"type": "audio", "audio": "a.wav"}, ASKED), [], "has a sound"),
        (
            {"messages": [{"role": "user", "content": "a"}, ANSWER | {"content": [{"type": "image", "image": URL}]}]},
            [],
            "an answer has a picture",
        ),
        (ROW | {"system": [{"type": "image", "image": URL}]}, [], "'system' must be plain text"),
        (chat({"type": "image", "image": URL}, ASKED) | {"image": "green.png"}, [], "and 'image' has others"),
        (ROW | {"picture": "green.png"}, [], "more than one column could hold the pictures"),
        (ROW | {"mask_path": "green.png"}, [], "'mask_path' holds an image"),
        ({"image": "red.png", "prompt": "what is", "answers": ["red"]}, [], "no answer.*columns.completion=answers"),
        (llava("<image>"), ["data.special_tokens=parse"], "token <image> where there is no picture"),
        (
            ROW,
            [f"model.chat_template={WORDS_ONLY}"],
            "leaves out a picture",
        ),
    ],
)
def test_a_bad_row_is_named_before_training(row, settings, message, examples):
    with pytest.raises(UserError, match=message) as refusal:
        examples([llava("what is"), row], *settings)
    assert "rows.jsonl, line 2" in str(refusal.value) or "chat_template" in str(settings)


def test_a_text_model_refuses_pictures_and_their_settings(examples, tiny_llama):
    for row in (ROW, chat({"type": "image", "image": "red.png"}, ASKED)):
        with pytest.raises(UserError, match="sft on a vision-language model"):
            examples([row], f"model.name={tiny_llama}")
    with pytest.raises(UserError, match=r"model\.vision_tuning applies only"):
        examples([llava("a")], f"model.name={tiny_llama}", "model.vision_tuning=trained")
    with pytest.raises(UserError, match=r"Did you mean model\.processor_config\.do_resize"):
        examples([llava("a")], "model.processor_config.do_resise=false")
    with pytest.raises(UserError, match="do_pan_and_scan would have no effect"):
        examples([ROW], "model.processor_config.do_pan_and_scan=true", family="gemma3")
    with pytest.raises(UserError, match=r"model\.processor_config: the processor cannot work with"):
        examples([ROW], "model.processor_config.max_pixels=big", family="qwen2_vl")


def test_a_changed_picture_is_changed_data(examples, words, tmp_path):  # noqa: F811
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [chat({"type": "image", "image": "red.png"}, ASKED)] * 4)
    settings = [*words("llava"), f"data.train={path}", "train_batch_size=1", *cases.signal_at(2)]
    settings.append(f"output_dir={tmp_path / 'broken'}")
    with pytest.raises(Interrupted):
        hftrain.train(settings)
    (tmp_path / "red.png").write_bytes(GREEN)
    with pytest.raises(UserError, match=r"data \(content\)"):
        hftrain.train(settings)
    (tmp_path / "red.png").write_bytes(RED)
    assert hftrain.train([str(tmp_path / "broken" / "config.yaml")]).model_dir


def test_the_processors_settings_are_served_with_an_adapter(words):  # noqa: F811
    rows = vision_models.rows(4, 0)
    settings = [
        "peft=lora",
        "model.processor_config.do_image_splitting=false",
        "args.max_steps=2",
        "args.learning_rate=1e-2",
    ]
    result = hftrain.train([*words("idefics3"), *settings, "evaluation.max_new_tokens=4"], train_data=rows)
    assert not transformers.pipeline(
        "image-text-to-text", str(result.model_dir)
    ).processor.image_processor.do_image_splitting
    assert [row["prediction"] for row in hftrain.predict(result.output_dir, rows)] == vision_models.served(
        result.model_dir, rows
    )


def test_chat_is_given_the_picture(examples, model_of, tiny_llama, tmp_path, monkeypatch, capsys):  # noqa: F811
    model, replies = str(model_of("qwen2_vl")), {}
    for name in ("red", "green"):
        monkeypatch.setattr("sys.stdin", io.StringIO("what is\nyes\n/reset\nwhat is\n"))
        main(["chat", model, "--image", str(tmp_path / f"{name}.png"), "--max-new-tokens=5"])
        replies[name] = capsys.readouterr().out
        row = {"image": str(tmp_path / f"{name}.png"), "prompt": "what is"}
        expected = hftrain.predict(model, [row], ["evaluation.max_new_tokens=5"])[0]["prediction"]
        assert replies[name].strip().startswith(expected) and replies[name].strip().endswith(expected)
    assert replies["red"] != replies["green"]
    for arguments, message in (
        ([model, "--image", "lost.png"], "no file lost.png"),
        ([str(tiny_llama), "--image", str(tmp_path / "red.png")], "takes only text"),
    ):
        with pytest.raises(SystemExit):
            main(["chat", *arguments])
        assert message in capsys.readouterr().err


def test_pages_show_the_pictures_and_not_their_tokens(words, tmp_path):  # noqa: F811
    rows = vision_models.rows(6, 0)
    page = hftrain.inspect(words("llava"), train_data=rows, examples=6)._repr_html_()
    assert page.count("<img") == 5 and page.count("&lt;image&gt;") == 5
    run = hftrain.train([*words("llava"), "args.max_steps=1"], train_data=rows, eval_data=rows).output_dir
    scores = hftrain.evaluate(run)
    assert all(sum("preview" in each for each in scores[key]) == 5 for key in ("samples", "worst"))
    assert "<image><image>" not in json.dumps(scores)
    main(["report", str(run)])
    assert (run / "report.html").read_text().count('<img src="data:image/jpeg') == 10
