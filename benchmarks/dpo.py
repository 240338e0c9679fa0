"""Time method=dpo beside TRL's own DPOTrainer, on the same pairs, tokens, adapter and order.

    python benchmarks/dpo.py gsm8k/model_solutions.jsonl

The file is GSM8K's example_model_solutions.jsonl. A pair is a question's right answer and a model's wrong one.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import trl

from hftrain.build import build_trainer, plan_job
from hftrain.config.compose import load_config


def read_pairs(path: Path) -> list[dict[str, str]]:
    pairs = []
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        attempts = [value for value in row.values() if isinstance(value, dict)]
        if wrong := [attempt["solution"] for attempt in attempts if not attempt["is_correct"]]:
            pairs.append({"prompt": row["question"], "chosen": row["ground_truth"], "rejected": wrong[0]})
    return pairs


class PlainTrl(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset  # hftrain's tokens, so that the losses can be compared.


def plain_trl(model: str, ours: Any, pairs_per_pass: int, folder: str) -> Any:
    """With hftrain's precision, and without the activation checkpointing that TRL defaults to."""
    same = ("learning_rate", "max_steps", "bf16", "use_cpu", "logging_steps", "train_sampling_strategy", "seed")
    args = trl.DPOConfig(
        folder,
        per_device_train_batch_size=pairs_per_pass,
        gradient_accumulation_steps=ours.run_config.train_batch_size // pairs_per_pass,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{name: getattr(ours.args, name) for name in same},
    )
    dtype = ours.model.get_input_embeddings().weight.dtype
    transformers.set_seed(args.seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", **ours.run_config.peft.options)
    return PlainTrl(
        base, args=args, train_dataset=ours.train_dataset, processing_class=ours.processing_class, peft_config=adapter
    )


def measure(name: str, trainer: Any) -> float:
    tokens: list[int] = []
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: tokens.append(inputs[0].numel() * torch.is_grad_enabled())
    )
    trainer.remove_callback(transformers.PrinterCallback)
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started
    losses = " ".join(f"{row['loss']:.4f}" for row in trainer.state.log_history if "loss" in row)
    print(f"{name:<28}{seconds:7.1f} s {sum(tokens):8,} tokens   losses {losses}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("solutions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4, help="pairs a step")
    parser.add_argument("--per-pass", type=int, nargs="+", default=[1, 2], help="pairs a forward pass")
    options = parser.parse_args()

    seconds: dict[str, list[float]] = {"hftrain": [], "TRL": []}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "pairs.jsonl")
        pairs = read_pairs(options.solutions)[: options.steps * options.batch]
        data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")
        words = [
            *("method=dpo", "peft=lora", f"model.name={options.model}", f"data.train={data}", "data.shuffle=false"),
            *(f"output_dir={folder}", f"train_batch_size={options.batch}", f"args.max_steps={options.steps}"),
            *("args.logging_steps=1", "args.save_strategy=no", "args.learning_rate=1e-4"),
        ]
        for size in options.per_pass:
            ours = build_trainer(plan_job(load_config([*words, f"args.per_device_train_batch_size={size}"])))
            seconds["hftrain"].append(measure(f"hftrain, {size} a pass", ours))
            seconds["TRL"].append(measure(f"TRL, {size} a pass", plain_trl(options.model, ours, size, folder)))
    print(f"Best against best: {min(seconds['TRL']) / min(seconds['hftrain']):.2f}x")


if __name__ == "__main__":
    main()
