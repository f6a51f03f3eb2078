"""What `evaluate` returns, and its page: the verdict, the figures, the advice and the clusters."""

from dataclasses import dataclass, fields
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from gpu_clustval._engine import PerRow
from gpu_clustval._indices.registry import INDICES
from gpu_clustval._indices.silhouette.api import SilhouetteResult
from gpu_clustval._inputs.libraries import is_dask
from gpu_clustval._rendering.columns import CLUSTER, SIZE, Column, describe_index
from gpu_clustval._rendering.document import Document
from gpu_clustval._rendering.formatting import format_count, format_percent, to_builtin
from gpu_clustval._rendering.pages import Figure, Section, Severity
from gpu_clustval._rendering.table import Table, make_object_column
from gpu_clustval._workflows.evaluate.figures import ClusterMap, SilhouetteSample, Similarity

_CLUSTER_COLUMNS = {
    "cluster": CLUSTER,
    "size": SIZE,
    "silhouette": Column(
        "Silhouette",
        "The mean of its rows: near 1 it is separated, and near 0 it overlaps another.",
    ),
    "negative_share": Column(
        "Negative", "The fraction of its rows that are nearer to another cluster.", "fraction"
    ),
    "worst_neighbor": Column("Most similar", "The cluster with the highest similarity.", "name"),
    "worst_ratio": Column(
        "Similarity", "The sum of the two radii over the centroids' distance. Lower is better."
    ),
    "scatter": Column("Radius", "The mean distance from its rows to its centroid."),
    "stability": Column(
        "Stability", "The mean Jaccard similarity to k-means on resamples. From 0.75 it is stable."
    ),
    "class": Column("Main class", "The most common true class of its rows.", "name"),
    "share_of_cluster": Column("Of cluster", "The fraction of its rows in that class.", "fraction"),
    "share_of_class": Column("Of class", "The fraction of that class that it holds.", "fraction"),
    "exemplars": Column("Exemplars", "Medoids that cover it, by id or else by row index.", "name"),
}
_DENSITY = Column("Density", "The minimum between the two over the lower peak, from 0 to 1.")
_PAIR_COLUMNS = {
    "cluster": CLUSTER,
    "other": Column("Other", kind="name"),
    "density": _DENSITY,
    "confusion": Column(
        "Confusion",
        "The fraction of rows whose nearest neighbor within the pair is in the other cluster. "
        "At 50% they are indistinguishable.",
        "fraction",
    ),
}
_SPLIT_COLUMNS = {
    "cluster": CLUSTER,
    "density": _DENSITY,
    "share": Column("Side", "The fraction of its rows on each side of the minimum.", "fraction"),
    "exemplars": Column("Exemplars", kind="name"),
}
_SUSPECT_COLUMNS = {
    "row": Column("Row", "Its index in the data, from 0.", "name"),
    "id": Column("Id", kind="name"),
    "cluster": CLUSTER,
    "fits_better": Column("Fits better", "The choice of its neighbors and the centroids.", "name"),
    "margin": Column(
        "Margin", "The vote for its own cluster minus that for the other, down to -1."
    ),
    "silhouette": Column("Silhouette"),
}
_FEATURE_COLUMNS = {
    "cluster": CLUSTER,
    "feature": Column("Feature", kind="name"),
    "mean": Column("Mean", "In this cluster."),
    "mean_elsewhere": Column("Mean elsewhere", "In all the other clusters."),
    "difference": Column("Difference", "Between the two, in standard deviations of all rows."),
}


@dataclass(frozen=True, eq=False, repr=False)
class Report(Document):
    """The result of `evaluate`. It prints in a terminal, and renders in a notebook.

    Attributes
    ----------
    verdict : str
        A few sentences: whether the clusters are real, how well separated, and what to change.
    has_structure : bool or None
        False if the rows are one cloud, or the labels do not follow their groups. No merge or split
        is then advised. None if it was not assessed, or the evidence is weak: the verdict says why.
    scores : dict of str to float
        Each index, by its name.
    clusters : Table
        Each cluster's size, scatter, silhouette, negative_share, worst_neighbor and worst_ratio, as
        far as the silhouette and Davies-Bouldin were computed.
    merge_candidates : Table
        Pieces of one cluster, the largest first: cluster, other, density.
    confusable_pairs : Table
        Clusters that overlap, the most confused first: cluster, other, density, confusion.
    split_candidates : Table
        Clusters that hold two distinct groups, the largest first: cluster, share, density.
    split_exemplars : Table
        Rows that cover each side of each split: cluster, side, row, id.
    suspects : Table
        Likely label errors, the most likely first: row, id, cluster, fits_better, margin,
        silhouette.
    exemplars : Table
        Rows that cover each cluster, the most central first: cluster, row, id.
    features : Table
        For named columns, up to three that distinguish each cluster: cluster, feature, mean,
        mean_elsewhere, difference.
    classes : Table
        With `truth`, each cluster's most common class: cluster, class, rows, share_of_cluster,
        share_of_class.
    notes : tuple of str
        What limits the scores or the advice.
    silhouette : SilhouetteResult or None
        Every row's value, if the silhouette was among the indices.
    n_rows : int
        The rows of `X`, noise included.
    n_noise : int
        The number of rows excluded as noise.
    metric : str
        The distance's name.
    backend : str
        The backend that ran: "numpy" or "cupy".

    See Also
    --------
    evaluate : Makes a report.

    Examples
    --------
    >>> from gpu_clustval import evaluate
    >>> report = evaluate([0, 1, 2, 30, 31, 32], list("aaabbb"))
    >>> report.has_structure, report.exemplars["row"][::3].tolist()
    (True, [1, 4])
    """

    verdict: str
    has_structure: bool | None
    scores: dict[str, float]
    clusters: Table
    merge_candidates: Table
    confusable_pairs: Table
    split_candidates: Table
    split_exemplars: Table
    suspects: Table
    exemplars: Table
    features: Table
    classes: Table
    notes: tuple[str, ...]
    silhouette: SilhouetteResult | None
    n_rows: int
    n_noise: int
    metric: str
    backend: str
    _split_codes: PerRow | None
    _refined_labels: np.ndarray
    _silhouettes: SilhouetteSample | None
    _map: ClusterMap | None
    _similarity: Similarity | None

    @property
    def directions(self) -> dict[str, str]:
        """For each score, "higher is better" or "lower is better"."""
        return {name: INDICES[name].direction for name in self.scores}

    @property
    def noise_share(self) -> float:
        """The fraction of the rows that were left out as noise."""
        return self.n_noise / self.n_rows

    def refine_labels(self) -> Any:
        """Return the labels with `merge_candidates` and `split_candidates` applied.

        Merged clusters take the label of the largest. The smaller side of a split takes the next
        free number, or the cluster's name followed by "_2". Suspects and confusable pairs are not
        changed, and noise stays noise. `X` is not read again.

        Returns
        -------
        ndarray of shape (n_samples,)
            Each row's label. A lazy array for Dask input.

        Raises
        ------
        ValueError
            If the silhouette was not among the indices.

        Examples
        --------
        >>> from gpu_clustval import evaluate
        >>> X = [*range(40), *range(200, 220), *range(900, 940)]
        >>> evaluate(X, ["a"] * 60 + ["b"] * 40).refine_labels()[[0, 50, 99]].tolist()
        ['a', 'a_2', 'b']
        """
        if self.silhouette is None:
            raise ValueError(
                "refine_labels needs the advice, which needs the silhouette: add 'silhouette' to "
                "evaluate's indices=."
            )
        codes = self.silhouette.codes if self._split_codes is None else self._split_codes
        if is_dask(codes):
            return codes.map_blocks(self._refined_labels.take, meta=self._refined_labels[:0])
        return self._refined_labels[np.asarray(codes)]

    def to_pandas(self) -> Any:
        """Convert the table of clusters. The other tables have this method too.

        Returns
        -------
        pandas.DataFrame
            A row for each cluster.
        """
        return self.clusters.to_pandas()

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to plain Python values.

        Returns
        -------
        dict
            The fields, with tables as lists of rows, and without every row's silhouette.
        """
        names = ["verdict", "has_structure", "scores", "directions", "n_rows", "n_noise"]
        names += ["noise_share", "metric", "backend"]
        summary = {name: to_builtin(getattr(self, name)) for name in names}
        if (result := self.silhouette) is not None and result.n_checked:
            errors = ("rms_error", "cluster_error", "n_checked")
            summary["silhouette_error"] = {name: getattr(result, name) for name in errors}
        tables = {f.name: list(getattr(self, f.name)) for f in fields(self) if f.type is Table}
        return {**summary, "n_clusters": len(self.clusters), **tables, "notes": list(self.notes)}

    def _build_sections(self) -> list[Section]:
        has_changes = self.merge_candidates or self.split_candidates
        severity: Severity = "warning" if has_changes or self.has_structure is None else "plain"
        sections = [self._build_cluster_section()]
        if self.has_structure is False:
            severity = "critical"
        else:
            sections = self._build_advice_sections(*sections)
        verdict = Section(self._title, self.notes, summary=self.verdict, severity=severity)
        return [verdict, self._build_score_section(), *(each for each in sections if each.table)]

    def _build_score_section(self) -> Section:
        summary = (
            f"{format_count(self.n_rows, 'row')} in {format_count(len(self.clusters), 'cluster')}, "
            f"{format_percent(self.noise_share)} noise; {self.metric} distance, on {self.backend}."
        )
        lines = []
        if (result := self.silhouette) is not None and result.n_checked:
            lines.append(
                f"The silhouette is an estimate. On {result.n_checked:,} exact rows its rms "
                f"error was {result.rms_error:.1e}, and at most {result.cluster_error:.1e} in a "
                "cluster's mean. The suspects' values are exact."
            )
        table = Table({name: [score] for name, score in self.scores.items()})
        columns = {name: describe_index(name) for name in table.columns}
        return Section("Scores", lines, table, columns, summary)

    def _build_cluster_section(self) -> Section:
        columns, labels = _get_columns(self.clusters), self.clusters["cluster"]
        columns["exemplars"] = _join_ids(self.exemplars, "cluster")
        for name in ("class", "share_of_cluster", "share_of_class") if self.classes else ():
            values = {row["cluster"]: row[name] for row in self.classes}
            columns[name] = make_object_column(list(map(values.get, to_builtin(labels))))
        table = Table({name: columns[name] for name in _CLUSTER_COLUMNS if name in columns})
        for name, sign in (("silhouette", 1), ("worst_ratio", -1)):
            if name in table:
                table = table.take((sign * table[name]).argsort(kind="stable"))
                return Section("Clusters, weakest first", (), table, _CLUSTER_COLUMNS)
        return Section("Clusters", (), table, _CLUSTER_COLUMNS)

    def _build_advice_sections(self, clusters: Section) -> list[Section]:
        splits = _get_columns(self.split_candidates[np.arange(2 * len(self.split_candidates)) // 2])
        fractions = splits.pop("share")[::2]
        splits["share"] = np.column_stack([1 - fractions, fractions]).ravel()
        splits["exemplars"] = _join_ids(self.split_exemplars, "cluster", "side")
        suspects = _get_columns(self.suspects)
        if suspects["id"].tolist() == suspects["row"].tolist():
            del suspects["id"]
        merges = "No density minimum separates these, and as a group they are isolated."
        overlaps = "These overlap, as related topics do. That alone is no reason to merge them."
        minima = "A density minimum separates two distinct groups in each."
        return [
            Section("Merge candidates", (), self.merge_candidates, _PAIR_COLUMNS, merges),
            Section("Split candidates", (), Table(splits), _SPLIT_COLUMNS, minima),
            clusters,
            Section("Confusable pairs", (), self.confusable_pairs, _PAIR_COLUMNS, overlaps),
            Section("Suspected label errors", (), Table(suspects), _SUSPECT_COLUMNS),
            Section("Distinctive features", (), self.features, _FEATURE_COLUMNS),
        ]

    def _build_figures(self) -> list[Figure]:
        figures = []
        if self.silhouette is not None and self._silhouettes is not None:
            figures.append(self._silhouettes.draw_figure(self.silhouette))
        if self._map is not None:
            figures.append(self._map.draw_figure(self.clusters["cluster"], self.n_rows))
        if self._similarity is not None:
            figures.append(self._similarity.draw_figure(len(self.clusters)))
        return figures


def _get_columns(table: Table) -> dict[str, Any]:
    return {name: table[name] for name in table.columns}


def _join_ids(exemplars: Table, *keys: str) -> np.ndarray:
    """Return a cell with the ids of each run of rows that have equal `keys`."""
    runs = groupby(exemplars, itemgetter(*keys))
    return make_object_column(["; ".join(str(row["id"]) for row in rows) for _, rows in runs])
