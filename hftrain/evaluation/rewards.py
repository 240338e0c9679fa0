"""Reward functions for GRPO. Each scores a list of completions, and names the other lists that it needs."""

import re
from typing import Any

from hftrain.chat.expected_calls import ExpectedCalls
from hftrain.chat.tokens import decode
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


def tool_calls(
    completions: list[str],
    completion_ids: list[list[int]] | None = None,
    expected_calls: list[str] | None = None,
    tokenizer: Any = None,
) -> list[float]:
    """1 if the completion makes the calls of the row's answer, and no other. `PromptEncoder` adds `expected_calls`."""
    if completions and not expected_calls:
        raise UserError(
            "The tool_calls reward has no calls to compare with. Name it in trainer.rewards.NAME._target_, and leave "
            "method.encoder as it is."
        )
    expected = list(map(ExpectedCalls.from_json, expected_calls or []))
    if tokenizer is not None and completion_ids is not None:  # `completions` lack the special tokens.
        replies = [ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids for ids in completion_ids]
        completions = [decode(tokenizer, ids) for ids in replies]
    elif any(each.has_special_tokens for each in expected):
        raise UserError(
            "This chat template marks calls with special tokens, which `completions` lack. Give the tool_calls reward "
            "`completion_ids` and `tokenizer` too."
        )
    return [each.score(completion, tokenizer) for each, completion in zip(expected, completions, strict=True)]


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
