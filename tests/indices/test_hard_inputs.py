"""Inputs that commonly cause numerical or conversion errors, end to end on every backend."""

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph

import gpu_clustval as cv
from tests import reference
from tests.optional import pl
from tests.solvers import compute_score_by, compute_silhouette_by
from tests.support import (
    assert_main_indices,
    assert_silhouette,
    get_tolerances,
    make_blobs,
    needs_extended_precision,
)

X0, LABELS = make_blobs(120, 6, 4)


def make_far_clusters(count):
    return X0 + 1e9 * (count > LABELS)[:, None]


def make_duplicates(dtype):
    X = X0[np.arange(120) % 12] + 50
    X[60:] += 1e-4 * X0[60:]
    return X.astype(dtype)


NUMERIC_INPUTS = {
    "float32 offset": (X0 + 1e4).astype(np.float32),
    "float64 offset": X0 + 1.7e9,
    "constant column": np.column_stack([X0, np.full(120, 1.7e12)]),
    "float32 constant column": np.column_stack([X0, np.full(120, 1.7e12)]).astype(np.float32),
    "tiny values and a constant column": np.column_stack([X0 * 1e-170, np.ones(120)]),
    **{
        f"float32 times {s}": (X0 * s).astype(np.float32) for s in (1e-9, 1e-25, 1e25, 1e-36, 1e-42)
    },
    **{f"float64 times {s}": X0 * s for s in (1e-170, 1e160, 1e300)},
    "one far cluster": make_far_clusters(1),
    "float32 far cluster": make_far_clusters(1).astype(np.float32),
    "float32 very far cluster": (X0 + 1e25 * (LABELS < 1)[:, None]).astype(np.float32),
    "float32 duplicates": make_duplicates(np.float32),
    "float64 duplicates": make_duplicates(np.float64),
    "float16": (X0 + 500).astype(np.float16),
    "bfloat16": X0.astype(ml_dtypes.bfloat16),
    "uint8": np.clip(X0 * 20 + 128, 0, 255).astype(np.uint8),
    "int8": np.clip(X0 * 20, -128, 127).astype(np.int8),
    "bool": X0 > 0,
    "nanoseconds": (X0 * 1000).astype(np.int64) + 1_700_000_000_000_000_000,
    "Fortran": np.asfortranarray(X0),
    "strided": np.repeat(X0, 2, axis=1)[:, ::2],
    "big-endian": X0.astype(">f4"),
}


def get_stored_values(X):
    return X.astype(np.float32) if X.dtype == ml_dtypes.bfloat16 else X


@needs_extended_precision
@pytest.mark.parametrize("name", NUMERIC_INPUTS)
def test_numeric_inputs_meet_accuracy_contract(name, backend_name):
    X = NUMERIC_INPUTS[name]
    before = X.copy()
    assert_main_indices(X, get_stored_values(X), LABELS, backend=backend_name)
    assert_silhouette(
        compute_silhouette_by("covariances", X, LABELS, backend=backend_name),
        get_stored_values(X),
        LABELS,
    )
    assert np.array_equal(X, before)


@needs_extended_precision
@pytest.mark.parametrize("name", NUMERIC_INPUTS)
def test_numeric_inputs_with_other_indices_and_metrics(name):
    X, values = NUMERIC_INPUTS[name], get_stored_values(NUMERIC_INPUTS[name])
    tolerance = get_tolerances(values)[2]
    for metric in ("sqeuclidean", "manhattan"):
        assert_main_indices(X, values, LABELS, metric=metric)
    assert cv.dunn_score(X, LABELS) == pytest.approx(
        reference.compute_dunn(values, LABELS), rel=tolerance, abs=0
    )
    simplified = reference.compute_simplified_silhouette(values, LABELS)
    assert cv.simplified_silhouette_score(X, LABELS) == pytest.approx(simplified, abs=tolerance)
    assert cv.dbcv_score(X, LABELS) == pytest.approx(
        reference.compute_dbcv(values, LABELS), abs=tolerance
    )


@needs_extended_precision
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan"])
def test_two_pairs_of_clusters_far_apart(metric, backend_name):
    X = make_far_clusters(2)
    assert_silhouette(
        cv.silhouette(X, LABELS, metric=metric, backend=backend_name), X, LABELS, metric
    )
    halves = [
        reference.compute_davies_bouldin(X[side], LABELS[side], metric)
        for side in (LABELS < 2, LABELS >= 2)
    ]
    actual = cv.davies_bouldin_score(X, LABELS, metric=metric, backend=backend_name)
    assert actual == pytest.approx(np.mean(halves), rel=1e-10)


@needs_extended_precision
@pytest.mark.parametrize("metric", ["cosine", "correlation"])
@pytest.mark.parametrize(
    "X",
    [
        (X0 * 1e-7).astype(np.float32),
        (X0 + 1e4).astype(np.float32),
        X0 + 1e6,
        X0 * 1e-170,
        X0 * 1e160,
        X0 + 1e6 * np.eye(6)[0],
    ],
)
def test_angular_metrics_under_extreme_offset_and_scale(X, metric, backend_name):
    assert_main_indices(X, X, LABELS, metric=metric, backend=backend_name)


def test_60000_float32_rows_with_offset():
    X, labels = make_blobs(60_000, 3, 8)
    X = (X + 1e4).astype(np.float32)
    assert cv.davies_bouldin_score(X, labels) == pytest.approx(
        reference.compute_davies_bouldin(X, labels), rel=1e-6
    )
    assert cv.calinski_harabasz_score(X, labels) == pytest.approx(
        reference.compute_calinski_harabasz(X, labels), rel=1e-6
    )
    assert cv.silhouette_score(X, labels) == pytest.approx(
        cv.silhouette_score(X.astype(float) - 1e4, labels), abs=1e-6
    )


def test_outlier_as_first_row_of_cluster(backend_name):
    X, labels = make_blobs(1000, 2, 2)
    X[0] = 1e7
    weights = np.append(1e-12, np.ones(999))
    intra = X[labels == labels[0]]
    own_weights = weights[labels == labels[0]]
    expected = own_weights @ ((intra - np.average(intra, axis=0, weights=own_weights)) ** 2).sum(
        axis=1
    )
    actual = cv.inertia(X, labels, sample_weight=weights, backend=backend_name)
    assert actual.cluster_scores[labels[0]] == pytest.approx(expected, rel=1e-10)


def test_15000_clusters():
    X, labels = make_blobs(30_000, 4, 15_000, spread=50, dtype=np.float32)
    actual = cv.silhouette(X, labels)
    for row in (0, 29_999):
        means = np.bincount(labels, np.linalg.norm(X.astype(float) - X[row], axis=1)) / 2
        intra, means[labels[row]] = 2 * means[labels[row]], np.inf
        assert actual.neighbor[row] == means.argmin()
        assert actual.samples[row] == pytest.approx(
            (means.min() - intra) / max(means.min(), intra), abs=2e-5
        )


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ma.masked_array(X0, np.arange(720).reshape(120, 6) == 31), "row 5"),
        (X0 + 1j * (np.arange(120) == 5)[:, None], "complex"),
    ],
)
def test_masked_and_complex_values_raise(X, message, backend_name):
    with pytest.raises((ValueError, TypeError), match=message):
        cv.silhouette_score(X, LABELS, backend=backend_name)


NOISY = LABELS - 1
HASHES = [-1 if label < 0 else 2**63 - 1 - int(label) for label in NOISY]
LABELINGS = {
    "gaps": np.where(NOISY < 0, -1, NOISY * 1000),
    "text": [str(label) for label in NOISY],
    "integral floats": NOISY.astype(float),
    "categorical": pd.Categorical(NOISY, categories=[7, 2, 1, 0, -1]),
    "column": NOISY[:, None],
    "hashes": HASHES,
    "pandas hashes": pd.array(HASHES, "Int64"),
    "Arrow hashes": pa.array(HASHES),
    "tuples": [-1 if label < 0 else ("site", int(label)) for label in NOISY],
}


@pytest.mark.parametrize("name", LABELINGS)
def test_label_types_match_definition(name, backend_name):
    assert_main_indices(X0, X0, NOISY, LABELINGS[name], backend=backend_name)
    actual = cv.silhouette(X0, LABELINGS[name], backend=backend_name)
    assert set(actual.neighbor[NOISY >= 0].tolist()) <= set(actual.clusters.tolist())


def test_boolean_labels(backend_name):
    assert_main_indices(X0, X0, LABELS % 2, LABELS % 2 == 1, backend=backend_name)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1] * 59 + [None, 0], "row 118"),
        ([0, 1] * 59 + [np.nan, 0], "row 118"),
        (pa.array([0, 1] * 59 + [None, 0]), "row 118"),
        (np.ma.masked_array(LABELS, np.arange(120) == 118), "row 118"),
        ([1, "1", 2] * 40, "'1'"),
        (X0[:, 0], "whole|fraction"),
        (None, "labels"),
    ],
)
def test_invalid_labels_raise(labels, message, backend_name):
    with pytest.raises((ValueError, TypeError), match=message):
        cv.silhouette_score(X0, labels, backend=backend_name)


def test_misaligned_pandas_indexes_raise():
    X, labels = pd.DataFrame(X0), pd.Series(LABELS)
    with pytest.raises(ValueError, match=r"loc|reindex"):
        cv.silhouette_score(X, labels.sort_values())
    with pytest.raises(ValueError, match="sample_weight"):
        cv.silhouette_score(X, labels, sample_weight=labels.sort_values())


def make_duplicate_entries():
    half = scipy.sparse.coo_array(X0 / 2)
    return scipy.sparse.coo_array(
        (np.tile(half.data, 2), (np.tile(half.row, 2), np.tile(half.col, 2)))
    )


def make_sliced_lists():
    padded = pa.FixedSizeListArray.from_arrays(np.vstack([X0[:7] * 9, X0]).ravel(), 6)
    return pa.chunked_array([padded[7:50], padded[50:]])


CONTAINERS = {
    "lists": X0.tolist,
    "pandas": lambda: pd.DataFrame(X0),
    "pandas lists": lambda: pd.Series(list(X0)),
    "Polars": lambda: pl.DataFrame(X0),
    "Polars lists": lambda: pl.Series(X0.tolist()),
    "Arrow": lambda: pa.table({str(j): X0[:, j] for j in range(6)}),
    "Arrow lists": make_sliced_lists,
    "sparse": make_duplicate_entries,
    "torch": lambda: pytest.importorskip("torch").tensor(X0, requires_grad=True),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_match_definition(name, backend_name):
    assert_main_indices(CONTAINERS[name](), X0, LABELS, backend=backend_name)


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_precomputed_integers(container, backend_name):
    X = np.rint(X0[np.arange(120) % 40])
    matrix = container(cdist(X, X, "cityblock").astype(np.int64))
    options = {"metric": "precomputed", "backend": backend_name}
    assert_silhouette(cv.silhouette(matrix, NOISY, **options), X, NOISY, "manhattan")
    assert cv.dunn_score(matrix, NOISY, **options) == pytest.approx(
        reference.compute_dunn(X, NOISY, "manhattan")
    )
    weighted = cv.silhouette_score(matrix, NOISY, sample_weight=LABELS, **options)
    assert weighted == pytest.approx(
        cv.silhouette_score(X, NOISY, metric="manhattan", sample_weight=LABELS)
    )


def test_precomputed_with_many_weighted_clusters(backend_name):
    labels, weights = np.arange(120) % 55, LABELS + 1
    actual = cv.silhouette_score(
        cdist(X0, X0), labels, metric="precomputed", sample_weight=weights, backend=backend_name
    )
    assert actual == pytest.approx(
        reference.compute_silhouette(X0.repeat(weights, axis=0), labels.repeat(weights))[1],
        abs=1e-12,
    )


def test_zero_weight_row_may_contain_sentinel_value(backend_name):
    X, weights = X0.astype(np.float32), np.arange(120) != 7
    X[7] = np.finfo(np.float32).max
    for index in (lambda *a, **k: compute_score_by("pruned", *a, **k), cv.davies_bouldin_score):
        expected = index(X[weights], LABELS[weights])
        assert index(X, LABELS, sample_weight=weights, backend=backend_name) == pytest.approx(
            expected, abs=1e-6
        )


def test_precomputed_duplicates_are_not_mistaken_for_neighbor_graph():
    X = X0[np.arange(120) % 3]
    assert_silhouette(cv.silhouette(cdist(X, X), LABELS, metric="precomputed"), X, LABELS)


D0 = cdist(X0, X0)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (D0[:, :50], "must be square"),
        (-D0, "negative"),
        (D0 + np.eye(120), "contains non-zero"),
        ((D0 + np.eye(120)) * 1e-30, "contains non-zero"),
        (np.triu(D0), "one triangle"),
        (np.where(D0 > 15, np.nan, D0), "NaN"),
        (kneighbors_graph(X0, 10, mode="distance"), "nearest-neighbor graph"),
        (kneighbors_graph(X0, 60, mode="distance").toarray(), "nearest-neighbor graph"),
    ],
)
def test_invalid_precomputed_matrices_raise(matrix, message, backend_name):
    with pytest.raises(ValueError, match=message):
        cv.silhouette_score(matrix, LABELS, metric="precomputed", backend=backend_name)


def test_centroid_indices_reject_precomputed_distances():
    with pytest.raises(ValueError, match="needs the rows' features"):
        cv.davies_bouldin_score(D0, LABELS, metric="precomputed")


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda x, y: np.nan, "gave nan"),
        (lambda x, y: -np.abs(x - y).sum(), "not negative"),
        (lambda x, y: x - y, "one number"),
        (lambda x, y: np.maximum(x - y, 0).sum(), "not symmetric"),
    ],
)
def test_invalid_callable_metric_raises(metric, message):
    with pytest.raises(ValueError, match=message):
        cv.silhouette_score(X0, LABELS, metric=metric)
