"""Sampling rows, and applying a workflow's own function to blocks of them.

Such a function may be sent to Dask workers, so it must be picklable and hold no `Dataset`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._engine.dataset import Dataset
from gpu_clustval._engine.device import Device
from gpu_clustval._execution.blocks import Block, PerRow
from gpu_clustval._execution.executor import LabelBlock, Merge
from gpu_clustval._indices.agreement.contingency import Cells, count_cells, merge_cells
from gpu_clustval._statistics import per_row, sampling
from gpu_clustval._statistics.sampling import Sample


class RowBlock(NamedTuple):
    """Consecutive rows from index `start`. `codes` and `weights` are on `device`."""

    device: Device
    start: int
    raw_rows: Array  # NumPy, CuPy or CSR, and read-only; None in `reduce_per_row`
    codes: Array
    weights: Array | None


def draw_sample(
    data: Dataset,
    rng: np.random.Generator,
    *,
    size: int | None = None,
    rates: np.ndarray | None = None,
    by_weight: bool = False,
    on_device: bool = False,
    convert: Callable[[Device, Array], Array] | None = None,
) -> Sample:
    """Return a sample in row order, which is the same for any backend and memory limit.

    With `size`, it is a simple random sample of the rows that are not noise. Otherwise a row's
    inclusion probability is `rates[code]`, times its weight if `by_weight`; noise is included only
    if `rates` has k + 1 entries. For equal `rng` states, lower `rates` give a subset, and `convert`
    replaces each block's sampled rows before they are kept.
    """
    stats = data.statistics
    if rates is None:
        return read_rows(data, sampling.draw_indices(stats, size or 0, rng), on_device)
    selector = sampling.create_selector(rng, rates * (not by_weight), rates * by_weight)
    bound = None if convert is None else partial(convert, data.device)
    return sampling.draw_samples(stats, selector, on_device=on_device, convert=bound)[0]


def read_rows(data: Dataset, indices: np.ndarray, on_device: bool = False) -> Sample:
    """Return the rows at the distinct `indices`, in row order."""
    return sampling.read_rows(data.statistics, indices, on_device)


def read_all_rows(data: Dataset, on_device: bool = False) -> Array:
    """Return all rows as one array, normalized if the metric is angular."""
    stats, backend = data.statistics, data.prepared.context.backend
    rows = stats.clustering.rows.read(0, data.n_rows)
    if data.metric.is_angular:
        data.check_rows()
        if stats.clustering.keep_sparse:
            return stats.normalization.apply(backend, rows)
        n_bytes = data.n_rows * data.n_features * data.dtype.itemsize
        data.require_memory(2 * n_bytes, "the normalized rows")
        raw_rows, rows = rows, backend.xp.empty(rows.shape, data.dtype)
        for tile in data.device.split_into_tiles(data.n_rows, 8 * data.n_features):
            rows[tile] = stats.normalization.apply(backend, raw_rows[tile])
    return rows if on_device else to_host(rows)


def map_blocks(
    data: Dataset, name: str, function: Callable[[RowBlock], Sequence[Array]], dtypes: Sequence[Any]
) -> list[PerRow]:
    """Concatenate the per-row arrays that `function` returns. `name` labels the progress bar."""
    apply = partial(_apply_to_block, function)
    return data.statistics.executor.map_rows_on_backend(name, apply, dtypes)


def reduce_blocks[Result](
    data: Dataset, name: str, function: Callable[[RowBlock], Result], merge: Merge[Result]
) -> Result:
    """Merge the results of `function` in row order."""
    return data.statistics.executor.reduce_blocks(name, partial(_apply_to_block, function), merge)


def _apply_to_block[Result](function: Callable[[RowBlock], Result], block: Block) -> Result:
    device = Device(block.backend)
    return function(RowBlock(device, block.start, block.raw_rows, block.codes, block.weights))


def reduce_per_row[Result](
    data: Dataset, function: Callable[..., Result], merge: Merge[Result], *arrays: PerRow
) -> Result:
    """Merge `function(block, *slices of arrays)` in row order, without reading any features."""
    executor = data.statistics.executor
    apply = partial(_apply_to_labels, function, Device(per_row.get_per_row_backend(executor)))
    return per_row.reduce_per_row(executor, apply, merge, *arrays)


def _apply_to_labels[Result](
    function: Callable[..., Result], device: Device, block: LabelBlock, *arrays: Array
) -> Result:
    return function(RowBlock(device, block.start, None, block.codes, block.weights), *arrays)


def sum_by_cluster(data: Dataset, values: PerRow) -> np.ndarray:
    """Return each cluster's weighted sum of `values`."""
    return data.statistics.executor.sum_by_cluster(data.n_clusters, values)


def cross_tabulate(data: Dataset, other_codes: PerRow, n_other: int) -> Cells:
    """Return the nonzero cells of the (k + 1, n_other + 1) table of codes by `other_codes`."""
    count = partial(_count_block_cells, (data.n_clusters, n_other))
    return reduce_per_row(data, count, merge_cells, other_codes)


def _count_block_cells(shape: tuple[int, int], block: RowBlock, other_codes: Array) -> Cells:
    return count_cells(block.device._backend, block.codes, other_codes, shape)
