"""Emulation of CuPy's devices, streams, events and memory pool.

Work happens at once. The source of an asynchronous copy must stay unchanged until something has
waited for the copy, which is checked at that wait.
"""

import time

import numpy as np

from tests.emulation.device import EmulatedDevice


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, device=None):
        self.id = device or 0

    def __enter__(self):
        if self.id != 0:
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        return self

    def __exit__(self, *exception):
        pass

    @property
    def compute_capability(self):
        return EmulatedDevice.current.compute_capability

    @property
    def attributes(self):
        return {"MultiProcessorCount": EmulatedDevice.current.processors}

    @property
    def mem_info(self):
        device = EmulatedDevice.current
        return max(device.memory_bytes - device.pooled_bytes, 0), device.memory_bytes

    def synchronize(self):
        EmulatedDevice.current.synchronizations += 1


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.stream, self.position = None, 0
        self.has_timing = not disable_timing

    def _complete(self):
        if self.stream is not None:
            self.stream._run_until(self.position)

    def synchronize(self):
        EmulatedDevice.current.synchronizations += 1
        self._complete()


class Stream:
    def __init__(self, null=False, ptds=False, non_blocking=False):
        self.pending = []
        self.finished = 0

    def _run_until(self, position):
        while self.finished < position:
            self.pending.pop(0)()
            self.finished += 1

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.stream, event.position = self, self.finished + len(self.pending)
        event.time = time.perf_counter()
        return event

    def synchronize(self):
        self.record().synchronize()


class MemoryPool:
    def used_bytes(self):
        return EmulatedDevice.current.live_bytes

    def total_bytes(self):
        return EmulatedDevice.current.pooled_bytes

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()

    def get_limit(self):
        return 0

    def free_all_blocks(self):
        EmulatedDevice.current.pooled_bytes = self.used_bytes()


def alloc_pinned_memory(size):
    return np.empty(size, np.uint8).data


def get_elapsed_time(start_event, end_event):
    if not (start_event.has_timing and end_event.has_timing):
        raise CUDARuntimeError("cudaErrorInvalidResourceHandle: invalid resource handle")
    return 1e3 * (end_event.time - start_event.time)


def get_device_properties(device):
    return {"name": b"CPU emulation (not a GPU)"}
