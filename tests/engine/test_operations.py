"""The operations that workflows call, against plain NumPy and SciPy."""

from operator import add

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

import gpu_clustval as cv
from gpu_clustval import _engine as engine
from gpu_clustval._inputs.metrics import EUCLIDEAN
from gpu_clustval._inputs.options import Options
from tests.support import make_blobs

X, LABELS = make_blobs(600, 5, 4)
LABELS = np.where(np.arange(600) % 7 == 0, -1, LABELS)
CODES = np.where(LABELS < 0, 4, LABELS)
WEIGHTS = np.arange(600) % 3


def run_labeled(work, rows=X, **options):
    inputs = engine.check_inputs(rows, Options(**options), {"labels": LABELS})
    return engine.run_workflow(
        lambda data: work(data.with_labels(LABELS)), inputs, engine.FEW_DISTANCES
    )


@pytest.fixture(params=["array", "sparse", "file", "dask"])
def source(request, tmp_path):
    if request.param == "dask":
        return pytest.importorskip("dask.array").from_array(X, chunks=(250, 5))
    np.save(tmp_path / "X.npy", X)
    return {"array": X, "sparse": csr_array(X), "file": tmp_path / "X.npy"}[request.param]


def draw_both_samples(data):
    return (
        engine.draw_sample(data, data.create_rng("size"), size=50),
        engine.draw_sample(data, data.create_rng("rates"), rates=np.array([1, 0.5, 0, 0])),
    )


def assert_same_samples(actual, expected):
    for sample, reference in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(sample.indices, reference.indices)
        np.testing.assert_array_equal(engine.to_dense(sample.raw_rows), X[sample.indices])
        np.testing.assert_array_equal(sample.codes, CODES[sample.indices])


def test_samples_are_equal_for_every_source(source):
    actual = run_labeled(draw_both_samples, source, memory_limit="1MB")
    assert_same_samples(actual, run_labeled(draw_both_samples))


def test_samples_are_equal_on_every_backend(backend_name):
    by_size, by_rate = run_labeled(draw_both_samples, backend=backend_name)
    assert_same_samples((by_size, by_rate), run_labeled(draw_both_samples))
    assert len(set(by_size.indices)) == 50 and by_size.codes.max() < 4
    counts, sizes = np.bincount(by_rate.codes, minlength=5), np.bincount(CODES)
    assert counts[0] == sizes[0] and 0.35 < counts[1] / sizes[1] < 0.65 and not counts[2:].any()


def test_inclusion_probability_follows_the_weight():
    def draw(data):
        return engine.draw_sample(data, data.create_rng(""), rates=np.full(5, 0.5), by_weight=True)

    sample = run_labeled(draw, sample_weight=WEIGHTS)
    counts = np.bincount(WEIGHTS[sample.indices])
    assert counts[0] == 0 and 75 < counts[1] < 125 and counts[2] == 200


@pytest.mark.parametrize("random_state", [3, None, np.random.default_rng(3)], ids=type)
def test_each_purpose_has_its_own_repeatable_stream(random_state):
    options = Options(random_state=random_state)
    first, other, again = (options.create_rng(purpose).random() for purpose in "aba")
    assert first == again != other
    is_repeated = Options(random_state=random_state).create_rng("a").random() == first
    assert is_repeated == isinstance(random_state, int)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_moments_and_nearest_centroids_match_numpy(backend_name, metric):
    rows = X / np.linalg.norm(X, axis=1, keepdims=True) if metric == "cosine" else X
    means = np.array([rows[code == CODES].mean(axis=0) for code in range(4)])
    squares = cdist(rows, means, "sqeuclidean")
    assigned = np.column_stack([squares, np.full(600, np.inf)])[np.arange(600), CODES]

    def check(data):
        moments = engine.compute_moments(data)
        np.testing.assert_allclose(moments.means, means)
        np.testing.assert_allclose(moments.variances, np.bincount(CODES, assigned)[:4] / data.sizes)
        centroids = engine.create_centroids(means, data.metric)
        for each in (moments.centroids, centroids):
            codes = engine.to_host(engine.assign_nearest(data.unlabeled, each))
            np.testing.assert_array_equal(codes, squares.argmin(axis=1))
        distances = engine.find_nearest(data.device, centroids, X, EUCLIDEAN)[1]
        np.testing.assert_allclose(engine.to_host(distances) ** 2, squares.min(axis=1))

    run_labeled(check, metric=metric, backend=backend_name)


def sum_rows(block):
    return engine.to_dense(block.raw_rows).sum(axis=0)


def get_first_feature(block):
    return [engine.to_dense(block.raw_rows)[:, 0]]


def test_block_functions_see_every_row(source):
    def check(data):
        np.testing.assert_allclose(engine.reduce_blocks(data, "", sum_rows, add), X.sum(axis=0))
        [values] = engine.map_blocks(data, "", get_first_feature, [np.float64])
        expected = np.bincount(CODES, X[:, 0])[:4]
        np.testing.assert_allclose(engine.sum_by_cluster(data, values), expected)
        counts = engine.cross_tabulate(data, data.codes, 4)[1]
        np.testing.assert_array_equal(counts, np.bincount(CODES))

    run_labeled(check, source)


def test_selected_rows_keep_their_weights(backend_name):
    def score(data):
        subset = data.select_rows(np.arange(0, 600, 2)).with_labels(LABELS[::2])
        return engine.compute_silhouette(subset).result.score

    expected = cv.silhouette_score(X[::2], LABELS[::2], sample_weight=WEIGHTS[::2])
    actual = run_labeled(score, sample_weight=WEIGHTS, backend=backend_name)
    assert actual == pytest.approx(expected)


def test_kmeans_fit_depends_only_on_its_generator():
    def fit_twice(data):
        fits = [engine.fit_kmeans(data, k, data.create_rng(str(k)), 1) for k in (9, 3, 9)]
        np.testing.assert_array_equal(fits[0].decode_labels(), fits[2].decode_labels())

    run_labeled(fit_twice)


@pytest.mark.parametrize("rng", [None, np.random.default_rng(0)], ids=["exact", "randomized"])
def test_principal_axes_match_the_svd(rng):
    rows = np.random.default_rng(1).normal(size=(2, 300, 12)) * [100, 20, 5, *[0.5] * 9]
    expected = np.linalg.svd(rows)[2][:, :3]
    cosines = expected @ engine.compute_principal_axes(rows, 3, rng)
    np.testing.assert_allclose(abs(cosines), [np.eye(3)] * 2, atol=1e-3)


@pytest.mark.parametrize("container", [np.asarray, csr_array])
@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize(
    ("metric", "value", "message"),
    [("euclidean", np.nan, "row 8"), ("euclidean", np.inf, "row 8"), ("cosine", 0, "Row 8")],
)
def test_assignment_rejects_invalid_rows(metric, value, message, k, container, backend_name):
    rows = np.where(np.arange(600)[:, None] == 8, value, np.pad(X, [(0, 0), (0, 30)]))

    def assign(data):
        centroids = engine.create_centroids(np.eye(k, 35), data.metric)
        engine.assign_nearest(data.unlabeled, centroids, check=True)

    with pytest.raises(ValueError, match=message):
        run_labeled(assign, container(rows), metric=metric, backend=backend_name)


@pytest.mark.parametrize(("dtype", "max_exponent"), [(np.float32, 36), (np.float64, 300)])
def test_cosine_assignment_is_exact_for_near_ties_and_any_norm(dtype, max_exponent, backend_name):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(70, 20))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    first, second = points[rng.integers(70, size=(2, 600))]
    rows = first + second * (1 + rng.normal(size=(600, 1)) * 10 ** rng.uniform(-9, 0, (600, 1)))
    norms = 10 ** rng.uniform(-max_exponent, max_exponent, (600, 1))
    rows = (rows * norms).astype(dtype)

    def assign(data):
        centroids = engine.create_centroids(points, data.metric)
        return engine.to_host(engine.assign_nearest(data.unlabeled, centroids, check=True))

    codes = run_labeled(assign, rows, metric="cosine", backend=backend_name)
    distances = cdist(rows / norms, points, "cosine")
    assert np.all(distances[np.arange(600), codes] <= distances.min(axis=1) + 1e-14)
