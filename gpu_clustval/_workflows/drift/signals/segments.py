"""Detecting a new segment: similar rows, in a direction in which the baseline has little variance.

In many dimensions, a new topic is no farther from the centroids than the baseline's outliers are.
The baseline's covariance gives its variance in every direction, so none of its rows is needed.
"""

from collections.abc import Iterator

import numpy as np

from gpu_clustval._workflows.drift.signals.significance import run_e_value_test

MIN_FEATURES = 32  # with fewer, the distance to the centroids detects a segment
_MIN_ROWS = 40
_RIDGE = 0.05  # as a fraction of each feature's variance
_N_FOLDS, _N_REFINEMENTS = 5, 4
# The initial group is the densest neighborhood in a subsample, and each refinement reselects it.
_SUBSAMPLE_ROWS, _INITIAL_GROUP_FRACTION = 500, 0.025
# The smaller group alone would converge on one subtopic of a large segment, and undercount it.
_GROUP_FRACTIONS = (0.045, 0.3)
# A segment's rows have z-scores above the minimum. The test clips z-scores to the maximum.
_MIN_Z_SCORE, _MAX_Z_SCORE = 4, 10
_BET = 0.05  # suits a segment of a few percent
_LOWER_QUANTILE, _LOWER_QUANTILE_Z = 0.1, -1.2816  # of a standard normal distribution


def fit_precision(rows: np.ndarray, n_effective: float) -> np.ndarray | None:
    """Return the inverse covariance of standardized rows, if there are enough to estimate it."""
    n_rows, n_features = rows.shape
    if not MIN_FEATURES <= n_features <= n_effective / 2:
        return None
    precision = np.linalg.inv(rows.T @ rows / n_rows + _RIDGE * np.eye(n_features))
    # The smallest sample eigenvalues underestimate the variance of later rows.
    degrees_of_freedom = n_features - _RIDGE * precision.trace()
    return (precision * (1 - degrees_of_freedom / n_effective) ** 2).astype(np.float32)


def find_segment(rows: np.ndarray, precision: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of a new segment's rows by descending z-score, or no indices."""
    segment = np.zeros(0, int)
    if len(rows) < _MIN_ROWS:
        return segment
    for scores in _iterate_cross_fitted_scores(rows, precision, rng):
        # Added noise widens both tails, and a segment only the upper one. Scaling by the lower
        # tail discounts the noise, and does not shrink the scores as the segment grows.
        scores /= max(1, np.quantile(scores, _LOWER_QUANTILE) / _LOWER_QUANTILE_Z)
        size = np.count_nonzero(scores > _MIN_Z_SCORE)
        if size > len(segment) and run_e_value_test(np.minimum(scores**2, _MAX_Z_SCORE**2), _BET):
            segment = (-scores).argsort(kind="stable")[:size]
    return segment


def _iterate_cross_fitted_scores(
    rows: np.ndarray, precision: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """For each group size, yield the rows' z-scores along directions fitted to the other folds."""
    folds = rng.permutation(len(rows)) % _N_FOLDS
    is_held_out = folds == np.arange(_N_FOLDS)[:, None]
    subsample = rng.permutation(len(rows))[:_SUBSAMPLE_ROWS]
    products = rows[subsample] @ precision @ rows[subsample].T
    norms = np.sqrt(np.maximum(products.diagonal(), 1e-12))
    cosines = products / norms / norms[:, None]
    groups = [
        subsample[_find_densest_neighborhood(cosines, np.flatnonzero(~mask[subsample]))]
        for mask in is_held_out
    ]
    scores = _project_on_discriminants(rows, groups, precision)
    for fraction in _GROUP_FRACTIONS:
        size = max(3, int(fraction * len(rows) * (1 - 1 / _N_FOLDS)))
        for _ in range(_N_REFINEMENTS):
            ranking = np.where(is_held_out, -np.inf, scores).argpartition(-size)
            scores = _project_on_discriminants(rows, list(ranking[:, -size:]), precision)
        yield scores[folds, np.arange(len(rows))]


def _find_densest_neighborhood(cosines: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the candidate whose nearest neighbors are most similar to it, and those neighbors."""
    cosines = cosines[candidates].take(candidates, axis=1)
    size = max(3, 1 + int(_INITIAL_GROUP_FRACTION * len(candidates)))
    center = np.partition(cosines, -size)[:, -size].argmax()
    return candidates[cosines[center].argpartition(-size)[-size:]]


def _project_on_discriminants(
    rows: np.ndarray, groups: list[np.ndarray], precision: np.ndarray
) -> np.ndarray:
    """Return z-scores along Fisher's discriminant of each group against the baseline."""
    means = np.array([rows[group].mean(axis=0) for group in groups])
    directions = means @ precision
    deviations = np.sqrt(np.maximum((directions * means).sum(axis=1), 1e-12))
    return (rows @ directions.T / deviations).T
