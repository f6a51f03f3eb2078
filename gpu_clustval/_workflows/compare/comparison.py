"""The `compare` function."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gpu_clustval._engine import (
    Dataset,
    check_inputs,
    describe_dominance,
    fit_preprocessing,
    run_workflow,
)
from gpu_clustval._indices import overall
from gpu_clustval._indices.registry import find_indices, get_max_cost
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options, Seed, check_between
from gpu_clustval._workflows.advice.structure import assess_structure
from gpu_clustval._workflows.compare.candidates import parse_candidates
from gpu_clustval._workflows.compare.ranking import rank_candidates
from gpu_clustval._workflows.compare.result import Comparison


def compare(
    X: Any,
    candidates: Any,
    *,
    metric: MetricLike = None,
    indices: str | Iterable[str] | None = None,
    truth: Any = None,
    tolerance: float | None = None,
    scale: str | None = None,
    pca: float | None = None,
    random_state: Seed = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    use_rep: str | None = None,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> Comparison:
    """Rank several clusterings of the same rows, and score each by other indices.

    The ranking is by `overall_score`, which applies to convex and non-convex clusters and penalizes
    noise. No candidate's scores depend on the other candidates, or on their order.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    candidates : mapping, data frame, matrix or list
        The labelings: by name, as the columns of a table or a matrix, in a list, or as column names
        of `X` or `X.obs`. Unnamed labelings are numbered from 0.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    indices : str or list of str, optional
        Names from `INDICES`, to report with the overall score. By default silhouette,
        davies_bouldin and calinski_harabasz; with precomputed distances, only the silhouette.
    truth : array-like of shape (n_samples,), optional
        True labels, or a column name. They add agreement indices, and do not affect the ranking.
    tolerance : float, optional
        Estimate every row's silhouette in linear time, within this rms error.
    scale : {"standard", "minmax", "robust"}, optional
        Rescale each feature first: by its mean and standard deviation, its range, or its median and
        interquartile range.
    pca : int or float, optional
        The principal components to keep after scaling: a count, or a fraction of the variance.
    random_state : int, Generator or RandomState, default 0
        Seeds the samples of the overall score, of `tolerance` and of the test for structure.
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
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
    Comparison
        The ranking, the scores and each index's winner. A degenerate candidate raises no error: it
        ranks last, with the reason.

    Raises
    ------
    TypeError
        If `candidates` is empty, or has none of the forms above.
    ValueError
        If `X` contains NaN or infinity, or a candidate does not match its rows.

    See Also
    --------
    overall_score : The score of one clustering.
    evaluate : Tests one clustering for structure, and advises splits and merges.

    References
    ----------
    L. Hubert and P. Arabie, "Comparing partitions", Journal of Classification 2, 1985.

    Examples
    --------
    >>> candidates = {"core": [0, 0, -1, -1, 1, 1], "all": [0, 0, 0, 1, 1, 1]}
    >>> compare([0, 1, 2, 10, 11, 12], candidates).ranking
    ['all', 'core']
    """
    options = Options.from_arguments(locals()).with_default_seed()
    labelings = parse_candidates(candidates)
    reported = find_indices(indices, truth is not None, has_features=options.has_features)
    if tolerance is not None:
        tolerance = check_between("tolerance", tolerance, 0)
    roles = {name: f"candidate {name!r}" for name in labelings}
    per_row = {roles[name]: labels for name, labels in labelings.items()}
    inputs = check_inputs(X, options, {**per_row, "truth": truth})

    def run_comparison(data: Dataset) -> Comparison:
        preprocessing = fit_preprocessing(data, scale, pca)
        data = data.with_preprocessing(preprocessing)
        # All candidates are validated before the first is scored.
        labeled = {
            name: data.with_labels(inputs.per_row[role], role) for name, role in roles.items()
        }
        result = rank_candidates(labeled, reported, inputs.per_row["truth"], tolerance)
        if "overall" not in result.best:
            return result
        best = labeled[result.ranking[0]]
        caveats = [f"Best candidate: {caveat}" for caveat in assess_structure(best).caveats]
        return replace(
            result, notes=caveats + result.notes + describe_dominance(best, preprocessing)
        )

    return run_workflow(run_comparison, inputs, get_max_cost([overall.INDEX, *reported]))
