"""The messages of the workflows for degenerate and mismatched input."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import gpu_clustval as cv
from tests.support import make_blobs

X, LABELS = make_blobs(120, 4, 3, spread=5)


@pytest.mark.parametrize("method", ["consensus", "elbow", "gap"])
def test_select_k_rejects_identical_rows(method):
    with pytest.raises(cv.DegenerateClusteringError, match="All rows of X are equal"):
        cv.select_k(np.ones((100, 3)), range(1, 5), method=method)
    parallel = np.arange(1, 101)[:, None] * np.array([0.1, 0.2, 0.7])
    with pytest.raises(cv.DegenerateClusteringError, match="point the same way"):
        cv.select_k(parallel, range(1, 5), method=method, metric="cosine")


@pytest.mark.parametrize("method", ["consensus", "elbow", "gap"])
def test_select_k_with_few_distinct_rows(method):
    actual = cv.select_k(np.eye(3)[LABELS], range(1, 7), method=method, random_state=0)
    assert actual.best_k == 3


@pytest.mark.parametrize("factor", [1e-170, 1e160])
@pytest.mark.parametrize("method", ["elbow", "gap"])
def test_select_k_rejects_an_inertia_out_of_range(method, factor):
    with pytest.raises(ValueError, match="rescale it"):
        cv.select_k(X * factor, range(1, 6), method=method)


def test_zero_weight_clusters_are_named_in_the_error():
    with pytest.raises(ValueError, match="labeled 0, 2 all have a sample_weight of 0"):
        cv.silhouette_score(X, LABELS, sample_weight=LABELS == 1)


def test_row_count_of_one_batch_is_reported_as_a_lower_bound(tmp_path):
    vectors = [[1.0, 2.0]] * 850 + [[1.0]] * 150
    pyarrow.parquet.write_table(pa.table({"v": vectors}), tmp_path / "x.parquet", row_group_size=50)
    with pytest.raises(ValueError, match=r"row 850 \((at least \d+|150) such rows"):
        cv.silhouette_score(tmp_path / "x.parquet", np.arange(1000) % 2)


@pytest.mark.parametrize("rows", [X, pd.DataFrame(X)])
def test_suspect_ids_come_from_the_label_index(rows):
    labels = pd.Series(LABELS, [f"row {i}" for i in range(120)], copy=True)
    labels["row 7"] = (LABELS[7] + 1) % 3
    assert cv.evaluate(rows, labels).suspects["id"].tolist() == ["row 7"]


def test_any_two_inputs_in_different_orders_are_rejected():
    labels = pd.Series(LABELS)
    shuffled = labels.sort_values()
    for call in (
        lambda: cv.evaluate(pd.DataFrame(X), LABELS, truth=shuffled),
        lambda: cv.evaluate(X, labels, ids=shuffled),
        lambda: cv.compare(X, {"a": labels, "b": shuffled}),
        lambda: cv.compare(pd.DataFrame(X), {"a": LABELS}, truth=shuffled),
    ):
        with pytest.raises(ValueError, match="another order"):
            call()
