"""Cluster moments, and distances from rows to centroids.

A metric's coordinates are the normalized rows if it is angular, points on the unit sphere if it is
geographic, and otherwise the raw values. Scaled coordinates are these after a translation and a
power-of-two scaling that keep squared distances in range.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import is_sparse, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._engine.dataset import Dataset
from gpu_clustval._engine.device import Device
from gpu_clustval._execution.blocks import Block, PerRow
from gpu_clustval._inputs.metrics import SQUARED_EUCLIDEAN, Metric
from gpu_clustval._statistics.centroids import CentroidDistances, Centroids
from gpu_clustval._statistics.geometry import check_finite
from gpu_clustval._statistics.transforms import Transform


class ClusterMoments(NamedTuple):
    """Host arrays. A variance is the mean squared Euclidean distance to the cluster's mean."""

    means: np.ndarray  # (k, d), in the metric's coordinates
    variances: np.ndarray  # (k,), likewise
    scaled_variances: np.ndarray  # in scaled coordinates, so that their ratios are always finite
    centroids: Centroids  # the means without rounding, for `assign_nearest`

    @property
    def scaled_means(self) -> np.ndarray:
        """The (k, d) means in scaled coordinates, relative to a point near the first."""
        anchors = self.centroids.anchors
        return (anchors - anchors[:1]) + self.centroids.shifts


def to_coordinates(raw_rows: Array, metric: Metric, device: Device | None = None) -> Array:
    """Return dense float64 rows in the coordinates of `metric`. It may be `raw_rows` itself."""
    return Transform.from_metric(metric).apply((device or Device.for_host())._backend, raw_rows)


def build_coordinate_map(data: Dataset) -> Callable[[Device, Array], Array]:
    """Return a picklable function from raw rows to scaled coordinates, which may be sparse."""
    return partial(_apply_transform, data.statistics.get_geometry().transform)


def _apply_transform(transform: Transform, device: Device, raw_rows: Array) -> Array:
    return transform.apply(device._backend, raw_rows)


def compute_moments(data: Dataset, metric: Metric | None = None) -> ClusterMoments:
    """Return the clusters' moments in the coordinates of `metric`, by default the rows' own."""
    if not data.n_clusters:
        check_finite(data.statistics.executor)
        means, variances = np.zeros((0, data.n_features)), np.zeros(0)
        return ClusterMoments(means, variances, variances, create_centroids(means, data.metric))
    geometry = data.statistics.get_geometry(metric)
    transform, moments = geometry.transform, geometry.moments
    variances = to_host(moments.variances)
    return ClusterMoments(
        means=to_host(add(*geometry.compute_unscaled_means())),
        variances=transform.undo_scaling(variances, 2),
        scaled_variances=variances,
        centroids=Centroids(transform, to_host(moments.anchors), to_host(moments.shifts)),
    )


def create_centroids(points: np.ndarray, metric: Metric) -> Centroids:
    """Return centroids at the float64 `points`, which are in the coordinates of `metric`."""
    return Centroids(Transform.from_metric(metric), points, np.zeros_like(points))


def assign_nearest(
    data: Dataset, centroids: Centroids, metric: Metric = SQUARED_EUCLIDEAN, check: bool = False
) -> PerRow:
    """Return the index of each row's nearest centroid. Of tied centroids, the first wins.

    `metric` gives the distance, and `centroids` the coordinates. `check` has the effect of
    `data.check_rows()`, and saves its pass over the rows if the search can flag invalid ones.
    """
    transform, keep_sparse = centroids.transform, data.statistics.clustering.keep_sparse
    is_fused = _preserves_zeros(transform) and metric.is_euclidean and not data.device.is_gpu
    # Dividing the scores by the norms is several times as fast as normalizing the rows.
    normalizes = is_fused and transform.normalizes
    if normalizes or transform.is_identity_for(transform.dtype):
        transform = Transform(data.dtype)
    dtype = np.promote_types(transform.dtype, data.dtype)
    adapted = _adapt_centroids(replace(centroids, transform=transform), dtype, keep_sparse)
    if check and not is_fused:
        data.check_rows()
    table = adapted.prepare_distances(data.prepared.context.backend, metric.distance)
    assign = partial(table.assign_nearest, normalizes=normalizes, flag_invalid=check and is_fused)
    assign_block = partial(_assign_block, adapted.transform, assign)
    [codes] = data.statistics.executor.map_rows_on_backend("assignment", assign_block, [np.int32])
    if check and is_fused and codes.min() < 0:
        data.check_rows()
        return assign_nearest(data, centroids, metric)  # the flagged rows were noise, or overflowed
    return codes


def _assign_block(
    transform: Transform, assign: Callable[[Array], Array], block: Block
) -> list[Array]:
    with np.errstate(all="ignore"):
        return [assign(block.transform_rows(transform))]


def find_nearest(
    device: Device,
    centroids: Centroids,
    raw_rows: Array,
    metric: Metric = SQUARED_EUCLIDEAN,
    assigned: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Return each row's nearest centroid, the distance to it, and that to its `assigned` centroid.

    The nearest centroid is chosen among those other than the `assigned` one.
    """
    backend = device._backend
    keep_sparse = is_sparse(raw_rows) and metric.keeps_sparse and not device.is_gpu
    centroids = _adapt_centroids(centroids, np.dtype(np.float64), keep_sparse)
    with backend.activate(), np.errstate(all="ignore"):
        rows = centroids.transform.apply(backend, raw_rows)
        codes = None if assigned is None else backend.asarray(assigned)
        result = centroids.prepare_distances(backend, metric.distance).find_nearest(rows, codes)
    return result.neighbor, result.nearest, result.intra


def _preserves_zeros(transform: Transform) -> bool:
    return transform.origin is None and not (transform.centers_rows or transform.maps_to_sphere)


def _adapt_centroids(centroids: Centroids, dtype: np.dtype, keep_sparse: bool) -> Centroids:
    transform = centroids.transform
    keep_sparse &= _preserves_zeros(transform)
    return replace(centroids, transform=replace(transform, dtype=dtype, keep_sparse=keep_sparse))


def compute_centroid_separations(data: Dataset, codes: np.ndarray) -> np.ndarray:
    """Return the matrix of metric distances between the centroids of the clusters `codes`."""
    centroids, selected = data.statistics.centroids, data.device.asarray(codes)
    anchors, shifts = to_host(centroids.anchors[selected]), to_host(centroids.shifts[selected])
    host = Device.for_host()._backend
    table = CentroidDistances(host, anchors, shifts, data.metric.distance, sparse=False)
    return centroids.transform.to_data_units(
        table.compute_distances(anchors, shifts), data.metric.degree
    )
