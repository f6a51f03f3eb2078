"""Reductions over label-sorted segments on the GPU. All are bound by memory."""

from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import get_arithmetic_dtype
from gpu_clustval._backends.base import Array, Distance, Reduction
from gpu_clustval._backends.cuda.launcher import (
    CHUNK_BYTES,
    REDUCTION_CODES,
    THREADS,
    Launcher,
    divide_up,
)
from gpu_clustval._backends.cuda.sources import Kernel
from gpu_clustval._backends.segments import compute_offsets

_MIN_SPLIT_ROWS = 64  # so that a pass writes much less than it reads
_MAX_MERGED_ROWS = 512  # one thread adds this many in about the time that a launch takes
_MAX_THREADS = 1 << 20  # several waves on the largest GPU
_CENTROID_SPLIT_ROWS = 4  # as in kernels/centroid_distances.cu
_MAX_TEAM_LANES = 8  # they read one 128-byte line of a row at a time

# These depend on the difference of two rows alone.
SHIFT_INVARIANT = frozenset({"euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski"})


def _plan_splits(
    launcher: Launcher,
    offsets: np.ndarray,
    threads_per_split: int,
    bytes_per_thread: int,
    is_merge_pass: bool = False,
) -> np.ndarray:
    """Return where each segment's splits start. An empty one gets a split too, to write a zero."""
    threads = max(min(_MAX_THREADS, launcher.scratch_bytes // (2 * bytes_per_thread)), 1)
    sizes = np.diff(offsets)
    if is_merge_pass and sizes.max(initial=0) <= _MAX_MERGED_ROWS:
        return np.arange(len(offsets))
    split_rows = max(_MIN_SPLIT_ROWS, divide_up(int(sizes.sum()) * threads_per_split, threads))
    return compute_offsets(np.maximum(divide_up(sizes, split_rows), 1))


def _upload_splits(
    launcher: Launcher, offsets: np.ndarray, split_offsets: np.ndarray
) -> dict[str, Any]:
    tables = launcher.upload_tables(offsets, split_offsets)
    return {"offsets": tables[0], "split_offsets": tables[1], "segment_count": len(offsets) - 1}


def _count_chunk_features(rows: Array) -> int:
    return CHUNK_BYTES // get_arithmetic_dtype(rows.dtype).itemsize


def _count_row_chunks(rows: Array) -> int:
    return divide_up(rows.shape[1], _count_chunk_features(rows))


def _check_shapes(rows: Array, order: Array, offsets: np.ndarray, *centroids: Array) -> None:
    """A kernel would read past the end of an array that is too small."""
    shape = (len(offsets) - 1, rows.shape[1])
    if len(order) < offsets[-1] or any(array.shape != shape for array in centroids):
        raise ValueError(f"These segments need {offsets[-1]} row indices, and anchors of {shape}.")


def reduce_segments(
    launcher: Launcher,
    values: Array,
    offsets: np.ndarray,
    reduction: Reduction,
    weights: Array | None = None,
    is_merge_pass: bool = False,
) -> Array:
    """Reduce splits of each segment, then splits of those results, until one is left."""
    column_count = values.shape[1] if values.ndim == 2 else 1
    split_offsets = _plan_splits(launcher, offsets, column_count, 8, is_merge_pass)
    out = launcher.xp.empty((int(split_offsets[-1]), *values.shape[1:]), np.float64)
    launcher.launch(
        Kernel("segment_reduce", values.dtype),
        divide_up(out.size, THREADS),
        values=values,
        weights=weights,
        column_count=column_count,
        reduction=REDUCTION_CODES[reduction],
        out=out,
        **_upload_splits(launcher, offsets, split_offsets),
    )
    return _merge_splits(launcher, out, split_offsets, reduction)


def _merge_splits(
    launcher: Launcher, splits: Array, split_offsets: np.ndarray, reduction: Reduction
) -> Array:
    if len(splits) == len(split_offsets) - 1:
        return splits
    return reduce_segments(launcher, splits, split_offsets, reduction, is_merge_pass=True)


def compute_label_sums(
    launcher: Launcher,
    rows: Array,
    order: Array,
    offsets: np.ndarray,
    anchors: Array,
    weights: Array | None,
) -> tuple[Array, Array]:
    _check_shapes(rows, order, offsets, anchors)
    feature_count, chunks = rows.shape[1], _count_row_chunks(rows)
    bytes_per_thread = 8 * (_count_chunk_features(rows) + 1)
    split_offsets = _plan_splits(launcher, offsets, chunks, bytes_per_thread)
    sums = launcher.xp.empty((int(split_offsets[-1]), feature_count), np.float64)
    squares = launcher.xp.empty((len(sums), chunks), np.float64)
    launcher.launch(
        Kernel("label_sums", rows.dtype),
        divide_up(squares.size, THREADS),
        rows=rows,
        order=order,
        weights=weights,
        anchors=anchors,
        feature_count=feature_count,
        sums=sums,
        squares=squares,
        **_upload_splits(launcher, offsets, split_offsets),
    )
    return (
        _merge_splits(launcher, sums, split_offsets, "sum"),
        _merge_splits(launcher, squares, split_offsets, "sum").sum(axis=1),
    )


def compute_centroid_distances(
    launcher: Launcher,
    rows: Array,
    order: Array,
    offsets: np.ndarray,
    anchors: Array,
    shifts: Array,
    distance: Distance,
) -> Array:
    _check_shapes(rows, order, offsets, anchors, shifts)
    if distance.kind not in SHIFT_INVARIANT:
        rows = rows.astype(np.float64, copy=False)
        high, low = launcher.xp.zeros_like(anchors), anchors + shifts
    elif rows.dtype != np.float64:
        high = (anchors + shifts).astype(np.float32)
        low = (anchors - high + shifts).astype(np.float32)
    else:
        high, low = anchors, shifts

    team_lanes = min(1 << (_count_row_chunks(rows) - 1).bit_length(), _MAX_TEAM_LANES)
    split_offsets = compute_offsets(divide_up(np.diff(offsets), _CENTROID_SPLIT_ROWS))
    out = launcher.xp.empty(int(offsets[-1]), np.float64)
    launcher.launch(
        Kernel("centroid_distances", rows.dtype, distance.kind),
        divide_up(int(split_offsets[-1]) * team_lanes, THREADS),
        rows=rows,
        order=order,
        high=high,
        low=low,
        feature_count=rows.shape[1],
        team_lanes=team_lanes,
        p=distance.p,
        out=out,
        **_upload_splits(launcher, offsets, split_offsets),
    )
    return out
