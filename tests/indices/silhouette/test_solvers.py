"""Every exact solver gives the values and neighbors of the definition."""

import sys
import traceback

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_clustval as cv
from gpu_clustval._backends.base import Distance
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.products import pack_rows
from gpu_clustval._indices.base import run_index
from gpu_clustval._indices.silhouette.solvers.bounds import Candidates, build_bounds
from gpu_clustval._indices.silhouette.solvers.covariance_bounds import add_covariance_bounds
from gpu_clustval._indices.silhouette.solvers.pruned import reduce_pairs
from gpu_clustval._inputs.options import Options
from gpu_clustval._statistics import centroids
from tests import reference
from tests.solvers import EUCLIDEAN_SOLVERS, SOLVERS, compute_score_by, compute_silhouette_by
from tests.support import assert_silhouette, get_tolerances, make_blobs, make_irregular_clusters

SOLVER_FUNCTIONS = {"solve_by_brute_force", "solve_by_pruning", "solve_by_prefix_sums"}


def record_call_stacks(call):
    """Return the names of the package's frames, outermost first, at each call in this thread."""
    package, stacks = cv.__path__[0], set()

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
            names = [code.co_name for code in codes if code.co_filename.startswith(package)]
            # A comprehension has no frame from Python 3.12 on.
            stacks.add(tuple(name for name in names[::-1] if not name.endswith("comp>")))

    previous = sys.getprofile()
    sys.setprofile(record)
    try:
        call()
    finally:
        sys.setprofile(previous)
    return stacks


@st.composite
def generate_clusterings(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    n, d, k = (
        draw(st.integers(30, 400)),
        draw(st.sampled_from([1, 2, 3, 17, 40])),
        draw(st.integers(2, 14)),
    )
    labels = np.append(np.arange(k), rng.choice(k, n - k, p=rng.dirichlet(np.ones(k))))
    noise = rng.standard_t(draw(st.sampled_from([1.5, 4, 100])), size=(n, d))
    noise *= rng.lognormal(size=(k, 1))[labels] * draw(st.sampled_from([1, 0.5])) ** np.arange(d)
    X = rng.normal(size=(k, d))[labels] * draw(st.sampled_from([0, 1, 4, 1e4])) + noise
    if draw(st.booleans()):
        X[n // 2 :] = X[: n - n // 2]
    X = (X + draw(st.sampled_from([0, 1e3]))) * draw(st.sampled_from([1, 1e-12, 1e9]))
    return X.astype(draw(st.sampled_from([np.float32, np.float64]))), labels


@pytest.mark.parametrize("solver", EUCLIDEAN_SOLVERS)
@given(generate_clusterings())
def test_euclidean_solvers_match_definition(solver, clustering):
    X, labels = clustering
    actual = compute_silhouette_by(solver, X, labels)
    assert_silhouette(actual, X, labels)
    means, rows = (
        reference.compute_mean_distances(reference.to_extended(X), labels),
        np.arange(len(X)),
    )
    means[rows, labels] = np.inf
    assert np.all(means[rows, actual.neighbor] <= means.min(axis=1) * (1 + get_tolerances(X)[0]))


@given(generate_clusterings(), st.sampled_from([0, 1, 8, 99]))
def test_bounds_enclose_mean_distances(clustering, rank):
    X, labels = clustering

    def check(stats):
        with stats.open_partitions() as partitions:
            partition = partitions.load_if_single()
        ranks = np.full(stats.clustering.n_clusters, min(rank, stats.clustering.n_features))
        bounds = add_covariance_bounds(stats.context.backend, partition, build_bounds(stats), ranks)
        truth = (
            reference.compute_mean_distances(
                reference.to_extended(partition.points.rows), partition.compute_local_codes()
            )
            ** 2
        )
        packed = pack_rows(np, partition.points.rows, bounds.center)
        mu = np.maximum(packed @ bounds._prefilter_table.product.T, bounds._prefilter_table.min_mu)
        rows, clusters = np.indices(truth.shape).reshape(2, -1)
        all_pairs = Candidates(rows, clusters, mu.ravel())
        assert np.all(bounds.compute_lower_bounds(all_pairs) <= truth.ravel() + 1e-37)
        assert np.all(bounds.compute_upper_bounds(mu.ravel(), clusters) >= truth.ravel())
        if bounds.factors is not None:
            subset = np.flatnonzero(bounds.factors.sizes[clusters])
            pairs = rows[subset], clusters[subset], Distance("squared_dot")
            projections = reduce_pairs(stats.context.backend, packed, bounds.factors, *pairs)
            assert np.all(
                bounds.compute_lower_bounds(all_pairs.take(subset), projections)
                <= truth.ravel()[subset] + 1e-37
            )

    run_index(check, X, labels, Options(), None)


@given(generate_clusterings(), st.integers(-40, 40), st.integers(0, 1000))
def test_invariance_to_permutation_relabeling_offset_and_scale(clustering, exponent, offset):
    X, labels = clustering
    # Integers can be shifted and scaled without rounding.
    X = np.rint(X / np.abs(X).max() * 4096)
    order = np.random.default_rng(offset).permutation(len(X))
    moved = np.ldexp(X[order] + 1000 * offset, exponent)
    before, after = (
        cv.silhouette_samples(X, labels),
        cv.silhouette_samples(moved, 99 - labels[order]),
    )
    assert np.abs(before[order] - after).max() <= 2 * get_tolerances(X)[0]


@pytest.mark.parametrize("solver", EUCLIDEAN_SOLVERS)
@pytest.mark.parametrize(("d", "dtype"), [(3, np.float64), (40, np.float32)])
def test_each_solver_on_each_backend(solver, d, dtype, backend_name):
    X, labels = make_irregular_clusters(400, d, dtype)
    weights = np.random.default_rng(0).integers(1, 3, len(X))
    assert_silhouette(compute_silhouette_by(solver, X, labels, backend=backend_name), X, labels)
    actual = compute_silhouette_by(
        solver, X, labels, sample_weight=weights, backend=backend_name
    ).samples
    repeated = reference.compute_silhouette(X.repeat(weights, axis=0), labels.repeat(weights))[0]
    assert np.abs(actual.repeat(weights) - repeated).max() <= get_tolerances(X)[0]


@given(generate_clusterings())
def test_prefix_sums_match_manhattan_definition(clustering):
    assert_silhouette(
        compute_silhouette_by("prefix_sums", *clustering, metric="manhattan"),
        *clustering,
        "manhattan",
    )


def test_prefix_sums_on_each_backend(backend_name):
    X, labels = make_irregular_clusters(200, 3)
    X[labels > 3] += 1e9
    assert_silhouette(
        compute_silhouette_by("prefix_sums", X, labels, metric="manhattan", backend=backend_name),
        X,
        labels,
        "manhattan",
    )
    weighted = compute_score_by(
        "prefix_sums", X[:, 0], labels, sample_weight=np.full(200, 2), backend=backend_name
    )
    assert weighted == pytest.approx(
        reference.compute_silhouette(X[:, 0].repeat(2), labels.repeat(2))[1], abs=1e-12
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_clusters_that_span_tiles(solver, monkeypatch):
    small = type(NumpyBackend.hardware)(2048, 32, 1, 1.0, 1.0, 1e6)
    monkeypatch.setattr(NumpyBackend, "hardware", small)
    X, labels = make_irregular_clusters(300, 1 if solver == "prefix_sums" else 4)
    assert_silhouette(compute_silhouette_by(solver, X, labels), X, labels)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tied_neighbors_resolve_to_lowest_code(solver, dtype, backend_name):
    x = np.array([0, 0, 0, 3, 4, 7, -3, -4, -7], dtype)
    for labels in ([0, 0, 0, 1, 1, 1, 2, 2, 2], [0, 0, 0, 2, 2, 2, 1, 1, 1]):
        assert compute_silhouette_by(solver, x, labels, backend=backend_name).neighbor[
            :3
        ].tolist() == [
            1,
            1,
            1,
        ]


@pytest.mark.parametrize(
    ("data", "metric", "expected"),
    [
        (lambda: make_blobs(20_000, 16, 50), "euclidean", "solve_by_pruning"),
        (lambda: make_blobs(6000, 16, 3, spread=0), "euclidean", "solve_by_brute_force"),
        (lambda: make_blobs(150, 4, 3), "euclidean", "solve_by_brute_force"),
        (lambda: make_blobs(20_000, 4, 10), "manhattan", "solve_by_prefix_sums"),
        (lambda: make_blobs(50_000, 1, 3), "euclidean", "solve_by_prefix_sums"),
        (lambda: make_blobs(2000, 16, 1000), "manhattan", "solve_by_brute_force"),
    ],
)
def test_planner_selects_expected_solver(data, metric, expected):
    X, labels = data()
    stacks = record_call_stacks(lambda: cv.silhouette_score(X, labels, metric=metric))
    assert {
        stack[-1] for stack in stacks if stack[-2:-1] == ("compute_exact_silhouettes",)
    } & SOLVER_FUNCTIONS == {expected}


@pytest.mark.parametrize(
    ("data", "metric", "expected"),
    [
        (lambda: make_blobs(6000, 16, 3, spread=0), "euclidean", "_solve_pair"),
        (lambda: make_blobs(20_000, 4, 10), "manhattan", "solve_by_prefix_sums"),
        (lambda: make_blobs(12_000, 16, 5), "euclidean", "find_nearest_clusters"),
        (lambda: make_blobs(12_000, 32, 12, spread=0.5), "euclidean", "add_covariance_bounds"),
        (lambda: [a.repeat(300, 0) for a in make_blobs(24, 8, 3)], "euclidean", "_recenter_groups"),
    ],
)
def test_single_partition_call_stack_is_shallow(data, metric, expected):
    """n_jobs=1 keeps all frames in the profiled thread."""
    X, labels = data()
    stacks = record_call_stacks(lambda: cv.silhouette_score(X, labels, metric=metric, n_jobs=1))
    assert any(expected in stack for stack in stacks)
    assert not any("solve_partitions" in stack for stack in stacks)
    deepest = max(
        (stack for stack in stacks if {*SOLVER_FUNCTIONS, "plan_pruning"} & set(stack)), key=len
    )
    assert len(deepest[deepest.index("compute_score") :]) <= 13, deepest


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("d", [2, 384])
@pytest.mark.parametrize("solver", ["brute_force", "pruned"])
def test_few_distinct_rows_meet_accuracy_contract(solver, d, dtype):
    """Rounding errors do not average out here, and most pairs are near pairs."""
    points, labels = make_blobs(12, d, 3, spread=2, dtype=dtype)
    points[6:] = points[:6] + dtype(1e-3)
    actual = compute_silhouette_by(solver, points.repeat(300, axis=0), labels.repeat(300))
    means = reference.compute_mean_distances(reference.to_extended(points), labels)
    intra = means[range(12), labels] * 1200 / 1199
    means[range(12), labels] = np.inf
    values = (means.min(axis=1) - intra) / np.maximum(means.min(axis=1), intra)
    row_tolerance, mean, _ = get_tolerances(points)
    assert np.abs(actual.samples - values.repeat(300)).max() <= row_tolerance
    assert abs(actual.score - values.mean()) <= mean


@pytest.mark.parametrize("copies", [1, 150])
def test_few_distinct_rows_with_identical_features(copies):
    """All terms of a dot product have the same rounding error."""
    levels, labels = np.random.default_rng(0).random(8).astype(np.float32), np.arange(8) % 2
    X = np.tile(levels.repeat(copies)[:, None], 3000)
    expected = reference.compute_silhouette(levels.repeat(copies), labels.repeat(copies))[1]
    assert abs(cv.silhouette_score(X, labels.repeat(copies)) - expected) <= 1e-6
    for metric in ("sqeuclidean", "manhattan"):
        actual = cv.davies_bouldin_score(X, labels.repeat(copies), metric=metric)
        assert actual == pytest.approx(
            reference.compute_davies_bouldin(levels, labels, metric), rel=1e-6
        )


@given(generate_clusterings(), st.sampled_from(["sqeuclidean", "euclidean"]))
def test_float32_centroid_prefilter_matches_definition(monkeypatch, clustering, metric):
    monkeypatch.setattr(centroids, "_MIN_PREFILTER_CENTROIDS", 2)
    X, labels = clustering
    labels[-3:] = -1
    assert_silhouette(cv.silhouette(X, labels, metric="sqeuclidean"), X, labels, "sqeuclidean")
    expected = reference.compute_simplified_silhouette(X, labels, metric)
    assert cv.simplified_silhouette_score(X, labels, metric=metric) == pytest.approx(
        expected, abs=get_tolerances(X)[2]
    )


def test_hundreds_of_clusters_under_cosine(backend_name):
    X, labels = make_blobs(600, 8, 290)
    assert_silhouette(
        cv.silhouette(X, labels, metric="cosine", backend=backend_name), X, labels, "cosine"
    )


@pytest.mark.parametrize(("spread", "expected"), [(3, True), (0.02, False)])
def test_wide_clusters_get_covariances_only_if_they_can_be_pruned(spread, expected):
    X, labels = make_blobs(4000, 512, 40, spread=spread, dtype=np.float32)
    stacks = record_call_stacks(lambda: cv.silhouette_score(X, labels, n_jobs=1))
    assert any("add_covariance_bounds" in stack for stack in stacks) == expected
