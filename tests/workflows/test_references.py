"""A call keeps no reference to `X` in a cycle, which would hold its file or its GPU memory."""

import gc
import weakref

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_clustval as cv
from tests.support import make_blobs

CALLS = {
    "evaluate": cv.evaluate,
    "compare": lambda X, labels: cv.compare(X, {"a": labels, "b": np.roll(labels, 1)}),
    "select_k": lambda X, _: cv.select_k(X, [2, 3]),
    "gap": lambda X, _: cv.select_k(X, [2, 3], method="gap"),
    "pipeline": lambda X, _: cv.select_k(
        X, [2, 3], clusterer=make_pipeline(StandardScaler(), KMeans())
    ),
    "tune": lambda X, _: cv.tune(X, KMeans(), {"n_clusters": [2, 3]}),
    "stability": lambda X, _: cv.stability(X, 3, n_resamples=2),
    "monitor": lambda X, labels: cv.DriftMonitor(X, labels).check(X, labels),
    "lisi": cv.lisi,
    "dbcv": cv.dbcv_score,
}


@pytest.mark.parametrize("name", CALLS)
def test_input_is_freed_without_garbage_collection(name):
    X, labels = make_blobs(120, 4, 3)
    CALLS[name](X.copy(), labels)  # a first import may leave frames in a traceback's cycle
    reference = weakref.ref(X)
    gc.disable()
    try:
        CALLS[name](X, labels)
        del X
        assert reference() is None
    finally:
        gc.enable()
