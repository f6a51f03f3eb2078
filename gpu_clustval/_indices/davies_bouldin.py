"""The Davies-Bouldin index (Davies and Bouldin, 1979)."""

import math
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any, Literal

import numpy as np

from gpu_clustval._backends.arrays import is_on_device, to_host
from gpu_clustval._backends.base import Array, Backend, Distance
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._execution.blocks import Block
from gpu_clustval._execution.preparation import FEW_DISTANCES
from gpu_clustval._indices.base import Index, IndexResult, get_shared_fields, run_index
from gpu_clustval._indices.summary import format_summary
from gpu_clustval._inputs.metrics import EUCLIDEAN
from gpu_clustval._inputs.options import (
    DEFAULT,
    MetricLike,
    Options,
    check_between,
    check_choice,
)
from gpu_clustval._statistics.centroids import CentroidDistances, Centroids
from gpu_clustval._statistics.clustering import Clustering
from gpu_clustval._statistics.moments import compute_assigned_distances
from gpu_clustval._statistics.statistics import Statistics, check_scorable
from gpu_clustval._statistics.transforms import compute_squared_norms

# Centroids coincide if their distance is below this many machine epsilons times their scatters.
COINCIDENT_EPSILONS = 16
# Multiply-adds that the host does in the time of a GPU's 45 array calls and 3 synchronizations.
MAX_HOST_COST = 1e7


@dataclass(frozen=True, eq=False)
class DaviesBouldinResult(IndexResult):
    """The Davies-Bouldin index of a clustering, with its per-cluster terms.

    Attributes
    ----------
    score : float
        The index: 0 or more, and lower is better.
    clusters : ndarray of shape (n_clusters,)
        The cluster labels, sorted or in category order. Per-cluster fields have the same order.
    sizes : ndarray of shape (n_clusters,)
        The number of rows in each cluster.
    n_noise : int
        The number of rows excluded as noise.
    backend : str
        The backend that ran: "numpy" or "cupy".
    scatter : ndarray of shape (n_clusters,)
        Each cluster's mean distance to its centroid; with `q`, the power mean.
    worst_ratio, worst_neighbor : ndarray of shape (n_clusters,)
        Each cluster's maximum similarity to another, and that cluster's label.
    centroids : ndarray of shape (n_clusters, n_features) or (n_clusters,)
        Under cosine and correlation, the means of the normalized rows.
    similarity : ndarray of shape (n_clusters, n_clusters) or None
        `(scatter[i] + scatter[j]) / distance(i, j)`, with 0 on the diagonal, if requested.

    See Also
    --------
    davies_bouldin : Returns this result.
    plot_similarity : Draws `similarity`.
    """

    scatter: np.ndarray
    worst_ratio: np.ndarray
    worst_neighbor: np.ndarray
    centroids: np.ndarray
    similarity: np.ndarray | None

    __repr__ = format_summary


def davies_bouldin(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    q: float = 1,
    average: Literal["uniform", "size"] = "uniform",
    similarity: bool = False,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> DaviesBouldinResult:
    """Compute the Davies-Bouldin index, with each cluster's scatter and worst neighbor.

    Two clusters' similarity is the sum of their scatters divided by the distance between their
    centroids. The index is the mean of each cluster's maximum similarity. It is 0 or more, and
    lower is better. `p=` alone selects the Minkowski distance of that order.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    q : float, default 1
        The scatter's exponent: 1 is the mean distance, and 2 the root mean square.
    average : {"uniform", "size"}, default "uniform"
        Whether the mean weights the clusters equally, or by their sizes.
    similarity : bool, default False
        Whether to return the similarity of every pair of clusters too.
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
    DaviesBouldinResult
        The index and its per-cluster terms. It is infinite if two centroids coincide.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.
    JobTooLargeError
        If the computation exceeds the available memory or disk space.

    See Also
    --------
    davies_bouldin_score : The index alone.
    plot_similarity : Draws the matrix.

    References
    ----------
    D. L. Davies and D. W. Bouldin, "A cluster separation measure", IEEE Transactions on Pattern
    Analysis and Machine Intelligence 1(2), 1979.

    Examples
    --------
    >>> result = davies_bouldin([0, 2, 10, 12], [0, 0, 1, 1])
    >>> result.score, result.centroids.tolist()
    (0.2, [1.0, 11.0])
    """
    options = Options.from_arguments(locals())
    task = partial(compute_result, similarity=similarity, **_check_options(q, average))
    return run_index(task, X, labels, options, FEW_DISTANCES)


def davies_bouldin_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    q: float = 1,
    average: Literal["uniform", "size"] = "uniform",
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
    """Compute the Davies-Bouldin index.

    Two clusters' similarity is the sum of their scatters divided by the distance between their
    centroids. The index is the mean of each cluster's maximum similarity. It is 0 or more, and
    lower is better. `p=` alone selects the Minkowski distance of that order.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    q : float, default 1
        The scatter's exponent: 1 is the mean distance, and 2 the root mean square.
    average : {"uniform", "size"}, default "uniform"
        Whether the mean weights the clusters equally, or by their sizes.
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
        The index. It is infinite if two centroids coincide.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    davies_bouldin : With each cluster's scatter and worst neighbor.
    calinski_harabasz_score : A variance ratio over all clusters.

    References
    ----------
    D. L. Davies and D. W. Bouldin, "A cluster separation measure", IEEE Transactions on Pattern
    Analysis and Machine Intelligence 1(2), 1979.

    Examples
    --------
    >>> davies_bouldin_score([0, 2, 10, 12], [0, 0, 1, 1])
    0.2
    """
    options = Options.from_arguments(locals())
    task = partial(compute_score, **_check_options(q, average))
    return run_index(task, X, labels, options, FEW_DISTANCES)


def _check_options(q: float, average: str) -> dict[str, Any]:
    check_choice("average", average, ("uniform", "size"))
    return {"q": q if q == math.inf else check_between("q", q, 0), "by_size": average == "size"}


def compute_score(stats: Statistics, q: float = 1, by_size: bool = False) -> float:
    if not check_scorable(stats):
        return compute_result(stats, q, by_size).score
    ratios, _ = _find_worst_pairs(stats, _compute_scatter(stats, q), None)
    return _average_ratios(stats.clustering, ratios, by_size)


def _average_ratios(clustering: Clustering, ratios: np.ndarray, by_size: bool) -> float:
    # Dividing first keeps the mean finite where the ratios are near the largest float.
    weights = clustering.totals if by_size else np.ones(clustering.n_clusters)
    return float((ratios * (weights / weights.sum())).sum())


def compute_result(
    stats: Statistics, q: float = 1, by_size: bool = False, similarity: bool = False
) -> DaviesBouldinResult:
    clustering = stats.clustering
    k, has_pairs = clustering.n_clusters, check_scorable(stats)
    if similarity:
        purpose = f"the similarity matrix of {k} clusters"
        stats.context.memory.require_bytes(8 * k * k, purpose, on_host=True)
    matrix = np.zeros((k, k)) if similarity else None
    scatter, ratios, neighbors = np.zeros(k), np.zeros(k), np.arange(k)
    centroids = np.zeros((k, clustering.n_features))
    if k:
        scatter, centroids = _compute_scatter(stats, q), to_host(add(*stats.compute_means()))
        if has_pairs:
            ratios, neighbors = _find_worst_pairs(stats, scatter, matrix)
        scatter = stats.centroids.transform.to_data_units(scatter, clustering.metric.degree)
    return DaviesBouldinResult(
        score=_average_ratios(clustering, ratios, by_size),
        scatter=scatter,
        worst_ratio=ratios,
        worst_neighbor=clustering.clusters[neighbors],
        centroids=centroids[:, 0] if clustering.rows.one_dimensional else centroids,
        similarity=matrix,
        **get_shared_fields(stats),
    )


def _compute_scatter(stats: Statistics, q: float) -> np.ndarray:
    centroids, distance = stats.centroids, stats.clustering.metric.distance
    totals = stats.clustering.totals
    if q == 1 and distance.kind == "sqeuclidean":  # the moments give it without a pass
        moments = stats.get_metric_geometry().moments
        displacements = (moments.anchors - centroids.anchors) + (moments.shifts - centroids.shifts)
        return to_host(moments.variances + compute_squared_norms(displacements))
    scatter = stats.get_scatter()
    if q == 1:
        return scatter.sums / totals
    if q == math.inf:
        return scatter.max_distances
    # Powers of distances relative to the largest stay in range for any exponent.
    units = np.where(scatter.max_distances > 0, scatter.max_distances, 1)
    powers = partial(_sum_powers, centroids, distance, stats.context.backend.asarray(units), q)
    sums = stats.executor.reduce_blocks("scatter", powers, add, centroids.transform)
    return units * (to_host(sums) / totals) ** (1 / q)


def _sum_powers(
    centroids: Centroids, distance: Distance, units: Array, q: float, block: Block
) -> Array:
    distances, weights, offsets = compute_assigned_distances(
        centroids.transform, centroids.anchors, centroids.shifts, distance, block
    )
    row_units = units[block.codes[block.group_by_code()[0][: offsets[-1]]]]
    with np.errstate(under="ignore"):
        powers = block.backend.xp.minimum(distances / row_units, 1) ** q
    powers = powers if weights is None else powers * weights
    return block.backend.reduce_segments(powers, offsets, "sum")


def _move_centroids(stats: Statistics) -> tuple[Backend, Centroids]:
    """Return the backend that compares the centroids: the host, up to `MAX_HOST_COST`."""
    backend, centroids, clustering = stats.context.backend, stats.centroids, stats.clustering
    if is_on_device(centroids.anchors) and clustering.metric.is_euclidean:
        host = NumpyBackend(max_threads=1)
        pair_cost = host.estimate_pair_cost(clustering.n_features, "euclidean", np.float64)
        if clustering.n_clusters**2 * pair_cost <= MAX_HOST_COST:
            anchors, shifts = to_host(backend.xp.stack([centroids.anchors, centroids.shifts]))
            return host, Centroids(centroids.transform, anchors, shifts)
    return backend, centroids


def _find_worst_pairs(
    stats: Statistics, host_scatter: np.ndarray, matrix: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's maximum ratio and the other cluster's code, one tile at a time."""
    backend, centroids = _move_centroids(stats)
    xp, metric, source = backend.xp, stats.clustering.metric, stats.clustering.rows
    scatter, anchors, shifts = xp.asarray(host_scatter), centroids.anchors, centroids.shifts
    table = CentroidDistances(backend, anchors, shifts, metric.distance, sparse=False)
    precision = source.precision if source.dtype.kind == "f" else np.float64
    tolerance = COINCIDENT_EPSILONS * float(np.finfo(precision).eps)
    # A ratio of `limit` or more means that the centroids coincide.
    limit = tolerance**-metric.degree if metric.degree else np.inf
    if not metric.degree:  # the metric is not homogeneous, so the Euclidean distance decides
        raw = stats.raw_geometry.moments
        euclidean = CentroidDistances(
            backend, raw.anchors, raw.shifts, EUCLIDEAN.distance, sparse=False
        )
        margins = xp.sqrt(raw.variances) * tolerance

    def find_worst_in_tile(tile: slice) -> tuple[Array, Array]:
        rows = xp.arange(tile.stop - tile.start)
        diagonal = rows, rows + tile.start
        ratios = table.compute_distances(anchors[tile], shifts[tile])
        if not metric.degree:
            separations = euclidean.compute_distances(raw.anchors[tile], raw.shifts[tile])
            ratios *= separations > margins[tile, None] + margins
        with np.errstate(all="ignore"):
            xp.divide(scatter[tile, None] + scatter, ratios, out=ratios)
        ratios[diagonal] = -1
        if not float(ratios.max()) < limit:
            ratios = xp.where(ratios < limit, ratios, stats.clustering.convention.coincident_ratio)
        if matrix is not None:
            matrix[tile] = to_host(ratios).clip(0)  # the diagonal becomes 0
        worst = ratios.argmax(axis=1)
        return ratios[rows, worst], worst

    tiles, results = table.split_rows(anchors), []
    with stats.context.progress.track_stage("Davies-Bouldin") as progress_callback:
        for result in backend.map(find_worst_in_tile, tiles):
            results.append(result)
            progress_callback(1 / len(tiles))
    ratios, neighbors = map(xp.concatenate, zip(*results, strict=True))
    return to_host(ratios), to_host(neighbors)


INDEX = Index("davies_bouldin", "Davies-Bouldin", 0, math.inf, False, compute_score, FEW_DISTANCES)
