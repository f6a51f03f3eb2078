"""One labeling of a call's rows."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_clustval._backends.arrays import to_dense, to_host
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._execution.executor import Executor, LocalExecutor
from gpu_clustval._inputs.conventions import Convention
from gpu_clustval._inputs.error_formatting import format_value
from gpu_clustval._inputs.labels.encoding import Labels
from gpu_clustval._inputs.metrics import Metric, estimate_keyword
from gpu_clustval._inputs.rows import Rows
from gpu_clustval._statistics.geometry import check_finite, is_in_float32_range

# Weights beyond this factor from 1 would leave float32's range once multiplied by distances.
_MAX_FLOAT32_WEIGHT = 1e12


@dataclass(frozen=True, eq=False)
class Clustering:
    """Codes number the clusters from 0 to k - 1, and noise is k. No cluster is empty."""

    rows: Rows
    codes: PerRow
    weights: PerRow | None
    metric: Metric
    convention: Convention
    clusters: np.ndarray  # the caller's label for each code
    sizes: np.ndarray
    totals: np.ndarray  # the clusters' weights; their sizes, if rows have none
    noise_labels: tuple[Hashable, ...]
    zero_weight_labels: tuple[Hashable, ...]  # clusters that are left out, as noise is
    all_singletons: bool
    dtype: np.dtype  # that distances are computed in
    keep_sparse: bool

    @property
    def n_rows(self) -> int:
        return self.rows.shape[0]

    @property
    def n_features(self) -> int:
        return self.rows.shape[1]

    @property
    def n_clusters(self) -> int:
        return len(self.clusters)

    @cached_property
    def n_noise(self) -> int:
        return self.n_rows - int(self.sizes.sum())

    def get_labels_by_code(self) -> np.ndarray:
        """Return the caller's labels, with the noise label last if there is one."""
        table = self.clusters
        if self.noise_labels:
            table = np.append(table, table[:1] if len(table) else np.zeros(1, object))
            if table.dtype.kind in "US":
                table = table.astype(np.result_type(table, np.array(self.noise_labels[0])))
            table[-1] = self.noise_labels[0]
        return table

    def check_unweighted(self, index: str) -> None:
        if self.weights is not None:
            raise ValueError(f"{index} has no weighted form: leave out sample_weight.")

    def check_not_degenerate(self) -> None:
        k = self.n_clusters
        if k >= 2 and (self.convention.all_singletons_allowed or not self.all_singletons):
            return
        if k >= 2:
            remedy = "Every row is its own cluster: check that these are labels and not ids."
        elif self.zero_weight_labels:
            labels = _format_labels(self.zero_weight_labels)
            remedy = f"The rows labeled {labels} all have a sample_weight of 0."
        elif self.n_noise and self.noise_labels:
            labels = _format_labels(self.noise_labels)
            remedy = (
                f"{self.n_noise} rows labeled {labels} are left out as noise: "
                "if they are a cluster, pass noise=None (--no-noise in the command)."
            )
        else:
            remedy = "Cluster the rows into at least two groups."
        raise DegenerateClusteringError(
            f"Number of labels is {k}. Valid values are 2 to n_samples - 1 (inclusive). {remedy}"
        )


def create_clustering(
    executor: Executor, labels: Labels, metric: Metric, convention: Convention, keep_sparse: bool
) -> tuple[Clustering, Executor]:
    """Return the clustering and its executor. Clusters of zero total weight become noise."""
    if metric.estimated_keyword:
        metric = _estimate_metric_keyword(metric, executor)
    clusters, sizes = labels.clusters, labels.sizes
    dtype = np.dtype(np.float64) if keep_sparse else executor.rows.precision
    totals, all_singletons = sizes.astype(np.float64), int(sizes.max(initial=0)) == 1
    if executor.weights is not None:
        totals, n_positive, min_weight, max_weight = executor.summarize_weights(len(clusters))
        all_singletons = n_positive == np.count_nonzero(totals) and max_weight <= 1
        in_range = 1 / _MAX_FLOAT32_WEIGHT < min_weight <= max_weight < _MAX_FLOAT32_WEIGHT
        # The moments omit rows of zero weight, so they cannot show that such a row overflows.
        has_unseen_rows = n_positive < sizes.sum() and dtype == np.float32
        if not in_range or (has_unseen_rows and not is_in_float32_range(executor)):
            dtype = np.dtype(np.float64)
    kept = totals > 0
    zero_weight_labels: np.ndarray = clusters[:0]
    if not kept.all():
        n_kept = int(kept.sum())
        new_codes = np.append(np.where(kept, kept.cumsum() - 1, n_kept), n_kept).astype(np.int32)
        executor = executor.with_codes(executor.translate_codes(executor.codes, new_codes), n_kept)
        zero_weight_labels = clusters[~kept & (sizes > 0)]
        clusters, sizes, totals = clusters[kept], sizes[kept], totals[kept]
    clustering = Clustering(
        rows=executor.rows,
        codes=executor.codes,
        weights=executor.weights,
        metric=metric,
        convention=convention,
        clusters=clusters,
        sizes=sizes,
        totals=totals,
        noise_labels=(*labels.noise_labels, *zero_weight_labels),
        zero_weight_labels=tuple(zero_weight_labels.tolist()),
        all_singletons=all_singletons,
        dtype=dtype,
        keep_sparse=keep_sparse,
    )
    return clustering, executor


def _estimate_metric_keyword(metric: Metric, executor: Executor) -> Metric:
    """Give seuclidean or mahalanobis the variances of the rows that are not noise."""
    keyword, memory = metric.estimated_keyword, executor.context.memory
    if not isinstance(executor, LocalExecutor):
        raise ValueError(f"With Dask input, metric={metric.name!r} needs its {keyword}=.")
    check_finite(executor)
    memory.require_bytes(24 * math.prod(executor.rows.shape), f"the {keyword} of {metric.name}")
    scored = to_host(executor.codes) < executor.n_clusters
    rows = to_dense(to_host(executor.rows.read_all()))[scored].astype(np.float64)
    weights = None if executor.weights is None else to_host(executor.weights)[scored]
    return estimate_keyword(metric, rows, weights) if len(rows) > 1 else metric


def _format_labels(labels: tuple[Hashable, ...]) -> str:
    return ", ".join(map(format_value, labels[:3])) + (", ..." if len(labels) > 3 else "")
