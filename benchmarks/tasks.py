"""Train a task's recipe beside the stock script for it, with the same model, batch, schedule and steps.

    python benchmarks/tasks.py recipe=banking77_classify data.train=train.csv data.eval=dev.csv args.max_steps=200

The arguments are hftrain's. Each contender trains in a fresh process, and `hftrain.evaluate` scores both models.
A step's time is the mean over all steps but the first few, with the optimizer, and without evaluating or saving.
"""

import argparse
import csv
import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from speed_contenders import ON_GPU, peak_bytes

STOCK = {
    "classify": "sequences.classify",
    "regress": "sequences.regress",
    "multilabel": "sequences.multilabel",
    "tag": "entities.trainer",
    "seq2seq": "seq2seq.trainer",
    "embed": "embed.trainer",
    "rerank": "rerank.trainer",
    "classify_image": "images.trainer",
}
SCHEDULE = ("learning_rate", "max_steps", "num_train_epochs", "warmup_steps", "weight_decay", "lr_scheduler_type")
UNTIMED_STEPS = 3


class Timer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.peak = 0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)
        self.peak = peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--contenders", nargs="+", default=["hftrain", "stock"], choices=["hftrain", "stock"])
    parser.add_argument("--keep", type=Path, help="a folder for the two models and their results; a rerun skips those")
    parser.add_argument("--no-score", action="store_true")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return measure(options.inside, options.overrides, not options.no_score)
    with tempfile.TemporaryDirectory() as scratch:
        steps = {}
        for contender in options.contenders:
            folder = (options.keep or Path(scratch)) / contender
            if not folder.with_suffix(".json").is_file():
                subprocess.run([sys.executable, *sys.argv, f"--inside={folder}"], check=True, stdout=sys.stderr)
            result = json.loads(folder.with_suffix(".json").read_text())
            steps[contender] = result["step"]
            print(f"{contender:8}", ", ".join(f"{name} {value:.4g}" for name, value in result.items()), flush=True)
    if len(steps) == 2:
        print(f"A step is {steps['stock'] / steps['hftrain']:.2f}x as fast.")


def measure(folder: Path, overrides: list[str], score: bool) -> None:
    import hftrain
    from hftrain.config.compose import load_config

    overrides = ["auto_settings=false", "model.new_head=random", *overrides]  # As in the stock script.
    config, timer = load_config(overrides), Timer()
    if folder.name == "hftrain":
        only_training = ["data.eval=null", "data.eval_fraction=0", "evaluation.metrics=[]", "resume=never"]
        model = hftrain.train([*overrides, *only_training, f"output_dir={folder}"], callbacks=[timer]).model_dir
    else:
        model = train_stock(config, folder, timer)
    timed = timer.seconds[UNTIMED_STEPS:]
    result = {"steps": len(timer.seconds), "step": sum(timed) / len(timed), "peak_gb": timer.peak / 1e9}
    if score:
        settings = config.to_dict()
        same = {name: settings[name] for name in ("data", "trainer", "evaluation")} | {"method": config.method.name}
        same["data"] |= {"train": None, "eval_fraction": 0}
        scores = hftrain.evaluate(model, same, base=False)
        result |= {name: value for name, value in scores.items() if name.startswith("eval_") and value is not None}
    folder.with_suffix(".json").write_text(json.dumps(result))


def train_stock(config: Any, folder: Path, timer: Timer) -> Path:
    module, function = STOCK[config.method.name].split(".")
    arguments = {name: value for name, value in config.args.items() if name in SCHEDULE} | {
        "output_dir": str(folder),
        "per_device_train_batch_size": config.train_batch_size,
        "seed": config.seed,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    transformers.set_seed(config.seed)
    make = getattr(importlib.import_module(f"stock.{module}"), function)
    trainer = make(config.model.name, read_rows(Path(config.data.train)), arguments)
    trainer.add_callback(timer)
    trainer.train()
    trainer.save_model(str(folder))
    return folder


def read_rows(path: Path) -> list[dict[str, Any]]:
    if path.is_dir():
        return [{"image": str(file), "label": file.parent.name} for file in sorted(path.glob("*/*"))]
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file]
        sentences: list[list[list[str]]] = [[]]
        for cells in map(str.split, file):
            (sentences[-1] if len(cells) > 1 else sentences).append(cells if len(cells) > 1 else [])
    return [
        {"tokens": [line[0] for line in lines], "tags": [line[-1] for line in lines]} for lines in sentences if lines
    ]


if __name__ == "__main__":
    main()
