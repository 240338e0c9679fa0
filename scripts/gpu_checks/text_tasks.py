"""A task on an encoder or an encoder-decoder trains in 16 bits as it does in float32 on the CPU, and predicts."""

import json
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from speed_contenders import ON_GPU

import hftrain
from gpu_checks.lab import Lab, Settings, Watch
from gpu_checks.outcome import Outcome

WORDS = [f"w{number}" for number in range(500)]
BATCH, STEPS = 16, 2
_SIZES = {
    "bert": {"num_hidden_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
    "t5": {"num_layers": 6, "d_model": 512, "num_heads": 8, "d_kv": 64, "d_ff": 2048},
}
_TOY_SIZES = {
    "bert": {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64},
    "t5": {"num_layers": 2, "d_model": 32, "num_heads": 2, "d_kv": 16, "d_ff": 64},
}
_WITHOUT_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "dropout_rate": 0.0}
_ALLOWED = {"loss": 0.03, "grad_norm": 0.1}


def save_model(family: str, toy: bool, folder: Path) -> None:
    vocabulary = {word: at for at, word in enumerate(["<pad>", "</s>", "<unk>", "<s>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>" if family == "bert" else "$A </s>", "<s> $A </s> $B </s>", [("<s>", 3), ("</s>", 1)]
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    settings = (_TOY_SIZES if toy else _SIZES)[family] | {"vocab_size": len(vocabulary), "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **settings, **_WITHOUT_DROPOUT)
    torch.manual_seed(0)
    auto_class = transformers.AutoModel if family == "bert" else transformers.AutoModelForSeq2SeqLM
    auto_class.from_config(config).save_pretrained(folder)


def make_row(method: str, rng: random.Random) -> dict[str, Any]:
    text, other = (" ".join(rng.choices(WORDS, k=rng.randint(3, 60))) for _ in range(2))
    return {
        "classify": {"text": text, "label": rng.choice(["red", "green", "blue"])},
        "regress": {"text": text, "label": rng.gauss(2000, 500)},
        "multilabel": {"text": text, "labels": rng.sample(["red", "green", "blue"], rng.randint(0, 2))},
        "tag": {"tokens": text.split(), "tags": [rng.choice(["O", "O", "B-PER", "B-LOC"]) for _ in text.split()]},
        "seq2seq": {"prompt": text, "completion": other},
        "embed": {"query": text, "positive": other},
        "rerank": {"query": text, "passage": other, "label": rng.randint(0, 1)},
    }[method]


def train(settings: Settings) -> list[dict[str, Any]]:
    return Watch(to_the_end=True).train(settings)


def predict(run: str, rows: list[dict[str, Any]]) -> list[Any]:
    return [row["prediction"] for row in hftrain.predict(run, rows, {"evaluation.max_new_tokens": 4})]


def check(lab: Lab, method: str, family: str = "bert") -> Outcome:
    if not (model := lab.folder / family).exists():
        lab.run(save_model, family, lab.toy, model)
    rng = random.Random(0)
    rows = [make_row(method, rng) for _ in range(BATCH * STEPS)]
    return compare(lab, {"method": method}, model, rows, takes_fp16=family != "t5")


def compare(lab: Lab, task: Settings, model: Path, rows: list[dict[str, Any]], takes_fp16: bool = True) -> Outcome:
    scratch = Path(tempfile.mkdtemp(dir=lab.folder))
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = task | {"data.train": str(scratch / "rows.jsonl"), "train_batch_size": BATCH}
    common |= {"args.max_steps": STEPS, "args.logging_steps": 1, "args.learning_rate": 1e-12}
    common |= {"model.new_head": "random"}  # Class means can leave a loss too near zero to compare.
    plain = {"args.use_cpu": True, "packing.enabled": False, "output_dir": str(scratch / "plain")}
    expected = lab.run(train, common | plain | {"model.name": str(model)})
    # T5 overflows in fp16, which is all that an older GPU has.
    half = {"args.bf16": True} if lab.machine["bf16_gpu"] or not ON_GPU else {"args.fp16": takes_fp16}
    # A new head is drawn on the device that loads it, so this starts from the first run's, which has barely moved.
    found = lab.run(train, common | half | {"model.name": plain["output_dir"], "output_dir": str(scratch / "run")})
    predictions = lab.run(predict, str(scratch / "run"), rows[:4])

    gaps = {name: max(abs(a[name] / b[name] - 1) for a, b in zip(found, expected, strict=True)) for name in _ALLOWED}
    outcome = Outcome(f"loss within {gaps['loss']:.1e}, gradient norm within {gaps['grad_norm']:.1e}", gaps)
    for name, limit in _ALLOWED.items():
        outcome.expect(gaps[name] <= limit, f"The {name} is off by {gaps[name]:.1e}; {limit} is allowed.")
    outcome.expect(None not in predictions and len(predictions) == 4, f"It predicts {predictions!r:.200}.")
    return outcome


CHECKS = {
    **{f"tasks/{name}": partial(check, method=name) for name in ("classify", "regress", "multilabel", "tag")},
    **{f"tasks/{name}": partial(check, method=name) for name in ("embed", "rerank")},
    "tasks/seq2seq": partial(check, method="seq2seq", family="t5"),
}
