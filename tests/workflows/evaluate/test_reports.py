"""`evaluate`'s scores, descriptive tables and output formats."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import load_wine

import gpu_clustval as cv
from tests.support import make_blobs, make_irregular_clusters


def test_report_agrees_with_the_functions(backend_name):
    X, labels = make_irregular_clusters()
    names = [name for name in cv.INDICES if name == "inertia" or hasattr(cv, f"{name}_score")]
    report = cv.evaluate(X, labels, indices=names, truth=labels // 4, backend=backend_name)
    for name, score in report.scores.items():
        function = getattr(cv, f"{name}_score", cv.inertia)
        arguments = (labels // 4, labels) if cv.INDICES[name].needs_truth else (X, labels)
        assert type(score) is float and score == pytest.approx(
            float(function(*arguments)), rel=1e-10
        )
    assert report.noise_share == np.mean(labels < 0)
    assert report.directions["davies_bouldin"] == "lower is better"
    samples, table = cv.silhouette_samples(X, labels), report.to_pandas().set_index("cluster")
    by_cluster = (
        pd.DataFrame({"silhouette": samples, "negative_share": samples < 0})
        .groupby(labels)
        .mean()[1:]
    )
    np.testing.assert_allclose(table[by_cluster.columns], by_cluster, atol=1e-10)
    assert table["worst_neighbor"].tolist() == cv.davies_bouldin(X, labels).worst_neighbor.tolist()


@pytest.mark.parametrize("pca", [None, 3])
def test_features_are_described_in_their_own_units(pca):
    X, labels = load_wine(return_X_y=True, as_frame=True)
    report = cv.evaluate(X, labels, scale="standard", pca=pca)
    differences = (X[labels == 0].mean() - X[labels != 0].mean()) / X.std(ddof=0)
    first = report.features[0]
    assert first["feature"] == differences.abs().idxmax() == "proline"
    assert first["difference"] == pytest.approx(differences["proline"])
    assert first["mean"] == pytest.approx(X["proline"][labels == 0].mean())
    assert report.has_structure and not report.notes
    if pca is None:
        scaled = (X - X.mean()) / X.std(ddof=0)
        assert report.scores == pytest.approx(cv.evaluate(scaled, labels).scores)


def test_classes_table_has_each_clusters_majority_class():
    X, labels = make_blobs(200, 3, 4)
    truth = np.random.default_rng(0).choice(list("abc"), 200, p=[0.6, 0.3, 0.1])
    truth[labels == 2] = "c"
    table, result = pd.crosstab(labels, truth), cv.evaluate(X, labels, truth=truth).classes
    assert result["class"].tolist() == table.idxmax(axis=1).tolist()
    np.testing.assert_allclose(result["share_of_cluster"], table.max(axis=1) / 50)
    assert result["share_of_class"][2] == pytest.approx(50 / table["c"].sum())


def test_random_state_is_validated_without_a_tolerance():
    with pytest.raises((TypeError, ValueError), match="random_state"):
        cv.evaluate(*make_blobs(40, 2, 2), random_state="abc")


def test_report_on_77_clusters_with_long_names_is_readable():
    X, truth = make_blobs(77 * 40, 16, 77, spread=1.5)
    names = np.array([f"pending_card_payment_{code}" for code in range(77)])
    labels = names[np.where(truth < 5, truth + 5, truth)]
    lines = str(cv.evaluate(X, labels, ids=[f"ticket-{i}" for i in range(len(X))])).split("\n")
    assert lines.index("") <= 5 and max(map(len, lines)) <= 100
    table = lines[lines.index("Clusters, weakest first") :][:60]
    assert sum(line.startswith("  cluster ") for line in table) <= 2


def test_dominant_feature_is_named():
    X, labels = make_blobs(2000, 5, 20)
    assert cv.evaluate(X, labels).notes == ()
    frame = pd.DataFrame(X * [1, 1, 300, 1, 1], columns=["a", "b", "income", "d", "e"])
    assert "'income' holds 100% of the variance" in cv.evaluate(frame, labels).notes[0]


def reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


def test_json_is_valid_with_infinite_scores_and_any_labels():
    labels = [(1, "a"), (1, "a"), b"x", b"x"]
    result = json.loads(cv.evaluate([0, 0, 1, 1], labels).to_json(), parse_constant=reject_constant)
    assert result["scores"] == {
        "silhouette": 1,
        "davies_bouldin": 0,
        "calinski_harabasz": "Infinity",
    }
    assert result["clusters"][0]["cluster"] == [1, "a"]


def test_precomputed_and_degenerate_input():
    X, labels = make_blobs(9000, 8)
    matrix = metrics.pairwise_distances(X[:100])
    assert list(cv.evaluate(matrix, labels[:100], metric="precomputed").scores) == ["silhouette"]
    for label in (0, -1):
        assert set(
            cv.evaluate(X, np.full(9000, label), convention="dataframe").scores.values()
        ) == {0}
    with pytest.raises(ValueError, match="true labels"):
        cv.evaluate(X, labels, indices=["ari"])
