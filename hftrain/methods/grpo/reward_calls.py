"""Call the entries of `trainer.rewards`: functions, classes, and trained reward models."""

import asyncio
import inspect
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hftrain.config.calling import UserFunction
from hftrain.config.section import Target
from hftrain.errors import UserError
from hftrain.records import Example, Message

_REWARD_MODEL = "hftrain.methods.grpo.reward_model.RewardModel"


class Reward:
    """One entry. Its function is given those of the usual lists and columns that it names."""

    def __init__(self, name: str, entry: Any, tokenizer: Any = None) -> None:
        self.__name__, self.key, self.tokenizer = name, f"trainer.rewards.{name}", tokenizer
        entry = {"model": entry} if isinstance(entry, str) else entry
        options = dict(entry) if isinstance(entry, dict) else {}
        self.model = None if "_target_" in options else options.get("model")
        """The run or the model that gives the reward, if one does."""
        options |= {"_target_": _REWARD_MODEL, "key": self.key} if self.model else {}
        if not isinstance(options.get("_target_"), str):
            raise UserError(
                f"{self.key}._target_ is required: a function, such as hftrain.methods.rewards.regex. For a run of "
                f"method=reward, set {self.key}.model instead."
            )
        self.weight = options.pop("weight", 1.0)
        if type(self.weight) not in (int, float):
            raise UserError(f"{self.key}.weight={self.weight!r}: it should be a number.")
        self.as_messages = options.pop("as_messages", bool(self.model))
        if self.as_messages and options["_target_"].startswith("hftrain.") and not self.model:
            raise UserError(f"{self.key}.as_messages is for your own functions: hftrain's take text. Remove it.")
        self.function = UserFunction.of(Target(**options), self.key, fill_kwargs=True)

    def __call__(self, example: list[Example], **lists: Any) -> Any:
        if inspect.isclass(self.function.target):  # Such as a reward model, which is built once.
            self.function = UserFunction(self.function(), self.key, fill_kwargs=True)
        rows = [json.loads(item["columns"]) for item in example]
        columns = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
        offered = (
            {"tokenizer": self.tokenizer} | columns | lists | {"reference": [item["reference"] for item in example]}
        )
        if "reference" in columns and not any(offered["reference"]):
            offered["reference"] = columns["reference"]
        if example:
            offered |= self._chats(example, lists["prompts"], lists["completions"])
        self.function.check(list(offered))
        try:
            result = self.function(**offered)
            if inspect.iscoroutine(result):
                with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
                    result = thread.submit(asyncio.run, result).result()
        except (TypeError, AttributeError) as error:
            if re.search("string indices|'(str|_Chat|_Turn)' object", str(error)) and not self.as_messages:
                error.add_note(f"If it wants real lists of messages, set {self.key}.as_messages=true.")
            raise
        if callable(result):  # The entry makes a reward, as TRL's get_repetition_penalty_reward does.
            self.function = UserFunction(result, self.key, fill_kwargs=True)
            return self(example, **lists)
        if not hasattr(result, "__len__") or len(result) != len(example):
            raise UserError(
                f"{self.key} must return a list with one number for each of its {len(example)} completions."
            )
        return result

    def _chats(self, examples: list[Example], prompts: list[str], completions: list[str]) -> dict[str, Any]:
        asked = [json.loads(each.get("messages") or "[]") for each in examples]
        asked = [chat or [{"role": "user", "content": str(text)}] for chat, text in zip(asked, prompts, strict=True)]
        said = [[{"role": "assistant", "content": text}] for text in completions]
        if self.as_messages:
            tools = {"tools": [json.loads(each.get("tools") or "null") for each in examples]} if self.model else {}
            return {"prompts": asked, "completions": said} | tools
        return {"prompts": list(map(_Chat.of, prompts, asked)), "completions": list(map(_Chat.of, completions, said))}


class _Chat(str):
    """Text, as hftrain's rewards take a chat, that also answers `chat[0]["content"]`, as TRL's rewards ask."""

    _messages: Sequence[Message] = ()

    @classmethod
    def of(cls, text: str, messages: Any) -> "_Chat":
        made = cls(text)
        vars(made).update(getattr(text, "__dict__", {}), _messages=messages)
        return made

    def __getitem__(self, key: Any) -> str:
        if not isinstance(key, int) or not -len(self._messages) <= key < len(self._messages):
            return super().__getitem__(key)
        turn = _Turn(super().__getitem__(slice(key, key + 1 or None)))
        turn.message = dict(self._messages[key])
        return turn


class _Turn(str):
    """A character of the text, and the message at the same index."""

    message: dict[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        return key in self.message or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)
