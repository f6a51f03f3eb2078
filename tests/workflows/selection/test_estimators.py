"""Pipelines, weights and the caller's data in `select_k`, `tune`, `stability` and the scorers."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn import metrics
from sklearn.cluster import DBSCAN, AgglomerativeClustering, KMeans, SpectralClustering
from sklearn.decomposition import PCA
from sklearn.manifold import SpectralEmbedding
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, StandardScaler

import gpu_clustval as cv
from gpu_clustval.sklearn import silhouette_scorer

RNG = np.random.default_rng(0)
LABELS = np.arange(240) % 3
CLUSTERS = 8 * np.eye(3)[LABELS] + RNG.normal(size=(240, 3))
X = np.column_stack([CLUSTERS, 1000 * RNG.normal(size=240)])  # unscaled, the noise dominates
SCALED = StandardScaler().fit_transform(X)


@pytest.mark.parametrize("last_step", [KMeans(n_init=5), AgglomerativeClustering()])
@pytest.mark.parametrize("options", [{}, {"sample_size": 150}, {"n_resamples": 2}])
def test_select_k_scores_and_predicts_on_the_last_steps_input(last_step, options, backend_name):
    pipeline = make_pipeline(StandardScaler(), "passthrough", make_pipeline(last_step))
    selection = cv.select_k(
        X, range(1, 5), clusterer=pipeline, random_state=0, backend=backend_name, **options
    )
    assert selection.best_k == 3 and "dominates" not in str(selection.notes)
    if "sample_size" not in options:
        expected = metrics.silhouette_score(SCALED, selection.labels)
        assert selection.table["silhouette"][2] == pytest.approx(expected)
    assert np.allclose(selection.centroids[0], X[selection.labels == 0].mean(axis=0))
    restored = pickle.loads(pickle.dumps(selection))
    assert np.array_equal(restored.predict(X[:50]), selection.labels[:50])


def test_gap_references_are_drawn_in_the_last_steps_feature_space():
    options = {"method": "gap", "n_references": 3, "random_state": 0}
    model = AgglomerativeClustering()
    actual = cv.select_k(
        X, range(1, 5), clusterer=make_pipeline(StandardScaler(), model), **options
    )
    expected = cv.select_k(SCALED, range(1, 5), clusterer=model, **options)
    np.testing.assert_allclose(actual.table["gap"], expected.table["gap"])


def test_k_is_a_parameter_of_the_last_step():
    with pytest.raises(TypeError, match="DBSCAN has no n_clusters"):
        cv.select_k(X, [2, 3], clusterer=make_pipeline(PCA(), DBSCAN()))


def test_tune_scores_each_candidate_as_the_scorer_does():
    pipeline = make_pipeline(StandardScaler(), PCA(), GaussianMixture(random_state=0))
    grid = {"pca__n_components": [1, 2, 4], "gaussianmixture__n_components": [2, 3]}
    tuning = cv.tune(X, pipeline, grid, method="silhouette", random_state=0)
    expected = [
        silhouette_scorer(pipeline.set_params(**tuning.params[name]).fit(X), X)
        for name in tuning.ranking
    ]
    np.testing.assert_allclose(tuning.table["silhouette"], expected)


def test_stability_notes_describe_the_last_steps_input():
    pipeline = make_pipeline(StandardScaler(), KMeans(3, n_init=5))
    result = cv.stability(X, pipeline, n_resamples=3, random_state=0)
    assert result.notes == () and result.score > 0.95


def test_a_last_step_that_takes_a_graph_is_scored_on_the_features():
    spectral = SpectralClustering(affinity="precomputed_nearest_neighbors", n_neighbors=100)
    pipeline = make_pipeline(KNeighborsTransformer(n_neighbors=100), spectral)
    selection = cv.select_k(CLUSTERS, [3], clusterer=pipeline, random_state=0)
    expected = metrics.silhouette_score(CLUSTERS, LABELS)
    assert selection.table["silhouette"][0] == pytest.approx(expected)
    assert np.array_equal(selection.predict(CLUSTERS), selection.labels)


def test_sparse_transformer_output_is_scored():
    pipeline = make_pipeline(MaxAbsScaler(), KMeans(n_init=5))
    selection = cv.select_k(scipy.sparse.csr_array(X), [3], clusterer=pipeline, random_state=0)
    expected = metrics.silhouette_score(MaxAbsScaler().fit_transform(X), selection.labels)
    assert selection.table["silhouette"][0] == pytest.approx(expected)


def test_predict_names_a_step_without_transform():
    pipeline = make_pipeline(SpectralEmbedding(n_neighbors=100), KMeans())
    with pytest.raises(ValueError, match="SpectralEmbedding has no transform"):
        cv.select_k(CLUSTERS, [3], clusterer=pipeline, random_state=0).predict(CLUSTERS)


def test_haversine_rejects_a_last_step_with_other_features():
    pipeline = make_pipeline(FunctionTransformer(lambda rows: np.tile(rows, 2)), KMeans())
    with pytest.raises(ValueError, match="last step gets 4 features"):
        cv.select_k(CLUSTERS[:, :2] / 10, [3], clusterer=pipeline, metric="haversine")


def test_weights_reach_every_step():
    rows = np.vstack([X, RNG.normal(loc=[500, 0, 0, 0], size=(80, 4))])
    weights = np.repeat([1, 0], [240, 80])
    pipeline = make_pipeline(StandardScaler(), KMeans(n_init=5))
    options = {"clusterer": pipeline, "sample_weight": weights, "random_state": 0}
    selection = cv.select_k(rows, range(2, 6), **options)
    assert cv.adjusted_rand_score(LABELS, selection.labels[:240]) == 1
    assert selection.table["silhouette"][1] == pytest.approx(
        metrics.silhouette_score(SCALED, LABELS)
    )


@pytest.mark.parametrize(
    "clusterer", [GaussianMixture(3), make_pipeline(PCA(), GaussianMixture(3))]
)
def test_a_clusterer_without_sample_weight_rejects_weights(clusterer):
    with pytest.raises(TypeError, match=r"GaussianMixture\.fit has no sample_weight"):
        cv.stability(X, clusterer, sample_weight=np.arange(240))


def overwrite_and_cluster(rows, k):
    labels = KMeans(k, random_state=0).fit_predict(rows)
    rows[:] = 0
    return labels


@pytest.mark.parametrize(
    "clusterer",
    [
        make_pipeline(StandardScaler(copy=False), KMeans()),
        make_pipeline(StandardScaler(copy=False), AgglomerativeClustering()),
        KMeans(copy_x=False),
        overwrite_and_cluster,
    ],
)
def test_select_k_and_predict_leave_x_unchanged(clusterer):
    rows = CLUSTERS.copy()
    selection = cv.select_k(rows, [2, 3], clusterer=clusterer, random_state=0)
    assert np.array_equal(selection.predict(rows), selection.labels)
    assert selection.best_k == 3 and np.array_equal(rows, CLUSTERS)


def test_tune_leaves_x_and_the_grids_estimators_unchanged():
    rows, scaler = X.copy(), StandardScaler(copy=False)
    pipeline = Pipeline([("scaler", None), ("model", KMeans(3, n_init=5))])
    cv.tune(rows, pipeline, {"scaler": [scaler, "passthrough"]}, random_state=0)
    assert np.array_equal(rows, X) and not hasattr(scaler, "mean_")


def test_the_scorer_leaves_x_unchanged():
    rows = X.copy()
    pipeline = make_pipeline(StandardScaler(copy=False), KMeans(3, random_state=0)).fit(X.copy())
    assert silhouette_scorer(pipeline, rows) == silhouette_scorer(pipeline, rows)
    assert np.array_equal(rows, X)
