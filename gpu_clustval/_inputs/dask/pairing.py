"""Conversion of Dask inputs to arrays whose row order is the same in every computation.

A data frame is paired with another input only if it is in its source's row order, if both are
columns of one frame, or if both have the same unique index.

All data frames are scanned in one pass, which persists the labels, weights and ids. If the row
order of `X` is guaranteed, later passes recompute it. Otherwise the scan caches it.
"""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from operator import itemgetter
from typing import Any

import dask
import dask.array
import numpy as np

from gpu_clustval._backends.arrays import to_dense
from gpu_clustval._backends.base import Array
from gpu_clustval._inputs.column_validation import SAMPLE_BLOCKS, Sample, sample_blocks
from gpu_clustval._inputs.containers.arrays import check_shape
from gpu_clustval._inputs.containers.disk_arrays import SpillFile
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.dask import row_order
from gpu_clustval._inputs.dask.row_order import RowOrder
from gpu_clustval._inputs.dask.rows import (
    DaskRows,
    compute_if_lazy,
    gather_index,
    is_scheduler_local,
    normalize_chunks,
)
from gpu_clustval._inputs.libraries import is_dask, is_dask_frame
from gpu_clustval._inputs.row_ids import check_same_order, get_row_index, is_row_counter
from gpu_clustval._inputs.rows import Rows, UnstableOrder

type Graph = dict[Any, Any]

_MODULUS = 2**64
_UNSTABLE_ORDER = UnstableOrder(
    "X is a Dask data frame whose row order is not guaranteed, as after a merge or map_partitions",
    "Fix the order first: with d = d.persist(), with d.set_index on a unique key, or by writing d "
    "to Parquet.",
)


@dataclass(frozen=True)
class IndexDigest:
    """A mergeable hash of an index, which does not depend on how the index is partitioned."""

    length: int
    value_hash: int  # the sum of the values' hashes
    order_hash: int  # the same, with each hash multiplied by its position
    is_row_counter: bool

    @classmethod
    def from_index(cls, index: Any) -> "IndexDigest":
        import pandas

        index = index.astype(np.int64) if index.dtype.kind == "i" and not index.hasnans else index
        hashes = pandas.util.hash_pandas_object(index).to_numpy()
        order_hash = hashes @ np.arange(len(hashes), dtype=np.uint64)
        return cls(len(hashes), int(hashes.sum()), int(order_hash), is_row_counter(index))

    @classmethod
    def concatenate(cls, digests: Iterable["IndexDigest"]) -> "IndexDigest":
        length, value_hash, order_hash, is_counter = 0, 0, 0, True
        for digest in digests:
            order_hash += digest.order_hash + length * digest.value_hash
            length, value_hash = length + digest.length, value_hash + digest.value_hash
            is_counter &= digest.is_row_counter
        return cls(length, value_hash % _MODULUS, order_hash % _MODULUS, is_counter)

    def has_same_index(self, other: "IndexDigest") -> bool:
        return replace(other, is_row_counter=self.is_row_counter) == self

    def may_conflict_with(self, other: "IndexDigest") -> bool:
        if self.has_same_index(other) or (self.is_row_counter and other.is_row_counter):
            return False
        is_reordering = self.value_hash == other.value_hash
        return is_reordering or not (self.is_row_counter or other.is_row_counter)


@dataclass(frozen=True)
class _PartitionSummary:
    digest: IndexDigest
    has_unique_index: bool
    is_sorted_by_index: bool
    categories: Any = None
    empty_rows: Rows | None = None  # of X: the feature count, dtype and names
    sample: Sample | None = None


def pair_dask_inputs(inputs: Mapping[str, Any], indexes: Mapping[str, Any]) -> dict[str, Any]:
    """Return "X" as `DaskRows` and the others as Dask arrays, or in memory if "X" is.

    `indexes` are those of the inputs that are in memory.
    """
    X = inputs.get("X")
    is_distributed = X is None or is_dask(X) or isinstance(X, DaskRows)
    paired = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, dask.array.Array):
            row_order.check_array_order(value, name)
        elif is_dask_frame(value) or not is_dask(value):
            continue
        elif not is_distributed:
            paired[name] = value.compute()
            continue
        paired[name] = DaskRows(value) if name == "X" else normalize_chunks(value, name)
    if frames := {name: value for name, value in inputs.items() if is_dask_frame(value)}:
        # The default ids are the index of another input, which is checked under that name.
        names = [
            name
            for name, value in inputs.items()
            if value is not None and not any(value is index for index in indexes.values())
        ]
        orders = {name: row_order.get_row_order(frame) for name, frame in frames.items()}
        arrays, summaries = _scan_frames(frames, orders)
        _check_pairs(names, frames, orders, summaries, indexes)
        paired |= arrays
    return paired if is_distributed else {name: compute_if_lazy(paired[name]) for name in paired}


def _check_pairs(
    names: list[str],
    frames: Mapping[str, Any],
    orders: Mapping[str, RowOrder],
    summaries: Mapping[str, Sequence[_PartitionSummary]],
    indexes: Mapping[str, Any],
) -> None:
    """Reject any two inputs, of which one is in `frames`, whose row orders may differ."""
    digests = {name: IndexDigest.from_index(index) for name, index in indexes.items()}
    keyed = {
        name for name, index in indexes.items() if index.is_unique and not is_row_counter(index)
    }
    for name, partitions in summaries.items():
        digests[name] = IndexDigest.concatenate(summary.digest for summary in partitions)
        if all(summary.has_unique_index for summary in partitions):
            keyed.add(name)
    parents = {name: row_order.find_parent_frames(frame) for name, frame in frames.items()}
    for a, b in combinations(names, 2):
        lazy = [name for name in (a, b) if name in frames]
        if not lazy or (len(lazy) == 2 and parents[a] == parents[b] and len(parents[a]) == 1):
            continue
        unordered = [name for name in lazy if orders[name] is not RowOrder.SOURCE]
        are_keyed = a in keyed and b in keyed
        if are_keyed and digests[a].has_same_index(digests[b]):
            continue
        are_comparable = {a, b} <= digests.keys() and (are_keyed or not unordered)
        if are_comparable and digests[a].may_conflict_with(digests[b]):  # rare: gather both
            first, second = (
                indexes[name] if name in indexes else gather_index(frames[name]) for name in (a, b)
            )
            check_same_order(first, second, a, b)
        if unordered:
            raise ValueError(
                f"{unordered[0]} is a Dask data frame that may not be in the row order of "
                f"{b if unordered[0] == a else a}: a merge, a shuffle, map_partitions, persist or "
                "from_pandas without sort=False may reorder rows. Take both from one frame, as in "
                "d[features] and d['cluster'], or give both the same unique index. To pair by "
                "position, use to_dask_array(lengths=True) on a persisted frame."
            )


def _scan_frames(
    frames: Mapping[str, Any], orders: Mapping[str, RowOrder]
) -> tuple[dict[str, Any], dict[str, Sequence[_PartitionSummary]]]:
    """Compute `frames` in one graph. Return "X" as `DaskRows` and the others as Dask arrays."""
    is_cached = orders.get("X") is RowOrder.UNKNOWN
    spill_file = SpillFile() if is_cached and is_scheduler_local() else None
    graph: Graph = {}
    keys, tasks = {}, []
    for name, frame in frames.items():
        # The optimizer fuses input partitions to suit the selected columns, and after a merge the
        # row order depends on that. Unoptimized, the columns of one frame share their tasks.
        is_shared = len(frames) > 1 and orders[name] is RowOrder.UNKNOWN
        plan = (frame if is_shared else frame.optimize()).expr.lower_completely()
        graph.update(plan.__dask_graph__())
        keys[name] = plan.__dask_keys__()
        block_counts = np.diff(np.arange(plan.npartitions + 1) * SAMPLE_BLOCKS // plan.npartitions)
        for key, division, count in zip(keys[name], plan.divisions, block_counts, strict=False):
            scan_features = partial(_scan_features, int(count), is_cached, spill_file)
            tasks.append((partial(scan_features if name == "X" else _scan_column, division), key))
    # One collection, since Dask optimizes each on its own and may then run a shared task twice.
    collection = _build_array(graph, tasks, ((1,) * len(tasks),), np.empty(0, object))
    outputs = collection.persist(optimize_graph=False).to_delayed(optimize_graph=False).tolist()
    all_summaries = dask.compute(*(output[0] for output in outputs))
    output_graph, output_keys = dict(outputs[0].dask), [output.key for output in outputs]
    arrays, summaries_by_name, stop = {}, {}, 0
    for name, frame in frames.items():
        start, stop = stop, stop + len(keys[name])
        summaries_by_name[name] = summaries = all_summaries[start:stop]
        if name != "X":
            meta = _get_values(frame._meta)
            arrays[name] = _build_column(output_graph, output_keys[start:stop], summaries, meta)
        elif is_cached:
            arrays[name] = _build_rows(
                output_graph, output_keys[start:stop], summaries, _read_cached
            )
            if not all(summary.is_sorted_by_index for summary in summaries):
                arrays[name].unstable_order = _UNSTABLE_ORDER
        else:
            arrays[name] = _build_rows(graph, keys[name], summaries, _read_checked)
    return arrays, summaries_by_name


def _build_array(graph: Graph, tasks: Sequence[Any], chunks: tuple[Any, ...], meta: Array) -> Any:
    """Return an array with one task, which may refer to keys of `graph`, for each block of rows."""
    name, other_axes = f"frame-{uuid.uuid4().hex}", [0] * (meta.ndim - 1)
    layer = {(name, index, *other_axes): task for index, task in enumerate(tasks)}
    return dask.array.Array(graph | layer, name, chunks, meta=meta)


def _build_column(
    graph: Graph, keys: Sequence[Any], summaries: Sequence[_PartitionSummary], meta: Array
) -> Any:
    chunks = (tuple(summary.digest.length for summary in summaries), *zip(meta.shape[1:]))
    array = _build_array(graph, [(itemgetter(1), key) for key in keys], chunks, meta)
    array = normalize_chunks(array, "labels").persist()
    first, *others = (summary.categories for summary in summaries)
    if first is not None and all(first.equals(other) for other in others):
        array.categories = first  # for their order, which the values do not record
    return array


def _build_rows(
    graph: Graph,
    keys: Sequence[Any],
    summaries: Sequence[_PartitionSummary],
    read_features: Callable[[IndexDigest, np.dtype, Any], Array],
) -> DaskRows:
    digests = {key: s.digest for key, s in zip(keys, summaries, strict=True) if s.empty_rows}
    templates = [summary.empty_rows for summary in summaries if summary.empty_rows]
    lengths = tuple(digest.length for digest in digests.values())
    check_shape((sum(lengths),))
    feature_counts = tuple(sorted({template.shape[1] for template in templates}))
    if len(feature_counts) > 1:
        raise ValueError(f"X has vectors of lengths {feature_counts[:2]}. All must be equal.")
    first, dtype = templates[0], np.result_type(*{template.dtype for template in templates})
    tasks = [(partial(read_features, digest, dtype), key) for key, digest in digests.items()]
    meta = first.read(0, 0).astype(dtype)
    rows = DaskRows(_build_array(graph, tasks, (lengths, feature_counts), meta))
    rows.one_dimensional, rows.feature_names = first.one_dimensional, first.feature_names
    offsets = np.cumsum([0, *(summary.digest.length for summary in summaries)])
    samples = [
        (summary.sample.row_indices + offset, summary.sample.values)
        for summary, offset in zip(summaries, offsets, strict=False)
        if summary.sample
    ]
    if samples:
        rows.sample = Sample(*map(np.concatenate, zip(*samples, strict=True)))
    return rows


def _summarize_index(division: Any, partition: Any) -> _PartitionSummary:
    """`division` is the declared lower bound, which map_partitions keeps even if it is false."""
    index = _get_index(partition)
    try:
        is_bounded = not len(index) or (division is not None and bool(index.min() >= division))
    except TypeError:
        is_bounded = False
    # An integer index outside known divisions may restart in each partition.
    is_unique = index.is_unique and (is_bounded or index.dtype.kind not in "iu")
    is_sorted = is_unique and is_bounded and index.is_monotonic_increasing
    return _PartitionSummary(IndexDigest.from_index(index), is_unique, is_sorted)


def _scan_column(division: Any, partition: Any) -> tuple[_PartitionSummary, Array]:
    summary = _summarize_index(division, partition)
    if str(getattr(partition, "dtype", "")) == "category":
        summary = replace(summary, categories=partition.dtype.categories)
    return summary, _get_values(partition)


def _scan_features(
    block_count: int, is_cached: bool, spill_file: SpillFile | None, division: Any, partition: Any
) -> tuple[_PartitionSummary, Any]:
    """Return the summary and, if `is_cached`, the features or a function that reads them."""
    summary = _summarize_index(division, partition)
    if not len(partition):
        return summary, None
    rows = convert_to_rows(partition)
    summary = replace(
        summary,
        empty_rows=rows.wrap_matrix(to_dense(rows.read(0, 0)).copy()),
        sample=sample_blocks(rows, block_count) if block_count else None,
    )
    if not is_cached:
        return summary, None
    features = to_dense(rows.read_all())
    if spill_file is None or rows.on_device:
        return summary, features
    offset = spill_file.append_array(features)
    return summary, partial(spill_file.read_array, offset, features.shape, features.dtype)


def _read_cached(_: IndexDigest, dtype: np.dtype, output: tuple[Any, Any]) -> Array:
    features = output[1]() if callable(output[1]) else output[1]
    return features.astype(dtype, copy=False)


def _read_checked(expected: IndexDigest, dtype: np.dtype, partition: Any) -> Array:
    if IndexDigest.from_index(_get_index(partition)) != expected:
        raise ValueError(
            "X returned other rows, or another order, when Dask recomputed it, so they cannot be "
            "paired with their labels. Call persist() on the data frame first, or write it to "
            "Parquet."
        )
    return to_dense(convert_to_rows(partition).read_all()).astype(dtype, copy=False)


def _get_values(partition: Any) -> Array:
    if hasattr(partition, "to_pandas"):  # cuDF: codes are kept on the host
        partition = partition.to_pandas()
    return partition.to_numpy()


def _get_index(partition: Any) -> Any:
    """A partition of a frame's index is its own index."""
    return get_row_index(partition if hasattr(partition, "index") else partition.to_series())
