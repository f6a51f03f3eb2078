"""The search over k: fitting, scoring, choosing, and repeating the choice with another seed."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Dataset, compute_index
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._indices import inertia, overall
from gpu_clustval._indices.base import Index
from gpu_clustval._indices.registry import DEFAULT_INDICES, INDICES, find_indices
from gpu_clustval._indices.silhouette.shared_sample import SharedSilhouetteEstimator
from gpu_clustval._rendering.table import Table
from gpu_clustval._workflows.compare.ranking import compute_scores
from gpu_clustval._workflows.selection import criteria
from gpu_clustval._workflows.selection.estimators import get_last_step_prefix
from gpu_clustval._workflows.selection.gap import compute_gap_statistic
from gpu_clustval._workflows.selection.stability import Stability, compute_bootstrap_stability
from gpu_clustval._workflows.selection.sweep import Fit, Sweep

_SILHOUETTE_COLUMNS = ("silhouette", "silhouette_low", "silhouette_high")
_MAX_OUTLIER_ROWS = 3

type Rows = dict[int, dict[str, Any]]  # the table's rows, by k


@dataclass(frozen=True)
class SearchSettings:
    """The validated arguments of `select_k`."""

    ks: list[int] | None  # None for the default search
    k_parameter: str  # the name of k in the clusterer, or in a pipeline's last step
    method: str
    voters: list[Index]
    n_references: int
    n_resamples: int | None
    tolerance: float | None

    def fit_k(self, sweep: Sweep, k: int, restart: int = 0) -> Fit:
        name = get_last_step_prefix(sweep.clusterer) + self.k_parameter
        return Fit(sweep.scored.data) if k == 1 else sweep.fit({name: k}, restart)


class Search:
    """A completed search. The constructor fits and scores each k, and sets `choice`."""

    def __init__(self, settings: SearchSettings, sweep: Sweep) -> None:
        self._settings, self._sweep, self._data = settings, sweep, sweep.scored.data
        self._rows: Rows = {}
        self.fits: dict[int, Fit] = {}
        self.stabilities: dict[int, Stability] = {}
        n_rows = self._data.n_rows
        ks = settings.ks or list(range(2, max(2, min(criteria.MAX_LINEAR_K, n_rows - 1)) + 1))
        self._check_rows(ks[-1])
        while ks:
            self._fit_and_score(ks)
            self._add_resampled_columns(ks)
            self.choice, ks = self._choose(self._rows), []
            if settings.ks is None and settings.method == "auto":
                ks = criteria.propose_ks(_build_table(self._rows), self.choice, n_rows)
        self.best_k = sorted(self._rows)[self.choice.position]
        self.other_seed_k = self._find_other_seed_k()
        self.notes = self._list_caveats()

    def build_table(self, final: Dataset | None) -> Table:
        """Return the scores, with those of the `final` labeling for `best_k` if it was refined."""
        rows = dict(sorted(self._rows.items()))
        column = criteria.CRITERIA.get(self._settings.method, self._settings.method)
        for k, value in zip(list(rows), self.choice.criterion, strict=True):
            rows[k] = {"k": k, column: value} | rows[k]
        if final is not None and final is not self.fits[self.best_k].data:
            rows[self.best_k] |= self._score(final, self._reported_indices)
        return _build_table(rows)

    @cached_property
    def _reported_indices(self) -> list[Index]:
        defaults = [*DEFAULT_INDICES, "inertia"] if self._data.metric.has_features else []
        return list(
            dict.fromkeys([*find_indices(["silhouette", *defaults]), *self._settings.voters])
        )

    @cached_property
    def _graph(self) -> overall.SampledGraph:
        return compute_index(self._data, overall.SampledGraph)

    @cached_property
    def _silhouette_estimator(self) -> SharedSilhouetteEstimator:
        return compute_index(self._data, SharedSilhouetteEstimator)

    def _fit_and_score(self, ks: list[int]) -> None:
        with self._data.track_progress("choosing k") as progress_callback:
            for k in ks:
                fit = self._settings.fit_k(self._sweep, k)
                scores = self._score(fit.data, self._reported_indices)
                self._rows[k] = {"k": k, **scores, "fit_seconds": fit.seconds}
                self.fits[k] = fit._replace(data=fit.data.without_cache())
                progress_callback(1 / len(ks))

    def _score(self, data: Dataset, indices: Iterable[Index]) -> dict[str, float]:
        """Return the scores of `indices`, and under "auto" the selection score's `quality`."""
        indices, scores = dict.fromkeys(indices), {}
        if self._settings.method == "auto":
            indices[INDICES["calinski_harabasz"]] = None
        # A cluster with too few rows for their neighbors is invisible to the overall score.
        is_unresolved = data.n_rows <= overall.N_NEIGHBORS * data.n_clusters
        if INDICES["silhouette"] in indices or is_unresolved:
            scores = dict(zip(_SILHOUETTE_COLUMNS, self._estimate_silhouette(data), strict=True))
        scores |= compute_scores(data, [each for each in indices if each.name not in scores])[0]
        if self._settings.method != "auto":
            return scores
        graph_score = quality = math.nan
        with suppress(DegenerateClusteringError):
            data.check_not_degenerate()
            result = compute_index(data, self._graph.compute_score)
            graph_score = quality = result.score
            # A rare cluster has no penalty, but a few outliers do.
            if data.n_rows - data.sizes.max() > _MAX_OUTLIER_ROWS:
                quality += result.balance_penalty
        if is_unresolved:
            quality = max(quality, scores["silhouette"])
        return {"quality": quality, "overall": graph_score} | scores

    def _estimate_silhouette(self, data: Dataset) -> tuple[float, float, float]:
        """Return the mean silhouette and the bounds of its interval, or NaN if it is undefined."""
        tolerance = self._settings.tolerance
        with suppress(DegenerateClusteringError):
            data.check_not_degenerate()
            if tolerance is None:
                return compute_index(data, self._silhouette_estimator.estimate)
            rows = engine.compute_silhouette(data, tolerance)
            score, error = rows.result.score, 0 if rows.is_exact else tolerance
            return score, score - error, score + error
        return math.nan, math.nan, math.nan

    def _add_resampled_columns(self, ks: list[int]) -> None:
        settings, columns = self._settings, {}
        if settings.method == "gap":
            table, scored = _build_table(self._rows), self._sweep.scored
            columns = compute_gap_statistic(scored, settings.fit_k, table, settings.n_references)
        if settings.n_resamples is not None:
            results = compute_bootstrap_stability(
                self._sweep,
                [self.fits[k].data for k in ks],
                lambda resample: (settings.fit_k(resample, k) for k in ks),
                settings.n_resamples,
            )
            self.stabilities |= zip(ks, results, strict=True)
            columns["stability"] = np.array([result.score for result in results])
        for position, k in enumerate(ks):
            self._rows[k] |= {name: values[position] for name, values in columns.items()}

    def _choose(self, rows: Rows) -> criteria.Choice:
        return criteria.choose_k(self._settings.method, self._settings.voters, _build_table(rows))

    def _find_other_seed_k(self) -> int | None:
        """Refit `best_k` and its rivals with another seed, and return any new winner."""
        settings, rivals = self._settings, self.choice.rivals
        if not (rivals and self._sweep.is_seedable):
            return None
        indices = {"auto": [], "elbow": [inertia.INDEX]}.get(settings.method, settings.voters)
        rows = dict(self._rows)
        with self._data.track_progress("another seed") as progress_callback:
            for k in (self.best_k, *rivals):
                rows[k] = rows[k] | self._score(settings.fit_k(self._sweep, k, 1).data, indices)
                progress_callback(1 / (1 + len(rivals)))
        winner = sorted(rows)[self._choose(rows).position]
        ratio = max(winner / self.best_k, self.best_k / winner)
        return winner if ratio >= criteria.MIN_RIVAL_RATIO else None

    def _list_caveats(self) -> list[str]:
        notes = criteria.list_caveats(self._settings.method, _build_table(self._rows), self.choice)
        for k, fit in sorted(self.fits.items()):
            if fit.data.n_clusters != k:
                notes.append(f"The fit for k = {k} gave {fit.data.n_clusters} clusters.")
        if self.other_seed_k is not None:
            notes.append(f"Another seed would choose k = {self.other_seed_k}.")
        return notes

    def _check_rows(self, max_k: int) -> None:
        """Reject rows that cannot form `max_k` clusters, or whose inertia is out of range."""
        data = self._data
        if max_k >= data.n_rows:
            raise ValueError(
                f"ks goes up to {max_k}, and X has {data.n_rows} rows: use a smaller k."
            )
        if not data.metric.has_features:
            return
        data.check_rows()
        is_angular = data.metric.is_angular
        moments = engine.compute_moments(data)
        if moments.scaled_variances[0] <= (np.finfo(data.dtype).eps ** 2 if is_angular else 0):
            raise DegenerateClusteringError(
                f"All rows of X {'point the same way' if is_angular else 'are equal'}, so there "
                "are no clusters to count: check that the rows differ."
            )
        total = float(moments.variances[0]) * float(data.totals[0])
        if self._settings.method in ("elbow", "gap") and not 1e-280 < total < math.inf:
            raise ValueError("The inertia of X is outside the range of float64: rescale it.")


def _build_table(rows: Rows) -> Table:
    ordered = [rows[k] for k in sorted(rows)]
    columns = {name: np.array([row[name] for row in ordered]) for name in ordered[0]}
    if "quality" in columns:
        scores = criteria.compute_selection_scores(columns.pop("quality"), Table(columns))
        columns["selection_score"] = scores
    return Table(columns)
