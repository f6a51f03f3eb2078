"""The backend that runs on an NVIDIA GPU through CuPy. Importing this does not import CuPy."""

import functools
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import get_arithmetic_dtype, is_on_device
from gpu_clustval._backends.base import (
    DBCV_RULES,
    Array,
    Backend,
    CentroidSearch,
    Distance,
    Hardware,
    NearestCentroids,
    QueryList,
    Reduction,
    SortedRows,
    TreeRules,
)
from gpu_clustval._backends.cuda import costs, self_test
from gpu_clustval._backends.cuda.launcher import (
    THREADS,
    WARP_LANES,
    Launcher,
    divide_up,
    get_capability,
)
from gpu_clustval._backends.cuda.reductions import (
    cross,
    intra_cluster,
    mst,
    segments,
    tiles,
)
from gpu_clustval._backends.cuda.reductions.plan import TILE_QUERIES, count_padded_pairs
from gpu_clustval._backends.cuda.sources import MAIN_LOOP_KERNELS, MIN_TENSOR_CAPABILITY, Kernel
from gpu_clustval._backends.cuda.tensor import nearest, neighbors, sums
from gpu_clustval._backends.cuda.upload import Uploader, compute_chunk_bytes
from gpu_clustval._backends.neighbors import Neighbors, NeighborSearch
from gpu_clustval._errors import KernelCheckError

# After a call, the pool is released if its unused bytes exceed this fraction of the free memory.
_MAX_RETAINED_POOL_FRACTION = 1 / 16
# Below this feature count, recomputing the near pairs costs more than the tensor cores save.
_MIN_TENSOR_FEATURES = 16
# The array calls that the tensor cores add to a sum, a centroid search and a neighbor search.
_TENSOR_SUM_CALLS, _TENSOR_SEARCH_CALLS, _TENSOR_NEIGHBOR_CALLS = 100, 20, 50
_SORTED_PAIR_STEPS = 200 * costs.BYTE_STEPS  # a radix sort's passes over one stored distance
_SEARCH_TILE_PASSES = 6  # that array code makes over a stored tile of distances to centroids


class CudaBackend(Backend):
    """Runs on GPU `device`, or on the current one.

    `scratch_bytes` bounds the temporaries of one call, apart from those the size of its result.
    A call lowers it to a fraction of the device's free memory.
    `tensor_cores` forces that path on or off wherever it applies; None chooses by cost.
    `allow_wgmma` selects the wgmma main loop on Hopper. Only `bench.gpu wgmma` sets it.
    """

    name = "cupy"
    has_own_memory = True
    takes_16_bit_rows = True
    hardware = Hardware(
        tile_bytes=1 << 30,  # at most: a call takes a fraction of the device's free memory
        max_cross_rows=1 << 18,  # large enough to amortize the host's planning
        tile_rows=TILE_QUERIES,
        call_cost=costs.CALL_STEPS,
        element_cost=12 * costs.BYTE_STEPS,  # two float32 reads and a write
        batch_cost=costs.STEPS_PER_SECOND,
        product_cost=costs.PRODUCT_STEPS,
        transfer_byte_cost=costs.TRANSFER_BYTE_STEPS,
        host_cholesky_cost=costs.HOST_CHOLESKY_STEPS,
    )

    def __init__(
        self,
        device: int | None = None,
        *,
        scratch_bytes: int = 16 << 30,
        tensor_cores: bool | None = None,
        allow_wgmma: bool = False,
        max_threads: int | None = None,
    ) -> None:
        self.device = device
        self.tensor_cores = tensor_cores
        self._max_threads = max_threads
        require_self_test = functools.partial(
            self_test.require_self_test, create_backend=CudaBackend
        )
        self._launcher = Launcher(scratch_bytes, require_self_test, allow_wgmma)
        self._uploader: Uploader | None = None
        self._activation_count = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the device index: another process uses its own current device."""
        rebuild = functools.partial(
            type(self), scratch_bytes=self.scratch_bytes, tensor_cores=self.tensor_cores
        )
        return rebuild, (), {"hardware": self.hardware}

    @functools.cached_property
    def xp(self) -> Any:
        return self._launcher.xp

    @property
    def scratch_bytes(self) -> int:
        return self._launcher.scratch_bytes

    @scratch_bytes.setter
    def scratch_bytes(self, value: int) -> None:
        self._launcher.scratch_bytes = int(value)

    def limit_temporaries(self, memory: int, strict: bool) -> None:
        super().limit_temporaries(memory, strict)
        self.scratch_bytes = min(self.scratch_bytes, memory // 8)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self.xp.cuda.Device(self.device):
            with self._lock:
                self._activation_count += 1
            out_of_memory = False
            try:
                yield
            except MemoryError as error:
                out_of_memory = True
                traceback.clear_frames(error.__traceback__)  # their locals hold device arrays
                raise
            finally:
                with self._lock:
                    self._activation_count -= 1
                    if self._activation_count == 0:
                        self._release_memory(out_of_memory)

    def _release_memory(self, out_of_memory: bool) -> None:
        """Release a large pool to the driver. A small one is kept, to speed up the next call."""
        self._close_uploader()
        pool = self.xp.get_default_memory_pool()
        if (
            out_of_memory
            or pool.free_bytes() > _MAX_RETAINED_POOL_FRACTION * self._get_device_free_bytes()
        ):
            pool.free_all_blocks()

    def _close_uploader(self) -> None:
        if self._uploader is not None:
            self._uploader.close()
            self._uploader = None

    def _get_device_free_bytes(self) -> int:
        with self.xp.cuda.Device(self.device) as device:
            return device.mem_info[0]

    def get_free_memory(self) -> int:
        with self.xp.cuda.Device(self.device):
            pool = self.xp.get_default_memory_pool()
            free = self._get_device_free_bytes() + pool.free_bytes()
            limit = pool.get_limit()
            return max(min(free, limit - pool.used_bytes()), 0) if limit else free

    def estimate_pair_cost(self, n_features: int, kind: str, dtype: Any) -> float:
        if self._can_sum_on_tensor_cores(n_features, kind, np.dtype(dtype)):
            return costs.estimate_tensor_pair_steps(n_features)
        return costs.estimate_direct_pair_steps(n_features)

    def asarray(self, array: Any) -> Array:
        if is_on_device(array):
            is_usable = (
                array.flags.c_contiguous and array.device.id == self.xp.cuda.runtime.getDevice()
            )
            return array if is_usable else self.xp.asarray(array, order="C")
        host = np.asarray(array)
        dtype = host.dtype.newbyteorder("=")
        chunk_bytes = compute_chunk_bytes(self.scratch_bytes)
        if host.nbytes <= chunk_bytes:
            return self.xp.asarray(np.asarray(host, dtype, order="C"))
        with self.activate():
            with self._lock:
                if self._uploader is None:
                    thread_count = self._max_threads or os.cpu_count() or 1
                    self._uploader = Uploader(self.xp, chunk_bytes, thread_count)
            return self._uploader.upload(host, dtype)

    def group_codes(self, codes: Array, n_groups: int) -> tuple[Array, np.ndarray]:
        if len(codes) == 0:
            return self.xp.empty(0, np.int64), np.zeros(n_groups + 1, np.int64)
        keys = codes.astype(np.min_scalar_type(n_groups))  # shorter keys sort faster
        order = self.xp.argsort(keys)
        offsets = self.xp.searchsorted(keys[order], self.xp.arange(n_groups + 1, dtype=keys.dtype))
        return order, offsets.get()

    def reduce_segments(self, values: Array, offsets: np.ndarray, reduction: Reduction) -> Array:
        return segments.reduce_segments(
            self._launcher, self._make_contiguous(values), offsets, reduction
        )

    def compute_label_sums(
        self, rows: Array, order: Array, offsets: np.ndarray, anchors: Array, weights: Array | None
    ) -> tuple[Array, Array]:
        rows, order, anchors, weights = map(self._make_contiguous, (rows, order, anchors, weights))
        return segments.compute_label_sums(self._launcher, rows, order, offsets, anchors, weights)

    def compute_centroid_distances(
        self,
        rows: Array,
        order: Array,
        offsets: np.ndarray,
        anchors: Array,
        shifts: Array,
        distance: Distance,
    ) -> Array:
        rows, order, anchors, shifts = map(self._make_contiguous, (rows, order, anchors, shifts))
        return segments.compute_centroid_distances(
            self._launcher, rows, order, offsets, anchors, shifts, distance
        )

    def normalize_rows(self, rows: Array) -> tuple[Array, Array]:
        unit_rows, squared_norms = self.xp.empty(rows.shape), self.xp.empty(len(rows))
        self._launcher.launch(
            Kernel("normalize_rows", rows.dtype),
            divide_up(len(rows) * WARP_LANES, THREADS),
            rows=self._make_contiguous(rows),
            row_count=len(rows),
            feature_count=rows.shape[1],
            unit_rows=unit_rows,
            squared_norms=squared_norms,
        )
        return unit_rows, squared_norms

    def compute_distances(self, a: Array, b: Array, distance: Distance) -> Array:
        return tiles.compute_distances(
            self._launcher, self._make_contiguous(a), self._make_contiguous(b), distance
        )

    def reduce_to_clusters(
        self,
        queries: Array,
        targets: SortedRows,
        work: QueryList,
        distance: Distance,
        reduction: Reduction = "sum",
    ) -> Array:
        queries, targets = self._make_contiguous(queries), self._make_points_contiguous(targets)
        work = replace(work, rows=self._make_contiguous(work.rows))
        if reduction == "sum":
            savings = _estimate_savings(np.diff(work.offsets), targets)
            if self._select_tensor_sums(targets.rows, distance, savings):
                return sums.sum_to_clusters(self._launcher, queries, targets, work)
        return tiles.reduce_to_clusters(self._launcher, queries, targets, work, distance, reduction)

    def find_nearest_centroids(
        self, rows: Array, search: CentroidSearch, assigned: Array | None = None
    ) -> NearestCentroids | None:
        (centroid_count, feature_count), cost = search.anchors.shape, self.hardware.element_cost
        pair_savings = feature_count * costs.PRODUCT_STEPS + _SEARCH_TILE_PASSES * cost
        row_cost = TILE_QUERIES * costs.estimate_tensor_pair_steps(feature_count, 1)
        savings = len(rows) * (centroid_count * pair_savings - row_cost)
        savings -= _TENSOR_SEARCH_CALLS * costs.CALL_STEPS
        kernels = Kernel("measure_shortlist", rows.dtype), Kernel("tensor_nearest")
        if not self._select_tensor_cores(savings, *kernels):
            return None
        anchors, shifts, offsets = map(self._make_contiguous, search[:3])
        search = search._replace(anchors=anchors, shifts=shifts, offsets=offsets)
        return nearest.find_nearest_centroids(
            self._launcher, self._make_contiguous(rows), search, self._make_contiguous(assigned)
        )

    def find_neighbors(
        self,
        queries: Array,
        targets: Array,
        search: NeighborSearch,
        progress_callback: Callable[[float], None],
    ) -> Neighbors:
        savings = len(queries) * len(targets) * _SORTED_PAIR_STEPS
        savings -= _TENSOR_NEIGHBOR_CALLS * costs.CALL_STEPS
        kernels = Kernel("merge_neighbors", queries.dtype), Kernel("tensor_neighbors")
        is_euclidean = search.distance.kind in ("euclidean", "sqeuclidean")
        if not (is_euclidean and self._select_tensor_cores(savings, *kernels)):
            return super().find_neighbors(queries, targets, search, progress_callback)
        queries, targets = map(self._make_contiguous, (queries, targets))
        return neighbors.find_neighbors(
            self._launcher, queries, targets, search, progress_callback, super().find_neighbors
        )

    def compute_minimum_spanning_trees(
        self,
        rows: Array,
        order: Array,
        offsets: np.ndarray,
        distance: Distance,
        memory: int,
        progress_callback: Callable[[float], None],
        rules: TreeRules = DBCV_RULES,
    ) -> tuple[Array, Array, Array]:
        sorted_rows = self._make_contiguous(rows[order])
        return mst.build_spanning_trees(
            self._launcher, sorted_rows, offsets, distance, progress_callback, rules
        )

    def get_max_intra_cluster_rows(self, n_features: int) -> int:
        max_packed_rows = 2 * sums.count_max_rows(self._launcher, n_features)
        return min(intra_cluster.count_max_rows(self._launcher), max_packed_rows)

    def compute_intra_cluster_sums(
        self, points: SortedRows, distance: Distance, progress_callback: Callable[[float], None]
    ) -> Array:
        points = self._make_points_contiguous(points)
        savings = _estimate_savings(points.sizes / 2, points)
        if not self._select_tensor_sums(points.rows, distance, savings):
            return intra_cluster.compute_intra_cluster_sums(
                self._launcher, points, distance, progress_callback
            )
        result = sums.sum_within_clusters(self._launcher, points)
        progress_callback(1)
        return result

    def compute_cross_sums(
        self, a: SortedRows, b: SortedRows, distance: Distance
    ) -> tuple[Array, Array]:
        first = self._make_points_contiguous(a)
        second = first if a is b else self._make_points_contiguous(b)
        *direct_steps, tensor_steps = cross.estimate_steps(first, second)
        if self._select_tensor_sums(first.rows, distance, min(direct_steps) - tensor_steps):
            return sums.sum_between_clusters(self._launcher, first, second)
        return cross.compute_cross_sums(self._launcher, first, second, distance)

    def _make_contiguous(self, array: Array | None) -> Array:
        """Copy a strided device array to C order. The launcher checks all other values."""
        is_strided = array is not None and is_on_device(array) and not array.flags.c_contiguous
        return self.xp.ascontiguousarray(array) if is_strided else array

    def _make_points_contiguous(self, points: SortedRows) -> SortedRows:
        rows, centroids, weights = map(
            self._make_contiguous, (points.rows, points.centroids, points.weights)
        )
        return SortedRows(rows, points.offsets, centroids, weights)

    def _can_sum_on_tensor_cores(self, feature_count: int, kind: str, dtype: np.dtype) -> bool:
        by_default = self.tensor_cores is None and feature_count >= _MIN_TENSOR_FEATURES
        return (
            (self.tensor_cores or by_default)
            and kind == "euclidean"
            and get_arithmetic_dtype(dtype) == np.float32
            and get_capability() >= MIN_TENSOR_CAPABILITY
        )

    def _select_tensor_sums(self, rows: Array, distance: Distance, savings: float) -> bool:
        savings -= _TENSOR_SUM_CALLS * costs.CALL_STEPS
        return self._can_sum_on_tensor_cores(
            rows.shape[1], distance.kind, rows.dtype
        ) and self._select_tensor_cores(savings, Kernel("tensor_sums", rows.dtype))

    def _select_tensor_cores(self, savings: float, *kernels: Kernel) -> bool:
        """Return whether the tensor cores save steps, and `kernels` pass their self-tests."""
        is_preferred = savings > 0 if self.tensor_cores is None else self.tensor_cores
        if not is_preferred or get_capability() < MIN_TENSOR_CAPABILITY:
            return False
        return all(
            self_test.check_optional_kernel(
                replace(
                    kernel, wgmma=self._launcher.uses_wgmma and kernel.name in MAIN_LOOP_KERNELS
                ),
                self.xp.cuda.Device().id,
                CudaBackend,
            )
            for kernel in kernels
        )


def check_kernel(kernel: Kernel) -> str | None:
    """Return why `kernel` cannot run on the current device, or None."""
    import cupy

    try:
        return self_test.get_self_test_error(kernel, cupy.cuda.runtime.getDevice(), CudaBackend)
    except KernelCheckError:
        return "could not be tested, because a kernel that it needs failed"


def _estimate_savings(query_counts: np.ndarray, targets: SortedRows) -> float:
    """Return the steps that the tensor cores save when each cluster has this many queries."""
    feature_count, sizes = targets.rows.shape[1], targets.sizes
    direct = count_padded_pairs(query_counts, sizes).sum() * costs.estimate_direct_pair_steps(
        feature_count
    )
    tensor_pairs = count_padded_pairs(query_counts, sizes, 2 * TILE_QUERIES).sum()
    packing = costs.estimate_packing_steps(query_counts.sum() + sizes.sum(), feature_count)
    return direct - tensor_pairs * costs.estimate_tensor_pair_steps(feature_count) - packing
