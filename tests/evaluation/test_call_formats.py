"""Tool calls are read back, and judged, under every chat template that can train them."""

import json
import random

import pytest

from hftrain.chat.call_format import call
from hftrain.chat.calls import ToolCalls
from hftrain.chat.escaping import Escaper, Escaping
from hftrain.chat.expected_calls import ExpectedCalls
from hftrain.chat.prompts import Prompts
from hftrain.chat.tokens import decode, runs
from hftrain.data.tokenizer import DEFAULT_TEMPLATE
from hftrain.evaluation import rewards
from hftrain.records import BadRow, Record
from hftrain.rows.tools import wrapped
from tests import tiny
from tests.data.rows import TOOL_TEMPLATE, assistant, user
from tests.data.test_bundled_templates import TEMPLATES, masker_for

ARGUMENTS = {
    **{"city": 'New "York", it\'s\\n\n  東京 ', "zip": "0123", "code": "  f(a=1)\n", "empty": "", "word": "true"},
    **{"days": 3, "exact": True, "unit": None, "hours": ["a'b", 1.5], "more": {"k": "v, w", "z": False}},
}
CALLS = [call("get_weather", ARGUMENTS), call("ping", {}), call("math.add-up", {"x": -1})]
TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object", type(None): "null"}
TOOLS = [
    {
        "name": each["name"],
        "description": "Does it",
        "parameters": {
            "type": "object",
            "properties": {key: {"type": TYPES[type(value)]} for key, value in each["arguments"].items()},
        },
    }
    for each in CALLS
]


def template(calls):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def each_call(text, separator=""):
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{text}{{{{ '{separator}' if not loop.last }}}}{{% endfor %}}"  # noqa: E501


# Styles that trl has no template for.
OTHERS = {
    "default": DEFAULT_TEMPLATE,
    "words": TOOL_TEMPLATE,
    "list_with_ids": template("[TOOL_CALLS] [" + each_call('{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", ") + "]"),
    "name_and_id": template(each_call("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}")),
    "numbered": template(each_call("<call>functions.{{ f.name }}:{{ loop.index0 }}<args>{{ f.arguments | tojson }}")),
    "openai": template(each_call("<c>{{ {'arguments': f.arguments | tojson, 'name': f.name} | tojson }}</c>")),
    "python_dict": template(each_call("<c>{{ f }}</c>")),
    "name_as_key": template("<calls>[" + each_call("{{ {f.name: f.arguments} | tojson }}", ", ") + "]</calls>"),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    for name, text in OTHERS.items():
        (folder / f"{name}.jinja").write_text(text)
    return {path.stem: path for path in [*sorted(folder.iterdir()), *TEMPLATES]}


def prompts_for(paths, name):
    if name not in paths:
        pytest.skip("needs trl")
    masker, tokenize = masker_for(paths[name])
    return Prompts(tokenize.tokenizer, tokenize, masker, Escaper(tokenize.tokenizer, Escaping(), masker._counts))


def chat_with(calls, content="", **more):
    made = [{"id": f"call0000{at}", "type": "function", "function": each} for at, each in enumerate(calls)]
    return [user("Umbrella?"), assistant(content, **more, **({"tool_calls": made} if made else {}))]


def trained_ids(prompts, chat, tools):
    """What SFT trains, which is a perfect model's reply and then its stop token."""
    sequence = prompts.tokenize(prompts.masker.mark(chat, tools))[-1]
    return [ids for is_trained, ids in runs(*sequence) if is_trained][-1]


def expected_of(prompts, chat, tools=None):
    return ExpectedCalls.of(prompts.question(Record(messages=chat, tools=tools)), prompts)


def check_template(prompts):
    """Whether it trains any of the calls."""
    trains, thought = False, {"reasoning_content": "Hmm."}
    for calls, content, more in [
        (CALLS, "Wait.", {}),
        (CALLS[::-1], "", {}),
        (CALLS[:1], "", {}),
        (CALLS[1:2], "", thought),
    ]:
        chat = chat_with(calls, content, **more)
        for tools in (TOOLS, None):
            try:
                ids = trained_ids(prompts, chat, tools)
            except BadRow:
                continue
            trains, reply, expected = True, prompts.decode(ids[:-1]), expected_of(prompts, chat, tools)
            assert reply == expected.written
            assert prompts.calls.read(reply, TOOLS).shown == calls
            assert expected.score(f"Well. {reply}") == 1
            assert expected.score(reply.replace(calls[0]["name"], "other")) == 0
            assert "days" not in reply or expected.score(reply.replace("1.5", "1.6")) == 0
            assert expected_of(prompts, chat_with([], "No."), tools).score(reply) == 0
            assert rewards.tool_calls([""], [ids], [expected.to_json()], prompts.tokenizer) == [1]
            if not expected.has_special_tokens:
                text = prompts.tokenizer.decode(ids, skip_special_tokens=True)
                assert rewards.tool_calls([text], None, [expected.to_json()]) == [1]
            break
    if trains:
        words = prompts.decode(trained_ids(prompts, chat_with([], 'Use ping (it is free) or {"a": 1}.'), None)[:-1])
        assert expected_of(prompts, chat_with([], "No.")).score(words) == 1
        assert expected.score(words) == 0
    return trains


@pytest.mark.slow
def test_a_perfect_reply_scores_1_and_a_wrong_one_0_under_every_template_that_trains_calls(paths):
    """With -s it prints the figure in docs/evaluation.md."""
    training = set()
    for name in paths:
        try:
            training |= {name} if check_template(prompts_for(paths, name)) else set()
        except Exception as error:
            error.add_note(f"template: {name}")
            raise
    print(f"{len(training - OTHERS.keys())} of trl's {len(TEMPLATES)} templates train calls.")
    assert training >= OTHERS.keys()
    assert not TEMPLATES or training >= {"qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "gemma4", "lfm2_2_5"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "llama3_1", "glm4moe", "gptoss"])
def test_it_agrees_with_the_response_parser_of_transformers(paths, name):
    prompts, calls = prompts_for(paths, name), [call("get_weather", {"city": "São Paulo", "days": 3, "hours": [1, 2]})]
    tokenizer = tiny.make_tokenizer(paths[name].read_text())
    pytest.importorskip("trl.chat_template_utils").add_response_schema(tokenizer)
    ids, prefix = trained_ids(prompts, chat_with(calls), TOOLS), prompts.masker.prompt([user("Umbrella?")], TOOLS)
    tools = list(map(wrapped, TOOLS))
    theirs = tokenizer.parse_response(decode(prompts.tokenizer, ids), prefix=prefix, tools=tools)["tool_calls"]
    assert prompts.calls.read(prompts.decode(ids[:-1]), TOOLS).calls == [each["function"] for each in theirs] == calls


def test_a_response_template_reads_what_the_chat_template_writes_otherwise():
    tokenizer, reply = tiny.make_tokenizer(DEFAULT_TEMPLATE), '<do ping>{"a": 1}</do>'
    assert ToolCalls(tokenizer).read(reply, None).calls == []
    field = {"open_pattern": r"<do (?P<name>\w+)>", "close": "</do>", "repeats": True, "content": "json"}
    field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "Assistant:", "fields": {"tool_calls": field, "content": {}}}
    assert ToolCalls(tokenizer).read(reply, None).calls == [call("ping", {"a": 1})]
    assert ToolCalls(tokenizer).read("<do ping>{oops</do>", None).calls == []


def hermes(*texts):
    return "".join(f"<tool_call>{text}</tool_call>" for text in texts)


F, G = '{"name": "f", "arguments": {"a": 100, "b": [true, "1"]}}', '{"name": "g", "arguments": {}}'


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        (hermes(G, F), 1),
        (f"First {hermes(F)} and then {hermes(G)}. Done", 1),
        (hermes('{ "arguments":{"b":[ true,"\\u0031" ],\n"a":1.0e2},"name":"f"}', G), 1),
        (f"<think>{hermes(G)}</think>{hermes(F, G)}", 1),
        (f"<think>{hermes(F, G)}", 0),
        (hermes(F), 0),
        (hermes(F, G, G), 0),
        (hermes(F, G, "oops"), 0),
        (hermes(F, G).removesuffix("</tool_call>"), 0),
        (F + G, 0),
        (hermes(F.replace("true", "1"), G), 0),
        (hermes(F.replace("true", "True"), G), 0),
        (hermes(F.replace('"1"', "1"), G), 0),
        (hermes(F.replace('true, "1"', '"1", true'), G), 0),
        (hermes(F.replace('"a": 100', '"a": 1, "a": 100'), G), 0),
        (hermes(F.replace('"a": 100', '"a": 100, "c": null'), G), 0),
        (hermes(F.replace("100", "[" * 5000), G), 0),
        ("", 0),
    ],
    ids=range(18),
)
def test_what_counts_as_the_same_calls(paths, reply, score):
    assert expected_of(prompts_for(paths, "qwen2_5"), chat_with([json.loads(F), json.loads(G)])).score(reply) == score


def test_the_reference_says_which_values_without_quotes_are_text(paths):
    prompts = prompts_for(paths, "qwen3_coder")
    for value, score in (("1.50", 0), (1.5, 1)):
        expected = expected_of(prompts, chat_with([call("f", {"a": value})]))
        assert expected.score(expected.written.replace(str(value), "1.500")) == score


def test_a_format_that_cannot_be_read_is_compared_as_text(tmp_path):
    (path := tmp_path / "odd.jinja").write_text(template(each_call("{{ f.arguments | tojson }} to {{ f.name }}")))
    prompts = prompts_for({"odd": path}, "odd")
    expected = expected_of(prompts, chat_with(CALLS))
    assert not prompts.calls.can_read
    assert (expected.score(expected.written), expected.score("ping")) == (1, 0)


@pytest.mark.parametrize("name", ["default", "llama3_1", "qwen3_coder", "gemma4", "lfm2_2_5", "deepseekv4_1_flash"])
def test_no_damage_to_a_reply_raises_or_gives_calls_that_cannot_be_written(paths, name):
    prompts, rng = prompts_for(paths, name), random.Random(0)
    whole = expected_of(prompts, chat_with(CALLS[:1])).written
    for _ in range(500):
        at, junk = (
            rng.randrange(len(whole)),
            rng.choice(["", "NaN", "1e999", "\\ud800", "\0", " " * 3000, *"{}[]\"'\\,:="]),
        )
        calls = prompts.calls.read(whole[:at] + junk + whole[at + rng.choice([0, 1, 5, 999]) :], None).shown
        json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()
