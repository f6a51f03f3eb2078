"""The Dunn index (Dunn, 1974)."""

import math
from functools import partial, reduce
from itertools import combinations
from typing import Any, Literal

import numpy as np

from gpu_clustval._execution.blocks import Block
from gpu_clustval._execution.partitions import PartitionHandle
from gpu_clustval._execution.preparation import ALL_PAIRS, FEW_DISTANCES
from gpu_clustval._execution.progress import ProgressCallback, ignore_progress, scale_progress
from gpu_clustval._indices.base import Index, run_index
from gpu_clustval._indices.density.extremes import BoundingBalls, fits_one_tile
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options, check_choice
from gpu_clustval._statistics.centroids import CentroidDistances
from gpu_clustval._statistics.precomputed import DistanceMatrix
from gpu_clustval._statistics.statistics import Statistics, check_scorable

_Extremes = tuple[float, float]  # the minimum separation, and the maximum diameter


def dunn_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    method: Literal["rows", "centroids"] = "rows",
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> float:
    """Compute the Dunn index.

    It is the minimum distance between rows of different clusters divided by the maximum distance
    within a cluster. It is 0 or more, and higher is better. It is sensitive to single outliers.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    method : {"rows", "centroids"}, default "rows"
        "centroids" gives torchmetrics' index instead: the minimum distance between two centroids
        divided by the maximum distance from a row to its centroid.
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
        The index. It is 0 if the minimum distance is 0, and otherwise infinite if every cluster's
        diameter is 0.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` holds NaN or infinity, or the labels do not match its rows. There is no weighted
        form.

    See Also
    --------
    dbcv_score : A density-based index, for clusters of any shape.
    davies_bouldin_score : An index based on mean distances.

    References
    ----------
    J. C. Dunn, "Well-separated clusters and optimal fuzzy partitions", Journal of Cybernetics 4(1),
    1974.

    Examples
    --------
    >>> dunn_score([0, 2, 10, 12], [0, 0, 1, 1])
    4.0
    """
    options = Options.from_arguments(locals())
    check_choice("method", method, ("rows", "centroids"))
    if method == "centroids":
        return run_index(_compute_centroid_dunn, X, labels, options, FEW_DISTANCES)
    return run_index(compute_dunn, X, labels, options, ALL_PAIRS)


def compute_dunn(stats: Statistics) -> float:
    stats.clustering.check_unweighted(INDEX.title)
    if not check_scorable(stats):
        return 0.0
    if not stats.clustering.metric.has_features:
        function = partial(_find_matrix_extremes, DistanceMatrix(stats))
        separation, diameter = stats.executor.reduce_blocks("Dunn", function, _merge_extremes)
    else:
        separation, diameter = _find_row_extremes(stats)
    ratio = _compute_ratio(separation, diameter)
    return ratio * ratio if stats.clustering.metric.distance.kind == "sqeuclidean" else ratio


def _compute_centroid_dunn(stats: Statistics) -> float:
    stats.clustering.check_unweighted(INDEX.title)
    if not check_scorable(stats):
        return 0.0
    backend, centroids = stats.context.backend, stats.centroids
    distance = stats.clustering.metric.distance
    table = CentroidDistances(backend, centroids.anchors, centroids.shifts, distance, sparse=False)

    def compute_minimum(tile: slice) -> float:
        distances = table.compute_distances(centroids.anchors[tile], centroids.shifts[tile])
        rows = backend.xp.arange(tile.stop - tile.start)
        distances[rows, rows + tile.start] = np.inf
        return float(distances.min())

    separation = min(backend.map(compute_minimum, table.split_rows(centroids.anchors)))
    return _compute_ratio(separation, float(stats.get_scatter().max_distances.max()))


def _compute_ratio(separation: float, diameter: float) -> float:
    if separation == 0:
        return 0.0
    return separation / diameter if diameter else math.inf


def _merge_extremes(a: _Extremes, b: _Extremes) -> _Extremes:
    return min(a[0], b[0]), max(a[1], b[1])


def _find_row_extremes(stats: Statistics) -> _Extremes:
    balls, extremes = BoundingBalls.from_statistics(stats), (math.inf, 0.0)
    # One pair decides each extreme, so float32 rounding errors would not average out.
    with (
        stats.open_partitions(wide=True) as partitions,
        stats.context.progress.track_stage("Dunn") as stage_callback,
    ):
        count, get_handle = len(partitions.slices), partitions.get_handle
        callback = scale_progress(stage_callback, 2 / (count * (count + 1)))
        callback = ignore_progress if partitions.is_lazy else callback
        submit = partial(partitions.submit_task, _find_partition_extremes, balls, callback)
        # The extremes within each partition prune the pairs of different partitions.
        for pairs in ([(i, i) for i in range(count)], combinations(range(count), 2)):
            tasks = [submit(get_handle(i), get_handle(j), extremes) for i, j in pairs]
            extremes = reduce(_merge_extremes, partitions.fetch_results(tasks), extremes)
    return extremes


def _find_partition_extremes(
    balls: BoundingBalls,
    progress_callback: ProgressCallback,
    left: PartitionHandle,
    right: PartitionHandle,
    known: _Extremes,
) -> _Extremes:
    a, b = left.load(), right.load()
    if a is b and fits_one_tile(balls.backend, a.n_rows) and balls.distance.pairwise is None:
        # One tile gives both extremes, which is 2.4x as fast on 150 rows.
        codes, xp = a.compute_local_codes(), balls.backend.xp
        tile = balls.backend.compute_distances(a.points.rows, a.points.rows, balls.distance)
        is_intra = codes[:, None] == codes
        separation, diameter = xp.where(is_intra, np.inf, tile), xp.where(is_intra, tile, 0)
        return float(separation.min()), float(diameter.max())
    separations = balls.compute_separations(a, b, np.array(known[:1]), None, progress_callback)
    diameter = balls.compute_diameter(a, b, known[1]) if a.first_code == b.first_code else known[1]
    return float(separations[0]), diameter


def _find_matrix_extremes(matrix: DistanceMatrix, block: Block) -> _Extremes:
    xp, extremes = block.backend.xp, (math.inf, 0.0)
    clusters = xp.arange(block.n_clusters)
    tiles = zip(
        matrix.reduce_by_cluster(block, "min"), matrix.reduce_by_cluster(block, "max"), strict=True
    )
    for (tile, minima), (_, maxima) in tiles:
        codes = block.codes[tile, None]
        inter_cluster = xp.where((codes != clusters) & (codes < block.n_clusters), minima, np.inf)
        intra_cluster = xp.where(codes == clusters, maxima, 0)
        extremes = _merge_extremes(
            extremes, (float(inter_cluster.min()), float(intra_cluster.max()))
        )
    return extremes


INDEX = Index("dunn", "Dunn", 0, math.inf, True, compute_dunn, ALL_PAIRS)
