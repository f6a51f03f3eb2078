"""The declaration of an index, the fields of its result, and the way to run it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_clustval._execution.arguments import check_inputs
from gpu_clustval._execution.preparation import run_with_retries
from gpu_clustval._inputs.options import MetricLike, Options
from gpu_clustval._statistics.statistics import Statistics, create_statistics


@dataclass(frozen=True)
class Index:
    """What an index declares about itself. `INDICES` holds one for each.

    Attributes
    ----------
    name : str
        What `indices=` and the command call it.
    title : str
        What reports call it.
    low, high : float
        The bounds of its range.
    higher_is_better : bool
        Which way is better.
    score : callable
        The formula: a function of a `Statistics`, or of a `Contingency` if it needs the truth.
    cost : float or None
        The number of distances that it computes per row. None means all pairs.
    needs_truth : bool
        Whether it compares two labelings, and needs no features.

    See Also
    --------
    evaluate : Computes any of them at once.
    """

    name: str
    title: str
    low: float
    high: float
    higher_is_better: bool
    score: Callable[[Any], float]
    cost: float | None = None
    needs_truth: bool = False

    @property
    def direction(self) -> str:
        """Which way is better, in words."""
        return "higher is better" if self.higher_is_better else "lower is better"


@dataclass(frozen=True, eq=False)
class IndexResult:
    """The fields of every result.

    Attributes
    ----------
    score : float
        The index.
    clusters : ndarray of shape (n_clusters,)
        The cluster labels, sorted or in category order. Per-cluster fields have the same order.
    sizes : ndarray of shape (n_clusters,)
        The number of rows in each cluster.
    n_noise : int
        The number of rows excluded as noise.
    backend : str
        The backend that ran: "numpy" or "cupy".
    """

    score: float
    clusters: np.ndarray
    sizes: np.ndarray
    n_noise: int
    backend: str


def get_shared_fields(stats: Statistics) -> dict[str, Any]:
    """Return the fields of `IndexResult` other than the score."""
    clustering = stats.clustering
    return {
        "clusters": clustering.clusters,
        "sizes": clustering.sizes,
        "n_noise": clustering.n_noise,
        "backend": stats.context.backend.name,
    }


def resolve_sum_of_squares_metric(index: str, metric: MetricLike) -> MetricLike:
    """Return the metric for an index that is defined by sums of squares, or raise."""
    if metric in ("cosine", "correlation"):
        return metric
    if metric not in (None, "euclidean", "sqeuclidean", "l2"):
        raise ValueError(
            f"{index} is a Euclidean sum of squares, so metric={metric!r} does not apply. "
            "Leave it out, or use 'cosine' or 'correlation' for the normalized rows."
        )
    return "euclidean"


def run_index[Result](
    work: Callable[[Statistics], Result], X: Any, labels: Any, options: Options, cost: float | None
) -> Result:
    """Validate the input, and call `work` on the statistics of its labeling."""
    inputs = check_inputs(X, options, {"labels": labels})
    labels = inputs.per_row["labels"]
    return run_with_retries(
        lambda prepared: work(create_statistics(prepared, labels)), inputs, cost
    )
