"""Train every causal model family in transformers as a tiny random model, and compare it with the plain model.

    python scripts/model_families.py                 # all of them
    python scripts/model_families.py llama mamba     # some, with the traceback of a failure

Each family gets one step of full tuning and one of default LoRA, through `hftrain.train`. The step's loss and gradient
norm must be those of the plain model on each example alone. final/, loaded by transformers, must give the held-out
loss that hftrain logged, and an adapter must merge. A crash or another number is a failure, and the exit code is 1.
"""

import argparse
import contextlib
import gc
import importlib
import json
import math
import multiprocessing
import os
import random
import re
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hftrain.console import set_up_output

if __name__ == "__main__":  # The libraries read these when they are imported.
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    set_up_output()

import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hftrain.run
from hftrain.config.compose import load_config
from hftrain.models.load import check_model_fits
from hftrain.publish.exporter import export_model
from hftrain.runs.folder import read_metrics
from tests import families, reference, tiny

PATIENCE_SECONDS = 600


@dataclass
class Outcome:
    family: str
    status: str
    """packed, padded, refused, FAILED, or untried if transformers itself cannot build or run the tiny model."""
    reason: str = ""
    left_out: str = ""
    """By default LoRA."""


def examples() -> list[dict[str, list[int]]]:
    """Shorter and longer than every window, with a shared prefix that spans several rows of 64 tokens."""
    tokens = iter(random.Random(0).sample(range(3, 300), 200))  # Equal tokens would tie in a sparse attention's top-k.
    prefix = list(islice(tokens, 20))
    shapes = [(20, 9), (20, 30), (20, 25), (20, 21), (5, 4), (0, 7)]
    rows = [prefix[:shared] + list(islice(tokens, own)) for shared, own in shapes]
    return [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in rows]


def try_family(family: str, folder: Path) -> Outcome:
    base, unbuilt = folder / "base", ""
    tiny.make_tokenizer().save_pretrained(base)
    try:
        families.tiny_config(family).save_pretrained(base)
        families.make_family(family).save_pretrained(base)
        plain_step(transformers.AutoModelForCausalLM.from_pretrained(base))
    except Exception as error:
        unbuilt = first_line(error)
    tiny.write_jsonl(folder / "rows.jsonl", examples())
    try:
        if unbuilt and (base / "config.json").is_file():  # hftrain may still refuse it by its config.
            config = load_config(overrides(folder, "none"))
            check_model_fits(config.method, config.model)
        if unbuilt:
            return Outcome(family, "untried", unbuilt)
        full, lora = train_and_compare(folder, "none"), train_and_compare(folder, "lora")
    except hftrain.UserError as error:
        if (folder / "lora").exists() or (folder / "none" / "final").exists():
            raise
        return Outcome(family, "refused", str(error).replace(str(base), "MODEL"))
    reason = said(full, "using padded batches: ") or said(lora, "using padded batches: ")
    left_out = re.findall(r"leaves out (.*?)(?:\. To adapt.*)?$", lora, re.MULTILINE)
    return Outcome(family, "padded" if reason else "packed", reason, "; ".join(left_out))


def overrides(folder: Path, tuning: str) -> list[str]:
    data = [f"data.{split}={folder / 'rows.jsonl'}" for split in ("train", "eval")]
    step = [
        f"train_batch_size={len(examples())}",
        "packing.token_budget=64",
        "args.max_steps=1",
        "args.logging_steps=1",
    ]
    rate = ["args.learning_rate=1e-2", "args.warmup_steps=0", "args.use_cpu=true"]
    return [f"model.name={folder / 'base'}", f"peft={tuning}", f"output_dir={folder / tuning}", *data, *step, *rate]


def train_and_compare(folder: Path, tuning: str) -> str:
    """Returns the run's log."""
    run = hftrain.train(overrides(folder, tuning)).output_dir
    logged = {name: value for row in read_metrics(run) for name, value in row.items()}
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    if tuning == "lora":
        plain = peft.PeftModel.from_pretrained(plain, run / "final", is_trainable=True)
        compare("lora: PEFT's loss of final/", held_out_loss(plain), logged["eval_loss"])
        if plain.config.model_type == "reformer":
            plain.enable_input_require_grads()  # Its reversible layers have no backward pass otherwise.
        for name, weight in plain.named_parameters():
            if "lora_B" in name:  # The only weights that a first step changes.
                weight.data.zero_()
        export_model(run / "final", folder / "merged", load_config([str(run / "config.yaml")]), run, merge=True)
    loss, norm = plain_step(plain)
    compare(f"{tuning}: the loss", logged["loss"], loss)
    compare(f"{tuning}: the gradient norm", logged["grad_norm"], norm, 1e-3)
    for served in [run / "final", *folder.glob("merged")]:
        model = transformers.AutoModelForCausalLM.from_pretrained(served)
        compare(f"{tuning}: transformers' loss of {served.name}/", held_out_loss(model), logged["eval_loss"])
    return (run / "train.log").read_text()


def plain_loss(model: Any) -> torch.Tensor:
    without_cache: Any = partial(model, use_cache=False)
    without_cache.device = model.device
    return reference.step_loss(without_cache, examples())


def plain_step(model: Any) -> tuple[float, float]:
    loss = plain_loss(model.train())
    loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return loss.item(), torch.nn.utils.get_total_norm(gradients, error_if_nonfinite=True).item()


def held_out_loss(model: Any) -> float:
    with torch.no_grad():
        return plain_loss(model.eval()).item()


def compare(subject: str, found: float, expected: float, tolerance: float = 2e-5) -> None:
    if not math.isclose(found, expected, rel_tol=tolerance):
        raise AssertionError(f"{subject} is {found:.6f}, not {expected:.6f}")


def said(log: str, opening: str) -> str:
    return log.partition(opening)[2].partition("\n")[0]


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _in_child(family: str, folder: Path, answer: Connection, verbose: bool) -> None:
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    errors = os.fdopen(os.dup(2), "w")
    with (folder / "output").open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    try:
        answer.send(try_family(family, folder))
    except Exception as error:
        if verbose:
            print(traceback.format_exc(), file=errors, flush=True)
        answer.send(Outcome(family, "FAILED", first_line(error)))


def outcomes(names: list[str], verbose: bool) -> Iterator[Outcome]:
    """Each family gets a fork, which has the libraries already, and takes its memory and any crash with it."""
    context = multiprocessing.get_context("fork")
    for optional in ("deepspeed", "bitsandbytes"):  # Where they are installed, each run would take seconds over them.
        with contextlib.suppress(ImportError):
            importlib.import_module(optional)
    gc.freeze()
    for family in names:
        with tempfile.TemporaryDirectory(prefix="hftrain-family-") as folder:
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_in_child, args=(family, Path(folder), sender, verbose))
            child.start()
            child.join(PATIENCE_SECONDS)
            child.kill()
            child.join()
            yield receiver.recv() if receiver.poll() else Outcome(family, "FAILED", f"exit code {child.exitcode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a model_type; by default, all")
    parser.add_argument("--json", action="store_true", help="one object for each family")
    options = parser.parse_args()
    if unknown := set(options.families) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        parser.error(f"transformers has no causal family {', '.join(sorted(unknown))}")
    counts: Counter[str] = Counter()
    for outcome in outcomes(options.families or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), bool(options.families)):
        counts[outcome.status] += 1
        note = f" [LoRA leaves out {outcome.left_out}]" if outcome.left_out else ""
        line = f"{outcome.family:26}{outcome.status:9}{outcome.reason}{note}"
        print(json.dumps(asdict(outcome)) if options.json else line.rstrip(), flush=True)
    summary = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(f"transformers {transformers.__version__}, peft {peft.__version__}: {summary}", file=sys.stderr)
    sys.exit(1 if counts["FAILED"] else 0)


if __name__ == "__main__":
    main()
