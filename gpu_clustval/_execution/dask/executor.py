"""The executor for a Dask array, which runs a `LocalExecutor` on the worker of each chunk."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, repeat
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._execution.blocks import Block, PerRow, RowTransform
from gpu_clustval._execution.context import Context
from gpu_clustval._execution.dask.graph import (
    concatenate_chunks,
    concatenate_columns,
    defer_call,
    list_chunks,
    rechunk_rows,
    reduce_tree,
)
from gpu_clustval._execution.dask.labels import encode_chunked_labels
from gpu_clustval._execution.dask.partitions import Chunk, DaskPartitions
from gpu_clustval._execution.executor import Executor, LabelBlock, LocalExecutor, Merge
from gpu_clustval._execution.memory import MemoryBudget
from gpu_clustval._execution.partitions import Layout, Partitions
from gpu_clustval._execution.progress import Progress
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.dask.rows import DaskRows
from gpu_clustval._inputs.labels.encoding import Labels
from gpu_clustval._inputs.labels.factorization import get_shape
from gpu_clustval._inputs.libraries import is_dask
from gpu_clustval._inputs.per_row import check_label_shape, convert_weights


@dataclass(eq=False)
class DaskExecutor(Executor):
    context: Context
    rows: DaskRows
    codes: PerRow
    weights: PerRow | None
    n_clusters: int
    is_distributed = True

    def reduce_blocks[Result](
        self,
        name: str,
        function: Callable[[Block], Result],
        merge: Merge[Result],
        in_place: RowTransform | None = None,
    ) -> Result:
        results = self._map_chunks(LocalExecutor.reduce_blocks, name, function, merge, in_place)
        return reduce_tree(merge, results, self.context.backend)

    def map_rows(
        self, name: str, function: Callable[[Block], Sequence[Array]], dtypes: Sequence[Any]
    ) -> list[PerRow]:
        results = self._map_chunks(LocalExecutor.map_rows, name, function, dtypes)
        return concatenate_columns(results, self.rows.dask_array.chunks[0], dtypes)

    def reduce_labels[Result](
        self, function: Callable[..., Result], merge: Merge[Result], *arrays: PerRow
    ) -> Result:
        results = []
        for chunk, *values in zip(self._list_chunks(), *map(list_chunks, arrays), strict=True):
            labels = defer_call(LabelBlock, chunk.first_row, chunk.codes, chunk.weights)
            results.append(defer_call(function, labels, *values))
        return reduce_tree(merge, results)

    def translate_codes(self, codes: PerRow, table: np.ndarray) -> PerRow:
        return codes.map_blocks(table.take, meta=table[:0])

    def create_partitions(self, layout: Layout) -> Partitions:
        return DaskPartitions(self.context, self.rows, self._list_chunks(), layout)

    def with_codes(self, codes: PerRow, n_clusters: int) -> "DaskExecutor":
        return replace(self, codes=codes.persist(), n_clusters=n_clusters)

    def _list_chunks(self) -> list[Chunk]:
        array = self.rows.dask_array
        weights = repeat(None) if self.weights is None else list_chunks(self.weights)
        first_rows = accumulate(array.chunks[0], initial=0)
        return list(map(Chunk, first_rows, list_chunks(array), list_chunks(self.codes), weights))

    def _map_chunks(self, *call: Any) -> list[Any]:
        """Return, for each chunk, the lazy result of `call`: a `LocalExecutor` method and args."""
        backend, limit = self.context.backend, self.context.memory.limit
        shared_call = defer_call(tuple, call)  # one graph node, which is sent to each worker once
        shared = backend, limit, self.n_clusters, shared_call
        return [defer_call(_run_chunk, *shared, *c, backend=backend) for c in self._list_chunks()]


def _run_chunk(
    backend: Backend, limit: int | None, n_clusters: int, call: tuple[Any, ...], *fields: Any
) -> Any:
    (method, *arguments), (first_row, raw_rows, codes, weights) = call, fields
    rows = convert_to_rows(raw_rows)
    context = Context(backend, MemoryBudget(backend, limit, limit), Progress(False))
    executor = LocalExecutor(context, rows, codes, weights, n_clusters, rows.shape[1], first_row)
    return method(executor, *arguments)


def create_dask_executor(
    rows: DaskRows,
    labels: Any,
    sample_weight: Any,
    noise: tuple[Hashable, ...],
    name: str,
    context: Context,
) -> tuple[DaskExecutor, Labels]:
    """Encode `labels`, and rechunk them and `sample_weight`, lazy or not, to match `rows`."""
    lengths = rows.dask_array.chunks[0]
    check_label_shape(rows, get_shape(labels), name)
    encoded, weights = encode_chunked_labels(labels, lengths, noise, name), None
    if is_dask(sample_weight):
        check_label_shape(rows, sample_weight.shape, "sample_weight")
        chunks = list_chunks(rechunk_rows(sample_weight, lengths))
        first_rows = accumulate(lengths, initial=0)
        validated = list(map(defer_call, repeat(convert_weights), chunks, lengths, first_rows))
        weights = concatenate_chunks(validated, lengths, np.float64)
    elif sample_weight is not None:
        weights = rechunk_rows(convert_weights(sample_weight, rows.shape[0]), lengths)
    return DaskExecutor(context, rows, encoded.codes, weights, len(encoded.clusters)), encoded
