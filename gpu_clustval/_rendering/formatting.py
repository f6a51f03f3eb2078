"""Conversion of values to JSON, and formatting and escaping of numbers and text."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def to_builtin(value: Any) -> Any:
    """Return lists, dicts and Python scalars in place of arrays and NumPy scalars."""
    if isinstance(value, Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        # `tolist` converts nanosecond datetimes and timedeltas to bare integers.
        return (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    return [to_builtin(item) for item in value] if isinstance(value, list) else value


def _to_json_value(value: Any) -> Any:
    value = to_builtin(value)
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return value


def to_json(value: Any, indent: int | None = 2) -> str:
    """Return valid JSON. Infinity becomes the string "Infinity", and NaN becomes null."""
    return json.dumps(_to_json_value(value), indent=indent, allow_nan=False, default=str)


def escape_control_characters(value: object) -> str:
    """Return `str(value)` with non-printable characters escaped, so it is safe in a terminal."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def abbreviate_name(name: str, max_length: int = 16) -> str:
    """Elide the middle of `name`, since long names often share a prefix."""
    name, half = escape_control_characters(name), max_length // 2
    return name if len(name) <= max_length else f"{name[: max_length - half - 1]}…{name[-half:]}"


def format_number(value: float, magnitude: float | None = None) -> str:
    """Format `value` with a precision that suits `magnitude`, which defaults to its own."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else str(float(value))
    magnitude = abs(value) if magnitude is None else magnitude
    if 0 < magnitude < 1e-3 or abs(value) >= 1e12:
        return f"{value:.2e}"
    decimals = 3 if magnitude < 100 else 1 if magnitude < 10_000 else 0
    return f"{value:z,.{decimals}f}"


def format_percent(fraction: float) -> str:
    return f"{fraction:z.1%}" if math.isfinite(fraction) else "-"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_formula(value: Any) -> Any:
    """Return a CSV cell that a spreadsheet will not evaluate as a formula."""
    if isinstance(value, int | float):
        return value
    text = str(value)
    is_negative_integer = text[:1] == "-" and text[1:].isdecimal()
    starts_formula = text.lstrip()[:1] in ("=", "+", "-", "@") or text[:1] in ("\t", "\r")
    return f"'{text}" if starts_formula and not is_negative_integer else text
