"""How large a row may be, and what the refusals say. docs/files.md gives the measurements behind the numbers."""

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
# A row up to this size is read to its end, so that it can be skipped. A longer one may have no end.
MAX_SKIPPED_CHARACTERS = 16_000_000
# A spreadsheet may write all of its 1,048,576 rows, each with its separators.
MAX_BLANK_LINES = 1_100_000
MAX_BLANK_CHARACTERS = 100_000_000

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
TOO_BLANK = (
    f"the blank stretch that starts here is longer than the limit of {MAX_BLANK_LINES:,} lines or "
    f"{MAX_BLANK_CHARACTERS:,} characters. Remove it."
)
