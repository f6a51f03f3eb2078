"""The Calinski-Harabasz index, or variance ratio (Calinski and Harabasz, 1974)."""

import math
from dataclasses import replace
from typing import Any

from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._execution.preparation import FEW_DISTANCES
from gpu_clustval._indices.base import Index, resolve_sum_of_squares_metric, run_index
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options
from gpu_clustval._statistics.statistics import Statistics, check_scorable
from gpu_clustval._statistics.transforms import compute_squared_norms


def calinski_harabasz_score(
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
) -> float:
    """Compute the Calinski-Harabasz index, or variance ratio.

    It is the ratio of the between-cluster and the within-cluster sums of squares, each divided by
    its degrees of freedom: `(B / (k - 1)) / (W / (n - k))`. It is 0 or more, and higher is better.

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
    float
        The index. It is infinite if no cluster has any scatter.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    davies_bouldin_score : Scores each cluster against its most similar neighbor.
    inertia : The sum of squares within clusters alone.

    References
    ----------
    T. Calinski and J. Harabasz, "A dendrite method for cluster analysis", Communications in
    Statistics 3(1), 1974.

    Examples
    --------
    >>> calinski_harabasz_score([0, 2, 10, 12], [0, 0, 1, 1])
    50.0
    """
    options = Options.from_arguments(locals())
    options = replace(options, metric=resolve_sum_of_squares_metric(INDEX.title, metric))
    return run_index(compute_score, X, labels, options, FEW_DISTANCES)


def compute_score(stats: Statistics) -> float:
    if not check_scorable(stats):
        return 0.0
    clustering = stats.clustering
    moments = stats.get_checked_geometry(clustering.convention.zero_vectors_allowed).moments
    total, k = float(clustering.totals.sum()), clustering.n_clusters
    centroids = moments.compute_relative_means()
    centroids -= moments.weights @ centroids / total
    between = float(moments.weights @ compute_squared_norms(centroids))
    within = float(moments.sums_of_squares.sum())
    if within == 0:
        if clustering.convention.no_spread_score is not None:
            return clustering.convention.no_spread_score
        if between == 0:
            raise DegenerateClusteringError(
                "All rows of X are equal, so Calinski-Harabasz is 0 / 0: check the features."
            )
        return math.inf
    if total <= k:
        raise ValueError(
            f"sample_weight sums to {total:g}, and Calinski-Harabasz needs more rows than its {k} "
            "clusters. Weights count rows: scale them to sum to the number of rows."
        )
    return between / within * (total - k) / (k - 1)


INDEX = Index(
    "calinski_harabasz", "Calinski-Harabasz", 0, math.inf, True, compute_score, FEW_DISTANCES
)
