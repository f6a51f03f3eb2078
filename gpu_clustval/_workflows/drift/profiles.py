"""The per-cluster statistics that a monitor compares, and the search for their centroids."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Array, Dataset, Device, PerRow, RowBlock
from gpu_clustval._errors import DegenerateClusteringError, ZeroVectorsError
from gpu_clustval._indices import davies_bouldin
from gpu_clustval._inputs.metrics import EUCLIDEAN, Metric
from gpu_clustval._rendering.formatting import to_builtin
from gpu_clustval._workflows.drift.alerts import CRITICAL, Alert

# The sample for the concentrations has at most this many rows per cluster, and values in all.
_MAX_CONCENTRATION_ROWS, _MAX_CONCENTRATION_VALUES = 128, 1 << 22


@dataclass(frozen=True, eq=False)
class Profile:
    """Host arrays with one entry per cluster, in a metric's coordinates."""

    names: list[str]
    sizes: np.ndarray
    centroids: np.ndarray
    variances: np.ndarray  # the mean squared distance to the centroid
    n_noise: int
    davies_bouldin: float  # NaN if it is undefined
    # Only in a baseline. An upper estimate of the covariance's Frobenius norm over its trace: 1 for
    # a cluster along a line, and 1 / sqrt(n_features) for an isotropic one.
    concentrations: np.ndarray | None = None
    n_zero: int | None = None  # the count of zero vectors, only in format 1

    @property
    def n_rows(self) -> int:
        return int(self.sizes.sum()) + self.n_noise

    @property
    def shares(self) -> np.ndarray:
        return self.sizes / self.sizes.sum()

    @property
    def centered_centroids(self) -> np.ndarray:
        return self.centroids - self.shares @ self.centroids

    @property
    def pooled_variance(self) -> float:
        return float(self.shares @ self.variances)

    @cached_property
    def squared_spacings(self) -> np.ndarray:
        """The squared distance from each centroid to the nearest other one."""
        return find_nearest_points(self.centroids, self.centroids, np.arange(len(self.sizes)))[1]

    def with_effective_sizes(self, design_effect: float) -> "Profile":
        return self if design_effect == 1 else replace(self, sizes=self.sizes / design_effect)


def find_nearest_points(
    queries: np.ndarray, points: np.ndarray, excluded: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each query's nearest point, and its squared distance, on the host."""
    centroids = engine.create_centroids(points, EUCLIDEAN)
    return engine.find_nearest(Device.for_host(), centroids, queries, assigned=excluded)[:2]


def compute_profile(data: Dataset, space: Metric) -> tuple[Profile, list[Alert]]:
    """Return the profile in the coordinates of `space`, and any alert for zero vectors."""
    score, alerts = math.nan, []
    try:
        score = engine.compute_index(data, davies_bouldin.compute_result).score
    except ZeroVectorsError as error:
        alerts = [Alert("zero vectors", CRITICAL, str(error))]
    except DegenerateClusteringError:
        pass  # the share signals decide whether so few clusters are significant
    names = [str(name) for name in to_builtin(data.clusters)]
    means, variances = engine.compute_moments(data, space)[:2]
    return Profile(names, data.sizes, means, variances, data.n_noise, score), alerts


def compute_baseline_profile(data: Dataset) -> Profile:
    """Return the profile with its `concentrations`, which are estimated from a sample."""
    profile, k = compute_profile(data, data.metric)[0], data.n_clusters
    count = min(_MAX_CONCENTRATION_ROWS, _MAX_CONCENTRATION_VALUES / (k * data.n_features))
    sample = engine.draw_sample(data, data.create_rng("concentrations"), rates=count / data.sizes)
    order, offsets = Device.for_host().group(sample.codes, k)
    concentrations = np.ones(k)
    for code in np.flatnonzero((np.diff(offsets) > 2) & (profile.variances > 0)):
        raw_rows = sample.raw_rows[order[offsets[code] : offsets[code + 1]]]
        residuals = engine.to_coordinates(raw_rows, data.metric) - profile.centroids[code]
        residuals /= math.sqrt(profile.variances[code])
        gram = residuals @ residuals.T
        # The variance that the sample missed may lie in one direction, so it counts as 1.
        fraction = min(1, gram.trace() / len(gram))
        concentrations[code] = fraction * np.linalg.norm(gram) / (gram.trace() or 1) + 1 - fraction
    return replace(profile, concentrations=concentrations)


class CentroidSearch:
    """Nearest-centroid search by `metric` in a profile whose coordinates are those of `space`.

    Its leave-one-out methods are for the rows that the profile was computed from. They remove a
    row, with its `n_copies`, from its own centroid, so that it is treated like a later row.
    """

    def __init__(
        self, profile: Profile, space: Metric, metric: Metric, n_copies: float = 1
    ) -> None:
        points, self._sizes, self._mean_norms = profile.centroids, profile.sizes / n_copies, None
        if metric.is_geographic and space.is_geographic:  # the shortest chord has the shortest arc
            points, metric = engine.normalize_rows(points.copy()), EUCLIDEAN
        elif metric.is_angular:  # also in format 1, whose centroids are means of the raw rows
            self._mean_norms = np.sqrt(engine.compute_squared_norms(points))
            points, space = engine.to_coordinates(points, metric), metric
        self._centroids, self._metric = engine.create_centroids(points, space), metric

    def assign_rows(self, data: Dataset, check: bool = False) -> PerRow:
        return engine.assign_nearest(data, self._centroids, self._metric, check=check)

    def find_nearest(self, device: Device, raw_rows: Array) -> tuple[Array, Array]:
        """Return each row's nearest centroid, and the distance to it."""
        return engine.find_nearest(device, self._centroids, raw_rows, self._metric)[:2]

    def find_nearest_left_out(self, block: RowBlock) -> tuple[Array, Array, np.ndarray]:
        """Return `find_nearest` under leave-one-out, and three counts of clustered rows.

        They count all, those nearest their own centroid, and those that remain so when left out.
        """
        device, xp, codes, k = block.device, block.device.xp, block.codes, len(self._sizes)
        others, distances, own = engine.find_nearest(
            device, self._centroids, block.raw_rows, self._metric, codes
        )
        sizes = device.asarray(self._sizes)[xp.minimum(codes, k - 1)]
        with np.errstate(all="ignore"):
            if self._mean_norms is None:
                left_out = own * (sizes / (sizes - 1)) ** self._metric.degree
            else:  # the other rows sum to s - x, where |s| = n |mean|, and a distance is 2 - 2 cos
                norms = sizes * device.asarray(self._mean_norms)[xp.minimum(codes, k - 1)]
                rest_norms = xp.sqrt(xp.maximum(norms * (norms - 2 + own) + 1, 1e-30))
                left_out = xp.maximum(2 - (norms * (2 - own) - 2) / rest_norms, 0)
        left_out = xp.where(sizes > 1, left_out, math.inf)
        masks = [codes < k]
        for values in (own, left_out):  # of tied centroids the first wins, as for later rows
            is_nearest = xp.where(values == distances, codes < others, values < distances)
            masks.append(masks[0] & is_nearest)
        counts = np.array([int(mask.sum()) for mask in masks])
        return xp.where(masks[2], codes, others), xp.where(masks[2], left_out, distances), counts

    def count_agreement(self, block: RowBlock) -> np.ndarray:
        return self.find_nearest_left_out(block)[2]
