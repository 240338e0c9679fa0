"""A run whose data is now read more exactly says what changed, and how to go on."""

import json
import re
import shlex

import pytest

import hftrain
from hftrain import UserError
from hftrain.runs.folder import read_state
from tests import tiny
from tests.data.rows import assistant, user
from tests.runs.helpers import at, same_weights

# Rows, and the settings under which today's code reads them as the first release did.
CORRECTED = {
    "label": ({"prompt": "red", "completion": "cat", "label": 0}, ["data.ignore=label"], "label is false"),
    "blocks": ({"messages": [user([{"text": "red"}]), assistant("no")]}, ["data.literal=true"], "with blocks"),
    "weight": (
        {"messages": [user("red"), assistant("no", loss_weight=0), user("blue"), assistant("yes")]},
        ["data.ignore=messages.loss_weight"],
        "trained tokens",
    ),
    "picture": ({"prompt": "red", "completion": "no", "image": "a.png"}, ["data.ignore=image"], "'image' holds"),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", CORRECTED)
@pytest.mark.slow_after(1)
def test_the_message_names_the_change_and_settings_that_continue_exactly(name, streaming, train, out, tmp_path):
    row, as_released, change = CORRECTED[name]
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [row, *tiny.chat_rows(5)])
    words = [f"data.train={path}", "data.eval=null", "args.max_steps=2", f"data.streaming={streaming}"]
    unbroken = train(*words, *as_released, f"output_dir={tmp_path / 'unbroken'}").model_dir
    with pytest.raises(hftrain.Interrupted):
        train(*words, *as_released, *at(1, "SIGTERM"))
    # What the first release's run.json looked like.
    state = {key: value for key, value in read_state(out).items() if key not in ("defaults", "checksum")}
    (out / "run.json").write_text(json.dumps(state | {"format_version": 1}))

    todays = ["data.classes=auto", "model.template_tokens=all", "model.vision_tuning=frozen"]
    todays += ["model.new_head=class_means"]
    with pytest.raises(UserError, match=f"(?s)(?=.*{change})(?=.*An earlier release)") as error:
        train(*words, *todays)
    remedy = re.search(r"(?:old ones, add|without it, set) (.*?)(?:\. docs|\n)", str(error.value))[1]
    result = train(*words, *todays, *shlex.split(remedy))
    assert same_weights(result.model_dir, unbroken)


def test_a_stream_notices_that_it_is_read_otherwise(train, tmp_path):
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [CORRECTED["label"][0], *tiny.chat_rows(5)])
    words = [f"data.train={path}", "data.eval=null", "args.max_steps=2", "data.streaming=true"]
    with pytest.raises(hftrain.Interrupted):
        train(*words, *at(1, "SIGTERM"))
    with pytest.raises(UserError, match="5 -> 6 examples"):
        train(*words, "data.ignore=label")
    assert train(*words, "data.ignore=label", "accept_changes=true").model_dir.is_dir()
