"""Novelty scores: a row's distance from the clusters, as a percentile of the baseline's rows.

The distance combines the Mahalanobis distance to the nearest centroid under the pooled covariance
with the relative Mahalanobis distance, which subtracts the distance to the mean under the total
covariance. The first detects outliers, and the second nearby topics.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Array, Dataset, PerRow, RowBlock, compute_squared_norms
from gpu_clustval._inputs.metrics import EUCLIDEAN, Metric
from gpu_clustval._workflows.drift.profiles import CentroidSearch, Profile, find_nearest_points
from gpu_clustval._workflows.drift.signals.distances import fit_radii

_RIDGE = 0.2  # as a fraction of each feature's within-cluster variance
_MIN_VARIANCE_FRACTION = 1e-4  # of the total variance, for a feature that is constant in clusters
_MAX_QUANTILES = 4000


@dataclass(frozen=True, eq=False)
class NoveltyModel:
    """Without `whitening`, the distance is the metric's own to the nearest centroid."""

    quantiles: np.ndarray  # sorted leave-one-out distances of clustered baseline rows
    radii: np.ndarray  # each centroid's unit of distance
    scales: np.ndarray | None = None  # each feature's within-cluster standard deviation
    whitening: np.ndarray | None = None  # maps the scaled pooled covariance to the identity
    weight: float = 0.0  # of the distance to the mean

    @classmethod
    def from_distances(cls, distances: np.ndarray, radii: np.ndarray) -> "NoveltyModel":
        return cls(np.sort(distances[_select_quantile_rows(len(distances))]), radii)

    @classmethod
    def fit(
        cls, rows: np.ndarray, codes: np.ndarray, profile: Profile, n_copies: float
    ) -> "NoveltyModel":
        """Fit the distances to clustered sample `rows`, in the profile's coordinates."""
        residuals, n_effective = rows - profile.centroids[codes], len(rows) / n_copies
        variances = np.einsum("ij,ij->j", residuals, residuals) / len(rows)
        variances += _MIN_VARIANCE_FRACTION * profile.shares @ profile.centered_centroids**2
        floor = _MIN_VARIANCE_FRACTION * variances.mean() or 1  # for a constant feature
        scales = np.sqrt(np.where(variances > 1e-20 * floor, variances, floor))
        residuals = np.divide(residuals, scales, out=residuals).astype(np.float32)
        covariance = residuals.T @ residuals / len(rows) + _RIDGE * np.eye(len(scales))
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
        centroids, axes = _whiten_centroids(profile, whitening / scales[:, None])

        # Leaving a row out moves its centroid, and is a rank-one update of each covariance, whose
        # inverse follows from the Sherman-Morrison formula.
        selected = _select_quantile_rows(len(rows))
        residuals, codes = (residuals[selected] @ whitening).astype(np.float64), codes[selected]
        rows, sizes = residuals + centroids[codes], profile.sizes[codes] / n_copies
        factors = sizes / np.where(sizes > 1, sizes - 1, np.inf)  # 0 if the cluster disappears
        own_squares = compute_squared_norms(residuals)
        inflation = 1 / np.maximum(1 - factors * own_squares / n_effective, 1e-6)
        own_squares = np.where(sizes > 1, factors**2 * own_squares * inflation, np.inf)
        others, squares = find_nearest_points(rows, centroids, codes)
        products = np.einsum("ij,ij->i", rows - centroids[others], residuals)
        squares += factors / n_effective * inflation * products**2
        nearest = np.where(own_squares <= squares, codes, others)
        squares = np.minimum(own_squares, squares)

        radii = fit_radii(nearest, np.sqrt(squares), len(centroids))[0]
        radii /= radii.min()
        squares /= radii[nearest] ** 2
        totals = _compute_total_squares(rows, centroids[nearest], radii[nearest], axes)
        totals /= np.maximum(1 - totals / n_effective, 1e-6)
        # This weight divides each of the two distances by its interquartile range, and sums them.
        ranges = np.ptp(np.quantile([squares, squares - totals], [0.25, 0.75], axis=1), axis=0)
        weight = float(ranges[0] / (ranges.sum() or 1))
        return cls(np.sort(squares - weight * totals), radii, scales, whitening, weight)

    def score_rows(self, data: Dataset, profile: Profile) -> PerRow:
        """Return the fraction of `quantiles` that are below each row's distance."""
        metric = data.metric
        if self.whitening is None or self.scales is None:
            measure = partial(self._measure_by_metric, CentroidSearch(profile, metric, metric))
        else:
            matrix = self.whitening / self.scales[:, None]
            mean = profile.shares @ profile.centroids
            arrays = mean, matrix, *_whiten_centroids(profile, matrix), self.radii
            measure = partial(self._measure_mahalanobis, metric, arrays)
        # The margin keeps tied distances tied, despite rounding that differs by backend.
        edges = self.quantiles + 1e-6 * np.abs(self.quantiles) + 1e-9
        rank = partial(_rank_block, measure, edges)
        return engine.map_blocks(data, "novelty", rank, [np.float64])[0]

    def _measure_by_metric(self, search: CentroidSearch, block: RowBlock) -> Array:
        codes, distances = search.find_nearest(block.device, block.raw_rows)
        return distances / block.device.asarray(self.radii)[codes]

    def _measure_mahalanobis(
        self, metric: Metric, arrays: tuple[np.ndarray, ...], block: RowBlock
    ) -> Array:
        device, centroids = block.device, engine.create_centroids(arrays[2], EUCLIDEAN)
        mean, matrix, points, axes, radii = map(device.asarray, arrays)
        distances = device.xp.empty(len(block.codes))
        for tile in device.split_into_tiles(len(distances), 8 * len(mean)):
            rows = (engine.to_coordinates(block.raw_rows[tile], metric, device) - mean) @ matrix
            codes, squares, _ = engine.find_nearest(device, centroids, rows)
            totals = _compute_total_squares(rows, points[codes], radii[codes], axes)
            distances[tile] = squares / radii[codes] ** 2 - self.weight * totals
        return distances


def _select_quantile_rows(n_rows: int) -> slice:
    return slice(None, None, 1 + (n_rows - 1) // _MAX_QUANTILES)


def _whiten_centroids(profile: Profile, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the whitened centroids, and A such that the total covariance's inverse is I - A A'.

    That covariance is I + V diag(s^2) V', so A follows from the Woodbury identity.
    """
    centroids = profile.centered_centroids @ matrix
    _, values, axes = np.linalg.svd(centroids * np.sqrt(profile.shares)[:, None], False)
    return centroids, axes.T * (values / np.hypot(1, values))


def _compute_total_squares(rows: Array, centroids: Array, radii: Array, axes: Array) -> Array:
    """Return the squared distances to the mean, after dividing the residuals by `radii`."""
    rows = centroids + (rows - centroids) / radii[:, None]
    return compute_squared_norms(rows) - compute_squared_norms(rows @ axes)


def _rank_block(
    measure: Callable[[RowBlock], Array], edges: np.ndarray, block: RowBlock
) -> list[Array]:
    return [block.device.xp.searchsorted(block.device.asarray(edges), measure(block)) / len(edges)]
