"""`estimate_silhouette`: the coverage of its confidence interval, and its options."""

import numpy as np
import pytest

import gpu_clustval as cv
from tests.support import make_blobs


def make_hard_data(kind, n=9000):
    rng = np.random.default_rng(1)
    labels = rng.integers(6, size=n)
    noise = rng.standard_t(1.5, (n, 3)) if kind == "heavy tails" else rng.normal(size=(n, 3))
    X, weights = 3 * rng.normal(size=(6, 3))[labels] + noise, None
    if kind == "rare clusters":  # each has two tight modes, far from its centroid
        labels[:120] = 6 + np.arange(120) // 60
        X[:120] = (
            0.01 * noise[:120] + 40 * (np.arange(120) % 10 == 0)[:, None] + 20 + labels[:120, None]
        )
    elif kind == "noise":
        labels[rng.random(n) < 0.4] = -1
    elif kind == "weights":
        weights = rng.lognormal(0, 1.5, n)
    return X.astype(np.float32), labels, weights


@pytest.mark.parametrize("kind", ["plain", "rare clusters", "noise", "heavy tails", "weights"])
def test_interval_has_nominal_coverage(kind):
    X, labels, weights = make_hard_data(kind)
    exact = cv.silhouette_score(X, labels, sample_weight=weights)
    runs = [
        cv.estimate_silhouette(X, labels, 0.01, 0.9, random_state=s, sample_weight=weights)
        for s in range(100)
    ]
    assert all(0 < run.high - run.low <= 0.02 and run.n_sampled < 1200 for run in runs)
    assert sum(run.low <= exact <= run.high for run in runs) >= 88
    assert abs(np.mean([run.score for run in runs]) - exact) < 0.002


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_estimate_is_equal_on_each_backend(metric, backend_name):
    X, labels = make_blobs(1000, 8, 3)
    actual, on_cpu = (
        cv.estimate_silhouette(X, labels, 0.03, metric=metric, random_state=0, backend=b)
        for b in (backend_name, "numpy")
    )
    assert actual.n_sampled == on_cpu.n_sampled < 125
    assert actual.score == pytest.approx(on_cpu.score, abs=1e-12)
    assert actual.low < cv.silhouette_score(X, labels, metric=metric) < actual.high


@pytest.mark.parametrize(("n", "metric"), [(300, "euclidean"), (20_000, "cosine")])
def test_estimate_is_exact_if_sampling_saves_no_time(n, metric):
    X, labels = make_blobs(n)
    actual = cv.estimate_silhouette(X, labels, metric=metric)
    assert actual.low == actual.high == cv.silhouette_score(X, labels, metric=metric)


@pytest.mark.parametrize("options", [{"tolerance": 0}, {"confidence": 95}, {"random_state": -1}])
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cv.estimate_silhouette(*make_blobs(), **options)
