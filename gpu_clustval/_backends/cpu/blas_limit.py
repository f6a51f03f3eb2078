"""Limiting BLAS to one thread while jobs run, and restoring the user's setting afterwards.

Most libraries have one count for the whole process, which the first job lowers and the last job
restores. Some (MKL, OpenBLAS on OpenMP) have one for each thread, which that thread sets.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_lock = threading.Lock()
_jobs: set[object] = set()
_original_counts: dict[Any, int] = {}  # the process-wide libraries, with the counts to restore


class _Libraries(NamedTuple):
    process_wide: list[Any]
    per_thread: list[Any]


@functools.cache
def _find_libraries() -> _Libraries:
    from threadpoolctl import ThreadpoolController

    libraries = _Libraries([], [])
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        # A build without threads always reports one, which is not a limit of the user's.
        if getattr(library, "threading_layer", None) not in ("disabled", "sequential"):
            group = libraries.per_thread if _is_per_thread(library) else libraries.process_wide
            group.append(library)
    return libraries


def _is_per_thread(library: Any) -> bool:
    if library.internal_api == "openblas" and library.threading_layer == "pthreads":
        return False
    return bool(library.info(debugging_info=True)["thread_limit_scope"] == "current_thread")


def _set_count(library: Any, count: int) -> None:
    # threadpoolctl's OpenBLAS controller ignores every thread but the first that set a count. Jobs
    # end on any thread, so ownership is taken for this call only. Other controllers have no owner.
    clear_owner = getattr(library, "clear_controlling_thread", lambda force=False: None)
    clear_owner(force=True)
    library.set_num_threads(count)
    clear_owner()


def _lower_counts(libraries: list[Any], counts: dict[Any, int]) -> None:
    for library in libraries:
        if (count := library.num_threads or 1) > 1:
            counts[library] = count
            _set_count(library, 1)


def _restore_counts(counts: dict[Any, int]) -> None:
    while counts:
        library, count = counts.popitem()
        if library.num_threads == 1:  # or the user has set another count since
            _set_count(library, count)


@contextmanager
def limit_blas_threads() -> Iterator[int]:
    """Limit BLAS to one thread, and yield how many threads the user allowed it."""
    job = object()
    thread_counts: dict[Any, int] = {}
    try:
        with _lock:
            _jobs.add(job)
            process_wide, per_thread = _find_libraries()
            _lower_counts(process_wide, _original_counts)
            _lower_counts(per_thread, thread_counts)
            # NumPy's own library decides: one loaded after the user set a limit is not limited.
            libraries = process_wide + per_thread
            numpy_libraries = [library for library in libraries if "numpy" in library.filepath]
            originals = _original_counts | thread_counts
            counts = [originals.get(library, 1) for library in numpy_libraries or libraries]
        yield min(counts, default=os.cpu_count() or 1)
    finally:
        with _lock:
            _jobs.discard(job)
            _restore_counts(thread_counts)
            if not _jobs:
                _restore_counts(_original_counts)


def limit_worker_thread() -> None:
    """Limit BLAS on a pool's thread for its lifetime, inside `limit_blas_threads`."""
    _lower_counts(_find_libraries().per_thread, {})
