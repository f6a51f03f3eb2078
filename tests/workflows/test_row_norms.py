"""Under cosine and correlation, no result or decision depends on a row's norm."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial import distance
from sklearn import cluster, metrics
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

import gpu_clustval as cv
from tests import reference
from tests.support import make_blobs

X, LABELS = make_blobs(240, 8, 4)
NORMS = np.exp(3 * np.random.default_rng(1).normal(size=(240, 1)))
INTERNAL = [name for name, index in cv.INDICES.items() if not index.needs_truth]
angles = pytest.mark.parametrize("metric", ["cosine", "correlation"])


def assert_same(actual, expected):
    """Compare two `to_dict()` results, apart from timings."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected.keys() - {"fit_seconds"}:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-8, nan_ok=True)
    else:
        assert actual == expected


@angles
def test_sums_of_squares_are_those_of_the_unit_rows(metric, backend_name):
    unit = reference.normalize_rows(X, metric).astype(float)
    options = {"metric": metric, "backend": backend_name}
    assert cv.calinski_harabasz_score(X * NORMS, LABELS, **options) == pytest.approx(
        metrics.calinski_harabasz_score(unit, LABELS), rel=1e-10
    )
    assert cv.inertia(X * NORMS, LABELS, **options).score == pytest.approx(
        reference.compute_inertia(unit, LABELS), rel=1e-10
    )


@angles
def test_report_is_independent_of_row_norms(metric, backend_name):
    rows = X * np.array([1, 1, 1, 40, 1, 1, 1, 1]) ** (LABELS == 0)[:, None]
    labels = np.where(np.arange(240) < 9, (LABELS + 1) % 4, LABELS)
    options = {"metric": metric, "indices": INTERNAL, "backend": backend_name}
    expected = cv.evaluate(rows, labels, **options)
    assert len(expected.suspects)
    assert_same(cv.evaluate(rows * NORMS, labels, **options).to_dict(), expected.to_dict())


def test_one_large_norm_does_not_make_a_feature_dominant():
    rows = X.copy()
    rows[0] = 1e6 * np.eye(8)[2]
    assert "Feature 2" in cv.evaluate(rows, LABELS).notes[0]
    assert cv.evaluate(rows, LABELS, metric="cosine").notes == ()


def test_sparse_scores_are_independent_of_row_norms():
    padded = scipy.sparse.csr_array(np.hstack([X * NORMS, np.zeros((240, 90))]))
    actual = cv.evaluate(padded, LABELS, metric="cosine", indices=INTERNAL[:5]).scores
    assert_same(actual, cv.evaluate(X, LABELS, metric="cosine", indices=INTERNAL[:5]).scores)


@angles
def test_comparison_is_independent_of_row_norms(metric):
    candidates = {"true": LABELS, "joined": LABELS // 2, "noisy": np.where(X[:, 0] > 2, -1, LABELS)}
    expected, rescaled = (
        cv.compare(rows, candidates, metric=metric, indices=INTERNAL).to_dict()
        for rows in (X, X * NORMS)
    )
    assert_same(rescaled, expected)


@angles
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "elbow"},
        {"method": "gap", "n_references": 4},
        {"pca": 4},
        {"scale": "standard", "pca": 4},
        {"sample_size": 120},
        {"clusterer": cluster.AgglomerativeClustering()},
    ],
)
def test_select_k_is_independent_of_row_norms(metric, options):
    expected, rescaled = (
        cv.select_k(rows, range(1, 8), metric=metric, random_state=0, **options)
        for rows in (X, X * NORMS)
    )
    assert rescaled.best_k == 4 or options == {"method": "elbow"}
    assert_same(rescaled.to_dict(), expected.to_dict())


@pytest.mark.parametrize("n_features", [2, 3, 20])
def test_gap_statistic_selects_one_cluster_for_uniform_directions(n_features):
    rows = np.random.default_rng(0).normal(size=(240, n_features)) * NORMS
    options = {"method": "gap", "metric": "cosine", "n_references": 8, "random_state": 0}
    assert cv.select_k(rows, range(1, 5), **options).best_k == 1


@angles
@pytest.mark.parametrize("scale", ["standard", "minmax", "robust"])
def test_scale_is_fitted_to_normalized_rows(metric, scale, backend_name):
    scaler = {"standard": StandardScaler, "minmax": MinMaxScaler, "robust": RobustScaler}[scale]()
    scaled = scaler.fit_transform(reference.normalize_rows(X, metric).astype(float))
    options = {"metric": metric, "scale": scale, "backend": backend_name}
    report = cv.evaluate(X * NORMS, LABELS, indices="silhouette", **options)
    expected = metrics.silhouette_score(scaled, LABELS, metric=metric)
    assert report.scores["silhouette"] == pytest.approx(expected, rel=1e-9)


def test_callable_metric_uses_the_arithmetic_mean():
    rows = X * NORMS
    actual = cv.davies_bouldin(rows, LABELS, metric=distance.cosine)
    np.testing.assert_allclose(actual.centroids[0], rows[LABELS == 0].mean(axis=0))


def make_batch(seed, stretch=0.0):
    """Return new rows of the same clusters, whose log norms have deviation `stretch`."""
    rng = np.random.default_rng(seed)
    labels = np.arange(900) % 3
    rows = 20 * np.eye(4)[labels] + 5 * rng.normal(size=(900, 4))
    return rows * np.exp(stretch * rng.normal(size=(900, 1))), labels


@angles
def test_drift_check_is_independent_of_row_norms(metric, backend_name, tmp_path):
    checks = []
    for stretch, factor in ((0, 1), (3, 100)):
        path = tmp_path / f"{stretch}.monitor"
        cv.DriftMonitor(*make_batch(0, stretch), metric=metric, backend=backend_name).save(path)
        monitor, (rows, labels) = cv.DriftMonitor.load(path), make_batch(1, stretch)
        rotated = rows + 0.4 * rows[:, [1, 2, 3, 0]]
        actual = [monitor.check(factor * X, y) for X in (rows, rotated) for y in (None, labels)]
        assert [check.status for check in actual] == ["ok", "ok", "critical", "critical"]
        checks.append([[check.ratio, check.movement, check.share_change] for check in actual])
    assert_same(*checks)


def test_format_1_cosine_baseline_detects_drift(tmp_path):
    """It was made from `make_batch(0)`, and holds the means of the rows as stored."""
    path = shutil.copy(
        Path(__file__).parents[1] / "fixtures" / "monitor_v1_cosine.sqlite", tmp_path
    )
    rows, labels = make_batch(1)
    for n_checks in (0, 3):
        monitor = cv.DriftMonitor.load(path)
        assert len(monitor.history) == n_checks
        assert monitor.check(rows).status == monitor.check(rows, labels).status == "ok"
        assert monitor.check(rows + 0.4 * rows[:, [1, 2, 3, 0]]).status == "critical"
        monitor.save(path)
