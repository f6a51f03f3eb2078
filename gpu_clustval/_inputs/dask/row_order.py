"""The forms of a Dask collection whose row order is guaranteed. All others are unordered."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any

from dask.core import get_dependencies, toposort


class RowOrder(Enum):
    SOURCE = auto()  # that of the files or the table that it is read from
    FIXED = auto()  # the same in every computation, but no other input is known to share it
    UNKNOWN = auto()


def get_row_order(frame: Any) -> RowOrder:
    """Return what the operations that make a data frame guarantee about its row order."""
    from dask.dataframe import dask_expr

    io, expr = dask_expr.io, dask_expr.expr
    order_preserving = (
        *(io.BlockwiseIO, io.FromGraph, expr.Elemwise, expr.Filter, expr.DropnaFrame),
        *(dask_expr.Query, dask_expr.Categorize, dask_expr.Repartition),
    )
    order = RowOrder.SOURCE
    for step in _walk_operations(frame.expr, order_preserving):
        if not isinstance(step, order_preserving):
            return RowOrder.UNKNOWN
        sorts_table = isinstance(step, io.FromPandas) and step.operand("sort")
        if isinstance(step, io.FromGraph) or (  # as persist() returns
            sorts_table and not step.operand("frame").index.is_monotonic_increasing
        ):
            order = RowOrder.FIXED
    return order


def find_parent_frames(frame: Any) -> frozenset[str]:
    """Return the names of the frames from which column selection and arithmetic make `frame`."""
    from dask.dataframe.dask_expr import expr

    steps = _walk_operations(frame.expr, (expr.Elemwise,))
    return frozenset(step._name for step in steps if not isinstance(step, expr.Elemwise))


def _walk_operations(root: Any, traversed: Any) -> Iterator[Any]:
    """Yield `root`, and the operands that supply rows to operations of the `traversed` types."""
    from dask.dataframe.dask_expr import expr

    pending, seen = [root], set()
    while pending:
        if (step := pending.pop())._name in seen:
            continue
        seen.add(step._name)
        yield step
        if isinstance(step, expr.Elemwise):  # a broadcast scalar, such as a mean, has no rows
            operands = step.dependencies()
            pending += [
                item for item in operands if item.ndim and item.npartitions >= step.npartitions
            ]
        elif isinstance(step, traversed):
            pending += step.dependencies()


def check_array_order(array: Any, name: str) -> None:
    """Reject an array that is made from a data frame whose partitions mix several sources.

    Array operations are positional. A data frame's whole graph arrives as a layer with no
    dependencies, in which each chunk must derive from a single input partition.
    """
    graph = array.__dask_graph__()
    for layer_name, layer in graph.layers.items():
        is_input = not graph.dependencies[layer_name] and layer.is_materialized()
        if is_input and not _has_single_sources(dict(layer)):
            raise ValueError(
                f"{name} is an array whose chunks mix several inputs, as when it is made from a "
                "Dask data frame after a merge or a shuffle, so its row order is not guaranteed. "
                "Pass the frame's columns themselves, or persist the frame before converting them."
            )


def _has_single_sources(tasks: Mapping[Any, Any]) -> bool:
    dependencies = {key: get_dependencies(tasks, key) & tasks.keys() for key in tasks}
    for key in tasks:
        dependencies[key].discard(key)  # as a cluster's future refers to its own key
    sources: dict[Any, set[Any]] = {}
    for key in toposort(tasks, dependencies):
        fused = [arg for arg in getattr(tasks[key], "args", ()) if isinstance(arg, dict)]
        sources[key] = {
            inner_key
            for subgraph in fused
            for inner_key, task in subgraph.items()
            if not getattr(task, "dependencies", True)
        }.union(*(sources[parent] for parent in dependencies[key])) or {key}
        if len(sources[key]) > 1:
            return False
    return True
