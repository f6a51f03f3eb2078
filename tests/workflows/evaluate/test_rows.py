"""The rows that a report names: suspects and exemplars."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_moons

import gpu_clustval as cv
from tests.optional import pl
from tests.support import make_blobs
from tests.workflows.evaluate.cases import make_gaussians


def compute_margins(X, labels, metric):
    """Return the documented margin and best other cluster of each row, by brute force."""
    distances, rows = cdist(X, X, metric), np.arange(len(X))
    np.fill_diagonal(distances, np.inf)
    votes, weights = np.zeros((len(X), labels.max() + 1)), np.arange(1, 31) ** -0.7
    for neighbors, weight in zip(
        distances.argsort(axis=1).T, weights / weights.sum(), strict=False
    ):
        votes[rows, labels[neighbors]] += weight
    if metric == "euclidean":
        means = [X[labels == label].mean(axis=0) for label in range(labels.max() + 1)]
        squares = cdist(X, means, "sqeuclidean")
        own_squares = squares[rows, labels]
        squares[rows, labels] = np.inf
        memberships = 1 / (1 + (own_squares / squares.min(axis=1)) ** 8)
        votes *= 2 / 3
        votes[rows, labels] += memberships / 3
        votes[rows, squares.argmin(axis=1)] += (1 - memberships) / 3
    own_votes = votes[rows, labels]
    votes[rows, labels] = 0
    return own_votes - votes.max(axis=1), votes.argmax(axis=1)


@pytest.mark.parametrize("metric", ["euclidean", "canberra"])
def test_suspects_have_the_lowest_margins(metric):
    X, labels = make_blobs(400, 6, 5, spread=1.2)
    margins, others = compute_margins(X, labels, metric)
    suspects = cv.evaluate(X, labels, metric=metric).suspects
    np.testing.assert_allclose(suspects["margin"], np.sort(margins)[:20])
    np.testing.assert_allclose(suspects["margin"], margins[suspects["row"]])
    np.testing.assert_array_equal(suspects["fits_better"], others[suspects["row"]])
    expected = cv.silhouette_samples(X, labels, metric=metric)[suspects["row"]]
    np.testing.assert_allclose(suspects["silhouette"], expected)


def test_label_errors_are_found_in_curved_clusters():
    X, labels = make_moons(600, noise=0.05, random_state=0)
    labels[:8] = 1 - labels[:8]
    assert sorted(cv.evaluate(X, labels).suspects["row"]) == list(range(8))


def test_rows_of_a_small_separate_cluster_are_not_suspects():
    X, labels = make_gaussians([[0], [10], [60]], [300, 4, 300], d=30)
    assert not cv.evaluate(cdist(X, X), labels, metric="precomputed").suspects


NAMES = [f"doc{i}" for i in range(200)]


@pytest.mark.parametrize(
    "ids", [NAMES, np.array(NAMES), pa.array(NAMES), pl.Series(NAMES), pd.Series(NAMES), "index"]
)
def test_suspects_are_named_by_their_ids(ids):
    X, truth = make_blobs(spread=10)
    labels = truth.copy()
    labels[[5, 77]] = (truth[[5, 77]] + 1) % 4
    X, ids = (pd.DataFrame(X, index=NAMES), None) if isinstance(ids, str) else (X, ids)
    suspects = cv.evaluate(X, labels, ids=ids).suspects
    assert {(row["id"], row["fits_better"]) for row in suspects} == {
        (f"doc{i}", truth[i]) for i in (5, 77)
    }


@pytest.mark.parametrize("fault", ["singleton", "catch-all"])
def test_irregular_cluster_is_named_and_does_not_hide_other_suspects(fault):
    X, truth = make_blobs(1000, 8, 5, spread=8)
    labels = truth.copy()
    if fault == "singleton":
        labels[cdist(X, [X[truth == 0].mean(axis=0)]).argmin()] = 99
    else:
        labels[-150:] = 99
    labels[[3, 4]] = (truth[[3, 4]] + 1) % 5
    report = cv.evaluate(X, labels)
    assert np.count_nonzero(report.silhouette.samples < 0) > 100
    is_irregular = report.suspects["cluster"] == 99
    assert sorted(report.suspects["row"][~is_irregular]) == [3, 4]
    assert is_irregular.sum() == (10 if fault == "catch-all" else 0)
    assert "cluster 99" in report.verdict and len(report.notes) == 1
    assert fault in report.notes[0].lower() and not report.merge_candidates


def test_cluster_of_negative_silhouettes_does_not_take_all_queries():
    X, labels = make_gaussians([[0], [0], [40], [44]], [6000, 1, 2000, 2000], d=8)
    X[6000], X[-1] = 0, [41.4, *[0] * 7]
    suspects = cv.evaluate(X, labels, metric="sqeuclidean", n_suspects=100).suspects
    assert len(X) - 1 in suspects["row"]


def test_zero_weight_rows_are_neither_suspects_nor_voters():
    X, labels = make_blobs(200, 4, 2, spread=20)
    labels[:4] = 1 - labels[:4]
    X, labels = np.vstack([X, [X[1]] * 10]), np.append(labels, [labels[1]] * 10)
    weights = np.append(np.arange(200) % 2, [0] * 10)
    report = cv.evaluate(X, labels, sample_weight=weights, truth=labels)
    assert sorted(report.suspects["row"]) == [1, 3] and report.suspects["margin"].max() < -0.8
    assert any("counts each row once" in note for note in report.notes)


def test_tolerance_keeps_the_suspects_and_their_exact_silhouettes():
    X, labels = make_blobs(24_000, 16, 3, spread=1.5, dtype=np.float32)
    labels[:30] = (labels[:30] + 1) % 3
    result, exact = cv.evaluate(X, labels, tolerance=0.01), cv.evaluate(X, labels)
    assert "is an estimate" in str(result) and "is an estimate" not in str(exact)
    assert 0 < result.to_dict()["silhouette_error"]["rms_error"] <= 0.01
    assert result.suspects["row"].tolist() == exact.suspects["row"].tolist()
    for table, atol in (("suspects", 4e-5), ("clusters", 0.01)):
        silhouettes = (getattr(report, table)["silhouette"] for report in (result, exact))
        np.testing.assert_allclose(*silhouettes, atol=atol)


def test_result_tables_are_indexed_by_row():
    suspects = cv.evaluate(*load_digits(return_X_y=True), indices="silhouette").suspects
    rows = list(suspects)
    assert list(suspects[:3]) == rows[:3] and list(suspects[[4, 1]]) == [rows[4], rows[1]]
    assert suspects[0] == rows[0] and suspects[np.int64(-1)] == rows[-1]
    assert list(suspects[suspects["row"] > 900]) == [row for row in rows if row["row"] > 900]
    with pytest.raises(IndexError, match="20 rows"):
        suspects[20]
    with pytest.raises(KeyError, match="fits_better"):
        suspects["missing"]


def assert_greedy_medoids(X, members, exemplars):
    """Each exemplar minimizes the members' total distance to their nearest exemplar so far."""
    distances, nearest = cdist(X[members], X[members]), np.inf
    for row in exemplars:
        costs = np.minimum(distances, nearest).sum(axis=1)
        position = members.tolist().index(row)
        assert costs[position] <= costs.min() * 1.001
        nearest = np.minimum(nearest, distances[position])


@pytest.mark.parametrize("kind", ["features", "precomputed", "sparse", "beyond float32"])
def test_exemplars_are_greedy_medoids(kind):
    X, labels = make_blobs(240, 8, 4)
    labels[:20], labels[20] = -1, 9
    rows, options = {
        "features": (X, {}),
        "precomputed": (cdist(X, X), {"metric": "precomputed", "memory_limit": "1MB"}),
        "sparse": (scipy.sparse.csr_array(X), {}),
        "beyond float32": (X * 2.0**100, {"metric": "canberra"}),
    }[kind]
    table = cv.evaluate(rows, labels, ids=np.arange(240) * 2, n_exemplars=5, **options).exemplars
    np.testing.assert_array_equal(table["id"], 2 * table["row"])
    for cluster in (0, 3, 9):
        exemplars = table["row"][table["cluster"] == cluster]
        assert len(exemplars) == (1 if cluster == 9 else 5)
        assert_greedy_medoids(X, np.flatnonzero(labels == cluster), exemplars)


def test_exemplars_cover_the_subgroups_around_a_central_one():
    X, groups = make_gaussians([[0], [-7], [7], [90]], [1200, 1900, 1900, 500], d=30)
    X[groups == 0] *= 0.3
    table = cv.evaluate(X, groups // 3, indices="inertia").exemplars
    assert sorted(groups[table["row"][:3]]) == [0, 1, 2]


def test_each_side_of_a_split_has_exemplars():
    X, groups = make_gaussians([[0], [15], [90]], [70, 30, 100], d=5)
    report = cv.evaluate(X, groups // 2, ids=NAMES, n_exemplars=2)
    assert report.split_candidates["share"].tolist() == [0.3]
    for group, side in enumerate(("larger", "smaller")):
        table = report.split_exemplars[report.split_exemplars["side"] == side]
        assert_greedy_medoids(X, np.flatnonzero(groups == group), table["row"])
        assert len(table) == 2 and "; ".join(table["id"]) in str(report)


@pytest.mark.parametrize("count", [0, 101, 2.5])
def test_invalid_n_exemplars_is_rejected(count):
    with pytest.raises((TypeError, ValueError), match="n_exemplars"):
        cv.evaluate(*make_blobs(40, 2, 2), n_exemplars=count)
