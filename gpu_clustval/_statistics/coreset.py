"""Weighted samples that approximate each cluster in sums of distances (importance sampling).

With r a row's Euclidean distance to its centroid, it is drawn in proportion to its weight times

    importance = 1/2 + r / (4 E[r]) + r^2 / (4 E[r^2])

and weighted by its inverse probability. A distance |x - y| is at most |x - c| + r, so for any x
every term of the sum is within a constant factor of the mean, even with heavy tails.

One pass draws a pool. That is thinned to one row for each stratum of nearby rows, and the weights
are calibrated to what is known exactly: the cluster's total weight, E[r] and E[r^2].
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, to_dense, to_host
from gpu_clustval._backends.base import Array, SortedRows
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.segments import compute_offsets
from gpu_clustval._execution.blocks import Block
from gpu_clustval._inputs.metrics import EUCLIDEAN
from gpu_clustval._statistics.centroids import Centroids
from gpu_clustval._statistics.sampling import (
    Sample,
    Selector,
    draw_seed,
    generate_row_uniforms,
    select_by_weight,
)
from gpu_clustval._statistics.statistics import Statistics

# Up to this many features, rows that are near on a space-filling curve are near in space.
_MAX_CURVE_FEATURES = 16
_CURVE_BITS = 20
_MAX_THINNING = 64
_SHELLS_PER_DOUBLING = 8
_RIDGE = 1e-6
_MIN_CALIBRATION_FACTOR = 0.1


@dataclass(frozen=True)
class _RadiusMoments:
    """Each cluster's E[r] and E[r^2]; 1 where all its rows are equal."""

    means: Array
    mean_squares: Array

    @classmethod
    def from_statistics(cls, stats: Statistics) -> "_RadiusMoments":
        scatter, totals = stats.get_euclidean_scatter(), stats.clustering.totals
        sums = (scatter.sums, scatter.square_sums)
        return cls(*(np.where(values > 0, values / totals, 1) for values in sums))

    def compute_relative_powers(self, codes: Array, radii: Array) -> tuple[Array, Array]:
        """Return r / E[r] and r^2 / E[r^2]."""
        xp = get_namespace(radii)
        means, mean_squares = xp.asarray(self.means), xp.asarray(self.mean_squares)
        return radii / means[codes], radii * radii / mean_squares[codes]

    def compute_importance(self, codes: Array, radii: Array) -> Array:
        first, second = self.compute_relative_powers(codes, radii)
        return 1 / 2 + (first + second) / 4


def is_stratified_in_space(stats: Statistics) -> bool:
    return stats.clustering.n_features <= _MAX_CURVE_FEATURES


def choose_pool_size(stats: Statistics, size: int) -> int:
    """Return the pool size that is about as accurate as a coreset of `size` thinned from it."""
    if not is_stratified_in_space(stats):
        return size
    return int(size * np.clip(size / (16 * stats.clustering.n_features), 1, _MAX_THINNING))


def create_pool_selector(stats: Statistics, size: int, rng: np.random.Generator) -> Selector:
    """Return a selector of about `size` rows of each cluster. Their keys are their r."""
    radii, clusters = _RadiusMoments.from_statistics(stats), np.arange(stats.clustering.n_clusters)
    max_radii, means = (
        stats.get_euclidean_scatter().max_distances,
        stats.get_metric_geometry().means,
    )
    max_importances = radii.compute_importance(clusters, max_radii)
    rates = _compute_inclusion_rates(stats, size)
    return partial(_select_pool, draw_seed(rng), means, radii, max_importances, *rates)


def _compute_inclusion_rates(stats: Statistics, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 for the clusters that are kept whole, and the probability per unit of importance."""
    clustering = stats.clustering
    return (clustering.sizes <= size).astype(np.float64), size / clustering.totals


def _select_pool(
    seed: int,
    means: Centroids,
    radii: _RadiusMoments,
    max_importances: np.ndarray,
    keeps_all: np.ndarray,
    rates: np.ndarray,
    block: Block,
) -> tuple[Array, Array]:
    backend, xp = block.backend, block.backend.xp
    # Only rows that would be selected at their cluster's largest r need their own r measured.
    rows = select_by_weight(seed, keeps_all, rates * max_importances, block)[0]
    if not len(rows):
        return rows, xp.zeros(0)
    order, offsets = backend.group_codes(block.codes[rows], block.n_clusters)
    values = means.transform.apply(backend, block.take_rows(rows))
    distances = xp.empty(len(rows))
    distances[order] = backend.compute_centroid_distances(
        values, order, offsets, means.anchors, means.shifts, EUCLIDEAN.distance
    )
    codes = block.codes[rows]
    weights = 1 if block.weights is None else block.weights[rows]
    probabilities = xp.asarray(rates)[codes] * weights * radii.compute_importance(codes, distances)
    probabilities += xp.asarray(keeps_all)[codes]
    uniforms = generate_row_uniforms(xp, seed, block.start, len(block.codes))[rows]
    selected = xp.flatnonzero(uniforms < probabilities)
    return rows[selected], distances[selected]


class Pool:
    """A sample from `create_pool_selector`, which is thinned to coresets of at most `size`."""

    def __init__(self, stats: Statistics, sample: Sample, size: int) -> None:
        self.size = size
        self._stats = stats
        self._sample = sample
        self._radii = _RadiusMoments.from_statistics(stats)
        self._order = np.lexsort((self._compute_strata(), sample.codes))

    def draw_coreset(self, size: int, rng: np.random.Generator) -> SortedRows:
        """Return about `size` rows of each cluster, transformed and on the backend."""
        stats, order = self._stats, self._order
        probabilities = self._compute_probabilities(size)
        is_certain = probabilities[order] >= 1
        # Stratified sampling of the other rows: one draw from each unit interval of their
        # cumulative retention probability.
        retention = probabilities / self._compute_probabilities(self.size)
        ends = np.where(is_certain, 0, retention[order]).cumsum()
        draws = np.arange(np.ceil(ends[-1]))
        draws += rng.random(len(draws))
        counts = np.bincount(ends.searchsorted(draws, side="right"), minlength=len(order) + 1)
        counts = counts[:-1] + is_certain
        selected = order[counts > 0]
        sample, probabilities = self._sample.take(selected), probabilities[selected]
        weights = counts[counts > 0] * sample.weights / probabilities
        backend, means = stats.context.backend, stats.get_metric_geometry().means
        sizes = np.bincount(sample.codes, minlength=stats.clustering.n_clusters)
        return SortedRows(
            rows=means.transform.apply(backend, sample.raw_rows),
            offsets=compute_offsets(sizes),
            centroids=(means.anchors + means.shifts).astype(means.transform.dtype),
            weights=backend.asarray(self._calibrate_weights(sample, weights, probabilities)),
        )

    def _compute_probabilities(self, size: int) -> np.ndarray:
        codes, (keeps_all, rates) = self._sample.codes, _compute_inclusion_rates(self._stats, size)
        importance = self._radii.compute_importance(codes, self._sample.keys)
        return np.minimum(1, keeps_all[codes] + rates[codes] * self._sample.weights * importance)

    def _compute_strata(self) -> np.ndarray:
        """Return sort keys that bring similar rows together: a Z-order curve, or shells of r."""
        sample, n_features = self._sample, self._stats.clustering.n_features
        scales = self._radii.means[sample.codes]
        if not is_stratified_in_space(self._stats):
            return np.floor(_SHELLS_PER_DOUBLING * np.log2(1 + sample.keys / scales))
        means = self._stats.get_metric_geometry().means
        rows = to_dense(means.transform.apply(NumpyBackend(1), sample.raw_rows))
        residuals = (rows - to_host(means.anchors + means.shifts)[sample.codes]).T / scales
        bits = -(-_CURVE_BITS // n_features)
        within_unit = residuals / (2 + np.abs(residuals))
        cells = ((within_unit + 1) * 2 ** (bits - 1)).astype(np.int32)
        positions = np.zeros(len(scales), np.int64)
        for bit in reversed(range(bits)):
            for feature in cells:
                positions = 2 * positions + (feature >> bit & 1)
        return positions

    def _calibrate_weights(
        self, sample: Sample, weights: np.ndarray, probabilities: np.ndarray
    ) -> np.ndarray:
        """Return the nearest weights that give the known sums (Deville and Saerndal, 1992)."""
        codes, totals = sample.codes, self._stats.clustering.totals

        def sum_by_code(values: np.ndarray) -> np.ndarray:
            return np.bincount(codes, values, len(totals)) / totals

        has_scatter = self._stats.get_euclidean_scatter().square_sums[codes] > 0
        first, second = self._radii.compute_relative_powers(codes, sample.keys)
        terms = np.stack([np.ones(len(codes)), first - has_scatter, second - has_scatter])
        # A row that was certain to be drawn represents only itself, and keeps its weight.
        adjustability = (1 - probabilities) / self._radii.compute_importance(codes, sample.keys)
        scaled = weights * adjustability
        gram = np.array([[sum_by_code(scaled * a * b) for a in terms] for b in terms]).T
        residuals = np.array([1, 0, 0]) - np.array([sum_by_code(weights * a) for a in terms]).T
        ridge = _RIDGE * (1 + gram.diagonal(axis1=1, axis2=2))[:, None] * np.eye(3)
        multipliers = np.linalg.solve(gram + ridge, residuals[:, :, None])[:, :, 0]
        factors = 1 + adjustability * (multipliers[codes].T * terms).sum(axis=0)
        weights = weights * np.maximum(factors, _MIN_CALIBRATION_FACTOR)
        return weights / sum_by_code(weights)[codes]
