"""Split BANKING77's train.csv into 10 examples of each intent to train on, and 2 others to tune on.

python examples/banking77/few_shot.py banking77/train.csv few_shot/
"""

import csv
import json
import random
import sys
from collections import defaultdict
from pathlib import Path

source, folder = map(Path, sys.argv[1:])
by_intent = defaultdict(list)
with source.open(newline="", encoding="utf-8") as file:
    for row in csv.DictReader(file):
        by_intent[row["category"]].append(row)

rng = random.Random(0)
samples = [rng.sample(rows, 12) for rows in by_intent.values()]
folder.mkdir(parents=True, exist_ok=True)
for name, part in {"train": slice(10), "dev": slice(10, 12)}.items():
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for rows in samples for row in rows[part]))
