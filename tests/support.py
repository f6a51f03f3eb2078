"""Test data, and the accuracy contract as assertions."""

import numpy as np
import pytest

import gpu_clustval as cv
from tests import reference


def make_blobs(n=200, d=5, k=4, spread=3.0, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(n) % k)
    X = spread * rng.normal(size=(k, d))[labels] + rng.normal(size=(n, d))
    return X.astype(dtype), labels


def make_irregular_clusters(n=240, d=5, dtype=np.float64, seed=0):
    """Return unequal, overlapping clusters, with a singleton, a pair, duplicates and noise."""
    rng = np.random.default_rng(seed)
    labels = rng.choice([-1, 0, 3, 4, 9], size=n, p=[0.1, 0.5, 0.25, 0.1, 0.05])
    labels[:3] = 11, 12, 12
    X = 1.5 * rng.normal(size=(13, d))[labels] + rng.normal(size=(n, d)) * np.linspace(1, 0.3, d)
    X[-10:], labels[-10:] = X[10:20], labels[10:20]
    return X.astype(dtype), labels


def get_tolerances(X):
    """Return the contract for each silhouette value, their mean, and the other indices."""
    dtype = np.asarray(X).dtype
    is_double_precision = dtype.itemsize > (4 if dtype.kind in "fV" else 2)
    return (1e-10, 1e-12, 1e-10) if is_double_precision else (2e-5, 1e-6, 1e-6)


def assert_silhouette(result, X, labels, metric="euclidean", p=2):
    samples, score = reference.compute_silhouette(X, labels, metric, p)
    sample_tolerance, mean_tolerance, _ = get_tolerances(X)
    assert np.abs(np.asarray(result.samples) - samples).max() <= sample_tolerance
    assert abs(result.score - score) <= mean_tolerance


def assert_main_indices(container, X, labels, given_labels=None, metric="euclidean", **options):
    """Check the three main indices on `container`, which holds the values of `X`."""
    given_labels = labels if given_labels is None else given_labels
    rtol = get_tolerances(X)[2]
    assert_silhouette(
        cv.silhouette(container, given_labels, metric=metric, **options), X, labels, metric
    )
    result = cv.davies_bouldin_score(container, given_labels, metric=metric, **options)
    assert result == pytest.approx(
        reference.compute_davies_bouldin(X, labels, metric), rel=rtol, abs=0
    )
    result = cv.calinski_harabasz_score(container, given_labels, **options)
    assert result == pytest.approx(reference.compute_calinski_harabasz(X, labels), rel=rtol, abs=0)


needs_extended_precision = pytest.mark.skipif(
    not reference.HAS_EXTENDED_PRECISION, reason="the reference needs an 80-bit long double"
)
