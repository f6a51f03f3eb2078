"""A precomputed distance matrix: its checks, and its rows reduced by cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from gpu_clustval._backends.arrays import is_on_device, to_dense, to_host
from gpu_clustval._backends.base import Array, Reduction
from gpu_clustval._backends.segments import split_into_tiles
from gpu_clustval._execution.blocks import Block
from gpu_clustval._execution.executor import LocalExecutor
from gpu_clustval._statistics.geometry import check_finite
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import to_float64

# Entries within this many epsilons of zero, relative to the largest, are rounding errors.
_MAX_ROUNDING_ERRORS = 100
# A matrix with a smaller fraction of zeros is not tested for being a neighbor graph.
_MIN_GRAPH_ZERO_FRACTION = 0.05
_GRAPH_PROBES = 16
_MAX_PRODUCT_CLUSTERS = 48


@dataclass(frozen=True)
class _MatrixSummary:
    maximum: float
    minimum: tuple[float, int]  # with its row
    diagonal: tuple[float, int]
    upper: int  # nonzero entries above the diagonal
    lower: int

    def merge(self, other: "_MatrixSummary") -> "_MatrixSummary":
        return _MatrixSummary(
            float(np.maximum(self.maximum, other.maximum)),  # keeps a NaN
            min(self.minimum, other.minimum),
            max(self.diagonal, other.diagonal),
            self.upper + other.upper,
            self.lower + other.lower,
        )


class DistanceMatrix:
    """Checks the matrix, and reduces blocks of its rows over each cluster's columns."""

    def __init__(self, stats: Statistics) -> None:
        executor = stats.executor
        if not isinstance(executor, LocalExecutor):
            raise ValueError("metric='precomputed' cannot be distributed: pass the vectors as X.")
        _check_matrix(executor)
        order, offsets = executor.group_by_code()
        self._order, self._starts = order[: offsets[-2]], offsets[:-1]
        backend, k = stats.context.backend, stats.clustering.n_clusters
        weights = None if executor.weights is None else backend.asarray(executor.weights)
        self._weights = None if weights is None else weights[self._order]
        self._members = None
        if k <= _MAX_PRODUCT_CLUSTERS:  # a thin product is faster than sorting the columns
            is_member = backend.asarray(executor.codes)[:, None] == backend.xp.arange(k)
            self._members = is_member * (1.0 if weights is None else weights[:, None])

    def reduce_by_cluster(
        self, block: Block, reduction: Reduction
    ) -> Iterator[tuple[slice, Array]]:
        """Yield tiles of the block's rows, as (rows, clusters) arrays."""
        backend, xp = block.backend, block.backend.xp
        for tile in split_into_tiles(backend, len(block.codes), 8 * block.raw_rows.shape[1]):
            values = _load_tile(block, tile)
            if reduction == "sum" and self._members is not None:
                yield tile, xp.maximum(values.astype(np.float64, copy=False) @ self._members, 0)
                continue
            values = xp.maximum(values.take(self._order, axis=1), 0, dtype=np.float64)
            if self._weights is not None:
                values *= self._weights
            yield tile, backend.reduce_segments(values.T, self._starts, reduction).T


def _load_tile(block: Block, tile: slice) -> Array:
    """Return rows of the matrix on the backend. A GPU would read float32 subnormals as zero."""
    values = block.backend.asarray(to_dense(block.raw_rows[tile]))
    return to_float64(values) if is_on_device(values) else values


def _check_matrix(executor: LocalExecutor) -> None:
    n_rows, n_columns = executor.rows.shape
    if n_rows != n_columns:
        raise ValueError(
            f"With metric='precomputed' X must be square, and it has shape {executor.rows.shape}: "
            "pass all pairwise distances, or the vectors with their metric. Condensed distances, "
            "as from pdist, need scipy.spatial.distance.squareform(X)."
        )
    dtype = executor.rows.dtype
    summary = executor.reduce_blocks("checks", _summarize_block, _MatrixSummary.merge)
    if not np.isfinite([summary.maximum, summary.minimum[0]]).all():
        check_finite(executor)
    epsilon = float(np.finfo(executor.rows.precision).eps) if dtype.kind == "f" else 0
    tolerance = _MAX_ROUNDING_ERRORS * epsilon * summary.maximum
    if summary.diagonal[0] > tolerance:
        raise ValueError(
            "The precomputed distance matrix contains non-zero elements on the diagonal, such as "
            f"{summary.diagonal[0]:g} in row {summary.diagonal[1]}. If it holds distances, use "
            "np.fill_diagonal(X, 0); if similarities, turn them into distances."
        )
    if summary.minimum[0] < -tolerance:
        raise ValueError(
            f"The precomputed distance matrix has negative values, such as {summary.minimum[0]:g} "
            f"in row {summary.minimum[1]}: pass distances, not similarities."
        )
    if (summary.upper == 0) != (summary.lower == 0):
        raise ValueError("The precomputed distance matrix fills one triangle only: pass X + X.T.")
    zero_fraction = 1 - (summary.upper + summary.lower) / max(1, n_rows * (n_rows - 1))
    if zero_fraction > _MIN_GRAPH_ZERO_FRACTION and _is_neighbor_graph(executor):
        raise ValueError(
            f"The precomputed matrix looks like a nearest-neighbor graph: {zero_fraction:.0%} of "
            "its entries are missing or zero, between rows that differ. Pass all pairwise "
            "distances, or the vectors with their metric."
        )


def _summarize_block(block: Block) -> _MatrixSummary:
    tiles = split_into_tiles(block.backend, len(block.codes), 8 * block.raw_rows.shape[1])
    return reduce(_MatrixSummary.merge, map(partial(_summarize_tile, block), tiles))


def _summarize_tile(block: Block, tile: slice) -> _MatrixSummary:
    xp = block.backend.xp
    values = _load_tile(block, tile)
    first, last = block.start + tile.start, block.start + tile.stop
    steps = xp.arange(last - first)
    square = values[:, first:last]
    diagonal = to_host(abs(square[steps, steps].astype(np.float64)))
    minimums = to_host(values.min(axis=1))
    is_nonzero = values != 0
    square, above = is_nonzero[:, first:last], steps[:, None] < steps
    return _MatrixSummary(
        float(values.max()),
        (float(minimums.min()), first + int(minimums.argmin())),
        (float(diagonal.max()), first + int(diagonal.argmax())),
        int(xp.count_nonzero(is_nonzero[:, last:])) + int(xp.count_nonzero(square & above)),
        int(xp.count_nonzero(is_nonzero[:, :first])) + int(xp.count_nonzero(square & above.T)),
    )


def _is_neighbor_graph(executor: LocalExecutor) -> bool:
    """Test a few pairs at distance zero: duplicates have equal distances to all other rows."""

    def read_row(index: int) -> np.ndarray:
        return to_dense(to_host(executor.rows.read(index, index + 1)))[0].astype(np.float64)

    n_rows, votes = executor.rows.shape[0], []
    for index in range(0, n_rows, 1 + n_rows // _GRAPH_PROBES):
        distances = read_row(index)
        duplicates = np.flatnonzero((distances == 0) & (np.arange(n_rows) != index))
        if len(duplicates):
            other = read_row(int(duplicates[index % len(duplicates)]))
            difference = np.abs(distances - other).max()
            votes.append(difference > 0.6 * max(distances.max(), other.max()))
    return 2 * sum(votes) > len(votes)
