"""Draw the results that `speed.py --out` wrote: each workload's fastest peer, relative to hftrain.

python benchmarks/speed_chart.py results.jsonl docs/performance.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

results = [row for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()) if row["batch"] == 16]
groups = list(dict.fromkeys((row["workload"], row["tuning"]) for row in results))
figure, panels = plt.subplots(1, 2, figsize=(10, 1.2 + 0.5 * len(groups)), sharey=True, layout="constrained")
for panel, key, unit, title in zip(
    panels, ("step", "peak_bytes"), (1, 1e9), ("Seconds a step", "Peak memory (GB)"), strict=True
):
    for offset, ours, label, colour in ((-0.2, True, "hftrain", "#1f6fb2"), (0.2, False, "best peer", "#b0b0b0")):
        rows = [row for row in results if (row["contender"] == "hftrain") == ours]
        values = [min(row[key] for row in rows if (row["workload"], row["tuning"]) == group) / unit for group in groups]
        bars = panel.barh([at + offset for at in range(len(groups))], values, 0.4, label=label, color=colour)
        panel.bar_label(bars, fmt="%.1f", padding=3)
    panel.set_title(title)
    panel.margins(x=0.12)
    panel.spines[["top", "right"]].set_visible(False)
panels[0].set_yticks(range(len(groups)), [f"{workload}, {tuning}" for workload, tuning in groups])
panels[0].invert_yaxis()
panels[0].legend(frameon=False, loc="upper right")
figure.savefig(sys.argv[2], dpi=100)
