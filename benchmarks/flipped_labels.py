"""How many of the rows that a run lists as mislabelled are so, in BANKING77 rows of which some are given another label.

python benchmarks/flipped_labels.py banking77/train.csv runs/flipped
"""

import argparse
import csv
import json
import random
from pathlib import Path

import hftrain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("messages", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--share", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with options.messages.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    rng = random.Random(options.seed)
    rng.shuffle(rows)
    rows = rows[: options.rows]
    labels = sorted({row["category"] for row in rows})
    flipped = sorted(rng.sample(range(len(rows)), round(options.share * len(rows))))
    for at in flipped:
        rows[at]["category"] = rng.choice([label for label in labels if label != rows[at]["category"]])
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    data = {"train": str(options.out / "rows.jsonl"), "columns": {"label": "category"}}
    settings = {"method": "classify", "model.name": "sentence-transformers/all-MiniLM-L6-v2", "data": data}
    run = hftrain.train(settings | {"args.num_train_epochs": 3, "output_dir": str(options.out / "run")}).output_dir
    suspects = json.loads((run / "review.json").read_bytes())["suspects"]
    listed = {int(row["place"].rpartition("line ")[2]) - 1 for row in suspects}
    found = len(listed.intersection(flipped))
    print(f"{len(listed)} listed, of which {found} are among the {len(flipped)} flipped")


if __name__ == "__main__":
    main()
