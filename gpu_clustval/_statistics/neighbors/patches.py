"""Nested samples of the rows, in which a lower rate gives a subset, and neighbors within them."""

import math
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, is_on_device, to_host
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._execution.executor import Executor, LabelBlock
from gpu_clustval._statistics.neighbors.distances import RowDistances
from gpu_clustval._statistics.per_row import reduce_per_row
from gpu_clustval._statistics.sampling import gather_values, generate_row_uniforms, hash_to_uniforms

_TILE_ROWS = 1 << 14


class Queries(NamedTuple):
    indices: np.ndarray  # ascending
    rates: np.ndarray  # the sampling rate of each query's targets
    n_nearest: int  # including the query itself


def find_sampled_neighbors(
    distances: RowDistances, requests: list[Queries], seed: int
) -> list[np.ndarray]:
    """Return the indices of each query's nearest sampled rows, padded with its own index."""
    stats, max_rate = distances.stats, max(request.rates.max() for request in requests)
    rates = np.full(stats.clustering.n_clusters + 1, max_rate)
    sample = sample_by_cluster(stats.executor, rates, seed)
    sample_keys, results = hash_to_uniforms(sample + 1, seed), []
    for queries, rates, n_nearest in requests:
        results.append(np.tile(queries[:, None], n_nearest))
        # Each octave of rates is searched at its highest rate, and the result is then thinned.
        octaves = np.floor(np.log2(rates))
        for group in (np.flatnonzero(octaves == octave) for octave in np.unique(octaves)):
            ratio = rates[group].max() / rates[group].min()
            targets = sample[sample_keys < rates[group].max()]
            # The mean number of neighbors that is needed, plus three standard deviations.
            mean = (n_nearest - 1) * ratio
            n_neighbors = min(math.ceil(mean + 3 * (mean * (ratio - 1)) ** 0.5), len(targets) - 1)
            if n_neighbors < 1:
                continue
            indices = distances.finder.find_neighbors(n_neighbors, queries[group], targets).indices
            is_sampled = hash_to_uniforms(indices + 1, seed) < rates[group, None]
            ranks = is_sampled.cumsum(axis=1)
            rows, columns = np.nonzero(is_sampled & (ranks < n_nearest))
            results[-1][group[rows], ranks[rows, columns]] = indices[rows, columns]
    return results


def gather_labels(executor: Executor, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes and weights of the rows at `indices`, without reading X."""
    codes = gather_values(executor.codes, indices)
    if executor.weights is None:
        return codes, np.ones(len(indices))
    return codes, gather_values(executor.weights, indices)


def sample_by_cluster(executor: Executor, rates: np.ndarray, seed: int) -> np.ndarray:
    """Return the indices of the rows with a positive weight and a key below `rates[code]`."""
    return np.concatenate(reduce_per_row(executor, partial(_sample_block, rates, seed), add))


def _sample_block(rates: np.ndarray, seed: int, rows: LabelBlock) -> list[np.ndarray]:
    xp, n_rows, indices = get_namespace(rows.codes), len(rows.codes), []
    for tile in split_evenly(0, n_rows, n_rows if is_on_device(rows.codes) else _TILE_ROWS):
        limits = xp.asarray(rates)[rows.codes[tile]]
        if rows.weights is not None:
            limits *= rows.weights[tile] > 0
        keys = generate_row_uniforms(xp, seed, rows.start + tile.start, len(limits))
        indices.append(to_host(xp.flatnonzero(keys < limits)) + rows.start + tile.start)
    return indices
