"""Cluster-wise stability under the bootstrap (Hennig, 2007), its result and its page."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_clustval._engine import Dataset, Preprocessing, check_inputs, describe_dominance, to_host
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options, Seed, check_count
from gpu_clustval._rendering import svg
from gpu_clustval._rendering.charts import GREEN, ORANGE, RED
from gpu_clustval._rendering.columns import CLUSTER, SIZE, Column
from gpu_clustval._rendering.document import Document
from gpu_clustval._rendering.formatting import format_number, to_builtin
from gpu_clustval._rendering.pages import Figure, Section, Severity
from gpu_clustval._rendering.table import Table
from gpu_clustval._workflows.selection.sweep import (
    BuiltInKMeans,
    Fit,
    Sweep,
    check_clusterer,
    infer_metric,
    run_sweep,
)

DEFAULT_SWEEP_RESAMPLES = 20
# Hennig's thresholds on the Jaccard similarity.
MIN_STABLE, MIN_DOUBTFUL, MAX_DISSOLVED = 0.75, 0.6, 0.5
MAX_PLOTTED_CLUSTERS = 25
_VERDICT_COLORS = {"unstable": RED, "doubtful": ORANGE, "stable": GREEN}
_THRESHOLDS = f"Stable from {MIN_STABLE}, and unstable below {MIN_DOUBTFUL}."
_COLUMNS = {
    "cluster": CLUSTER,
    "size": SIZE,
    "stability": Column("Stability", "The mean Jaccard similarity to a resample's best match."),
    "recovered": Column("Recovered", f"The resamples where it exceeds {MIN_STABLE}.", "fraction"),
    "dissolved": Column("Dissolved", f"Those where it is at most {MAX_DISSOLVED}.", "fraction"),
    "verdict": Column("Verdict", _THRESHOLDS, "name"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Stability(Document):
    """How well each cluster is reproduced when the rows are resampled.

    Attributes
    ----------
    score : float
        The mean of `cluster_scores`.
    clusters : ndarray of shape (n_clusters,)
        The cluster labels, sorted or in category order. Per-cluster fields have the same order.
    cluster_scores : ndarray of shape (n_clusters,)
        Each cluster's mean Jaccard similarity to its best match, from 0 to 1.
    similarities : ndarray of shape (n_clusters, n_resamples)
        The Jaccard similarities in each resample.
    labels : ndarray of shape (n_samples,)
        The clustering of all rows.
    sizes : ndarray of shape (n_clusters,)
        The number of rows in each cluster.
    n_noise : int
        The number of rows excluded as noise.
    backend : str
        The backend that ran: "numpy" or "cupy".
    notes : tuple of str
        Caveats on the result.

    See Also
    --------
    stability : Returns this result.
    """

    _title = "Stability of clusters"

    score: float
    clusters: np.ndarray
    cluster_scores: np.ndarray
    similarities: np.ndarray
    labels: np.ndarray
    sizes: np.ndarray
    n_noise: int
    backend: str
    notes: tuple[str, ...] = ()

    @property
    def table(self) -> Table:
        """Each cluster's stability, and the fractions of resamples that recover and dissolve it."""
        levels = np.digitize(self.cluster_scores, [MIN_DOUBTFUL, MIN_STABLE])
        return Table(
            {
                "cluster": self.clusters,
                "size": self.sizes,
                "stability": self.cluster_scores,
                "recovered": (self.similarities > MIN_STABLE).mean(axis=1),
                "dissolved": (self.similarities <= MAX_DISSOLVED).mean(axis=1),
                "verdict": np.array(list(_VERDICT_COLORS))[levels],
            }
        )

    @property
    def _sorted_table(self) -> Table:
        return self.table.take(self.cluster_scores.argsort(kind="stable"))

    def to_pandas(self) -> Any:
        """Return `table` as a DataFrame.

        Returns
        -------
        pandas.DataFrame
            Indexed by cluster.
        """
        return self.table.to_pandas().set_index("cluster")

    def to_dict(self) -> dict[str, Any]:
        """Return the result as built-in Python values.

        Returns
        -------
        dict
            The score, the table and the notes, without the labels.
        """
        return {
            "score": self.score,
            "n_resamples": self.similarities.shape[1],
            "table": list(self.table),
            "n_noise": self.n_noise,
            "notes": list(self.notes),
            "backend": self.backend,
        }

    def _build_sections(self) -> list[Section]:
        n_clusters, n_resamples = self.similarities.shape
        n_stable = np.count_nonzero(self.cluster_scores >= MIN_STABLE)
        summary = (
            f"Over {n_resamples} bootstrap resamples, the clusters' mean Jaccard similarity to "
            f"their best matches is {format_number(self.score)} of 1."
        )
        severity: Severity = "plain"
        if n_stable < n_clusters:
            summary += " Rely only on the stable clusters: the others may not recur in new data."
            severity = "warning" if n_stable else "critical"
        noise = f"{self.n_noise:,} of the {len(self.labels):,} rows are noise."
        lines = [*self.notes, noise] if self.n_noise else self.notes
        heading = f"Stable clusters: {n_stable:,} of {n_clusters:,}"
        return [
            Section(heading, lines, summary=summary, severity=severity),
            Section("Clusters, least stable first", (), self._sorted_table, _COLUMNS),
        ]

    def _build_nested_section(self) -> Section:
        """Return the verdict and the table as one section, for another result's page."""
        return replace(self._build_sections()[0], table=self._sorted_table, columns=_COLUMNS)

    def _build_figures(self) -> list[Figure]:
        table = self._sorted_table[:MAX_PLOTTED_CLUSTERS]
        if not len(table):
            return []
        names = [str(label) for label in to_builtin(table["cluster"])]
        colors = [_VERDICT_COLORS[verdict] for verdict in table["verdict"]]
        caption = f"Each cluster's mean bootstrap Jaccard similarity. {_THRESHOLDS}"
        if len(table) < len(self.clusters):
            caption += f" These are the {len(table)} least stable, of {len(self.clusters):,}."
        chart = svg.draw_bar_chart(
            names, table["stability"], colors, "stability", thresholds=(MIN_DOUBTFUL, MIN_STABLE)
        )
        return [Figure("Stability of each cluster", chart, caption)]


def stability(
    X: Any,
    clusterer: Any,
    *,
    n_resamples: int = 100,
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
) -> Stability:
    """Compute how well each cluster is reproduced when the rows are resampled.

    The rows are clustered once, and then again for each bootstrap sample, in which a repeated row
    counts once. Among the sampled rows, each cluster is matched with the new cluster of highest
    Jaccard similarity. The mean similarity is its stability, from 0 to 1: 0.75 or more is stable,
    and below 0.6 is unstable. This is the default of R's `fpc::clusterboot`. Noise is not a
    cluster, and matches none.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,), not distributed
        The data: an array, tensor, table, sparse matrix, AnnData or file path.
    clusterer : estimator, callable or int
        A scikit-learn or cuML style estimator, a function `X -> labels`, or the number of clusters
        for the built-in k-means.
    n_resamples : int, default 100
        The number of bootstrap samples. Each costs a fit to about 63% of the rows.
    metric : str or callable, optional
        With "precomputed", `X` holds distances, and its columns are resampled with its rows. Under
        "cosine" and "correlation", the clusterer gets normalized rows.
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
    sample_weight : array-like of shape (n_samples,) or str, optional
        Weights the rows in each similarity and in each fit. A function does not receive them.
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
    Stability
        `cluster_scores` in the order of `clusters`, and their mean as `score`.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` is a Dask collection, or holds distances that the clusterer does not accept.

    See Also
    --------
    select_k : Can choose the number of clusters by stability.
    tune : Can choose any parameters by stability.

    References
    ----------
    C. Hennig, "Cluster-wise assessment of cluster stability", Computational Statistics and Data
    Analysis 52(1), 2007.

    Examples
    --------
    >>> X = np.concatenate([np.arange(20), 100 + np.arange(20)])
    >>> stability(X, 2, n_resamples=10, random_state=0).cluster_scores.tolist()
    [1.0, 1.0]
    """
    options = Options.from_arguments(locals())
    n_resamples, params = check_count("n_resamples", n_resamples), {}
    if isinstance(clusterer, numbers.Integral):
        clusterer, params = BuiltInKMeans(), {"n_clusters": check_count("clusterer", clusterer)}
    else:
        clusterer = check_clusterer(clusterer)
    inputs = check_inputs(X, infer_metric(options, clusterer))
    if params and params["n_clusters"] >= inputs.rows.shape[0]:
        raise ValueError(f"X has only {inputs.rows.shape[0]} rows: ask for fewer clusters.")

    def run_bootstrap(sweep: Sweep, preprocessing: Preprocessing, _: Dataset) -> Stability:
        labeled = sweep.fit(params).data
        if not labeled.n_clusters:
            raise DegenerateClusteringError(
                "The clusterer labels every row as noise: change its parameters, or sweep them "
                "with tune."
            )
        [result] = compute_bootstrap_stability(
            sweep, [labeled], lambda resample: [resample.fit(params)], n_resamples
        )
        notes = describe_dominance(labeled, preprocessing)
        if labeled.n_clusters == 1:
            notes.append("There is only one cluster, so its stability is no evidence of structure.")
        return replace(result, notes=tuple(notes))

    return run_sweep(run_bootstrap, X, inputs, clusterer, scale, pca)


def compute_bootstrap_stability(
    sweep: Sweep,
    labelings: Sequence[Dataset],
    refit: Callable[[Sweep], Iterable[Fit]],
    n_resamples: int,
) -> list[Stability]:
    """Return each labeling's stability. `refit` yields one fit per labeling for a resample."""
    n_rows, rng = sweep.data.n_rows, sweep.data.create_rng("bootstrap")
    similarities = [np.zeros((labeled.n_clusters, n_resamples)) for labeled in labelings]
    with sweep.data.track_progress("resampling") as progress_callback:
        for number in range(n_resamples):
            indices = np.flatnonzero(np.bincount(rng.integers(n_rows, size=n_rows)))
            fits = refit(sweep.select_rows(indices, f"resample {number}"))
            for labeled, fit, result in zip(labelings, fits, similarities, strict=True):
                codes = labeled.get_codes(indices)
                result[:, number] = _compute_best_jaccard(codes, labeled.n_clusters, fit.data)
            del fits, fit  # frees this resample before the next is drawn
            progress_callback(1 / n_resamples)
    return [
        Stability(
            score=float(result.mean()) if result.size else math.nan,
            clusters=labeled.clusters,
            cluster_scores=result.mean(axis=1),
            similarities=result,
            labels=labeled.decode_labels(),
            sizes=labeled.sizes,
            n_noise=labeled.n_noise,
            backend=labeled.device.name,
        )
        for labeled, result in zip(labelings, similarities, strict=True)
    ]


def _compute_best_jaccard(codes: np.ndarray, n_clusters: int, refitted: Dataset) -> np.ndarray:
    """Return each cluster's highest similarity to one of `refitted`, or 0 if it was not sampled."""
    n_columns = refitted.n_clusters + 1
    keys = codes.astype(np.int64) * n_columns + to_host(refitted.codes)
    cells, inverse = np.unique(keys, return_inverse=True)
    overlaps = np.bincount(inverse, to_host(refitted.weights))
    rows, columns = np.divmod(cells, n_columns)
    unions = np.bincount(rows, overlaps)[rows] + np.bincount(columns, overlaps)[columns] - overlaps
    is_match = (rows < n_clusters) & (columns < refitted.n_clusters) & (overlaps > 0)
    best = np.zeros(n_clusters)
    np.maximum.at(best, rows[is_match], overlaps[is_match] / unions[is_match])
    return best
