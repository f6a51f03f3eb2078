"""The sentences that summarize a report. Clusters are named in the order of their tables."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpu_clustval._rendering.formatting import format_count, to_builtin
from gpu_clustval._rendering.table import Table

# Kaufman and Rousseeuw's scale for the mean silhouette.
_SEPARATIONS = ((0.7, "strong"), (0.5, "moderate"), (0.25, "weak"), (-np.inf, "very weak"))
_MAX_NAMED_CLUSTERS, _MAX_NAMED_PAIRS = 3, 2


def describe_silhouette(score: float, has_curved_clusters: bool) -> str:
    if has_curved_clusters:
        return f"The silhouette ({score:z.2f}) misjudges these non-convex clusters: use DBCV."
    separation = next(grade for minimum, grade in _SEPARATIONS if score > minimum)
    return f"Separation is {separation} (silhouette {score:z.2f})."


def describe_changes(tables: dict[str, Table], was_tested: bool) -> Iterator[str]:
    merges, splits = tables["merge_candidates"], tables["split_candidates"]
    if merges:
        pairs = [f"{row['cluster']!r} with {row['other']!r}" for row in merges[:_MAX_NAMED_PAIRS]]
        yield f"Consider merging {_join_phrases(pairs, len(merges))}."
    if splits:
        yield f"Consider splitting {format_clusters(splits['cluster'])}."
    if was_tested and not (merges or splits):
        yield "No merge or split is called for."
    if confusable := tables["confusable_pairs"]:
        pair = f"{confusable[0]['cluster']!r} and {confusable[0]['other']!r}"
        if len(confusable) == 1:
            yield f"Clusters {pair} overlap."
        else:
            yield f"{len(confusable):,} pairs overlap, most of all {pair}."
    if suspects := tables["suspects"]:
        yield f"Check the {format_count(len(suspects), 'suspected label error')}."


def format_clusters(labels: np.ndarray) -> str:
    """Return text such as "clusters 1, 2, 5 and 4 more"."""
    names = [repr(label) for label in to_builtin(labels[:_MAX_NAMED_CLUSTERS])]
    return f"cluster{'s' if len(labels) > 1 else ''} {_join_phrases(names, len(labels))}"


def _join_phrases(phrases: Sequence[str], count: int) -> str:
    *first, last = [*phrases, f"{count - len(phrases):,} more"] if count > len(phrases) else phrases
    return f"{', '.join(first)} and {last}" if first else last
