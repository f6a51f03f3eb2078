"""Published reference values."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

import gpu_clustval as cv

THREE_CLUSTERS = [0, 0, 0, 1, 1, 1, 2, 2, 2]

# The figures of the C++ DataFrame library's manual, to six digits: x, labels, metric, fields.
DATAFRAME_SILHOUETTES = {
    "overlapping": (
        [0, 5, 2, 10],
        [0, 0, 1, 1],
        None,
        {"samples": [0.519231, -0.32, -0.898438, -0.0234375]},
    ),
    "singleton": (
        [0, 10, 11],
        [0, 1, 1],
        None,
        {"samples": [0, 0.99, 0.991736], "score": 0.660579},
    ),
    "noise": (
        [5, 0, 1, 10, 11],
        [-1, 0, 0, 1, 1],
        None,
        {"samples": [0, 0.99095, 0.98895, 0.98895, 0.99095], "score": 0.98995},
    ),
    "one cluster": ([1, 2, 3, 4], [0] * 4, None, {"samples": [0] * 4, "score": 0}),
    "evenly spaced": (list(range(1, 13)), [0] * 4 + [1] * 4 + [2] * 4, None, {"score": 0.703015}),
    "absolute difference": (
        [0, 1, 10, 11],
        [0, 0, 1, 1],
        "manhattan",
        {"samples": [0.904762, 0.894737, 0.894737, 0.904762], "score": 0.899749},
    ),
}


def make_expected_fields(score, scatter, centroids):
    ratios = [score] * len(centroids)
    return {"score": score, "scatter": scatter, "worst_ratio": ratios, "centroids": centroids}


DATAFRAME_DAVIES_BOULDINS = {
    "two pairs": ([0, 2, 10, 12], [0, 0, 1, 1], None, make_expected_fields(0.02, [1, 1], [1, 11])),
    "far apart": (
        [0, 0.1, 0.2, 100, 100.1, 100.2, 200, 200.1, 200.2],
        THREE_CLUSTERS,
        None,
        make_expected_fields(1.33333e-06, [0.00666667] * 3, [0.1, 100.1, 200.1]),
    ),
    "interleaved": (
        [0, 10, 20, 30, 1, 11, 21, 31],
        [0] * 4 + [1] * 4,
        None,
        make_expected_fields(250, [125, 125], [15, 16]),
    ),
    "singleton": ([5, 10, 12], [0, 1, 1], None, make_expected_fields(0.0277778, [0, 1], [5, 11])),
    "noise": (
        [5, 0, 2, 10, 12],
        [-1, 0, 0, 1, 1],
        None,
        make_expected_fields(0.02, [1, 1], [1, 11]),
    ),
    "absolute difference": (
        [0, 2, 10, 12],
        [0, 0, 1, 1],
        "manhattan",
        make_expected_fields(0.2, [1, 1], [1, 11]),
    ),
    "one cluster": ([1, 2, 3, 4], [0] * 4, None, {"score": 0}),
}


@pytest.mark.parametrize(
    ("index", "case"),
    [
        pytest.param(index, case, id=f"{index.__name__}-{name}")
        for index, cases in (
            (cv.silhouette, DATAFRAME_SILHOUETTES),
            (cv.davies_bouldin, DATAFRAME_DAVIES_BOULDINS),
        )
        for name, case in cases.items()
    ],
)
def test_dataframe_manual(index, case, backend_name):
    x, labels, metric, fields = case
    actual = index(x, labels, metric=metric, convention="dataframe", backend=backend_name)
    for field, value in fields.items():
        np.testing.assert_allclose(getattr(actual, field), value, rtol=5e-6, strict=False)


@pytest.mark.parametrize(
    ("index", "metric", "value"),
    [
        (cv.silhouette_score, "euclidean", 0.50347744),
        (cv.silhouette_score, "sqeuclidean", 0.65666702),
        (cv.silhouette_score, "cosine", 0.72229431),
        (cv.davies_bouldin_score, "euclidean", 0.75137071),
        (cv.calinski_harabasz_score, "euclidean", 487.330876),
    ],
)
def test_iris(index, metric, value, backend_name):
    X, species = load_iris(return_X_y=True)
    assert index(X, species, metric=metric, backend=backend_name) == pytest.approx(value, rel=1e-8)


def test_ruspini(public_data):
    X = np.loadtxt(public_data / "ruspini.tab", skiprows=1)[:, 1:]
    assert cv.silhouette_score(X, np.repeat(range(4), [20, 23, 17, 15])) == pytest.approx(
        0.737657, abs=5e-7
    )
    for method in ("silhouette", "gap"):
        assert cv.select_k(X, range(2, 9), method=method, random_state=0).best_k == 4


@pytest.mark.parametrize(
    ("number", "given", "in_sorted_order"),
    [
        (1, 0.857574, 0.848270),
        (2, 0.810334, 0.774844),
        (3, 0.631880, 0.632334),
        (4, 0.868776, 0.868401),
    ],
)
def test_dbcv_matches_published_values(public_data, number, given, in_sorted_order):
    table = np.loadtxt(public_data / f"dbcv_{number}.txt")
    X, labels = table[:, :2], table[:, 2]
    assert cv.dbcv_score(X, labels, row_order="given") == pytest.approx(given, abs=5e-7)
    assert cv.dbcv_score(X, labels) == pytest.approx(in_sorted_order, abs=5e-7)
