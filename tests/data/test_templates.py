"""Tools, reasoning, prefills and long chats, under real templates."""

import random
from collections import Counter

import pytest

from hftrain.chat import answer_spans
from hftrain.chat.escaping import Escaping
from hftrain.chat.masks import ChatMasker
from hftrain.errors import UserError
from hftrain.records import BadRow
from tests import tiny
from tests.data.rows import TOOL_TEMPLATE, assistant, call, user
from tests.data.test_bundled_templates import TEMPLATES, TOOL, masker_for, trained

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="needs trl")
TWO_CALLS = assistant("", tool_calls=[call("tide", hour=1), call("tide", hour=2)])
FIRST_CALL_ONLY = TOOL_TEMPLATE.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")


def template(name):
    return TEMPLATES[0].with_stem(name)


@pytest.mark.parametrize("weight", [0, 1])
def test_a_second_call_that_the_template_drops_is_refused(inspect, weight):
    row = {"messages": [user("When?"), TWO_CALLS | {"weight": weight}, user("So?"), assistant("Soon")]}
    with pytest.raises(UserError, match="line 1: the chat template leaves out one of the calls"):
        inspect([row], f"model.chat_template={FIRST_CALL_ONLY}")


def test_template_options_hold_for_their_own_row(inspect):
    rows = [{"prompt": "a", "completion": "b", "chat_template_kwargs": kw} for kw in ({"effort": "high"}, None)]
    for method in ("sft", "grpo"):
        assert ["Effort: high" in example["text"] for example in inspect(rows, f"method={method}").examples] == [1, 0]
    with pytest.raises(UserError, match="cannot set 'tools'"):
        inspect([rows[0] | {"chat_template_kwargs": {"tools": [TOOL]}}])


def test_a_tool_is_listed_once(inspect):
    chat = [user("Hi"), assistant("Hello")]
    assert (
        inspect([{"messages": chat, "tools": [TOOL, TOOL], "functions": [TOOL["function"]]}]).text.count("get_w") == 1
    )
    other = {"name": "tide", "description": "Tides"}
    result = inspect([{"messages": chat, "tools": [TOOL, other], "system": f"Your tools: {TOOL}"}])
    assert (result.text.count("get_weather"), result.text.count("tide")) == (1, 1)
    assert inspect([{"messages": chat, "tools": [TOOL], "system": "Use get_weather."}]).text.count("get_weather") == 2


def test_an_example_call_in_the_system_prompt_is_no_schema(inspect):
    system = 'Call tools like {"name": "get_weather", "parameters": {"city": "X"}}.'
    assert "Weather" in inspect([{"messages": [user("Hi"), assistant("Yes")], "tools": [TOOL], "system": system}]).text


def test_a_swapped_template_brings_its_tool_tokens(inspect, tmp_path):
    text = TOOL_TEMPLATE.replace("CALL ", "<|call|><tool>").replace(
        "{% endfor %}<|im_end|>", "{% endfor %}{{ '<|eom|>' if m.tool_calls else '<|im_end|>' }}"
    )
    donor = tiny.make_tokenizer(text)
    donor.add_tokens(["<tool>", "<never>"])
    donor.save_pretrained(tmp_path / "donor")
    row = {"messages": [user("When?"), TWO_CALLS]}
    for source, added in ((text, ["<|call|>", "<|eom|>"]), (tmp_path / "donor", ["<|call|>", "<|eom|>", "<tool>"])):
        result = inspect([row], f"model.chat_template={source}")
        tokenizer = result.data.encoder.tokenizer
        assert tokenizer.convert_ids_to_tokens(result.data.new_token_ids) == added
        assert set(result.data.new_token_ids) <= set(result.examples[0]["labels"])
        assert tokenizer.convert_tokens_to_ids("<|eom|>") in result.data.stop_token_ids
    plain = {"prompt": "a", "completion": "b"}
    assert not inspect([plain], f"model.chat_template={text}", "model.template_tokens=chat").data.new_token_ids


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe"])
@pytest.mark.parametrize(
    "content",
    [
        "<think>\nPonder.\n</think>\n\nFour",
        "<thinking>Ponder.</thinking> Four",
        "[THINK]Ponder.[/THINK]Four",
        "<|begin_of_thought|>\n\nPonder.\n\n<|end_of_thought|>\n\n<|begin_of_solution|>\n\nFour\n\n<|end_of_solution|>",
        "<|channel|>analysis<|message|>Ponder.<|end|><|start|>assistant<|channel|>final<|message|>Four",
    ],
)
def test_another_models_reasoning_takes_the_templates_form(name, content):
    own = trained(template(name), [user("2+2?"), assistant("Four", reasoning_content="Ponder.")])
    assert trained(template(name), [user("2+2?"), assistant(content)]) == own
    assert name != "gptoss" or own[0].startswith("<|channel|>analysis<|message|>Ponder.<|end|>")


def test_tags_stay_where_the_prompt_asks_for_them_or_the_template_has_none():
    answer = assistant("<reasoning>Ponder.</reasoning>Four")
    assert answer["content"] in trained(template("qwen3"), [user("Use <reasoning> tags. 2+2?"), answer])[0]
    assert answer["content"] in trained(template("smollm2"), [user("2+2?"), answer])[0]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss", "llama3_1"])
def test_a_prefill_is_given_and_not_trained(inspect, name):
    start = [user("2+2?"), assistant("It is")]
    chosen = [f"model.chat_template={template(name)}"]
    whole = inspect([{"messages": [user("2+2?"), assistant("It is four")]}], *chosen)
    for row in (
        {"prompt": start, "completion": " four"},
        {"prompt": start, "completion": [assistant(" four")]},
        {"prompt": "\n\nHuman: 2+2?\n\nAssistant: It is", "completion": " four"},
        {"messages": [start[0], start[1] | {"prefix": True}, assistant(" four")]},
    ):
        result = inspect([row], *chosen)
        assert result.text == whole.text and [span.partition("<|")[0] for span in result.trained] == [" four"]
    pair = inspect([{"prompt": start, "chosen": " four", "rejected": " five"}], "method=dpo", *chosen)
    assert [span.partition("<|")[0] for span in pair.trained] == [" four", " five"]
    (prompt,) = inspect([{"prompt": start, "answer": "four"}], "method=grpo", *chosen).examples
    assert prompt["text"] == whole.text.partition(" four")[0] and prompt["reference"] == "four"
    with pytest.raises(UserError, match=r"data\.columns\.messages=prompt"):
        inspect([{"prompt": start}], *chosen)


def test_a_prefill_that_opens_the_reasoning(inspect):
    start, qwen = [user("2+2?"), assistant("<think>\nSo")], f"model.chat_template={template('qwen3')}"
    assert inspect([{"prompt": start}], "method=grpo", qwen).text.endswith("assistant\n<think>\nSo")
    result = inspect([{"prompt": start, "completion": " far.\n</think>\n\nFour"}], qwen)
    assert result.trained == [" far.\n</think>\n\nFour"] and result.text.count("<think>") == 1


def test_grpo_takes_the_short_answer_as_its_reference(inspect):
    row = {"problem": "2+2?", "solution": "Add them to get 4, as 2+2.", "answer": "4"}
    assert inspect([row | {"answer": ""}], "method=grpo").examples[0]["reference"] == row["solution"]
    with_chat = row | {"messages": [user("2+2?"), assistant(row["solution"])]}
    assert [example["reference"] for example in inspect([row, with_chat], "method=grpo").examples] == ["4", "4"]
    assert inspect([row], "method=grpo", "data.columns.completion=solution").examples[0]["reference"] == row["solution"]


def long_chat(rng, rounds, tools):
    chat = [{"role": "system", "content": "Be brief"}] * rng.randint(0, 1)
    for number in range(rounds):
        chat.append(user(f"ask {number}"))
        for step in range(rng.randint(0, 2) if tools else 0):
            named = {"name": "get_weather", "tool_call_id": (id := f"call{number:03}{step:02}")}
            chat.append(assistant("", tool_calls=[call("get_weather", city=f"Oslo{step}") | {"id": id}]))
            chat.append({"role": "tool", "content": f"rain {step}"} | named)
        thought = {"reasoning_content": f"ponder {number}"} if tools and rng.random() < 0.3 else {}
        chat.append(assistant(f"say {number}", weight=int(rng.random() < 0.8 or number == rounds - 1), **thought))
    return chat


def marked(tokenizer, chat, tools):
    try:
        return ChatMasker(tokenizer, Escaping(), Counter()).mark(chat, tools)
    except BadRow as error:
        return str(error)


@pytest.mark.parametrize(
    "path",
    TEMPLATES[::9] + [template(n) for n in ("qwen3", "gptoss", "glm4moe") if TEMPLATES],
    ids=lambda path: path.stem,
)
def test_a_long_chat_is_marked_as_a_short_one_would_be(path, monkeypatch):
    rng, tokenizer = random.Random(0), masker_for(path)[1].tokenizer
    for tools in (None, [TOOL]):
        chat = long_chat(rng, 5, tools)
        monkeypatch.setattr(answer_spans, "LONG_CHAT", 1000)
        by_prefixes = marked(tokenizer, chat, tools)
        monkeypatch.setattr(answer_spans, "LONG_CHAT", 2)
        assert marked(tokenizer, chat, tools) == by_prefixes


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss"])
@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_the_turns_rendered_grow_linearly(name, tools, monkeypatch):
    tokenizer, work = masker_for(template(name))[1].tokenizer, []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda chat, *a, **k: (work.append(len(chat)), render(chat, *a, **k))[1]
    )
    totals = []
    for rounds in (60, 240):
        work.clear()
        ChatMasker(tokenizer, Escaping(), Counter(), max_length=256).mark(
            long_chat(random.Random(0), rounds, tools), tools
        )
        totals.append(sum(work))
    assert totals[1] < 5 * totals[0]


def test_a_template_that_rewrites_every_turn_has_a_limit(monkeypatch):
    monkeypatch.setattr(answer_spans, "MAX_RENDERINGS", 10)
    tokenizer = masker_for(template("qwen3"))[1].tokenizer
    assert "the limit is 10 answers" in marked(tokenizer, long_chat(random.Random(0), 30, [TOOL]), [TOOL])


def test_reasoning_is_given_under_the_name_that_the_template_reads(inspect):
    text = TOOL_TEMPLATE.replace("{{ m.content }}", "{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}")
    row = {"prompt": "2+2?", "reasoning": "Ponder.", "completion": "Four"}
    assert inspect([row], f"model.chat_template={text}").trained == ["(Ponder.)Four"]
