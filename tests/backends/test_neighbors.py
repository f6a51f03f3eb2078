"""`Backend.find_neighbors`, on every backend."""

import numpy as np
import pytest

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Distance
from gpu_clustval._backends.neighbors import NeighborSearch
from tests.backends import reference
from tests.neighbors.checks import sort_neighbors


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", ["euclidean", "sqeuclidean", "manhattan"])
@pytest.mark.parametrize("n_queries", [None, 3, 130])
def test_neighbors_are_ordered_by_distance_and_index(backend, dtype, kind, n_queries):
    backend.limit_temporaries(1 << 22, strict=True)  # several tiles on each side
    rng, distance = np.random.default_rng(0), Distance(kind)
    targets = (rng.integers(9, size=(300, 3)) / 4 + 1000).astype(dtype)
    queries = targets if n_queries is None else targets[:n_queries] + rng.choice([0, 0.5], 3)
    queries, device_targets = queries.astype(dtype), backend.asarray(targets)
    device_queries = device_targets if n_queries is None else backend.asarray(queries)
    fractions = []
    indices, distances = backend.find_neighbors(
        device_queries, device_targets, NeighborSearch(distance, 7), fractions.append
    )
    expected = sort_neighbors(reference.compute_distances(queries, targets, distance), 7)
    np.testing.assert_array_equal(to_host(indices), expected[0])
    np.testing.assert_allclose(to_host(distances), expected[1], 1e-12)
    assert sum(fractions) == pytest.approx(1)


def test_distances_within_zero_tolerance_are_tied_at_zero(backend):
    targets = backend.asarray(np.append(np.arange(5, 0, -1) * 1e-4, np.arange(1, 96))[:, None])
    search = NeighborSearch(Distance("sqeuclidean"), 3, zero_tolerance=1e-6)
    indices, distances = backend.find_neighbors(targets[4:5], targets, search, lambda _: None)
    assert (to_host(indices).tolist(), to_host(distances).tolist()) == ([[0, 1, 2]], [[0, 0, 0]])
