"""Nearest neighbors by sorting a full matrix of distances."""

import numpy as np


def sort_neighbors(distances, n_neighbors, queries=None):
    """Return the indices and distances of the nearest columns, without each row's own in `queries`.

    Distances that are equal in their leading 36 bits are tied, and ordered by index.
    """
    distances = np.array(distances, float)
    if queries is not None:
        distances[np.arange(len(distances)), queries] = np.inf
    fractions, exponents = np.frexp(distances)
    rounded = np.ldexp(np.floor(fractions * 2.0**36 + 0.5), exponents - 36)
    indices = rounded.argsort(axis=1, kind="stable")[:, :n_neighbors]
    return indices, np.take_along_axis(distances, indices, axis=1)


def assert_neighbors(result, distances, n_neighbors, queries=None, atol=0.0):
    """Check a result's rows `queries`, by default all, given their `distances` to all rows."""
    queries = np.arange(len(distances)) if queries is None else queries
    indices, expected = sort_neighbors(distances, n_neighbors, queries)
    assert (result.indices.dtype, result.distances.dtype) == (np.int64, np.float64)
    np.testing.assert_array_equal(result.indices[queries], indices)
    np.testing.assert_allclose(result.distances[queries], expected, 1e-10, atol, equal_nan=False)
    assert (np.diff(result.distances, axis=1) >= 0).all()
