"""`bench.gpu counts` stubs the kernels, and must report the counts of a real run."""

from functools import partial

import pytest

import gpu_clustval as cv
from bench.data import make_blobs
from bench.gpu import counts, stubbed_device
from tests.solvers import compute_score_by


@pytest.mark.parametrize(
    "function", [partial(compute_score_by, "covariances"), cv.davies_bouldin_score]
)
def test_stubbed_counts_equal_emulated_counts(device, monkeypatch, function):
    shape = 900, 8, 6
    stubbed = counts.count_on_blobs(counts.prepare_call(function), *shape)
    with stubbed_device.stubbed_h100():
        import cupy

        estimate = function(*make_blobs(*shape, xp=cupy))
    monkeypatch.setattr(stubbed_device, "STUBS", {})
    assert counts.count_on_blobs(counts.prepare_call(function), *shape) == stubbed
    assert stubbed["launches"] > 0
    assert estimate == pytest.approx(function(*make_blobs(*shape)), abs=1e-6)
