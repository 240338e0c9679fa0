"""Use a model card as its reader does."""

import contextlib
import re


def run_snippet(card, folder="."):
    """Run the card's Python block in `folder`, and return its variables."""
    variables = {}
    with contextlib.chdir(folder):
        exec(re.search(r"```python\n(.*?)\n```", card, re.DOTALL)[1], variables)
    return variables


def use(folder):
    return run_snippet((folder / "README.md").read_text(), folder)
