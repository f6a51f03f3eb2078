"""Validation that `X` and all per-row inputs list the same rows in the same order."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._inputs.column_validation import check_features
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.containers.streams import is_stream, read_stream_column
from gpu_clustval._inputs.dask.rows import DaskRows, gather_index
from gpu_clustval._inputs.libraries import is_dask, is_dask_frame, is_instance_of
from gpu_clustval._inputs.row_ids import (
    IdColumn,
    IdRole,
    check_id_columns,
    check_same_order,
    convert_to_numpy,
    get_row_index,
    is_row_counter,
)
from gpu_clustval._inputs.rows import Rows

NON_LABEL_INPUTS = ("sample_weight", "ids")


def pair_with_rows(
    X: Any, per_row: Mapping[str, Any], checks_columns: bool = True
) -> tuple[Rows, dict[str, Any]]:
    """Return `X` as rows, and `per_row` (labels, weights and ids by name) in the same order."""
    paired = pair_inputs({"X": X, **per_row})
    rows = convert_to_rows(paired.pop("X"))
    if rows.read_id_columns or paired.get("ids") is not None:
        _check_against_id_columns(X, per_row, paired.get("ids"))
    if rows.unstable_order and "ids" in paired and paired["ids"] is None:
        raise ValueError(
            f"{rows.unstable_order.cause}, so a report cannot identify rows by position. Pass a "
            "key column as ids."
        )
    sample = rows.sample if isinstance(rows, DaskRows) else None
    if checks_columns and rows.feature_names and (sample or not isinstance(rows, DaskRows)):
        labelings = {name: paired[name] for name in paired if name not in NON_LABEL_INPUTS}
        check_features(rows, labelings, sample)
    return rows, paired


def pair_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs, or reject them if their rows may be in different orders."""
    indexes: dict[str, Any] = {}
    paired, is_lazy = dict(inputs), False
    for name, value in inputs.items():
        if value is None or type(value).__module__ == "numpy":
            continue
        if (index := get_row_index(value)) is not None:
            if not any(index.equals(other) for other in indexes.values()):
                for other_name, other in indexes.items():
                    check_same_order(other, index, other_name, name)
            indexes[name] = index
        if is_instance_of(value, "xarray", "DataArray"):  # it always has Dask's protocol
            paired[name] = value = value.data
        if is_dask(value):
            is_lazy = True
        elif is_stream(value) and name != "X":
            paired[name] = read_stream_column(value, name)
        elif isinstance(value, Iterator) and name != "X":
            paired[name] = list(value)
    if is_lazy:
        from gpu_clustval._inputs.dask.pairing import pair_dask_inputs

        return pair_dask_inputs(paired, indexes)
    return paired


def _check_against_id_columns(X: Any, per_row: Mapping[str, Any], ids: Any) -> None:
    """Compare each input's index with `ids` and the id columns of `X`, unless they share it."""
    read_id_columns = X.read_id_columns if isinstance(X, Rows) else None
    checked = [
        index for item in (X, per_row.get("ids")) if (index := get_row_index(item)) is not None
    ]
    for name, value in per_row.items():
        is_gathered = read_id_columns and is_dask_frame(value)
        index = gather_index(value) if is_gathered else get_row_index(value)
        if index is None:
            continue
        if read_id_columns and check_id_columns(read_id_columns(True), index, "X", name):
            continue
        if is_row_counter(index) or any(index.equals(other) for other in checked):
            continue
        checked.append(index)
        columns = read_id_columns(False) if read_id_columns else []
        if index is not ids and (id_values := _convert_ids(ids)) is not None:
            columns.append(IdColumn("ids", id_values, IdRole.ID))
        if index.dtype.kind in "iu" and index.name is None:  # row numbers left by a filter
            columns = [replace(column, role=IdRole.UNKNOWN) for column in columns]
        check_id_columns(columns, index, "X", name)


def _convert_ids(ids: Any) -> np.ndarray | None:
    """Return `ids` as a host array, or None if they are absent, lazy or not one column."""
    if isinstance(ids, list | tuple):
        return np.fromiter(ids, object, len(ids))
    if ids is None or is_dask(ids):
        return None
    values = convert_to_numpy(ids.to_pandas() if hasattr(ids, "to_cupy") else to_host(ids))
    return values if values.ndim == 1 else None


def find_default_ids(*inputs: Any) -> Any:
    """Return the first index among the inputs that identifies the rows, or None."""
    for value in inputs:
        if (index := get_row_index(value)) is not None:
            if not index.equals(sys.modules["pandas"].RangeIndex(len(index))):
                return index
        elif is_dask_frame(value) and value.known_divisions:  # others restart in each partition
            return value.index
    return None


def take_ids(ids: Any, indices: np.ndarray) -> list[Any]:
    """Return the elements of `ids` at the row positions `indices`, as Python values."""
    if is_dask(ids):
        return to_host(ids[indices].compute()).tolist()
    elements = map(getattr(ids, "iloc", ids).__getitem__, indices.tolist())
    values = (value.as_py() if hasattr(value, "as_py") else value for value in elements)
    return [to_host(value).tolist() if hasattr(value, "tolist") else value for value in values]
