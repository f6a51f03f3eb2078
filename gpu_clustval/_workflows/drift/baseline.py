"""The statistics that a monitor keeps of its baseline, and their estimation."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Array, Dataset, PerRow, Preprocessing, RowBlock
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._inputs.metrics import EUCLIDEAN, SQUARED_EUCLIDEAN, Metric
from gpu_clustval._workflows.drift.novelty import NoveltyModel
from gpu_clustval._workflows.drift.profiles import CentroidSearch, Profile, compute_baseline_profile
from gpu_clustval._workflows.drift.signals import duplicates, segments
from gpu_clustval._workflows.drift.signals.distances import DistanceProfile, fit_radii
from gpu_clustval._workflows.drift.signals.features import FeatureProfile
from gpu_clustval._workflows.selection.model import MIN_CENTROID_ACCURACY

_MAX_BASELINE_SAMPLE_ROWS = 20_000
_MAX_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 1 << 23, 64
_BYTES_PER_SAMPLE_VALUE = 32  # including working copies
# Wider rows are term or gene counts, whose quantiles are nearly all zero.
_MAX_PROFILED_FEATURES = 8192
# `overfit` rises from 0 to 1 as the fraction of rows nearest their own centroid spans this range,
# and as the fraction that loses this property under leave-one-out reaches `_FULL_OVERFIT`.
_FITTED_AGREEMENT_RANGE, _FULL_OVERFIT = (0.96, 0.99), 0.02


@dataclass(frozen=True, eq=False)
class Baseline:
    """Older files lack fields that have defaults, which disables the signals that use them."""

    preprocessing: Preprocessing
    coordinates: str  # of the profiles: "stored" (raw), "normalised" or "spherical"
    labeled: Profile
    assigned: Profile  # by nearest centroid, for comparison with unlabeled batches
    labels: np.ndarray  # in the caller's type; the profiles have them as text
    distances: DistanceProfile | None = None
    features: FeatureProfile | None = None
    novelty: NoveltyModel | None = None
    precision: np.ndarray | None = None  # the inverse covariance of the standardized features
    overfit: float = 0.0  # see `ClusterComparison`
    notes: Sequence[str] = ()
    predicts_as_k_means: bool = False  # whether k-means' rule fits the labels, and not the metric
    centroid_accuracy: float = 1.0  # the fraction of sampled labels that `predict` reproduces
    duplicate_counts: np.ndarray | None = None  # of each distinct, independently drawn sample row
    design_effect: float = 1.0

    @cached_property
    def listed_names(self) -> Sequence[str]:
        """The feature names for alerts: none for many features that are merely numbered."""
        n_features = self.preprocessing.n_features
        names = self.preprocessing.feature_names or [f"feature {i}" for i in range(n_features)]
        prefix = re.sub(r"\d+$", "", names[0])
        numbers = [name.removeprefix(prefix).lstrip("0") or "0" for name in names]
        is_numbered = any(numbers == list(map(str, range(i, i + n_features))) for i in (0, 1))
        return () if is_numbered and n_features >= segments.MIN_FEATURES else names

    def get_space(self, data: Dataset) -> Metric:
        """Return the metric whose coordinates the profiles have."""
        return EUCLIDEAN if self.coordinates == "stored" else data.metric

    def predict_codes(self, data: Dataset) -> PerRow:
        if self.centroid_accuracy < MIN_CENTROID_ACCURACY:
            raise ValueError(
                "This monitor cannot label new rows: the nearest centroid gives only "
                f"{self.centroid_accuracy:.0%} of the baseline's labels. Use the clusterer's own "
                "predict, or train a classifier on X and labels. Drift checks are not affected."
            )
        metric = SQUARED_EUCLIDEAN if self.predicts_as_k_means else data.metric
        search = CentroidSearch(self.labeled, self.get_space(data), metric)
        return search.assign_rows(data, check=True)

    def score_novelty(self, data: Dataset) -> PerRow:
        if self.novelty is None:
            raise ValueError(
                "This monitor was saved by an earlier release, without the statistics for novelty "
                "scores: make a new baseline. Drift checks and plain predictions still work."
            )
        data.check_rows()
        return self.novelty.score_rows(data, self.labeled)

    def compute_shift_from_shares(self, share_change: float) -> float:
        """Return the rms z-score by which a change of cluster shares moves the feature means."""
        profile = self.assigned
        between = profile.shares @ engine.compute_squared_norms(profile.centered_centroids)
        explained = between / (between + profile.pooled_variance or 1)
        return 2 * share_change * math.sqrt(explained / max(len(profile.sizes) - 1, 1))


class RowSample:
    """A simple random sample of raw rows on the host, with the columns in the baseline's order."""

    def __init__(self, raw: Dataset, preprocessing: Preprocessing, max_rows: int) -> None:
        # The size is independent of the memory budget, which would otherwise change the result.
        size = min(max_rows, raw.n_rows)
        if raw.n_features <= _MAX_PROFILED_FEATURES or not raw.is_sparse:
            size = min(size, max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // raw.n_features))
            n_bytes = _BYTES_PER_SAMPLE_VALUE * size * raw.n_features
            raw.require_memory(n_bytes, f"a sample of {size:,} rows", on_host=True)
        sample = engine.draw_sample(raw, raw.create_rng("drift sample"), size=size)
        self._raw, self.indices = raw, sample.indices
        self._alignment = Preprocessing(preprocessing.n_features, preprocessing.feature_names)
        self.raw_rows = self._alignment.transform_array(sample.raw_rows, raw.feature_names)
        self.preprocessed: Array = preprocessing.transform_array(self.raw_rows)
        self.n_zero = int(np.count_nonzero(duplicates.flag_zero_rows(self.raw_rows)))
        self.group_ids = duplicates.group_duplicate_rows(self.raw_rows)
        self.is_normalized = raw.metric.is_angular and preprocessing.scale is None
        self._feature_space = raw.metric if self.is_normalized else EUCLIDEAN

    def compute_features(self) -> np.ndarray:
        """Return dense rows in the caller's units, normalized if an angular metric is unscaled."""
        if self.raw_rows.dtype == np.float32 and not self.is_normalized:
            return engine.to_dense(self.raw_rows)
        return engine.to_coordinates(self.raw_rows, self._feature_space)

    def compute_feature_means(self) -> np.ndarray:
        """Return the means in the units of `compute_features`, of all rows and not the sample."""
        aligned = self._raw.with_preprocessing(self._alignment)
        return engine.compute_moments(aligned, self._feature_space).means[0]


def fit_baseline(raw: Dataset, data: Dataset, preprocessing: Preprocessing) -> Baseline:
    """`raw` has the rows as given, and `data` has them preprocessed and labeled."""
    if not data.check_scorable():
        raise DegenerateClusteringError("A baseline needs at least two clusters.")
    # This raises for rows and centroids without a direction, which in a batch is an alert.
    engine.compute_centroid_separations(data, np.arange(2))
    variances, scaled_variances = engine.compute_moments(data)[1:3]
    if scaled_variances.any() and not 1e-300 < variances.max() < 1e305:
        raise ValueError(
            "The squared distances of X are outside the range of float64: pass scale='standard'."
        )
    metric, labeled = data.metric, compute_baseline_profile(data)
    sample = RowSample(raw, preprocessing, _MAX_BASELINE_SAMPLE_ROWS)
    effect = duplicates.estimate_baseline_design_effect(sample.raw_rows, sample.group_ids)
    n_copies = duplicates.extrapolate_design_effect(effect, len(sample.indices), data.n_rows)
    search = CentroidSearch(labeled, metric, metric, n_copies)
    assign = partial(_assign_left_out, search)
    assigned_codes = engine.map_blocks(data, "nearest centroids", assign, [np.int32])[0]
    assigned = compute_baseline_profile(data.with_codes(assigned_codes, np.array(labeled.names)))

    codes = data.get_codes(sample.indices)
    block = RowBlock(data.device, 0, sample.preprocessed, data.device.asarray(codes), None)
    nearest, distances, counts = search.find_nearest_left_out(block)
    distances, is_clustered = engine.to_host(distances), codes < data.n_clusters
    radii, row_radii = fit_radii(engine.to_host(nearest), distances, data.n_clusters)
    by_kmeans = by_metric = tuple(counts[1:] / counts[0]) if counts[0] else (1, 1)
    if metric.is_angular or not (metric.is_euclidean or metric.is_geographic):
        counts = CentroidSearch(labeled, metric, SQUARED_EUCLIDEAN, n_copies).count_agreement(block)
        by_kmeans = tuple(counts[1:] / max(counts[0], 1))
    predicts_as_k_means = bool(by_kmeans[0] > max(by_metric[0], _FITTED_AGREEMENT_RANGE[1]))

    # With fewer rows per feature, the covariance would be little more than a copy of them.
    if metric.is_euclidean and is_clustered.sum() >= 2 * data.n_features * effect:
        rows = engine.to_coordinates(sample.preprocessed[is_clustered], metric)
        novelty = NoveltyModel.fit(rows, codes[is_clustered], labeled, n_copies)
    else:
        calibration = (distances / row_radii)[is_clustered if is_clustered.any() else slice(None)]
        novelty = NoveltyModel.from_distances(calibration, radii)
    features = precision = None
    if preprocessing.n_features <= _MAX_PROFILED_FEATURES:
        rows = sample.compute_features()
        features = FeatureProfile.fit(rows, sample.compute_feature_means(), effect)
        precision = segments.fit_precision(features.standardize_rows(rows), features.n_rows)
    counts = np.bincount(sample.group_ids).astype(np.int32)
    return Baseline(
        preprocessing,
        "normalised" if metric.is_angular else "spherical" if metric.is_geographic else "stored",
        labeled,
        assigned,
        labels=data.clusters,
        distances=DistanceProfile.fit(distances / row_radii, radii, sample.n_zero, effect),
        features=features,
        novelty=novelty,
        precision=precision,
        overfit=_estimate_overfit(*max(by_metric, by_kmeans)),
        notes=engine.describe_dominance(data, preprocessing),
        predicts_as_k_means=predicts_as_k_means,
        centroid_accuracy=float((by_kmeans if predicts_as_k_means else by_metric)[0]),
        duplicate_counts=counts if effect == 1 else np.ones_like(counts),
        design_effect=n_copies,
    )


def _assign_left_out(search: CentroidSearch, block: RowBlock) -> list[Array]:
    return [search.find_nearest_left_out(block)[0]]


def _estimate_overfit(agreement: float, left_out_agreement: float) -> float:
    """Return the relative increase in a centroid's sampling variance due to a fit to these rows.

    A fit adapts its boundaries to the sampling noise. Then nearly all rows are nearest their own
    centroid, and some only because they contribute to it.
    """
    confidence = np.interp(agreement, _FITTED_AGREEMENT_RANGE, (0, 1))
    return float(confidence * min(1, (agreement - left_out_agreement) / _FULL_OVERFIT))
