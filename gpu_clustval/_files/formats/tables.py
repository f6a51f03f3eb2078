"""Excel workbooks, JSON Lines and ARFF, each parsed by its library."""

import csv
import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Sequence
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpu_clustval._errors import import_extra
from gpu_clustval._files import limits
from gpu_clustval._files.names import format_names
from gpu_clustval._files.source import (
    Kind,
    ReadResult,
    RejectedFileError,
    Source,
    make_corruption_error,
    report_corruption,
)
from gpu_clustval._files.text.cells import Table, classify_column, parse_head
from gpu_clustval._files.text.file import TextFile
from gpu_clustval._files.text.reader import TextSource
from gpu_clustval._inputs.column_roles import HEAD_ROWS
from gpu_clustval._inputs.error_formatting import format_value

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_ARFF_VALUE = re.compile(r"""(['"]?)([^'"{}\\,\t]+)\1""")
_ARFF_REMEDY = "Correct it, or export it as CSV with Weka or the liac-arff package."


class _RecordSource(Source):
    """Rows as dicts by column name. A missing or None value is an empty cell."""

    is_text = True

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self._records = records
        names = dict.fromkeys(itertools.chain.from_iterable(records))
        if not names:
            raise ValueError("The file has no rows.")
        limits.check_column_count(len(names))
        self.kinds = {name: _infer_kind(self._get_cells(name, HEAD_ROWS)) for name in names}

    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str]
    ) -> ReadResult:
        import pandas as pd

        is_vector = len(features) == 1 and self.kinds[features[0]] is Kind.VECTOR
        limits.check_loaded_size(8 * len(self._records) * len(features))
        columns = {name: self._get_cells(name) for name in features}
        # As objects, a large integer beside a float is not rounded.
        columns |= {
            name: pd.Series(self._get_cells(name), dtype=object) for name in (*labels, *ids)
        }
        table = Table(pd.DataFrame(columns), lambda row: f"Record {row + 1}")
        return table.read(features, labels, ids, is_vector)

    def read_head(self, name: str) -> np.ndarray:
        return parse_head(list(map(str, self._get_cells(name, HEAD_ROWS))), self.kinds[name])

    def _get_cells(self, name: str, row_count: int | None = None) -> list[Any]:
        cells = (record.get(name) for record in self._records[:row_count])
        return ["" if cell is None or cell != cell else cell for cell in cells]


def _infer_kind(values: Sequence[Any]) -> Kind:
    cells = (
        f"[{value[0]}]" if isinstance(value, list) and value else str(value)
        for value in values
        if value != ""
    )
    return classify_column(list(cells)) or Kind.OTHER


def _open_excel(file: TextFile, requested: Sequence[str], expected_rows: int | None) -> Source:
    """Read a sheet as text, since it may have a title, units and numbers stored as text."""
    openpyxl = import_extra("openpyxl", "files", "Reading .xlsx")
    with report_corruption("a workbook"), file.path.open("rb") as stream:
        n_bytes = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
        limits.check_compression_ratio(n_bytes, file.path.stat().st_size)
        limits.check_loaded_size(n_bytes)
        with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as workbook:
            sheets = {sheet.title: _read_sheet(sheet) for sheet in workbook.worksheets}
    nonempty = {name: rows for name, rows in sheets.items() if any(rows)}
    tables = {name: rows for name, rows in nonempty.items() if _has_numbers(rows)} or nonempty
    if len(tables) > 1:
        raise ValueError(
            f"The table could be on any of {format_names(tables)}. Save only one sheet."
        )
    rows = next(iter(tables.values()), [])
    column_count = max(map(len, rows), default=0)
    lines: list[str] = []
    sink = SimpleNamespace(write=lines.append)
    csv.writer(sink, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
        row and (*row, *[None] * (column_count - len(row))) for row in rows
    )
    return TextSource(lines, requested, expected_rows)


def _read_sheet(sheet: Any) -> list[tuple[Any, ...]]:
    """Return the rows of `sheet`. A blank row is an empty tuple."""
    sheet.reset_dimensions()  # some writers declare a wrong range
    rows, column_count, cell_count = [], 1, 0
    for row_number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        is_blank = row.count(None) == len(row)
        column_count = column_count if is_blank else max(column_count, len(row))
        cell_count = max(cell_count + (len(row) or 1), 0 if is_blank else row_number * column_count)
        if cell_count > limits.MAX_SHEET_CELLS:
            raise RejectedFileError(
                f"At row {row_number:,}, the used range of sheet {sheet.title!r} exceeds the limit "
                f"of {limits.MAX_SHEET_CELLS:,} cells. Delete any stray cell outside the table, or "
                "export the table as CSV."
            )
        rows.append(() if is_blank else row)
    return rows


def _has_numbers(rows: list[tuple[Any, ...]]) -> bool:
    head = list(itertools.islice(filter(None, rows), HEAD_ROWS))
    columns = itertools.zip_longest(*head)
    return len(head) > 2 and any(_infer_kind(column) is not Kind.OTHER for column in columns)


def _open_json_lines(file: TextFile, *_: object) -> Source:
    """Unlike pandas.read_json, this keeps every digit and converts no column to dates."""
    decoder, records = json.JSONDecoder(object_pairs_hook=_convert_object), []
    for line_number, line in enumerate(file.read_lines(), 1):
        if line.count("[") + line.count("{") > limits.MAX_NESTING_DEPTH:
            brackets = re.findall(r"[][{}]", _JSON_STRING.sub("", line))
            depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
            limits.check_nesting_depth(max(depths, default=0))
        try:
            if line.strip():
                value = decoder.decode(line)
                records.append(value if isinstance(value, dict) else {"1": value})
        except ValueError as error:
            cause = f"line {line_number}: {getattr(error, 'msg', error)}"
            raise make_corruption_error("JSON Lines with one value per line", cause) from error
    return _RecordSource(records)


def _convert_object(pairs: list[tuple[str, Any]]) -> Any:
    """Return a JSON object as a dict or, if it is a Spark ML vector, as Spark prints it."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has a duplicate key")
    if fields.keys() == {"type", "size", "indices", "values"} and fields["type"] == 0:
        return "({size},{indices},{values})".format_map(fields)
    is_dense_vector = fields.keys() <= {"type", "size", "indices", "values"}
    return fields.get("values", fields) if is_dense_vector and fields.get("type") == 1 else fields


def _open_arff(file: TextFile, *_: object) -> Source:
    """SciPy infers the quoting from one row and drops surplus values, so validate each row."""
    from scipy.io import arff

    numbered = enumerate(map(str.strip, file.read_lines()), 1)
    statements = ((number, line) for number, line in numbered if line[:1] not in ("", "%"))
    header = [
        *itertools.takewhile(lambda line: line.lower() != "@data", (s[1] for s in statements))
    ]
    limits.check_column_count(column_count := sum(s.lower().startswith("@attr") for s in header))
    rows = [_unquote_arff_row(line, number, column_count) for number, line in statements]
    try:
        table = arff.loadarff(io.StringIO("\n".join([*header, "@data", *rows])))[0]
    except (arff.ArffError, ValueError, csv.Error, NotImplementedError, StopIteration) as error:
        raise ValueError(
            f"SciPy cannot read this as ARFF of numeric and ASCII nominal attributes ({error}). "
            f"{_ARFF_REMEDY}"
        ) from error
    names = [name.strip('"') for name in table.dtype.names]
    return _RecordSource(
        [dict(zip(names, map(_convert_arff_value, row), strict=True)) for row in table.tolist()]
    )


def _unquote_arff_row(line: str, line_number: int, column_count: int) -> str:
    cells = line.split("," if "," in line else "\t")
    matches = [match for cell in cells if (match := _ARFF_VALUE.fullmatch(cell.strip()))]
    if not len(cells) == len(matches) == column_count:
        raise ValueError(
            f"Line {line_number} ({format_value(line)}) does not have {column_count} plain values. "
            "Sparse rows, instance weights, escapes and quoted commas are unsupported. "
            + _ARFF_REMEDY
        )
    return ",".join(match[2] for match in matches)


def _convert_arff_value(value: Any) -> Any:
    if isinstance(value, bytes):  # a nominal value
        return None if value == b"?" else value.decode()
    is_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_integer else value


TABLE_READERS: dict[str, Callable[[TextFile, Sequence[str], int | None], Source]] = {
    ".xlsx": _open_excel,
    ".jsonl": _open_json_lines,
    ".ndjson": _open_json_lines,
    ".arff": _open_arff,
}
