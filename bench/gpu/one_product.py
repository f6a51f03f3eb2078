"""The fraction of the exact silhouette's pairs that need only one float16 product. Needs no GPU.

The real kernels run in emulation on real embeddings, with duplicates as weights.
Clusters are sampled in proportion to their pairs. Each gets a tile of queries from its own rows and
from the rows for which it is the nearest other cluster.
"""

from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from bench.data import load_embeddings
from bench.gpu.cases import count_product_pairs
from bench.harness import Targets
from gpu_clustval._backends.base import Distance, QueryList, SortedRows
from gpu_clustval._backends.cuda.backend import CudaBackend
from tests.emulation import emulate_cupy

_QUERY_COUNT = 128


def measure_tile(queries: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the fraction of the queries that take one product, and the largest relative error."""
    import cupy

    centroid = np.average(rows, 0, weights).astype(np.float32)[None]
    rows_on_device, *others = map(cupy.asarray, (rows, centroid, weights))
    targets = SortedRows(rows_on_device, np.array([0, len(rows)]), *others)
    work = QueryList(cupy.arange(len(queries)), np.array([0, len(queries)]))
    backend, arguments = CudaBackend(tensor_cores=True), (targets, work, Distance("euclidean"))
    with count_product_pairs() as pairs:
        sums = backend.reduce_to_clusters(cupy.asarray(queries), *arguments).get()
    error = abs(sums / (cdist(queries, rows) @ weights) - 1).max()
    return 1 - pairs["rejected by one"] / pairs["one"], float(error)


def measure_fraction(k: int, tile_count: int, minimum: float | None, targets: Targets) -> None:
    rng, X = np.random.default_rng(0), load_embeddings()["X"]
    keys = X @ rng.normal(size=X.shape[1])
    _, first_indices, counts = np.unique(keys, return_index=True, return_counts=True)
    order = first_indices.argsort()  # the file's order, in which similar rows are adjacent
    X, labels, weights = (
        X[first_indices[order]],
        load_embeddings()[f"k{k}"][first_indices[order]],
        counts[order] * 1.0,
    )
    centroids = np.stack([X[labels == cluster].mean(axis=0) for cluster in range(k)])
    scores = X @ centroids.T
    scores[np.arange(len(X)), labels] = -np.inf
    neighbors, sizes = scores.argmax(axis=1), np.bincount(labels)
    intra_cluster_pairs = sizes**2 / 2  # each serves two rows
    pairs = intra_cluster_pairs + sizes * np.bincount(neighbors, minlength=k)

    results = []
    with emulate_cupy():
        measure_tile(X[:8], X[:8], weights[:8])  # the self-test's pairs are not counted below
        for cluster in rng.choice(k, tile_count, p=pairs / pairs.sum()):
            intra_cluster_count = round(
                _QUERY_COUNT * intra_cluster_pairs[cluster] / pairs[cluster]
            )
            members, external_queries = (
                np.flatnonzero(each == cluster) for each in (labels, neighbors)
            )
            queries = [
                rng.choice(members, intra_cluster_count),
                rng.choice(external_queries, _QUERY_COUNT - intra_cluster_count),
            ]
            results.append(measure_tile(X[np.concatenate(queries)], X[members], weights[members]))
    fractions, errors = np.transpose(results)
    standard_error = 100 * fractions.std(ddof=1) / tile_count**0.5
    detail = f"standard error {standard_error:.1f}, largest error of a sum {errors.max():.0e}"
    work = f"pairs that take one product, k = {k}"
    targets.record(work, 100 * fractions.mean(), "%", minimum=minimum, detail=detail)


BENCHMARKS = {
    "k = 10": partial(measure_fraction, 10, 10, 85),
    "k = 100": partial(measure_fraction, 100, 150, 85),
    "k = 1,000": partial(measure_fraction, 1000, 100, None),
}
