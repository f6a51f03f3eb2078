"""The local inverse Simpson index (Korsunsky and others, 2019)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.neighbors import Neighbors, compute_sort_keys
from gpu_clustval._backends.segments import split_into_tiles
from gpu_clustval._execution.arguments import check_inputs
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._execution.preparation import PreparedInput, run_with_retries
from gpu_clustval._indices.base import IndexResult, get_shared_fields
from gpu_clustval._indices.summary import format_summary
from gpu_clustval._inputs.dask.rows import compute_if_lazy
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options, check_between, check_count
from gpu_clustval._statistics.neighbors.search import (
    NeighborFinder,
    check_n_neighbors,
    check_resolution,
)
from gpu_clustval._statistics.statistics import create_statistics

_ENTROPY_TOLERANCE, _MAX_ITERATIONS = 1e-12, 100
# Distances are scaled so that the perplexity-th is 1, and clipped. Then log(beta) is in this range.
_MAX_SCALED_DISTANCE, _MIN_LOG_BETA, _MAX_LOG_BETA = 1e100, -280.0, 5.0


@dataclass(frozen=True, eq=False)
class LISIResult(IndexResult):
    """The effective number of labels among each row's neighbors.

    Attributes
    ----------
    score : float
        The median of `samples`, from 1 to the number of labels.
    clusters : ndarray of shape (n_clusters,)
        The cluster labels, sorted or in category order. Per-cluster fields have the same order.
    sizes : ndarray of shape (n_clusters,)
        The number of rows in each cluster.
    n_noise : int
        The number of rows excluded as noise.
    backend : str
        The backend that ran: "numpy" or "cupy".
    samples : ndarray of shape (n_samples,)
        Each row's LISI; NaN for noise. A lazy array for Dask input.

    See Also
    --------
    lisi : Returns this.
    """

    samples: PerRow

    __repr__ = format_summary


def lisi(
    X: Any,
    labels: Any,
    n_neighbors: int = 90,
    *,
    perplexity: float | None = None,
    metric: MetricLike = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> LISIResult:
    """Compute the local inverse Simpson index (LISI) of each row, from its exact neighbors.

    A row's neighbors have weights proportional to `exp(-beta * distance)`, with the `beta` that
    gives them the requested perplexity. Its LISI is `1 / sum(p ** 2)`, where `p` is the total
    weight of each label. It is high where batches mix, and 1 where cell types stay apart. Given the
    same neighbors, it equals scib-metrics' `lisi_knn`.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    n_neighbors : int, default 90
        The number of neighbors of each row, not counting the row itself. At least 3.
    perplexity : float, optional
        The effective number of neighbors, between 1 and `n_neighbors`. By default,
        `n_neighbors // 3`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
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
    LISIResult
        Each row's LISI, and their median.

    Raises
    ------
    ValueError
        If `n_neighbors` or `perplexity` is out of range, `X` holds NaN or infinity, or the labels
        do not match its rows. There is no weighted form.

    See Also
    --------
    nearest_neighbors : The neighbors themselves.
    batch_silhouette_score : How well batches mix within each cell type.

    References
    ----------
    I. Korsunsky and others, "Fast, sensitive and accurate integration of single-cell data with
    Harmony", Nature Methods 16, 2019.

    Examples
    --------
    >>> X = list(range(200))
    >>> round(lisi(X, ["a", "b"] * 100).score, 2)
    1.98
    >>> round(lisi(X, ["a"] * 100 + ["b"] * 100).score, 2)
    1.0
    """
    options = Options.from_arguments(locals())
    if options.sample_weight is not None:
        raise ValueError("lisi has no weighted form: omit sample_weight.")
    n_neighbors = check_count("n_neighbors", n_neighbors, minimum=3)
    if perplexity is not None:
        perplexity = check_between("perplexity", perplexity, 1, n_neighbors)
    inputs = check_inputs(X, options, {"labels": labels})
    check_n_neighbors(n_neighbors, inputs.rows.shape[0])
    work = partial(_compute_lisi, n_neighbors, perplexity or n_neighbors // 3)
    return run_with_retries(work, inputs, inputs.rows.shape[0] / 2)


def _compute_lisi(n_neighbors: int, perplexity: float, prepared: PreparedInput) -> LISIResult:
    stats = create_statistics(prepared, prepared.inputs.per_row["labels"])
    clustering, backend = stats.clustering, stats.context.backend
    check_n_neighbors(n_neighbors, clustering.n_rows - clustering.n_noise)
    check_resolution(stats)
    codes = backend.asarray(compute_if_lazy(clustering.codes))
    is_scored = to_host(codes < clustering.n_clusters)
    scored = np.flatnonzero(is_scored) if clustering.n_noise else None

    def compute_tile(neighbors: Neighbors, tile: slice) -> np.ndarray:
        weights = _compute_weights(neighbors.distances[tile], perplexity)
        return to_host(1 / _compute_simpson_index(codes[neighbors.indices[tile]], weights))

    parts: list[np.ndarray] = []
    for _, neighbors in NeighborFinder(stats).iter_neighbors(n_neighbors, scored, scored):
        tiles = split_into_tiles(backend, len(neighbors.indices), 64 * n_neighbors)
        parts += backend.map(partial(compute_tile, neighbors), tiles)
    samples = np.full(clustering.n_rows, np.nan)
    samples[is_scored] = values = np.concatenate(parts).clip(1, clustering.n_clusters)
    return LISIResult(
        score=float(np.median(values)),
        samples=stats.context.check_result_order(samples),
        **get_shared_fields(stats),
    )


def _compute_weights(distances: Array, perplexity: float) -> Array:
    """Return `exp(-beta * distances)`, normalized by row, with an entropy of `log(perplexity)`.

    Each row's `log(beta)` is found by Newton's method, safeguarded by bisection. If `perplexity` or
    more neighbors are tied for nearest, there is no solution, and the limit weights those equally.
    """
    xp, keys = get_namespace(distances), compute_sort_keys(distances)
    # Subtracting the nearest distance keeps the largest weight at 1, so no row underflows.
    gaps = xp.where(keys > keys[:, :1], distances - distances[:, :1], 0)
    scales = gaps[:, math.ceil(perplexity) - 1, None]
    is_tied = scales == 0
    with np.errstate(over="ignore"):
        scaled = xp.minimum(gaps / xp.where(is_tied, 1, scales), _MAX_SCALED_DISTANCE)
    scaled = xp.where(is_tied & (gaps > 0), _MAX_SCALED_DISTANCE, scaled)

    log_beta = xp.ones(scales.shape)
    low, high = xp.full(scales.shape, _MIN_LOG_BETA), xp.full(scales.shape, _MAX_LOG_BETA)
    for _ in range(_MAX_ITERATIONS):
        exponents = scaled * -xp.exp(log_beta)
        weights = xp.exp(exponents)
        totals, moments = weights.sum(axis=1, keepdims=True), weights * exponents
        means = moments.sum(axis=1, keepdims=True) / totals
        excess = xp.log(totals / perplexity) - means
        is_solved = is_tied | (abs(excess) < _ENTROPY_TOLERANCE)
        if bool(is_solved.all()):
            break
        # The entropy's derivative with respect to log(beta) is minus the exponents' variance.
        moments *= exponents
        variances = moments.sum(axis=1, keepdims=True) / totals - means * means
        low, high = xp.where(excess > 0, log_beta, low), xp.where(excess > 0, high, log_beta)
        newton = log_beta + excess / xp.maximum(variances, 1e-100)
        step = xp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        log_beta = xp.where(is_solved, log_beta, step)
    return weights / totals


def _compute_simpson_index(codes: Array, weights: Array) -> Array:
    """Return, for each row, the sum over its distinct `codes` of their total weight squared."""
    xp, (n_rows, n_columns) = get_namespace(codes), codes.shape
    order = xp.argsort(codes, axis=1) + n_columns * xp.arange(n_rows)[:, None]
    codes, is_last = codes.take(order), xp.ones(codes.shape, bool)
    is_last[:, :-1] = codes[:, 1:] != codes[:, :-1]
    ends = xp.flatnonzero(is_last)
    totals = weights.take(order).cumsum(axis=1).take(ends)
    totals[1:] -= xp.where(ends[1:] // n_columns == ends[:-1] // n_columns, totals[:-1], 0)
    squares = xp.zeros(codes.size)
    squares[ends] = totals * totals
    return squares.reshape(n_rows, n_columns).sum(axis=1)
