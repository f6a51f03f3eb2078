"""Tighter bounds from the clusters' covariances. The symbols are those of `bounds.py`.

The covariance S gives lam and gamma directly. To tighten V further, separate b = E[q r] / omega,
the regression of r on q. Then, for any low-rank matrix B,

    V = (2 u.b - omega)^2 + 4 u'(S - bb')u  <=  (2 u.b - omega)^2 + 4 |Bu|^2 + 4 tau |u|^2

where tau is at least the largest eigenvalue of S - bb' - B'B. The first two terms are |F x|^2 for
the factors F, which costs far less than a row's distances to the cluster. The bound holds for any
B, since tau is computed from it. Clusters of similar size are processed in batches.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, to_arithmetic_dtype, to_host
from gpu_clustval._backends.base import Array, Backend, SortedRows
from gpu_clustval._backends.products import compute_product_error_bound
from gpu_clustval._backends.segments import compute_offsets, split_evenly
from gpu_clustval._execution.partition import Partition
from gpu_clustval._indices.silhouette.solvers.bounds import Bounds
from gpu_clustval._inputs.options import create_rng
from gpu_clustval._statistics.transforms import compute_squared_norms

# The cost of a projection, as a fraction of the query that it may save.
RANK_FRACTION = 1 / 12
MIN_RANK = 16
# Clusters within this ratio of sizes are padded to one length. On a GPU, a batch's 200 array calls
# cost more than the padding does.
HOST_PADDING, DEVICE_PADDING = 1.25, 2.0
MAX_TILE_ROWS = 4096
MAX_SMALL_MATRIX = 160  # up to this order, the eigenvalue bound takes a third squaring
INVERSE_COST_RATIO = 8  # floating-point operations, relative to a Cholesky factorization


class _Batch(NamedTuple):
    clusters: np.ndarray
    length: int
    rank: int  # 0 computes lam and gamma, but no factors


def plan_ranks(
    sizes: np.ndarray, n_features: int, max_values: float, pair_cost_ratio: float = 1
) -> np.ndarray:
    """Return each cluster's rank, with at most about `max_values` numbers in all the factors.

    `pair_cost_ratio` is the cost of one distance over that of one row of a projection.
    """
    ranks = np.minimum(sizes * RANK_FRACTION * pair_cost_ratio, n_features)
    ranks *= min(1.0, max_values / (ranks.sum() * (n_features + 2)))
    ranks = np.where(ranks > n_features / 2, n_features, ranks.astype(np.int64))
    # For a cluster of fewer than d / 2 rows, the covariance costs more than the queries that it
    # would save.
    return np.where((ranks >= min(MIN_RANK, n_features)) & (2 * sizes >= n_features), ranks, 0)


def estimate_covariance_cost(
    backend: Backend, sizes: np.ndarray, ranks: np.ndarray, n_features: int
) -> float:
    """Return the cost of `add_covariance_bounds`, in multiply-adds."""
    hardware, d = backend.hardware, float(n_features)
    sides = np.where(ranks > 0, d, np.minimum(sizes, d))
    products = sizes * d * sides / 2 + sides**3 + 6 * ranks * d * d
    elements = 8 * sizes * d + 12 * sides**2
    n_batches = min(len(sizes), 8 + 4 * float(sizes.sum()) * d / hardware.tile_bytes)
    # The host factorizes a matrix of each cluster's rank, and below full rank inverts the factor.
    cubes = ranks**3.0 * np.where(ranks < n_features, INVERSE_COST_RATIO + 1, 1)
    on_host = cubes * hardware.host_cholesky_cost + 16.0 * ranks**2 * hardware.transfer_byte_cost
    costs = products * hardware.product_cost + elements * hardware.element_cost + on_host
    return float(costs.sum()) + 80 * n_batches * hardware.call_cost


def assume_isotropy(bounds: Bounds, sizes: np.ndarray, ranks: np.ndarray) -> Bounds:
    """Return the best case of `add_covariance_bounds`. It is for planning, and is not a bound.

    Of m equal eigenvalues, each is sigma2 / m, and their Schatten norm is m^(1/p) times that.
    """
    xp, n_features = get_namespace(bounds.sigma2), len(bounds.center)
    m = np.minimum(sizes, n_features)
    fractions = np.where(ranks > 0, 0, m ** np.where(m <= MAX_SMALL_MATRIX, 1 / 16, 1 / 8) / m)
    return replace(bounds, lam=bounds.sigma2 * xp.asarray(fractions), gamma=bounds.gamma * 0)


def add_covariance_bounds(
    backend: Backend, partition: Partition, bounds: Bounds, ranks: np.ndarray
) -> Bounds:
    """Return the bounds of a partition of complete clusters, tightened by their covariances."""
    xp, dtype, n_features = backend.xp, bounds.center.dtype, len(bounds.center)
    batches = _plan_batches(backend, partition.points.sizes, ranks, n_features, dtype.itemsize)
    counts = np.zeros(partition.n_clusters, np.int64)
    for batch in batches:
        counts[batch.clusters] = batch.rank + (batch.rank > 0)
    offsets = compute_offsets(counts)
    factors = xp.zeros((int(offsets[-1]), n_features + 2), dtype)
    lams, gammas, taus = bounds.lam.copy(), bounds.gamma.copy(), bounds.tau.copy()

    def fill_batch(batch: _Batch) -> None:
        clusters = xp.asarray(batch.clusters)
        lam, gamma, tau, batch_factors = _analyze_batch(backend, partition, bounds, batch)
        lams[clusters] = xp.minimum(lam, 1) * bounds.sigma2[clusters]
        gammas[clusters] = xp.minimum(gammas[clusters], gamma * bounds.sigma2[clusters] ** 1.5)
        if batch_factors is not None:
            taus[clusters] = tau * bounds.sigma2[clusters]
            table_indices = offsets[batch.clusters, None] + np.arange(batch.rank + 1)
            factors[xp.asarray(table_indices), :-1] = batch_factors.astype(dtype)

    list(backend.map(fill_batch, batches))
    origins = xp.zeros((partition.n_clusters, n_features + 2), dtype)
    points = SortedRows(factors, offsets, origins) if len(factors) else None
    return replace(bounds, lam=lams, gamma=gammas, tau=taus, factors=points)


def _plan_batches(
    backend: Backend, sizes: np.ndarray, ranks: np.ndarray, n_features: int, itemsize: int
) -> list[_Batch]:
    padding = DEVICE_PADDING if backend.has_own_memory else HOST_PADDING
    classes = np.ceil(np.log(sizes) / np.log(padding)).astype(np.int64) * 2 + (ranks > 0)
    batches = []
    for size_class in np.unique(classes[sizes > 2]):
        clusters = np.flatnonzero((classes == size_class) & (sizes > 2))
        length, rank = int(sizes[clusters].max()), int(ranks[clusters].min())
        cluster_bytes = itemsize * n_features * (min(length, MAX_TILE_ROWS) + 4 * rank)
        for chunk in split_evenly(0, len(clusters), backend.hardware.tile_bytes // cluster_bytes):
            batches.append(_Batch(clusters[chunk], int(sizes[clusters[chunk]].max()), rank))
    return batches[::-1]  # the longest first, so that the threads finish together


def _analyze_batch(
    backend: Backend, partition: Partition, bounds: Bounds, batch: _Batch
) -> tuple[Array, Array, Array | None, Array | None]:
    """Return lam, gamma and tau for residuals of unit variance, and the factors."""
    xp, dtype, d = backend.xp, bounds.center.dtype, partition.points.rows.shape[1]
    error = compute_product_error_bound(xp, dtype, max(d, 256))
    clusters = xp.asarray(batch.clusters)
    sigma2 = bounds.sigma2[clusters]
    margin = error * (1 + bounds.omega[clusters] / xp.where(sigma2 > 0, sigma2, 1))
    if batch.rank == 0 and batch.length <= d:
        (stacked,) = _iterate_residuals(backend, partition, bounds, batch, batch.length)
        residuals, q = stacked[..., :d], stacked[..., d:]
        gamma = xp.sqrt(compute_squared_norms((q.swapaxes(1, 2) @ residuals)[:, 0])) + margin
        # The Gram matrix is smaller than the covariance, and has the same nonzero eigenvalues.
        lam = _bound_top_eigenvalue(residuals @ residuals.swapaxes(1, 2)) + error
        return lam, gamma, None, None
    joint = None  # the covariance of [r, q]
    for residuals in _iterate_residuals(backend, partition, bounds, batch, MAX_TILE_ROWS):
        product = residuals.swapaxes(1, 2) @ residuals
        joint = product if joint is None else xp.add(joint, product, dtype=np.float64)
    assert joint is not None
    S, with_q = joint[:, :d, :d], joint[:, d].astype(np.float64)
    gamma = xp.sqrt(compute_squared_norms(with_q[:, :d])) + margin
    if batch.rank in (0, d):
        lam = _bound_top_eigenvalue(S.astype(dtype, copy=False)) + error
    if batch.rank == 0:
        return lam, gamma, None, None

    omega = xp.sqrt(with_q[:, d] + error**2)
    b = (with_q[:, :d] / omega[:, None])[:, None]
    if batch.rank == d:
        remainder = S - b.swapaxes(1, 2) * b
        remainder[:, xp.arange(d), xp.arange(d)] += 2 * error
        B = xp.asarray(np.linalg.cholesky(to_host(remainder))).swapaxes(1, 2)
        tau = xp.zeros(len(remainder))
    else:
        B = _compute_nystroem_factor(S.astype(np.float64), b, 2 * error, batch.rank)
        stacked = xp.concatenate([b, B], axis=1).astype(dtype)
        remainder = xp.ascontiguousarray(stacked.swapaxes(1, 2)) @ stacked
        xp.subtract(S.astype(dtype, copy=False), remainder, out=remainder)
        tau = _bound_top_eigenvalue(remainder) + 3 * error
        lam = _bound_top_eigenvalue(stacked @ stacked.swapaxes(1, 2)) + tau
    slopes = xp.concatenate([b, B], axis=1) * (2 * xp.sqrt(sigma2))[:, None, None]
    constants = -(slopes @ bounds.centroids[clusters][:, :, None])
    constants[:, 0, 0] -= omega * sigma2
    return lam, gamma, tau, xp.concatenate([slopes, constants], axis=2)


def _iterate_residuals(
    backend: Backend, partition: Partition, bounds: Bounds, batch: _Batch, max_rows: int
) -> Iterator[Array]:
    """Yield tiles of sqrt(weight) * [r, |r|^2 - 1], for r of unit variance. Padding is zero."""
    xp, points = backend.xp, partition.points
    dtype, d = bounds.center.dtype, points.rows.shape[1]
    table = np.stack([batch.clusters, points.sizes[batch.clusters], points.offsets[batch.clusters]])
    clusters, sizes, starts = xp.asarray(table)
    sizes, starts, totals = sizes[:, None], starts[:, None], partition.totals[clusters][:, None]
    rounded = points.centroids[clusters]
    remainders = (bounds.center.astype(np.float64) - rounded) + bounds.centroids[clusters]
    remainders, sigma2 = remainders.astype(dtype), bounds.sigma2[clusters][:, None]
    inverse = (sigma2 > 0) / xp.where(sigma2 > 0, sigma2, 1)
    for members in split_evenly(0, batch.length, max_rows):
        positions = xp.arange(members.start, members.stop)
        indices = starts + xp.minimum(positions, sizes - 1)
        fractions = (positions < sizes) / totals
        if points.weights is not None:
            fractions *= points.weights[indices]
        centered = to_arithmetic_dtype(points.rows.take(indices, axis=0))
        centered -= rounded[:, None]
        centered -= remainders[:, None]
        residuals = xp.empty((*indices.shape, d + 1), dtype)
        q = (compute_squared_norms(centered) - sigma2) * inverse
        residuals[..., d] = q * xp.sqrt(fractions)
        scales = xp.sqrt(fractions * inverse).astype(dtype)
        xp.multiply(centered, scales[..., None], out=residuals[..., :d])
        del centered  # before the caller's product is allocated
        yield residuals


def _bound_top_eigenvalue(matrices: Array) -> Array:
    """Bound each symmetric matrix's largest eigenvalue from above, by a Schatten norm.

    Power iteration is unsuitable, because it converges from below.
    """
    xp = get_namespace(matrices)

    def compute_frobenius_norms(batch: Array) -> Array:
        return xp.sqrt(compute_squared_norms(batch).sum(axis=1, dtype=np.float64))

    scales = compute_frobenius_norms(matrices) + 1e-15
    powers = matrices * (1 / scales).astype(matrices.dtype)[:, None, None]
    squarings = 3 if matrices.shape[1] <= MAX_SMALL_MATRIX else 2
    for _ in range(squarings):
        powers = powers @ powers.swapaxes(1, 2)  # NumPy computes one triangle of A A'
    # Rounding could hide an eigenvalue only if the result were near the smallest normal number.
    return scales * (compute_frobenius_norms(powers) + 1e-17) ** (1 / 2**squarings) * 1.01


def _compute_nystroem_factor(S: Array, b: Array, ridge: float, rank: int) -> Array:
    """Return B such that B'B is a Nystroem approximation of S - bb', of the given `rank`."""
    xp = get_namespace(S)

    def apply_covariance(columns: Array) -> Array:
        return S @ columns - b.swapaxes(1, 2) * (b @ columns) + ridge * columns

    probes = apply_covariance(xp.asarray(create_rng("Nystroem").random((S.shape[1], rank)) - 0.5))
    images = apply_covariance(probes)
    core = to_host(probes.swapaxes(1, 2) @ images)
    core += 1e-11 * np.trace(core, axis1=1, axis2=2)[:, None, None] * np.eye(rank)
    return xp.asarray(np.linalg.inv(np.linalg.cholesky(core))) @ images.swapaxes(1, 2)
