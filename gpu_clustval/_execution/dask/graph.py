"""Construction of Dask graphs, which run on whichever scheduler is active."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import getitem
from typing import Any

import dask
import dask.array
import numpy as np
from dask.delayed import Delayed

from gpu_clustval._backends.base import Backend

_FAN_IN = 8


class _OpaqueCall:
    """Hides the concrete arguments from Dask, which would traverse dataclasses and lists."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], backend: Backend | None
    ) -> None:
        self._function, self._backend = function, backend
        self._concrete = {i: arg for i, arg in enumerate(arguments) if not isinstance(arg, Delayed)}
        self.__name__ = getattr(function, "__name__", "task").strip("_")

    def __call__(self, *computed: Any) -> Any:
        arguments = list(computed)
        for index, argument in self._concrete.items():
            arguments.insert(index, argument)
        with self._backend.activate() if self._backend else nullcontext():
            return self._function(*arguments)


def defer_call(
    function: Callable[..., Any], *arguments: Any, backend: Backend | None = None
) -> Any:
    """Return a `Delayed` call, which runs on the device of `backend`. Arguments may be lazy."""
    lazy = [argument for argument in arguments if isinstance(argument, Delayed)]
    return dask.delayed(_OpaqueCall(function, arguments, backend), pure=False)(*lazy)


def reduce_tree(
    merge: Callable[[Any, Any], Any], results: list[Any], backend: Backend | None = None
) -> Any:
    """Merge the lazy `results` in order, `_FAN_IN` at a time, and compute the root."""
    while len(results) > 1:
        groups = itertools.batched(results, _FAN_IN)
        results = [defer_call(_merge_results, merge, *group, backend=backend) for group in groups]
    return results[0].compute()


def _merge_results(merge: Callable[[Any, Any], Any], *results: Any) -> Any:
    return functools.reduce(merge, results)


def list_chunks(array: Any) -> list[Any]:
    return list(array.to_delayed().ravel())


def concatenate_chunks(chunks: Sequence[Any], lengths: Sequence[int], dtype: Any) -> Any:
    """Return lazy 1-D host arrays as one persisted Dask array."""
    meta = np.empty(0, dtype)
    pairs = zip(chunks, lengths, strict=True)
    arrays = [dask.array.from_delayed(chunk, (length,), meta=meta) for chunk, length in pairs]
    return dask.array.concatenate(arrays).persist()


def concatenate_columns(
    results: Sequence[Any], lengths: Sequence[int], dtypes: Sequence[Any]
) -> list[Any]:
    """Return each chunk's lazy tuple of 1-D arrays as one Dask array per element."""
    results = dask.persist(*results)
    columns = [[defer_call(getitem, result, i) for result in results] for i in range(len(dtypes))]
    return list(map(concatenate_chunks, columns, itertools.repeat(lengths), dtypes))


def rechunk_rows(values: Any, lengths: Sequence[int]) -> Any:
    """Return a Dask or host array of per-row values as a Dask array with chunks of `lengths`."""
    if isinstance(values, dask.array.Array):
        return values.rechunk((tuple(lengths), *(-1,) * (values.ndim - 1)))
    return dask.array.from_array(values, (tuple(lengths),), name=False).persist()


def count_threads() -> int:
    """Return the number of tasks that the active scheduler runs concurrently."""
    client: Any = getattr(dask.base.get_scheduler(), "__self__", None)
    if hasattr(client, "nthreads"):
        return max(1, sum(client.nthreads().values()))
    return dask.config.get("num_workers", None) or os.cpu_count() or 1
