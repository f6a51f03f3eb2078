"""Descriptions of clusters beyond their scores: their true classes and distinctive features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_clustval._engine import Dataset, compute_feature_scales, compute_moments
from gpu_clustval._indices.agreement.contingency import Contingency, build_contingency
from gpu_clustval._indices.base import Index
from gpu_clustval._inputs.metrics import EUCLIDEAN
from gpu_clustval._rendering.table import Table, make_object_column

_N_FEATURES, _MIN_STANDARDIZED_DIFFERENCE = 3, 0.25


def compute_agreement_scores(
    data: Dataset, indices: Sequence[Index], truth: Any, labels: Any
) -> dict[str, float]:
    """Return the scores of those `indices` that compare `labels` with `truth`."""
    if truth is None:
        return {}
    table = build_contingency(truth, labels, (), data.device.name)
    return {index.name: index.score(table) for index in indices if index.needs_truth}


def describe_unweighted_agreement(data: Dataset, truth: Any) -> list[str]:
    """Return a note if both `sample_weight` and `truth` were given."""
    if truth is None or not data.is_weighted:
        return []
    return ["Agreement with truth counts each row once: its indices take no sample_weight."]


def find_majority_classes(table: Contingency) -> Table:
    """Return each cluster's most common class, with the cluster's precision and recall for it."""
    order = np.lexsort((-table.counts, table.columns))
    cells = order[np.diff(table.columns[order], prepend=-1) > 0]
    classes, clusters, counts = table.rows[cells], table.columns[cells], table.counts[cells]
    return Table(
        {
            "cluster": table.clusters[clusters],
            "class": table.classes[classes],
            "rows": counts,
            "share_of_cluster": counts / table.column_sums[clusters],
            "share_of_class": counts / table.row_sums[classes],
        }
    )


def find_distinctive_features(data: Dataset, names: Sequence[str]) -> Table:
    """Return the features whose mean in a cluster differs most from that of the other clusters."""
    totals, means = data.totals[:, None], compute_moments(data, EUCLIDEAN).means
    offsets = means - means[0]
    others = ((totals * offsets).sum(axis=0) - totals * offsets) / (totals.sum() - totals)
    differences = (offsets - others) / compute_feature_scales(data)
    features = (-abs(differences).round(9)).argsort(axis=1, kind="stable")[:, :_N_FEATURES]
    codes = np.arange(len(means)).repeat(features.shape[1])
    cells = codes, features.ravel()
    table = Table(
        {
            "cluster": data.clusters[codes],
            "feature": make_object_column(names)[cells[1]],
            "mean": means[cells],
            "mean_elsewhere": (others + means[0])[cells],
            "difference": differences[cells],
        }
    )
    return table.take(abs(table["difference"]) >= _MIN_STANDARDIZED_DIFFERENCE)
