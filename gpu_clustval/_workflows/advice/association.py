"""Pearson's chi-squared test of whether the labels follow groups that were found in the rows.

With thousands of rows a negligible association is significant, so the effect size must also reach
`_MIN_EFFECT_SIZE`. That is phi squared, the statistic over the number of observations. For the two
sides of a minimum, it is the fraction of the side's variance that the labels explain.
"""

import numpy as np

_SIGNIFICANCE_LEVEL = 0.01
_MIN_EFFECT_SIZE = 0.5


def find_associated_clusters(is_below: np.ndarray, codes: np.ndarray) -> tuple[int, int] | None:
    """Return the cluster most typical of each side of a density minimum, if the test passes."""
    sizes, fraction = np.bincount(codes), is_below.mean()
    if not 0 < fraction < 1:
        return None
    deviations = np.bincount(codes, is_below) - sizes * fraction
    statistic = (deviations**2 / np.maximum(sizes, 1)).sum() / (fraction * (1 - fraction))
    if not _is_large_effect(statistic, len(np.flatnonzero(sizes)) - 1, len(codes)):
        return None
    return int(deviations.argmax()), int(deviations.argmin())


def are_neighbors_associated(
    agreements: np.ndarray, query_codes: np.ndarray, codes: np.ndarray
) -> bool:
    """Test the fraction of each query's neighbors in its cluster against that of all `codes`."""
    probabilities = (np.bincount(codes)[query_codes] - 1) / (len(codes) - 1)
    excess, variance = (
        (agreements - probabilities).sum(),
        (probabilities * (1 - probabilities)).sum(),
    )
    return bool(excess > 0) and _is_large_effect(excess**2 / variance, 1, len(agreements))


def _is_large_effect(statistic: float, degrees_of_freedom: int, n_observations: int) -> bool:
    from scipy.special import chdtrc

    # Under independence the statistic's mean is `degrees_of_freedom`, which would bias phi.
    min_excess = _MIN_EFFECT_SIZE * (n_observations - degrees_of_freedom)
    is_large = statistic - degrees_of_freedom > min_excess
    return bool(is_large and chdtrc(degrees_of_freedom, statistic) < _SIGNIFICANCE_LEVEL)
