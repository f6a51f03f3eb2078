"""An emulated H100 whose kernels do not run, so that the planner can work at full size.

Each `CudaBackend` method in `STUBS` plans, allocates and uploads as it would on a GPU, and its
launches are counted. The host then fills in its results, exactly where that is cheap, and otherwise
closely enough that later steps take the same path.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np

from gpu_clustval._backends.base import CentroidSearch, Distance, QueryList, Reduction, SortedRows
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.cuda import self_test
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.launcher import Launcher
from gpu_clustval._backends.cuda.probe import find_cuda_error
from gpu_clustval._backends.cuda.tensor import error_bound
from gpu_clustval._backends.neighbors import NeighborSearch
from gpu_clustval._backends.segments import compute_offsets, concatenate_ranges, split_evenly
from tests.emulation import array as emulated_array
from tests.emulation import emulate_cupy
from tests.emulation import functions as emulated_functions
from tests.emulation.array import ndarray

MEMORY_BYTES, PROCESSORS, CAPABILITY = 80 << 30, 132, "90"

_EXACT_PRODUCTS = 2e10  # multiply-adds that the host does in about a second
_PRIM_PRODUCTS = 500  # overhead of a pair in Prim's algorithm, in multiply-adds
_KEPT_TARGETS = 64  # of each cluster, in a larger job
_CHUNK_ROWS = 1 << 14
_COMPUTE_MEANS = error_bound.compute_means
_HOST = NumpyBackend(max_threads=1)


def _reduce_to_clusters(
    queries: np.ndarray,
    targets: SortedRows,
    query_list: QueryList,
    distance: Distance,
    reduction: Reduction = "sum",
) -> np.ndarray:
    sizes = targets.sizes
    pairs = np.diff(query_list.offsets) @ sizes.astype(float)
    if pairs * queries.shape[1] <= _EXACT_PRODUCTS or distance.kind == "squared_dot":
        return _HOST.reduce_to_clusters(queries, targets, query_list, distance, reduction)
    if (distance.kind, reduction) == ("euclidean", "sum"):
        return _estimate_sums_from_moments(queries, targets, query_list)
    kept = np.minimum(sizes, _KEPT_TARGETS)
    rows = concatenate_ranges(targets.offsets[:-1], kept)
    weights = None if targets.weights is None else targets.weights[rows]
    subsample = SortedRows(targets.rows[rows], compute_offsets(kept), targets.centroids, weights)
    result = _HOST.reduce_to_clusters(queries, subsample, query_list, distance, reduction)
    scales = (sizes / np.maximum(kept, 1)).repeat(np.diff(query_list.offsets))
    return result * scales if reduction == "sum" else result


def _estimate_sums_from_moments(
    queries: np.ndarray, targets: SortedRows, query_list: QueryList
) -> np.ndarray:
    """Approximate each mean distance by its RMS, an upper bound, so no extra query is pruned."""
    sums = np.zeros(len(query_list.rows))
    for cluster in np.flatnonzero(np.diff(query_list.offsets) * targets.sizes):
        members, center = slice(*targets.offsets[cluster : cluster + 2]), targets.centroids[cluster]
        size = targets.sizes[cluster]
        total = size if targets.weights is None else targets.weights[members].sum()
        variance = _compute_squared_distances(
            targets.rows[members][:: 1 + size // _CHUNK_ROWS], center
        ).mean()
        for chunk in split_evenly(*query_list.offsets[cluster : cluster + 2], _CHUNK_ROWS):
            sums[chunk] = total * np.sqrt(
                _compute_squared_distances(queries[query_list.rows[chunk]], center) + variance
            )
    return sums


def _compute_squared_distances(rows: np.ndarray, center: np.ndarray) -> np.ndarray:
    differences = rows - center
    return np.einsum("ij,ij->i", differences, differences)


def _compute_cross_sums(
    a: SortedRows, b: SortedRows, distance: Distance
) -> tuple[np.ndarray, np.ndarray]:
    def sum_distances(queries: SortedRows, targets: SortedRows) -> np.ndarray:
        n, k = len(queries.rows), len(targets.sizes)
        query_list = QueryList(np.tile(np.arange(n), k), np.arange(k + 1) * n)
        return _reduce_to_clusters(queries.rows, targets, query_list, distance).reshape(k, n)

    return sum_distances(a, b), sum_distances(b, a)


def _compute_intra_cluster_sums(
    points: SortedRows, distance: Distance, progress_callback: Callable[[float], None]
) -> np.ndarray:
    query_list = QueryList(np.arange(len(points.rows)), points.offsets)
    return _reduce_to_clusters(points.rows, points, query_list, distance)


def _build_spanning_trees(
    rows: np.ndarray, order: np.ndarray, offsets: np.ndarray, distance: Distance, *rest: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if (np.diff(offsets) ** 2.0).sum() * (rows.shape[1] + _PRIM_PRODUCTS) <= _EXACT_PRODUCTS:
        return _HOST.compute_minimum_spanning_trees(rows, order, offsets, distance, *rest)
    # A chain through each cluster, with edges as long as a typical neighbor's.
    parents = np.arange(len(order)) - 1
    parents[offsets[:-1]] += 1
    lengths = np.full(
        len(order),
        np.median(_compute_squared_distances(rows[order[1:1001]], rows[order[:1000]])) / 4,
    )
    return lengths, parents, lengths


def _normalize_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows64 = rows.astype(np.float64)
    squared_norms = np.einsum("ij,ij->i", rows64, rows64)
    rows64 /= np.sqrt(squared_norms)[:, None]
    return rows64, squared_norms


def _find_nearest_centroids(
    rows: np.ndarray, search: CentroidSearch, assigned: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """By products in the rows' own dtype, with every row resolved."""
    centroids = search.anchors + (0 if search.shifts is None else search.shifts)
    constants = _compute_squared_distances(centroids, 0) + (
        0 if search.offsets is None else search.offsets
    )
    blocks = []
    for block in split_evenly(0, len(rows), _CHUNK_ROWS):
        squares = rows[block] @ (-2 * centroids.T).astype(rows.dtype) + constants
        squares = np.maximum(squares + _compute_squared_distances(rows[block], 0)[:, None], 0)
        is_assigned = np.arange(len(centroids)) == (
            -1 if assigned is None else assigned[block, None]
        )
        assigned_squares = (squares * is_assigned).sum(axis=1)
        squares = np.where(is_assigned, np.inf, squares)
        nearest, runner_up = np.partition(squares, 1, axis=1)[:, :2].T
        blocks.append((squares.argmin(axis=1), nearest, assigned_squares, runner_up))
    return tuple(map(np.concatenate, zip(*blocks, strict=True)))


def _find_neighbors(
    queries: np.ndarray, targets: np.ndarray, search: NeighborSearch, _: Callable[[float], None]
) -> tuple[np.ndarray, np.ndarray]:
    """Search evenly spaced targets: all of them in a small job."""
    step = 1 + int(len(queries) * targets.size / (10 * _EXACT_PRODUCTS))
    indices, distances = _HOST.find_neighbors(queries, targets[::step], search, lambda _: None)
    return indices * step, distances


def _accept_every_sum(*arguments: Any) -> tuple[Any, Any]:
    """The kernels have not run, so their error bounds mean nothing."""
    means, is_accurate = _COMPUTE_MEANS(*arguments)
    _unwrap_arrays(is_accurate)[...] = True
    return means, is_accurate


# For each method of the backend, a function of the same arguments on the host.
STUBS: dict[str, Callable[..., Any]] = {
    "reduce_segments": _HOST.reduce_segments,
    "compute_label_sums": _HOST.compute_label_sums,
    "compute_centroid_distances": _HOST.compute_centroid_distances,
    "normalize_rows": _normalize_rows,
    "find_nearest_centroids": _find_nearest_centroids,
    "find_neighbors": _find_neighbors,
    "compute_distances": _HOST.compute_distances,
    "reduce_to_clusters": _reduce_to_clusters,
    "compute_intra_cluster_sums": _compute_intra_cluster_sums,
    "compute_minimum_spanning_trees": _build_spanning_trees,
    "compute_cross_sums": _compute_cross_sums,
}


def _unwrap_arrays(value: Any) -> Any:
    """Return the NumPy arrays behind an argument, with no transfer."""
    if isinstance(value, CentroidSearch):
        return CentroidSearch(*map(_unwrap_arrays, value))
    if is_dataclass(value):
        parts = {field.name: _unwrap_arrays(getattr(value, field.name)) for field in fields(value)}
        return replace(value, **parts)
    return value._values if isinstance(value, ndarray) else value


def _stub_method(method: Callable[..., Any], stub: Callable[..., Any], device: Any) -> Any:
    def count_launch(_: Launcher, kernel: Any, blocks: int, **arguments: Any) -> None:
        if blocks:
            device.launched.append(kernel.name)

    def run_stubbed(backend: CudaBackend, *arguments: Any) -> Any:
        # Scratch arrays that nothing writes to then take none of the host's memory.
        lazy_allocation = patch.object(backend.xp, "empty", backend.xp.zeros)
        with patch.object(Launcher, "launch", count_launch), lazy_allocation:
            results = method(backend, *arguments)
        if results is not None:
            fill_results(results, arguments)
        return results

    @device.timer.wrap
    def fill_results(results: Any, arguments: tuple[Any, ...]) -> None:
        with _HOST.activate():
            values = stub(*map(_unwrap_arrays, arguments))
        pairs = (
            zip(results, values, strict=True) if isinstance(results, tuple) else [(results, values)]
        )
        for result, value in pairs:
            _unwrap_arrays(result)[...] = value

    return run_stubbed


class EmulationTimer:
    """Sums the CPU time of the wrapped functions, which do a GPU's work on the host."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run_timed(*arguments: Any, **keywords: Any) -> Any:
            if self._is_running:
                return function(*arguments, **keywords)
            self._is_running, start = True, time.process_time()
            try:
                return function(*arguments, **keywords)
            finally:
                self.seconds += time.process_time() - start
                self._is_running = False

        return run_timed


@contextmanager
def stubbed_h100() -> Iterator[Any]:
    """Yield the device. Beside its usual counters, it has `uploads` and a `timer`."""
    with emulate_cupy(MEMORY_BYTES, CAPABILITY) as device, ExitStack() as patches:
        import cupy

        device.processors, device.uploads, device.timer = PROCESSORS, 0, EmulationTimer()
        plain_assign, plain_asarray, plain_set = ndarray.__setitem__, cupy.asarray, ndarray.set

        def assign(array: ndarray, key: Any, value: Any) -> None:
            """The emulation counts only array keys, but a copy into a slice is a kernel too."""
            before = device.array_calls
            plain_assign(array, key, value)
            device.array_calls = max(device.array_calls, before + 1)

        def asarray(array: Any, *arguments: Any, **keywords: Any) -> ndarray:
            device.uploads += not isinstance(array, ndarray)
            return plain_asarray(array, *arguments, **keywords)

        def set_values(array: ndarray, *arguments: Any, **keywords: Any) -> None:
            device.uploads += 1
            plain_set(array, *arguments, **keywords)

        for owner, name, value in [
            (ndarray, "__setitem__", assign),
            (ndarray, "set", set_values),
            (cupy, "asarray", asarray),
            (error_bound, "compute_means", _accept_every_sum),
            *(
                (CudaBackend, n, _stub_method(getattr(CudaBackend, n), STUBS[n], device))
                for n in STUBS
            ),
        ]:
            patches.enter_context(patch.object(owner, name, value))
        # Transfers stay host time: a copy to or from pageable memory occupies a real host too.
        for owner, name in [
            (emulated_array, "run_on_device"),
            (emulated_functions, "run_on_device"),
            (ndarray, "__getitem__"),
            (ndarray, "__setitem__"),
        ]:
            patches.enter_context(
                patch.object(owner, name, device.timer.wrap(getattr(owner, name)))
            )
        free_values = device.timer.wrap(lambda array: setattr(array, "_values", None))
        patches.enter_context(patch.object(ndarray, "__del__", free_values, create=True))
        # What happens once in a process is no part of a call.
        patches.enter_context(patch.object(self_test, "run_self_test", lambda *_: None))
        find_cuda_error()
        yield device
