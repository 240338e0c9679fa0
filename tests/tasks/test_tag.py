"""Words, windows, the loss and the scores of method=tag; and that `pipeline` finds what `predict` does."""

import csv
import io
import json
import random

import openpyxl
import pytest
import torch
import transformers
from pyarrow import parquet
from rich.console import Console
from seqeval import metrics
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import hftrain
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.data.prepare import load_data
from hftrain.errors import UserError
from hftrain.inspection import Inspection
from hftrain.methods.tag.schemes import TagSet, entities_in
from hftrain.methods.tag.tag_trainer import entity_scores
from hftrain.methods.tag.words import windows
from hftrain.records import IGNORE, Record
from tests import tiny
from tests.methods import cases
from tests.tasks.case_tag import pipeline_entities, rows, save_tagger_base

ODD_TEXTS = [
    "the greenish cat, (big bird) is red.",
    "@no http://a.is/red dogs's  sky   blue",
    " Cat\nred\tdogs 東京 🐦 café cafe\u0301 a\u200bb ",
]


def tokenizer_of(family):
    if family == "wordpiece":
        return None
    if family == "bytes":  # Its offsets take in the space before a word, as ModernBERT's and GPT-2's do.
        return tiny.make_tokenizer(None)
    if family == "roberta":
        saved = json.loads(tiny.make_tokenizer().backend_tokenizer.to_str())["model"]
        pieces = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", *saved["vocab"]]
        merges = [tuple(pair) for pair in saved["merges"]]
        return transformers.RobertaTokenizer({piece: at for at, piece in enumerate(pieces)}, merges)
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["<pad>", "<unk>"], show_progress=False)
    backend.train_from_iterator([" ".join(tiny.WORDS)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")


def settings(model, train, *more):
    return ["method=tag", f"model.name={model}", f"data.train={train}", *more]


def trimmed(entities):
    return [
        each
        | {"start": each["end"] - len(text.lstrip()), "end": each["start"] + len(text.rstrip()), "text": text.strip()}
        for each in entities
        if (text := each["text"]).strip()
    ]


def save_tagger(base, folder, tags, **more):
    """A tagger from elsewhere. Its head is random, so it gives every kind of sequence of tags."""
    torch.manual_seed(0)
    model = transformers.AutoModelForTokenClassification.from_pretrained(base, id2label=dict(enumerate(tags)))
    model.config.update(more)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trained(model_for, tmp_path_factory):
    """A run that has learnt its task from short rows."""
    folder = tmp_path_factory.mktemp("tagger")
    train = tiny.write_jsonl(folder / "train.jsonl", rows(160, 0, (2, 12)))
    more = ["data.max_length=16", "args.max_steps=60", "args.learning_rate=5e-3", f"output_dir={folder / 'run'}"]
    return hftrain.train(settings(model_for("tag"), train, *more))


@pytest.mark.parametrize("prefixes", ["BI", "I", "BIES", "BILU"])
def test_the_scores_are_seqevals(prefixes):
    rng, tags = random.Random(prefixes), ["O", "O", *(f"{at}-{label}" for at in prefixes for label in ("a", "b-c"))]
    for _ in range(30):
        true = [rng.choices(tags, k=rng.randint(1, 9)) for _ in range(6)]
        guessed = [[tag if rng.random() < 0.7 else rng.choice(tags) for tag in each] for each in true]
        found = entity_scores(
            [entities_in(each, range(len(each)), range(1, len(each) + 1)) for each in pair]
            for pair in zip(true, guessed, strict=True)
        )
        as_bioes = [[[t.replace("L-", "E-").replace("U-", "S-") for t in each] for each in s] for s in (true, guessed)]
        expected = {name: getattr(metrics, f"{name}_score")(*as_bioes, zero_division=0) for name in found}
        assert found == pytest.approx(expected)


def test_each_word_is_in_one_window_with_context_and_the_cost_is_linear():
    rng = random.Random(0)
    for _ in range(300):
        tokens, room = rng.randint(1, 300), rng.randint(1, 40)
        firsts = [0, *sorted(rng.sample(range(1, tokens), rng.randrange(tokens)))]
        made = [(range(tokens)[span], firsts[own]) for span, own in windows(tokens, firsts, room)]
        assert [first for _, own in made for first in own] == firsts
        for span, own in made:
            assert len(span) <= room and span[0] <= max(own[0] - room // 8, 0)
            assert span[-1] >= min(own[-1] + room // 8, tokens - 1)
        assert sum(len(span) for span, _ in made) <= tokens * 4 / 3 + room and (len(made) == 1 or tokens > room)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("wordpiece", "@:B-a no:I-a green:B-b ##ish cat:O"),
        ("roberta", "@:B-a no Ġgreen:B-b is h Ġcat:O"),
    ],
)
def test_a_words_tag_is_on_its_first_piece(family, expected, tmp_path):
    row = {"tokens": ["@no", "greenish", "cat"], "tags": ["B-a", "B-b", "O"]}
    model = save_tagger_base(tmp_path / "model", tokenizer_of(family))
    data = load_data(load_config(settings(model, tiny.write_jsonl(tmp_path / "rows.jsonl", [row]))))
    shown = data.encoder.describe(data.train[0])
    assert shown["input_ids"] == data.tokenizer("@no greenish cat")["input_ids"]
    pieces = zip(data.tokenizer.convert_ids_to_tokens(shown["input_ids"]), shown["tags"], strict=True)
    assert " ".join(f"{piece}:{tag}" if tag else piece for piece, tag in [*pieces][1:-1]) == expected


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("aggregation", ["first", "simple"])
@pytest.mark.parametrize("family", ["wordpiece", "roberta", "bytes", "sentencepiece"])
@pytest.mark.slow_after(2)
def test_predict_finds_what_pipeline_does(family, aggregation, tmp_path):
    base = save_tagger_base(tmp_path / "base", tokenizer_of(family))
    folder = save_tagger(base, tmp_path / "tagger", TagSet.of("ab", False).names, aggregation_strategy=aggregation)
    found = [row["prediction"] for row in hftrain.predict(folder, [{"text": text} for text in ODD_TEXTS])]
    assert all(found) and found == [trimmed(each) for each in pipeline_entities(folder, ODD_TEXTS)]


@pytest.mark.parametrize("family", ["wordpiece", "roberta", "bytes", "sentencepiece"])
def test_a_span_beside_punctuation_is_learnt_as_it_is(family, tmp_path):
    text, spans = "a (big bird)\nis  red, 🐦.", [[3, 11, "a"], [17, 20, "b"], [22, 23, "a"]]
    model = save_tagger_base(tmp_path / "model", tokenizer_of(family))
    train = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": text, "label": spans}])
    data = load_data(load_config(settings(model, train)))
    assert data.encoder.aggregation == ("first" if family == "wordpiece" else "simple")
    if family != "wordpiece":
        assert IGNORE not in data.train[0]["label"][1:-1]
    found = data.encoder.entities([data.train[0]], [data.train[0]["label"]])
    assert [list(entity) for entity in found] == spans


def test_predict_says_when_words_end_only_at_spaces(tmp_path):
    model = save_tagger_base(tmp_path / "model", tokenizer_of("roberta"))
    encoder = load_data(load_config(settings(model, tiny.write_jsonl(tmp_path / "rows.jsonl", rows(4, 0))))).encoder
    for text, count in (("a cat .", 0), ("a cat.", 1)):
        encoder.inputs(Record(values={"text": text}))
        assert sum(number for reason, number in encoder.counts.items() if "punctuation" in reason) == count


def test_the_loss_and_its_gradients_are_the_mean_over_the_steps_words(model_for, tmp_path):
    tags = TagSet.of(["animal", "colour"], False).names
    start = save_tagger(model_for("tag"), tmp_path / "start", tags)
    train = tiny.write_jsonl(tmp_path / "rows.jsonl", made := rows(6, 0, (1, 9)))
    sgd = ["args.optim=sgd", "args.learning_rate=1", "args.max_grad_norm=0", "args.max_steps=1", "args.logging_steps=1"]
    split = ["train_batch_size=6", "args.per_device_train_batch_size=2", f"output_dir={tmp_path / 'run'}"]
    result = hftrain.train(settings(start, train, *sgd, *split))

    model = transformers.AutoModelForTokenClassification.from_pretrained(start)
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    batch = tokenizer([row["tokens"] for row in made], is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], IGNORE)
    for at, row in enumerate(made):
        for place, word in enumerate(batch.word_ids(at)):
            if word is not None and not batch.tokens(at)[place].startswith("##"):
                labels[at, place] = tags.index(row["tags"][word])
    model(**batch, labels=labels).loss.backward()
    expected = {name: (weight - weight.grad).detach() for name, weight in model.named_parameters()}
    torch.testing.assert_close(cases.weights(result.model_dir), expected, rtol=1e-4, atol=1e-5)


def test_a_new_head_starts_with_most_words_outside(job):
    model = cases.trainer_for(job("tag")).model
    assert model.classifier.bias.softmax(0).tolist() == pytest.approx([0.9, 0.025, 0.025, 0.025, 0.025])


def test_a_long_text_is_trained_scored_and_predicted_whole(trained, tmp_path):
    long = rows(3, 5, (80, 90))
    long[1]["tags"] = [tag.replace("animal", "colour") for tag in long[1]["tags"]]  # So that the scores are not 1.
    held_out = [*long, long[1], *rows(3, 6)]
    path = tiny.write_jsonl(tmp_path / "long.jsonl", held_out)
    data = load_data(load_config(settings(trained.model_dir, path, "data.max_length=16")))
    words = sum(len(row["tokens"]) + row["tokens"].count("@no") for row in held_out)
    assert data.summary["longest"] == 16 and data.summary["supervised_tokens"] == words
    assert any(example["label"][example["firsts"][0]] in (2, 4) for example in data.train)  # An entity crosses windows.

    guessed = []
    for row in hftrain.predict(trained.output_dir, held_out):
        text, tags = " ".join(row["tokens"]), ["O"] * len(row["tokens"])
        for entity in row["prediction"]:
            assert entity["text"] == text[entity["start"] : entity["end"]]
            first, count = text[: entity["start"]].count(" "), len(entity["text"].split())
            tags[first : first + count] = [f"{'I' if at else 'B'}-{entity['label']}" for at in range(count)]
        guessed.append(tags)
    assert guessed[0] == long[0]["tags"]
    scores = hftrain.evaluate(trained.output_dir, ["args.per_device_train_batch_size=3"], eval_data=held_out)
    for name in ("f1", "precision", "recall"):
        expected = getattr(metrics, f"{name}_score")([row["tags"] for row in held_out], guessed)
        assert 0.5 < expected < 1 and scores[f"eval_{name}"] == pytest.approx(expected)


def test_a_head_from_elsewhere_keeps_its_own_scheme(model_for, tmp_path):
    tags = [f"{at}-{label}" for label in ("colour", "animal", "plant") for at in "BIES"] + ["O"]
    folder = save_tagger(model_for("tag"), tmp_path / "tagger", tags)
    row = {"tokens": ["cat", "the", "sky", "blue"], "tags": ["B-animal", "O", "B-colour", "I-colour"]}
    data = load_data(load_config(settings(folder, tiny.write_jsonl(tmp_path / "rows.jsonl", [row]))))
    assert data.encoder.model_settings["id2label"] == dict(enumerate(tags))
    assert data.encoder.describe(data.train[0])["tags"][1:-1] == ["S-animal", "O", "B-colour", "E-colour"]
    assert hftrain.evaluate(folder, eval_data=rows(8, 0))["eval_loss"] > 0
    with pytest.raises(UserError, match="has no tags"):
        hftrain.predict(model_for("tag"), [{"text": "cat"}], ["method=tag"])


def test_predictions_are_written_in_every_format(trained, tmp_path):
    (tmp_path / "texts.txt").write_text("the  Big Bird\nwhat is\n")
    (tmp_path / "words.txt").write_text("the O\ncat B-animal\n\nwhat O\n")
    expected = [[{"start": 5, "end": 13, "label": "animal", "text": "Big Bird"}], []]
    for name in ("out.csv", "out.xlsx", "out.parquet"):
        main(["predict", str(trained.output_dir), f"--input={tmp_path / 'texts.txt'}", f"--output={tmp_path / name}"])
    in_csv = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig")))
    assert [json.loads(row["prediction"]) for row in in_csv] == expected
    assert [
        json.loads(row[1]) for row in [*openpyxl.load_workbook(tmp_path / "out.xlsx").active.values][1:]
    ] == expected
    assert parquet.read_table(tmp_path / "out.parquet")["prediction"].to_pylist() == expected
    first, _ = hftrain.predict(trained.output_dir, str(tmp_path / "words.txt"))
    assert first["tags"] == ["O", "B-animal"] and [each["text"] for each in first["prediction"]] == ["cat"]


def test_inspect_and_the_report_mark_entities_and_keep_text_as_text(trained, tmp_path):
    row = {"text": "<b>\x1b[0m Big Bird is red", "label": [[8, 16, "animal"], [20, 23, "colour"]]}
    words = settings(trained.model_dir, tiny.write_jsonl(tmp_path / "rows.jsonl", [row]))
    shown = hftrain.inspect(words)
    assert r"<b>\x1b[0m [[Big Bird|animal]] is [[red|colour]]" in repr(shown)
    assert "&lt;b&gt;" in shown._repr_html_() and 'underline">Big Bird<' in shown._repr_html_()
    out = Console(file=io.StringIO(), color_system="standard", no_color=False, force_terminal=True, markup=False)
    Inspection.of(load_config(words)).show(out, 1)
    assert "mBig Bird\x1b[0m" in out.file.getvalue() and "m[animal]\x1b[0m" in out.file.getvalue()

    (worst,) = hftrain.evaluate(trained.output_dir, eval_data=[row])["worst"]
    assert (worst["prompt"], worst["reference"]) == (row["text"], "animal: Big Bird\ncolour: red")
    main(["report", str(trained.output_dir)])
    page = (trained.output_dir / "report.html").read_text()
    assert "&lt;b&gt;" in page and ">Big Bird<small>animal</small></mark> is <mark" in page
