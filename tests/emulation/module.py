"""Assembling the emulated CuPy, and installing it as `cupy`."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

from tests.emulation import runtime
from tests.emulation.build import CompileException
from tests.emulation.device import EmulatedDevice, OutOfMemoryError
from tests.emulation.functions import build_array_namespace
from tests.emulation.launch import RawModule

_CURRENT_STREAM = runtime.Stream()

CONTENTS = {
    "cupy": {
        **build_array_namespace(),
        "__version__": "0+emulated",
        "RawModule": RawModule,
        "get_default_memory_pool": runtime.MemoryPool,
    },
    "cupy.cuda": {
        "Device": runtime.Device,
        "Event": runtime.Event,
        "Stream": runtime.Stream,
        "alloc_pinned_memory": runtime.alloc_pinned_memory,
        "get_current_stream": lambda: _CURRENT_STREAM,
        "get_elapsed_time": runtime.get_elapsed_time,
        "set_allocator": lambda allocator=None: None,
    },
    "cupy.cuda.compiler": {"CompileException": CompileException},
    "cupy.cuda.memory": {"OutOfMemoryError": OutOfMemoryError},
    "cupy.cuda.runtime": {
        "CUDARuntimeError": runtime.CUDARuntimeError,
        "driverGetVersion": lambda: 12090,
        "getDevice": lambda: 0,
        "getDeviceCount": lambda: 1,
        "getDeviceProperties": runtime.get_device_properties,
        "runtimeGetVersion": lambda: 12090,
    },
}


def _build_modules():
    modules = {}
    for name, contents in CONTENTS.items():
        module = modules[name] = ModuleType(name)
        vars(module).update(contents, __spec__=ModuleSpec(name, None), __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules


_MODULES = _build_modules()


def _swap_modules(modules):
    """Replace every `cupy` module that is imported, and return those."""
    removed = {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] == "cupy"}
    sys.modules.update(modules)
    clear_device_caches()
    return removed


def clear_device_caches():
    """Clear what the CUDA backend remembers for the life of a process."""
    for name, module in list(sys.modules.items()):
        if name.startswith("gpu_clustval._backends."):
            for value in vars(module).values():
                if callable(value) and hasattr(value, "cache_clear"):
                    value.cache_clear()


@contextmanager
def emulate_cupy(memory_bytes=16 << 30, compute_capability="80", both_orders=False):
    """Make `import cupy` give the emulated CuPy, on a fresh `EmulatedDevice`, which is yielded."""
    outer_device = EmulatedDevice.current
    outer_modules = _swap_modules(_MODULES)
    EmulatedDevice.current = EmulatedDevice(memory_bytes, compute_capability, both_orders)
    try:
        yield EmulatedDevice.current
    finally:
        EmulatedDevice.current = outer_device
        _swap_modules(outer_modules)
