"""Tests of the within-cluster sum of squares, on a sample's centered principal components."""

import numpy as np

from gpu_clustval._engine import compute_squared_norms

_MIN_ROWS_PER_CLUSTER = 4
# Partitions of a uniform and an exponential cloud beat the Gaussian bound by up to 0.41 and 0.48.
_MIN_LOG_RATIO = 0.55
_N_PERMUTATIONS, _MIN_Z_SCORE = 20, 5


def exceeds_rate_distortion_bound(scores: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether the clusters are tighter than any k-partition of a matching Gaussian can be.

    The bound is the Gaussian's distortion at a rate of log k, by reverse water-filling.
    """
    k = len(np.unique(codes))
    if len(scores) < _MIN_ROWS_PER_CLUSTER * k:
        return False
    variances = np.linalg.eigvalsh(scores.T @ scores / len(scores))[::-1].clip(1e-300)
    levels = (np.log(variances).cumsum() - 2 * np.log(k)) / np.arange(1, len(variances) + 1)
    bound = np.minimum(variances, np.exp(levels.max())).sum()
    within = np.vdot(scores, scores) - _compute_between_squares(scores, codes)
    return bool(within / (len(scores) - k) < bound * np.exp(-_MIN_LOG_RATIO))


def run_permanova(scores: np.ndarray, codes: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether the cluster means differ more than those of permuted `codes` do."""
    null = [
        _compute_between_squares(scores, rng.permutation(codes)) for _ in range(_N_PERMUTATIONS)
    ]
    return bool(
        _compute_between_squares(scores, codes) > np.mean(null) + _MIN_Z_SCORE * np.std(null)
    )


def _compute_between_squares(scores: np.ndarray, codes: np.ndarray) -> float:
    order = codes.argsort(kind="stable")
    _, starts, sizes = np.unique(codes[order], return_index=True, return_counts=True)
    return float((compute_squared_norms(np.add.reduceat(scores[order], starts)) / sizes).sum())
