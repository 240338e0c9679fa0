"""Use a model card as its reader does."""

import contextlib
import re

from hftrain.publish.exporter import export_model


def run_snippet(card, folder="."):
    """Run the card's Python block in `folder`, and return its variables."""
    variables = {}
    with contextlib.chdir(folder):
        exec(re.search(r"```python\n(.*?)\n```", card, re.DOTALL)[1], variables)
    return variables


def use(folder):
    return run_snippet((folder / "README.md").read_text(), folder)


def export_final(checkpoint, run, config):
    export_model(checkpoint, run / "final", config, run)
