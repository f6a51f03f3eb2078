"""Distances from rows to all centroids, and the one nearest-centroid search."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, is_sparse, to_dense
from gpu_clustval._backends.base import (
    Array,
    Backend,
    CentroidSearch,
    Distance,
    NearestCentroids,
    compute_near_pair_threshold,
)
from gpu_clustval._backends.columns import find_first_true, multiply_for_row_reductions
from gpu_clustval._backends.products import (
    build_product_factors,
    compute_product_error_bound,
    estimate_median,
    iter_near_pairs,
    pack_rows,
)
from gpu_clustval._backends.rowwise import DIFFERENCE_NORMS
from gpu_clustval._backends.segments import split_into_tiles
from gpu_clustval._statistics.nearest_clusters import (
    TIE_TOLERANCES,
    NearestClusters,
    record_nearest,
)
from gpu_clustval._statistics.transforms import (
    Transform,
    compute_max_norms,
    compute_squared_norms,
    normalize_rows,
    to_float64,
)

# The float32 prefilter makes the cosine silhouette 1.06x as fast with 256 centroids, 1.6x with
# 1,000 and 2.2x with 5,000.
_MIN_PREFILTER_CENTROIDS = 512
# Up to this many tiles, the thread pool's overhead exceeds the multiplication time.
_MAX_SERIAL_TILES = 16
# Centering float64 values spoils a difference under this fraction of their magnitude.
_DIRECT_THRESHOLD = 1e-3
_MIN_FLOAT32_SQUARE = 1e-30  # underflow cannot affect sums of this size
_COLUMN_MAJOR_CENTROIDS = range(64, 256)  # NumPy reduces rows of this length slowly
# With fewer features, one bound on all of a tile's norms is much faster than computing each.
_MIN_NORM_FEATURES = 64
_TIE_TOLERANCE = TIE_TOLERANCES[np.dtype(np.float64)]


def split_into_product_tiles(backend: Backend, rows: Array, n_centroids: int) -> list[slice]:
    """Split `rows` for a product with centroids. Wider rows depend less on the cache."""
    row_bytes = max(rows.dtype.itemsize, 4) * (rows.shape[1] + 2 * n_centroids)
    return split_into_tiles(backend, rows.shape[0], row_bytes // min(3, 1 + rows.shape[1] // 128))


class _Prefilter:
    """Scores centroids by one float32 product, with a rigorous bound on its rounding error.

    The score of centroid c for row x is `|x - c|^2 + offset - |x - center|^2`. `factors` are
    `-2 (c - center)`, and `constants` are `|c - center|^2 + offset`. With `normalizes`, x is the
    row divided by its norm.
    """

    def __init__(
        self, factors: Array, constants: Array, center: Array, dtype: np.dtype, normalizes: bool
    ) -> None:
        self._normalizes = normalizes
        max_constant = float(constants.max()) + _MIN_FLOAT32_SQUARE
        self._max_factor = 2 * max_constant**0.5
        center_norm = float(compute_squared_norms(center[None])[0]) ** 0.5
        # Centering copies the rows, which only a cast or a large offset justifies.
        is_centered = not normalizes and (dtype != np.float32 or center_norm > 4 * self._max_factor)
        self._origin = center if is_centered else None
        self._fixed_terms = 4 * max_constant + (not is_centered) * self._max_factor * center_norm
        xp = get_namespace(center)
        error = compute_product_error_bound(xp, np.dtype(np.float32), len(center))
        self._error = error * (1 + normalizes)
        with np.errstate(all="ignore"):
            constants = constants if is_centered else constants - factors @ center
            self._factors = factors.astype(np.float32)
            self._constants = constants.astype(np.float32)

    def compute_scores(self, rows: Array) -> tuple[Array, Array]:
        """Return the (rows, centroids) scores, and the rows' margins of error, or NaN."""
        xp = get_namespace(rows)
        if self._origin is not None:
            rows = rows - self._origin
        rows = rows.astype(np.float32, copy=False)
        if rows.shape[1] < _MIN_NORM_FEATURES and not self._normalizes:
            squares = rows.shape[1] * xp.maximum(rows.max(), -rows.min()) ** 2
        else:
            squares = compute_squared_norms(rows)
        if xp is np and len(self._factors) in _COLUMN_MAJOR_CENTROIDS:
            scores = (self._factors @ rows.T).T
        else:
            scores = multiply_for_row_reductions(rows, self._factors)
        norms = xp.sqrt(squares + _MIN_FLOAT32_SQUARE)
        if self._normalizes:
            scales = xp.where(squares > 1e8 * _MIN_FLOAT32_SQUARE, 1 / norms, np.nan)
            scores *= scales[:, None]
            norms *= scales
        scores += self._constants
        # `magnitudes` overflows before the product can, and the last term then makes it NaN.
        magnitudes = 2 * (self._max_factor * norms + self._fixed_terms)
        return scores, self._error * magnitudes + 0 * magnitudes

    def assign_nearest(self, rows: Array) -> Array:
        """Return each row's nearest centroid, or -1 where rounding could decide it."""
        xp = get_namespace(rows)
        with np.errstate(all="ignore"):
            scores, margins = self.compute_scores(rows)
            if scores.flags.c_contiguous:
                codes, positions = scores.argmin(axis=1), xp.arange(len(scores))
                limits, scores[positions, codes] = scores[positions, codes] + margins, np.inf
                return xp.where(scores.min(axis=1) > limits, codes.astype(np.int32), -1)
            is_candidate = scores <= (scores.min(axis=1) + margins)[:, None]
        counts = is_candidate.view(np.uint8).sum(axis=1, dtype=np.uint8)  # k < 256 in Fortran order
        return xp.where(counts == 1, find_first_true(is_candidate), -1)


class CentroidDistances:
    """Computes float64 distances to `anchors + shifts`, and recomputes those that cancel."""

    def __init__(
        self, backend: Backend, anchors: Array, shifts: Array, distance: Distance, sparse: bool
    ) -> None:
        self.backend, self.anchors, self.shifts, self.distance = backend, anchors, shifts, distance
        xp = backend.xp
        self._is_euclidean = distance.kind in ("euclidean", "sqeuclidean")
        self._is_norm = distance.kind in DIFFERENCE_NORMS
        self._center = xp.zeros(anchors.shape[1])
        if self._is_norm and not sparse:
            self._center = estimate_median(xp, anchors + shifts)
        table = (anchors - self._center) + shifts
        if self._is_euclidean:
            table = build_product_factors(xp, table, compute_squared_norms(table), np.float64)
        # A sparse product reads the centroids one feature at a time.
        self._table = np.asfortranarray(table) if sparse and self._is_euclidean else table

    def split_rows(self, rows: Array) -> list[slice]:
        n_values = 0 if is_sparse(rows) and self._is_euclidean else rows.shape[1]
        return split_into_tiles(self.backend, rows.shape[0], 8 * (len(self.anchors) + n_values))

    def compute_distances(self, rows: Array, row_shifts: Array | None = None) -> Array:
        """Return the distances from `rows + row_shifts` to every centroid."""
        values = self._compute_tile(rows, row_shifts)
        if self.distance.kind == "euclidean":
            self.backend.xp.sqrt(values, out=values)
        return values

    def find_nearest(
        self, rows: Array, codes: Array | None, offsets: Array | None = None
    ) -> NearestClusters:
        """Return each row's distance to centroid `codes[i]`, and to the nearest other centroid.

        Under sqeuclidean, each centroid's entry in `offsets` is added to its distances.
        """
        search = CentroidSearch(self.anchors, self.shifts, offsets, _TIE_TOLERANCE)
        fused = self._search_fused(rows, search, codes)
        if fused is None:
            result = self._search_tiles(rows, codes, offsets)
        else:
            result = NearestClusters(
                fused.assigned_squares, fused.squares, fused.indices, _TIE_TOLERANCE
            )
            unresolved = self.backend.xp.flatnonzero(fused.indices < 0)
            if len(unresolved):
                assigned = None if codes is None else codes[unresolved]
                rest = self._search_tiles(rows[unresolved], assigned, offsets)
                result.intra[unresolved], result.nearest[unresolved] = rest.intra, rest.nearest
                result.neighbor[unresolved] = rest.neighbor
        if self.distance.kind == "euclidean":
            for squares in (result.intra, result.nearest):
                self.backend.xp.sqrt(squares, out=squares)
        return result

    def assign_nearest(
        self, rows: Array, normalizes: bool = False, flag_invalid: bool = False
    ) -> Array:
        """Return the nearest centroid of each float32 or float64 row.

        With `normalizes`, it is that of the normalized row. With `flag_invalid`, which needs a
        Euclidean distance and the CPU, it is -1 for a row that is not finite or not normalizable.
        """
        backend, xp = self.backend, self.backend.xp
        search = CentroidSearch(self.anchors, self.shifts, None, _TIE_TOLERANCE, False)
        if not self._is_euclidean or is_sparse(rows):
            codes = xp.full(rows.shape[0], -1, np.int32)
        elif not normalizes and (fused := self._search_fused(rows, search)):
            codes = fused.indices
        else:
            assign = self._build_prefilter(rows.dtype, None, normalizes).assign_nearest
            tiles = split_into_product_tiles(backend, rows, len(self.anchors))
            codes = xp.concatenate(list(backend.map(lambda tile: assign(rows[tile]), tiles)))
        unresolved = xp.flatnonzero(codes < 0)
        if len(unresolved):
            rows = to_float64(rows[unresolved])
            exact = self.find_nearest(normalize_rows(rows) if normalizes else rows, None).neighbor
            if flag_invalid:
                magnitudes = compute_max_norms(rows)
                exact[~np.isfinite(magnitudes) | (normalizes & (magnitudes == 0))] = -1
            codes[unresolved] = exact
        return codes

    def _search_fused(
        self, rows: Array, search: CentroidSearch, codes: Array | None = None
    ) -> NearestCentroids | None:
        if not self._is_euclidean or is_sparse(rows):
            return None
        return self.backend.find_nearest_centroids(rows, search, codes)

    def _build_prefilter(
        self, dtype: np.dtype, offsets: Array | None, normalizes: bool = False
    ) -> _Prefilter:
        constants = self._table[:, -2] + (0 if offsets is None else offsets)
        return _Prefilter(self._table[:, :-2], constants, self._center, dtype, normalizes)

    def _search_tiles(
        self, rows: Array, codes: Array | None, offsets: Array | None
    ) -> NearestClusters:
        """Return the result of the search, with Euclidean distances still squared."""
        backend, k = self.backend, len(self.anchors)
        if self._is_euclidean and not is_sparse(rows) and k >= _MIN_PREFILTER_CENTROIDS:
            search: Callable[..., NearestClusters]
            search = partial(self._search_candidates, self._build_prefilter(rows.dtype, offsets))
            tiles, is_serial = split_into_product_tiles(backend, rows, k // 4), False
        else:
            search, tiles = self._search_all, self.split_rows(rows)
            is_serial = self._is_euclidean and len(tiles) <= _MAX_SERIAL_TILES

        def search_tile(tile: slice) -> NearestClusters:
            return search(rows[tile], None if codes is None else codes[tile], offsets)

        results = (map if is_serial else backend.map)(search_tile, tiles)
        return NearestClusters.concatenate(list(results))

    def _search_all(
        self, rows: Array, codes: Array | None, offsets: Array | None
    ) -> NearestClusters:
        values = self._compute_tile(rows)
        if offsets is not None:
            values += offsets
        return NearestClusters.from_means(values, codes, 0, _TIE_TOLERANCE)

    def _search_candidates(
        self, prefilter: _Prefilter, rows: Array, codes: Array | None, offsets: Array | None
    ) -> NearestClusters:
        """Measure only the centroids that `prefilter` cannot exclude, unless those are many."""
        xp, k = self.backend.xp, len(self.anchors)
        members = assigned = xp.arange(0)
        if codes is not None:
            members = xp.flatnonzero(codes < k)
            assigned = codes[members]
        with np.errstate(all="ignore"):
            scores, margins = prefilter.compute_scores(rows)
            scores[members, assigned] = np.inf
            limits = scores.min(axis=1) + margins
            candidates = xp.flatnonzero(scores <= limits[:, None])
        if len(candidates) > 2 * len(rows) or not bool(xp.isfinite(limits).all()):
            return self._search_all(rows, codes, offsets)

        def measure_pairs(i: Array, j: Array) -> Array:
            differences = rows.take(i, axis=0) - self.anchors.take(j, axis=0)
            differences -= self.shifts.take(j, axis=0)
            return compute_squared_norms(differences) + (0 if offsets is None else offsets[j])

        result = NearestClusters.create_empty(xp, len(rows), _TIE_TOLERANCE)
        result.intra[members] = measure_pairs(members, assigned)
        i, j = candidates // k, candidates % k
        record_nearest(result, i, j, measure_pairs(i, j), self.backend)
        return result

    def _compute_tile(self, rows: Array, row_shifts: Array | None = None) -> Array:
        """Return the distances to every centroid, squared if they are Euclidean."""
        backend, xp = self.backend, self.backend.xp
        threshold = compute_near_pair_threshold(np.dtype(np.float64), rows.shape[1])
        if not self._is_euclidean:
            centered = to_dense(rows) - self._center
            if row_shifts is not None:
                centered += row_shifts
            tile = backend.compute_distances(centered, self._table, self.distance)
            if not self._is_norm:
                return tile
            limits = _DIRECT_THRESHOLD * compute_max_norms(centered)
        elif is_sparse(rows):
            squares = compute_squared_norms(rows)
            tile = rows @ self._table[:, :-2].T + self._table[:, -2] + squares[:, None]
            limits = threshold * squares
        else:
            packed = pack_rows(xp, rows, self._center)
            if row_shifts is not None:
                packed = pack_rows(xp, packed[:, :-2], -row_shifts, out=packed)
            tile = multiply_for_row_reductions(packed, self._table)
            limits = threshold * packed[:, -1]
        # Entries under their row's limit have cancelled, and are recomputed from differences.
        max_pairs = max(8, backend.hardware.tile_bytes // (8 * rows.shape[1]))
        for i, j in iter_near_pairs(xp, tile < limits[:, None], max_pairs):
            shifts = self.shifts[j] if row_shifts is None else self.shifts[j] - row_shifts[i]
            differences = (to_dense(rows[i]) - self.anchors[j]) - shifts
            if self._is_euclidean:
                tile[i, j] = compute_squared_norms(differences)
            else:
                zero = xp.zeros((1, rows.shape[1]))
                tile[i, j] = backend.compute_distances(differences, zero, self.distance)[:, 0]
        return tile


@dataclass(frozen=True)
class Centroids:
    """The points `anchors + shifts`, in the coordinates that `transform` gives the rows."""

    transform: Transform
    anchors: Array
    shifts: Array

    def prepare_distances(self, backend: Backend, distance: Distance) -> CentroidDistances:
        anchors, shifts = backend.asarray(self.anchors), backend.asarray(self.shifts)
        return CentroidDistances(backend, anchors, shifts, distance, self.transform.keep_sparse)
