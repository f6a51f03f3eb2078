"""Detection of ids and labels among the feature columns, for tables in memory and for files."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_dense, to_host
from gpu_clustval._inputs import column_roles as roles
from gpu_clustval._inputs.labels.encoding import encode_labels
from gpu_clustval._inputs.labels.factorization import get_shape
from gpu_clustval._inputs.libraries import is_dask
from gpu_clustval._inputs.rows import Rows

SAMPLE_BLOCKS = 32
_SCREENING_ROWS = 16
_KEY_WORD = re.compile(r".*id|no|nr|num|number|key|pk|code|index|idx")
_MIN_EMBEDDING_FEATURES = 9


class Sample(NamedTuple):
    row_indices: np.ndarray
    values: np.ndarray  # dense, on the host


def sample_blocks(rows: Rows, n_blocks: int = SAMPLE_BLOCKS, is_large: bool = False) -> Sample:
    """Return evenly spaced blocks, which span several clusters of sorted or periodic labels.

    A large sample has up to 4,096 rows, enough for an integer measurement to repeat.
    """
    n_rows, n_features = rows.shape
    max_values, min_rows, max_rows = (1 << 16, 4, 128) if is_large else (1 << 11, 2, 32)
    block_rows = min(max(max_values // n_features, min_rows), max_rows)
    if n_rows <= n_blocks * block_rows:
        return Sample(np.arange(n_rows), _read_dense(rows, 0, n_rows))
    starts = np.linspace(0, n_rows - block_rows, n_blocks).astype(np.int64)
    blocks = [_read_dense(rows, start, start + block_rows) for start in starts.tolist()]
    return Sample((starts[:, None] + np.arange(block_rows)).ravel(), np.concatenate(blocks))


def has_integer_column(rows: Rows, sample: Sample | None = None) -> bool:
    """Return whether any column starts with integers. If none does, none is an id or labels."""
    return bool(roles.is_integer_valued(_read_head(rows, sample)).any())


def find_id_columns(rows: Rows, names: Sequence[str], sample: Sample | None = None) -> list[str]:
    """Return the columns of distinct integers that have an id's name or distribution."""
    head = _read_head(rows, sample)
    # In a float64 matrix, ids above 2**53 lose their last digits and are no longer distinct.
    is_rounded = np.abs(head[0].astype(np.float64)) > 2**53
    is_distinct = np.diff(np.sort(head, axis=0), axis=0).all(axis=0)
    is_candidate = roles.is_integer_valued(head) & (is_rounded | is_distinct)
    if len(names) < 2 or not is_candidate.any():
        return []
    values = (sample or sample_blocks(rows, is_large=True)).values
    is_integer = roles.is_integer_valued(values)

    def is_id(index: int) -> bool:
        name, column, sample_size = names[index], values[:, index], len(values)
        if is_rounded[index] and roles.is_id_name(name):
            return True
        distinct = np.unique(column).astype(np.float64)
        if len(distinct) < sample_size or sample_size < roles.MIN_EVIDENCE_ROWS:
            return len(distinct) == sample_size and roles.is_key_name(name)
        span = distinct[-1] - distinct[0] + 1
        # Birthday bound: uniform draws from `span` values would be expected to collide five times.
        if span == sample_size == rows.shape[0] or sample_size**2 > 10 * span:
            return True
        if roles.is_key_name(name) or any(map(_KEY_WORD.fullmatch, roles.split_words(name)[-1:])):
            return True
        if index > 0 or sample_size < 2 * roles.MIN_EVIDENCE_ROWS:
            return False
        is_embedding = name.isdecimal() or len(names) >= _MIN_EMBEDDING_FEATURES
        return (is_integer.sum() == 1 and is_embedding) or np.array_equal(column, distinct)

    return [names[i] for i in np.flatnonzero(is_candidate & is_integer).tolist() if is_id(i)]


def find_label_columns(
    names: Sequence[str], values: np.ndarray, labels: list[Any], is_strict: bool
) -> list[str]:
    """Return the integer columns of `values` that equal `labels`, or map to them one to one.

    Two clusters often coincide with a binary feature. Unless `is_strict`, such a column counts only
    if it equals the labels or has a label-like name.
    """
    first_rows: dict[Any, int] = {}
    representatives = [first_rows.setdefault(label, row) for row, label in enumerate(labels)]
    n_clusters = len(first_rows)
    if len(values) < roles.MIN_EVIDENCE_ROWS:
        return []

    def holds_labels(index: int) -> bool:
        column = values[:, index]
        # Columns of nearly distinct values map one to one by chance.
        is_renumbering = len(np.unique(column)) == n_clusters <= len(column) // 2 and (
            is_strict or n_clusters > 2 or roles.is_label_name(names[index])
        )
        is_match = is_renumbering or column.tolist() == labels
        return is_match and bool(roles.is_integer_valued(column))

    is_candidate = (values == values[representatives]).all(axis=0) & (values != values[0]).any(0)
    return [names[index] for index in np.flatnonzero(is_candidate).tolist() if holds_labels(index)]


def check_features(rows: Rows, labelings: Mapping[str, Any], sample: Sample | None) -> None:
    """Reject a named column that may be an id, or that holds one of the `labelings`."""
    names = rows.feature_names or ()
    if len(names) < 2 or not has_integer_column(rows, sample):
        return
    for column in find_id_columns(rows, names, sample):
        raise _make_feature_error(column, "is an id, given its distinct integer values")
    row_indices, values = sample or sample_blocks(rows)
    for name, labels in labelings.items():
        if get_shape(labels)[:1] == rows.shape[:1]:  # other shapes get their own error later
            sampled_labels = _take_labels(labels, row_indices, name)
            for column in find_label_columns(names, values, sampled_labels, is_strict=False):
                raise _make_feature_error(column, f"holds the same clusters as {name}")


def _take_labels(labels: Any, row_indices: np.ndarray, name: str) -> list[Any]:
    if is_dask(labels):
        try:
            return _take_labels(labels[row_indices].compute(), np.arange(len(row_indices)), name)
        except ValueError:  # encoding all the labels, later, names the invalid row
            return [None] * len(row_indices)
    encoded = encode_labels(labels, (), name)
    return encoded.clusters[to_host(encoded.codes)[row_indices]].tolist()


def _read_head(rows: Rows, sample: Sample | None) -> np.ndarray:
    stop = min(_SCREENING_ROWS, rows.shape[0])
    return sample.values[:stop] if sample else _read_dense(rows, 0, stop)


def _read_dense(rows: Rows, start: int, stop: int) -> np.ndarray:
    return to_dense(to_host(rows.read(start, stop)))


def _make_feature_error(column: str, problem: str) -> ValueError:
    return ValueError(
        f"Column {column!r} of X {problem}, and would be scored as a feature. Remove it, as "
        f"X.drop(columns={column!r}) does in pandas. If it is a feature, pass X as a plain array."
    )
