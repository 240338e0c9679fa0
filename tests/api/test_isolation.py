"""Nothing leaks from a call into the next, or into the caller's process."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hftrain
from hftrain.console import LIBRARY_ENVIRONMENT
from tests.processes import ROOT


@pytest.fixture(scope="module")
def report(tiny_llama, chats, tmp_path_factory):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("process_state.py"), tiny_llama, chats],
        env={name: os.environ[name] for name in os.environ.keys() - LIBRARY_ENVIRONMENT} | {"PYTHONPATH": str(ROOT)},
        cwd=(folder := tmp_path_factory.mktemp("calls")),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize("call", ["first", "error", "stop", "finish"])
@pytest.mark.slow_after(1)
def test_the_process_is_as_it_was(report, call):
    assert report[call] == {}


def test_libraries_that_a_call_imported_have_their_own_defaults(report):
    assert report["libraries as if imported by the user"] == [[logging.WARNING] * 3, [False] * 3]


@pytest.mark.parametrize(("call", "precision"), [("error", "bf16"), ("stop", "no"), ("finish", "no")])
def test_each_call_has_its_own_precision_and_frees_its_model(report, call, precision):
    assert (report[f"{call} call"]["precision"], report[f"{call} call"]["freed"]) == (precision, True)


def test_an_error_keeps_its_traceback(report):
    assert "in <lambda>\n    model.get_input_embeddings()" in report["error call"]["ending"]
    assert "Interrupted: Stopped by Ctrl-C" in report["stop call"]["ending"]
    assert report["finish call"]["ending"] == ""


def test_each_call_gives_the_warnings_that_appear_once(settings, capsys):
    Path("a.csv").write_bytes("prompt,completion\nOù est le café?,Déjà fermé\n".encode("cp1252"))
    for _ in range(2):
        hftrain.train(settings | {"dry_run": True}, train_data="a.csv")
        assert capsys.readouterr().err.count("a.csv is not UTF-8") == 1
