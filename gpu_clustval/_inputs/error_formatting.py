"""Formatting of row locations and values in error messages."""

import numpy as np


def format_row_location(is_invalid: np.ndarray, first_row: int | None = None) -> str:
    """Describe the first row that the 1-D or 2-D mask `is_invalid` marks, and the row count.

    With `first_row`, the mask covers one block of the input, and later blocks may hold more.
    """
    rows = np.flatnonzero(is_invalid if is_invalid.ndim == 1 else is_invalid.any(axis=1))
    count = "1 such row" if len(rows) == 1 else f"{len(rows):,} such rows"
    if first_row is None:
        return f"row {rows[0]} ({count})"
    return f"row {first_row + rows[0]} (at least {count})"


def format_value(value: object) -> str:
    """Return the `repr` of `value` on one line, truncated to 40 characters."""
    text = " ".join(repr(value.item() if isinstance(value, np.generic) else value).split())
    return text if len(text) <= 40 else text[:37] + "..."
