"""Detection of a text file's delimiter, and splitting of its lines into numbered records."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpu_clustval._files.limits import MAX_LINE_BYTES, check_column_count
from gpu_clustval._files.source import Kind
from gpu_clustval._files.text.cells import NUMBER, classify_cell
from gpu_clustval._inputs.column_roles import is_id_name

NO_DELIMITER = "\x1f"  # for a file of one column
NUMERIC = (Kind.INTEGER, Kind.REAL)
_QUOTED = re.compile(r'"([^"]*"|(?<![^\s,;|]")[^"]*\Z)')  # the head of a file may end within quotes
_COMMENT = re.compile(r"\s*#+(\s|$)|\s*##+[^#,;|]")  # "#7" and "#ff0000" may be cells
_TRAILING_COMMENT = re.compile(r"[ \t]#++\s| #++[A-Za-z]{2}")


class Record(NamedTuple):
    """A row, a header, a title or a comment."""

    line: int  # on which it starts
    text: str  # as written; several lines if a quoted cell spans them
    cells: list[str]

    @property
    def is_plain_comment(self) -> bool:
        return bool(_COMMENT.match(self.text))


def remove_comments(lines: list[str]) -> list[str]:
    """Return `lines` without blank lines and comments."""
    lines = [line for line in lines if line.strip() and not _COMMENT.match(line)]
    if all(line.startswith("#") for line in lines[-3:]):  # the data rows start with "#"
        return lines
    return [line for line in lines if not line.lstrip().startswith("#")]


def find_delimiter(head: list[str]) -> str:
    """Return the delimiter that splits the most lines of `head` into one number of cells."""
    text = _QUOTED.sub("0", "".join(remove_comments(head)))
    text = re.sub(r"\[[^\[\]]*+\]|\([0-9]++, *+\[[^()]*+\)| #+ .*", "_", text)
    lines = text.rstrip("\n").split("\n")[:50]
    candidates = "\t;|,"  # the comma is last, since beside another it is a decimal mark
    counts = {c: Counter(line.count(c) for line in lines if c in line) for c in candidates}
    best = max(candidates, key=lambda candidate: max(counts[candidate].values(), default=0))
    if 2 * max(counts[best].values(), default=0) >= len(lines):
        return best
    for candidate in candidates:  # lines of unequal length, which are realigned or reported later
        if 2 * counts[candidate].total() > len(lines):
            return candidate
    # A space delimits only numbers: "New York" and "cluster 3" are labels.
    words = [line.split(maxsplit=9)[:9] for line in lines]
    numeric_count = sum(sum(classify_cell(word) in NUMERIC for word in row) > 1 for row in words)
    has_id_header = len(words[0]) > 1 and is_id_name(words[0][0])
    return " " if has_id_header or 2 * numeric_count >= len(lines) else NO_DELIMITER


def split_unquoted(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells of `line`, with quotes as ordinary characters."""
    cells = re.split("[ \t]+", line.strip(" \t\n")) if delimiter == " " else line.split(delimiter)
    return list(map(str.strip, cells))


def read_records(lines: Iterable[str], delimiter: str, quoting: bool = True) -> Iterator[Record]:
    """Yield each record that is not blank, without any comment that follows a number."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    numbered = enumerate(lines, 1)

    def read_continuation(first: str, line: int, consumed: list[str]) -> Iterator[str]:
        yield first.replace("\t", " ").strip(" \n") if delimiter == " " else first
        for _, text in numbered:
            consumed.append(text)
            yield text
        raise ValueError(f"Line {line} opens a quote that is never closed. Close or remove it.")

    for line, text in numbered:
        row = _remove_trailing_comment(text, delimiter) if "#" in text else text
        if quoting and '"' in row and not _COMMENT.match(row):
            source = read_continuation(row, line, consumed := [text])
            try:
                cells = next(csv.reader(source, delimiter=delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise ValueError(f"Line {line} may have an unclosed quote: {error}.") from None
            text, cells = "".join(consumed), list(map(str.strip, cells))
        else:
            cells = split_unquoted(row, delimiter)
        check_column_count(len(cells))
        if any(cells):
            yield Record(line, text, cells)


def _remove_trailing_comment(line: str, delimiter: str) -> str:
    """Remove a comment after the last number of `line`. Text such as "2024 #news" stays."""
    row = line.partition("#")[0]
    if '"' in row or not _TRAILING_COMMENT.match(line, len(row) - 1):
        return line
    following = [] if delimiter == " " else split_unquoted(line[len(row) :], delimiter)[1:]
    is_comment = all(classify_cell(cell) in (Kind.OTHER, None) for cell in following)
    row = row.rstrip()
    return row if is_comment and NUMBER.fullmatch(split_unquoted(row, delimiter)[-1]) else line
