"""A lazy query is paired by position, and gives per-row results, only in forms with one order."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

import gpu_clustval as cv
from tests.optional import duckdb
from tests.support import make_blobs

X, LABELS = make_blobs(90, 3, 3)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(id=range(90), day=np.arange(90) // 30, y=LABELS)
SAMPLES = metrics.silhouette_samples(X, LABELS)
GROUPED = "select any_value(a) a, any_value(b) b, any_value(c) c{} from t group by id"


@pytest.fixture
def connection(in_tmp_path):
    FRAME.to_parquet("rows.parquet")
    with duckdb.connect() as connection:
        connection.from_df(FRAME).create("t")
        connection.execute("create view joined as select t.* from t join t u using (id)")
        yield connection


@pytest.mark.parametrize(
    "query",
    [
        "select a, b, c from t",
        "from main.T select * exclude (id, day, y) -- join",
        "select a + 1, b::double, c from t where id between 0 and 99 and day in (0, 1, 2) limit 90",
        "select a, b, c from 'rows.parquet'",
        "select a, b, c from read_parquet('rows.parquet')",
        "select t.a, t.b, t.c from t join t u using (id) order by t.id",
        "select a, b, c from joined order by day, id",
        GROUPED.format("") + " order by id",
    ],
)
def test_scan_or_a_unique_sort_key_is_paired_by_position(connection, query):
    np.testing.assert_allclose(cv.silhouette_samples(connection.sql(query), LABELS), SAMPLES)


@pytest.mark.parametrize(
    "query",
    [
        "select a, b, c from t order by day",
        "select a, b, c from t order by random()",
        "select a, b, c * 0 as id from t order by id",
        "with s as (from t order by id) select distinct a, b, c from s",
        "select distinct a, b, c from t",
        "select a, b, c from t group by all",
        GROUPED.format(""),
        "select a, b, c from joined",
        "select t.a, t.b, t.c from t, t u where t.id = u.id",
        "select a, b, c from t where id in (select id from t)",
        "select a, b, avg(c) over (partition by id) from t",
        "select a, b, c from t qualify row_number() over (partition by id) = 1",
        "select a, b, c from t using sample 90",
        "select a, b, c from t union select a, b, c from t",
    ],
)
def test_every_other_query_is_rejected_with_separate_labels(connection, query):
    with pytest.raises(ValueError, match="X is a query whose row order is not guaranteed"):
        cv.silhouette_score(connection.sql(query), LABELS)


def test_unordered_relation_referenced_by_variable_is_rejected(connection):
    grouped = connection.sql(GROUPED.format(""))  # noqa: F841
    with pytest.raises(ValueError, match="not guaranteed"):
        cv.silhouette_score(connection.sql("from grouped"), LABELS)


def test_scan_is_rejected_without_preserve_insertion_order(connection):
    connection.execute("set preserve_insertion_order = false")
    with pytest.raises(ValueError, match="labels is a query whose row order is not guaranteed"):
        cv.silhouette_score(X, connection.sql("select y from t"))
    ordered = connection.sql("select y from t order by id")
    assert cv.silhouette_score(X, ordered) == pytest.approx(SAMPLES.mean())


def test_unordered_query_gives_scores_but_no_per_row_results(connection):
    query = connection.sql(GROUPED.format(", any_value(y) y"))
    result = pickle.loads(pickle.dumps(cv.silhouette(query, "y")))
    assert result.score == pytest.approx(SAMPLES.mean())
    for read in (np.asarray, list, np.mean, lambda values: values[0], lambda values: values < 0):
        for values in (result.samples, result.neighbor, cv.silhouette_samples(query, "y")):
            with pytest.raises(ValueError, match=r"per-row results.*to_arrow_table"):
                read(values)


def test_report_on_an_unordered_query_identifies_rows_by_key(connection, tmp_path):
    with pytest.raises(ValueError, match="key column as ids"):
        cv.evaluate(connection.sql(GROUPED.format(", any_value(y) y")), "y")
    report = cv.evaluate(connection.sql(GROUPED.format(", any_value(y) y, id")), "y", ids="id")
    assert list(report.exemplars["id"]) == list(cv.evaluate(X, LABELS).exemplars["id"])
    assert report.to_dict()["scores"]["silhouette"] == pytest.approx(SAMPLES.mean())
    report.to_html(tmp_path / "report.html")


def test_predict_rejects_an_unordered_query(connection):
    query, features = connection.sql(GROUPED.format("")), FRAME[list("abc")]
    monitor = cv.DriftMonitor(features, LABELS)
    assert monitor.check(query).status == "ok"
    for model in (monitor, cv.select_k(features, [3], random_state=0)):
        with pytest.raises(ValueError, match="per-row results could not be matched"):
            model.predict(query)
        expected = model.predict(features).tolist()
        assert model.predict(connection.sql("select a, b, c from t")).tolist() == expected


def test_queries_of_other_engines_are_unordered():
    class Query:
        def __arrow_c_stream__(self, requested_schema=None):
            return pa.table({"v": X.tolist(), "y": LABELS}).__arrow_c_stream__()

        def explain(self): ...

    assert cv.silhouette_score(Query(), "y") == pytest.approx(SAMPLES.mean())
    with pytest.raises(ValueError, match="not guaranteed"):
        cv.silhouette_score(Query(), LABELS, use_rep="v")
