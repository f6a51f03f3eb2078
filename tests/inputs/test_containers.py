import subprocess
import sys
from decimal import Decimal

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from tests.emulation.functions import make_dlpack_exporter
from tests.inputs.checks import X, assert_rows
from tests.optional import pl

LISTS = X.tolist()
COLUMNS = dict(zip("abc", X.T, strict=True))
FIXED = pa.list_(pa.float32(), 3)
PADDED = [[9.0] * 3, *LISTS, [9.0] * 3]

CONTAINERS = {
    "lists": lambda: LISTS,
    "tuples": lambda: tuple(map(tuple, LISTS)),
    "list of arrays": lambda: list(X),
    "decimals": lambda: [list(map(Decimal, row)) for row in LISTS],
    "float16": lambda: X.astype(np.float16),
    "bfloat16": lambda: X.astype(ml_dtypes.bfloat16),
    "longdouble": lambda: X.astype(np.longdouble),
    "big-endian": lambda: X.astype(">f4"),
    "fortran": lambda: np.asfortranarray(X),
    "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
    "objects": lambda: X.astype(object),
    "object lists": lambda: np.fromiter(LISTS, object),
    "object column of lists": lambda: np.fromiter(LISTS, object)[:, None],
    "records": lambda: np.rec.fromarrays(X.T),
    "nothing masked": lambda: np.ma.masked_array(X, False),
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "pandas nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "pandas arrow": lambda: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "pandas objects": lambda: pd.DataFrame(COLUMNS).astype(object),
    "pandas sparse": lambda: pd.DataFrame(COLUMNS).astype(pd.SparseDtype(float, 0)),
    "pandas sparse over NaN": lambda: pd.DataFrame(COLUMNS).astype(pd.SparseDtype(float)),
    "pandas lists": lambda: pd.Series(LISTS, index=range(5, 17)),
    "pandas table of arrays": lambda: pd.DataFrame({"v": list(X)}),
    "pandas arrow lists": lambda: pd.DataFrame({"v": PADDED}, dtype=pd.ArrowDtype(FIXED))[1:-1],
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars mixed": lambda: pl.DataFrame(COLUMNS).cast({"a": pl.Decimal(9, 2), "b": pl.Float32}),
    "polars lists": lambda: pl.Series(PADDED)[1:-1],
    "polars arrays": lambda: pl.DataFrame({"v": np.array(PADDED)})[1:-1],
    "polars chunks": lambda: pl.concat([pl.Series(LISTS[:5]), pl.Series(LISTS[5:])], rechunk=False),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow batch": lambda: pa.record_batch(COLUMNS),
    "arrow with an index": lambda: pa.table(pd.DataFrame(COLUMNS, index=np.arange(12) ** 2)),
    "arrow lists": lambda: pa.array(PADDED)[1:-1],
    "arrow large lists": lambda: pa.array(LISTS, pa.large_list(pa.float64())),
    "arrow fixed lists": lambda: pa.table({"v": pa.array(PADDED, FIXED)})[1:-1],
    "arrow chunks": lambda: pa.chunked_array([PADDED[:4], [], PADDED[4:]], FIXED)[1:-1],
    "arrow tensors": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(X),
    "dlpack": lambda: make_dlpack_exporter(X.__dlpack__, X.__dlpack_device__),
    **{
        f"sparse {form}": lambda form=form: sparse.coo_matrix(X).asformat(form)
        for form in ("coo", "csr", "csc", "lil", "dok", "bsr", "dia")
    },
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_rows(name):
    rows = convert_to_rows(CONTAINERS[name]())
    assert_rows(rows, X)
    assert rows.in_memory
    assert not rows.one_dimensional
    assert convert_to_rows(rows) is rows


@pytest.mark.parametrize("make", [list, np.array, pd.Series, pd.Index, pl.Series, pa.array])
def test_scalars_become_one_column(make):
    rows = convert_to_rows(make(X[:, 0]))
    assert_rows(rows, X[:, :1])
    assert rows.one_dimensional


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_preserve_names_and_allow_mixed_dtypes(make):
    rows = convert_to_rows(make({"flag": X[:, 0] > 0, "count": np.arange(12), "size": X[:, 1]}))
    assert_rows(rows, np.column_stack([X[:, 0] > 0, np.arange(12), X[:, 1]]))
    assert rows.feature_names == ("flag", "count", "size")


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.float16, np.float32])
def test_narrow_arrays_are_neither_copied_nor_widened(dtype):
    array = np.abs(X).astype(dtype)
    rows = convert_to_rows(array)
    assert_rows(rows, array)
    assert np.shares_memory(rows.read(2, 5), array)
    assert rows.precision == np.float32


def test_bfloat16_is_widened_only_when_read():
    array = X.astype(ml_dtypes.bfloat16)
    rows = convert_to_rows(array)
    array[0, 0] = 7
    assert (rows.read(0, 1)[0, 0], rows.dtype, rows.itemsize) == (7, np.float32, 2)


def test_large_arrow_chunks_are_read_in_place():
    parts = [np.random.default_rng(seed).random((1100, 1024), np.float32) for seed in (0, 1)]
    chunks = [pa.FixedSizeListArray.from_arrays(part.ravel(), 1024) for part in parts]
    rows = convert_to_rows(pa.chunked_array(chunks))
    assert_rows(rows, np.concatenate(parts))
    assert np.shares_memory(rows.read(1100, 1200), parts[1])


@pytest.mark.parametrize("form", ["coo", "csr", "csc"])
def test_sparse_duplicates_are_summed_without_overflow_in_a_copy(form):
    data = np.array([100, 1, 100], np.int8)
    entries = ([0, 0, 0], [1, 0, 1]) if form == "coo" else ([1, 0, 1], [0, 3, 3])
    matrix = getattr(sparse, f"{form}_array")(
        (data, entries) if form == "coo" else (data, *entries), shape=(2, 2)
    )
    block = convert_to_rows(matrix).read(0, 2)
    expected = np.array([[1, 200], [0, 0]])
    np.testing.assert_array_equal(block.toarray(), expected.T if form == "csc" else expected)
    assert block.has_canonical_format
    assert matrix.data.tolist() == [100, 1, 100]


def test_csr_matrix_is_not_copied():
    matrix = sparse.eye_array(100_000, format="csr")
    rows = convert_to_rows(matrix)
    assert rows.sparse
    assert np.shares_memory(rows.read(0, 100_000).data, matrix.data)


@pytest.mark.parametrize("make", [list, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize(
    ("row", "vector", "message"),
    [
        (4, [1.0], "length 1 in row 4"),
        (0, [1.0], "length 1 in row 0"),
        (7, None, "vector in row 7"),
    ],
)
def test_ragged_and_null_lists_name_the_row(make, row, vector, message):
    with pytest.raises(ValueError, match=message):
        convert_to_rows(make([*LISTS[:row], vector, *LISTS[row + 1 :]]))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_non_numeric_column_error_names_the_column(make):
    with pytest.raises(TypeError, match="Column 'title'"):
        convert_to_rows(make({**COLUMNS, "title": ["7"] * 12}))
    with pytest.raises(ValueError, match="Column 'v' holds vectors"):
        convert_to_rows(make({**COLUMNS, "v": LISTS}))


@pytest.mark.parametrize("make", [pd.array, pl.Series, pa.array])
@pytest.mark.parametrize("values", [[1, None, 0], [True, None, False]])
def test_null_is_converted_to_nan(make, values):
    np.testing.assert_array_equal(convert_to_rows(make(values)).read(0, 3), [[1], [np.nan], [0]])


TWO_ROWS = np.isin(np.arange(36).reshape(12, 3), [10, 11, 20])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ma.masked_array(X, TWO_ROWS), r"masked values in row 3 \(2 such rows\)"),
        (X + 1j * TWO_ROWS, r"complex values in row 3 \(2 such rows\)"),
        (sparse.csr_array(X + 1j * TWO_ROWS), r"complex values in row 3 \(2 such rows\)"),
        (np.where(TWO_ROWS, None, X), r"None, which is not a number, in row 3"),
        ([[1, 2], [3, "4"]], "'4', which is not a number, in row 1"),
        ([], "no rows"),
        (pd.DataFrame(), "no rows"),
        (pa.table({"a": pa.array([], pa.float32())}), "no rows"),
        ([[], []], "no features"),
        (pl.Series([[], []], dtype=pl.List(pl.Float32)), "no features"),
        (np.zeros((2, 3, 4)), r"shape \(2, 3, 4\)"),
        (np.float32(1), "single value"),
        (3, "type int"),
        (COLUMNS, "type dict"),
        (X.astype(str), "holds text"),
        (np.zeros(3, "datetime64[D]"), "datetime64"),
    ],
)
def test_invalid_matrix_is_rejected(value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        convert_to_rows(value)


def test_plain_input_imports_no_other_library(tmp_path):
    np.save(tmp_path / "x.npy", X)
    script = """
import sys
from gpu_clustval._files import read_paths
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.labels.encoding import encode_labels
convert_to_rows([[1, 2]])
read_paths("x.npy")
encode_labels(["a", "b"], (-1,))
print({"scipy", "pandas", "polars", "pyarrow", "torch", "cupy"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.strip() == "set()"
