"""A monitor's results, and their pages."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from gpu_clustval._rendering import svg
from gpu_clustval._rendering.charts import BLUE, GRAY, Curve
from gpu_clustval._rendering.columns import CLUSTER, SIZE, Column
from gpu_clustval._rendering.document import Document
from gpu_clustval._rendering.formatting import abbreviate_name, format_count
from gpu_clustval._rendering.pages import Figure, Section, Severity
from gpu_clustval._rendering.table import Table, make_object_column
from gpu_clustval._workflows.drift.alerts import MAX_LISTED, STATUSES, Thresholds
from gpu_clustval._workflows.drift.baseline import Baseline
from gpu_clustval._workflows.drift.signals.distances import FAR_QUANTILE

_MAX_PLOTTED_CHECKS = 200

SIGNAL_COLUMNS = {
    "ratio": Column("Overlap", "The Davies-Bouldin index over the baseline's: 1 is no change."),
    "share_change": Column(
        "Share change",
        "The fraction of rows that must change cluster to restore the baseline's shares, less "
        "sampling error.",
        "fraction",
    ),
    "movement": Column(
        "Movement",
        "The centroids' rms displacement over their radius or spacing, less sampling error.",
    ),
    "noise_change": Column(
        "Noise change", "The increase in the fraction of noise rows.", "fraction"
    ),
    "far_share": Column(
        "Far rows",
        "The fraction of rows farther from their nearest centroid than 99% of the baseline's.",
        "fraction",
    ),
    "segment_share": Column(
        "New segment",
        "The fraction of rows that lie in one direction in which the baseline had few.",
        "fraction",
    ),
    "feature_change": Column(
        "Feature change",
        "The largest fraction of rows that crossed a baseline quantile of any feature.",
        "fraction",
    ),
}
_CLUSTER_COLUMNS = {
    "cluster": CLUSTER,
    "share_before": Column("Share before", "Its fraction of the baseline's rows.", "fraction"),
    "share_after": Column("Share now", "Its fraction of this batch's rows.", "fraction"),
    "movement": Column("Movement", "Its centroid's displacement over its radius or spacing."),
    "direction": Column("Direction", kind="name"),
}
_FEATURE_COLUMNS = {
    "feature": Column("Feature", kind="name"),
    "direction": Column("Direction", kind="name"),
    "mean_before": Column("Mean before", "The baseline's mean."),
    "mean_after": Column("Mean now", "This batch's mean."),
    "change": Column(
        "Change", "The fraction of rows that crossed a baseline quantile.", "fraction"
    ),
}
_CHECK_COLUMNS = {
    "check": Column("Check", kind="count"),
    "time": Column("Time (UTC)", kind="name"),
    "status": Column("Status", "That of its most severe alert: ok, warning or critical.", "name"),
    "n_rows": SIZE,
    **SIGNAL_COLUMNS,
    "reason": Column("Main reason", kind="name"),
}
_ADVICE = {
    "ok": "No significant drift from the baseline.",
    "warning": "This batch drifted from the baseline. Inspect the changes, and watch the next one.",
    "critical": (
        "This batch drifted far from the baseline. Check the data pipeline, and if the change is "
        "real, cluster again and make a new baseline."
    ),
}


@dataclass(frozen=True, repr=False)
class DriftCheck(Document):
    """The result of one check. Print it for a summary.

    Attributes
    ----------
    status : {"ok", "warning", "critical"}
        That of the most severe alert.
    reasons : tuple of str
        The alerts: any for zero vectors, a new segment or far rows, and then the others by
        severity. There are none if the status is "ok".
    davies_bouldin, ratio : float
        The batch's index, and its ratio to the baseline's. NaN if it is undefined.
    share_change, movement, noise_change : float
        The clusters' other signals, as `Thresholds` defines them.
    n_rows : int
        The number of rows that were checked.
    time : str
        UTC, in ISO 8601.
    backend : str
        The backend that ran: "numpy" or "cupy".
    id : str
        The check's unique identifier.
    far_share : float
        The fraction of rows that are farther from their nearest centroid than 99% of the
        baseline's rows.
    feature_change : float
        The largest fraction of rows that crossed a baseline quantile of any feature.
    far_examples : tuple of int
        The positions in `X` of up to ten typical rows of a new segment, or far rows, if those
        alerted.
    clusters, features : tuple of dict
        If there is an alert, up to five with the largest significant changes. The dimensions of
        an embedding are not listed.
    notes : tuple of str
        Findings other than drift, such as a refit or a dominant feature.
    segment_share : float
        A lower bound on the fraction of rows in a new segment, or 0 if none was detected.
    example_ids : tuple
        The `ids=` of `far_examples`, if those were given.

    See Also
    --------
    DriftMonitor.check : Returns one.

    Examples
    --------
    >>> from gpu_clustval import DriftMonitor
    >>> X, labels = [0, 1, 10, 11] * 50, ["low", "low", "high", "high"] * 50
    >>> DriftMonitor(X, labels).check([0, 1] * 50).status
    'critical'
    """

    _title = "Drift check"

    status: str
    reasons: tuple[str, ...]
    davies_bouldin: float
    ratio: float
    share_change: float
    movement: float
    noise_change: float
    n_rows: int
    time: str
    backend: str
    id: str
    far_share: float = math.nan
    feature_change: float = math.nan
    far_examples: tuple[int, ...] = ()
    clusters: tuple[dict[str, Any], ...] = ()
    features: tuple[dict[str, Any], ...] = ()
    notes: tuple[str, ...] = ()
    segment_share: float = 0.0
    example_ids: tuple[Any, ...] = ()

    def __hash__(self) -> int:
        return hash(self.id)

    def to_dict(self) -> dict[str, Any]:
        """Return the check as plain Python values.

        Returns
        -------
        dict
            Every field, with lists for tuples.
        """
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
        }

    def _build_sections(self) -> list[Section]:
        ids = ", ".join(map(str, self.example_ids[:MAX_LISTED]))
        lines = [*self.reasons, *([f"The ids of the examples are {ids}."] if ids else [])]
        lines += [f"Note: {note}" for note in self.notes]
        heading = f"Drift check of {self.n_rows:,} rows: {self.status}"
        signals = [{name: getattr(self, name) for name in SIGNAL_COLUMNS}]
        tables = [
            ("Clusters that changed most", self.clusters, _CLUSTER_COLUMNS),
            ("Features that changed most", self.features, _FEATURE_COLUMNS),
            ("Signals", signals, SIGNAL_COLUMNS),
        ]
        return [
            Section(
                heading, lines, summary=_ADVICE[self.status], severity=cast(Severity, self.status)
            ),
            *(Section(name, (), _build_table(rows), kinds) for name, rows, kinds in tables if rows),
        ]

    def _build_figures(self) -> list[Figure]:
        if not self.clusters:
            return []
        table, k = _build_table(self.clusters), len(self.clusters)
        names, movements = list(map(str, table["cluster"])), table["movement"].astype(float)
        labels = [label for name in names for label in (f"{abbreviate_name(name)} before", "now")]
        shares = np.array([table["share_before"], table["share_after"]], float).T.ravel()
        chart = svg.draw_bar_chart(
            labels, shares, [GRAY, BLUE] * k, "share", shares.max(), is_fraction=True
        )
        caption = "Their fractions of the baseline's rows (gray), and of this batch's (blue)."
        figures = [Figure("Shares of the clusters that changed most", chart, caption)]
        if np.isfinite(movements).all() and movements.any():
            chart = svg.draw_bar_chart(names, movements, [BLUE] * k, "movement", max(1, *movements))
            figures.append(
                Figure("Their movement", chart, _CLUSTER_COLUMNS["movement"].description)
            )
        return figures


def _build_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    """Return the table of `rows`, without any column of empty strings."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return Table(
        {name: make_object_column(cells) for name, cells in columns.items() if set(cells) != {""}}
    )


@dataclass(frozen=True, repr=False)
class History(Document):
    """A monitor's checks, with the latest in full."""

    _title = "Drift history"

    checks: Sequence[DriftCheck]
    thresholds: Thresholds

    def to_dict(self) -> dict[str, Any]:
        return {"checks": [check.to_dict() for check in self.checks]}

    def describe_onset(self) -> str:
        """Say since when the latest status has held, and when any uninterrupted drift began."""
        levels = [STATUSES.index(check.status) for check in self.checks]

        def describe_first(min_level: int, max_level: int) -> str:
            outside = [i for i, level in enumerate(levels) if not min_level <= level <= max_level]
            index = max(outside, default=-1) + 1
            return f"check {index + 1} ({self.checks[index].time[:10]})"

        if not levels[-1]:
            return ""
        since, onset = describe_first(levels[-1], levels[-1]), describe_first(1, 2)
        text = f"{STATUSES[levels[-1]].capitalize()} since {since}."
        return text if since == onset else f"{text} The drift began at {onset}."

    def build_curves(self, max_checks: int = 0) -> Iterator[Curve]:
        """Yield each signal over the last `max_checks` checks, or by default over all."""
        checks = self.checks[-max_checks:]
        numbers = np.arange(len(self.checks) - len(checks), len(self.checks)) + 1
        prefixes = ("", "share_", "movement_", "noise_", "far_", "far_", "feature_")
        for (name, column), prefix in zip(SIGNAL_COLUMNS.items(), prefixes, strict=True):
            offset = 1 - FAR_QUANTILE if name == "far_share" else 0
            limits = {key: offset + getattr(self.thresholds, prefix + key) for key in STATUSES[1:]}
            values = np.array([getattr(check, name) for check in checks], float)
            levels = (values[:, None] >= list(limits.values())).sum(axis=1)
            # A value past its threshold may not be significant, so its check's status caps it.
            levels = np.minimum(levels, [STATUSES.index(check.status) for check in checks])
            yield Curve(
                column.title,
                column.description,
                "check",
                numbers,
                values,
                y_includes=(1 if name == "ratio" else 0, limits["warning"]),
                thresholds=limits,
                statuses=[STATUSES[level] for level in levels],
                is_fraction=column.kind == "fraction",
            )

    def _build_sections(self) -> list[Section]:
        if not self.checks:
            return [Section("No batch has been checked yet")]
        latest, statuses = self.checks[-1], [check.status for check in self.checks]
        verdict, *details, _ = latest._build_sections()
        lead = (
            f"{self.describe_onset()} {verdict.summary} "
            f"Of {format_count(len(statuses), 'check')} so far, "
            f"{statuses.count('warning'):,} warned and {statuses.count('critical'):,} found a "
            "critical change."
        )
        heading = f"Latest check, of {latest.n_rows:,} rows: {latest.status}"
        rows = [
            {"check": number, "time": check.time[:16].replace("T", " ")}
            | {name: getattr(check, name) for name in ("status", "n_rows", *SIGNAL_COLUMNS)}
            | {"reason": check.reasons[0] if check.reasons else ""}
            for number, check in enumerate(self.checks, 1)
        ]
        rule = "A signal alerts only if it is past its threshold and statistically significant."
        return [
            replace(verdict, heading=heading, summary=lead.lstrip()),
            *(replace(part, heading=f"{part.heading} in the latest check") for part in details),
            Section("Checks, the latest first", (), _build_table(rows[::-1]), _CHECK_COLUMNS, rule),
        ]

    def _build_figures(self) -> list[Figure]:
        return [
            Figure(curve.title, svg.draw_line_chart(curve), curve.description)
            for curve in self.build_curves(_MAX_PLOTTED_CHECKS)
            if np.isfinite(curve.y).any()
        ]


@dataclass(frozen=True, repr=False)
class BaselineSummary(Document):
    """A description of a baseline that was just saved."""

    _title = "Drift baseline"

    baseline: Baseline
    path: Path

    def to_dict(self) -> dict[str, Any]:
        return {"baseline": str(self.path), "notes": list(self.baseline.notes)}

    def _build_sections(self) -> list[Section]:
        profile, transform = self.baseline.labeled, self.baseline.preprocessing
        lines = [
            f"{profile.sizes.sum():,} rows of {transform.n_features:,} features in "
            f"{len(profile.sizes):,} clusters, and {profile.n_noise:,} of noise. Davies-Bouldin is "
            f"{profile.davies_bouldin:.4g}."
        ]
        if transform.scale:
            lines.append(f"Every batch gets this baseline's {transform.scale} scaling.")
        if transform.components is not None:
            lines.append(f"Every batch is projected on {transform.components.shape[1]} components.")
        lines += [f"Note: {note}" for note in self.baseline.notes]
        clusters = Table({"cluster": profile.names, "size": profile.sizes})
        columns = {"cluster": CLUSTER, "size": SIZE}
        return [Section(f"Saved the baseline to {self.path}.", lines, clusters, columns)]
