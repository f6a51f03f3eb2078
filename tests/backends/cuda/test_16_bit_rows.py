"""float16 and bfloat16 rows reach the kernels in their own type."""

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._backends.cuda.backend import CudaBackend
from tests.emulation.fixtures import skip_without_gpu
from tests.solvers import EUCLIDEAN_SOLVERS, compute_silhouette_by
from tests.support import assert_silhouette, make_blobs

ml_dtypes = pytest.importorskip("ml_dtypes")
each_dtype = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


@each_dtype
@pytest.mark.parametrize("solver", EUCLIDEAN_SOLVERS)
@pytest.mark.parametrize("tensor_cores", [False, True])
def test_silhouette_matches_the_definition(
    request, platform, monkeypatch, dtype, solver, tensor_cores
):
    request.getfixturevalue("device") if platform == "emulated" else skip_without_gpu()
    monkeypatch.setitem(CudaBackend.__init__.__kwdefaults__, "tensor_cores", tensor_cores)
    X, labels = make_blobs(120, 21, 3, spread=0.5)
    X = X.astype(dtype)
    X[3:6] = X[:3]
    result = compute_silhouette_by(solver, X, labels, backend="cupy")
    assert_silhouette(result, X.astype(np.float32), labels)


@each_dtype
def test_peak_memory_is_less_than_a_float32_copy(device, dtype):
    X, labels = make_blobs(400, 1024, 2)
    X = X.astype(dtype)
    cv.silhouette_score(X, labels, backend="cupy")
    assert 2 * X.nbytes < device.peak_bytes < 3 * X.nbytes  # the upload and its sorted copy
