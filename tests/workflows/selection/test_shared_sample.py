"""The sample whose distances give the silhouette for every k."""

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._indices.silhouette import shared_sample
from tests.support import make_blobs

X = make_blobs(3000, 48, 4, spread=1, dtype=np.float32)[0] + 100
OPTIONS = {"method": "silhouette", "n_init": 1, "max_iter": 3, "random_state": 0}


@pytest.fixture
def fallbacks(monkeypatch):
    """Shrink the sample, and record each labeling that falls back to `compute_estimate`."""
    calls, estimate = [], shared_sample.compute_estimate
    monkeypatch.setattr(shared_sample, "N_TARGETS", 128)
    monkeypatch.setattr(shared_sample, "HALF_WIDTH", 0.02)
    monkeypatch.setattr(
        shared_sample, "compute_estimate", lambda *args: calls.append(1) or estimate(*args)
    )
    return calls


@pytest.mark.parametrize("k", [2, 4])
def test_interval_contains_the_exact_score(k, fallbacks, backend_name):
    result = cv.select_k(X, [k], backend=backend_name, **OPTIONS)
    [row], exact = result.table, cv.silhouette_score(X, result.labels, backend="numpy")
    assert not fallbacks and row["silhouette"] == pytest.approx(exact, abs=0.005)
    assert row["silhouette_low"] < exact < row["silhouette_high"] <= row["silhouette_low"] + 0.04


def test_memory_limit_does_not_change_the_scores_or_labels(fallbacks):
    expected, limited = (
        cv.select_k(X, [2, 3, 4], memory_limit=limit, **OPTIONS) for limit in (None, "3MB")
    )
    assert not fallbacks and np.array_equal(limited.labels, expected.labels)
    for column in ("silhouette", "silhouette_low", "inertia"):
        np.testing.assert_allclose(limited.table[column], expected.table[column], 1e-5, 1e-6)


@pytest.mark.parametrize("violation", ["heavy tails", "rare cluster", "noise"])
def test_violated_assumption_falls_back_to_the_coreset_estimate(violation, fallbacks):
    rows, labels = X, np.arange(3000) % 2
    if violation == "heavy tails":
        rows = np.random.default_rng(0).standard_t(2, X.shape)
    else:
        labels[:10] = -1 if violation == "noise" else 2
    cv.select_k(rows, [2], clusterer=lambda *_: labels, **OPTIONS)
    assert fallbacks == [1]
