"""Core distances and Prim's trees on the CPU. Clusters of similar sizes share one loop."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import is_sparse
from gpu_clustval._backends.base import Array, Backend, Distance, TreeRules
from gpu_clustval._backends.segments import split_evenly, split_into_tiles

# The tree depends on which of several equal edges comes first, so equal values must stay equal
# in any summation order. They are rounded to 36 bits (Veltkamp's splitting).
_SPLITTER = 2.0**17 + 1
_MIN_TERM = 1e-20
_MAX_PADDING_FACTOR = 1.5
_PREFETCH_ROWS = 128
# Clusters with up to this many differences are batched into one call.
_MAX_BATCHED_VALUES = 1 << 15


def compute_minimum_spanning_trees(
    backend: Backend,
    rows: Array,
    order: np.ndarray,
    offsets: np.ndarray,
    distance: Distance,
    memory: int,
    progress_callback: Callable[[float], None],
    rules: TreeRules,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """See `Backend.compute_minimum_spanning_trees`."""
    sizes, n_rows = np.diff(offsets), len(order)
    cores, parents, lengths = np.zeros(n_rows), np.arange(n_rows), np.zeros(n_rows)
    exponent = rows.shape[1] * (2 if rules.squared_cores else 1)
    classes = np.ceil(np.log(np.maximum(sizes, 1)) / np.log(_MAX_PADDING_FACTOR))
    for size_class in np.unique(classes[sizes > 1]):
        clusters = np.flatnonzero(classes == size_class)
        matrix_bytes = 8 * int(sizes[clusters].max() + 8) ** 2
        for batch in split_evenly(0, len(clusters), memory // matrix_bytes):
            starts, counts = offsets[clusters[batch], None], sizes[clusters[batch]]
            positions = np.arange(counts.max())
            is_real = positions < counts[:, None]
            members = starts + np.minimum(positions, counts[:, None] - 1)
            padded = _PaddedClusters(backend, distance, rows, order[members], counts, memory)
            fraction = float((counts**2.0).sum() / (sizes**2.0).sum())
            padded_cores = padded.compute_core_distances(exponent)
            progress_callback(fraction / 2)
            padded_parents, padded_lengths = _run_prim(
                padded.get_distance_rows,
                np.where(is_real, padded_cores, np.inf),
                rules.lowest_parent,
            )
            filled = members[is_real]
            cores[filled], lengths[filled] = padded_cores[is_real], padded_lengths[is_real]
            parents[filled] = (starts + padded_parents)[is_real]
            progress_callback(fraction / 2)
    return cores, parents, lengths


def _round_to_36_bits(values: Array) -> Array:
    split = values * _SPLITTER
    split -= split - values
    return split


class _PaddedClusters:
    """Squared distances within a few clusters: stored if they fit, and else computed on demand."""

    def __init__(
        self,
        backend: Backend,
        distance: Distance,
        rows: Array,
        members: Array,
        sizes: np.ndarray,
        memory: int,
    ) -> None:
        self.backend = backend
        self.is_euclidean = distance.kind == "euclidean"
        self.distance = Distance("sqeuclidean") if self.is_euclidean else distance
        self.rows = rows
        self.members = members
        self.sizes = sizes
        n_clusters, length = members.shape
        self.capacity = length if n_clusters > 1 else max(1, min(length, memory // (8 * length)))
        self.matrices = np.zeros((n_clusters, self.capacity, length))
        self._slots: dict[int, int] = {}
        self._free = list(range(self.capacity))
        self._cluster_rows = rows[members[0]] if self.capacity < length else None

    def _compute_squares(self, a: Array, b: Array) -> Array:
        tile = self.backend.compute_distances(a, b, self.distance)
        return _round_to_36_bits(tile if self.is_euclidean else tile * tile)

    def compute_core_distances(self, exponent: int) -> Array:
        backend = self.backend
        n_clusters, length = self.members.shape
        cores, n_features = np.zeros((n_clusters, length)), self.rows.shape[1]
        n_others = self.sizes - 1.0

        def compute_batch(batch: slice) -> None:
            points = self.rows[self.members[batch]]
            differences = points[:, :, None] - points[:, None]
            is_real = np.arange(length) <= n_others[batch, None, None]
            squares = _round_to_36_bits((differences * differences).sum(axis=3))
            self.matrices[batch] = squares * is_real
            cores[batch] = _compute_cores(self.matrices[batch], n_others[batch, None], exponent)

        def compute_tile(task: tuple[int, Array, slice]) -> None:
            cluster, points, tile = task
            squares = self._compute_squares(points[tile], points)
            if self.distance.pairwise is not None:
                np.fill_diagonal(squares[:, tile], 0)
            if self._cluster_rows is None:
                self.matrices[cluster, tile, : points.shape[0]] = squares
            cores[cluster, tile] = _compute_cores(squares, n_others[cluster], exponent)

        def iter_tiles() -> Any:
            for cluster, size in enumerate(self.sizes.tolist()):
                points = self._cluster_rows
                if points is None:
                    points = self.rows[self.members[cluster, :size]]
                # Each tile prepares the whole cluster, so wide rows need tall tiles.
                row_bytes = 16 * size // min(8, 1 + n_features // 16)
                for tile in split_into_tiles(backend, size, row_bytes):
                    yield cluster, points, tile

        values = length * length * n_features
        is_stored_dense = self._cluster_rows is None and not is_sparse(self.rows)
        if self.is_euclidean and is_stored_dense and values <= _MAX_BATCHED_VALUES:
            steps = backend.map(compute_batch, split_into_tiles(backend, n_clusters, 16 * values))
        else:
            steps = backend.map(compute_tile, iter_tiles())
        for _ in steps:
            pass
        return cores

    def get_distance_rows(self, cells: Array, keys: Array) -> Array:
        """Return the distances from a row of each cluster, by flat position, once each."""
        if self._cluster_rows is None:
            return self.matrices.reshape(-1, self.capacity).take(cells, axis=0)
        row = int(cells[0])
        if row not in self._slots:
            self._prefetch(row, keys[0].copy())
        self._free.append(self._slots.pop(row))
        return self.matrices[:, self._free[-1]]

    def _prefetch(self, row: int, keys: np.ndarray) -> None:
        """Compute the distances of `row`, and of the rows with the lowest `keys`."""
        keys[list(self._slots)] = np.inf
        keys[row] = -np.inf
        count = min(len(self._free), _PREFETCH_ROWS)
        requested = np.argpartition(keys, count - 1)[:count]
        requested = requested[keys[requested] < np.inf]
        slots = [self._free.pop() for _ in requested]
        assert self._cluster_rows is not None
        self.matrices[0, slots] = self._compute_squares(
            self._cluster_rows[requested], self._cluster_rows
        )
        self._slots.update(zip(requested.tolist(), slots, strict=True))


def _compute_cores(squares: Array, n_others: Array, exponent: int) -> Array:
    """Return the square of (mean of D ** -e) ** (-1 / e) along the last axis, skipping zeros.

    Powers are taken of ratios to the minimum D, which are in (0, 1] for any exponent e.
    """
    ratios = np.where(squares > 0, squares, np.inf)
    minima = ratios.min(axis=-1)
    minima = np.where(minima < np.inf, minima, 0)
    np.divide(minima[..., None], ratios, out=ratios)
    # Subnormal numbers are very slow, and terms this small change nothing.
    np.maximum(ratios, _MIN_TERM ** (2 / exponent), out=ratios)
    if exponent % 2:
        np.sqrt(ratios, out=ratios)
    powers = ratios.copy()
    for bit in bin(exponent if exponent % 2 else exponent // 2)[3:]:
        powers *= powers
        if bit == "1":
            powers *= ratios
    return _round_to_36_bits(minima * (powers.sum(axis=-1) / n_others) ** (-2 / exponent))


def _run_prim(
    get_distance_rows: Callable[[Array, Array], Array], cores: Array, lowest_parent: bool
) -> tuple[Array, Array]:
    """Return each row's parent and edge length. Trees start at row 0; ties go to the first row."""
    starts, current = np.arange(len(cores)) * cores.shape[1], np.zeros(len(cores), np.int64)
    outside_cores, cells = cores.copy(), starts  # inf once a row is in the tree
    keys, infinity = np.full(cores.shape, np.inf), np.full(1, np.inf)
    parents, lengths = np.zeros(cores.shape, np.int32), np.zeros(cores.shape)
    for _ in range(cores.shape[1] - 1):
        outside_cores.ravel()[cells] = keys.ravel()[cells] = infinity
        reachability = np.maximum(get_distance_rows(cells, keys), outside_cores)
        np.maximum(reachability, cores.take(cells)[:, None], out=reachability)
        newest, is_shorter = current.astype(np.int32)[:, None], reachability < keys
        if lowest_parent:
            is_shorter |= (reachability == keys) & (reachability < np.inf) & (newest < parents)
        np.copyto(parents, newest, where=is_shorter)
        np.minimum(keys, reachability, out=keys)
        current = keys.argmin(axis=1)  # a finished tree points at its root, which has no edge
        cells = starts + current
        lengths.ravel()[cells] = keys.take(cells)
    lengths[:, 0] = 0
    return parents, lengths
