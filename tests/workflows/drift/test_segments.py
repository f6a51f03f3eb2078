"""A new segment that is no farther from the centroids than the baseline's rows are."""

import numpy as np
import pytest

import gpu_clustval as cv

SEGMENT_REASON = "A new segment appeared"
# The variances fall off as those of embeddings do.
DEVIATIONS = 1 / np.sqrt(np.arange(1, 97))
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(96, 96)))[0]
CENTERS = 2 * np.random.default_rng(1).normal(size=(21, 96)) * DEVIATIONS
STEP = 1.2 * ROTATION[-1]  # half a cluster's radius, where the rows vary least


def draw(n_rows, seed, rare_fraction=0.005):
    rng = np.random.default_rng(seed)
    labels = rng.choice(21, n_rows, p=[(1 - rare_fraction) / 20] * 20 + [rare_fraction])
    return (CENTERS[labels] + rng.normal(size=(n_rows, 96)) * DEVIATIONS) @ ROTATION, labels


def draw_with_segment(n_rows):
    X = draw(n_rows, seed=3)[0]
    X[::20] += STEP
    return X


@pytest.fixture(scope="module")
def monitor():
    return cv.DriftMonitor(*draw(4000, seed=2))


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"scale": "standard", "pca": 20}])
def test_segment_is_reported_with_examples_after_a_save(options, backend_name, tmp_path):
    cv.DriftMonitor(*draw(4000, seed=2), **options).save(tmp_path / "monitor")
    check = cv.DriftMonitor.load(tmp_path / "monitor", backend=backend_name).check(
        draw_with_segment(4000)
    )
    assert check.status == "warning" and SEGMENT_REASON in check.reasons[0]
    assert len(check.far_examples) == 10 and not np.mod(check.far_examples, 20).any()


def test_far_warning_sets_the_minimum_segment_share():
    monitor = cv.DriftMonitor(*draw(4000, seed=2), thresholds=cv.Thresholds(far_warning=0.08))
    assert SEGMENT_REASON not in str(monitor.check(draw_with_segment(2000)).reasons)


def test_baseline_without_the_covariance_keeps_its_other_signals(tmp_path):
    monitor = cv.DriftMonitor(*draw(4000, seed=2))
    del monitor._entries["features/precision"]
    monitor.save(tmp_path / "monitor")
    loaded = cv.DriftMonitor.load(tmp_path / "monitor")
    assert SEGMENT_REASON not in str(loaded.check(draw_with_segment(2000)).reasons)
    assert loaded.check(draw_with_segment(2000) + 1).status == "critical"


@pytest.mark.parametrize("n_rows", [1, 40, 500, 3000])
def test_unchanged_rows_are_not_a_segment(monitor, n_rows):
    assert [monitor.check(draw(n_rows, seed)[0]).reasons for seed in range(3, 8)] == [()] * 5


def test_existing_cluster_that_moves_or_grows_is_not_a_segment(monitor):
    X, labels = draw(3000, seed=3)
    X[labels == 4] += STEP
    for batch in (X, draw(3000, seed=3, rare_fraction=0.06)[0]):
        check = monitor.check(batch)
        assert check.status != "ok" and SEGMENT_REASON not in str(check.reasons)


def test_change_of_all_rows_is_not_a_segment(monitor):
    X = draw(3000, seed=3)[0]
    noise = 0.3 * np.random.default_rng(0).normal(size=X.shape)
    assert SEGMENT_REASON not in str(
        [monitor.check(X + change).reasons for change in (STEP, noise)]
    )


@pytest.mark.parametrize("step", [STEP, 2 * STEP], ids=["near", "far"])
@pytest.mark.parametrize("n_rows", [100, 500])
def test_status_does_not_decrease_as_a_segment_grows(monitor, step, n_rows):
    levels = []
    for fraction in (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1):
        X = draw(n_rows, seed=3)[0]
        X[: int(fraction * n_rows)] += step
        levels.append(["ok", "warning", "critical"].index(monitor.check(X).status))
    assert levels == sorted(levels) and (levels[0], levels[-1]) == (0, 2)
