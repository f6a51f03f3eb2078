"""The Manhattan silhouette from sorted coordinates, in time linear in the number of rows.

The distance is a sum over features. For one feature, sort the rows and split them into buckets of
`BUCKET_ROWS` consecutive coordinates. For an x in the bucket [low, high], a cluster's weight below
the bucket can be moved to low, and its weight above to high, which changes the sum by a constant:

    sum of w |x - y| = sum over the bucket's y of w |x - y|
                       + (x - low) weight_below + (high - x) weight_above + moved

Prefix sums over the buckets give the last three terms, and one small matrix product per bucket the
first. Every term is positive, so there is no cancellation under any offset.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.segments import split_evenly, split_segments
from gpu_clustval._execution.partition import Partition
from gpu_clustval._execution.progress import ProgressCallback, scale_progress
from gpu_clustval._statistics.nearest_clusters import TIE_TOLERANCES, NearestClusters, keep_nearer

# Elementwise passes per sorted coordinate, and per pair of a coordinate and a cluster.
SORT_PASSES, CLUSTER_PASSES = 250, 7
CALLS_PER_TASK = 60
BUCKET_ROWS = 24  # smaller buckets lengthen the prefix sums, and larger ones the products
MAX_CLUSTERS = 256  # codes are uint8
MAX_FEATURES = 32  # whose sums are added in the rows' own precision
MAX_BUCKETS = 65_535  # per batched product: the maximum z dimension of a CUDA grid
MIN_ROW_MAJOR_CLUSTERS = 64  # NumPy reduces shorter rows faster in column-major order
MIN_THREADED_BYTES = 1 << 24  # below this, one thread processes one feature at a time
MIN_TILE_BYTES = 1 << 19
SPARE_ROW_BYTES = 32  # the partition's budget per row, in addition to its values


class Workspace(NamedTuple):
    """The backend, the row format, and the working memory in bytes."""

    backend: Backend
    n_features: int
    itemsize: int
    memory: int

    @classmethod
    def from_partition(cls, backend: Backend, partition: Partition, memory: int) -> "Workspace":
        return cls(backend, partition.points.rows.shape[1], partition.points.rows.itemsize, memory)


class _Chunking(NamedTuple):
    """The numbers of rows, clusters and features that are processed at once."""

    rows: int
    clusters: int
    features: int
    fits: bool


def _plan_chunks(space: Workspace, n_rows: int, sizes: np.ndarray, may_slice: bool) -> _Chunking:
    """Maximize the clusters per group, since each group sorts the rows again.

    If `may_slice`, a group is sorted with at least three times its own rows, instead of with all.
    """
    memory = space.memory + SPARE_ROW_BYTES * n_rows
    min_features = min(space.n_features, 2 if space.memory > MIN_THREADED_BYTES else 1)
    n_groups = math.ceil(len(sizes) / MAX_CLUSTERS)
    while True:
        clusters = math.ceil(len(sizes) / n_groups)
        feature_bytes = (space.itemsize + 2) * _pad_cluster_count(clusters) + 32
        sums_bytes = 8 * _pad_cluster_count(clusters) if space.n_features > min_features else 0
        max_rows = memory // (min_features * feature_bytes + sums_bytes)
        min_rows = min(n_rows, math.ceil(4 * clusters * sizes.mean())) if may_slice else n_rows
        if max_rows >= min_rows or clusters <= 2:
            break
        n_groups = math.ceil(1.2 * n_groups)
    rows = min(n_rows, max(max_rows, min_rows))
    features = min((memory // rows - sums_bytes) // feature_bytes, space.n_features, MAX_FEATURES)
    return _Chunking(rows, clusters, max(1, features), features > 0)


def _pad_cluster_count(n_clusters: int) -> int:
    """Return a table's column count: even for the complex view, and aligned for `take`."""
    return 2 if n_clusters <= 2 else 4 * math.ceil(n_clusters / 4)


def estimate_prefix_sums_cost(space: Workspace, sizes: np.ndarray, max_rows: int) -> float:
    """Return the cost of `solve_by_prefix_sums` on all pairs of partitions of up to `max_rows`."""
    n_partitions = math.ceil(sizes.sum() / max_rows)
    n_rows, sizes = max_rows * min(n_partitions, 2), sizes[: math.ceil(len(sizes) / n_partitions)]
    plan = _plan_chunks(space, n_rows, sizes, may_slice=True)
    return n_partitions**2 * _estimate_cost(space, plan, n_rows, len(sizes))


def estimate_columns_cost(space: Workspace, sizes: np.ndarray) -> float:
    """Return the cost of `solve_by_columns` on all rows."""
    plan = _plan_chunks(space, int(sizes.sum()), sizes, may_slice=False)
    return _estimate_cost(space, plan, plan.rows, len(sizes)) if plan.fits else np.inf


def _estimate_cost(space: Workspace, plan: _Chunking, n_rows: int, n_clusters: int) -> float:
    n_sorted = n_rows * space.n_features * math.ceil(n_clusters / plan.clusters)
    passes = n_sorted * (SORT_PASSES + CLUSTER_PASSES * plan.clusters)
    calls = n_sorted / (plan.rows * plan.features) * CALLS_PER_TASK
    return passes * space.backend.hardware.element_cost + calls * space.backend.hardware.call_cost


def solve_by_prefix_sums(
    space: Workspace, a: Partition, b: Partition, progress_callback: ProgressCallback
) -> tuple[NearestClusters, NearestClusters]:
    """Solve `a`'s rows against `b`'s clusters, and the reverse. `a` may be `b`."""
    if a is not b:
        progress = scale_progress(progress_callback, 1 / 2)
        forward = reduce(keep_nearer, _solve_queries(space, a, b, progress))
        return forward, reduce(keep_nearer, _solve_queries(space, b, a, progress))
    if _plan_chunks(space, a.n_rows, a.points.sizes, may_slice=True).rows == a.n_rows:
        result = solve_by_columns(space, a, [a.points.rows], progress_callback)
    else:
        result = reduce(keep_nearer, _solve_queries(space, a, a, progress_callback))
    return result, result


class _Layout(NamedTuple):
    """Rows that are sorted together: the members of `group`, and the queries."""

    group: Partition
    first_member: int
    first_query: int  # the queries are the last rows
    assigned: Array  # the queries' codes
    columns: Iterable[Array]  # the rows' values, a few features at a time
    max_features: int


def solve_by_columns(
    space: Workspace,
    partition: Partition,
    columns: Iterable[Array],
    progress_callback: ProgressCallback,
) -> NearestClusters:
    """Solve rows that arrive as blocks of `columns`, which each group of clusters reads again."""
    assigned = partition.compute_local_codes() + partition.first_code
    plan = _plan_chunks(space, partition.n_rows, partition.points.sizes, may_slice=False)
    spans = split_segments(partition.points.offsets, partition.n_rows, plan.clusters)
    layouts = (
        _Layout(partition.slice_rows(span), span.start, 0, assigned, columns, plan.features)
        for span in spans
    )
    progress = scale_progress(progress_callback, 1 / len(spans))
    return reduce(keep_nearer, (_solve_layout(space, layout, progress) for layout in layouts))


def _solve_queries(
    space: Workspace, queries: Partition, targets: Partition, progress_callback: ProgressCallback
) -> Iterator[NearestClusters]:
    """Yield the result against each group of target clusters, sorted with each query slice."""
    points, assigned = targets.points, queries.compute_local_codes() + queries.first_code
    plan = _plan_chunks(space, queries.n_rows + targets.n_rows, points.sizes, may_slice=True)
    max_group_rows = targets.n_rows if plan.rows > targets.n_rows else plan.rows // 2
    spans = split_segments(
        points.offsets, max_group_rows, plan.clusters, max_unsplit_rows=targets.n_rows
    )
    for group in map(targets.slice_rows, spans):
        results = []
        for span in split_evenly(0, queries.n_rows, max(plan.rows - group.n_rows, group.n_rows)):
            rows = queries.points.rows[span]
            columns = (
                space.backend.xp.concatenate([group.points.rows[:, features], rows[:, features]])
                for features in split_evenly(0, space.n_features, plan.features)
            )
            layout = _Layout(group, 0, group.n_rows, assigned[span], columns, plan.features)
            progress = scale_progress(progress_callback, len(rows) / queries.n_rows / len(spans))
            results.append(_solve_layout(space, layout, progress))
        yield NearestClusters.concatenate(results)


def _solve_layout(
    space: Workspace, layout: _Layout, progress_callback: ProgressCallback
) -> NearestClusters:
    """For each chunk of features, tabulate the sums in sorted order, and add them up by row."""
    backend, xp, group = space.backend, space.backend.xp, layout.group
    dtype, k = group.points.rows.dtype, _pad_cluster_count(group.n_clusters)
    # A tile takes dozens of array calls, so it has a minimum size even under a low memory limit.
    tile_bytes = max(backend.hardware.tile_bytes, min(MIN_TILE_BYTES, space.memory // 4))
    n_queries = len(layout.assigned)
    n_rows = layout.first_query + n_queries
    n_padded = math.ceil(n_rows / BUCKET_ROWS) * BUCKET_ROWS
    members = slice(layout.first_member, layout.first_member + group.n_rows)
    codes, weights = xp.zeros(n_padded, np.uint8), xp.zeros(n_padded, dtype)
    codes[members] = group.compute_local_codes()
    weights[members] = 1 if group.points.weights is None else group.points.weights
    table = xp.empty((layout.max_features, n_padded, k), dtype)
    table_indices = xp.empty((layout.max_features, n_padded), np.int64)  # of each row in `table`
    sums = None  # allocated only if there are several chunks

    def tabulate_features(columns: Array, features: slice) -> None:
        x = xp.empty((features.stop - features.start, n_padded), dtype)
        x[:, :n_rows] = columns[:, features].T
        x[:, n_rows:] = x[:, :1]
        order = xp.argsort(x, axis=1)
        sorted_codes, sorted_weights = codes.take(order), weights.take(order)
        order += xp.arange(len(x))[:, None] * n_padded
        _tabulate_sums(xp, x.take(order), sorted_codes, sorted_weights, tile_bytes, table[features])
        sorted_indices = xp.arange(features.start * n_padded, features.stop * n_padded)
        table_indices[features].ravel()[order.ravel()] = sorted_indices

    def sum_features(count: int, is_last: bool, rows: slice) -> NearestClusters | None:
        indices = table_indices[:count, layout.first_query :][:, rows]
        total = table.reshape(-1, k).take(indices, axis=0).sum(axis=0)
        if sums is not None:
            total = xp.add(sums[rows], total, out=sums[rows])
        if not is_last:
            return None
        means = total[:, : group.n_clusters]
        if k < MIN_ROW_MAJOR_CLUSTERS:
            means = xp.ascontiguousarray(means.T).T
        means = means / group.totals.astype(means.dtype)
        assigned = layout.assigned[rows] - group.first_code
        return NearestClusters.from_means(means, assigned, group.first_code, TIE_TOLERANCES[dtype])

    n_remaining = space.n_features
    results: list[Any] = []
    for block in layout.columns:
        for features in split_evenly(0, block.shape[1], layout.max_features):
            count = features.stop - features.start
            tasks = split_evenly(0, count, 2 * tile_bytes // (n_padded * (4 * k + 100)))
            list(backend.map(partial(tabulate_features, block[:, features]), tasks))
            n_remaining -= count
            if sums is None and n_remaining:
                sums = xp.zeros((n_queries, k))
            tiles = split_evenly(0, n_queries, tile_bytes // (4 * k * (count + 4) + 8 * count))
            results = list(backend.map(partial(sum_features, count, not n_remaining), tiles))
            progress_callback(count / space.n_features)
    return NearestClusters.concatenate(results)


def _tabulate_sums(
    xp: Any, x: Array, codes: Array, weights: Array, tile_bytes: int, out: Array
) -> None:
    """Fill `out`, (features, rows, clusters), with the sums of distances from the sorted `x`."""
    size, (n_features, _, k) = BUCKET_ROWS, out.shape
    intervals = xp.zeros(x.shape, x.dtype)
    xp.subtract(x[:, 1:], x[:, :-1], out=intervals[:, :-1])
    intervals, codes, weights = (array.reshape(-1, size) for array in (intervals, codes, weights))
    out, n_buckets = out.reshape(-1, size, k), len(intervals)
    bucket_bytes = x.dtype.itemsize * (size + 2) * (size + 2 * k)
    tiles = split_evenly(0, n_buckets, min(MAX_BUCKETS, tile_bytes // bucket_bytes))
    to_edges, to_all = map(xp.asarray, _build_interval_matrices(x.dtype))
    first_cells = xp.arange(n_buckets // len(tiles) + 1)[:, None] * (size + 2) + xp.arange(size)
    first_cells *= k

    def encode_clusters(tile: slice) -> Array:
        """Return the weighted one-hot encoding of `codes`, with two extra rows per bucket."""
        members = xp.zeros((tile.stop - tile.start, size + 2, k), x.dtype)
        members.ravel()[first_cells[: len(members)] + codes[tile]] = weights[tile]
        return members

    # Each cluster's weight in each bucket, and its sums of distances to the two edges.
    moments = xp.empty((3, n_buckets, k))
    for tile in tiles:
        factors = (intervals[tile] @ to_edges).reshape(-1, 3, size)
        factors[:, 0] = 1
        moments[:, tile] = (factors @ encode_clusters(tile)[:, :size]).swapaxes(0, 1)
    widths = (intervals @ xp.ones(size, x.dtype)).reshape(n_features, -1, 1)
    outside = _move_to_edges(xp, moments.reshape(3, n_features, -1, k), widths)
    below, above, moved = (array.reshape(n_buckets, k) for array in outside)
    for tile in tiles:
        members = encode_clusters(tile)
        members[:, 0] += below[tile]  # the low edge is the bucket's first coordinate
        members[:, size], members[:, size + 1] = above[tile], moved[tile]
        distances = (intervals[tile] @ to_all).reshape(-1, size, size + 2)
        distances[..., size + 1] = 1
        xp.matmul(distances, members, out=out[tile])


def _move_to_edges(xp: Any, moments: Array, widths: Array) -> tuple[Array, Array, Array]:
    """Return the weight below and above each bucket, and the sum of its distances to the edges."""

    def accumulate_in_place(values: Array) -> None:
        # cumsum is latency-bound; viewed as complex numbers, two columns are added per step.
        pairs = values.view(np.complex128)
        xp.cumsum(pairs, axis=1, out=pairs)

    cumulative, to_low, to_high = moments
    accumulate_in_place(cumulative)
    below, above = xp.zeros(cumulative.shape), cumulative[:, -1:] - cumulative
    below[:, 1:] = cumulative[:, :-1]
    # Weight from earlier buckets moves by the bucket's width, and its own rows to the far edge.
    rising = xp.multiply(below, widths, out=cumulative)
    rising += to_high
    falling = xp.multiply(above[:, ::-1], widths[:, ::-1], out=to_high)
    falling += to_low[:, ::-1]
    accumulate_in_place(rising)
    accumulate_in_place(falling)
    moved = to_low
    moved[:, 0], moved[:, 1:] = 0, rising[:, :-1]
    moved[:, :-1] += falling[:, :-1][:, ::-1]
    return below, above, moved


@cache
def _build_interval_matrices(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return binary matrices that sum a bucket's intervals into distances.

    The first gives (3, size): zeros, and from each coordinate to the low and to the high edge.
    The second gives (size, size + 2): between all coordinates, to the high edge, and zeros.
    """
    size = BUCKET_ROWS
    interval, i, j = np.ogrid[:size, :size, : size + 2]
    between = (np.minimum(i, j) <= interval) & (interval < np.maximum(i, j)) & (j <= size)
    to_edges = between[..., [size + 1, 0, size]].swapaxes(1, 2)
    return to_edges.reshape(size, -1).astype(dtype), between.reshape(size, -1).astype(dtype)
