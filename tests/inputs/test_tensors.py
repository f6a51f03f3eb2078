import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from gpu_clustval._backends.arrays import is_on_device
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.labels.encoding import encode_labels
from gpu_clustval._inputs.rows import BFloat16Rows
from tests.emulation.functions import make_dlpack_exporter
from tests.inputs.checks import NOISE, X, Y, assert_rows, decode_labels, mask_noise


@pytest.fixture
def cupy(device):
    return sys.modules["cupy"]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_torch_tensors_are_shared_even_with_gradients(torch, dtype):
    tensor = torch.tensor(X, dtype=getattr(torch, dtype), requires_grad=True)
    rows = convert_to_rows(tensor)
    assert_rows(rows, X)
    assert_rows(convert_to_rows(tensor.T.contiguous().T), X)
    assert_rows(convert_to_rows(list(tensor)), X)
    tensor.detach()[0, 0] = 7
    assert (rows.read(0, 1)[0, 0], rows.itemsize) == (7, tensor.itemsize)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("method", ["to_sparse_coo", "to_sparse_csr", "to_sparse_csc"])
def test_sparse_torch_tensors_stay_sparse(torch, method):
    rows = convert_to_rows(getattr(torch.tensor(X, dtype=torch.float16), method)())
    assert_rows(rows, X)
    assert rows.sparse


def test_torch_labels(torch):
    for labels in (torch.tensor(Y), list(torch.tensor(Y)), torch.tensor(Y).bfloat16()[:, None]):
        assert decode_labels(labels) == mask_noise(Y)


def make_exporters(array):
    yield array
    yield make_dlpack_exporter(array.__dlpack__, array.__dlpack_device__)
    yield SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)


def get_address(array):
    return array.__cuda_array_interface__["data"][0]


def test_device_arrays_are_not_copied(cupy):
    array = cupy.asarray(X.astype(np.float32))
    for exported in make_exporters(array):
        rows = convert_to_rows(exported)
        assert_rows(rows, X)
        assert rows.on_device
        assert get_address(rows.read(0, 12)) == get_address(array)


def test_dlpack_export_receives_a_stream_on_the_tensors_device(cupy, monkeypatch):
    array, events = cupy.asarray(X), []

    class Tensor(SimpleNamespace):
        layout, dtype, itemsize, is_quantized, is_cuda = "strided", "float64", 8, False, True
        device = SimpleNamespace(index=0)
        detach = resolve_conj = resolve_neg = is_floating_point = lambda self: self
        __dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, stream=None):
            events.append("no stream" if stream is None else "stream")
            return array.__dlpack__()

    cuda = SimpleNamespace(device=lambda _: contextlib.nullcontext(events.append("device")))
    torch = SimpleNamespace(Tensor=Tensor, strided="strided", bfloat16="bfloat16", cuda=cuda)
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert_rows(convert_to_rows(Tensor()), X)
    assert events == ["device", "stream"]


def test_bfloat16_and_booleans_are_converted_on_the_device(cupy):
    bits = (X.astype(np.float32).view(np.int32) >> 16).astype(np.int16)
    rows = BFloat16Rows(convert_to_rows(cupy.asarray(bits)))
    assert_rows(rows, X)
    assert is_on_device(rows.take(cupy.arange(2)))
    assert_rows(convert_to_rows(cupy.asarray(X > 0)), X > 0)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32])
def test_device_labels_stay_on_the_device(cupy, dtype):
    for exported in make_exporters(cupy.asarray(Y.astype(dtype))):
        assert is_on_device(encode_labels(exported, NOISE).codes)
        assert decode_labels(exported) == mask_noise(Y)
    with pytest.raises(ValueError, match=r"missing value in row 2 \(2 such rows\)"):
        encode_labels(cupy.asarray(np.where(Y < 0, np.nan, Y)), NOISE)


class CudfLike:
    """A pandas object that, like cuDF's, exports its values only as a device array."""

    def __init__(self, data):
        self._data = data

    def __getattr__(self, name):
        if name in ("isna", "astype"):
            return lambda *arguments: CudfLike(getattr(self._data, name)(*arguments))
        if name in ("shape", "ndim", "columns", "dtype"):
            return getattr(self._data, name)
        if name == "null_count":
            return self._data.isna().sum()
        raise AttributeError(name)

    def __getitem__(self, name):
        return CudfLike(self._data[name])

    def to_cupy(self, **options):
        return sys.modules["cupy"].asarray(self._data.to_numpy(**options))


def test_cudf_tables_stay_on_the_device(cupy):
    table = pd.DataFrame(X, columns=list("abc"))
    rows = convert_to_rows(CudfLike(table))
    assert_rows(rows, X)
    assert (rows.on_device, rows.feature_names) == (True, ("a", "b", "c"))
    assert decode_labels(CudfLike(pd.DataFrame({"y": Y}))) == mask_noise(Y)
    with pytest.raises(TypeError, match="Column 'title'"):
        convert_to_rows(CudfLike(table.assign(title="x")))
