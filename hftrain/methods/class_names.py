"""From a column of labels as people type them to a list of classes, none of them invented."""

import re
import unicodedata
from collections import Counter, defaultdict

from hftrain.console import log
from hftrain.data.cells import as_number
from hftrain.errors import UserError

_WHOLE_NUMBER = re.compile(r"\+?(-?(?:0|[1-9]\d*))(?:\.0+)?")
_LIST = re.compile(r"""\[(\s*["'\d\[{].*|.*,.*|\s*)\]|\{\s*["'].*\}""", re.DOTALL)
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_FEW = 20
_WAY_OUT = "If each value really is a class of its own, set data.classes=as_written."


def class_key(label: str) -> str:
    """What the spellings of one class have in common. `007` stays apart from `7`."""
    words = " ".join(unicodedata.normalize("NFKC", label).replace("\u200b", "").casefold().split())
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(words)) else words


def class_names(found: Counter[str]) -> list[str]:
    """One name for each class: its most common spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in found.items():
        if key := class_key(label):
            spellings[key][label] += count
    counts = Counter({key: group.total() for key, group in spellings.items()})
    _refuse_scores(counts)
    _refuse_lists(counts)
    names = {key: min(group, key=lambda s: (-group[s], len(s), s)).strip() for key, group in spellings.items()}
    merged = [f"{', '.join(map(repr, group))} as {names[key]!r}" for key, group in spellings.items() if len(group) > 1]
    if merged:
        shown = "; ".join(merged[:5]) + (f"; and {len(merged) - 5} more" if len(merged) > 5 else "")
        log.warning(
            "Some labels are spelt in several ways. Taking %s. data.classes=as_written keeps them apart.", shown
        )
    return list(names.values())


def in_order(names: list[str]) -> list[str]:
    return sorted(names, key=int if all(name.removeprefix("-").isdecimal() for name in names) else str)


def _refuse_scores(counts: Counter[str]) -> None:
    numbers = {key: number for key in counts if (number := as_number(key)) is not None}
    if 2 * len(numbers) <= len(counts):
        return
    # With commas alone, "1,2" may as well be two labels.
    fractions = [
        key for key, number in numbers.items() if number % 1 and ("," not in key or not _is_joined(key, counts))
    ]
    is_numbering = max(numbers.values()) - min(numbers.values()) < len(numbers)
    rare = len(numbers) > _FEW and 2 * sum(counts[key] == 1 for key in numbers) > len(numbers) and not is_numbering
    if fractions or rare:
        raise UserError(
            f"The labels look like scores, not classes: {len(counts):,} values such as "
            f"{', '.join((fractions or list(numbers))[:3])}. Scores need method=regress, which hftrain does not have "
            f"yet; until then, group them into named classes. {_WAY_OUT}"
        )


def _refuse_lists(counts: Counter[str]) -> None:
    parts = Counter(part for key in counts for part in set(_SEPARATOR.split(key)))
    if lists := [key for key in counts if _LIST.fullmatch(key) or _is_joined(key, counts, parts)]:
        raise UserError(
            f"Some labels look like lists of labels, such as '{max(lists, key=len)[:80]}'. Several labels for a row "
            f"need method=multilabel, which hftrain does not have yet; until then, keep one. {_WAY_OUT}"
        )


def _is_joined(key: str, counts: Counter[str], parts: Counter[str] | None = None) -> bool:
    """`bug, billing` is two labels if either is a label by itself, or if both recur. `Paris, France` is one."""
    pieces = _SEPARATOR.split(key)
    if parts is None:
        return all(piece in counts for piece in pieces)
    return len(pieces) > 1 and (any(piece in counts for piece in pieces) or all(parts[piece] > 1 for piece in pieces))
