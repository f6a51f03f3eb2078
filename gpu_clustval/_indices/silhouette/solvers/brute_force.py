"""The brute-force solver: each tile of distances is computed once, and reduced along both axes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from gpu_clustval._backends.base import Array, Backend, Distance
from gpu_clustval._backends.segments import split_segments
from gpu_clustval._execution.partition import Partition, group_slices_by_cluster
from gpu_clustval._execution.progress import ProgressCallback
from gpu_clustval._statistics.nearest_clusters import TIE_TOLERANCES, Accumulator, NearestClusters

CALLS_PER_TASK = 400


def solve_by_brute_force(
    backend: Backend,
    distance: Distance,
    a: Partition,
    b: Partition,
    progress_callback: ProgressCallback,
) -> tuple[NearestClusters, NearestClusters]:
    """Solve `a`'s rows against `b`'s clusters, and the reverse. `a` may be `b`."""
    # For sparse rows, `size` counts only the stored values.
    hardware, values_per_row = backend.hardware, a.points.rows.size / a.n_rows
    # Tiles of `min_rows` amortize their array calls, and let a few thousand rows use all threads.
    pair_cost = min(values_per_row, 4096) + 60
    min_rows = math.isqrt(int(CALLS_PER_TASK * hardware.call_cost / pair_cost))
    max_rows = min(hardware.max_cross_rows, max(min_rows, a.n_rows // 3, 16))
    max_clusters = max(1, hardware.tile_bytes // (4 * max_rows))
    if a is b and a.n_rows <= max_rows and a.n_clusters <= max_clusters:
        return _solve_pair(backend, distance, [a], (0, 0))[2:]
    tiles: list[Partition] = []
    sides = []
    for partition in (a,) if a is b else (a, b):
        slices = split_segments(partition.points.offsets, max_rows, max_clusters)
        sides.append([[len(tiles) + i for i in group] for group in group_slices_by_cluster(slices)])
        tiles += map(partition.slice_rows, slices)
    accumulator = Accumulator([group for side in sides for group in side])
    solve = partial(_solve_pair, backend, distance, tiles)
    for i, j, forward, backward in backend.map(solve, iterate_slice_pairs(sides[0], sides[-1])):
        accumulator.add(i, j, forward)
        if i != j:
            accumulator.add(j, i, backward)
        multiplicity = 2 if a is b and i != j else 1
        progress_callback(multiplicity * tiles[i].n_rows * tiles[j].n_rows / (a.n_rows * b.n_rows))
    joined = [
        NearestClusters.concatenate([accumulator.results[i] for group in side for i in group])
        for side in sides
    ]
    return joined[0], joined[-1]


def iterate_slice_pairs(
    left: Sequence[Sequence[int]], right: Sequence[Sequence[int]]
) -> Iterator[tuple[int, int]]:
    """Yield pairs of slice indices, completing one pair of groups (clusters) at a time.

    If `left is right`, each unordered pair is yielded once.
    """
    for index, group in enumerate(left):
        for other in right[index:] if left is right else right:
            for i in group:
                yield from ((i, j) for j in other if left is not right or j >= i)


def _solve_pair(
    backend: Backend, distance: Distance, tiles: list[Partition], pair: tuple[int, int]
) -> tuple[int, int, NearestClusters, NearestClusters]:
    a, b = tiles[pair[0]], tiles[pair[1]]
    to_b, to_a = backend.compute_cross_sums(a.points, b.points, distance)
    forward = _reduce_sums(to_b.T, a, b)
    return *pair, forward, forward if a is b else _reduce_sums(to_a.T, b, a)


def _reduce_sums(sums: Array, queries: Partition, targets: Partition) -> NearestClusters:
    """Reduce the (rows, clusters) sums of the distances from `queries` to `targets`."""
    assigned = queries.compute_local_codes() if queries.first_code == targets.first_code else None
    tie = TIE_TOLERANCES[targets.points.centroids.dtype]
    return NearestClusters.from_means(sums / targets.totals, assigned, targets.first_code, tie)
