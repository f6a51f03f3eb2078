"""The launcher's checks, and the sources that it compiles."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from gpu_clustval._backends.base import Distance
from gpu_clustval._backends.cuda import sources as cuda_sources
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.launcher import Launcher
from gpu_clustval._backends.cuda.sources import Kernel


@pytest.fixture
def launch(device):
    """Launch `distances` on good arguments, but for those given."""
    launcher = Launcher(1 << 20, lambda *_: None, allow_wgmma=False)
    rows = launcher.xp.ones((4, 4), "float32")
    valid_arguments = {
        "queries": rows,
        "targets": rows,
        "out": rows.copy(),
        "p": 2,
        "first_tile": 0,
    }
    valid_arguments |= {"query_count": 4, "target_count": 4, "feature_count": 4}
    return lambda blocks=1, **changes: launcher.launch(
        Kernel("distances"), blocks, **valid_arguments | changes
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda cp: {"queries": np.ones((4, 4), "f4")}, TypeError, "queries must be a CuPy array"),
        (
            lambda cp: {"targets": cp.ones((4, 4))},
            TypeError,
            "targets must be float32, not float64",
        ),
        (lambda cp: {"out": cp.ones((4, 4), "f4").T}, TypeError, "out must be contiguous"),
        (lambda cp: {"feature_count": 2**31}, OverflowError, "int32"),
        (lambda cp: {"feature_count": np.int64(2**32 + 4)}, OverflowError, "int32"),
        (lambda cp: {"feature_count": 4.0}, TypeError, "integer"),
        (lambda cp: {"width": 4}, TypeError, "unknown arguments .'width'"),
        (lambda cp: {"blocks": 2**31}, ValueError, "cannot launch"),
    ],
)
def test_invalid_argument_prevents_launch(device, launch, changes, error, message):
    with pytest.raises(error, match=message):
        launch(**changes(sys.modules["cupy"]))
    assert device.launches == 0


def test_array_on_another_device_raises(launch, monkeypatch):
    monkeypatch.setattr("cupy.cuda.runtime.getDevice", lambda: 1)
    with pytest.raises(TypeError, match="on device 1, not 0"):
        launch()


def test_an_empty_grid_launches_nothing(device, launch):
    launch(blocks=0)
    assert device.launches == 0
    launch()
    assert device.launches == 1


def test_invalid_shape_metric_or_dtype_raises(device):
    backend = CudaBackend()
    rows, order = backend.xp.ones((4, 3)), backend.xp.arange(4)
    with pytest.raises(ValueError, match="has 3 features, targets has 2"):
        backend.compute_distances(rows, rows[:, :2], Distance("euclidean"))
    with pytest.raises(ValueError, match=r"anchors of \(2, 3\)"):
        backend.compute_label_sums(rows, order, np.array([0, 2, 4]), rows[:1], None)
    with pytest.raises(ValueError, match="no GPU kernel"):
        backend.compute_distances(rows, rows, Distance("host"))
    with pytest.raises(TypeError, match="floating-point rows, not int32"):
        backend.compute_distances(rows.astype("i4"), rows.astype("i4"), Distance("euclidean"))


def test_headers_are_inlined_into_hashed_source(tmp_path, monkeypatch):
    directory = shutil.copytree(cuda_sources.KERNEL_DIRECTORY, tmp_path / "kernels")
    with open(directory / "common.cuh", "a") as header:
        header.write("// a change\n")
    monkeypatch.setattr(cuda_sources, "KERNEL_DIRECTORY", directory)
    source = cuda_sources.read_source.__wrapped__("direct_reduce")
    assert source.count("// a change") == 1 and "#include" not in source


def test_the_backend_can_be_imported_and_pickled_without_cupy():
    script = (
        "import pickle, sys; from gpu_clustval._backends.cuda import backend as cuda, probe;"
        "probe.is_nvidia_gpu_present();"
        "copy = pickle.loads(pickle.dumps(cuda.CudaBackend(3, scratch_bytes=99)));"
        "assert (copy.device, copy.scratch_bytes) == (None, 99) and 'cupy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
