import random
import re
import shutil

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sklearn.metrics import ndcg_score

import hftrain
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.errors import UserError
from hftrain.inspection import Inspection
from hftrain.methods.search.rankings import ranking_scores
from tests import tiny
from tests.methods import cases
from tests.publish.cards import use
from tests.tasks.search_models import edit_json, gradients, prepared_trainer, step_of, texts, words_for

PAIRS = list(zip(texts(6, 0), texts(6, 1), strict=True))
ROWS = [{"query": query, "passage": passage, "label": at % 2} for at, (query, passage) in enumerate(PAIRS)]


def save_classifier(folder, labels):
    plain = cases.save_bert(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(plain, num_labels=labels)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    """As the ms-marco models are saved: with no activation, named under an old key."""
    folder = save_classifier(tmp_path_factory.mktemp("scorer"), 1)
    edit_json(folder / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    return folder


def scores(model, rows=ROWS, *overrides):
    return [row["prediction"] for row in hftrain.predict(model, rows, list(overrides))]


def pairs_of(model, rows, folder, *more):
    examples = Inspection.of(load_config(words_for("rerank", model, rows, folder, *more))).examples()
    return [(*re.split(r"<\|im_\w+\|>", each["text"])[1:3], each["label"]) for each in examples]


def test_the_loss_and_gradients_are_those_of_sentence_transformers(scorer, tmp_path):
    rows = [row | {"label": at % 4} for at, row in enumerate(ROWS)]
    words = words_for("rerank", scorer, rows, tmp_path, "trainer.max_label=3", "packing.token_budget=40")
    peer = CrossEncoder(str(scorer))
    labels = torch.tensor([row["label"] / 3 for row in rows])
    expected = BinaryCrossEntropyLoss(peer)([list(side) for side in zip(*PAIRS, strict=True)], labels)
    expected.backward()
    torch.testing.assert_close(step_of(prepared_trainer(words)), (expected, gradients(peer)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_a_ranking_is_measured_as_scikit_learn_does(seed):
    rng = random.Random(seed)
    gains = [1.0, *(rng.choice([0, 0, 0.25, 0.5, 1]) for _ in range(rng.randint(1, 30)))]
    values = [rng.uniform(-30, 30) for _ in gains]
    found = ranking_scores(torch.tensor([values]), torch.tensor([gains]))
    rank = 1 + [gain >= 0.5 for _, gain in sorted(zip(values, gains, strict=True), reverse=True)].index(True)
    expected = {"recall_at_1": rank == 1, "mrr": 1 / rank, "ndcg_at_10": ndcg_score([gains], [values], k=10)}
    assert {name: value.item() for name, value in found.items()} == pytest.approx(
        {name: float(value) for name, value in expected.items()}
    )


def test_equal_or_broken_scores_do_not_look_perfect():
    gains = torch.tensor([[1.0, 0, 0]] * 3)
    found = ranking_scores(torch.tensor([[0.0] * 3, [1e6] * 3, [torch.nan] * 3]), gains)
    assert found["mrr"][:2].tolist() == [1 / 3] * 2 and found["ndcg_at_10"][:2].tolist() == [0.5] * 2
    assert all(values[2].isnan() for values in found.values())


def test_a_query_is_measured_over_all_its_rows_as_the_evaluator_does(scorer, caplog):
    samples = [
        {"query": query, "positive": texts(1 + at % 2, 10 + at), "negative": texts(6, 20 + at)}
        for at, query in enumerate(texts(5, 2))
    ]
    expected = CrossEncoderRerankingEvaluator(samples)(CrossEncoder(str(scorer)))
    triplets = [sample | {"negative": text} for sample in samples for text in sample["negative"]]
    random.Random(0).shuffle(triplets)
    found = hftrain.evaluate(scorer, ["method=rerank"], eval_data=[*triplets, ROWS[0]])
    assert (found["eval_mrr"], found["eval_ndcg_at_10"]) == pytest.approx((expected["mrr@10"], expected["ndcg@10"]))
    assert "1 of the 6 held-out queries have one passage or no relevant one" in caplog.text


@pytest.mark.parametrize(
    "rows",
    [
        [{"query": "what", "positive": "yes", "negatives": ["no", "cat", "yes"]}],
        [{"Question": "what", "Answer": "yes", "negative_1": "no", "negative_2": "cat", "negative_3": ""}],
        [{"query": "what", "pos": ["yes"], "neg": ["no", "cat"], "pos_scores": [0.3]}],
        [{"query": "what", "docs": ["yes", "no", "cat"], "labels": [1, 0, 0]}],
        [{"query": "what", "text": text, "label": text == "yes"} for text in ("yes", "no", "cat")],
        [{"sentence1": "what", "sentence2": text, "score": float(text == "yes")} for text in ("yes", "no", "cat")],
        "query;passage;label\nwhat;yes;Yes\nwhat;no;0\nwhat;cat;0,0\n",
        "query,positive,negatives\nwhat,yes,\"['no', 'cat']\"\n",
    ],
)
def test_each_layout_gives_the_same_pairs(rows, scorer, tmp_path):
    if isinstance(rows, str):
        (tmp_path / "rows.csv").write_text(rows)
        rows = tmp_path / "rows.csv"
    assert pairs_of(scorer, rows, tmp_path) == [("what", "yes", "1"), ("what", "no", "0"), ("what", "cat", "0")]


def test_an_ignored_negative_is_not_read(scorer, tmp_path):
    rows = [{"query": "what", "positive": "yes", "negative_1": "no", "negative_2": "cat"}]
    assert pairs_of(scorer, rows, tmp_path, "data.ignore=negative_1") == [("what", "yes", "1"), ("what", "cat", "0")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "a", "positive": "b"}, "no negatives and no label.*method=embed"),
        ({"query": "a", "positive": "b", "negatives": []}, "no negatives and no label"),
        ({"query": "a", "passage": "b", "label": 3}, "its label is 3, but trainer.max_label is 1"),
        ({"query": "a", "passage": "b", "label": -1}, "labels start at 0"),
        ({"query": "a", "passage": "b", "label": "neutral"}, "'label' is 'neutral'.*must be a number"),
        ({"query": "a", "passage": "b", "label": ""}, "'label' is empty"),
        ({"query": " ", "passage": "b", "label": 1}, "'query' is empty"),
        ({"query": "a", "docs": ["b", "c"], "labels": [1]}, "2 passages, but 'labels' has 1"),
        ({"query": "a", "positive": "b", "negatives": ["c", ""]}, "'negatives' has an empty text"),
        ({"query": "a", "positive": {"id": 1}, "negative": "c"}, "'positive' must be a text or a list"),
        ({"q": "a", "d": "b", "label": 1}, "The columns are: q, d, label.*data.columns.query=COLUMN"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(row, message, scorer, tmp_path):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        pairs_of(scorer, [ROWS[0], row], tmp_path)


def test_a_cross_encoder_from_elsewhere_is_still_a_classifier_unless_the_method_is_named(scorer):
    logits = CrossEncoder(str(scorer)).predict(PAIRS)
    assert scores(scorer, ROWS, "method=rerank") == pytest.approx(logits, abs=1e-5)
    listed = [{"query": PAIRS[0][0], "passages": [PAIRS[0][1]] * 2}]
    assert scores(scorer, listed, "method=rerank") == [pytest.approx([logits[0]] * 2, abs=1e-5)]
    (row,) = hftrain.predict(scorer, [{"text": PAIRS[0][0], "text_pair": PAIRS[0][1]}])
    assert (row["prediction"], row["score"]) == ("LABEL_0", pytest.approx(torch.tensor(logits[0]).sigmoid().item()))


def test_a_model_without_one_score_is_refused(tmp_path):
    for model in (cases.save_bert(tmp_path / "plain"), save_classifier(tmp_path / "three", 3)):
        with pytest.raises(UserError, match=r"no cross-encoder.*method=embed"):
            scores(model, ROWS, "method=rerank")


@pytest.mark.parametrize(
    ("base", "peft"), [("scorer", "none"), ("prompted", "lora"), ("three labels", "lora"), ("decoder", "lora")]
)
@pytest.mark.slow_after(1)
def test_the_activation_prompt_and_length_are_kept_and_served(base, peft, scorer, tmp_path):
    model = tmp_path / "base"
    if base == "prompted":
        peer = CrossEncoder(str(scorer), max_length=12, prompts={"task": "the "}, default_prompt_name="task")
        peer.save_pretrained(str(model), create_model_card=False)
    elif base == "decoder":
        tiny.save_model(model, pad_token_id=None, initializer_range=0.1)
    else:
        model = scorer if base == "scorer" else save_classifier(model, 3)
    words = words_for("rerank", model, ROWS, tmp_path, f"peft={peft}", "args.max_steps=2", "args.learning_rate=1e-2")
    final = hftrain.train(words).model_dir
    served = use(final)["model"]
    assert type(served.activation_fn).__name__ == ("Identity" if base in ("scorer", "prompted") else "Sigmoid")
    assert (served.max_seq_length, served.default_prompt_name) == ((12, "task") if base == "prompted" else (512, None))
    assert scores(final) == pytest.approx(served.predict(PAIRS), abs=1e-5)

    unmoved = [f"model.name={final}", f"output_dir={tmp_path / 'again'}", "args.learning_rate=1e-12"]
    assert scores(hftrain.train([*words, *unmoved]).model_dir) == pytest.approx(scores(final), abs=1e-5)


def test_a_downloaded_adapter_is_still_a_reranker_once_it_is_merged(scorer, tmp_path):
    final = hftrain.train(words_for("rerank", scorer, ROWS, tmp_path, "peft=lora", "args.max_steps=1")).model_dir
    download = shutil.copytree(final, tmp_path / "download")
    main(["export", str(download), str(tmp_path / "merged")])
    assert scores(tmp_path / "merged") == pytest.approx(scores(final), abs=1e-5)

    (download / "config.yaml").write_text((final.parent / "config.yaml").read_text())  # It has the local paths.
    main(["export", str(download), str(tmp_path / "other"), "--adapter"])
    assert not (tmp_path / "other/config.yaml").exists()
