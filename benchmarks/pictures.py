"""Time a step on a vision-language model beside TRL's, with four questions about each picture.

    python benchmarks/pictures.py FOLDER            # a folder of pictures for each class
    python benchmarks/pictures.py FOLDER --exact    # instead, compare the gradients with transformers' own

Both train LoRA on every linear layer outside the vision tower, on the same rows in the same order, each in a fresh
process. The first step is not timed.
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from speed_contenders import LORA, Measure, Measured, compare_with_trl

QUESTIONS = {
    "Which juice is this?": "It is {name}.",
    "What brand is on the carton?": "The brand is {first}.",
    "Give this picture a file name.": "{label}.jpg",
    "What is the last word of the product's name?": "{last}",
}
Rows = list[dict[str, str]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pictures", type=int, default=4, help="in a step")
    parser.add_argument("--steps", type=int, default=3, help="that are timed")
    parser.add_argument("--tiles", action="store_true", help="let SmolVLM cut each picture into up to 17")
    parser.add_argument("--contenders", nargs="+", default=["hftrain", "trl:1", "trl:4"], help="trl:PER_PASS")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.exact:
            return compare_gradients(options, scratch)
        if options.inside:
            measure = Measure(time.time())
            with contextlib.suppress(Measured):
                (train_hftrain if options.inside == "hftrain" else train_trl)(options, scratch, measure)
            return print(json.dumps(measure.result))
    compare_with_trl(options.contenders)


def make_rows(folder: Path, count: int) -> Rows:
    files, rows = sorted(folder.absolute().glob("*/*")), []
    for file in files[:: len(files) // count][:count]:
        words = file.parent.name.split("-")
        facts = {"label": file.parent.name, "name": " ".join(words), "first": words[0], "last": words[-1]}
        rows += [
            {"image": str(file), "prompt": asked, "completion": said.format(**facts)}
            for asked, said in QUESTIONS.items()
        ]
    return rows


def as_chat(row: dict[str, str]) -> list[dict[str, Any]]:
    asked = [{"type": "image"}, {"type": "text", "text": row["prompt"]}]
    return [
        {"role": "user", "content": asked},
        {"role": "assistant", "content": [{"type": "text", "text": row["completion"]}]},
    ]


def settings(options: argparse.Namespace, scratch: str) -> dict[str, Any]:
    return {
        "model": {"name": options.model, "processor_config": {"do_image_splitting": options.tiles}},
        "data.shuffle": False,
        "train_batch_size": options.pictures * len(QUESTIONS),
        "output_dir": f"{scratch}/run",
    }


def schedule(options: argparse.Namespace) -> dict[str, Any]:
    return {"max_steps": options.steps + 1, "learning_rate": 2e-4, "warmup_steps": 1, "logging_steps": 1}


def train_hftrain(options: argparse.Namespace, scratch: str, measure: Measure) -> None:
    import hftrain

    rows = make_rows(options.folder, options.pictures * (options.steps + 1))
    own = {"peft": "lora", "args": schedule(options)}
    hftrain.train(settings(options, scratch) | own, train_data=rows, callbacks=[measure])


def train_trl(options: argparse.Namespace, scratch: str, measure: Measure) -> None:
    import datasets
    import peft
    import trl

    rows = make_rows(options.folder, options.pictures * (options.steps + 1))
    table = [{"images": [row["image"]], "prompt": as_chat(row)[:1], "completion": as_chat(row)[1:]} for row in rows]
    at_once = int(options.inside.partition(":")[2])
    arguments = trl.SFTConfig(
        scratch,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=options.pictures * len(QUESTIONS) // at_once,
        train_sampling_strategy="sequential",
        activation_checkpointing=False,
        max_length=None,
        bf16=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **schedule(options),
    )
    trl.SFTTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32),
        arguments,
        train_dataset=datasets.Dataset.from_list(table).cast_column("images", datasets.List(datasets.Image())),
        processing_class=transformers.AutoProcessor.from_pretrained(options.model, do_image_splitting=options.tiles),
        peft_config=peft.LoraConfig(**LORA, exclude_modules=r".*\.(vision_model|vision_tower|visual)\..*"),
        callbacks=[measure],
    ).train()


def compare_gradients(options: argparse.Namespace, scratch: str) -> None:
    """Of every weight, the tower's too. transformers gets each row alone, from its own processor."""
    from PIL import Image

    import hftrain

    rows, found = make_rows(options.folder, options.pictures), {}

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args: Any, model: Any, **kwargs: Any) -> None:
            found.update(
                {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
            )

        def on_log(self, *args: Any, logs: Any, **kwargs: Any) -> None:
            found["loss"] = logs["loss"]
            raise Measured

    own = {"model.vision_tuning": "trained", "args": {"max_grad_norm": 0, "logging_steps": 1, "optim": "sgd"}}
    with contextlib.suppress(Measured):
        hftrain.train(settings(options, scratch) | own, train_data=rows, callbacks=[Keep()])
    model = transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(options.model, do_image_splitting=options.tiles)
    total, count = 0.0, 0
    for row in rows:
        texts = [
            processor.apply_chat_template(as_chat(row)[:turns], add_generation_prompt=turns == 1).rstrip("\n")
            for turns in (1, 2)
        ]
        prompt, whole = (processor(text=text, images=[Image.open(row["image"])], return_tensors="pt") for text in texts)
        labels = whole["input_ids"].clone()
        labels[:, : prompt["input_ids"].shape[1]] = -100
        loss = model(**whole, labels=labels).loss * (trained := int((labels != -100).sum()))
        loss.backward()
        total, count = total + loss.item(), count + trained
    print(f"Loss: {found.pop('loss'):.6f}, and transformers' {total / count:.6f}")
    expected = {name: weight.grad / count for name, weight in model.named_parameters() if weight.grad is not None}
    assert expected.keys() == found.keys()
    error, size = (
        sum(float(each.square().sum()) for each in part)
        for part in ((found[name] - expected[name] for name in found), expected.values())
    )
    print(f"The gradients of {len(found)} weights differ by {(error / size) ** 0.5:.1e} of their norm.")


if __name__ == "__main__":
    main()
