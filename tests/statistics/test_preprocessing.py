"""The fitted transform behind `scale=` and `pca=`."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import decomposition, metrics, preprocessing
from sklearn.pipeline import make_pipeline

import gpu_clustval as cv
from gpu_clustval import _engine as engine
from gpu_clustval._backends.arrays import to_dense, to_host
from gpu_clustval._inputs.options import Options
from gpu_clustval._statistics.preprocessing import Preprocessing
from tests.execution.test_streaming import CountedRows
from tests.optional import ad
from tests.support import make_blobs

RNG = np.random.default_rng(0)
X, LATER = RNG.normal(size=(2, 300, 5)) @ RNG.normal(size=(5, 5)) * [1, 50, 1, 20, 3] + 1e3
CASES = [
    ("standard", None, [preprocessing.StandardScaler()]),
    ("minmax", None, [preprocessing.MinMaxScaler()]),
    ("robust", 2, [preprocessing.RobustScaler(), decomposition.PCA(2)]),
    (None, 0.9, [decomposition.PCA(0.9, svd_solver="full")]),
]


def fit(rows, scale=None, pca=None, metric=None, **options):
    inputs = engine.check_inputs(rows, Options(metric=metric, **options))
    return engine.run_workflow(
        lambda data: engine.fit_preprocessing(data, scale, pca), inputs, None
    )


def transform_rows(fitted, rows):
    view = fitted.create_view(engine.check_inputs(rows, Options()).rows)
    if hasattr(view, "dask_array"):
        return view.dask_array.compute()
    return to_dense(to_host(view.read(0, view.shape[0])))


def assert_equal_up_to_signs(actual, expected):
    np.testing.assert_allclose(actual * np.sign(actual[0] * expected[0]), expected, atol=1e-7)


@pytest.mark.parametrize(("scale", "pca", "steps"), CASES)
def test_stored_transform_matches_scikit_learn(scale, pca, steps, backend_name):
    settings, arrays = fit(X, scale, pca, backend=backend_name).to_stored()
    reopened = Preprocessing.from_stored(json.loads(json.dumps(settings)), arrays)
    expected = make_pipeline(*steps).fit(X).transform(LATER)
    assert_equal_up_to_signs(transform_rows(reopened, LATER), expected)


@pytest.mark.parametrize(("scale", "pca"), [case[:2] for case in CASES])
@pytest.mark.parametrize("kind", ["streamed", "dask", "huge"])
def test_transform_is_independent_of_container_and_magnitude(kind, scale, pca):
    def wrap(rows):
        if kind == "dask":
            return pytest.importorskip("dask.array").from_array(rows, (70, -1))
        return CountedRows(rows) if kind == "streamed" else rows * 1e200

    actual = transform_rows(fit(wrap(X), scale, pca), wrap(LATER))
    unit = 1e200 if kind == "huge" and scale is None else 1
    np.testing.assert_allclose(actual / unit, transform_rows(fit(X, scale, pca), LATER), atol=1e-7)


@pytest.mark.parametrize("n_features", [40, 2100])
def test_sparse_rows_are_scaled_but_not_centered(n_features):
    rows = scipy.sparse.csr_array(scipy.sparse.random(60, n_features, 0.1, random_state=0))
    scaled = preprocessing.StandardScaler(with_mean=False).fit_transform(rows.toarray())
    assert fit(rows, "standard").create_view(engine.check_inputs(rows, Options()).rows).sparse
    np.testing.assert_allclose(transform_rows(fit(rows, "standard"), rows), scaled)
    expected = decomposition.PCA(3, svd_solver="full").fit_transform(scaled)
    assert_equal_up_to_signs(transform_rows(fit(rows, "standard", 3), rows), expected)


@pytest.mark.parametrize("scale", [None, "standard"])
def test_columns_are_aligned_by_name(scale):
    table = pd.DataFrame(X, columns=list("abcde"))
    fitted = fit(table, scale)
    assert np.array_equal(transform_rows(fitted, table[list("ecabd")]), transform_rows(fitted, X))
    with pytest.raises(ValueError, match="lacks the column 'a' and has the column 'z'"):
        transform_rows(fitted, table.rename(columns={"a": "z"}))
    with pytest.raises(ValueError, match="4 features"):
        transform_rows(fitted, X[:, :4])


def test_zero_vector_stays_zero_after_projection():
    assert not transform_rows(fit(X, pca=2, metric="cosine"), np.zeros((1, 5))).any()


@pytest.mark.parametrize(("scale", "pca"), [(None, None), (None, 2), ("standard", None)])
def test_a_dominant_feature_is_named_unless_it_is_scaled(scale, pca):
    rows, labels = X * [1, 1, 1e4, 1, 1], np.arange(300) % 2
    notes = cv.evaluate(rows, labels, scale=scale, pca=pca, indices="davies_bouldin").notes
    actual = [note for note in notes if note.startswith("Feature")]
    assert [note[:9] for note in actual] == ([] if scale else ["Feature 2"])


def test_invalid_input_is_rejected():
    with pytest.raises(ValueError, match="NaN or infinity in 1 row"):
        fit(np.vstack([X, np.full(5, np.nan)]), "standard")
    with pytest.raises(ValueError, match="leave out scale="):
        fit(X[:, :2], "standard", metric="haversine")
    with pytest.raises(ValueError, match="do not match"):
        Preprocessing.from_stored(fit(X, "standard").to_stored()[0], {})


SCALERS = {scale: steps[0] for scale, _, steps in CASES[:3]}


@pytest.mark.parametrize("scale", SCALERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("total", [1, 1e9])
def test_a_feature_that_is_constant_up_to_rounding_has_no_effect(scale, dtype, total):
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    parts = np.array([rng.dirichlet(alpha) for alpha in (np.eye(3) * 50 + 10)[labels]]) * total
    parts = parts.astype(dtype)
    rows = np.column_stack([parts, parts.sum(axis=1)])
    assert np.ptp(rows[:, -1]) > 0
    expected = metrics.silhouette_score(SCALERS[scale].fit_transform(parts), labels)
    report = cv.evaluate(rows, labels, scale=scale, indices="silhouette")
    assert report.scores["silhouette"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scale", SCALERS)
@pytest.mark.parametrize(("factor", "offset"), [(1e-30, 0), (1, 1e11)])
def test_small_or_offset_features_are_not_constant(scale, factor, offset):
    rows = X * factor + offset
    actual = transform_rows(fit(rows, scale), rows)
    np.testing.assert_allclose(actual, SCALERS[scale].fit_transform(X), atol=1e-4)


@pytest.mark.parametrize(("scale", "pca"), [case[:2] for case in CASES])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_integer_weights_equal_repeated_rows(scale, pca, metric, backend_name):
    weights = np.arange(300) % 4 * (np.arange(300) >= 50)
    rows = np.where(weights[:, None] > 0, X, 1e6 * LATER)
    weighted = fit(rows, scale, pca, metric, sample_weight=weights, backend=backend_name)
    repeated = fit(rows.repeat(weights, axis=0), scale, pca, metric)
    np.testing.assert_allclose(
        transform_rows(weighted, LATER), transform_rows(repeated, LATER), atol=1e-7
    )


@pytest.mark.parametrize("scale", SCALERS)
@pytest.mark.parametrize("kind", ["sparse", "wide sparse", "wide", "dask"])
def test_weights_apply_to_every_container(kind, scale):
    n_features = {"wide sparse": 2100, "wide": 100}.get(kind, 20)
    rows = scipy.sparse.random_array((60, n_features), density=0.6, format="csr", rng=0)
    weights, values = np.arange(60) % 4 * (np.arange(60) >= 20), rows.toarray()
    if kind == "dask":
        rows = pytest.importorskip("dask.array").from_array(values, (15, -1))
    weighted = fit(values if kind == "wide" else rows, scale, 3, sample_weight=weights)
    reference = make_pipeline(SCALERS[scale], decomposition.PCA(3, svd_solver="full"))
    expected = reference.fit(values.repeat(weights, axis=0)).transform(values)
    assert_equal_up_to_signs(transform_rows(weighted, values), expected)


def test_equal_fractional_weights_give_unweighted_quartiles():
    weighted = fit(X, "robust", sample_weight=np.full(300, 1 / 300))
    np.testing.assert_allclose(weighted.scales, SCALERS["robust"].fit(X).scale_)


def test_all_zero_weights_are_rejected():
    with pytest.raises(ValueError, match="sample_weight is 0 in every row"):
        fit(X, "standard", sample_weight=np.zeros(300))


@pytest.mark.parametrize("scale", SCALERS)
@pytest.mark.parametrize(("metric", "pca"), [("cosine", None), ("cosine", 5), ("euclidean", None)])
def test_memory_limit_and_sparsity_do_not_change_scores(scale, metric, pca, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(1500) % 3
    counts = rng.poisson(np.exp(0.6 * rng.normal(size=(3, 150)))[labels]).astype(np.float64)
    ad.AnnData(scipy.sparse.csr_matrix(counts)).write_h5ad(tmp_path / "cells.h5ad")
    options = {"scale": scale, "metric": metric, "pca": pca, "indices": "davies_bouldin"}
    expected = cv.evaluate(counts, labels, **options).scores
    for limit in (None, "4MB"):
        path = tmp_path / "cells.h5ad"
        actual = cv.evaluate(path, labels, use_rep="X", memory_limit=limit, **options).scores
        assert actual == pytest.approx(expected, rel=1e-9)


def test_wide_sparse_rows_under_cosine_equal_dense_rows():
    rows = scipy.sparse.random_array((60, 2100), density=0.1, format="lil", rng=0)
    rows[7] = 0
    from_sparse, from_dense = (
        transform_rows(fit(each, "standard", 3, "cosine"), each) for each in (rows, rows.toarray())
    )
    np.testing.assert_allclose(from_sparse, from_dense, atol=1e-9)
    assert not from_sparse[7].any()


@pytest.mark.parametrize("pca", [3, 0.5])
@pytest.mark.parametrize("kind", ["array", "streamed", "dask"])
def test_pca_of_fewer_rows_than_features(pca, kind, backend_name):
    rows, later = np.split(make_blobs(60, 200, 5)[0] + 1e3, [40])
    source = CountedRows(rows) if kind == "streamed" else rows
    if kind == "dask":
        source, backend_name = pytest.importorskip("dask.array").from_array(rows, (15, -1)), "numpy"
    expected = decomposition.PCA(pca, svd_solver="full").fit(rows).transform(later)
    actual = transform_rows(fit(source, pca=pca, backend=backend_name), later)
    assert_equal_up_to_signs(actual, expected)


@pytest.mark.parametrize(
    "options", [{"pca": 10}, {"method": "gap"}, {"method": "gap", "metric": "cosine"}]
)
def test_memory_for_wide_rows_is_proportional_to_the_input(options):
    rows = make_blobs(60, 20_000, 3)[0]
    tracemalloc.start()
    selection = cv.select_k(rows, range(2, 5), n_references=4, random_state=0, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert selection.best_k == 3
    assert peak_bytes < 15 * rows.nbytes  # the covariance matrix alone is 333 times the input


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_matrix])
def test_the_dominance_note_uses_weights(container):
    rows, labels = make_blobs(300, 5, 3)
    rows[:5, 2] = 1e4
    weights = np.where(np.arange(300) < 5, 1e-9, 1)
    assert "Feature 2" in str(cv.evaluate(container(rows), labels).notes)
    assert "Feature" not in str(cv.evaluate(container(rows), labels, sample_weight=weights).notes)
