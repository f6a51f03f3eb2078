"""The built-in k-means: its draws, its two ways to assign rows, and its fit of large input."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn import cluster

import gpu_clustval as cv
from gpu_clustval import _engine as engine
from gpu_clustval._inputs.options import Options
from gpu_clustval._statistics.kmeans import fitting as kmeans
from gpu_clustval._statistics.kmeans import seeding as kmeans_seeding
from tests.emulation.array import ndarray
from tests.support import make_blobs


def run_unlabeled(work, X, **options):
    return engine.run_workflow(work, engine.check_inputs(X, Options(**options)), engine.ALL_PAIRS)


def fit(X, k, **options):
    def fit_labels(data):
        return engine.fit_kmeans(data, k, np.random.default_rng(0), n_init=1).decode_labels()

    return run_unlabeled(fit_labels, X, **options)


@pytest.fixture
def small_batches(monkeypatch):
    """Use mini-batches from a few thousand rows."""
    monkeypatch.setattr(kmeans, "_BATCH_ROWS", 256)
    monkeypatch.setattr(kmeans, "_MAX_LLOYD_BATCHES", 2)
    monkeypatch.setattr(kmeans, "_MAX_LLOYD_ROWS", 0)
    monkeypatch.setattr(kmeans_seeding, "_CORESET_ROWS", 256)


@pytest.fixture(params=["products", "margins"])
def assignment_method(request, monkeypatch):
    monkeypatch.setattr(kmeans, "_BOOKKEEPING_CALLS", np.inf if request.param == "products" else 0)


def test_draw_is_independent_of_summation_order(device, monkeypatch):
    import cupy

    def scan_by_doubling(array):
        sums, step = array.get(), 1
        while step < len(sums):
            sums[step:], step = sums[step:] + sums[:-step], 2 * step
        return cupy.asarray(sums)

    masses = np.random.default_rng(0).lognormal(size=5000)
    edges = masses.cumsum() / masses.sum()  # where the last bit decides
    arguments = (masses, masses.sum(keepdims=True), edges[:-1])
    monkeypatch.setattr(ndarray, "cumsum", scan_by_doubling)
    actual = kmeans_seeding.draw_by_mass(*map(cupy.asarray, arguments)).get()
    np.testing.assert_array_equal(actual, kmeans_seeding.draw_by_mass(*arguments))


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_draw_is_proportional_to_mass(scale):
    masses = scale * np.array([0, 1, 0, 3, 4, 0])
    drawn = kmeans_seeding.draw_by_mass(masses, masses.sum(), (np.arange(80) + 0.5) / 80)
    assert np.bincount(drawn, minlength=6).tolist() == [0, 10, 0, 30, 40, 0]


@pytest.mark.usefixtures("assignment_method")
@pytest.mark.parametrize("weighted", [False, True])
def test_each_assignment_gives_lloyds_labels(weighted, monkeypatch, backend_name):
    X = make_blobs(600, 3, 6, spread=2)[0].astype(np.float64)
    weights = np.random.default_rng(0).lognormal(size=600) if weighted else None
    monkeypatch.setattr(
        kmeans.KMeans, "_initialize_centroids", lambda self, k: self._xp.asarray(X[:k])
    )
    expected = cluster.KMeans(6, init=X[:6], n_init=1).fit(X, sample_weight=weights)
    assert expected.n_iter_ > 5
    actual = fit(X, 6, backend=backend_name, sample_weight=weights)
    np.testing.assert_array_equal(actual, expected.labels_)


@pytest.mark.usefixtures("small_batches", "assignment_method")
@pytest.mark.parametrize("host_products", [0, np.inf])
def test_mini_batch_fit_finds_rare_distant_clusters(host_products, monkeypatch, backend_name):
    monkeypatch.setattr(kmeans, "_MAX_HOST_SEEDING_PRODUCTS", host_products)
    X, labels = make_blobs(3000, 4, 3, spread=40, dtype=np.float32)
    labels[:4] = 3, 3, 4, 4
    X[:2], X[2:4] = 2000, -2000
    assert cv.adjusted_rand_score(fit(X, 5, backend=backend_name), labels) == 1


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_mini_batch_fit_ignores_zero_weight_rows(container):
    X, labels = make_blobs(3000, 4, 3, spread=40)
    X[:300] += 1e4
    actual = fit(container(X), 3, sample_weight=np.arange(3000) >= 300)
    assert cv.adjusted_rand_score(actual[300:], labels[300:]) == 1


@pytest.mark.usefixtures("small_batches", "assignment_method")
def test_mini_batch_fit_with_fewer_distinct_rows_than_clusters():
    labels = np.arange(2000) % 2
    assert cv.adjusted_rand_score(fit(np.eye(2)[labels], 4), labels) == 1


@pytest.mark.usefixtures("small_batches")
def test_mini_batch_fit_has_few_synchronizations(device):
    import cupy

    X = cupy.asarray(np.random.default_rng(0).normal(size=(3000, 8)))
    fit(X, 20)
    device.reset_counters()
    fit(X, 20)
    assert device.synchronizations <= 21 and device.array_calls <= 1000


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("streamed", [False, True])
def test_refined_inertia_is_close_to_scikit_learns(streamed, tmp_path):
    X = np.random.default_rng(0).normal(size=(20_000, 16))
    np.save(tmp_path / "x.npy", X)

    def compute_inertias(data):
        first = engine.fit_kmeans(data, 8, np.random.default_rng(0), n_init=2)
        return [cv.inertia(X, each.codes).score for each in (first, engine.refine_kmeans(first))]

    source, limit = (tmp_path / "x.npy", "6MB") if streamed else (X, None)
    initial, refined = run_unlabeled(compute_inertias, source, memory_limit=limit)
    assert refined < initial
    assert refined < 1.005 * cluster.KMeans(8, n_init=1, random_state=0).fit(X).inertia_


def test_seeding_in_rounds_is_as_good_as_greedy_kmeans_plusplus(backend_name):
    rng = np.random.default_rng(0)
    X = np.tile(rng.uniform(-10, 10, (520, 16)), (4, 1)) + rng.normal(size=(2080, 16))
    expected = cluster.KMeans(520, n_init=1, random_state=0).fit(X).inertia_
    assert cv.inertia(X, fit(X, 520, backend=backend_name)).score < 1.03 * expected


@pytest.mark.parametrize("is_large", [False, True])
def test_memory_limit_does_not_change_the_fit_of_a_file(tmp_path, request, is_large):
    if is_large:
        request.getfixturevalue("small_batches")
    X = make_blobs(4000, 100, 6, spread=0.15)[0]
    np.save(tmp_path / "X.npy", X)
    np.testing.assert_array_equal(fit(tmp_path / "X.npy", 6, memory_limit="2MB"), fit(X, 6))
