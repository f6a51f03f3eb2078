"""Upload of large host arrays in chunks, through a ring of pinned buffers.

One thread copies into pinned memory below the PCIe bandwidth, so several threads stage the
next chunks while the earlier ones are transferred.
"""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Array

MAX_STAGING_THREADS = 8
_MAX_CHUNK_BYTES = 8 << 20  # a power of two, to which CuPy rounds pinned memory up
_MIN_CHUNK_BYTES = 4 << 10


def compute_chunk_bytes(scratch_bytes: int) -> int:
    """Return the power of two at which the ring takes at most half of the scratch memory."""
    max_bytes = scratch_bytes // (4 * MAX_STAGING_THREADS)
    return 1 << (min(max(max_bytes, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES).bit_length() - 1)


def _split_chunks(array: np.ndarray, max_bytes: int) -> Iterator[np.ndarray]:
    """Yield views that cover an array in C order, for any layout."""
    row_bytes = array.nbytes // len(array)
    if row_bytes > max_bytes:
        for row in array:
            yield from _split_chunks(row, max_bytes)
    else:
        row_count = max_bytes // row_bytes
        yield from (array[first : first + row_count] for first in range(0, len(array), row_count))


@dataclass
class _Buffer:
    pinned: np.ndarray
    transfer_event: Any = None  # the event after which it may be overwritten


class Uploader:
    """The staging threads and their buffers, kept from one upload to the next."""

    def __init__(self, cupy: Any, chunk_bytes: int, thread_count: int) -> None:
        self._cupy, self._chunk_bytes = cupy, chunk_bytes
        self._thread_count = min(thread_count, MAX_STAGING_THREADS)
        self._pool = ThreadPoolExecutor(self._thread_count, "gpu_clustval-upload")
        allocate = cupy.cuda.alloc_pinned_memory
        self._buffers = deque(  # half are being filled while the others are transferred
            _Buffer(np.frombuffer(allocate(chunk_bytes), np.uint8, chunk_bytes))
            for _ in range(2 * self._thread_count)
        )
        self._lock = threading.Lock()

    def upload(self, array: np.ndarray, dtype: np.dtype) -> Array:
        """Return a copy that is ready for the current stream. `array` may change on return."""
        out = self._cupy.empty(array.shape, dtype)
        out_bytes, position = out.reshape(-1).view(np.uint8), 0
        stream = self._cupy.cuda.get_current_stream()
        staging: deque[tuple[Future[None], _Buffer, Array]] = deque()

        def transfer_oldest() -> None:
            copy, buffer, destination = staging.popleft()
            copy.result()
            destination.set(buffer.pinned[: len(destination)], stream=stream)
            buffer.transfer_event = stream.record()

        with self._lock:
            for chunk in _split_chunks(array, self._chunk_bytes):
                self._buffers.rotate()
                buffer, stop = self._buffers[0], position + chunk.nbytes
                if buffer.transfer_event is not None:
                    buffer.transfer_event.synchronize()
                pinned = buffer.pinned[: chunk.nbytes].view(dtype).reshape(chunk.shape)
                copy = self._pool.submit(np.copyto, pinned, chunk)
                staging.append((copy, buffer, out_bytes[position:stop]))
                position = stop
                if len(staging) > self._thread_count:
                    transfer_oldest()
            while staging:
                transfer_oldest()
        return out

    def close(self) -> None:
        """Wait for the copies in flight, after which the buffers may go back to their pool."""
        self._pool.shutdown()
        for buffer in self._buffers:
            if buffer.transfer_event is not None:
                buffer.transfer_event.synchronize()
