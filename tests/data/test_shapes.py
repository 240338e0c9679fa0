"""Every layout of a row becomes the one record shape."""

import json

import pytest

from hftrain.errors import UserError

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def record(read):
    return lambda row, **options: read(json.dumps(row), **options)[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ANSWER], "id": 3},
        [USER, ANSWER],
        [{"content": "Hi", "role": "user"}, ANSWER],
        {"prompt": json.dumps([USER], sort_keys=True), "completion": repr([ANSWER])},
        {"messages": repr([USER, ANSWER])},
        {"messages": [USER], "response": "Hello"},
        {"messages": [USER, ANSWER], "answer": "42"},
        {"messages": json.dumps([USER, ANSWER])},
        {"messages": [USER | {"content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}, ANSWER]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello", "weight": 1}]},
        {"instruction": "Hi", "input": "", "output": "Hello", "text": "Below is an instruction"},
        {"input": "Hi", "output": "Hello"},
        {"Question": "Hi", "Answer": "Hello"},
        {"prompt": [USER], "completion": [ANSWER]},
        {"prompt": "Hi", "completion": "Hello", "messages": None},
    ],
)
def test_chats(record, row):
    assert record(row).messages == [USER, ANSWER]
    assert record(row, system="Be brief.").messages == [SYSTEM, USER, ANSWER]
    assert record(row).prompt_and_reference() == ([USER], "Hello")


def test_a_rows_own_system_prompt_wins(record):
    assert record({"messages": [SYSTEM | {"role": "developer"}, USER]}, system="x").messages == [SYSTEM, USER]
    assert record({"system": "Be brief.", "prompt": "Hi"}, system="x").prompt_and_reference() == ([SYSTEM, USER], None)


@pytest.mark.parametrize("answer", [{"from": "Oslo", "to": "Rome"}, [{"role": "user", "name": "Ann"}], [{"a": 1}]])
def test_structured_answers_are_not_chats(record, answer):
    for value in (answer, json.dumps(answer)):
        assert record({"prompt": "Hi", "completion": value}).messages[1]["content"] == json.dumps(answer)
    assert record({"prompt": "Hi", "completion": repr(answer)}).messages[1]["content"] == repr(answer)


def test_rows_that_start_with_a_role_are_not_one_chat(pairs):
    assert pairs(json.dumps([{"role": "cook", "prompt": "a", "completion": "b"}] * 2)) == [("a", "b")] * 2


@pytest.mark.parametrize("key", ["loss", "train", "training"])
def test_other_tools_switches_leave_an_answer_out(record, key):
    assert record({"messages": [USER, ANSWER | {key: False}]}).messages[1] == ANSWER | {"weight": 0}


def test_a_lone_category_is_the_label(record):
    assert record({"id": 1, "text": "a", "category": "b"}).label == "b"
    assert record({"text": "a", "category": "b", "url": "c"}).label is None
    assert record({"text": "a", "prompt": None, "completion": None}).label is None


def test_alpaca_input_and_history(record):
    row = {"instruction": "Add", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]]}
    assert record(row).messages[:3] == [USER, ANSWER | {"weight": 0}, {"role": "user", "content": "Add\n\n1 2"}]


def test_tool_calls_in_each_layout(record):
    call = {"name": "f", "arguments": '{"b": 1, "a": "2"}'}
    expected = [{"type": "function", "function": {"name": "f", "arguments": {"b": 1, "a": "2"}}}]
    for turn in (
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
        {"role": "assistant", "function_call": call},
        {"from": "function_call", "value": json.dumps(call)},
    ):
        read = record({"messages": [USER, turn], "tools": '[{"name": "f"}]'})
        assert read.messages[1] == {"role": "assistant", "content": "", "tool_calls": expected}
        assert read.tools == [{"name": "f"}]


def test_preference_pairs(record):
    worse = ANSWER | {"content": "Go away"}
    for row in (
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": worse},
        {"prompt": "Hi", "chosen": [USER, ANSWER], "rejected": [USER, worse]},
        {"chosen": [USER, ANSWER], "rejected": [USER, worse]},
    ):
        pair = record(row)
        assert (pair.messages, pair.chosen, pair.rejected) == ([USER], [ANSWER], [worse])


def test_text_labels_and_tokens(record):
    labelled = record({"premise": "a", "hypothesis": "b", "label": 0})
    assert (labelled.text, labelled.text_pair, labelled.label) == ("a", "b", "0")
    assert record({"prompt": "Hi", "completion": "Hello", "label": False}).label == "false"
    tokens = record({"input_ids": [5, 6, 7, 0], "completion_mask": [0, 1, 1, 1], "attention_mask": [1, 1, 1, 0]})
    assert (tokens.input_ids, tokens.labels) == ([5, 6, 7], [-100, 6, 7])


def test_columns_take_nested_fields_and_format_strings(record):
    row = {"Task Name": "Add {x}", "instances": [{"input": 1.5, "output": "3"}], "messages": [USER, ANSWER]}
    columns = {"prompt": r"{task name}\n{{{instances[0].input}}}", "completion": "instances.0.output"}
    assert [turn["content"] for turn in record(row, columns=columns).messages] == ["Add {x}\n{1.5}", "3"]
    assert record({"text": "Hi", "intent": "Hello"}, columns={"completion": "intent"}).messages == [USER, ANSWER]
    assert record({"prompt": "a", "completion": "b"}, columns={"text": "{prompt} {completion}"}).text == "a b"


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"a": "x", "b": [{"c": 1}]}, {}, "a, b.0.c. Say which is which, as in data.columns.prompt=a"),
        (
            {"question": "q", "answer": "a", "solution": "s"},
            {},
            "completion=answer or data.columns.completion=solution",
        ),
        (
            {"task": "a", "instances": [{"input": "b", "output": "c"}]},
            {},
            r"'data.columns.prompt={task}\n\n{instances.0.input}' data.columns.completion=instances.0.output",
        ),
        ({"prompt": "[{'role': 'user', 'content': 'a'}\n {'role': 'user'}]", "completion": "b"}, {}, "not valid JSON"),
        ({"messages": [USER, ANSWER], "x": "b"}, {"completion": "x"}, "ends with an answer"),
        ({"title": "a", "body": "b"}, {"text": "bodi"}, "Did you mean body?"),
        ({"prompt": None, "completion": "b"}, {}, "'prompt' is null"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, {}, "message 1: the role 'narrator'"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, {}, "text only"),
        ({"messages": [USER, ANSWER | {"weight": 0.5}]}, {}, "message 2: its weight is 0.5"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, "labels has 1 items"),
    ],
)
def test_rows_that_are_not_evident(record, row, columns, message):
    with pytest.raises(UserError, match="line 1") as error:
        record(row, columns=columns)
    assert message in str(error.value)


def test_a_labelled_text_gets_its_rows_or_its_sources_system_prompt(record):
    row = {"text": "Hi", "label": "Hello"}
    assert record(row, system="Be brief.").prompt_and_reference() == ([SYSTEM, USER], "Hello")
    assert record(row | {"system": "Be brief."}, system="Other").prompt_and_reference() == ([SYSTEM, USER], "Hello")
