"""Bounds on a row's mean Euclidean distance to a cluster, from the cluster's moments.

For a row x and a cluster with centroid c, let u = x - c, and let r = y - c be a member's residual.
The mean distance is E[sqrt(Z)] for Z = |u - r|^2. The cluster is described by

    sigma2 = E|r|^2          rho = E|r|         q = |r|^2 - sigma2         omega^2 = E[q^2]
    lam >= the largest eigenvalue of the covariance S = E[r r']            gamma >= |E[q r]|

Since E[r] = 0, Z has the mean and the variance

    mu = |u|^2 + sigma2
    V  = E[(2 u.r - q)^2] = 4 u'Su - 4 u.E[q r] + omega^2 <= 4 lam |u|^2 + 4 gamma |u| + omega^2

The moments alone give lam = sigma2, the trace of S, and gamma = omega sigma, by Cauchy-Schwarz.
`covariance_bounds.py` tightens both. The squared mean distance is then

    at least  |u|^2                   by Jensen, since the norm is convex
    at least  mu / (1 + V / mu^2)     by Hoelder: E[Z]^3 <= E[sqrt(Z)]^2 E[Z^2]
    at most   mu                      by Jensen, since the root is concave
    at most   (|u| + rho)^2           by the triangle inequality

Lower bounds are rounded down, and upper bounds up.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import ArrayRecord, get_namespace
from gpu_clustval._backends.base import Array, SortedRows
from gpu_clustval._backends.products import (
    build_product_factors,
    compute_product_error_bound,
    estimate_median,
)
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import compute_squared_norms

# Covers the relative rounding error of the bounds, the moments and the computed mean distances.
ROUND_UP, ROUND_DOWN = 1 + 2e-5, 1 - 2e-5
PER_CLUSTER_FIELDS = ("centroids", "c2", "sigma2", "rho", "omega", "lam", "gamma", "tau")


class Candidates(NamedTuple):
    """Pairs of a row and a cluster that might be its nearest."""

    rows: Array
    clusters: Array
    mu: Array  # rounded down

    def take(self, indices: Array | slice) -> "Candidates":
        return Candidates(self.rows[indices], self.clusters[indices], self.mu[indices])


class PrefilterResult(NamedTuple):
    best_clusters: Array  # each row's best-ranked other cluster, or -1
    limits: Array  # an upper bound on each row's b^2
    candidates: Candidates


class _PrefilterTable(NamedTuple):
    """The per-cluster constants of `Bounds.prefilter`, in the rows' dtype."""

    product: Array  # `packed @ product.T` never exceeds mu
    min_mu: Array
    radial_variance: Array  # sigma2 - rho^2
    slope: Array  # V <= slope * mu + intercept
    intercept: Array
    sigma2: Array  # rounded up


@dataclass(frozen=True)
class Bounds(ArrayRecord):
    """The symbols above for each cluster, in float64, about a common center in the rows' dtype."""

    center: Array
    error: float  # of a product about the center, as a fraction of |x|^2 + |c|^2
    centroids: Array  # c - center
    c2: Array  # |c|^2
    sigma2: Array
    rho: Array
    omega: Array
    lam: Array
    gamma: Array
    # With factors F, V <= |F [x - center, 1, 0]|^2 + 4 tau |u|^2. A cluster may have none.
    tau: Array
    factors: SortedRows | None = None

    def __getitem__(self, clusters: slice) -> "Bounds":
        """Return the bounds of a range of clusters, without factors."""
        fields = {name: getattr(self, name)[clusters] for name in PER_CLUSTER_FIELDS}
        return replace(self, factors=None, **fields)

    @cached_property
    def _u2_from_mu(self) -> tuple[float, Array]:
        """The scale and the shift in |u|^2 <= scale * (mu rounded down) + shift.

        The product underestimates mu by at most 4 error (|x|^2 + |c|^2 + sigma2), and
        |x|^2 <= 2 |u|^2 + 2 |c|^2.
        """
        scale = 1 / (1 - min(8 * self.error, 0.999))
        return scale, scale * (12 * self.error * self.c2 - (1 - 4 * self.error) * self.sigma2)

    @cached_property
    def _prefilter_table(self) -> _PrefilterTable:
        xp, dtype, sigma2 = get_namespace(self.center), self.center.dtype, self.sigma2
        down = 1 - 2 * self.error
        product = build_product_factors(xp, self.centroids, (self.c2 + sigma2) * down, dtype)
        product[:, -1] = down
        # 2 |u| <= |u|^2 / sigma + sigma makes the bound on V linear in |u|^2, and so in mu.
        cross = 2 * self.gamma / xp.sqrt(xp.where(sigma2 > 0, sigma2, 1))
        slope = (4 * self.lam + cross) * ROUND_UP
        intercept = (self.omega**2 + cross * sigma2) * ROUND_UP
        scale, shift = self._u2_from_mu
        return _PrefilterTable(
            product,
            min_mu=xp.maximum(sigma2 * ROUND_DOWN, float(np.finfo(dtype).tiny)).astype(dtype),
            radial_variance=(sigma2 - self.rho**2).astype(dtype),
            slope=(slope * scale).astype(dtype),
            intercept=(intercept + slope * shift).astype(dtype),
            sigma2=(sigma2 * ROUND_UP).astype(dtype),
        )

    def prefilter(
        self, packed: Array, assigned: Array | None, limits: Array | None, all_members: bool = True
    ) -> PrefilterResult:
        """Return the clusters that the linearized bound cannot exclude, for a tile of packed rows.

        `assigned` is each row's own cluster, which is skipped. Unless `all_members`, it may be out
        of range. `limits` are known upper bounds on b^2.
        """
        xp, table = get_namespace(packed), self._prefilter_table
        rows = xp.arange(len(packed))
        mu = packed @ table.product.T
        xp.maximum(mu, table.min_mu, out=mu)
        if assigned is not None and all_members:
            mu[rows, assigned] = np.inf
        elif assigned is not None:
            clipped = assigned.clip(0, mu.shape[1] - 1)
            mu[rows, clipped] = xp.where(assigned == clipped, np.inf, mu[rows, clipped])
        # Ranking by |u|^2 + rho^2, not by mu, keeps a few outliers from hiding a near cluster.
        ranking = mu - table.radial_variance
        best_clusters = ranking.argmin(axis=1)
        upper = self.compute_upper_bounds(mu[rows, best_clusters], best_clusters)
        if limits is not None:  # a lower limit comes from a better cluster in another partition
            best_clusters = xp.where(upper <= limits * (1 + 16 * self.error), best_clusters, -1)
        limits = upper if limits is None else xp.minimum(upper, limits)
        # lower = mu - min(V / mu, sigma2): the maximum of Hoelder's bound, linearized, and |u|^2.
        lower = xp.divide(table.intercept, mu, out=ranking)
        lower += table.slope
        xp.minimum(lower, table.sigma2, out=lower)
        xp.subtract(mu, lower, out=lower)
        cells = xp.flatnonzero(lower <= (limits * ROUND_UP).astype(mu.dtype)[:, None])
        row_indices = cells // mu.shape[1]
        clusters = (cells - row_indices * mu.shape[1]).astype(np.int32)
        candidates = Candidates(row_indices.astype(np.int32), clusters, mu.ravel()[cells])
        return PrefilterResult(best_clusters, limits, candidates)

    def compute_upper_bounds(self, mu: Array, clusters: Array) -> Array:
        """Return upper bounds on the squared mean distances."""
        xp, (scale, shift) = get_namespace(clusters), self._u2_from_mu
        u2 = xp.maximum(scale * mu.astype(np.float64) + shift[clusters], 0)
        by_triangle = (xp.sqrt(u2) + self.rho[clusters]) ** 2
        return xp.minimum(u2 + self.sigma2[clusters], by_triangle) * ROUND_UP

    def compute_lower_bounds(
        self, candidates: Candidates, projections: Array | None = None
    ) -> Array:
        """Return lower bounds on the squared mean distances, tightened by |F x|^2 if given."""
        xp, (scale, shift) = get_namespace(candidates.rows), self._u2_from_mu
        clusters, mu = candidates.clusters.astype(np.int64), candidates.mu.astype(np.float64)
        u2, sigma2 = xp.maximum(scale * mu + shift[clusters], 0), self.sigma2[clusters]
        u = xp.sqrt(u2)
        root_v = xp.sqrt(
            4 * (self.lam[clusters] * u2 + self.gamma[clusters] * u) + self.omega[clusters] ** 2
        )
        if projections is not None:
            by_factors = xp.sqrt(projections + 4 * self.tau[clusters] * u2)
            x_and_c = u + 2 * xp.sqrt(self.c2)[clusters]  # at least |x| + |c|
            rounding = 4 * self.error * (x_and_c * xp.sqrt(sigma2) + sigma2)
            root_v = xp.minimum(root_v, by_factors + rounding)
        with np.errstate(over="ignore"):
            hoelder = mu / (1 + (root_v / mu) ** 2)
        return xp.maximum(hoelder, mu - sigma2 * ROUND_UP) * ROUND_DOWN


def build_bounds(stats: Statistics) -> Bounds:
    """Return the bounds from the clusters' moments and scatter."""
    xp = stats.context.backend.xp
    geometry, scatter = stats.get_metric_geometry(), stats.get_euclidean_scatter()
    moments, dtype, sigma2 = geometry.moments, geometry.transform.dtype, geometry.moments.variances
    center = estimate_median(xp, moments.anchors + moments.shifts).astype(dtype)
    centroids = (moments.anchors - center) + moments.shifts
    fourth_moments = xp.asarray(scatter.fourth_sums) / moments.weights * ROUND_UP
    omega = xp.sqrt(xp.maximum(fourth_moments - sigma2**2, 0))
    return Bounds(
        center=center,
        error=compute_product_error_bound(xp, dtype, len(center)),
        centroids=centroids,
        c2=compute_squared_norms(centroids),
        sigma2=sigma2,
        rho=xp.asarray(scatter.sums) / moments.weights,
        omega=omega,
        lam=sigma2,
        gamma=omega * xp.sqrt(sigma2),
        tau=sigma2,
    )
