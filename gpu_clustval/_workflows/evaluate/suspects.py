"""Likely label errors, by the normalized margin of a neighbor vote and a centroid classifier.

Only the rows with the lowest silhouettes are queried, so the search is linear in the rows.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Array, Dataset, RowBlock, RowSilhouettes, to_host
from gpu_clustval._indices.silhouette.sampled import compute_exact_rows
from gpu_clustval._workflows.evaluate.irregular_clusters import IrregularClusters

_N_NEIGHBORS, _RANK_EXPONENT = 30, 0.7
_CENTROID_WEIGHT, _MEMBERSHIP_EXPONENT = 1 / 3, 8
_QUERIES_PER_SUSPECT, _MIN_DISTANCE_COUNT = 10, 1 << 20
_MAX_SILHOUETTE = 0.5  # a row twice as far from every other cluster is not queried
_MAX_TILE_QUERIES = 4096


class Suspects(NamedTuple):
    indices: np.ndarray
    codes: np.ndarray
    better_codes: np.ndarray
    silhouettes: np.ndarray
    margins: np.ndarray

    @classmethod
    def create_empty(cls) -> "Suspects":
        return cls(*np.zeros((5, 0), int))


def find_suspects(
    data: Dataset, silhouettes: RowSilhouettes, irregular: IrregularClusters, count: int
) -> Suspects:
    """Return up to `count` rows with the most negative margins. Tiny clusters are skipped."""
    n_queries = max(_QUERIES_PER_SUSPECT * count, _MIN_DISTANCE_COUNT // data.n_rows)
    # A cluster whose silhouettes are all negative would otherwise take all queries.
    offsets = np.where(irregular.is_tiny, np.inf, -silhouettes.result.cluster_scores.clip(max=0))
    _, queries, values = engine.reduce_per_row(
        data,
        partial(_select_queries, n_queries, np.append(offsets, np.inf)),
        partial(_merge_queries, n_queries),
        silhouettes.values,
    )
    if not len(queries):
        return Suspects.create_empty()
    queries, values = np.sort(queries), values[queries.argsort()]
    codes = data.get_codes(queries)
    better_codes, margins = _compute_margins(data, queries, codes)
    order = margins.round(9).argsort(kind="stable")  # rounded, so that backends break ties alike
    is_catch_all = irregular.is_catch_all[codes[order]]  # such rows fill at most half of the list
    order = order[(margins[order] < 0) & (is_catch_all * is_catch_all.cumsum() <= count / 2)][
        :count
    ]
    if not silhouettes.is_exact and len(order):
        values[order] = engine.compute_index(data, compute_exact_rows, queries[order])[0]
    return Suspects(*(each[order] for each in (queries, codes, better_codes, values, margins)))


def _select_queries(
    count: int, offsets: np.ndarray, block: RowBlock, values: Array
) -> list[np.ndarray]:
    """Return the keys, row indices and silhouettes of the `count` rows with the lowest keys."""
    xp, keys = block.device.xp, values + block.device.asarray(offsets)[block.codes]
    if block.weights is not None:
        keys = xp.where(block.weights > 0, keys, np.inf)
    rows = xp.flatnonzero(keys < _MAX_SILHOUETTE)
    if len(rows) > count:
        rows = rows[keys[rows] <= xp.partition(keys[rows], count)[count]]
    return _merge_queries(
        count, [to_host(each) for each in (keys[rows], rows + block.start, values[rows])]
    )


def _merge_queries(count: int, *parts: list[np.ndarray]) -> list[np.ndarray]:
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = columns[0].argsort(kind="stable")[:count]
    return [column[order] for column in columns]


def _compute_margins(
    data: Dataset, queries: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's most probable other cluster, and P(own cluster) - P(that cluster)."""
    neighbors = engine.find_neighbors(data, min(_N_NEIGHBORS, data.n_rows - 1), queries)[0]
    candidates = data.get_codes(neighbors.ravel()).reshape(neighbors.shape)
    votes = (candidates < data.n_clusters) * data.get_weights(neighbors.ravel()).reshape(
        neighbors.shape
    )
    # A small cluster cannot fill the list, so its rows count only as many neighbors as it has.
    ranks = np.cumsum(votes > 0, axis=1).clip(1)
    votes *= (ranks < data.sizes[codes, None]) * ranks**-_RANK_EXPONENT
    votes /= votes.sum(axis=1, keepdims=True).clip(1e-300)
    if data.metric.has_coordinates:
        others, memberships = _compute_memberships(data, queries, codes)
        candidates = np.column_stack([candidates, codes, others])
        centroid_votes = _CENTROID_WEIGHT * np.column_stack([memberships, 1 - memberships])
        votes = np.hstack([(1 - _CENTROID_WEIGHT) * votes, centroid_votes])

    is_own, rows = candidates == codes[:, None], np.arange(len(queries))
    keys = np.unique(rows[:, None] * (data.n_clusters + 1) + candidates, return_inverse=True)[1]
    rivals = np.where(is_own, 0, np.bincount(keys.ravel(), votes.ravel())[keys])
    best = rivals.argmax(axis=1)
    return candidates[rows, best], (votes * is_own).sum(axis=1) - rivals[rows, best]


def _compute_memberships(
    data: Dataset, queries: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's nearest other centroid, and its own one's fuzzy c-means membership."""
    centroids, results = engine.compute_moments(data).centroids, []
    row_bytes = 64 * data.n_features
    n_rows = data.grant_memory(1 / 2, _MAX_TILE_QUERIES * row_bytes) // row_bytes
    for tile in engine.split_evenly(0, len(queries), n_rows):
        raw_rows = engine.read_rows(data, queries[tile], on_device=True).raw_rows
        nearest = engine.find_nearest(data.device, centroids, raw_rows, assigned=codes[tile])
        results.append([to_host(column) for column in nearest])
    others, other_squares, own_squares = map(np.concatenate, zip(*results, strict=True))
    with np.errstate(all="ignore"):
        odds = np.nan_to_num(own_squares / other_squares, nan=1) ** _MEMBERSHIP_EXPONENT
    return others, 1 / (1 + odds)
