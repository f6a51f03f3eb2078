"""k-means on the backend's reductions, so that the rows never leave the device."""

from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, to_dense, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._statistics.kmeans.rows import KMeansRows, compute_scores
from gpu_clustval._statistics.kmeans.seeding import draw_by_mass, draw_coreset, draw_greedy_seeds
from gpu_clustval._statistics.sampling import draw_seed, generate_row_uniforms
from gpu_clustval._statistics.transforms import compute_squared_norms

# A fit converges when the squared centroid shifts sum to this fraction of the mean variance.
_TOLERANCE = 1e-4
# Above this many rows, and this many batches of them, mini-batches fit the centroids.
_MAX_LLOYD_ROWS, _MAX_LLOYD_BATCHES = 1 << 18, 16
_BATCH_ROWS, _BATCH_ROWS_PER_CLUSTER = 1024, 24
_MINI_BATCHES, _MAX_REFINEMENT_ITERATIONS = 32, 30
# During the burn-in, earlier batches decay by this factor. Later batches accumulate, so that their
# sampling noise averages out.
_BURN_IN_FRACTION, _DECAY = 0.7, 0.3
_MIN_CLUSTER_WEIGHT = 1e-9  # a cluster is empty under this fraction of a mean row's weight
# Hamerly's bounds are worthwhile once a pass costs this many array calls. On a GPU, their
# synchronizations and transfers multiply that by the factor.
_BOOKKEEPING_CALLS, _GPU_CALL_FACTOR = 40, 5
_SCORE_PASSES = 6
# Up to this many multiply-adds, seeding on the host takes no longer than the GPU's launches.
_MAX_HOST_SEEDING_PRODUCTS = 1 << 28
# Above this fraction of the rows, reading all of them in order is faster than gathering.
_MAX_GATHERED_FRACTION = 0.5


class _Assignment(NamedTuple):
    """Rows assigned to their nearest centroids, with each cluster's weight and weighted sum."""

    centroids: Array
    codes: Array
    totals: Array
    sums: Array
    margins: Array = None  # each row's second nearest centroid is at least this much farther

    def compute_explained_squares(self) -> float:
        """Return the total sum of squares minus the inertia."""
        squares = compute_squared_norms(self.sums.astype(np.float64))
        return float((squares / self.totals.clip(_MIN_CLUSTER_WEIGHT)).sum())

    def has_same_partition(self, other: "_Assignment") -> bool:
        """Return whether the codes equal those of `other` up to a permutation."""
        renumbered = get_namespace(self.codes).zeros(len(self.totals), self.codes.dtype)
        renumbered[other.codes] = self.codes
        return bool((renumbered[other.codes] == self.codes).all())


def _get_batch_size(k: int) -> int:
    return max(_BATCH_ROWS, _BATCH_ROWS_PER_CLUSTER * k)


class KMeans:
    """Fits `rows` by Lloyd's algorithm or, if they are many, by mini-batches (Sculley, 2010)."""

    def __init__(self, rows: KMeansRows, rng: np.random.Generator) -> None:
        self._rows, self._rng, self._xp = rows, rng, rows.backend.xp

    def uses_mini_batches(self, k: int) -> bool:
        return self._rows.n_rows > max(_MAX_LLOYD_ROWS, _MAX_LLOYD_BATCHES * _get_batch_size(k))

    def fit(self, k: int, n_init: int, max_iter: int) -> Array:
        """Return the codes of the best of `n_init` fits."""
        starts = (self._initialize_centroids(k) for _ in range(n_init))
        if self.uses_mini_batches(k):
            fits = [self._run_mini_batches(start, min(max_iter, _MINI_BATCHES)) for start in starts]
            return self._rows.assign(self._select_best_on_coreset(fits))[0]
        best = self._run_lloyd(next(starts), max_iter)
        for fit in (self._run_lloyd(start, max_iter) for start in starts):
            is_better = fit.compute_explained_squares() > best.compute_explained_squares()
            # Of equal partitions the first is kept, or rounding would decide the numbering.
            if is_better and not fit.has_same_partition(best):
                best = fit
        return best.codes.astype(np.int32, copy=False)

    def refine(self, codes: Array, k: int, max_iter: int) -> Array:
        """Return the codes after Lloyd iterations from those of a mini-batch `fit`."""
        rows, indices = self._rows, self._xp.arange(self._rows.n_rows)
        totals, sums = rows.sum_by_cluster(indices, rows.backend.asarray(codes), rows.weights, k)
        centroids = sums / totals.clip(_MIN_CLUSTER_WEIGHT)[:, None]
        fit = self._run_lloyd(centroids, min(max_iter, _MAX_REFINEMENT_ITERATIONS))
        return fit.codes.astype(np.int32, copy=False)

    def _initialize_centroids(self, k: int) -> Array:
        """Seed on all rows, or on a coreset before mini-batches."""
        rows, weights, sample = self._rows, self._rows.weights, None
        if self.uses_mini_batches(k):
            indices, weights = draw_coreset(rows.squares_to_mean, weights, k, self._rng)
            sample = rows.take(indices)
            if k * sample.shape[0] * sample.shape[1] <= _MAX_HOST_SEEDING_PRODUCTS:
                sample, weights = to_host(sample), to_host(weights)
            squared_norms = compute_squared_norms(sample)[:, None]

        def compute_squares(seeds: Array) -> Array:
            if sample is None:
                return rows.compute_squares(to_dense(rows.take(seeds)))
            return (compute_scores(sample, to_dense(sample[seeds])) + squared_norms).clip(0)

        seeds = self._xp.asarray(draw_greedy_seeds(compute_squares, weights, k, self._rng))
        return rows.take_centroids(seeds if sample is None else indices[seeds])

    def _select_best_on_coreset(self, fits: list[Array]) -> Array:
        """Return the centroids among `fits` with the lowest inertia on a coreset."""
        if len(fits) == 1:
            return fits[0]
        rows, k = self._rows, len(fits[0])
        indices, weights = draw_coreset(rows.squares_to_mean, rows.weights, 8 * k, self._rng)
        sample = rows.take(indices)
        return min(fits, key=lambda fit: float(weights @ compute_scores(sample, fit).min(axis=1)))

    def _prefers_products(self, n_rows: int, k: int) -> bool:
        """Return whether `assign_and_sum` is faster than grouping the rows and skipping some."""
        hardware, n_features = self._rows.backend.hardware, self._rows.n_features
        pair_cost = 2 * n_features * hardware.product_cost + _SCORE_PASSES * hardware.element_cost
        n_calls = _BOOKKEEPING_CALLS * (_GPU_CALL_FACTOR if hardware.transfer_byte_cost else 1)
        return not self._rows.is_sparse and n_rows * k * pair_cost <= n_calls * hardware.call_cost

    def _run_mini_batches(self, centroids: Array, n_batches: int) -> Array:
        """Move each centroid to an exponentially weighted mean of its rows in each batch."""
        rows, xp, k = self._rows, self._xp, len(centroids)
        size = _get_batch_size(k)
        # A batch is stratified: one row from each equal fraction of the weight, in row order.
        jitters = generate_row_uniforms(xp, draw_seed(self._rng), 0, n_batches * size)
        quantiles = (xp.arange(1, size + 1) - jitters.reshape(n_batches, size)) / size
        running_totals = xp.full(k, _MIN_CLUSTER_WEIGHT)
        for i, batch in enumerate(draw_by_mass(rows.weights, rows.weights.sum(), quantiles)):
            if self._prefers_products(size, k):
                _, totals, sums = rows.assign_and_sum(centroids, batch)
            else:
                [codes] = rows.assign(centroids, batch)
                totals, sums = rows.sum_by_cluster(batch, codes, xp.ones(size), k)
            decay = _DECAY if i < _BURN_IN_FRACTION * n_batches else 1
            running_totals = decay * running_totals + totals
            centroids += (sums - totals[:, None] * centroids) / running_totals[:, None]
        return centroids

    def _run_lloyd(self, centroids: Array, max_iter: int) -> _Assignment:
        rows, fit = self._rows, self._assign_rows(centroids, None)
        for _ in range(max_iter):
            means = fit.sums / self._xp.maximum(fit.totals, _MIN_CLUSTER_WEIGHT)[:, None]
            shifts = compute_squared_norms(means - fit.centroids)
            shifts, totals = to_host(self._xp.stack([shifts, fit.totals]))
            if (totals < _MIN_CLUSTER_WEIGHT).any():
                self._relocate_empty_clusters(means, totals < _MIN_CLUSTER_WEIGHT)
                shifts = to_host(compute_squared_norms(means - fit.centroids))
            if shifts.any():
                fit = self._assign_rows(means, fit)
            if shifts.sum() <= _TOLERANCE * rows.variance / rows.n_features:
                break
        return fit

    def _assign_rows(self, centroids: Array, previous: _Assignment | None) -> _Assignment:
        """Assign all rows, reusing and overwriting the `previous` assignment.

        A row keeps its centroid until the shifts exceed its margin (Hamerly, 2010), and only the
        rows that change cluster are summed again.
        """
        rows, xp, k = self._rows, self._xp, len(centroids)
        if self._prefers_products(rows.n_rows, k):
            return _Assignment(centroids, *rows.assign_and_sum(centroids, None))
        if previous is None:
            codes, margins = rows.assign(centroids, with_margins=True)
            totals, sums = rows.sum_by_cluster(xp.arange(rows.n_rows), codes, rows.weights, k)
            return _Assignment(centroids, codes, totals, sums, margins)
        codes, margins = previous.codes, previous.margins
        shifts = xp.sqrt(compute_squared_norms(centroids - previous.centroids))
        margins -= (shifts + shifts.max()).astype(margins.dtype)[codes]
        stale = xp.flatnonzero(margins <= 0)
        if len(stale) > _MAX_GATHERED_FRACTION * rows.n_rows:
            codes, margins = rows.assign(centroids, with_margins=True)
        elif len(stale):
            codes = codes.copy()
            codes[stale], margins[stale] = rows.assign(centroids, stale, with_margins=True)
        changed = xp.flatnonzero(codes != previous.codes)
        weights = rows.weights[changed]
        totals, sums = rows.sum_by_cluster(
            xp.concatenate([changed, changed]),
            xp.concatenate([codes[changed], previous.codes[changed]]),
            xp.concatenate([weights, -weights]),
            k,
        )
        totals, sums = previous.totals + totals, previous.sums + sums
        return _Assignment(centroids, codes, totals, sums, margins)

    def _relocate_empty_clusters(self, centroids: Array, is_empty: np.ndarray) -> None:
        """Move each empty cluster's centroid to the row farthest from the other centroids."""
        rows = self._rows
        for cluster in np.flatnonzero(is_empty).tolist():
            others = centroids[self._xp.asarray(np.flatnonzero(~is_empty))]
            squares = rows.compute_squares(others, nearest_only=True)[:, 0] * (rows.weights > 0)
            centroids[cluster] = rows.take_centroids(squares.argmax().reshape(1))[0]
            is_empty[cluster] = False
