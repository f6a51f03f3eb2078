"""The neighbor search on the tensor cores, against a stable sort of float64 distances."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpu_clustval._backends.base import Backend, Distance
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.launcher import Launcher
from gpu_clustval._backends.neighbors import NeighborSearch
from tests.backends.cases import make_normal_rows

pytestmark = pytest.mark.filterwarnings("error::gpu_clustval._errors.SlowPathWarning")


@pytest.fixture
def fallback_counts(monkeypatch):
    """List the query count of each search over stored tiles."""
    counts, find_neighbors = [], Backend.find_neighbors

    def record_search(backend, queries, *arguments):
        if backend.name == "cupy":
            counts.append(len(queries))
        return find_neighbors(backend, queries, *arguments)

    monkeypatch.setattr(Backend, "find_neighbors", record_search)
    return counts


def check_search(backend, queries, targets, neighbor_count, kind="euclidean"):
    fractions, search = [], NeighborSearch(Distance(kind), neighbor_count)
    uploaded = backend.asarray(queries), backend.asarray(targets)
    result = backend.find_neighbors(*uploaded, search, fractions.append)
    distances = cdist(queries, targets, kind)
    expected = distances.argsort(axis=1, kind="stable")[:, :neighbor_count]
    np.testing.assert_array_equal(result.indices.get(), expected)
    np.testing.assert_allclose(
        result.distances.get(), np.sort(distances)[:, :neighbor_count], 1e-13
    )
    assert sum(fractions) == pytest.approx(1)


@pytest.mark.parametrize(
    ("dtype", "feature_count", "target_count", "neighbor_count", "kind"),
    [
        ("float32", 70, 600, 16, "euclidean"),
        ("float64", 3, 300, 130, "sqeuclidean"),
        ("float32", 8, 5, 5, "euclidean"),
    ],
)
def test_one_product_finds_the_exact_neighbors(
    tensor_backend, fallback_counts, dtype, feature_count, target_count, neighbor_count, kind
):
    targets = make_normal_rows(target_count, feature_count, dtype) + 50
    check_search(tensor_backend, targets[:20], targets, neighbor_count, kind)
    assert fallback_counts == []


def test_slices_fit_the_scratch_memory(tensor_backend, fallback_counts):
    tensor_backend.scratch_bytes = 1 << 12
    rows = make_normal_rows(400, 5)
    check_search(tensor_backend, rows[:131], rows, 3)
    assert fallback_counts == []


def test_margin_covers_aligned_rounding_errors(tensor_backend):
    """Rounding to float16 moves the query away from its neighbor in every feature."""
    query = np.full((1, 64), 1 + 0.49 * 2.0**-10, np.float32)
    for index in (1, 2, 3):  # at least one is visited after the first round, which has no filter
        targets = np.zeros((200, 64), np.float32)
        targets[index] = 2 + 0.9 * 2.0**-10
        assert cdist(query.astype(np.float16), targets).argmin() != index
        check_search(tensor_backend, query, targets, 1)


def test_three_products_resolve_tight_clusters(tensor_backend, fallback_counts, monkeypatch):
    rows, product_counts, launch = make_normal_rows(2048, 4), set(), Launcher.launch
    rows[:800] = rows[:800] / 100 + 3

    def record_launch(*arguments, **keywords):
        product_counts.add(keywords.get("product_count"))
        launch(*arguments, **keywords)

    monkeypatch.setattr(Launcher, "launch", record_launch)
    check_search(tensor_backend, rows[::100], rows, 4)
    assert 3 in product_counts and fallback_counts == []


def test_overflowing_ties_fall_back_to_stored_tiles(tensor_backend, fallback_counts):
    rows = make_normal_rows(1100, 4)
    rows[300:] = 9
    check_search(tensor_backend, rows[298:303], rows, 4)
    assert fallback_counts == [3]


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_extreme_scales_and_outliers_are_exact(tensor_backend, scale):
    rows = make_normal_rows(300, 6)
    check_search(tensor_backend, rows[:4] * np.float32(scale), rows * np.float32(scale), 3)
    rows[1::50] *= scale
    check_search(tensor_backend, rows[[0, 2, 3]] if scale > 1 else rows[:4], rows, 3)


def test_device_memory_is_linear_in_the_rows(device):
    backend, rows = CudaBackend(tensor_cores=True), make_normal_rows(2000, 8)
    check_search(backend, rows[:128], rows, 2)
    assert device.peak_bytes < 4 * 128 * len(rows)
