"""The stability of given labels. Their clusterer is unknown, so k-means is refitted instead."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpu_clustval._engine import Dataset, Preprocessing, check_inputs
from gpu_clustval._inputs.options import MetricLike, Options, Seed
from gpu_clustval._rendering.table import Table
from gpu_clustval._workflows.evaluate.result import Report
from gpu_clustval._workflows.selection.stability import (
    DEFAULT_SWEEP_RESAMPLES,
    compute_bootstrap_stability,
)
from gpu_clustval._workflows.selection.sweep import BuiltInKMeans, Sweep, run_sweep

_NOTE = (
    "Stability is a cluster's mean Jaccard similarity to its best match by k-means, over "
    f"{DEFAULT_SWEEP_RESAMPLES} resamples: stable from 0.75, and unreliable under 0.6. It "
    "underrates clusters that k-means cannot find, such as curved ones."
)


def compute_kmeans_stability(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    scale: str | None = None,
    pca: float | None = None,
    random_state: Seed = None,
    **metric_kwargs: Any,
) -> np.ndarray:
    """Return how well k-means, with as many clusters, finds each cluster in bootstrap samples."""
    inputs = check_inputs(X, Options.from_arguments(locals()), {"labels": labels})

    def run_bootstrap(sweep: Sweep, _: Preprocessing, __: Dataset) -> np.ndarray:
        data = sweep.data.with_labels(inputs.per_row["labels"])
        data.check_not_degenerate()
        params = {"n_clusters": data.n_clusters}
        [result] = compute_bootstrap_stability(
            sweep, [data], lambda resample: [resample.fit(params)], DEFAULT_SWEEP_RESAMPLES
        )
        return result.cluster_scores

    return run_sweep(run_bootstrap, X, inputs, BuiltInKMeans(), scale, pca)


def add_stability(report: Report, stability: np.ndarray) -> Report:
    columns = {name: report.clusters[name] for name in report.clusters.columns}
    clusters = Table({**columns, "stability": stability})
    return replace(report, clusters=clusters, notes=(*report.notes, _NOTE))
