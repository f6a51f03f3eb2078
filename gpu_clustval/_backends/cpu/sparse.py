"""The CPU's reductions for float64 CSR rows, under the Euclidean and Manhattan distances.

Sparse rows cannot be centered, so each sum is split into the stored entries, taken by direct
differences, and the rest. Results with too much cancellation are recomputed.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_dense
from gpu_clustval._backends.base import Distance
from gpu_clustval._backends.cpu.threads import Workers
from gpu_clustval._backends.products import iter_near_pairs, pack_rows, to_right_factors
from gpu_clustval._backends.rowwise import compute_norms, compute_row_dots
from gpu_clustval._backends.segments import compute_segment_ids, concatenate_ranges, split_evenly

# A result below this fraction of its terms has lost three digits, and is recomputed.
_MIN_RESULT_FRACTION = 1e-3
# A column stored in more than this fraction of the rows is cheaper dense.
_MIN_DENSE_FRACTION = 1 / 24
_CHUNK_VALUES = 1 << 20


def _raise_to_power(values: np.ndarray, distance: Distance) -> np.ndarray:
    return np.abs(values) if distance.kind == "manhattan" else np.square(values)


def _take_root(powers: np.ndarray, distance: Distance) -> np.ndarray:
    return np.sqrt(powers, out=powers) if distance.kind == "euclidean" else powers


def _sum_rows(matrix: Any, values: np.ndarray) -> np.ndarray:
    """Sum `values`, one for each stored entry, by row."""
    entry_rows = compute_segment_ids(matrix.indptr)
    return np.bincount(entry_rows, values, matrix.shape[0]).astype(np.float64)


def _locate_entries(matrix: Any, codes: np.ndarray) -> np.ndarray:
    """Return where each stored entry falls in a flattened (cluster, feature) table."""
    return (codes * matrix.shape[1]).repeat(np.diff(matrix.indptr)) + matrix.indices


def compute_label_sums(
    rows: Any,
    order: np.ndarray,
    offsets: np.ndarray,
    anchors: np.ndarray,
    weights: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """See `Backend.compute_label_sums`."""
    order, codes = order[: offsets[-1]], compute_segment_ids(offsets)
    rows = rows[order]
    row_weights = np.ones(len(order)) if weights is None else weights[order]
    entry_weights = row_weights.repeat(np.diff(rows.indptr))
    cells = _locate_entries(rows, codes)

    def sum_by_cell(values: np.ndarray) -> np.ndarray:
        return np.bincount(cells, values, anchors.size).reshape(anchors.shape)

    with np.errstate(all="ignore"):
        residuals = rows.data - anchors.ravel()[cells]
        # Both sums add in row order, so a feature that is always stored leaves exactly zero.
        absent = np.bincount(codes, row_weights, len(anchors))[:, None] - sum_by_cell(entry_weights)
        absent *= anchors
        stored_squares = _sum_rows(rows, entry_weights * residuals**2)
        absent_squares = compute_row_dots(absent, anchors)
        squares = np.bincount(codes, stored_squares, len(anchors)) + absent_squares
        return sum_by_cell(entry_weights * residuals) - absent, squares


def compute_centroid_distances(
    rows: Any,
    order: np.ndarray,
    offsets: np.ndarray,
    anchors: np.ndarray,
    shifts: np.ndarray,
    distance: Distance,
) -> np.ndarray:
    """See `Backend.compute_centroid_distances`."""
    rows, codes = rows[order[: offsets[-1]]], compute_segment_ids(offsets)
    cells = _locate_entries(rows, codes)
    centroid_powers = _raise_to_power(anchors + shifts, distance)
    zero_row_powers = centroid_powers.sum(axis=1)[codes]
    residuals = (rows.data - anchors.ravel()[cells]) - shifts.ravel()[cells]
    corrections = _raise_to_power(residuals, distance) - centroid_powers.ravel()[cells]
    powers = zero_row_powers + _sum_rows(rows, corrections)
    cancelled = np.flatnonzero(powers < _MIN_RESULT_FRACTION * zero_row_powers)
    distances = _take_root(np.maximum(powers, 0), distance)
    for chunk in split_evenly(0, len(cancelled), _CHUNK_VALUES // rows.shape[1]):
        indices = cancelled[chunk]
        differences = (rows[indices].toarray() - anchors[codes[indices]]) - shifts[codes[indices]]
        distances[indices] = compute_norms(differences, distance)
    return distances


class PreparedRows(NamedTuple):
    """Rows prepared for one side of many tiles."""

    rows: Any
    dense: np.ndarray  # the common columns; under Euclidean distance, a product's factors
    rare: Any  # the other entries; on the right, transposed
    sizes: np.ndarray  # the terms that the overlap of two rows is subtracted from


def find_common_columns(rows: Any) -> np.ndarray:
    """Return whether each column is stored so often that it is cheaper dense."""
    return np.bincount(rows.indices, minlength=rows.shape[1]) > _MIN_DENSE_FRACTION * rows.shape[0]


def prepare_side(
    rows: Any, common: np.ndarray, center: Any, distance: Distance, is_right: bool
) -> PreparedRows:
    columns, is_common = np.flatnonzero(common), common[rows.indices]
    moved, kept = np.flatnonzero(is_common), np.flatnonzero(~is_common)
    factors = np.zeros((rows.shape[0], len(columns) + 2))
    values = factors[:, :-2]
    cells = compute_segment_ids(rows.indptr)[moved], columns.searchsorted(rows.indices[moved])
    values[cells] = rows.data[moved]
    offsets = kept.searchsorted(rows.indptr).astype(rows.indptr.dtype)
    rare = type(rows)((rows.data[kept], rows.indices[kept], offsets), rows.shape)
    sizes = _sum_rows(rare, _raise_to_power(rare.data, distance))
    if is_right:
        rare = rare.T.tocsr()
    if distance.kind == "manhattan":
        return PreparedRows(rows, values, rare, sizes)
    pack_rows(np, values, to_dense(center).ravel()[columns], out=factors)
    sizes += factors[:, -1]
    factors[:, -1] = sizes
    if is_right:
        to_right_factors(factors)
        rare.data *= -2
    return PreparedRows(rows, factors, rare, sizes)


def compute_tile(
    workers: Workers, left: PreparedRows, right: PreparedRows, distance: Distance
) -> np.ndarray:
    """Return the dense tile of distances between two prepared sides."""
    shape = len(left.sizes), len(right.sizes)
    if distance.kind == "manhattan":
        from scipy.spatial.distance import cdist

        powers = cdist(left.dense, right.dense, "cityblock")
        powers -= _compute_manhattan_overlaps(left.rare, right.rare)
        powers += left.sizes[:, None]
        powers += right.sizes
    else:
        powers, products = (workers.get_scratch(name, shape, float) for name in ("tile", "wide"))
        (left.rare @ right.rare).toarray(out=powers)
        powers += np.matmul(left.dense, right.dense.T, out=products)
    is_near = powers < _MIN_RESULT_FRACTION * left.sizes[:, None]
    max_pairs = _CHUNK_VALUES * shape[0] // max(left.rows.nnz, 1)
    for rows, columns in iter_near_pairs(np, is_near, max_pairs):
        differences = left.rows[rows] - right.rows[columns]
        powers[rows, columns] = _sum_rows(differences, _raise_to_power(differences.data, distance))
    return _take_root(powers, distance)


def _compute_manhattan_overlaps(left: Any, right: Any) -> np.ndarray:
    """Return |x| + |y| - |x - y|, summed over the features that both rows store.

    `right` has a row for each feature.
    """
    overlaps = np.empty((left.shape[0], right.shape[1]))
    column_sizes = np.diff(right.indptr)
    n_matches = max(1, int(column_sizes[left.indices].sum()))
    for chunk in split_evenly(0, left.shape[0], _CHUNK_VALUES * left.shape[0] // n_matches):
        part = left[chunk]
        counts = column_sizes[part.indices]
        matches = concatenate_ranges(right.indptr[part.indices], counts)
        x, y = part.data.repeat(counts), right.data[matches]
        row_starts = compute_segment_ids(part.indptr) * right.shape[1]
        cells = row_starts.repeat(counts) + right.indices[matches]
        sums = np.bincount(cells, np.abs(x) + np.abs(y) - np.abs(x - y), overlaps[chunk].size)
        overlaps[chunk] = sums.reshape(-1, right.shape[1])
    return overlaps
