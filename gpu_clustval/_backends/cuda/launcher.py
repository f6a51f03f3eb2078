"""Compilation and launch of kernels, with argument checks.

CuPy checks no argument of a raw kernel, and a wrong one corrupts memory silently.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Reduction
from gpu_clustval._backends.cuda.compiler import compile_module
from gpu_clustval._backends.cuda.sources import (
    WGMMA_CAPABILITY,
    Kernel,
    Parameter,
    read_parameters,
    read_source,
)

THREADS, WARP_LANES = 256, 32  # as in kernels/common.cuh
CHUNK_BYTES = 16
REDUCTION_CODES: dict[Reduction, int] = {"sum": 0, "min": 1, "max": 2}
_MAX_BLOCKS = 2**31 - 1

# Costs are counted in steps: one feature of one pair in a float32 tile, which is two instructions.
# The steps of one launch for each multiprocessor: an estimated 0.25 s on a T4.
PROCESSOR_STEPS = 7e9


def divide_up(count: Any, size: Any) -> Any:
    return -(-count // size)


@functools.cache
def compile_kernel(kernel: Kernel, device: int) -> Any:
    """`device` is the current one. It is an argument because a function belongs to one device."""
    module = compile_module(read_source(kernel.name), kernel.options, kernel.wgmma)
    function = module.get_function(kernel.name)
    if kernel.shared_bytes:
        function.max_dynamic_shared_size_bytes = kernel.shared_bytes
    return function


def get_capability() -> int:
    """Return the compute capability of the current device, as 90 for 9.0."""
    import cupy

    return int(cupy.cuda.Device().compute_capability)


@functools.cache
def _count_processors(device: int) -> int:
    import cupy

    return cupy.cuda.Device(device).attributes["MultiProcessorCount"]


class Launcher:
    """Launches kernels on the current device and stream, and bounds the queued work.

    `require_self_test(kernel, device)` is called before each launch, and raises to prevent it.
    """

    def __init__(
        self,
        scratch_bytes: int,
        require_self_test: Callable[[Kernel, int], None],
        allow_wgmma: bool,
    ) -> None:
        self.scratch_bytes = scratch_bytes
        self._require_self_test = require_self_test
        self._allow_wgmma = allow_wgmma
        self._steps_since_event = 0.0
        self._last_event: Any = None

    @functools.cached_property
    def xp(self) -> Any:
        import cupy

        return cupy

    @property
    def processor_count(self) -> int:
        return _count_processors(self.xp.cuda.runtime.getDevice())

    @property
    def max_steps(self) -> float:
        """The maximum cost of one launch."""
        return PROCESSOR_STEPS * self.processor_count

    @property
    def is_hopper(self) -> bool:
        return get_capability() == WGMMA_CAPABILITY

    @property
    def uses_wgmma(self) -> bool:
        return self._allow_wgmma and self.is_hopper

    def launch(self, kernel: Kernel, block_count: int, **arguments: Any) -> None:
        """Run a kernel, given its arguments by name. None is a null pointer."""
        parameters = read_parameters(kernel)
        if mismatched := set(arguments) ^ {parameter.name for parameter in parameters}:
            raise TypeError(f"{kernel.name}: missing or unknown arguments {sorted(mismatched)}.")
        if not 0 <= block_count <= _MAX_BLOCKS:
            raise ValueError(f"{kernel.name}: cannot launch {block_count} blocks.")
        device = self.xp.cuda.runtime.getDevice()
        values = tuple(
            self._convert_argument(kernel, parameter, arguments[parameter.name], device)
            for parameter in parameters
        )
        if block_count:  # CuPy would run one block in place of none
            self._require_self_test(kernel, device)
            function = compile_kernel(kernel, device)
            function((int(block_count),), (THREADS,), values, shared_mem=kernel.shared_bytes)

    def _convert_argument(
        self, kernel: Kernel, parameter: Parameter, value: Any, device: int
    ) -> Any:
        if not parameter.is_array:
            # From a Python int, NumPy raises OverflowError if it is out of range.
            number = float(value) if parameter.dtype.kind == "f" else operator.index(value)
            return parameter.dtype.type(number)
        if value is None:
            return np.uint64(0)
        if not isinstance(value, self.xp.ndarray):
            requirement = f"a CuPy array, not {type(value).__name__}"
        elif value.dtype != parameter.dtype:
            requirement = f"{parameter.dtype}, not {value.dtype}"
        elif not value.flags.c_contiguous:
            requirement = "contiguous in C order"
        elif value.device.id != device:
            requirement = f"on device {device}, not {value.device.id}"
        else:
            return value
        raise TypeError(f"{kernel.name}: {parameter.name} must be {requirement}.")

    def throttle_launches(self, steps: float) -> None:
        """Add `steps` to the queued work, and wait until at most two launches are outstanding.

        Queued work cannot be canceled, so this bounds the latency of Ctrl-C. It waits for the
        previous event, not the latest, so the device is never idle.
        """
        self._steps_since_event += steps
        if self._steps_since_event >= self.max_steps / 2:
            previous, self._last_event = (
                self._last_event,
                self.xp.cuda.get_current_stream().record(),
            )
            self._steps_since_event = 0.0
            if previous is not None:
                previous.synchronize()

    def upload_tables(self, *tables: np.ndarray) -> list[Any]:
        """Upload several small int64 vectors in one transfer, without synchronization."""
        concatenated = self.xp.asarray(np.concatenate(tables, dtype=np.int64))
        ends = np.cumsum([len(table) for table in tables]).tolist()
        return [
            concatenated[end - len(table) : end] for table, end in zip(tables, ends, strict=True)
        ]
