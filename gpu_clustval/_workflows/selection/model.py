"""Models that assign new rows to the clusters of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Centroids, Dataset, PerRow, to_host
from gpu_clustval._workflows.selection.estimators import apply_transformers, get_steps
from gpu_clustval._workflows.selection.sweep import Fit, Sweep

# Nearest centroids replace a clusterer only if they reproduce this fraction of its labels.
MIN_CENTROID_ACCURACY = 0.9


@dataclass(frozen=True, eq=False)
class NearestCentroid:
    """The assignment rule of k-means: Euclidean, on normalized rows under an angular metric."""

    centroids: Centroids
    clusters: np.ndarray

    def predict(self, data: Dataset) -> PerRow:
        codes = engine.assign_nearest(data, self.centroids, check=True)
        return data.decode_labels(codes, labels=self.clusters)


@dataclass(frozen=True, eq=False)
class FittedPipeline:
    """Fitted transformers, if any, and then an estimator with `predict` or a `NearestCentroid`."""

    transformers: Sequence[Any]
    predictor: Any
    on_device: bool

    def predict(self, data: Dataset) -> PerRow:
        rows = apply_transformers(self.transformers, engine.read_all_rows(data, self.on_device))
        if isinstance(self.predictor, NearestCentroid):
            rows = data.with_rows(rows)
        return to_host(self.predictor.predict(rows))


@dataclass(frozen=True)
class UnavailableModel:
    reason: str

    def predict(self, data: Dataset) -> PerRow:
        raise ValueError(f"This selection cannot label new rows: {self.reason}")


type Model = NearestCentroid | FittedPipeline | UnavailableModel


def build_model(sweep: Sweep, fit: Fit) -> tuple[Dataset, Model]:
    """Return the final labeling and its model. Only a built-in k-means fit is refined."""
    data, is_pipeline = fit.data, len(get_steps(sweep.clusterer)) > 1
    if not data.metric.has_features:
        reason = "it was fitted to precomputed distances. Pass the vectors to select_k."
        return data, UnavailableModel(reason)
    remedy = "Train a classifier on transform(X) and labels."
    transformers = sweep.feature_space.transformers if is_pipeline else ()
    for step in transformers:
        if not hasattr(step, "transform"):
            reason = f"its pipeline's {type(step).__name__} has no transform method. {remedy}"
            return data, UnavailableModel(reason)
    if hasattr(fit.estimator, "predict"):
        return data, FittedPipeline(transformers, fit.estimator, sweep.on_device)
    if (
        sweep.is_built_in
        and data.n_clusters > 1
        and engine.uses_mini_batches(data, data.n_clusters)
    ):
        data = engine.refine_kmeans(data, sweep.clusterer.max_iter)
    model = NearestCentroid(engine.compute_moments(data).centroids, data.clusters)
    predicted, fitted = engine.assign_nearest(data.unlabeled, model.centroids), to_host(data.codes)
    is_equal = to_host(predicted) == fitted
    if sweep.is_built_in:  # a final assignment step, so that `predict` reproduces every label
        return data if is_equal.all() else data.with_codes(predicted, data.clusters), model
    if (accuracy := is_equal[fitted < data.n_clusters].mean()) < MIN_CENTROID_ACCURACY:
        return data, UnavailableModel(
            f"its clusterer has no predict, and the nearest centroid gives only {accuracy:.0%} of "
            f"its labels. {remedy}"
        )
    if sweep.scored is sweep:
        return data, model
    return data, FittedPipeline(transformers, model, sweep.on_device)
