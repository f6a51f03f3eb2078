"""A column of strings such as "[0.1, 0.2]" holds vectors in every container, as it does in CSV."""

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from sklearn import metrics

import gpu_clustval as cv
from tests.inputs.checks import X, Y
from tests.optional import pl

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LABELS = Y + 1


def save_parquet(frame):
    frame.to_parquet("x.parquet", row_group_size=5)
    return "x.parquet"


CONTAINERS = {
    "pandas": lambda frame: frame,
    "pandas objects": lambda frame: frame.astype({"v": object}),
    "polars": lambda frame: pl.from_pandas(frame),
    "arrow": pa.table,
    "stream": lambda frame: pa.table(frame).to_reader(5),
    "parquet file": lambda frame: pyarrow.parquet.ParquetFile(save_parquet(frame)),
    "dataset": lambda frame: pyarrow.dataset.dataset(save_parquet(frame)),
    "path": save_parquet,
    "dask": lambda frame: pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=2),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "format_row", [str, lambda row: str(row.tolist()), "(3,[0,1,2],[{0[0]},{0[1]},{0[2]}])".format]
)
def test_strings_are_parsed_as_vectors(container, format_row):
    table = CONTAINERS[container](pd.DataFrame({"v": list(map(format_row, X)), "y": LABELS}))
    assert cv.silhouette_score(table, "y") == pytest.approx(metrics.silhouette_score(X, LABELS))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("cell", "message"), [("[1, ..., 3]", "truncated"), ("[1, 2]", "length 2"), (None, "vector")]
)
def test_invalid_string_is_rejected(container, cell, message):
    cells = [*map(str, X[:-1].tolist()), cell]
    with pytest.raises(ValueError, match=message):
        cv.silhouette_score(CONTAINERS[container](pd.DataFrame({"v": cells, "y": LABELS})), "y")
