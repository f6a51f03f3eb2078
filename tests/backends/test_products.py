import numpy as np
import pytest
from scipy.sparse import csr_array

from gpu_clustval._backends.products import compute_thin_product


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, csr_array])
@pytest.mark.parametrize("n_rows", [0, 100, 256, 301])
@pytest.mark.parametrize("n_centroids", [1, 30, 100])
def test_thin_product_equals_matmul(layout, n_rows, n_centroids):
    rng = np.random.default_rng(0)
    rows, centroids = (
        rng.integers(9, size=(n, 384)).astype(np.float32) for n in (n_rows, n_centroids)
    )
    np.testing.assert_array_equal(compute_thin_product(layout(rows), centroids), rows @ centroids.T)
