"""The design effect of duplicate rows: the factor by which they inflate a mean's variance.

A copy of a row adds no evidence, so each significance test divides its counts by this factor.
"""

import numpy as np

from gpu_clustval._engine import Array, is_sparse

# A row with more than this multiple of the median count is a point mass, such as a default value.
# That is drift to detect, so its further copies count as evidence.
_MAX_RELATIVE_COUNT = 10
# A batch that has collapsed to a few distinct rows still counts as this many.
_MIN_EFFECTIVE_ROWS = 20
# A feature with at most this many values is discrete.
_MAX_DISCRETE_VALUES = 10


def flag_zero_rows(rows: Array) -> np.ndarray:
    return ((rows != 0).sum(axis=1) if is_sparse(rows) else rows.any(axis=1)) == 0


def group_duplicate_rows(rows: Array) -> np.ndarray:
    """Return an id for each host row. Equal rows share one, and ids count up from 0.

    Each zero vector has its own id, since it represents a separate missing value.
    """
    if is_sparse(rows):
        indices, values = (np.split(a, rows.indptr[1:-1]) for a in (rows.indices, rows.data))
        contents = (a.tobytes() + b.tobytes() for a, b in zip(indices, values, strict=True))
    else:
        contents = (row.tobytes() for row in rows)
    keys = np.fromiter(map(hash, contents), np.int64)
    keys = np.where(flag_zero_rows(rows), np.arange(len(keys)), keys)
    _, first_indices, ids = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices.argsort().argsort()[ids]  # in row order, since hashes vary by process


def estimate_baseline_design_effect(rows: Array, group_ids: np.ndarray) -> float:
    """Return the design effect of a baseline in which most rows are copies, and otherwise 1.

    Equal rows are independent draws if they are a minority, if each recurs very often, or if the
    features allow so few distinct rows that 1% of them could coincide.
    """
    counts = np.bincount(group_ids)
    if np.median(counts[group_ids]) < 2 or np.median(counts) > _MAX_RELATIVE_COUNT:
        return 1.0
    if not is_sparse(rows):
        value_counts = 1 + np.count_nonzero(np.diff(np.sort(rows, axis=0), axis=0), axis=0)
        if np.log(value_counts[value_counts > _MAX_DISCRETE_VALUES]).sum() < np.log(
            100 * len(rows)
        ):
            return 1.0
    return _compute_kish_effect(group_ids)


def estimate_design_effect(
    group_ids: np.ndarray, baseline_counts: np.ndarray, rng: np.random.Generator
) -> float:
    """Return a batch's design effect over that of as many rows of the baseline.

    `baseline_counts` has the count of each distinct baseline row. Rows of discrete features
    coincide as often in both, and so count as independent.
    """
    n_rows, baseline_ids = len(group_ids), np.arange(len(baseline_counts)).repeat(baseline_counts)
    sample = rng.permutation(baseline_ids)[:n_rows]
    expected = extrapolate_design_effect(_compute_kish_effect(sample), len(sample), n_rows)
    return max(1, min(_compute_kish_effect(group_ids) / expected, n_rows / _MIN_EFFECTIVE_ROWS))


def extrapolate_design_effect(effect: float, sample_size: int, n_rows: int) -> float:
    """Return the design effect of `n_rows` rows, given that of a random sample of them."""
    return 1 + (effect - 1) * n_rows / sample_size


def select_independent_rows(group_ids: np.ndarray, design_effect: float) -> np.ndarray:
    """Return the indices of one in `design_effect` copies of each row, and at least one."""
    counts, order = np.bincount(group_ids), group_ids.argsort(kind="stable")
    copy_numbers = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    kept_counts = np.maximum(1, np.rint(counts / design_effect))
    return np.sort(order[copy_numbers < kept_counts.repeat(counts)])


def _compute_kish_effect(group_ids: np.ndarray) -> float:
    """Return the mean count of a row's copies, itself included (Kish, 1965), winsorized."""
    counts = np.unique(group_ids, return_counts=True)[1]
    capped = np.minimum(counts, _MAX_RELATIVE_COUNT * np.median(counts))
    return float(counts @ capped) / len(group_ids)
