"""The statistics that every index on one clustering shares."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property, partial
from operator import add
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Array, Distance
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._execution.executor import Executor
from gpu_clustval._execution.partitions import Layout, Partitions
from gpu_clustval._execution.preparation import PreparedInput
from gpu_clustval._inputs.labels.encoding import Labels
from gpu_clustval._inputs.metrics import EUCLIDEAN, Metric
from gpu_clustval._statistics.centroids import Centroids
from gpu_clustval._statistics.clustering import Clustering, create_clustering
from gpu_clustval._statistics.geometry import (
    Geometry,
    check_finite,
    check_no_zero_vectors,
    compute_normalized_geometry,
    compute_raw_geometry,
    compute_spherical_geometry,
    compute_zero_vector_fractions,
)
from gpu_clustval._statistics.moments import Scatter, compute_block_scatter, merge_scatters
from gpu_clustval._statistics.resolution import check_no_underflow, find_unresolved_pair
from gpu_clustval._statistics.transforms import Transform, compute_squared_norms

# The anchors, the shifts, a block's partial tables, and the factors of a product.
_CENTROID_TABLE_COUNT = 6


class Statistics:
    """Each statistic takes a pass over the rows on first use, and is then cached."""

    def __init__(self, clustering: Clustering, executor: Executor) -> None:
        self.clustering = clustering
        self.executor = executor
        self.context = executor.context
        self._scatters: dict[Distance, Scatter] = {}

    def _require_features(self) -> None:
        if not self.clustering.metric.has_features:
            raise ValueError(
                "This index needs the rows' features, which metric='precomputed' does not give: "
                "pass the vectors as X."
            )
        k, d = self.clustering.n_clusters, self.clustering.n_features
        purpose = f"{k} centroids of {d} features"
        self.context.memory.require_bytes(_CENTROID_TABLE_COUNT * 8 * (k + 1) * d, purpose)

    @cached_property
    def raw_geometry(self) -> Geometry:
        """The moments of the rows themselves."""
        self._require_features()
        transform = Transform(self.clustering.dtype, keep_sparse=self.clustering.keep_sparse)
        return compute_raw_geometry(self.executor, transform)

    @property
    def normalization(self) -> Transform:
        """The transform that normalizes the rows."""
        transform = Transform.from_metric(self.clustering.metric)
        return replace(transform, normalizes=True, keep_sparse=self.clustering.keep_sparse)

    @cached_property
    def _normalized_geometry(self) -> Geometry:
        self._require_features()
        return compute_normalized_geometry(self.executor, self.normalization)

    @cached_property
    def _spherical_geometry(self) -> Geometry:
        return compute_spherical_geometry(self.executor)

    def create_rng(self, purpose: str) -> np.random.Generator:
        """Return the generator that `random_state=` and `purpose` determine."""
        return self.context.options.create_rng(purpose)

    def get_geometry(self, metric: Metric | None = None) -> Geometry:
        """Return the moments in the coordinates of `metric`, by default the clustering's."""
        metric = metric or self.clustering.metric
        if metric.is_geographic:
            return self._spherical_geometry
        return self._normalized_geometry if metric.is_angular else self.raw_geometry

    def get_checked_geometry(self, allow_zero_vectors: bool = False) -> Geometry:
        """Return `get_geometry()`, or raise for a zero vector under an angular metric."""
        geometry, metric = self.get_geometry(), self.clustering.metric
        allowed = allow_zero_vectors and not metric.centers_rows
        if metric.is_angular and not allowed and self._has_zero_vectors:
            check_no_zero_vectors(self.executor, geometry.transform, metric.name)
        return geometry

    def check_rows(self) -> None:
        """Raise for NaN or infinity, and for a zero vector under an angular metric."""
        if self.clustering.metric.is_angular:
            self.get_checked_geometry()
        else:  # several times as fast as the moments
            check_finite(self.executor)

    @cached_property
    def _has_zero_vectors(self) -> bool:
        transform, moments = self._normalized_geometry.transform, self._normalized_geometry.moments
        return transform.origin is None and bool(compute_zero_vector_fractions(moments).any())

    @cached_property
    def _resolved_geometry(self) -> Geometry:
        """The normalized geometry, unless rounding would decide two clusters' distances."""
        geometry, clustering = self._normalized_geometry, self.clustering
        angle = geometry.get_min_angle(clustering.rows.precision)
        pair = find_unresolved_pair(self.context.backend, geometry.moments, clustering.sizes, angle)
        if pair:
            first, second = clustering.clusters[sorted(pair)].tolist()
            raise DegenerateClusteringError(
                f"The rows of clusters {first!r} and {second!r} all point the same way, to within "
                f"{angle:.0e} radians, so rounding would decide their {clustering.metric.name} "
                "distances. Merge the two, score them by themselves, or use metric='euclidean'."
            )
        return geometry

    def get_metric_geometry(self, allow_zero_vectors: bool = False) -> Geometry:
        """Return the moments in the coordinates that the metric's distance takes."""
        if self.clustering.metric.is_angular:
            self.get_checked_geometry(allow_zero_vectors)
            return self._resolved_geometry
        if self.clustering.metric.degree:
            return self.raw_geometry
        anchors, shifts = self.compute_means()
        moments = replace(self.raw_geometry.moments, anchors=anchors, shifts=shifts)
        return Geometry(Transform(np.dtype(np.float64)), moments)

    def compute_means(self) -> tuple[Array, Array]:
        """Return the clusters' means as anchors and shifts, in the data's own units."""
        anchors, shifts = self.get_geometry().compute_unscaled_means()
        if not self.clustering.metric.is_geographic:
            return anchors, shifts
        x, y, z = to_host(anchors + shifts).T
        latitudes, longitudes = np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)
        coordinates = self.context.backend.asarray(np.column_stack([latitudes, longitudes]))
        return coordinates, coordinates * 0

    @cached_property
    def centroids(self) -> Centroids:
        """A centroid is the rows' mean. Under cosine it is the direction of the unit rows' mean."""
        geometry, xp = self.get_metric_geometry(), self.context.backend.xp
        if not self.clustering.metric.is_angular:
            return geometry.means
        moments, means = geometry.moments, add(*geometry.compute_unscaled_means())
        norms = xp.sqrt(compute_squared_norms(means))
        # The direction of a mean that is zero up to rounding is meaningless.
        zero_means = np.flatnonzero(to_host(norms) <= 1e-14)
        if len(zero_means):
            label = self.clustering.clusters[zero_means[:1]].tolist()[0]
            raise DegenerateClusteringError(
                f"The mean of cluster {label!r} has no direction, "
                f"so its {self.clustering.metric.name} distance is undefined: "
                "use metric='euclidean'."
            )
        # This is 1 / norm - 1 without cancellation: for unit rows, variance = 1 - norm^2.
        growth = moments.variances / (norms * (1 + norms))
        shifts = moments.shifts + growth[:, None] * means
        return Centroids(geometry.transform, moments.anchors, shifts)

    def get_scatter(self) -> Scatter:
        """Return the rows' distances to their centroids, in `centroids.transform`'s units."""
        return self._get_scatter(self.centroids, self.clustering.metric.distance)

    def get_euclidean_scatter(self) -> Scatter:
        """Return the Euclidean distances to the means of the transformed rows."""
        return self._get_scatter(self.get_metric_geometry().means, EUCLIDEAN.distance)

    def _get_scatter(self, centroids: Centroids, distance: Distance) -> Scatter:
        if distance not in self._scatters:
            function = partial(compute_block_scatter, centroids, distance)
            self._scatters[distance] = self.executor.reduce_blocks(
                "scatter", function, merge_scatters, centroids.transform
            )
        return self._scatters[distance]

    def open_partitions(self, wide: bool = False) -> AbstractContextManager[Partitions]:
        """Sort the transformed rows by cluster. `wide` is as in `build_layout`."""
        return closing(self.executor.create_partitions(self.build_layout(wide)))

    def build_layout(self, wide: bool = False) -> Layout:
        """Return the transform and the cluster tables that partitions are built from.

        `wide` forces float64, and rejects distinct rows whose distance underflows to 0.
        """
        geometry, clustering = self.get_metric_geometry(), self.clustering
        transform, moments, dtype = geometry.transform, geometry.moments, clustering.rows.dtype
        if wide:
            if dtype.kind == "f" and dtype.itemsize > 4 and clustering.metric.degree:
                check_no_underflow(self.executor, transform)
            transform = replace(transform, dtype=np.dtype(np.float64))
        centroids = (moments.anchors + moments.shifts).astype(transform.dtype)
        return Layout(transform, clustering.sizes, centroids, moments.weights)


def create_statistics(
    prepared: PreparedInput,
    labels: Any,
    name: str = "labels",
    noise: tuple[Hashable, ...] | None = None,
) -> Statistics:
    """Return the statistics of one labeling. Errors call the labels `name`."""
    noise = prepared.inputs.convention.noise if noise is None else noise
    return _build_statistics(prepared, *prepared.create_executor(labels, name, noise))


def create_unlabeled_statistics(prepared: PreparedInput) -> Statistics:
    """Return the statistics of all rows as one cluster."""
    return _build_statistics(prepared, *prepared.create_unlabeled_executor())


def _build_statistics(prepared: PreparedInput, executor: Executor, labels: Labels) -> Statistics:
    settings = prepared.inputs.metric, prepared.inputs.convention, prepared.keep_sparse
    return Statistics(*create_clustering(executor, labels, *settings))


def relabel_statistics(stats: Statistics, codes: PerRow, clusters: np.ndarray) -> Statistics:
    """Return the statistics of other codes of the same rows. Clusters may be empty."""
    executor = stats.executor.with_codes(codes, len(clusters))
    old = stats.clustering
    labels = Labels(codes, clusters, executor.count_by_cluster(len(clusters)), 0, old.noise_labels)
    settings = old.metric, old.convention, old.keep_sparse
    return Statistics(*create_clustering(executor, labels, *settings))


def check_scorable(stats: Statistics) -> bool:
    """Raise for a degenerate labeling, or return False if the convention scores it as 0."""
    clustering = stats.clustering
    if clustering.n_clusters < 2 and clustering.convention.one_cluster_scores_zero:
        check_finite(stats.executor)
        return False
    clustering.check_not_degenerate()
    return True


def decode_labels(stats: Statistics, codes: PerRow) -> PerRow:
    """Return the caller's labels for cluster codes. Code k gives the noise label."""
    return stats.executor.translate_codes(codes, stats.clustering.get_labels_by_code())
