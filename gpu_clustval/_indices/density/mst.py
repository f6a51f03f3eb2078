"""DBCV's summary of each cluster's minimum spanning tree under mutual reachability."""

from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import is_sparse, to_host
from gpu_clustval._backends.base import Array, Backend, Distance, TreeRules
from gpu_clustval._execution.partition import Partition
from gpu_clustval._execution.progress import ProgressCallback


class TreeSummary(NamedTuple):
    """Both fields are squared distances."""

    core_distances: Array  # for each row of the partition; inf for a leaf and for a singleton
    sparseness: np.ndarray  # for each cluster


def summarize_trees(
    backend: Backend,
    distance: Distance,
    sort_rows: bool,
    rules: TreeRules,
    matrix_bytes: int,
    progress_callback: ProgressCallback,
    partition: Partition,
) -> TreeSummary:
    """Return the core distances of the MST's internal rows, and the longest edge between two.

    A tree with no such edge gives its longest edge. In a tree of two rows, both are internal.
    """
    xp, offsets = backend.xp, partition.points.offsets
    positions = xp.arange(partition.n_rows)
    order = _sort_lexicographically(xp, partition) if sort_rows else positions
    cores, parents, lengths = backend.compute_minimum_spanning_trees(
        partition.points.rows, order, offsets, distance, matrix_bytes, progress_callback, rules
    )
    roots, sizes = xp.asarray(offsets[:-1]), xp.asarray(partition.points.sizes)
    has_edge, codes = parents != positions, partition.compute_local_codes()
    # A row with a child has two edges, unless it is the root, which needs two children.
    is_internal = xp.zeros(partition.n_rows, bool)
    is_internal[parents] = True
    is_root_child = (has_edge & (parents == roots[codes])).astype(np.float64)
    is_internal[roots] = backend.reduce_segments(is_root_child, offsets, "sum") > 1

    internal_lengths = xp.where(has_edge & is_internal & is_internal[parents], lengths, -1.0)
    max_internal_lengths = backend.reduce_segments(internal_lengths, offsets, "max")
    max_lengths = backend.reduce_segments(lengths, offsets, "max")
    internal_cores = xp.empty(partition.n_rows)
    internal_cores[order] = xp.where(is_internal | (sizes == 2)[codes], cores, np.inf)
    sparseness = xp.where(max_internal_lengths < 0, max_lengths, max_internal_lengths)
    return TreeSummary(internal_cores, to_host(sparseness))


def _sort_lexicographically(xp: Any, partition: Partition) -> Array:
    """Return the order that sorts each cluster's rows, reading as few features as it can.

    With 384 features, sorting by all of them makes DBCV 1.9x as slow.
    """
    rows, codes = partition.points.rows, partition.compute_local_codes()
    if is_sparse(rows):
        return np.array(
            sorted(range(len(codes)), key=lambda i: (codes[i], _build_sparse_key(rows, i)))
        )
    n_columns = 2
    while True:
        leading = rows[:, :n_columns]
        keys = xp.empty((leading.shape[1] + 1, len(codes)))  # CuPy reads them in C order
        keys[:-1], keys[-1] = leading.T[::-1], codes
        order = xp.lexsort(keys)
        del keys
        leading = leading[order]
        tied = xp.flatnonzero((leading[1:] == leading[:-1]).all(axis=1) & (codes[1:] == codes[:-1]))
        if bool((rows[order[tied]] == rows[order[tied + 1]]).all()):
            return order
        n_columns *= 4


def _build_sparse_key(rows: Any, row: int) -> list[tuple[float, ...]]:
    """Return a key that sorts sparse rows as their dense forms would.

    The first column in which two rows differ decides. A positive value therefore sorts after any
    entry in a later column, and a negative one before it. The end of a row sorts between the two.
    """
    span = slice(rows.indptr[row], rows.indptr[row + 1])
    entries = zip(rows.indices[span].tolist(), rows.data[span].tolist(), strict=True)
    keys = [
        (1, -column, value) if value > 0 else (-1, column, value)
        for column, value in entries
        if value
    ]
    return [*keys, (0,)]
