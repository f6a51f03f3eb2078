"""Exact nearest neighbors in few features, from the shortlists of SciPy's k-d tree."""

from collections.abc import Callable

import numpy as np

from gpu_clustval._backends.cpu.threads import Workers
from gpu_clustval._backends.neighbors import Neighbors, NeighborSearch, select_nearest
from gpu_clustval._backends.rowwise import compute_paired_distances, map_to_sphere
from gpu_clustval._backends.segments import split_evenly

# Each kind of distance increases with the Minkowski distance of this order in the tree.
_ORDERS = {"euclidean": 2, "sqeuclidean": 2, "haversine": 2, "manhattan": 1, "chebyshev": np.inf}
# Beyond these, tiles of all pairs are faster.
_MAX_FEATURES, _MIN_QUERIES = 6, 512


def suits_kd_tree(queries: np.ndarray, search: NeighborSearch) -> bool:
    n_queries, n_features = queries.shape
    is_supported = search.distance.kind in _ORDERS
    return is_supported and n_features <= _MAX_FEATURES and n_queries >= _MIN_QUERIES


def search_kd_tree(
    workers: Workers,
    queries: np.ndarray,
    targets: np.ndarray,
    search: NeighborSearch,
    tile_bytes: int,
    progress_callback: Callable[[float], None],
) -> Neighbors:
    """Return the neighbors. A query with too many tied targets has the indices -1.

    There are at least 16 targets for each neighbor.
    """
    from scipy.spatial import KDTree

    k, distance = search.n_neighbors, search.distance
    is_geographic = distance.kind == "haversine"
    convert = map_to_sphere if is_geographic else np.asarray
    tree = KDTree(convert(targets.astype(np.float64, copy=False)))
    tolerance = 1e-14 if is_geographic else 2 * search.zero_tolerance**0.5
    shape = len(queries), k
    result = Neighbors(np.full(shape, -1), np.empty(shape))

    def search_chunk(pending: np.ndarray) -> None:
        for n_candidates in (k + 1, 2 * k + 8, min(8 * k + 64, len(targets))):
            rows = queries[pending].astype(np.float64)
            bounds, indices = tree.query(convert(rows), n_candidates, p=_ORDERS[distance.kind])
            # A shortlist is complete if its last entry is not tied with the k-th.
            is_complete = bounds[:, -1] > bounds[:, k - 1] * (1 + 1e-9) + tolerance
            indices, done = np.sort(indices[is_complete]), pending[is_complete]
            values = compute_paired_distances(rows[is_complete, None], targets[indices], distance)
            result.indices[done], result.distances[done] = select_nearest(values, search, indices)
            if not len(pending := pending[~is_complete]):
                return

    # In the tree's order, consecutive queries visit the same nodes.
    order = tree.indices if queries is targets else np.arange(len(queries))
    chunks = [order[chunk] for chunk in split_evenly(0, len(order), tile_bytes // (64 * (k + 8)))]
    for _ in workers.map(search_chunk, chunks):
        progress_callback(1 / len(chunks))
    return result
