"""Tables and streams as X, with the names of their columns."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._execution.arguments import check_inputs
from gpu_clustval._inputs.options import Options, resolve_use_rep
from tests.inputs.checks import assert_rows, open_rows
from tests.optional import duckdb, pl
from tests.support import make_blobs

X, CODES = make_blobs(90, 3, 3)
LABELS = np.array(["ant", "bee", "cow"])[CODES]
LABELS[7] = ["bee", "cow", "ant"][CODES[7]]
WEIGHTS = np.arange(90) % 4 / 2 + 0.5
FEATURES = pd.DataFrame(X, columns=list("abc"))
FRAME = FEATURES.assign(kind=LABELS, key=[f"k{row}" for row in range(90)], w=WEIGHTS, true=CODES)
SCORE = pytest.approx(metrics.silhouette_score(X, LABELS), abs=1e-6)


class SingleUseStream:
    """A stream of an unknown library, which can be exported only once."""

    def __init__(self, stream):
        self.capsules = [stream.__arrow_c_stream__()]

    def __arrow_c_stream__(self, requested_schema=None):
        return self.capsules.pop()


def make_reader(frame):
    return pa.table(frame).to_reader(20)


def save_frame(frame, name):
    frame.to_csv(name, index=False) if name.endswith("csv") else frame.to_parquet(name)
    return name


def make_dask_frame(frame):
    return pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=2)


CONNECTIONS = []  # in DuckDB 1.3, a relation does not keep its connection open


def make_duckdb_table(frame):
    CONNECTIONS.append(connection := duckdb.connect())
    connection.from_df(frame).create("t")
    return connection.table("t")


TABLES = {
    "pandas": lambda frame: frame,
    "polars": lambda frame: pl.from_pandas(frame),
    "arrow": pa.table,
    "records": lambda frame: frame.to_records(index=False),
    "reader": make_reader,
    "once": lambda frame: SingleUseStream(make_reader(frame)),
    "duckdb": make_duckdb_table,
    "dask": make_dask_frame,
    "parquet file": lambda frame: pq.ParquetFile(save_frame(frame, "x.parquet")),
    "dataset": lambda frame: ds.dataset(save_frame(frame, "x.parquet")),
    "parquet path": lambda frame: save_frame(frame, "x.parquet"),
    "csv path": lambda frame: save_frame(frame, "x.csv"),
}


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", TABLES)
def test_named_columns_are_not_features(name):
    options = {"indices": ["silhouette", "ari"], "truth": "true", "ids": "key"}
    report = cv.evaluate(TABLES[name](FRAME), "kind", sample_weight="w", **options)
    options |= {"truth": CODES, "ids": None}
    expected = cv.evaluate(X, LABELS, sample_weight=WEIGHTS, **options)
    assert report.scores == pytest.approx(expected.scores, abs=1e-6)
    assert next(iter(report.suspects))["id"] == "k7"
    assert cv.silhouette_score(TABLES[name](FEATURES), LABELS) == SCORE


@pytest.mark.parametrize("name", TABLES)
def test_missing_column_and_an_unnamed_id_are_errors(name):
    with pytest.raises(ValueError, match=r"no (column )?'kinds'.*'kind'"):
        cv.silhouette_score(TABLES[name](FRAME), "kinds")
    with pytest.raises(ValueError, match=r"Column 'true'.* holds the"):
        cv.silhouette_score(TABLES[name](FEATURES.assign(kind=CODES, true=CODES)), "kind")


@pytest.mark.parametrize("name", ["pandas", "polars", "arrow", "once", "duckdb", "parquet path"])
def test_use_rep_names_a_column_of_vectors(name):
    table = TABLES[name](FRAME.assign(embedding=X.tolist(), other=X[::-1].tolist()))
    assert cv.silhouette_score(table, "kind", use_rep="embedding") == SCORE


def test_column_name_without_a_table_is_rejected():
    with pytest.raises(TypeError, match="'kind' names a column, but X is of type ndarray"):
        cv.silhouette_score(X, "kind")
    with pytest.raises(TypeError, match="'X_pca' names a column"):
        cv.silhouette_score(X.tolist(), LABELS, use_rep="X_pca")


def test_streams_of_rows_and_of_labels():
    assert_rows(open_rows(make_reader(FEATURES)), X)
    assert_rows(open_rows(SingleUseStream(pa.table({"v": X.tolist()}))), X)
    for labels in (make_reader(FRAME[["kind"]]), make_duckdb_table(FRAME).select("kind")):
        assert cv.silhouette_score(X, labels) == SCORE
    assert cv.adjusted_rand_score(make_reader(FRAME[["kind"]]), LABELS) == 1


def test_exhausted_stream_is_rejected():
    stream = make_reader(FEATURES)
    cv.silhouette_score(stream, LABELS)
    with pytest.raises(ValueError, match="open it again"):
        cv.silhouette_score(stream, LABELS)


@pytest.mark.parametrize(
    ("last", "message"), [([1, 2, 3], "length 3 in row 40"), ([1, None], "null in row 40")]
)
def test_invalid_row_in_a_later_batch_names_its_row(last, message):
    with pytest.raises(ValueError, match=message):
        open_rows(pa.table({"v": [[1, 2]] * 40 + [last]}).to_reader(20))


def test_categories_that_differ_between_batches():
    def make_batch(rows):
        kinds = pa.array(LABELS[rows]).dictionary_encode()
        return pa.record_batch({"v": X[rows].tolist(), "kind": kinds})

    batches = [make_batch(slice(start, start + 2)) for start in range(0, 90, 2)]
    stream = pa.RecordBatchReader.from_batches(batches[0].schema, batches)
    assert cv.silhouette_score(stream, "kind") == SCORE


def test_stream_larger_than_the_memory_limit():
    matrix, codes = make_blobs(60_000, 128, 4)
    matrix, allocated_bytes = matrix.astype(np.float32), []

    def generate_batches():
        before = pa.total_allocated_bytes()
        for rows in np.split(np.arange(60_000), 60):
            values = pa.concat_arrays([pa.array(matrix[rows].ravel())])  # in Arrow's own memory
            vectors = pa.FixedSizeListArray.from_arrays(values, 128)
            yield pa.record_batch({"v": vectors, "kind": codes[rows]})
            allocated_bytes.append(pa.total_allocated_bytes() - before)

    schema = pa.schema({"v": pa.list_(pa.float32(), 128), "kind": pa.from_numpy_dtype(codes.dtype)})
    stream = SingleUseStream(pa.RecordBatchReader.from_batches(schema, generate_batches()))
    expected = cv.davies_bouldin_score(matrix, codes)
    tracemalloc.start()
    try:
        result = cv.davies_bouldin_score(stream, "kind", memory_limit="8MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result == pytest.approx(expected, rel=1e-5)
    assert peak + max(allocated_bytes) < 1.5 * 8e6 < matrix.nbytes / 2


def test_fitted_use_rep_is_optional_in_later_input():
    options = {"use_rep": resolve_use_rep(None, "embedding")}
    table = FRAME.assign(embedding=X.tolist(), other=X[::-1].tolist())
    np.save("x.npy", X)
    for later in (
        X,
        X.tolist(),
        FEATURES,
        make_reader(FEATURES),
        "x.npy",
        table,
        save_frame(table, "x.pq"),
    ):
        assert_rows(check_inputs(later, Options(**options)).rows, X)
