"""The mean silhouette with a confidence interval, in time linear in the number of rows.

Thousands of sampled rows are scored against the clusters' coresets, at a cost independent of the
number of rows. About 100 rows are also scored exactly, and their mean error is subtracted.
"""

import math
from dataclasses import dataclass
from functools import partial
from operator import add
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._execution.blocks import Block
from gpu_clustval._indices.base import IndexResult, get_shared_fields, run_index
from gpu_clustval._indices.silhouette.api import compute_score
from gpu_clustval._indices.silhouette.approximate import (
    MAX_PAIR_FRACTION,
    ValidationSample,
    estimate_group_means,
    estimate_pair_fraction,
    fit_coresets,
    get_initial_coreset_size,
    warn_of_exact_run,
)
from gpu_clustval._indices.silhouette.sampled import Scorer
from gpu_clustval._indices.silhouette.solvers.closed_form import has_closed_form
from gpu_clustval._indices.summary import format_summary
from gpu_clustval._inputs.options import (
    DEFAULT,
    MetricLike,
    Options,
    Seed,
    check_between,
)
from gpu_clustval._statistics.sampling import Selector, create_selector, get_max_sample_size
from gpu_clustval._statistics.statistics import Statistics, check_scorable

# `CHECKED_FACTOR / tolerance` rows are scored exactly, clipped to `CHECKED_RANGE`.
CHECKED_FACTOR, CHECKED_RANGE = 0.1, (64, 900)
CHECKED_GROWTH = 4
# Such a row costs several times as much as in the exact solvers, which prune more.
MAX_CHECKED_FRACTION = 1 / 8
CORESET_ERROR_FRACTION = 0.6  # of the tolerance
VALUE_RANGE = 2
OVERSAMPLING = 1.5


@dataclass(frozen=True, eq=False)
class SilhouetteEstimate(IndexResult):
    """An estimate of the mean silhouette, with a confidence interval.

    Attributes
    ----------
    score : float
        The estimate.
    clusters : ndarray of shape (n_clusters,)
        The cluster labels, sorted or in category order. Per-cluster fields have the same order.
    sizes : ndarray of shape (n_clusters,)
        The number of rows in each cluster.
    n_noise : int
        The number of rows excluded as noise.
    backend : str
        The backend that ran: "numpy" or "cupy".
    low : float
        The lower bound of the interval. Both bounds equal `score` if it was computed exactly.
    high : float
        The upper bound of the interval.
    standard_error : float
        The standard error of `score`.
    confidence : float
        The requested confidence level.
    tolerance : float
        The requested maximum half-width.
    n_sampled : int
        The number of rows that were scored exactly.

    See Also
    --------
    estimate_silhouette : Returns this result.

    Examples
    --------
    >>> result = estimate_silhouette([0, 1, 10, 11], [0, 0, 1, 1])
    >>> result.low == result.score == result.high
    True
    """

    low: float
    high: float
    standard_error: float
    confidence: float
    tolerance: float
    n_sampled: int

    __repr__ = format_summary


def estimate_silhouette(
    X: Any,
    labels: Any,
    tolerance: float = 1e-3,
    confidence: float = 0.95,
    *,
    random_state: Seed = None,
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
) -> SilhouetteEstimate:
    """Estimate the mean silhouette, in a few passes over the rows.

    A row's value is `(b - a) / max(a, b)`, where a is its mean distance to the rest of its own
    cluster, and b its minimum mean distance to another. The range is -1 to 1; higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    tolerance : float, default 1e-3
        The maximum half-width of the confidence interval.
    confidence : float, default 0.95
        The minimum probability that the interval contains the exact score.
    random_state : int, Generator or RandomState, optional
        Seeds the random sampling. Pass an int for reproducible results.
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
    SilhouetteEstimate
        The estimate, its interval and its standard error.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    silhouette : With `tolerance=`, every row's value in linear time.

    References
    ----------
    P. J. Rousseeuw, "Silhouettes: a graphical aid to the interpretation and validation of cluster
    analysis", Journal of Computational and Applied Mathematics 20, 1987.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> labels = rng.integers(5, size=20_000)
    >>> X = rng.normal(size=(20_000, 32)) + labels[:, None]
    >>> result = estimate_silhouette(X, labels, tolerance=0.005, random_state=0)
    >>> result.high - result.low <= 0.01 and result.n_sampled < 1000
    True
    """
    options = Options.from_arguments(locals())
    tolerance = check_between("tolerance", tolerance, 0)
    confidence = check_between("confidence", confidence, 0, 1)
    task = partial(compute_estimate, tolerance=tolerance, confidence=confidence)
    return run_index(task, X, labels, options, 1 / tolerance)


class _MeanEstimate(NamedTuple):
    value: float
    standard_error: float = 0.0
    half_width: float = 0.0


def compute_estimate(stats: Statistics, tolerance: float, confidence: float) -> SilhouetteEstimate:
    result = None
    if check_scorable(stats) and not has_closed_form(stats.clustering):
        result = _estimate_by_sampling(stats, tolerance, confidence, stats.create_rng("silhouette"))
    n_scored = int(stats.clustering.sizes.sum())
    mean, n_sampled = result or (_MeanEstimate(compute_score(stats)), n_scored)
    value = min(max(mean.value, -1.0), 1.0)
    return SilhouetteEstimate(
        score=value,
        low=max(value - mean.half_width, -1.0),
        high=min(value + mean.half_width, 1.0),
        standard_error=mean.standard_error,
        confidence=confidence,
        tolerance=tolerance,
        n_sampled=n_sampled,
        **get_shared_fields(stats),
    )


def _estimate_by_sampling(
    stats: Statistics, tolerance: float, confidence: float, rng: np.random.Generator
) -> tuple[_MeanEstimate, int] | None:
    """Return the mean and the number of exact rows, or None if the exact solvers should run."""
    sizes = stats.clustering.sizes
    size, max_size = get_initial_coreset_size(tolerance), int(sizes.max())
    z, miss_count = _compute_quantiles(confidence)
    n_checked = float(np.clip(CHECKED_FACTOR / tolerance, *CHECKED_RANGE))
    min_sampled = min(VALUE_RANGE * miss_count / tolerance, sizes.sum())
    if min_sampled * estimate_pair_fraction(stats, size) > MAX_PAIR_FRACTION * sizes.sum():
        return None

    def compute_error_ratio(validation: ValidationSample) -> float:
        bias = _estimate_bias(validation, n_checked, confidence)
        return bias.half_width / CORESET_ERROR_FRACTION / tolerance

    max_checked = min(MAX_CHECKED_FRACTION * sizes.sum(), get_max_sample_size(stats, 1 / 4))
    n_checked = min(n_checked, max(max_checked, CHECKED_RANGE[0]))
    while n_checked <= max_checked:
        selector = _create_weighted_selector(stats, n_checked, rng)
        if fitted := fit_coresets(stats, size, max_size, selector, compute_error_ratio, rng):
            break
        n_checked *= CHECKED_GROWTH  # compensates for coresets that the memory limit keeps small
    else:
        warn_of_exact_run(stats)
        return None
    scorer, validation = fitted
    bias = _estimate_bias(validation, n_checked, confidence)
    allowed = math.sqrt(tolerance**2 - bias.half_width**2)
    deviation = float(validation.values.std())
    count = max((z * deviation / allowed) ** 2, VALUE_RANGE * miss_count / allowed, n_checked)
    while True:
        count *= OVERSAMPLING
        mean = _estimate_coreset_mean(stats, scorer, count, confidence, rng)
        if mean.half_width <= allowed:
            break
        count *= (mean.half_width / allowed) ** 2
    corrected = _MeanEstimate(
        mean.value - bias.value,
        math.hypot(mean.standard_error, bias.standard_error),
        math.hypot(mean.half_width, bias.half_width),
    )
    return corrected, len(validation.errors)


def _compute_quantiles(confidence: float) -> tuple[float, float]:
    """Return the normal quantile, and the largest Poisson mean consistent with a count of 0."""
    return NormalDist().inv_cdf((1 + confidence) / 2), math.log(2 / (1 - confidence))


def _create_weighted_selector(
    stats: Statistics, count: float, rng: np.random.Generator
) -> Selector:
    totals = stats.clustering.totals
    rates = np.full(len(totals), count / totals.sum())
    return create_selector(rng, rates * 0, rates)


def _estimate_bias(validation: ValidationSample, count: float, confidence: float) -> _MeanEstimate:
    """Return the mean error. The interval covers unsampled rows of twice the maximum error."""
    sample, errors = validation.sample, validation.errors
    z, miss_count = _compute_quantiles(confidence)
    (mean,), (error,) = estimate_group_means(errors, sample.weights, sample.keys, sample.codes * 0)
    t = z * (1 + (z * z + 1) / (4 * len(errors)))  # Student's quantile, to first order
    allowance = 2 * np.abs(errors).max() * miss_count / count
    return _MeanEstimate(float(mean), float(error), math.hypot(t * error, allowance))


def _estimate_coreset_mean(
    stats: Statistics, scorer: Scorer, count: float, confidence: float, rng: np.random.Generator
) -> _MeanEstimate:
    """Return the mean value of about `count` rows. The interval covers rare, unsampled rows."""
    z, miss_count = _compute_quantiles(confidence)
    total = float(stats.clustering.totals.sum())
    sum_block = partial(_sum_block, scorer, _create_weighted_selector(stats, count, rng), total)
    sums = stats.executor.reduce_blocks("silhouette", sum_block, add)
    weight, value_sum, q0, q1, q2 = sums.tolist()
    mean = value_sum / weight
    standard_error = math.sqrt(max(q2 - 2 * mean * q1 + mean**2 * q0, 0)) / weight
    is_census = q0 == 0 and weight > 1 - 1e-9
    allowance = 0 if is_census else VALUE_RANGE * miss_count / count
    return _MeanEstimate(mean, standard_error, math.hypot(z * standard_error, allowance))


def _sum_block(scorer: Scorer, selector: Selector, total: float, block: Block) -> np.ndarray:
    """Return the sums of W, W s, q, q s and q s^2 over the sampled rows.

    A row of value s, sampled with probability p, represents the fraction W of the total weight, and
    q = (1 - p) W^2 is its contribution to the variance.
    """
    rows, probabilities = selector(block)
    if not len(rows):
        return np.zeros(5)
    values = scorer.score_subset(block, rows)[0]
    fractions = (1 if block.weights is None else block.weights[rows]) / (total * probabilities)
    q = (1 - probabilities) * fractions**2
    terms = [fractions, fractions * values, q, q * values, q * values**2]
    return to_host(block.backend.xp.stack([term.sum() for term in terms]))
