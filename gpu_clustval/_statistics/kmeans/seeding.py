"""The initial centroids of k-means, and the weighted draws that choose them."""

import math
from collections.abc import Callable

import numpy as np

from gpu_clustval._backends.arrays import get_namespace
from gpu_clustval._backends.base import Array

# Maps row indices to the (n_rows, n_indices) squared distances from all rows to those rows.
SquaredDistances = Callable[[Array], Array]

_EXACT_TOTAL = 2.0**52
# Beyond this many seeds, a step for each one takes longer than the fit that follows.
_MAX_SEQUENTIAL_SEEDS = 512
# With these, the inertia at k = 1,000 is no worse than that of single steps, to within 0.2%.
_ROUND_FRACTION = 0.15  # of the seeds still missing
_CANDIDATES_PER_SEED, _EXTRA_CANDIDATES = 3, 16
_COVERED_FRACTION = 0.9  # of a candidate's squared distance to the seeds so far
_MAX_ROUND_DISTANCES = 1 << 26
_CORESET_ROWS, _CORESET_ROWS_PER_CLUSTER = 4096, 12


def draw_by_mass(masses: Array, total: Array, quantiles: Array) -> Array:
    """Return the rows at these quantiles of float64 masses that sum to about `total`.

    A GPU's running sum of floats is rounded differently from run to run. These are rounded to
    integers first, whose sums are exact in any order.
    """
    xp = get_namespace(masses)
    counts = masses / xp.maximum(total, 1e-300)
    counts *= _EXACT_TOTAL
    running = xp.rint(counts, out=counts).cumsum()
    return xp.searchsorted(running, quantiles * running[-1])


def draw_greedy_seeds(
    compute_squares: SquaredDistances, weights: Array, k: int, rng: np.random.Generator
) -> Array:
    """Return k row indices by greedy k-means++: each step keeps the best of a few candidates."""
    xp = get_namespace(weights)
    if k > _MAX_SEQUENTIAL_SEEDS:
        return _draw_seeds_in_rounds(compute_squares, weights, k, rng)
    trials = 2 + int(math.log(k))
    quantiles = xp.asarray(rng.random(1 + (k - 1) * trials))
    seeds = [draw_by_mass(weights, weights.sum(), quantiles[:1])]
    min_squares = compute_squares(seeds[0])[:, 0]
    inertia = weights @ min_squares
    for step_quantiles in quantiles[1:].reshape(k - 1, trials):
        candidates = draw_by_mass(weights * min_squares, inertia, step_quantiles)
        squares = xp.minimum(compute_squares(candidates).T, min_squares)
        inertias = squares @ weights
        best = inertias.argmin().reshape(1)  # an array, since a scalar would synchronize the device
        seeds.append(candidates[best])
        min_squares, inertia = squares[best][0], inertias[best]
    return xp.concatenate(seeds)


def _draw_seeds_in_rounds(
    compute_squares: SquaredDistances, weights: Array, k: int, rng: np.random.Generator
) -> Array:
    """Return k row indices in O(log k) rounds, each a greedy step for several seeds at once.

    A candidate ranks last if a better one is nearer to it than the seeds so far.
    """
    xp = get_namespace(weights)
    seeds = [draw_by_mass(weights, weights.sum(), xp.asarray(rng.random(1)))]
    min_squares, seed_count = compute_squares(seeds[0])[:, 0], 1
    max_count = max(_MAX_ROUND_DISTANCES // (_CANDIDATES_PER_SEED * len(weights)), 1)
    while seed_count < k:
        count = min(seed_count, math.ceil((k - seed_count) * _ROUND_FRACTION), max_count)
        inertias = weights * min_squares
        quantiles = rng.random(_CANDIDATES_PER_SEED * count + _EXTRA_CANDIDATES)
        candidates = draw_by_mass(inertias, inertias.sum(), xp.asarray(quantiles))
        squares = xp.minimum(compute_squares(candidates), min_squares[:, None])
        order = xp.argsort(weights.astype(squares.dtype) @ (squares - min_squares[:, None]))
        ranks, rows = xp.arange(len(order)), candidates[order]
        covers = squares[rows].take(order, axis=1) <= _COVERED_FRACTION * min_squares[rows, None]
        is_covered = (covers & (ranks < ranks[:, None])).any(axis=1)
        best = order[xp.argsort(ranks + len(order) * is_covered)[:count]]
        seeds.append(candidates[best])
        min_squares = squares.take(best, axis=1).min(axis=1)
        seed_count += count
    return xp.concatenate(seeds)


def draw_coreset(
    squares_to_mean: Array, weights: Array, k: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the row indices and weights of a lightweight coreset.

    Half of a row's probability is proportional to its weight, and half to its inertia,
    so that a rare, distant cluster is not missed (Bachem, Lucic and Krause, 2018).
    """
    xp = get_namespace(weights)
    count = max(_CORESET_ROWS, _CORESET_ROWS_PER_CLUSTER * k)
    inertias = weights * squares_to_mean
    probabilities = weights / weights.sum() + inertias / xp.maximum(inertias.sum(), 1e-300)
    quantiles = xp.asarray((np.arange(count) + 1 - rng.random(count)) / count)
    rows = draw_by_mass(probabilities, probabilities.sum(), quantiles)
    return rows, weights[rows] / probabilities[rows]
