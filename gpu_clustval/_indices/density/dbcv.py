"""Density-based clustering validation (Moulavi, Jaskowiak, Campello, Zimek and Sander, 2014)."""

from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, Literal, get_args

import numpy as np

from gpu_clustval._backends.base import TreeRules
from gpu_clustval._errors import DegenerateClusteringError, JobTooLargeError
from gpu_clustval._execution.partition import group_slices_by_cluster
from gpu_clustval._execution.preparation import ALL_PAIRS
from gpu_clustval._execution.progress import scale_progress
from gpu_clustval._indices.base import Index, IndexResult, get_shared_fields, run_index
from gpu_clustval._indices.density.extremes import BoundingBalls
from gpu_clustval._indices.density.mst import summarize_trees
from gpu_clustval._indices.silhouette.formula import compute_silhouette_coefficient
from gpu_clustval._indices.summary import format_summary
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options, check_choice, format_bytes
from gpu_clustval._statistics.statistics import Statistics, check_scorable

RowOrder = Literal["sorted", "given", "hdbscan"]

# For the distance matrices of a batch of clusters. A single larger cluster may exceed it.
_MATRIX_BYTES = 1 << 28
_TREE_PROGRESS_FRACTION = 0.8


@dataclass(frozen=True, eq=False)
class DBCVResult(IndexResult):
    """The DBCV of a clustering, with per-cluster values.

    Attributes
    ----------
    score : float
        The index: from -1 to 1, and higher is better.
    clusters : ndarray of shape (n_clusters,)
        The cluster labels, sorted or in category order. Per-cluster fields have the same order.
    sizes : ndarray of shape (n_clusters,)
        The number of rows in each cluster.
    n_noise : int
        The number of rows excluded as noise.
    backend : str
        The backend that ran: "numpy" or "cupy".
    cluster_scores : ndarray of shape (n_clusters,)
        Each cluster's validity, from -1 to 1. A singleton counts as noise, and has 0.
    sparseness, separation : ndarray of shape (n_clusters,)
        The longest internal edge of each cluster's minimum spanning tree, and its minimum mutual
        reachability distance to another cluster. Both are squared unless `squared=False`.

    See Also
    --------
    dbcv : Returns it.
    """

    cluster_scores: np.ndarray
    sparseness: np.ndarray
    separation: np.ndarray

    __repr__ = format_summary


def dbcv(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    row_order: RowOrder = "sorted",
    squared: bool = True,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> DBCVResult:
    """Compute the density-based validity (DBCV) of a clustering, with per-cluster values.

    A cluster of any shape is valid if its lowest internal density exceeds the highest density
    between it and another cluster. The score weights clusters by their fraction of all rows, noise
    included. It ranges from -1 to 1, and higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,), not distributed
        The data: an array, tensor, table, sparse matrix, AnnData or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    row_order : {"sorted", "given", "hdbscan"}, default "sorted"
        The tie-breaking rule of the spanning trees. "sorted" makes the index independent of the row
        order. "given" reproduces the authors' code, and "hdbscan" that library.
    squared : bool, default True
        Whether to square the distances, as the authors' code does. False matches hdbscan and ELKI.
        It has no effect under "sqeuclidean", "cosine" and "correlation", which are already squared.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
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
    DBCVResult
        The index, and each cluster's validity, sparseness and separation.

    Raises
    ------
    ValueError
        If fewer than two clusters have two rows or more, `X` holds NaN or infinity, or the labels
        do not match its rows. Weights, Dask input and `metric="precomputed"` are rejected.
    JobTooLargeError
        If the computation exceeds the available memory or disk space.

    See Also
    --------
    dbcv_score : The index alone.

    References
    ----------
    D. Moulavi, P. A. Jaskowiak, R. J. G. B. Campello, A. Zimek and J. Sander, "Density-based
    clustering validation", SIAM International Conference on Data Mining, 2014.

    Examples
    --------
    >>> dbcv([0, 1, 2, 10, 11, 12], [0, 0, 0, 1, 1, 1]).cluster_scores.round(3).tolist()
    [0.984, 0.984]
    """
    options = Options.from_arguments(locals())
    return _run_dbcv(X, labels, options, row_order, squared)


def dbcv_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    row_order: RowOrder = "sorted",
    squared: bool = True,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> float:
    """Compute the density-based validity (DBCV) of a clustering.

    A cluster of any shape is valid if its lowest internal density exceeds the highest density
    between it and another cluster. The score weights clusters by their fraction of all rows, noise
    included. It ranges from -1 to 1, and higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,), not distributed
        The data: an array, tensor, table, sparse matrix, AnnData or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    row_order : {"sorted", "given", "hdbscan"}, default "sorted"
        The tie-breaking rule of the spanning trees. "sorted" makes the index independent of the row
        order. "given" reproduces the authors' code, and "hdbscan" that library.
    squared : bool, default True
        Whether to square the distances, as the authors' code does. False matches hdbscan and ELKI.
        It has no effect under "sqeuclidean", "cosine" and "correlation", which are already squared.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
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
        The index.

    Raises
    ------
    ValueError
        If fewer than two clusters have two rows or more, `X` holds NaN or infinity, or the labels
        do not match its rows. Weights, Dask input and `metric="precomputed"` are rejected.
    JobTooLargeError
        If the computation exceeds the available memory or disk space.

    See Also
    --------
    dbcv : Also returns each cluster's validity.
    silhouette_score : Suits convex clusters.

    References
    ----------
    D. Moulavi, P. A. Jaskowiak, R. J. G. B. Campello, A. Zimek and J. Sander, "Density-based
    clustering validation", SIAM International Conference on Data Mining, 2014.

    Examples
    --------
    >>> round(dbcv_score([0, 1, 2, 10, 11, 12], [0, 0, 0, 1, 1, 1]), 3)
    0.984
    """
    options = Options.from_arguments(locals())
    return _run_dbcv(X, labels, options, row_order, squared).score


def _run_dbcv(
    X: Any, labels: Any, options: Options, row_order: RowOrder, squared: bool
) -> DBCVResult:
    check_choice("row_order", row_order, get_args(RowOrder))
    work = partial(compute_dbcv, row_order=row_order, squared=squared)
    return run_index(work, X, labels, options, ALL_PAIRS)


def compute_dbcv(
    stats: Statistics, row_order: RowOrder = "sorted", squared: bool = True
) -> DBCVResult:
    clustering = stats.clustering
    clustering.check_unweighted(INDEX.title)
    if stats.executor.is_distributed:
        raise ValueError("DBCV cannot be distributed. If X fits in one process, pass X.compute().")
    has_tree = clustering.sizes > 1
    scores = sparseness = separation = np.zeros(clustering.n_clusters)
    if check_scorable(stats) and has_tree.sum() > 1:
        squared = squared or clustering.metric.distance.kind == "sqeuclidean"
        rules = TreeRules(squared_cores=squared, lowest_parent=row_order == "hdbscan")
        sparseness, separation = _compute_sparseness_and_separation(
            stats, row_order == "sorted", rules
        )
        if not squared:
            sparseness, separation = np.sqrt(sparseness), np.sqrt(separation)
        separation = np.where(has_tree, separation, 0)
        scores = compute_silhouette_coefficient(sparseness, separation, has_tree)
        transform, degree = stats.get_metric_geometry().transform, 2 if squared else 1
        sparseness = transform.to_data_units(sparseness, degree)
        separation = transform.to_data_units(separation, degree)
    elif not clustering.convention.one_cluster_scores_zero:
        raise DegenerateClusteringError(
            f"Number of labels is {has_tree.sum()} once singletons count as noise, as they do for "
            "DBCV. It needs two clusters of two rows or more."
        )
    return DBCVResult(
        score=float(scores @ clustering.sizes / clustering.n_rows),
        cluster_scores=scores,
        sparseness=sparseness,
        separation=separation,
        **get_shared_fields(stats),
    )


def _compute_sparseness_and_separation(
    stats: Statistics, sort_rows: bool, rules: TreeRules
) -> tuple[np.ndarray, np.ndarray]:
    """Return both for each cluster, as squared distances between transformed rows."""
    clustering, context = stats.clustering, stats.context
    backend, balls = context.backend, BoundingBalls.from_statistics(stats)
    max_size = int(clustering.sizes.max())
    with (
        stats.open_partitions(wide=True) as partitions,
        context.progress.track_stage("DBCV") as stage_callback,
    ):
        count = len(partitions.slices)
        if len(group_slices_by_cluster(partitions.slices)) < count:
            required = format_bytes(5 * max_size * (8 * clustering.n_features + 32))
            raise JobTooLargeError(
                f"DBCV needs {required} to hold a cluster of {max_size} rows: raise memory_limit."
            )
        matrix_bytes = min(max(_MATRIX_BYTES, 8 * (max_size + 8) ** 2), 64 * clustering.n_rows**2)
        matrix_bytes = context.memory.grant_bytes(0.25, matrix_bytes)
        callback = scale_progress(stage_callback, _TREE_PROGRESS_FRACTION / count)
        build = partial(
            summarize_trees, backend, balls.distance, sort_rows, rules, matrix_bytes, callback
        )
        trees = [build(partitions.get_handle(i).load()) for i in range(count)]
        cores = [backend.xp.sqrt(tree.core_distances) for tree in trees]
        # A singleton's limit starts at 0, so that it makes no pair a candidate.
        separation = np.where(clustering.sizes > 1, np.inf, 0)
        pairs = list(combinations_with_replacement(range(count), 2))
        callback = scale_progress(stage_callback, (1 - _TREE_PROGRESS_FRACTION) / len(pairs))
        for i, j in pairs:
            queries, targets = partitions.get_handle(i).load(), partitions.get_handle(j).load()
            separation = balls.compute_separations(
                queries, targets, separation, (cores[i], cores[j]), callback
            )
    return np.concatenate([tree.sparseness for tree in trees]), separation**2


INDEX = Index("dbcv", "DBCV", -1, 1, True, lambda stats: compute_dbcv(stats).score, ALL_PAIRS)
