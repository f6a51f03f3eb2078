"""The two passes of the cluster statistics over dense rows, a tile at a time.

In general, `compute_label_sums` gathers rows by label and subtracts their anchors.
For float32 near zero, summing the raw rows and moving the sums afterwards makes Calinski-Harabasz
1.4 times as fast (200,000 x 768, k = 1000). With few clusters, reading the rows in order
makes it 1.7 times as fast (500,000 x 128, k = 100).
"""

import functools
from contextlib import nullcontext
from itertools import pairwise

import numpy as np

from gpu_clustval._backends.base import Distance
from gpu_clustval._backends.cpu.blas_limit import limit_blas_threads
from gpu_clustval._backends.cpu.threads import Workers
from gpu_clustval._backends.rowwise import (
    DIFFERENCE_NORMS,
    compute_norms,
    compute_paired_distances,
    compute_row_dots,
    reduce_at,
    sum_segments,
)
from gpu_clustval._backends.segments import (
    SegmentSlice,
    compute_offsets,
    compute_segment_ids,
    concatenate_ranges,
    split_evenly,
    split_segments,
)

_MAX_TILE_VALUES = 1 << 19
_MIN_SPLIT_ROWS = 4096
_TILES_PER_TASK = 8
_MIN_THREADED_BLAS_VALUES = 1 << 16
# Float64 sums of float32 values may cancel by this factor and keep twelve digits.
_MAX_CANCELLATION = 1024
_MAX_SHIFTED_SEGMENTS = 12
# In row order, every tile makes a table of all clusters' sums, and every row costs a call.
_ROWS_PER_SUM, _MIN_ROW_ORDER_FEATURES = 8, 16
# By the bytes of a value: the relative error that a rounded centroid may put into a distance.
_MAX_CENTROID_ERRORS = {4: 3e-7, 8: 1e-14}


def count_tile_rows(tile_bytes: int, n_rows: int, n_features: int) -> int:
    """Each call page-faults its scratch arrays in, so a small input is split into four tiles."""
    max_rows = max(16, min(_MAX_TILE_VALUES, 2 * tile_bytes) // max(n_features, 8))
    return min(max(n_rows // 4 + 1, _MIN_SPLIT_ROWS), max_rows)


def _plan_label_tasks(offsets: np.ndarray, tile_rows: int) -> list[list[SegmentSlice]]:
    spans = split_segments(offsets, tile_rows)
    return [spans[task] for task in split_evenly(0, len(spans), _count_task_tiles(len(spans)))]


def _plan_row_tasks(n_rows: int, tile_rows: int) -> list[slice]:
    return split_evenly(0, n_rows, _count_task_tiles(n_rows // tile_rows) * tile_rows)


def _count_task_tiles(n_tiles: int) -> int:
    """Return enough tiles to amortize a task's overhead, and few enough to balance the load."""
    return _TILES_PER_TASK if n_tiles < _TILES_PER_TASK else min(_TILES_PER_TASK, n_tiles // 4)


def gather_rows(workers: Workers, name: str, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `rows[indices]` in the scratch array called `name`."""
    out = workers.get_scratch(name, (len(indices), rows.shape[1]), rows.dtype)
    # The default mode copies through a buffer, so that it can undo a failure.
    return rows.take(indices, axis=0, out=out, mode="clip")


def _expand_table(
    workers: Workers, table: np.ndarray, span: SegmentSlice, offsets: np.ndarray
) -> np.ndarray:
    """Return the tile's rows of a per-cluster table, in a shape that broadcasts against it."""
    if span.last - span.first == 1:
        return table[span.first]
    codes = compute_segment_ids(span.get_local_offsets(offsets)) + span.first
    return gather_rows(workers, "table", table, codes)


def compute_label_sums(
    workers: Workers,
    tile_rows: int,
    rows: np.ndarray,
    order: np.ndarray,
    offsets: np.ndarray,
    anchors: np.ndarray,
    weights: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """See `Backend.compute_label_sums`."""
    if weights is not None or not _suits_row_order(rows, offsets, tile_rows):
        return _sum_in_label_order(workers, tile_rows, rows, order, offsets, anchors, weights)
    sizes, codes = np.diff(offsets), _compute_codes(order, offsets, len(rows))
    with np.errstate(all="ignore"):
        if not _suits_raw_sums(rows, order, offsets, anchors):
            return _sum_in_row_order(workers, tile_rows, rows, codes, len(sizes), anchors)
        raw = _sum_in_row_order(workers, tile_rows, rows, codes, len(sizes), None)
        sums, squares, is_accurate = _move_to_anchors(*raw, sizes, anchors)
    if not is_accurate.all():
        inaccurate = np.flatnonzero(~is_accurate)
        members = order[concatenate_ranges(offsets[inaccurate], sizes[inaccurate])]
        sums[inaccurate], squares[inaccurate] = _sum_in_label_order(
            workers,
            tile_rows,
            rows,
            members,
            compute_offsets(sizes[inaccurate]),
            anchors[inaccurate],
        )
    return sums, squares


def _suits_row_order(rows: np.ndarray, offsets: np.ndarray, tile_rows: int) -> bool:
    """Return whether reading the rows in order is faster than gathering them by label."""
    if rows.shape[1] < _MIN_ROW_ORDER_FEATURES or offsets[-1] < len(rows):
        return False
    return _ROWS_PER_SUM * (len(offsets) - 1) < tile_rows and rows.size > _MAX_TILE_VALUES


def _suits_raw_sums(
    rows: np.ndarray, order: np.ndarray, offsets: np.ndarray, anchors: np.ndarray
) -> bool:
    """Return whether most clusters' sums can be moved to their anchors afterwards."""
    if rows.dtype != np.float32:
        return False
    residuals = rows[order[offsets[1:] - 1]] - anchors
    max_squares = _MAX_CANCELLATION * compute_row_dots(residuals, residuals)
    is_near_zero = compute_row_dots(anchors, anchors) < max_squares
    return 4 * np.diff(offsets)[is_near_zero].sum() > 3 * len(rows)


def _sum_in_row_order(
    workers: Workers,
    tile_rows: int,
    rows: np.ndarray,
    codes: np.ndarray,
    n_clusters: int,
    anchors: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's float64 sums of rows and of squares, from its anchor or from zero."""
    from scipy.sparse import csc_array

    ones, indptr = np.ones(tile_rows), np.arange(tile_rows + 1, dtype=np.int32)

    def sum_task(task: slice) -> tuple[np.ndarray, np.ndarray]:
        totals, squares = np.zeros((n_clusters, rows.shape[1])), np.zeros(n_clusters)
        for span in split_evenly(task.start, task.stop, tile_rows):
            tile_codes, size = codes[span].astype(np.int32), span.stop - span.start
            members = csc_array((ones[:size], tile_codes, indptr[: size + 1]), (n_clusters, size))
            with np.errstate(all="ignore"):
                if anchors is None:
                    values = _widen_rows(workers, rows[span])
                else:
                    values = gather_rows(workers, "wide", anchors, tile_codes)
                    np.subtract(rows[span], values, out=values)
                totals += members @ values
                squares += members @ compute_row_dots(values, values)
        return totals, squares

    results = workers.map(sum_task, _plan_row_tasks(len(rows), tile_rows))
    return functools.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), results)


def _sum_in_label_order(
    workers: Workers,
    tile_rows: int,
    rows: np.ndarray,
    order: np.ndarray,
    offsets: np.ndarray,
    anchors: np.ndarray,
    weights: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """In label order, a tile of one cluster needs only BLAS."""

    def sum_tile(span: SegmentSlice) -> tuple[np.ndarray, np.ndarray]:
        indices = order[span.start : span.stop]
        values, local = gather_rows(workers, "rows", rows, indices), span.get_local_offsets(offsets)
        if values.dtype != np.float64:
            values = _widen_rows(workers, values)
            if weights is None and span.last - span.first <= _MAX_SHIFTED_SEGMENTS:
                sums, squares, is_accurate = _move_to_anchors(
                    *_compute_raw_sums(values, local),
                    local[1:] - local[:-1],
                    anchors[span.first : span.last],
                )
                if is_accurate.all():
                    return sums, squares
        values -= _expand_table(workers, anchors, span, offsets)
        if weights is None and span.last - span.first <= _MAX_SHIFTED_SEGMENTS:
            return _compute_raw_sums(values, local)
        tile_weights = None if weights is None else weights[indices]
        squares = compute_row_dots(values, values)
        if tile_weights is not None:
            squares *= tile_weights
        return sum_segments(values, local, tile_weights), reduce_at(np.add, squares, local, 0)

    def sum_task(task: list[SegmentSlice]) -> list[tuple[np.ndarray, np.ndarray]]:
        with np.errstate(all="ignore"):
            return [sum_tile(span) for span in task]

    sums, squares = np.zeros(anchors.shape), np.zeros(len(anchors))
    tasks = _plan_label_tasks(offsets, tile_rows)
    # A single task would wake BLAS's threads, which then busy-wait for 0.1 s on our cores.
    is_single_task = len(tasks) == 1 and rows.size > _MIN_THREADED_BLAS_VALUES
    with np.errstate(all="ignore"), limit_blas_threads() if is_single_task else nullcontext():
        for task, results in zip(tasks, workers.map(sum_task, tasks), strict=True):
            for span, (tile_sums, tile_squares) in zip(task, results, strict=True):
                sums[span.first : span.last] += tile_sums
                squares[span.first : span.last] += tile_squares
    return sums, squares


def _widen_rows(workers: Workers, rows: np.ndarray) -> np.ndarray:
    values = workers.get_scratch("wide", rows.shape, np.float64)
    np.copyto(values, rows)
    return values


def _compute_raw_sums(values: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    segments = (values[start:stop] for start, stop in pairwise(offsets.tolist()))
    return sum_segments(values, offsets, None), np.array([np.vdot(x, x) for x in segments])


def _move_to_anchors(
    totals: np.ndarray, raw_squares: np.ndarray, sizes: np.ndarray, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move sums from zero to the anchors, which saves a pass, and flag the accurate ones."""
    sums = totals - sizes[:, None] * anchors
    squares = raw_squares - np.vecdot(anchors, totals + sums)
    return sums, squares, raw_squares <= _MAX_CANCELLATION * squares


def _compute_codes(order: np.ndarray, offsets: np.ndarray, n_rows: int | None = None) -> np.ndarray:
    """Return the cluster of each row in `order`, or by row index if `n_rows` is given."""
    n_clusters = len(offsets) - 1
    dtype = np.min_scalar_type(n_clusters)
    sorted_codes = np.arange(n_clusters, dtype=dtype).repeat(np.diff(offsets))
    if n_rows is None:
        return sorted_codes
    codes = np.zeros(n_rows, dtype)
    codes[order] = sorted_codes
    return codes


def compute_centroid_distances(
    workers: Workers,
    tile_rows: int,
    rows: np.ndarray,
    order: np.ndarray,
    offsets: np.ndarray,
    anchors: np.ndarray,
    shifts: np.ndarray,
    distance: Distance,
) -> np.ndarray:
    """See `Backend.compute_centroid_distances`."""
    order, centroids = order[: offsets[-1]], anchors + shifts
    if distance.kind not in DIFFERENCE_NORMS:
        codes = compute_segment_ids(offsets)
        chunks = split_evenly(0, len(order), tile_rows)
        parts = workers.map(
            lambda c: compute_paired_distances(rows[order[c]], centroids[codes[c]], distance),
            chunks,
        )
        return np.concatenate([np.zeros(0), *parts])

    rounded = centroids.astype(rows.dtype, copy=False)
    remainders = ((anchors - rounded) + shifts).astype(rows.dtype, copy=False)
    # Beyond this distance, the centroid's rounding error is negligible.
    min_distances = compute_norms(remainders / _MAX_CENTROID_ERRORS[rows.dtype.itemsize], distance)
    # Reading the rows in order, and gathering the centroids, is twice as fast as the reverse.
    in_row_order = 2 * len(order) > len(rows)
    codes = _compute_codes(order, offsets, len(rows) if in_row_order else None)
    distances = np.empty(len(codes), rows.dtype)

    def measure_task(task: slice) -> None:
        for span in split_evenly(task.start, task.stop, tile_rows):
            tile_codes = codes[span].astype(np.intp)
            with np.errstate(over="ignore"):  # in noise rows, which are measured and then dropped
                values = gather_rows(workers, "rows", rounded, tile_codes)
                if in_row_order:
                    np.subtract(rows[span], values, out=values)
                else:
                    np.subtract(gather_rows(workers, "wide", rows, order[span]), values, out=values)
                if distance.kind in ("euclidean", "sqeuclidean"):
                    distances[span] = compute_norms(values, distance)
                    if (distances[span] >= min_distances.take(tile_codes)).all():
                        continue
                values -= gather_rows(workers, "table", remainders, tile_codes)
                distances[span] = compute_norms(values, distance)

    for _ in workers.map(measure_task, _plan_row_tasks(len(codes), tile_rows)):
        pass
    return (distances.take(order) if in_row_order else distances).astype(np.float64, copy=False)
