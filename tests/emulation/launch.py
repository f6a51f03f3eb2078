"""Emulation of `RawModule` and `RawKernel`: each array argument runs against a guard page."""

import ctypes
import functools
import mmap
import threading

import numpy as np

from tests.emulation.array import ndarray
from tests.emulation.build import load_kernel
from tests.emulation.device import EmulatedDevice
from tests.emulation.flushing import flush_subnormals

POISON = 0xFF  # NaN as a float, and -1 as an integer
VECTOR_BYTES = 16
DEFAULT_SHARED_BYTES = 48 << 10
MAX_SHARED_BYTES = {"75": 64 << 10, "80": 163 << 10, "89": 99 << 10, "90": 227 << 10}
_LAUNCH_LOCK = threading.Lock()


class KernelError(RuntimeError):
    """A launch that a GPU would refuse, or whose result would be undefined."""


class GuardedBuffer:
    """Memory between two pages that cannot be touched."""

    def __init__(self, size):
        page = mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page, mmap.MAP_PRIVATE), np.uint8)
        for offset in (0, page + size):
            address = ctypes.c_void_p(memory.ctypes.data + offset)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
        self.bytes = memory[page:-page]

    def copy_array(self, values, at_front):
        """Copy an array as close to one guard as its alignment allows."""
        misalignment = values.ctypes.data % VECTOR_BYTES
        start = misalignment
        if not at_front:
            start += (len(self.bytes) - values.nbytes - start) // VECTOR_BYTES * VECTOR_BYTES
        stop = start + values.nbytes
        self.margins = self.bytes[max(start - 64, 0) : start], self.bytes[stop : stop + 64]
        for margin in self.margins:
            margin.fill(POISON)
        guarded_copy = np.ndarray(values.shape, values.dtype, self.bytes, start)
        guarded_copy[...] = values
        return guarded_copy

    def are_margins_intact(self):
        return all((margin == POISON).all() for margin in self.margins)


@functools.lru_cache(maxsize=128)
def _get_buffer(position, log_size):
    """Return a reusable buffer for the argument at one position."""
    return GuardedBuffer(max(1 << log_size, mmap.PAGESIZE))


class RawKernel:
    def __init__(self, name, library):
        self.name = name
        self.max_dynamic_shared_size_bytes = DEFAULT_SHARED_BYTES
        self._library = library
        library.run_kernel.restype = library.describe_parameters.restype = ctypes.c_char_p
        # Each is a role (value, read or write) and a dtype, as the C++ compiler sees them.
        self._parameters = [(p[0], p[1:]) for p in library.describe_parameters().decode().split()]

    def __call__(self, grid, block, args, *, shared_mem=0):
        device = EmulatedDevice.current
        self._check_launch(grid, block, shared_mem, device)
        self._check_arguments(args)
        with _LAUNCH_LOCK:
            device.launched.append(self.name)
            reverse = device.launches % 2 == 0
            if device.both_orders:
                other = self._run(grid, block, args, shared_mem, not reverse)
                expected = [guarded_copy.tobytes() for _, guarded_copy in other]
            outputs = self._run(grid, block, args, shared_mem, reverse)
            if device.both_orders and expected != [
                guarded_copy.tobytes() for _, guarded_copy in outputs
            ]:
                raise KernelError(f"{self.name}: the result depends on the order of threads")
            for values, guarded_copy in outputs:
                values[...] = guarded_copy

    def _check_launch(self, grid, block, shared_mem, device):
        (blocks,), (threads,) = grid, block
        if type(blocks) is not int or not 0 < blocks < 2**31 or threads % 32 or threads > 1024:
            raise KernelError(f"{self.name}: cannot launch {grid} blocks of {block} threads")
        max_bytes = MAX_SHARED_BYTES.get(device.compute_capability, DEFAULT_SHARED_BYTES)
        if not shared_mem <= self.max_dynamic_shared_size_bytes <= max_bytes:
            raise KernelError(f"{self.name}: {shared_mem} bytes of shared memory are too many")

    def _check_arguments(self, args):
        for position, (argument, (role, code)) in enumerate(
            zip(args, self._parameters, strict=True)
        ):
            if isinstance(argument, ndarray):
                is_valid = role != "v" and argument.dtype == code and argument.flags.c_contiguous
            elif role == "v":
                is_valid = isinstance(argument, np.generic) and argument.dtype == code
            else:
                is_valid = isinstance(argument, np.uint64) and argument == 0
            if not is_valid:
                raise KernelError(f"{self.name}: argument {position} does not fit its parameter")

    def _run(self, grid, block, args, shared_mem, reverse):
        """Run on guarded copies, and return each writable array beside its copy."""
        slots = np.zeros(len(args), np.uint64)
        outputs, written = [], []
        for position, (argument, (role, _)) in enumerate(zip(args, self._parameters, strict=True)):
            if isinstance(argument, ndarray):
                buffer = _get_buffer(position, (argument.nbytes + VECTOR_BYTES).bit_length())
                guarded_copy = buffer.copy_array(argument._values, at_front=reverse)
                slots[position] = guarded_copy.ctypes.data
                if role == "w":
                    outputs.append((argument._values, guarded_copy))
                    written.append(buffer)
            else:
                slots[position:].view(argument.dtype)[0] = argument
        with flush_subnormals(*args):
            problem = self._library.run_kernel(
                grid[0], block[0], shared_mem, int(reverse), ctypes.c_void_p(slots.ctypes.data)
            )
        if problem:
            raise KernelError(f"{self.name}: {problem.decode()}")
        if not all(buffer.are_margins_intact() for buffer in written):
            raise KernelError(f"{self.name}: wrote outside an array")
        return outputs


class RawModule:
    def __init__(self, *, code, options=()):
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self._code, self._options = code, options

    def get_function(self, name):
        if 'extern "C" __global__' not in self._code:
            raise KernelError(f"{name} has a mangled name, by which CuPy would not find it")
        capability = EmulatedDevice.current.compute_capability
        return RawKernel(name, load_kernel(self._code, self._options, name, capability))
