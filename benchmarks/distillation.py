"""Distil SmolLM2-360M-Instruct into the 135M, beside `sft` on the same rows: problems with the teacher's own answers.

    python benchmarks/distillation.py arithmetic/ runs/distillation

The first folder is what examples/arithmetic/make_rows.py writes.
"""

import json
import sys
from pathlib import Path
from statistics import fmean

import hftrain
from hftrain.evaluation.scores import final_number

TEACHER, STUDENT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
ASKING = {"data.system": "Answer in one short sentence.", "evaluation.max_new_tokens": 64}
METHODS = {"sft": {"method": "sft"}, "distill": {"method": "distill", "trainer.teacher": TEACHER}}
TRAINING = {"model.name": STUDENT, "peft": "lora", "train_batch_size": 8, "args.num_train_epochs": 1}
TRAINING_ROWS = 320

Rows = list[dict[str, str]]


def answered(model: str, problems: Rows) -> Rows:
    rows = hftrain.predict(model, [{"prompt": row["question"]} for row in problems], ASKING)
    return [{"prompt": row["prompt"], "completion": row["prediction"]} for row in rows]


def share_right(answers: Rows, problems: Rows) -> float:
    return fmean(final_number(own["completion"], row["answer"]) for own, row in zip(answers, problems, strict=True))


def main(folder: Path, out: Path) -> None:
    train, test = (
        list(map(json.loads, (folder / f"{part}.jsonl").read_text().splitlines())) for part in ("train", "test")
    )
    taught, held_out = answered(TEACHER, train[:TRAINING_ROWS]), answered(TEACHER, test)
    print(f"teacher  right {share_right(held_out, test):.3f}", flush=True)
    models = {"student": STUDENT}
    for name, method in METHODS.items():
        settings = TRAINING | ASKING | method | {"auto_settings": False, "output_dir": str(out / name)}
        models[name] = str(hftrain.train(settings, train_data=taught).model_dir)
    for name, model in models.items():
        judged = ASKING | METHODS["distill"] | {"evaluation.samples": 0}
        scores = hftrain.evaluate(model, judged, eval_data=held_out, base=False)
        right = share_right(answered(model, test), test)
        print(f"{name:8} right {right:.3f}, KL {scores['eval_kl']:.4f}, loss {scores['eval_loss']:.4f}", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
