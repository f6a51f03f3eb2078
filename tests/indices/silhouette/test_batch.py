"""The silhouette of batches within each label."""

import sys
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_samples

import gpu_clustval as cv
from tests.inputs import anndata_data
from tests.support import make_blobs


def make_batched_data(n=300, dtype=np.float64):
    """Label 0 has one batch, label 1 has a singleton batch, and label 4 one batch per row."""
    X, labels = make_blobs(n, 6, 4, dtype=dtype)
    batch = np.where(labels == 0, 0, np.random.default_rng(1).integers(-1, 2, n))
    batch[np.flatnonzero(labels == 1)[-1]] = 7
    labels[:2], batch[:2] = 4, [0, 1]
    X[:, 0] += batch * labels
    return X, labels, batch


def compute_reference(X, labels, batch, metric="euclidean"):
    groups = [labels == label for label in np.unique(labels)]
    return np.mean(
        [
            np.mean(1 - abs(silhouette_samples(X[rows], batch[rows], metric=metric)))
            for rows in groups
            if 1 < len(set(batch[rows])) < rows.sum()
        ]
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_score_matches_definition(metric, backend_name):
    data = make_batched_data()
    actual = cv.batch_silhouette_score(*data, metric=metric, backend=backend_name)
    assert type(actual) is float
    assert actual == pytest.approx(compute_reference(*data, metric), abs=1e-10)


def test_rescale_false_returns_mean_absolute_silhouette():
    data = make_batched_data()
    assert cv.batch_silhouette_score(*data, rescale=False) == pytest.approx(
        1 - compute_reference(*data)
    )


@pytest.mark.parametrize("input_format", ["sparse", "precomputed", "dask", "file"])
def test_input_formats_match_definition(input_format, tmp_path):
    X, labels, batch = make_batched_data()
    expected, metric = compute_reference(X, labels, batch), None
    if input_format == "sparse":
        X = csr_array(np.pad(X, [(0, 0), (0, 50)]))
    elif input_format == "precomputed":
        X, metric = cdist(X, X), "precomputed"
    elif input_format == "dask":
        array = pytest.importorskip("dask.array")
        X, labels, batch = (array.from_array(values, chunks=110) for values in (X, labels, batch))
    else:
        np.save(tmp_path / "X.npy", X)
        X = tmp_path / "X.npy"
    actual = cv.batch_silhouette_score(X, labels, batch, metric=metric)
    assert actual == pytest.approx(expected, abs=1e-10)


def test_label_that_exceeds_memory_limit_is_not_copied():
    X, labels = make_blobs(1200, 100, 2)
    batch = np.arange(1200) % 7
    actual = cv.batch_silhouette_score(X, labels, batch, memory_limit="1MB")
    assert actual == pytest.approx(compute_reference(X, labels, batch), abs=1e-10)


def test_labels_and_batch_accept_anndata_column_names():
    adata, batch = anndata_data.make_anndata(), np.arange(90) // 30
    adata.obs["donor"] = [f"donor {number}" for number in batch]
    actual = cv.batch_silhouette_score(adata, "type", "donor", use_rep="X_umap")
    assert actual == pytest.approx(
        compute_reference(anndata_data.PCS[:, :2], anndata_data.CODES, batch)
    )


def test_noise_applies_to_labels_and_not_to_batch():
    X, labels, batch = make_batched_data()
    labels[labels == 2], kept = -1, labels != 2
    assert cv.batch_silhouette_score(X, labels, batch) == pytest.approx(
        compute_reference(X[kept], labels[kept], batch[kept])
    )
    assert cv.batch_silhouette_score(X, labels, batch, noise=None) == pytest.approx(
        compute_reference(X, labels, batch)
    )


def test_invalid_input_raises():
    X, labels, batch = make_batched_data()
    with pytest.raises(cv.DegenerateClusteringError, match="no mixing"):
        cv.batch_silhouette_score(X, labels, labels)
    with pytest.raises(ValueError, match="batch has shape"):
        cv.batch_silhouette_score(X, labels, batch[1:])
    with pytest.raises(ValueError, match="no weighted form"):
        cv.batch_silhouette_score(X, labels, batch, sample_weight=np.ones(len(X)))
    for value, metric in ((np.nan, "euclidean"), (0, "cosine")):
        X[290] = value
        with pytest.raises(ValueError, match=r"(?i)row 290"):
            cv.batch_silhouette_score(X, labels, batch, metric=metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_matches_scib_metrics(metric, monkeypatch):
    # Importing these compiles Numba code for over a minute, and the silhouettes do not use them.
    for name in {"pynndescent", "umap", "umap.umap_"} - set(sys.modules):
        monkeypatch.setitem(sys.modules, name, Mock())
    scib_metrics = pytest.importorskip("scib_metrics")
    X, labels, batch = make_batched_data(dtype=np.float32)
    assert cv.batch_silhouette_score(X, labels, batch, metric=metric) == pytest.approx(
        scib_metrics.silhouette_batch(X, labels, batch, metric=metric), abs=1e-5
    )
    assert (cv.silhouette_score(X, labels, metric=metric) + 1) / 2 == pytest.approx(
        scib_metrics.silhouette_label(X, labels, metric=metric), abs=1e-5
    )
