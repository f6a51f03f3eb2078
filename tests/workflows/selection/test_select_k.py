"""`select_k` and its k-means."""

import numpy as np
import pytest
import scipy.sparse
from sklearn import cluster, decomposition, mixture, preprocessing
from sklearn.datasets import load_digits
from sklearn.pipeline import make_pipeline

import gpu_clustval as cv
from gpu_clustval._statistics.kmeans import fitting as kmeans
from gpu_clustval._workflows.advice.structure import Structure
from gpu_clustval._workflows.selection import select_k
from tests.execution.test_streaming import CountedRows
from tests.support import make_blobs

X, TRUTH = make_blobs(240, 4, 4, spread=12, seed=3)


def run_select_k(rows=X, ks=range(2, 8), **options):
    return cv.select_k(rows, ks, **{"random_state": 0, **options})


@pytest.mark.parametrize(
    "method",
    ["consensus", "silhouette", "davies_bouldin", "calinski_harabasz", "dunn", "elbow", "gap"],
)
def test_each_method_finds_separated_clusters(method):
    result = run_select_k(method=method, n_references=5)
    assert result.best_k == 4 and cv.adjusted_rand_score(TRUTH, result.labels) == 1
    row = result.to_pandas().loc[4]
    assert row["silhouette"] == pytest.approx(cv.silhouette_score(X, result.labels))
    assert row["inertia"] == pytest.approx(cv.inertia(X, result.labels).score)
    assert row["fit_seconds"] > 0


def test_sweep_keeps_rows_on_the_device(device, monkeypatch):
    # The test of structure downloads a sample, which here would be every row.
    monkeypatch.setattr(select_k, "assess_structure", lambda _: Structure(None, ""))
    rows, truth = make_blobs(300, 400, 3)
    result = run_select_k(rows, range(2, 5), backend="cupy", n_init=1, scale="standard")
    assert (result.best_k, result.backend) == (3, "cupy")
    assert cv.adjusted_rand_score(truth, result.labels) == 1
    assert device.uploaded_bytes < 1.3 * rows.nbytes and device.downloaded_bytes < 0.3 * rows.nbytes


def test_gap_statistic_chooses_one_cluster_for_uniform_rows():
    uniform = np.random.default_rng(0).random((200, 2))
    assert run_select_k(uniform, range(1, 5), method="gap").best_k == 1


def test_disagreement_and_near_ties_are_noted():
    result = run_select_k(load_digits().data, range(5, 13))
    assert result.disagreement and result.votes["calinski_harabasz"] == 5
    assert "disagree" in str(result)
    assert not run_select_k().disagreement and run_select_k().near_ties == ()
    same = run_select_k(ks=[4, 5], clusterer=lambda rows, k: TRUTH, method="silhouette")
    assert same.near_ties == (5,) and "The fit for k = 5 gave 4 clusters." in same.notes


@pytest.mark.parametrize(
    "data", [lambda: load_digits().data, lambda: make_blobs(5000, 8, 25, dtype=np.float32)[0] + 1e4]
)
@pytest.mark.parametrize("mini_batches", [False, True])
def test_inertia_is_within_one_percent_of_scikit_learn(data, mini_batches, monkeypatch):
    if mini_batches:
        monkeypatch.setattr(kmeans, "_BATCH_ROWS", 512)
        monkeypatch.setattr(kmeans, "_MAX_LLOYD_BATCHES", 2)
    rows = data()
    expected = cv.inertia(
        rows, cluster.KMeans(10, n_init=10, random_state=0).fit_predict(rows)
    ).score
    assert run_select_k(rows, [10], n_init=10).table["inertia"][0] < 1.01 * expected


def test_empty_cluster_is_relocated(monkeypatch, backend_name):
    def initialize_far_away(self, k):
        return self._xp.asarray(np.vstack([X[:2], np.full((2, 4), 1e3)]))

    monkeypatch.setattr(kmeans.KMeans, "_initialize_centroids", initialize_far_away)
    assert len(set(run_select_k(ks=[4], n_init=1, backend=backend_name).labels)) == 4


def test_more_clusters_than_distinct_rows():
    result = run_select_k(X[np.arange(30) % 3], range(2, 6))
    assert result.best_k == 3 and "gave 3 clusters" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"scale": "standard"}, [preprocessing.StandardScaler()]),
        ({"scale": "minmax"}, [preprocessing.MinMaxScaler()]),
        ({"scale": "robust", "pca": 2}, [preprocessing.RobustScaler(), decomposition.PCA(2)]),
        ({"pca": 0.9}, [decomposition.PCA(0.9)]),
    ],
)
def test_scaling_and_projection(options, steps, backend_name):
    seen, rows = [], np.column_stack([X * [1, 50, 1, 20] + 1e3, np.ones(240)])
    run_select_k(
        rows,
        [2],
        clusterer=lambda array, k: seen.append(array) or TRUTH,
        backend=backend_name,
        **options,
    )
    np.testing.assert_allclose(
        np.abs(seen[0]), np.abs(make_pipeline(*steps).fit_transform(rows)), atol=1e-7
    )


@pytest.mark.parametrize(
    "clusterer",
    [
        cluster.AgglomerativeClustering(),
        cluster.KMeans,
        mixture.GaussianMixture(random_state=0),
        make_pipeline(decomposition.PCA(3), cluster.KMeans(random_state=0)),
    ],
)
def test_other_clusterers(clusterer):
    before = repr(clusterer)
    assert run_select_k(clusterer=clusterer).best_k == 4
    assert repr(clusterer) == before


@pytest.mark.parametrize(
    "options",
    [
        {"rows": X.astype(np.float16)},
        {"metric": "cosine"},
        {"sample_weight": np.arange(240) % 3},
        {"sample_size": 100},
        {
            "rows": scipy.sparse.hstack(
                [scipy.sparse.csr_array(X), scipy.sparse.csr_array((240, 90))]
            )
        },
        {
            "rows": scipy.sparse.hstack(
                [scipy.sparse.csr_array(X), scipy.sparse.csr_array((240, 90))]
            ),
            "pca": 3,
            "scale": "standard",
        },
        {"rows": CountedRows(np.tile(X, 150)), "memory_limit": "1MB"},
    ],
)
def test_input_formats_and_options(options):
    assert cv.adjusted_rand_score(TRUTH, run_select_k(**options).labels) == 1


@pytest.mark.parametrize("tolerance", [None, 0.01])
def test_large_input_reports_a_silhouette_interval(tolerance):
    rows = make_blobs(20_000, 8, 3, dtype=np.float32)[0]
    result = run_select_k(rows, [3], n_init=1, tolerance=tolerance)
    [row], width = result.table, 2.001 * (tolerance or 0.001)
    low, high = row["silhouette_low"], row["silhouette_high"]
    assert low < cv.silhouette_score(rows, result.labels) < high < low + width
    if tolerance:
        expected = cv.silhouette_score(rows, result.labels, tolerance=tolerance, random_state=0)
        assert row["silhouette"] == pytest.approx(expected)
    assert "silhouette_low" in str(result) and "silhouette_low" not in str(run_select_k())


@pytest.mark.parametrize("seed", range(5))
def test_equivalent_initializations_keep_the_first_numbering(seed):
    rng = np.random.default_rng(seed)
    X = 20 * np.eye(4)[rng.integers(4, size=600)] + rng.normal(size=(600, 4))
    first, best = (cv.select_k(X, [4], n_init=n, random_state=seed).labels for n in (1, 10))
    assert first.tolist() == best.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ks": []}, "too few"),
        ({"ks": [2, 500]}, "240 rows"),
        ({"method": "silhoutte"}, "did you mean 'silhouette'"),
        ({"method": "inertia"}, "elbow"),
        ({"scale": "z"}, "scale='z'"),
        ({"pca": 9}, "4 features"),
        ({"n_init": 0}, "n_init=0"),
        ({"clusterer": cluster.DBSCAN()}, "no n_clusters"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_select_k(**options)
