"""A selection's notes, and its model for new rows."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn import cluster, mixture
from sklearn.datasets import load_iris, make_moons
from sklearn.preprocessing import StandardScaler

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from gpu_clustval._statistics.kmeans import fitting as kmeans
from tests.support import make_blobs

ROWS, TRUTH = make_blobs(480, 4, 4, spread=12, seed=3)
ROWS = ROWS * [1, 1000, 1, 0.01] + 500
JANUARY, FEBRUARY = (pd.DataFrame(half, columns=list("abcd")) for half in np.split(ROWS, 2))
UNIFORM = np.random.default_rng(0).random((400, 2))


def run_select_k(rows, ks=range(2, 8), **options):
    return cv.select_k(rows, ks, **{"random_state": 0, **options})


@pytest.mark.parametrize("options", [{}, {"pca": 3}, {"metric": "cosine"}, {"sample_size": 99}])
def test_predict_assigns_new_rows_to_their_clusters(options, backend_name):
    result = run_select_k(JANUARY, [4], scale="standard", backend=backend_name, **options)
    result = pickle.loads(pickle.dumps(result))
    later = result.predict(FEBRUARY[list("dbca")], backend=backend_name)
    agreement = cv.adjusted_rand_score(TRUTH, np.concatenate([result.labels, later]))
    # Under cosine, the widest feature sets the norms that rows are divided by before scaling.
    assert agreement >= (0.95 if "metric" in options else 1)
    assert np.array_equal(result.predict(JANUARY, backend=backend_name), result.labels)
    assert result.predict(FEBRUARY[:1]).tolist() == [later[0]]
    np.testing.assert_allclose(result.centroids, JANUARY.groupby(result.labels).mean())


def test_transform_matches_standard_scaler_and_predict_rejects_invalid_rows():
    result = run_select_k(JANUARY, [4], scale="standard")
    expected = StandardScaler().fit(JANUARY).transform(FEBRUARY)
    np.testing.assert_allclose(result.transform(FEBRUARY), expected)
    with pytest.raises(ValueError, match="lacks the column 'd'"):
        result.predict(FEBRUARY[list("abc")])
    with pytest.raises(ValueError, match="NaN"):
        result.predict(FEBRUARY.mask(FEBRUARY > 510))


@pytest.mark.parametrize("kind", ["dask", "sparse", "file"])
def test_predict_accepts_dask_sparse_and_file_input(kind, tmp_path):
    result, later = run_select_k(ROWS, [4], scale="standard", pca=3), tmp_path / "rows.npy"
    np.save(later, ROWS)
    if kind == "dask":
        later = pytest.importorskip("dask.array").from_array(ROWS, (100, -1))
    elif kind == "sparse":
        later = scipy.sparse.csr_array(ROWS)
    assert np.array_equal(np.asarray(result.predict(later)), result.labels)


@pytest.mark.parametrize("is_large", [False, True])
def test_predict_and_table_match_the_final_labels(is_large, monkeypatch):
    monkeypatch.setattr(kmeans.KMeans, "uses_mini_batches", lambda self, k: is_large)
    result = run_select_k(UNIFORM, [7], max_iter=2)
    assert np.array_equal(result.predict(UNIFORM), result.labels)
    assert result.table["inertia"][0] == pytest.approx(cv.inertia(UNIFORM, result.labels).score)


def test_predict_uses_the_estimator_and_rejects_inaccurate_centroids():
    rows = make_moons(200, noise=0.04, random_state=0)[0]
    model = mixture.GaussianMixture(2, random_state=0)
    result = run_select_k(rows, [2], clusterer=model)
    assert np.array_equal(result.predict(UNIFORM), model.fit(rows).predict(UNIFORM))
    result = run_select_k(rows, [2], clusterer=cluster.AgglomerativeClustering(linkage="single"))
    with pytest.raises(ValueError, match="nearest centroid gives only"):
        result.predict(rows)


def test_heading_claims_consensus_only_if_all_indices_agree():
    clear = run_select_k(JANUARY, scale="standard", method="consensus")
    assert clear.has_structure and str(clear).startswith("Best k: 4, by consensus")
    by_vote = run_select_k(load_iris().data, method="consensus")
    assert str(by_vote).startswith("Best k: 2, by silhouette and davies_bouldin")


def test_heading_reports_no_structure_for_uniform_rows():
    result = run_select_k(UNIFORM)
    assert result.has_structure is False and result.to_dict()["has_structure"] is False
    assert str(result).startswith("No structure") and "consensus" not in str(result)


def test_nested_clusters_report_both_levels():
    rng = np.random.default_rng(0)
    centers = np.array([[0, 0], [12, 0], [0, 12], [200, 0], [212, 0], [200, 12]])
    result = run_select_k(centers.repeat(40, axis=0) + rng.normal(size=(240, 2)), range(2, 10))
    assert (result.best_k, result.other_level_k) == (6, 2)


@pytest.mark.parametrize("seed", range(3))
def test_gaussian_noise_feature_is_not_split(seed):
    rng = np.random.default_rng(seed)
    rows = 12 * np.eye(3, 4).repeat(200, axis=0) + rng.normal(size=(600, 4))
    result = run_select_k(rows, range(2, 14), scale="standard")
    assert result.best_k == 3 < result.votes["calinski_harabasz"]


@pytest.mark.parametrize(("ks", "end"), [([2, 3, 4], "largest"), ([4, 5, 6], "smallest")])
def test_best_k_at_the_boundary_of_ks_is_noted(ks, end):
    assert f"the {end} k tried" in str(run_select_k(JANUARY, ks, scale="standard"))
    assert "k tried" not in str(run_select_k(JANUARY, scale="standard"))


def test_seed_dependent_choice_is_noted():
    rows = np.random.default_rng(0).normal(size=(150, 8))
    result = [
        run_select_k(rows, range(5, 11), method="silhouette", random_state=s) for s in range(4)
    ]
    assert len({each.best_k for each in result}) > 1
    noted = [each for each in result if each.other_seed_k]
    assert len(noted) >= 3
    assert all(f"Another seed would choose k = {each.other_seed_k}" in str(each) for each in noted)
    assert run_select_k(JANUARY, scale="standard").other_seed_k is None


def test_dominant_feature_is_named():
    assert "Feature 'b' holds 100%" in str(run_select_k(JANUARY))


def test_precomputed_distances():
    scaled = StandardScaler().fit_transform(JANUARY)
    distances, model = cdist(scaled, scaled), cluster.AgglomerativeClustering(linkage="average")
    result = run_select_k(distances, metric="precomputed", clusterer=model, sample_size=150)
    assert cv.adjusted_rand_score(TRUTH[:240], result.labels) == 1 and result.centroids is None
    with pytest.raises(ValueError, match="needs features"):
        run_select_k(distances, metric="precomputed")
    with pytest.raises(ValueError, match="no metric to set"):
        run_select_k(distances, metric="precomputed", clusterer=cluster.KMeans())


def test_command_reports_stability(tmp_path, capsys):
    JANUARY.to_csv(path := tmp_path / "january.csv", index=False)
    flags = "--k 3-5 --scale standard --random-state 0 --stability --json"
    assert main(["select-k", str(path), *flags.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["stability"]["score"] == result["table"][1]["stability"] == 1


def test_uniform_noise_feature_is_not_split():
    rng = np.random.default_rng(0)
    tight = 12 * np.eye(3).repeat(200, axis=0) + rng.normal(size=(600, 3))
    result = run_select_k(np.column_stack([tight, rng.random(600)]), range(2, 14), scale="standard")
    assert result.best_k == 3
