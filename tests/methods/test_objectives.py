"""Classification, ContraCLM and MLM-U against plain computations."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import hftrain
from hftrain.errors import UserError
from hftrain.methods.classify import classification_scores
from hftrain.methods.contraclm import sequence_loss, token_loss
from hftrain.methods.mlm_u import hide
from tests import tiny
from tests.methods import cases
from tests.processes import ROOT
from tests.tiny import load_trained


def test_accuracy_and_macro_f1():
    scores = classification_scores([(0, 0), (0, 0), (0, 1), (1, 1), (2, 1)])
    assert scores == pytest.approx({"accuracy": 3 / 5, "macro_f1": (4 / 5 + 1 / 2 + 0) / 3})


@pytest.mark.parametrize("model", ["encoder", "decoder"])
@pytest.mark.slow_after(1)
def test_pipeline_names_the_labels_and_gives_the_evaluated_loss(model, case, tiny_llama, tmp_path):
    rows = [row | {"text_pair": "one two"[: 3 + 4 * (at % 2)]} for at, row in enumerate(cases.rows("classify", 12))]
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    chosen = [f"model.name={tiny_llama}"] if model == "decoder" else []
    result = hftrain.train([*case("classify"), f"data.train={data}", f"data.eval={data}", *chosen])
    pipeline = transformers.pipeline("text-classification", str(result.model_dir), top_k=None)
    answers = pipeline([{"text": row["text"], "text_pair": row["text_pair"]} for row in rows])
    chances = [{entry["label"]: entry["score"] for entry in answer} for answer in answers]
    losses = [-math.log(chance[row["label"]]) for chance, row in zip(chances, rows, strict=True)]
    assert result.metrics["eval_loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    trainer = cases.trainer_for([*case("classify"), f"data.train={data}", "data.eval=null", *chosen], result.model_dir)
    trainer.evaluate(trainer.train_dataset)
    assert [loss for loss, _ in trainer.example_losses[""]] == pytest.approx(losses, abs=1e-5)
    assert result.metrics["eval_accuracy"] == np.mean([loss < math.log(2) for loss in losses])


def test_a_trained_head_keeps_its_labels_and_an_unknown_label_is_refused(case, tmp_path):
    def with_labels(name, labels):
        rows = [{"text": "red", "label": label} for label in labels]
        return f"data.train={tiny.write_jsonl(tmp_path / name, rows)}"

    words = [*case("classify"), "data.eval=null", "peft=lora"]
    first = hftrain.train([*words, with_labels("three.jsonl", ["10", "2", "1"])])
    words.append(f"model.name={first.output_dir}")
    model = cases.trainer_for([*words, with_labels("two.jsonl", ["2", "10"])]).model
    assert model.config.id2label == {0: "1", 1: "2", 2: "10"}
    ids = torch.tensor([[1, 5, 2]])
    torch.testing.assert_close(model(ids).logits, load_trained(first.model_dir, "sequence_classification")(ids).logits)
    assert cases.trainer_for([*words, with_labels("other.jsonl", "abcd")]).model(ids).logits.shape == (1, 4)
    with pytest.raises(UserError, match="no training row has the label 'colour'"):
        cases.trainer_for([*case("classify"), with_labels("two.jsonl", ["2", "10"])])


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.parametrize("method", ["classify", "reward"])
@pytest.mark.slow_after(1)
def test_a_head_on_an_sft_adapter_starts_from_the_sft_model(method, peft, case, sft_adapter):
    words = [*case(method), f"model.name={sft_adapter}", f"peft={peft}"]
    ids = torch.tensor([[5, 6, 7]])
    states = [
        model(ids, output_hidden_states=True).hidden_states[-1]
        for model in (cases.trainer_for(words).model, load_trained(sft_adapter))
    ]
    torch.testing.assert_close(*states, atol=1e-5, rtol=0)
    result = hftrain.train(words)
    torch.manual_seed(1)
    scores = [load_trained(result.model_dir, "sequence_classification")(ids).logits for _ in range(2)]
    torch.testing.assert_close(*scores)  # No part of the head is left random.


def contrast(first, second, temperature):
    vectors = functional.normalize(torch.cat([first, second]).double(), dim=1)
    total = 0
    for at, vector in enumerate(vectors):
        scores = vectors @ vector / temperature
        others = torch.cat([scores[:at], scores[at + 1 :]])
        total = total + others.logsumexp(0) - scores[(at + len(first)) % len(vectors)]
    return total / len(vectors)


@pytest.mark.parametrize("temperature", [0.01, 0.05, 1.0])
def test_contrastive_losses_skip_padding_and_empty_rows(temperature):
    torch.manual_seed(0)
    views = torch.randn(2, 4, 5, 8, requires_grad=True)
    lengths = [5, 1, 0, 3]
    mask = (torch.arange(5) < torch.tensor(lengths)[:, None]).long()
    rows = [views[:, row, :length] for row, length in enumerate(lengths) if length]
    tokens = sum(contrast(*row, temperature) for row in rows) / 3
    sequences = contrast(*torch.stack([row.mean(1) for row in rows], 1), temperature)
    for function, expected in ((token_loss, tokens), (sequence_loss, sequences)):
        found = function(*views, mask, temperature)
        torch.testing.assert_close(found, expected.float())
        gradients = [torch.autograd.grad(loss, views, retain_graph=True) for loss in (found, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
        assert function(*views, torch.zeros_like(mask), temperature) == 0


def test_contrastive_losses_match_the_published_implementation():
    views = torch.eye(2)[None]
    assert token_loss(views, views, torch.ones(1, 2), 1.0).item() == pytest.approx(0.551445, abs=1e-6)
    if not (path := ROOT.parent / "shared" / "cases" / "contraclm.json").is_file():
        pytest.skip("the published cases are not here")
    for known in json.loads(path.read_text())["cases"]:
        inputs = [torch.tensor(known[name]) for name in ("hidden_1", "hidden_2", "mask")]
        for function in (token_loss, sequence_loss):
            assert function(*inputs, known["temperature"]).item() == pytest.approx(known[function.__name__], abs=1e-5)


def first_step(words):
    trainer = cases.trainer_for(words)
    trainer.prepare()
    examples = list(trainer.train_dataset)[:4]
    loss = trainer.training_step(trainer.model, {"examples": examples})
    return trainer, examples, loss, [parameter.grad for parameter in trainer.model.parameters()]


@pytest.mark.parametrize("views", ["two_passes", "hidden_dropout"])
@pytest.mark.parametrize("per_pass", [1, 4])
def test_a_contraclm_step_is_the_sum_of_its_three_losses(views, per_pass, case):
    settings = ["trainer.dropout=0", "trainer.temperature=0.5", "trainer.token_weight=2", f"trainer.views={views}"]
    trainer, examples, loss, gradients = first_step(
        [*case("contraclm"), *settings, f"args.per_device_train_batch_size={per_pass}"]
    )
    model, states, mle = trainer.model, [], []
    for example in examples:
        outputs = model(torch.tensor([example["input_ids"][:-1]]), output_hidden_states=True)
        states.append(outputs.hidden_states[-1][0])
        mle.append(
            functional.cross_entropy(outputs.logits[0], torch.tensor(example["input_ids"][1:]), reduction="none")
        )
    pooled = torch.stack([state.mean(0) for state in states])
    terms = [torch.cat(mle).mean(), sum(contrast(s, s, 0.5) for s in states) / 4, contrast(pooled, pooled, 0.5)]
    expected = terms[0] + 2 * terms[1] + terms[2]
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert trainer.sums.tolist() == pytest.approx([term.item() for term in terms], abs=1e-5)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected, model.parameters())), atol=2e-5, rtol=1e-4)


def test_the_pass_without_gradients_has_the_dropout_of_the_pass_with_them(case):
    dropout = ["trainer.views=two_passes", "model.config.attention_dropout=0.5", "args.per_device_train_batch_size=2"]
    trainer, examples, _, _ = first_step([*case("contraclm"), *dropout])
    again = sum(trainer._table(part, *trainer._run(trainer.model, part)[1:]) for part in trainer.split(examples)[0])
    torch.testing.assert_close(again, trainer.pooled)
    assert not torch.allclose(*trainer.pooled, atol=1e-3)


def test_mlm_u_hides_a_uniform_share_of_the_eligible_tokens():
    example = {"input_ids": list(range(10, 410)), "labels": [-100] * 200 + list(range(210, 410))}
    rng = np.random.default_rng(0)
    for rate, quartiles in ((None, [0.25, 0.5, 0.75]), (0.15, [0.13, 0.15, 0.17])):
        shares = []
        for _ in range(1000):
            ids, labels = map(np.array, hide(example, 3, rate, rng).values())
            assert ((ids == 3) == (labels != -100)).all() and (ids[:200] != 3).all()
            assert np.where(ids == 3, labels, ids).tolist() == example["input_ids"]
            shares.append((ids == 3).sum() / 200)
        assert np.quantile(shares, [0.25, 0.5, 0.75]) == pytest.approx(quartiles, abs=0.04 if rate is None else 0.01)


@pytest.mark.parametrize("scale_loss", [False, True])
def test_mlm_u_gives_the_stock_loss_and_zero_when_nothing_is_hidden(scale_loss, case):
    words = [*case("mlm_u"), f"trainer.scale_loss={scale_loss}"]
    trainer, examples, loss, _ = first_step([*words, "trainer.rate=1"])
    losses, counts = [], []
    for example in examples:
        ids, labels = (torch.tensor([example[name]]) for name in ("input_ids", "labels"))
        masked = ids.masked_fill(labels != -100, trainer.processing_class.mask_token_id)
        losses.append(trainer.model(masked, labels=labels).loss.item())
        counts.append(1 if scale_loss else ids.numel() - 2)
    assert loss.item() == pytest.approx(np.average(losses, weights=counts), abs=1e-5)
    _, _, loss, gradients = first_step([*words, "trainer.rate=1e-9"])
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


def test_mlm_u_hides_only_answers_and_splits_long_documents(case, tmp_path):
    rows = [{"prompt": "red cat", "completion": "yes"}, {"text": " ".join(tiny.WORDS)}]
    data = tiny.write_jsonl(tmp_path / "mixed.jsonl", rows)
    trainer = cases.trainer_for([*case("mlm_u"), f"data.train={data}", "data.eval=null", "data.max_length=12"])
    eligible = [[label for label in example["labels"] if label != -100] for example in trainer.train_dataset]
    answer, *pieces = trainer.processing_class.batch_decode(eligible)
    assert answer == "yes" and len(pieces) > 1 and "".join(pieces) == rows[1]["text"]
