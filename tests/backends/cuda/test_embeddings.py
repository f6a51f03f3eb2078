"""The main job on real embeddings through the CUDA backend, with its self-tests on."""

from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._backends.cuda import backend as cuda
from tests.emulation.fixtures import skip_without_gpu

pytestmark = pytest.mark.filterwarnings("error::gpu_clustval._errors.SlowPathWarning")
DATA = dict(np.load(Path(__file__).parents[3] / "examples" / "debian_packages.npz"))


@pytest.mark.parametrize("platform_name", ["emulated", "cuda"])
@pytest.mark.parametrize(
    ("metric", "tensor_cores", "step"),
    [("euclidean", None, 1), ("cosine", None, 1), ("euclidean", True, 9), ("cosine", True, 9)],
)
def test_a_report_agrees_with_the_cpu_and_scikit_learn(
    request, self_tests, monkeypatch, platform_name, metric, tensor_cores, step
):
    """Rows this few would not go to the tensor cores unforced, and those are slow to emulate."""
    device = (
        request.getfixturevalue("device") if platform_name == "emulated" else skip_without_gpu()
    )
    import cupy

    monkeypatch.setitem(cuda.CudaBackend.__init__.__kwdefaults__, "tensor_cores", tensor_cores)
    X, sections = DATA["X"][::step], DATA["section"][::step]
    gpu = cv.evaluate(cupy.asarray(X), sections, metric=metric)
    cpu = cv.evaluate(X, sections, metric=metric, backend="numpy")
    assert gpu.backend == "cupy"
    if tensor_cores and device:
        device.reset_counters()
        cv.silhouette_score(cupy.asarray(X[::6]), sections[::6], metric=metric)
        assert ("tensor_nearest" if metric == "cosine" else "tensor_sums") in device.launched

    expected = metrics.silhouette_samples(X.astype(np.float64), sections, metric=metric)
    assert np.abs(gpu.silhouette.samples - expected).max() <= 2e-5
    assert gpu.scores["silhouette"] == pytest.approx(expected.mean(), abs=1e-6)
    assert gpu.scores == pytest.approx(cpu.scores, rel=1e-6, abs=1e-6)
    advice = [[(row["id"], row["fits_better"]) for row in each.suspects] for each in (gpu, cpu)]
    assert advice[0] == advice[1] != []
