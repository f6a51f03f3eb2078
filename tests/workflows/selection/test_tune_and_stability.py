"""`tune` and `stability`."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.datasets import make_moons
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_clustval as cv
from tests.optional import ad
from tests.support import make_blobs

MOONS, HALVES = make_moons(300, noise=0.05, random_state=0)
X, TRUTH = make_blobs(240, 4, 4, spread=12, seed=3)
EPS = {"eps": [0.01, 0.05, 0.2, 2]}


@pytest.mark.parametrize("method", ["overall", "stability"])
def test_tune_chooses_the_correct_eps(method, backend_name):
    model = cluster.DBSCAN()
    result = cv.tune(
        MOONS, model, EPS, method=method, n_resamples=3, random_state=0, backend=backend_name
    )
    assert result.best_params == {"eps": 0.2} == result.params[result.ranking[0]]
    assert cv.adjusted_rand_score(HALVES, result.labels) == 1 and not hasattr(model, "labels_")
    assert str(result).startswith("Best parameters: eps=0.2") and result.stability.score > 0.9
    assert json.loads(result.to_json())["best_params"] == {"eps": 0.2}


def test_tune_scores_match_compare():
    result = cv.tune(MOONS, cluster.DBSCAN, {"eps": [0.1, 0.2], "min_samples": np.array([3, 9])})
    fits = {name: cluster.DBSCAN(**p).fit_predict(MOONS) for name, p in result.params.items()}
    expected = cv.compare(MOONS, fits)
    assert len(fits) == 4 and result.ranking == expected.ranking
    assert np.array_equal(result.table["overall"], expected.table["overall"])


def test_functions_pipelines_and_several_grids():
    def fit_ward(rows, threshold):
        return cluster.AgglomerativeClustering(None, distance_threshold=threshold).fit_predict(rows)

    result = cv.tune(X, fit_ward, [{"threshold": [3, 5]}, {"threshold": [30]}], truth=TRUTH)
    assert result.best_params == {"threshold": 30} and "largest threshold tried" in str(result)
    assert result.table["adjusted_rand"][0] == 1
    pipeline = make_pipeline(StandardScaler(), cluster.KMeans())
    result = cv.tune(X, pipeline, {"kmeans__n_clusters": [2, 4, 8]}, method="silhouette")
    assert result.best_params == {"kmeans__n_clusters": 4}


@pytest.mark.parametrize("source", ["call", "estimator"])
def test_precomputed_distances_are_not_modified(source):
    distances = cdist(MOONS, MOONS)
    options, settings = {"metric": "precomputed"}, {}
    if source == "estimator":
        options, settings = settings, options
    model = cluster.HDBSCAN(copy=False, **settings)
    result = cv.tune(distances, model, {"min_cluster_size": [2, 20]}, n_resamples=2, **options)
    assert np.array_equal(result.labels, cluster.HDBSCAN(20, copy=True).fit_predict(MOONS))
    assert result.stability.similarities.shape == (2, 2)
    assert np.array_equal(distances, cdist(MOONS, MOONS))


def test_function_receives_anndata_and_its_resamples():
    def read_column(cells, column):
        return cells.obs[column].to_numpy()

    cells = ad.AnnData(X)
    cells.obs["fine"], cells.obs["coarse"] = TRUTH, TRUTH // 2
    result = cv.tune(cells, read_column, {"column": ["coarse", "fine"]}, method="stability")
    assert result.best_params == {"column": "fine"} and result.stability.score == 1


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({}, {}, "nothing to try"),
        ({"eps": []}, {}, "nothing to try"),
        ({"eps": 0.3}, {}, "must list the values"),
        ([0.1, 0.2], {}, "must map names"),
        ({"epsilon": [1]}, {}, "epsilon"),
        ({"eps": [1e-6, 9]}, {}, "clusters were 0, 1"),
        (EPS, {"method": "stabilty"}, "did you mean 'stability'"),
    ],
)
def test_invalid_grids_are_rejected(grid, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cv.tune(MOONS, cluster.DBSCAN(), grid, **options)


@pytest.mark.parametrize("weighted", [False, True])
def test_stability_equals_mean_best_jaccard_similarity(weighted):
    weights, fits = 1 + weighted * (np.arange(300) % 3), []

    def fit_and_record(rows):
        labels = cluster.DBSCAN(0.09).fit_predict(rows)
        fits.append(dict(zip(cdist(rows, MOONS).argmin(axis=1), labels, strict=True)))
        return labels

    def compute_jaccard(old, new, fit):
        a, b = {i for i in fit if fits[0][i] == old}, {i for i in fit if fit[i] == new}
        return weights[list(a & b)].sum() / weights[list(a | b)].sum()

    options = {"sample_weight": weights} if weighted else {}
    result = cv.stability(MOONS, fit_and_record, n_resamples=8, random_state=0, **options)
    expected = [
        np.mean(
            [max(compute_jaccard(old, new, f) for new in set(f.values()) - {-1}) for f in fits[1:]]
        )
        for old in result.clusters
    ]
    assert result.n_noise > 0 and 0.1 < result.score < 0.9
    np.testing.assert_allclose(
        [*result.cluster_scores, result.score], [*expected, np.mean(expected)]
    )
    assert np.mean([len(fit) for fit in fits[1:]]) / 300 == pytest.approx(1 - 1 / np.e, abs=0.02)


def test_halves_of_a_split_cluster_are_least_stable(backend_name):
    result = cv.stability(X, 5, n_resamples=8, random_state=0, backend=backend_name)
    assert result.cluster_scores[result.sizes < 60].max() < result.cluster_scores.max()
    assert str(cv.stability(X, 4, n_resamples=2, random_state=0)).startswith("Stable clusters: 4")


def test_select_k_chooses_the_finest_stable_clustering():
    result = cv.select_k(X, range(1, 7), method="stability", n_resamples=6, random_state=0)
    assert result.best_k == 4 and result.stability.cluster_scores.tolist() == [1] * 4


def test_random_state_seeds_an_unseeded_estimator():
    first, second = (
        cv.stability(MOONS, cluster.KMeans(7), n_resamples=3, random_state=1) for _ in range(2)
    )
    assert np.array_equal(first.similarities, second.similarities)


def test_stability_rejects_an_all_noise_clustering():
    with pytest.raises(cv.DegenerateClusteringError, match="every row as noise"):
        cv.stability(MOONS, cluster.DBSCAN(1e-6))


def test_a_function_that_returns_reordered_cells_is_rejected():
    cells = ad.AnnData(X)
    cells.obs["cluster"] = TRUTH
    with pytest.raises(ValueError, match="same index values in another order"):
        cv.tune(
            cells, lambda adata, column: adata.obs[column].sort_values(), {"column": ["cluster"]}
        )


# Like UMAP, this embedding has gaps that X lacks: one within each cluster.
DISTORTED = np.column_stack([1000 * TRUTH + 30 * (np.arange(240) % 8 < 4), X[:, 0] % 1])
DISTORTED_GRID = {"eps": [2, 100]}


@pytest.mark.parametrize("clusterer", [cluster.DBSCAN(), lambda X, eps: cluster.dbscan(X, eps)[1]])
def test_cluster_on_is_fitted_and_x_is_scored(clusterer, backend_name):
    options = {"metric": "cosine", "scale": "standard", "backend": backend_name}
    result = cv.tune(X, clusterer, DISTORTED_GRID, cluster_on=DISTORTED, n_resamples=2, **options)
    fits = {name: cluster.DBSCAN(**p).fit_predict(DISTORTED) for name, p in result.params.items()}
    pd.testing.assert_frame_equal(
        result.to_pandas().drop(columns="stability"), cv.compare(X, fits, **options).to_pandas()
    )
    assert result.best_params == {"eps": 100} and result.stability.score == 1
    assert cv.tune(DISTORTED, clusterer, DISTORTED_GRID).best_params == {"eps": 2}


def test_cluster_on_accepts_an_obsm_key_a_pipeline_and_distances():
    cells, distances = ad.AnnData(X, obsm={"X_umap": DISTORTED}), cdist(DISTORTED, DISTORTED)
    expected = cv.tune(X, cluster.DBSCAN(), DISTORTED_GRID, cluster_on=DISTORTED)
    pipeline = make_pipeline(StandardScaler(with_std=False), cluster.DBSCAN())
    square = {"cluster_on": distances, "n_resamples": 2}
    for result in [
        cv.tune(cells, cluster.DBSCAN(), DISTORTED_GRID, cluster_on="X_umap"),
        cv.tune(X, pipeline, {"dbscan__eps": [2, 100]}, cluster_on=DISTORTED),
        cv.tune(X, cluster.DBSCAN(metric="precomputed"), DISTORTED_GRID, **square),
        cv.tune(
            cdist(X, X), cluster.DBSCAN, DISTORTED_GRID, cluster_on=DISTORTED, metric="precomputed"
        ),
    ]:
        np.testing.assert_allclose(result.table["overall"], expected.table["overall"])


def test_cluster_on_must_have_the_rows_of_x_in_order():
    index = [f"row {number}" for number in range(240)]
    frame, embedding = pd.DataFrame(X, index), pd.DataFrame(DISTORTED, index)
    with pytest.raises(ValueError, match="cluster_on has 239 rows, and X has 240"):
        cv.tune(X, cluster.DBSCAN(), DISTORTED_GRID, cluster_on=DISTORTED[1:])
    with pytest.raises(ValueError, match=r"cluster_on.* order"):
        cv.tune(frame, cluster.DBSCAN(), DISTORTED_GRID, cluster_on=embedding[::-1])
