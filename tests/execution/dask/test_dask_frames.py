"""Dask data frames: rows, labels, weights and ids stay paired, or the call is rejected."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

pytest.importorskip("dask")

import dask
import dask.dataframe as dd
from distributed import Client

import gpu_clustval as cv

FEATURES = list("abcd")
N = 240
rng = np.random.default_rng(0)
TRUTH = rng.integers(4, size=N)
TABLE = pd.DataFrame(rng.normal(size=(N, 4)) + 8 * np.eye(4)[TRUTH], columns=FEATURES).assign(
    id=rng.permutation(N) + 1000,
    cluster=np.where(np.arange(N) < 5, (TRUTH + 1) % 4, TRUTH),
    truth=TRUTH,
    weight=rng.integers(1, 4, N),
)
SCORE = pytest.approx(metrics.silhouette_score(TABLE[FEATURES], TABLE["cluster"]))
WEIGHTED = TABLE.loc[TABLE.index.repeat(TABLE["weight"])]
SHUFFLED = TABLE.sample(frac=1, random_state=0)


@pytest.fixture(autouse=True)
def in_threads(either_dask_route):
    with dask.config.set(scheduler="threads", num_workers=4):
        yield


def make_merged_frame(**options):
    vectors = dd.from_pandas(TABLE[["id", *FEATURES]], npartitions=5)
    rest = dd.from_pandas(SHUFFLED.drop(columns=FEATURES), npartitions=4, sort=False)
    return vectors.merge(rest, on="id", **options)


def assert_all_paired(d):
    report = cv.evaluate(
        d[FEATURES], d["cluster"], truth=d["truth"], ids=d["id"], sample_weight=d["weight"]
    )
    assert report.scores["silhouette"] == pytest.approx(
        metrics.silhouette_score(WEIGHTED[FEATURES], WEIGHTED["cluster"])
    )
    assert report.scores["adjusted_rand"] == pytest.approx(
        metrics.adjusted_rand_score(TABLE["truth"], TABLE["cluster"])
    )
    assert sorted(report.suspects["id"]) == sorted(TABLE["id"][:5])


RESHAPED = {
    "merge": make_merged_frame,
    "merge by tasks": lambda: make_merged_frame(shuffle_method="tasks"),
    "broadcast merge": lambda: make_merged_frame(broadcast=True),
    "shuffle": lambda: dd.from_pandas(TABLE, npartitions=4).shuffle("id"),
    "empty partitions": lambda: dd.from_pandas(TABLE, npartitions=6).shuffle("truth"),
    "sorted with ties": lambda: dd.from_pandas(TABLE, npartitions=3).sort_values("weight"),
    "merged twice": lambda: make_merged_frame().merge(
        dd.from_pandas(TABLE[["a"]], npartitions=3), on="a"
    ),
    "split partitions": lambda: make_merged_frame().repartition(npartitions=7),
    "persisted": lambda: make_merged_frame().persist(),
    "shuffled in each pass": lambda: dd.from_pandas(TABLE, npartitions=2).map_partitions(
        lambda partition: partition.sample(frac=1, ignore_index=True)
    ),
}


@pytest.mark.parametrize("name", RESHAPED)
def test_score_after_a_merge_or_shuffle(name):
    d = RESHAPED[name]()
    assert cv.silhouette_score(d[FEATURES], d["cluster"]) == SCORE


def test_weights_ids_and_truth_after_a_merge():
    assert_all_paired(make_merged_frame())


def test_merge_on_a_cluster():
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with (
        Client(processes=False, protocol="tcp://", host="127.0.0.1", **options) as client,
        dask.config.set(scheduler=client),
    ):
        assert_all_paired(make_merged_frame())


def test_candidates_agreement_and_drift_after_a_merge():
    d = make_merged_frame()
    ari = pytest.approx(metrics.adjusted_rand_score(TABLE["truth"], TABLE["cluster"]))
    assert cv.adjusted_rand_score(d["truth"], d["cluster"]) == ari
    result = cv.compare(d[FEATURES], {"a": d["cluster"], "b": d["truth"]}, indices="davies_bouldin")
    expected = [
        metrics.davies_bouldin_score(TABLE[FEATURES], TABLE[y]) for y in ("cluster", "truth")
    ]
    assert result.to_pandas()["davies_bouldin"][["a", "b"]].tolist() == pytest.approx(expected)
    assert result.ari[0, 1] == ari
    monitor = cv.DriftMonitor(TABLE[FEATURES], TABLE["cluster"])
    assert monitor.check(d[FEATURES], d["cluster"]).ratio == pytest.approx(1)


def test_merge_of_parquet_files_with_column_dependent_fusion(tmp_path):
    for name, columns in (("x", ["id", *FEATURES]), ("y", ["id", "cluster", "truth", "weight"])):
        dd.from_pandas(TABLE[columns], npartitions=6).to_parquet(tmp_path / name)
    d = dd.read_parquet(tmp_path / "x").merge(dd.read_parquet(tmp_path / "y"), on="id")
    assert cv.silhouette_score(d[FEATURES], d["cluster"]) == SCORE


def test_arithmetic_on_the_columns_of_a_merge():
    d = make_merged_frame().persist()
    assert cv.silhouette_score(2 * (d[FEATURES] - d["a"].mean()), d["cluster"] + 1) == SCORE


def test_arrays_of_a_merge_need_a_persisted_frame():
    d = make_merged_frame()
    with pytest.raises(ValueError, match=r"X is an array .* from a Dask data frame.*persist"):
        cv.silhouette_score(d[FEATURES].values, d["cluster"].values)
    d = d.persist()
    assert cv.silhouette_score(d[FEATURES].values, d["cluster"].values) == SCORE
    array = d[FEATURES].to_dask_array(lengths=True)
    assert cv.silhouette_score(array, d["cluster"].compute().to_numpy()) == SCORE


@pytest.fixture
def parquet_frame(tmp_path):
    dd.from_pandas(TABLE, npartitions=12).to_parquet(tmp_path)
    return dd.read_parquet(tmp_path)


def test_frame_in_file_order_is_paired_by_position(parquet_frame):
    d = parquet_frame[parquet_frame["weight"] > 1].dropna().repartition(npartitions=3)
    table = TABLE[TABLE["weight"] > 1]
    expected = metrics.silhouette_samples(table[FEATURES], table["cluster"])
    for X, labels in [
        (d[FEATURES], table["cluster"].to_numpy()),
        (d[FEATURES] - d[FEATURES].mean(), table["cluster"]),
        (table[FEATURES].to_numpy(), d["cluster"]),
    ]:
        np.testing.assert_allclose(cv.silhouette_samples(X, labels), expected)
    assert cv.silhouette_score(parquet_frame[FEATURES].values, TABLE["cluster"]) == SCORE


def test_merge_with_one_partition_is_paired_only_within_the_frame(parquet_frame):
    clusters = dd.from_pandas(TABLE[["id", "cluster"]].sort_values("id"), npartitions=1, sort=False)
    d = clusters.merge(parquet_frame.drop(columns="cluster"), on="id")
    assert cv.silhouette_score(d[FEATURES], d["cluster"]) == SCORE
    for X, labels in [
        (d[FEATURES], d["cluster"].compute()),
        (d[FEATURES], d["cluster"].compute().to_numpy()),
        (d[FEATURES], d["cluster"].values),
        (d[FEATURES].values, d["cluster"].values),
        (d[FEATURES].values, d["cluster"].compute().to_numpy()),
        (d[FEATURES].persist(), d["cluster"].persist()),
        (d[FEATURES].persist(), d["cluster"].compute().to_numpy()),
        (d[FEATURES].compute(), d["cluster"]),
    ]:
        with pytest.raises(ValueError, match=r"Dask data frame.*row order"):
            cv.silhouette_score(X, labels)


@pytest.mark.parametrize("either_dask_route", ["distributed"], indirect=True)
def test_x_is_computed_once_unless_its_row_order_is_guaranteed():
    reads = []
    d = dd.from_map(lambda _: reads.append(1) or TABLE, [0], meta=TABLE[:0])
    cv.davies_bouldin_score(d[FEATURES], TABLE["cluster"])
    assert len(reads) >= 3
    reads.clear()
    d = d.map_partitions(lambda partition: partition)
    cv.davies_bouldin_score(d[FEATURES], d["cluster"])
    assert len(reads) == 1


def test_unordered_frame_is_not_paired_with_other_inputs():
    d, other = make_merged_frame(), dd.from_pandas(TABLE, npartitions=5)
    for X, labels in [
        (d[FEATURES], TABLE["cluster"].to_numpy()),
        (d[FEATURES].values, TABLE["cluster"].to_numpy()),
        (d[FEATURES], other["cluster"]),
        (d[FEATURES], other.shuffle("weight", ignore_index=True)["cluster"].values),
        (TABLE[FEATURES], d["cluster"]),
    ]:
        with pytest.raises(ValueError, match=r"row order.*persist"):
            cv.davies_bouldin_score(X, labels)


def test_per_row_results_need_a_reproducible_order():
    d = make_merged_frame()
    with pytest.raises(ValueError, match="per-row results could not be matched"):
        cv.silhouette_samples(d[FEATURES], d["cluster"]).compute()
    for fixed in (d.persist(), d.set_index("id")):
        table = fixed.compute()
        np.testing.assert_allclose(
            cv.silhouette(fixed[FEATURES], fixed["cluster"]).samples,
            metrics.silhouette_samples(table[FEATURES], table["cluster"]),
        )


def test_unique_index_fixes_the_order_and_provides_ids():
    d = dd.from_pandas(TABLE, npartitions=3).set_index("id")
    report = cv.evaluate(d[FEATURES], TABLE.set_index("id").sort_index()["cluster"])
    assert report.scores["silhouette"] == SCORE
    assert sorted(report.suspects["id"]) == sorted(TABLE["id"][:5])


@pytest.mark.parametrize("index", [SHUFFLED.index, SHUFFLED.index.map("row {}".format)])
def test_reordered_index_is_rejected(index):
    table = SHUFFLED.set_axis(index)
    lazy, unsorted = (dd.from_pandas(table, npartitions=3, sort=sort) for sort in (True, False))
    for X, labels in [(lazy, table), (table, lazy), (unsorted, table[::-1])]:
        with pytest.raises(ValueError, match="same index values in another order"):
            cv.silhouette_score(X[FEATURES], labels["cluster"])
    with pytest.raises(ValueError, match="same index values in another order"):
        cv.adjusted_rand_score(table["truth"], lazy["cluster"])
    for labels in (
        table["cluster"].to_numpy(),
        table["cluster"].reset_index(drop=True),
        unsorted["cluster"],
    ):
        with pytest.raises(ValueError, match=r"sort=False|another order"):
            cv.silhouette_score(lazy[FEATURES], labels)
    assert cv.silhouette_score(unsorted[FEATURES], table["cluster"]) == SCORE
    assert cv.silhouette_score(table[FEATURES], unsorted["cluster"]) == SCORE


def test_pandas_table_with_dask_labels_provides_ids():
    table = TABLE.set_index("id")
    labels = dd.from_pandas(table["cluster"], npartitions=2)
    report = cv.evaluate(table.sort_index()[FEATURES], labels)
    assert sorted(report.suspects["id"]) == sorted(TABLE["id"][:5])


def test_delayed_labels_are_computed_and_delayed_rows_are_rejected():
    assert cv.silhouette_score(TABLE[FEATURES], dask.delayed(TABLE["cluster"].to_numpy())) == SCORE
    with pytest.raises(TypeError, match="pass a Dask array or data frame"):
        cv.silhouette_score(dask.delayed(TABLE[FEATURES]), TABLE["cluster"])


def test_indexes_that_restart_in_each_partition_are_ignored():
    X, labels = (
        dd.from_map(lambda span: TABLE[span].reset_index(drop=True), [slice(cut), slice(cut, N)])
        for cut in (100, 140)
    )
    assert cv.silhouette_score(X[FEATURES], labels["cluster"]) == SCORE


def test_source_that_changes_between_passes_is_rejected():
    d = dd.from_map(lambda _: TABLE.sample(frac=1), [0])
    with pytest.raises(ValueError, match=r"another order.*persist"):
        cv.silhouette_score(d[FEATURES], d["cluster"])


def test_disjoint_ids_are_rejected():
    table = TABLE.rename("CELL{:03}-1".format)
    labels = table["cluster"].rename(lambda name: name.replace("-", "."))
    lazy_table, lazy_labels = (dd.from_pandas(each, npartitions=3) for each in (table, labels))
    for X, y in [
        (lazy_table[FEATURES], labels),
        (lazy_table[FEATURES], lazy_labels),
        (table[FEATURES], lazy_labels),
        (pa.table(table[FEATURES]), lazy_labels),
    ]:
        with pytest.raises(ValueError, match=r"different ids.*'CELL000-1'.*'CELL000\.1'"):
            cv.silhouette_score(X, y)


def test_columns_persisted_separately_are_paired_by_a_unique_index():
    d = make_merged_frame().set_index("id")
    assert cv.silhouette_score(d[FEATURES].persist(), d["cluster"].persist()) == SCORE


def test_report_on_a_merge_needs_ids():
    d = make_merged_frame()
    with pytest.raises(ValueError, match="key column as ids"):
        cv.evaluate(d[FEATURES], d["cluster"])


def test_columns_are_read_as_in_pandas():
    order = ["2", "10", "1", "3"]
    table = TABLE.astype({"a": "Float64"}).assign(
        name=pd.Categorical.from_codes(TABLE["cluster"], order)
    )
    d = dd.from_pandas(table, npartitions=3)
    for X in (d, table):
        result = cv.silhouette(X[FEATURES], d["name"])
        assert (result.score, result.clusters.tolist()) == (SCORE, order)
    for column, message in [("id", "'id' of X is an id"), ("cluster", "'cluster' of X holds")]:
        with pytest.raises(ValueError, match=message):
            cv.silhouette_score(d[[*FEATURES, column]], d["cluster"])
    with pytest.raises(TypeError, match="Column 'name'"):
        cv.silhouette_score(d[["a", "name"]], d["cluster"])


def test_ambiguous_noise_is_detected_across_partitions():
    d = dd.from_pandas(TABLE.sort_values("truth", ignore_index=True), npartitions=8)
    with pytest.raises(ValueError, match="noise=None"):
        cv.silhouette_score(d[FEATURES], d["truth"] * 2 - 5)
