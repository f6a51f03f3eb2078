"""Exact nearest neighbors on the tensor cores, by filtering against a shrinking limit.

The targets are visited in a quasi-random order, in rounds that double the number seen. A query's
limit is its k-th smallest distance so far, so about k targets of each round pass the filter, and
only those get a float64 distance. A query is unresolved if its candidate list overflows.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from gpu_clustval._backends.base import Array
from gpu_clustval._backends.cuda.costs import (
    count_packed_bytes,
    estimate_max_pair_steps,
    estimate_tensor_pair_steps,
)
from gpu_clustval._backends.cuda.launcher import THREADS, WARP_LANES, Launcher, divide_up
from gpu_clustval._backends.cuda.reductions.plan import TILE_QUERIES, make_groups, round_up
from gpu_clustval._backends.cuda.sources import Kernel
from gpu_clustval._backends.cuda.tensor.error_bound import compute_product_error
from gpu_clustval._backends.cuda.tensor.packing import PackedRows, pack_rows
from gpu_clustval._backends.cuda.tensor.passes import iter_launches
from gpu_clustval._backends.neighbors import Neighbors, NeighborSearch
from gpu_clustval._backends.products import estimate_median
from gpu_clustval._backends.segments import split_evenly

# As a fraction of |u|^2 + |r|^2: float32 rounding, and what three products omit.
_KEY_ERROR = 3e-6


def find_neighbors(
    launcher: Launcher,
    queries: Array,
    targets: Array,
    search: NeighborSearch,
    progress_callback: Callable[[float], None],
    search_directly: Callable[..., Neighbors],
) -> Neighbors:
    """Return `Backend.find_neighbors` by one product, three if unresolved, or `search_directly`."""
    result, unresolved = _run_pass(launcher, queries, targets, search, 1, progress_callback)
    if len(unresolved):
        arguments = launcher, queries[unresolved], targets, search
        retried, remaining = _run_pass(*arguments, 3, lambda _: None)
        result.indices[unresolved], result.distances[unresolved] = retried
        unresolved = unresolved[remaining]
    if len(unresolved):
        retried = search_directly(queries[unresolved], targets, search, lambda _: None)
        result.indices[unresolved], result.distances[unresolved] = retried
    return result


def _run_pass(
    launcher: Launcher,
    queries: Array,
    targets: Array,
    search: NeighborSearch,
    product_count: int,
    progress_callback: Callable[[float], None],
) -> tuple[Neighbors, Array]:
    """Return the neighbors, and the indices of the queries that are unresolved."""
    xp, feature_count, neighbor_count = launcher.xp, queries.shape[1], search.n_neighbors
    shape, has_low_parts = (len(queries), neighbor_count), product_count == 3
    result = Neighbors(xp.empty(shape, np.int64), xp.empty(shape, np.float64))
    limits = xp.empty(len(queries), np.float32)
    center, order = estimate_median(xp, targets), _permute_indices(launcher, len(targets))
    first_count = round_up(neighbor_count, TILE_QUERIES)
    capacity = 2 * first_count  # at least 8 standard deviations above the mean count
    list_length = capacity + neighbor_count
    max_queries, max_targets = _plan_slices(
        launcher, feature_count, has_low_parts, capacity, list_length
    )
    arithmetic_error = compute_product_error(feature_count, launcher.is_hopper) + _KEY_ERROR
    pair_steps = estimate_tensor_pair_steps(feature_count, product_count)

    def pack(rows: Array, row_indices: Array | None) -> PackedRows:
        offsets = np.array([0, len(rows if row_indices is None else row_indices)])
        return pack_rows(
            launcher, rows, offsets, center, with_low_parts=has_low_parts, row_indices=row_indices
        )

    def search_slice(span: slice) -> None:
        query_count, packed_queries = span.stop - span.start, pack(queries[span], None)
        common = {
            "feature_count": feature_count,
            "capacity": capacity,
            "limits": limits[span],
            "counts": xp.zeros(query_count, np.int32),
            "candidates": xp.empty((query_count, list_length), np.int32),
        }
        list_distances = xp.empty((query_count, list_length), np.float64)
        for start, stop in _plan_rounds(len(targets), first_count, max_targets):
            if start:
                packed_targets = pack(targets, order[start:stop])
                groups = make_groups(1, queries=query_count, targets=stop - start)
                for item_count, work_list in iter_launches(launcher, groups, pair_steps):
                    launcher.launch(
                        Kernel("tensor_neighbors", wgmma=launcher.uses_wgmma),
                        item_count,
                        **packed_queries.to_arguments("query"),
                        **packed_targets.to_arguments("target"),
                        product_count=product_count,
                        arithmetic_error=arithmetic_error,
                        list_length=list_length,
                        **work_list,
                        **common,
                    )
                del packed_targets  # before the next are allocated
            launcher.launch(
                Kernel("merge_neighbors", queries.dtype),
                divide_up(query_count * WARP_LANES, THREADS),
                queries=queries[span],
                targets=targets,
                target_indices=order[start:stop],
                query_terms=packed_queries.terms,
                query_count=query_count,
                neighbor_count=neighbor_count,
                first_target_count=0 if start else stop,
                is_squared=search.distance.kind == "sqeuclidean",
                zero_tolerance=search.zero_tolerance,
                list_distances=list_distances,
                indices=result.indices[span],
                distances=result.distances[span],
                **common,
            )
            progress_callback(query_count / len(queries) * (stop - start) / len(targets))

    for span in split_evenly(0, len(queries), max_queries):
        search_slice(span)
    return result, xp.flatnonzero(limits < 0)


def _plan_slices(
    launcher: Launcher, feature_count: int, has_low_parts: bool, capacity: int, list_length: int
) -> tuple[int, int]:
    """Return the most queries and targets that fit the scratch memory and one launch's steps."""
    packed_bytes = count_packed_bytes(feature_count, 1 + has_low_parts)
    merge_steps = estimate_max_pair_steps(feature_count, np.dtype(np.float64), "euclidean")
    max_queries = min(
        launcher.scratch_bytes // (2 * (packed_bytes + 12 * list_length)),
        int(launcher.max_steps / (capacity * (merge_steps + 4 * list_length))),
    )
    max_targets = launcher.scratch_bytes // (4 * packed_bytes)
    return max(max_queries, TILE_QUERIES), max(max_targets, TILE_QUERIES)


def _permute_indices(launcher: Launcher, count: int) -> Array:
    """Return a golden-ratio permutation, whose every prefix is spread evenly over the indices."""
    stride = round(count * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, count) != 1:
        stride += 1
    return launcher.xp.arange(count) * stride % count


def _plan_rounds(count: int, first_count: int, max_count: int) -> Iterator[tuple[int, int]]:
    start, stop = 0, first_count
    while start < count:
        yield start, min(stop, count)
        start, stop = stop, stop + min(stop, max_count)
