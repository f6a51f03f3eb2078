"""One suite over every index that scores a clustering of vectors."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import gpu_clustval as cv
from tests import reference
from tests.indices.overall_reference import compute_reference_overall
from tests.support import get_tolerances, make_blobs, make_irregular_clusters

# The function, its reference, and whether the contract is absolute for it.
SCORES = {
    "silhouette": (cv.silhouette_score, lambda *a: reference.compute_silhouette(*a)[1], True),
    "davies_bouldin": (cv.davies_bouldin_score, reference.compute_davies_bouldin, False),
    "calinski_harabasz": (cv.calinski_harabasz_score, reference.compute_calinski_harabasz, False),
    "inertia": (lambda *a, **o: cv.inertia(*a, **o).score, reference.compute_inertia, False),
    "simplified_silhouette": (
        cv.simplified_silhouette_score,
        reference.compute_simplified_silhouette,
        True,
    ),
    "dunn": (cv.dunn_score, reference.compute_dunn, False),
    "dbcv": (cv.dbcv_score, reference.compute_dbcv, True),
    "overall": (cv.overall_score, compute_reference_overall, True),
}
WITH_METRICS = ["silhouette", "davies_bouldin", "simplified_silhouette", "dunn", "overall"]
WEIGHTED = [name for name in SCORES if name not in ("dunn", "dbcv")]
for_each_index = pytest.mark.parametrize("name", SCORES)


def approximate_by_contract(name, value, X):
    limit = get_tolerances(X)[1 if name == "silhouette" else 2]
    return pytest.approx(value, **({"abs": limit} if SCORES[name][2] else {"rel": limit, "abs": 0}))


def test_suite_covers_registry():
    assert set(SCORES) == {name for name, index in cv.INDICES.items() if not index.needs_truth}


@for_each_index
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("d", [1, 5, 70])
def test_matches_definition_and_cpu_backend(name, dtype, d, backend_name):
    score, reference_score, _ = SCORES[name]
    X, labels = make_irregular_clusters(120, d, dtype)
    actual = score(X, labels, backend=backend_name)
    assert type(actual) is float
    assert actual == approximate_by_contract(name, reference_score(X, labels), X)
    assert actual == approximate_by_contract(name, score(X, labels, backend="numpy"), X)
    assert cv.INDICES[name].low <= actual <= cv.INDICES[name].high


@pytest.mark.parametrize("name", WITH_METRICS)
@pytest.mark.parametrize(
    "metric", ["sqeuclidean", "cosine", "correlation", "manhattan", "chebyshev"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_other_metrics(name, metric, dtype, backend_name):
    score, reference_score, _ = SCORES[name]
    X, labels = make_irregular_clusters(100, 6, dtype)
    assert score(X, labels, metric=metric, backend=backend_name) == approximate_by_contract(
        name, reference_score(X, labels, metric), X
    )


@pytest.mark.parametrize("name", WITH_METRICS)
def test_callable_metric(name):
    score, reference_score, _ = SCORES[name]
    X, labels = make_irregular_clusters(60)
    actual = score(X, labels, metric=lambda x, y, factor: factor * np.abs(x - y).sum(), factor=3)
    assert actual == approximate_by_contract(name, reference_score(X, labels, "manhattan"), X)


@pytest.mark.parametrize("name", [name for name in SCORES if name != "inertia"])
def test_higher_is_better_matches_behavior(name):
    score = SCORES[name][0]
    gain = score(*make_blobs(spread=10)) - score(*make_blobs(spread=1))
    assert (gain > 0) == cv.INDICES[name].higher_is_better


@for_each_index
def test_invariance_to_permutation_and_relabeling(name):
    score = SCORES[name][0]
    X, labels = make_irregular_clusters()
    order = np.random.default_rng(0).permutation(len(X))
    names = [-1 if label < 0 else f"{7 * label % 13}th" for label in labels[order]]
    assert score(X[order], names) == approximate_by_contract(name, score(X, labels), X)


@for_each_index
def test_result_is_bitwise_equal_for_any_thread_count(name):
    score = SCORES[name][0]
    X, labels = make_blobs(6000, 20, 7, spread=0.5, dtype=np.float32)
    assert score(X, labels) == score(X, labels) == score(X, labels, n_jobs=1)


@for_each_index
def test_sparse_input(name, backend_name):
    score, reference_score, _ = SCORES[name]
    X, labels = make_irregular_clusters(100, 60)
    X[np.abs(X) < 2.6] = 0
    X[:, 0] += 1e6 * (name != "dbcv")
    assert np.mean(X != 0) < 0.2
    actual = score(scipy.sparse.csr_array(X), labels, backend=backend_name)
    assert actual == approximate_by_contract(name, reference_score(X, labels), X)


@pytest.mark.parametrize("name", WITH_METRICS)
@pytest.mark.parametrize("metric", ["cosine", "manhattan", "chebyshev"])
def test_sparse_input_under_other_metrics(name, metric):
    score, reference_score, _ = SCORES[name]
    X, labels = make_irregular_clusters(100, 60)
    X[np.abs(X) < 2.6] = 0
    X[:, 3] = 1
    assert score(scipy.sparse.coo_matrix(X), labels, metric=metric) == approximate_by_contract(
        name, reference_score(X, labels, metric), X
    )


@pytest.mark.parametrize("name", WEIGHTED)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_integer_weights_equal_repeated_rows(name, dtype, backend_name):
    score, reference_score, _ = SCORES[name]
    X, labels = make_irregular_clusters(90, dtype=dtype)
    weights = np.random.default_rng(1).integers(0, 4, len(X))
    weights[0], weights[labels == 9] = 3, 0
    repeated = reference_score(X.repeat(weights, axis=0), labels.repeat(weights))
    assert score(X, labels, sample_weight=weights, backend=backend_name) == approximate_by_contract(
        name, repeated, X
    )


@pytest.mark.parametrize("name", ["dunn", "dbcv"])
def test_unweighted_indices_reject_sample_weight(name):
    with pytest.raises(ValueError, match="no weighted form"):
        SCORES[name][0](*make_blobs(), sample_weight=np.ones(200))


@for_each_index
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_error_names_first_row(name, bad, backend_name):
    X, labels = make_irregular_clusters(60)
    X[[17, 40], 2], labels[17] = bad, -1
    with pytest.raises(ValueError, match=r"NaN or infinity in 2 row\(s\), first in row 17"):
        SCORES[name][0](X, labels, backend=backend_name)


@for_each_index
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": np.arange(199) % 3}, ValueError, r"\(200, 5\).*\(199,\)"),
        (
            {"X": np.arange(200), "labels": np.ones((200, 5))},
            ValueError,
            r"\(200,\).*\(200, 5\).*swapped",
        ),
        ({"X": np.empty((0, 5)), "labels": []}, ValueError, "(?i)empty|no rows"),
        (
            {"labels": np.full(200, -1)},
            cv.DegenerateClusteringError,
            "Number of labels is 0.*noise=",
        ),
        ({"backend": "cuda"}, ValueError, "backend='cuda' is unknown"),
        ({"convention": "r"}, ValueError, "convention='r' is unknown"),
        ({"metric": "cosin"}, ValueError, "metric='cosin'"),
        ({"sample_weights": 1}, TypeError, "did you mean 'sample_weight'"),
        ({"memory_limit": "lots"}, ValueError, "'2GB'"),
        ({"sample_weight": [1, 2]}, ValueError, "one for each of the 200 rows"),
        ({"sample_weight": np.arange(200) - 1}, ValueError, "-1.0 in row 0"),
    ],
)
def test_invalid_arguments_raise(name, change, error, message):
    X, labels = make_blobs()
    with pytest.raises(error, match=message):
        SCORES[name][0](**{"X": X, "labels": labels, **change})


@for_each_index
def test_read_only_input_is_accepted(name, backend_name):
    X, labels = make_irregular_clusters(60)
    X.flags.writeable = labels.flags.writeable = False
    assert np.isfinite(SCORES[name][0](X, labels, backend=backend_name))


@pytest.mark.parametrize(
    "index", [cv.silhouette, cv.davies_bouldin, cv.inertia, cv.dbcv, cv.estimate_silhouette]
)
def test_results_are_frozen_picklable_and_use_input_labels(index, backend_name):
    X, labels = make_blobs(60, k=3)
    names = np.array(["b", "-1", "a"])[labels]
    actual = pickle.loads(pickle.dumps(index(X, names, backend=backend_name)))
    assert (actual.clusters.tolist(), actual.sizes.tolist()) == (["a", "b"], [20, 20])
    assert (actual.backend, actual.n_noise) == (backend_name, 20)
    assert all(isinstance(v, np.ndarray | float | int | str | None) for v in vars(actual).values())
    with pytest.raises(AttributeError):
        actual.score = 1
