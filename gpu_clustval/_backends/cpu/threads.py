"""A thread pool whose workers each use a single-threaded BLAS.

Parallel tiles are faster than a parallel product, because the elementwise passes scale too.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

import numpy as np

from gpu_clustval._backends.cpu.blas_limit import limit_blas_threads, limit_worker_thread
from gpu_clustval._backends.host_memory import get_free_address_space

# Tasks in flight for each worker: enough to balance the load, and few enough to bound memory.
_TASKS_PER_WORKER = 4
# The address space that a thread reserves: its stack, its malloc arena and BLAS's buffer. BLAS
# exits the process if that allocation fails.
_THREAD_ADDRESS_SPACE = 128 << 20


class Workers(threading.local):
    """The calling thread's pool and scratch arrays, created on first use and freed on exit."""

    def __init__(self, max_threads: int | None) -> None:
        self._max_threads = max_threads
        self._depth = 0
        self._threads = 0
        self._pool: ThreadPoolExecutor | None = None
        self._blas_limit = ExitStack()
        self._is_worker = False
        self._scratch: dict[str, np.ndarray] = {}

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0 and not self._is_worker:
            self._scratch.clear()
            if self._pool is not None:
                self._pool.shutdown(wait=False, cancel_futures=True)
            self._blas_limit.close()
            self._pool, self._threads = None, 0

    def get_scratch(self, name: str, shape: tuple[int, int], dtype: Any) -> np.ndarray:
        """Return the reused array `name`. The page faults of a new one cost more than a tile."""
        size = shape[0] * shape[1] * np.dtype(dtype).itemsize
        buffer = self._scratch.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self._scratch[name] = np.empty(size + size // 4, np.uint8)
        return np.ndarray(shape, dtype, buffer)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` in order. One item, or a call from a worker, runs serially."""
        items = iter(items)
        head = list(islice(items, 2))
        if len(head) < 2 or self._is_worker or (self._depth and self._count_threads() == 1):
            return map(function, chain(head, items))
        return self._map_in_parallel(function, chain(head, items))

    def _count_threads(self) -> int:
        """On first use, this also limits BLAS to one thread until the exit."""
        if not self._threads:
            allowed = self._blas_limit.enter_context(limit_blas_threads())
            max_fitting = get_free_address_space() / 3 / _THREAD_ADDRESS_SPACE
            self._threads = max(1, int(min(allowed, self._max_threads or allowed, max_fitting)))
        return self._threads

    def _map_in_parallel[Item, Result](
        self, function: Callable[[Item], Result], items: Iterator[Item]
    ) -> Iterator[Result]:
        with self:
            if self._count_threads() == 1:
                yield from map(function, items)
                return
            if self._pool is None:
                self._pool = ThreadPoolExecutor(self._threads, initializer=self._initialize_worker)
            pending: deque[Future[Result]] = deque()
            try:
                for item in items:
                    pending.append(self._pool.submit(function, item))
                    if len(pending) > _TASKS_PER_WORKER * self._threads:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                for future in pending:
                    future.cancel()

    def _initialize_worker(self) -> None:
        self._is_worker = True
        limit_worker_thread()
