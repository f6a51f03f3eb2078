"""Sums on the tensor cores: on a GPU, and emulated for sm_75 and sm_80."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

from gpu_clustval._backends.base import Distance, QueryList, SortedRows
from gpu_clustval._backends.cuda import launcher as cuda_launcher
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.tensor import error_bound, sums
from gpu_clustval._errors import SlowPathWarning
from tests.backends import reference
from tests.backends.cases import (
    EUCLIDEAN,
    assert_close,
    check_cross_sums,
    check_reduce_to_clusters,
    make_normal_rows,
    make_query_list,
    make_sorted_rows,
    move_to_backend,
)

pytestmark = pytest.mark.filterwarnings("error::gpu_clustval._errors.SlowPathWarning")


@pytest.fixture
def tensor(tensor_backend, monkeypatch):
    """The backend, whose `rejected` lists each pass's product count and rejected fraction."""
    finish_pass = sums.finish_pass
    tensor_backend.rejected = []

    def finish_recorded(*arguments):
        result = finish_pass(*arguments)
        fraction = result.rejected_pair_count / max(result.pair_count, 1)
        tensor_backend.rejected.append((arguments[-1], fraction))
        return result

    check_small_reduction(tensor_backend)  # the self-test's passes are not recorded
    monkeypatch.setattr(sums, "finish_pass", finish_recorded)
    return tensor_backend


def uses_direct_kernel(tensor):
    return any(fraction > 0 for count, fraction in tensor.rejected if count == 3)


def check_intra_cluster_sums(backend, points):
    work = QueryList(np.arange(len(points.rows)), points.offsets)
    expected = reference.reduce_to_clusters(points.rows, points, work, EUCLIDEAN)
    result = backend.compute_intra_cluster_sums(
        move_to_backend(backend, points), EUCLIDEAN, lambda _: None
    )
    assert_close(result, expected, 1e-6)


def compute_relative_errors(backend, rows, points):
    work = QueryList(np.arange(len(rows)), np.array([0, len(rows)]))
    sent = (move_to_backend(backend, value) for value in (rows, points, work))
    expected = reference.reduce_to_clusters(rows, points, work, EUCLIDEAN)
    return backend.reduce_to_clusters(*sent, EUCLIDEAN).get() / expected - 1


def reduce_rank(rows):
    return rows[:, :10] @ make_normal_rows(10, rows.shape[1], seed=7)


def add_dominant_feature(rows):
    rows[:, 5] *= 300
    return rows


def add_outliers(rows):
    rows[[3, 40]] *= [[1e6], [1e-6]]
    return rows


def add_duplicates(rows):
    rows[1::4] = rows[::4]
    rows[2::4] = rows[::4] * 1.001
    return rows


DISTRIBUTIONS = {
    "low rank": reduce_rank,
    "dominant feature": add_dominant_feature,
    "duplicates": add_duplicates,
    "outliers": add_outliers,
    "heavy tails": lambda rows: rows * abs(rows[:, :1] / rows[:, 1:2]),
    "two distant modes": lambda rows: rows + np.float32(30) * (rows[:, :1] > 0),
    "five distinct rows": lambda rows: rows[np.arange(len(rows)) % 5],
    "binary": lambda rows: (rows > 1).astype(np.float32),
    "offset": lambda rows: rows + 1e4,
    "huge": lambda rows: rows * 1e15,
    "tiny": lambda rows: rows * 1e-15,
}


@pytest.mark.parametrize("shape", DISTRIBUTIONS)
def test_hard_data_meets_the_contract(tensor, shape):
    rows = DISTRIBUTIONS[shape](make_normal_rows(120, 96))
    points = make_sorted_rows(rows, [len(rows)], weighted=True)
    errors = compute_relative_errors(tensor, rows, points)
    assert abs(errors).max() < error_bound.ERROR_BUDGET / 3 and abs(errors.mean()) < 3e-7


def test_gaussian_rows_take_one_product(tensor):
    rows = make_normal_rows(300, 128)
    points = make_sorted_rows(rows, [300], weighted=True)
    check_reduce_to_clusters(tensor, rows, points, make_query_list(300, [40]))
    check_intra_cluster_sums(tensor, points)
    check_cross_sums(tensor, points, make_sorted_rows(rows[:100] + 0.1, [100]))
    assert {count for count, _ in tensor.rejected[:2]} == {1}
    assert max(fraction for _, fraction in tensor.rejected[:2]) == 0


def make_adversarial_rows(rounded_side):
    """Return queries and targets whose float16 remainders all point along the targets' one axis."""
    rng, signs = np.random.default_rng(0), np.resize([1.0, -1.0], 128)
    remainders = signs * 0.49 * 2.0**-10
    sides = np.resize([1.0, -1.0], 128)[:, None]
    queries = rng.permuted(np.tile(signs, (16, 1)), axis=1) * 1.125
    if rounded_side == "queries":
        queries, targets = (queries + 0.5 * signs) * 2 + 2 * remainders, sides * signs * 2
        queries = np.where(abs(queries) > 2, queries, queries - remainders)
    else:
        queries, targets = queries + 0.5 * signs, sides * (signs * 1.125 + remainders)
    points = make_sorted_rows(targets.astype(np.float32), [len(targets)])
    return queries.astype(np.float32), points


@pytest.mark.parametrize(
    ("rounded_side", "zeroed_spectrum"), [("queries", 0), ("targets", 1)], ids=["high", "low"]
)
def test_bound_without_one_of_its_terms_breaks_the_contract(
    tensor, monkeypatch, rounded_side, zeroed_spectrum
):
    queries, points = make_adversarial_rows(rounded_side)
    assert abs(compute_relative_errors(tensor, queries, points)).max() < 1e-6
    assert tensor.rejected == [(1, 1), (3, 0)]

    bound_square_errors = error_bound.bound_square_errors

    def bound_without_term(terms, spectra, *arguments):
        spectra[:, zeroed_spectrum] = 0
        return bound_square_errors(terms, spectra, *arguments)

    monkeypatch.setattr(error_bound, "bound_square_errors", bound_without_term)
    assert abs(compute_relative_errors(tensor, queries, points)).max() > error_bound.ERROR_BUDGET


@pytest.mark.parametrize("feature_count", [1536, 4096])
def test_truncation_error_is_bounded_for_many_features(tensor, feature_count):
    """Every product is positive, so the accumulator's truncation has one sign."""
    rows = 1 + 0.62 * make_normal_rows(40, feature_count)
    points = make_sorted_rows(rows, [40])
    uncentered = replace(points, centroids=np.zeros_like(points.centroids))
    check_reduce_to_clusters(tensor, rows, uncentered, make_query_list(40, [30]))


def test_one_target_gets_its_exact_distance(tensor):
    rows = 1 + 0.4 * make_normal_rows(101, 128)
    rows[:, 0] = np.append(np.linspace(1000, 1750, 100), 3000)
    target = SortedRows(rows[100:], np.array([0, 1]), np.zeros((1, 128), np.float32))
    assert abs(compute_relative_errors(tensor, rows[:100], target)).max() < 1e-6


@pytest.mark.parametrize("feature_count", [17, 33])
def test_odd_sizes_in_both_thread_orders(tensor, feature_count, request):
    if "cuda" not in request.node.callspec.params.values():
        request.getfixturevalue("device").both_orders = True
    sizes = [0, 1, 259]
    points = make_sorted_rows(make_normal_rows(sum(sizes), feature_count), sizes, weighted=True)
    check_reduce_to_clusters(tensor, points.rows, points, make_query_list(260, [3, 1, 129]))
    check_cross_sums(
        tensor, make_sorted_rows(make_normal_rows(131, feature_count, seed=1), [131]), points
    )
    check_intra_cluster_sums(tensor, points)
    assert max(fraction for _, fraction in tensor.rejected) < 0.01


def test_small_scratch_memory_slices_the_work(tensor):
    tensor.scratch_bytes = 1 << 12
    points = make_sorted_rows(make_normal_rows(290, 20), [20, 0, 270], weighted=True)
    check_reduce_to_clusters(tensor, points.rows, points, make_query_list(290, [7, 2, 200]))
    check_cross_sums(tensor, points, points)
    assert len(tensor.rejected) > 10


def test_sums_with_many_near_pairs_go_to_the_direct_kernel(tensor):
    rows = make_normal_rows(330, 32)
    rows[200:] = rows[200:202].repeat(65, axis=0)
    check_cross_sums(tensor, make_sorted_rows(rows[190:], [140]), make_sorted_rows(rows, [60, 270]))
    assert uses_direct_kernel(tensor)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_weights_beyond_float32_stay_on_the_tensor_cores(tensor, scale):
    numpy_form = make_sorted_rows(make_normal_rows(30, 32), [30], weighted=True)
    scaled = replace(numpy_form, weights=numpy_form.weights * scale)
    check_cross_sums(tensor, numpy_form, scaled)
    assert not uses_direct_kernel(tensor)


def check_small_reduction(backend):
    rows = make_normal_rows(20, 32)
    check_reduce_to_clusters(backend, rows, make_sorted_rows(rows, [20]), make_query_list(20, [20]))


@pytest.mark.parametrize("capability", ["75", "80"])
def test_self_test_runs_once(device, self_tests, capability):
    device.compute_capability = capability
    check_small_reduction(CudaBackend(tensor_cores=True))
    assert device.launched.count("tensor_sums") > 1
    device.reset_counters()
    check_small_reduction(CudaBackend(tensor_cores=True))
    assert device.launched.count("tensor_sums") == 1


@pytest.mark.parametrize(
    ("replacement", "message"), [("", "disagreed"), ("not C++;", "could not run")]
)
def test_failed_self_test_warns_once_and_falls_back(
    device, self_tests, monkeypatch, replacement, message
):
    read = cuda_launcher.read_source
    monkeypatch.setattr(
        cuda_launcher,
        "read_source",
        lambda name: read(name).replace(
            "if (near_masks[i]) rows.sums[i][1] = MAX_ADDEND;", replacement
        ),
    )
    with pytest.warns(SlowPathWarning, match=message):
        check_small_reduction(CudaBackend(tensor_cores=True))
    device.reset_counters()
    with warnings.catch_warnings(action="error"):
        check_small_reduction(CudaBackend(tensor_cores=True))
    assert "tensor_sums" not in device.launched


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, True),
        ({"features": 8}, False),
        ({"size": 4}, False),
        ({"dtype": "float64"}, False),
        ({"distance": Distance("manhattan")}, False),
        ({"capability": "70"}, False),
        ({"tensor_cores": False}, False),
    ],
    ids=str,
)
def test_kernel_is_selected_by_cost(device, planned_launches, change, expected):
    device.compute_capability = change.get("capability", "80")
    backend = CudaBackend(tensor_cores=change.get("tensor_cores"))
    size, distance = change.get("size", 16384), change.get("distance", EUCLIDEAN)
    rows = np.zeros((2 * size, change.get("features", 128)), change.get("dtype", "float32"))
    points = move_to_backend(backend, make_sorted_rows(rows, [size, size]))
    backend.reduce_to_clusters(
        points.rows, points, move_to_backend(backend, make_query_list(size, [size] * 2)), distance
    )
    backend.compute_cross_sums(points, points, distance)
    assert ("tensor_sums" in planned_launches) == expected
