"""The row sampler. Its draws are the same for every backend, container and block size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, is_sparse, move_to_same_device, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._execution.blocks import Block, PerRow
from gpu_clustval._execution.row_subset import take_rows
from gpu_clustval._inputs.dask.rows import compute_if_lazy
from gpu_clustval._statistics.statistics import Statistics

_SPLITMIX_STEP = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_ROW_COPIES, _ROW_OVERHEAD_BYTES = 3, 64


@dataclass(frozen=True)
class Sample:
    """Sampled rows. The arrays are on the host, except `raw_rows` if drawn with `on_device`."""

    indices: np.ndarray
    raw_rows: Array
    codes: np.ndarray
    weights: np.ndarray
    keys: np.ndarray  # the selector's value for each row, such as its probability

    def take(self, positions: np.ndarray) -> "Sample":
        columns = vars(self).values()
        return Sample(*(column[move_to_same_device(positions, column)] for column in columns))


def _concatenate(arrays: Sequence[Array]) -> Array:
    if not is_sparse(arrays[0]):
        return get_namespace(arrays[0]).concatenate(arrays)
    from scipy.sparse import vstack

    return vstack(arrays, format="csr")


# Returns the positions of the selected rows in a block, and a key for each, on the backend.
type Selector = Callable[[Block], tuple[Array, Array]]


def draw_seed(rng: np.random.Generator) -> int:
    """Return a seed for `generate_row_uniforms`."""
    return int(rng.integers(1 << 62))


def generate_row_uniforms(xp: Any, seed: int, start: int, count: int) -> Array:
    """Return a number in [0, 1) for each row, which depends only on `seed` and its index."""
    return hash_to_uniforms(xp.arange(start + 1, start + count + 1, dtype=np.int64), seed)


def hash_to_uniforms(counters: Array, seed: int) -> Array:
    """Return a number in [0, 1) for each of the int64 `counters`, which are overwritten.

    It is SplitMix64 (Steele, Lea and Flood, 2014), whose state is a counter.
    """
    bits = counters.view(np.uint64)
    bits *= np.uint64(_SPLITMIX_STEP)
    bits += np.uint64(seed)
    for shift, factor in _SPLITMIX_ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    bits >>= np.uint64(11)
    return bits.view(np.int64) * 2.0**-53


def draw_samples(
    stats: Statistics,
    *selectors: Selector,
    on_device: bool = False,
    convert: Callable[[Array], Array] | None = None,
) -> list[Sample]:
    """Return a sample in row order for each selector, all from one pass.

    With `on_device`, rows on this process's GPU stay there. `convert` maps each block's rows.
    """
    download = stats.executor.is_distributed or not on_device
    draw_block = partial(_draw_block, selectors, download, convert)
    by_block = stats.executor.reduce_blocks("sampling", draw_block, add)
    by_selector = zip(*by_block, strict=True)
    return [Sample(*map(_concatenate, zip(*blocks, strict=True))) for blocks in by_selector]


def _draw_block(
    selectors: Sequence[Selector],
    download: bool,
    convert: Callable[[Array], Array] | None,
    block: Block,
) -> list[list[tuple[Array, ...]]]:
    samples = []
    for select in selectors:
        positions, keys = select(block)
        weights = np.ones(len(positions)) if block.weights is None else block.weights[positions]
        rows = block.take_rows(positions)
        rows = rows if convert is None else convert(rows)
        indices, *columns = map(to_host, (positions, block.codes[positions], weights, keys))
        samples.append((indices + block.start, to_host(rows) if download else rows, *columns))
    return [samples]


def create_selector(
    rng: np.random.Generator, row_rates: np.ndarray, weight_rates: np.ndarray
) -> Selector:
    """Return a Poisson sampler whose keys are the probabilities `row_rate + weight_rate * weight`.

    Both rates are indexed by code. Noise is sampled only if they have k + 1 entries.
    """
    return partial(select_by_weight, draw_seed(rng), row_rates, weight_rates)


def draw_indices(stats: Statistics, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of a simple random sample of the rows that are not noise."""
    clustering, n_rows = stats.clustering, stats.clustering.n_rows
    if not clustering.n_noise:
        return np.sort(rng.choice(n_rows, min(count, n_rows), replace=False))
    # Rejection sampling, with a margin of ten standard deviations.
    n_draws = (count + 10 * count**0.5 + 50) * n_rows / max(n_rows - clustering.n_noise, 1)
    indices = rng.choice(n_rows, min(int(n_draws), n_rows), replace=False)
    is_scored = gather_values(clustering.codes, indices) < clustering.n_clusters
    return np.sort(indices[is_scored][:count])


def gather_values(values: PerRow, indices: np.ndarray) -> np.ndarray:
    """Return `values[indices]` on the host."""
    return to_host(compute_if_lazy(values[move_to_same_device(indices, values)]))


def select_by_weight(
    seed: int, row_rates: np.ndarray, weight_rates: np.ndarray, block: Block
) -> tuple[Array, Array]:
    """The selector of `create_selector`."""
    xp, codes = block.backend.xp, block.codes
    if block.weights is None:
        probabilities = xp.asarray(np.append(row_rates + weight_rates, 0))[codes]
    else:
        probabilities = xp.asarray(np.append(weight_rates, 0))[codes] * block.weights
        probabilities += xp.asarray(np.append(row_rates, 0))[codes]
    uniforms = generate_row_uniforms(xp, seed, block.start, len(codes))
    positions = xp.flatnonzero(uniforms < probabilities)
    return positions, xp.minimum(probabilities[positions], 1)


def read_rows(stats: Statistics, indices: np.ndarray, on_device: bool = False) -> Sample:
    """Return the rows at the distinct `indices` in row order. Rows in memory need no pass."""
    clustering, indices = stats.clustering, np.sort(indices)
    source, weights = clustering.rows, clustering.weights
    if not source.in_memory:
        return draw_samples(stats, partial(_select_indices, indices), on_device=on_device)[0]
    rows, codes = take_rows(source, indices), gather_values(clustering.codes, indices)
    weights = np.ones(len(indices)) if weights is None else gather_values(weights, indices)
    rows = rows if on_device else to_host(rows)
    return Sample(indices, rows, codes, weights, keys=np.zeros(len(indices)))


def _select_indices(indices: np.ndarray, block: Block) -> tuple[Array, Array]:
    first, last = indices.searchsorted([block.start, block.start + len(block.codes)])
    positions = block.backend.asarray(indices[first:last] - block.start)
    return positions, np.zeros(last - first)


def get_max_sample_size(stats: Statistics, fraction: float) -> int:
    """Return how many rows can be drawn and worked on within `fraction` of the budget."""
    clustering = stats.clustering
    rows, n_rows = clustering.rows, clustering.n_rows
    if clustering.keep_sparse:
        value_bytes = 16 * rows.read_all().nnz // n_rows
    else:
        itemsize = clustering.dtype.itemsize if clustering.metric.degree else 8
        value_bytes = max(itemsize, rows.dtype.itemsize) * clustering.n_features
    row_bytes = _ROW_COPIES * (value_bytes + _ROW_OVERHEAD_BYTES)
    return stats.context.memory.grant_bytes(fraction, n_rows * row_bytes) // row_bytes
