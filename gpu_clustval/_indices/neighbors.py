"""The public nearest-neighbor search."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpu_clustval._execution.arguments import check_inputs
from gpu_clustval._execution.preparation import PreparedInput, run_with_retries
from gpu_clustval._inputs.options import MetricLike, Options
from gpu_clustval._statistics.neighbors.search import (
    check_n_neighbors,
    check_resolution,
    find_neighbors,
)
from gpu_clustval._statistics.statistics import create_unlabeled_statistics


@dataclass(frozen=True, eq=False, repr=False)
class NeighborsResult:
    """The nearest other rows of each row, nearest first.

    Attributes
    ----------
    indices : ndarray of shape (n_samples, n_neighbors)
        The neighbors' row indices, as int64. Tied neighbors are in ascending order.
    distances : ndarray of shape (n_samples, n_neighbors)
        The distances to them, as float64.
    metric : str
        The name of the metric.
    backend : str
        The backend that ran: "numpy" or "cupy".

    See Also
    --------
    nearest_neighbors : Returns this.
    """

    indices: np.ndarray
    distances: np.ndarray
    metric: str
    backend: str

    def __repr__(self) -> str:
        n_rows, n_neighbors = self.indices.shape
        first, last = np.median(self.distances[:, [0, -1]], axis=0)
        return (
            f"NeighborsResult: {n_rows:,} rows x {n_neighbors:,} neighbors, {self.metric}\n"
            f"median distance: {first:.4g} to the first neighbor, {last:.4g} to the last"
        )


def nearest_neighbors(
    X: Any,
    n_neighbors: int = 15,
    metric: MetricLike = None,
    *,
    use_rep: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> NeighborsResult:
    """Find the exact nearest neighbors of every row.

    A row is not its own neighbor, but its duplicates are. Distances that agree to 36 bits are tied,
    and ties are ordered by row index on both backends.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    n_neighbors : int, default 15
        The number of neighbors of each row: less than `n_samples`, and at most 10,000.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.
    memory_limit : int or str, optional
        The working memory, in bytes or as "2GB". By default, most of the free memory.
    progress : bool, optional
        Whether to show a progress bar. By default, after one second in a terminal or notebook.
    n_jobs : int, optional
        The maximum number of CPU threads. By default, the BLAS thread count.
    **metric_kwargs
        Keyword arguments of the metric, such as `p=` for "minkowski".

    Returns
    -------
    NeighborsResult
        The neighbors' `indices` and `distances`, as NumPy arrays.

    Raises
    ------
    ValueError
        If `n_neighbors` is out of range, or `X` holds NaN or infinity.
    JobTooLargeError
        If the computation exceeds the available memory or disk space.

    See Also
    --------
    lisi : The diversity of the labels among each row's neighbors.

    References
    ----------
    J. Johnson, M. Douze and H. Jégou, "Billion-scale similarity search with GPUs", IEEE
    Transactions on Big Data 7(3), 2021.

    Examples
    --------
    >>> result = nearest_neighbors([0, 1, 2, 10], n_neighbors=2)
    >>> result.indices.tolist()
    [[1, 2], [0, 2], [1, 0], [2, 1]]
    >>> result.distances[3].tolist()
    [8.0, 9.0]
    """
    options = Options.from_arguments(locals())
    if options.sample_weight is not None:
        raise ValueError("nearest_neighbors has no weighted form: omit sample_weight.")
    inputs = check_inputs(X, options)
    n_rows = inputs.rows.shape[0]
    check_n_neighbors(n_neighbors, n_rows)
    if inputs.rows.unstable_order is not None:
        raise inputs.rows.unstable_order.make_error()
    return run_with_retries(partial(_find_all_neighbors, int(n_neighbors)), inputs, n_rows / 2)


def _find_all_neighbors(n_neighbors: int, prepared: PreparedInput) -> NeighborsResult:
    context, n_rows = prepared.context, prepared.rows.shape[0]
    result_bytes = 16 * n_rows * n_neighbors
    purpose = f"{n_neighbors} neighbors of each of {n_rows} rows"
    # `MemoryBudget` always grants an eighth of the total as working memory.
    context.memory.require_bytes(result_bytes * 8 / 7, purpose, on_host=True)
    if context.memory.limit is not None or not context.backend.has_own_memory:
        context = replace(context, memory=context.memory.with_reserved(result_bytes))
    stats = create_unlabeled_statistics(replace(prepared, context=context))
    check_resolution(stats)
    indices, distances = find_neighbors(stats, n_neighbors)
    return NeighborsResult(indices, distances, stats.clustering.metric.name, context.backend.name)
