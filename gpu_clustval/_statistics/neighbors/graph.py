"""Nearest-neighbor graphs of samples of rows. Distances stay on the backend; edges do not."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, move_to_same_device, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.segments import compute_offsets, compute_segment_ids, split_evenly
from gpu_clustval._execution.memory import MemoryBudget
from gpu_clustval._statistics.neighbors.spanning_tree import (
    Edges,
    PrefixSums,
    concatenate_edges,
    find_spanning_edges,
    order_by_linkage,
)

N_NEIGHBORS = 10
# Distances this close are tied, so that neither rounding nor the rows' order selects a neighbor.
TIE_TOLERANCE = 1e-9
# The transform is scaled for the clusters, so a noise row's distances may overflow to this.
MAX_DISTANCE = 1e150

# From positions in the concatenated samples to a new array of their distances to all rows of their
# own sample. Rows are padded with infinity to the size of the largest sample.
type DistanceRows = Callable[[np.ndarray], Array]


@dataclass(frozen=True, eq=False)
class NeighborGraph:
    """The disjoint graphs of several samples. A sample's equal rows are one point.

    Points are in the leaf order of the single-linkage dendrogram under mutual reachability. So the
    density-connectivity distance of points i < j is `max(heights[i + 1 : j + 1])`.
    """

    points: np.ndarray  # each row's point
    neighbors: Any  # CSR: true at each point's nearest points
    links: Any  # CSR: true between mutual neighbors, and at the nearest fifth of all neighbors
    heights: np.ndarray  # infinite at each sample's first point
    radii: np.ndarray  # (points, 2): the distances to the core neighbor (the 4th) and to the last

    @cached_property
    def samples(self) -> np.ndarray:
        """Each point's sample."""
        return np.isinf(self.heights).cumsum() - 1

    @cached_property
    def _prefix_sums(self) -> tuple[PrefixSums, PrefixSums]:
        return PrefixSums(self.heights), PrefixSums(np.roll(self.heights[::-1], 1))

    def sum_connectivity_distances(self, weights: Array) -> Array:
        """Return `distances @ weights` within each sample, in n log n."""
        sum_earlier, sum_later = self._prefix_sums
        return sum_earlier(weights) + sum_later(weights[::-1])[::-1]


def plan_graph_tiles(memory: MemoryBudget, n_rows: int, n_columns: int) -> list[slice]:
    """Split rows of `n_columns` float64 values into tiles."""
    tile_bytes = memory.grant_bytes(1 / 32, memory.backend.hardware.tile_bytes)
    return split_evenly(0, n_rows, tile_bytes // (8 * n_columns))


def build_neighbor_graph(
    distances: DistanceRows, sizes: np.ndarray, memory: MemoryBudget
) -> NeighborGraph:
    """Build the graph of samples that have `sizes` rows."""
    from scipy.sparse import csr_array

    points = _PointDistances(distances, sizes, memory)
    # Below 100 points, 10 neighbors would extend beyond the clusters, so take the square root.
    counts = np.sqrt(points.sizes - 1).astype(np.int64).clip(1, N_NEIGHBORS)[points.samples]
    ranks = np.column_stack([-(-counts // 5), -(-2 * counts // 5), counts]) - 1
    edges, radii = points.find_neighbors(ranks)
    link_radii, cores, outer_radii = radii.T
    reachability = np.maximum(edges.lengths, np.maximum(cores[edges.sources], cores[edges.targets]))
    spanning_edges = find_spanning_edges(
        edges._replace(lengths=reachability),
        outer_radii,
        points.sizes[points.samples],
        lambda sources, components: points.find_shortest_edges(sources, components, cores),
    )
    order, heights = order_by_linkage(
        spanning_edges, len(cores), compute_offsets(points.sizes)[:-1]
    )
    positions = order.argsort()

    def build_adjacency(edges: Edges) -> Any:
        cells = positions[edges.sources], positions[edges.targets]
        return csr_array((np.ones(len(edges.lengths), bool), cells), (len(order), len(order)))

    nearest = build_adjacency(edges)
    is_closest = edges.lengths <= link_radii[edges.sources] * (1 + TIE_TOLERANCE)
    links = nearest.multiply(nearest.T) + build_adjacency(edges.select(is_closest))
    return NeighborGraph(positions[points.point_of_row], nearest, links, heights, radii[order, 1:])


class _PointDistances:
    """Reductions of the distances between the distinct rows, or points, of each sample."""

    def __init__(self, distances: DistanceRows, sizes: np.ndarray, memory: MemoryBudget) -> None:
        self._distances, self._memory, self._n_columns = distances, memory, int(sizes.max())
        offsets = compute_offsets(sizes)
        rows, samples = np.arange(offsets[-1]), compute_segment_ids(offsets)
        first_equal = []
        for tile in self._plan_tiles(len(rows)):
            is_equal = distances(rows[tile]) == 0
            _set_entries(is_equal, rows[tile] - offsets[samples[tile]], True)
            first_equal.append(to_host(is_equal.argmax(axis=1)) + offsets[samples[tile]])
        self._rows, self.point_of_row = np.unique(np.concatenate(first_equal), return_inverse=True)
        self.samples = samples[self._rows]
        self.sizes = np.bincount(self.samples)
        self._columns = self._rows - offsets[self.samples]
        self._points = self._build_table(np.arange(len(self._rows)), -1)

    def _plan_tiles(self, n_rows: int) -> list[slice]:
        return plan_graph_tiles(self._memory, n_rows, self._n_columns)

    def _build_table(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        """Return one value for each point as a (samples, columns) table."""
        table = np.full((len(self.sizes), self._n_columns), fill_value, values.dtype)
        table[self.samples, self._columns] = values
        return table

    def _get_table_rows(self, table: np.ndarray, points: np.ndarray, tile: Array) -> Array:
        """Return the row of `table` for each point's sample, to broadcast against `tile`."""
        moved = move_to_same_device(table, tile)
        return moved if len(table) == 1 else moved[move_to_same_device(self.samples[points], tile)]

    def find_neighbors(self, ranks: np.ndarray) -> tuple[Edges, np.ndarray]:
        """Return each point's edges up to its last rank, with ties, and its radii at `ranks`."""
        all_points, count = np.arange(len(ranks)), int(ranks.max()) + 1
        floors = self._build_table(np.zeros(len(ranks)), np.inf)
        has_duplicates = len(ranks) < len(self.point_of_row)
        edges, radii = [], np.empty(ranks.shape)
        for tile in self._plan_tiles(len(ranks)):
            points = all_points[tile]
            values = self._distances(self._rows[points])
            xp = get_namespace(values)
            if has_duplicates:
                values += self._get_table_rows(floors, points, values)
            # A point is its own neighbor only if its sample has no other.
            _set_entries(values, self._columns[points], 2 * MAX_DISTANCE)
            nearest = np.sort(to_host(xp.partition(values, count - 1, axis=1)[:, :count]))
            radii[tile] = np.take_along_axis(nearest, ranks[tile], axis=1)
            cells = xp.flatnonzero(
                values <= move_to_same_device(radii[tile, -1:] * (1 + TIE_TOLERANCE), values)
            )
            sources, columns = np.divmod(to_host(cells), self._n_columns)
            targets = self._points[self.samples[points[sources]], columns]
            edges.append(Edges(points[sources], targets, to_host(values.ravel()[cells])))
        return concatenate_edges(edges), radii

    def find_shortest_edges(
        self, sources: np.ndarray, components: np.ndarray, cores: np.ndarray
    ) -> Edges:
        """Return each source's shortest edge to another component, under mutual reachability."""
        core_table = self._build_table(cores, np.inf)
        component_table = self._build_table(components, -1)
        edges = []
        for tile in self._plan_tiles(len(sources)):
            points = sources[tile]
            values = self._distances(self._rows[points])
            xp, own_components = (
                get_namespace(values),
                move_to_same_device(components[points, None], values),
            )
            xp.maximum(values, self._get_table_rows(core_table, points, values), out=values)
            is_internal = self._get_table_rows(component_table, points, values) == own_components
            xp.copyto(values, np.inf, where=is_internal)
            columns = values.argmin(axis=1)
            lengths = np.maximum(to_host(values[xp.arange(len(points)), columns]), cores[points])
            edges.append(
                Edges(points, self._points[self.samples[points], to_host(columns)], lengths)
            )
        return concatenate_edges(edges)


def _set_entries(tile: Array, columns: np.ndarray, value: float) -> None:
    """Set one entry in each row of `tile`."""
    tile[get_namespace(tile).arange(len(columns)), move_to_same_device(columns, tile)] = value
