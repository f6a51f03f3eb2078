"""For each signal and correction, a case that the monitor gets wrong without it."""

import numpy as np
import pytest

import gpu_clustval as cv
from tests.workflows.drift.test_alarms import NEW, OLD, fit_kmeans
from tests.workflows.drift.test_drift import make_sampler


def assert_reason(check, text):
    assert text in " ".join(check.reasons), check.reasons


@pytest.mark.parametrize(
    ("n_copies", "text"), [(0, "vanished: 3"), (1, "halved: 3"), (8, "doubled: 3")]
)
def test_one_clusters_share_changes(n_copies, text):
    draw = make_sampler(k=30)
    monitor, (X, labels) = cv.DriftMonitor(*draw(9000)), draw(15_000)
    is_kept = np.arange(15_000) % 8 < np.where(labels == 3, n_copies, 3)
    assert_reason(monitor.check(X[is_kept]), text)


def test_many_small_share_changes_alert_together():
    draw = make_sampler(k=30)
    monitor, (X, labels) = cv.DriftMonitor(*draw(6000)), draw(6000)
    assert_reason(monitor.check(X[(labels % 2 > 0) | (np.arange(6000) % 5 < 3)]), "shares changed")


def test_move_in_many_dimensions_is_detected_in_a_small_batch():
    draw = make_sampler(d=100, k=30)
    monitor, (X, labels) = cv.DriftMonitor(*draw()), draw(900)
    check = monitor.check(X + 0.4 * (labels == 4)[:, None])
    assert_reason(check, "Centroids moved, relative to their radius or spacing: cluster 4 by")


def test_few_rows_beyond_the_baselines_maximum_alert():
    draw = make_sampler()
    monitor, X = cv.DriftMonitor(*draw(6000)), draw(60)[0]
    X[:3, 5] += 30
    assert set(monitor.check(X).far_examples[:3]) == {0, 1, 2}


def test_outliers_of_tight_clusters_are_far_beside_a_wide_cluster():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 5
    radii = np.array([0.5, 0.5, 0.5, 0.5, 4])[labels, None]
    X, batch = 50 * np.eye(5, 8)[labels] + radii * rng.normal(size=(2, 3000, 8))
    batch[::20] += 2 * rng.choice([-1, 1], (150, 8))
    examples = cv.DriftMonitor(X, labels).check(batch).far_examples
    assert len(examples) == 10 and not np.mod(examples, 20).any()


def test_examples_are_typical_far_rows_and_not_the_farthest():
    draw = make_sampler(spread=0.5)
    monitor, X = cv.DriftMonitor(*draw()), draw()[0]
    X[::20, :8] += 4
    X[1:6, :8] -= 20
    assert not np.mod(monitor.check(X).far_examples, 20).any()


def test_tiny_clusters_raise_no_false_alarm():
    draw = make_sampler(d=4, k=3000, spread=30)
    monitor = cv.DriftMonitor(*draw(15_000))
    assert [monitor.check(*draw(n_rows)).reasons for n_rows in (3000, 3000, 6000)] == [()] * 3


def test_ratio_of_a_small_baseline_or_batch_is_not_significant():
    monitor = cv.DriftMonitor(OLD[:200], fit_kmeans(OLD[:200], 40).labels_, metric="cosine")
    check = monitor.check(NEW)
    assert check.ratio > 1.3 and check.reasons == ()
    draw = make_sampler(d=2, k=12, spread=4)
    monitor = cv.DriftMonitor(*draw(), thresholds=cv.Thresholds(warning=1.01))
    checks = [monitor.check(*draw(100)) for _ in range(10)]
    assert max(check.ratio for check in checks) > 1.1 and not any(c.reasons for c in checks)


def test_new_label_alerts_although_the_labels_follow_kmeans():
    draw = make_sampler(d=2, k=4, spread=30)
    monitor, (X, labels) = cv.DriftMonitor(*draw()), draw()
    is_split = (labels == 1) & (X[:, 0] > X[labels == 1, 0].mean())
    assert_reason(monitor.check(X, np.where(is_split, 4, labels)), "New clusters appeared: 4")


def test_baselines_duplicate_rows_raise_no_alarm_and_hide_no_drift():
    draw = make_sampler(d=40, k=5, spread=1)
    X, labels = draw(300)
    monitor = cv.DriftMonitor(X.repeat(8, axis=0), labels.repeat(8))
    for batch in (draw()[0], draw(300)[0].repeat(8, axis=0)):
        assert monitor.check(batch).reasons == ()
        assert monitor.check(batch + 0.6).status != "ok"


def test_overfitted_centroids_get_an_allowance():
    draw = make_sampler(d=2, k=1)
    X, batch = draw(1000)[0], draw(6000)[0]
    assert all(
        cv.DriftMonitor(X, fit_kmeans(X, 100, seed).labels_).check(batch).reasons == ()
        for seed in range(3)
    )


def test_wrong_labels_get_no_overfitting_allowance():
    draw = make_sampler(d=10, k=1)
    X, _, batch = (draw(n_rows)[0] for n_rows in (300, 100, 500))
    model = fit_kmeans(X, 50)
    labels = np.where(np.arange(500) % 3, model.predict(batch), np.roll(model.predict(batch), 1))
    assert_reason(cv.DriftMonitor(X, model.labels_).check(batch, labels), "Davies-Bouldin is")


def test_one_moved_cluster_is_not_excused_as_a_refit():
    draw = make_sampler(d=2, k=1)
    X, _, _, batch = (draw(n_rows)[0] for n_rows in (1000, 100, 500, 2000))
    model = fit_kmeans(X, 50)
    labels = model.predict(batch)
    batch[labels == 0] += 0.7 / np.sqrt(2)
    check = cv.DriftMonitor(X, model.labels_).check(batch, labels)
    assert_reason(check, "By the batch's labels: Centroids moved")


def test_two_clusters_that_swap_names_are_paired_by_centroid():
    draw = make_sampler(spread=0.5)
    monitor, (X, labels) = cv.DriftMonitor(*draw()), draw()
    assert monitor.check(X, np.where(labels < 2, 1 - labels, labels)).reasons == ()


def test_clusters_of_a_few_baseline_rows_are_not_tested_for_movement():
    draw = make_sampler(d=1, k=100, spread=100)
    monitor = cv.DriftMonitor(*draw(200))
    assert [monitor.check(*draw(n_rows)).reasons for n_rows in (100, 300)] == [()] * 2


def test_slight_growth_of_all_distances_alerts_only_in_many_dimensions():
    for n_features, factor, expected in ((8, 1.12, "ok"), (200, 1.15, "warning")):
        rng, labels = np.random.default_rng(0), np.arange(3000) % 3
        centers, noise = 30 * np.eye(3, n_features)[labels], rng.normal(size=(2, 3000, n_features))
        check = cv.DriftMonitor(centers + noise[0], labels).check(centers + factor * noise[1])
        assert check.far_share > 0.03 and check.status == expected


@pytest.mark.parametrize(("n_rows", "k"), [(30, 20), (60, 40)])
def test_shuffled_labels_of_a_small_batch_are_not_a_refit(n_rows, k):
    draw = make_sampler(d=200, k=k, spread=0.6)
    monitor, (X, labels) = cv.DriftMonitor(*draw()), draw(n_rows)
    assert monitor.check(X, np.roll(labels, 1)).status != "ok"


def test_renamed_and_partly_shuffled_labels_are_not_excused_as_a_refit():
    draw = make_sampler(d=100, k=10, spread=0.35)
    monitor, (X, labels) = cv.DriftMonitor(*draw()), draw()
    noisy = np.where(np.arange(3000) % 3, labels, np.roll(labels, 1))
    assert_reason(monitor.check(X, (noisy + 1) % 10), "Davies-Bouldin is")


def test_small_baseline_has_no_false_segments():
    draw = make_sampler(d=100, k=2, spread=0.1)
    monitor = cv.DriftMonitor(*draw(200))
    assert [monitor.check(draw(2000)[0]).segment_share for _ in range(3)] == [0] * 3


def test_few_outliers_of_real_embeddings_are_not_a_segment():
    monitor = cv.DriftMonitor(OLD, fit_kmeans(OLD, 5).labels_)
    batch = NEW[:60].copy()
    batch[:3] = batch[:3] / 2 + NEW[100]
    assert monitor.check(batch).segment_share == 0


def test_segment_of_many_subtopics_is_counted_in_full():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 3
    X, batch = 3 * np.eye(3, 100)[labels] + rng.normal(size=(2, 3000, 100))
    offsets = 0.7 * rng.choice([-1, 1], 100) + 1.5 * rng.choice([-1, 1], (10, 100))
    batch[:1200] += offsets[np.arange(1200) % 10]
    assert cv.DriftMonitor(X, labels).check(batch).segment_share > 0.25
