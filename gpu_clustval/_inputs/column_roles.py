"""Inference of a column's role (feature, id or labels) from its name and values.

A name alone is never sufficient: "row" and "target" may be measurements. `values` is a host array
of a whole column or of a sample of it.
"""

import re
from dataclasses import replace

import numpy as np

from gpu_clustval._inputs.row_ids import IdColumn, IdRole, is_row_counter

# With fewer rows, a feature too often counts 1, 2, 3, ... or matches the labels by chance.
MIN_EVIDENCE_ROWS = 8
HEAD_ROWS = 200  # the leading rows from which a column's type and role are inferred

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_INDEX = re.compile(r"unnamed 0( \d+)?|index|idx|level 0|index level \d+|row( ?(n[or]|num(ber)?))?")
_ID_WORDS = frozenset(["id", "ids", "uuid", "guid", "rowid", "docid"])
_LABEL_WORDS = frozenset(
    ["label", "labels", "cluster", "clusters", "kmeans", "hdbscan", "dbscan", "leiden", "louvain"]
)
_LABEL_NAMES = re.compile(
    r"class|target|category|species|group|segment|topic|community|pred(iction|icted)?|assignment"
    r"|(ground )?truth|y (true|pred)|k \d+"
)


def is_unique_key(values: np.ndarray) -> bool:
    """Return whether `values` are all distinct, and are integers or non-numeric."""
    if values.dtype.kind in "biufc":
        is_integer = values.dtype.kind != "b" and is_integer_valued(values)
        return bool(is_integer and np.diff(np.sort(values)).all())
    return len(set(map(str, values.tolist()))) == len(values)


def is_key_candidate(head: np.ndarray) -> bool:
    """Return whether a column starts with distinct integers, or with mostly distinct strings."""
    if head.dtype.kind not in "OSUT":
        return is_unique_key(head)
    values = head.tolist()
    is_scalar = all(isinstance(value, str | bytes | int | None) for value in values)
    return is_scalar and 2 * len(set(values)) > len(values)


def is_integer_valued(values: np.ndarray) -> np.ndarray:
    """Return whether a vector, or each column of a matrix, holds only integers, in any dtype."""
    if values.dtype.kind != "f":
        return np.full(values.shape[1:], values.dtype.kind in "biu")
    return (np.isfinite(values) & (values == np.floor(values))).all(axis=0)


def make_id_column(name: str, values: np.ndarray, is_index: bool = False) -> IdColumn:
    """Return a column with its inferred `IdRole`. `is_index` is what its source declares."""
    column = IdColumn(name, values, IdRole.ID)
    if is_id_name(name):
        return column
    if is_index or is_index_name(name) or is_row_counter(column.keys):
        return replace(column, role=IdRole.INDEX)
    is_count = column.keys.dtype.kind in "iuf" and not column.keys.is_unique
    is_unknown = is_count or len(values) < MIN_EVIDENCE_ROWS
    return replace(column, role=IdRole.UNKNOWN) if is_unknown else column


def is_index_name(name: str) -> bool:
    """Return whether `name` is one that libraries give to a saved row index."""
    return bool(_INDEX.fullmatch(" ".join(split_words(name))))


def is_id_name(name: str) -> bool:
    """Return whether the last word of `name` is "id" or similar, as in "CustomerID"."""
    return not _ID_WORDS.isdisjoint(split_words(name)[-1:]) and not is_label_name(name)


def is_key_name(name: str) -> bool:
    return is_id_name(name) or is_index_name(name)


def is_label_name(name: str) -> bool:
    """Return whether `name` is "target" or similar, or contains a word such as "cluster"."""
    words = split_words(name)
    if words[-1:] == ["id"]:
        words.pop()
    return bool(_LABEL_NAMES.fullmatch(" ".join(words))) or not _LABEL_WORDS.isdisjoint(words)


def split_words(name: str) -> list[str]:
    """Return the lowercase words and numbers of a name in snake case, camel case or prose."""
    return [word.lower() for word in _WORD.findall(name)]
