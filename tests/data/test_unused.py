"""Every part of a row is used, reported as unused, or refused. What a row turns off is not trained."""

import json
import random
import re
from collections import Counter

import pytest

from hftrain.config.compose import load_config
from hftrain.config.targets import locate
from hftrain.data.cache import encode_rows
from hftrain.data.sources import Source
from hftrain.data.tokenizer import load_tokenizer
from hftrain.errors import UserError
from hftrain.methods.sft import SftEncoder
from hftrain.records import BadRow
from hftrain.rows.purpose import purpose_of
from hftrain.rows.shapes import Shaper
from hftrain.rows.unused import Unused
from tests.data.rows import assistant, call, pasted, user

QA = {"prompt": "2+2?", "completion": "four"}


def test_unused_columns_and_keys_are_listed_once(inspect):
    rows = [{"messages": [user("a", sent="May"), assistant("b")], "source": "web", "empty": None}] * 3
    rows += [rows[0] | {"meta": {"by": "x"}, "chat_template_kwargs": {"mood": "calm"}}]
    for _ in ("made", "cached"):
        result = inspect(rows)
        assert result.unused == ["source", "messages.sent", "meta", "chat_template_kwargs.mood"]
        assert result.said.count("messages.sent") == 1 and "empty" not in result.said


def test_a_stream_lists_what_it_meets_later(inspect):
    train = inspect([QA, QA, QA | {"topic": "sums"}], "data.streaming=true", "data.shuffle_buffer=1").data.train
    assert list(train.readers[0].unused.names) == ["topic"]


@pytest.mark.parametrize(
    "more",
    [
        {"images": ["fig.jpg"]},
        {"Audio": {"array": [0.1], "sampling_rate": 16000}},
        {"file_name": "clips/a.wav"},
        {"cover": "https://files.example/a.jpg?w=1"},
        {"screenshot": "iVBORw0KGgo="},
        {"mask": True},
        {"weight": 2.5},
        {"sample_weight": "0.5"},
        {"loss_mask": [0, 1]},
        {"is_correct": False},
        {"verdict": "Rejected"},
        {"rating": 1},
        {"skip": "yes"},
        {"label": 2},
        {"image": "fig.png", "Loss Weight": 3},
    ],
)
def test_what_would_change_the_lesson_stops_the_run_unless_ignored(inspect, more):
    rows = [QA | {"rating": 5}, QA | more]
    with pytest.raises(UserError, match=f"line 2: '{next(iter(more))}'") as error:
        inspect(rows, "data.skip_bad_rows=true")
    result = inspect(rows, *pasted(error))
    assert result.trained == ["four"] * 2 and set(more) <= set(result.unused)


@pytest.mark.parametrize(
    "more", [{"weight": 1}, {"images": []}, {"weight": "heavy"}, {"correct": True}, {"label": "sums"}]
)
def test_harmless_values_do_not_stop_it(inspect, more):
    assert inspect([QA | more]).trained == ["four"]


def test_documents_keep_their_scores_and_labels_but_not_their_sound(inspect):
    rows = [{"text": "a", "score": 0, "label": 0}, {"text": "b", "score": 3, "label": 1}]
    assert inspect(rows, "data.columns.text=text").trained == ["a", "b"]
    with pytest.raises(UserError, match="'audio' holds"):
        inspect([{"sentence": "a", "audio": "a.flac"}])
    with pytest.raises(UserError, match="'image' holds"):
        inspect([{"image": "a.png", "label": "fig"}], "method=classify")


class WeighingEncoder(SftEncoder):
    def mark(self, record):
        return super().mark(record) * int(record.columns["weight"])


def test_a_column_that_a_users_encoder_reads_is_used(inspect):
    result = inspect([QA | {"weight": 2}], f"method.encoder={__name__}.WeighingEncoder")
    assert result.trained == ["four"] * 2 and not result.unused


@pytest.mark.parametrize(
    "switch",
    [{"loss_weight": 0}, {"loss_scale": 0.0}, {"Weight": "0.0"}, {"train": "no"}, {"masked": True}, {"lossMask": 0}],
)
def test_a_zero_weight_in_any_spelling(inspect, switch):
    row = {"messages": [user("2+2?"), assistant("five", **switch), user("Again."), assistant("four")]}
    assert inspect([row]).trained == ["four"]
    everything = inspect([row], "data.train_on=everything")
    assert "five" in everything.text and "five" not in str(everything.trained) and "Again." in str(everything.trained)
    assert inspect([row], f"data.ignore=messages.{next(iter(switch))}").trained == ["five", "four"]


@pytest.mark.parametrize("off", [{"label": 0}, {"label": "No"}, {"label": "0.0"}, {"kto_tag": False}, {"weight": 0}])
def test_a_row_that_is_turned_off(inspect, off):
    for bad in ({"prompt": "2+2?", "completion": "five"}, {"messages": [user("2+2?"), assistant("five")]}):
        result = inspect([QA, bad | off])
        assert result.trained == ["four"] and "1 row dropped" in result.said


def test_a_label_that_may_be_a_class_is_not_taken_for_a_verdict(inspect):
    rows = [{"text": "Dull", "label": 0, "mood": "sad"}, {"text": "Fun", "label": 1, "mood": "glad"}]
    mapped = ["data.columns.prompt=text", "data.columns.completion=mood"]
    with pytest.raises(UserError, match=r"data\.columns\.label.*data\.ignore=label"):
        inspect(rows, *mapped)
    assert inspect(rows, *mapped, "data.ignore=label").trained == ["sad", "glad"]
    assert inspect(rows, *mapped, "data.columns.label=label").trained == ["glad"]
    for labels in (["no", "maybe"], ["maybe", "no"]):
        with pytest.raises(UserError, match="line 2: 'label' is false in some rows"):
            inspect([QA | {"label": label} for label in labels])


def test_the_teacher_is_not_given_a_solution_that_is_marked_wrong(inspect):
    assert inspect([QA, QA | {"label": 0}], "method=rlt").counts == {"dropped_labelled_false": 1}


def test_a_classifier_finds_its_category_among_other_columns(inspect):
    result = inspect([{"text": "Hi", "category": name, "notes": "x"} for name in "ab"], "method=classify")
    assert [example["label"] for example in result.examples] == ["a", "b"] and result.unused == ["notes"]


def test_a_question_beside_a_labelled_text_is_pointed_out(inspect):
    rows = [{"question": "Who?", "sentence": "Ann.", "label": label} for label in "ab"]
    assert "data.columns.text=question data.columns.text_pair=sentence" in inspect(rows, "method=classify").said


def test_a_preference_whose_answer_is_turned_off(inspect):
    pair = {"prompt": "2+2?", "chosen": "four", "rejected": "five"}
    result = inspect([pair, pair | {"chosen": [assistant("4", weight=0)]}, pair | {"weight": 0}], "method=dpo")
    assert result.trained == ["four", "five"] and result.counts == {"dropped_turned_off": 2}
    for more in ({"label": 0}, {"margin": 2}):  # Here a label of 0 may mean that the two are swapped.
        with pytest.raises(UserError, match=f"'{next(iter(more))}' is"):
            inspect([pair | more], "method=dpo")


@pytest.mark.parametrize("trim", ["", " | trim"])
def test_random_stretches_of_an_answer_are_turned_off(inspect, trim):
    rng, rows, expected = random.Random(0), [], []
    for _ in range(30):
        words = [rng.choice(["red", " cat", "é東", " yes,", "one"]) for _ in range(rng.randint(1, 5))]
        words[0], switches = words[0].strip(), [rng.random() < 0.5 for _ in words]
        ends = [len("".join(words[: count + 1])) for count in range(len(words))]
        detail = [
            {"begin_offset": end - len(word), "end_offset": end - 1, "train": on}
            for word, end, on in zip(words, ends, switches, strict=True)
        ]
        parts = [{"type": "text", "text": word, "train": on} for word, on in zip(words, switches, strict=True)]
        answer = rng.choice([assistant("".join(words), train_detail=detail), assistant(parts)])
        rows.append({"messages": [user("".join(words)), answer]})
        expected.append("".join(word for word, on in zip(words, switches, strict=True) if on) + "<|im_end|>")
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content" + trim + " }}<|im_end|>\n{% endfor %}"
    result = inspect(
        rows, f"model.chat_template={template}{{{{ '<|im_start|>assistant\\n' if add_generation_prompt }}}}"
    )
    assert ["".join(example["trained"]) for example in result.examples] == expected


def test_train_detail_that_does_not_fit_is_refused(inspect):
    answer = assistant("four", train_detail=[{"begin_offset": 7, "end_offset": 9, "train": True}])
    with pytest.raises(UserError, match=r"message 2: each entry of train_detail.*4 characters"):
        inspect([{"messages": [user("2+2?"), answer]}])


class RandomRows:
    """Rows of every layout, with a unique marker in each leaf."""

    def __init__(self, seed):
        self.rng, self.count = random.Random(seed), 0

    def word(self):
        self.count += 1
        return f"m{self.count}x"

    def some(self, **makers):
        return {key: make() for key, make in makers.items() if self.rng.random() < 0.2}

    def anything(self):
        word = self.word
        return self.rng.choice([word, word, lambda: [word(), word()], lambda: {"a": word(), "b": [{"c": word()}]}])()

    def content(self, role):
        word, choice = self.word, self.rng.choice
        parts = [lambda: {"type": "text", "text": word()} | self.some(note=word), lambda: {"text": word()}]
        if role == "assistant":
            parts += [
                lambda: {"type": "thinking", "thinking": word()} | self.some(signature=word),
                lambda: {"type": "tool_use", "id": word(), "name": word(), "input": {"q": self.anything()}},
                lambda: {"functionCall": {"name": word(), "args": {"q": word()}} | self.some(extra=word)},
            ]
        else:
            parts += [
                lambda: {"toolResult": {"toolUseId": word(), "content": [{"text": word()}]} | self.some(status=word)}
            ]
        return choice([word, word, word, self.anything, lambda: [choice(parts)() for _ in range(choice([1, 2]))]])()

    def turn(self, role):
        word = self.word
        more = self.some(name=word, mood=self.anything, reasoning=word, thinking=word, value=word)
        if role == "assistant":
            more |= self.some(tool_calls=lambda: [call(word(), q=word()) | self.some(id=word, index=word)])
        return {"role": role, "content": self.content(role)} | more

    def chat(self, turns):
        system = [{"role": "system", "content": self.word()}] * (self.rng.random() < 0.2)
        return system + [self.turn(("user", "assistant")[index % 2]) for index in range(turns)]

    def row(self):
        word, choice, chat = self.word, self.rng.choice, self.chat
        prompt = choice([word, word, self.anything, lambda: chat(choice([1, 2, 3]))])
        answer = choice(
            [word, word, self.anything, lambda: [self.turn("assistant")], lambda: self.content("assistant")]
        )
        shared = chat(1)
        shape = choice(
            [
                lambda: {"messages": chat(choice([1, 2, 3, 4]))},
                lambda: {"input": {"messages": chat(2)} | self.some(user=word, tools=lambda: [{"name": word()}])},
                lambda: {"prompt": prompt(), "completion": answer()},
                lambda: {"prompt": prompt(), "chosen": answer(), "rejected": answer()},
                lambda: {side: [*shared, self.turn("assistant")] for side in ("chosen", "rejected")},
                lambda: {"messages": chat(2), "rejected_response": answer()},
                lambda: {"text": prompt()},
            ]
        )()
        extras = self.some(
            system=word,
            history=lambda: [[word(), word()]],
            context=word,
            tools=lambda: [{"name": word(), "description": word()}],
            functions=lambda: [{"toolSpec": {"name": word()}, "owner": word()}],
            chat_template_kwargs=lambda: {choice(["effort", "mood"]): word()},
            meta=self.anything,
            **{
                name: word
                for name in self.rng.sample(["question", "answer", "text", "label", "reasoning", "Prompt"], 2)
            },
        )
        return extras | shape


def markers(value, keys=()):
    if isinstance(value, dict):
        return {marker: at for key, item in value.items() for marker, at in markers(item, (*keys, key)).items()}
    if isinstance(value, list):
        return {marker: at for item in value for marker, at in markers(item, keys).items()}
    return {value: keys} if re.fullmatch(r"m\d+x", str(value)) else {}


# The counts that stand for a whole kind of leaf, by the keys that lead to one.
COUNTED = {
    "template_omits_names": {"name"},
    "template_omits_ids": {"id", "toolUseId"},
    "chosen_only": {"rejected", "rejected_response"},
}


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "reward"])
def test_each_marker_is_rendered_or_named_or_its_row_is_refused(tool_model, method):
    config = load_config([f"model.name={tool_model}", "data.train=unused.jsonl", f"method={method}"])
    encoder = locate(config.method.encoder, "")(config, load_tokenizer(config.model).tokenizer, 4096)
    rows, outcomes = RandomRows(seed=0), Counter()
    for row in (rows.row() for _ in range(600)):
        encoder.counts.clear()
        unused = Unused([])
        try:
            record = Shaper(config.data, purpose_of(config.method)).record("", row)
            (batch,) = encode_rows(Source("", None, []), [record], encoder, [], unused)
        except (BadRow, UserError):
            outcomes["refused"] += 1
            continue
        text = "".join(encoder.describe(example)["text"] for _, example in batch)
        named = json.dumps([record.unused[name] for name in unused.names])
        for marker, keys in markers(row).items():
            counted = any(encoder.counts[reason] and kind & set(keys) for reason, kind in COUNTED.items())
            trailing = encoder.counts["turns_after_the_last_answer"] and marker in json.dumps(
                _after_last_answer(record)
            )
            assert marker in text or marker in named or counted or trailing, (marker, keys, row, text)
        outcomes["checked"] += 1
    assert outcomes["checked"] > 60 and outcomes["refused"] > 20, outcomes


def _after_last_answer(record):
    last = max(index for index, turn in enumerate(record.messages) if turn["role"] == "assistant")
    return record.messages[last + 1 :]
