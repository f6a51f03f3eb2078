"""The result of `select_k`, and its page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_clustval._engine import FEW_DISTANCES, Dataset, Preprocessing, check_inputs, run_workflow
from gpu_clustval._indices.registry import INDICES
from gpu_clustval._inputs.dask.rows import DaskRows
from gpu_clustval._inputs.options import MetricLike, Options, resolve_use_rep
from gpu_clustval._inputs.validated import Inputs
from gpu_clustval._rendering import svg
from gpu_clustval._rendering.charts import Curve
from gpu_clustval._rendering.columns import Column, describe_indices
from gpu_clustval._rendering.document import Document
from gpu_clustval._rendering.formatting import format_number
from gpu_clustval._rendering.pages import Figure, Section
from gpu_clustval._rendering.table import Table
from gpu_clustval._workflows.selection.criteria import CRITERIA
from gpu_clustval._workflows.selection.model import Model
from gpu_clustval._workflows.selection.stability import Stability

_COLUMNS = {
    **describe_indices(),
    "k": Column("k", kind="count"),
    "choice": Column("Choice", kind="name"),
    "selection_score": Column(
        "Selection score",
        "The overall score, times a power of calinski_harabasz that is higher where the clusters "
        "are compact. Higher is better.",
    ),
    "mean_rank": Column("Mean rank", "The mean of the indices' ranks of k. Lower is better."),
    "elbow": Column("Elbow", "The scaled inertia's distance below its chord. Higher is better."),
    "silhouette_low": Column("Silhouette low", "The lower bound of the estimate's interval."),
    "silhouette_high": Column("Silhouette high", "Its upper bound."),
    "gap": Column("Gap statistic", "The log inertia of uniform rows, minus that of these rows."),
    "gap_error": Column("Gap error", "The standard error of the gap statistic."),
    "stability": Column(
        "Stability", "The clusters' mean bootstrap Jaccard similarity, up to 1. Higher is better."
    ),
}


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Document):
    """The chosen number of clusters, its evidence, and a model that labels new rows.

    Attributes
    ----------
    best_k : int
        The chosen k.
    labels : ndarray of shape (n_samples,)
        The clustering for `best_k`.
    centroids : ndarray of shape (n_clusters, n_features), or None for precomputed distances
        Each cluster's mean in the units and columns of `X`, before `scale` and `pca`, in the order
        of the sorted labels.
    table : Table
        One row per k, in ascending order: the score that decided, every index, the silhouette's
        interval (of zero width where it is exact), the inertia and fit_seconds. It has gap and
        gap_error, or stability, if they were computed.
    votes : dict of str to int
        The k that each index prefers.
    near_ties : tuple of int
        The other k that score within 2% of `best_k`.
    other_level_k : int or None
        A coarser or finer level of a hierarchy that the rows also support, under `method="auto"`.
    other_seed_k : int or None
        Another k that won when the leading ones were refitted with another seed.
    has_structure : bool or None
        Whether the clusters are more than partitions of one unimodal distribution. None if the
        evidence is weak, or the test does not apply.
    stability : Stability or None
        The stability of the chosen clusters, if it was computed.
    notes : tuple of str
        Caveats on the choice.
    method : str
        The method that chose `best_k`.
    metric, metric_kwargs : str or callable, and dict
        As passed to `select_k`.
    preprocessing : object
        The fitted `scale` and `pca`, which `transform` applies.
    backend : str
        The backend that ran: "numpy" or "cupy".

    See Also
    --------
    select_k : Returns this result.
    DriftMonitor.from_selection : Monitors later batches for drift.
    """

    _title = "Number of clusters"

    best_k: int
    labels: np.ndarray
    centroids: np.ndarray | None
    table: Table
    votes: dict[str, int]
    near_ties: tuple[int, ...]
    other_level_k: int | None
    other_seed_k: int | None
    has_structure: bool | None
    stability: Stability | None
    notes: tuple[str, ...]
    method: str
    metric: MetricLike
    metric_kwargs: dict[str, Any]
    preprocessing: Preprocessing
    backend: str
    _model: Model
    _use_rep: str | None
    _row_index: Any  # the pandas index of X, if it has one

    @property
    def disagreement(self) -> bool:
        """Whether the indices prefer different k."""
        return len(set(self.votes.values())) > 1

    def predict(
        self,
        X: Any,
        *,
        use_rep: str | None = None,
        backend: str = "auto",
        memory_limit: int | str | None = None,
        progress: bool | None = None,
        n_jobs: int | None = None,
    ) -> Any:
        """Label new rows, after the fitted `scale` and `pca`.

        An estimator's own `predict` is used if it has one. Otherwise each row gets the cluster with
        the nearest mean, as in k-means. Named columns are matched by name.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
        use_rep : str, default that of the fit
            The AnnData representation.
        backend : {"auto", "cupy", "numpy"}, default "auto"
            "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.
        memory_limit : int or str, optional
            The working memory, in bytes or as "2GB". By default, most of the free memory.
        progress : bool, optional
            Whether to show a progress bar. By default, after one second in a terminal or notebook.
        n_jobs : int, optional
            The maximum number of CPU threads. By default, the BLAS thread count.

        Returns
        -------
        ndarray of shape (n_samples,)
            Values from `labels`. For Dask input it is a Dask array.

        Raises
        ------
        ValueError
            If `X` has other columns, or the nearest mean does not reproduce the fitted labels.
        """
        inputs = self._check_inputs(X, Options.from_arguments(locals()))

        def predict_labels(data: Dataset) -> Any:
            return self._model.predict(data.with_preprocessing(self.preprocessing))

        labels = run_workflow(predict_labels, inputs, FEW_DISTANCES + self.best_k)
        return inputs.rows.export_result(labels)

    def transform(self, X: Any, *, use_rep: str | None = None) -> Any:
        """Apply the fitted `scale` and `pca` to new rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
        use_rep : str, default that of the fit
            The AnnData representation.

        Returns
        -------
        array of shape (n_samples, n_features) or (n_samples, n_components)
            A NumPy, CuPy, sparse or Dask array, following `X`. With neither `scale` nor `pca`, it
            may share memory with `X`.

        Raises
        ------
        ValueError
            If `X` has other columns.
        """
        raw_rows = self._check_inputs(X, Options(use_rep=use_rep)).rows
        rows = self.preprocessing.create_view(raw_rows)
        values = rows.dask_array if isinstance(rows, DaskRows) else rows.read(0, rows.shape[0])
        return raw_rows.export_result(values)

    def _get_indexed_labels(self) -> Any:
        """Return `labels` with the index of `X`, so that pairing rejects another row order."""
        if self._row_index is None:
            return self.labels
        import pandas

        return pandas.Series(self.labels, index=self._row_index)

    def _check_inputs(self, X: Any, options: Options) -> Inputs:
        # The "sklearn" convention skips the checks for id and label columns: the fitted rows passed
        # them, and a small batch could fail them by chance.
        metric = self.metric if self.metric in ("cosine", "correlation") else "euclidean"
        use_rep = resolve_use_rep(options.use_rep, self._use_rep)
        options = replace(options, metric=metric, convention="sklearn", use_rep=use_rep)
        return check_inputs(X, options)

    def to_pandas(self) -> Any:
        """Return `table` as a DataFrame.

        Returns
        -------
        pandas.DataFrame
            Indexed by k.
        """
        return self.table.to_pandas().set_index("k")

    def to_dict(self) -> dict[str, Any]:
        """Return the result as built-in Python values.

        Returns
        -------
        dict
            The choice, its notes and the table, without the labels and the model.
        """
        names = ("best_k", "has_structure", "method", "votes", "disagreement")
        values = {name: getattr(self, name) for name in (*names, "other_level_k", "other_seed_k")}
        lists = {name: list(getattr(self, name)) for name in ("near_ties", "notes", "table")}
        stability = self.stability and self.stability.to_dict()
        return values | lists | {"stability": stability, "backend": self.backend}

    def _build_sections(self) -> list[Section]:
        table, hidden = self.table, {"fit_seconds"}
        if _get_interval(table, "silhouette") is None:
            hidden |= {"silhouette_low", "silhouette_high"}
        marks = dict.fromkeys(self.near_ties, "near tie")
        marks |= {self.other_level_k or 0: "other level", self.best_k: "chosen"}
        columns = {"k": table["k"], "choice": [marks.get(k, "") for k in table["k"]]}
        columns |= {name: table[name] for name in table.columns if name not in hidden}
        return [
            build_verdict(self._format_choice(), self.notes, self.has_structure),
            Section("Scores for each number of clusters", (), Table(columns), _COLUMNS),
            *([self.stability._build_nested_section()] if self.stability else []),
        ]

    def _format_choice(self) -> str:
        """Return `best_k`, and the score or the votes that decided."""
        prefix, ks = f"Best k: {self.best_k}, by", self.table["k"]
        backers = [name for name, k in self.votes.items() if k == self.best_k]
        if self.method == "consensus" and 2 * len(backers) > len(self.votes):
            is_unanimous = len(backers) == len(self.votes) > 1
            return f"{prefix} {'consensus' if is_unanimous else ' and '.join(backers)}"
        name = CRITERIA.get(self.method, self.method)
        scores, is_best = self.table[name], ks == self.best_k
        details = format_number(scores[is_best][0])
        others = np.flatnonzero(~is_best & ~np.isnan(scores))
        if len(others) and name not in ("gap", "stability"):  # these do not choose the maximum
            position = others[np.argmin(scores[others] * (-1 if _is_maximized(name) else 1))]
            details += f"; next is k = {ks[position]}, with {format_number(scores[position])}"
        return f"{prefix} {name} ({details})"

    def _build_figures(self) -> list[Figure]:
        figures = [
            Figure(curve.title, svg.draw_line_chart(curve), curve.description)
            for curve in build_selection_curves(self)
        ]
        return figures + (self.stability._build_figures() if self.stability else [])


def build_verdict(choice: str, notes: Sequence[str], has_structure: bool | None) -> Section:
    """Return a page's first section. Without structure, `notes[0]` says so, and is the heading."""
    if has_structure is False:
        heading, _, evidence = notes[0].partition(": ")
        lines = [f"{choice}. That is only the best partition of one distribution.", *notes[1:]]
        summary = evidence[:1].upper() + evidence[1:]
        return Section(heading, lines, summary=summary, severity="critical")
    summary = "The clusters passed the test for structure." if has_structure else ""
    return Section(choice, notes, summary=summary, severity="warning" if notes else "plain")


def build_selection_curves(selection: Selection) -> Iterator[Curve]:
    """Yield the curve that decided, and then that of each voting index."""
    table, votes = selection.table, selection.votes
    deciding = {"elbow": "inertia"}.get(selection.method, CRITERIA.get(selection.method))
    for name in dict.fromkeys(filter(None, [deciding, *votes])):
        preference = f" It prefers k = {votes[name]}." if name in votes else ""
        yield Curve(
            _COLUMNS[name].title,
            _COLUMNS[name].description + preference,
            "number of clusters",
            table["k"],
            table[name],
            direction="higher is better" if _is_maximized(name) else "lower is better",
            y_includes=(0, 1) if name == "stability" else (0,),
            interval=_get_interval(table, name),
            selected_x=selection.best_k,
        )


def _is_maximized(name: str) -> bool:
    return INDICES[name].higher_is_better if name in INDICES else name != "mean_rank"


def _get_interval(table: Table, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    if name == "gap":
        return table["gap"] - table["gap_error"], table["gap"] + table["gap_error"]
    low, high = table["silhouette_low"], table["silhouette_high"]
    return (low, high) if name == "silhouette" and (low < high).any() else None
