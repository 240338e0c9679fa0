"""The held-out prompts: have a Trainer's model answer them, and score the replies."""

import json
import numbers
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object
from transformers.integrations import is_deepspeed_zero3_enabled

from hftrain.chat.calls import UNREADABLE, calls_in, uses_tools
from hftrain.chat.expected_calls import ExpectedCalls
from hftrain.chat.prompts import Question
from hftrain.chat.reasoning import after_reasoning
from hftrain.config.calling import UserFunction
from hftrain.config.evaluation import NEED_NO_REFERENCE, EvaluationConfig
from hftrain.config.schema import Config
from hftrain.console import is_main_process, log
from hftrain.data.encoder import Encoder
from hftrain.data.prepared import PreparedData
from hftrain.devices.engine import engine_name
from hftrain.errors import UserError
from hftrain.evaluation import scores
from hftrain.generation.sampling import Reply, generate
from hftrain.headline import Baseline, Headline, commonest
from hftrain.models.kinds import kind_of
from hftrain.records import BadRow, Example, Record, RowError
from hftrain.rows.purpose import purpose_of
from hftrain.runs.review import Unfinished

_UNKNOWN_REPLY_TOKENS = 256
_WORDS_OF_A_LABEL = 3


class ReplyMetrics:
    @classmethod
    def of(cls, config: Config, data: PreparedData, limit: int | None) -> "ReplyMetrics":
        """`limit` is the most prompts to answer."""
        if not (data.encoder and kind_of(config.method.model).generates):
            what = "dataset._target_" if config.dataset else f"method={config.method.name}"
            raise UserError(
                f"Task metrics score generated replies, which {what} has none of. Remove evaluation.metrics and "
                "evaluation.functions."
            )
        if config.evaluation.names and not data.eval:
            key = "metrics" if config.evaluation.metrics else "functions"
            raise UserError(
                f"evaluation.{key} needs eval data. Set data.eval, or hold some out with data.eval_fraction."
            )
        asked = (record for record in data.eval_records() if record.values or record.prompt_and_reference()[0])
        # Only a model that learns from chats, or from its method's own columns, comes to reply as the references do.
        purpose, sampled = purpose_of(config.method), config.args.get("max_completion_length")
        imitates = purpose.label_is_an_answer or (purpose.own_columns and not sampled)
        length = None if imitates else sampled or _UNKNOWN_REPLY_TOKENS
        groups = _by_prompt(asked) if data.encoder.pools_references else ([record] for record in asked)
        return cls(config.evaluation, data.encoder, _sample(groups, limit), data.stop_token_ids, length)

    def __init__(
        self,
        settings: EvaluationConfig,
        encoder: Encoder,
        groups: list[list[Record]],
        stops: list[int],
        length: int | None,
    ) -> None:
        """Each of `groups` gets one reply. `stops` end the trained answers.

        `length` is the default limit of a reply, unless the references set it.
        """
        self.settings, self.prompts, self.trained_stops = settings, encoder.prompter, stops
        self.encoder = encoder
        self.functions = {
            name: UserFunction.of(each, f"evaluation.functions.{name}") for name, each in settings.functions.items()
        }
        for function in self.functions.values():
            function.check(["prompt", "row"], ["reply", "reference"])
        self._groups = [list(map(encoder.ask_or_refuse, group)) for group in groups]
        self.questions = [group[0] for group in self._groups]
        """One for each group, and then those that only `tool_calls` scores."""
        self._references = [[self.prompts.whole_reference(each) or "" for each in group] for group in self._groups]
        self._check_questions()
        self._expected: list[ExpectedCalls] = []
        if "tool_calls" in settings.metrics:
            self.questions += [encoder.ask_or_refuse(part) for group in groups for part in _up_to_each_call(group[0])]
            self._expected = self._expected_calls()
        self._longest_reference = self._reference_tokens()
        usual = self._longest_reference * 3 // 2 + 8 if self._longest_reference else _UNKNOWN_REPLY_TOKENS
        self.max_new_tokens = settings.max_new_tokens or length or usual
        self.follows_references = length is None
        self.latest: list[Reply] = []

    def _check_questions(self) -> None:
        if self.settings.names and not self.questions:
            raise UserError(
                "Task metrics need held-out chats, or prompts with answers, but the eval data is plain text. Name its "
                "parts with data.columns.prompt= and data.columns.completion=, or remove evaluation.metrics."
            )
        for name in (name for name in self.settings.metrics if name not in NEED_NO_REFERENCE):
            for question, reference in zip(chain(*self._groups), chain(*self._references), strict=True):
                if question.reference is None:
                    raise UserError(
                        f"{question.record.place}: {name} needs a reference answer, and this row has none. Name its "
                        "column with data.columns.completion=."
                    )
                if name == "final_number" and scores.last_number(reference) is None:
                    raise UserError(
                        f"{question.record.place}: final_number needs a number in the reference answer, and this row "
                        "has none. Mend the row, or choose another metric."
                    )

    def _expected_calls(self) -> list[ExpectedCalls]:
        expected = []
        for question in self.questions:
            try:
                expected.append(ExpectedCalls.of(question, self.prompts))
            except BadRow as cause:
                raise RowError(question.record.place, cause) from None
        if not any(each.calls for each in expected):
            log.warning("No held-out answer has a tool call, so tool_calls only measures that the model makes none.")
        if not self.prompts.calls.can_read:
            log.warning("%s, so tool_calls compares whole replies as text.", UNREADABLE)
        return expected

    def _reference_tokens(self) -> int:
        asked = [*chain(*self._groups), *self.questions[len(self._groups) :]]
        answers = [_whole_answer(question) for question in asked if question.reference is not None]
        answers += [self.prompts.whole_reference(question) or "" for question in asked if question.answer]
        ids = self.prompts.tokenizer(answers, add_special_tokens=False)["input_ids"] if answers else None
        return max(map(len, ids)) if ids else 0

    def answer(self, trainer: Any, on_batch: Callable[[int], None] | None = None, alone: bool = False) -> list[Reply]:
        """Every rank answers a share of the prompts, and gets all the replies; unless one does it `alone`."""
        model, args = trainer.model, trainer.args
        order = sorted(range(len(self.questions)), key=lambda index: len(self.questions[index].ids))
        own = order if alone else order[args.process_index :: args.world_size]
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            with trainer.accelerator.autocast():
                replies = generate(
                    model,
                    [self.questions[index].ids for index in own],
                    self.prompts.stop_ids(model, self.trained_stops),
                    self.max_new_tokens,
                    self.settings.batch_size,
                    sharded=args.world_size > 1 and (engine_name() == "fsdp" or is_deepspeed_zero3_enabled()),
                    on_batch=on_batch,
                    start=self.prompts.start_ids(model),
                    processor=self.prompts.processor,
                )
        finally:
            for module, training in modes:
                module.training = training
        answered = list(zip(own, replies, strict=True))
        gathered = dict(answered if alone else gather_object(answered))
        self.latest = [gathered[index] for index in range(len(self.questions))]
        return self.latest

    def unfinished(self, replies: Sequence[Reply]) -> Unfinished:
        count, longest = sum(not reply.stopped for reply in replies), self._longest_reference
        return Unfinished(count=count, of=len(replies), limit=self.max_new_tokens, longest_reference=longest)

    def headline(self, replies: Sequence[Reply]) -> Headline | None:
        if not (name := self.settings.main_metric):
            return None
        if name == "tool_calls":
            silent = fmean(expected.score("", self.prompts.tokenizer) for expected in self._expected)
            return replace(
                Headline.of_mean(name, self._calls(replies), Baseline("never calling", silent)), is_share=True
            )
        texts, references = self._compared(replies)
        headline = Headline.of_measures(
            name,
            True,
            lambda references, texts: {name: _measure(name, texts, references)},
            list(zip(references, texts, strict=True)),
            commonest([each[0] for each in references], "answer"),
        )
        return replace(headline, is_share=name in ("exact_match", "final_number"))

    def score(self, replies: Sequence[Reply]) -> dict[str, float]:
        """Rank 0 scores for all, so that the ranks agree even if a function is not repeatable."""
        return broadcast_object_list([self._score(replies) if is_main_process() else None])[0]

    def samples(self, replies: Sequence[Reply], base_replies: Sequence[Reply] | None) -> list[dict[str, Any]]:
        """Spread evenly over the questions, not chosen for their quality."""
        count = min(self.settings.samples, len(replies))
        return [
            {
                "prompt": self.questions[index].text,
                "reference": self.prompts.whole_reference(self.questions[index]),
                "reply": self.prompts.decode(replies[index].ids),
                "base_reply": self.prompts.decode(base_replies[index].ids) if base_replies else None,
                "right": self._is_right(index, replies[index]),
                "base_right": self._is_right(index, base_replies[index]) if base_replies else None,
            }
            | self._sample_calls(self.questions[index], replies[index])
            | preview_of(self.encoder, {"pictures": getattr(self.questions[index].ids, "pictures", [])})
            for index in (number * len(replies) // count for number in range(count))
        ]

    def _is_right(self, index: int, reply: Reply) -> bool | None:
        """None where a reply may be good although it differs from the reference."""
        text, metrics = self.prompts.decode(reply.ids), self.settings.metrics
        if self._expected:
            return self._expected[index].score(text, self.prompts.tokenizer) == 1
        if self.questions[index].reference is None:
            return None
        judge = scores.final_number if "final_number" in metrics else scores.exact_match
        if judge is scores.exact_match and "exact_match" not in metrics and not self._has_short_answers:
            return None
        return any(judge(_without_reasoning(text, each), each) for each in self._references[index])

    @cached_property
    def _has_short_answers(self) -> bool:
        return all(len(each.split()) <= _WORDS_OF_A_LABEL for each in chain(*self._references))

    def _sample_calls(self, question: Question, reply: Reply) -> dict[str, Any]:
        if not uses_tools(question.record):
            return {}
        expected = calls_in(question.answer)
        made = self.prompts.calls.read(self.prompts.decode(reply.ids), question.record.tools, expected)
        return {"reference_tool_calls": expected, "tool_calls": made.shown}

    def _compared(self, replies: Sequence[Reply]) -> tuple[list[str], list[list[str]]]:
        """Each group's reply, and its references."""
        texts, references = [], []
        for reply, group, written in zip(replies, self._groups, self._references, strict=False):
            text = self.prompts.decode(reply.ids)
            has_calls = group[0].answer is not None  # Its reference is then the whole answer, with any reasoning.
            texts.append(after_reasoning(text).strip() if has_calls else _without_reasoning(text, written[0]))
            references.append([after_reasoning(each).strip() for each in written] if has_calls else written)
        return texts, references

    def _calls(self, replies: Sequence[Reply]) -> list[float]:
        judged = zip(self._expected, replies, strict=True)
        return [expected.score(self.prompts.decode(reply.ids), self.prompts.tokenizer) for expected, reply in judged]

    def _score(self, replies: Sequence[Reply]) -> dict[str, float]:
        texts, references = self._compared(replies)
        results = {}
        for name in self.settings.metrics:
            if name == "stop_rate":
                results[name] = fmean(reply.stopped for reply in replies[: len(texts)])
            else:
                results[name] = (
                    fmean(self._calls(replies)) if name == "tool_calls" else _measure(name, texts, references)
                )
        for name, function in self.functions.items():
            rows = ((text, asked) for text, group in zip(texts, self._groups, strict=True) for asked in group)
            values = [_call(function, text, asked) for text, asked in rows]
            counted = [value for value in values if value is not None]
            if not counted:
                log.warning("evaluation.functions.%s returned None for every reply.", name)
            results[name] = fmean(counted) if counted else float("nan")
        return {f"eval_{name}": float(value) for name, value in results.items()}


def _measure(name: str, texts: list[str], references: list[list[str]]) -> float:
    if name in ("chrf", "bleu"):
        return getattr(scores, name)(texts, references)
    if name.startswith("rouge"):
        return scores.rouge(texts, references, name)
    score, pairs = getattr(scores, name), zip(texts, references, strict=True)
    return fmean(max(score(text, reference) for reference in own) for text, own in pairs)


def preview_of(encoder: Encoder, example: Example) -> dict[str, str]:
    return {"preview": url} if (url := encoder.preview(example)) else {}


def _by_prompt(records: Iterable[Record]) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[tuple(turn["content"] for turn in record.prompt_and_reference()[0])].append(record)
    return list(groups.values())


def _sample(groups: Iterable[list[Record]], limit: int | None) -> list[list[Record]]:
    """In file order. Files are often sorted, so the choice is random; runs are compared, so it is always the same."""
    rng, kept = random.Random(0), []  # type: ignore[var-annotated]
    for index, group in enumerate(groups):
        if limit is None or index < limit:
            kept.append((index, group))
        elif (slot := rng.randint(0, index)) < limit:
            kept[slot] = (index, group)
    return [group for _, group in sorted(kept, key=lambda pair: pair[0])]


def _up_to_each_call(record: Record) -> list[Record]:
    """The chat up to each earlier answer that has calls. Most chats end with words about what the tools returned."""
    chat = record.messages or []
    earlier = enumerate(chat if record.chosen else chat[:-1])
    ends = [at + 1 for at, turn in earlier if at and calls_in(turn) and turn.get("weight", 1)]
    return [replace(record, messages=chat[:end], chosen=None, rejected=None) for end in ends]


def _whole_answer(question: Question) -> str:
    turn = question.record.last_turn
    calls = json.dumps(turn["tool_calls"]) if turn.get("tool_calls") else ""
    return f"{turn.get('reasoning_content') or ''}{question.reference}{calls}"


def _without_reasoning(reply: str, reference: str) -> str:
    return reply if "</think>" in reference else reply.rpartition("</think>")[2].strip()


def _call(function: UserFunction, reply: str, question: Question) -> float | None:
    value = function(reply, question.reference, prompt=question.messages, row=question.record.columns)
    if value is not None and not isinstance(value, numbers.Real | np.bool_):
        raise UserError(
            f"{function.key} returned {value!r:.80} for {question.record.place}. Return a number, or None "
            "to leave a reply out."
        )
    return None if value is None else float(value)
