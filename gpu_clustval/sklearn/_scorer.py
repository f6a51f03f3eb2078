"""Any index as the `scoring=` argument of scikit-learn's model selection."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from gpu_clustval._backends.select import BACKEND_NAMES
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._indices.agreement.contingency import build_contingency
from gpu_clustval._indices.base import run_index
from gpu_clustval._indices.registry import find_index
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.conventions import resolve_convention
from gpu_clustval._inputs.libraries import is_dask
from gpu_clustval._inputs.metrics import resolve_metric
from gpu_clustval._inputs.options import (
    DEFAULT,
    MetricLike,
    Options,
    check_choice,
    parse_memory_limit,
    parse_n_jobs,
)
from gpu_clustval._workflows.selection.estimators import (
    apply_transformers,
    copy_if_writeable,
    get_steps,
    get_weight_arguments,
)

# Replaces infinity, because a search takes the mean and the variance of its scores.
MAX_SCORE = 1e100
UNWEIGHTED_INDICES = ("dbcv", "dunn")


def _unwrap_estimator(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return the clusterer inside any pipelines and searches, and the `X` that it receives."""
    if hasattr(estimator, "best_estimator_"):
        return _unwrap_estimator(estimator.best_estimator_, X)
    if not hasattr(estimator, "steps"):
        return estimator, X
    # Step by step: a slice of a pipeline counts as unfitted if it ends in a stateless step.
    *steps, last_step = get_steps(estimator)
    transformers = [step for step in steps if hasattr(step, "transform")]  # resamplers have none
    return _unwrap_estimator(last_step, apply_transformers(transformers, X))


def _predict_labels(clusterer: Any, X: Any, sample_weight: Any) -> Any:
    if hasattr(clusterer, "predict"):
        return clusterer.predict(X)
    fit_predict = copy.deepcopy(clusterer).fit_predict
    return fit_predict(copy_if_writeable(X), **get_weight_arguments(fit_predict, sample_weight))


@dataclass
class ClusterScorer:
    """A scorer that implements scikit-learn's protocols for passing `sample_weight`."""

    index: str
    options: Options = field(repr=False)
    weight_request: bool | str | None = field(default=None, repr=False)

    def __call__(
        self, estimator: Any, X: Any, y: Any = None, *, sample_weight: Any = None
    ) -> float:
        index = find_index(self.index)
        if sample_weight is not None:
            self._require_weighted()
            sample_weight = np.asarray(sample_weight)  # a search pairs by position
        if index.needs_truth and y is None:
            raise ValueError(f"{index.name} compares two labelings: pass the true labels as y.")
        options = replace(self.options, sample_weight=sample_weight)
        clusterer, X = _unwrap_estimator(estimator, X)
        labels = _predict_labels(clusterer, X, sample_weight)
        if index.needs_truth:
            return index.score(build_contingency(y, labels, options.noise, options.backend))
        # Every input column of the estimator is a feature, even one that looks like an id.
        rows = X if is_dask(X) else convert_to_rows(X)
        try:
            score = run_index(index.score, rows, labels, options, index.cost)
        except DegenerateClusteringError:
            score = index.low if index.higher_is_better else math.inf
        score = min(score, MAX_SCORE)
        return score if index.higher_is_better else -score

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Under metadata routing, request the weights, decline them, or set their alias."""
        from sklearn import get_config

        if not get_config()["enable_metadata_routing"]:
            raise RuntimeError(
                "set_score_request needs metadata routing: call "
                "sklearn.set_config(enable_metadata_routing=True) first."
            )
        if sample_weight:
            self._require_weighted()
        self.weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=repr(self))
        if self._accept_sample_weight():
            request.score.add_request(param="sample_weight", alias=self.weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        """A search without metadata routing calls this on each scorer."""
        return self.index not in UNWEIGHTED_INDICES and not find_index(self.index).needs_truth

    def _require_weighted(self) -> None:
        if not self._accept_sample_weight():
            raise ValueError(f"{self.index} has no weighted form: omit sample_weight.")


def make_cluster_scorer(
    index: str = "silhouette",
    *,
    metric: MetricLike = None,
    noise: Any = DEFAULT,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> ClusterScorer:
    """Make a `scoring=` argument for `GridSearchCV` and similar. Greater is always better.

    A degenerate candidate gets the worst score, and the search continues. An estimator without
    `predict` is refitted on the scored rows. A pipeline is scored on the input of its last step,
    and a search on its best estimator. Weights are routed as for scikit-learn's own scorers.

    Parameters
    ----------
    index : str, default "silhouette"
        A key of `gpu_clustval.INDICES`. An agreement index compares the labels with `y`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    noise : label, list of labels or None, optional
        The labels of rows to exclude. By default noise counts as a cluster, so that discarding
        rows is not rewarded. DBCV treats -1 and -2 as noise, and penalizes it.
    convention : {"default", "sklearn", "dataframe"}, optional
        Which library to follow in edge cases, such as noise or a single cluster.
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
    callable
        `scorer(estimator, X, y=None)`, which gives the index, negated if lower is better.

    Raises
    ------
    ValueError
        If the index is unknown, or an option has a bad value.
    TypeError
        If an option does not apply to the index.

    See Also
    --------
    gpu_clustval.compare : Ranks clusterings of all rows, with no folds.

    Examples
    --------
    >>> from sklearn.cluster import KMeans
    >>> X = [[0], [2], [10], [12]]
    >>> make_cluster_scorer("davies_bouldin")(KMeans(2, random_state=0).fit(X), X)
    -0.2
    """
    options = Options.from_arguments(locals())
    definition = find_index(index)
    # A search turns a scorer's error into NaN and picks the first candidate, so validate here.
    if "sample_weight" in metric_kwargs:
        raise TypeError("sample_weight must be split with the rows: pass it to the search's fit.")
    if definition.needs_truth and metric is not None:
        raise TypeError(f"{definition.name} compares labels alone: omit metric.")
    resolve_metric(metric, options.metric_kwargs, "euclidean", scalars=False)
    noise_labels = resolve_convention(convention, noise).noise
    check_choice("backend", backend, BACKEND_NAMES)
    parse_memory_limit(memory_limit)
    parse_n_jobs(n_jobs)
    # DBCV penalizes noise. The other indices would reward labeling difficult rows as noise.
    if noise is DEFAULT and definition.name != "dbcv":
        noise_labels = ()
    return ClusterScorer(definition.name, replace(options, noise=noise_labels))


silhouette_scorer = make_cluster_scorer("silhouette")
davies_bouldin_scorer = make_cluster_scorer("davies_bouldin")
calinski_harabasz_scorer = make_cluster_scorer("calinski_harabasz")
