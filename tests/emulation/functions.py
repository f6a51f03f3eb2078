"""The emulated CuPy's array functions: NumPy's, held to CuPy 14.0's restrictions."""

from types import SimpleNamespace

import numpy as np

from tests.emulation.array import (
    DLPACK_CUDA,
    check_parameters,
    ndarray,
    run_on_device,
    unwrap,
    upload,
)
from tests.emulation.supported_api import CONSTANTS, FUNCTIONS, UFUNCS

CREATORS = {"arange", "einsum", "empty", "eye", "full", "ones", "zeros"}  # no array comes first
JOINERS = {"concatenate", "stack"}  # a sequence of arrays comes first


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        array = a
    elif hasattr(a, "__cuda_array_interface__"):
        interface = {**a.__cuda_array_interface__, "version": 3}
        array = ndarray(np.asarray(SimpleNamespace(__array_interface__=interface, owner=a)))
    else:
        return upload(np.asarray(a, dtype=dtype, order=order))
    return array.astype(array.dtype if dtype is None else dtype, order=order or "K", copy=False)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def from_dlpack(array):
    if array.__dlpack_device__()[0] != DLPACK_CUDA:
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    return ndarray(np.from_dlpack(make_dlpack_exporter(lambda **_: array.__dlpack__(stream=1))))


def make_dlpack_exporter(export, device=None):
    """Return an object with the DLPack methods alone. NumPy 2.0 looks for them on the type."""
    methods = {
        "__dlpack__": lambda _, **options: export(**options),
        "__dlpack_device__": lambda _: device(),
    }
    return type("Exporter", (), methods)()


def _wrap_with_poison(allocate):
    def empty(*arguments, **keywords):
        values = allocate(*arguments, **keywords)
        kind = values.dtype.kind
        values.fill(np.nan if kind == "f" else True if kind == "b" else np.iinfo(values.dtype).max)
        return values

    return empty


def _repeat(a, repeats, axis=None):
    if not isinstance(repeats, int):
        raise ValueError("CuPy 14.0 repeats only by a Python int")
    return np.repeat(a, repeats, axis)


def _searchsorted(a, v, side="left"):
    if not isinstance(v, np.ndarray):
        raise NotImplementedError("CuPy 14.0 searches only for the values of a device array")
    return np.searchsorted(a, v, side)


_UNLIKE_NUMPY = {
    "argsort": lambda a, axis=-1: np.argsort(a, axis, kind="stable"),
    "empty": _wrap_with_poison(np.empty),
    "empty_like": _wrap_with_poison(np.empty_like),
    "repeat": _repeat,
    "searchsorted": _searchsorted,
}


def _wrap_function(name, parameters):
    numpy_form = _UNLIKE_NUMPY.get(name) or getattr(np, name)

    def function(*arguments, **keywords):
        check_parameters(name, parameters, arguments, keywords)
        arrays = () if name in CREATORS else arguments[0] if name in JOINERS else arguments[:1]
        if not all(isinstance(array, ndarray) for array in arrays):
            raise TypeError(f"cupy.{name} needs device arrays")
        if name in JOINERS:
            parts = [unwrap(array) for array in arrays]
            return run_on_device(
                name, lambda *a, **k: numpy_form(parts, *a, **k), arguments[1:], keywords
            )
        return run_on_device(name, numpy_form, arguments, keywords)

    return function


def _wrap_ufunc(name):
    numpy_form = getattr(np, name)
    parameters = " ".join(["x1", "x2"][: numpy_form.nin]) + " out * dtype"

    def ufunc(*arguments, **keywords):
        check_parameters(name, parameters, arguments, keywords)
        for operand in arguments[: numpy_form.nin]:
            unwrap(operand)
        return run_on_device(name, numpy_form, arguments, keywords)

    if name == "minimum":  # by atomics, whose order cannot change a minimum
        ufunc.at = lambda a, indices, b: run_on_device(
            "minimum.at", numpy_form.at, (a, indices, b), {}
        )
    return ufunc


def build_array_namespace():
    """Return every array name of the emulated CuPy module."""
    return {
        **{name: getattr(np, name) for name in CONSTANTS.split()},
        **{name: _wrap_ufunc(name) for name in UFUNCS.split()},
        **{name: _wrap_function(name, parameters) for name, parameters in FUNCTIONS.items()},
        "asarray": asarray,
        "asnumpy": asnumpy,
        "from_dlpack": from_dlpack,
        "ndarray": ndarray,
    }
