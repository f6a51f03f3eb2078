"""Validation of the shape of labels, and of `sample_weight`."""

import math
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import (
    get_namespace,
    is_on_device,
    to_dense,
    to_host,
    use_array_device,
)
from gpu_clustval._backends.base import Array
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.rows import Rows


def check_label_shape(rows: Rows, shape: tuple[int, ...], name: str) -> None:
    """Reject labels of `shape` unless there is one per row. `encode_labels` rejects a scalar."""
    n_columns = math.prod(shape[1:])
    if not shape or (shape[0] == rows.shape[0] and n_columns == 1):
        return
    x_shape = rows.shape[:1] if rows.one_dimensional else rows.shape
    if rows.shape[1] == n_columns == 1 and rows.shape[0] == shape[0] * (shape[0] - 1) // 2:
        remedy = (
            "if X holds condensed distances, as from pdist, pass "
            "scipy.spatial.distance.squareform(X) with metric='precomputed'"
        )
    elif rows.shape[1] < n_columns:
        remedy = "the arguments appear to be swapped, so pass X first"
    elif n_columns != 1:
        remedy = "pass one column"
    else:
        remedy = "they have inconsistent numbers of samples, so pass one for each row"
    raise ValueError(f"X has shape {x_shape} and {name} has shape {tuple(shape)}: {remedy}.")


def convert_weights(
    sample_weight: Any, n_rows: int, first_row: int = 0, keep_on_device: bool = False
) -> Array:
    """Return validated float64 weights, on the host unless `keep_on_device` is set."""
    try:
        column = convert_to_rows(sample_weight)
    except (TypeError, ValueError) as error:
        raise type(error)(f"sample_weight must hold one number per row. {error}") from None
    if column.shape != (n_rows, 1):
        shape = column.shape[:1] if column.one_dimensional else column.shape
        raise ValueError(
            f"sample_weight has shape {shape}: pass one for each of the {n_rows} rows."
        )
    raw_weights = to_dense(column.read_all())[:, 0]
    if keep_on_device and is_on_device(raw_weights):
        with use_array_device(raw_weights):
            if _are_valid_on_device(raw_weights):
                return raw_weights.astype(np.float64)
    weights = np.array(to_host(raw_weights), np.float64)
    invalid = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(invalid):
        raise ValueError(
            f"sample_weight is {weights[invalid[0]]} in row {first_row + invalid[0]} "
            f"({len(invalid)} such rows): weights must be finite and non-negative."
        )
    return weights


def _are_valid_on_device(weights: Array) -> bool:
    """Return whether `weights` are valid, and none is a subnormal that a GPU flushes to zero."""
    xp = get_namespace(weights)
    if weights.dtype != np.float32:
        return bool((xp.isfinite(weights) & (weights >= 0)).all())
    is_zero = xp.ascontiguousarray(weights).view(np.int32) == 0
    return bool((xp.isfinite(weights) & ((weights > 0) | is_zero)).all())
