"""The entropy-based agreement indices: mutual information, homogeneity and the V-measure."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_clustval._backends.segments import compute_offsets, split_evenly, split_segments
from gpu_clustval._indices.agreement.contingency import Contingency, build_contingency
from gpu_clustval._inputs.options import check_between, check_choice

AVERAGES: dict[str, Callable[[float, float], float]] = {
    "arithmetic": lambda a, b: (a + b) / 2,
    "geometric": lambda a, b: math.sqrt(a * b),
    "min": min,
    "max": max,
}
MAX_TILE_VALUES = 1 << 17


def normalized_mutual_info_score(
    labels_true: Any,
    labels_pred: Any,
    *,
    average_method: str = "arithmetic",
    noise: Any = None,
    backend: str = "auto",
) -> float:
    """Compute the normalized mutual information of two labelings.

    It is their mutual information divided by a mean of their entropies: 1 for equal partitions, and
    0 for independent ones. It is not corrected for chance, so many small clusters raise it.

    Parameters
    ----------
    labels_true : array-like of shape (n_samples,)
        Each row's true class, as numbers or strings.
    labels_pred : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings.
    average_method : {"arithmetic", "geometric", "min", "max"}, default "arithmetic"
        The mean of the two entropies that is the normalizer.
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
    adjusted_mutual_info_score : The same, corrected for chance.
    v_measure_score : The same under the arithmetic mean.

    References
    ----------
    N. X. Vinh, J. Epps and J. Bailey, "Information theoretic measures for clusterings comparison",
    Journal of Machine Learning Research 11, 2010.

    Examples
    --------
    >>> normalized_mutual_info_score([0, 0, 1, 1], [0, 1, 0, 1])
    0.0
    """
    check_choice("average_method", average_method, AVERAGES)
    table = build_contingency(labels_true, labels_pred, noise, backend)
    return compute_normalized_mutual_info(table, average_method)


def adjusted_mutual_info_score(
    labels_true: Any,
    labels_pred: Any,
    *,
    average_method: str = "arithmetic",
    noise: Any = None,
    backend: str = "auto",
) -> float:
    """Compute the mutual information of two labelings, corrected for chance.

    It is `(I - E) / (H - E)`, where I is the mutual information, E its expectation under random
    permutations, and H a mean of the two entropies. It is 1 for equal partitions and about 0 for
    unrelated ones, and may be negative.

    Parameters
    ----------
    labels_true : array-like of shape (n_samples,)
        Each row's true class, as numbers or strings.
    labels_pred : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings.
    average_method : {"arithmetic", "geometric", "min", "max"}, default "arithmetic"
        The mean of the two entropies that is the normalizer.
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
    normalized_mutual_info_score : The same, not corrected for chance.
    adjusted_rand_score : Also corrected for chance, by counting pairs.

    References
    ----------
    N. X. Vinh, J. Epps and J. Bailey, "Information theoretic measures for clusterings comparison",
    Journal of Machine Learning Research 11, 2010.

    Examples
    --------
    >>> round(adjusted_mutual_info_score([0, 0, 1, 1], [0, 1, 0, 1]), 6)
    -0.5
    """
    check_choice("average_method", average_method, AVERAGES)
    table = build_contingency(labels_true, labels_pred, noise, backend)
    return compute_adjusted_mutual_info(table, average_method)


def homogeneity_completeness_v_measure(
    labels_true: Any,
    labels_pred: Any,
    *,
    beta: float = 1.0,
    noise: Any = None,
    backend: str = "auto",
) -> tuple[float, float, float]:
    """Compute homogeneity, completeness and their harmonic mean at once.

    Each ranges from 0 to 1, and higher is better. None is corrected for chance.

    Parameters
    ----------
    labels_true : array-like of shape (n_samples,)
        Each row's true class, as numbers or strings.
    labels_pred : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings.
    beta : float, default 1.0
        The weight of completeness in the V-measure, relative to homogeneity.
    noise : label or list of labels, optional
        Exclude the rows that have such a label in either labeling. By default, none: not even -1.
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.

    Returns
    -------
    homogeneity : float
        The degree to which each cluster contains only one class.
    completeness : float
        The degree to which each class is contained in one cluster.
    v_measure : float
        Their harmonic mean, weighted by `beta`.

    Raises
    ------
    ValueError
        If the labelings differ in length, or a label is missing or fractional. Empty labels are an
        error too, but score 1 in `gpu_clustval.sklearn`.

    See Also
    --------
    adjusted_mutual_info_score : The V-measure, corrected for chance.

    References
    ----------
    A. Rosenberg and J. Hirschberg, "V-measure: a conditional entropy-based external cluster
    evaluation measure", EMNLP-CoNLL, 2007.

    Examples
    --------
    >>> homogeneity_completeness_v_measure([0, 0, 1, 1], [0, 1, 2, 3])[:2]
    (1.0, 0.5)
    """
    beta = _check_beta(beta)
    table = build_contingency(labels_true, labels_pred, noise, backend)
    return *_compute_homogeneity_completeness(table), compute_v_measure(table, beta)


def homogeneity_score(
    labels_true: Any, labels_pred: Any, *, noise: Any = None, backend: str = "auto"
) -> float:
    """Compute the degree to which each cluster contains only one true class.

    It is the mutual information divided by the entropy of the classes. It ranges from 0 to 1, and
    higher is better. Splitting a cluster never lowers it.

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
    completeness_score : The same with the labelings swapped.
    purity_score : The count-based counterpart.

    References
    ----------
    A. Rosenberg and J. Hirschberg, "V-measure: a conditional entropy-based external cluster
    evaluation measure", EMNLP-CoNLL, 2007.

    Examples
    --------
    >>> homogeneity_score([0, 0, 1, 1], [0, 1, 2, 3])
    1.0
    """
    return compute_homogeneity(build_contingency(labels_true, labels_pred, noise, backend))


def completeness_score(
    labels_true: Any, labels_pred: Any, *, noise: Any = None, backend: str = "auto"
) -> float:
    """Compute the degree to which each true class is contained in one cluster.

    It is the mutual information divided by the entropy of the clusters. It ranges from 0 to 1, and
    higher is better. One cluster of all rows scores 1.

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
    homogeneity_score : The same with the labelings swapped.
    homogeneity_completeness_v_measure : All three from one contingency table.

    References
    ----------
    A. Rosenberg and J. Hirschberg, "V-measure: a conditional entropy-based external cluster
    evaluation measure", EMNLP-CoNLL, 2007.

    Examples
    --------
    >>> completeness_score([0, 0, 1, 1], [0, 1, 2, 3])
    0.5
    """
    return compute_completeness(build_contingency(labels_true, labels_pred, noise, backend))


def v_measure_score(
    labels_true: Any,
    labels_pred: Any,
    *,
    beta: float = 1.0,
    noise: Any = None,
    backend: str = "auto",
) -> float:
    """Compute the harmonic mean of homogeneity and completeness.

    It is `(1 + beta) h c / (beta h + c)`. It ranges from 0 to 1, and higher is better. It is not
    corrected for chance.

    Parameters
    ----------
    labels_true : array-like of shape (n_samples,)
        Each row's true class, as numbers or strings.
    labels_pred : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings.
    beta : float, default 1.0
        The weight of completeness in the V-measure, relative to homogeneity.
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
    homogeneity_completeness_v_measure : All three from one contingency table.
    normalized_mutual_info_score : Equal to this with the default arguments.

    References
    ----------
    A. Rosenberg and J. Hirschberg, "V-measure: a conditional entropy-based external cluster
    evaluation measure", EMNLP-CoNLL, 2007.

    Examples
    --------
    >>> round(v_measure_score([0, 0, 1, 1], [0, 1, 2, 3]), 3)
    0.667
    """
    beta = _check_beta(beta)
    return compute_v_measure(build_contingency(labels_true, labels_pred, noise, backend), beta)


def _compute_entropy(counts: np.ndarray, totals: Any, total: int) -> float:
    """Return the mean of log(totals / counts) over the rows, without cancellation near 0."""
    return float(counts @ np.log1p((totals - counts) / counts)) / max(total, 1)


def compute_information(table: Contingency) -> tuple[float, float, float]:
    """Return the mutual information, and the entropies of the true and the predicted labels."""
    n = table.total
    true, predicted = (
        _compute_entropy(sums[sums > 0], n, n) for sums in (table.row_sums, table.column_sums)
    )
    # Subtracting from the smaller entropy gives the smaller rounding error.
    given = table.column_sums[table.columns] if true <= predicted else table.row_sums[table.rows]
    conditional = _compute_entropy(table.counts, given, n)
    return max(0.0, min(true, predicted) - conditional), true, predicted


def compute_normalized_mutual_info(table: Contingency, average: str = "arithmetic") -> float:
    mutual, true, predicted = compute_information(table)
    if true == predicted == 0:
        return 1.0
    return mutual / AVERAGES[average](true, predicted) if mutual else 0.0


def compute_adjusted_mutual_info(table: Contingency, average: str = "arithmetic") -> float:
    mutual, true, predicted = compute_information(table)
    if true == 0 or predicted == 0:
        return float(true == predicted)
    normalizer = AVERAGES[average](true, predicted)
    if math.isclose(mutual, normalizer, rel_tol=1e-14):
        return 1.0
    expected = _compute_expected_information(table)
    return (mutual - expected) / (normalizer - expected)


def _check_beta(beta: float) -> float:
    return 0.0 if beta == 0 else check_between("beta", beta, 0)


def compute_homogeneity(table: Contingency) -> float:
    return _compute_homogeneity_completeness(table)[0]


def compute_completeness(table: Contingency) -> float:
    return _compute_homogeneity_completeness(table)[1]


def compute_v_measure(table: Contingency, beta: float = 1.0) -> float:
    h, c = _compute_homogeneity_completeness(table)
    return (1 + beta) * h * c / (beta * h + c) if beta * h + c else 0.0


def _compute_homogeneity_completeness(table: Contingency) -> tuple[float, float]:
    mutual, true, predicted = compute_information(table)
    return mutual / true if true else 1.0, mutual / predicted if predicted else 1.0


def _compute_expected_information(table: Contingency) -> float:
    """Return the expected mutual information under random permutations of the labels.

    A cell's term depends only on its class's size a and its cluster's size b, so it is computed
    once for each distinct pair of sizes.
    """
    n, total = float(table.total), 0.0
    class_sizes, n_classes = _count_distinct_sizes(table.row_sums)
    cluster_sizes, n_clusters = _count_distinct_sizes(table.column_sums)
    for tile in split_evenly(0, len(class_sizes), MAX_TILE_VALUES // len(cluster_sizes)):
        a, b = map(np.ravel, np.meshgrid(class_sizes[tile], cluster_sizes, indexing="ij"))
        n_cells = np.outer(n_classes[tile], n_clusters).ravel()
        means = a * b / n
        # A cell's count is hypergeometric, and its tails beyond `margins` are below 1e-16.
        margins = 9 * np.sqrt(means * (1 - a / n) * (1 - b / n)) + 16
        lows = np.maximum(np.maximum(0, a + b - n), np.floor(means - margins))
        highs = np.minimum(np.minimum(a, b), means + margins)
        widths = (highs - lows).astype(np.int64) + 1
        # Cells with similar `widths` share a padded matrix.
        order = widths.argsort()
        max_values = max(MAX_TILE_VALUES, int(widths.max()))
        for group in split_segments(compute_offsets(widths[order]), max_values):
            cells = order[group.first : group.last]
            counts = lows[cells, None] + np.arange(widths[cells[-1]])
            terms = _compute_expected_terms(counts, a[cells, None], b[cells, None], n)
            total += n_cells[cells] @ terms
    return float(total) / n


def _count_distinct_sizes(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(sizes[sizes > 0].astype(np.float64), return_counts=True)


def _compute_expected_terms(
    counts: np.ndarray, a: np.ndarray, b: np.ndarray, n: float
) -> np.ndarray:
    """Return the mean of c log(n c / (a b)) over each row's consecutive counts c.

    It uses ratios of consecutive probabilities, since log-factorials of 1e9 keep only six digits.
    """
    previous = counts[:, :-1]
    probabilities = np.ones(counts.shape)
    ratios = np.maximum(a - previous, 0) * np.maximum(b - previous, 0)
    ratios /= (previous + 1) * (n - a - b + previous + 1)
    with np.errstate(under="ignore"):
        np.cumprod(ratios, axis=1, out=probabilities[:, 1:])
        terms = counts * np.log(np.maximum(counts, 1) * (n / (a * b)))
        return (probabilities * terms).sum(axis=1) / probabilities.sum(axis=1)
