"""Each row's sum of distances to its own cluster, against the definition."""

from itertools import pairwise

import numpy as np
import pytest

from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.reductions import intra_cluster
from tests.backends import reference
from tests.backends.cases import (
    EUCLIDEAN,
    assert_close,
    compute_offsets,
    make_normal_rows,
    make_sorted_rows,
    move_to_backend,
)

SIZES = [770, 1, 0, 130, 1290, 5]  # rings of 3, 1, 0, 1, 5 and 1 panels


def check_intra_cluster_sums(backend, points):
    weights = np.ones(len(points.rows)) if points.weights is None else points.weights
    expected = [
        reference.compute_distances(points.rows[a:b], points.rows[a:b], EUCLIDEAN) @ weights[a:b]
        for a, b in pairwise(points.offsets)
        if b > a
    ]
    fractions = []
    result = backend.compute_intra_cluster_sums(
        move_to_backend(backend, points), EUCLIDEAN, fractions.append
    )
    assert_close(result, np.concatenate(expected), 1e-6)
    assert sum(fractions) == pytest.approx(1)


@pytest.mark.parametrize("weighted", [False, True])
def test_intra_cluster_sums(backend, weighted):
    check_intra_cluster_sums(
        backend, make_sorted_rows(make_normal_rows(sum(SIZES), 3), SIZES, weighted)
    )


def test_intra_cluster_sums_on_tensor_cores(device):
    sizes = [3, 700, 1, 40]
    points = make_sorted_rows(make_normal_rows(sum(sizes), 32), sizes, True)
    check_intra_cluster_sums(CudaBackend(tensor_cores=True), points)
    assert device.launched.count("tensor_sums") == 1


@pytest.mark.parametrize("size", [1, 128, 129, 640, 641, 10_000, 28_673, 100_000])
def test_rounds_cover_each_pair_with_distinct_outputs(size):
    sizes = np.array([7, size, 0, 900])
    first, *later = intra_cluster._plan_rounds(compute_offsets(sizes))
    pairs = [groups["queries"] @ groups["targets"] for groups in (first, *later)]
    assert pairs[0] + 2 * sum(pairs[1:]) == sizes @ sizes
    assert first["queries"].max() <= 128 * intra_cluster._MAX_SLICE_TILES
    for groups in later:
        assert len(set(groups["row_output"])) == len(set(groups["column_output"])) == len(groups)


@pytest.mark.parametrize("tensor_cores", [False, True])
@pytest.mark.parametrize("n_features", [2, 96])
def test_max_rows_fit_in_scratch_memory(device, planned_launches, tensor_cores, n_features):
    backend = CudaBackend(scratch_bytes=1 << 25, tensor_cores=tensor_cores)
    count = backend.get_max_intra_cluster_rows(n_features)
    points = move_to_backend(
        backend, make_sorted_rows(make_normal_rows(count, n_features), [count])
    )
    device.reset_counters()
    sums = backend.compute_intra_cluster_sums(points, EUCLIDEAN, lambda _: None)
    assert len(sums) == count > 30_000
    assert device.peak_bytes - device.live_bytes <= backend.scratch_bytes
