"""Signals from the distances of sampled rows to their nearest baseline centroids."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_clustval._workflows.drift.alerts import CRITICAL, WARNING, Alert, Thresholds
from gpu_clustval._workflows.drift.signals.significance import run_two_proportion_g_test

FAR_QUANTILE = 0.99
# The file format has these quantiles. The first two are tested: in a small batch, only rows
# beyond the baseline's maximum can be significant.
_QUANTILES = (1, FAR_QUANTILE, 0.95, 0.9)
# In many dimensions, a slight growth of all distances moves this fraction of rows past the limit.
_MIN_GROWTH_FRACTION = 0.25
# A cluster gets its own radius if its mean distance exceeds this multiple of the overall median.
_MAX_RADIUS_RATIO = 1.5
_PRIOR_ROWS = 10  # at the median distance, added to each cluster's mean


def fit_radii(
    codes: np.ndarray, distances: np.ndarray, n_clusters: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's unit of distance, and each row's unit if that row is left out."""
    median = float(np.median(distances) or distances.mean() or 1)
    clipped = np.minimum(distances, np.quantile(distances, FAR_QUANTILE))
    sums = np.bincount(codes, clipped, n_clusters) + _PRIOR_ROWS * median
    counts = np.bincount(codes, None, n_clusters) + _PRIOR_ROWS
    left_out = (sums[codes] - clipped) / (counts[codes] - 1)
    return (
        np.maximum(sums / counts / _MAX_RADIUS_RATIO, median),
        np.maximum(left_out / _MAX_RADIUS_RATIO, median),
    )


@dataclass(frozen=True, eq=False)
class DistanceProfile:
    """The leave-one-out distances of a baseline sample. Counts are of effective rows."""

    n_rows: float
    n_zero: float  # zero vectors, which a failed embedding often is
    radii: np.ndarray  # each centroid's unit of distance
    median: float  # in those units, like `limits`
    limits: np.ndarray  # at `_QUANTILES`
    counts: np.ndarray  # of the rows beyond each limit

    @classmethod
    def fit(
        cls, relative: np.ndarray, radii: np.ndarray, n_zero: int, design_effect: float
    ) -> "DistanceProfile":
        limits = np.quantile(relative, _QUANTILES, method="higher") * 1.0001 + 1e-6
        counts = (relative > limits[:, None]).sum(axis=1) / design_effect
        sizes = len(relative) / design_effect, n_zero / design_effect
        return cls(*sizes, radii, float(np.median(relative)), limits, counts)


@dataclass(frozen=True, eq=False)
class DistanceComparison:
    baseline: DistanceProfile
    relative: np.ndarray  # each sampled row's distance to its nearest centroid, over that radius
    thresholds: Thresholds
    design_effect: float

    @property
    def far_share(self) -> float:
        return float(np.mean(self.relative > self.baseline.limits[1]))

    @cached_property
    def _growth(self) -> float:
        """The median distance over the baseline's, which can be 0 if rows are duplicated."""
        median = self.baseline.median
        return float(np.median(self.relative)) / median if median > 1e-6 else 1.0

    @property
    def _limit_factor(self) -> float:
        """The limits are multiplied by this, since uniform growth creates no outliers."""
        return max(1, min(self._growth, self.thresholds.warning))

    def _compute_increases(self, factor: float) -> np.ndarray:
        """Return the increases in the fraction beyond `factor * limits`; 0 if not significant."""
        baseline, n_rows = self.baseline, len(self.relative)
        counts = (self.relative > factor * baseline.limits[:, None]).sum(axis=1)
        # Each limit is itself one of the baseline's rows.
        is_significant = run_two_proportion_g_test(
            baseline.counts + 1, baseline.n_rows, counts, n_rows, self.design_effect
        )
        return (is_significant * (counts / n_rows - baseline.counts / baseline.n_rows))[:2]

    def find_far_rows(self) -> np.ndarray:
        """Return the indices of as many of the farthest rows as exceed the expected count."""
        excess = self._compute_increases(self._limit_factor).max()
        return (-self.relative).argsort(kind="stable")[: int(np.ceil(excess * len(self.relative)))]

    def find_alerts(self) -> list[Alert]:
        thresholds, increases = self.thresholds, self._compute_increases(self._limit_factor)
        reason = (
            f"{self.far_share:.1%} of the rows are far from every cluster, against "
            f"{self.baseline.counts[1] / self.baseline.n_rows:.1%} of the baseline's."
        )
        if increases.max() >= thresholds.far_warning:
            # `_limit_factor` grows with the far rows, so the level uses its upper bound.
            increase = self._compute_increases(max(1, thresholds.warning)).max()
            level = CRITICAL if increase >= thresholds.far_critical else WARNING
            return [Alert("far", level, reason)]
        if self._compute_increases(1)[1] - increases[1] < _MIN_GROWTH_FRACTION:
            return []
        growth = f"The median distance to a centroid is {self._growth:.2f} times the baseline's."
        return [Alert("growth", WARNING, f"{growth} {reason}")]
