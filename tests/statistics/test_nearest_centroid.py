"""The prefiltered nearest centroid equals that from float64 differences, at any scale."""

import numpy as np
import pytest

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.select import select_backend
from gpu_clustval._inputs.metrics import SQUARED_EUCLIDEAN
from gpu_clustval._statistics.centroids import CentroidDistances


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e4), (1e-25, 0), (1e-41, 0), (1e25, 0)])
@pytest.mark.parametrize("k", [1, 5, 70])
def test_near_ties_match_the_float64_reference(backend_name, k, scale, offset, dtype):
    rng = np.random.default_rng(0)
    centroids = scale * rng.normal(size=(k, 20)) + offset
    first, second = centroids[rng.integers(k, size=(2, 300))]
    fractions = 0.5 + rng.choice([-1, 1], (300, 1)) * 10 ** rng.uniform(-9, 0, (300, 1))
    rows = (first + fractions * (second - first)).astype(dtype)
    squares = ((rows[:, None].astype(np.float64) - centroids) ** 2).sum(axis=2)

    backend = select_backend(backend_name)
    with backend.activate():
        anchors = backend.asarray(centroids)
        table = CentroidDistances(backend, anchors, anchors * 0, SQUARED_EUCLIDEAN.distance, False)
        codes = to_host(table.assign_nearest(backend.asarray(rows)))
    assert np.all(squares[np.arange(300), codes] <= squares.min(axis=1) * (1 + 1e-12))
