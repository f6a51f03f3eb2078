"""The emulated CuPy supports a subset of CuPy's API, with the same restrictions."""

import functools
import importlib
import inspect
import pickle
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.emulation import emulate_cupy, module, runtime, supported_api
from tests.emulation.fixtures import skip_outside_ci

UNNAMED = {"first", "second", "third", "fourth"}


@pytest.fixture
def real_cupy():
    try:
        return importlib.import_module("cupy")
    except ImportError:
        skip_outside_ci("comparing the emulated CuPy with CuPy needs CuPy")


def get_parameter_names(function):
    """Cython functions have their signature only in the first line of their docstring."""
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:
        inside = re.match(r"[\w.]+\((.*)\)", function.__doc__.strip())[1]
        names = [re.split("[=:]", part)[0].split()[-1] for part in inside.split(",") if part]
    return [name for name in names if name != "self"]


def assert_accepts(function, parameters):
    actual = get_parameter_names(function)
    positional, _, by_keyword = (part.split() for part in parameters.partition("*"))
    assert set(by_keyword) <= set(actual)
    # The first is always passed by position, so its name does not matter.
    for position, name in list(enumerate(positional))[1:]:
        assert name in UNNAMED or actual[position] == name


@pytest.mark.parametrize("name", supported_api.FUNCTIONS)
def test_each_function_has_cupys_signature(real_cupy, name):
    if name == "matmul":  # a generalized ufunc, which has none
        assert callable(real_cupy.matmul)
    else:
        assert_accepts(getattr(real_cupy, name), supported_api.FUNCTIONS[name])


@pytest.mark.parametrize("name", supported_api.METHODS)
def test_each_method_has_cupys_signature(real_cupy, name):
    assert_accepts(getattr(real_cupy.ndarray, name), supported_api.METHODS[name])


def test_each_ufunc_is_one_in_cupy(real_cupy):
    for name in supported_api.UFUNCS.split():
        assert getattr(real_cupy, name).nin == getattr(np, name).nin, name


def test_every_other_name_is_in_cupy(real_cupy):
    for module_name, contents in module.CONTENTS.items():
        real_module = importlib.import_module(module_name)
        assert [name for name in contents if not hasattr(real_module, name)] == []
    for path in (
        "ndarray",
        "RawModule",
        "cuda.Device",
        "cuda.Event",
        "cuda.Stream",
        "cuda.MemoryPool",
    ):
        name = path.rpartition(".")[2]
        actual = module.CONTENTS["cupy"].get(name) or getattr(runtime, name)
        expected = functools.reduce(getattr, path.split("."), real_cupy)
        assert [n for n in vars(actual) if n[0] != "_" and not hasattr(expected, n)] == []


@pytest.fixture
def cp(device):
    return sys.modules["cupy"]


UNSUPPORTED_EXPRESSIONS = [
    "np.asarray(a)",
    "a + np.ones(4)",
    "np.ones(4) + a",
    "a * [1, 2, 3, 4]",
    "a[np.arange(2)]",
    "a[[0, 1]]",
    "a.__setitem__(slice(None), np.ones(4))",
    "cp.sqrt(np.ones(4))",
    "cp.sum(np.ones(4))",
    "cp.concatenate([a, np.ones(4)])",
    "cp.where(a > 1, np.ones(4), 0)",
    "cp.lexsort((a, a))",
    "cp.repeat(a, a)",
    "cp.searchsorted(a, 2)",
    "cp.argsort(a, kind='stable')",
    "cp.unique(a, axis=0)",
    "cp.add(a, a, where=a > 1)",
    "a.max(initial=0)",
    "cp.einsum('i->i', a, out=a)",
    "cp.put_along_axis",
    "cp.errstate",
    "cp.maximum.reduceat",
    "cp.from_dlpack(np.ones(4))",
]


@pytest.mark.parametrize("expression", UNSUPPORTED_EXPRESSIONS)
def test_unsupported_expression_raises(cp, expression):
    with pytest.raises((TypeError, ValueError, AttributeError, NotImplementedError)):
        eval(expression, {"np": np, "cp": cp, "a": cp.arange(4)})


def test_results_stay_on_device_until_converted(device, cp):
    a = cp.asarray(np.arange(4.0))
    total = (np.float64(2) * a).sum()
    assert isinstance(total, cp.ndarray) and isinstance(a[1], cp.ndarray)
    assert cp.add(a, 1, out=a) is a
    assert (device.uploaded_bytes, device.synchronizations) == (32, 0)
    assert float(total) == 12
    assert (device.downloaded_bytes, device.synchronizations) == (8, 1)


def test_exchange_shares_memory_and_pickling_copies(cp):
    a = cp.zeros(2)
    foreign = SimpleNamespace(__cuda_array_interface__=a.__cuda_array_interface__)
    copies = [cp.from_dlpack(a), cp.asarray(foreign), pickle.loads(pickle.dumps(a))]
    a += 1
    assert [copy.tolist() for copy in copies] == [[1, 1], [1, 1], [0, 0]]


def test_memory_is_counted_until_last_view_is_deleted():
    before = sys.modules.get("cupy")
    with emulate_cupy(memory_bytes=4096) as device:
        cp = sys.modules["cupy"]
        view = cp.zeros(512)[:1]
        with pytest.raises(cp.cuda.memory.OutOfMemoryError):
            view + 1
        del view
        assert (device.live_bytes, device.peak_bytes) == (0, 4096)
    assert sys.modules.get("cupy") is before
