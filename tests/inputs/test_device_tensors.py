"""Real torch and JAX arrays. The forms on the CPU show that the tests themselves work."""

import importlib
from contextlib import nullcontext

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from tests.emulation.fixtures import skip_without_gpu
from tests.support import assert_main_indices, make_blobs

pytestmark = pytest.mark.parametrize("device_type", ["cpu", "cuda"])
X, LABELS = make_blobs(300, 40, 4, spread=1, dtype=np.float32)
X = np.round(X * 8) / 8  # so that bfloat16 holds each value exactly
DELAY_CYCLES = 1 << 30  # half a second: an unsynchronized read would see the zeros


def import_library(library, device_type):
    if device_type == "cuda":
        skip_without_gpu()
    return pytest.importorskip(library)


@pytest.fixture
def torch(device_type):
    torch = import_library("torch", device_type)
    if device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch was built without CUDA")
    return torch


@pytest.fixture
def to_jax(device_type):
    jax = import_library("jax", device_type)
    try:
        device = jax.devices(device_type)[0]
    except RuntimeError:
        pytest.skip("JAX lacks its CUDA plugin")
    return lambda array: jax.device_put(array, device)


def get_backend_name(device_type):
    return "cupy" if device_type == "cuda" else "numpy"


def assert_scores(given, labels, device_type):
    assert convert_to_rows(given).on_device == (device_type == "cuda")
    assert_main_indices(given, X, LABELS, labels, backend=get_backend_name(device_type))


def make_cupy_stream(device_type, uses_side_stream):
    """Return a non-blocking stream if `uses_side_stream`, and else the default stream."""
    if device_type == "cuda" and uses_side_stream:
        return importlib.import_module("cupy").cuda.Stream(non_blocking=True)
    return nullcontext()


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_torch_tensors(torch, device_type, dtype):
    tensor = torch.tensor(X, dtype=getattr(torch, dtype), device=device_type, requires_grad=True)
    assert_scores(tensor, torch.tensor(LABELS, device=device_type), device_type)


def test_torch_views(torch, device_type):
    tensor, labels = torch.tensor(X, device=device_type), torch.tensor(LABELS, device=device_type)
    assert_scores(tensor.T.contiguous().T, labels.repeat_interleave(2)[::2], device_type)
    unaligned = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(X.shape)
    assert_scores(unaligned, LABELS, device_type)


def test_torch_tensor_is_not_copied(torch, device_type):
    tensor = torch.tensor(X, device=device_type)
    rows = convert_to_rows(tensor).read(0, len(X))
    assert (rows.data.ptr if device_type == "cuda" else rows.ctypes.data) == tensor.data_ptr()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cupy_side_stream", [False, True])
@pytest.mark.parametrize("torch_side_stream", [False, True])
def test_pending_torch_work_is_synchronized(
    torch, device_type, torch_side_stream, cupy_side_stream, dtype
):
    source = torch.tensor(X, dtype=getattr(torch, dtype), device=device_type)
    pending, expected = torch.zeros_like(source), cv.silhouette_score(X, LABELS, backend="numpy")
    uses_side_stream = device_type == "cuda" and torch_side_stream
    with (
        torch.cuda.stream(torch.cuda.Stream()) if uses_side_stream else nullcontext(),
        make_cupy_stream(device_type, cupy_side_stream),
    ):
        if device_type == "cuda":
            torch.cuda.synchronize()
            cv.silhouette_score(source, LABELS)  # else compilation takes longer than the delay
            torch.cuda._sleep(DELAY_CYCLES)
        pending.copy_(source)
        result = cv.silhouette_score(pending, LABELS, backend=get_backend_name(device_type))
    assert result == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_jax_arrays(to_jax, device_type, dtype):
    assert_scores(to_jax(X).astype(dtype), to_jax(LABELS), device_type)


@pytest.mark.parametrize("cupy_side_stream", [False, True])
def test_pending_jax_work_is_synchronized(to_jax, device_type, cupy_side_stream):
    """JAX always computes on a stream of its own."""
    source, identity = (
        to_jax(X),
        to_jax(np.eye(4096 if device_type == "cuda" else 8, dtype=np.float32)),
    )
    with make_cupy_stream(device_type, cupy_side_stream):
        for factor in (1, 3):  # the first round compiles, and leaves other values in memory
            product = identity
            for _ in range(100):
                product = product @ identity
            pending = source * product[0, 0] * factor
            result = cv.inertia(pending, LABELS, backend=get_backend_name(device_type))
            expected = cv.inertia(X * factor, LABELS, backend="numpy")
            assert result.score == pytest.approx(expected.score, rel=1e-6)
