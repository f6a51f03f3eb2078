"""Measuring the constants of the GPU's cost model, in its own unit."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np

from bench.gpu.cases import record_kernel_times
from bench.harness import measure_best_time
from gpu_clustval._backends.base import Distance, QueryList, SortedRows
from gpu_clustval._backends.cuda import costs as cuda_costs
from gpu_clustval._backends.cuda import launcher as cuda_launcher
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.reductions import cross

_EUCLIDEAN = Distance("euclidean")
_FEATURE_COUNTS = (128, 448)  # a linear fit separates the costs per feature and per pair


class _UnitTimer:
    """Each method returns the seconds that one unit of some work takes."""

    def __init__(self, miniature: bool) -> None:
        import cupy

        self.xp, self._miniature = cupy, miniature

    def _get_size(self, full: int) -> int:
        return 32 if self._miniature else full

    def _measure_seconds(self, work: Callable[[], Any]) -> float:
        def finish() -> None:
            work()
            self.xp.cuda.Device().synchronize()

        finish()
        return measure_best_time(finish, 0 if self._miniature else 0.2)[0]

    def _make_rows(self, count: int, feature_count: int) -> Any:
        return self.xp.asarray(
            np.random.default_rng(0).standard_normal((count, feature_count), "f4")
        )

    def _make_points(self, rows: Any, clusters: int) -> SortedRows:
        shifts = np.linspace(0, len(rows), clusters + 1).astype(np.int64)
        return SortedRows(rows, shifts, self.xp.zeros((clusters, rows.shape[1]), np.float32))

    def time_call(self) -> float:
        small, calls = self.xp.ones(32), self._get_size(1000)
        return self._measure_seconds(lambda: [small + small for _ in range(calls)]) / calls

    def time_device_byte(self) -> float:
        values = self.xp.arange(self._get_size(1 << 27), dtype=np.float32)  # far beyond any cache
        return self._measure_seconds(lambda: values * 3) / (2 * values.nbytes)

    def time_transfer_byte(self) -> float:
        values = np.arange(self._get_size(1 << 23), dtype=np.float64)
        return self._measure_seconds(lambda: self.xp.asarray(values).get()) / (2 * values.nbytes)

    def time_multiply_add(self) -> float:
        square = self._make_rows(self._get_size(4096), self._get_size(4096))
        return self._measure_seconds(lambda: square @ square) / len(square) ** 3

    def time_host_cholesky(self) -> float:
        side = self._get_size(768)
        matrix = np.eye(side) + 0.5
        return self._measure_seconds(lambda: np.linalg.cholesky(matrix)) / side**3

    def time_group_planning(self) -> float:
        """Time the host alone: no kernel runs."""
        backend, rows = CudaBackend(tensor_cores=False), self._make_rows(self._get_size(512), 32)

        def plan(clusters: int) -> None:
            sides = (self._make_points(rows, clusters) for _ in range(2))
            cross._sum_fused_tiles(backend._launcher, *sides, _EUCLIDEAN)

        plan(1)  # the self-tests need the real kernels
        with patch.object(cuda_launcher, "compile_kernel", lambda *_: lambda *_, **__: None):
            many, one = (
                self._measure_seconds(lambda: plan(len(rows))),
                self._measure_seconds(lambda: plan(1)),
            )
        return (many - one) / len(rows) ** 2

    def time_pair(self, kernel: str, feature_count: int) -> float:
        backend = CudaBackend(tensor_cores=kernel == "tensor_sums")
        rows = self._make_rows(self._get_size(32_768), feature_count)
        work = QueryList(self.xp.arange(len(rows)), np.array([0, len(rows)]))
        times = []
        for _ in range(3):
            with record_kernel_times() as totals:
                backend.reduce_to_clusters(rows, self._make_points(rows, 1), work, _EUCLIDEAN)
            times.append(totals[kernel]["seconds"])
        return min(times) / len(rows) ** 2

    def fit_pair_costs(self, kernel: str) -> tuple[float, float]:
        slope, intercept = np.polyfit(
            _FEATURE_COUNTS,
            [self.time_pair(kernel, feature_count) for feature_count in _FEATURE_COUNTS],
            1,
        )
        return float(slope), float(intercept)


def measure_constants(miniature: bool) -> Iterator[dict[str, Any]]:
    """Yield each constant of cuda/costs.py as measured, beside the value that the model assumes."""
    timer = _UnitTimer(miniature)
    step, epilogue = timer.fit_pair_costs("direct_reduce")

    def describe_constant(name: str, seconds: float) -> dict[str, Any]:
        assumed = getattr(cuda_costs, name)
        return {"work": name, "measured": seconds / step, "assumed": assumed, "seconds": seconds}

    yield describe_constant("STEPS_PER_SECOND", 1.0)
    yield describe_constant("EPILOGUE_STEPS", epilogue)
    yield describe_constant("CALL_STEPS", timer.time_call())
    yield describe_constant("BYTE_STEPS", timer.time_device_byte())
    yield describe_constant("TRANSFER_BYTE_STEPS", timer.time_transfer_byte())
    yield describe_constant("PRODUCT_STEPS", timer.time_multiply_add())
    yield describe_constant("HOST_CHOLESKY_STEPS", timer.time_host_cholesky())
    feature, epilogue = timer.fit_pair_costs("tensor_sums")
    yield describe_constant("TENSOR_FEATURE_STEPS", feature)
    yield describe_constant("TENSOR_EPILOGUE_STEPS", epilogue)
    yield describe_constant("GROUP_STEPS", timer.time_group_planning())
