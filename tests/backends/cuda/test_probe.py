"""What the user is told when the GPU cannot be used."""

import re
import sys
from types import SimpleNamespace

import pytest

from gpu_clustval._backends.cuda import probe as cuda_probe
from gpu_clustval._backends.cuda.probe import (
    describe_device,
    find_cuda_error,
    is_nvidia_gpu_present,
)


@pytest.fixture(autouse=True)
def _reset_probe(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    find_cuda_error.cache_clear()
    yield
    find_cuda_error.cache_clear()


def make_failing_function(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_working_device_is_described(device):
    assert find_cuda_error() is None
    properties = describe_device()
    assert (properties["compute capability"], properties["CUDA runtime"]) == ("8.0", "12.9")
    assert "not a GPU" in properties["device"]


def test_missing_cupy_error_names_package(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        assert "CuPy is not installed" in find_cuda_error() and "cupy-cuda12x" in find_cuda_error()
    assert describe_device() == {"problem": find_cuda_error()}


def test_cupy_import_error_is_summarized(device, monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('\\n====\\nlibcudart is missing.\\nmore')")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.delitem(sys.modules, "cupy")
        assert find_cuda_error().startswith("CuPy cannot be imported (libcudart is missing): unin")


@pytest.mark.parametrize(
    ("name", "replacement", "pattern"),
    [
        ("cuda.runtime.getDeviceCount", lambda: 0, "no device was found.*nvidia-smi"),
        (
            "cuda.runtime.getDeviceCount",
            make_failing_function(RuntimeError("old")),
            "old.*NVIDIA driver",
        ),
        (
            "cuda.Device",
            make_failing_function(RuntimeError("cudaErrorDevicesUnavailable")),
            "busy.*stop",
        ),
        (
            "arange",
            make_failing_function(OSError("libnvrtc.so")),
            r"NVRTC.*libnvrtc.*pip install.*==12\.",
        ),
        (
            "ndarray.__matmul__",
            make_failing_function(ImportError("libcublas")),
            "cuBLAS.*pip install",
        ),
        ("arange", make_failing_function(MemoryError("full")), "memory is full"),
    ],
)
def test_the_message_gives_the_cause_and_the_remedy(
    device, monkeypatch, name, replacement, pattern
):
    monkeypatch.setattr(f"cupy.{name}", replacement)
    assert re.search(pattern, find_cuda_error()) and "\n" not in find_cuda_error()


def test_hidden_devices_are_named_as_the_cause(device, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(
        "cupy.cuda.runtime.getDeviceCount", make_failing_function(RuntimeError("no device"))
    )
    assert "CUDA_VISIBLE_DEVICES" in find_cuda_error()


@pytest.mark.parametrize(
    ("platform", "visible", "expected"),
    [
        ("linux", "1,0", True),
        ("linux", "GPU-8932f937", True),
        ("linux", "", False),
        ("linux", "-1,0", False),
        ("win32", "0", True),
        ("darwin", "0", False),
    ],
)
def test_presence_is_read_from_the_drivers_files(
    monkeypatch, tmp_path, platform, visible, expected
):
    driver = tmp_path / "System32" / "nvcuda.dll"
    driver.parent.mkdir()
    monkeypatch.setattr(cuda_probe, "_LINUX_DEVICE_FILES", (driver,))
    monkeypatch.setattr(cuda_probe, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert not is_nvidia_gpu_present()
    driver.touch()
    assert is_nvidia_gpu_present() == expected
