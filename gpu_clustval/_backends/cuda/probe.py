"""Detection of a usable GPU, with the cause and the remedy if there is none."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

_LINUX_DEVICE_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1", "/dev/nvhost-gpu")
_STICKY_ERRORS = ("IllegalAddress", "IllegalInstruction", "MisalignedAddress", "LaunchFailure")
_DRIVER_REMEDY = "install or update the NVIDIA driver until nvidia-smi lists the GPU"


def _are_all_devices_hidden() -> bool:
    """CUDA stops reading the list at its first invalid entry."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    return not (first[:1].isdigit() or first.startswith(("GPU-", "MIG-")))


def is_nvidia_gpu_present() -> bool:
    """Return whether the driver's files show an NVIDIA GPU. This does not import CuPy."""
    if sys.platform == "darwin" or _are_all_devices_hidden():
        return False
    if sys.platform == "win32":
        return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll").exists()
    return any(map(os.path.exists, _LINUX_DEVICE_FILES))


def summarize_error(error: BaseException) -> str:
    """Return the first informative line of an error: CuPy's messages start with a banner."""
    lines = (line.strip("= ").rstrip(".") for line in str(error).splitlines())
    return next((line for line in lines if line), type(error).__name__)


def _describe_import_error(error: Exception) -> str:
    install = "run pip install cupy-cuda12x (or cupy-cuda13x, for CUDA 13)"
    if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
        return f"CuPy is not installed: {install}."
    cause = summarize_error(error.__cause__ or error)
    return f"CuPy cannot be imported ({cause}): uninstall every cupy package, then {install}."


def _find_device_error(cupy: Any) -> str | None:
    try:
        if cupy.cuda.runtime.getDeviceCount() > 0:
            cupy.cuda.Device().mem_info  # noqa: B018 (the first call that needs a context)
            return None
        cause = "no device was found"
    except Exception as error:
        cause = summarize_error(error)
    if _are_all_devices_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU: unset it, or set it to a device index."
    if "MemoryAllocation" in cause or "DevicesUnavailable" in cause:
        return f"The GPU is busy ({cause}): stop the processes that nvidia-smi lists on it."
    if any(name in cause for name in _STICKY_ERRORS):
        return f"A kernel crashed on the GPU ({cause}): restart Python to use it again."
    return f"CuPy cannot use a GPU ({cause}): {_DRIVER_REMEDY}."


def _find_library_error(cupy: Any) -> str | None:
    library, major = "NVRTC", 12
    try:
        major = cupy.cuda.runtime.runtimeGetVersion() // 1000
        # CuPy loads a cached kernel without NVRTC's compiler, but asks NVRTC for its version.
        square = cupy.arange(4, dtype="float32").reshape(2, 2) + 1
        library = "cuBLAS"
        (square @ square).get()
    except MemoryError as error:
        return f"The GPU's memory is full ({summarize_error(error)}): free some, and start again."
    except Exception as error:
        return (
            f"CuPy cannot use {library} ({summarize_error(error)}): "
            f'run pip install "cupy-cuda{major}x>=14" '
            f'"cuda-toolkit[nvrtc,cublas,cudart]=={major}.*".'
        )
    return None


@functools.cache
def find_cuda_error() -> str | None:
    """Return None if the CUDA backend can run, or else one sentence with the cause and remedy."""
    if sys.platform == "darwin":
        return 'CUDA does not run on macOS: use backend="numpy".'
    try:
        import cupy
    except Exception as error:
        return _describe_import_error(error)
    return _find_device_error(cupy) or _find_library_error(cupy)


def describe_device() -> dict[str, str]:
    """Return the properties of the current device, or under "problem" why it cannot be used."""
    if error_message := find_cuda_error():
        return {"problem": error_message}
    import cupy

    def format_version(version: int) -> str:
        return f"{version // 1000}.{version % 1000 // 10}"

    runtime, device = cupy.cuda.runtime, cupy.cuda.Device()
    free, total = device.mem_info
    capability = device.compute_capability
    return {
        "device": runtime.getDeviceProperties(device.id)["name"].decode(),
        "devices": str(runtime.getDeviceCount()),
        "compute capability": f"{capability[:-1]}.{capability[-1]}",
        "memory": f"{free / 2**30:.1f} GiB free of {total / 2**30:.1f} GiB",
        "driver's CUDA": format_version(runtime.driverGetVersion()),
        "CUDA runtime": format_version(runtime.runtimeGetVersion()),
        "CuPy": cupy.__version__,
    }
