"""HDF5 and Zarr: values that the file does not store are never scored as fill values."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpu_clustval as cv
from gpu_clustval._files import load_files
from tests.inputs.checks import X, Y, assert_rows
from tests.optional import ad, zarr

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


@pytest.fixture
def write_virtual(h5py):
    def write(path, source_names):
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        for index, name in enumerate(source_names):
            layout[6 * index : 6 * index + 6] = h5py.VirtualSource(name, "x", shape=(6, 3))
        with h5py.File(path, "w") as file:
            file.create_virtual_dataset("x", layout)

    Path("data").mkdir()
    for name, rows in {"a.h5": X[:6], "b.h5": X[6:]}.items():
        with h5py.File(f"data/{name}", "w") as file:
            file["x"] = rows
    return write


@pytest.mark.parametrize("second", ["b.h5", "data/b.h5", "/moved/b.h5"])
def test_virtual_dataset_finds_its_sources_as_hdf5_does(write_virtual, second):
    write_virtual("data/x.h5", ["a.h5", second])
    assert_rows(load_files("data/x.h5").rows, X)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["a.h5", "absent.h5"], r"needs 'x' in absent\.h5"),
        (["a.h5", "empty.h5"], r"needs 'x' in empty\.h5"),
        (["a.h5", "."], "circular"),
        (["a.h5"], "no source maps to"),
    ],
)
def test_virtual_dataset_with_a_missing_source_is_rejected(h5py, write_virtual, sources, message):
    h5py.File("data/empty.h5", "w").close()
    write_virtual("data/x.h5", sources)
    with pytest.raises(ValueError, match=rf"x\.h5: .*{message}"):
        load_files("data/x.h5")


@pytest.mark.parametrize(("chunks", "row_count"), [((4, 2), 8), (None, 0)])
def test_unwritten_hdf5_rows_are_rejected(h5py, chunks, row_count):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, chunks=chunks)[:row_count] = X[:row_count]
    with pytest.raises(ValueError, match=f"missing chunks, and rows {row_count} to"):
        load_files("x.h5")


def test_zero_rows_that_hdf5_stores_are_read(h5py):
    expected = X * (np.arange(12) < 8)[:, None]
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=expected, chunks=(4, 2), compression="gzip")
    assert_rows(load_files("x.h5").rows, expected)


def test_broken_link_does_not_select_another_array(h5py):
    with h5py.File("x.h5", "w") as file:
        file["embedding"], file["umap"] = h5py.ExternalLink("absent.h5", "x"), X[:, :2]
    with pytest.raises(ValueError, match="link 'embedding' is missing"):
        load_files("x.h5")


def test_pandas_hdf_store_is_rejected_with_the_export_method(h5py):
    with h5py.File("x.h5", "w") as file:  # the layout of `to_hdf`, which needs PyTables
        file["df/block0_values"], file["df/block1_values"] = X, Y[:, None]
        file["df"].attrs["pandas_type"] = np.bytes_("frame")
    with pytest.raises(ValueError, match=r"^x\.h5: pandas' to_hdf.*read_hdf\(path, '/df'\)"):
        load_files("x.h5")


@pytest.mark.parametrize(
    ("options", "chunk_key"),
    [
        ({"chunks": (4, 3)}, "c/1/0"),
        ({"chunks": (4, 3), "fill_value": np.nan}, "c/1/0"),
        ({"chunks": (4, 3), "zarr_format": 2, "fill_value": None}, "1.0"),
        ({"chunks": (2, 3), "shards": (4, 3)}, "c/1/0"),
    ],
)
def test_missing_zarr_chunk_is_rejected(options, chunk_key):
    zarr.create_array("x.zarr", data=X, **options)
    assert_rows(load_files("x.zarr").rows, X)
    Path("x.zarr", chunk_key).unlink()
    with pytest.raises(ValueError, match=r"^x\.zarr: .*missing chunks, and rows 4 to 7"):
        load_files("x.zarr")


def test_interrupted_write_within_the_last_zarr_shard_is_rejected():
    options = {"shape": X.shape, "dtype": X.dtype, "chunks": (2, 3), "shards": (6, 3)}
    zarr.create_array("x.zarr", **options)[:8] = X[:8]
    with pytest.raises(ValueError, match="missing chunks, and rows 10 to 11"):
        load_files("x.zarr")


def test_missing_chunk_in_a_zarr_object_is_rejected():
    vectors, labels = (
        zarr.create_array({}, shape=each.shape, dtype=each.dtype, chunks=(4, *each.shape[1:]))
        for each in (X, Y)
    )
    vectors[:8], labels[:8] = X[:8], Y[:8]
    for arguments in ((vectors, Y), (X, labels)):
        with pytest.raises(ValueError, match="missing chunks, and rows 8 to 11"):
            cv.silhouette_score(*arguments)


def test_zarr_zeros_are_read_if_stored_or_if_only_part_of_a_row():
    expected = X.copy()
    expected[4:8, :2] = 0
    zarr.create_array("partial.zarr", data=expected, chunks=(4, 2))
    assert_rows(load_files("partial.zarr").rows, expected)
    expected[4:8] = 0
    options = {"chunks": (4, 2), "config": {"write_empty_chunks": True}}
    zarr.create_array("stored.zarr", data=expected, **options)
    assert_rows(load_files("stored.zarr").rows, expected)


@pytest.mark.filterwarnings("ignore")  # anndata's notices about Zarr versions
@pytest.mark.parametrize("array_path", ["X/data", "obs/y/codes"])
def test_missing_chunk_in_anndata_is_rejected(array_path):
    obs = pd.DataFrame({"y": pd.Categorical(Y)}, index=list("abcdefghijkl"))
    ad.AnnData(sparse.csr_matrix(X), obs=obs).write_zarr("x.zarr")
    assert_rows(load_files("x.zarr", labels_columns=["y"]).rows, X)
    shutil.rmtree(Path("x.zarr", array_path, "c"), ignore_errors=True)
    Path("x.zarr", array_path, "0").unlink(missing_ok=True)  # the key in Zarr format 2
    with pytest.raises(ValueError, match=f"{array_path}' has missing chunks"):
        load_files("x.zarr", labels_columns=["y"])


def test_anndata_shards_with_reordered_genes_are_rejected():
    pytest.importorskip("anndata")
    for index, genes in enumerate(["abc", "acb"]):
        ad.AnnData(X, var=pd.DataFrame(index=list(genes))).write_h5ad(f"part-{index}.h5ad")
    assert load_files("part-1.h5ad").rows.feature_names == ("a", "c", "b")
    with pytest.raises(ValueError, match=r"part-1\.h5ad: .*feature names differ"):
        load_files("part-*.h5ad")


@pytest.mark.parametrize("name", ["x.h5", "x.h5ad"])
@pytest.mark.parametrize(
    ("version", "message"), [((3, 14), "pip install"), ((3, 15), "h5py has no wheel")]
)
def test_missing_h5py_is_explained(monkeypatch, name, version, message):
    Path(name).touch()
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setitem(sys.modules, "anndata", None)
    monkeypatch.setattr(sys, "version_info", version)
    with pytest.raises(ImportError, match=f"^{name}: .*{message}"):
        load_files(name)
