"""Writing per-row results to a file."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpu_clustval._cli.common import UsageError
from gpu_clustval._engine import split_evenly
from gpu_clustval._errors import import_extra
from gpu_clustval._files.alignment import POSITION_COLUMN
from gpu_clustval._files.writer import write_atomically
from gpu_clustval._inputs.row_ids import format_ids
from gpu_clustval._rendering.formatting import escape_formula

_CHUNK_ROWS = 1 << 16
_NEGATIVE_INTEGER = re.compile(r"-[0-9]+(\.0)?")


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".tsv", ".parquet", ".npy"):
        raise UsageError(
            f"Cannot write {path}: use a name that ends in .csv, .tsv, .parquet or .npy."
        )
    if path.suffix.lower() == ".parquet":
        import_extra("pyarrow.parquet", "files", "Writing Parquet")


def write_per_row(path: Path, columns: Mapping[str, np.ndarray], ids: np.ndarray | None) -> None:
    """Write a table that starts with the ids or the row indices. A .npy holds the last column."""
    last, suffix = list(columns.values())[-1], path.suffix.lower()
    table = {**({POSITION_COLUMN: np.arange(len(last))} if ids is None else {"id": ids}), **columns}
    with write_atomically(path) as file:
        if suffix == ".npy":
            # Given a real file, NumPy writes through C, which loses an error in the last bytes.
            array = np.array(last.tolist()) if last.dtype == object else last
            np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
        elif suffix == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.table(table), file)
        else:
            delimiter = "\t" if suffix == ".tsv" else ","
            file.write(_format_lines([list(table)], delimiter))
            for rows in split_evenly(0, len(last), _CHUNK_ROWS):
                cells = [_format_cells(column[rows]) for column in table.values()]
                file.write(_format_lines(list(zip(*cells, strict=True)), delimiter))


def _format_lines(
    rows: Sequence[Sequence[object]], delimiter: str, quotes_text: bool = False
) -> bytes:
    buffer = io.StringIO(newline="")
    quoting: Any = csv.QUOTE_NONNUMERIC if quotes_text else csv.QUOTE_MINIMAL
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows(rows)
    text = buffer.getvalue()
    if "#" in text and not quotes_text:  # unquoted, it may be read as the start of a comment
        return _format_lines(rows, delimiter, quotes_text=True)
    return text.encode()


def _format_cells(column: np.ndarray) -> list[object]:
    if column.dtype.kind in "biuf":
        return column.tolist()
    # "-1.0" is not a formula, and must still match the noise label when it is read back.
    return [
        text if _NEGATIVE_INTEGER.fullmatch(text) else escape_formula(text)
        for text in format_ids(column)
    ]
