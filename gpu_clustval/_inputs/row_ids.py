"""Comparison of row ids, for data frame indexes and for the columns of files.

Two inputs that both carry ids are paired by value. Position is used only if one has none.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import product, repeat
from typing import Any

import numpy as np

from gpu_clustval._inputs.error_formatting import format_value
from gpu_clustval._inputs.libraries import is_instance_of

# The apostrophe that a CSV output puts before a cell that a spreadsheet would run as a formula.
_FORMULA_ESCAPE = re.compile(r"^'(?=[\s=+\-@])")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class IdRole(Enum):
    """What is known about a column before its values are compared."""

    INDEX = auto()  # a row index, which carries no ids if it only numbers the rows
    ID = auto()
    UNKNOWN = auto()  # it can prove or disprove a row order, but need not match anything


@dataclass(frozen=True)
class IdColumn:
    """A column that may identify the rows. `values` is a NumPy array or a pandas index."""

    name: str
    values: Any
    role: IdRole
    is_requested: bool = False  # by --id-column

    @cached_property
    def keys(self) -> Any:
        """The values as a pandas index, in a form that does not depend on the file format."""
        import pandas

        values = self.values
        if values.dtype.kind == "f" and (abs(values) < 2**53).all() and not (values % 1).any():
            values = values.astype(np.int64)
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf":
            return pandas.Index(values, np.float64 if values.dtype.kind == "f" else None)
        texts = [
            (_FORMULA_ESCAPE.sub("", text) if text[:1] == "'" else text).strip()
            for text in format_ids(values)
        ]
        if all(map(_INTEGER.fullmatch, texts)):
            return pandas.Index(list(map(int, texts)))
        return pandas.Index(texts, dtype=object)

    @cached_property
    def is_row_counter(self) -> bool:
        return self.role is IdRole.INDEX and not self.starts_with_text and is_row_counter(self.keys)

    @cached_property
    def starts_with_text(self) -> bool:
        return replace(self, values=self.values[:1]).keys.dtype.kind == "O"

    @property
    def has_ids(self) -> bool:
        """Whether it must match an id column of the other input. A few ids may repeat."""
        if self.role is IdRole.UNKNOWN or self.is_row_counter:
            return False
        return self.keys.is_unique or 2 * self.keys.nunique() > len(self.keys)


@dataclass(frozen=True)
class IdMatch:
    """Two columns, and the row of `right` for each row of `left`: None if that is the same row."""

    left: IdColumn
    right: IdColumn
    order: np.ndarray | None = None


class IdConflictError(ValueError):
    """Two columns of ids that are neither identical nor safe to join."""

    def __init__(self, left: IdColumn, right: IdColumn) -> None:
        super().__init__(f"{left.name!r} and {right.name!r} do not match.")
        self.left, self.right = left, right
        left_keys, right_keys = _convert_to_common_type(left, right)
        self.is_reordering = _is_reordering(left_keys, right_keys)
        self.is_joinable = self.is_reordering and left_keys.is_unique

    def format_problem(self, left_name: str, right_name: str) -> str:
        """Return the kind of conflict, followed by an id from each input."""
        noun = "index values" if self.right.role is IdRole.INDEX else "values"
        problem = f"the same {noun} in another order" if self.is_reordering else "different ids"
        return f"{problem}: {self._format_example(left_name, right_name)}"

    def _format_example(self, left_name: str, right_name: str) -> str:
        left, right = _convert_to_common_type(self.left, self.right)
        for name, keys in ((right_name, right), (left_name, left)):
            if not (keys.is_unique or self.is_reordering) and left.isin(right).any():
                return f"{name} has {format_value(keys[keys.duplicated()][0])} twice"
        if (is_missing := ~left.isin(right)).any():
            row, example = is_missing.argmax(), right[(~right.isin(left)).argmax()]
            return (
                f"{right_name} lacks {format_value(left[row])}, which {left_name} has in row "
                f"{row}, and has ids such as {format_value(example)}"
            )
        row = (left != right[: len(left)]).argmax()
        left_id, right_id = format_value(left[row]), format_value(right[row])
        return f"in row {row}, {left_name} has {left_id} and {right_name} {right_id}"


def match_ids(
    left_columns: Sequence[IdColumn], right_columns: Sequence[IdColumn]
) -> IdMatch | None:
    """Return the columns that pair two inputs by value, or None if their ids give no row order.

    Raises `IdConflictError` if pairing by position is disproved, or if both carry unrelated ids.
    """
    unrelated: list[tuple[IdColumn, IdColumn]] = []
    joins, conflicts, has_equal_ids = [], [], False
    index_count = sum(column.role is IdRole.INDEX for column in (*left_columns, *right_columns))
    for left, right in product(left_columns, right_columns):
        has_row_counter = left.is_row_counter or right.is_row_counter
        if has_row_counter and (left.starts_with_text or right.starts_with_text):
            continue  # before converting every string
        left_keys, right_keys = _convert_to_common_type(left, right)
        roles = {left.role, right.role}
        are_only_indexes = roles == {IdRole.INDEX} and index_count == 2  # no MultiIndex levels
        has_same_name = are_only_indexes or _normalize_name(left.name) == _normalize_name(
            right.name
        )
        must_match = not (IdRole.UNKNOWN in roles or has_row_counter)
        if left_keys.equals(right_keys):
            if left_keys.is_unique and not is_row_counter(left_keys):
                return IdMatch(left, right)
            has_equal_ids |= left.has_ids and right.has_ids
            continue
        # Any two columns of consecutive integers overlap, so values alone do not relate them.
        is_named = has_same_name or left.is_requested or right.is_requested
        is_related = not _is_consecutive(right_keys) or (is_named and roles == {IdRole.ID})
        if must_match and is_related and left_keys.is_unique and right_keys.is_unique:
            order = right_keys.get_indexer(left_keys)
            if (order >= 0).all():
                joins.append(IdMatch(left, right, order))
                continue
        if (must_match and has_same_name) or (
            (has_same_name or left_keys.is_unique) and _is_reordering(left_keys, right_keys)
        ):
            conflicts.append((left, right))
        elif left.has_ids and right.has_ids:
            is_mostly_shared = left_keys.isin(right_keys).mean() > 0.5
            (conflicts if is_mostly_shared else unrelated).append((left, right))
    if joins:
        for join in joins[1:]:
            if not np.array_equal(join.order, joins[0].order):  # type: ignore[arg-type]
                raise IdConflictError(join.left, join.right)
        return joins[0]
    if pairs := conflicts or ([] if has_equal_ids else unrelated):
        raise IdConflictError(*pairs[0])
    return None


def check_same_order(left_index: Any, right_index: Any, left_name: str, right_name: str) -> None:
    """Reject two row indexes unless they are identical, or one of them carries no ids."""
    if not left_index.equals(right_index):
        columns = [IdColumn("index", left_index, IdRole.INDEX)]
        check_id_columns(columns, right_index, left_name, right_name)


def check_id_columns(
    left_columns: Sequence[IdColumn], right_index: Any, left_name: str, right_name: str
) -> bool:
    """Reject an index that contradicts `left_columns`. Return whether it confirms the row order."""
    if any(right_index.equals(column.values) for column in left_columns):
        return right_index.is_unique and not is_row_counter(right_index)
    # Unequal lengths get their own error later.
    left_columns = [column for column in left_columns if len(column.values) == len(right_index)]
    right_columns = [IdColumn("index", right_index, IdRole.INDEX)]
    if right_index.nlevels > 1 and not any(hasattr(left.values, "levels") for left in left_columns):
        # A file stores a MultiIndex as one column for each level.
        names = [str(name or f"__index_level_{i}__") for i, name in enumerate(right_index.names)]
        levels = map(right_index.get_level_values, range(right_index.nlevels))
        right_columns = list(map(IdColumn, names, levels, repeat(IdRole.INDEX)))
    try:
        match = match_ids(left_columns, right_columns)
        if match is None or match.order is None:
            return match is not None
        conflict = IdConflictError(match.left, match.right)
    except IdConflictError as error:
        conflict = error
    attribute = "obs_names" if conflict.left.name == "obs_names" else "index"
    raise ValueError(
        f"{left_name} and {right_name} have {conflict.format_problem(left_name, right_name)}. "
        f"Align them, as {right_name}.loc[{left_name}.{attribute}] does, or pass "
        f"{right_name}.to_numpy() to pair rows by position."
    )


def get_row_index(value: Any) -> Any:
    """Return the row index of a pandas, cuDF, xarray or AnnData object, or None."""
    if is_instance_of(value, "anndata", "AnnData"):
        return value.obs_names
    if is_instance_of(value, "pandas", "DataFrame", "Series"):
        return value.index
    if is_instance_of(value, "xarray", "DataArray"):
        return value.indexes.get(value.dims[0]) if value.dims else None
    return value.index.to_pandas() if is_instance_of(value, "cudf", "DataFrame", "Series") else None


def is_row_counter(index: Any) -> bool:
    """Return whether an index counts from 0 or 1. It may restart, as in concatenated tables."""
    if index.dtype.kind not in "iu" or index.hasnans or not len(index):
        return not len(index)
    values = index.to_numpy()
    is_next = (values[1:] == values[:-1] + 1) | (values[1:] == values[0])
    return bool(values[0] in (0, 1) and is_next.all())


def format_ids(values: Any) -> list[str]:
    """Return ids as a CSV file holds them."""
    import pandas

    if values.dtype.kind in "mM":
        values = pandas.Index(values).astype(str)
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in values.tolist()
    ]


def convert_to_numpy(column: Any) -> np.ndarray:
    """Return a NumPy, pandas, Polars or Arrow column as a NumPy array, with no id rounded."""
    if not is_instance_of(column, "pyarrow", "Array", "ChunkedArray"):
        return np.asarray(column)
    if column.null_count:
        return np.fromiter(column.to_pylist(), object, len(column))
    return column.to_numpy(zero_copy_only=False)


def _convert_to_common_type(left: IdColumn, right: IdColumn) -> tuple[Any, Any]:
    keys = left.keys, right.keys
    if keys[0].dtype == keys[1].dtype:
        return keys
    if all(index.dtype.kind in "iu" for index in keys):  # int64 with uint64 promotes to float64
        return keys[0].astype(object), keys[1].astype(object)
    return keys[0].astype(str).astype(object), keys[1].astype(str).astype(object)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _is_consecutive(keys: Any) -> bool:
    return keys.inferred_type == "integer" and int(keys.max()) - int(keys.min()) + 1 == len(keys)


def _is_reordering(a: Any, b: Any) -> bool:
    return len(a) == len(b) and a[:1].isin(b).all() and a.sort_values().equals(b.sort_values())
