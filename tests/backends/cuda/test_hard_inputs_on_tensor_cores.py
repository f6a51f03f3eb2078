"""The accuracy contract on the hard inputs, forced onto the tensor cores."""

import numpy as np
import pytest

import gpu_clustval as cv
from tests.support import assert_silhouette, make_blobs

X, LABELS = make_blobs(150, 80, 3, spread=0.5, dtype=np.float32)
INPUTS = {
    "offset": X + np.float32(1e4),
    "huge": X * np.float32(1e30),
    "tiny": X * np.float32(1e-30),
    "subnormal": X * np.float32(2.0**-135),
    "one wide feature": X * np.append(100, np.ones(79)).astype(np.float32),
    "heavy tails": X * np.random.default_rng(0).standard_t(1.2, (150, 1)).astype(np.float32),
    "outlier": np.vstack([X[:1] * 1e6, X[1:]]),
    "distant clusters": X + np.float32(1e5) * (LABELS[:, None] == 0),
    "distant modes": X + np.float32(30) * (X[:, :1] > X[:, :1].mean()),
    "five distinct rows": X[np.arange(150) % 5],
    "binary": (X > 0.5).astype(np.float32),
}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_silhouette_meets_the_contract(forced_tensor_cores, metric, name):
    result = cv.silhouette(INPUTS[name], LABELS, metric=metric, backend="cupy")
    assert_silhouette(result, INPUTS[name], LABELS, metric)
