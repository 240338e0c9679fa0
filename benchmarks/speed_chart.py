"""Sum up what `speed.py --out` wrote, as a table and a chart.

    python benchmarks/speed_chart.py results.jsonl docs/performance.png

A machine's speed drifts, so a peer is compared only with the hftrain run of its own round.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt

Pair = tuple[dict, dict]


def means(pairs: list[Pair], key: str, unit: float = 1) -> tuple[float, float]:
    """hftrain's, and the peer's."""
    return fmean(ours[key] for ours, _ in pairs) / unit, fmean(peer[key] for _, peer in pairs) / unit


def speed_up(pairs: list[Pair]) -> float:
    ours, peer = means(pairs, "step")
    return peer / ours


groups: dict[str, dict[str, list[Pair]]] = defaultdict(lambda: defaultdict(list))
for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()):
    if row["contender"] == "hftrain":
        latest = row
    else:
        groups[f"{row['workload']}, {row['tuning']}"][row["contender"]].append((latest, row))

print("| Workload | Peer | Rounds | Step (s) | Speed-up | Peak (GB) | Start-up (s) | Share of rate |")
print("|---|---|---|---|---|---|---|---|")
for name, peers in groups.items():
    for peer, pairs in peers.items():
        cells = [name, f"`{peer}`", len(pairs), "{:.1f} / {:.1f}".format(*means(pairs, "step"))]
        cells += [f"{speed_up(pairs):.2f}", "{:.2f} / {:.2f}".format(*means(pairs, "peak_bytes", 1e9))]
        cells += ["{:.0f} / {:.0f}".format(*means(pairs, "start_up"))]
        cells += ["{:.0%} / {:.0%}".format(*means(pairs, "share_of_rate"))]
        print(f"| {' | '.join(map(str, cells))} |")

bars = {
    "Seconds a step, beside the fastest peer": [
        means(min(peers.values(), key=speed_up), "step") for peers in groups.values()
    ],
    "Peak memory (GB), beside the leanest peer": [
        min((means(pairs, "peak_bytes", 1e9) for pairs in peers.values()), key=lambda both: both[1])
        for peers in groups.values()
    ],
}
figure, panels = plt.subplots(1, 2, figsize=(10, 1.2 + 0.5 * len(groups)), sharey=True, layout="constrained")
for panel, (title, values) in zip(panels, bars.items(), strict=True):
    for side, (label, colour) in enumerate((("hftrain", "#1f6fb2"), ("peer", "#b0b0b0"))):
        places = [at - 0.2 + 0.4 * side for at in range(len(groups))]
        drawn = panel.barh(places, [both[side] for both in values], 0.4, label=label, color=colour)
        panel.bar_label(drawn, fmt="%.1f", padding=3)
    panel.set_title(title)
    panel.margins(x=0.12)
    panel.spines[["top", "right"]].set_visible(False)
panels[0].set_yticks(range(len(groups)), list(groups))
panels[0].invert_yaxis()
panels[0].legend(frameon=False, loc="upper right")
figure.savefig(sys.argv[2], dpi=100)
