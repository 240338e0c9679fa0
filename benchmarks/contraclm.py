"""What ContraCLM does to a model's representations, beside plain training on the same steps.

    python benchmarks/contraclm.py banking77/train.csv banking77/test.csv

Training sees only the texts. A text's vector is the mean of its final hidden states. On held-out rows, this reports
the mean cosine between texts of different intents, and how often a text's nearest neighbour has its intent.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import torch
import transformers

import hftrain


def held_out_rows(path: Path, per_intent: int) -> list[tuple[str, str]]:
    by_intent: dict[str, list[str]] = {}
    with path.open(encoding="utf-8", newline="") as stream:
        for row in csv.DictReader(stream):
            by_intent.setdefault(row["category"], []).append(row["text"])
    rng = random.Random(0)
    return [(text, intent) for intent, texts in by_intent.items() for text in rng.sample(texts, per_intent)]


def report(name: str, model_name: str, rows: list[tuple[str, str]]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModel.from_pretrained(model_name, dtype=torch.float32).eval()
    rows, sums = sorted(rows, key=lambda row: len(row[0])), []
    for start in range(0, len(rows), 32):
        texts = [text for text, _ in rows[start : start + 32]]
        inputs = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        with torch.no_grad():
            sums.append((model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1))
    vectors = torch.nn.functional.normalize(torch.cat(sums))
    cosines = (vectors @ vectors.T).fill_diagonal_(-1)
    same = torch.tensor([[first == second for _, second in rows] for _, first in rows])
    retrieved = same.gather(1, cosines.argmax(1, keepdim=True)).float().mean()
    print(f"{name:<10} cosine of unrelated texts {cosines[~same].mean():.3f}   same-intent retrieval {retrieved:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--per-intent", type=int, default=10, help="held-out rows of each intent")
    options = parser.parse_args()

    rows = held_out_rows(options.held_out, options.per_intent)
    report("untrained", options.model, rows)
    for method in ("sft", "contraclm"):
        with tempfile.TemporaryDirectory() as folder:
            result = hftrain.train(
                [
                    *(f"method={method}", f"model.name={options.model}", f"output_dir={folder}"),
                    *(f"data.train={options.train}", "data.columns.text=text", f"train_batch_size={options.batch}"),
                    *(f"args.max_steps={options.steps}", f"args.learning_rate={options.learning_rate}"),
                    "args.warmup_steps=0.1",
                ]
            )
            report(method, str(result.model_dir), rows)


if __name__ == "__main__":
    main()
