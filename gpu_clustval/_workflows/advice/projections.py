"""Projections of batched rows on the lines and subspaces where a density minimum is likely."""

from dataclasses import replace

import numpy as np

from gpu_clustval._engine import (
    Array,
    compute_principal_axes,
    compute_squared_norms,
    get_namespace,
    move_to_same_device,
    to_host,
)
from gpu_clustval._inputs.options import create_rng
from gpu_clustval._workflows.advice.batches import (
    RowBatch,
    clip_norms,
    compute_means,
    compute_norms,
    take_per_test,
)

_CONJUGATE_GRADIENT_STEPS = 8
_MAX_COMPONENTS, _ROWS_PER_COMPONENT = 8, 12
_TWO_MEANS_STEPS, _OUTLIER_STARTS = 8, 4


def build_group_masks(batch: RowBatch, first_counts: np.ndarray) -> np.ndarray:
    """Return the (tests, 2, length) masks of each test's first `first_counts` rows and the rest."""
    is_first = np.arange(batch.rows.shape[1]) < first_counts[:, None]
    return np.stack([is_first, batch.host_mask & ~is_first], axis=1)


def fit_discriminants(batch: RowBatch, groups: np.ndarray, fisher: bool) -> tuple[Array, Array]:
    """Return the (tests, 2, features) means of `groups`, and a unit direction between them.

    The direction is the difference of the means or, with `fisher`, Fisher's linear discriminant.
    """
    xp, means = get_namespace(batch.rows), compute_means(batch.rows, groups)
    directions = means[:, 1] - means[:, 0]
    if fisher:
        residuals = (
            move_to_same_device(groups.swapaxes(1, 2).astype(means.dtype, order="C"), means) @ means
        )
        xp.subtract(batch.rows, residuals, out=residuals)
        directions = _solve_scatter(clip_norms(replace(batch, rows=residuals), 0.8), directions)
    norms = compute_norms(directions)[:, None]
    return means, directions / xp.where(norms > 0, norms, 1)


def _solve_scatter(rows: Array, targets: Array) -> Array:
    """Solve `(rows.T @ rows + ridge) x = targets` for each test by conjugate gradients.

    The few steps are exact in few features, and regularize the solution in many.
    """
    xp, n_features = get_namespace(rows), rows.shape[2]
    ridge = compute_squared_norms(rows).sum(axis=1, keepdims=True) * (1e-4 / n_features)
    solution, residual, step = xp.zeros_like(targets), targets, targets
    squared_norm = compute_squared_norms(residual)[:, None]
    tolerance = 1e-8 * squared_norm
    for _ in range(min(_CONJUGATE_GRADIENT_STEPS, n_features + 1)):
        image = ((rows @ step[:, :, None]).swapaxes(1, 2) @ rows)[:, 0] + ridge * step
        curvature = (step * image).sum(axis=1, keepdims=True)
        is_active = (squared_norm > tolerance) & (curvature > 1e-30)
        step_size = squared_norm / xp.where(is_active, curvature, np.inf)
        solution += step_size * step
        residual = residual - step_size * image
        previous = xp.where(is_active, squared_norm, np.inf)
        squared_norm = compute_squared_norms(residual)[:, None]
        step = residual + squared_norm / previous * step
    return solution


def project_on_discriminants(batch: RowBatch, groups: np.ndarray, fisher: bool) -> np.ndarray:
    """Return the (tests, length) projections of shuffled rows on `fit_discriminants`' directions.

    An overfitted direction would show a spurious minimum, so they are cross-fitted: even and odd
    rows are each projected on the other's direction.
    """
    xp, (n_tests, length, _) = get_namespace(batch.rows), batch.rows.shape
    folds = RowBatch(
        xp.concatenate([batch.rows[:, ::2], batch.rows[:, 1::2]]),
        np.concatenate([(batch.counts + 1) // 2, batch.counts // 2]),
    )
    fold_groups = np.concatenate([groups[:, :, ::2], groups[:, :, 1::2]])
    means, directions = fit_discriminants(folds, fold_groups, fisher)
    swapped = xp.concatenate([directions[n_tests:], directions[:n_tests]])[:, :, None]
    values = to_host(folds.rows @ swapped).reshape(2, n_tests, -1)
    # Both folds are measured from one point, the middle of the four means.
    means = (means[:n_tests] + means[n_tests:]).mean(axis=1, keepdims=True) / 2
    values -= to_host(xp.concatenate([means, means]) @ swapped).reshape(2, n_tests, 1)
    return values.transpose(1, 2, 0).reshape(n_tests, length)


def fit_robust_axes(batch: RowBatch, n_components: int) -> Array:
    """Return the (tests, features, components) principal axes of centered, norm-clipped rows."""
    return compute_principal_axes(clip_norms(batch, 0.5), n_components, create_rng("sketch"))


def compute_principal_components(rows: Array, n_components: int) -> np.ndarray:
    """Return one centered sample's float64 host scores, with the same signs on all backends."""
    axes = fit_robust_axes(RowBatch.from_rows(rows), max(n_components, _MAX_COMPONENTS))
    scores = to_host((rows @ axes[0])[:, :n_components]).astype(np.float64)
    return scores * np.where((scores**3).sum(axis=0) < 0, -1, 1)


def fit_two_means(batch: RowBatch) -> Array:
    """Return the (tests, features, 1) normals of the best 2-means boundaries of centered rows.

    It runs on whitened principal components, so that a long axis has no advantage. A test uses one
    component for each `_ROWS_PER_COMPONENT` rows, because more would overfit.
    """
    xp, counts = get_namespace(batch.rows), batch.counts[:, None]
    axes = fit_robust_axes(batch, _MAX_COMPONENTS)
    is_used = np.arange(axes.shape[2]) < np.maximum(counts // _ROWS_PER_COMPONENT, 2)
    axes = axes * move_to_same_device(is_used[:, None], axes)
    scores = replace(batch, rows=(batch.rows @ axes).astype(np.float64))
    mask, clipped = batch.mask[:, :, None].astype(np.float64), clip_norms(scores, 0.97)
    clipped -= mask * compute_means(clipped, batch.host_mask[:, None])
    eigenvalues, eigenvectors = np.linalg.eigh(to_host(clipped.swapaxes(1, 2) @ clipped))
    variances = (eigenvalues + 1e-6 * eigenvalues[:, -1:]) / counts + 1e-300
    whitening = move_to_same_device(eigenvectors / np.sqrt(variances)[:, None], clipped)
    whitened = clipped @ whitening
    columns = xp.ascontiguousarray(whitened.swapaxes(1, 2))

    # A start along each axis finds groups of similar size, and one at an outlier a small group.
    by_norm = xp.argsort(xp.where(batch.mask, compute_squared_norms(whitened), np.inf), axis=1)
    ranks = np.maximum(counts - (1 + counts // 50) * np.arange(1, _OUTLIER_STARTS + 1), 0)
    outliers = take_per_test(whitened, take_per_test(by_norm, ranks))
    is_near_outlier = outliers @ columns > compute_squared_norms(outliers)[:, :, None] / 2
    sides = xp.concatenate([columns > 0, is_near_outlier], axis=1)
    min_fractions = move_to_same_device(1 / counts[:, :, None].clip(2), columns)
    max_fractions = 1 - min_fractions
    terms = xp.concatenate([whitened, mask], axis=2) * min_fractions
    for _ in range(_TWO_MEANS_STEPS):
        sums = sides.astype(np.float64) @ terms
        fractions = xp.minimum(xp.maximum(sums[:, :, -1:], min_fractions), max_fractions)
        balances = fractions * (1 - fractions)
        lines = sums[:, :, :-1] / balances  # from one side's mean to the other's
        squared_norms = compute_squared_norms(lines)[:, :, None]
        sides = lines @ columns > squared_norms * (0.5 - fractions)
    best_lines = take_per_test(lines, (squared_norms * balances).argmax(axis=1)).swapaxes(1, 2)
    normals = axes.astype(np.float64) @ (whitening @ best_lines)
    norms = compute_norms(normals[:, :, 0])[:, None, None]
    return (normals / xp.where(norms > 0, norms, 1)).astype(axes.dtype)
