"""A table of named columns that needs no data frame library, and its text and HTML forms."""

import html
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from gpu_clustval._rendering.columns import Column
from gpu_clustval._rendering.formatting import (
    abbreviate_name,
    escape_control_characters,
    to_builtin,
    truncate_text,
)

MIN_TEXT_CELL, MAX_TEXT_CELL, MAX_HTML_CELL = 20, 60, 300  # in characters
MAX_UNWRAPPED_CELL = 24
# These classes keep a notebook's MathJax from typesetting a label such as $x$.
NO_MATHJAX = "tex2jax_ignore mathjax_ignore"

Columns = Mapping[str, Column]


def make_object_column(values: Sequence[Any]) -> np.ndarray:
    """Return a 1-D object array. Unlike `np.array`, it does not unpack tuples."""
    return np.fromiter(values, object, len(values))


class Table:
    """Named columns of equal length, as results hold them.

    `table["size"]` is a NumPy array and `len(table)` counts the rows. `table[0]`, or iterating,
    gives a row as a dict. A slice, a mask or a list of indices gives a table of those rows.

    Parameters
    ----------
    columns : mapping of str to array-like
        The columns by name, in order.

    See Also
    --------
    evaluate : Its report holds several.

    Examples
    --------
    >>> table = Table({"cluster": ["a", "b"], "size": [30, 4]})
    >>> table
    cluster  size
    a          30
    b           4
    >>> list(table.take(table["size"] < 10))
    [{'cluster': 'b', 'size': 4}]
    >>> table[:1]
    cluster  size
    a          30
    """

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {name: np.asarray(column) for name, column in columns.items()}

    @property
    def columns(self) -> tuple[str, ...]:
        """The column names."""
        return tuple(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    @overload
    def __getitem__(self, key: str) -> np.ndarray: ...
    @overload
    def __getitem__(self, key: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, key: slice | np.ndarray | list[int]) -> "Table": ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._columns:
                raise KeyError(f"No column {key!r}. The columns are {list(self._columns)}.")
            return self._columns[key]
        if isinstance(key, int | np.integer):
            if not -len(self) <= key < len(self):
                raise IndexError(f"Row index {key} is out of range for {len(self)} rows.")
            return next(iter(self.take([key])))
        return self.take(key)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row in zip(*map(to_builtin, self._columns.values()), strict=True):
            yield dict(zip(self._columns, row, strict=True))

    def take(self, rows: Any) -> "Table":
        """Return a subset of the rows.

        Parameters
        ----------
        rows : slice or array-like
            Row indices or a boolean mask, as in NumPy.

        Returns
        -------
        Table
            The same columns, for those rows.
        """
        return Table({name: column[rows] for name, column in self._columns.items()})

    def to_pandas(self) -> Any:
        """Return the table as a data frame.

        Returns
        -------
        pandas.DataFrame
            The same columns, in order.
        """
        import pandas

        return pandas.DataFrame(self._columns)

    def __repr__(self) -> str:
        return "\n".join(format_text_table(self, {}))

    def _repr_html_(self) -> str:
        return format_html_table(self, {})[0]


def _get_column(table: Table, columns: Columns, name: str) -> Column:
    if name in columns:
        return columns[name]
    # Integers may be labels, so they are neither rounded nor grouped by thousands.
    values = table[name]
    has_decimals = values.dtype.kind == "f" and (values != np.floor(values)).any()
    return Column(name, kind="number" if has_decimals else "name")


def format_text_table(table: Table, columns: Columns, max_width: float = math.inf) -> list[str]:
    """Return the table as aligned lines, in as few blocks as fit `max_width`.

    Text is abbreviated, down to `MIN_TEXT_CELL` characters, only if that fits more columns. The
    remaining columns form another block, which repeats the first column.
    """
    names, blocks = table.columns, []
    min_length = MIN_TEXT_CELL if max_width < math.inf else MAX_TEXT_CELL
    for max_length in range(MAX_TEXT_CELL, min_length - 1, -4):
        block = [_align_column(table, columns, name, max_length) for name in names]
        ends = np.cumsum([_measure_width(cells[0]) + 2 for cells in block]) - 2
        blocks.append((int(np.count_nonzero(ends <= max_width)), max_length, block))
    n_fitting, _, block = max(blocks)
    block = block[: max(n_fitting, 2)]
    lines = ["  ".join(row).rstrip() for row in zip(*block, strict=True)]
    if len(block) == len(names):
        return lines
    remainder = Table({name: table[name] for name in (names[0], *names[len(block) :])})
    return [*lines, "", *format_text_table(remainder, columns, max_width)]


def _align_column(table: Table, columns: Columns, name: str, max_length: int) -> list[str]:
    column = _get_column(table, columns, name)
    is_number = column.kind != "name" or table[name].dtype.kind in "iuf"
    cells = [abbreviate_name(cell, max_length) for cell in column.format_cells(table[name])]
    cells.insert(0, abbreviate_name(name, MAX_TEXT_CELL))
    width, pad = max(map(_measure_width, cells)), str.rjust if is_number else str.ljust
    return [pad(cell, len(cell) + width - _measure_width(cell)) for cell in cells]


def _measure_width(text: str) -> int:
    """Return the terminal width: two for a wide character, and zero for a combining one."""
    chars = [char for char in text if not unicodedata.combining(char)]
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in chars)


def escape_html(text: str) -> str:
    """Escape text. A dollar sign in its own element cannot open a MathJax formula."""
    return html.escape(escape_control_characters(text)).replace("$", "<span>$</span>")


def format_html_table(
    table: Table, columns: Columns, max_bytes: float = math.inf
) -> tuple[str, int]:
    """Return the HTML of as many rows as fit in `max_bytes`, and their count."""
    header, cells = "", []
    for name in table.columns:
        column = _get_column(table, columns, name)
        css_class = "" if column.kind == "name" else ' class="n"'
        tooltip = f' title="{html.escape(column.description)}"' if column.description else ""
        title = escape_html(truncate_text(column.title, MAX_TEXT_CELL))
        header += f'<th scope="col"{css_class}{tooltip}>{title}</th>'
        texts = [truncate_text(cell, MAX_HTML_CELL) for cell in column.format_cells(table[name])]
        if max(map(len, texts), default=0) > MAX_UNWRAPPED_CELL:
            css_class = ' class="long"'
        cells.append([f"<td{css_class}>{escape_html(text)}</td>" for text in texts])
    rows = [f"<tr>{''.join(row)}</tr>\n" for row in zip(*cells, strict=True)]
    n_rows = int(np.count_nonzero(np.cumsum([len(row.encode()) for row in rows]) <= max_bytes))
    markup = f"<thead><tr>{header}</tr></thead><tbody>\n{''.join(rows[:n_rows])}</tbody>"
    return f'<table class="{NO_MATHJAX}">{markup}</table>', n_rows
