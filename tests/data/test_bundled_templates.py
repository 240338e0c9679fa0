"""Masks on every chat template that the installed trl bundles."""

import importlib.util
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

import pytest

from hftrain.chat.answer_spans import AnswerFinder
from hftrain.chat.escaping import Escaping
from hftrain.chat.masks import ChatMasker
from hftrain.chat.tokens import SpanTokenizer, decode, runs
from hftrain.records import BadRow
from tests import tiny

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
CONTROL = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]")
TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Name"}}},
    },
}
CALL = {"id": "call12345", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]
    return ([{"role": "system", "content": system}] if system else []) + turns


@lru_cache(1)
def masker_for(path):
    """The template on a byte-level tokenizer in which whatever looks like a control string is a token."""
    tokenizer = tiny.make_tokenizer(path.read_text())
    tokenizer.add_special_tokens({"bos_token": "<BOS>", "eos_token": "<EOS>"})
    tokenizer.add_tokens(sorted(set(CONTROL.findall(path.read_text()))), special_tokens=True)
    return ChatMasker(tokenizer, Escaping(), Counter()), SpanTokenizer(tokenizer)


def trained(path, messages, tools=None):
    masker, tokenize = masker_for(path)
    sequences = tokenize(masker.mark(messages, tools))
    return [decode(tokenize.tokenizer, ids) for sequence in sequences for keep, ids in runs(*sequence) if keep]


def bare(span):
    """The span without control tokens, and without the words that some models write before an answer."""
    return CONTROL.sub("", span).strip().removeprefix("final").removeprefix("to=user").strip()


def check_plain_chats(path):
    chats = [
        chat("Say yes", "yes"),
        chat("Say yes", "yes", "yes", "Say yes", "ünï 東京", "<b> 東京", system="Be brief"),
        chat(" padded \n", "\n  padded \n", "assistant", "user"),
    ]
    masker, _ = masker_for(path)
    for messages in chats:
        spans = trained(path, messages)
        answers = [turn["content"] for turn in messages if turn["role"] == "assistant"]
        assert [bare(span) for span in spans] == [bare(answer) for answer in answers]
        assert all(span.endswith(masker.template.stop) for span in spans)
    assert "Be brief" in masker.mark(chats[1])[-1].text
    # The one-rendering shortcut agrees with the comparison of prefixes.
    assert masker.mark(chats[0]) == AnswerFinder(masker.template, chats[0]).by_prefixes().texts


def check_against_generation_markers(path):
    masker, tokenize = masker_for(path)
    messages = chat("Say yes", "yes please", "yes", "Say yes")
    if masker.template._takes_parts:
        messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    marked = tokenize.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    labels = [
        token if keep else -100 for token, keep in zip(marked["input_ids"], marked["assistant_masks"], strict=True)
    ]
    theirs = [decode(tokenize.tokenizer, ids) for keep, ids in runs(marked["input_ids"], labels) if keep]
    ours = trained(path, chat("Say yes", "yes please", "yes", "Say yes"))
    assert [bare(span) for span in ours] == ["yes please", "Say yes"]
    assert all(bare(own) in other for own, other in zip(ours, theirs, strict=True))


def trains_or_refuses(path, messages, tools, wanted, unwanted):
    """Whether the template takes the chat. If so, each answer has what is wanted and nothing of the other turns."""
    try:
        spans = trained(path, messages, tools)
    except BadRow:
        return False
    for span, words in zip(spans, wanted, strict=True):
        assert all(word in span for word in words) and not any(word in span for word in unwanted), span
    return True


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
@pytest.mark.slow
def test_every_bundled_template():
    """One loop, so that each template is compiled once. With -s it prints the figures in docs/masks.md."""
    thoughts = chat("First?", "Alpha", "Second?", "Beta")
    thoughts[1]["reasoning_content"], thoughts[3]["reasoning_content"] = "ponder one", "ponder two"
    calls = [
        {"role": "user", "content": "Umbrella?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "drizzle", "name": "get_weather", "tool_call_id": "call12345"},
        {"role": "assistant", "content": "Take one"},
    ]
    reasoning, tools = set(), set()
    for path in TEMPLATES:
        try:
            check_plain_chats(path)
            if path.stem.endswith("_training"):
                check_against_generation_markers(path)
            wanted = [("ponder one", "Alpha"), ("ponder two", "Beta")]
            if trains_or_refuses(path, thoughts, None, wanted, ["First?", "Second?"]):
                reasoning.add(path.stem)
            if trains_or_refuses(
                path, calls, [TOOL], [("get_weather", "Oslo"), ("Take one",)], ["Umbrella", "drizzle"]
            ):
                tools.add(path.stem)
                assert trained(path, calls, [TOOL["function"]]) == trained(path, calls, [TOOL])
                assert trained(path, calls, [{"name": "get_weather"}]) == trained(path, calls, [TOOL])
        except Exception as error:
            error.add_note(f"template: {path.name}")
            raise
    print(f"{len(TEMPLATES)} templates train plain chats, {len(reasoning)} reasoning and {len(tools)} tool calls.")
    print("They refuse reasoning:", *(path.stem for path in TEMPLATES if path.stem not in reasoning))
    print("They refuse tools:", *(path.stem for path in TEMPLATES if path.stem not in tools))
    assert reasoning >= {"qwen3", "gptoss", "glm4moe", "smollm2", "lfm2_v3", "deepseek_r1_distill_training"}
    assert tools >= {"qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "gemma4"}
    assert "smollm2" not in tools


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3_1_v2", ["A<|eot_id|>", "B<|eot_id|>"]),
        ("phi3", ["A<|end|>", "B<|end|>"]),
        ("cohere2", ["A<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", "B<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("glm4_7", ["</think>A<|user|>", "</think>B<|user|>"]),
        ("gptoss", ["<|channel|>final<|message|>A<|return|>", "<|channel|>final<|message|>B<|return|>"]),
        ("qwen3", ["A<|im_end|>", "<think>\n\n</think>\n\nB<|im_end|>"]),
    ],
)
def test_unusual_turn_endings(name, expected):
    assert trained(TEMPLATES[0].with_stem(name), chat("one", "A", "two", "B")) == expected
