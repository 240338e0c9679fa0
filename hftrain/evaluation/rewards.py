"""Reward functions for GRPO. Each scores a list of completions, and names the other lists that it needs."""

import re

from hftrain.errors import UserError
from hftrain.evaluation import scores


def exact_match(completions: list[str], reference: list[str | None]) -> list[float]:
    """1 if the completion is the reference answer, apart from the white space around them."""
    return list(map(scores.exact_match, completions, _required(reference)))


def final_number(completions: list[str], reference: list[str | None]) -> list[float]:
    """1 if the last numbers in the completion and in the reference answer have the same value."""
    if reference and all(scores.last_number(answer) is None for answer in _required(reference)):
        raise UserError("final_number found no number in the answers. Name their column with data.columns.completion=.")
    return list(map(scores.final_number, completions, _required(reference)))


def valid_json(completions: list[str]) -> list[float]:
    """1 if the whole completion is a JSON object or array."""
    return [scores.valid_json(completion) for completion in completions]


def regex(completions: list[str], pattern: str) -> list[float]:
    """1 if the pattern occurs in the completion. A dot also matches a line break."""
    try:
        compiled = re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise UserError(f"The reward's pattern {pattern!r} is not a regular expression: {error}.") from error
    return [float(compiled.search(completion) is not None) for completion in completions]


def _required(references: list[str | None]) -> list[str]:
    if None in references:
        raise UserError("This reward needs each row's reference answer. Name its column with data.columns.completion=.")
    return [str(reference) for reference in references]
