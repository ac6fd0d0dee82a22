"""Escape CSV cells against formula injection, so that a spreadsheet treats them as text."""

import re

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_text(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{text}" if is_formula(text) else text


def unescape_text(cell: str) -> str:
    """Invert `escape_text`."""
    return cell[1:] if cell.startswith("'") and is_formula(cell[1:]) else cell


def escape_path(path: str) -> str:
    """Prefix `path` with `./` if a spreadsheet would evaluate it, which keeps it a valid path."""
    return f"./{path}" if is_formula(path) else path


def is_formula(text: str) -> bool:
    return text.startswith(FORMULA_PREFIXES) and not re.fullmatch(r"[+-][\d.]*", text)
