"""Per-cluster statistics: small, float64, and mergeable over row blocks.

So one formula serves arrays, memory-mapped files and Dask.
"""

from dataclasses import dataclass

import numpy as np

from gpu_clustval._backends.arrays import (
    ArrayRecord,
    get_namespace,
    is_on_device,
    to_arithmetic_dtype,
    to_dense,
    to_host,
)
from gpu_clustval._backends.base import Array, Distance
from gpu_clustval._backends.segments import compute_offsets
from gpu_clustval._execution.blocks import Block
from gpu_clustval._statistics.centroids import Centroids
from gpu_clustval._statistics.transforms import Transform, compute_squared_norms

# The sum of squares is taken about the anchor and then moved to the centroid. If that shrinks it
# by more than this, digits were lost, and it is taken again about the centroid.
_MAX_CANCELLATION = 64


@dataclass(frozen=True)
class Moments(ArrayRecord):
    """The first pass. A centroid is `anchor + shift`, since their rounded sum loses digits."""

    weights: Array  # (k,) the clusters' sizes, or total weights
    anchors: Array  # (k, d) a point in or near each cluster
    shifts: Array  # (k, d)
    sums_of_squares: Array  # (k,) the weighted sum of squared distances to the centroid

    @property
    def variances(self) -> Array:
        """Each cluster's mean squared distance to its centroid."""
        return self.sums_of_squares / self.weights

    def __getitem__(self, clusters: slice) -> "Moments":
        columns = (self.weights, self.anchors, self.shifts, self.sums_of_squares)
        return Moments(*(column[clusters] for column in columns))

    def rescale(self, factor: float) -> "Moments":
        within_squares = self.sums_of_squares * factor * factor
        return Moments(self.weights, self.anchors * factor, self.shifts * factor, within_squares)

    def compute_relative_means(self) -> Array:
        """Return the centroids relative to the first one's anchor."""
        return (self.anchors - self.anchors[:1]) + self.shifts


def compute_block_moments(transform: Transform, block: Block) -> Moments:
    """Return one block's moments, with the noise as a last cluster, so that its NaNs show too."""
    backend, xp = block.backend, block.backend.xp
    rows = block.get_compact_rows(transform)
    order, offsets = block.group_by_code()
    if block.weights is None:
        weights = xp.asarray((offsets[1:] - offsets[:-1]).astype(np.float64))
    else:
        weights = backend.reduce_segments(block.weights[order], offsets, "sum")
    divisors = xp.where(weights > 0, weights, 1)[:, None]
    first_rows = order[xp.asarray(np.minimum(offsets[:-1], offsets[-1] - 1))]
    anchors = to_arithmetic_dtype(to_dense(rows[first_rows])).astype(np.float64, copy=False)
    # Unweighted float32 rows cannot cancel enough of float64's digits to matter.
    n_attempts = 1 if transform.dtype == np.float32 and block.weights is None else 2
    with np.errstate(all="ignore"):
        for attempts_left in reversed(range(n_attempts)):
            shifts, squares = backend.compute_label_sums(
                rows, order, offsets, anchors, block.weights
            )
            shifts /= divisors
            within_squares = xp.maximum(squares - weights * compute_squared_norms(shifts), 0)
            if not attempts_left or not bool((squares > _MAX_CANCELLATION * within_squares).any()):
                break
            anchors = anchors + shifts
    return Moments(weights, anchors, shifts, within_squares)


def merge_moments(a: Moments, b: Moments) -> Moments:
    """Combine two blocks' moments (Chan, Golub and LeVeque, 1979)."""
    xp = get_namespace(a.weights)
    weights = a.weights + b.weights
    fraction = b.weights / xp.where(weights > 0, weights, 1)
    with np.errstate(all="ignore"):
        step = b.anchors - a.anchors
        step += b.shifts - a.shifts
        within_squares = (
            a.sums_of_squares
            + b.sums_of_squares
            + compute_squared_norms(step) * (a.weights * fraction)
        )
        # The heavier side's anchor is the nearer one to the merged centroid.
        use_b = (fraction > 0.5)[:, None]
        anchors = xp.where(use_b, b.anchors, a.anchors)
        step *= fraction[:, None] - use_b
        step += xp.where(use_b, b.shifts, a.shifts)
    return Moments(weights, anchors, step, within_squares)


@dataclass(frozen=True)
class Scatter:
    """The second pass: statistics of the distances to each centroid, as (k,) host arrays."""

    sums: np.ndarray  # of weight * distance
    square_sums: np.ndarray  # of weight * distance ** 2
    fourth_sums: np.ndarray  # of weight * distance ** 4
    max_distances: np.ndarray


def compute_assigned_distances(
    transform: Transform, anchors: Array, shifts: Array, distance: Distance, block: Block
) -> tuple[Array, Array | None, np.ndarray]:
    """Return the rows' distances to their centroids, their weights, and the clusters' offsets."""
    order, offsets = block.group_by_code()
    offsets = offsets[:-1]
    is_euclidean = distance.kind in ("euclidean", "sqeuclidean")
    rows = block.get_compact_rows(transform) if is_euclidean else block.transform_rows(transform)
    distances = block.backend.compute_centroid_distances(
        rows, order, offsets, anchors, shifts, distance
    )
    weights = None if block.weights is None else block.weights[order[: offsets[-1]]]
    return distances, weights, offsets


def compute_block_scatter(centroids: Centroids, distance: Distance, block: Block) -> Scatter:
    distances, weights, offsets = compute_assigned_distances(
        centroids.transform, centroids.anchors, centroids.shifts, distance, block
    )
    reduce = block.backend.reduce_segments
    largest = reduce(distances if weights is None else distances * (weights > 0), offsets, "max")
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        squares = distances * distances
        powers = [distances, squares, squares * squares]
        if weights is not None:
            powers = [power * weights for power in powers]
    if not is_on_device(distances):
        sums, square_sums, fourth_sums = (reduce(power, offsets, "sum") for power in powers)
        return Scatter(sums, square_sums, fourth_sums, largest)
    # Concatenated, the powers share their kernel launches and one device-to-host transfer.
    xp = block.backend.xp
    sums = reduce(xp.concatenate(powers), compute_offsets(np.tile(np.diff(offsets), 3)), "sum")
    return Scatter(*to_host(xp.concatenate([sums, largest])).reshape(4, -1))


def merge_scatters(a: Scatter, b: Scatter) -> Scatter:
    return Scatter(
        a.sums + b.sums,
        a.square_sums + b.square_sums,
        a.fourth_sums + b.fourth_sums,
        np.maximum(a.max_distances, b.max_distances),
    )
