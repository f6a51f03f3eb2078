"""The drop-in's unsupervised indices match scikit-learn's."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
from sklearn import metrics
from sklearn.cluster import DBSCAN, KMeans
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_clustval.sklearn as drop_in
from gpu_clustval._inputs.metrics import METRIC_NAMES
from tests.support import make_blobs, make_irregular_clusters

X, LABELS = make_irregular_clusters(90, 4)
ON_BOTH_BACKENDS = ["chebyshev", "minkowski", "correlation", "hamming", "jaccard", "haversine"]


def make_data(metric):
    if metric in ("hamming", "jaccard", "matching", "dice", "yule") or metric.startswith(
        ("ro", "ru", "so")
    ):
        flags = make_irregular_clusters(90, 12)[0] > 0
        flags[:, 0] = True
        return flags
    return {"haversine": X[:, :2] / 5, "jensenshannon": np.abs(X)}.get(metric, X)


def compute_expected(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return metrics.silhouette_samples(*arguments, **options)


@pytest.mark.parametrize(
    "metric", sorted(METRIC_NAMES - {"precomputed", "matching", "jensenshannon"})
)
def test_metric_names(metric):
    rows = make_data(metric)
    actual = drop_in.silhouette_samples(rows, LABELS, metric=metric)
    np.testing.assert_allclose(actual, compute_expected(rows, LABELS, metric=metric), atol=1e-6)


@pytest.mark.parametrize("metric", ON_BOTH_BACKENDS)
def test_metrics_on_both_backends(metric, backend_name):
    rows, keywords = make_data(metric), {"p": 3} if metric == "minkowski" else {}
    actual = drop_in.silhouette_samples(
        rows, LABELS, metric=metric, backend=backend_name, **keywords
    )
    np.testing.assert_allclose(
        actual, compute_expected(rows, LABELS, metric=metric, **keywords), atol=1e-6
    )
    scores = [
        drop_in.davies_bouldin_score(rows, LABELS, metric=metric, backend=b, **keywords)
        for b in (backend_name, "numpy")
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-6)


@pytest.mark.parametrize(
    ("metric", "keywords"),
    [
        ("minkowski", {"p": 1.5, "w": [1, 2, 3, 4]}),
        ("minkowski", {"p": 0.5}),
        ("minkowski", {"p": np.inf}),
        ("seuclidean", {"V": np.array([1.0, 2, 3, 4])}),
        ("mahalanobis", {"VI": np.eye(4) + 0.2}),
        ("euclidean", {"n_jobs": 2}),
    ],
)
def test_metric_keywords(metric, keywords):
    actual = drop_in.silhouette_samples(X, LABELS, metric=metric, **keywords)
    np.testing.assert_allclose(
        actual, compute_expected(X, LABELS, metric=metric, **keywords), atol=1e-7
    )


@pytest.mark.parametrize("metric", ["euclidean", "seuclidean", "precomputed"])
@pytest.mark.parametrize("state", [lambda: 3, lambda: np.random.RandomState(5)])
def test_sample_size_draws_same_rows_as_scikit_learn(metric, state):
    rows = metrics.pairwise_distances(X) if metric == "precomputed" else X
    actual, expected = (
        module.silhouette_score(rows, LABELS, metric=metric, sample_size=40, random_state=state())
        for module in (drop_in, metrics)
    )
    assert actual == pytest.approx(expected, abs=1e-8)


def test_sparse_rows_can_be_sampled():
    rows = scipy.sparse.random(90, 200, 0.05, "csr", random_state=0)
    actual, expected = (
        m.silhouette_score(rows, LABELS, sample_size=50, random_state=0) for m in (drop_in, metrics)
    )
    assert actual == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    "name", ["silhouette_score", "davies_bouldin_score", "calinski_harabasz_score"]
)
def test_scores_match_scikit_learn(name, backend_name):
    function = pickle.loads(pickle.dumps(getattr(drop_in, name)))
    assert function(X, LABELS, backend=backend_name) == pytest.approx(
        getattr(metrics, name)(X, LABELS), rel=1e-7
    )


@pytest.mark.parametrize(
    "scorer",
    [drop_in.silhouette_scorer, drop_in.davies_bouldin_scorer, drop_in.calinski_harabasz_scorer],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_candidate_ranks_last_without_error(scorer):
    rows = make_blobs(240, 4, 3, spread=10)[0]
    pipeline = make_pipeline(StandardScaler(), KMeans(n_init=2, random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [1, 2, 3, 7]}, scoring=scorer, cv=2).fit(
        rows
    )
    assert search.best_params_ == {"kmeans__n_clusters": 3}
    assert search.cv_results_["rank_test_score"][0] == 4
    search = GridSearchCV(
        DBSCAN(), {"eps": [1e-6, 4, 1e3]}, scoring=pickle.loads(pickle.dumps(scorer)), cv=2
    )
    assert search.fit(rows).best_params_ == {"eps": 4}
