"""`predict`, `evaluate` and `inspect` give what their commands print."""

import json
import re
from pathlib import Path

import datasets
import pandas as pd
import pytest

import hftrain
from hftrain.cli.main import main
from tests import tiny


def test_evaluate(settings, capsys):
    rows = tiny.chat_rows(3, seed=1)
    result = hftrain.train(settings | {"evaluation.max_new_tokens": 2}, train_data=tiny.chat_rows(8))
    main(["evaluate", "run", f"data.eval={tiny.write_jsonl(Path('eval_data.jsonl'), rows)}", "--json"])
    printed = json.loads(capsys.readouterr().out)
    scores = hftrain.evaluate(result.output_dir, eval_data=pd.DataFrame(rows))
    assert json.dumps(scores) == json.dumps(printed).replace("eval_data.jsonl, line", "eval_data, row")

    scores = hftrain.evaluate(result.model_dir, eval_data=rows, metrics={"two": lambda *_: 2}, base=False)
    assert (scores["eval_two"], scores["base"], scores["eval_loss"]) == (2, None, printed["eval_loss"])
    with pytest.raises(hftrain.UserError, match=r"such as result\.output_dir, not RunResult"):
        hftrain.evaluate(result)


def test_inspect(tiny_llama, capsys):
    rows = [{"prompt": "<b>red</b>", "completion": "<script>cat"}, {"prompt": "one", "completion": "two"}]
    words = ["inspect", f"model.name={tiny_llama}", f"data.train={tiny.write_jsonl(Path('a.jsonl'), rows)}"]
    shown = hftrain.inspect({"model.name": tiny_llama}, train_data=rows, examples=1)
    main([*words, "--examples", "1"])
    assert f"{shown}\n" == capsys.readouterr().out.replace("a.jsonl", "train_data")
    main([*words, "--json"])
    assert list(shown.examples()) == list(map(json.loads, capsys.readouterr().out.splitlines()))
    page = shown._repr_html_()
    assert re.findall(r"color: #008000[^>]*>([^<]*)", page) == ["&lt;script&gt;cat&lt;|im_end|&gt;"]
    assert "<b>" not in page


def test_predict(tiny_llama, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    rows = [{"id": "007", "prompt": "red\u2028cat", "price": 1.5}, {"id": "8", "prompt": "one", "price": 2.25}]
    main(["predict", str(tiny_llama), "--input", str(tiny.write_jsonl(Path("a.jsonl"), rows)), "--max-new-tokens", "3"])
    printed = list(map(json.loads, capsys.readouterr().out.split("\n")[:-1]))
    for given in (rows, pd.DataFrame(rows), datasets.Dataset.from_list(rows), Path("a.jsonl")):
        assert hftrain.predict(tiny_llama, given, {"evaluation.max_new_tokens": 3}) == printed
    assert hftrain.predict(tiny_llama, []) == [] and not list(tmp_path.glob("cache/**/rows*"))
    with pytest.raises(hftrain.UserError, match=r"^rows, row 2: "):
        hftrain.predict(tiny_llama, [rows[0], {"prompt": None}])
