"""Scoring and ranking labelings of the same rows, for `compare` and `tune`."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._engine import Dataset, compute_index, compute_silhouette, cross_tabulate
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._indices import overall
from gpu_clustval._indices.agreement.contingency import Contingency
from gpu_clustval._indices.agreement.pair_counting import compute_adjusted_rand
from gpu_clustval._indices.base import Index
from gpu_clustval._rendering.table import Table, make_object_column
from gpu_clustval._workflows.advice.findings import (
    compute_agreement_scores,
    describe_unweighted_agreement,
)
from gpu_clustval._workflows.compare.result import CHARGED_SUFFIX, Comparison, format_names

# An extra cluster always improves these indices, and the noise would count as one.
MONOTONIC_INDICES = ("inertia", "homogeneity", "purity")
TIE_DIGITS = 9
NEAR_TIE_FRACTION = 0.02
MIN_EQUIVALENT_ARI = 0.95
MIN_ISOLATION = 0.5
MAX_CLUSTER_FRACTION = 0.9


class _Candidate(NamedTuple):
    data: Dataset
    overall: overall.OverallScore | None  # None if the labeling is degenerate
    row: dict[str, Any]  # of `Comparison.table`


def rank_candidates(
    labelings: Mapping[Hashable, Dataset],
    indices: Sequence[Index],
    truth: Any,
    tolerance: float | None,
) -> Comparison:
    """Score and rank `labelings`, whose features may differ. `overall` is added to `indices`."""
    indices = [index for index in indices if index is not overall.INDEX]
    graph, graph_data, candidates = None, next(iter(labelings.values())), []
    for name, data in labelings.items():
        try:
            data.check_not_degenerate()
            if graph is None or not data.has_same_rows(graph_data):
                graph, graph_data = compute_index(data, overall.SampledGraph), data
            result, problem = compute_index(data, graph.compute_score), ""
        except DegenerateClusteringError as error:
            result, problem = None, str(error)
        row = {"candidate": name} | _compute_row(data, result, indices, truth, tolerance)
        candidates.append(_Candidate(data, result, row | {"problem": problem or row["problem"]}))

    candidates.sort(key=_get_sort_key)
    columns = {key: [each.row[key] for each in candidates] for key in candidates[0].row}
    ranking, first = columns["candidate"], candidates[0].data
    table = Table(columns | {"candidate": make_object_column(ranking)})
    winners = {index.name: _find_winners(index, table) for index in (overall.INDEX, *indices)}
    ari = _compute_pairwise_ari([each.data for each in candidates])
    return Comparison(
        ranking=ranking,
        table=table,
        best={index: names[0] for index, names in winners.items() if names},
        ties={index: names[1:] for index, names in winners.items() if len(names) > 1},
        ari=ari,
        notes=_list_caveats(candidates, ari[0]) + describe_unweighted_agreement(first, truth),
        n_rows=first.n_rows,
        backend=first.device.name,
    )


def _compute_row(
    data: Dataset,
    result: overall.OverallScore | None,
    indices: Sequence[Index],
    truth: Any,
    tolerance: float | None,
) -> dict[str, Any]:
    internal = [index for index in indices if not index.needs_truth]
    scores, problem = compute_scores(data, internal, tolerance)
    charged = scores if result else dict.fromkeys(scores, math.nan)
    if result and data.n_noise:
        charged, noise_problem = _compute_charged_scores(data, internal, result.coverage, tolerance)
        problem = problem or noise_problem
    if truth is not None:
        scores = scores | compute_agreement_scores(data, indices, truth, data.decode_labels())
    return {
        "n_clusters": data.n_clusters,
        "coverage": result.coverage if result else 1 - data.n_noise / data.n_rows,
        "overall": result.score if result else math.nan,
        **{term: getattr(result, term, math.nan) for term in overall.TERMS},
        **{index.name: scores[index.name] for index in indices},
        **{name + CHARGED_SUFFIX: score for name, score in charged.items()},
        "problem": problem,
    }


def compute_scores(
    data: Dataset, indices: Iterable[Index], tolerance: float | None = None
) -> tuple[dict[str, float], str]:
    """Return the scores by index name, with NaN where undefined, and the reason for any NaN."""
    scores, problem = {}, ""
    for index in indices:
        try:
            if index.name == "silhouette" and tolerance is not None and data.check_scorable():
                scores[index.name] = compute_silhouette(data, tolerance).result.score
            else:
                scores[index.name] = compute_index(data, index.score)
        except DegenerateClusteringError as error:
            scores[index.name], problem = math.nan, str(error)
    if data.n_clusters < 2:
        # A convention may score one cluster as 0, which must not win. Only inertia is defined.
        scores = {name: value if name == "inertia" else math.nan for name, value in scores.items()}
        problem = problem or "There are fewer than two clusters."
    return scores, problem


def _compute_charged_scores(
    data: Dataset, indices: Sequence[Index], coverage: float, tolerance: float | None
) -> tuple[dict[str, float], str]:
    """Score the noise as an extra cluster, and penalize each positive score by `coverage`.

    The extra cluster alone barely changes an index that is a mean over clusters.
    """
    with_noise = data.with_codes(data.codes, data.labels_by_code)
    try:
        scores, problem = compute_scores(with_noise, indices, tolerance)
    except ValueError as error:  # a noise row may be a zero vector, which cosine rejects
        scores, problem = {index.name: math.nan for index in indices}, str(error)
    for index in indices:
        if scores[index.name] > 0:
            scores[index.name] *= coverage if index.higher_is_better else 1 / coverage
    return scores, problem and f"With its noise as a cluster: {problem}"


def _get_sort_key(candidate: _Candidate) -> tuple[float, float, int, str]:
    row = candidate.row
    score = round(row["overall"], TIE_DIGITS) if candidate.overall else -1
    return -score, -row["coverage"], row["n_clusters"], repr(row["candidate"])


def _find_winners(index: Index, table: Table) -> list[Hashable]:
    """Return the eligible candidates that tie for the best charged score, in rank order."""
    column = index.name + CHARGED_SUFFIX
    scores, coverages = table[column if column in table else index.name], table["coverage"]
    is_eligible = ~np.isnan(table["overall"])
    if index is not overall.INDEX:
        fraction = 1 if index.name in MONOTONIC_INDICES else 0.5
        is_eligible &= coverages >= fraction * coverages[is_eligible].max(initial=0)
    defined = scores[is_eligible & ~np.isnan(scores)]
    best = (max if index.higher_is_better else min)(defined, default=math.nan)
    return list(table["candidate"][is_eligible & np.isclose(scores, best, 10**-TIE_DIGITS, 0)])


def _compute_pairwise_ari(labelings: Sequence[Dataset]) -> np.ndarray:
    ari = np.eye(len(labelings))
    for (i, first), (j, second) in combinations(enumerate(labelings), 2):
        cells, counts = cross_tabulate(first, second.codes, second.n_clusters)
        table = Contingency(*np.divmod(cells, second.n_clusters + 1), counts)
        ari[i, j] = ari[j, i] = compute_adjusted_rand(table)
    return ari


def _list_caveats(ranked: Sequence[_Candidate], ari_with_best: np.ndarray) -> list[str]:
    data, best, row = ranked[0]
    if best is None:
        return ["Every candidate is degenerate, so the ranking is arbitrary."]
    name, notes = row["candidate"], []
    if (isolation := best.coverage * best.isolation / best.term_weight) < MIN_ISOLATION:
        notes.append(
            f"Every candidate is poor: under {name}, only {max(isolation, 0):.0%} of the nearest "
            "neighbors share a cluster, adjusted for chance and balance. Try another algorithm or "
            "other features."
        )
    if best.coverage < 0.5:
        notes.append(f"{name} labels {1 - best.coverage:.0%} of the rows as noise.")
    if (fraction := data.totals.max() / data.totals.sum()) > MAX_CLUSTER_FRACTION:
        notes.append(f"One cluster holds {fraction:.1%} of the clustered rows of {name}.")
    equivalent: list[Hashable] = []
    different: list[Hashable] = []
    for (_, other, other_row), ari in zip(ranked[1:], ari_with_best[1:], strict=True):
        error = math.hypot(best.standard_error, other.standard_error) if other else 0
        if other and best.score - other.score <= max(NEAR_TIE_FRACTION * best.score, 2 * error):
            (equivalent if ari >= MIN_EQUIVALENT_ARI else different).append(other_row["candidate"])
    for names, kind in ((equivalent, "nearly the same"), (different, "different")):
        if names:
            notes.append(f"Nearly as good as {name}, with {kind} clusters: {format_names(names)}.")
    return notes
