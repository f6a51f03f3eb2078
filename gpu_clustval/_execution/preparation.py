"""Selecting a call's backend, loading its rows, and retrying after a GPU failure."""

import gc
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import move_to_same_device
from gpu_clustval._backends.base import Backend
from gpu_clustval._backends.host_memory import get_free_host_memory
from gpu_clustval._backends.select import fall_back_to_cpu, find_kernel_check_error, select_backend
from gpu_clustval._errors import JobTooLargeError
from gpu_clustval._execution.context import Context
from gpu_clustval._execution.executor import Executor, LocalExecutor
from gpu_clustval._execution.memory import MemoryBudget, get_max_threads
from gpu_clustval._execution.progress import Progress
from gpu_clustval._execution.row_subset import RowSubset
from gpu_clustval._execution.upload import UploadedRows
from gpu_clustval._inputs.dask.rows import DaskRows, compute_if_lazy, is_scheduler_local
from gpu_clustval._inputs.labels.encoding import Labels, encode_labels
from gpu_clustval._inputs.labels.factorization import get_shape
from gpu_clustval._inputs.per_row import check_label_shape, convert_weights
from gpu_clustval._inputs.rows import ArrayRows, BFloat16Rows, Rows
from gpu_clustval._inputs.validated import Inputs

# An index's cost is the number of distances that it computes per row. It decides whether the
# transfer to a GPU is worthwhile.
FEW_DISTANCES = 20.0
ALL_PAIRS = None

_LABEL_BYTES, _RESULT_BYTES = 8, 64  # for each row
_RESIDENT_FRACTION = 0.35
# Of the memory, for Dask input that is computed once and held.
_GATHERED_FRACTION = 1 / 8
_MAX_HALVINGS = 6
# Above this density, it is faster to densify sparse rows block by block.
_MAX_SPARSE_DENSITY = 0.2
_SPARSE_TEMPORARIES = 6


@dataclass(frozen=True)
class PreparedInput:
    """A call's rows, stored where they are fastest to read, and shared by all their labelings."""

    inputs: Inputs
    context: Context
    rows: Rows
    keep_sparse: bool

    def create_executor(
        self, labels: Any, name: str, noise: tuple[Hashable, ...]
    ) -> tuple[Executor, Labels]:
        """Encode the labels, and return the executor for the rows under them."""
        if isinstance(self.rows, DaskRows):
            from gpu_clustval._execution.dask.executor import create_dask_executor

            return create_dask_executor(
                self.rows, labels, self.inputs.sample_weight, noise, name, self.context
            )
        check_label_shape(self.rows, get_shape(labels), name)
        encoded = encode_labels(compute_if_lazy(labels), noise, name)
        check_label_shape(self.rows, encoded.codes.shape, name)
        return self._create_local_executor(encoded), encoded

    def create_unlabeled_executor(self) -> tuple[Executor, Labels]:
        """Return an executor and labels with all rows in one cluster."""
        if isinstance(self.rows, DaskRows):
            return self.create_executor(self.rows.make_zero_labels(), "labels", ())
        n_rows = self.rows.shape[0]
        xp = self.context.backend.xp if self.inputs.rows.on_device else np
        labels = Labels(xp.zeros(n_rows, np.int32), np.zeros(1, int), np.array([n_rows]), 0, ())
        return self._create_local_executor(labels), labels

    def with_rows(self, rows: Rows, weights: Any) -> "PreparedInput":
        """Return other rows on the same backend. An array is charged to the memory budget."""
        self.inputs.metric.check_n_features(rows.shape[1])
        inputs = replace(self.inputs, rows=rows, per_row={"sample_weight": weights})
        backend, memory = self.context.backend, self.context.memory
        if isinstance(rows, ArrayRows) and not rows.sparse:
            n_bytes = rows.array.nbytes
            needs_upload = backend.has_own_memory and not rows.on_device
            if needs_upload and memory.can_fit(_RESIDENT_FRACTION, n_bytes):
                rows = UploadedRows(rows, backend)
            memory = memory.with_reserved(n_bytes)
        keep_sparse = _is_faster_sparse(inputs) and not backend.has_own_memory
        return PreparedInput(inputs, replace(self.context, memory=memory), rows, keep_sparse)

    def select_rows(self, indices: np.ndarray) -> Rows:
        """Return the rows at increasing `indices`, copied only if they fit in the budget."""
        subset = RowSubset(self.rows, indices)
        if not self.inputs.metric.has_features:
            distances = subset.read_all()
            return ArrayRows(distances[:, move_to_same_device(indices, distances)])
        n_bytes = len(indices) * subset.shape[1] * subset.dtype.itemsize
        is_copied = self.rows.sparse or self.context.memory.can_fit(_RESIDENT_FRACTION, n_bytes)
        return subset.wrap_matrix(subset.read_all()) if is_copied else subset

    def _create_local_executor(self, labels: Labels) -> Executor:
        (n_rows, n_features), weights = self.rows.shape, self.inputs.sample_weight
        if weights is not None:
            weights = convert_weights(compute_if_lazy(weights), n_rows, keep_on_device=True)
        values_per_row: float = n_features
        if self.keep_sparse:
            values_per_row = _SPARSE_TEMPORARIES * _count_values(self.rows) / n_rows
        k = len(labels.clusters)
        return LocalExecutor(self.context, self.rows, labels.codes, weights, k, values_per_row)


def run_with_retries[Result](
    work: Callable[[PreparedInput], Result], inputs: Inputs, cost: float | None
) -> Result:
    """Call `work` on the prepared input. It must be repeatable, because a GPU failure is retried.

    The retry has half the memory budget if the device ran out of memory, and runs on the CPU if a
    kernel failed its self-test.
    """
    gathered, limit, n_halvings = _gather_if_small(inputs), inputs.memory_limit, 0
    memory = MemoryBudget(_choose_backend(gathered, cost), limit, limit)
    while True:
        backend = memory.backend
        try:
            with backend.activate():
                return work(_prepare_input(inputs, gathered, memory, cost))
        except Exception as error:
            if not backend.has_own_memory or isinstance(error, JobTooLargeError):
                raise
            if failure := find_kernel_check_error(error):
                n_threads = _count_threads(gathered)
                cpu = fall_back_to_cpu(inputs.options.backend, str(failure), n_threads)
                memory = MemoryBudget(cpu, limit, limit)
                del failure  # its traceback holds device arrays
            elif isinstance(error, MemoryError) and n_halvings < _MAX_HALVINGS:
                memory, n_halvings = MemoryBudget(backend, limit, memory.total // 2), n_halvings + 1
            else:
                raise
        gc.collect()


def _gather_if_small(inputs: Inputs) -> Inputs:
    """Compute small Dask input once: on a local scheduler, a graph per pass is only overhead."""
    rows = inputs.rows
    if not isinstance(rows, DaskRows) or rows.on_device or not is_scheduler_local():
        return inputs
    n_bytes = rows.shape[0] * (rows.shape[1] * rows.dtype.itemsize + _RESULT_BYTES)
    if n_bytes > _GATHERED_FRACTION * (inputs.memory_limit or get_free_host_memory()):
        return inputs
    return replace(inputs, rows=rows.gather_rows())


def _count_values(rows: Rows) -> int:
    return rows.read_all().nnz if rows.sparse else math.prod(rows.shape)


def _is_faster_sparse(inputs: Inputs) -> bool:
    is_low_density = _count_values(inputs.rows) < _MAX_SPARSE_DENSITY * math.prod(inputs.rows.shape)
    return is_low_density and inputs.metric.keeps_sparse


def _count_threads(inputs: Inputs) -> int | None:
    if inputs.metric.calls_python or inputs.is_distributed:  # Dask brings its own threads
        return 1
    if inputs.memory_limit is None:
        return inputs.max_threads
    max_threads = get_max_threads(inputs.memory_limit)
    return min(max_threads, inputs.max_threads or max_threads)


def _choose_backend(inputs: Inputs, cost: float | None) -> Backend:
    rows, metric, n_values = inputs.rows, inputs.metric, _count_values(inputs.rows)
    if cost is None:
        has_closed_form = metric.distance.kind == "sqeuclidean"
        cost = 10 * FEW_DISTANCES if has_closed_form else rows.shape[0] / 10
    # Host chunks stay on their workers' CPUs: this process cannot see whether those have GPUs.
    prefers_cpu = _is_faster_sparse(inputs) or inputs.is_distributed or not metric.has_features
    return select_backend(
        inputs.options.backend,
        device_array=rows.read(0, 0) if rows.on_device else None,
        n_values=n_values,
        work=0 if prefers_cpu else cost * n_values,
        cpu_only=metric.cpu_only,
        max_threads=_count_threads(inputs),
    )


def _prepare_input(
    original_inputs: Inputs, inputs: Inputs, memory: MemoryBudget, cost: float | None
) -> PreparedInput:
    """Reserve memory for the results, and make the rows resident if they fit."""
    backend, rows = memory.backend, inputs.rows
    progress = Progress(inputs.options.progress)
    if not memory.is_unconstrained:
        backend.limit_temporaries(memory.total, strict=memory.limit is not None)
    if not inputs.is_distributed:
        n_rows, n_features = rows.shape
        result_bytes = n_rows * (_LABEL_BYTES if cost == FEW_DISTANCES else _RESULT_BYTES)
        memory.require_bytes(result_bytes, f"the labels and results of {n_rows} rows", on_host=True)
        memory = memory.with_reserved(result_bytes)
        uploads = backend.has_own_memory and not rows.on_device and not rows.sparse
        source = rows.bits if uploads and isinstance(rows, BFloat16Rows) else rows
        n_bytes = n_rows * n_features * source.dtype.itemsize
        if original_inputs.is_distributed and not backend.has_own_memory:
            memory = memory.with_reserved(n_bytes)  # for the gathered copy
        if (uploads or not rows.in_memory) and memory.can_fit(_RESIDENT_FRACTION, n_bytes):
            resident = UploadedRows(source, backend) if uploads else rows.load_if_fits(n_bytes)
            rows = resident if source is rows else BFloat16Rows(resident)
            if rows.in_memory:
                memory = memory.with_reserved(n_bytes)
    keep_sparse = _is_faster_sparse(inputs) and not backend.has_own_memory
    context = Context(backend, memory, progress, original_inputs.rows.export_result, inputs.options)
    return PreparedInput(original_inputs, context, rows, keep_sparse)
