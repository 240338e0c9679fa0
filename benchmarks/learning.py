"""Train `kto`, `reward`, `mlm_u` and `rlt` briefly on real small models, and score each beside its base.

    python benchmarks/learning.py banking77/train.csv arithmetic/ runs/learning

The second folder is what examples/arithmetic/make_rows.py writes. A rerun continues.
"""

import argparse
import csv
import json
import random
from pathlib import Path
from typing import Any

import hftrain

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = {"kto": 64, "reward": 500, "mlm_u": 500, "rlt": 16}
SETTINGS: dict[str, dict[str, Any]] = {
    "kto": {
        "model.name": CHAT_MODEL,
        "peft": "lora",
        "data.system": "Name the intent.",
        "train_batch_size": 8,
        "args": {"max_steps": 40, "learning_rate": 3e-4},
    },
    "reward": {
        "model.name": "sentence-transformers/all-MiniLM-L6-v2",
        "args": {"max_steps": 150, "learning_rate": 1e-4},
    },
    "mlm_u": {"model.name": "distilbert/distilbert-base-uncased", "train_batch_size": 32, "args": {"max_steps": 60}},
    "rlt": {
        "model.name": CHAT_MODEL,
        "peft": "lora",
        "trainer.student": CHAT_MODEL,
        "train_batch_size": 2,
        "args": {"max_steps": 16, "learning_rate": 5e-4, "num_generations": 4, "max_completion_length": 24},
    },
}


def rows_for(method: str, messages: Path, problems: Path) -> list[dict[str, str]]:
    """A pair has a message's own intent, and another message's."""
    if method == "rlt":
        return list(map(json.loads, (problems / "train.jsonl").read_text().splitlines()))
    with messages.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    if method == "mlm_u":
        return [{"text": row["text"]} for row in rows]
    intents = [row["category"].replace("_", " ") for row in rows]
    pairs = zip(rows, intents, intents[1:], strict=False)
    return [{"prompt": row["text"], "chosen": own, "rejected": other} for row, own, other in pairs if own != other]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("messages", "problems", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--methods", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    options = parser.parse_args()
    for method in options.methods:
        rows, run, held = rows_for(method, options.messages, options.problems), options.out / method, HELD_OUT[method]
        settings = SETTINGS[method] | {"method": method, "auto_settings": False, "output_dir": str(run)}
        hftrain.train(settings, train_data=rows[held:][:3000])
        after = hftrain.evaluate(run, {"evaluation.samples": 2, "evaluation.max_new_tokens": 24}, eval_data=rows[:held])
        for name, before in after["base"].items():
            print(f"{method:7} {name:44} {before:9.4f} -> {after[name]:9.4f}", flush=True)


if __name__ == "__main__":
    main()
