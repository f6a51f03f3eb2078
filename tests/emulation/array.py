"""The emulated `ndarray`: a NumPy array that never converts to or from the host implicitly."""

import functools
import sys
from types import SimpleNamespace

import numpy as np

from tests.emulation.device import EmulatedDevice
from tests.emulation.flushing import flush_subnormals
from tests.emulation.runtime import Device
from tests.emulation.supported_api import METHODS, SYNCHRONIZATIONS

DLPACK_CUDA = 2


class ndarray:
    __slots__ = ("__weakref__", "_values")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values):
        if values.dtype.kind not in "biufc" or not values.dtype.isnative:
            raise ValueError(f"Unsupported dtype {values.dtype}")
        EmulatedDevice.current.track_allocation(values)
        self._values = values

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    itemsize = property(lambda self: self._values.itemsize)
    nbytes = property(lambda self: self._values.nbytes)
    strides = property(lambda self: self._values.strides)
    flags = property(lambda self: self._values.flags)
    T = property(lambda self: ndarray(self._values.T))
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))
    device = property(lambda self: Device(0))

    def get(self):
        EmulatedDevice.current.synchronizations += 1
        EmulatedDevice.current.downloaded_bytes += self.nbytes
        return self._values.copy(order="C")

    def set(self, arr, stream=None):
        if type(arr) is not np.ndarray or (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise TypeError("set needs a NumPy array of the same shape and dtype")
        if not self.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        EmulatedDevice.current.uploaded_bytes += self.nbytes
        self._values[...] = arr
        if stream is not None:
            stream.pending.append(functools.partial(_require_unchanged, arr, arr.tobytes()))

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __repr__(self):
        return f"emulated {self._values!r}"

    def __reduce__(self):
        return upload, (self.get(),)

    def __getitem__(self, key):
        return wrap(self._values[_unwrap_key(key)])

    def __setitem__(self, key, value):
        key, value = _unwrap_key(key), unwrap(value)
        if isinstance(key, np.ndarray) and key.ndim == 1 and key.dtype.kind != "b":
            # CuPy stores any one of several values for an index, so don't keep NumPy's choice.
            key, value = key[::-1], np.broadcast_to(value, key.shape + self.shape[1:])[::-1]
        with np.errstate(all="ignore"), flush_subnormals(self, value):
            self._values[key] = value

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *operands, **keywords):
        if method != "__call__":
            return NotImplemented
        if "out" in keywords:
            (keywords["out"],) = keywords["out"]
        return getattr(sys.modules["cupy"], ufunc.__name__)(*operands, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        supported = getattr(sys.modules["cupy"], function.__name__, None)
        return NotImplemented if supported is None else supported(*arguments, **keywords)

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "version": 3, "stream": 1}

    def __dlpack__(self, *, stream=None, **keywords):
        return self._values.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0


def _require_unchanged(source, contents):
    if source.tobytes() != contents:
        raise RuntimeError("A host buffer changed before its asynchronous copy was waited for")


def upload(host):
    EmulatedDevice.current.uploaded_bytes += host.nbytes
    return ndarray(np.array(host, order="K"))


def wrap(result):
    """Put a NumPy result on the device. As in CuPy, a scalar becomes an array of no dimensions."""
    if isinstance(result, tuple):
        return tuple(map(wrap, result))
    return None if result is None else ndarray(np.asarray(result))


def unwrap(operand):
    """Return the NumPy form of a device array or a scalar, and raise for any other type."""
    if isinstance(operand, ndarray):
        return operand._values
    if isinstance(operand, bool | int | float | np.number | np.bool_):
        return operand
    raise TypeError(f"Unsupported type {type(operand)} in a device call")


def _unwrap_key(key):
    if isinstance(key, tuple):
        return tuple(map(_unwrap_key, key))
    if key is None or key is Ellipsis or isinstance(key, slice):
        return key
    if isinstance(key, ndarray):
        EmulatedDevice.current.array_calls += 1
        EmulatedDevice.current.synchronizations += key.dtype.kind == "b"
    return unwrap(key)


def _unwrap_argument(argument):
    """Like `unwrap`, but let settings through: a shape, an axis, a dtype."""
    if isinstance(argument, ndarray | np.ndarray | list):
        return unwrap(argument)
    if isinstance(argument, tuple) and not all(isinstance(n, int | np.integer) for n in argument):
        raise TypeError("A tuple in a device call may hold only integers")
    return argument


def run_on_device(name, function, arguments, keywords):
    """Call a NumPy function as CuPy would: on device arrays only, and with no warnings."""
    device = EmulatedDevice.current
    device.array_calls += 1
    device.synchronizations += SYNCHRONIZATIONS.get(name, 0)
    numpy_form = [_unwrap_argument(argument) for argument in arguments]
    with np.errstate(all="ignore"), flush_subnormals(*numpy_form, *keywords.values()):
        result = function(*numpy_form, **{key: _unwrap_argument(v) for key, v in keywords.items()})
    for device_arrays in (*arguments, keywords.get("out")):
        if isinstance(device_arrays, ndarray) and device_arrays._values is result:
            return device_arrays
    return wrap(result)


def check_parameters(name, parameters, arguments, keywords):
    """Raise if a call uses parameters that are not listed in supported_api.py."""
    positional = parameters.partition("*")[0].split()
    if len(arguments) > len(positional) or not set(keywords) <= set(parameters.split()):
        raise TypeError(f"Emulated {name} takes only ({parameters}): see supported_api.py")


def _wrap_method(name, parameters):
    def method(self, *arguments, **keywords):
        check_parameters(name, parameters, arguments, keywords)
        return run_on_device(name, getattr(np.ndarray, name), (self, *arguments), keywords)

    return method


def _wrap_operator(ufunc, reflected=False, in_place=False):
    def operator(self, *others):
        for other in others:
            unwrap(other)
        operands = (*others, self) if reflected else (self, *others)
        return run_on_device(ufunc.__name__, ufunc, operands, {"out": self} if in_place else {})

    return operator


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_OTHER_OPERATORS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "abs": np.absolute,
    "invert": np.invert,
}

for _name, _parameters in METHODS.items():
    setattr(ndarray, _name, _wrap_method(_name, _parameters))
for _name, _ufunc in (_ARITHMETIC | _OTHER_OPERATORS).items():
    setattr(ndarray, f"__{_name}__", _wrap_operator(_ufunc))
for _name, _ufunc in _ARITHMETIC.items():
    setattr(ndarray, f"__r{_name}__", _wrap_operator(_ufunc, reflected=True))
    setattr(ndarray, f"__i{_name}__", _wrap_operator(_ufunc, in_place=True))
