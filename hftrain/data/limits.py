"""How large a row may be."""

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
