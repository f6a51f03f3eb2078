"""Classification of text cells, and their conversion to numbers, vectors, labels and ids."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np

from gpu_clustval._files.source import Kind, ReadResult, make_option_error
from gpu_clustval._inputs.containers.arrays import from_array
from gpu_clustval._inputs.containers.vector_text import is_vector_text, parse_vectors
from gpu_clustval._inputs.error_formatting import format_value

AMBIGUOUS_COMMA = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
SHEET_ERROR = re.compile(r"#+|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)
NUMBER = re.compile(r"[+-]?([0-9]++[.,]?[0-9]*+|[.,][0-9]+)([eE][+-]?[0-9]{1,3})?")
_INTEGER = re.compile(r"[+-]?\d+")
# A spreadsheet-formatted number: 1,234.5, (3), 3- or 12%. Parsing rejects it, with its line.
_FORMATTED = re.compile(r"[(+\-\N{MINUS SIGN}$€£]?[0-9][0-9.,'\xa0\u202f]*(e.[0-9]+)?[)%-]?")
_INVALID_LABEL = re.compile(r"\([0-9]+\)|[0-9]+-|[+-]?inf(inity)?|#[a-z/0]+[!?]")
_SUMMARY = re.compile(r"(?i)\s*((grand )?totals?|sum|average|avg|mean)[ .:]*")
_INVISIBLE = re.compile(r"[\u00ad\u200b\u2060\ufeff]|\x1b\[[0-9;]*m")  # or an ANSI color code
_BOOLEANS = {"true": 1.0, "false": 0.0}
_ALWAYS_MISSING = frozenset(["", "nan", "<na>", "#n/a"])
# Among words these may be labels (NA for North America); among numbers they are missing values.
_MISSING = _ALWAYS_MISSING | {"na", "n/a", "null", "none", "-", "?", "\\n"}


def classify_cell(cell: str) -> Kind | None:
    """Return the kind of a stripped cell, or None for a missing value."""
    if _INTEGER.fullmatch(cell):
        return Kind.INTEGER
    if NUMBER.fullmatch(cell) or _FORMATTED.fullmatch(cell):
        return Kind.REAL
    if cell.lower().lstrip("+-") in (*_BOOLEANS, "inf"):
        return Kind.REAL
    if is_vector_text(cell):
        return Kind.VECTOR
    return None if cell.lower() in _MISSING else Kind.OTHER


def classify_column(cells: Sequence[str]) -> Kind | None:
    """Return the kind of a column. A minority of words among numbers is reported on parsing."""
    if cells and all(map(NUMBER.fullmatch, cells)):  # most columns, and a file may have thousands
        return Kind.INTEGER if all(map(_INTEGER.fullmatch, cells)) else Kind.REAL
    counts = Counter(filter(None, map(classify_cell, cells)))
    if 2 * counts[Kind.OTHER] > counts.total():
        return Kind.OTHER
    return next((kind for kind in (Kind.VECTOR, Kind.REAL, Kind.INTEGER) if counts[kind]), None)


def parse_head(cells: list[str], kind: Kind) -> np.ndarray:
    """Convert a column's first cells by its `kind`, with NaN for those that are invalid."""
    if kind is Kind.OTHER:
        return np.array(cells, object)
    if all(map(_INTEGER.fullmatch, cells)):
        return _make_integer_array(list(map(int, cells)))
    texts = (cell.replace("\N{MINUS SIGN}", "-").replace(",", ".") for cell in cells)
    return np.array([float(text) if NUMBER.fullmatch(text) else np.nan for text in texts])


@dataclass(frozen=True)
class Table:
    """A DataFrame whose columns hold numbers, or cells as they are written. It holds no NaN."""

    frame: Any
    describe_row: Callable[[int], str]  # a row's location in its file, such as "Line 7"
    decimal: str = "."
    has_names: bool = True

    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str], is_vector: bool
    ) -> ReadResult:
        """Implement `Source.read`. `is_vector` means that the one feature column holds vectors."""
        self._check_no_summary_row()
        rows = None
        if is_vector:
            rows = from_array(self._read_vectors(features[0]))
        elif features:
            rows = from_array(
                self._read_matrix(features), tuple(features) if self.has_names else None
            )
        columns = {name: self._read_ids(name) for name in ids}
        return rows, columns | {name: self._read_labels(name) for name in labels}

    def _read_matrix(self, names: Sequence[str]) -> np.ndarray:
        frame = self.frame[list(names)]
        if all(dtype.kind in "biuf" for dtype in set(frame.dtypes)):
            return frame.to_numpy(np.float64)
        matrix = np.empty(frame.shape, order="F")
        for index, name in enumerate(names):
            column = self.frame[name].to_numpy()
            if column.dtype.kind not in "biuf":
                cells = _strip_cells(self.frame[name])
                column = [self._parse_number(cell, row, name) for row, cell in enumerate(cells)]
            matrix[:, index] = column
        return matrix

    def _parse_number(self, cell: str, row: int, name: str) -> float:
        text = cell.replace("\N{MINUS SIGN}", "-").lower()
        mark, other = ("comma", ".") if self.decimal == "," else ("point", ",")
        if other in text and any(map(str.isdigit, text)):
            remedy = "Use one decimal mark throughout, and no thousands separator."
            raise self._make_cell_error(
                row, name, cell, f"but the file's decimal mark is a {mark}. {remedy}"
            )
        try:
            return _BOOLEANS[text] if text in _BOOLEANS else float(text.replace(",", "."))
        except ValueError:
            raise self._make_cell_error(
                row, name, cell, "not a number. Correct or remove it."
            ) from None

    def _read_vectors(self, name: str) -> Any:
        cells = self.frame[name].tolist()
        return parse_vectors(cells, lambda row: self._describe_cell(row, name, cells[row]))

    def _read_labels(self, name: str) -> np.ndarray:
        """Return exact integers if all cells are numbers, and otherwise the cells as written."""
        column = self.frame[name].astype("category").cat
        codes, cells = column.codes.to_numpy(), _strip_cells(column.categories)

        def make_label_error(code: int, remedy: str) -> ValueError:
            row = int((codes == code).argmax())
            return self._make_cell_error(row, name, cells[code], f"which is not a label. {remedy}")

        texts = [normalize("NFKC", text).replace("\N{MINUS SIGN}", "-") for text in cells]
        non_numeric = {
            i: text.lower() for i, text in enumerate(texts) if not NUMBER.fullmatch(text)
        }
        has_words = any(
            text not in _MISSING and not _INVALID_LABEL.fullmatch(text)
            for text in non_numeric.values()
        )
        for code, text in non_numeric.items():
            if text in _ALWAYS_MISSING or not has_words:
                raise make_label_error(code, "Remove it, or give it a label, such as -1 for noise.")
        if non_numeric or any(re.match(r"[+-]?0[0-9]", text) for text in texts):
            return np.array(cells, object)[codes]
        values = [Decimal(text.replace(",", ".")) for text in texts]
        for code, value in enumerate(values):
            if value != value.to_integral_value() or AMBIGUOUS_COMMA.fullmatch(texts[code]):
                raise make_label_error(code, "Write labels as plain integers, or as words.")
        return _make_integer_array([int(value) for value in values])[codes]

    def _read_ids(self, name: str) -> np.ndarray:
        """Return integers if that changes no cell, and otherwise the cells as written."""
        cells = _strip_cells(self.frame[name])
        if all(map(re.compile("0|-?[1-9][0-9]*").fullmatch, cells)):
            return _make_integer_array(list(map(int, cells)))
        return np.array(cells, object)

    def _check_no_summary_row(self) -> None:
        """Reject a last row with a word such as "Total" that no other row has in that column."""
        for name, cell in self.frame.iloc[-1].items():
            is_summary = isinstance(cell, str) and _SUMMARY.fullmatch(cell)
            if is_summary and (self.frame[name] == cell).sum() == 1:
                problem = "as a row of totals does. Remove it, or move it up if it is a sample."
                raise self._make_cell_error(len(self.frame) - 1, name, cell, problem)

    def _make_cell_error(self, row: int, name: str, cell: object, problem: str) -> ValueError:
        return ValueError(f"{self._describe_cell(row, name, cell)}, {problem}")

    def _describe_cell(self, row: int, name: str, cell: object) -> str:
        return f"{self.describe_row(row)} has {format_value(cell)} in column {name!r}"


def check_label_spellings(labels: np.ndarray, name: str) -> None:
    """Reject labels that differ only in case, spacing, Unicode form, a period or a comment."""
    spellings: dict[str, str] = {}
    for label in map(str, dict.fromkeys(labels.tolist() if labels.dtype == object else ())):
        text = normalize("NFKC", normalize("NFKC", _INVISIBLE.sub("", label)).casefold())
        key = " ".join(text.replace("\N{MINUS SIGN}", "-").split()).removesuffix(".")
        if (first := spellings.setdefault(key, label)) != label:
            raise _make_spelling_error(first, label, name)
    for key, label in spellings.items():
        if (first := spellings.get(re.sub(r"^#+ ?| #.*", "", key), label)) != label:
            raise _make_spelling_error(first, label, name)


def _make_spelling_error(first: str, second: str, name: str) -> ValueError:
    # Escapes show the difference between spellings that are rendered identically.
    quote = ascii if normalize("NFC", first) == normalize("NFC", second) else repr
    return make_option_error(
        f"Column {name!r} has both {quote(first)} and {quote(second)}, which may be one label.",
        "Use one spelling or, to keep both, read the file and pass the labels as an array.",
        "Use one spelling, or pass --exact-labels to keep both.",
    )


def _strip_cells(column: Any) -> list[str]:
    return [str(cell).strip() for cell in column.tolist()]


def _make_integer_array(values: list[int]) -> np.ndarray:
    try:
        return np.array(values, np.int64)
    except OverflowError:
        return np.array(values, object)
