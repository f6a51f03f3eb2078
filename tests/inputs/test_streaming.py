import mmap
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from gpu_clustval._files import read_paths
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from tests.inputs.checks import X, assert_rows, open_rows
from tests.optional import zarr

STATUS = Path("/proc/self/status")


def make_vector_table(matrix):
    return pa.table({"v": pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])})


@pytest.mark.parametrize("dtype", ["<f4", ">f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_memory_maps(tmp_path, dtype, order):
    X.astype(dtype).ravel(order).tofile(tmp_path / "x")
    mapped = np.memmap(tmp_path / "x", dtype, "r", shape=X.shape, order=order)
    rows = convert_to_rows(mapped)
    assert_rows(rows, X)
    assert_rows(convert_to_rows(np.asarray(mapped)[::-2]), X[::-2])
    assert not rows.in_memory
    assert np.shares_memory(rows.read(2, 4), mapped) == (dtype == "<f4")


def test_changes_to_a_copy_on_write_map_are_preserved(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="c")
    mapped += 1
    mapped.flags.writeable = False
    assert_rows(convert_to_rows(mapped), X + 1)


@pytest.mark.skipif(not (STATUS.exists() and hasattr(mmap, "MADV_DONTNEED")), reason="needs /proc")
def test_mapped_file_does_not_stay_resident(tmp_path):
    def read_resident_mib():
        return int(STATUS.read_text().split("VmRSS:")[1].split()[0]) / 1024

    np.save(tmp_path / "x.npy", np.ones((16_000, 1000), np.float32))
    rows, before = read_paths(tmp_path / "x.npy")[0], read_resident_mib()
    assert sum(rows.read(row, row + 100).sum() for row in range(0, 16_000, 100)) == 16e6
    assert read_resident_mib() - before < 16


@pytest.mark.parametrize("kind", ["zarr", "hdf5"])
def test_zarr_and_hdf5_arrays_stay_on_disk(tmp_path, kind):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        stored = file.create_dataset("x", data=X.astype(">f4"))
        rows = convert_to_rows(zarr.array(X, chunks=(5, 2)) if kind == "zarr" else stored)
        assert_rows(rows, X)
        assert not rows.load_if_fits(10).in_memory
        assert rows.load_if_fits(10_000).in_memory
        assert_rows(rows.load_if_fits(10_000), X)


def test_parquet_files_and_datasets(tmp_path):
    table = pa.table(dict(zip("abc", X.T, strict=True)))
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=5)
    with pq.ParquetFile(tmp_path / "x.parquet") as file:
        assert_rows(open_rows(file), X)
    dataset = ds.dataset(tmp_path)
    assert_rows(open_rows(dataset), X)
    assert_rows(open_rows(dataset.filter(ds.field("a") > -8)), X[X[:, 0] > -8])


def test_one_large_row_group_streams(tmp_path):
    matrix = np.random.default_rng(0).random((64_000, 128), np.float32)
    pq.write_table(make_vector_table(matrix), tmp_path / "x.parquet", use_dictionary=False)
    rows, before = read_paths(tmp_path / "x.parquet")[0], pa.total_allocated_bytes()
    for start in range(0, 64_000, 8000):
        assert (rows.read(start, start + 8000) == matrix[start : start + 8000]).all()
        assert pa.total_allocated_bytes() - before < matrix.nbytes / 2


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([1, 2, 3], "length 3 in row 40"),
        (None, "no vector in row 40"),
        ([1, None], "null in row 40"),
    ],
)
def test_invalid_row_in_a_later_row_group_names_file_and_row(tmp_path, last, message):
    pq.write_table(pa.table({"v": [[1, 2]] * 40 + [last]}), tmp_path / "x.pq", row_group_size=20)
    rows = read_paths(tmp_path / "x.pq")[0]
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"x\.pq: .*{message}"):
            rows.read(30, 41)
