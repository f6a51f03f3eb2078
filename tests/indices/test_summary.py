"""The text that an index's result displays."""

import numpy as np
import pytest

import gpu_clustval as cv
from tests.support import make_blobs


def test_silhouette_summary_lists_scalars_clusters_and_other_fields():
    result = cv.silhouette([0, 2, 5, 10, 14], ["a", "a", "?", "b", "b"], noise="?", backend="numpy")
    assert repr(result).splitlines() == [
        "SilhouetteResult(score=0.720299, n_noise=1, backend='numpy', rms_error=0.0, "
        "cluster_error=0.0, n_checked=0)",
        "clusters  sizes  cluster_scores",
        "     'a'      2        0.816667",
        "     'b'      2        0.623932",
        "Other fields: samples (5,), neighbor (5,), codes (5,)",
    ]


@pytest.mark.parametrize(
    "index", [cv.silhouette, cv.estimate_silhouette, cv.davies_bouldin, cv.inertia]
)
def test_summary_is_short_and_escapes_labels(index):
    X, codes = make_blobs(900, 20, 300)
    result = index(X, np.array([f"{code}\x1b[2J\n{'x' * 500}" for code in codes]))
    text = repr(result)
    assert f"score={result.score:.6g}" in text and "10 of 300 clusters" in text
    assert len(text) < 1500 and len(text.splitlines()) <= 14 and "\x1b" not in text


def test_summary_does_not_compute_lazy_fields():
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    X, labels = make_blobs(60)
    result = cv.silhouette(da.from_array(X, chunks=(30, -1)), labels, metric="cosine")
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("repr computed a Dask array")):
        assert "samples (60,)" in repr(result)
