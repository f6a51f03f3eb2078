"""`nearest_neighbors`, against a sort of all pairwise distances."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances
from sklearn.neighbors import NearestNeighbors

import gpu_clustval as cv
from tests import reference
from tests.neighbors.checks import assert_neighbors
from tests.optional import ad, duckdb, h5py
from tests.support import make_blobs, needs_extended_precision

X = make_blobs(600, 8, dtype=np.float32)[0]
DISTANCES = cdist(X, X)


def make_lattice(n_rows, n_features, n_values=5):
    """Return integer rows, with many duplicates, parallel rows and tied distances."""
    return np.random.default_rng(0).integers(1, n_values + 1, (n_rows, n_features))


def test_default_result_equals_scikit_learn():
    distances, indices = NearestNeighbors(n_neighbors=15).fit(X.astype(float)).kneighbors()
    result = cv.nearest_neighbors(X)
    np.testing.assert_array_equal(result.indices, indices)
    np.testing.assert_allclose(result.distances, distances, 1e-10)


@pytest.mark.parametrize(
    "metric",
    ["euclidean", "sqeuclidean", "cosine", "correlation", "cityblock", "chebyshev", "hamming"],
)
def test_ties_and_duplicates_are_ordered_by_index(metric, backend_name):
    rows = make_lattice(260, 3).astype(np.float32)
    rows = rows[np.ptp(rows, axis=1) > 0]  # a constant row has no correlation
    if metric in ("cosine", "correlation"):
        expected = reference.compute_distances(rows, rows, metric)
        expected[expected < 1e-25] = 0
    else:
        expected = cdist(rows, rows, metric)
    result = cv.nearest_neighbors(rows, 11, metric, backend=backend_name)
    assert_neighbors(result, expected, 11)
    assert result.backend == backend_name


@pytest.mark.parametrize(
    ("metric", "keywords"),
    [
        ("minkowski", {"p": 3}),
        ("minkowski", {"p": 0.5}),
        ("euclidean", {"w": np.arange(1, 9)}),
        ("canberra", {}),
        ("jaccard", {}),
        ("russellrao", {}),  # a row is not at distance 0 from itself
        ("seuclidean", {"V": np.arange(1, 9)}),
    ],
)
def test_other_scipy_metrics(metric, keywords):
    rows = X[:200] > 0 if metric in ("jaccard", "russellrao") else X[:200].astype(float)
    result = cv.nearest_neighbors(rows, 7, metric, **keywords)
    assert_neighbors(result, cdist(rows, rows, metric, **keywords), 7)


@pytest.mark.parametrize("n_rows", [150, 600])
def test_haversine(n_rows, backend_name):
    rows = np.random.default_rng(0).uniform([-1.57, -3.14], [1.57, 3.14], (n_rows, 2))
    result = cv.nearest_neighbors(rows, 4, "haversine", backend=backend_name)
    assert_neighbors(result, haversine_distances(rows), 4)


def test_callable_metric():
    rows = X[:40].astype(float)
    result = cv.nearest_neighbors(rows, 3, lambda x, y: abs(x - y).sum())
    assert_neighbors(result, cdist(rows, rows, "cityblock"), 3)


@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_precomputed_matrix_is_not_modified(memory_limit, backend_name):
    matrix = DISTANCES[:300, :300].round()
    matrix.flags.writeable = False
    options = {"backend": backend_name, "memory_limit": memory_limit}
    assert_neighbors(cv.nearest_neighbors(matrix, 5, "precomputed", **options), matrix, 5)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_sparse_rows_without_common_features_are_tied(metric, memory_limit):
    rng = np.random.default_rng(0)
    rows = np.zeros((400, 900))
    rows[np.arange(400)[:, None], rng.integers(900, size=(400, 3))] = rng.integers(1, 4, (400, 3))
    result = cv.nearest_neighbors(csr_array(rows), 9, metric, memory_limit=memory_limit)
    assert_neighbors(result, cdist(rows, rows, metric), 9)


@needs_extended_precision
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (np.float32, 1, 1e4),
        (np.float32, 2.0**-135, 0),  # subnormal
        (np.float32, 1e-12, 0),
        (np.float32, 1e36, 0),
        (np.float64, 1e-3, 1e6),
        (np.float64, 1e-17, 0),
        (np.float64, 1e-150, 0),
        (np.float64, 1e150, 0),
        (np.float16, 1, 0),
    ],
)
def test_any_scale_and_offset(metric, dtype, scale, offset, backend_name):
    rows = (X[:150].astype(float) * scale + offset).astype(dtype)
    result = cv.nearest_neighbors(rows, 4, metric, backend=backend_name)
    expected = reference.compute_distances(
        reference.to_extended(rows), reference.to_extended(rows), metric
    )
    if metric == "cosine" and offset:  # the reference itself cancels in so narrow a cone
        np.testing.assert_allclose(result.distances, np.sort(expected)[:, 1:5].astype(float), 1e-8)
    else:
        assert_neighbors(result, expected, 4)


def test_integers_beyond_float64_precision():
    rows = make_lattice(200, 2, 50)
    assert_neighbors(cv.nearest_neighbors(rows + 2**60, 5), cdist(rows, rows), 5)


def make_hard_case(name, n_rows=3000):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(n_rows, 8))
    match name:
        case "distant tight clusters":
            return 1e-3 * normal + 1e3 * rng.normal(size=(7, 8))[rng.integers(7, size=n_rows)]
        case "near-duplicates":  # these overflow the shortlists of the rows around them
            return np.where(rng.random((n_rows, 1)) < 0.6, 0.01 + 1e-7 * normal, normal)
        case "near-ties":  # float32 products misorder the 9 perturbed copies of each row
            return normal[np.arange(n_rows) // 9] + 1e-7 * normal
        case "mostly duplicates":
            return np.where(rng.random((n_rows, 1)) < 0.9, 0, normal)
        case "three distinct rows":
            return normal[rng.integers(3, size=n_rows)]
        case "equidistant":
            return np.eye(400)
        case "lattice":
            return make_lattice(n_rows, 7, 3)
        case "sorted line":
            return np.sort(normal[:, :1], axis=0) * np.ones(8)
        case "heavy tails":
            return normal * rng.standard_cauchy((n_rows, 1)) ** 2


@pytest.mark.parametrize(
    "name",
    [
        "distant tight clusters",
        "near-duplicates",
        "near-ties",
        "mostly duplicates",
        "three distinct rows",
        "equidistant",
        "lattice",
        "sorted line",
        "heavy tails",
    ],
)
@pytest.mark.parametrize(("dtype", "memory_limit"), [(np.float32, None), (np.float64, "8MB")])
def test_hard_cases_across_blocks(name, dtype, memory_limit):
    rows = make_hard_case(name).astype(dtype)
    queries = np.arange(0, len(rows), 11)
    result = cv.nearest_neighbors(rows, 12, memory_limit=memory_limit, n_jobs=2)
    assert_neighbors(result, cdist(rows[queries], rows), 12, queries)


@pytest.mark.parametrize("name", ["near-ties", "distant tight clusters", "lattice", "heavy tails"])
def test_hard_cases_in_many_features(name):
    rows = np.tile(make_hard_case(name, 1500), 80).astype(np.float32)
    queries = np.arange(0, len(rows), 23)
    assert_neighbors(cv.nearest_neighbors(rows, 12), cdist(rows[queries], rows), 12, queries)


@pytest.mark.parametrize("name", ["lattice", "near-duplicates", "heavy tails"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock", "chebyshev"])
def test_few_features(name, metric):
    rows = make_lattice(1500, 4, 7) if name == "lattice" else make_hard_case(name, 1500)[:, :3]
    queries = np.arange(0, len(rows), 11)
    name = metric.replace("cityblock", "manhattan")
    expected = reference.compute_distances(
        reference.to_extended(rows[queries]), reference.to_extended(rows), name
    )
    expected[expected < 1e-30] = 0
    assert_neighbors(cv.nearest_neighbors(rows, 5, metric), expected, 5, queries, atol=1e-20)


@pytest.mark.parametrize(
    ("metric", "offset", "n_features"),
    [("euclidean", 100, 96), ("cosine", 0, 96), ("euclidean", 0, 12)],
)
def test_prefilter_in_principal_components_loses_no_neighbor(metric, offset, n_features):
    rng = np.random.default_rng(0)
    scales = np.where(np.arange(n_features) < 12, 1, 0.12)
    rotation = np.linalg.qr(rng.normal(size=(n_features, n_features)))[0]
    rows = ((rng.normal(size=(9000, n_features)) * scales) @ rotation + offset).astype(np.float32)
    queries = np.arange(0, len(rows), 31)
    result = cv.nearest_neighbors(rows, 5, metric)
    assert_neighbors(result, cdist(rows[queries], rows, metric), 5, queries)


@pytest.mark.parametrize(("n_rows", "n_neighbors"), [(2, 1), (600, 1), (600, 200), (600, 599)])
def test_extreme_neighbor_counts(n_rows, n_neighbors):
    result = cv.nearest_neighbors(X[:n_rows], n_neighbors)
    assert_neighbors(result, DISTANCES[:n_rows, :n_rows], n_neighbors)


def store_rows(container, directory):
    match container:
        case "npy":
            np.save(directory / "x.npy", X)
            return directory / "x.npy"
        case "parquet":
            pd.DataFrame(X, columns=list("abcdefgh")).to_parquet(directory / "x.parquet")
            return str(directory / "x.parquet")
        case "hdf5":
            return h5py.File(directory / "x.h5", "w").create_dataset("x", data=X)
        case "frame":
            return pd.DataFrame(X)
        case "anndata":
            return ad.AnnData(X)
        case "dask":
            return pytest.importorskip("dask.array").from_array(X, ((3, 297, 300), 8))
        case "fortran":
            return np.asfortranarray(X)


@pytest.mark.parametrize(
    "container", ["npy", "parquet", "hdf5", "frame", "anndata", "dask", "fortran"]
)
@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_containers(container, memory_limit, tmp_path):
    result = cv.nearest_neighbors(store_rows(container, tmp_path), 8, memory_limit=memory_limit)
    assert_neighbors(result, DISTANCES, 8)


def test_device_input_in_several_blocks(device):
    import cupy

    result = cv.nearest_neighbors(cupy.asarray(X[:400]), 12, memory_limit="1MB")
    assert_neighbors(result, DISTANCES[:400, :400], 12)
    assert result.backend == "cupy"


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("shape", "n_neighbors"), [((300, 7000), 5), ((3000, 4), 60), ((3000, 8), 60)]
)
def test_peak_memory_is_within_the_limit(metric, shape, n_neighbors, tmp_path):
    rows = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    rows[-50:] = rows[:50]
    dataset = h5py.File(tmp_path / "x.h5", "w").create_dataset("x", data=rows)
    cv.nearest_neighbors(X[:, : shape[1]], 5, metric)  # imports are not working memory
    tracemalloc.start()
    try:
        result = cv.nearest_neighbors(dataset, n_neighbors, metric, memory_limit="8MB")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8e6
    queries = np.arange(0, len(rows), 97)
    expected = cdist(rows[queries], rows, metric)
    assert_neighbors(result, np.where(expected < 1e-14, 0, expected), n_neighbors, queries, 1e-15)


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        (X, {"n_neighbors": 600}, ValueError, "less than the number of rows to search, 600"),
        (X[:1], {"n_neighbors": 1}, ValueError, "less than the number of rows"),
        (X, {"n_neighbors": 0}, ValueError, "n_neighbors=0"),
        (X, {"n_neighbors": 2.5}, ValueError, "n_neighbors=2.5"),
        (np.arange(20_000), {"n_neighbors": 10_001}, ValueError, "maximum of 10000"),
        (X, {"n_neighbors": 500, "memory_limit": "1MB"}, cv.JobTooLargeError, "memory_limit"),
        (np.vstack([X, [np.nan] * 8]), {}, ValueError, "NaN.*row 600"),
        (np.vstack([X, [np.inf] * 8]), {"metric": "hamming"}, ValueError, "NaN.*row 600"),
        (np.vstack([X, [0] * 8]), {"metric": "cosine"}, ValueError, "Row 600"),
        ([0, 1e-200, 1, 2], {"n_neighbors": 1}, ValueError, "orders of magnitude"),
        (X, {"metric": "precomputed"}, ValueError, "square"),
        (X, {"sample_weight": np.ones(600)}, ValueError, "sample_weight"),
        (X, {"n_neighbours": 3}, TypeError, "n_neighbors"),
    ],
)
def test_invalid_input_is_rejected(rows, options, error, message):
    with pytest.raises(error, match=message):
        cv.nearest_neighbors(rows, **options)


def test_repr_is_a_summary():
    assert repr(cv.nearest_neighbors([0, 1, 3, 7, 15], 2)) == (
        "NeighborsResult: 5 rows x 2 neighbors, euclidean\n"
        "median distance: 2 to the first neighbor, 3 to the last"
    )


def test_query_with_unstable_row_order_is_rejected():
    query = duckdb.sql("select random() as a, random() as b from range(50) order by random()")
    with pytest.raises(ValueError, match="row order"):
        cv.nearest_neighbors(query)
