"""The tools that a typed chat offers its model."""

from itertools import islice
from pathlib import Path

from hftrain.chat.template import Tools
from hftrain.console import log
from hftrain.data.sources import read_records
from hftrain.errors import UserError
from hftrain.prediction.inputs import ROWS_TO_COMPARE, trained_columns
from hftrain.readers.json_rows import as_written, parse
from hftrain.records import BadRow
from hftrain.rows.purpose import purpose_of
from hftrain.rows.reading import Reading
from hftrain.rows.tools import function_of, to_tools
from hftrain.saved import SavedModel


def tools_in_file(path: str) -> Tools:
    """A JSON list of schemas, in any layout that a row's `tools` may have."""
    try:
        tools = to_tools(parse(Path(path).expanduser().read_text(encoding="utf-8-sig")), "tools", Reading())
    except OSError as error:
        raise UserError(f"Cannot read --tools {path}: {error.strerror}.") from None
    except (BadRow, UnicodeError) as cause:
        raise UserError(f"--tools {path}: {str(cause).rstrip('.')}. It should be a JSON list of schemas.") from None
    for number, tool in enumerate(tools, 1):
        if not ("name" in function_of(tool) or "type" in tool):
            raise UserError(
                f'--tools {path}: tool {number} has no name. Write it as {{"name": ..., "parameters": ...}}.'
            )
    return tools or None


def was_trained_with_tools(saved: SavedModel) -> bool:
    return not trained_columns(saved).keys().isdisjoint(("tools", "functions"))


def trained_tools(saved: SavedModel) -> Tools:
    """Those that the first training rows all have."""
    if not saved.config.data.train:
        return None
    try:
        records = read_records(saved.config.data, purpose=purpose_of(saved.config.method))
        lists = [record.tools or [] for record in islice(records, ROWS_TO_COMPARE)]
    except UserError:
        if was_trained_with_tools(saved):
            log.warning("The training data is not here, so its tools are unknown. Give some with --tools FILE.")
        return None
    if len({frozenset(map(as_written, tools)) for tools in lists}) > 1:
        log.info("The training rows differ in their tools, so none are offered. Choose some with --tools FILE.")
        return None
    return (lists[0] or None) if lists else None
