"""The emulated device's settings, counters and memory accounting."""

import threading
import weakref

import numpy as np

ALLOCATION_UNIT = 512  # CuPy's pool rounds every request up to this


class OutOfMemoryError(MemoryError):
    """Emulates `cupy.cuda.memory.OutOfMemoryError`."""


class EmulatedDevice:
    """What a test can set on the device, and read from it afterwards.

    Launches alternate between the two thread orders. With `both_orders`, each launch runs in both
    and must give the same bits.
    """

    current = None

    def __init__(self, memory_bytes=16 << 30, compute_capability="80", both_orders=False):
        self.memory_bytes = memory_bytes
        self.compute_capability = compute_capability
        self.both_orders = both_orders
        self.processors = 1  # so that small inputs fill the GPU, and blocks get several tiles
        self.live_bytes = 0
        self.pooled_bytes = 0  # live, or freed and still held by the pool
        self._allocations = {}
        self._allocation_lock = threading.RLock()  # re-entrant: a collection can free at any moment
        self.reset_counters()

    def reset_counters(self):
        self.launched = []  # the name of each raw kernel, in order
        self.array_calls = 0
        self.synchronizations = 0
        self.uploaded_bytes = 0
        self.downloaded_bytes = 0
        self.peak_bytes = self.live_bytes

    @property
    def launches(self):
        return len(self.launched)

    def track_allocation(self, values):
        """Count the memory behind a NumPy array, once, until its last view is dropped."""
        while isinstance(values.base, np.ndarray):
            values = values.base
        key = id(values)
        with self._allocation_lock:
            if key in self._allocations:
                return
            size = -(-values.nbytes // ALLOCATION_UNIT) * ALLOCATION_UNIT
            if self.live_bytes + size > self.memory_bytes:
                raise OutOfMemoryError(
                    f"Out of memory allocating {size:,} bytes "
                    f"(allocated so far: {self.live_bytes:,} bytes)."
                )
            self._allocations[key] = weakref.ref(values, lambda _: self._track_free(key, size))
            self.live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            self.pooled_bytes = max(self.pooled_bytes, self.live_bytes)

    def _track_free(self, key, size):
        with self._allocation_lock:
            del self._allocations[key]
            self.live_bytes -= size


# Arrays can be unpickled, or outlive their context, with no device installed.
EmulatedDevice.current = EmulatedDevice()
