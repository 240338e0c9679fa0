"""The held-out prompts: have a Trainer's model answer them, and score the replies."""

import inspect
import json
import numbers
import random
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object
from transformers.integrations import is_deepspeed_zero3_enabled

from hftrain.chat.prompts import Prompts, Question
from hftrain.config.schema import Config
from hftrain.config.targets import accepts, bind
from hftrain.console import is_main_process, log
from hftrain.devices.engine import engine_name
from hftrain.errors import UserError
from hftrain.evaluation import scores
from hftrain.generation.sampling import Reply, generate
from hftrain.records import Record

_UNKNOWN_REPLY_TOKENS = 256
_NEED_REFERENCE = ("exact_match", "final_number", "chrf", "bleu")


def can_generate(config: Config, tokenizer: Any) -> bool:
    return config.method.model == "causal_lm" and tokenizer is not None and config.dataset is None


class Task:
    def __init__(self, config: Config, tokenizer: Any, data: Any, limit: int | None) -> None:
        self.settings, self.tokenizer, self.trained_stops = config.evaluation, tokenizer, data.stop_token_ids
        if not can_generate(config, tokenizer):
            what = "dataset._target_" if config.dataset else f"method={config.method.name}"
            raise UserError(
                f"Task metrics score generated replies, which {what} has none of. Remove evaluation.metrics and "
                "evaluation.functions."
            )
        self.functions = {name: _bind(entry, name) for name, entry in self.settings.functions.items()}
        self.prompts = Prompts(config, tokenizer)
        records = _sample((record for record in data.eval_records() if record.prompt_and_reference()[0]), limit)
        self.questions = [self.prompts.question(record) for record in records]
        self._check_questions()
        self.max_new_tokens = self.settings.max_new_tokens or self._usual_reply_tokens(config)

    def _check_questions(self) -> None:
        if self.settings.names and not self.questions:
            raise UserError(
                "Task metrics need held-out chats, or prompts with answers, but the eval data is plain text. Name its "
                "parts with data.columns.prompt= and data.columns.completion=, or remove evaluation.metrics."
            )
        for name in (name for name in self.settings.metrics if name in _NEED_REFERENCE):
            for question in self.questions:
                if question.reference is None:
                    raise UserError(
                        f"{question.record.place}: {name} needs a reference answer, and this row has none. Name its "
                        "column with data.columns.completion=."
                    )
                if name == "final_number" and scores.last_number(question.reference) is None:
                    raise UserError(
                        f"{question.record.place}: final_number needs a number in the reference answer, and this row "
                        "has none. Mend the row, or choose another metric."
                    )

    def _usual_reply_tokens(self, config: Config) -> int:
        """Only under SFT does a reply come to look like its reference."""
        answers = [_whole_answer(question) for question in self.questions if question.reference is not None]
        if config.method.name != "sft" or not answers:
            return config.args.get("max_completion_length") or _UNKNOWN_REPLY_TOKENS
        return max(map(len, self.tokenizer(answers, add_special_tokens=False)["input_ids"])) * 3 // 2 + 8

    def answer(self, trainer: Any, on_batch: Callable[[int], None] | None = None) -> list[Reply]:
        """Every rank answers a share of the prompts, and gets all the replies."""
        model, args = trainer.model, trainer.args
        order = sorted(range(len(self.questions)), key=lambda index: len(self.questions[index].ids))
        own = order[args.process_index :: args.world_size]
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
                )
        finally:
            for module, training in modes:
                module.training = training
        gathered = dict(gather_object(list(zip(own, replies, strict=True))))
        return [gathered[index] for index in range(len(self.questions))]

    def score(self, replies: Sequence[Reply]) -> dict[str, float]:
        """Rank 0 scores for all, so that the ranks agree even if a function is not repeatable."""
        return broadcast_object_list([self._score(replies) if is_main_process() else None])[0]

    def samples(self, replies: Sequence[Reply], base_replies: Sequence[Reply] | None) -> list[dict[str, Any]]:
        """Spread evenly over the questions, not chosen for their quality."""
        count = min(self.settings.samples, len(replies))
        return [
            {
                "prompt": self.questions[index].text,
                "reference": self.questions[index].reference,
                "reply": self.prompts.decode(replies[index].ids),
                "base_reply": self.prompts.decode(base_replies[index].ids) if base_replies else None,
            }
            for index in (number * len(replies) // count for number in range(count))
        ]

    def _score(self, replies: Sequence[Reply]) -> dict[str, float]:
        references = [question.reference or "" for question in self.questions]
        texts = [self.prompts.decode(reply.ids) for reply in replies]
        texts = [_without_reasoning(text, reference) for text, reference in zip(texts, references, strict=True)]
        results = {}
        for name in self.settings.metrics:
            if name == "stop_rate":
                results[name] = fmean(reply.stopped for reply in replies)
            elif name in ("chrf", "bleu"):
                results[name] = getattr(scores, name)(texts, references)
            else:
                results[name] = fmean(map(getattr(scores, name), texts, references))
        for name, function in self.functions.items():
            values = [_call(function, name, text, asked) for text, asked in zip(texts, self.questions, strict=True)]
            counted = [value for value in values if value is not None]
            if not counted:
                log.warning("evaluation.functions.%s returned None for every reply.", name)
            results[name] = fmean(counted) if counted else float("nan")
        return {f"eval_{name}": float(value) for name, value in results.items()}


def _sample(records: Iterable[Record], limit: int | None) -> list[Record]:
    """In file order. Files are often sorted, so the choice is random; runs are compared, so it is always the same."""
    rng, kept = random.Random(0), []  # type: ignore[var-annotated]
    for index, record in enumerate(records):
        if limit is None or index < limit:
            kept.append((index, record))
        elif (slot := rng.randint(0, index)) < limit:
            kept[slot] = (index, record)
    return [record for _, record in sorted(kept, key=lambda pair: pair[0])]


def _whole_answer(question: Question) -> str:
    turn = question.record.last_turn
    calls = json.dumps(turn["tool_calls"]) if turn.get("tool_calls") else ""
    return f"{turn.get('reasoning_content') or ''}{question.reference}{calls}"


def _without_reasoning(reply: str, reference: str) -> str:
    return reply if "</think>" in reference else reply.rpartition("</think>")[2].strip()


def _bind(entry: Any, name: str) -> Callable[..., Any]:
    key = f"evaluation.functions.{name}"
    function = bind(entry, key)
    try:
        inspect.signature(function).bind("", "", **dict.fromkeys(_extras(function)))
    except TypeError as error:
        raise UserError(f"{key}: its target must take (reply, reference), but: {error}.") from error
    except ValueError:  # Some built-in functions have no signature.
        pass
    return function


def _extras(function: Callable[..., Any]) -> list[str]:
    return [name for name in ("prompt", "row") if accepts(function, name)]


def _call(function: Callable[..., Any], name: str, reply: str, question: Question) -> float | None:
    offered = {"prompt": question.messages, "row": question.record.columns}
    value = function(reply, question.reference, **{key: offered[key] for key in _extras(function)})
    if value is not None and not isinstance(value, numbers.Real | np.bool_):
        raise UserError(
            f"evaluation.functions.{name} returned {value!r:.80} for {question.record.place}. Return a number, or None "
            "to leave a reply out."
        )
    return None if value is None else float(value)
