"""Time hftrain beside TRL's SFTTrainer and a plain Trainer, on the same examples in the same steps.

    python benchmarks/speed.py math.jsonl intents.jsonl --text-from math.jsonl

Each run is a fresh process. A peer is written NAME:MICRO_BATCH[:sorted][:padding-free]. Unless --peers names them, all
the variants below are tried on the first workload, and each peer's fastest runs on the others.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from hftrain.batching.savings import CPU_TOKEN_BUDGET
from hftrain.config.compose import load_config
from hftrain.data.prepare import prepare_data
from hftrain.data.tokenizer import load_tokenizer
from hftrain.packed.layouts import count_targets, to_items
from hftrain.packed.packing import Limits, computed_tokens, pack

CPU_VARIANTS = [
    "trainer:1",
    "trainer:2:sorted",
    "trainer:2:padding-free",
    "trl:1",
    "trl:4:sorted",
    "trl:2:padding-free",
]
GPU_VARIANTS = [f"{name}:{how}" for name in ("trainer", "trl") for how in ("1", "4:sorted", "16", "16:padding-free")]
ON_GPU = torch.cuda.is_available()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", type=Path, help="files of chats, one workload each")
    parser.add_argument("--text-from", type=Path, help="also cut this file's text into full-length documents")
    parser.add_argument("--text-length", type=int, default=512)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tuning", nargs="+", choices=["lora", "full"], default=["lora", "full"])
    parser.add_argument("--peers", nargs="*", help="skip the search and run these")
    parser.add_argument("--llamafactory", metavar="PYTHON", help="the Python of an environment that has it")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=12 if ON_GPU else 2, help="the first is not timed")
    parser.add_argument("--rounds", type=int, default=1, help="how often the contenders take turns")
    parser.add_argument("--search-each", action="store_true", default=ON_GPU, help="try all variants on each workload")
    parser.add_argument("--estimate", action="store_true", help="also report dry_run's estimate of the memory")
    parser.add_argument("--out", type=Path, help="append each result to this JSONL file")
    options = parser.parse_args()

    rate = matrix_product_rate()
    print(f"Matrix products: {rate / 1e9:.0f} GFLOP/s with {torch.get_num_threads()} threads\n")
    print("| Workload | Tuning | Contender | Step (s) | x hftrain | Peak (GB) | Start-up (s) | First loss | Rate |")
    print("|---|---|---|---|---|---|---|---|---|")
    peers = options.peers
    with tempfile.TemporaryDirectory() as scratch:
        workloads = list(options.data)
        if options.text_from:
            workloads.append(full_length_text(options, Path(scratch, "text.jsonl")))
        for tuning in options.tuning:
            for data in workloads:
                results = compare(options, data, tuning, peers, rate, Path(scratch))
                if peers is None and not options.search_each:
                    by_speed = sorted(results, key=lambda result: -result["step"])
                    fastest = {result["contender"].split(":")[0]: result["contender"] for result in by_speed}
                    # The memory target is set by micro-batch 1, whatever is fastest.
                    peers = sorted({"trainer:1", *fastest.values()} - {"hftrain"})


def compare(
    options: argparse.Namespace, data: Path, tuning: str, peers: list[str] | None, rate: float, scratch: Path
) -> list[dict[str, Any]]:
    config = load_config([f"model.name={options.model}", f"data.train={data}"])
    train = prepare_data(config, load_tokenizer(config.model, config.tokenizer, needs_template=True), None).train
    examples = [train[index % len(train)] for index in range(options.batch * options.steps)]
    (scratch / "examples.json").write_text(json.dumps(examples))
    job = {"model": options.model, "data": str(data), "tuning": tuning, "batch": options.batch, "steps": options.steps}
    job |= {"examples": str(scratch / "examples.json"), "learning_rate": 2e-4 if tuning == "lora" else 2e-5}
    if peers is None:
        peers = [*(GPU_VARIANTS if ON_GPU else CPU_VARIANTS), *(["llamafactory:1"] if options.llamafactory else [])]
    needed = needed_operations(options, examples[options.batch :], tuning)
    results: list[dict[str, Any]] = []
    for contender in ["hftrain", *peers] * options.rounds:
        python = options.llamafactory if contender.startswith("llamafactory") else sys.executable
        result = {"workload": data.stem, "tuning": tuning, "batch": options.batch, "contender": contender}
        model = float32_copy(options.model, scratch) if python != sys.executable and not ON_GPU else options.model
        if not (measured := run(python, job | {"contender": contender, "model": model})):
            continue  # A large micro-batch may not fit.
        result |= measured
        result["share_of_rate"] = needed / result["step"] / rate
        if contender == "hftrain" and options.estimate and not results:
            result["estimated_bytes"] = run(python, job | {"contender": "estimate"})["memory_bytes"]
        results.append(result)
        ours = next(earlier for earlier in reversed(results) if earlier["contender"] == "hftrain")
        ratio = result["step"] / ours["step"]
        differs = " (differs)" if abs(result["losses"][0] - ours["losses"][0]) > 1e-4 else ""
        estimate = f" (estimate {result['estimated_bytes'] / 1e9:.2f})" if "estimated_bytes" in result else ""
        print(
            f"| {data.stem} | {tuning} | {contender} | {result['step']:.2f} | {ratio:.2f} "
            f"| {result['peak_bytes'] / 1e9:.2f}{estimate} | {result['start_up']:.0f} "
            f"| {result['losses'][0]:.6f}{differs} | {result['share_of_rate']:.0%} |",
            flush=True,
        )
        if options.out:
            with options.out.open("a") as file:
                file.write(json.dumps(result) + "\n")
    return results


def run(python: str, job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        job = job | {"scratch": scratch, "result": str(result)}
        script = Path(__file__).with_name("speed_contenders.py")
        done = subprocess.run([python, script, json.dumps(job)], capture_output=True, text=True)
        if result.is_file():
            return json.loads(result.read_text())
        print(f"{job['contender']} failed:\n{done.stderr[-2000:]}", file=sys.stderr)
        return {} if job["contender"] not in ("hftrain", "estimate") else sys.exit(1)


def float32_copy(name: str, scratch: Path) -> str:
    """LLaMA-Factory keeps a model's saved type, and bf16 is very slow on a CPU that lacks it."""
    transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).save_pretrained(scratch / "float32")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(scratch / "float32")
    return str(scratch / "float32")


def full_length_text(options: argparse.Namespace, path: Path) -> Path:
    """Documents of equal length that start at unrelated places, so there is nothing to share, skip or pad."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    needed = options.batch * options.steps * options.text_length
    ids = tokenizer(options.text_from.read_text(), verbose=False)["input_ids"]
    if len(ids) < needed:
        sys.exit(f"{options.text_from} has {len(ids)} tokens, and the text workload needs {needed}.")
    pieces = [ids[start : start + options.text_length] for start in range(0, needed, options.text_length)]
    path.write_text("".join(json.dumps({"input_ids": piece}) + "\n" for piece in pieces))
    return path


def needed_operations(options: argparse.Namespace, examples: list[dict[str, Any]], tuning: str) -> float:
    """Per step, the weight products that the loss needs: on shared tokens once, and the head where supervised."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(options.model))
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
    per_weight = 4 if tuning == "lora" else 6
    per_token = per_weight * sum(layer.weight.numel() for layer in layers)
    per_token += 6 * 16 * sum(sum(layer.weight.shape) for layer in layers) if tuning == "lora" else 0
    steps = [examples[start : start + options.batch] for start in range(0, len(examples), options.batch)]
    tokens = sum(computed_tokens(pack(to_items(step), Limits(CPU_TOKEN_BUDGET))) for step in steps)
    head = per_weight * model.get_output_embeddings().weight.numel() * count_targets(examples)
    return (tokens * per_token + head) / len(steps)


def matrix_product_rate() -> float:
    """The best rate on a product of a layer's size."""
    shape, settings = (8192, 4096, 4096), {"device": "cuda", "dtype": torch.bfloat16}
    if not ON_GPU:
        shape, settings = (512, 576, 1536), {}
    left, right = torch.randn(shape[:2], **settings), torch.randn(shape[1:], **settings)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        for _ in range(20):
            product = left @ right
        product[0, 0].item()
        seconds.append((time.perf_counter() - started) / 20)
    return 2 * shape[0] * shape[1] * shape[2] / min(seconds)


if __name__ == "__main__":
    main()
