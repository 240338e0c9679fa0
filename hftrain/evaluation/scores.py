"""Scores of a reply against its reference. They are pure functions, so they also serve as rewards."""

import json
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NoReturn

# A minus sign counts unless it joins two things, as in "3-4". Commas count only as thousands separators.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−])?[$€£]?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/(?P<divisor>[1-9]\d*))?"
)


def exact_match(reply: str, reference: str) -> float:
    """1 if the texts are equal apart from the white space around them."""
    return float(reply.strip() == reference.strip())


def final_number(reply: str, reference: str) -> float:
    """1 if the last numbers in the two texts have the same value."""
    expected = last_number(reference)
    return float(expected is not None and last_number(reply) == expected)


def valid_json(reply: str, reference: str | None = None) -> float:
    """1 if the whole reply is a JSON object or array."""
    try:
        return float(isinstance(json.loads(reply, parse_constant=_reject), dict | list))
    except (ValueError, RecursionError):
        return 0.0


def chrf(replies: Sequence[str], references: Sequence[str]) -> float:
    """sacrebleu's chrF over all the replies, from 0 to 100."""
    from sacrebleu.metrics import CHRF

    return CHRF().corpus_score(replies, [references]).score


def bleu(replies: Sequence[str], references: Sequence[str]) -> float:
    """sacrebleu's BLEU over all the replies, from 0 to 100."""
    from sacrebleu.metrics import BLEU

    return BLEU(force=True).corpus_score(replies, [references]).score


def last_number(text: str) -> Fraction | None:
    """Such as 1,250.50, -$3, .5 or 3/4."""
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    last = matches[-1]
    try:
        value = Fraction(last["digits"].replace(",", "")) / int(last["divisor"] or 1)
    except ValueError:  # Python refuses numbers of thousands of digits.
        return None
    return -value if last["sign"] else value


def _reject(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
