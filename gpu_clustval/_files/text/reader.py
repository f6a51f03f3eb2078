"""CSV, TSV and other delimited text, which pandas parses."""

import csv
import io
import itertools
import re
import warnings
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from gpu_clustval._files.source import Kind, ReadResult, Source
from gpu_clustval._files.text.cells import Table, parse_head
from gpu_clustval._files.text.file import TextFile
from gpu_clustval._files.text.layout import Layout, is_default_header
from gpu_clustval._files.text.records import NUMERIC, remove_comments
from gpu_clustval._inputs.column_roles import HEAD_ROWS

_MAX_DTYPE_COLUMNS = 64
_HEAD_CHARACTERS, _MIN_HEAD_LINES = 1 << 18, 30


class TextSource(Source):
    """A delimited text file, or its lines. Columns with no name are numbered from 1.

    `requested` are column names that the user gave, and `expected_rows` is the number of vectors
    if this is a file of labels. Both help to distinguish a header from a row.
    """

    is_text = True

    def __init__(
        self, content: TextFile | list[str], requested: Sequence[str], expected_rows: int | None
    ) -> None:
        head = content if isinstance(content, list) else _read_head(content)
        is_short = (expected_rows or 0) > 1 and len(head) < _MIN_HEAD_LINES
        if is_short and len(lines := remove_comments(head)) == 1:
            content = head = _split_label_line(lines[0])
        self._content = content
        self._layout = layout = Layout(head, requested)
        # pandas counts lines within quotes as one, so it could skip rows along with a title.
        self._can_skip = not any(line.count('"') % 2 for line in head[: layout.sample[0].line - 1])
        self._names = _make_unique_names(layout.names or [""] * layout.n_columns)
        if expected_rows is not None and layout.names is None:
            self._infer_header_from_row_count(expected_rows)
        header = layout.names or [""] * layout.n_columns
        self.kinds = {
            name: kind or Kind.REAL
            for name, header_name, kind in zip(self._names, header, layout.kinds, strict=True)
            if header_name or kind
        }
        if layout.has_word_vectors or (layout.names and not header[0] and layout.n_columns > 1):
            self.index_columns = self._names[:1]
        self.notes = layout.notes

    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str]
    ) -> ReadResult:
        is_vector = len(features) == 1 and self.kinds[features[0]] is Kind.VECTOR
        numeric_names = set() if is_vector else set(features)
        indices = [index for index, name in enumerate(self._names) if name in numeric_names]
        decimal = self._layout.detect_decimal_mark(indices)
        return self._parse_table(
            labels, ids, decimal, lambda table: table.read(features, labels, ids, is_vector)
        )

    def read_head(self, name: str) -> np.ndarray:
        return parse_head(self._get_head_cells(name), self.kinds[name])

    def _get_head_cells(self, name: str) -> list[str]:
        index, rows = self._names.index(name), self._layout.sample[:HEAD_ROWS]
        return [cell for row in rows for cell in row.cells[index : index + 1]]

    def _parse_table[T](
        self,
        labels: Sequence[str],
        ids: Sequence[str],
        decimal: str,
        convert: Callable[[Table], T],
    ) -> T:
        """Parse the file with pandas or, if a row is irregular, parse a normalized copy."""
        layout, has_names = self._layout, self._layout.names is not None
        # As text, 007 stays distinct from 7.
        text_dtypes = {
            name: object
            for name, kind in zip(self._names, layout.kinds, strict=True)
            if kind not in NUMERIC or name in labels or name in ids
        }
        with suppress(ValueError):  # the copy is read, or reports the invalid line
            if (frame := self._read_regular_file(text_dtypes, labels, decimal)) is not None:
                return convert(Table(frame, str, decimal, has_names))
        frame, lines = self._read_normalized_copy(text_dtypes, decimal)
        return convert(Table(frame, lambda row: f"Line {lines[row]}", decimal, has_names))

    def _read_normalized_copy(
        self, text_dtypes: dict[str, Any], decimal: str
    ) -> tuple[Any, Sequence[int]]:
        """Return the rows without comments and blanks, and the line number of each."""
        layout, content = self._layout, self._content
        copy, lines = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), array("q")
        writer = csv.writer(copy)
        source = content if isinstance(content, list) else content.read_lines()
        for record in layout.read_rows(source):
            writer.writerow(record.cells[: layout.n_columns])
            lines.append(record.line)
        if layout.declared_rows not in (None, len(lines)):
            raise ValueError(
                f"The first line declares {layout.declared_rows:,} vectors, but {len(lines):,} "
                "follow. Correct that line; the file may also be truncated."
            )
        copy.seek(0)
        # A numeric column with an invalid cell stays text, for `Table` to parse.
        return _read_csv(copy, self._names, text_dtypes, decimal, low_memory=False), lines

    def _read_regular_file(
        self, text_dtypes: dict[str, Any], labels: Sequence[str], decimal: str
    ) -> Any:
        """Return the file's rows, or None if any may be short, long or a comment."""
        layout, file = self._layout, self._content
        if isinstance(file, list) or not self._can_skip or re.search(r"\s#", layout.sample[0].text):
            return None
        # Before 3.1, pandas truncates a long row that starts a chunk: an extra column detects it.
        extra_columns = range(layout.n_columns, layout.max_cells + _is_old_pandas())
        # Parsing short labels as "S8" saves a tenth of a narrow file's time. "category" is no
        # substitute: pandas 3.1 converts its categories to numbers, which merges 007 and 7.
        candidates = () if _is_old_pandas() else labels
        short_labels = [n for n in candidates if _are_short_integers(self._get_head_cells(n))]
        if file.is_plain_utf8:  # before 3.1, pandas silently truncates a cell at a NUL byte
            (file.check_limits if _is_old_pandas() else file.probe_limits)()
        # pandas parses in parallel only if it is given the path.
        with nullcontext(file.path) if file.is_plain_utf8 else file.open() as source:
            frame = _read_csv(
                source,
                [*self._names, *extra_columns],
                text_dtypes | dict.fromkeys(short_labels, "S8"),
                decimal,
                sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
                compression=None,
                skiprows=layout.sample[0].line - 1,
                skipinitialspace=' "' in layout.sample[0].text,
                quoting=csv.QUOTE_NONE if layout.has_word_vectors else csv.QUOTE_MINIMAL,
            )
        if not all((frame.pop(index) == "").all() for index in extra_columns):
            return None
        outer_names = {self._names[0], self._names[-1]}  # these show a comment or a short row
        if any(frame[name].dtype.kind == "O" for name in outer_names - text_dtypes.keys()):
            return None
        for name in text_dtypes:
            if name in labels:
                frame[name] = _make_categorical(frame[name].to_numpy())
            cells = frame[name].cat.categories if name in labels else frame[name]
            if self._is_irregular(name, cells.tolist()):
                return None
        return frame if layout.declared_rows in (None, len(frame)) else None

    def _is_irregular(self, name: str, cells: list[str]) -> bool:
        """Return whether `cells` may hold NUL bytes, a comment, a short row or quoted rows."""
        layout, joined = self._layout, "\0" + "\0".join(cells)
        if joined.count("\0") > len(cells):
            return True
        if "\n" in joined or "\r" in joined:
            delimiter_count = max(map(str.count, cells, itertools.repeat(layout.delimiter)))
            if layout.delimiter == " " or delimiter_count >= layout.n_columns - 1:
                return True
        if name == self._names[-1] and ("#" in joined or "" in cells):  # pandas pads a short row
            return True
        may_start_comment = name == self._names[0] and not layout.has_word_vectors and "#" in joined
        keeps_quotes = '"' in joined and re.search(r'\0 +"', joined)
        return bool(keeps_quotes or (may_start_comment and re.search(r"\0\s*#", joined)))

    def _infer_header_from_row_count(self, expected_rows: int) -> None:
        """Take a first line such as "0" or "kmeans" as the header if there is one row too many."""
        layout = self._layout
        line, _, first = layout.sample[0]
        is_default = is_default_header(first)
        if len(layout.sample) < 2 or not (is_default or set(layout.kinds) == {Kind.OTHER}):
            return
        name = self._names[-1]
        last = self._parse_table([name], (), ".", lambda table: table.frame[name])
        if len(last) == expected_rows + 1 and (is_default or (last == last[0]).sum() == 1):
            layout.notes.append(
                f"Line {line} ({', '.join(first)}) is taken as a header, since the file has one "
                "line more than there are vectors."
            )
            layout.names, layout.sample = first[: layout.n_columns], layout.sample[1:]
            self._names = _make_unique_names(layout.names)


def _read_head(file: TextFile) -> list[str]:
    with file.open() as text:
        return [*text.readlines(_HEAD_CHARACTERS), *itertools.islice(text, _MIN_HEAD_LINES)]


def _read_csv(
    file: Any, names: list[Any], dtype: dict[Any, Any], decimal: str, **options: Any
) -> Any:
    import pandas as pd

    if _is_old_pandas():
        options["float_precision"] = "round_trip"  # the default drops digits
    # With any `dtype`, pandas wraps each column on one thread: 384 take 1.25 times as long to read.
    # A converter costs a call for each row instead.
    is_wide = len(names) > _MAX_DTYPE_COLUMNS
    options |= {"converters": dict.fromkeys(dtype, str)} if is_wide else {"dtype": dtype}
    # Numbers are inferred, which is faster. A mixed column triggers the normalized copy.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        return pd.read_csv(
            file,
            header=None,
            names=names,
            index_col=False,
            decimal=decimal,
            na_filter=False,  # "NA" and "None" are labels, and an empty cell is not a number
            **options,
        )


def _is_old_pandas() -> bool:
    import pandas as pd

    return tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)


def _are_short_integers(cells: list[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]{1,5}", cell) for cell in cells)


def _make_categorical(cells: np.ndarray) -> Any:
    import pandas as pd

    if cells.dtype.kind != "S":
        return pd.Categorical.from_codes(*pd.factorize(cells))
    codes, packed = pd.factorize(np.ascontiguousarray(cells).view(np.uint64))
    labels = packed.view("S8").tolist()
    if not all(0 < len(label) < 8 for label in labels):
        raise ValueError("A label is missing, or may be truncated.")
    return pd.Categorical.from_codes(codes, [label.decode() for label in labels])


def _split_label_line(line: str) -> list[str]:
    line = re.sub(r"^\[(.*)\]$", r"\1", line.strip())
    delimiter = next((candidate for candidate in "\t;|," if candidate in line), " ")
    quote = "'" if line.startswith("'") else '"'
    line = line.rstrip(delimiter)
    cells = next(csv.reader([line], delimiter=delimiter, quotechar=quote, skipinitialspace=True))
    return ['"' + (cell or "nan").replace('"', '""') + '"\n' for cell in cells]


def _make_unique_names(header: list[str]) -> list[str]:
    counts = Counter(header)
    names = []
    for number, name in enumerate(header, 1):
        if not name:
            name = f"column {number}" if str(number) in counts else str(number)
        elif counts[name] > 1:
            name = f"{name} ({number})"
        names.append(name)
    return names
