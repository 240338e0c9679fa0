"""Time what checksums add to the save of a real checkpoint.

    python benchmarks/checksums.py --folder /a/disk/like/yours

The model is fully fine-tuned and saved at every step. The saves take turns with and without checksums, and each is
timed from Trainer's first write until the manifest is on the disk.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hftrain
from hftrain.console import set_up_output
from hftrain.runs import checkpoints, checksums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--folder", help="where to save; by default, the system's temporary folder")
    options = parser.parse_args()
    set_up_output()
    from transformers import Trainer

    save, write_manifest = Trainer._save_checkpoint, checkpoints.write_manifest
    began: list[float] = []
    saves: dict[bool, list[float]] = {True: [], False: []}
    manifests: dict[bool, list[float]] = {True: [], False: []}

    def timed_save(*args: Any) -> None:
        began.append(time.perf_counter())
        save(*args)

    def timed_manifest(checkpoint: Path, manifest: dict[str, Any]) -> None:
        checked, written = manifest["step"] % 2 == 0, time.perf_counter()
        with contextlib.nullcontext() if checked else patch.object(checksums, "of_file", lambda path: ""):
            write_manifest(checkpoint, manifest)
        saves[checked].append(time.perf_counter() - began[-1])
        manifests[checked].append(time.perf_counter() - written)

    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        data = Path(work, "rows.jsonl")
        data.write_text(json.dumps({"prompt": "Say yes.", "completion": "Yes."}) + "\n")
        words = [f"model.name={options.model}", f"data.train={data}", f"output_dir={work}/run", "train_batch_size=1"]
        words += [f"args.max_steps={2 * options.rounds}", "args.save_steps=1", "args.save_total_limit=1"]
        with (
            patch.object(Trainer, "_save_checkpoint", timed_save),
            patch.object(checkpoints, "write_manifest", timed_manifest),
        ):
            last = hftrain.train([*words, "save_final_model=false"]).output_dir / f"checkpoint-{2 * options.rounds}"
        size, started = sum(checkpoints.read_manifest(last)["files"].values()), time.perf_counter()
        assert not checkpoints.why_broken(last)
        print(
            f"A checkpoint of {size / 1e9:.2f} GB is checked in {time.perf_counter() - started:.2f} s, from the cache."
        )
    for checked, label in ((False, "without"), (True, "with")):
        whole, syncing = statistics.median(saves[checked]), statistics.median(manifests[checked])
        print(f"Median save {label} checksums: {whole:.2f} s, of which {syncing:.2f} s to sync and write the manifest.")
    # The writes before the manifest are the same either way, so their noise is left out of the difference.
    added = statistics.median(manifests[True]) - statistics.median(manifests[False])
    print(f"Checksums add {added:.2f} s, or {added / statistics.median(saves[False]):.1%} of a save.")


if __name__ == "__main__":
    main()
