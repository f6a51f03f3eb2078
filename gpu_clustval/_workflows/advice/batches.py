"""Row samples of many tests in one padded array, so that one array call serves all tests.

A test's result does not depend on the other tests in its batch, except through rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpu_clustval._engine import (
    Array,
    compute_squared_norms,
    get_namespace,
    hash_to_uniforms,
    move_to_same_device,
    to_host,
)
from gpu_clustval._inputs.options import DEFAULT_SEED

_PROBE_ROWS, _MEDIAN_ROWS = 96, 31
_MIN_GRID_VALUES = 3
_MAX_COORDINATE = 1e6  # in units of the median radius, so that float32 squares stay finite


@dataclass(frozen=True, eq=False)
class RowBatch:
    """Test i owns `rows[i, :counts[i]]`. Its remaining rows are padding, with finite values."""

    rows: Array  # (tests, length, features)
    counts: np.ndarray  # (tests,)

    @classmethod
    def from_rows(cls, rows: Array) -> "RowBatch":
        """Return a batch of one test."""
        return cls(rows[None], np.array([len(rows)]))

    @classmethod
    def from_indices(cls, rows: Array, row_indices: Sequence[np.ndarray]) -> "RowBatch":
        """Copy each test's rows."""
        padded = move_to_same_device(pad_indices(row_indices), rows)
        return cls(rows.take(padded, axis=0), np.array(list(map(len, row_indices))))

    @property
    def host_mask(self) -> np.ndarray:
        """(tests, length): false for padding."""
        return np.arange(self.rows.shape[1]) < self.counts[:, None]

    @cached_property
    def mask(self) -> Array:
        """`host_mask` on the rows' device."""
        return move_to_same_device(self.host_mask, self.rows)

    def select_tests(self, tests: np.ndarray) -> "RowBatch":
        """Return the tests with these sorted, distinct indices."""
        if len(tests) == len(self.counts):
            return self
        return RowBatch(self.rows[move_to_same_device(tests, self.rows)], self.counts[tests])

    def select_probes(self, max_count: int) -> "RowBatch":
        """Return up to `max_count` evenly spaced rows of each test."""
        counts = np.minimum(self.counts, max_count)[:, None]
        positions = np.minimum(np.arange(counts.max()), counts - 1) * self.counts[:, None] // counts
        return RowBatch(take_per_test(self.rows, positions), counts[:, 0])


def pad_indices(row_indices: Sequence[np.ndarray]) -> np.ndarray:
    """Pad each test's indices with its first, to an even length that splits into two folds."""
    length = max(map(len, row_indices))
    padded = np.empty((len(row_indices), length + length % 2), np.int64)
    for target, indices in zip(padded, row_indices, strict=True):
        target[: len(indices)], target[len(indices) :] = indices, indices[0]
    return padded


def take_per_test(values: Array, positions: Array) -> Array:
    """Return `values[i, positions[i, j]]` for all i and j. `positions` may be on the host."""
    n_tests, length = values.shape[:2]
    offsets = get_namespace(positions).arange(0, n_tests * length, length)[:, None]
    flat_values = values.reshape(n_tests * length, *values.shape[2:])
    return flat_values.take(move_to_same_device(positions + offsets, values), axis=0)


def sort_masked(values: Array, mask: Array) -> Array:
    """Sort each test's values, with infinity in place of those where `mask` is false."""
    xp = get_namespace(values)
    return xp.sort(xp.where(mask, values, np.inf), axis=1)


def compute_norms(rows: Array) -> Array:
    return get_namespace(rows).sqrt(compute_squared_norms(rows))


def compute_means(rows: Array, mask: np.ndarray) -> Array:
    """Return the (tests, groups, features) means of a host (tests, groups, length) mask's rows."""
    weights = mask.astype(rows.dtype)
    weights /= np.maximum(weights.sum(axis=2, keepdims=True), 1)
    return move_to_same_device(weights, rows) @ rows


def compute_squared_distances(queries: Array, rows: Array) -> Array:
    """Return (..., queries, rows) squared distances, accurate enough to rank centered rows."""
    squares = (-2 * queries) @ rows.swapaxes(-1, -2)
    squares += compute_squared_norms(rows)[..., None, :]
    squares += compute_squared_norms(queries)[..., None]
    return get_namespace(squares).maximum(squares, 0, out=squares)


def clip_norms(batch: RowBatch, quantile: float) -> Array:
    """Return centered rows with their norms capped at `quantile`, and with zeros as padding."""
    xp, norms = get_namespace(batch.rows), compute_norms(batch.rows)
    ranks = (quantile * (batch.counts[:, None] - 1)).astype(np.int64)
    limits = take_per_test(sort_masked(norms, batch.mask), ranks)
    limits = xp.where(limits > 0, limits, 1)
    return batch.rows * (limits / xp.maximum(norms, limits) * batch.mask)[:, :, None]


def center_rows(batch: RowBatch) -> RowBatch:
    """Return each test's rows about a robust center, in units of their median distance from it."""
    xp, probes = get_namespace(batch.rows), batch.select_probes(_PROBE_ROWS)
    subset = probes.select_probes(_MEDIAN_ROWS)
    sorted_subset = sort_masked(subset.rows, subset.mask[:, :, None])
    medians = take_per_test(sorted_subset, subset.counts[:, None] // 2)
    with np.errstate(over="ignore"):
        radii = compute_norms(probes.rows - medians)
        ranks = np.column_stack([probes.counts // 2, probes.counts - 1])
        scales = take_per_test(sort_masked(radii, probes.mask), ranks)
        scales = xp.where(scales[:, :1] > 0, scales[:, :1], scales[:, 1:])
        scales = xp.where(scales > 0, scales, 1)
        weights = ((radii <= 4 * scales) & probes.mask).astype(radii.dtype)
        weights /= weights.sum(axis=1, keepdims=True)
        # A noise row may have overflowed to infinity, which a weight of 0 would turn into NaN.
        limit = float(np.finfo(radii.dtype).max)
        rows = batch.rows - weights[:, None] @ probes.rows.clip(-limit, limit, out=probes.rows)
        rows /= scales[:, :, None]
    return replace(batch, rows=rows.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=rows))


def center_sample(rows: Array) -> Array:
    """Return `center_rows` of one (rows, features) sample."""
    return center_rows(RowBatch.from_rows(rows)).rows[0]


def dither_rows(batch: RowBatch) -> RowBatch:
    """Add one step of uniform noise to features on a regular grid, whose spacing is no evidence."""
    xp, probes = get_namespace(batch.rows), batch.select_probes(_PROBE_ROWS)
    is_repeated = (probes.rows[:, 1:] == probes.rows[:, :-1]) & probes.mask[:, 1:, None]
    tests, features = xp.nonzero(is_repeated.any(axis=1))
    if not len(tests):
        return batch
    # The padding repeats a probe, so it adds only steps of 0.
    columns = xp.sort(probes.rows.swapaxes(1, 2)[tests, features], axis=1)
    steps = columns[:, 1:] - columns[:, :-1]
    positive_steps = xp.where(steps > 0, steps, np.inf)
    min_steps = positive_steps.min(axis=1)
    min_step_counts = (positive_steps < 1.01 * min_steps[:, None]).sum(axis=1)
    is_on_grid = 2 * min_step_counts > (steps > 0).sum(axis=1)
    is_on_grid &= min_step_counts >= _MIN_GRID_VALUES - 1
    n_tests, length, n_features = batch.rows.shape
    amplitudes = xp.zeros((n_tests, n_features), steps.dtype)
    amplitudes[tests, features] = xp.where(is_on_grid, min_steps, 0)
    grid_features = move_to_same_device(np.flatnonzero(to_host(amplitudes).any(axis=0)), amplitudes)
    if not len(grid_features):
        return batch
    counters = xp.arange(0, length * n_features, n_features)[:, None] + grid_features
    noise = xp.zeros((length, n_features), steps.dtype)
    noise[:, grid_features] = (hash_to_uniforms(counters, DEFAULT_SEED) - 0.5).astype(steps.dtype)
    rows = amplitudes[:, None] * noise
    rows += batch.rows
    return replace(batch, rows=rows)
