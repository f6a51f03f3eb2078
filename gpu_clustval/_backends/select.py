"""Choosing a backend at run time."""

import functools
import os
import warnings
from typing import Any

from gpu_clustval._backends.arrays import is_on_device
from gpu_clustval._backends.base import Backend
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._errors import BackendUnavailableError, KernelCheckError, SlowPathWarning

BACKEND_NAMES = ("auto", "cupy", "numpy")

# Costs are in multiply-adds of one CPU tile, at about 2e11 a second.
_GPU_START_COST = 1e11  # starting CUDA, and loading and testing the kernels
_GPU_CALL_COST = 1e9  # the launches and synchronizations of one call
# For each value: one thread's copy into pinned memory, and the host-device transfer.
_STAGING_COST, _TRANSFER_COST = 80, 20
# For each value: a linear, memory-bound job on one CPU thread.
_MIN_CPU_COST = 250


def check_backend_name(name: str) -> None:
    if name not in BACKEND_NAMES:
        raise ValueError(f"backend={name!r} is unknown: use 'auto', 'cupy' or 'numpy'.")


def select_backend(
    name: str,
    *,
    device_array: Any = None,
    n_values: int = 0,
    work: float = 0,
    cpu_only: str | None = None,
    max_threads: int | None = None,
) -> Backend:
    """Return the backend for a job of `work` multiply-adds on `n_values` input values.

    `device_array` is part of the input, if that is on a GPU. `cpu_only` describes the part of the
    job that cannot run on one.
    """
    check_backend_name(name)
    if name == "cupy" and cpu_only:
        raise ValueError(f"{cpu_only} runs on the CPU only: use backend='auto' or 'numpy'.")
    prefers_gpu = device_array is not None or _is_upload_faster(work, n_values, max_threads)
    if name == "numpy" or cpu_only or (name == "auto" and not prefers_gpu):
        return NumpyBackend(max_threads)

    from gpu_clustval._backends.cuda.probe import find_cuda_error, is_nvidia_gpu_present

    if name == "auto" and device_array is None and not is_nvidia_gpu_present():
        return NumpyBackend(max_threads)
    problem = find_cuda_error()
    if problem is None:
        from gpu_clustval._backends.cuda.backend import CudaBackend

        device = None if device_array is None else device_array.device.id
        return CudaBackend(device, max_threads=max_threads)
    return fall_back_to_cpu(name, problem, max_threads)


def _is_upload_faster(work: float, n_values: int, max_threads: int | None) -> bool:
    if not work:
        return False
    n_threads = max_threads or os.cpu_count() or 1
    savings = max(work, n_values * _MIN_CPU_COST / n_threads)
    savings -= n_values * max(_STAGING_COST / n_threads, _TRANSFER_COST)
    return savings > _GPU_START_COST or (savings > _GPU_CALL_COST and _is_cuda_running())


def _is_cuda_running() -> bool:
    """Return whether an earlier call has started CUDA in this process."""
    from gpu_clustval._backends.cuda.probe import find_cuda_error

    return find_cuda_error.cache_info().currsize > 0 and find_cuda_error() is None


def move_off_unusable_gpu(array: Any) -> Any:
    """Return an input, or its copy on the host if it is on a GPU where CuPy cannot compute."""
    if not is_on_device(array):
        return array
    from gpu_clustval._backends.cuda.probe import find_cuda_error

    if problem := find_cuda_error():
        _warn_once(problem)
    return array.get() if problem else array


def find_kernel_check_error(error: BaseException | None) -> KernelCheckError | None:
    """Search the context chain of `error`, since cleanup raises too after a kernel crashes."""
    while error is not None and not isinstance(error, KernelCheckError):
        error = error.__context__
    return error


def fall_back_to_cpu(name: str, problem: str, max_threads: int | None) -> Backend:
    """Warn of `problem` and return the CPU backend, or raise if `name` is "cupy"."""
    if name == "cupy":
        raise BackendUnavailableError(f"backend='cupy' cannot run. {problem}")
    _warn_once(problem)
    return NumpyBackend(max_threads)


@functools.cache
def _warn_once(problem: str) -> None:
    message = f"An NVIDIA GPU is present but cannot be used, so this runs on the CPU. {problem}"
    warnings.warn(message, SlowPathWarning, stacklevel=2)
