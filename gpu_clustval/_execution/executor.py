"""Running a function over the labeled rows, and merging its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import (
    is_on_device,
    move_to_same_device,
    to_host,
    use_array_device,
)
from gpu_clustval._backends.base import Array
from gpu_clustval._execution.blocks import Block, BlockReader, PerRow, RowTransform
from gpu_clustval._execution.context import Context
from gpu_clustval._execution.partitions import Layout, LocalPartitions, Partitions
from gpu_clustval._inputs.rows import Rows

type Merge[Result] = Callable[[Result, Result], Result]


@dataclass(frozen=True)
class LabelBlock:
    """Consecutive rows' codes and weights, on the host and without the rows."""

    start: int
    codes: np.ndarray
    weights: np.ndarray | None


class WeightSummary(NamedTuple):
    """The weights of the rows that are not noise."""

    totals: np.ndarray  # by cluster
    n_positive: int
    min_weight: float  # of the positive ones
    max_weight: float


class Executor(ABC):
    """Labeled rows, in this process or distributed over Dask workers.

    The functions that its methods receive may be pickled, so they must not hold an `Executor`.
    """

    context: Context
    rows: Rows
    codes: PerRow
    weights: PerRow | None
    is_distributed = False

    @abstractmethod
    def reduce_blocks[Result](
        self,
        name: str,
        function: Callable[[Block], Result],
        merge: Merge[Result],
        in_place: RowTransform | None = None,
    ) -> Result:
        """Merge the function's results in row order.

        `in_place` declares that `function` does not copy `block.transform_rows(in_place)`.
        """

    @abstractmethod
    def map_rows(
        self, name: str, function: Callable[[Block], Sequence[Array]], dtypes: Sequence[Any]
    ) -> list[PerRow]:
        """Concatenate the per-row arrays that `function` returns for each block."""

    def map_rows_on_backend(
        self, name: str, function: Callable[[Block], Sequence[Array]], dtypes: Sequence[Any]
    ) -> list[PerRow]:
        """Like `map_rows`, but the arrays may stay on the device."""
        return self.map_rows(name, function, dtypes)

    def count_by_cluster(self, n_clusters: int) -> np.ndarray:
        return self.reduce_labels(partial(_count_codes, n_clusters), add)

    def sum_by_cluster(self, n_clusters: int, values: PerRow) -> np.ndarray:
        """Return each cluster's weighted sum of per-row values, which may be on the device."""
        return self.reduce_labels(partial(_sum_by_cluster, n_clusters), add, to_host(values))

    def summarize_weights(self, n_clusters: int) -> WeightSummary:
        return self.reduce_labels(partial(_summarize_weights, n_clusters), _merge_summaries)

    @abstractmethod
    def reduce_labels[Result](
        self, function: Callable[..., Result], merge: Merge[Result], *arrays: PerRow
    ) -> Result:
        """Merge `function(label_block, *slices of arrays)` in row order, on the host."""

    @abstractmethod
    def translate_codes(self, codes: PerRow, table: np.ndarray) -> PerRow:
        """Return `table[codes]`."""

    def get_host_codes(self) -> PerRow:
        return to_host(self.codes)

    @abstractmethod
    def create_partitions(self, layout: Layout) -> Partitions:
        """Return the rows that are not noise, sorted by cluster."""

    @abstractmethod
    def with_codes(self, codes: PerRow, n_clusters: int) -> "Executor":
        """Return the same rows under other labels."""


@dataclass(eq=False)
class LocalExecutor(BlockReader, Executor):
    """Runs in this process, on its threads or its GPU."""

    def reduce_blocks[Result](
        self,
        name: str,
        function: Callable[[Block], Result],
        merge: Merge[Result],
        in_place: RowTransform | None = None,
    ) -> Result:
        if in_place is not None and self._can_read_in_place(in_place):
            return function(self.get_single_block())
        is_identity = in_place is not None and in_place.is_identity_for(self.rows.dtype)
        from_file = not (self.rows.in_memory or self.rows.sparse)
        results = self.map_blocks(name, function, serial=is_identity and from_file)
        return reduce(merge, (result for _, result in results))

    def map_rows(
        self, name: str, function: Callable[[Block], Sequence[Array]], dtypes: Sequence[Any]
    ) -> list[PerRow]:
        outputs = [np.empty(self.rows.shape[0], dtype) for dtype in dtypes]
        for span, arrays in self.map_blocks(name, function):
            for output, array in zip(outputs, arrays, strict=True):
                output[span] = to_host(array)
        return outputs

    def reduce_labels[Result](
        self, function: Callable[..., Result], merge: Merge[Result], *arrays: PerRow
    ) -> Result:
        block = LabelBlock(self.first_row, to_host(self.codes), to_host(self.weights))
        return function(block, *arrays)

    def map_rows_on_backend(
        self, name: str, function: Callable[[Block], Sequence[Array]], dtypes: Sequence[Any]
    ) -> list[PerRow]:
        if not self.can_keep_results_on_device():
            return self.map_rows(name, function, dtypes)
        columns = zip(*(arrays for _, arrays in self.map_blocks(name, function)), strict=True)
        return [
            self.backend.xp.concatenate(column).astype(dtype, copy=False)
            for column, dtype in zip(columns, dtypes, strict=True)
        ]

    def count_by_cluster(self, n_clusters: int) -> np.ndarray:
        if is_on_device(self.codes) and self.can_keep_results_on_device():
            return np.diff(self.group_by_code()[1][:-1])
        return super().count_by_cluster(n_clusters)

    def sum_by_cluster(self, n_clusters: int, values: PerRow) -> np.ndarray:
        if not self.can_keep_results_on_device():
            return super().sum_by_cluster(n_clusters, values)
        values = self.backend.asarray(values).astype(np.float64, copy=False)
        if self.weights is not None:
            values = values * self.backend.asarray(self.weights)
        order, offsets = self.group_by_code()
        return to_host(self.backend.reduce_segments(values[order], offsets[:-1], "sum"))

    def summarize_weights(self, n_clusters: int) -> WeightSummary:
        is_on_gpu = is_on_device(self.codes) or is_on_device(self.weights)
        if not (is_on_gpu and self.can_keep_results_on_device()):
            return super().summarize_weights(n_clusters)
        backend, xp = self.backend, self.backend.xp
        order, offsets = self.group_by_code()
        weights = backend.asarray(self.weights)[order]
        totals = backend.reduce_segments(weights, offsets[:-1], "sum")
        weights[offsets[-2] :] = 0  # the noise
        positive = weights > 0
        summary = [positive.sum(dtype=np.float64), xp.where(positive, weights, np.inf).min()]
        n_positive, min_weight, max_weight = xp.stack([*summary, weights.max()]).tolist()
        return WeightSummary(to_host(totals), int(n_positive), min_weight, max_weight)

    def translate_codes(self, codes: PerRow, table: np.ndarray) -> PerRow:
        with use_array_device(codes):
            return move_to_same_device(table, codes)[codes]

    def create_partitions(self, layout: Layout) -> Partitions:
        return LocalPartitions(self, layout)

    def with_codes(self, codes: PerRow, n_clusters: int) -> "LocalExecutor":
        return replace(self, codes=codes, n_clusters=n_clusters)

    def _can_read_in_place(self, transform: RowTransform) -> bool:
        rows, array = self.rows, getattr(self.rows, "array", None)
        return (
            rows.in_memory
            and not rows.sparse
            and transform.is_identity_for(rows.dtype)
            and rows.on_device == self.backend.has_own_memory
            and array is not None
            and array.dtype == rows.dtype
            and array.flags.c_contiguous
            and self.context.memory.can_fit(0.5, 32 * rows.shape[0])
        )


def _count_codes(n_clusters: int, block: LabelBlock) -> np.ndarray:
    return np.bincount(block.codes, minlength=n_clusters + 1)[:-1]


def _sum_by_cluster(n_clusters: int, block: LabelBlock, values: np.ndarray) -> np.ndarray:
    weighted = values if block.weights is None else values * block.weights
    totals = np.zeros(n_clusters + 1)
    # `bincount` sums sequentially, so its rounding error grows with the number of values.
    step = max(4096, 4 * n_clusters)
    for start in range(0, len(values), step):
        chunk = slice(start, start + step)
        totals += np.bincount(block.codes[chunk], weighted[chunk], n_clusters + 1)
    return totals[:-1]


def _summarize_weights(n_clusters: int, block: LabelBlock) -> WeightSummary:
    assert block.weights is not None
    positive = block.weights[(block.weights > 0) & (block.codes < n_clusters)]
    totals = np.bincount(block.codes, block.weights, n_clusters + 1)[:-1]
    min_weight, max_weight = positive.min(initial=np.inf), positive.max(initial=0)
    return WeightSummary(totals, len(positive), min_weight, max_weight)


def _merge_summaries(a: WeightSummary, b: WeightSummary) -> WeightSummary:
    min_weight, max_weight = min(a.min_weight, b.min_weight), max(a.max_weight, b.max_weight)
    return WeightSummary(a.totals + b.totals, a.n_positive + b.n_positive, min_weight, max_weight)
