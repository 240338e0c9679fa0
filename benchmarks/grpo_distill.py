"""Time a whole step of `grpo` or `distill` beside TRL's trainer for it, with LoRA in float32.

    python benchmarks/grpo_distill.py grpo math.jsonl --new-tokens 64
    python benchmarks/grpo_distill.py distill math.jsonl --new-tokens 32

Each row has a `prompt` and a `completion`. Each contender samples its own completions for the same prompts, in a fresh
process. The first step is not timed. GRPO's reward is a checksum of the completion, so that few groups are skipped.
"""

import argparse
import contextlib
import json
import tempfile
import time
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from speed_contenders import LORA, Measure, Measured, compare_with_trl

PROMPTS = {"grpo": 4, "distill": 16}  # In a step.
GROUP = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=list(PROMPTS))
    parser.add_argument("file", type=Path)
    parser.add_argument("--new-tokens", type=int, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="that are timed")
    parser.add_argument("--contenders", nargs="+", default=["hftrain", "trl:1", "trl:2", "trl:4"], help="trl:PER_PASS")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        measure = Measure(time.time())
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(Measured):
            (train_hftrain if options.inside == "hftrain" else train_trl)(options, scratch, measure)
        return print(json.dumps(measure.result))
    compare_with_trl(options.contenders)


def checksum(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def chats(options: argparse.Namespace) -> list[dict[str, Any]]:
    with options.file.open(encoding="utf-8") as file:
        lines = islice(file, PROMPTS[options.method] * (options.steps + 1))
        return list(map(json.loads, lines))


def arguments(options: argparse.Namespace) -> dict[str, Any]:
    shared = {"max_steps": options.steps + 1, "learning_rate": 1e-5, "logging_steps": 1}
    sampling = {"num_generations": GROUP, "max_completion_length": options.new_tokens}
    return shared | sampling if options.method == "grpo" else shared


def train_hftrain(options: argparse.Namespace, scratch: str, measure: Measure) -> None:
    import hftrain

    own = {
        "grpo": {"rewards.checksum._target_": "grpo_distill.checksum"},
        "distill": {
            "teacher": options.teacher,
            "answers": "student",
            "max_new_tokens": options.new_tokens,
            "divergence": "reverse_kl",
        },
    }
    settings = {"method": options.method, "model.name": options.model, "peft": "lora", "data.shuffle": False}
    settings |= {
        "train_batch_size": PROMPTS[options.method],
        "output_dir": f"{scratch}/run",
        "args": arguments(options),
    }
    settings |= {f"trainer.{name}": value for name, value in own[options.method].items()}
    hftrain.train(settings, train_data=chats(options), callbacks=[measure])


def train_trl(options: argparse.Namespace, scratch: str, measure: Measure) -> None:
    import datasets
    import peft
    import trl

    at_once, is_grpo = int(options.inside.partition(":")[2]), options.method == "grpo"
    settings = arguments(options) | {
        "output_dir": scratch,
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": PROMPTS[options.method] * (GROUP if is_grpo else 1) // at_once,
        "max_completion_length": options.new_tokens,
        "shuffle_dataset": False,
        "activation_checkpointing": False,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    load = transformers.AutoModelForCausalLM.from_pretrained
    common = {
        "model": load(options.model, dtype=torch.float32),
        "train_dataset": datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in chats(options)]),
        "peft_config": peft.LoraConfig(task_type="CAUSAL_LM", **LORA),
        "callbacks": [measure],
    }
    if is_grpo:
        trl.GRPOTrainer(args=trl.GRPOConfig(**settings), reward_funcs=checksum, **common).train()
    else:
        teacher, reverse_kl = load(options.teacher, dtype=torch.float32), trl.DistillationConfig(beta=1.0, **settings)
        trl.DistillationTrainer(args=reverse_kl, teacher_model=teacher, **common).train()


if __name__ == "__main__":
    main()
