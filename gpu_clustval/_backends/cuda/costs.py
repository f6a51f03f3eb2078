"""The GPU's cost model, for the kernels' launchers and the silhouette's planner alike.

Costs are in steps: one feature of one pair in a direct float32 tile, which is two instructions.
The constants come from an H100's published rates. `bench.gpu` records the measured values.
"""

from typing import Any

import numpy as np

from gpu_clustval._backends.cuda.launcher import divide_up

STEPS_PER_SECOND = 1e13
CALL_STEPS = 1e8  # 10 microseconds of Python and driver
GROUP_STEPS = 1e6  # the host plans a group in about 100 nanoseconds
BYTE_STEPS = 4.0  # one byte to or from device memory
TRANSFER_BYTE_STEPS = 1e3  # one byte to or from pageable host memory, at 10 GB a second
EPILOGUE_STEPS = 16  # the root and the sums, for each pair of the direct kernel
TENSOR_FEATURE_STEPS = 1 / 30  # one float16 product
TENSOR_EPILOGUE_STEPS = 5
PRODUCT_STEPS = 0.5  # one multiply-add of a float32 matrix product
HOST_CHOLESKY_STEPS = 190  # times d^3, in float64: 8.6 milliseconds at d = 768

# These two are a T4's, since they bound the time of a launch.
_FLOAT64_SLOWDOWN = 32
_METRIC_SLOWDOWN = {"minkowski": 100, "haversine": 1000, "jaccard": 3}

PLANE_FEATURES = 64  # as in kernels/packed_rows.cuh
# A packed row is read twice and written once, and read again for its moments and its spectrum.
_PACKING_PASSES = 5


def count_planes(feature_count: int) -> int:
    return divide_up(feature_count, PLANE_FEATURES)


def count_packed_bytes(feature_count: int, part_count: int = 2) -> int:
    """Return the size of one packed row, with its four float32 terms."""
    return 2 * part_count * count_planes(feature_count) * PLANE_FEATURES + 16


def count_first_products(feature_count: int) -> int:
    """With one plane, three products hide behind the epilogue, and one would often be rejected."""
    return 1 if feature_count > PLANE_FEATURES else 3


def estimate_direct_pair_steps(feature_count: int) -> float:
    """Return the cost of one float32 Euclidean pair by direct differences."""
    return feature_count + EPILOGUE_STEPS


def estimate_tensor_pair_steps(feature_count: int, product_count: int | None = None) -> float:
    """Return the cost of one pair on the tensor cores, once its rows are packed."""
    terms = (product_count or count_first_products(feature_count)) * count_planes(feature_count)
    return terms * PLANE_FEATURES * TENSOR_FEATURE_STEPS + TENSOR_EPILOGUE_STEPS


def estimate_packing_steps(rows: Any, feature_count: int) -> Any:
    return rows * _PACKING_PASSES * count_packed_bytes(feature_count) * BYTE_STEPS


def estimate_max_pair_steps(feature_count: int, dtype: np.dtype, kind: str) -> float:
    """Return the cost of one pair on a GPU with low float64 throughput."""
    slowdown = _METRIC_SLOWDOWN.get(kind, 1) * (_FLOAT64_SLOWDOWN if dtype == np.float64 else 1)
    # Weights and core distances are applied in float64, for every row dtype.
    return estimate_direct_pair_steps(feature_count) * slowdown + 2 * _FLOAT64_SLOWDOWN
