"""Under haversine, sums of squares and k-means use points on the unit sphere."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score, calinski_harabasz_score

import gpu_clustval as cv

# One cluster straddles the antimeridian.
CENTERS = np.radians([[-17, 180], [-15, 172], [-22, -171]])
LABELS = np.arange(3).repeat(60)
COORDINATES = CENTERS[LABELS] + np.random.default_rng(0).normal(0, 0.01, (180, 2))
COORDINATES[:, 1] = (COORDINATES[:, 1] + np.pi) % (2 * np.pi) - np.pi
LATITUDES, LONGITUDES = COORDINATES.T
RADII = np.cos(LATITUDES)
POINTS = np.c_[RADII * np.cos(LONGITUDES), RADII * np.sin(LONGITUDES), np.sin(LATITUDES)]


def test_sums_of_squares_are_those_of_points_on_the_sphere(backend_name):
    options = {"metric": "haversine", "backend": backend_name}
    scores = cv.evaluate(
        COORDINATES, LABELS, indices=["calinski_harabasz", "inertia"], **options
    ).scores
    means = np.array([POINTS[code == LABELS].mean(axis=0) for code in range(3)])
    assert scores["inertia"] == pytest.approx(np.sum((POINTS - means[LABELS]) ** 2))
    assert scores["calinski_harabasz"] == pytest.approx(calinski_harabasz_score(POINTS, LABELS))
    table = cv.compare(COORDINATES, {"towns": LABELS, "two": LABELS % 2}, **options).table
    assert scores["calinski_harabasz"] == pytest.approx(table["calinski_harabasz"].max())


def test_cluster_on_the_antimeridian_is_not_split():
    report = cv.evaluate(COORDINATES, LABELS, metric="haversine")
    assert "No merge or split is called for" in report.verdict and not report.notes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kmeans_across_the_antimeridian(dtype, backend_name):
    coordinates = COORDINATES.astype(dtype)
    actual = cv.select_k(
        coordinates, [2, 3, 4], metric="haversine", random_state=0, backend=backend_name
    )
    assert actual.best_k == 3 and adjusted_rand_score(LABELS, actual.labels) == 1
    assert np.array_equal(actual.predict(coordinates), actual.labels)
    assert np.cos(actual.centroids[actual.labels] - coordinates).min() > 0.99


def test_gap_statistic_is_rejected():
    with pytest.raises(ValueError, match="another method"):
        cv.select_k(COORDINATES, [2, 3], metric="haversine", method="gap")
