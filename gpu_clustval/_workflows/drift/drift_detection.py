"""Comparing one batch with a baseline: computing every signal, and collecting the alerts."""

import math
import uuid
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from operator import add

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Dataset
from gpu_clustval._inputs.metrics import SQUARED_EUCLIDEAN
from gpu_clustval._workflows.drift.alerts import (
    MAX_LISTED,
    STATUSES,
    Alert,
    Thresholds,
    grade_signal,
)
from gpu_clustval._workflows.drift.baseline import Baseline, RowSample
from gpu_clustval._workflows.drift.profiles import CentroidSearch, Profile, compute_profile
from gpu_clustval._workflows.drift.results import DriftCheck
from gpu_clustval._workflows.drift.signals import clusters, duplicates
from gpu_clustval._workflows.drift.signals.clusters import ClusterComparison
from gpu_clustval._workflows.drift.signals.distances import DistanceComparison
from gpu_clustval._workflows.drift.signals.features import FeatureComparison
from gpu_clustval._workflows.drift.signals.segments import find_segment
from gpu_clustval._workflows.drift.signals.significance import run_two_proportion_g_test

# Labels follow k-means' rule if this fraction of rows is nearest their own centroid. In a small
# batch any labels pass that, so the second fraction must also pass under leave-one-out.
_MIN_AGREEMENT, _MIN_LEFT_OUT_AGREEMENT = 0.97, 0.85
_MAX_REFIT_INERTIA_RATIO = 1.1
_MAX_SAMPLE_ROWS = 3000
_REFIT_NOTE = (
    "The labels partition the rows differently from the baseline's, as a refit does. The shares "
    "and movements are those of the rows assigned to the baseline's centroids."
)


@dataclass(frozen=True, eq=False)
class DriftDetector:
    """Each comparison is computed on first use, since a batch without drift needs few of them."""

    baseline: Baseline
    raw: Dataset
    data: Dataset  # the preprocessed rows, with any labels
    has_labels: bool
    thresholds: Thresholds
    baseline_score: float | None
    row_indices: np.ndarray | None  # in the caller's batch, if `raw` is a sample of it

    def run_check(self) -> DriftCheck:
        batch, alerts = self._labeled if self.has_labels else self._assigned
        comparison = reported = self._by_labels if self.has_labels else self._by_centroids
        cluster_alerts, notes = comparison.alerts, list(self.baseline.notes)
        if self.has_labels and cluster_alerts and self._is_refit:
            reported, cluster_alerts = self._by_centroids, self._find_refit_alerts()
            notes += [] if self._is_predicted else [_REFIT_NOTE]
        before = self.baseline.labeled if self.has_labels else self.baseline.assigned
        noise_counts = before.n_noise, before.n_rows, batch.n_noise, batch.n_rows
        alerts = alerts + self._find_increase("noise", *noise_counts, self._batch_design_effect)
        counted = self.baseline.distances or self.baseline.assigned
        zero_counts = counted.n_zero or 0, counted.n_rows, self._sample.n_zero, self._sample_size
        alerts += self._find_increase("zero vectors", *zero_counts, self._sample_design_effect)
        alerts += cluster_alerts + self._find_feature_alerts()
        outlier_alerts, examples = self._find_outlier_alerts()
        features, distances = self._features, self._distances
        segment_share = len(self._segment) / self._sample_size
        far_share = distances.far_share if distances else math.nan
        # A minority of outliers can cause the other alerts, whereas a majority is their effect.
        is_majority = segment_share > 0.5 or far_share > 0.5
        alerts.sort(key=lambda alert: -alert.level)
        alerts = alerts + outlier_alerts if is_majority else outlier_alerts + alerts
        alerts.sort(key=lambda alert: alert.signal != "zero vectors")
        feature_table = tuple(features.table if alerts and features else ())
        if feature_table and self._sample.is_normalized:
            notes.append("The feature means are those of the normalized rows.")
        if alerts and self._sample_size < batch.n_rows:
            notes.append(
                "far_share, segment_share and the features' changes are estimated from a random "
                f"sample of {self._sample_size:,} rows."
            )
        return DriftCheck(
            status=STATUSES[max((alert.level for alert in alerts), default=0)],
            reasons=tuple(alert.reason for alert in alerts),
            davies_bouldin=batch.davies_bouldin,
            ratio=comparison.ratio,
            share_change=reported.share_change,
            movement=reported.movement,
            noise_change=batch.n_noise / batch.n_rows - before.n_noise / before.n_rows,
            n_rows=batch.n_rows,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            backend=self.data.device.name,
            id=uuid.uuid4().hex,
            far_share=far_share,
            feature_change=features.max_change if features else math.nan,
            far_examples=tuple(examples),
            clusters=tuple(reported.build_table() if alerts else ()),
            features=feature_table,
            notes=tuple(notes),
            segment_share=segment_share,
        )

    @cached_property
    def _sample(self) -> RowSample:
        return RowSample(self.raw, self.baseline.preprocessing, _MAX_SAMPLE_ROWS)

    @property
    def _sample_size(self) -> int:
        return len(self._sample.indices)

    @cached_property
    def _sample_design_effect(self) -> float:
        if (counts := self.baseline.duplicate_counts) is None:
            return 1
        rng = self.raw.create_rng("design effect")
        return duplicates.estimate_design_effect(self._sample.group_ids, counts, rng)

    @property
    def _batch_design_effect(self) -> float:
        sizes = self._sample_size, self.data.n_rows
        return duplicates.extrapolate_design_effect(self._sample_design_effect, *sizes)

    def _find_increase(
        self, name: str, before: float, n_before: float, after: int, n_after: int, effect: float
    ) -> list[Alert]:
        """Return any alert for an increase in the fraction of noise or of zero vectors."""
        if not run_two_proportion_g_test(before, n_before, after, n_after, effect):
            return []
        old, new = before / n_before, after / n_after
        levels = self.thresholds.noise_warning, self.thresholds.noise_critical
        reason = f"The share of {name} rose from {old:.1%} to {new:.1%}."
        return grade_signal(name, new - old, *levels, reason)

    @cached_property
    def _search(self) -> CentroidSearch:
        baseline = self.baseline
        return CentroidSearch(baseline.labeled, baseline.get_space(self.data), self.data.metric)

    @cached_property
    def _labeled(self) -> tuple[Profile, list[Alert]]:
        return compute_profile(self.data, self.baseline.get_space(self.data))

    @cached_property
    def _assigned(self) -> tuple[Profile, list[Alert]]:
        codes, names = self._search.assign_rows(self.data), np.array(self.baseline.labeled.names)
        space = self.baseline.get_space(self.data)
        return compute_profile(self.data.with_codes(codes, names), space)

    def _compare_profiles(
        self, before: Profile, after: Profile, pairs: clusters.Pairs | None = None
    ) -> ClusterComparison:
        return ClusterComparison(
            before.with_effective_sizes(self.baseline.design_effect),
            after.with_effective_sizes(self._batch_design_effect),
            *(pairs or clusters.pair_by_name(before, after)),
            self.baseline_score or before.davies_bouldin,
            self.thresholds,
            partial(_describe_displacement, self.baseline, self._features),
            self.baseline.overfit,
            self.data.metric.degree or 1,
        )

    @cached_property
    def _by_centroids(self) -> ClusterComparison:
        """The comparison that ignores the labels: both sides are assigned to the same centroids."""
        return self._compare_profiles(self.baseline.assigned, self._assigned[0])

    @cached_property
    def _by_labels(self) -> ClusterComparison:
        """Clusters are paired by name, unless pairing by centroid shows that they were renamed."""
        before, after = self.baseline.labeled, self._labeled[0]
        comparison = self._compare_profiles(before, after)
        if len(after.sizes) and (comparison.is_renamed or comparison.alerts):
            matched = self._compare_profiles(
                before, after, clusters.pair_by_centroid(before, after)
            )
            if comparison.is_renamed or matched.is_renamed or not matched.alerts:
                comparison = matched
        # The allowance for overfitting does not apply to labels that no fit would produce.
        if comparison.overfit and not comparison.alerts:
            strict = replace(comparison, overfit=0)
            if strict.alerts and self._inertia_ratio > _MAX_REFIT_INERTIA_RATIO:
                return strict
        return comparison

    @cached_property
    def _inertia_ratio(self) -> float:
        """The pooled variance under the labels, over that under the baseline's centroids."""
        if not len(self._labeled[0].sizes):
            return math.inf
        labeled, assigned = self._labeled[0].pooled_variance, self._assigned[0].pooled_variance
        return labeled / assigned if assigned else math.inf if labeled else 1

    @property
    def _is_predicted(self) -> bool:
        """Whether the labels are those of the baseline's nearest centroids."""
        return math.isclose(self._inertia_ratio, 1, rel_tol=1e-6)

    @cached_property
    def _follows_kmeans_rule(self) -> bool:
        if self._inertia_ratio <= 1 + 1e-6:
            return True
        if len(self._labeled[0].sizes) < 2:
            return False
        search = CentroidSearch(
            self._labeled[0], self.baseline.get_space(self.data), SQUARED_EUCLIDEAN
        )
        counts = engine.reduce_blocks(self.data, "nearest centroids", search.count_agreement, add)
        return bool((counts[1:] / counts[0] >= (_MIN_AGREEMENT, _MIN_LEFT_OUT_AGREEMENT)).all())

    @property
    def _is_refit(self) -> bool:
        is_compact = self._inertia_ratio <= _MAX_REFIT_INERTIA_RATIO
        return (self._by_labels.is_renamed and is_compact) or self._follows_kmeans_rule

    def _find_refit_alerts(self) -> list[Alert]:
        """Return the alerts of `_by_centroids`, and those of the labels that no refit explains.

        A reason states its partition if its figure is not the one that `DriftCheck` reports.
        """
        comparison, signals = self._by_labels, set()
        if not self._follows_kmeans_rule:
            signals.add("ratio")
        expected_counts = len(self.baseline.labeled.sizes), len(self._assigned[0].sizes)
        if not comparison.is_renamed and len(comparison.batch.sizes) not in expected_counts:
            signals |= {"vanished", "new"}
        if not (comparison.is_renamed or self._is_predicted):
            signals.add("moved")  # a refit would also have moved the other clusters
        signals -= {alert.signal for alert in self._by_centroids.alerts}
        return [
            alert._replace(reason=f"By nearest baseline centroid: {alert.reason}")
            if alert.signal == "ratio"
            else alert
            for alert in self._by_centroids.alerts
        ] + [
            alert._replace(reason=f"By the batch's labels: {alert.reason}")
            for alert in comparison.alerts
            if alert.signal in signals
        ]

    @cached_property
    def _sample_nearest(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sampled row's nearest centroid, and the distance to it."""
        codes, distances = self._search.find_nearest(self.data.device, self._sample.preprocessed)
        return engine.to_host(codes), engine.to_host(distances)

    @cached_property
    def _distances(self) -> DistanceComparison | None:
        if (profile := self.baseline.distances) is None:
            return None
        codes, distances = self._sample_nearest
        relative = distances / profile.radii[codes]
        return DistanceComparison(profile, relative, self.thresholds, self._sample_design_effect)

    @cached_property
    def _features(self) -> FeatureComparison | None:
        if (profile := self.baseline.features) is None:
            return None
        sample, effect = self._sample, self._sample_design_effect
        rows, names = sample.compute_features(), self.baseline.listed_names
        return FeatureComparison(profile, rows, names, effect, sample.compute_feature_means)

    def _find_feature_alerts(self) -> list[Alert]:
        # A change of shares below its own threshold must not alert through the feature means.
        shift = self.baseline.compute_shift_from_shares(self.thresholds.share_warning)
        min_shift = max(self.thresholds.movement_warning / 4, shift)
        return self._features.find_alerts(self.thresholds, min_shift) if self._features else []

    @cached_property
    def _segment(self) -> np.ndarray:
        """The sample indices of a new segment's rows, if there is one."""
        features, precision = self._features, self.baseline.precision
        if features is None or precision is None:
            return np.zeros(0, int)
        group_ids, rng = self._sample.group_ids, self.raw.create_rng("segment")
        independent = duplicates.select_independent_rows(group_ids, self._sample_design_effect)
        indices = independent[find_segment(features.z_scores[independent], precision, rng)]
        copies = np.flatnonzero(np.isin(group_ids, group_ids[indices]))
        indices = np.append(indices, np.setdiff1d(copies, indices))
        return indices[:0] if len(indices) and self._is_existing_cluster(indices) else indices

    def _is_existing_cluster(self, indices: np.ndarray) -> bool:
        """Return whether the sample `indices` are a baseline cluster that moved or grew."""
        codes, profile = self._sample_nearest[0], self.baseline.labeled
        code = np.bincount(codes[indices]).argmax()
        n_expected = len(codes) * profile.sizes[code] / profile.n_rows
        n_missing = n_expected - np.count_nonzero(np.delete(codes, indices) == code)
        if n_missing > max(n_expected, len(indices)) / 2:
            return True
        members = indices[codes[indices] == code]
        space = self.baseline.get_space(self.data)
        mean = engine.to_coordinates(self._sample.preprocessed[members], space).mean(axis=0)
        squared_distance = np.square(mean - profile.centroids[code]).sum()
        sampling = self._sample_design_effect / len(members) + 1 / profile.sizes[code]
        is_centered = squared_distance <= 2 * profile.variances[code] * sampling
        return bool(len(members) > len(indices) / 2 and is_centered)

    def _find_outlier_alerts(self) -> tuple[list[Alert], list[int]]:
        """Return the alerts for a new segment and for far rows, and example rows of the first."""
        features, distances, indices = self._features, self._distances, self._segment
        fraction = len(indices) / self._sample_size
        subject = "The batch shifted" if fraction > 0.5 else "A new segment appeared"
        reason = (
            f"{subject}: {fraction:.1%} of the rows lie in one direction in which the "
            "baseline had few."
        )
        levels = self.thresholds.far_warning, self.thresholds.far_critical
        alerts = grade_signal("segment", fraction, *levels, reason)
        alerts += distances.find_alerts() if distances else []
        if distances is None or not alerts or alerts[0].signal == "growth":
            return alerts, []
        if alerts[0].signal == "far":
            indices = distances.find_far_rows()
            indices = features.sort_by_typicality(indices) if features else indices
        positions = self._sample.indices[indices[: 2 * MAX_LISTED]]
        examples = (positions if self.row_indices is None else self.row_indices[positions]).tolist()
        reason = alerts[0].reason
        if features and (description := features.describe_rows(indices)):
            reason += f" They have {description}."
        reason += f" Examples: rows {', '.join(map(str, examples[:MAX_LISTED]))}."
        return [alerts[0]._replace(reason=reason), *alerts[1:]], examples


def _describe_displacement(
    baseline: Baseline, features: FeatureComparison | None, displacement: np.ndarray
) -> str:
    """Name the feature with the largest component of a centroid's displacement.

    A method would be a reference cycle, which keeps each checked batch in memory.
    """
    names, components = baseline.listed_names, baseline.preprocessing.components
    if baseline.coordinates == "spherical":
        return f"{math.degrees(np.linalg.norm(displacement)):.3g} degrees"
    if components is not None:  # the inverse projection also moves unchanged features
        has_changed = features.significant_changes > 0 if features else False
        displacement = components @ displacement * has_changed
    feature = int(np.abs(displacement).argmax())
    if not (names and displacement[feature]):
        return ""
    return f"{names[feature]} {'up' if displacement[feature] > 0 else 'down'}"
