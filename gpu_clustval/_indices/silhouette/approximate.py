"""Every row's silhouette within a tolerance, in time linear in the number of rows.

Each large cluster is replaced by a coreset. A row's mean squared distance mu is known exactly for
the cluster and for the coreset, and the square root of their ratio corrects the mean distance. A
validation sample is also scored exactly, and the coresets grow until its error is within the
tolerance.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Array, Backend, Distance, QueryList, SortedRows
from gpu_clustval._backends.segments import compute_offsets, compute_segment_ids, concatenate_ranges
from gpu_clustval._errors import SlowPathWarning
from gpu_clustval._indices.silhouette.sampled import Prefilter, Scorer, create_exact_scorer
from gpu_clustval._inputs.metrics import SQUARED_EUCLIDEAN
from gpu_clustval._statistics.centroids import Centroids
from gpu_clustval._statistics.coreset import (
    Pool,
    choose_pool_size,
    create_pool_selector,
    is_stratified_in_space,
)
from gpu_clustval._statistics.sampling import (
    Sample,
    Selector,
    create_selector,
    draw_samples,
    get_max_sample_size,
)
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import compute_squared_norms

# A coreset starts with `INITIAL_SIZE_FACTOR / tolerance` rows, clipped to `INITIAL_SIZE_RANGE`.
INITIAL_SIZE_FACTOR, INITIAL_SIZE_RANGE = 0.25, (64, 1024)
MIN_CORESET_SIZE = 16  # under a low memory limit
GROWTH_RANGE = (1.3, 4)
# A pool is oversized by `POOL_HEADROOM`, so that its coreset can grow without another pass.
POOL_HEADROOM, MAX_POOL_FRACTION = 4, 1 / 8
# Above this fraction of the pairs the exact solvers are faster: they use symmetry and prune more.
MAX_PAIR_FRACTION = 1 / 4
CHECKED_PER_CLUSTER, CHECKED_BY_SIZE, MIN_CHECKED_ROWS = 32, 256, 128
# Up to this many validation rows are scored with the proven bounds only.
MAX_UNPRUNED_CHECKS = 1024
RATIO_PROBE_COUNT = 32
MARGIN_STANDARD_ERRORS = 2.5
SHORTLIST_TILES = 16
MIN_WARNING_COST = 1e12  # multiply-adds


class MeasuredError(NamedTuple):
    """The error of the approximate values on the validation sample."""

    rms: float
    cluster_mean: float  # the maximum absolute error of a cluster's mean
    n_checked: int


def _create_coreset_scorer(stats: Statistics, coresets: SortedRows) -> Scorer:
    backend, prefilter = stats.context.backend, _build_coreset_prefilter(stats, coresets)
    sum_distances = partial(_sum_distances, backend, coresets, stats.clustering.metric.distance)
    return Scorer(stats, prefilter, sum_distances, SHORTLIST_TILES * backend.hardware.tile_bytes)


def _sum_distances(
    backend: Backend, coresets: SortedRows, distance: Distance, queries: Array, pairs: QueryList
) -> Array:
    return backend.reduce_to_clusters(queries, coresets, pairs, distance)


def _build_coreset_prefilter(stats: Statistics, points: SortedRows) -> Prefilter:
    """Return a prefilter that includes the coresets' moments, if the metric is a norm."""
    prefilter, backend = Prefilter.from_moments(stats), stats.context.backend
    if not stats.clustering.metric.degree:
        return prefilter
    xp, geometry = backend.xp, stats.get_metric_geometry()
    moments = geometry.moments
    centroids = moments.anchors + moments.shifts
    shifts, squares = backend.compute_label_sums(
        points.rows, xp.arange(points.rows.shape[0]), points.offsets, centroids, points.weights
    )
    shifts /= moments.weights[:, None]
    variances = xp.maximum(squares / moments.weights - compute_squared_norms(shifts), 0)
    combined_centroids = Centroids(
        geometry.transform,
        xp.concatenate([moments.anchors, centroids]),
        xp.concatenate([moments.shifts, shifts]),
    )
    prefilter = replace(
        prefilter,
        centroids=combined_centroids.prepare_distances(backend, SQUARED_EUCLIDEAN.distance),
        variances=xp.concatenate([moments.variances, variances]),
    )
    if prefilter.radii is None:
        return prefilter

    # The ratio of the mean distance to sqrt(mu) is lowest inside the cluster. Measure it for
    # `RATIO_PROBE_COUNT` members, and double their largest deviation from 1.
    counts = np.minimum(points.sizes, RATIO_PROBE_COUNT)
    offsets = compute_offsets(counts)
    clusters, ranks = compute_segment_ids(offsets), concatenate_ranges(counts * 0, counts)
    probes = points.offsets[clusters] + ranks * points.sizes[clusters] // counts[clusters]
    probes, clusters = xp.asarray(probes), xp.asarray(clusters)
    distance = stats.clustering.metric.distance
    sums = backend.reduce_to_clusters(points.rows, points, QueryList(probes, offsets), distance)
    mu = variances[clusters] + backend.compute_centroid_distances(
        points.rows, probes, offsets, centroids, shifts, SQUARED_EUCLIDEAN.distance
    )
    ratios = sums / moments.weights[clusters] / xp.sqrt(xp.where(mu > 0, mu, 1))
    min_ratios = backend.reduce_segments(ratios, offsets, "min")
    return replace(prefilter, min_ratios=(2 * min_ratios - 1).clip(0, 1))


class ValidationSample(NamedTuple):
    """Rows scored both exactly and by coresets. `sample.keys` are inclusion probabilities."""

    sample: Sample
    values: np.ndarray  # exact
    errors: np.ndarray


def get_initial_coreset_size(tolerance: float) -> int:
    return int(np.clip(INITIAL_SIZE_FACTOR / tolerance, *INITIAL_SIZE_RANGE))


def estimate_pair_fraction(stats: Statistics, size: int) -> float:
    """Return the fraction of the exact solvers' pairs that coresets of `size` rows need."""
    sizes = stats.clustering.sizes.astype(np.float64)
    return float(sizes @ np.minimum(sizes, size) / (sizes @ sizes))


def fit_coresets(
    stats: Statistics,
    size: int,
    max_size: int,
    validation_selector: Selector,
    compute_error_ratio: Callable[[ValidationSample], float],
    rng: np.random.Generator,
) -> tuple[Scorer, ValidationSample] | None:
    """Grow the coresets until `compute_error_ratio`, measured / allowed error, is at most 1.

    Return None if that takes more than `max_size` rows per cluster, or exceeds the memory limit.
    """
    max_fitting = _get_max_coreset_size(stats)
    size, max_size = min(size, max_fitting), min(max_size, max_fitting)
    if not MIN_CORESET_SIZE <= size <= max_size:
        return None
    if not np.isfinite(stats.get_euclidean_scatter().square_sums).all():
        return None

    def get_padded_pool_size() -> int:
        needed = choose_pool_size(stats, size)
        padded = min(POOL_HEADROOM * needed, int(MAX_POOL_FRACTION * stats.clustering.sizes.mean()))
        return min(max(needed, padded), max_fitting)

    pool_selector = create_pool_selector(stats, get_padded_pool_size(), rng)
    drawn, sample = draw_samples(stats, pool_selector, validation_selector)
    pool = Pool(stats, drawn, get_padded_pool_size())
    scorer = _create_coreset_scorer(stats, pool.draw_coreset(size, rng))
    del drawn
    exact = _compute_exact_values(stats, sample, scorer.prefilter.min_ratios, rng)
    while True:
        errors = to_host(scorer.score_sample(sample)[0]) - exact
        validation = ValidationSample(sample, exact, errors)
        ratio = compute_error_ratio(validation)
        if ratio <= 1:
            return scorer, validation
        if size == max_size:
            return None
        # The error decreases as 1 / sqrt(size), and faster under spatial stratification.
        growth = 1.1 * ratio ** (1.5 if is_stratified_in_space(stats) else 2)
        size = min(int(size * np.clip(growth, *GROWTH_RANGE)), max_size)
        del scorer
        if min(choose_pool_size(stats, size), max_fitting) > pool.size:
            del pool
            pool_selector = create_pool_selector(stats, get_padded_pool_size(), rng)
            pool = Pool(stats, draw_samples(stats, pool_selector)[0], get_padded_pool_size())
        scorer = _create_coreset_scorer(stats, pool.draw_coreset(size, rng))


def _get_max_coreset_size(stats: Statistics) -> int:
    """Return the maximum number of rows per cluster within the memory limit."""
    sizes, n_rows = np.sort(stats.clustering.sizes), get_max_sample_size(stats, 1 / 2)
    smaller = sizes.cumsum() - sizes
    # If the i smallest clusters are kept in full, the others divide the remaining rows equally.
    return int(((n_rows - smaller) // np.arange(len(sizes), 0, -1)).max())


def _compute_exact_values(
    stats: Statistics, sample: Sample, min_ratios: Array, rng: np.random.Generator
) -> np.ndarray:
    """Above `MAX_UNPRUNED_CHECKS` rows, most rows use the unproven `min_ratios`, to save time."""
    if len(sample.codes) <= MAX_UNPRUNED_CHECKS:
        return to_host(create_exact_scorer(stats).score_sample(sample)[0])
    values, order = np.empty(len(sample.codes)), rng.permutation(len(sample.codes))
    for rows, ratios in (order[:CHECKED_BY_SIZE], None), (order[CHECKED_BY_SIZE:], min_ratios):
        scorer = create_exact_scorer(stats, ratios)
        values[rows] = to_host(scorer.score_sample(sample.take(rows))[0])
    return values


def fit_to_tolerance(stats: Statistics, tolerance: float) -> tuple[Scorer, MeasuredError] | None:
    """Return a coreset scorer within `tolerance`, or None if the exact solvers should run."""
    clustering = stats.clustering
    sizes, totals, kind = clustering.sizes, clustering.totals, clustering.metric.distance.kind
    is_manhattan = kind == "manhattan" or (kind == "euclidean" and clustering.n_features == 1)
    if is_manhattan and not clustering.keep_sparse:  # prefix sums are exact, and faster
        return None
    max_size = 0
    while estimate_pair_fraction(stats, larger := int(1.2 * max_size) + 8) <= MAX_PAIR_FRACTION:
        max_size = larger

    def compute_error_ratio(validation: ValidationSample) -> float:
        bound = _measure_error(validation, MARGIN_STANDARD_ERRORS)
        return max(bound.rms, bound.cluster_mean) / tolerance

    counts, fitted, rng = _count_checked_rows(stats), None, stats.create_rng("silhouette")
    if counts.sum() >= MIN_CHECKED_ROWS:
        selector = create_selector(rng, counts / sizes / 2, counts / totals / 2)
        size = get_initial_coreset_size(tolerance)
        fitted = fit_coresets(stats, size, max_size, selector, compute_error_ratio, rng)
    if fitted is None:
        if counts.sum() < MIN_CHECKED_ROWS or _get_max_coreset_size(stats) < max_size:
            warn_of_exact_run(stats)
        return None
    scorer, validation = fitted
    return scorer, _measure_error(validation, 0)


def _count_checked_rows(stats: Statistics) -> np.ndarray:
    """Return how many rows of each cluster to score exactly."""
    sizes, totals = stats.clustering.sizes, stats.clustering.totals
    # A row of any cluster may need its distances to the largest cluster.
    affordable = MAX_UNPRUNED_CHECKS * sizes.mean() / sizes.max()
    fractions = np.maximum(sizes / sizes.sum(), totals / totals.sum())
    counts = min(CHECKED_PER_CLUSTER, affordable) + CHECKED_BY_SIZE * fractions
    return counts * min(1, get_max_sample_size(stats, 1 / 4) / counts.sum())


def warn_of_exact_run(stats: Statistics) -> None:
    """Warn that the coresets exceed the memory limit, if the exact solvers will be slow."""
    sizes = stats.clustering.sizes.astype(np.float64)
    if sizes @ sizes * stats.clustering.n_features > MIN_WARNING_COST:
        warnings.warn(
            "The coresets that this tolerance needs do not fit in memory, so the silhouette is "
            "computed exactly, in quadratic time: raise memory_limit or tolerance.",
            SlowPathWarning,
            stacklevel=2,
        )


def _measure_error(validation: ValidationSample, standard_errors: float) -> MeasuredError:
    """Return the errors plus `standard_errors`. The rms is max(unweighted, weighted)."""
    sample, errors = validation.sample, validation.errors
    rms = 0.0
    for weights in (np.ones(len(errors)), sample.weights):
        mean, error = estimate_group_means(errors**2, weights, sample.keys, sample.codes * 0)
        rms = max(rms, math.sqrt(mean[0] + standard_errors * error[0]))
    means, mean_errors = estimate_group_means(errors, sample.weights, sample.keys, sample.codes)
    worst = float((np.abs(means) + standard_errors * mean_errors).max())
    return MeasuredError(rms, worst, len(errors))


def estimate_group_means(
    values: np.ndarray, weights: np.ndarray, probabilities: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's weighted mean (Hajek's estimator), and its standard error."""
    sampling_weights = weights / probabilities
    fractions = sampling_weights / np.maximum(np.bincount(groups, sampling_weights), 1e-300)[groups]
    means = np.bincount(groups, fractions * values)
    deviations = fractions * (values - means[groups])
    variances = np.bincount(groups, (1 - probabilities) * deviations**2)
    counts = np.bincount(groups)
    return means, np.sqrt(variances * counts / np.maximum(counts - 1, 1))
