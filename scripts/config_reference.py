"""Write the table of keys in docs/config.md from the schema. The tests check that it is current."""

import json
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from hftrain.config.schema import Config

PAGE = Path(__file__).resolve().parent.parent / "docs/config.md"
HEADING = "## All keys\n"


def rows(section: BaseModel, prefix: str = "") -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        key, value = prefix + (field.alias or name), getattr(section, name)
        if isinstance(value, BaseModel):
            yield from rows(value, f"{key}.")
            continue
        meaning = " ".join((field.description or "").split())
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += " One of " + ", ".join(f"`{choice}`" for choice in typing.get_args(field.annotation)) + "."
        default = "" if value in (None, "", [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"
        yield f"| `{key}` | {default} | {meaning.replace('|', '&#124;')} |\n"


def page() -> str:
    table = "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows(Config()))
    return f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n{table}"


if __name__ == "__main__":
    PAGE.write_text(page())
