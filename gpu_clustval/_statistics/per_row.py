"""Reductions of per-row results, on the device if those fit in its memory."""

from collections.abc import Callable

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Backend
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._execution.executor import Executor, LabelBlock, LocalExecutor, Merge


def get_per_row_backend(executor: Executor) -> Backend:
    """Return the backend whose arrays `reduce_per_row` passes to its function."""
    fits_device = isinstance(executor, LocalExecutor) and executor.can_keep_results_on_device()
    return executor.context.backend if fits_device else NumpyBackend(1)


def move_per_row(executor: Executor, values: PerRow) -> PerRow:
    """Return `values` where `reduce_per_row` needs them, so that several calls share one upload."""
    backend = get_per_row_backend(executor)
    return backend.asarray(values) if backend.has_own_memory else to_host(values)


def reduce_per_row[Result](
    executor: Executor, function: Callable[..., Result], merge: Merge[Result], *arrays: PerRow
) -> Result:
    """Like `Executor.reduce_labels`, for a `function` that takes host and device arrays alike."""
    moved = [move_per_row(executor, values) for values in arrays]
    if not get_per_row_backend(executor).has_own_memory:
        return executor.reduce_labels(function, merge, *moved)
    weights = None if executor.weights is None else move_per_row(executor, executor.weights)
    return function(LabelBlock(0, move_per_row(executor, executor.codes), weights), *moved)
