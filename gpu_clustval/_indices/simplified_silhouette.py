"""The silhouette with distances to centroids in place of mean distances."""

from functools import partial
from operator import add
from typing import Any

from gpu_clustval._backends.base import Array
from gpu_clustval._execution.blocks import Block
from gpu_clustval._execution.preparation import FEW_DISTANCES
from gpu_clustval._indices.base import Index, run_index
from gpu_clustval._indices.silhouette.formula import compute_silhouette_coefficient
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options
from gpu_clustval._statistics.centroids import CentroidDistances
from gpu_clustval._statistics.statistics import Statistics, check_scorable
from gpu_clustval._statistics.transforms import Transform


def simplified_silhouette_score(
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
    """Compute the simplified silhouette, which measures distances to centroids only.

    It is the mean of `(b - a) / max(a, b)`, where a is a row's distance to its own centroid, and b
    that to the nearest other one. It ranges from -1 to 1, and higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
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
        The mean, in which a singleton counts as 0.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    estimate_silhouette : The actual silhouette, in a few times the run time.

    References
    ----------
    E. R. Hruschka, L. N. de Castro and R. J. G. B. Campello, "Evolutionary algorithms for
    clustering gene-expression data", IEEE International Conference on Data Mining, 2004.

    Examples
    --------
    >>> round(simplified_silhouette_score([0, 2, 10, 12], [0, 0, 1, 1]), 4)
    0.899
    """
    options = Options.from_arguments(locals())
    return run_index(compute_score, X, labels, options, INDEX.cost)


def compute_score(stats: Statistics) -> float:
    if not check_scorable(stats):
        return 0.0
    backend, clustering, centroids = stats.context.backend, stats.clustering, stats.centroids
    table = centroids.prepare_distances(backend, clustering.metric.distance)
    totals = backend.asarray(clustering.totals)
    sum_block = partial(_sum_block_values, centroids.transform, table, totals)
    total = stats.executor.reduce_blocks("simplified silhouette", sum_block, add)
    return total / float(clustering.totals.sum())


def _sum_block_values(
    transform: Transform, centroids: CentroidDistances, totals: Array, block: Block
) -> float:
    xp, codes, weights = block.backend.xp, block.codes, block.weights
    rows = block.transform_rows(transform)
    scored = xp.flatnonzero(codes < block.n_clusters)
    if not len(scored):
        return 0.0
    if len(scored) < len(codes):
        rows, codes = rows[scored], codes[scored]
        weights = None if weights is None else weights[scored]
    result = centroids.find_nearest(rows, codes)
    is_not_singleton = totals[codes] > (1 if weights is None else xp.minimum(weights, 1))
    values = compute_silhouette_coefficient(result.intra, result.nearest, is_not_singleton)
    return float((values if weights is None else values * weights).sum())


INDEX = Index(
    "simplified_silhouette", "Simplified silhouette", -1, 1, True, compute_score, 10 * FEW_DISTANCES
)
