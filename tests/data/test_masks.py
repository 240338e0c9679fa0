"""The trained tokens decode to exactly the answers and their stop tokens."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from hftrain.config.schema import Config
from hftrain.data.tokenizer import DEFAULT_TEMPLATE
from hftrain.methods.sft import SftEncoder
from hftrain.readers.json_rows import parse
from hftrain.records import BadRow
from hftrain.rows.shapes import Shaper
from tests import tiny

END = "<|im_end|>"


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


def encoder_for(template=tiny.CHATML, tokenizer=None, max_length=512, **data):
    return SftEncoder(Config(data=data), tokenizer or tiny.make_tokenizer(template), max_length)


def encode(encoder, row):
    return [encoder.describe(example) for example in encoder.encode(Shaper(encoder.config.data).record("", row))]


def trained(encoder, row):
    return [span for example in encode(encoder, row) for span in example["trained"]]


def with_content(expression):
    return tiny.CHATML.replace("m['content']", expression)


def sentencepiece():
    """A tokenizer that puts a space before each text, adds BOS, and lacks most characters."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([" ".join(tiny.WORDS), *"QA:<>/\n"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = (
        "<s>Q: {{ messages[0].content }} A: {% if messages[1] %}{{ messages[1].content }}</s>{% endif %}"
    )
    return tokenizer


@pytest.mark.parametrize("template", [tiny.CHATML, with_content("m['content'] | trim"), DEFAULT_TEMPLATE])
def test_random_chats(template):
    rng, encoder = random.Random(0), encoder_for(template)
    clean = str.strip if "trim" in template else str
    pieces = ["yes", "assistant", " ", "\n", "é", "東", "<|im_end|>", "<|im_start|>assistant\n", "<|endoftext|>", "{{"]
    for _ in range(100):
        texts = ["".join(rng.sample([*rng.choices(pieces, k=3), "no"], 4)) for _ in range(rng.randint(2, 7))]
        row = chat(*texts)
        weights = [1] + [rng.randint(0, 1) for _ in texts[3::2]]
        for turn, weight in zip(row["messages"][1::2], weights, strict=True):
            turn["weight"] = weight
        (example,) = encode(encoder, row)
        assert example["trained"] == [clean(a) + END for a, weight in zip(texts[1::2], weights, strict=True) if weight]
        assert example["labels"].count(2) == sum(weights) and 0 not in example["input_ids"]
        assert encoder.tokenizer.apply_chat_template(row["messages"], tokenize=False).startswith(example["text"])


def test_the_ids_are_the_tokenizers_own_alone_and_in_a_batch_that_shares_a_system_prompt():
    encoder, rows = encoder_for(), tiny.chat_rows(20)
    records = [Shaper(encoder.config.data).record("", row) for row in rows]
    batch = encoder.encode_batch(records)
    assert batch == [encoder.encode(record) for record in records]
    for row, (example,) in zip(rows, batch, strict=True):
        assert example["input_ids"] == encoder.tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert encoder.stop_token_ids == {2}


def test_one_bos_a_trained_pad_token_and_a_token_across_the_boundary():
    tokenizer = sentencepiece()
    encoder = encoder_for(tokenizer=tokenizer)
    (example,) = encode(encoder, chat("red", "cat </s> dog"))
    prompt = tokenizer.encode("<s>Q: red A: ", add_special_tokens=False)
    assert example["input_ids"][: len(prompt)] == prompt and example["labels"][: len(prompt)] == [-100] * len(prompt)
    assert example["trained"] == ["cat </s> dog</s>"] and example["text"].endswith("A: cat </s> dog</s>")
    assert (example["input_ids"].count(1), example["labels"].count(tokenizer.pad_token_id)) == (1, 1)
    for text in ("red cat", "<s>red cat</s>"):
        assert encode(encoder, {"text": text})[0]["input_ids"] == [*tokenizer.encode("red cat"), 2]
    with pytest.raises(BadRow, match="it loses '東'"):
        encode(encoder, chat("red", "cat 東"))


def test_special_tokens_are_parsed_on_request():
    assert encode(encoder_for(special_tokens="parse"), {"text": f"a{END}b"})[0]["input_ids"].count(2) == 2
    encoder = encoder_for()
    assert encode(encoder, {"text": f"a{END}b"})[0]["input_ids"].count(2) == 1
    assert encoder.counts == {"special_tokens_as_text": 1}


@pytest.mark.parametrize("guard", ["{{ raise_exception('No system') }}", "{% continue %}"])
def test_a_system_prompt_that_the_template_refuses_or_ignores_is_kept(guard):
    encoder = encoder_for(tiny.CHATML.replace("%}<", "%}{% if m.role == 'system' %}" + guard + "{% endif %}<", 1))
    (example,) = encode(encoder, chat("Hi", "yes") | {"system": "Be brief"})
    assert example["text"].startswith("<|im_start|>user\nBe brief\n\nHi") and example["trained"] == [f"yes{END}"]


def test_each_answer_keeps_its_reasoning_where_the_template_strips_earlier_ones():
    encoder = encoder_for(with_content("m.content if loop.last else m.content.split('</think>')[-1]"))
    first, second = encode(encoder, chat("a", "<think>x</think>yes", "b", "<think>y</think>no"))
    assert (first["trained"], second["trained"]) == ([f"<think>x</think>yes{END}"], [f"<think>y</think>no{END}"])
    assert "<think>x" not in second["text"] and encoder.counts == {"split_by_turn": 1}


def test_a_template_with_no_stop_token_gets_eos():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    assert trained(encoder_for(template), chat("a", "yes", "b", "no")) == [f"yes{END}", f"no{END}"]


def test_tool_json_keeps_its_keys_order_and_numbers():
    arguments, schema = '{"z": 1.50, "a": 1, "m": "007", "n": null}', '{"name": "f", "max": 1e3, "min": 2.0}'
    call = f'{{"role": "assistant", "tool_calls": [{{"name": "f", "arguments": {arguments}}}]}}'
    row = parse(f'{{"tools": [{schema}], "messages": [{{"role": "user", "content": "Hi"}}, {call}]}}')
    (example,) = encode(encoder_for(DEFAULT_TEMPLATE), row)
    assert schema in example["text"]
    assert example["trained"] == [f'Call: {{"name": "f", "arguments": {arguments}}}{END}']
    with pytest.raises(BadRow, match="leaves out the tools"):
        encode(encoder_for(), row)


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (with_content("m.content[:14]"), chat("a", "an answer that gets cut"), "leaves out some of the answer"),
        (tiny.CHATML, chat("a", " "), "the answer is empty"),
        (tiny.CHATML, {"question": "a", "reply": "b"}, "data.columns.completion=reply"),
    ],
)
def test_what_cannot_be_trained_exactly_is_refused(template, row, message):
    with pytest.raises(BadRow, match=message):
        encode(encoder_for(template), row)


def test_train_on():
    row = chat("a", "yes", "b", "no")
    assert trained(encoder_for(train_on="last_answer"), row) == [f"no{END}"]
    (example,) = encode(encoder_for(train_on="everything"), row)
    assert example["trained"] == [example["text"].rstrip()]
    assert trained(encoder_for(), {"prompt": row["messages"][:3], "completion": "no"}) == [f"no{END}"]


def test_overflow_policies():
    row = chat("a", "red " * 30)
    (whole,) = encode(encoder_for(), row)
    exact = encoder_for(max_length=len(whole["input_ids"]) - 1)  # Only the line break after the stop token is cut.
    assert trained(exact, row) == whole["trained"] and not exact.counts
    truncate, drop = encoder_for(max_length=20), encoder_for(max_length=20, overflow="drop")
    assert encode(truncate, row)[0]["labels"] == whole["labels"][:20]
    assert encode(truncate, chat("red " * 30, "a")) == encode(drop, row) == []
    assert truncate.counts == {"truncated": 1, "lost_stop_token": 1, "dropped_prompt_too_long": 1}
    assert drop.counts == {"dropped_too_long": 1}
    assert "".join(trained(encoder_for(max_length=20, overflow="split"), row)) == whole["trained"][0]
    with pytest.raises(BadRow, match=r"data\.max_length is 20"):
        encode(encoder_for(max_length=20, overflow="error"), row)


@pytest.mark.parametrize("limit", [2, 7, 10, 11])
def test_a_long_document_is_split_with_every_token_predicted_once(limit):
    encoder, text = encoder_for(max_length=limit), " ".join(tiny.WORDS)
    pieces = encode(encoder, {"text": text})
    assert max(len(piece["input_ids"]) for piece in pieces) == limit
    assert [label for piece in pieces for label in piece["labels"][1:]] == [*encoder.tokenizer.encode(text)[1:], 2]
