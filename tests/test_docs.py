"""The commands and links in the docs are real, and the config reference is current."""

import argparse
import re
import shlex

import pytest

from hftrain.cli.main import COMMANDS, main
from hftrain.config.compose import load_config
from hftrain.config.targets import locate
from hftrain.devices.arguments import checked_args
from scripts import config_reference
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
METHODS = ROOT / "cfgs" / "method"
COMMAND = re.compile(
    r"^ *(?:\.venv/bin/)?(?:hftrain|(?:accelerate launch|torchrun) .*? -m hftrain) (.+)$", re.MULTILINE
)
REQUIRED = ["model.name=org/model", "data.train=rows.jsonl"]


def commands_in(text):
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in COMMAND.findall(text.replace("\\\n", " "))]


def code_in(page):
    """Fenced blocks, and blocks indented after a blank line."""
    blocks = re.findall(r"(?m)^```\w*\n([\s\S]*?)^```|(?<=\n\n)((?: {4}.*\n)+)", page.read_text())
    return "\n".join(fenced or indented for fenced, indented in blocks)


class Parsed(BaseException):
    pass


def check(words, monkeypatch, of_run=()):
    if words[0] in COMMANDS:
        for name in ("parse_args", "parse_intermixed_args"):

            def parse_only(parser, argv, parse=getattr(argparse.ArgumentParser, name)):  # noqa: B008
                parse(parser, argv)
                raise Parsed

            monkeypatch.setattr(argparse.ArgumentParser, name, parse_only)
        with pytest.raises(Parsed):
            main(words)
        monkeypatch.undo()
    overrides = [word for word in words if re.match(r"[\w.]+=", word) and not word.startswith("hydra")]
    if "--multirun" in words:
        overrides = [re.sub(r"=\w+\(.*?(\d[\d.e-]*).*|=([^,\[]*),.*", r"=\1\2", word) for word in overrides]
    own_file = [str(ROOT / word) for word in words[:2] if word.endswith(".yaml") and (ROOT / word).is_file()]
    config = load_config([*(own_file or REQUIRED), *(of_run if words[0] in COMMANDS else ()), *overrides])
    checked_args(locate(config.method.arguments, "method.arguments"), config.args)
    for entry in [*config.hooks.values(), *config.callbacks.values()]:
        assert not entry.target.startswith("hftrain.") or callable(locate(entry.target, "_target_"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_their_configs_are_valid(page, monkeypatch):
    for words in commands_in(code_in(page)):
        print(shlex.join(words))
        check(words, monkeypatch, [f"method={page.stem}"] if (METHODS / f"{page.stem}.yaml").exists() else [])
    for path in re.findall(r"\b(?:scripts|benchmarks|examples|accelerate_configs)/[\w/]+\.\w+", page.read_text()):
        assert (ROOT / path).is_file()


def test_the_docs_show_every_command():
    assert {words[0] for page in PAGES for words in commands_in(code_in(page))} >= COMMANDS.keys()


@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_has_an_example_that_works(command, capsys, monkeypatch):
    try:
        main([command, "--help"] if command else ["--help"])
    except SystemExit as stop:
        assert stop.code == 0
    examples = commands_in(capsys.readouterr().out.partition("example")[2].replace(": hftrain", ":\nhftrain"))
    assert examples
    for words in examples:
        check(words, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text() == config_reference.page(), "Run scripts/config_reference.py"
