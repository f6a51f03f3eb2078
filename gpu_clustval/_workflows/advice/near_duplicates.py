"""Near-duplicates: small groups of rows that are far nearer to each other than to any other row.

They are not independent observations. The space between such groups would pass for a density
minimum, and a row's nearest neighbor would always share its label.
"""

from dataclasses import replace

import numpy as np

from gpu_clustval._engine import (
    Array,
    compute_squared_norms,
    get_namespace,
    move_to_same_device,
    to_host,
)
from gpu_clustval._workflows.advice.batches import RowBatch, compute_squared_distances

# A larger group may be a cluster. The limit is the greater of a size and a fraction of all rows.
_MAX_GROUP_ROWS, _MAX_GROUP_FRACTION = 16, 1 / 2000
_MIN_GROUPS = 6  # in a cluster: one with fewer is a join of tight clusters
# Under a uniform density in d features, P(a distance is under r times the next) <= r ** d.
_MAX_GAP_RATIO, _MAX_GAP_PROBABILITY = 0.5, 0.02
_N_PROBES, _MIN_PROBE_FRACTION = 16, 0.25
_ROUNDING_ERROR = 1e-5  # of a squared distance, relative to the query's squared norm


def compute_max_group_sizes(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return each cluster's limit on a group, in a sample of `counts` of its `sizes` rows."""
    rates = counts / sizes
    expected = rates * max(_MAX_GROUP_ROWS, _MAX_GROUP_FRACTION * sizes.sum())
    return np.minimum(expected + 3 * np.sqrt(expected * (1 - rates)), counts / _MIN_GROUPS)


@np.errstate(all="ignore")  # noise rows may overflow, and then are in no group
def find_near_duplicates(batch: RowBatch, max_sizes: np.ndarray) -> np.ndarray:
    """Return the (tests, length) mask of the shuffled rows that repeat an earlier row.

    It skips the tests in which few of the first rows are in a group, which saves most of its cost.
    """
    batch = replace(batch, rows=batch.rows - batch.rows[:, :1])
    is_repeat = np.zeros(batch.rows.shape[:2], bool)
    probes = replace(batch, rows=batch.rows[:, :_N_PROBES])
    in_groups = to_host(_find_group_members(probes, batch, max_sizes).any(axis=2))
    n_probes = batch.counts.clip(max=_N_PROBES)
    tests = np.flatnonzero(in_groups.sum(axis=1) >= _MIN_PROBE_FRACTION * n_probes)
    if len(tests):
        batch = batch.select_tests(tests)
        is_member = _find_group_members(batch, batch, max_sizes[tests])
        positions = get_namespace(is_member).arange(is_member.shape[1])
        is_repeat[tests] = to_host((is_member & (positions < positions[:, None])).any(axis=2))
    return is_repeat


def _find_group_members(queries: RowBatch, batch: RowBatch, max_sizes: np.ndarray) -> Array:
    """Return the (tests, queries, length) mask of each query's group, empty if it has none.

    A group ends at the last gap in the query's sorted distances, within `max_sizes` rows.
    """
    xp, n_features = get_namespace(batch.rows), batch.rows.shape[2]
    squares = compute_squared_distances(queries.rows, batch.rows)
    squares += _ROUNDING_ERROR * compute_squared_norms(queries.rows)[:, :, None]
    squares = xp.where(batch.mask[:, None], squares, np.inf)
    nearest = xp.sort(squares, axis=2)[:, :, 1 : int(max_sizes.max()) + 2]  # without the query
    ratio = min(_MAX_GAP_RATIO, _MAX_GAP_PROBABILITY ** (1 / n_features))
    is_allowed = np.arange(2, nearest.shape[2] + 1) <= max_sizes[:, None, None]
    is_gap = nearest[:, :, :-1] < ratio**2 * nearest[:, :, 1:]
    is_gap &= move_to_same_device(is_allowed, is_gap) & queries.mask[:, :, None]
    limits = xp.where(is_gap, nearest[:, :, :-1], -1)
    return squares <= limits.max(axis=2, keepdims=True)
