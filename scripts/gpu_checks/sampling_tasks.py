"""`distill` and `grpo` on tiny models, in 16 bits."""

import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from speed_contenders import ON_GPU

import hftrain
from gpu_checks.lab import Lab, Settings
from gpu_checks.outcome import Outcome, Skipped
from gpu_checks.text_tasks import BATCH, STEPS, compare


def save_llama(folder: Path, **sizes: float) -> list[dict[str, Any]]:
    """Returns its rows."""
    from tests import tiny

    tiny.save_model(folder, **sizes)
    return tiny.chat_rows(BATCH * STEPS)


def save_teacher(folder: Path) -> None:
    save_llama(folder, num_hidden_layers=3, initializer_range=0.2)


def check_distill(lab: Lab) -> Outcome:
    rows = lab.run(save_llama, lab.folder / "student")
    lab.run(save_teacher, lab.folder / "teacher")
    task = {"method": "distill", "trainer.teacher": str(lab.folder / "teacher"), "trainer.label_weight": 0.5}
    return compare(lab, task, lab.folder / "student", rows)


def token_sum(completion_ids: list[list[int]]) -> list[float]:
    return [float(sum(ids)) for ids in completion_ids]


def train_grpo(settings: Settings, rows: list[dict[str, Any]]) -> tuple[list[float], str]:
    """Each step's gradient norm, and the log."""
    run = hftrain.train(settings | {"trainer.rewards.sum._target_": token_sum}, train_data=rows).output_dir
    logged = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row["grad_norm"] or math.nan for row in logged if "loss" in row], (run / "train.log").read_text()


def check_grpo(lab: Lab) -> Outcome:
    """Another precision would sample other completions, so there is no reference."""
    if not find_spec("trl"):
        raise Skipped("the trl extra is not installed")
    rows = lab.run(save_llama, lab.folder / "policy")
    half = "bf16" if lab.machine["bf16_gpu"] or not ON_GPU else "fp16"
    args = {half: True, "max_steps": STEPS, "logging_steps": 1, "max_completion_length": 8, "beta": 0.1}
    settings = {"method": "grpo", "model.name": str(lab.folder / "policy"), "peft": "lora", "train_batch_size": 2}
    norms, log = lab.run(train_grpo, settings | {"args": args, "output_dir": str(lab.folder / "grpo")}, rows)
    outcome = Outcome(f"gradient norms {', '.join(f'{norm:.3g}' for norm in norms)}", {"grad_norm": norms})
    outcome.expect(len(norms) == STEPS and all(0 < norm < math.inf for norm in norms), "A gradient is of no use.")
    outcome.expect("using TRL's" not in log, "It took TRL's path.")
    return outcome


CHECKS = {"tasks/distill": check_distill, "tasks/grpo": check_grpo}
