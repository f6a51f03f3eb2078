"""Choosing k from a table of scores, and proposing the next k to fit. Pure functions."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._indices.base import Index
from gpu_clustval._rendering.table import Table

# The column that decides under each method. An index's name is a method too, with its own column.
CRITERIA = {
    "auto": "selection_score",
    "consensus": "mean_rank",
    "elbow": "elbow",
    "gap": "gap",
    "stability": "stability",
}
# In the selection score: w is a factor times the square of this quantile of the silhouettes, and a
# is a margin plus the slope from this fraction of the largest k.
_WEIGHT_FACTOR, _WEIGHT_QUANTILE, _TREND_MARGIN, _TREND_START = 1.5, 0.75, 1 / 3, 0.7
NEAR_TIE_FRACTION = 0.02
# A rival is within this fraction of the best score, and its k differs by `MIN_RIVAL_RATIO`.
MAX_RIVAL_DEFICIT, MIN_RIVAL_RATIO, MAX_RIVALS = 0.05, 1.1, 2
MIN_ELBOW_DEPTH = 0.2
STABILITY_TIE = 0.01
MIN_SILHOUETTE = 0.1

# The default search fits every k up to `MAX_LINEAR_K`, then doubles k, then bisects.
MAX_LINEAR_K, MAX_DEFAULT_K, MIN_ROWS_PER_CLUSTER = 10, 2560, 10
STOP_SCORE_FRACTION, K_RESOLUTION = 0.8, 1.05
MIN_LEVEL_SCORE_FRACTION, MIN_LEVEL_PROMINENCE = 0.5, 1.2


class Choice(NamedTuple):
    position: int  # in the table
    criterion: np.ndarray  # the column that decided
    votes: dict[str, int]
    near_ties: tuple[int, ...]
    rivals: list[int]  # the other k that a refit might favor
    other_level_k: int | None


def compute_selection_scores(qualities: np.ndarray, table: Table) -> np.ndarray:
    """Return `qualities * (calinski_harabasz / k ** a) ** w`, for a table in ascending order of k.

    Calinski-Harabasz finds the k of compact clusters, but falls with k on embeddings, so w follows
    the silhouette. Cutting a cluster multiplies it by k ** (2 / dimension - 1), so a follows its
    slope over the largest k.
    """
    ks, ratios, silhouettes = table["k"], table["calinski_harabasz"], table["silhouette"]
    silhouettes = silhouettes[np.isfinite(silhouettes)]
    compactness = np.quantile(silhouettes, _WEIGHT_QUANTILE) if len(silhouettes) else 0
    weight = _WEIGHT_FACTOR * max(compactness, 0) ** 2
    slope, usable = 0.0, np.flatnonzero(np.isfinite(ratios) & (ratios > 0))
    if len(usable) > 1:
        last = usable[-1]
        first = min(usable[ks[usable] >= _TREND_START * ks[last]][0], usable[-2])
        slope = max(math.log(ratios[last] / ratios[first], ks[last] / ks[first]), 0)
    return qualities * (ratios / ks ** min(slope + _TREND_MARGIN, 1)) ** weight


def choose_k(method: str, voters: Sequence[Index], table: Table) -> Choice:
    """Apply `method` to `table`, whose rows are in ascending order of k."""
    ks = table["k"]
    signed = {
        index.name: table[index.name] * (1 if index.higher_is_better else -1) for index in voters
    }
    signed = {name: scores for name, scores in signed.items() if not np.isnan(scores).all()}
    if not signed:
        raise DegenerateClusteringError(
            "No k gave two clusters or more: check that the rows differ."
        )
    votes = {name: _find_maximum(scores) for name, scores in signed.items()}
    deficits = np.full(len(ks), np.inf)
    if method == "gap":  # the first k whose gap is within one standard error of the next
        criterion, errors = table["gap"], table["gap_error"]
        position = int(np.append(criterion[:-1] >= criterion[1:] - errors[1:], True).argmax())
    elif method == "stability":
        criterion, position = table["stability"], find_finest_stable(table["stability"], ks)
    elif method in ("auto", "elbow"):
        criterion = table["selection_score"] if method == "auto" else _compute_elbow_depths(table)
        position = _find_maximum(criterion)
        deficits = _compute_deficits(criterion, position)
    else:
        ranks = [(-scores).argsort(kind="stable").argsort() + 1 for scores in signed.values()]
        criterion = np.mean(ranks, axis=0) if method == "consensus" else table[method]
        position, n_votes = Counter(votes.values()).most_common(1)[0]
        if 2 * n_votes <= len(votes):
            position = int(np.lexsort((ranks[0], criterion))[0])
        for name in [name for name, vote in votes.items() if vote == position] or votes:
            deficits = np.minimum(deficits, _compute_deficits(table[name], position))
            if name == "silhouette":  # overlapping intervals are a tie
                low, high = table["silhouette_low"], table["silhouette_high"]
                deficits[(high >= low[position]) & (low <= high[position])] = 0
    deficits[position], order = np.inf, deficits.argsort(kind="stable")
    is_rival = (deficits <= MAX_RIVAL_DEFICIT) & (_compute_ratios(ks, position) >= MIN_RIVAL_RATIO)
    return Choice(
        position=position,
        criterion=criterion,
        votes={name: int(ks[vote]) for name, vote in votes.items()},
        near_ties=tuple(ks[deficits <= NEAR_TIE_FRACTION].tolist()),
        rivals=ks[order[is_rival[order]]][:MAX_RIVALS].tolist(),
        other_level_k=_find_other_level(table, position) if method == "auto" else None,
    )


def find_finest_stable(stabilities: np.ndarray, n_clusters: np.ndarray) -> int:
    """Return the position with the most clusters among the most stable.

    Unions of stable clusters are stable too, so the maximum alone would favor coarse clusterings.
    """
    stabilities = np.where(n_clusters > 1, np.nan_to_num(stabilities), -1)
    tied = np.flatnonzero(stabilities >= stabilities.max() - STABILITY_TIE)
    return int(max(tied, key=lambda position: (n_clusters[position], stabilities[position])))


def _find_maximum(scores: np.ndarray) -> int:
    return int(np.where(np.isnan(scores), -np.inf, scores).argmax())


def _compute_deficits(scores: np.ndarray, position: int) -> np.ndarray:
    """Return each score's relative difference from the one at `position`."""
    with np.errstate(all="ignore"):
        deficits = np.nan_to_num(np.abs(scores / scores[position] - 1), nan=np.inf)
    return np.where(scores == scores[position], 0, deficits)


def _compute_ratios(ks: np.ndarray, position: int) -> np.ndarray:
    return np.maximum(ks / ks[position], ks[position] / ks)


def _compute_elbow_depths(table: Table) -> np.ndarray:
    """Return the distance below its chord of the inertia curve, scaled to the unit square."""
    ks, inertias = table["k"], table["inertia"]
    chord = 1 - (ks - ks[0]) / (ks[-1] - ks[0])
    curve = (inertias - inertias[-1]) / (inertias[0] - inertias[-1] or 1)
    return np.nan_to_num(chord - curve)


def _find_other_level(table: Table, best: int) -> int | None:
    """Return the best-scoring k at a peak of the silhouette, over a factor 2 from the best k.

    The overall score rises almost monotonically through the levels of a hierarchy, whereas the
    silhouette peaks at each.
    """
    ks, scores, silhouettes = table["k"], table["overall"], table["silhouette"]
    is_eligible = _compute_ratios(ks, best) > 2
    is_eligible &= scores >= MIN_LEVEL_SCORE_FRACTION * scores[best]
    for position in sorted(
        np.flatnonzero(is_eligible).tolist(), key=lambda position: -scores[position]
    ):
        peak, at_double = silhouettes[position], silhouettes[ks[:-1].searchsorted(2 * ks[position])]
        nearby = silhouettes[_compute_ratios(ks, position) <= 2]
        if peak >= np.nanmax(nearby) and peak >= MIN_LEVEL_PROMINENCE * at_double:
            return int(ks[position])
    return None


def propose_ks(table: Table, choice: Choice, n_rows: int) -> list[int]:
    """Return the next k of the default search, or none when it has converged."""
    ks, scores = table["k"], table["overall"]  # which also rises to a hierarchy's finest level
    largest, limit = int(ks[-1]), min(MAX_DEFAULT_K, n_rows // MIN_ROWS_PER_CLUSTER)
    quarter, half = scores[ks.searchsorted([largest / 4, largest / 2])]
    is_near_best = _compute_deficits(scores, _find_maximum(scores)) <= NEAR_TIE_FRACTION
    finest = max(choice.position, int(np.flatnonzero(is_near_best).max(initial=0)))
    has_declined = quarter > half > scores[-1] < STOP_SCORE_FRACTION * scores[finest]
    if 2 * largest <= limit and (largest == MAX_LINEAR_K or not has_declined):
        return [2 * largest]
    if largest < limit and finest == len(ks) - 1:
        return [limit]
    peaks = ks[choice.position], ks[finest], choice.other_level_k
    return [
        round(math.sqrt(low * high))
        for low, high in zip(ks[:-1].tolist(), ks[1:].tolist(), strict=True)
        if (low in peaks or high in peaks) and high > max(low + 1, K_RESOLUTION * low)
    ]


def list_caveats(method: str, table: Table, choice: Choice) -> list[str]:
    """Return the notes on `choice` that the table supports."""
    ks, position, notes = table["k"], choice.position, []
    if choice.other_level_k is not None:
        kind = "coarser" if choice.other_level_k < ks[position] else "finer"
        notes.append(f"A {kind} level is also supported: k = {choice.other_level_k}.")
    if method == "elbow" and choice.criterion[position] < MIN_ELBOW_DEPTH:
        notes.append("The inertia decreases smoothly, so the elbow is weak.")
    if len(set(choice.votes.values())) > 1:
        preferences = ", ".join(f"{name} prefers {k}" for name, k in choice.votes.items())
        notes.append(f"The indices disagree: {preferences}.")
    if choice.near_ties:
        notes.append(f"Near tie with k = {', '.join(map(str, choice.near_ties))}.")
    if (silhouette := table["silhouette"][position]) < MIN_SILHOUETTE:
        notes.append(
            f"The clusters overlap heavily (silhouette {silhouette:.2f}), so k is weakly "
            "determined: consider how many clusters you can use."
        )
    if len(ks) > 1 and position == len(ks) - 1:
        notes.append("That is the largest k tried, and a larger one may be better.")
    elif len(ks) > 1 and position == 0 and ks[0] > 1:
        if method == "gap":
            notes.append("That is the smallest k tried: include k = 1 to test for no clusters.")
        elif ks[0] > 2:
            notes.append("That is the smallest k tried, and a smaller one may be better.")
        elif method != "auto":
            notes.append("That is the smallest k tried, which also tends to win if no k fits.")
    return notes
