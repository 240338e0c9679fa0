"""Each service's layout gives the very tokens of the same chat written plainly. The rows are model-written."""

import json

import pytest

from hftrain.errors import UserError
from tests.data.rows import assistant, call, pasted, user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "tide", "description": "Tides", "parameters": SCHEMA}
PLAIN = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("When?"),
        assistant("Wait.", reasoning_content="Ask.", tool_calls=[call("tide", city="Lima"), call("tide", city="Ica")]),
        {"role": "tool", "content": '{"at": 6}'},
        {"role": "tool", "content": '{"at": 7}'},
        assistant("At six."),
    ],
}
CITIES = [("a", {"city": "Lima"}, 6), ("b", {"city": "Ica"}, 7)]
LAYOUTS = {
    "openai": {
        "functions": [TOOL],
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            user("When?"),
            assistant(
                "Wait.",
                reasoning="Ask.",
                refusal=None,
                tool_calls=[
                    {"id": id, "function": {"name": "tide", "arguments": json.dumps(json.dumps(city))}}
                    for id, city, _ in CITIES
                ],
            ),
            *({"role": "tool", "tool_call_id": id, "content": {"at": at}} for id, _, at in CITIES),
            assistant([{"type": "refusal", "refusal": "At six."}]),
        ],
    },
    "openai responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **TOOL}],
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "When?"}]}],
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Ask."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            *(
                {"type": "function_call", "call_id": i, "name": "tide", "arguments": json.dumps(c)}
                for i, c, _ in CITIES
            ),
            *({"type": "function_call_output", "call_id": i, "output": f'{{"at": {at}}}'} for i, _, at in CITIES),
            assistant("At six."),
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "tide", "description": "Tides", "input_schema": SCHEMA}],
        "messages": [
            user("When?"),
            assistant(
                [
                    {"type": "thinking", "thinking": "Ask.", "signature": "xyz"},
                    {"type": "text", "text": "Wait."},
                    *({"type": "tool_use", "id": id, "name": "tide", "input": city} for id, city, _ in CITIES),
                ]
            ),
            user(
                [
                    {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": f'{{"at": {at}}}'}]}
                    for id, _, at in CITIES
                ]
            ),
            assistant("At six."),
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "tide", "description": "Tides", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            user([{"text": "When?"}]),
            assistant(
                [
                    {"reasoningContent": {"reasoningText": {"text": "Ask."}}},
                    {"text": "Wait."},
                    *({"toolUse": {"toolUseId": id, "name": "tide", "input": city}} for id, city, _ in CITIES),
                ]
            ),
            user([{"toolResult": {"toolUseId": id, "content": [{"json": {"at": at}}]}} for id, _, at in CITIES]),
            assistant([{"text": "At six."}]),
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "ignored", "parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [TOOL]}],
        "contents": [
            {"role": "user", "parts": [{"text": "When?"}]},
            {
                "role": "model",
                "parts": [
                    *({"text": "Ask.", "thought": True}, {"text": "Wait."}),
                    *({"functionCall": {"name": "tide", "args": city}} for _, city, _ in CITIES),
                ],
            },
            {"parts": [{"function_response": {"name": "tide", "response": {"at": at}}} for _, _, at in CITIES]},
            {"role": "model", "parts": [{"text": "At "}, {"text": "six."}]},
        ],
    },
    "ms-swift": {
        "tools": json.dumps(PLAIN["tools"]),
        "messages": [
            *PLAIN["messages"][:2],
            assistant("Wait.", reasoning_content="Ask."),
            *({"role": "tool_call", "content": json.dumps({"name": "tide", "arguments": c})} for _, c, _ in CITIES),
            *({"role": "tool_response", "content": f'{{"at": {at}}}'} for _, _, at in CITIES),
            assistant("At six.", loss=True),
        ],
    },
    "a batch request": {"custom_id": "1", "body": PLAIN},
    "a chat under text": {"text": [*PLAIN["messages"][:2], assistant("At six.")]},
}
HISTORY = [user("Peru?"), assistant("Lima"), user("Chile?")]
DIALOGUE = "\n\nHuman: Peru?\n\nAssistant: Lima\n\nHuman: Chile?\n\nAssistant:"
GOOD, BAD = assistant("Santiago"), assistant("Talca")
GEMINI = [
    {"role": role, "parts": [{"text": t["content"]}]} for role, t in zip(("user", "model") * 2, HISTORY, strict=False)
]
PAIRS = {
    "openai": {"input": {"messages": HISTORY}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "hh-rlhf": {"chosen": f"{DIALOGUE} Santiago", "rejected": f"{DIALOGUE} Talca"},
    "a dialogue as the prompt": {"prompt": DIALOGUE, "chosen": " Santiago", "rejected": " Talca"},
    "history": {"instruction": "Chile?", "history": [["Peru?", "Lima"]], "chosen": "Santiago", "rejected": "Talca"},
    "history and whole chats": {"history": HISTORY[:2], "chosen": [HISTORY[2], GOOD], "rejected": [HISTORY[2], BAD]},
    "ms-swift": {"messages": [*HISTORY, GOOD], "rejected_response": "Talca"},
    "ms-swift, whole": {"messages": [*HISTORY, GOOD], "rejected_messages": [*HISTORY, BAD]},
    "ms-swift, older": {
        "query": "Chile?",
        "history": [["Peru?", "Lima"]],
        "response": "Santiago",
        "rejected_response": "Talca",
    },
    "the chosen chat again": {"messages": [*HISTORY, GOOD], "chosen": "Santiago", "rejected": "Talca"},
    "bedrock": {
        "messages": [
            *HISTORY,
            {
                "role": "assistant",
                "candidates": [
                    {"content": [{"text": "Talca"}], "preferenceLabel": "non-preferred"},
                    {"content": [{"text": "Santiago"}], "preferenceLabel": "preferred"},
                ],
            },
        ]
    },
    "gemini": {
        "contents": GEMINI,
        "completions": [
            {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
            for score, text in ((1, "Santiago"), (0, "Talca"))
        ],
    },
}


def as_table(row):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    return ",".join(row) + "\n" + ",".join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"


@pytest.mark.parametrize("name", LAYOUTS)
def test_chats(inspect, name):
    plain = {"messages": LAYOUTS[name]["text"]} if "text" in LAYOUTS[name] else PLAIN
    expected = inspect([plain]).examples
    assert inspect([LAYOUTS[name]]).examples == expected
    assert inspect([LAYOUTS[name] | {"id": 1}], "data.streaming=true").examples == expected


def test_the_plain_chat_is_what_it_should_be(inspect):
    calls = 'CALL tide {"city": "Lima"}CALL tide {"city": "Ica"}'
    assert inspect([PLAIN]).trained == [f"<think>\nAsk.\n</think>\n\nWait.{calls}", "At six."]


@pytest.mark.parametrize("name", PAIRS)
def test_preferences(inspect, name):
    expected = inspect([{"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]}], "method=dpo")
    assert expected.trained == ["Santiago", "Talca"] and "Peru?" in expected.text
    assert inspect([PAIRS[name]], "method=dpo").examples == expected.examples


@pytest.mark.parametrize("row", [LAYOUTS["gemini"], LAYOUTS["bedrock"], LAYOUTS["anthropic"], PAIRS["openai"]])
def test_a_table_holds_the_same_structures_as_text(inspect, row):
    assert inspect(as_table(row), name="rows.csv").examples == inspect([row]).examples


@pytest.mark.parametrize(
    "text",
    [
        "Human: Peru?\n\nAssistant: Lima",
        "### Human: Peru?### Assistant: Lima",
        "USER: Peru?\nASSISTANT: Lima\nUSER: Thanks",
        "User: Peru?\nAssistant: Lima\n",
    ],
)
def test_a_dialogue_in_one_string(inspect, text):
    for column in ("text", "chat"):
        result = inspect([{column: text}])
        assert result.trained == ["Lima"] and "user\nPeru?<" in result.text and result.counts["transcript"] == 1
    for keep in ("data.literal=true", "data.columns.text=text", "method=contraclm"):
        assert inspect([{"text": text}], keep).trained == [text]
    assert inspect(text, name="notes.txt").trained == [text]


def test_a_dialogue_to_summarise_stays_one_turn(inspect):
    text = "User: Peru?\nAssistant: Lima"
    assert f"user\n{text}<" in inspect([{"prompt": text, "completion": "Geography"}]).text
    assert f"user\n{text}<" in inspect([{"text": text, "label": "Geography"}]).text


@pytest.mark.parametrize(
    "answer",
    [
        {"city": "Lima", "tags": ["a", "b"]},
        {"text": "Lima"},
        {"type": "image", "file": "x"},
        [{"type": "CITY", "text": "Lima"}],
        [{"text": "Lima", "label": "CITY"}],
        {"staff": [{"role": "cook", "content": "happy"}]},
        [],
    ],
)
def test_an_answer_that_is_meant_as_json(inspect, answer):
    assert inspect([{"prompt": "Peru?", "completion": answer}]).trained == [json.dumps(answer)]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Peru?", "answer": ["Lima", "City of Kings"]},
        {"question": "Peru?", "answer": {"text": ["Lima"], "answer_start": [3]}},
        {"question": "Peru?", "answer": {"aliases": ["Kings"], "value": "Lima"}},
        {"question": "Peru?", "answer": [{"text": "Lima"}]},
        {"question": "Peru?", "response": {"choices": [{"message": assistant("Lima")}]}},
        {"question": ["Peru?", "Chile?"], "answer": "Lima"},
        {"question": "Peru?", "context": ["A text."], "answer": "Lima"},
    ],
)
def test_an_ambiguous_structure_is_refused_with_two_remedies_that_work(inspect, row):
    with pytest.raises(UserError, match=r"line 1.*data\.literal=true") as error:
        inspect([row])
    result = inspect([row], *pasted(error))
    assert result.trained == ["Lima"] and '["' not in result.text
    assert all(json.dumps(value).strip('"') in inspect([row], "data.literal=true").text for value in row.values())


def test_a_list_in_a_named_column_is_json_with_a_warning(inspect):
    result = inspect([{"question": "Peru?", "cities": ["Lima", "Ica"]}], "data.columns.completion=cities")
    assert result.trained == ['["Lima", "Ica"]'] and "list written as its JSON text" in result.said


@pytest.mark.parametrize("content", [["Lima", "Ica"], {"text": "Lima"}, [{"type": "CITY", "text": "Lima"}]])
def test_an_ambiguous_message_is_refused(inspect, content):
    row = {"messages": [user("Peru?"), assistant(content)]}
    with pytest.raises(UserError, match=r"message 2.*data\.literal=true"):
        inspect([row])
    assert inspect([row], "data.literal=true").trained == [json.dumps(content)]


@pytest.mark.parametrize(
    "part",
    [
        {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
        {"image": {"format": "png", "source": {"s3Location": {"uri": "s3://a"}}}},
        {"type": "input_audio", "input_audio": {"data": "AAAA"}},
        {"type": "tool_result", "content": [{"type": "image", "source": {"data": "AAAA"}}]},
    ],
)
def test_a_media_part_is_refused(inspect, part):
    with pytest.raises(UserError, match="text only"):
        inspect([{"messages": [user([{"text": "What?"}, part]), assistant("A fig.")]}])


SQUAD = {"id": "1", "title": "Peru", "context": "Lima is big.", "question": "What is big?"}
NESTED = {"question": "What is big?", "id": "1", "answers": [{"answer_start": 0, "text": "Lima"}]}
ARTICLE = {"title": "Peru", "paragraphs": [{"context": "Lima is big.", "qas": [NESTED] * 2}] * 2}


@pytest.mark.parametrize(
    ("rows", "examples"),
    [
        ([SQUAD | {"answers": {"text": ["Lima", "lima"], "answer_start": [0, 0]}}], 1),
        (as_table(SQUAD | {"answers": {"text": ["Lima"], "answer_start": [0]}}), 1),
        ([{"version": "1.1", "data": [ARTICLE, ARTICLE]}], 8),
        ([{"uid": "x", "dialog": [user("What is big? Lima is big."), assistant("Lima")]}], 1),
        ([{"reply": "Lima", "id": 4, "ask": "What is big? Lima is big."}], 1),
    ],
)
def test_a_suggested_mapping_is_right_when_pasted(inspect, rows, examples):
    with pytest.raises(UserError) as error:
        inspect(rows)
    result = inspect(rows, *pasted(error))
    assert result.trained == ["Lima"] * examples and "What is big?" in result.text and "Lima is big." in result.text


def test_a_hint_keeps_a_detail_that_only_later_rows_fill(inspect):
    rows = [{"task": "Add", "instances": [{"input": text, "output": "3"}]} for text in ("", "1 and 2")]
    with pytest.raises(UserError) as error:
        inspect(rows)
    assert "1 and 2" in inspect(rows, *pasted(error)).text


def test_a_hint_suits_the_method_and_does_not_guess_wildly(inspect):
    rows = [{"team": "red", "words": "a long ticket"}, {"team": "blue", "words": "another ticket"}]
    with pytest.raises(UserError) as error:
        inspect(rows, "method=classify")
    assert [example["label"] for example in inspect(rows, "method=classify", *pasted(error)).examples] == [
        "red",
        "blue",
    ]
    with pytest.raises(UserError, match=r"prompt=q data.columns.chosen=COLUMN data.columns.rejected=COLUMN"):
        inspect([{"q": "a", "first": "b", "second": "c"}], "method=dpo")
    with pytest.raises(UserError, match=r"prompt=COLUMN data.columns.completion=COLUMN"):
        inspect([{"author": "a", "first": "b", "second": "c"}])


def test_a_stream_of_articles_resumes_at_the_exact_question(inspect):
    articles = [
        {"paragraphs": [{"context": "c", "qas": [{"question": f"{a} {q}", "answer": "x"} for q in range(3)]}]}
        for a in range(4)
    ]
    first, second = (inspect(articles, "data.streaming=true", "data.shuffle_buffer=2").data.train for _ in range(2))
    [next(first) for _ in range(5)]
    second.load_state_dict(first.state_dict())
    assert [next(first) for _ in range(9)] == [next(second) for _ in range(9)]


def test_a_tables_answer_is_read_or_refused_as_it_would_be_in_json(inspect):
    pair = {
        "prompt": "Peru?",
        "chosen": {"from": "gpt", "value": "Lima"},
        "rejected": [{"type": "text", "text": "Ica"}],
    }
    assert inspect(as_table(pair), "method=dpo", name="rows.csv").trained == ["Lima", "Ica"]
    for answer in ("['Lima', 'Kings']", "{'aliases': ['Kings'], 'value': 'Lima'}"):
        table = as_table({"question": "Peru?", "answer": answer})
        with pytest.raises(UserError, match="accepted answers") as error:
            inspect(table, name="rows.csv")
        assert inspect(table, *pasted(error), name="rows.csv").trained == ["Lima"]
    for answer in ('{"city":"Lima"}', '["Lima"]'):
        assert inspect(as_table({"question": "Peru?", "answer": answer}), name="rows.csv").trained == [answer]


def test_a_dialogue_that_the_prompt_asks_for_or_judges_stays_text(inspect):
    written = "User: Hi\nAssistant: Hello"
    assert inspect([{"prompt": "Write a chat", "chosen": written, "rejected": "No."}], "method=dpo").trained == [
        written,
        "No.",
    ]
    judged = f"{written}\n\nRate the assistant:"
    assert f"user\n{judged}<" in inspect([{"prompt": judged, "completion": "5"}]).text
    with pytest.raises(UserError, match="last answer in 'chosen' is empty"):
        inspect([{"chosen": DIALOGUE, "rejected": f"{DIALOGUE} Talca"}])


@pytest.mark.parametrize(
    "row",
    [
        {"conversation": HISTORY[:2], "question": "Chile?", "answer": "Santiago"},
        {"messages": HISTORY[:2], "prompt": "Chile?", "chosen": "Santiago", "rejected": "Talca"},
        {"history": HISTORY, "prompt": "Chile?", "completion": "Santiago"},
        {"history": HISTORY, "prompt": "Chile?", "completion": "Santiago", "reasoning": "off"},
    ],
)
def test_earlier_turns_come_once_before_the_rows_own_prompt(inspect, row):
    assert inspect([row]).examples == inspect([{"prompt": HISTORY, "completion": "Santiago"}]).examples


@pytest.mark.parametrize(
    ("row", "method", "hint"),
    [
        ({"prompt": "a", "source": "web"}, "sft", "completion=COLUMN"),
        ({"prompt": "a", "chosen": "b", "source": "web"}, "dpo", "rejected=COLUMN"),
        ({"answer_text": "a", "query_text": "b"}, "sft", "prompt=query_text data.columns.completion=answer_text"),
        ({"query": "a", "answers": '[{"name": "f", "arguments": {"x": 1}}]'}, "sft", "completion=answers "),
        ({"mood": "positive", "said": "Great!"}, "classify", "text=COLUMN data.columns.label=COLUMN"),
        ({"text": "a", "labels": [1, 2]}, "classify", "label=labels "),
    ],
)
def test_hints_that_could_easily_be_wrong(inspect, row, method, hint):
    with pytest.raises(UserError, match=hint):
        inspect([row], f"method={method}")


def test_a_prefill_keeps_its_calls_when_the_rest_has_calls_too(read):
    answer = [assistant("Let me", prefix=True, tool_calls=[call("f")]), assistant(" look.", tool_calls=[call("g")])]
    (record,) = read(json.dumps({"messages": [user("Weather?"), *answer]}))
    assert record.messages[-1] == assistant("Let me look.", prefill=6, tool_calls=[call("f"), call("g")])
