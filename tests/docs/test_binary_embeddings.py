"""The manual's `unpack_signs` gives scikit-learn's Hamming silhouette for each packing it lists."""

import numpy as np
import pytest
from sklearn.metrics import silhouette_samples

import gpu_clustval as cv
from tests.docs.examples import ROOT
from tests.support import make_blobs

PACKINGS = {
    "uint8": lambda bits: np.packbits(bits, axis=1),
    "int8": lambda bits: (np.packbits(bits, axis=1).astype(int) - 128).astype(np.int8),
    "little-endian": lambda bits: np.packbits(bits, axis=1, bitorder="little"),
}


@pytest.mark.parametrize("n_features", [64, 61])
@pytest.mark.parametrize("packing", PACKINGS)
def test_cosine_silhouette_of_signs_equals_hamming_silhouette_of_bits(packing, n_features):
    page = (ROOT / "docs" / "binary-embeddings.md").read_text(encoding="utf-8")
    exec(page[page.index("def unpack_signs") :].partition("\n\n")[0], namespace := {"np": np})
    X, labels = make_blobs(d=n_features, spread=1)
    signs = namespace["unpack_signs"](PACKINGS[packing](X > 0))
    np.testing.assert_allclose(
        cv.silhouette_samples(signs, labels, metric="cosine"),
        silhouette_samples(X > 0, labels, metric="hamming"),
        atol=2e-5,
    )
