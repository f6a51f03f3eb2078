"""Alignment of a label file's rows with the vectors: by id, or by position if one has no ids."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from gpu_clustval._files.column_selection import is_key_column
from gpu_clustval._files.names import find_column, format_argument
from gpu_clustval._files.sharded_source import check_shard_order
from gpu_clustval._files.source import Kind, Source
from gpu_clustval._inputs import column_roles as roles
from gpu_clustval._inputs.row_ids import (
    IdColumn,
    IdConflictError,
    IdMatch,
    IdRole,
    convert_to_numpy,
    is_row_counter,
    match_ids,
)

POSITION_COLUMN = "row"  # in the command's own outputs, if the vectors have no --id-column
_MAX_SHARED_COLUMNS = 4


class Aligner:
    """Reads label files in the row order of `vectors`, whose `id_values` are already read."""

    def __init__(
        self,
        vectors: Source,
        features: Sequence[str],
        id_values: dict[str, Any],
        id_column: str | None,
    ) -> None:
        self._vectors, self._features, self._id_column = vectors, set(features), id_column
        self._values = {name: convert_to_numpy(column).copy() for name, column in id_values.items()}
        self._id_name = self._find_id_column(vectors)
        id_name = self._id_name or vectors.row_names
        self.ids = self._values[id_name] if id_name else None
        # The id columns of earlier label files that were paired by position.
        self._earlier_columns: list[IdColumn] = []

    def list_shared_ids(self, source: Source) -> list[str]:
        """Return the columns of a label file that have the names of the vectors' ids."""
        id_names = filter(None, [self._id_column, *filter(roles.is_id_name, self._values)])
        columns = source.list_scalar_columns()
        return [column for name in id_names if (column := find_column(name, columns))]

    def read_labels(
        self, source: Source, labels: Sequence[str], notes: list[str]
    ) -> dict[str, Any]:
        """Return the columns `labels` of a label file, with one row for each vector."""
        id_name = self._find_id_column(source)
        candidates, shared = [id_name] if id_name else _find_id_candidates(source, labels), []
        if not id_name:
            unused = (name for name in source.list_scalar_columns() if name not in labels)
            shared = [*filter(self._find_shared_column, unused)][:_MAX_SHARED_COLUMNS]
        id_names = list(dict.fromkeys([*candidates, *shared]))
        _, columns = source.read((), labels, id_names)
        row_count = len(columns[labels[0]])
        if id_name and any(len(columns[name]) != len(columns[id_name]) for name in labels):
            raise ValueError(f"{labels[0]!r} and {id_name!r} differ in length.")
        # An archive's arrays may have any length.
        id_values = {name: columns[name] for name in id_names if len(columns[name]) == row_count}
        id_columns = _make_id_columns(source, id_values, candidates, id_name)
        if not (id_name or self._find_shared_column(POSITION_COLUMN)):
            id_columns = [
                c for c in id_columns if c.name != POSITION_COLUMN or not c.is_row_counter
            ]
        match = self._match_columns(id_columns) if id_columns else None
        if match is None:
            _check_row_numbers(id_columns)
            check_shard_order(self._vectors, source)
            self._earlier_columns += id_columns
            if id_name and self.ids is None:
                self.ids = convert_to_numpy(columns[id_name])
        elif match.order is not None:
            n_unused = row_count - len(match.order)
            suffix = f", and {n_unused:,} that have no vector are left out" if n_unused else ""
            notes.append(f"The labels are paired with the vectors by {match.right.name!r}{suffix}.")
            return {name: columns[name].take(match.order) for name in labels}
        return {name: columns[name] for name in labels}

    def _match_columns(self, label_ids: list[IdColumn]) -> IdMatch | None:
        """Try the vectors' declared ids first, since other columns may be expensive to read."""
        candidates = [self._id_name] if self._id_name else list(self._values)
        shared: list[str] = []
        with suppress(IdConflictError):
            if match := match_ids(self._read_vector_ids(candidates, shared), label_ids):
                return match
        if not self._id_name:
            candidates += _find_id_candidates(self._vectors, self._features)
            shared = [*filter(None, (self._find_shared_column(c.name) for c in label_ids))]
        other_file = "the vectors file"
        try:
            if match := match_ids(self._read_vector_ids(candidates, shared), label_ids):
                return match
            other_file = "an earlier label file"
            match = match_ids(self._earlier_columns, label_ids)
            if match and match.order is not None and not self._id_column:
                raise IdConflictError(match.left, match.right)  # either may be the vectors' order
        except IdConflictError as conflict:
            raise _make_conflict_error(conflict, other_file) from None
        return match

    def _read_vector_ids(self, candidates: list[str], shared: list[str]) -> list[IdColumn]:
        names = dict.fromkeys([*candidates, *shared])
        values = self._values | self._vectors.read_ids([n for n in names if n not in self._values])
        id_values = {name: values[name] for name in names}
        return _make_id_columns(self._vectors, id_values, candidates, self._id_name)

    def _find_id_column(self, source: Source) -> str | None:
        """Return the file's spelling of --id-column, if it has that column."""
        columns = source.list_scalar_columns()
        return find_column(self._id_column, columns) if self._id_column else None

    def _find_shared_column(self, name: str) -> str | None:
        """Return the vectors' scalar column `name`. A number is a position, not a shared name."""
        column = None if name.isdecimal() else find_column(name, self._vectors.kinds)
        return column if column and self._vectors.kinds[column] is not Kind.VECTOR else None


def is_declared_id(source: Source, name: str) -> bool:
    """Return whether the file or the column's name declares an id, even if values repeat."""
    is_named_id = roles.is_id_name(name) and source.kinds[name] in (Kind.INTEGER, Kind.OTHER)
    return is_named_id or name == source.row_names or is_key_column(source, name)


def read_id_columns(
    open_vectors: Callable[[], Source], features: Sequence[str], index_only: bool
) -> list[IdColumn]:
    """Implement `Rows.read_id_columns` for a file."""
    source = open_vectors()
    index_names = [*source.index_columns, *filter(None, [source.row_names])]
    names = index_names if index_only else _find_id_candidates(source, features)
    return _make_id_columns(source, source.read_ids(names), names)


def _find_id_candidates(source: Source, excluded: Collection[str]) -> list[str]:
    """Return the columns outside `excluded` that may identify the rows, under any name."""
    return [
        name
        for name in source.list_scalar_columns()
        if name not in excluded
        and (is_declared_id(source, name) or roles.is_key_candidate(source.read_head(name)))
    ]


def _make_id_columns(
    source: Source, columns: dict[str, Any], candidates: Sequence[str], id_name: str | None = None
) -> list[IdColumn]:
    """Assign roles: ID to `id_name`, an inferred one to `candidates`, and UNKNOWN to the rest."""
    id_columns = []
    for name, column in columns.items():
        values = convert_to_numpy(column)
        if name == id_name:
            id_columns.append(IdColumn(name, values, IdRole.ID, is_requested=True))
        elif name in candidates:
            is_index = name in source.index_columns or name == source.row_names
            id_columns.append(roles.make_id_column(name, values, is_index))
        else:
            id_columns.append(IdColumn(name, values, IdRole.UNKNOWN))
    return id_columns


def _check_row_numbers(columns: Sequence[IdColumn]) -> None:
    """Reject shuffled row numbers, which may be the vectors' positions or may share their order."""
    for column in columns:
        keys = column.keys
        if column.role is IdRole.UNKNOWN or len(keys) < roles.MIN_EVIDENCE_ROWS:
            continue
        is_shuffled = keys.dtype.kind == "i" and not is_row_counter(keys) and keys.is_unique
        if is_shuffled and is_row_counter(keys.sort_values()):
            raise ValueError(
                f"Column {column.name!r} holds row numbers out of order, and the vectors have "
                "none. Sort the labels by it or, if the vectors are in this order too, remove it."
            )


def _make_conflict_error(conflict: IdConflictError, other_file: str) -> ValueError:
    other_name, name = conflict.left.name, conflict.right.name
    if not conflict.is_joinable:
        remedy = "Give every vector one label under the same unique id, with -1 for noise"
    elif find_column(other_name, [name]):
        remedy = f"Pass --id-column {format_argument([other_name])} to pair rows by it"
    else:
        remedy = "To pair rows by these columns, give both one name and pass it as --id-column"
    return ValueError(
        f"Column {name!r}, and {other_name!r} of {other_file}, have "
        f"{conflict.format_problem(other_file, 'this file')}. {remedy}. To pair rows by position, "
        f"save the labels without {name!r}."
    )
