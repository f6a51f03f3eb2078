"""Fixtures that run one test body on each backend."""

import os

import pytest

from gpu_clustval._backends.cuda.probe import find_cuda_error, is_nvidia_gpu_present
from tests.emulation import emulate_cupy, find_emulation_error


def skip_outside_ci(problem):
    """Skip if a tool is missing. In CI a skip would hide untested kernels, so fail."""
    if problem is not None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(problem)


def skip_without_gpu():
    if problem := find_cuda_error() if is_nvidia_gpu_present() else "no NVIDIA GPU":
        pytest.skip(problem)


@pytest.fixture
def device():
    """Install the emulation of CuPy, and yield its device."""
    skip_outside_ci(find_emulation_error())
    with emulate_cupy() as emulated:
        yield emulated


@pytest.fixture(params=["numpy", "emulated", "cuda"])
def backend_name(request):
    """The value of `backend=` for the CPU, the emulated device and a real one."""
    if request.param == "numpy":
        return "numpy"
    if request.param == "emulated":
        request.getfixturevalue("device")
    else:
        skip_without_gpu()
    return "cupy"
