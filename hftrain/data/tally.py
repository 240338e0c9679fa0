"""The sizes of the prepared data, and the error for when nothing is left of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hftrain.data.sources import Source
from hftrain.errors import UserError
from hftrain.rows.purpose import Purpose
from hftrain.rows.reasons import count_lines


def summarize(stats: np.ndarray) -> dict[str, Any]:
    lengths = stats["tokens"]
    longest = int(lengths.max(initial=0))
    width = next(
        w for power in range(10) for w in (10**power, 2 * 10**power, 5 * 10**power) if np.ptp(lengths) < 12 * w
    )
    bins = np.bincount(lengths // width)
    return {
        "examples": len(stats),
        "tokens": int(lengths.sum(dtype=np.int64)),
        "supervised_tokens": int(stats["supervised"].sum(dtype=np.int64)),
        "longest": longest,
        "median": int(np.median(lengths)),
        "max_token_id": int(stats["max_id"].max()),
        "duplicates": len(stats) - len(np.unique(stats["digest"])),
        "histogram": [
            {"from": index * width, "to": (index + 1) * width - 1, "examples": int(bins[index])}
            for index in range(int(lengths.min()) // width, len(bins))
        ],
    }


def holds_chats(summary: dict[str, Any], purpose: Purpose) -> bool:
    """Whether any of the summed-up rows may have gone through a chat template, as documents do not."""
    columns = {name for source in summary["sources"] for name in source["columns"]}
    asks_for_labels = "label_as_answer" in summary["counts"] or ("label" in columns and purpose.answer_is_a_reference)
    return asks_for_labels or bool(purpose.own_columns) or bool(columns & {"messages", "prompt", "chosen"})


def nothing_to_learn(source: Source, counts: Mapping[str, int], skipped: list[str], max_length: int) -> UserError:
    if not any(counts.values()):
        return UserError(f"{source.label} has no rows.")
    lines = [line for _, line in count_lines(counts, max_length)] + skipped[:1]
    too_long = any(counts.get(reason) for reason in ("dropped_too_long", "dropped_prompt_too_long"))
    remedy = " Raise data.max_length." if too_long else ""
    return UserError(f"Nothing in {source.label} is left to learn from: {'; '.join(lines).rstrip('.')}.{remedy}")
