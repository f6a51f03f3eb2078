"""The `tune` function, its result and its page."""

import numbers
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from gpu_clustval._engine import Dataset, Preprocessing, check_inputs, describe_dominance
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._indices.registry import INDICES, find_indices
from gpu_clustval._inputs.containers.anndata_matrices import is_anndata
from gpu_clustval._inputs.options import (
    DEFAULT,
    MetricLike,
    Options,
    Seed,
    check_between,
    check_choice,
    check_count,
)
from gpu_clustval._inputs.row_ids import check_same_order, get_row_index
from gpu_clustval._rendering.pages import Figure, Section
from gpu_clustval._rendering.table import Table
from gpu_clustval._workflows.advice.structure import assess_structure
from gpu_clustval._workflows.compare.ranking import rank_candidates
from gpu_clustval._workflows.compare.result import Comparison
from gpu_clustval._workflows.selection.criteria import find_finest_stable
from gpu_clustval._workflows.selection.result import build_verdict
from gpu_clustval._workflows.selection.stability import (
    DEFAULT_SWEEP_RESAMPLES,
    Stability,
    compute_bootstrap_stability,
)
from gpu_clustval._workflows.selection.sweep import (
    Fit,
    Sweep,
    check_clusterer,
    collect_candidates,
    infer_metric,
    run_sweep,
)

type Grid = Mapping[str, Iterable[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(Comparison):
    """The comparison of a sweep's clusterings, and its winner.

    Attributes
    ----------
    best_params : dict
        The winner's parameters.
    labels : ndarray of shape (n_samples,)
        The winner's clustering.
    params : dict of str to dict
        Each candidate's parameters, by its name.
    method : str
        The method that chose the winner.
    has_structure : bool or None
        Whether the winner's clusters are more than partitions of one unimodal distribution. None if
        the evidence is weak, or the test does not apply.
    stability : Stability or None
        The stability of the winner's clusters, if it was computed.
    ranking, table, best, ties, ari, notes, n_rows, backend : object
        As in `Comparison`. If stability was computed, `table` has a column for it.

    See Also
    --------
    tune : Returns this result.
    """

    _title = "Tuning of a clusterer"

    best_params: dict[str, Any]
    labels: np.ndarray
    params: dict[str, dict[str, Any]]
    method: str
    has_structure: bool | None
    stability: Stability | None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as built-in Python values.

        Returns
        -------
        dict
            The comparison and `best_params`, without the labels.
        """
        best_params = {
            name: value if isinstance(value, int | float | str | None) else repr(value)
            for name, value in self.best_params.items()
        }
        return super().to_dict() | {
            "best_params": best_params,
            "method": self.method,
            "has_structure": self.has_structure,
            "stability": self.stability and self.stability.to_dict(),
        }

    def _build_sections(self) -> list[Section]:
        criterion = "the overall score" if self.method == "overall" else self.method
        choice = f"Best parameters: {_format_params(self.best_params)}, by {criterion}"
        comparison, ranking, *others = super()._build_sections()
        return [
            build_verdict(choice, self.notes, self.has_structure),
            replace(ranking, summary=comparison.summary),
            *others,
            *([self.stability._build_nested_section()] if self.stability else []),
        ]

    def _build_figures(self) -> list[Figure]:
        return super()._build_figures() + (
            self.stability._build_figures() if self.stability else []
        )


def tune(
    X: Any,
    clusterer: Any,
    param_grid: Grid | Sequence[Grid],
    *,
    cluster_on: Any = None,
    method: str = "overall",
    indices: str | Iterable[str] | None = None,
    truth: Any = None,
    n_resamples: int | None = None,
    tolerance: float | None = None,
    metric: MetricLike = None,
    scale: str | None = None,
    pca: float | None = None,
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
) -> Tuning:
    """Cluster the rows with each combination of parameters, and choose the best.

    The clusterings are ranked as in `compare`, by a score that applies to convex and non-convex
    clusters and penalizes noise.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,), not distributed
        The data: an array, tensor, table, sparse matrix, AnnData or file path.
    clusterer : estimator or callable
        A scikit-learn or cuML style estimator, which is copied, or a function
        `(X, **params) -> labels`. It gets the rows as an array, after `scale` and `pca`. Without
        those, a function gets an AnnData unchanged. A pipeline is scored on its last step's input.
    param_grid : dict of str to list, or list of those
        The values of each parameter. Every combination within a dict is tried, up to 10,000 in all.
    cluster_on : array-like of shape (n_samples, n_components) or str, optional
        Other coordinates of the same rows, such as a UMAP embedding, or their key in `X.obsm`. The
        clusterer gets them unchanged. `metric`, `scale`, `pca` and every score apply to `X`.
    method : "overall", "stability" or an index's name, default "overall"
        The criterion for the winner. Under "stability" it is the finest of the most stable
        clusterings, with noise counted as unstable.
    indices : str or list of str, optional
        The indices to report with the overall score, as in `compare`.
    truth : array-like of shape (n_samples,), optional
        True labels, which add the agreement indices to the table.
    n_resamples : int, optional
        Compute each candidate's `stability` from this many resamples. It is 20 for
        `method="stability"`.
    tolerance : float, optional
        Estimate every row's silhouette in linear time, within this rms error.
    metric : str or callable, optional
        The metric of the scores, "euclidean" by default. Under "cosine" and "correlation", the
        clusterer gets normalized rows. "precomputed" is set on the estimator too.
    scale : {"standard", "minmax", "robust"}, optional
        Rescale each feature first: by its mean and standard deviation, its range, or its median and
        interquartile range.
    pca : int or float, optional
        The principal components to keep after scaling: a count, or a fraction of the variance.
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
    Tuning
        A `Comparison` of all candidates, with the winner's `best_params` and `labels`.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If the grid is empty, `cluster_on` does not match the rows, or `X` is a Dask collection.

    See Also
    --------
    compare : Ranks existing clusterings.
    select_k : Sweeps the number of clusters, and can label new rows.

    References
    ----------
    C. Hennig, "Cluster-wise assessment of cluster stability", Computational Statistics and Data
    Analysis 52(1), 2007.

    Examples
    --------
    >>> from sklearn.cluster import DBSCAN
    >>> X = np.concatenate([np.arange(20), 50 + np.arange(20)])
    >>> tune(X, DBSCAN(), {"eps": [0.5, 3, 40]}).best_params
    {'eps': 3}
    """
    options = Options.from_arguments(locals()).with_default_seed()
    clusterer, grid = check_clusterer(clusterer), _expand_grid(param_grid)
    if cluster_on is None:
        options = infer_metric(options, clusterer)
    check_choice("method", method, ["stability", *INDICES])
    if method == "inertia":
        raise ValueError("Inertia always favors more clusters: use another method.")
    reported = find_indices(indices, truth is not None, has_features=options.has_features)
    if method != "stability":
        reported = find_indices([*(index.name for index in reported), method], truth is not None)
    elif n_resamples is None:
        n_resamples = DEFAULT_SWEEP_RESAMPLES
    if n_resamples is not None:
        check_count("n_resamples", n_resamples)
    if tolerance is not None:
        check_between("tolerance", tolerance, 0)
    inputs = check_inputs(X, options, {"truth": truth})
    if cluster_on is not None:
        cluster_on = _read_cluster_on(cluster_on, X, inputs.rows.shape[0])

    def fit_all(sweep: Sweep, names: Iterable[Hashable]) -> Iterator[Fit]:
        with sweep.data.track_progress("fitting") as progress_callback:
            for name in names:
                yield sweep.fit(grid[str(name)])
                progress_callback(1 / len(grid))

    def run_grid(sweep: Sweep, preprocessing: Preprocessing, _: Dataset) -> Tuning:
        if cluster_on is not None:
            sweep = replace(sweep, clusterer_input=cluster_on)
        fits = zip(grid, fit_all(sweep, grid), strict=True)
        labelings: dict[Hashable, Dataset] = {name: fit.data for name, fit in fits}
        result = rank_candidates(labelings, reported, inputs.per_row["truth"], tolerance)
        table, ranking, stabilities = result.table, result.ranking, None
        if "overall" not in result.best:
            counts = ", ".join(map(str, np.unique(table["n_clusters"])))
            raise DegenerateClusteringError(
                f"No parameters gave a valid clustering (the numbers of clusters were {counts}): "
                "widen param_grid, or scale the features."
            )
        if n_resamples is not None:
            ranked = [labelings[name] for name in ranking]
            stabilities = compute_bootstrap_stability(
                sweep, ranked, lambda resample: fit_all(resample, ranking), n_resamples
            )
            columns = {name: table[name] for name in table.columns}
            table = Table(columns | {"stability": [each.score for each in stabilities]})
        if method == "stability":
            scores = np.where(np.isnan(table["overall"]), 0, table["stability"] * table["coverage"])
            winner = ranking[find_finest_stable(scores, table["n_clusters"])]
        elif (winner := result.best.get(method)) is None:
            raise DegenerateClusteringError(f"{method} is undefined here: use another method.")
        best, best_params = labelings[winner], grid[str(winner)]
        structure = assess_structure(best)
        notes = [*structure.caveats, *_list_boundary_notes(best_params, grid.values())]
        notes += result.notes + describe_dominance(best, preprocessing)
        return Tuning(
            **vars(replace(result, table=table, notes=notes)),
            best_params=best_params,
            labels=best.decode_labels(),
            params=grid,
            method=method,
            has_structure=structure.has_structure,
            stability=stabilities[ranking.index(winner)] if stabilities else None,
        )

    return run_sweep(run_grid, X, inputs, clusterer, scale, pca)


def _read_cluster_on(cluster_on: Any, X: Any, n_rows: int) -> Any:
    """Return `cluster_on` as an array, after checking that it has the rows of `X` in order."""
    is_key = isinstance(cluster_on, str) and is_anndata(X)
    try:
        options = Options(use_rep=cluster_on if is_key else None)
        inputs = check_inputs(X if is_key else cluster_on, options)
    except (TypeError, ValueError, KeyError, OSError) as error:
        error.add_note("This error is about cluster_on.")
        raise
    if inputs.is_distributed:
        raise ValueError("cluster_on cannot be distributed: pass cluster_on.compute().")
    if (n_given := inputs.rows.shape[0]) != n_rows:
        raise ValueError(f"cluster_on has {n_given} rows, and X has {n_rows}. They must match.")
    indexes = get_row_index(X), get_row_index(cluster_on)
    if all(index is not None for index in indexes):
        check_same_order(*indexes, "X", "cluster_on")
    return inputs.rows.export_result(inputs.rows.read(0, n_rows))


def _iterate_grid(param_grid: Grid | Sequence[Grid]) -> Iterator[dict[str, Any]]:
    for grid in param_grid if isinstance(param_grid, list | tuple) else [param_grid]:
        if not isinstance(grid, Mapping):
            raise TypeError("param_grid must map names to values, as in {'eps': [0.1, 0.3, 1]}.")
        axes = []
        for name, values in grid.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise TypeError(f"param_grid[{name!r}] must list the values to try: [{values!r}].")
            values = collect_candidates(values, f"The length of param_grid[{name!r}]")
            axes.append([each.item() if isinstance(each, np.generic) else each for each in values])
        for values in product(*axes):
            yield dict(zip(grid, values, strict=True))


def _expand_grid(param_grid: Grid | Sequence[Grid]) -> dict[str, dict[str, Any]]:
    """Return every combination of parameters, by its formatted name."""
    combinations: dict[str, dict[str, Any]] = {}
    description = "The number of combinations in param_grid"
    for params in collect_candidates(_iterate_grid(param_grid), description):
        name = _format_params(params)
        if name in combinations:  # two values have the same text
            name = f"{name} ({len(combinations) + 1})"
        combinations[name] = params
    if not any(combinations.values()):
        raise ValueError("param_grid has nothing to try: list some values for each parameter.")
    return combinations


def _format_params(params: Mapping[str, Any]) -> str:
    assignments = [
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in params.items()
    ]
    return ", ".join(assignments) or "defaults"


def _list_boundary_notes(best: Mapping[str, Any], grid: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return a note for each parameter whose best value is at an end of three or more."""
    notes = []
    for name, value in best.items():
        values = [params[name] for params in grid if name in params]
        tried = {each for each in values if isinstance(each, numbers.Real)}
        is_range = len(tried) > 2 and isinstance(value, numbers.Real) and name != "random_state"
        if is_range and value in (min(tried), max(tried)):
            end, beyond = ("smallest", "smaller") if value == min(tried) else ("largest", "larger")
            notes.append(f"That is the {end} {name} tried, and a {beyond} one may be better.")
    return notes
