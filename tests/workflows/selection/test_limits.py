"""The limits on a sweep's length and memory."""

import itertools

import numpy as np
import pytest
from sklearn.cluster import DBSCAN

import gpu_clustval as cv
from tests.execution.test_streaming import measure_peak_bytes
from tests.support import make_blobs


@pytest.mark.parametrize(
    ("sweep", "subject"),
    [
        (lambda X: cv.select_k(X, range(2, 10**6)), "length of ks"),
        (lambda X: cv.select_k(X, itertools.islice(itertools.count(2), 10**6)), "length of ks"),
        (lambda X: cv.tune(X, DBSCAN(), {"eps": range(10**6)}), r"param_grid\['eps'\]"),
        (lambda X: cv.tune(X, DBSCAN(), dict.fromkeys("abc", range(100))), "combinations"),
        (lambda X: cv.tune(X, DBSCAN(), [{"eps": range(5000)}] * 200), "combinations"),
    ],
)
def test_a_sweep_past_the_length_limit_is_rejected_before_it_is_expanded(sweep, subject):
    def run():
        with pytest.raises(ValueError, match=f"{subject}.* exceeds the limit of 10,000"):
            sweep(make_blobs()[0])

    run()  # the first call imports modules
    assert measure_peak_bytes(run) < 5e6


@pytest.mark.parametrize(
    ("kind", "options"),
    [("array", {}), ("array", {"pca": 16}), ("file", {}), ("file", {"metric": "cosine"})],
)
def test_stability_stays_within_memory_limit(kind, options, tmp_path):
    X = make_blobs(100_000, 96, 3, dtype=np.float32)[0]  # 38 MB
    if kind == "file":
        np.save(tmp_path / "x.npy", X)
        X = np.load(tmp_path / "x.npy", mmap_mode="r")

    def run():
        result = cv.stability(X, 3, n_resamples=1, memory_limit="20MB", random_state=0, **options)
        assert result.score == 1

    assert measure_peak_bytes(run) < 20e6


def test_memory_limit_does_not_change_stability():
    X = make_blobs(20_000, 32, 6, spread=0.5)[0]
    actual, expected = (
        cv.stability(X, 4, n_resamples=2, memory_limit=limit, random_state=0).similarities
        for limit in ("5MB", None)
    )
    np.testing.assert_allclose(actual, expected)
