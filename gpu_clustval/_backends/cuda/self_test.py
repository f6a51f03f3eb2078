"""The self-test: before its first launch on a device, each kernel is compared with the CPU."""

import functools
import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np

from gpu_clustval._backends.arrays import BFLOAT16_BITS, to_host
from gpu_clustval._backends.base import Backend
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.cuda.launcher import get_capability
from gpu_clustval._backends.cuda.probe import find_cuda_error, summarize_error
from gpu_clustval._backends.cuda.self_test_cases import (
    FEATURE_COUNTS,
    SELF_TESTS,
    TENSOR_KERNELS,
    SelfTestInputs,
    is_launched,
)
from gpu_clustval._backends.cuda.sources import (
    C_TYPES,
    KERNEL_DIRECTORY,
    MAIN_LOOP_KERNELS,
    METRIC_STRUCTS,
    MIN_TENSOR_CAPABILITY,
    WGMMA_CAPABILITY,
    Kernel,
)
from gpu_clustval._errors import KernelCheckError, SlowPathWarning

type BackendFactory = Callable[..., Backend]

_FLOAT32, _FLOAT64 = C_TYPES["float"], C_TYPES["double"]
# Relative. A tensor-core product without its low parts errs by 1e-4, and DBCV keeps 36 bits.
_TOLERANCES = {_FLOAT32: 3e-6, _FLOAT64: 1e-10}
_SCRATCH_BYTES = 4 << 20
_REPORT_REQUEST = "Please report this, with the output of gpu-clustval doctor."

# Reentrant, because one self-test may launch kernels that have their own.
_lock = threading.RLock()
_running_tests: dict[Kernel, set[Kernel]] = {}  # to the kernels that each has launched so far


@functools.cache
def _get_self_test_errors(device: int) -> dict[Kernel, str | None]:
    """Return the error, or None, of each kernel that has been tested on `device`."""
    return {}


def get_self_test_error(kernel: Kernel, device: int, create_backend: BackendFactory) -> str | None:
    """Return the self-test error of `kernel` on the current `device`. The test runs only once."""
    if kernel.name not in SELF_TESTS:
        raise NotImplementedError(f"{kernel.name} has no self-test: add one to SELF_TESTS.")
    errors = _get_self_test_errors(device)
    if kernel in errors:
        return errors[kernel]
    with _lock:
        for tested, launched in _running_tests.items():
            if kernel == tested or _has_shared_test_case(kernel, tested):
                launched.add(kernel)
                return None
        if kernel not in errors:
            launched = _running_tests[kernel] = set()
            try:
                errors[kernel] = run_self_test(kernel, create_backend)
            finally:
                del _running_tests[kernel]
            if errors[kernel] is None:
                errors.update(dict.fromkeys(launched))
        return errors[kernel]


def require_self_test(kernel: Kernel, device: int, create_backend: BackendFactory) -> None:
    """Raise `KernelCheckError` unless `kernel` may be launched on the current `device`."""
    if error := get_self_test_error(kernel, device, create_backend):
        raise KernelCheckError(f"On GPU {device}, the kernel {kernel} {error}. {_REPORT_REQUEST}")


def check_optional_kernel(kernel: Kernel, device: int, create_backend: BackendFactory) -> bool:
    """Return whether a tensor-core kernel may be launched. A failure warns when it is found."""
    with _lock:
        if any(tested.name in TENSOR_KERNELS for tested in _running_tests):
            return True
        is_new = kernel not in _get_self_test_errors(device)
        error = get_self_test_error(kernel, device, create_backend)
    if error and is_new:
        message = f"The kernel {kernel} {error} on GPU {device}, so a slower one will run."
        warnings.warn(f"{message} {_REPORT_REQUEST}", SlowPathWarning, stacklevel=2)
    return error is None


def run_self_test(kernel: Kernel, create_backend: BackendFactory) -> str | None:
    """Run the test case of `kernel` on both backends, and return the error or None."""
    run_case, tolerance = SELF_TESTS[kernel.name], _TOLERANCES[kernel.arithmetic_dtype]
    gpu = create_backend(
        scratch_bytes=_SCRATCH_BYTES,
        tensor_cores=kernel.name in TENSOR_KERNELS,
        allow_wgmma=kernel.wgmma,
    )
    for feature_count in FEATURE_COUNTS:
        expected = run_case(
            SelfTestInputs(NumpyBackend(max_threads=1), kernel, _FLOAT64, feature_count)
        )
        try:
            results = list(
                map(
                    to_host,
                    run_case(SelfTestInputs(gpu, kernel, kernel.stored_dtype, feature_count)),
                )
            )
        except (MemoryError, KernelCheckError):
            raise  # not caused by this kernel, so not cached
        except Exception as error:
            find_cuda_error.cache_clear()  # a crash leaves the whole device unusable
            return f"could not run ({summarize_error(error)})"
        for actual, reference in zip(results, expected, strict=True):
            if not np.allclose(actual, reference, rtol=tolerance, atol=0):
                return "disagreed with the CPU in its self-test"
    return None if kernel in _running_tests[kernel] else "was not launched by its self-test"


def _has_shared_test_case(a: Kernel, b: Kernel) -> bool:
    are_tensor_kernels = a.name in TENSOR_KERNELS and b.name in TENSOR_KERNELS
    return are_tensor_kernels or (a.name != b.name and SELF_TESTS[a.name] is SELF_TESTS[b.name])


def list_kernels(capability: int) -> list[Kernel]:
    """Return every instantiation that a call could launch on a GPU of this compute capability."""
    kernels = []
    for name in SELF_TESTS:
        source = (KERNEL_DIRECTORY / f"{name}.cu").read_text(encoding="utf-8")
        has_metric = re.search(r"\bMetric\b|direct_tile", source)
        metrics = METRIC_STRUCTS if has_metric else ["euclidean"]
        dtypes = (_FLOAT32, _FLOAT64, np.dtype(np.float16), BFLOAT16_BITS)
        if capability >= MIN_TENSOR_CAPABILITY or name not in TENSOR_KERNELS:
            kernels += [Kernel(name, dtype, metric) for metric, dtype in product(metrics, dtypes)]
    return list(filter(is_launched, kernels))


def list_wgmma_kernels() -> list[Kernel]:
    """Return the instantiations of the wgmma main loop."""
    kernels = list_kernels(WGMMA_CAPABILITY)
    return [replace(kernel, wgmma=True) for kernel in kernels if kernel.name in MAIN_LOOP_KERNELS]


def list_device_kernels() -> list[Kernel]:
    """Return `list_kernels` for the current device."""
    return list_kernels(get_capability())


def list_main_kernels() -> list[Kernel]:
    """Return the instantiations that Euclidean and cosine distances use: some of every kernel."""
    return [
        kernel
        for kernel in list_device_kernels()
        if kernel.metric in ("euclidean", "sqeuclidean")
        and kernel.stored_dtype == kernel.arithmetic_dtype
    ]
