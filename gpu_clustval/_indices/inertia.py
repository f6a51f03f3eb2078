"""The within-cluster sum of squares, which k-means minimizes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._execution.preparation import FEW_DISTANCES
from gpu_clustval._indices.base import (
    Index,
    IndexResult,
    get_shared_fields,
    resolve_sum_of_squares_metric,
    run_index,
)
from gpu_clustval._indices.summary import format_summary
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options
from gpu_clustval._statistics.statistics import Statistics, check_scorable


@dataclass(frozen=True, eq=False)
class InertiaResult(IndexResult):
    """The inertia of a clustering, with its per-cluster terms.

    Attributes
    ----------
    score : float
        The total, which `float(result)` gives too.
    clusters : ndarray of shape (n_clusters,)
        The cluster labels, sorted or in category order. Per-cluster fields have the same order.
    sizes : ndarray of shape (n_clusters,)
        The number of rows in each cluster.
    n_noise : int
        The number of rows excluded as noise.
    backend : str
        The backend that ran: "numpy" or "cupy".
    cluster_scores : ndarray of shape (n_clusters,)
        Each cluster's sum of squares.

    See Also
    --------
    inertia : Returns this result.
    """

    cluster_scores: np.ndarray

    __repr__ = format_summary

    def __float__(self) -> float:
        return self.score


def inertia(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> InertiaResult:
    """Compute the sum of squared Euclidean distances from the rows to their centroids.

    It is the objective of k-means. It is 0 or more, and lower is better for a given number of
    clusters. One cluster is allowed.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : {"euclidean", "cosine", "correlation"}, default "euclidean"
        The sums of squares are Euclidean. "cosine" and "correlation" first normalize the rows.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
    convention : {"default", "sklearn", "dataframe"}, optional
        Which library to follow in edge cases, such as noise or a single cluster.
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.
    memory_limit : int or str, optional
        The working memory, in bytes or as "2GB". By default, most of the free memory.
    progress : bool, optional
        Whether to show a progress bar. By default, after one second in a terminal or notebook.
    n_jobs : int, optional
        The maximum number of CPU threads. By default, the BLAS thread count.
    **metric_kwargs
        Keyword arguments of the metric, such as `p=` for "minkowski".

    Returns
    -------
    InertiaResult
        The total as `.score`, and each cluster's sum.

    Raises
    ------
    ValueError
        If `X` contains NaN or infinity, the labels or weights do not match its rows, or every row
        is noise.

    See Also
    --------
    calinski_harabasz_score : Compares it with the sum of squares between clusters.
    select_k : Finds its elbow.

    References
    ----------
    S. P. Lloyd, "Least squares quantization in PCM", IEEE Transactions on Information Theory 28(2),
    1982.

    Examples
    --------
    >>> result = inertia([0, 2, 10, 14], [0, 0, 1, 1])
    >>> result.score, result.cluster_scores.tolist()
    (10.0, [2.0, 8.0])
    """
    options = Options.from_arguments(locals())
    options = replace(options, metric=resolve_sum_of_squares_metric(INDEX.title, metric))
    return run_index(compute_result, X, labels, options, FEW_DISTANCES)


def compute_result(stats: Statistics) -> InertiaResult:
    sums = np.zeros(0)
    if stats.clustering.n_clusters or check_scorable(stats):
        geometry = stats.get_checked_geometry(stats.clustering.convention.zero_vectors_allowed)
        sums = geometry.transform.undo_scaling(to_host(geometry.moments.sums_of_squares), 2)
    return InertiaResult(score=float(sums.sum()), cluster_scores=sums, **get_shared_fields(stats))


def compute_score(stats: Statistics) -> float:
    return compute_result(stats).score


INDEX = Index("inertia", "Inertia", 0, math.inf, False, compute_score, FEW_DISTANCES)
