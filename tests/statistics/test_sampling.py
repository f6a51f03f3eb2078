"""Drawing rows on either backend."""

import numpy as np

import gpu_clustval as cv
from gpu_clustval._statistics.sampling import generate_row_uniforms
from tests.support import make_blobs


def test_row_uniforms_match_splitmix64():
    def expected(state):
        for _ in range(5):
            z = state = (state + 0x9E3779B97F4A7C15) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            yield (z ^ z >> 31) >> 11

    assert (generate_row_uniforms(np, 2**61, 0, 5) * 2**53).tolist() == list(expected(2**61))
    np.testing.assert_array_equal(
        generate_row_uniforms(np, 7, 3, 2), generate_row_uniforms(np, 7, 0, 5)[3:]
    )


def test_estimate_transfers_no_per_row_arrays(device):
    import cupy

    moved = []
    for n in (15_000, 30_000):  # large enough for the coresets' pool to have its full size
        X, labels = map(cupy.asarray, make_blobs(n, 2, 3, spread=30, dtype=np.float32))
        device.reset_counters()
        cv.estimate_silhouette(X, labels, 0.05, random_state=0)
        moved.append(device.uploaded_bytes + device.downloaded_bytes)
    assert moved[1] - moved[0] < 5000
