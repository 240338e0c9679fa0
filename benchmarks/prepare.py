"""Time the preparation of generated chats, beside TRL's SFTTrainer on the same file.

    python benchmarks/prepare.py

Each measurement is a process of its own with an empty cache. The time runs from the file to the tokenized data set,
after imports and loading the tokenizer. "Own memory" is the peak of the process's anonymous memory, which leaves out
the Arrow files that the kernel maps and can drop. Linux only.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

WORDS = """the card payment was declined when I tried to pay at shop and now my account shows a pending transfer of
twenty euros please explain how long refund will take because balance is wrong after exchange rate changed""".split()  # noqa: SIM905


def write_rows(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question, answer = (" ".join(rng.choices(WORDS, k=rng.randint(5, 45))) for _ in range(2))
            prompt = [{"role": "user", "content": f"Case {number}: {question}?"}]
            file.write(json.dumps({"prompt": prompt, "completion": [{"role": "assistant", "content": answer}]}) + "\n")


def with_hftrain(model: str, path: str) -> Callable[[], object]:
    import datasets  # noqa: F401

    import hftrain.methods.sft  # noqa: F401
    from hftrain.config.compose import load_config
    from hftrain.data.prepare import prepare_data
    from hftrain.data.tokenizer import load_tokenizer

    config = load_config([f"model.name={model}", f"data.train={path}"])
    tokenizer = load_tokenizer(config.model)
    return lambda: prepare_data(config, tokenizer, 1024).train


def with_trl(model: str, path: str) -> Callable[[], object]:
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    # SFTTrainer prepares the data as it is built, and needs a model for that. A tiny one adds nothing to the time.
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stand_in = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    args = SFTConfig(str(Path(path).parent / "trl"), use_cpu=True, bf16=False, max_length=1024, report_to="none")

    def prepare() -> object:
        rows = datasets.load_dataset("json", data_files=path, split="train")
        return SFTTrainer(stand_in, args, train_dataset=rows, processing_class=tokenizer).train_dataset

    return prepare


def worker(tool: str, model: str, path: str) -> None:
    from hftrain.console import set_up_output

    set_up_output()
    prepare = {"hftrain": with_hftrain, "trl": with_trl}[tool](model, path)
    start = time.perf_counter()
    examples = prepare()
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "ids": examples[:200]["input_ids"], "examples": len(examples)}))  # type: ignore


def measure(tool: str, model: str, path: Path) -> dict:
    with tempfile.TemporaryDirectory(dir=path.parent) as cache, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, __file__, "--model", model, "--worker", tool, str(path)]
        process = subprocess.Popen(command, stdout=output, env=os.environ | {"HF_DATASETS_CACHE": cache})
        peak = 0
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]) * 1024)
            time.sleep(0.05)
        if process.returncode:
            sys.exit(f"{tool} failed.")
        output.seek(0)
        return json.loads(output.read().splitlines()[-1]) | {"memory": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--trl-up-to", type=int, default=100_000, metavar="ROWS", help="skip TRL on larger files")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return worker(options.worker[0], options.model, options.worker[1])

    print("| Tool | Rows | Seconds | Rows a second | Own memory (GB) |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="hftrain-prepare-") as folder:
        for count in options.rows:
            write_rows(path := Path(folder, "rows.jsonl"), count)
            results = []
            for tool in ["hftrain", "trl"] if count <= options.trl_up_to else ["hftrain"]:
                results.append(result := measure(tool, options.model, path))
                if result["examples"] != count or result["ids"] != results[0]["ids"]:
                    sys.exit(f"{tool} gave other examples, so the times do not compare.")
                seconds, memory = result["seconds"], result["memory"] / 1e9
                print(f"| {tool} | {count:,} | {seconds:.1f} | {count / seconds:,.0f} | {memory:.2f} |", flush=True)


if __name__ == "__main__":
    main()
