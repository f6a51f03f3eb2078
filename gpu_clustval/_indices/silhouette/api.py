"""The silhouette (Rousseeuw, 1987)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_dense, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._execution.blocks import Block, PerRow
from gpu_clustval._execution.preparation import ALL_PAIRS
from gpu_clustval._indices.base import Index, IndexResult, get_shared_fields, run_index
from gpu_clustval._indices.silhouette.approximate import (
    MeasuredError,
    fit_to_tolerance,
)
from gpu_clustval._indices.silhouette.exact import compute_exact_silhouettes
from gpu_clustval._indices.silhouette.sampled import compute_exact_rows
from gpu_clustval._indices.silhouette.solvers.closed_form import (
    has_closed_form,
    make_closed_form_scorer,
)
from gpu_clustval._indices.summary import format_summary
from gpu_clustval._inputs.options import (
    DEFAULT,
    MetricLike,
    Options,
    Seed,
    check_between,
    check_count,
)
from gpu_clustval._statistics.sampling import (
    draw_indices,
    gather_values,
    get_max_sample_size,
    read_rows,
)
from gpu_clustval._statistics.statistics import Statistics, check_scorable, decode_labels


@dataclass(frozen=True, eq=False)
class SilhouetteResult(IndexResult):
    """The silhouette of a clustering, by row and by cluster.

    Attributes
    ----------
    score : float
        The mean value of the rows that are not noise.
    clusters : ndarray of shape (n_clusters,)
        The cluster labels, sorted or in category order. Per-cluster fields have the same order.
    sizes : ndarray of shape (n_clusters,)
        The number of rows in each cluster.
    n_noise : int
        The number of rows excluded as noise.
    backend : str
        The backend that ran: "numpy" or "cupy".
    samples : ndarray of shape (n_samples,)
        Each row's value; 0 for noise and for a singleton. A lazy array for Dask input.
    neighbor : ndarray of shape (n_samples,)
        The label of each row's nearest other cluster. Noise rows have the noise label.
    cluster_scores : ndarray of shape (n_clusters,)
        Each cluster's mean value.
    codes : ndarray of shape (n_samples,)
        Each row's index in `clusters`; `n_clusters` for noise.
    rms_error : float
        With a `tolerance`, the measured rms error of `samples`. It is 0 if they are exact.
    cluster_error : float
        Likewise, the maximum error of `cluster_scores`.
    n_checked : int
        The size of the validation sample that measured those errors. It is 0 if all rows are exact.

    See Also
    --------
    silhouette : Returns this result.

    Examples
    --------
    >>> silhouette([0, 1, 10, 14], [0, 0, 1, 1]).cluster_scores.round(2).tolist()
    [0.91, 0.64]
    """

    samples: PerRow
    neighbor: PerRow
    cluster_scores: np.ndarray
    codes: PerRow
    rms_error: float = 0.0
    cluster_error: float = 0.0
    n_checked: int = 0

    __repr__ = format_summary


def silhouette(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    tolerance: float | None = None,
    random_state: Seed = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> SilhouetteResult:
    """Compute the silhouette, with each row's value and nearest other cluster.

    A row's value is `(b - a) / max(a, b)`, where a is its mean distance to the rest of its own
    cluster, and b its minimum mean distance to another. The range is -1 to 1; higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    tolerance : float, optional
        The maximum rms error of the rows' values, and error of each cluster's mean, such as 1e-3.
        It makes the time linear in `n_samples`. By default, the values are exact.
    random_state : int, Generator or RandomState, optional
        Seeds the random sampling. Pass an int for reproducible results.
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
    SilhouetteResult
        The score, each row's value and neighbor, each cluster's mean, and any measured error.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    silhouette_score : The mean alone.
    estimate_silhouette : The mean within a confidence interval, much faster.

    References
    ----------
    P. J. Rousseeuw, "Silhouettes: a graphical aid to the interpretation and validation of cluster
    analysis", Journal of Computational and Applied Mathematics 20, 1987.

    Examples
    --------
    >>> silhouette([0, 1, 10, 11], ["a", "a", "b", "b"]).neighbor.tolist()
    ['b', 'b', 'a', 'a']
    """
    options = Options.from_arguments(locals())
    task = partial(_compute_result, tolerance=tolerance)
    return run_index(task, X, labels, options, _estimate_cost(tolerance))


def silhouette_samples(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    tolerance: float | None = None,
    random_state: Seed = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> PerRow:
    """Compute each row's silhouette.

    It is `(b - a) / max(a, b)`, where a is the row's mean distance to the rest of its own cluster,
    and b its minimum mean distance to another. It ranges from -1 to 1, and higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    tolerance : float, optional
        The maximum rms error of the rows' values, and error of each cluster's mean, such as 1e-3.
        It makes the time linear in `n_samples`. By default, the values are exact.
    random_state : int, Generator or RandomState, optional
        Seeds the random sampling. Pass an int for reproducible results.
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
    ndarray of shape (n_samples,)
        The values in float64; 0 for noise and for a singleton. A lazy array for Dask input.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    silhouette : Also gives each row's neighbor, and the error under a `tolerance`.

    References
    ----------
    P. J. Rousseeuw, "Silhouettes: a graphical aid to the interpretation and validation of cluster
    analysis", Journal of Computational and Applied Mathematics 20, 1987.

    Examples
    --------
    >>> silhouette_samples([0, 1, 10, 11], [0, 0, 1, 1]).round(3).tolist()
    [0.905, 0.895, 0.895, 0.905]
    """
    options = Options.from_arguments(locals())
    task = partial(_compute_samples, tolerance=tolerance)
    return run_index(task, X, labels, options, _estimate_cost(tolerance))


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    sample_size: int | None = None,
    tolerance: float | None = None,
    random_state: Seed = None,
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
    """Compute the mean silhouette of the rows that are not noise.

    A row's value is `(b - a) / max(a, b)`, where a is its mean distance to the rest of its own
    cluster, and b its minimum mean distance to another. The range is -1 to 1; higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    sample_size : int, optional
        Sample this many rows, and score them against all rows, so that the mean is unbiased. With
        `convention="sklearn"` they are scored against the sample only.
    tolerance : float, optional
        The maximum rms error of the rows' values, and error of each cluster's mean, such as 1e-3.
        It makes the time linear in `n_samples`. By default, the values are exact.
    random_state : int, Generator or RandomState, optional
        Seeds the random sampling. Pass an int for reproducible results.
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
        The mean, weighted by any `sample_weight`.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    silhouette : Also gives each row's value and each cluster's mean.
    estimate_silhouette : The mean within a confidence interval, much faster.

    References
    ----------
    P. J. Rousseeuw, "Silhouettes: a graphical aid to the interpretation and validation of cluster
    analysis", Journal of Computational and Applied Mathematics 20, 1987.

    Examples
    --------
    >>> round(silhouette_score([0, 1, 10, 11], [0, 0, 1, 1]), 6)
    0.899749
    """
    options = Options.from_arguments(locals())
    if sample_size is None:
        task = partial(compute_score, tolerance=tolerance)
        return run_index(task, X, labels, options, _estimate_cost(tolerance))
    if tolerance is not None:
        raise ValueError("sample_size= and tolerance= are mutually exclusive: omit one of them.")
    count = check_count("sample_size", sample_size)
    return run_index(partial(_compute_sampled_score, count), X, labels, options, float(count))


class ScoredRows(NamedTuple):
    values: PerRow
    neighbors: PerRow  # cluster codes
    error: MeasuredError | None = None  # None if the values are exact


def _estimate_cost(tolerance: float | None) -> float | None:
    """Validate `tolerance`, and return the approximate number of distances per row."""
    return ALL_PAIRS if tolerance is None else 1 / check_between("tolerance", tolerance, 0)


def compute_score(stats: Statistics, tolerance: float | None = None) -> float:
    values = compute_row_silhouettes(stats, tolerance).values
    return float(sum_by_cluster(stats, values).sum() / (stats.clustering.totals.sum() or 1))


def _compute_samples(stats: Statistics, tolerance: float | None) -> PerRow:
    values = compute_row_silhouettes(stats, tolerance).values
    return stats.context.check_result_order(to_host(values))


def _compute_result(stats: Statistics, tolerance: float | None) -> SilhouetteResult:
    return build_result(stats, *compute_row_silhouettes(stats, tolerance))


def compute_row_silhouettes(stats: Statistics, tolerance: float | None = None) -> ScoredRows:
    """Return every row's value and neighbor, on the backend or in Dask arrays."""
    if not check_scorable(stats):
        return _score_blocks(stats, _fill_unscored_block)
    if has_closed_form(stats.clustering):
        return _score_blocks(stats, make_closed_form_scorer(stats))
    if tolerance and (fitted := fit_to_tolerance(stats, tolerance)):
        scorer, error = fitted
        return _score_blocks(stats, scorer.score_block)._replace(error=error)
    return ScoredRows(*compute_exact_silhouettes(stats))


def _score_blocks(stats: Statistics, scorer: Callable[[Block], tuple[Array, Array]]) -> ScoredRows:
    dtypes = (np.float64, np.int32)
    return ScoredRows(*stats.executor.map_rows_on_backend("silhouette", scorer, dtypes))


def _fill_unscored_block(block: Block) -> tuple[Array, Array]:
    return block.backend.xp.zeros(len(block.codes)), block.codes


def build_result(
    stats: Statistics, values: PerRow, neighbors: PerRow, error: MeasuredError | None = None
) -> SilhouetteResult:
    clustering, error = stats.clustering, error or MeasuredError(0.0, 0.0, 0)
    sums, check_order = sum_by_cluster(stats, values), stats.context.check_result_order
    return SilhouetteResult(
        score=float(sums.sum() / (clustering.totals.sum() or 1)),
        samples=check_order(to_host(values)),
        neighbor=check_order(decode_labels(stats, to_host(neighbors))),
        cluster_scores=sums / clustering.totals,
        codes=check_order(stats.executor.get_host_codes()),
        rms_error=error.rms,
        cluster_error=error.cluster_mean,
        n_checked=error.n_checked,
        **get_shared_fields(stats),
    )


def sum_by_cluster(stats: Statistics, values: PerRow) -> np.ndarray:
    """Return each cluster's weighted sum of per-row values."""
    return stats.executor.sum_by_cluster(stats.clustering.n_clusters, values)


def _compute_sampled_score(count: int, stats: Statistics) -> float:
    """Return the mean value of `count` sampled rows, scored against all rows."""
    clustering = stats.clustering
    if clustering.convention.sample_within and count < clustering.n_rows:
        return _score_within_sample(count, stats)
    if count >= clustering.sizes.sum() or not check_scorable(stats) or has_closed_form(clustering):
        return compute_score(stats)
    indices = draw_indices(stats, count, stats.create_rng("silhouette"))
    weights = None if clustering.weights is None else gather_values(clustering.weights, indices)
    if weights is not None and not weights.any():
        raise ValueError(f"All {count} sampled rows have weight 0: raise sample_size.")
    return float(np.average(compute_exact_rows(stats, indices)[0], weights=weights))


def _score_within_sample(count: int, stats: Statistics) -> float:
    """Draw the same sample as scikit-learn, and score it against itself."""
    clustering, options = stats.clustering, stats.context.options
    rng: Any = options.random_state
    if not hasattr(rng, "permutation"):
        rng = np.random if rng is None else np.random.RandomState(rng)
    indices = rng.permutation(clustering.n_rows)[:count]
    rows, weights = clustering.rows, clustering.weights
    if clustering.metric.has_features and count > get_max_sample_size(stats, 1 / 2):
        # The sample does not fit in memory: stream X, with all other rows labeled as noise.
        codes = np.full(clustering.n_rows, clustering.n_clusters, np.int32)
        codes[indices] = gather_values(clustering.codes, indices)
    else:
        sample = read_rows(stats, indices)
        rows = sample.raw_rows[:, 0] if rows.one_dimensional else sample.raw_rows
        codes, weights = sample.codes, None if weights is None else sample.weights
        if not clustering.metric.has_features:
            rows = to_dense(sample.raw_rows[:, sample.indices])
    options = replace(options, noise=clustering.n_clusters, sample_weight=weights, use_rep=None)
    return run_index(compute_score, rows, codes, options, ALL_PAIRS)


INDEX = Index("silhouette", "Silhouette", -1, 1, True, compute_score, ALL_PAIRS)
