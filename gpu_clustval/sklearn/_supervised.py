"""The indices that compare two labelings, with scikit-learn's signatures."""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

import gpu_clustval
from gpu_clustval._backends.arrays import is_sparse, to_host
from gpu_clustval._indices.agreement.contingency import Contingency, build_contingency
from gpu_clustval._indices.agreement.mutual_info import compute_information
from gpu_clustval._indices.agreement.pair_counting import (
    compute_fowlkes_mallows,
    compute_rand,
    count_pairs,
)
from gpu_clustval._inputs.labels.factorization import get_shape
from gpu_clustval._inputs.options import check_between


def _allow_empty_labels[Score: Callable[..., Any]](function: Score) -> Score:
    """scikit-learn scores empty labels like a single row."""

    @functools.wraps(function)
    def wrapper(labels_true: Any, labels_pred: Any, **keywords: Any) -> Any:
        if get_shape(labels_true) == get_shape(labels_pred) == (0,):
            labels_true, labels_pred, keywords["noise"] = [0], [0], None
        return function(labels_true, labels_pred, **keywords)

    wrapper.__module__ = __name__  # so that it can be pickled
    return cast(Score, wrapper)


adjusted_rand_score = _allow_empty_labels(gpu_clustval.adjusted_rand_score)
adjusted_mutual_info_score = _allow_empty_labels(gpu_clustval.adjusted_mutual_info_score)
normalized_mutual_info_score = _allow_empty_labels(gpu_clustval.normalized_mutual_info_score)
homogeneity_score = _allow_empty_labels(gpu_clustval.homogeneity_score)
completeness_score = _allow_empty_labels(gpu_clustval.completeness_score)
v_measure_score = _allow_empty_labels(gpu_clustval.v_measure_score)
homogeneity_completeness_v_measure = _allow_empty_labels(
    gpu_clustval.homogeneity_completeness_v_measure
)


def rand_score(
    labels_true: Any, labels_pred: Any, *, noise: Any = None, backend: str = "auto"
) -> float:
    """Compute the Rand index of two labelings.

    It is the fraction of pairs of rows on which the labelings agree. It ranges from 0 to 1,
    and higher is better. With many clusters it is near 1 by chance alone.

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
        If the labelings differ in length, or a label is missing or fractional.

    See Also
    --------
    adjusted_rand_score : The same, corrected for chance.
    pair_confusion_matrix : The counts of pairs.

    References
    ----------
    W. M. Rand, "Objective criteria for the evaluation of clustering methods", Journal of the
    American Statistical Association 66(336), 1971.

    Examples
    --------
    >>> rand_score([0, 0, 1, 1], [0, 0, 0, 1])
    0.5
    """
    return compute_rand(_build_table(labels_true, labels_pred, noise, backend))


def fowlkes_mallows_score(
    labels_true: Any, labels_pred: Any, *, noise: Any = None, backend: str = "auto"
) -> float:
    """Compute the Fowlkes-Mallows index of two labelings.

    It is the geometric mean of the precision and the recall of the pairs of rows that share a
    cluster. It ranges from 0 to 1, and higher is better.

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
        The index. It is 0 if no pair shares a cluster in both labelings.

    Raises
    ------
    ValueError
        If the labelings differ in length, or a label is missing or fractional.

    See Also
    --------
    pair_confusion_matrix : The counts of pairs.

    References
    ----------
    E. B. Fowlkes and C. L. Mallows, "A method for comparing two hierarchical clusterings", Journal
    of the American Statistical Association 78(383), 1983.

    Examples
    --------
    >>> round(fowlkes_mallows_score([0, 0, 1, 1], [0, 0, 0, 1]), 3)
    0.408
    """
    return compute_fowlkes_mallows(_build_table(labels_true, labels_pred, noise, backend))


def pair_confusion_matrix(
    labels_true: Any, labels_pred: Any, *, noise: Any = None, backend: str = "auto"
) -> np.ndarray:
    """Count the ordered pairs of rows by the labelings in which they share a cluster.

    Row 1 counts the pairs that share a true class, and column 1 those that share a cluster. Equal
    partitions give a diagonal matrix.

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
    ndarray of shape (2, 2)
        The counts, as int64. They add up to `n_samples * (n_samples - 1)`.

    Raises
    ------
    ValueError
        If the labelings differ in length, or a label is missing or fractional.

    See Also
    --------
    rand_score : The fraction of pairs on the diagonal.

    References
    ----------
    L. Hubert and P. Arabie, "Comparing partitions", Journal of Classification 2, 1985.

    Examples
    --------
    >>> pair_confusion_matrix([0, 0, 1, 1], [0, 0, 1, 2]).tolist()
    [[8, 0], [2, 2]]
    """
    pairs = count_pairs(_build_table(labels_true, labels_pred, noise, backend))
    return np.array(pairs, np.int64).reshape(2, 2)


def mutual_info_score(
    labels_true: Any,
    labels_pred: Any,
    *,
    contingency: Any = None,
    noise: Any = None,
    backend: str = "auto",
) -> float:
    """Compute the mutual information of two labelings, in nats.

    It is the reduction in the entropy of a row's class, given its cluster. It ranges from 0 to the
    smaller of the two entropies, and higher is better. It is not corrected for chance.

    Parameters
    ----------
    labels_true : array-like of shape (n_samples,)
        Each row's true class, as numbers or strings.
    labels_pred : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings.
    contingency : array-like or sparse matrix of shape (n_classes, n_clusters), optional
        Counts to use in place of the labels, which may then be None.
    noise : label or list of labels, optional
        Exclude the rows that have such a label in either labeling. By default, none: not even -1.
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.

    Returns
    -------
    float
        The mutual information.

    Raises
    ------
    ValueError
        If the labelings differ in length, or a label is missing or fractional, or `contingency` is
        not a matrix of counts.

    See Also
    --------
    normalized_mutual_info_score : The same, from 0 to 1.
    adjusted_mutual_info_score : The same, corrected for chance.

    References
    ----------
    T. M. Cover and J. A. Thomas, "Elements of Information Theory", chapter 2, 1991.

    Examples
    --------
    >>> round(mutual_info_score([0, 0, 1, 1], [1, 1, 0, 0]), 4)
    0.6931
    """
    if contingency is not None:
        return compute_information(_parse_contingency(contingency))[0]
    return compute_information(_build_table(labels_true, labels_pred, noise, backend))[0]


def contingency_matrix(
    labels_true: Any,
    labels_pred: Any,
    *,
    eps: float | None = None,
    sparse: bool = False,
    dtype: Any = np.int64,
    noise: Any = None,
    backend: str = "auto",
) -> Any:
    """Count the rows that each true class shares with each cluster.

    The matrix has a row per class and a column per cluster, both in sorted order.

    Parameters
    ----------
    labels_true : array-like of shape (n_samples,)
        Each row's true class, as numbers or strings.
    labels_pred : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings.
    eps : float, optional
        A number to add to every cell, which makes the matrix float.
    sparse : bool, default False
        Whether to return a CSR matrix. It is a CSR array if scikit-learn's `sparse_interface` is
        "sparray".
    dtype : data-type, default numpy.int64
        The type of the counts.
    noise : label or list of labels, optional
        Exclude the rows that have such a label in either labeling. By default, none: not even -1.
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.

    Returns
    -------
    ndarray or CSR matrix of shape (n_classes, n_clusters)
        The counts.

    Raises
    ------
    ValueError
        If the labelings differ in length, or a label is missing or fractional, or `eps` is
        negative or combined with `sparse=True`.

    See Also
    --------
    mutual_info_score : Takes it as `contingency`.
    pair_confusion_matrix : Counts pairs of rows.

    References
    ----------
    L. Hubert and P. Arabie, "Comparing partitions", Journal of Classification 2, 1985.

    Examples
    --------
    >>> contingency_matrix(["a", "a", "b", "b"], [0, 0, 0, 1]).tolist()
    [[2, 0], [1, 1]]
    """
    import scipy.sparse

    if eps is not None and sparse:
        raise ValueError("Cannot set 'eps' when sparse=True: omit one of them.")
    if eps:
        check_between("eps", eps, 0)
    table = _build_table(labels_true, labels_pred, noise, backend)
    rows = _rank_labels(table.classes)[table.rows]
    columns = _rank_labels(table.clusters)[table.columns]
    matrix_class = scipy.sparse.csr_array if _uses_sparse_arrays() else scipy.sparse.csr_matrix
    shape = len(table.classes), len(table.clusters)
    matrix = matrix_class((table.counts, (rows, columns)), shape=shape)
    if sparse:
        return matrix.astype(dtype)
    counts = matrix.toarray().astype(dtype, copy=False)
    return counts if eps is None else counts + eps


def _build_table(labels_true: Any, labels_pred: Any, noise: Any, backend: str) -> Contingency:
    if get_shape(labels_true) == get_shape(labels_pred) == (0,):
        return Contingency(*np.zeros((3, 0), np.int64))
    return build_contingency(labels_true, labels_pred, noise, backend)


def _parse_contingency(matrix: Any) -> Contingency:
    import scipy.sparse

    matrix = matrix if is_sparse(matrix) else np.asarray(to_host(matrix))
    if matrix.ndim == 2:
        rows, columns, values = scipy.sparse.find(matrix)
        if np.isfinite(values).all() and (values >= 0).all():
            counts = values.astype(np.int64)  # as scikit-learn does, which drops any `eps`
            is_nonzero = counts > 0
            if is_nonzero.any():
                return Contingency(rows[is_nonzero], columns[is_nonzero], counts[is_nonzero])
    raise ValueError("contingency must be a matrix of counts, as `contingency_matrix` returns.")


def _rank_labels(labels: np.ndarray) -> np.ndarray:
    """Return each label's rank in sorted order. Categorical labels are in their declared order."""
    try:
        return labels.argsort().argsort()
    except TypeError:  # labels of mixed types have no order
        return np.arange(len(labels))


def _uses_sparse_arrays() -> bool:
    sklearn = sys.modules.get("sklearn")
    return sklearn is not None and sklearn.get_config().get("sparse_interface") == "sparray"
