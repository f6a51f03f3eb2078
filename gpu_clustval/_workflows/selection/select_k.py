"""The `select_k` function."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpu_clustval._engine import (
    Dataset,
    Preprocessing,
    check_inputs,
    compute_moments,
    describe_dominance,
)
from gpu_clustval._indices import inertia
from gpu_clustval._indices.base import Index
from gpu_clustval._indices.registry import INDICES, find_indices
from gpu_clustval._inputs.metrics import EUCLIDEAN
from gpu_clustval._inputs.options import (
    DEFAULT,
    MetricLike,
    Options,
    Seed,
    check_between,
    check_choice,
    check_count,
)
from gpu_clustval._inputs.row_ids import get_row_index
from gpu_clustval._workflows.advice.structure import assess_structure
from gpu_clustval._workflows.selection.criteria import CRITERIA
from gpu_clustval._workflows.selection.estimators import get_parameters, get_steps, is_estimator
from gpu_clustval._workflows.selection.model import build_model
from gpu_clustval._workflows.selection.result import Selection
from gpu_clustval._workflows.selection.search import Search, SearchSettings
from gpu_clustval._workflows.selection.stability import DEFAULT_SWEEP_RESAMPLES
from gpu_clustval._workflows.selection.sweep import (
    BuiltInKMeans,
    Sweep,
    check_clusterer,
    collect_candidates,
    infer_metric,
    run_sweep,
)


def select_k(
    X: Any,
    ks: Iterable[int] | None = None,
    *,
    method: str = "auto",
    indices: Sequence[str] | None = None,
    metric: MetricLike = None,
    scale: str | None = None,
    pca: float | None = None,
    clusterer: Any = None,
    n_init: int = 3,
    max_iter: int = 300,
    n_references: int = 20,
    n_resamples: int | None = None,
    tolerance: float | None = None,
    sample_size: int | None = None,
    random_state: Seed = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> Selection:
    """Cluster the rows for each k, and choose the best.

    The result reports whether the rows have structure, whether the indices agree, whether another
    level of a hierarchy is also supported, and whether another seed would choose another k. It can
    label new rows.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,), not distributed
        The data: an array, tensor, table, sparse matrix, AnnData or file path.
    ks : iterable of int, optional
        The numbers of clusters to try: at most 10,000 values. By default, 2 to 10. Under
        `method="auto"` the default search then doubles k, until the score has declined or k reaches
        2,560 or a tenth of the rows, and bisects around the best k.
    method : {"auto", "consensus", "elbow", "gap", "stability"} or an index's name, default "auto"
        "auto" maximizes `overall_score` times a power of Calinski-Harabasz, which is higher where
        the clusters are compact. With `indices` or precomputed distances it means "consensus": the
        k that most indices prefer, or else the best by mean rank.
    indices : list of str, default silhouette, davies_bouldin and calinski_harabasz
        The indices that vote. The first one breaks ties.
    metric : str or callable, optional
        The metric of the scores, "euclidean" by default. Under "cosine" and "correlation",
        `scale`, `pca` and the clusterer get normalized rows. "precomputed" needs a `clusterer`.
    scale : {"standard", "minmax", "robust"}, optional
        Rescale each feature first: by its mean and standard deviation, its range, or its median and
        interquartile range.
    pca : int or float, optional
        The principal components to keep after scaling: a count, or a fraction of the variance.
    clusterer : estimator or callable, optional
        A scikit-learn or cuML style estimator with `n_clusters` or `n_components`, or a function
        `(X, k) -> labels`. By default, the built-in k-means. A pipeline is scored on the input
        of its last step.
    n_init : int, default 3
        The number of initializations of the built-in k-means for each k.
    max_iter : int, default 300
        The maximum number of iterations for each initialization.
    n_references : int, default 20
        The number of reference sets for the gap statistic.
    n_resamples : int, optional
        Compute each k's `stability` from this many resamples. It is 20 for `method="stability"`.
    tolerance : float, optional
        Estimate every row's silhouette in linear time, within this rms error. By default only the
        mean is estimated, to within 0.001 at 95% confidence, where that is faster.
    sample_size : int, optional
        Search on a sample of this many rows, and fit only the best k to all rows.
    random_state : int, Generator or RandomState, optional
        Seeds the random sampling. Pass an int for reproducible results.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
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
    Selection
        `best_k`, its `labels` and `centroids`, each k's scores, and `predict`.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If a k is not below the number of rows, or `X` is a Dask collection.

    See Also
    --------
    tune : Sweeps any other parameter.
    stability : Computes each cluster's bootstrap stability.
    plot_selection : Plots the scores against k.

    References
    ----------
    R. Tibshirani, G. Walther and T. Hastie, "Estimating the number of clusters in a data set via
    the gap statistic", Journal of the Royal Statistical Society B 63(2), 2001.

    Examples
    --------
    >>> selection = select_k([0, 1, 2, 10, 11, 12, 20, 21, 22], range(2, 6), random_state=0)
    >>> selection.best_k, sorted(selection.centroids.tolist())
    (3, [1.0, 11.0, 21.0])
    """
    options = Options.from_arguments(locals())
    kmeans = BuiltInKMeans(check_count("n_init", n_init), check_count("max_iter", max_iter))
    clusterer, k_parameter = _adapt_clusterer(clusterer, kmeans)
    options = infer_metric(options, clusterer)
    method, voters = _resolve_method(method, indices, options.has_features)
    if n_resamples is None and method == "stability":
        n_resamples = DEFAULT_SWEEP_RESAMPLES
    settings = SearchSettings(
        ks=None if ks is None else _check_ks(ks, min_count=3 if method == "elbow" else 1),
        k_parameter=k_parameter,
        method=method,
        voters=voters,
        n_references=check_count("n_references", n_references, 2),
        n_resamples=None if n_resamples is None else check_count("n_resamples", n_resamples),
        tolerance=None if tolerance is None else check_between("tolerance", tolerance, 0),
    )
    if sample_size is not None:
        check_count("sample_size", sample_size, 3)

    def run_search(sweep: Sweep, preprocessing: Preprocessing, original: Dataset) -> Selection:
        is_sampled = sample_size is not None and sample_size < original.n_rows
        if is_sampled:
            drawn = original.create_rng("sample_size").choice(original.n_rows, sample_size, False)
            search = Search(settings, sweep.select_rows(np.sort(drawn), "sample"))
            search.notes.append(f"The scores are from a sample of {sample_size:,} rows.")
            labeled, model = build_model(sweep, settings.fit_k(sweep, search.best_k))
        else:
            search = Search(settings, sweep)
            labeled, model = build_model(sweep, search.fits[search.best_k])
        structure = assess_structure(labeled)
        return Selection(
            best_k=search.best_k,
            labels=labeled.decode_labels(),
            centroids=_compute_centroids(original, labeled),
            table=search.build_table(None if is_sampled else labeled),
            votes=search.choice.votes,
            near_ties=search.choice.near_ties,
            other_level_k=search.choice.other_level_k,
            other_seed_k=search.other_seed_k,
            has_structure=structure.has_structure,
            stability=search.stabilities.get(search.best_k),
            notes=(*structure.caveats, *search.notes, *describe_dominance(labeled, preprocessing)),
            method=method,
            metric=options.metric,
            metric_kwargs=metric_kwargs,
            preprocessing=preprocessing,
            backend=original.device.name,
            _model=model,
            _use_rep=use_rep,
            _row_index=get_row_index(X),
        )

    return run_sweep(run_search, X, check_inputs(X, options), clusterer, scale, pca)


def _check_ks(ks: Iterable[int], min_count: int) -> list[int]:
    if not isinstance(ks, Iterable):
        raise TypeError(f"ks={ks!r} must list the k to try, as in range(2, 11).")
    checked = sorted({check_count("k", k) for k in collect_candidates(ks, "The length of ks")})
    if len(checked) < min_count or checked[-1] < 2:
        raise ValueError(f"ks={checked} has too few values. Pass, for example, range(2, 11).")
    return checked


def _resolve_method(
    method: str, indices: Sequence[str] | None, has_features: bool
) -> tuple[str, list[Index]]:
    """Return the method that decides, and the indices that vote."""
    internal = [index.name for index in INDICES.values() if not index.needs_truth]
    check_choice("method", method, [*CRITERIA, *internal])
    if method == "auto" and (indices is not None or not has_features):
        method = "consensus"
    if method in ("elbow", "gap") and not has_features:
        raise ValueError(f"method={method!r} needs the rows' features: pass the vectors as X.")
    voters = [INDICES[method]] if method in internal else []
    voters = voters or find_indices(indices, has_features=has_features)
    if inertia.INDEX in voters:
        raise ValueError("Inertia always decreases with k: use method='elbow' or 'gap'.")
    return method, voters


def _adapt_clusterer(clusterer: Any, default: BuiltInKMeans) -> tuple[Any, str]:
    """Return the clusterer for a `Sweep`, and the name of its parameter for k."""
    if clusterer is None:
        return default, "n_clusters"
    clusterer = check_clusterer(clusterer)
    if not is_estimator(clusterer):
        return partial(_call_with_k, clusterer), "n_clusters"
    step = get_steps(clusterer)[-1]
    names = get_parameters(step, "n_clusters") or get_parameters(step, "n_components")
    if not names:
        raise TypeError(
            f"{type(step).__name__} has no n_clusters to set: pass a function (X, k) -> labels, "
            "or sweep its own parameters with tune."
        )
    return clusterer, list(names)[-1]


def _call_with_k(function: Callable[[Any, int], Any], X: Any, n_clusters: int) -> Any:
    return function(X, n_clusters)


def _compute_centroids(original: Dataset, labeled: Dataset) -> np.ndarray | None:
    """Return the cluster means of the rows before preprocessing."""
    if not labeled.metric.has_features:
        return None
    if not labeled.has_same_rows(original):
        labeled = original.with_codes(labeled.codes, labeled.clusters)
    if labeled.metric.is_geographic:
        x, y, z = compute_moments(labeled).means.T
        return np.column_stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
    means = compute_moments(labeled, EUCLIDEAN).means
    return means[:, 0] if original.is_one_dimensional else means
