"""Write one-step word problems to train.jsonl, dev.jsonl and test.jsonl. No sum is in two of the files.

python examples/arithmetic/make_rows.py arithmetic/
"""

import json
import operator
import random
import sys
from itertools import product
from pathlib import Path

NAMES = ["Ann", "Omar", "Mei", "Luis", "Ada", "Tom", "Nina", "Raj"]
THINGS = ["apples", "coins", "books", "stamps", "pens", "shells", "cards", "eggs"]
STORIES = {
    operator.add: [
        "{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?",
        "There are {a} {things} in one box and {b} in another. How many are there in all?",
    ],
    operator.sub: [
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "{name} needs {a} {things} and has {b}. How many more does {name} need?",
    ],
}

folder, rng = Path(sys.argv[1]), random.Random(0)
sums = [(sign, a, b) for sign, a, b in product(STORIES, range(2, 60), range(2, 20)) if a > b]
rng.shuffle(sums)
rows = []
for sign, a, b in sums:
    story = rng.choice(STORIES[sign]).format(name=rng.choice(NAMES), things=rng.choice(THINGS), a=a, b=b)
    rows.append({"question": story, "answer": str(sign(a, b))})
folder.mkdir(parents=True, exist_ok=True)
for name, part in {"test": rows[:200], "dev": rows[200:300], "train": rows[300:]}.items():
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
