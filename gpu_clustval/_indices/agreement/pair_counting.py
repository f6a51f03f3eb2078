"""The indices that count the pairs of rows on which two labelings agree."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._indices.agreement.contingency import Contingency, build_contingency

# Squares of counts up to this value sum without int64 overflow, for any total below 2 ** 42.
MAX_INT64_COUNT = 1 << 20


def adjusted_rand_score(
    labels_true: Any, labels_pred: Any, *, noise: Any = None, backend: str = "auto"
) -> float:
    """Compute the adjusted Rand index of two labelings.

    It is the fraction of pairs of rows on which the labelings agree, corrected for chance.
    It is 1 for equal partitions, about 0 for unrelated ones, and at least -0.5.

    Parameters
    ----------
    labels_true : array-like of shape (n_samples,)
        Each row's true class, as numbers or strings.
    labels_pred : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings.
    noise : label or list of labels, optional
        Exclude the rows that have such a label in either labeling. By default, none: not even -1.
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.

    Returns
    -------
    float
        The index.

    Raises
    ------
    ValueError
        If the labelings differ in length, or a label is missing or fractional. Empty labels are an
        error too, but score 1 in `gpu_clustval.sklearn`.

    See Also
    --------
    adjusted_mutual_info_score : Also corrected for chance, and weights small clusters more.
    matched_accuracy_score : The fraction of correctly assigned rows.

    References
    ----------
    L. Hubert and P. Arabie, "Comparing partitions", Journal of Classification 2, 1985.

    Examples
    --------
    >>> adjusted_rand_score([0, 0, 1, 1], ["b", "b", "a", "a"])
    1.0
    """
    return compute_adjusted_rand(build_contingency(labels_true, labels_pred, noise, backend))


class PairCounts(NamedTuple):
    """Ordered pairs of distinct rows, by the labelings in which they share a cluster."""

    neither: int
    only_predicted: int
    only_true: int
    both: int


def count_pairs(table: Contingency) -> PairCounts:
    both, true, predicted = map(
        _count_pairs_within, (table.counts, table.row_sums, table.column_sums)
    )
    neither = table.total * (table.total - 1) - (true + predicted - both)
    return PairCounts(neither, predicted - both, true - both, both)


def _count_pairs_within(sizes: np.ndarray) -> int:
    """Return the exact number of ordered pairs within groups of these sizes."""
    small = sizes[sizes <= MAX_INT64_COUNT]
    large = sizes[sizes > MAX_INT64_COUNT].tolist()
    return int(small @ (small - 1)) + sum(size * (size - 1) for size in large)


def compute_rand(table: Contingency) -> float:
    pairs = count_pairs(table)
    return (pairs.both + pairs.neither) / sum(pairs) if table.total > 1 else 1.0


def compute_adjusted_rand(table: Contingency) -> float:
    neither, only_predicted, only_true, both = count_pairs(table)
    if only_predicted == only_true == 0:
        return 1.0
    numerator = 2 * (both * neither - only_true * only_predicted)
    n_pairs = table.total * (table.total - 1)
    return numerator / (numerator + (only_true + only_predicted) * n_pairs)


def compute_fowlkes_mallows(table: Contingency) -> float:
    _, only_predicted, only_true, both = count_pairs(table)
    return both / math.sqrt((both + only_predicted) * (both + only_true)) if both else 0.0
