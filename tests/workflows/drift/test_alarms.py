"""No alarm without drift, and alarms that identify what changed."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.metrics import pairwise_distances

import gpu_clustval as cv
from gpu_clustval._engine import Device, RowBlock
from gpu_clustval._inputs.metrics import resolve_metric
from gpu_clustval._workflows.drift.profiles import CentroidSearch
from gpu_clustval._workflows.drift.signals.significance import compute_pearson_quantile
from tests.workflows.drift.test_drift import make_sampler

PACKAGES = np.load(Path(__file__).parents[3] / "examples" / "debian_packages.npz")["X"]
PACKAGES = np.random.default_rng(0).permutation(PACKAGES.astype(np.float32))
OLD, NEW = PACKAGES[:1000], PACKAGES[1000:]


def fit_kmeans(X, k, seed=0):
    return KMeans(k, n_init=1, random_state=seed).fit(X)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_small_fitted_baseline_accepts_predicted_and_refitted_labels(metric):
    model = fit_kmeans(OLD, 50)
    monitor = cv.DriftMonitor(OLD, model.labels_, metric=metric)
    for batch in (NEW, NEW[:300]):
        refit = fit_kmeans(batch, 50, seed=1).labels_
        for labels in (None, model.predict(batch), refit):
            assert monitor.check(batch, labels).reasons == ()
    refit = fit_kmeans(NEW, 50, seed=1).labels_
    assert "refit" in monitor.check(NEW, refit).notes[0]
    assert monitor.check(NEW + 0.5 * NEW.std(), refit).status != "ok"


def test_agglomerative_refit_is_not_drift():
    old, new = (AgglomerativeClustering(12).fit_predict(X) for X in (OLD, NEW))
    assert cv.DriftMonitor(OLD, old).check(NEW, new).reasons == ()


def test_refit_in_a_local_minimum_is_not_drift_but_wrong_labels_alert():
    draw = make_sampler(spread=5)
    monitor, (X, labels) = cv.DriftMonitor(*draw()), draw()
    starts = np.array([X[labels == k].mean(axis=0) for k in range(10)])
    starts[8:] = starts[8:].mean(axis=0), starts[0] + 0.1
    local_minimum = KMeans(10, init=starts[::-1], n_init=1).fit_predict(X)
    check = monitor.check(X, local_minimum)
    assert check.status == "ok" and check.ratio > 1.3 and "refit" in check.notes[0]
    assert "vanished: 7" in str(monitor.check(X, np.where(labels == 7, 3, labels)))
    swapped = np.where(np.arange(len(X)) % 5, labels, np.roll(labels, 1))
    assert "Davies-Bouldin is" in str(monitor.check(X, swapped))


def test_outlier_in_a_cluster_of_near_duplicates_is_not_drift():
    rng, labels = np.random.default_rng(0), np.arange(4000) % 200
    centers, radii = 3 * rng.normal(size=(200, 20)), np.where(np.arange(200) < 20, 1e-3, 1)

    def draw_rows(labels):
        return centers[labels] + radii[labels, None] * rng.normal(size=(len(labels), 20))

    monitor, batch = cv.DriftMonitor(draw_rows(labels), labels), draw_rows(labels[:200])
    batch[0] += rng.normal(size=20)
    assert monitor.check(batch).reasons == monitor.check(batch, labels[:200]).reasons == ()
    moved = draw_rows(labels) + 0.1 * (labels == 3)[:, None]
    assert "spacing: cluster 3 by" in monitor.check(moved, labels).reasons[0]


def test_noise_on_unit_vectors_alerts_at_every_size():
    rng = np.random.default_rng(0)
    monitor = cv.DriftMonitor(OLD, fit_kmeans(OLD, 10).labels_, metric="cosine")
    for n_rows in (50, 500, 6000):
        batch = NEW[rng.integers(len(NEW), size=n_rows)]
        batch /= np.linalg.norm(batch, axis=1, keepdims=True)
        assert monitor.check(batch + 0.1 * rng.normal(size=batch.shape)).status != "ok"


@pytest.mark.parametrize("is_labeled", [False, True])
def test_far_rows_are_reported_with_examples(is_labeled, backend_name):
    draw = make_sampler()
    monitor, (X, _) = cv.DriftMonitor(*draw(), backend=backend_name), draw()
    X[::20, 5] += 30
    check = monitor.check(X, monitor.predict(X) if is_labeled else None)
    reason = check.reasons[0]
    assert "far from every cluster" in reason and "They have feature 5 high." in reason
    assert len(check.far_examples) == 10 and not np.mod(check.far_examples, 20).any()
    assert check.far_share == pytest.approx(0.06, abs=0.01)


def test_alarm_names_the_cluster_feature_and_direction():
    draw = make_sampler()
    monitor, (X, labels) = cv.DriftMonitor(*draw()), draw()
    X[labels == 4, 7] -= 2
    check = monitor.check(X)
    assert "cluster 4 by 0.50 (feature 7 down)" in " ".join(check.reasons)
    assert (check.clusters[0]["cluster"], check.clusters[0]["direction"]) == ("4", "feature 7 down")


@pytest.mark.parametrize(("factor", "direction"), [(0, "narrower"), (5, "wider")])
def test_feature_variance_change_alerts_without_a_mean_change(factor, direction):
    draw = make_sampler(spread=0.5)
    monitor, (X, _) = cv.DriftMonitor(*draw()), draw()
    X[:, 2] = X[:, 2].mean() + factor * (X[:, 2] - X[:, 2].mean())
    assert f"Features changed: feature 2 {direction}" in str(monitor.check(X))


def test_significant_share_change_below_the_threshold_does_not_alert():
    rng = np.random.default_rng(0)

    def draw_batch(share):
        labels = rng.random(20_000) < share
        return rng.normal(size=(20_000, 3)) + 10 * labels[:, None], labels

    monitor = cv.DriftMonitor(*draw_batch(0.5))
    assert [monitor.check(*draw_batch(share)).status for share in (0.57, 0.63)] == ["ok", "warning"]


def test_tied_values_rounded_by_another_dtype_do_not_alert():
    X, labels = make_sampler(d=3)()
    X = np.column_stack([X, np.full(len(X), 0.1), 0.3 * (labels % 2)])
    for old, new in ((X, X.astype(np.float32)), (X.astype(np.float32), X)):
        assert cv.DriftMonitor(old, labels).check(new).reasons == ()


def test_haversine_centroids_on_the_antimeridian(backend_name):
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    locations = np.array([[0.2, np.pi], [0.2, 0], [-0.5, 1.5]])

    def draw_batch(east=0.0):
        X = locations[labels] + 0.02 * rng.normal(size=(900, 2)) + [0, east]
        return np.column_stack([X[:, 0], (X[:, 1] + np.pi) % (2 * np.pi) - np.pi])

    monitor = cv.DriftMonitor(draw_batch(), labels, metric="haversine", backend=backend_name)
    assert monitor.predict(draw_batch()).tolist() == labels.tolist()
    assert monitor.check(draw_batch()).reasons == monitor.check(draw_batch(), labels).reasons == ()
    assert monitor.check(draw_batch(east=0.03)).movement == pytest.approx(1, abs=0.1)


def test_many_renamed_clusters_within_a_memory_limit():
    rng, k = np.random.default_rng(0), 3000
    centers, labels = 3 * rng.normal(size=(k, 8)), np.arange(4 * k) % k
    old, new = centers[labels] + rng.normal(size=(2, 4 * k, 8))
    monitor = cv.DriftMonitor(old, labels, memory_limit="20MB")
    tracemalloc.start()
    check, peak = monitor.check(new, k - labels), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert check.status == "ok" and peak < 20e6  # all pairs of centroids would take 72 MB


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_leave_one_out_distances_match_recomputed_centroids(metric):
    X, labels = make_sampler(d=5, k=4, spread=0.7)(40)
    baseline = cv.DriftMonitor(X, labels, metric=metric)._baseline
    if metric == "cosine":
        X /= np.linalg.norm(X, axis=1, keepdims=True)
    expected = []
    for i, others in enumerate(~np.eye(len(X), dtype=bool)):
        centroids = [X[others & (labels == k)].mean(axis=0) for k in range(4)]
        expected.append(pairwise_distances(X[[i]], centroids, metric=metric)[0])
    resolved = resolve_metric(metric, {}, "euclidean", False)
    search = CentroidSearch(baseline.labeled, resolved, resolved)
    codes, distances, _ = search.find_nearest_left_out(
        RowBlock(Device.for_host(), 0, X, labels, None)
    )
    assert codes.tolist() == np.argmin(expected, axis=1).tolist()
    assert distances == pytest.approx(np.min(expected, axis=1) * (1 + (metric == "cosine")))


@pytest.mark.parametrize("deviations", [[1], [1] * 30, [5] + [1] * 30])
def test_pearson_quantile_is_exceeded_with_probability_0_001(deviations):
    rows = np.random.default_rng(0).normal(size=(100_000, len(deviations))) * deviations
    assert 5e-4 < np.mean((rows**2).sum(axis=1) > compute_pearson_quantile(rows)) < 1.5e-3


def test_ties_are_broken_alike_in_the_baseline_and_in_a_batch():
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    old, new = rng.random((2, 900, 4)) < np.array([0.1, 0.5, 0.9])[labels, None]
    assert cv.DriftMonitor(old, labels, metric="hamming").check(new).reasons == ()


REPEAT_COUNTS = {
    "twice": np.full(200, 2),
    "past the sample size": np.full(200, 40),
    "geometric": np.random.default_rng(0).geometric(0.5, 200),
    "a few rows": np.where(np.arange(200) % 20, 1, 8),
}


@pytest.mark.parametrize("pattern", REPEAT_COUNTS)
def test_duplicate_rows_raise_no_alarm_and_hide_no_drift(pattern, tmp_path):
    model = fit_kmeans(OLD, 10)
    cv.DriftMonitor(OLD, model.labels_, metric="cosine").save(tmp_path / "m")
    monitor = cv.DriftMonitor.load(tmp_path / "m")
    for rows in np.split(NEW[:600], 3):
        batch = rows.repeat(REPEAT_COUNTS[pattern], axis=0)
        assert monitor.check(batch).reasons == ()
        assert monitor.check(batch, model.predict(batch)).reasons == ()
    assert monitor.check(batch + 0.2 * OLD.std()).status != "ok"


def test_one_row_repeated_many_times_is_drift():
    monitor, batch = cv.DriftMonitor(OLD, fit_kmeans(OLD, 10).labels_), NEW[:500].copy()
    batch[:50] = batch[0]
    assert monitor.check(batch).status != "ok"
    assert monitor.check(batch[[0] * 500]).status == "critical"


def test_equal_rows_of_discrete_features_count_as_independent():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 2

    def draw(probability):
        return np.column_stack([1 + 9 * labels, rng.random(3000) < probability])

    monitor = cv.DriftMonitor(draw(0.5), labels)
    assert [monitor.check(draw(p)).status for p in (0.5, 0.7)] == ["ok", "warning"]


def test_far_share_and_status_are_monotonic_in_the_fraction_of_wider_rows():
    draw = make_sampler(d=200, k=5)
    monitor, (X, labels) = cv.DriftMonitor(*draw()), draw(500)
    means = cv.davies_bouldin(*draw(20_000)).centroids[labels]
    wider = means + 1.2 * (X - means)
    checks = [monitor.check(np.vstack([wider[:n], X[n:]])) for n in (0, 50, 100, 250, 350, 500)]
    assert (np.diff([check.far_share for check in checks]) > 0).all()
    assert [check.status for check in checks] == ["ok", *["warning"] * 5]


def test_check_is_independent_of_memory_limit():
    labels = fit_kmeans(OLD, 10).labels_
    actual, expected = (
        cv.DriftMonitor(OLD, labels, memory_limit=limit).check(NEW + 0.01)
        for limit in ("18MB", None)
    )
    assert actual.reasons == expected.reasons != ()
    assert (actual.far_share, actual.features) == (expected.far_share, expected.features)
    with pytest.raises(cv.JobTooLargeError, match=r"a sample of 1,000 rows.*raise memory_limit"):
        cv.DriftMonitor(OLD, labels, memory_limit="5MB")
