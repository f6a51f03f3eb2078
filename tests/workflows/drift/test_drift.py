"""`DriftMonitor`: its alerts and its false alarms."""

from pathlib import Path

import numpy as np
import pytest

import gpu_clustval as cv


def make_sampler(d=16, k=10, spread=2.0, tails=None, skew=0.0, noise=0.0):
    """Return a function that draws fresh batches from one distribution."""
    rng = np.random.default_rng(0)
    centers, shares = spread * rng.normal(size=(k, d)), np.arange(1, k + 1) ** -skew

    def draw(n=3000):
        labels = rng.choice(k, n, p=shares / shares.sum())
        scatter = rng.standard_t(tails, (n, d)) if tails else rng.normal(size=(n, d))
        return centers[labels] + scatter, np.where(rng.random(n) < noise, -1, labels)

    return draw


def zero_rows(X, labels):
    return np.where(np.arange(len(X))[:, None] % 5, X, 0), labels


DRIFTS = {
    "a fifth zeroed": zero_rows,
    "three clusters gone": lambda X, labels: (X[labels > 2], labels[labels > 2]),
    "all shifted": lambda X, labels: (X + 0.7, labels),
    "one cluster moved": lambda X, labels: (X + 0.5 * (labels == 4)[:, None], labels),
    "collapsed": lambda X, labels: (X[labels == 1], labels[labels == 1]),
}


@pytest.mark.parametrize("drift", DRIFTS)
@pytest.mark.parametrize("is_labeled", [True, False])
@pytest.mark.parametrize("shape", [{}, {"d": 200, "k": 40, "spread": 0.6}])
def test_each_kind_of_drift_alerts(drift, is_labeled, shape):
    draw = make_sampler(**shape)
    X, labels = DRIFTS[drift](*draw())
    check = cv.DriftMonitor(*draw(6000)).check(X, labels if is_labeled else None)
    assert check.status != "ok" and check.reasons


@pytest.mark.parametrize(
    ("shape", "n"),
    [
        ({}, 2000),
        ({}, 60),
        ({"d": 1, "k": 3, "spread": 8}, 400),
        ({"d": 2, "k": 12, "spread": 4}, 1000),
        ({"d": 3, "k": 5, "spread": 5, "tails": 3}, 500),
        ({"d": 100, "k": 60, "spread": 0.5, "skew": 1.2, "noise": 0.2}, 1000),
    ],
)
def test_false_alarm_count_is_consistent_with_one_percent(shape, n):
    draw, alarms = make_sampler(**shape), 0
    for _ in range(10):
        monitor = cv.DriftMonitor(*draw(3000))
        for _ in range(8):
            X, labels = draw(n)
            alarms += (monitor.check(X, labels).status != "ok") + (monitor.check(X).status != "ok")
    assert alarms <= 4  # the 97.5% quantile of Binomial(160, 0.01); bench.quality measures the rate


@pytest.mark.parametrize(
    ("factor", "options", "status"),
    [
        (1.2, {}, "ok"),
        (1.4, {}, "warning"),
        (1.7, {}, "critical"),
        (1.2, {"warning": 1.1, "critical": 1.15}, "critical"),
    ],
)
def test_davies_bouldin_ratio_sets_the_status(factor, options, status, backend_name):
    X, labels = make_sampler(k=3)(600)
    means = cv.davies_bouldin(X, labels).centroids[labels]
    check = cv.DriftMonitor(
        X, labels, backend=backend_name, thresholds=cv.Thresholds(**options)
    ).check(means + factor * (X - means), labels)
    assert (check.status, check.backend) == (status, backend_name)
    assert check.ratio == pytest.approx(factor)


def test_refit_may_rename_clusters_but_not_remove_or_add_them():
    draw = make_sampler()
    monitor = cv.DriftMonitor(*draw())
    X, labels = draw()
    assert monitor.check(X, [f"new{label * 3 % 10}" for label in labels]).status == "ok"
    assert "vanished: 7" in monitor.check(X[labels != 7], (labels[labels != 7] + 5) % 10).reasons[0]
    X[:200], labels[:200] = X[:200] / 10 + 30, 99
    assert "New clusters appeared: 99 (0.0% to 6.7%)." in str(monitor.check(X, labels))
    assert len(monitor.history) == 3


@pytest.mark.parametrize("is_labeled", [True, False])
def test_drift_is_detected_in_a_small_batch_of_real_embeddings(is_labeled):
    data = np.load(Path(__file__).parents[3] / "examples" / "debian_packages.npz")
    old, new = np.split(np.random.default_rng(0).permutation(2400), [1600])
    monitor, batch = (
        cv.DriftMonitor(data["X"][old], data["section"][old]),
        (data["X"][new], data["section"][new]),
    )
    is_kept = ~np.isin(batch[1], ["fonts", "games", "mail"])
    batches = [
        batch,
        zero_rows(*batch),
        (batch[0][is_kept], batch[1][is_kept]),
        (batch[0] + 0.02, batch[1]),
    ]
    statuses = [monitor.check(X, labels if is_labeled else None).status for X, labels in batches]
    assert statuses == ["ok", "critical", "critical", "critical"]


def test_noise_and_zero_vectors_alert():
    draw = make_sampler(noise=0.05)
    monitor = cv.DriftMonitor(*draw(), metric="cosine")
    X, labels = draw()
    assert (
        monitor.check(X, labels, sample_size=900, random_state=0).status
        == monitor.check(X).status
        == "ok"
    )
    assert "noise rose" in monitor.check(X, np.where(np.arange(3000) % 4, labels, -1)).reasons[0]
    assert monitor.check(X, np.full(3000, -1)).status == "critical"
    assert "all zeros" in monitor.check(zero_rows(X, labels)[0]).reasons[0]


def test_invalid_batches_and_options_are_rejected():
    X, labels = make_sampler()()
    monitor = cv.DriftMonitor(X, labels)
    with pytest.raises(ValueError, match="3 features, and the baseline has 16"):
        monitor.check(X[:, :3])
    with pytest.raises(ValueError, match="first in row 0"):
        monitor.check(X * np.nan)
    with pytest.raises(ValueError, match="above critical"):
        cv.Thresholds(warning=2)
    with pytest.raises(TypeError, match=r"pass thresholds=Thresholds\(warning="):
        cv.DriftMonitor(X, labels, warning=2)
    with pytest.raises(TypeError, match="did you mean 'thresholds'"):
        cv.DriftMonitor(X, labels, threshold=2)
    with pytest.raises(TypeError, match=r"must be a gpu_clustval\.Thresholds"):
        cv.DriftMonitor(X, labels, thresholds={"warning": 1.2})
    with pytest.raises((TypeError, ValueError), match="random_state"):
        monitor.check(X, random_state="abc")
    assert monitor.history == []


@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_rows_whose_squares_are_out_of_range_need_scaling(factor):
    draw = make_sampler(d=4)
    X, labels = draw(500)
    with pytest.raises(ValueError, match="range of float64: pass scale="):
        cv.DriftMonitor(X * factor, labels)
    monitor = cv.DriftMonitor(X * factor, labels, scale="standard")
    assert [monitor.check((X + shift) * factor).status for shift in (0, 3)] == ["ok", "critical"]
