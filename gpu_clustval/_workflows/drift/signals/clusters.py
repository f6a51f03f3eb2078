"""Signals from the clusters: their Davies-Bouldin index, their shares and their centroids."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpu_clustval._engine import compute_squared_norms
from gpu_clustval._workflows.drift.alerts import (
    CRITICAL,
    MAX_LISTED,
    WARNING,
    Alert,
    Thresholds,
    format_truncated_list,
    grade_signal,
)
from gpu_clustval._workflows.drift.profiles import Profile, find_nearest_points
from gpu_clustval._workflows.drift.signals.significance import (
    ALPHA,
    compute_g_terms,
    compute_laurent_massart_bound,
    run_two_proportion_g_test,
)

_MIN_RATIO_Z_SCORE = 2.8
# A cluster warns if its share changes by the first factor. A drop by the second is critical.
_SHARE_FACTOR, _VANISHING_FACTOR = 2, 10
_MIN_VARIANCE_ROWS = 5  # for an estimate of a cluster's variance
_MAX_MATCHING_ROUNDS = 12
_PROTECTED_ALPHA = 0.05
# With few rows per cluster, the G statistic exceeds its chi-square mean by up to this factor.
_MAX_G_INFLATION = 1.2

Pairs = tuple[np.ndarray, np.ndarray]  # cluster indices in the baseline, and in the batch


def pair_by_name(baseline: Profile, batch: Profile) -> Pairs:
    return np.intersect1d(baseline.names, batch.names, return_indices=True)[1:]


def pair_by_centroid(baseline: Profile, batch: Profile) -> Pairs:
    """Match the clusters greedily by centroid distance, in O(k) memory.

    In each round, unmatched batch clusters propose to their nearest unmatched baseline cluster,
    which accepts the nearest proposal.
    """
    matches, is_unmatched = np.full(len(batch.sizes), -1), np.ones(len(baseline.sizes), bool)
    for _ in range(_MAX_MATCHING_ROUNDS):
        old, new = np.flatnonzero(is_unmatched), np.flatnonzero(matches < 0)
        if not (len(old) and len(new)):
            break
        nearest, squares = find_nearest_points(batch.centroids[new], baseline.centroids[old])
        order = squares.argsort(kind="stable")
        matched, accepted = np.unique(nearest[order], return_index=True)
        matches[new[order[accepted]]] = old[matched]
        is_unmatched[old[matched]] = False
    new = np.flatnonzero(matches >= 0)
    return matches[new], new


@dataclass(frozen=True, eq=False)
class ClusterComparison:
    """Two profiles with effective sizes, in which cluster `old[i]` is paired with `new[i]`."""

    baseline: Profile
    batch: Profile
    old: np.ndarray
    new: np.ndarray
    baseline_score: float
    thresholds: Thresholds
    describe_displacement: Callable[[np.ndarray], str]
    overfit: float  # the relative increase in the baseline's sampling variance due to its fit
    degree: int  # 2 if the metric scales like a squared distance, and otherwise 1

    @cached_property
    def alerts(self) -> list[Alert]:
        return self._find_share_alerts() + self._find_ratio_alerts() + self._find_movement_alerts()

    @property
    def is_renamed(self) -> bool:
        """Whether most rows are in clusters that are unpaired, or paired with another name."""
        is_same = np.array(self.baseline.names)[self.old] == np.array(self.batch.names)[self.new]
        return bool(2 * self.batch.sizes[self.new] @ is_same < self.batch.sizes.sum())

    @property
    def ratio(self) -> float:
        before, after = self.baseline_score, self.batch.davies_bouldin
        if after == before:
            return 1.0
        return after / before if before else after * math.inf

    @property
    def share_change(self) -> float:
        """The total variation distance between the shares, corrected for sampling bias."""
        before, after = self._sizes
        if not after.any():
            return 1.0
        old, new = before / before.sum(), after / after.sum()
        errors = np.sqrt(old * (1 - old) * (1 / before.sum() + 1 / after.sum()))
        bias = errors.sum() * math.sqrt(2 / math.pi)
        return math.sqrt(max(0, np.abs(new - old).sum() ** 2 - bias**2)) / 2

    @property
    def movement(self) -> float:
        if not len(self.old):
            return math.nan
        return math.sqrt(max(0, self._weights @ (self._squares - self._null_squares)))

    def build_table(self) -> list[dict[str, Any]]:
        """Return the clusters that changed significantly, by effect size over warning threshold."""
        k, (before, after) = len(self.baseline.sizes), self._sizes
        if not after.any():
            return []
        old, new = before[:k] / before.sum(), after[:k] / after.sum()
        pairs, (movements, effects) = np.full(k, -1), np.zeros((2, k))
        pairs[self.old], movements[self.old] = np.arange(len(self.old)), self._movements
        effects[self.old] = self._has_moved * self._movements / self.thresholds.movement_warning / 2
        log_ratios = np.log2(np.maximum(new / old, 1 / _VANISHING_FACTOR))
        effects = np.maximum(effects, self._has_share_changed[:k] * np.abs(log_ratios))
        return [
            {
                "cluster": self.baseline.names[i],
                "share_before": float(old[i]),
                "share_after": float(new[i]),
                "movement": float(movements[i]),
                "direction": self._describe_direction(pairs[i]) if pairs[i] >= 0 else "",
            }
            for i in (-effects).argsort(kind="stable")[:MAX_LISTED]
            if effects[i] > min(effects.max(), 1) / 2
        ]

    @cached_property
    def _unpaired(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.batch.sizes)), self.new)

    @cached_property
    def _sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The sizes before and after, of the baseline's clusters and then of `_unpaired`."""
        before = np.append(self.baseline.sizes, 0 * self._unpaired)
        after = np.append(0 * self.baseline.sizes, self.batch.sizes[self._unpaired])
        after[self.old] = self.batch.sizes[self.new]
        return before, after

    @property
    def _contingency(self) -> tuple[np.ndarray, float, np.ndarray, float]:
        before, after = self._sizes[0] / (1 + self.overfit), self._sizes[1]
        return before, before.sum(), after, after.sum()

    @cached_property
    def _has_share_changed(self) -> np.ndarray:
        return run_two_proportion_g_test(*self._contingency)

    @property
    def _concentrations(self) -> np.ndarray:
        assert self.baseline.concentrations is not None
        return self.baseline.concentrations[self.old]

    @property
    def _sampling_variances(self) -> np.ndarray:
        """The variance of the difference of each pair's means, for rows of unit variance."""
        return (1 + self.overfit) / self.baseline.sizes[self.old] + 1 / self.batch.sizes[self.new]

    @cached_property
    def _squared_units(self) -> np.ndarray:
        """The square of each pair's unit of movement."""
        variances, spacings = self.baseline.variances, self.baseline.squared_spacings
        # Concentric clusters have no spacing, and a cluster of equal rows has no radius.
        units = np.where(spacings > 1e-4 * variances, np.minimum(variances, spacings), variances)
        fallbacks = np.where((spacings > 0) & (spacings < np.inf), spacings, 1)
        return np.where(units > 0, units, fallbacks)[self.old]

    @cached_property
    def _displacements(self) -> np.ndarray:
        return self.batch.centroids[self.new] - self.baseline.centroids[self.old]

    @cached_property
    def _squares(self) -> np.ndarray:
        return compute_squared_norms(self._displacements) / self._squared_units

    @cached_property
    def _null_squares(self) -> np.ndarray:
        """The expectation of `_squares` without drift."""
        baseline, sizes = self.baseline, self.batch.sizes[self.new]
        variances = np.maximum(baseline.variances[self.old], self.batch.variances[self.new])
        # One ordinary row among n near-duplicates moves their mean by 1 / n of the pooled radius,
        # and the variance of a few rows does not reveal that.
        floors = baseline.pooled_variance / sizes**2 * (sizes < _MIN_VARIANCE_ROWS)
        return np.maximum(variances * self._sampling_variances, floors) / self._squared_units

    @cached_property
    def _weights(self) -> np.ndarray:
        """Each pair's fraction of the batch, or 0 if its baseline variance is unreliable."""
        sizes = self.batch.sizes[self.new]
        return sizes / sizes.sum() * (self.baseline.sizes[self.old] >= _MIN_VARIANCE_ROWS)

    @property
    def _movements(self) -> np.ndarray:
        return np.sqrt(np.maximum(self._squares - self._null_squares, 0))

    @cached_property
    def _has_overall_movement(self) -> bool:
        if not self.movement >= self.thresholds.movement_warning:
            return False
        expectations = self._weights * self._null_squares
        bound = compute_laurent_massart_bound(expectations, self._concentrations)
        return bool(self._weights @ self._squares > bound)

    @cached_property
    def _has_moved(self) -> np.ndarray:
        """Whether each pair moved: protected by the overall test, or else by Bonferroni's rule."""
        alpha = _PROTECTED_ALPHA if self._has_overall_movement else ALPHA / max(len(self.old), 1)
        columns = self._null_squares[:, None], self._concentrations[:, None]
        bounds = compute_laurent_massart_bound(*columns, alpha)
        return (self._weights > 0) & (self._squares > bounds)

    def _describe_direction(self, pair: int) -> str:
        displacement = self._displacements[pair]
        return self.describe_displacement(displacement) if self._has_moved[pair] else ""

    def _find_ratio_alerts(self) -> list[Alert]:
        """Apply a one-sided z-test to the bias-corrected ratio, with a delta-method error."""
        ratio, thresholds, baseline = self.ratio, self.thresholds, self.baseline
        if not (ratio > 1 and ratio >= thresholds.warning and len(self.old)):
            return []
        overlaps = (baseline.variances / np.maximum(baseline.squared_spacings, 1e-300))[self.old]
        overlaps = np.clip(overlaps, 1e-12, 1e12)
        variances = 2 * self._sampling_variances * self._concentrations * (overlaps + 0.15)
        error = math.sqrt(2 * overlaps @ variances) / np.sqrt(overlaps).sum()
        # The sampling variance of a fitted centroid is 2 / n. It lowers the squared scatter and
        # raises the squared spacing, so a small baseline underestimates the index.
        excess = np.maximum(2 / baseline.sizes[self.old] - 1 / self.batch.sizes[self.new], 0)
        bias = np.sqrt((1 + excess) / (1 - np.minimum(2 * excess * overlaps, 0.5))).mean()
        if 1 - bias**self.degree / ratio <= _MIN_RATIO_Z_SCORE * error:
            return []
        scores = f"{self.batch.davies_bouldin:.4g} against {self.baseline_score:.4g}"
        reason = f"Davies-Bouldin is {ratio:.2f} times the baseline's ({scores})."
        return grade_signal("ratio", ratio, thresholds.warning, thresholds.critical, reason)

    def _find_share_alerts(self) -> list[Alert]:
        (before, after), alerts = self._sizes, []
        if not after.any():
            return []
        old, new = before / before.sum(), after / after.sum()
        names = self.baseline.names + [self.batch.names[i] for i in self._unpaired]
        ranking = (-np.abs(new - old)).argsort(kind="stable")
        ranking = ranking[self._has_share_changed[ranking]]

        def list_clusters(indices: np.ndarray) -> str:
            items = [f"{names[i]} ({old[i]:.1%} to {new[i]:.1%})" for i in indices[:MAX_LISTED]]
            return f": {format_truncated_list(items, len(indices))}." if items else "."

        g_statistic = compute_g_terms(*self._contingency).sum() / _MAX_G_INFLATION
        if g_statistic > compute_laurent_massart_bound(np.ones(len(before)), 1):
            change = self.share_change
            levels = self.thresholds.share_warning, self.thresholds.share_critical
            reason = f"The cluster shares changed by {change:.1%}{list_clusters(ranking)}"
            alerts += grade_signal("shares", change, *levels, reason)
        has_vanished, has_halved = new * _VANISHING_FACTOR <= old, new * _SHARE_FACTOR <= old
        has_doubled = (new >= _SHARE_FACTOR * old) & (before > 0)
        for signal, level, mask, text in (
            ("vanished", CRITICAL, has_vanished, "Clusters nearly or entirely vanished"),
            ("halved", WARNING, has_halved & ~has_vanished, "Cluster shares at least halved"),
            ("doubled", WARNING, has_doubled, "Cluster shares at least doubled"),
            ("new", WARNING, before == 0, "New clusters appeared"),
        ):
            if len(indices := ranking[mask[ranking]]):
                alerts.append(Alert(signal, level, text + list_clusters(indices)))
        return alerts

    def _find_movement_alerts(self) -> list[Alert]:
        if not len(self.old):
            return []
        levels = self.thresholds.movement_warning, self.thresholds.movement_critical
        movements = self._movements * self._has_moved
        ranking = (-movements).argsort(kind="stable")

        def list_clusters(threshold: float) -> str:
            pairs, items = ranking[movements[ranking] >= threshold], []
            for pair in pairs[:MAX_LISTED]:
                direction = self._describe_direction(pair)
                item = f"{self.baseline.names[self.old[pair]]} by {movements[pair]:.2f}"
                items.append(f"{item} ({direction})" if direction else item)
            return f": cluster {format_truncated_list(items, len(pairs))}." if items else "."

        if self._has_overall_movement:
            reason = f"The centroids moved by {self.movement:.2f} of their radius or spacing"
            reason += list_clusters(levels[0])
            return grade_signal("movement", self.movement, *levels, reason)
        reason = (
            f"Centroids moved, relative to their radius or spacing{list_clusters(2 * levels[0])}"
        )
        return grade_signal("moved", float(movements.max()) / 2, *levels, reason)
