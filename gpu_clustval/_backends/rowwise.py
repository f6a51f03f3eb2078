"""Row-wise arithmetic and segmented sums."""

from itertools import pairwise

import numpy as np

from gpu_clustval._backends.arrays import get_namespace
from gpu_clustval._backends.base import Array, Distance
from gpu_clustval._backends.segments import split_evenly

DIFFERENCE_NORMS = ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski")
UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}

# With fewer features, einsum is faster than one BLAS call for each row.
_MIN_BLAS_FEATURES = 48
# A longer float32 sum of similar terms has too large a rounding error for the accuracy contract.
_MAX_FLOAT32_TERMS = 768
# Up to this many segments, one BLAS call each is faster than building a sparse matrix.
_MAX_BLAS_SEGMENTS = 12
_MAX_REDUCEAT_VALUES = 1 << 15


def compute_row_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the dot product of each row of `a` with the same row of `b`."""
    if a.shape[-1] < _MIN_BLAS_FEATURES:
        return np.einsum("...i,...i->...", a, b)
    if a.shape[-1] <= _MAX_FLOAT32_TERMS or a.dtype != np.float32:
        return np.vecdot(a, b)
    pieces = split_evenly(0, a.shape[-1], _MAX_FLOAT32_TERMS)
    return np.sum([np.vecdot(a[..., piece], b[..., piece]) for piece in pieces], axis=0)


def compute_norms(differences: np.ndarray, distance: Distance) -> np.ndarray:
    """Return the norms of `differences` along the last axis, and overwrite it."""
    if distance.kind in ("euclidean", "sqeuclidean"):
        squares = compute_row_dots(differences, differences)
        return np.sqrt(squares, out=squares) if distance.kind == "euclidean" else squares
    magnitudes = np.abs(differences, out=differences)
    if distance.kind == "manhattan":
        return compute_row_dots(magnitudes, np.ones(magnitudes.shape[-1], magnitudes.dtype))
    maxima = magnitudes.max(axis=-1)
    if distance.kind == "chebyshev":
        return maxima
    # Dividing by the maximum first keeps the powers in range for any order.
    magnitudes /= np.where(maxima > 0, maxima, 1)[..., None]
    with np.errstate(under="ignore"):
        magnitudes **= distance.p
    return maxima * magnitudes.sum(axis=-1) ** (1 / distance.p)


def compute_paired_distances(a: np.ndarray, b: np.ndarray, distance: Distance) -> np.ndarray:
    """Return the distances between rows of `a` and `b` that broadcast against each other."""
    if distance.kind in DIFFERENCE_NORMS:
        return compute_norms(a - b, distance)
    if distance.kind == "squared_dot":
        return np.square(compute_row_dots(a, b))
    if distance.kind == "hamming":
        return (a != b).mean(axis=-1)
    if distance.kind == "jaccard":
        a, b = a != 0, b != 0
        return (a ^ b).sum(axis=-1) / np.maximum((a | b).sum(axis=-1), 1)
    if distance.kind == "haversine":
        a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
        north, east = (np.sin((a[..., i] - b[..., i]) / 2) ** 2 for i in range(2))
        haversines = north + np.cos(a[..., 0]) * np.cos(b[..., 0]) * east
        return 2 * np.arcsin(np.sqrt(np.clip(haversines, 0, 1)))
    assert distance.pairwise is not None
    return np.array([distance.pairwise(x[None], y[None])[0, 0] for x, y in zip(a, b, strict=True)])


def map_to_sphere(angles: Array) -> Array:
    """Return the points on the unit sphere for rows of (latitude, longitude) in radians."""
    xp, latitudes, longitudes = get_namespace(angles), angles[:, 0], angles[:, 1]
    radii = xp.cos(latitudes)
    columns = [radii * xp.cos(longitudes), radii * xp.sin(longitudes), xp.sin(latitudes)]
    return xp.stack(columns, axis=1)


def sum_segments(values: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the weighted sums of a matrix's rows over segments, in the matrix's own dtype."""
    n_segments, dtype = len(offsets) - 1, values.dtype
    factors = np.ones(len(values), dtype) if weights is None else weights.astype(dtype, copy=False)
    if n_segments <= _MAX_BLAS_SEGMENTS:
        sums = np.empty((n_segments, values.shape[1]), dtype)
        for i, (start, stop) in enumerate(pairwise(offsets.tolist())):
            np.dot(factors[start:stop], values[start:stop], out=sums[i])
        return sums
    if values.size <= _MAX_REDUCEAT_VALUES or not values.flags.c_contiguous:
        return reduce_at(
            np.add, values if weights is None else values * factors[:, None], offsets, 0
        )
    from scipy.sparse import csr_array

    members = csr_array((factors, np.arange(len(values)), offsets), (n_segments, len(values)))
    return members @ values


def reduce_at(
    ufunc: np.ufunc, values: np.ndarray, offsets: np.ndarray, identity: float
) -> np.ndarray:
    """Return `ufunc.reduceat` along the first axis, with the identity for empty segments."""
    values = values[: offsets[-1]]
    is_nonempty = offsets[1:] > offsets[:-1]
    if is_nonempty.all():
        return ufunc.reduceat(values, offsets[:-1], axis=0)
    reduced = np.full((len(is_nonempty), *values.shape[1:]), identity, values.dtype)
    reduced[is_nonempty] = ufunc.reduceat(values, offsets[:-1][is_nonempty], axis=0)
    return reduced
