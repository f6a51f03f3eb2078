"""Statistics of the features: centers, scales, principal axes and variance dominance.

An integer `sample_weight` counts as that many copies of its row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import is_sparse, move_to_same_device, to_dense, to_host
from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.columns import reduce_columns
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.segments import split_evenly, split_into_tiles
from gpu_clustval._execution.blocks import Block
from gpu_clustval._inputs.dask.rows import compute_if_lazy
from gpu_clustval._inputs.options import DEFAULT_SEED, create_rng
from gpu_clustval._statistics.geometry import check_finite
from gpu_clustval._statistics.pca import decompose_scatter
from gpu_clustval._statistics.sampling import draw_indices, generate_row_uniforms, read_rows
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import to_float64

# Maps dense float64 rows to the rows that are measured. It may modify its argument.
type Prepare = Callable[[Array], Array]

_EPSILON = float(np.finfo(np.float64).eps)
# A spread of up to this many rounding errors is no variation, as in scikit-learn's scalers.
_MAX_ROUNDING_ERRORS = 10
# Caps the columns that are gathered at once from in-memory rows, whose passes are fast.
_MAX_COLUMN_GROUP_BYTES = 1 << 26
# The dominance sample has `_DOMINANCE_VALUES` values. If that is under `_DOMINANCE_ROWS` rows, it
# grows towards them, up to `_MAX_DOMINANCE_VALUES`.
_DOMINANCE_VALUES, _MAX_DOMINANCE_VALUES = 1 << 17, 1 << 19
_DOMINANCE_ROWS, _MIN_DOMINANCE_ROWS = 256, 16
# A feature dominates with over half of all variance, and this many times the others' mean.
_MIN_DOMINANCE_RATIO = 10


@dataclass(frozen=True)
class _FeatureMoments:
    weight: float
    means: Array
    scatter: Array  # about the means: each feature's sum of squares, or the whole matrix


def _merge_moments(a: _FeatureMoments, b: _FeatureMoments) -> _FeatureMoments:
    if not (a.weight and b.weight):
        return a if a.weight else b
    weight, step = a.weight + b.weight, b.means - a.means
    between = step * step if a.scatter.ndim == 1 else step[:, None] * step
    scatter = a.scatter + b.scatter + between * (a.weight / weight * b.weight)
    return _FeatureMoments(weight, a.means + step * (b.weight / weight), scatter)


def _drop_zero_weights(raw_rows: Array, weights: Array | None) -> tuple[Array, Array | None]:
    if weights is None:
        return raw_rows, None
    is_positive = weights > 0
    return raw_rows[move_to_same_device(is_positive, raw_rows)], weights[is_positive]


def _compute_block_moments(prepare: Prepare, full_matrix: bool, block: Block) -> _FeatureMoments:
    backend = block.backend
    raw_rows, weights = _drop_zero_weights(block.raw_rows, block.weights)
    if not raw_rows.shape[0]:
        return _FeatureMoments(0, None, None)

    def compute_tile_moments(tile: slice) -> _FeatureMoments:
        rows = prepare(to_float64(backend.asarray(to_dense(raw_rows[tile]))).copy())
        if weights is None:
            weight, means = float(len(rows)), reduce_columns(backend, rows, "sum") / len(rows)
            rows -= means
        else:
            weight = float(weights[tile].sum())
            means = weights[tile] / weight @ rows
            rows -= means
            rows *= backend.xp.sqrt(weights[tile])[:, None]
        scatter = rows.T @ rows if full_matrix else reduce_columns(backend, rows**2, "sum")
        return _FeatureMoments(weight, means, scatter)

    tiles = split_into_tiles(backend, raw_rows.shape[0], 8 * raw_rows.shape[1])
    return reduce(_merge_moments, map(compute_tile_moments, tiles))


def _compute_block_ranges(block: Block) -> np.ndarray:
    backend, (rows, _) = block.backend, _drop_zero_weights(block.raw_rows, block.weights)
    if not rows.shape[0]:
        return np.tile([[np.inf], [-np.inf]], rows.shape[1])
    if is_sparse(rows):
        return np.vstack([to_dense(rows.min(axis=0)), to_dense(rows.max(axis=0))]) * 1.0
    rows = backend.asarray(rows)
    return to_host(backend.xp.stack([reduce_columns(backend, rows, end) for end in ("min", "max")]))


def _merge_ranges(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.stack([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])])


def compute_feature_ranges(stats: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's minimum and maximum, or raise if they are not finite."""
    ranges = stats.executor.reduce_blocks("ranges", _compute_block_ranges, _merge_ranges)
    if not np.isfinite(ranges).all():
        check_finite(stats.executor)
    minimums, maximums = ranges.astype(np.float64)
    return minimums, maximums


def compute_centers_and_scales(
    stats: Statistics, scaling: str, sample_fraction: float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return what scikit-learn's scaler for `scaling` subtracts, and what it divides by.

    Quartiles are computed on `sample_fraction` of the rows.
    """
    minimums, maximums = compute_feature_ranges(stats)
    ranges, clustering = maximums - minimums, stats.clustering
    epsilon = float(np.finfo(clustering.rows.precision).eps)
    if scaling == "standard":
        centers, scales = _compute_means_and_deviations(stats, minimums, ranges)
        # The mean's own error bound (Chan, Golub and LeVeque, 1983), which scikit-learn applies.
        is_constant = scales <= clustering.n_rows * _EPSILON * np.abs(centers)
    else:
        centers = minimums
        if scaling == "robust":
            lower, centers, upper = _compute_quartiles(stats, sample_fraction)
            ranges = upper - lower
        # scikit-learn's absolute tolerance, reduced if all features are small.
        scales = ranges
        is_constant = ranges <= _MAX_ROUNDING_ERRORS * _EPSILON * min(1, ranges.max())
    tolerances = _MAX_ROUNDING_ERRORS * epsilon * np.abs(centers)
    # A scale of 1 would let the rounding errors of a large constant dominate the other features.
    constant_scales = np.maximum(1, np.minimum(maximums - minimums, tolerances) / epsilon**0.5)
    return centers, np.where(is_constant | (ranges <= tolerances), constant_scales, scales)


def _scale_to_unit_range(
    backend: Backend, minimums: np.ndarray, ranges: np.ndarray, rows: Array
) -> Array:
    rows -= backend.asarray(minimums)
    rows /= backend.asarray(ranges)
    return rows


def _get_row_fractions(stats: Statistics) -> np.ndarray:
    """Return each row's fraction of the total weight, on the host."""
    n_rows, weights = stats.clustering.n_rows, stats.clustering.weights
    weights = np.ones(n_rows) if weights is None else to_host(compute_if_lazy(weights))
    return weights / weights.sum()


def _compute_means_and_deviations(
    stats: Statistics, minimums: np.ndarray, ranges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Both are computed in units of `ranges`, so that squares cannot overflow."""
    rows, ranges = stats.clustering.rows, np.where(ranges > 0, ranges, 1)
    if rows.sparse:
        matrix, fractions = _drop_zero_weights(rows.read_all(), _get_row_fractions(stats))
        features, values = matrix.indices, matrix.data / ranges[matrix.indices]
        sum_by_feature = partial(np.bincount, features, minlength=rows.shape[1])
        weights = np.repeat(np.asarray(fractions), np.diff(matrix.indptr))
        means = sum_by_feature(weights * values)
        has_zeros = sum_by_feature() < matrix.shape[0]
        zero_fractions = has_zeros * np.maximum(1 - sum_by_feature(weights), 0)
        variances = sum_by_feature(weights * (values - means[features]) ** 2)
        return means * ranges, np.sqrt(variances + zero_fractions * means**2) * ranges
    prepare = partial(_scale_to_unit_range, stats.context.backend, minimums, ranges)
    compute = partial(_compute_block_moments, prepare, False)
    moments = stats.executor.reduce_blocks("scales", compute, _merge_moments)
    deviations = np.sqrt(to_host(moments.scatter) / moments.weight)
    return minimums + to_host(moments.means) * ranges, deviations * ranges


def _read_block_columns(
    features: slice, sample_fraction: float, block: Block
) -> list[tuple[Array, Array | None]]:
    backend, weights = block.backend, block.weights
    columns = backend.asarray(to_dense(block.raw_rows[:, features]))
    if sample_fraction < 1:
        uniforms = generate_row_uniforms(backend.xp, DEFAULT_SEED, block.start, len(columns))
        is_sampled = uniforms < sample_fraction
        columns, weights = columns[is_sampled], None if weights is None else weights[is_sampled]
    return [_drop_zero_weights(columns.copy(), weights)]  # a view would keep the block in memory


def _compute_quartiles(stats: Statistics, sample_fraction: float) -> np.ndarray:
    """Return the (3, n_features) quartiles, with one pass for each group of columns that fits."""
    backend, rows = stats.context.backend, stats.clustering.rows
    xp, n_features = backend.xp, rows.shape[1]
    column_bytes = 1 + int(8 * sample_fraction * rows.shape[0])
    max_bytes = _MAX_COLUMN_GROUP_BYTES if rows.in_memory else column_bytes * n_features
    group_size = max(1, stats.context.memory.grant_bytes(1 / 8, max_bytes) // column_bytes)

    def compute_group(features: slice) -> Array:
        read = partial(_read_block_columns, features, sample_fraction)
        by_block = stats.executor.reduce_blocks("quartiles", read, add)
        blocks, block_weights = zip(*by_block, strict=True)
        columns = xp.concatenate(blocks)
        weights = None if block_weights[0] is None else xp.concatenate(block_weights)
        tiles = split_evenly(0, columns.shape[1], backend.hardware.tile_bytes // column_bytes)
        quartiles = backend.map(
            lambda tile: _interpolate_quartiles(xp, columns[:, tile], weights), tiles
        )
        return xp.concatenate(list(quartiles), axis=1)

    groups = split_evenly(0, n_features, group_size)
    return to_host(xp.concatenate(list(map(compute_group, groups)), axis=1))


def _interpolate_quartiles(xp: Any, columns: Array, weights: Array | None) -> Array:
    """Interpolate linearly, as `numpy.quantile` would among the copies that `weights` stand for."""
    values, last_index = to_float64(xp.ascontiguousarray(columns.T)), len(columns) - 1
    if weights is None:
        values, cumulative = xp.sort(values, axis=1), xp.arange(1.0, last_index + 2)[None]
    else:
        order = xp.argsort(values, axis=1)
        # Weights under 1 are relative to the smallest.
        cumulative = (weights / xp.minimum(weights.min(), 1))[order].cumsum(axis=1)
        values = xp.take_along_axis(values, order, 1)
    quartiles, features = [], xp.arange(len(values))
    for probability in (0.25, 0.5, 0.75):
        rank = probability * (cumulative[:, -1:] - 1)
        index = xp.minimum((cumulative <= rank).sum(axis=1), last_index)
        excess = rank + 1 - xp.take_along_axis(cumulative, index[:, None], 1)
        lower, upper = values[features, index], values[features, xp.minimum(index + 1, last_index)]
        quartiles.append(lower + excess[:, 0].clip(0, 1) * (upper - lower))
    return xp.stack(quartiles)


def fit_principal_axes(
    stats: Statistics, prepare: Prepare, pca: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the prepared rows' mean, and at most `min(n_rows, n_features)` axes as columns.

    `pca` is a component count, or a fraction of the variance.
    """
    n_rows, n_features = stats.clustering.rows.shape
    if n_rows < n_features:
        return _compute_axes_from_gram_matrix(stats, prepare, pca)
    stats.context.memory.require_bytes(32 * n_features**2, "the features' covariance matrix")
    compute = partial(_compute_block_moments, prepare, True)
    moments = stats.executor.reduce_blocks("principal components", compute, _merge_moments)
    axes = decompose_scatter(moments.scatter, pca)[1]
    return to_host(moments.means), _normalize_signs(axes)


def _compute_axes_from_gram_matrix(
    stats: Statistics, prepare: Prepare, pca: float
) -> tuple[np.ndarray, np.ndarray]:
    backend, (n_rows, n_features) = stats.context.backend, stats.clustering.rows.shape
    purpose = f"the principal components of {n_rows:,} rows of {n_features:,} features"
    stats.context.memory.require_bytes(32 * n_rows * n_features, purpose)
    fractions = _get_row_fractions(stats)
    sample = read_rows(stats, np.flatnonzero(fractions), on_device=True)
    rows, fractions = map(backend.asarray, (to_dense(sample.raw_rows), fractions[sample.indices]))
    del sample
    rows = prepare(to_float64(rows))  # in place, since a sample is a copy
    mean = fractions @ rows
    rows -= mean
    rows *= backend.xp.sqrt(fractions)[:, None]
    vectors = decompose_scatter(rows @ rows.T, pca)[1]
    axes, mean = to_host(backend.asarray(vectors.T) @ rows).T, to_host(mean)
    if axes.shape[1] == len(rows):
        # The last axis has no variance. With the mean in their span, the axes preserve row norms.
        axes[:, -1] = mean
    del rows
    return mean, _normalize_signs(np.linalg.qr(axes)[0])


def fit_sparse_principal_axes(
    stats: Statistics, operator: Any, n_components: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same for rows given as a SciPy `LinearOperator`, by Lanczos iteration."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import aslinearoperator, svds

    fractions = _get_row_fractions(stats)
    mean = operator.T @ fractions
    centered = subtract_row_vector(operator, mean)
    weighted = aslinearoperator(diags_array(np.sqrt(fractions))) @ centered
    start = create_rng("Lanczos").random(min(operator.shape))
    _, singular_values, axes = svds(weighted, n_components, v0=start)
    return mean, _normalize_signs(axes[np.argsort(-singular_values)].T)


def subtract_row_vector(matrix: Any, vector: np.ndarray) -> Any:
    """Return `matrix - vector` as a `LinearOperator`, which does not densify a sparse matrix."""
    from scipy.sparse.linalg import aslinearoperator

    ones = aslinearoperator(np.ones((matrix.shape[0], 1)))
    return aslinearoperator(matrix) - ones @ aslinearoperator(vector[None])


def _normalize_signs(axes: np.ndarray) -> np.ndarray:
    """Return the axes with the largest entry of each positive."""
    largest = axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])]
    return np.ascontiguousarray(axes * np.sign(largest))


def describe_dominant_feature(stats: Statistics) -> list[str]:
    """Return a note if one feature decides the distances almost alone."""
    clustering = stats.clustering
    n_features = clustering.n_features
    if not clustering.metric.degree or n_features < 2 or not clustering.n_clusters:
        return []
    count = max(_DOMINANCE_ROWS, _DOMINANCE_VALUES // n_features)
    if not clustering.keep_sparse:
        count = max(_MIN_DOMINANCE_ROWS, min(count, _MAX_DOMINANCE_VALUES // n_features))
    sample = read_rows(stats, draw_indices(stats, count, create_rng("dominance")))
    rows, weights = sample.raw_rows.astype(np.float64), sample.weights
    if not weights.any():
        return []
    rows, weights = rows[weights > 0], weights[weights > 0]
    if clustering.metric.is_angular:
        rows = stats.normalization.apply(NumpyBackend(1), rows)
    rows, fractions = rows if is_sparse(rows) else rows - rows[0], weights / weights.sum()
    rows = rows / (abs(rows).max() or 1)
    variances = fractions @ (rows * rows) - (fractions @ rows) ** 2
    top = int(variances.argmax())
    rest = variances.sum() - variances[top]
    if not variances[top] > max(rest, _MIN_DOMINANCE_RATIO * rest / (n_features - 1)):
        return []
    names, fraction = clustering.rows.feature_names, variances[top] / variances.sum()
    return [
        f"Feature {names[top] if names else top!r} holds {fraction:.0%} of the variance, so it "
        "dominates the distances. If that is only its unit, scale the features (scale='standard')."
    ]
