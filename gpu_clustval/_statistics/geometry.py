"""The first pass over the data: it finds invalid values, a safe transform, and the moments."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, is_sparse, to_dense, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._errors import ZeroVectorsError
from gpu_clustval._execution.blocks import Block
from gpu_clustval._execution.executor import Executor
from gpu_clustval._statistics.centroids import Centroids
from gpu_clustval._statistics.moments import Moments, compute_block_moments, merge_moments
from gpu_clustval._statistics.resolution import (
    MIN_DIFFERENCE,
    check_no_underflow,
    may_hide_differences,
)
from gpu_clustval._statistics.transforms import (
    MIN_FLOAT32_NORM,
    Transform,
    compute_max_norms,
    compute_squared_norms,
)

# The range of squared norms that can be squared again in each dtype, with a safety margin.
_SAFE_SQUARES = {np.dtype(np.float32): (2.0**-40, 2.0**40), np.dtype(np.float64): (1e-40, 1e40)}
# Unit rows within this squared angle of each other differ in too few of their digits.
_MAX_CONE_SQUARED_ANGLE = 1e-4
_MAX_EXACT_INTEGER = 2.0**52
_MAX_EXPONENT = 1000  # a power of two this large has a reciprocal too
# Rounding a unit row moves it by 1e-16. Angles above these meet the accuracy contract.
_MIN_ANGLE = {np.dtype(np.float32): 1e-10, np.dtype(np.float64): 1e-6}
_MIN_ANGLE_IN_CONE = 1e-18


@dataclass(frozen=True)
class Geometry:
    transform: Transform
    moments: Moments

    @property
    def means(self) -> Centroids:
        """The means of the transformed rows."""
        return Centroids(self.transform, self.moments.anchors, self.moments.shifts)

    def compute_unscaled_means(self) -> tuple[Array, Array]:
        """Return the anchors and shifts in the data's own units, or those of the unit rows."""
        anchors, shifts, transform = self.moments.anchors, self.moments.shifts, self.transform
        if transform.exponent:
            anchors, shifts = anchors * 2.0**-transform.exponent, shifts * 2.0**-transform.exponent
        if transform.origin is None:
            return anchors, shifts
        origin = get_namespace(anchors).asarray(transform.compute_origin_coordinates())
        return anchors * 0 + origin, anchors + shifts

    def get_min_angle(self, precision: np.dtype) -> float:
        """Return the smallest angle that unit rows resolve, for input of this precision."""
        if self.transform.origin is None:
            return _MIN_ANGLE[precision]
        cone_angle = math.sqrt(_compute_squared_extent(self.moments))
        return max(_MIN_ANGLE[precision] * cone_angle, _MIN_ANGLE_IN_CONE)


def compute_raw_geometry(executor: Executor, transform: Transform) -> Geometry:
    """Return the moments of the raw rows, rescaled if fourth powers would overflow or underflow."""
    moments, finite = _compute_moments(executor, transform)
    extent = _compute_squared_extent(moments) if finite else math.inf
    low, high = _SAFE_SQUARES[transform.dtype]
    if transform.dtype == np.float32:
        return _choose_float32_scaling(executor, transform, moments, extent)
    integers = executor.rows.dtype.kind in "iu" and not transform.keep_sparse
    huge_integers = integers and float(abs(moments.anchors).max()) > _MAX_EXACT_INTEGER
    if low < extent < high and not huge_integers:
        return _check_resolution(executor, transform, moments)
    origin = read_first_scored_row(executor)
    centered = transform if transform.keep_sparse else replace(transform, origin=origin)
    max_abs = executor.reduce_blocks("range", partial(_compute_max_abs, centered), max)
    if max_abs == 0:
        return Geometry(transform, moments)
    exponent = -math.frexp(min(max_abs, 1e308))[1]
    # The origin is subtracted only if necessary, because that rounds rows far from it.
    origin_exponent = math.frexp(float(np.abs(origin.astype(np.float64)).max()))[1]
    overflows = origin_exponent + exponent > _MAX_EXPONENT
    exponent = min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)
    transform = replace(centered if huge_integers or overflows else transform, exponent=exponent)
    return _check_resolution(executor, transform, _compute_moments(executor, transform)[0])


def _check_resolution(executor: Executor, transform: Transform, moments: Moments) -> Geometry:
    if may_hide_differences(moments, to_host(moments.variances), MIN_DIFFERENCE):
        check_no_underflow(executor, transform)
    return Geometry(transform, moments)


def compute_normalized_geometry(executor: Executor, transform: Transform) -> Geometry:
    """Return the moments of the normalized rows."""
    moments = _compute_moments(executor, transform)[0]
    is_narrow = _compute_squared_extent(moments) < _MAX_CONE_SQUARED_ANGLE
    if is_narrow and not (transform.keep_sparse or compute_zero_vector_fractions(moments).any()):
        transform = replace(transform, origin=read_first_scored_row(executor))
        moments = _compute_moments(executor, transform)[0]
    return Geometry(transform, moments)


def compute_spherical_geometry(executor: Executor) -> Geometry:
    """Return the moments of geographic coordinates as points on the unit sphere."""
    transform = Transform(np.dtype(np.float64), maps_to_sphere=True)
    return Geometry(transform, _compute_moments(executor, transform)[0])


def is_in_float32_range(executor: Executor) -> bool:
    """Return whether the largest value of the scored rows is in float32's safe range."""
    transform = Transform(np.dtype(np.float32))
    low, high = _SAFE_SQUARES[transform.dtype]
    return (
        low < executor.reduce_blocks("range", partial(_compute_max_abs, transform), max) ** 2 < high
    )


def compute_zero_vector_fractions(moments: Moments) -> Array:
    """Return each cluster's fraction of zero vectors, from the moments of normalized rows."""
    fractions = 1 - (moments.variances + compute_squared_norms(moments.anchors + moments.shifts))
    return fractions * (fractions > 1e-12)


def check_no_zero_vectors(executor: Executor, transform: Transform, metric_name: str) -> None:
    """Raise if any row that is not noise normalizes to zero."""
    find = partial(_find_zero_vectors, transform)
    first, count = executor.reduce_blocks("checks", find, _merge_flagged_rows)
    if not count:  # rounding, in a very large cluster
        return
    kind = "constant" if transform.centers_rows else "all zeros"
    raise ZeroVectorsError(
        f"Row {first} of X is {kind} ({count} such rows), so its {metric_name} distance is "
        "undefined. Drop such rows or label them as noise."
    )


def check_finite(executor: Executor) -> None:
    """Raise if X holds NaN or inf."""
    first, count = executor.reduce_blocks("checks", _find_non_finite, _merge_flagged_rows)
    if count:
        raise ValueError(
            f"X contains NaN or infinity in {count} row(s), first in row {first}. "
            "Drop or impute those rows."
        )


def read_first_scored_row(executor: Executor) -> np.ndarray:
    return executor.reduce_blocks(
        "checks", _find_first_scored_row, lambda a, b: b if a is None else a
    )


def _compute_moments(executor: Executor, transform: Transform) -> tuple[Moments, bool]:
    """Return the clusters' moments without the noise's, and whether they are finite."""
    measure = partial(compute_block_moments, transform)
    moments = executor.reduce_blocks("centroids", measure, merge_moments, in_place=transform)
    if math.isfinite(float(moments.sums_of_squares.sum())):
        return moments[:-1], True
    check_finite(executor)
    return moments[:-1], math.isfinite(float(moments.sums_of_squares[:-1].sum()))


def _compute_squared_extent(moments: Moments) -> float:
    """Return the approximate maximum squared distance that the indices will compute."""
    with np.errstate(over="ignore", under="ignore"):
        return float(
            (compute_squared_norms(moments.compute_relative_means()) + moments.variances).max()
        )


def _choose_float32_scaling(
    executor: Executor, transform: Transform, moments: Moments, extent: float
) -> Geometry:
    """Keep float32 if one power of two brings every cluster into its range, or use float64."""
    low, high = _SAFE_SQUARES[transform.dtype]
    variances = to_host(moments.variances)
    min_variance = float(variances.min(where=variances > 0, initial=extent))
    wide = replace(transform, dtype=np.dtype(np.float64))
    min_norm = MIN_FLOAT32_NORM
    if min_variance < min_norm**2 or may_hide_differences(moments, variances, min_norm):
        return compute_raw_geometry(
            executor, wide
        )  # again, since a GPU has read subnormals as zero
    if low < min_variance and extent < high:
        return Geometry(transform, moments)
    exponent = -math.frexp((min_variance * extent) ** 0.25)[1]
    largest = float(abs(moments.anchors).max()) * 2.0**exponent
    if extent / min_variance < high / low / 16 and largest < 1e30 and abs(exponent) < 120:
        return Geometry(replace(transform, exponent=exponent), moments.rescale(2.0**exponent))
    return Geometry(wide, moments)


def _compute_max_abs(transform: Transform, block: Block) -> float:
    """Return the largest absolute value of the rows that are not noise."""
    magnitudes = compute_max_norms(block.transform_rows(transform))
    return float(block.backend.xp.where(block.codes < block.n_clusters, magnitudes, 0).max())


def _find_first_scored_row(block: Block) -> Array:
    scored = np.flatnonzero(to_host(block.codes) < block.n_clusters)
    if not len(scored):
        return None
    return np.array(to_host(to_dense(block.raw_rows[int(scored[0]) : int(scored[0]) + 1]))[0])


def _count_flagged_rows(block: Block, is_flagged: Array) -> tuple[int, int]:
    """Return the index of the first flagged row, or -1, and the number of flagged rows."""
    rows = np.flatnonzero(to_host(is_flagged))
    return (block.start + int(rows[0]) if len(rows) else -1), len(rows)


def _merge_flagged_rows(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    (first, count), (later, later_count) = a, b
    return (first if count else later), count + later_count


def _find_non_finite(block: Block) -> tuple[int, int]:
    rows = block.raw_rows
    if is_sparse(rows):
        is_flagged = np.zeros(rows.shape[0], bool)
        is_flagged[
            np.searchsorted(rows.indptr, np.flatnonzero(~np.isfinite(rows.data)), "right") - 1
        ] = 1
        return _count_flagged_rows(block, is_flagged)
    is_finite = get_namespace(rows).isfinite(rows)
    return (-1, 0) if is_finite.all() else _count_flagged_rows(block, ~is_finite.all(axis=1))


def _find_zero_vectors(transform: Transform, block: Block) -> tuple[int, int]:
    is_zero = compute_squared_norms(block.transform_rows(transform)) == 0
    return _count_flagged_rows(block, is_zero & (block.codes < block.n_clusters))
