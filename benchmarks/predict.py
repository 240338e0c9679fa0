"""Time `hftrain predict` beside transformers' `pipeline`, on the same texts, and check that they agree.

    python benchmarks/predict.py banking77/test.csv

The file is a CSV with a `text` column. Times leave out imports and loading the model, and are the median of the rounds.
hftrain's include reading the file twice and writing JSON Lines; the pipeline is given a list, and writes nothing.
"""

import argparse
import csv
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from hftrain.console import log, set_up_output

set_up_output()
# As `predict` sets them. Here the pipeline would use oneDNN first, and fix its defaults.
os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="16", LRU_CACHE_CAPACITY="16")
log.setLevel("ERROR")

import transformers  # noqa: E402

from hftrain.models.load import hide_library_progress  # noqa: E402
from hftrain.prediction.predictor import Predictor  # noqa: E402
from hftrain.prediction.writers import write_rows  # noqa: E402
from hftrain.saved import SavedModel  # noqa: E402

NEW_TOKENS = 24
Contender = Callable[[], list[str]]


def with_hftrain(model: str, column: str, texts: list[str], folder: str) -> Contender:
    path = Path(folder, "rows.jsonl")
    path.write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
    saved = SavedModel.find(model, [f"evaluation.max_new_tokens={NEW_TOKENS}"])
    encoder = saved.load_encoder()
    loaded = saved.load(encoder.tokenizer)

    def run() -> list[str]:
        with mock.patch.multiple(saved, load=lambda *_: loaded, load_encoder=lambda: encoder):
            predictor, out = Predictor(saved, [str(path)]), io.StringIO()
            write_rows(predictor.rows(), predictor.columns, None, out)
        return [json.loads(line)["prediction"] for line in out.getvalue().split("\n")[:-1]]

    return run


def with_pipeline(model: str, column: str, texts: list[str], **options: Any) -> Contender:
    if column == "text":
        classifier = transformers.pipeline("text-classification", model, dtype="float32", **options)
        return lambda: [answer["label"] for answer in classifier(texts)]
    generator = transformers.pipeline("text-generation", model, dtype="float32", **options)
    generator.tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": text}] for text in texts]
    return lambda: [
        answer[0]["generated_text"][-1]["content"].strip()
        for answer in generator(chats, max_new_tokens=NEW_TOKENS, do_sample=False)
    ]


def compare(model: str, column: str, texts: list[str], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "pipeline": with_pipeline(model, column, texts),
            "pipeline, batch_size=32": with_pipeline(model, column, texts, batch_size=32),
            "hftrain": with_hftrain(model, column, texts, folder),
        }
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        answers = {}
        for _ in range(rounds):
            for name, run in contenders.items():
                started = time.perf_counter()
                answers[name] = run()
                rates[name].append(len(texts) / (time.perf_counter() - started))
    print(f"{model}, {len(texts):,} rows")
    for name, own in rates.items():
        same = sum(a == b for a, b in zip(answers[name], answers["pipeline"], strict=True))
        ratio = statistics.median(rates["hftrain"]) / statistics.median(own)
        spread = f"{min(own):.1f} to {max(own):.1f}"
        print(
            f"  {name:<24}{statistics.median(own):7.1f} rows/s ({spread}); hftrain {ratio:.1f}x; {same} equal",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--generator", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32, help="how many of the texts the generator answers")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    hide_library_progress()
    with options.file.open(encoding="utf-8-sig", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    compare(options.classifier, "text", texts, options.rounds)
    if options.prompts:
        compare(options.generator, "prompt", texts[:: len(texts) // options.prompts][: options.prompts], options.rounds)


if __name__ == "__main__":
    main()
