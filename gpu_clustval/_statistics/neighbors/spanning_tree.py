"""Minimum spanning trees under mutual reachability, and sums of path maxima along them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, move_to_same_device
from gpu_clustval._backends.base import Array


class Edges(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray
    lengths: np.ndarray

    def select(self, indices: np.ndarray) -> "Edges":
        return Edges(*(column[indices] for column in self))


def concatenate_edges(parts: list[Edges]) -> Edges:
    return Edges(*map(np.concatenate, zip(*parts, strict=True)))


def find_spanning_edges(
    candidates: Edges,
    lower_bounds: np.ndarray,
    sample_sizes: np.ndarray,
    find_shortest_edges: Callable[[np.ndarray, np.ndarray], Edges],
) -> list[Edges]:
    """Return edges that include each sample's minimum spanning tree, by Boruvka's algorithm.

    No edge from point i that is missing from `candidates` is shorter than `lower_bounds[i]`, and
    its sample has `sample_sizes[i]` points. `find_shortest_edges(points, components)` returns the
    shortest edge from each point to another component. It is called only for the points whose
    bound is inconclusive.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    components, lower_bounds, selected = np.arange(len(lower_bounds)), lower_bounds.copy(), []
    while (is_incomplete := np.bincount(components)[components] < sample_sizes).any():
        is_outgoing = components[candidates.sources] != components[candidates.targets]
        candidates = candidates.select(is_outgoing)
        minima = np.full(components.max() + 1, np.inf)
        np.minimum.at(minima, components[candidates.sources], candidates.lengths)
        if len(points := np.flatnonzero(is_incomplete & (lower_bounds < minima[components]))):
            shortest = find_shortest_edges(points, components)
            lower_bounds[points] = shortest.lengths
            np.minimum.at(minima, components[points], shortest.lengths)
            candidates = concatenate_edges([candidates, shortest])
        owners = components[candidates.sources]
        minimal = np.flatnonzero(candidates.lengths == minima[owners])
        edges = candidates.select(minimal[np.unique(owners[minimal], return_index=True)[1]])
        ends = components[edges.sources], components[edges.targets]
        merges = coo_array((np.ones(len(edges.lengths)), ends), (len(minima), len(minima)))
        components = connected_components(merges, directed=False)[1][components]
        selected.append(edges)
    return selected


def order_by_linkage(
    parts: list[Edges], n_points: int, sample_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leaf order of each sample's single-linkage dendrogram, and its heights.

    Height i is that of the merge of leaves i - 1 and i. It is infinite where a sample starts.
    """
    # Each set is a linked list of leaves, whose head is its root in the union-find forest.
    parents, tails = list(range(n_points)), list(range(n_points))
    successors, heights = [-1] * n_points, [np.inf] * n_points
    if parts:
        edges = concatenate_edges(parts)
        columns = (column.tolist() for column in edges.select(edges.lengths.argsort()))
        for first, second, length in zip(*columns, strict=True):
            while (parent := parents[first]) != first:
                parents[first] = first = parents[parent]
            while (parent := parents[second]) != second:
                parents[second] = second = parents[parent]
            if first > second:
                first, second = second, first
            if first != second:  # edges of equal length can form a cycle
                parents[second], successors[tails[first]] = first, second
                tails[first], heights[second] = tails[second], length
    order = []
    for point in sample_starts.tolist():
        while point >= 0:
            order.append(point)
            point = successors[point]
    return np.array(order), np.array(heights)[order]


class PrefixSums:
    """Computes, for each i, the sum over j < i of `weights[j] * max(heights[j + 1 : i + 1])`.

    The sum starts again at each infinite height. Back to the previous greater height, the maximum
    is `heights[i]`. From there on, it is that point's own sum.
    """

    def __init__(self, heights: np.ndarray) -> None:
        values, stack, previous_greater = heights.tolist(), [0], []
        for point, height in enumerate(values):
            if height == np.inf:
                stack = [point]
            while len(stack) > 1 and values[stack[-1]] <= height:
                stack.pop()
            previous_greater.append(stack[-1])
            stack.append(point)
        is_start = np.isinf(heights)
        self._heights = np.where(is_start, 0, heights)[:, None]
        # Pointer jumping: each table doubles the length of the chains that are summed.
        self._ancestors = [np.array(previous_greater)]
        while not is_start[ancestors := self._ancestors[-1][self._ancestors[-1]]].all():
            self._ancestors.append(ancestors)

    def __call__(self, weights: Array) -> Array:
        totals = get_namespace(weights).zeros(weights.shape)
        totals[1:] = weights[:-1].cumsum(axis=0)
        tables = move_to_same_device(np.array(self._ancestors), weights)
        sums = move_to_same_device(self._heights, weights) * (
            totals - totals.take(tables[0], axis=0)
        )
        for ancestors in tables:
            sums += sums.take(ancestors, axis=0)
        return sums
