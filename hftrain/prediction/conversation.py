"""Talk to a trained model, or have it answer a file, with the prompt that it was trained on."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, TextIO

import torch
from transformers import TextStreamer

from hftrain.chat.calls import UNREADABLE, calls_in, uses_tools
from hftrain.chat.prompts import Prompts, Question
from hftrain.chat.template import Tools
from hftrain.console import console, log
from hftrain.data.encoder import Encoder
from hftrain.errors import UserError
from hftrain.generation.sampling import Reply, generate
from hftrain.prediction.writers import json_line
from hftrain.progress import counting
from hftrain.readers.json_rows import as_written
from hftrain.records import BadRow, MediaFile, MediaPart, Message, Record, TextPart, ToolCall
from hftrain.rows.reasons import count_lines
from hftrain.saved import SavedModel

_PROMPTS_AT_ONCE = 1024


@dataclass
class Chat:
    models: dict[str, Any]
    """Under "trained" and, on request, "base"."""
    encoder: Encoder
    batch_size: int
    seed: int
    temperature: float
    max_new_tokens: int

    @classmethod
    def load(cls, saved: SavedModel, temperature: float, max_new_tokens: int) -> "Chat":
        # A method's code need not be here, unless it has its own columns or its own way to write a prompt.
        is_needed = isinstance(saved.config.method.columns, dict) or saved.kind.reads_source or saved.kind.sees_pictures
        encoder = saved.load_encoder(plain=not is_needed)
        if saved.kind.reads_source:
            log.info("This model has no history: it is given each text by itself.")
        elif not encoder.tokenizer.chat_template:
            log.info("This model has no chat template, so it continues the text that it is given.")
        models = {"trained": saved.load(encoder.tokenizer)}
        if saved.base:
            models["base"] = saved.load(encoder.tokenizer, base=True)
        return cls(models, encoder, saved.config.evaluation.batch_size, saved.config.seed, temperature, max_new_tokens)

    @property
    def prompts(self) -> Prompts:
        return self.encoder.prompter

    def converse(self, out: TextIO, pictures: Sequence[MediaFile] = (), tools: Tools = None) -> None:
        """Answer each line of stdin. Each model has a history of its own, which the pictures open."""
        if tools:
            self._check_tools(tools)
        system: list[Message] = [{"role": "system", "content": self.prompts.system}] if self.prompts.system else []
        histories: dict[str, list[Message]] = {name: list(system) for name in self.models}
        for turn, line in enumerate(_typed_lines()):
            if line == "/reset" or not self.prompts.masker:
                histories = {name: list(system) for name in self.models}
            for name, history in histories.items() if line != "/reset" else ():
                asked: list[Message] = [*history, {"role": "user", "content": line}]
                if line.split()[0] == "/tool":
                    if not (waiting := _unanswered(history)):
                        log.error("The %s model has made no call that waits for a result.", name)
                        continue
                    asked[-1] = _result(waiting[0], line.removeprefix("/tool").strip())
                    if waiting[1:]:
                        history[:] = asked
                        log.info("(Type /tool RESULT for %s.)", waiting[1]["function"]["name"])
                        continue
                if len(histories) > 1:
                    print(f"{name}: ", end="", file=out, flush=True)
                if pictures and history == system:
                    shown: list[TextPart | MediaPart] = [{"type": "image", "source": file} for file in pictures]
                    asked[-1]["parts"] = [*shown, {"type": "text", "text": line}]
                if reply := self._stream(name, asked, tools, turn, out):
                    history[:] = [*asked, self._as_turn(reply, tools, len(asked))]

    def _check_tools(self, tools: Tools) -> None:
        if not self.prompts.masker:
            raise UserError("This model has no chat template, so it cannot be given tools. Remove --tools.")
        try:
            self.prompts.encode([{"role": "user", "content": "Hello"}], Record(tools=tools))
        except BadRow as cause:
            raise UserError(f"Cannot offer the tools: {cause} To chat without them, add --tools none.") from None
        if not self.prompts.calls.can_read:
            log.warning("%s, so they are shown only as text.", UNREADABLE)

    def _as_turn(self, reply: str, tools: Tools, number: int) -> Message:
        """Its calls are shown, and kept as calls, since a template may take a result only after one."""
        parsed = self.prompts.calls.read(reply, tools) if self.prompts.masker else None
        if parsed and parsed.is_broken:
            log.warning("The reply has a tool call that cannot be read.")
        if not (parsed and parsed.shown and self.prompts.masker):
            return {"role": "assistant", "content": reply}
        calls: list[ToolCall] = []
        for function in parsed.calls:
            log.info("Calls %s with %s", function["name"], as_written(function["arguments"]))
            calls.append({"id": f"c{number:05}{len(calls):03}", "type": "function", "function": function})
        log.info("(Type /tool RESULT for %s.)", parsed.calls[0]["name"])
        # Some templates put a header before a call, which they would then write twice.
        is_header = self.prompts.masker.template.control.search(parsed.text) or parsed.text.endswith(
            f"={parsed.calls[0]['name']}"
        )
        return {"role": "assistant", "content": "" if is_header else parsed.text, "tool_calls": calls}

    def _stream(self, name: str, messages: list[Message], tools: Tools, turn: int, out: TextIO) -> str | None:
        options = {"skip_special_tokens": not self.prompts.shows_special_tokens, "clean_up_tokenization_spaces": False}
        streamer = TextStreamer(self.prompts.tokenizer, **options)
        streamer.on_finalized_text = lambda text, stream_end=False: print(
            text, end="\n" if stream_end else "", file=out, flush=True
        )
        try:
            ids = self.prompts.encode(messages, Record(tools=tools))
            (reply,) = self._generate(name, [ids], turn, on_token=lambda token: streamer.put(torch.tensor([token])))
        except BadRow as cause:
            log.error("Cannot send this: %s Type /reset to start again.", cause)
            return None
        except KeyboardInterrupt:  # It ends this reply, not the chat.
            return None
        finally:
            streamer.end()
        self._warn_of_losses()
        if not reply.stopped and len(reply.ids) < self.max_new_tokens and not self.prompts.start_ids(self.models[name]):
            log.info("(The chat has filled the model's context. Type /reset to start again.)")
        elif not reply.stopped:
            log.info("(Cut at --max-new-tokens %d.)", self.max_new_tokens)
        return self.prompts.decode(reply.ids)

    def answer_all(self, records: Sequence[Record], out: TextIO) -> None:
        """A line of JSON for each record, in order, written as the work goes on."""
        if any(map(uses_tools, records)) and not self.prompts.calls.can_read:
            log.warning("%s, so they are shown only as text.", UNREADABLE)
        waiting, cut = map(self.encoder.ask_or_refuse, records), 0
        with counting("Answering", len(records) * len(self.models)) as advance:
            for number in count():
                if not (questions := list(islice(waiting, _PROMPTS_AT_ONCE))):
                    break
                ids = [question.ids for question in questions]
                replies = {name: self._generate(name, ids, number, on_batch=advance) for name in self.models}
                for index, question in enumerate(questions):
                    reply = replies["trained"][index]
                    row: dict[str, Any] = {"prompt": question.text, "reference": self.prompts.whole_reference(question)}
                    row |= {"reply": self.prompts.decode(reply.ids), "stopped": reply.stopped}
                    if "base" in replies:
                        row["base_reply"] = self.prompts.decode(replies["base"][index].ids)
                    if uses_tools(question.record) and self.prompts.calls.can_read:
                        row |= self._parsed_calls(question, row)
                    row["row"] = question.record.columns
                    print(json_line(row), end="", file=out, flush=True)
                    cut += not reply.stopped
        self._warn_of_losses()
        if cut:
            log.warning("%d of %d replies were cut at --max-new-tokens %d.", cut, len(records), self.max_new_tokens)

    def _parsed_calls(self, question: Question, row: dict[str, Any]) -> dict[str, Any]:
        expected, tools = calls_in(question.answer), question.record.tools
        replies = {"tool_calls": row["reply"]} | ({"base_tool_calls": row["base_reply"]} if "base_reply" in row else {})
        made = {key: self.prompts.calls.read(reply, tools, expected).shown for key, reply in replies.items()}
        return {"reference_tool_calls": None if question.reference is None else expected, **made}

    def _warn_of_losses(self) -> None:
        """What the model was not given of the prompts since the last call."""
        for lost, line in count_lines(self.encoder.counts, self.encoder.max_length):
            if lost:
                log.warning("%s.", line)
        self.encoder.counts.clear()

    def _generate(self, name: str, prompts: list[list[int]], call: int, **listeners: Any) -> list[Reply]:
        stops = self.prompts.stop_ids(self.models[name], self.prompts.stop_ids(self.models["trained"]))
        options = {"seed": self.seed + call, "start": self.prompts.start_ids(self.models[name]), **listeners}
        options["processor"] = self.prompts.processor
        return generate(
            self.models[name], prompts, stops, self.max_new_tokens, self.batch_size, self.temperature, **options
        )


def _unanswered(history: list[Message]) -> list[ToolCall]:
    """The last answer's calls that have no result yet."""
    for results, turn in enumerate(reversed(history)):
        if turn["role"] != "tool":
            return turn.get("tool_calls", [])[results:]
    return []


def _result(call: ToolCall, content: str) -> Message:
    return {"role": "tool", "content": content, "name": call["function"]["name"], "tool_call_id": call["id"]}


def _typed_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        log.info("Type a message. /reset forgets the chat, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.")
    while True:
        if at_terminal:
            console.print("\n> ", end="", style="bold")
        line = sys.stdin.readline()
        if not line or line.strip() == "/exit":
            return
        if line.strip():
            yield line.strip()
