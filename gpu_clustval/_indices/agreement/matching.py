"""Matched accuracy and purity: the fraction of correct rows after mapping clusters to classes."""

from typing import Any

import numpy as np

from gpu_clustval._indices.agreement.contingency import Contingency, build_contingency

# `_solve_dual` takes as long per counted row as SciPy does for this many cells, including zeros.
DUAL_CELLS_PER_ROW = 400


def matched_accuracy_score(
    labels_true: Any, labels_pred: Any, *, noise: Any = None, backend: str = "auto"
) -> float:
    """Compute the accuracy under the optimal one-to-one matching of clusters to classes.

    Each cluster is matched to one class at most, and each class to one cluster at most. The rows of
    an unmatched cluster count as errors. It is also called clustering accuracy. It ranges from
    0 to 1, and higher is better. It is not corrected for chance.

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
        The fraction of rows.

    Raises
    ------
    ValueError
        If the labelings differ in length, or a label is missing or fractional.

    See Also
    --------
    purity_score : Allows several clusters to match one class.
    adjusted_rand_score : Corrected for chance.

    References
    ----------
    M. Meila and D. Heckerman, "An experimental comparison of model-based clustering methods",
    Machine Learning 42, 2001.

    Examples
    --------
    >>> matched_accuracy_score(["cat", "cat", "dog", "dog"], [5, 5, 7, 9])
    0.75
    """
    return compute_matched_accuracy(build_contingency(labels_true, labels_pred, noise, backend))


def purity_score(
    labels_true: Any, labels_pred: Any, *, noise: Any = None, backend: str = "auto"
) -> float:
    """Compute the fraction of rows that belong to their cluster's majority class.

    It ranges from 0 to 1, and higher is better. Splitting a cluster never lowers it, so compare it
    only between clusterings with the same number of clusters.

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
        The fraction of rows.

    Raises
    ------
    ValueError
        If the labelings differ in length, or a label is missing or fractional.

    See Also
    --------
    matched_accuracy_score : Matches each class to at most one cluster.
    homogeneity_score : The entropy-based counterpart.

    References
    ----------
    C. D. Manning, P. Raghavan and H. Schuetze, "Introduction to Information Retrieval", section
    16.3, 2008.

    Examples
    --------
    >>> purity_score(["cat", "cat", "dog", "dog"], [5, 5, 7, 9])
    1.0
    """
    return compute_purity(build_contingency(labels_true, labels_pred, noise, backend))


def compute_purity(table: Contingency) -> float:
    majority_counts = np.zeros(table.columns.max() + 1, np.int64)
    np.maximum.at(majority_counts, table.columns, table.counts)
    return int(majority_counts.sum()) / table.total


def compute_matched_accuracy(table: Contingency) -> float:
    return compute_max_matching_weight(table.rows, table.columns, table.counts) / table.total


def compute_max_matching_weight(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> int:
    """Return the maximum total weight of cells of which no two share a row or a column."""
    n_cells = (int(rows.max()) + 1) * (int(columns.max()) + 1)
    solve = _solve_assignment if n_cells <= DUAL_CELLS_PER_ROW * int(weights.sum()) else _solve_dual
    return solve(rows, columns, weights)


def _solve_assignment(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> int:
    """SciPy matches every row, so each gets a dummy column. Weights add 1, as 0 means no edge."""
    from scipy.sparse import csgraph, csr_array, eye_array, hstack

    cells = csr_array((weights + 1.0, (rows.astype(np.int32), columns.astype(np.int32))))
    n_rows = cells.shape[0]
    cells = hstack([cells, eye_array(n_rows)], format="csr")
    matched = csgraph.min_weight_full_bipartite_matching(cells, maximize=True)
    return int(cells[matched].sum()) - n_rows


def _solve_dual(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> int:
    """Solve the dual problem. For 50,000 small clusters per side, it is 60x as fast as SciPy.

    The result is the minimum sum of row potentials u and column potentials v such that every cell
    has u + v >= weight. Call weight - u - v a cell's excess. Each round takes the cells of the
    maximum excess, and raises the potentials of their minimum vertex cover until the next-largest
    excess is reached. That is optimal by the decomposition theorem of Kao, Lam, Sung and Ting (SIAM
    Journal on Computing 31(1), 2001). A round at excess e needs only the cells of weight e or more,
    of which n rows have at most n / e.
    """
    order = np.argsort(-weights)
    # Numbered from the heaviest cell down, the vertices of each round's cells come first.
    rows, columns = _renumber_by_appearance(rows[order]), _renumber_by_appearance(columns[order])
    weights = np.append(weights[order], 0)
    negated = -weights
    u, v = np.zeros(rows.max() + 1, np.int64), np.zeros(columns.max() + 1, np.int64)
    level = weights[0]
    while level > 0:
        count = negated.searchsorted(-level, side="right")
        heavy_rows, heavy_columns = rows[:count], columns[:count]
        excess = weights[:count] - u[heavy_rows] - v[heavy_columns]
        is_maximal = excess == level
        next_level = excess.max(where=~is_maximal, initial=weights[count])
        if is_maximal.any():
            cover = _find_vertex_cover(heavy_rows[is_maximal], heavy_columns[is_maximal])
            u[cover[0]] += level - next_level
            v[cover[1]] += level - next_level
        level = next_level
    return int(u.sum() + v.sum())


def _renumber_by_appearance(vertices: np.ndarray) -> np.ndarray:
    """Renumber the vertices in the order of their first appearance."""
    firsts = np.full(vertices.max() + 1, len(vertices))
    np.minimum.at(firsts, vertices, np.arange(len(vertices)))
    return firsts.argsort().argsort().astype(np.int32)[vertices]


def _find_vertex_cover(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of a minimum vertex cover of these cells.

    Unit flows from a source through the rows and the columns to a sink make a maximum matching. By
    Konig's theorem, the cover is the rows that the source then cannot reach, and the columns that
    it can. SciPy's `maximum_bipartite_matching` would take minutes on a shuffled grid.
    """
    from scipy.sparse import csgraph, csr_array

    n_rows, n_columns = rows.max() + 1, columns.max() + 1
    source, sink = n_rows + n_columns, n_rows + n_columns + 1
    tails = [np.full(n_rows, source), rows, np.arange(n_rows, source)]
    heads = [np.arange(n_rows), columns + n_rows, np.full(n_columns, sink)]
    edges = np.concatenate(tails, dtype=np.int32), np.concatenate(heads, dtype=np.int32)
    network = csr_array((np.ones(len(edges[0]), np.int32), edges), shape=(sink + 1, sink + 1))
    residual = network - csgraph.maximum_flow(network, source, sink).flow
    reached = np.zeros(sink + 1, bool)
    reached[csgraph.breadth_first_order(residual > 0, source, return_predecessors=False)] = True
    return np.flatnonzero(~reached[:n_rows]), np.flatnonzero(reached[n_rows:source])
