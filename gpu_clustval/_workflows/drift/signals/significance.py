"""Significance tests. Together, those of one check have a false positive rate under 1%."""

import math
from typing import Any

import numpy as np

# The level of each test that uses a tail bound. Its true level is several times lower.
ALPHA = 5e-4
_NORMAL_QUANTILE = 3.09  # at 0.999, for the one test that uses an approximate distribution


def compute_g_terms(before: Any, n_before: float, after: Any, n_after: float) -> Any:
    """Return each cell's term of the G statistic for equal proportions in two samples of counts."""
    pooled = np.maximum((before + after) / (n_before + n_after), 1e-300)
    return sum(
        2 * counts * np.log(np.where(counts > 0, counts / (n_rows * pooled), 1))
        for counts, n_rows in ((before, n_before), (after, n_after))
    )


def run_two_proportion_g_test(
    before: Any, n_before: float, after: Any, n_after: float, design_effect: float = 1
) -> Any:
    """Return which proportions differ, by Chernoff's bound with Bonferroni's correction."""
    after, n_after = after / design_effect, n_after / design_effect
    statistics = compute_g_terms(before, n_before, after, n_after)
    statistics += compute_g_terms(n_before - before, n_before, n_after - after, n_after)
    return statistics > 2 * math.log(np.size(before) / ALPHA)


def compute_laurent_massart_bound(
    expectations: np.ndarray, concentrations: Any, alpha: float = ALPHA
) -> np.ndarray:
    """Return a bound that a sum of normal vectors' squared norms exceeds with probability `alpha`.

    The sum is over the last axis of their `expectations` (Laurent and Massart, 2000).
    """
    x, scales = -math.log(alpha), expectations * concentrations
    return expectations.sum(-1) + 2 * np.sqrt(x * (scales**2).sum(-1)) + 2 * x * scales.max(-1)


def compute_pearson_quantile(rows: np.ndarray) -> float:
    """Return the 0.999 quantile of the squared norm of a normal vector with the rows' covariance.

    It matches three moments to a chi-square distribution (Pearson, 1959), whose quantile is the
    cube-root approximation (Wilson and Hilferty, 1931).
    """
    gram = (rows.T @ rows if rows.shape[1] < len(rows) else rows @ rows.T) / len(rows)
    first, second, third = gram.trace(), (gram * gram).sum(), (gram @ gram * gram).sum()
    if not first:
        return math.inf
    degrees_of_freedom = second**3 / third**2
    variance = 2 / (9 * degrees_of_freedom)
    ratio = (1 - variance + _NORMAL_QUANTILE * math.sqrt(variance)) ** 3
    return float(first + third / second * degrees_of_freedom * (ratio - 1))


def run_e_value_test(values: np.ndarray, bet: float) -> bool:
    """Return whether the mean of the non-negative `values` exceeds 1, for any distribution.

    Otherwise the product of 1 + bet (value - 1) has a mean of at most 1, and Markov's inequality
    bounds it (Waudby-Smith and Ramdas, 2024).
    """
    return bool(np.log1p(bet * (values - 1)).sum() > -math.log(ALPHA))
