"""The tutorial's commands and its code, as they are written. Only the model is another."""

import re
import shutil

import openpyxl

from hftrain.cli.main import main
from tests.processes import ROOT
from tests.test_docs import code_in, commands_in

PAGE = ROOT / "docs" / "tutorial.md"
TEAMS = {"account", "billing", "shipping", "technical"}


def test_it_goes_from_the_spreadsheet_to_a_pushed_model(tiny_bert, hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = shutil.copytree(ROOT / "examples/tutorial", tmp_path / "examples/tutorial") / "tickets.yaml"
    assert config.read_text() in PAGE.read_text()
    config.write_text(config.read_text().replace("sentence-transformers/all-MiniLM-L6-v2", str(tiny_bert)))
    commands = commands_in(code_in(PAGE))
    assert len(commands) >= 6
    for words in commands:
        main(words)

    assert "Rows that contradict each other" in (tmp_path / "runs/tickets/report.html").read_text()
    header, *rows = openpyxl.load_workbook("routed.xlsx").active.values
    assert header == ("Ticket", "Message", "prediction", "score") and {row[2] for row in rows} <= TEAMS
    repo = hub.repos["me/ticket-router"]
    assert repo.private and not any(b"Where is my order" in content for content in repo.files.values())
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], {})
    assert re.search(r"'label': '(\w+)'", capsys.readouterr().out)[1] in TEAMS
