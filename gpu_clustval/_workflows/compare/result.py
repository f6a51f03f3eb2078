"""The result of `compare`, and its page."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_clustval._indices.overall import TERMS
from gpu_clustval._indices.registry import INDICES
from gpu_clustval._rendering import svg
from gpu_clustval._rendering.charts import BLUE, GRAY, compute_leaf_order
from gpu_clustval._rendering.columns import Column, describe_indices
from gpu_clustval._rendering.document import Document
from gpu_clustval._rendering.formatting import format_count, format_number, format_percent
from gpu_clustval._rendering.pages import Figure, Section, Severity
from gpu_clustval._rendering.table import Table

CHARGED_SUFFIX = "_charged"
MAX_PLOTTED_CANDIDATES = 25
MAX_LISTED_NAMES = 5
_COLUMNS = {
    **describe_indices(),
    "candidate": Column("Candidate", kind="name"),
    "n_clusters": Column("Clusters", kind="count"),
    "coverage": Column("Coverage", "The fraction of the rows that are not noise.", "fraction"),
    "community": Column("Community", "Low if a cluster joins separate groups of neighbors."),
    "isolation": Column("Isolation", "Low if rows have nearest neighbors in other clusters."),
    "separation": Column("Separation", "Low if no density minimum separates the clusters."),
    "stability": Column("Stability", "The clusters' mean bootstrap Jaccard similarity, up to 1."),
    "ari_with_best": Column(
        "ARI with the best", "The adjusted Rand index with the first: 1 if identical, 0 by chance."
    ),
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Document):
    """Several clusterings of the same rows, ranked.

    `compare` returns it. Print it, or display it in a notebook.

    Attributes
    ----------
    ranking : list
        The candidates' names by descending overall score, with degenerate ones last. Ties go to the
        higher coverage, then to fewer clusters, then by name.
    table : Table
        One row per candidate, in the order of `ranking`: candidate, n_clusters, coverage (the
        fraction of the rows, or of the weight, that is not noise), overall, its three terms
        (community, isolation and separation), each index as its own function computes it, each
        again as `<index>_charged` (with the noise as an extra cluster, penalized by the coverage),
        and problem. An undefined score is NaN, and `problem` gives the reason.
    best : dict of str to candidate
        Each index's winner by the charged score, among the candidates with at least half the
        highest coverage. Inertia, homogeneity and purity require the highest. Ties go by `ranking`.
    ties : dict of str to list
        For each index whose best score is tied, the other candidates with that score.
    ari : ndarray of shape (n_candidates, n_candidates)
        The adjusted Rand index of each pair, in the order of `ranking`, with the noise as an extra
        cluster.
    notes : list of str
        Caveats on the ranking, such as no structure, a near tie or a dominant feature.
    n_rows : int
        The number of rows of `X`.
    backend : str
        The backend that ran: "numpy" or "cupy".

    See Also
    --------
    compare : Returns a comparison.
    overall_score : The score that ranks the candidates.

    Examples
    --------
    >>> from gpu_clustval import compare
    >>> result = compare([0, 1, 2, 10, 11, 12], {"a": [0, 0, 1, 1, 1, 1], "b": [0, 0, 0, 1, 1, 1]})
    >>> result.ranking, result.best["silhouette"]
    (['b', 'a'], 'b')
    """

    _title = "Comparison of clusterings"

    ranking: list[Hashable]
    table: Table
    best: dict[str, Hashable]
    ties: dict[str, list[Hashable]]
    ari: np.ndarray
    notes: list[str]
    n_rows: int
    backend: str

    def to_pandas(self) -> Any:
        """Return `table` as a DataFrame.

        Returns
        -------
        pandas.DataFrame
            The scores, indexed by candidate, best first.
        """
        return self.table.to_pandas().set_index("candidate")

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as built-in Python values.

        Returns
        -------
        dict
            Each attribute by name, with `table` as a list of rows.
        """
        return {
            "ranking": list(self.ranking),
            "table": list(self.table),
            "best": dict(self.best),
            "ties": dict(self.ties),
            "ari": self.ari.tolist(),
            "notes": list(self.notes),
            "n_rows": self.n_rows,
            "backend": self.backend,
        }

    def _build_sections(self) -> list[Section]:
        table = self.table
        heading = f"Comparison of {format_count(len(table), 'clustering')} of {self.n_rows:,} rows"
        severity: Severity = "warning" if self.notes else "plain"
        columns = {name: table[name] for name in ("candidate", "n_clusters", "coverage", "overall")}
        # Rounding keeps a negligible term out of scientific notation, and adding 0 removes -0.
        terms = {"candidate": table["candidate"]} | {t: table[t].round(3) + 0 for t in TERMS}
        formula = f"overall = coverage * ({' + '.join(TERMS)})"
        problems = [f"{row['candidate']}: {row['problem']}" for row in table if row["problem"]]
        return [
            Section(heading, self.notes, summary=self._summarize(), severity=severity),
            Section("Ranking", (), Table(columns | {"ari_with_best": self.ari[0]}), _COLUMNS),
            Section("Terms of the overall score", (), Table(terms), _COLUMNS, formula),
            *self._build_index_sections(),
            *([Section("Degenerate", problems)] if problems else []),
        ]

    def _summarize(self) -> str:
        """Return the two best scores, and the factor that costs the runner-up the most."""
        rows = [row for row in self.table[:2] if not np.isnan(row["overall"])]
        if not rows:
            return ""
        best, other = rows[0], rows[-1]
        summary = f"Best overall: {best['candidate']}, with {format_number(best['overall'])} of 1."
        if other is best:
            return summary
        summary += f" Next is {other['candidate']}, with {format_number(other['overall'])}"
        # These sum to the difference of the two scores.
        losses = {term: best["coverage"] * (best[term] - other[term]) for term in TERMS}
        losses["coverage"] = (best["coverage"] - other["coverage"]) * sum(other[t] for t in TERMS)
        cause = max(losses, key=losses.__getitem__)
        format_value = format_percent if cause == "coverage" else "{:z.3f}".format
        values = format_value(other[cause]), format_value(best[cause])
        if values[0] == values[1]:
            return summary + "."
        return summary + f", mainly for its lower {cause} ({values[0]} against {values[1]})."

    def _build_index_sections(self) -> list[Section]:
        table, candidates = self.table, {"candidate": self.table["candidate"]}
        names = [name for name in table.columns if name in (*INDICES, "stability")]
        names.remove("overall")
        uncharged = {name: table[name] for name in names if name + CHARGED_SUFFIX in table}
        scores = {name: table[name + CHARGED_SUFFIX * (name in uncharged)] for name in names}
        winners = [
            f"Best by {INDICES[name].title}: {winner}"
            + (f" (tied with {format_names(self.ties[name])})" if name in self.ties else "")
            for name, winner in self.best.items()
            if name != "overall"
        ]
        has_noise = bool(uncharged) and (table["coverage"] < 1).any()
        summary = "These scores are charged for noise rows." if has_noise else ""
        sections = [
            Section("Other indices", winners, Table(candidates | scores), _COLUMNS, summary)
        ]
        if has_noise:
            summary = "Excluding rows improves these scores, so they do not rank the candidates."
            columns = Table(candidates | uncharged)
            sections.append(Section("Scores without the noise", (), columns, _COLUMNS, summary))
        return sections if names else []

    def _build_figures(self) -> list[Figure]:
        names = [str(name) for name in self.ranking[:MAX_PLOTTED_CANDIDATES]]
        suffix = f" These are the best {len(names)}." if len(names) < len(self.table) else ""
        scores, colors = self.table["overall"][: len(names)], [BLUE] + [GRAY] * (len(names) - 1)
        chart = svg.draw_bar_chart(names, scores, colors, "overall score")
        caption = f"{_COLUMNS['overall'].description} Noise rows count as 0.{suffix}"
        figures = [Figure("Overall score", chart, caption)]
        if len(names) > 1:
            order = compute_leaf_order(self.ari[: len(names), : len(names)])
            matrix, labels = self.ari[np.ix_(order, order)], [names[i] for i in order]
            caption = (
                "The adjusted Rand index of each pair: 1 for identical clusters, and 0 by chance. "
                f"Candidates near 1 are interchangeable.{suffix}"
            )
            chart = svg.draw_heatmap(matrix, labels, 0, 1, "agreement")
            figures.append(Figure("Agreement between candidates", chart, caption))
        return figures


def format_names(names: Sequence[Hashable]) -> str:
    """Join up to `MAX_LISTED_NAMES` candidate names, which may contain commas."""
    n_omitted = len(names) - MAX_LISTED_NAMES
    suffix = f" and {n_omitted} more" if n_omitted > 0 else ""
    return "; ".join(map(str, names[:MAX_LISTED_NAMES])) + suffix
