"""Inference of a text file's header and first data row from its first lines."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gpu_clustval._files.names import find_column
from gpu_clustval._files.source import Kind
from gpu_clustval._files.text.cells import (
    AMBIGUOUS_COMMA,
    SHEET_ERROR,
    classify_cell,
    classify_column,
)
from gpu_clustval._files.text.records import (
    NUMERIC,
    Record,
    find_delimiter,
    read_records,
    remove_comments,
    split_unquoted,
)
from gpu_clustval._inputs.column_roles import HEAD_ROWS, is_id_name, is_label_name, split_words
from gpu_clustval._inputs.error_formatting import format_value

_VALUE_KINDS = (*NUMERIC, Kind.VECTOR)
_MAX_SAMPLE_CHARACTERS = 50_000
_MIN_SAMPLE_RECORDS = 20
# A first row that counts 0, 1, 2, ... in this many cells is pandas' default header.
_MIN_DEFAULT_HEADER_LENGTH = 4


class Layout:
    """The delimiter, header and columns of a file. `requested` are user-supplied column names."""

    def __init__(self, head: list[str], requested: Sequence[str]) -> None:
        self._requested = [part for name in requested for part in (name, *name.split(","))]
        self.notes: list[str] = []
        self.has_word_vectors = _has_word_vectors(head)  # a word may be quotes, commas or "#"
        self.delimiter = " " if self.has_word_vectors else find_delimiter(head[: HEAD_ROWS * 10])
        records = _sample_records(read_records(head, self.delimiter, not self.has_word_vectors))
        data_lines = set(remove_comments([record.text for record in records]))
        if not (body := [record.cells for record in records if record.text in data_lines]):
            raise ValueError("The file is empty, or holds only comments.")
        self.max_cells = max(len(record.cells) for record in records)
        nonempty = [list(filter(None, cells)) for cells in body]
        if self.delimiter == "\t" and len(set(map(len, body))) > len(set(map(len, nonempty))) == 1:
            body = nonempty  # tabs are doubled to align the columns
        body = body[len(body) // 2 :]
        self.n_columns = Counter(map(len, body)).most_common(1)[0][0]
        while not any(any(record.cells[self.n_columns - 1 : self.n_columns]) for record in records):
            self.n_columns -= 1
        body = [cells for cells in body if len(cells) >= self.n_columns]
        self.kinds = _classify_columns(body, self.n_columns)  # None for a column with no values
        self._has_spaces = any(" " in cell for cells in body for cell in cells)
        self.declared_rows: int | None = None
        self.names: list[str] | None = None  # an unnamed column's is empty
        self.sample = self._find_header(list(self._filter_comments(records)))
        if not self.sample:
            raise ValueError("The file has a header, but no rows.")
        self.kinds = _classify_columns([record.cells for record in self.sample], self.n_columns)
        if self.names is None and not self.has_word_vectors:
            self.names = self._find_commented_header(records)

    def read_rows(self, lines: Iterable[str]) -> Iterator[Record]:
        """Yield the data rows of the whole file, each of which has `n_columns` cells."""
        records = read_records(lines, self.delimiter, not self.has_word_vectors)
        below = itertools.dropwhile(lambda record: record.line < self.sample[0].line, records)
        for record in self._filter_comments(below):
            if not self._has_all_columns(record.cells):
                raise ValueError(
                    f"Line {record.line} has {len(record.cells)} values, where the others have "
                    f"{self.n_columns}. Correct or remove it; the file may be truncated."
                )
            yield record

    def detect_decimal_mark(self, columns: Sequence[int]) -> str:
        """Return "," if the numbers in `columns` have decimal commas, and else "."."""
        rows = [record for record in self.sample if self._has_all_columns(record.cells)]
        cells = [(record.line, record.cells[index]) for record in rows for index in columns]
        with_comma = [(line, cell) for line, cell in cells if "," in cell]
        if len(with_comma) <= sum("." in cell for _, cell in cells):
            return "."
        if self.delimiter != ";" and all(AMBIGUOUS_COMMA.fullmatch(cell) for _, cell in with_comma):
            line, cell = with_comma[0]
            raise ValueError(
                f"Line {line} has {cell}, whose comma may mark decimals or thousands. "
                "Save the file with decimal points and no thousands separator."
            )
        return ","

    def _has_all_columns(self, cells: list[str]) -> bool:
        return len(cells) >= self.n_columns and not any(cells[self.n_columns :])

    def _filter_comments(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if '"' in record.text and "\n" in record.text[:-1]:
                self._check_quoted_lines(record)
            if self.delimiter == "\t" and not self._has_all_columns(record.cells):
                record = record._replace(cells=self._realign_cells(record.cells))
            starts_with_hash = "#" in record.text and record.text.lstrip().startswith("#")
            if not (starts_with_hash and self._is_comment(record)):
                yield record

    def _check_quoted_lines(self, record: Record) -> None:
        """Reject a quoted cell that spans whole rows: two stray quotes in unquoted text."""
        numeric = [index for index, kind in enumerate(self.kinds) if kind in _VALUE_KINDS]
        if self.delimiter == "," and len(numeric) < 2:  # prose with commas can resemble such rows
            return
        lines = [split_unquoted(line, self.delimiter) for line in record.text.split("\n") if line]
        rows = [cells for cells in lines if self._has_all_columns(cells)]
        if sum(all(classify_cell(row[i]) in _VALUE_KINDS for i in numeric) for row in rows) > 1:
            raise ValueError(
                f"Line {record.line} opens a quote that encloses the next {len(lines) - 1:,} "
                "lines, which look like rows. If the file is unquoted, convert it: "
                f"pandas.read_csv(path, sep={self.delimiter!r}, quoting=3).to_parquet(new_path)."
            )

    def _realign_cells(self, cells: list[str]) -> list[str]:
        """Repair a doubled tab, or spaces in place of a tab if no cell contains a space."""
        repaired = [cell for cell in cells if cell]
        if len(repaired) < self.n_columns and not self._has_spaces:
            repaired = " ".join(cells).split()
        return repaired if len(repaired) == self.n_columns else cells

    def _is_comment(self, record: Record) -> bool:
        """Distinguish a comment from a row whose first cell is an id, a label or #N/A."""
        cells, is_complete = record.cells, self._has_all_columns(record.cells)
        has_values = any(classify_cell(cell) in _VALUE_KINDS for cell in cells[1:])
        if self.has_word_vectors:
            return not (is_complete and has_values)
        if self.kinds[0] in _VALUE_KINDS:
            is_error = SHEET_ERROR.fullmatch(cells[0]) and (cells[0] != "#" or cells[1:])
            return not (is_complete and is_error and not record.is_plain_comment)
        if not record.is_plain_comment:
            return not (has_values or (is_complete and set(self.kinds).isdisjoint(_VALUE_KINDS)))
        if is_complete and self._is_data(cells) and has_values:
            raise ValueError(
                f"Line {record.line} ({format_value(cells[0])}) may be a comment or a row. "
                "Remove it, or put its first cell in quotes."
            )
        return True

    def _find_header(self, records: list[Record]) -> list[Record]:
        """Set `names`, and return the data records."""
        if records[1:] and _is_word2vec_header(records[0].cells, self.n_columns, self.delimiter):
            self.declared_rows, self.has_word_vectors = int(records[0].cells[0]), True
            return records[1:]
        is_data = (self._is_data(record.cells) for record in records)
        start = next(itertools.compress(itertools.count(), is_data), len(records))
        if start == len(records):
            return []
        # Below a complete header, a row that mixes words and numbers is invalid data.
        has_header = start > 0 and self._is_header_candidate(records[start - 1].cells)
        if not (has_header and self.n_columns > 1) and self._is_header(*records[start:]):
            start += 1
        titles, rows = records[:start], records[start:]
        if (index := self._find_header_index(titles)) is not None:
            self.names = titles[index].cells[: self.n_columns]
            titles, below = titles[:index], titles[index + 1 :]
            if len(below) == 1 and self._is_units(below[0].cells):
                self.notes.append(f"Line {below[0].line} is taken as units, and left out.")
            else:
                rows = below + rows  # invalid rows, which parsing reports
        elif titles and rows and self._is_r_header(titles[-1], rows):
            self.names = ["", *titles.pop().cells]
        elif titles and rows:
            _check_is_title(titles[-1], rows)
        if titles:
            self.notes.append(f"Line {titles[0].line} is taken as a title, and left out.")
        return rows

    def _is_data(self, cells: list[str]) -> bool:
        """Return whether a record is a data row, valid or not, and not a title or a header."""
        if set(self.kinds).isdisjoint(_VALUE_KINDS):
            return sum(map(bool, cells)) >= min(self.n_columns, 2) or not cells[0]
        pairs = zip(cells, self.kinds, strict=False)
        typed = [classify_cell(cell) for cell, kind in pairs if kind in _VALUE_KINDS]
        if self.n_columns == 1 and typed == [None]:
            return True  # a missing label, to be reported
        values = sum(kind in _VALUE_KINDS for kind in typed) + (Kind.VECTOR in typed)
        is_complete = len(cells) >= self.n_columns and all(cells[1 : self.n_columns])
        may_be_title = not is_complete and classify_cell(cells[0]) is Kind.OTHER
        return values > (1 if may_be_title else 0)

    def _is_header(self, record: Record, *below: Record) -> bool:
        """Return whether the first record that could be data is the header instead."""
        line, _, cells = record
        kinds = list(map(classify_cell, cells))
        repeated = {cell for row in below for cell in row.cells}
        words = [cell for cell, kind in zip(cells, kinds, strict=True) if kind is Kind.OTHER]
        unique = [word for word in words if word not in repeated]
        if self._has_requested_name(unique):
            return True
        if not below or Kind.VECTOR in kinds or kinds.count(Kind.REAL) > len(unique):
            return False
        kinds_below = _classify_columns([row.cells for row in below], len(cells))
        pairs = list(zip(kinds, kinds_below, strict=True))
        if any(kind is Kind.OTHER and other in _VALUE_KINDS for kind, other in pairs):
            return True
        if (not cells[0] and kinds_below[0] is not None) or any(map(_is_common_name, unique)):
            return True
        integers = [cell for cell in cells if classify_cell(cell) is Kind.INTEGER]
        if not integers or not is_default_header(integers):
            return False
        if len(integers) >= _MIN_DEFAULT_HEADER_LENGTH:
            return True
        if any(kind is Kind.INTEGER and other is not Kind.INTEGER for kind, other in pairs):
            self.notes.append(f"Line {line} ({', '.join(cells)}) is taken as pandas' header.")
            return True
        if len(integers) > 1 and len(integers) == len(cells):
            raise ValueError(
                f"Line {line} ({', '.join(cells)}) may be pandas' default header, or a row. "
                "Give the file a header of names."
            )
        return False

    def _find_header_index(self, above: list[Record]) -> int | None:
        """Return the index of the header among the records `above` the data, or None."""
        indices = [i for i, record in enumerate(above) if self._is_header_candidate(record.cells)]

        def rank_candidate(index: int) -> tuple[bool, bool, bool, int]:
            cells = above[index].cells[: self.n_columns]
            has_role_name = self.n_columns > 1 and any(map(_is_role_name, cells))
            are_distinct = all(map(classify_cell, cells[1:])) and len(set(cells)) == len(cells)
            return self._has_requested_name(cells), has_role_name, are_distinct, index

        return max(indices, key=rank_candidate) if len(indices) > 1 else next(iter(indices), None)

    def _is_header_candidate(self, cells: list[str]) -> bool:
        return self._has_all_columns(cells) and (self.n_columns == 1 or any(cells[1:]))

    def _has_requested_name(self, cells: list[str]) -> bool:
        return any(find_column(name, cells) for name in self._requested)

    def _is_units(self, cells: list[str]) -> bool:
        """Return whether `cells` are words above the numbers, and not a row with invalid values."""
        pairs = zip(cells, self.kinds, strict=False)
        if self.n_columns == 1 or any(classify_cell(c) for c, k in pairs if k not in _VALUE_KINDS):
            return False  # a row has an id or a label
        units = [cell for cell in cells if classify_cell(cell) is Kind.OTHER]
        return set(cells) <= {"-", ""} or not all(map(SHEET_ERROR.fullmatch, units))

    def _is_r_header(self, record: Record, rows: list[Record]) -> bool:
        """Return whether `record` is a header without a name for the row names, as R writes it."""
        names = [row.cells[0] for row in rows]
        if len(record.cells) != self.n_columns - 1 or len(set(names)) < len(names):
            return False
        if self.kinds[0] is not Kind.INTEGER:
            return self.kinds[0] is Kind.OTHER
        has_unquoted_cell = rows[0].text.count('"') < 2 * self.n_columns
        if rows[0].text.startswith('"') and (self.delimiter == " " or has_unquoted_cell):
            return True
        may_be_decimals = self.delimiter == "," and not any("." in row.text for row in rows)
        return len(names) > 2 and is_default_header(["0", *names]) and not may_be_decimals

    def _find_commented_header(self, records: list[Record]) -> list[str] | None:
        """Return the names in a comment, as numpy.savetxt writes them, if it cannot be prose."""
        rows = [record.cells for record in self.sample if self._has_all_columns(record.cells)]
        for record in reversed([record for record in records if record.line < self.sample[0].line]):
            text = record.text.strip().lstrip("#")
            for cells in (text.split(self.delimiter), text.split()):
                names = [cell.strip(' "') for cell in cells]
                if len(names) != self.n_columns or not record.text.lstrip().startswith("#"):
                    continue
                if self._has_requested_name(names) or any(
                    _is_role_name(name) and all(_is_discrete(row[index]) for row in rows)
                    for index, name in enumerate(names)
                ):
                    return names
        return None


def is_default_header(cells: list[str]) -> bool:
    """Return whether `cells` are 0, 1, 2, ..., as in pandas' default header."""
    return cells == [str(number) for number in range(len(cells))]


def _sample_records(records: Iterator[Record]) -> list[Record]:
    sample: list[Record] = []
    count = characters = 0
    try:
        for record in records:
            sample.append(record)
            count += not record.is_plain_comment
            characters += len(record.text)
            if count > (HEAD_ROWS if characters < _MAX_SAMPLE_CHARACTERS else _MIN_SAMPLE_RECORDS):
                break
    except ValueError:  # the head of the file may end within quotes
        if count < 2:
            raise
    return sample


def _classify_columns(rows: list[list[str]], n_columns: int) -> list[Kind | None]:
    return [classify_column([row[i] for row in rows if i < len(row)]) for i in range(n_columns)]


def _has_word_vectors(head: list[str]) -> bool:
    """Return whether each line is a distinct word followed by numbers, as in GloVe's files."""
    lines = remove_comments(head[:_MIN_SAMPLE_RECORDS])
    rows = [line.rstrip(" \n").partition(" ") for line in lines[1:]]
    tokens = [row[0] for row in rows]
    return (
        len({row[2].count(" ") for row in rows}) == 1
        and len(set(tokens)) == len(tokens)
        and classify_column(tokens) is Kind.OTHER
        and not all(token.startswith('"') or token[-1:] in ",;|" for token in tokens)
        and re.fullmatch(r"\d+ \d+|\S+( [-+.\deE]++){2,}+", lines[0].strip()) is not None
        and all(re.fullmatch(r"[-+.\deE]++( [-+.\deE]++)++", row[2]) for row in rows)
    )


def _is_word2vec_header(cells: list[str], n_columns: int, delimiter: str) -> bool:
    is_pair = delimiter == " " and len(cells) == 2 and cells[0].isdecimal()
    return is_pair and n_columns > 2 and cells[1] == str(n_columns - 1)


def _is_common_name(cell: str) -> bool:
    return (
        _is_role_name(cell)
        and len([word for word in split_words(cell) if word != "id"]) < 2
        and not any(map(str.isdigit, cell))
    )


def _is_role_name(cell: str) -> bool:
    return is_id_name(cell) or is_label_name(cell)


def _is_discrete(cell: str) -> bool:
    try:
        return float(cell.replace(",", ".")).is_integer()
    except ValueError:
        return True


def _check_is_title(record: Record, rows: list[Record]) -> None:
    """Reject a header with fewer or more cells than the data, as unquoted decimal commas cause."""
    first = rows[0]
    kinds = {classify_cell(cell) for row in rows for cell in row.cells}
    if any(record.cells[1:]) or (len(first.cells) == 2 and kinds == {Kind.INTEGER}):
        raise ValueError(
            f"Line {record.line} ({format_value(', '.join(record.cells))}) has {len(record.cells)} "
            f"names, but line {first.line} has {len(first.cells)} values. Name every column, and "
            "write decimals with a point. Start a comment with #."
        )
