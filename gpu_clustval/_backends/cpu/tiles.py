"""Tiles of distances between two sets of rows, on the CPU."""

from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import is_sparse
from gpu_clustval._backends.base import Distance, compute_near_pair_threshold
from gpu_clustval._backends.cpu import sparse
from gpu_clustval._backends.cpu.threads import Workers
from gpu_clustval._backends.products import iter_near_pairs, pack_rows, to_right_factors
from gpu_clustval._backends.rowwise import compute_paired_distances, compute_row_dots
from gpu_clustval._backends.segments import split_evenly

_SCIPY_NAMES = {"manhattan": "cityblock", "chebyshev": "chebyshev", "hamming": "hamming"}
_DIRECT_VALUES = 1 << 16
# Near pairs with a common column are recomputed by a second product if they are this many.
_MIN_GROUP_VALUES = 1 << 16
_MIN_GROUP_PAIRS = 1 << 10
_MAX_RECENTERINGS = 4


class Tiler:
    """Computes tiles by direct differences. Subclasses prepare each side once, for many tiles."""

    max_side_rows = 256  # of a square tile

    def __init__(self, workers: Workers, distance: Distance) -> None:
        self.workers = workers
        self.distance = distance

    def prepare_left(self, rows: Any, center: Any, name: str = "left") -> Any:
        """Prepare the rows of a tile. They may be kept in the scratch array called `name`."""
        return rows

    def prepare_right(self, rows: Any, center: Any, name: str = "right") -> Any:
        """Prepare the columns of a tile."""
        return rows

    def compute_tile(self, left: Any, right: Any) -> np.ndarray:
        """Return the distances. The array may be overwritten by the next call."""
        kind = self.distance.kind
        if self.distance.pairwise is not None:
            return self.distance.pairwise(left, right)
        if kind in _SCIPY_NAMES:
            from scipy.spatial.distance import cdist

            return cdist(left, right, _SCIPY_NAMES[kind])
        tile = np.empty((len(left), len(right)))
        for rows in split_evenly(0, len(left), _DIRECT_VALUES // right.size):
            tile[rows] = compute_paired_distances(left[rows, None], right[None], self.distance)
        return tile


class SquaredDotTiler(Tiler):
    max_side_rows = 512

    def compute_tile(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        tile = self.workers.get_scratch("tile", (len(left), len(right)), left.dtype)
        return np.square(np.matmul(left, right.T, out=tile), out=tile)


class JaccardTiler(Tiler):
    max_side_rows = 512

    def prepare_left(self, rows: Any, center: Any, name: str = "left") -> Any:
        present = (rows != 0).astype(np.float32)
        return present, present.sum(axis=1, dtype=np.float64)

    prepare_right = prepare_left

    def compute_tile(self, left: Any, right: Any) -> np.ndarray:
        shared = left[0] @ right[0].T
        union = left[1][:, None] + right[1] - shared
        return (union - shared) / np.maximum(union, 1)


class SparseTiler(Tiler):
    max_side_rows = 700

    def __init__(self, workers: Workers, distance: Distance, rows: Any) -> None:
        super().__init__(workers, distance)
        self._common = sparse.find_common_columns(rows)

    def prepare_left(self, rows: Any, center: Any, name: str = "left") -> Any:
        return sparse.prepare_side(rows, self._common, center, self.distance, is_right=False)

    def prepare_right(self, rows: Any, center: Any, name: str = "right") -> Any:
        return sparse.prepare_side(rows, self._common, center, self.distance, is_right=True)

    def compute_tile(self, left: Any, right: Any) -> np.ndarray:
        return sparse.compute_tile(self.workers, left, right, self.distance)


class PackedRows(NamedTuple):
    rows: np.ndarray
    factors: np.ndarray  # (n, d + 2): [u, 1, |u|^2] on the left and [-2 r, |r|^2, 1] on the right
    max_square: float  # on the left, the maximum |u|^2


class ProductTiler(Tiler):
    """Euclidean tiles as one BLAS product of centered rows, with near pairs recomputed."""

    def __init__(self, workers: Workers, distance: Distance, n_features: int, dtype: Any) -> None:
        super().__init__(workers, distance)
        # Narrow rows are bound by the passes over the tile, which then has to stay in cache.
        self.max_side_rows = 1024 if n_features >= 96 else 512
        self.dtype = dtype  # of the product, which may be narrower than the rows

    def prepare_left(self, rows: np.ndarray, center: Any, name: str = "left") -> PackedRows:
        factors = self.workers.get_scratch(name, (len(rows), rows.shape[1] + 2), self.dtype)
        pack_rows(np, rows, center, out=factors)
        return PackedRows(rows, factors, float(factors[:, -1].max()))

    def prepare_right(self, rows: np.ndarray, center: Any, name: str = "right") -> PackedRows:
        factors = self.workers.get_scratch(name, (len(rows), rows.shape[1] + 2), self.dtype)
        return PackedRows(rows, to_right_factors(pack_rows(np, rows, center, out=factors)), 0)

    def compute_tile(self, left: PackedRows, right: PackedRows) -> np.ndarray:
        squares, near = self._multiply(left, right, "tile")
        if near is not None:
            self._recenter_groups(left.rows, right.rows, squares, near)
            for rows, columns in iter_near_pairs(np, near, _DIRECT_VALUES // left.rows.shape[1]):
                differences = _take_rows(left.rows, rows)
                differences -= _take_rows(right.rows, columns)
                cells = rows * near.shape[1] + columns
                squares.ravel()[cells] = compute_row_dots(differences, differences)
        return np.sqrt(squares, out=squares) if self.distance.kind == "euclidean" else squares

    def _multiply(self, left: PackedRows, right: PackedRows, name: str) -> tuple[np.ndarray, Any]:
        """Return the squared distances, and a mask of the near pairs if there may be any."""
        shape, dtype = (len(left.rows), len(right.rows)), left.factors.dtype
        squares = self.workers.get_scratch(name, shape, dtype)
        np.matmul(left.factors, right.factors.T, out=squares)
        threshold = compute_near_pair_threshold(dtype, left.rows.shape[1])
        if squares.min() >= threshold * left.max_square:
            return squares, None
        near = self.workers.get_scratch(f"near in {name}", shape, np.bool_)
        return squares, np.less(squares, left.factors[:, -1:] * threshold, out=near)

    def _recenter_groups(
        self, left: np.ndarray, right: np.ndarray, squares: np.ndarray, near: np.ndarray
    ) -> None:
        """Recompute the rows that are near one column, centered on that column, and update `near`.

        Pair by pair, many duplicates or a tight distant cluster would be 50 times slower.
        """
        min_pairs = max(_MIN_GROUP_PAIRS, _MIN_GROUP_VALUES // (left.shape[1] + 16))
        for _ in range(_MAX_RECENTERINGS):
            if np.count_nonzero(near) <= max(min_pairs, near.size // 32):
                return
            pivots, counts = near.argmax(axis=1), np.count_nonzero(near, axis=1)
            large_groups = np.flatnonzero(np.bincount(pivots, counts) > min_pairs)
            if not len(large_groups):
                return
            for pivot in large_groups:
                rows = np.flatnonzero((pivots == pivot) & (counts > 0))
                columns = np.flatnonzero(near[rows].any(axis=0))
                squares[np.ix_(rows, columns)], remaining = self._multiply(
                    self.prepare_left(left[rows], right[pivot], "group left"),
                    self.prepare_right(right[columns], right[pivot], "group right"),
                    "group",
                )
                near[rows] = False
                if remaining is not None:
                    near[np.ix_(rows, columns)] = remaining


def _take_rows(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    # `take` is faster, but would first copy a strided array whole.
    return rows.take(indices, axis=0) if rows.flags.c_contiguous else rows[indices]


def make_tiler(workers: Workers, distance: Distance, rows: Any) -> Tiler:
    """Return the fastest tiler for `distance`, and for the format and dtype of `rows`."""
    if is_sparse(rows):
        return SparseTiler(workers, distance, rows)
    if distance.kind in ("euclidean", "sqeuclidean"):
        return ProductTiler(workers, distance, rows.shape[1], rows.dtype)
    special = {"squared_dot": SquaredDotTiler, "jaccard": JaccardTiler}
    return special.get(distance.kind, Tiler)(workers, distance)
