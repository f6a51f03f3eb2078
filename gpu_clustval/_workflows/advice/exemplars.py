"""Rows that cover a cluster: the greedy medoids of a sample, as in the BUILD step of PAM."""

from functools import partial
from operator import add

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Array, Dataset, RowBlock, move_to_same_device, to_host
from gpu_clustval._workflows.advice.batches import (
    RowBatch,
    compute_squared_distances,
    pad_indices,
    take_per_test,
)
from gpu_clustval._workflows.advice.samples import MIN_CLUSTER_ROWS

_MAX_CANDIDATES = 256
_TIE_TOLERANCE = 1e-4  # of the total distance, so that rounding does not decide between two rows


def select_exemplars(
    batch: RowBatch, indices: np.ndarray, count: int, mask: np.ndarray
) -> list[np.ndarray]:
    """Return the `indices` of up to `count` medoids among each test's centered rows with `mask`."""
    # The rows are shuffled, so the first ones are a random subset.
    positions = (~mask).argsort(axis=1, kind="stable")[:, :_MAX_CANDIDATES]
    xp, rows = engine.get_namespace(batch.rows), take_per_test(batch.rows, positions)
    distances = xp.sqrt(compute_squared_distances(rows, rows))
    distances *= ~xp.eye(positions.shape[1], dtype=bool)
    indices, mask = (take_per_test(each, positions) for each in (indices, mask))
    return _build_medoids(distances, indices, mask, count)


def select_precomputed_exemplars(data: Dataset, count: int) -> list[np.ndarray]:
    """Return each cluster's exemplars, from the submatrix of a sample of its rows."""
    rng, rates = data.create_rng("exemplars"), MIN_CLUSTER_ROWS / data.totals
    sample = engine.draw_sample(data, rng, rates=rates, by_weight=True, convert=_drop_columns)
    order, offsets = engine.Device.for_host().group(sample.codes, data.n_clusters)
    positions = pad_indices(np.split(order, offsets[1:-1]))
    indices, mask = (
        sample.indices[positions],
        np.arange(positions.shape[1]) < np.diff(offsets)[:, None],
    )
    gather = partial(_gather_distances, sample.indices, indices)
    distances = np.concatenate(engine.reduce_blocks(data, "exemplars", gather, add))
    return _build_medoids(distances[positions], indices, mask, count)


def _drop_columns(_: engine.Device, raw_rows: Array) -> Array:
    return raw_rows[:, :0].copy()


def _gather_distances(
    sampled: np.ndarray, columns: np.ndarray, block: RowBlock
) -> list[np.ndarray]:
    """Return the distances from the block's `sampled` rows to the `columns` of their clusters."""
    first, last = sampled.searchsorted([block.start, block.start + len(block.codes)])
    rows = sampled[first:last] - block.start
    cells = rows[:, None], columns[to_host(block.codes)[rows]]
    distances = block.raw_rows[tuple(move_to_same_device(each, block.raw_rows) for each in cells)]
    return [to_host(engine.to_dense(distances)).astype(np.float64)]


def _build_medoids(
    distances: Array, indices: np.ndarray, mask: np.ndarray, count: int
) -> list[np.ndarray]:
    """Add the row that minimizes the total distance to the nearest medoid, `count` times.

    `distances` has the shape (tests, length, length), and the other two (tests, length).
    """
    xp, tests = (
        engine.get_namespace(distances),
        move_to_same_device(np.arange(len(mask)), distances),
    )
    is_valid = move_to_same_device(mask, distances)
    distances = distances * is_valid[:, None]
    nearest, is_available, medoids = distances.max(axis=1, keepdims=True), is_valid.copy(), []
    tolerance = _TIE_TOLERANCE * distances[:, 0].sum(axis=1, keepdims=True)
    for _ in range(min(count, mask.shape[1])):
        costs = xp.where(is_available, xp.minimum(distances, nearest).sum(axis=2), np.inf)
        medoids.append((costs <= costs.min(axis=1, keepdims=True) + tolerance).argmax(axis=1))
        nearest = xp.minimum(nearest, distances[tests, medoids[-1]][:, None])
        is_available[tests, medoids[-1]] = False
    selected = take_per_test(indices, to_host(xp.stack(medoids, axis=1)))
    return [rows[:size] for rows, size in zip(selected, mask.sum(axis=1), strict=True)]
