"""Callbacks and hooks that the tests name in their configs, and small readers."""

import errno
import os
import signal
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback

from hftrain.runs import checkpoints
from hftrain.runs.folder import read_metrics


def at(step, do):
    """Overrides that make `do` happen in that step."""
    return ["callbacks.at._target_=tests.runs.helpers.At", f"callbacks.at.step={step}", f"callbacks.at.do={do}"]


class At(TrainerCallback):
    def __init__(self, step, do):
        self.step, self.do = step, do

    def on_step_end(self, args, state, control, model, **kwargs):
        if self.do == "dawdle" and state.global_step >= self.step:
            time.sleep(0.1)
        if state.global_step != self.step or args.process_index != args.world_size - 1:
            return
        if self.do.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.do))
        elif self.do == "stop_file":
            Path(args.output_dir, "STOP").touch()
        elif self.do == "nan_weights":
            next(parameter for parameter in model.parameters() if parameter.requires_grad).data.fill_(torch.nan)
        elif self.do == "flip_previous":
            flip(Path(args.output_dir, f"checkpoint-{self.step - 1}", "model.safetensors"))
        elif self.do == "crash":
            raise RuntimeError("the machine caught fire")

    def on_evaluate(self, args, state, control, **kwargs):
        if self.do == "signal_in_evaluation" and state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_save(self, args, state, control, **kwargs):
        if self.do == "full_disk" and state.global_step == self.step:
            raise OSError(errno.ENOSPC, "No space left on device")


class Score(TrainerCallback):
    """Gives each evaluation a known eval_score."""

    def __init__(self, scores):
        self.scores = scores

    def on_log(self, args, state, control, logs, **kwargs):
        if "eval_loss" in logs:
            logs["eval_score"] = self.scores[state.global_step - 1]


def scored(scores):
    """Overrides that export the step with the highest of these scores."""
    return [
        *("callbacks.score._target_=tests.runs.helpers.Score", f"callbacks.score.scores={scores}"),
        *("args.eval_steps=1", "args.metric_for_best_model=score", "args.load_best_model_at_end=true"),
    ]


def flip(path, bit=None):
    """Flip one bit of a file, by default in its middle."""
    content = bytearray(path.read_bytes())
    place, within = divmod(4 * len(content) if bit is None else bit, 8)
    content[place] ^= 1 << within
    path.write_bytes(content)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x).squeeze(-1) - labels).square().mean()}


def plain_trainer(args):
    torch.manual_seed(0)
    rows = [{"x": x, "labels": x.sum()} for x in torch.randn(11, 3)]
    return Trainer(Regression(), args, train_dataset=rows, eval_dataset=rows[:3])


def note(path, text="called", fail_unless=None, send=None):
    if fail_unless and not Path(fail_unless).exists():
        raise RuntimeError("not yet")
    if send:
        os.kill(os.getpid(), getattr(signal, send))
    with open(path, "a") as file:
        file.write(f"{text}\n")


def hook(name, **options):
    return [f"hooks.{name}._target_=tests.runs.helpers.note", *(f"hooks.{name}.{k}={v}" for k, v in options.items())]


def weights(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return load_file(path)


def same_weights(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def curve(folder, names=("loss", "eval_loss", "learning_rate")):
    return [(row["step"], *(row.get(name) for name in names)) for row in read_metrics(folder)]


def saved_steps(folder):
    return [checkpoints.step_of(path) for path in checkpoints.list_checkpoints(folder)]


def snapshot(folder):
    """Every file but the log and the lock."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name not in ("train.log", ".lock")]
    return {path: path.read_bytes() for path in files}
