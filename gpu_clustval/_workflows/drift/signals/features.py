"""Signals from each feature's distribution. They use quantiles, so units do not matter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpu_clustval._workflows.drift.alerts import (
    MAX_LISTED,
    Alert,
    Thresholds,
    format_truncated_list,
    grade_signal,
)
from gpu_clustval._workflows.drift.signals.significance import (
    compute_pearson_quantile,
    run_two_proportion_g_test,
)

# Rows are counted below the first three of these quantiles, and above the last three.
_QUANTILES = (0.05, 0.25, 0.5, 0.5, 0.75, 0.95)
_MAX_COVARIANCE_ROWS = 2000
_MIN_LISTED_CHANGE = 0.1  # unless it is at least half of the largest change


@dataclass(frozen=True, eq=False)
class FeatureProfile:
    """Each feature's distribution in a baseline sample. Counts are of effective rows."""

    n_rows: float
    means: np.ndarray  # of all rows
    edges: np.ndarray  # (n_quantiles, n_features)
    counts: np.ndarray  # of the rows beyond each edge
    # Values are winsorized at the outer edges, so their means are nearly normal for any tails.
    clipped_means: np.ndarray
    clipped_deviations: np.ndarray  # infinite for a constant feature, which standardizes to 0
    shift_limit: float  # `compute_pearson_quantile` of the standardized rows

    @classmethod
    def fit(cls, rows: np.ndarray, means: np.ndarray, design_effect: float) -> "FeatureProfile":
        columns = np.array(rows.T, order="C")
        columns.sort(axis=1)
        ranks = (np.array(_QUANTILES) * (len(rows) - 1)).round().astype(int)
        edges = columns[:, ranks].T.astype(np.float64)
        del columns
        is_constant = edges[0] == edges[-1]
        # A margin keeps tied values inside their edge if a later file rounds them differently.
        rounding = 2e-7 * np.abs(edges) * (is_constant | (rows.dtype == np.float32))
        edges += (1e-3 * (edges[-1] - edges[0]) + rounding) * np.repeat([-1, 1], 3)[:, None]
        ranges = np.where(edges[-1] > edges[0], edges[-1] - edges[0], 1)
        clipped = rows.clip(edges[0], edges[-1])
        clipped -= edges[0]
        clipped /= ranges
        centers = clipped.mean(axis=0)
        clipped -= centers
        deviations = np.sqrt(np.einsum("ij,ij->j", clipped, clipped) / len(rows))
        deviations[is_constant] = np.inf
        subsample = clipped[:: 1 + len(rows) // _MAX_COVARIANCE_ROWS]
        return cls(
            n_rows=len(rows) / design_effect,
            means=means,
            edges=edges,
            counts=_count_beyond_edges(rows, edges) / design_effect,
            clipped_means=edges[0] + centers * ranges,
            clipped_deviations=deviations * ranges,
            shift_limit=min(compute_pearson_quantile(subsample / deviations), 1e300),
        )

    def standardize_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the float32 z-scores of the winsorized `rows`."""
        low, high = self.edges[[0, -1]].astype(rows.dtype)
        scores = rows.clip(low, high)
        scores -= low  # first, since a large mean would be rounded in `rows.dtype`
        scores -= (self.clipped_means - low).astype(rows.dtype)
        scores /= np.maximum(self.clipped_deviations.astype(rows.dtype), np.finfo(rows.dtype).tiny)
        return scores.astype(np.float32, copy=False)


def _count_beyond_edges(rows: np.ndarray, edges: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        edges = edges.astype(rows.dtype)
    masks = (rows < edge if i < 3 else rows > edge for i, edge in enumerate(edges))
    # A sample has under 2**16 rows, and NumPy sums uint16 three times as fast as int64.
    return np.array([mask.view(np.uint8).sum(axis=0, dtype=np.uint16) for mask in masks], np.int64)


@dataclass(frozen=True, eq=False)
class FeatureComparison:
    baseline: FeatureProfile
    rows: np.ndarray  # the batch's sample
    names: Sequence[str]  # empty for the dimensions of an embedding, which are never listed
    design_effect: float
    compute_means: Callable[[], np.ndarray]  # of the whole batch

    @cached_property
    def z_scores(self) -> np.ndarray:
        return self.baseline.standardize_rows(self.rows)

    @cached_property
    def _counts(self) -> np.ndarray:
        return _count_beyond_edges(self.rows, self.baseline.edges)

    @cached_property
    def _increases(self) -> np.ndarray:
        """The increase in the fraction of rows beyond each edge."""
        return self._counts / len(self.rows) - self.baseline.counts / self.baseline.n_rows

    @property
    def max_change(self) -> float:
        return float(np.abs(self._increases).max())

    @cached_property
    def significant_changes(self) -> np.ndarray:
        """The largest fraction of rows that crossed an edge of each feature, if significant."""
        baseline, n_rows = self.baseline, len(self.rows)
        is_significant = run_two_proportion_g_test(
            baseline.counts, baseline.n_rows, self._counts, n_rows, self.design_effect
        )
        return np.abs(self._increases).max(axis=0) * is_significant.any(axis=0)

    @cached_property
    def table(self) -> list[dict[str, Any]]:
        """The features with the largest significant changes."""
        changes = self.significant_changes
        ranking = (-changes).argsort(kind="stable")[: MAX_LISTED if self.names else 0]
        ranking = ranking[changes[ranking] > min(changes.max() / 2, _MIN_LISTED_CHANGE)]
        means = self.compute_means() if len(ranking) else self.baseline.means
        return [
            {
                "feature": self.names[feature],
                "direction": self._describe_direction(feature),
                "mean_before": float(self.baseline.means[feature]),
                "mean_after": float(means[feature]),
                "change": float(changes[feature]),
            }
            for feature in ranking
        ]

    def _describe_direction(self, feature: int) -> str:
        increases = self._increases[:, feature]
        lower_tail, upper_tail = increases[:2].sum(), increases[4:].sum()
        if abs(lower_tail + upper_tail) > 2 * abs(upper_tail - lower_tail):
            return "wider" if lower_tail + upper_tail > 0 else "narrower"
        return "up" if increases[3:].sum() > increases[:3].sum() else "down"

    def find_alerts(self, thresholds: Thresholds, min_shift: float) -> list[Alert]:
        """`min_shift` is the warning threshold for the root-mean-square z-score of the means."""
        baseline, levels = self.baseline, (thresholds.feature_warning, thresholds.feature_critical)
        if self.max_change >= levels[0] and (self.significant_changes >= levels[0]).any():
            change = self.significant_changes.max()
            count = int(np.count_nonzero(self.significant_changes >= levels[0]))
            template = "{feature} {direction} (mean {mean_before:.4g} to {mean_after:.4g})"
            items = [template.format_map(row) for row in self.table[:count]]
            reason = f"Features changed: {format_truncated_list(items, count)}."
            if not items:
                reason = (
                    f"The distribution changed in {count:,} of {self.rows.shape[1]:,} features."
                )
            return grade_signal("features", change, *levels, reason)
        means = self.z_scores.mean(axis=0).astype(np.float64)
        variance = 1 / baseline.n_rows + self.design_effect / len(self.rows)
        if means @ means <= baseline.shift_limit * variance:
            return []
        shift = math.sqrt(means @ means / np.isfinite(baseline.clipped_deviations).sum() - variance)
        reason = f"The winsorized feature means shifted by {shift:.2f} standard deviations (rms)."
        return grade_signal("features", shift, min_shift, math.inf, reason)

    def sort_by_typicality(self, indices: np.ndarray) -> np.ndarray:
        """Sort rows by their projection on their own mean, so that unrelated outliers come last."""
        scores = self.z_scores[indices]
        return indices[(-scores @ scores.mean(axis=0)).argsort(kind="stable")]

    def describe_rows(self, indices: np.ndarray) -> str:
        """Name up to two features whose median in these rows is beyond the outer edges."""
        if not self.names:
            return ""
        medians, (low, high) = np.median(self.rows[indices], axis=0), self.baseline.edges[[0, -1]]
        with np.errstate(all="ignore"):
            excess = np.nan_to_num((medians - medians.clip(low, high)) / (high - low))
        sizes = np.abs(excess)
        return ", ".join(
            f"{self.names[feature]} {'high' if excess[feature] > 0 else 'low'}"
            for feature in (-sizes).argsort(kind="stable")[:2]
            if sizes[feature] > sizes.max() / 3
        )
