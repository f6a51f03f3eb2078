"""The test case of each kernel, which the self-test runs on the GPU and on the CPU.

Results are compared elementwise with a relative tolerance, so the inputs avoid cancellation.
"""

from collections.abc import Callable

import numpy as np

from gpu_clustval._backends.arrays import BFLOAT16_BITS, get_arithmetic_dtype
from gpu_clustval._backends.base import (
    Array,
    Backend,
    CentroidSearch,
    Distance,
    QueryList,
    Reduction,
    SortedRows,
)
from gpu_clustval._backends.cuda.reductions.segments import SHIFT_INVARIANT
from gpu_clustval._backends.cuda.sources import MAIN_LOOP_KERNELS, Kernel
from gpu_clustval._backends.neighbors import NeighborSearch
from gpu_clustval._backends.segments import compute_offsets

# One is aligned for 16-byte loads, and one is not. Both take two stages of a tile.
FEATURE_COUNTS = (40, 37)

_REDUCTIONS: tuple[Reduction, ...] = ("sum", "min", "max")
# A cluster of one row exposes a single distance. The last cluster takes two items.
_SIZES = [1, 0, 261]


class SelfTestInputs:
    """Seeded inputs for one instantiation. Each backend gets the same values, in its own dtype."""

    def __init__(
        self, backend: Backend, kernel: Kernel, dtype: np.dtype, feature_count: int
    ) -> None:
        self.backend = backend
        self.distance = Distance(kernel.metric, p=3.0 if kernel.metric == "minkowski" else 2.0)
        self.feature_count = 2 if kernel.metric == "haversine" else feature_count
        self.is_weighted = feature_count != FEATURE_COUNTS[0]  # so that both cases are tested
        self.rng = np.random.default_rng(feature_count)
        self._stored, self._dtype = kernel.stored_dtype, dtype

    def upload(self, array: np.ndarray) -> Array:
        return self.backend.asarray(array)

    def make_host_rows(self, count: int) -> np.ndarray:
        """Return float64 rows that suit the metric."""
        shape = (count, self.feature_count)
        if self.distance.kind in ("hamming", "jaccard"):
            return self.rng.integers(3, size=shape).astype(np.float64)
        if self.distance.kind in ("squared_dot", "haversine"):
            return self.rng.random(shape)
        return self.rng.standard_normal(shape)

    def upload_rows(self, rows: np.ndarray) -> Array:
        """Round to the kernel's precision, and upload."""
        if self._stored != BFLOAT16_BITS:
            return self.upload(rows.astype(self._stored).astype(self._dtype))
        bits = rows.astype(np.float32).view(np.uint32) >> 16
        values = bits if self._dtype == BFLOAT16_BITS else (bits << 16).view(np.float32)
        return self.upload(values.astype(self._dtype))

    def make_rows(self, count: int) -> Array:
        return self.upload_rows(self.make_host_rows(count))

    def make_weights(self, count: int) -> Array:
        """Return values about as large as a distance, so that they matter as core distances too."""
        return self.upload(self.rng.uniform(1, 12, count))

    def make_points(
        self, sizes: list[int], weighted: bool = False, rows: np.ndarray | None = None
    ) -> SortedRows:
        rows = self.make_host_rows(sum(sizes)) if rows is None else rows
        centroids = self.make_host_rows(len(sizes)) / 10
        weights = self.make_weights(len(rows)) if weighted else None
        offsets = compute_offsets(np.array(sizes))
        centroids = centroids.astype(get_arithmetic_dtype(self._dtype))
        return SortedRows(self.upload_rows(rows), offsets, self.upload(centroids), weights)

    def make_query_list(self, n_rows: int, queries: list[int]) -> QueryList:
        """Return a work list with `queries[c]` random rows for cluster c."""
        rows = np.concatenate([self.rng.permutation(n_rows)[:count] for count in queries])
        return QueryList(self.upload(rows), compute_offsets(np.array(queries)))


def _run_segment_reduce(inputs: SelfTestInputs) -> list[Array]:
    values = inputs.upload_rows(inputs.rng.uniform(1, 2, (sum(_SIZES), 3)))
    offsets = compute_offsets(np.array(_SIZES))
    return [inputs.backend.reduce_segments(values, offsets, each) for each in _REDUCTIONS]


def _run_label_sums(inputs: SelfTestInputs) -> list[Array]:
    count, offsets = sum(_SIZES), compute_offsets(np.array(_SIZES))
    rows, order = inputs.make_rows(count), inputs.upload(inputs.rng.permutation(count))
    anchors = inputs.upload(inputs.make_host_rows(len(_SIZES)) - 20)
    weights = inputs.make_weights(count) if inputs.is_weighted else None
    return list(inputs.backend.compute_label_sums(rows, order, offsets, anchors, weights))


def _run_centroid_distances(inputs: SelfTestInputs) -> list[Array]:
    count, offsets = sum(_SIZES), compute_offsets(np.array(_SIZES))
    rows, anchors = inputs.make_host_rows(count), inputs.make_host_rows(len(_SIZES))
    shifts = np.zeros_like(anchors)
    if inputs.distance.kind in SHIFT_INVARIANT:  # an offset exposes a rounded centroid
        rows, anchors, shifts = rows + 1000, anchors + 1000, inputs.make_host_rows(len(_SIZES))
    order = inputs.upload(inputs.rng.permutation(count))
    centroids = inputs.upload(anchors), inputs.upload(shifts)
    return [
        inputs.backend.compute_centroid_distances(
            inputs.upload_rows(rows), order, offsets, *centroids, inputs.distance
        )
    ]


def _run_normalize_rows(inputs: SelfTestInputs) -> list[Array]:
    rows = inputs.make_rows(9)
    if result := inputs.backend.normalize_rows(rows):
        return list(result)
    squared_norms = (rows * rows).sum(axis=1)
    return [rows / np.sqrt(squared_norms)[:, None], squared_norms]


def _run_distances(inputs: SelfTestInputs) -> list[Array]:
    return [
        inputs.backend.compute_distances(
            inputs.make_rows(130), inputs.make_rows(66), inputs.distance
        )
    ]


def _run_cross_sums(inputs: SelfTestInputs) -> tuple[Array, Array]:
    a, b = (
        inputs.make_points([130], inputs.is_weighted),
        inputs.make_points([66], inputs.is_weighted),
    )
    return inputs.backend.compute_cross_sums(a, b, inputs.distance)


def _run_direct_reduce(inputs: SelfTestInputs) -> list[Array]:
    queries, work = inputs.make_rows(20), inputs.make_query_list(20, [20, 2, 9])
    targets = inputs.make_points(_SIZES, inputs.is_weighted)
    result = [
        inputs.backend.reduce_to_clusters(queries, targets, work, inputs.distance, each)
        for each in _REDUCTIONS
    ]
    return [*result, *_run_cross_sums(inputs)]


def _run_tensor_sums(inputs: SelfTestInputs) -> list[Array]:
    """Three planes, so that with three products the queries no longer fit their ring."""
    inputs.feature_count += 100
    rows = inputs.make_host_rows(300)
    rows[1] *= 4  # an outlier in a cluster of three: those sums need the low parts
    rows[4] = rows[3] + rows[4] / 8  # a near pair, which is recomputed
    rows[260:] = rows[260] + rows[260:] / 50  # so many that their sums go to the direct kernel
    points, backend = inputs.make_points([3, 297], inputs.is_weighted, rows), inputs.backend
    work = inputs.make_query_list(len(rows), [100, 20])
    return [
        backend.reduce_to_clusters(points.rows, points, work, inputs.distance),
        backend.compute_intra_cluster_sums(points, inputs.distance, lambda _: None),
        *_run_cross_sums(inputs),
    ]


def _run_nearest_centroids(inputs: SelfTestInputs) -> list[Array]:
    """Each centroid has a near-duplicate that only float64 distances can distinguish."""
    inputs.feature_count += 40
    rows, anchors = inputs.make_rows(130), np.tile(inputs.make_host_rows(135), (2, 1))
    shifts, offsets = inputs.make_host_rows(270) * 1e-5, np.tile(inputs.rng.uniform(0, 20, 135), 2)
    assigned = inputs.rng.integers(270, size=130).astype(np.int32)
    search = CentroidSearch(*map(inputs.upload, (anchors, shifts, offsets)))
    if result := inputs.backend.find_nearest_centroids(rows, search, inputs.upload(assigned)):
        return list(result[:3])
    squares = (
        inputs.backend.compute_distances(rows, anchors + shifts, Distance("sqeuclidean")) + offsets
    )
    assigned_squares = squares[np.arange(130), assigned]
    squares[np.arange(130), assigned] = np.inf
    return [squares.argmin(axis=1), squares.min(axis=1), assigned_squares]


def _run_neighbors(inputs: SelfTestInputs) -> list[Array]:
    """Near-duplicates overflow the lists of one product, and exact duplicates tie."""
    rows = inputs.make_host_rows(2048)
    rows[100:900] = rows[0] + rows[100:900] / 100
    rows[50:60] = rows[:10]
    search = NeighborSearch(inputs.distance, 5)
    queries, targets = inputs.upload_rows(rows[:110:5]), inputs.upload_rows(rows)
    return list(inputs.backend.find_neighbors(queries, targets, search, lambda _: None))


def _run_spanning_trees(inputs: SelfTestInputs) -> list[Array]:
    """The first cluster is shared by two blocks, which must wait for each other at every step."""
    offsets, order = np.array([0, 290, 299, 300]), inputs.upload(np.arange(300))
    rows, memory = inputs.make_rows(300), 1 << 22
    return list(
        inputs.backend.compute_minimum_spanning_trees(
            rows, order, offsets, inputs.distance, memory, lambda _: None
        )
    )


# Kernels that only run together share a test case.
SELF_TESTS: dict[str, Callable[[SelfTestInputs], list[Array]]] = {
    "segment_reduce": _run_segment_reduce,
    "label_sums": _run_label_sums,
    "centroid_distances": _run_centroid_distances,
    "normalize_rows": _run_normalize_rows,
    "distances": _run_distances,
    "direct_reduce": _run_direct_reduce,
    "merge_items": _run_direct_reduce,
    "tensor_sums": _run_tensor_sums,
    "tensor_spectra": _run_tensor_sums,
    "tensor_nearest": _run_nearest_centroids,
    "measure_shortlist": _run_nearest_centroids,
    "pack_rows": _run_nearest_centroids,
    "tensor_neighbors": _run_neighbors,
    "merge_neighbors": _run_neighbors,
    "core_distances": _run_spanning_trees,
    "prim": _run_spanning_trees,
}


TENSOR_KERNELS = (*MAIN_LOOP_KERNELS, "measure_shortlist", "merge_neighbors", "pack_rows")


def is_launched(kernel: Kernel) -> bool:
    """Return False for the instantiations that the backend always replaces by another."""
    name, is_16_bit = kernel.name, kernel.stored_dtype != kernel.arithmetic_dtype
    if name in ("merge_items", "tensor_spectra", "tensor_nearest", "tensor_neighbors"):
        return kernel.stored_dtype == np.float32
    if SELF_TESTS[name] is _run_spanning_trees:
        return kernel.arithmetic_dtype == np.float64 and kernel.metric != "euclidean"
    if name == "centroid_distances" and kernel.arithmetic_dtype == np.float32:
        metrics = ("euclidean", "sqeuclidean") if is_16_bit else SHIFT_INVARIANT
        return kernel.metric in metrics
    if is_16_bit:  # only the Euclidean silhouette keeps 16-bit rows
        return kernel.metric == "euclidean" and name not in ("segment_reduce", "merge_neighbors")
    return name not in ("tensor_sums", "normalize_rows") or kernel.arithmetic_dtype == np.float32
