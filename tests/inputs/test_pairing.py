"""Tables in memory: their rows are paired in one order, and no column is an id or the labels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import gpu_clustval as cv
import gpu_clustval.sklearn
from tests.optional import pl

N = 3000
rng = np.random.default_rng(0)
LABELS = np.arange(N) * 3 // N
TABLE = pd.DataFrame(rng.normal(size=(N, 2)) + LABELS[:, None], columns=["a", "b"])
SERIES = pd.Series(LABELS)
BARCODES = [f"CELL{i}-1" for i in range(N)]
CELLS, CELL_LABELS = TABLE.set_axis(BARCODES), SERIES.set_axis(BARCODES)
score = cv.calinski_harabasz_score


def open_parquet(table, directory):
    table.to_parquet(directory / "x.parquet", row_group_size=500)
    return pq.ParquetFile(directory / "x.parquet")


CONTAINERS = {
    "pandas": lambda table, _: table,
    "polars": lambda table, _: pl.DataFrame({name: table[name].to_numpy() for name in table}),
    "arrow": lambda table, _: pa.table(table),
    "structured": lambda table, _: table.to_records(index=False),
    "parquet": open_parquet,
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("column", "values", "problem"),
    [
        ("CustomerID", rng.permutation(N), "is an id"),
        ("Unnamed: 0", np.arange(N, dtype=float), "is an id"),
        ("patient", rng.permutation(N) * 2 + 1000, "is an id"),
        ("customer_no", rng.choice(10**8, N, replace=False), "is an id"),
        ("tweet_id", 2**60 + np.arange(N), "is an id"),
        ("y", LABELS, "holds the same clusters as labels"),
        ("code", 10 - 2 * LABELS, "holds the same clusters as labels"),
    ],
)
def test_id_or_label_column_among_features_is_rejected(
    container, column, values, problem, tmp_path
):
    X = CONTAINERS[container](TABLE.assign(**{column: values}), tmp_path)
    with pytest.raises(ValueError, match=f"Column '{column}' of X {problem}.*drop"):
        score(X, LABELS)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("id", rng.normal(size=N)),
        ("store_id", rng.integers(5, size=N)),
        ("income", rng.choice(10**8, N, replace=False)),
        ("paid_amount", rng.integers(N, size=N)),
        ("segment", rng.integers(3, size=N)),
        ("member", LABELS == 1),
        ("constant", np.zeros(N, int)),
    ],
)
def test_ordinary_features_are_all_scored(column, values):
    X = TABLE.assign(**{column: values})
    assert score(X, LABELS) == pytest.approx(metrics.calinski_harabasz_score(X, LABELS))


def test_binary_feature_may_match_two_clusters_unless_named_like_labels():
    is_first, names = LABELS == 0, np.where(LABELS == 0, "first", "other")
    assert score(TABLE.assign(smoker=is_first), names) > 0
    for column, labels in [("cluster", names), ("smoker", is_first)]:
        with pytest.raises(ValueError, match="holds the same clusters"):
            score(TABLE.assign(**{column: is_first}), labels)


def test_every_workflow_validates_the_columns():
    X, other = TABLE.assign(y=LABELS), np.arange(N) % 2
    for call, name in [
        (lambda: cv.evaluate(X, other, truth=LABELS), "truth"),
        (lambda: cv.compare(X, {"p": other, "q": LABELS}), "candidate 'q'"),
        (lambda: cv.DriftMonitor(X, LABELS), "labels"),
    ]:
        with pytest.raises(ValueError, match=f"same clusters as {name}"):
            call()
    with pytest.raises(ValueError, match="'index' of X is an id"):
        cv.select_k(TABLE.reset_index(), [2, 3])


def test_sklearn_module_and_plain_arrays_score_every_column():
    X = TABLE.assign(id=np.arange(N), y=LABELS)
    expected = pytest.approx(metrics.calinski_harabasz_score(X, LABELS))
    assert gpu_clustval.sklearn.calinski_harabasz_score(X, LABELS) == expected
    assert score(X.to_numpy(), LABELS) == expected


def test_distances_may_equal_the_labels():
    labels = np.arange(10) // 5
    distances = pd.DataFrame((labels[:, None] != labels).astype(float))
    assert cv.silhouette_score(distances, labels, metric="precomputed") == 1


def test_any_two_inputs_with_reordered_indexes_are_rejected():
    rows, reversed_labels = TABLE.to_numpy(), SERIES[::-1]
    for call, names in [
        (lambda: score(TABLE, reversed_labels), "X and labels"),
        (lambda: score(rows, SERIES, sample_weight=reversed_labels), "labels and sample_weight"),
        (lambda: cv.evaluate(TABLE, LABELS, truth=reversed_labels), "X and truth"),
        (lambda: cv.evaluate(rows, SERIES, ids=reversed_labels), "labels and ids"),
        (lambda: cv.compare(rows, {1: SERIES, 2: reversed_labels}), "candidate 1 and candidate 2"),
        (lambda: cv.DriftMonitor(TABLE, LABELS).check(TABLE, reversed_labels), "X and labels"),
        (lambda: cv.adjusted_rand_score(SERIES, reversed_labels), "labels_true and labels_pred"),
    ]:
        with pytest.raises(ValueError, match=f"{names} have the same index values in another"):
            call()


@pytest.mark.parametrize(
    ("X", "labels", "message"),
    [
        (TABLE.drop(5), SERIES.drop(2000), "labels lacks 2000, .* such as 5"),
        (TABLE[:1000], SERIES[1500:2500].rename(lambda i: i - 1500), None),
        (TABLE[5:1000], SERIES[1505:2500], "labels lacks 5, .* such as 1505"),
        (CELLS, CELL_LABELS.rename(lambda name: name.replace("-", ".")), "'CELL0-1'.*'CELL0.1'"),
        (CELLS, CELL_LABELS.rename("S1_{}".format), "'CELL0-1'.*'S1_CELL0-1'"),
        (CELLS[3:], SERIES[3:], "'CELL3-1'.*'3'"),
        (CELLS, SERIES, None),
        (TABLE, CELL_LABELS, None),
        (TABLE[3:], pd.Series(LABELS[3:]), None),
        (TABLE[3:].rename(str), SERIES[3:], None),
        (pd.concat([TABLE[:9], TABLE[9:].reset_index(drop=True)]), CELL_LABELS, None),
    ],
)
def test_two_indexes_must_be_identical_unless_one_counts_rows(X, labels, message):
    if message is None:
        assert score(X, labels) == score(X.to_numpy(), labels.to_numpy())
    else:
        with pytest.raises(ValueError, match=f"X and labels have different ids.*{message}"):
            score(X, labels)


def test_labels_may_be_an_iterator():
    assert score(TABLE, iter(LABELS)) == score(TABLE, LABELS)


def test_unmatched_ids_are_rejected_for_every_per_row_input():
    renamed = CELL_LABELS.rename(str.lower)
    for call, names in [
        (lambda: score(CELLS, LABELS, sample_weight=renamed + 1), "X and sample_weight"),
        (lambda: cv.evaluate(CELLS, LABELS, truth=renamed), "X and truth"),
        (lambda: cv.compare(CELLS, renamed.to_frame("a")), "X and candidate 'a'"),
        (lambda: cv.batch_silhouette_score(CELLS, LABELS, renamed), "X and batch"),
        (lambda: cv.adjusted_rand_score(CELL_LABELS, renamed), "labels_true and labels_pred"),
    ]:
        with pytest.raises(ValueError, match=f"{names} have different ids.*'CELL0-1'.*'cell0-1'"):
            call()


@pytest.mark.parametrize("convert", [lambda table: table, pa.table])
@pytest.mark.parametrize("names", [None, ["sample", "cell"]])
def test_multiindexes_are_compared_by_all_levels(convert, names):
    index = pd.MultiIndex.from_arrays([np.arange(N) % 3 + 5, np.arange(N) // 3], names=names)
    X = convert(TABLE.set_axis(index))
    assert score(X, SERIES.set_axis(index)) == pytest.approx(score(TABLE, LABELS))
    with pytest.raises(ValueError, match="another order"):
        score(X, SERIES.set_axis(index).sort_index())


def save_table(table, path, **options):
    getattr(table, f"to_{path.suffix[1:]}")(path, **options)
    return path


VECTORS = pd.DataFrame({"barcode": BARCODES, "v": TABLE.to_numpy().tolist(), "other": LABELS % 2})
ID_SOURCES = {
    "arrow index": lambda _: (pa.table(CELLS), {}),
    "stream index": lambda _: (pa.table(CELLS).to_reader(), {}),
    "parquet file index": lambda directory: (open_parquet(CELLS, directory), {}),
    "parquet path index": lambda directory: (save_table(CELLS, directory / "x.parquet"), {}),
    "csv path index": lambda directory: (save_table(CELLS, directory / "x.csv"), {}),
    "path column": lambda directory: (save_table(VECTORS, directory / "x.parquet"), {}),
    "pandas column": lambda _: (VECTORS, {"use_rep": "v"}),
    "polars column": lambda _: (pl.from_pandas(VECTORS), {"use_rep": "v"}),
    "arrow column": lambda _: (pa.table(VECTORS), {"use_rep": "v"}),
    "named ids": lambda _: (TABLE.assign(barcode=BARCODES), {"ids": "barcode"}),
    "list of ids": lambda _: (TABLE.to_numpy(), {"ids": BARCODES}),
}


@pytest.mark.filterwarnings("ignore:.*[Ll]eft out")
@pytest.mark.parametrize("name", ID_SOURCES)
def test_index_of_labels_is_checked_against_ids_of_x(name, tmp_path):
    def evaluate(labels):
        X, options = ID_SOURCES[name](tmp_path)
        return cv.evaluate(X, labels, indices=["calinski_harabasz"], **options)

    expected = pytest.approx(metrics.calinski_harabasz_score(TABLE, LABELS))
    for labels in (CELL_LABELS, SERIES):
        assert evaluate(labels).scores["calinski_harabasz"] == expected
    with pytest.raises(ValueError, match=r"another order.*'CELL0-1'.*'CELL2999-1'"):
        evaluate(CELL_LABELS[::-1])
    with pytest.raises(ValueError, match=r"different ids.*'CELL0-1'.*'cell0-1'"):
        evaluate(CELL_LABELS.rename(str.lower))


def test_row_numbers_left_by_a_filter_need_not_match_an_id_column():
    table = VECTORS.assign(id=rng.permutation(N), cluster=LABELS)
    for subset in (table, table[table["other"] == 0]):
        expected = score(subset["v"], subset["cluster"].to_numpy())
        for X in (subset, pl.from_pandas(subset)):
            assert score(X, subset["cluster"], use_rep="v") == pytest.approx(expected)


def test_xarray_coordinate_is_a_row_index():
    xarray = pytest.importorskip("xarray")
    X = xarray.DataArray(CELLS)
    assert score(X, xarray.DataArray(CELL_LABELS)) == score(TABLE, LABELS)
    with pytest.raises(ValueError, match="another order"):
        score(X, xarray.DataArray(CELL_LABELS[::-1]))
