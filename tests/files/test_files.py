import itertools
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from scipy import sparse

from gpu_clustval._backends.arrays import to_dense
from gpu_clustval._files import load_files
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from tests.inputs.checks import (
    X,
    Y,
    assert_rows,
    decode_labels,
    mask_noise,
    open_rows,
    raises_in_command,
)
from tests.optional import pl, zarr

pytestmark = pytest.mark.usefixtures("in_tmp_path")

WIDE = pd.DataFrame(X, columns=list("abc"))
IDS = [f"{number:03}" for number in range(12)]


def write_hdf5(path, arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(arrays)


def write_bin(path, header_dtype, dtype):
    Path(path).write_bytes(np.array(X.shape, header_dtype).tobytes() + X.astype(dtype).tobytes())


def write_stream(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)


def make_table(arrays):
    return pa.table({name: array.tolist() for name, array in arrays.items()})


def make_spark_vectors(matrix, sparse_rows=()):
    """Spark ML's vector type, with `sparse_rows` stored as sparse vectors."""

    def make_vector(number, row):
        if number not in sparse_rows:
            return {"type": 1, "values": row.tolist()}
        indices = np.flatnonzero(row)
        return {"type": 0, "size": len(row), "indices": indices, "values": row[indices]}

    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    kind = pa.struct({**fields, "values": pa.list_(pa.float64())})
    return pa.table({"v": pa.array([make_vector(*pair) for pair in enumerate(matrix)], kind)})


MULTI_ARRAY_WRITERS = {
    "x.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "x.safetensors": lambda path, arrays: save_file(arrays, path, {"made": "here"}),
    "x.h5": write_hdf5,
    "x.zarr": lambda path, arrays: zarr.save_group(path, **arrays),
    "x.PARQUET": lambda path, arrays: pq.write_table(make_table(arrays), path, row_group_size=5),
    "x.feather": lambda path, arrays: make_table(arrays).to_pandas().to_feather(path),
    "x.arrow": lambda path, arrays: write_stream(path, make_table(arrays)),
    "x.csv": lambda path, arrays: pd.DataFrame(make_table(arrays).to_pydict()).to_csv(path),
}
SINGLE_ARRAY_WRITERS = {
    "x.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "x.npz": lambda path: sparse.save_npz(path, sparse.csc_array(X)),
    "x.safetensors": lambda path: save_file({"x": X.astype(ml_dtypes.bfloat16)}, path),
    "x.fvecs": lambda path: np.insert(X.astype("<f4").view("<i4"), 0, 3, axis=1).tofile(path),
    "x.FBIN": lambda path: write_bin(path, "<u4", "<f4"),
    "x.f16bin": lambda path: write_bin(path, "<u4", "<f2"),
    "x.hbin": lambda path: write_bin(path, "<u4", "<f2"),
    "64-bit.fbin": lambda path: write_bin(path, "<u8", "<f4"),
    "x.hdf5": lambda path: write_hdf5(path, {"deep/x": X}),
    "x.zarr": lambda path: zarr.save_array(path, X),
    "x.parquet": lambda path: WIDE.to_parquet(path),
    "spark.parquet": lambda path: pq.write_table(make_spark_vectors(X), path),
    "x.arrow": lambda path: WIDE.to_feather(path),
}


def decode_labelings(loaded):
    return {name: decode_labels(labels) for name, labels in loaded.labelings}


@pytest.mark.parametrize("name", SINGLE_ARRAY_WRITERS)
def test_vector_file_with_label_file(name):
    SINGLE_ARRAY_WRITERS[name](name)
    np.save("kmeans.npy", Y)
    loaded = load_files(name, ["kmeans.npy"])
    assert_rows(loaded.rows, X)
    assert decode_labelings(loaded) == {"kmeans": mask_noise(Y)}
    assert (loaded.ids, loaded.notes) == (None, [])


@pytest.mark.parametrize("name", [name for name in SINGLE_ARRAY_WRITERS if name != "x.zarr"])
@pytest.mark.parametrize("fraction", [0, 0.9])
def test_truncated_file_error_names_the_file(name, fraction):
    SINGLE_ARRAY_WRITERS[name](name)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(ValueError, match=rf"^{name}: The file is truncated[^\n]*$"):
        load_files(name)


@pytest.mark.parametrize("name", MULTI_ARRAY_WRITERS)
def test_columns_are_chosen_by_name_in_any_case(name):
    keys = 2**62 + np.arange(12) * 3
    MULTI_ARRAY_WRITERS[name](name, {"small": X, "large": X * 2, "key": keys, "mine": Y})
    loaded = load_files(name, labels_columns=["MINE"], vector_column="Small", id_column="key")
    assert_rows(loaded.rows, X)
    assert decode_labelings(loaded) == {"mine": mask_noise(Y)}
    assert loaded.ids.tolist() == keys.tolist()
    with raises_in_command(r"any of .*'small'.*--vector-column"):
        load_files(name)
    with raises_in_command(r"no 'absent'.*--labels-column to one of .*'mine'"):
        load_files(name, labels_columns=["absent"])


@pytest.mark.parametrize("pattern", ["vectors", "vectors/part*.npy"])
def test_shards_are_read_in_natural_order(pattern):
    Path("vectors").mkdir()
    for number, part in [(1, np.s_[:4]), (2, np.s_[4:5]), (3, np.s_[:0]), (10, np.s_[5:])]:
        np.save(f"vectors/part{number}.npy", X[part].astype("f2" if number == 2 else "f4"))
        np.save(f"y{number}.npy", Y[part])
    loaded = load_files(pattern, ["y*.npy"])
    assert_rows(loaded.rows, X)
    assert not loaded.rows.in_memory
    assert decode_labels(loaded.labelings[0][1]) == mask_noise(Y)
    np.save("vectors/part11.npy", X[:, :2])
    with pytest.raises(ValueError, match=r"part11\.npy: This shard has 2 features"):
        load_files(pattern)


def test_spark_directory():
    directory = Path("x.parquet")
    directory.mkdir()
    for number, part in enumerate([np.s_[:0], np.s_[:7], np.s_[7:]]):
        WIDE.assign(prediction=Y)[part].to_parquet(directory / f"part-{number}.snappy.parquet")
        (directory / f".part-{number}.snappy.parquet.crc").write_text("crc")
    (directory / "_SUCCESS").touch()
    loaded = load_files(directory, labels_columns=["prediction"])
    assert_rows(loaded.rows, X)
    assert decode_labelings(loaded) == {"prediction": mask_noise(Y)}
    (directory / "day=1").mkdir()
    with pytest.raises(ValueError, match="partitioned"):
        load_files(directory)


def test_labelings_have_unique_names_and_files_come_first():
    WIDE.assign(truth=Y + 5).to_parquet("x.parquet")
    for number, directory in enumerate("pq"):
        Path(directory).mkdir()
        np.save(f"{directory}/y.npy", Y + number)
    pd.DataFrame({"k2": Y % 2, "k3": Y % 3, "k4": Y % 4}).to_csv("runs.csv")
    files = ["p/y.npy", "q/y.npy", "runs.csv"]
    result = decode_labelings(load_files("x.parquet", files, labels_columns=["truth", "k3", "k2"]))
    assert list(result) == [str(Path("p/y.npy")), str(Path("q/y.npy")), "k3", "k2", "truth"]
    assert [labels[0] for labels in result.values()] == [2, 3, 2, 0, 7]
    with raises_in_command(r"runs\.csv: .*'k2', 'k3', 'k4'.*--labels-column"):
        load_files("x.parquet", ["runs.csv"], labels_columns=["truth"])


@pytest.mark.parametrize("id_column", ["ID", None])
@pytest.mark.parametrize("ids", [IDS, 2**62 + np.arange(12)])
def test_labels_are_joined_by_id_or_rejected(id_column, ids):
    WIDE.assign(id=ids).to_parquet("x.parquet")
    labels = pd.DataFrame({"id": ids, "y": Y}).sample(frac=1, random_state=0)
    labels.to_csv("y.csv", index=False)
    loaded = load_files("x.parquet", ["y.csv"], id_column=id_column)
    assert decode_labelings(loaded) == {"y": mask_noise(Y)}
    assert "paired with the vectors by 'id'" in loaded.notes[-1]
    for invalid, message in [(labels.drop(3), "lacks .* row 3"), (labels.loc[[0] * 12], "twice")]:
        invalid.to_csv("y.csv", index=False)
        with pytest.raises(ValueError, match=message):
            load_files("x.parquet", ["y.csv"], id_column=id_column)


def test_label_file_supplies_ids_for_a_plain_array():
    np.save("x.npy", X)
    pd.DataFrame({"doc": IDS, "y": Y}).to_csv("y.csv", index=False)
    assert load_files("x.npy", ["y.csv"], id_column="doc").ids.tolist() == IDS


def test_saved_indexes_in_different_orders_are_rejected():
    WIDE.to_csv("x.csv")
    pd.Series(Y, name="y")[::-1].to_csv("y.csv")
    with pytest.raises(ValueError, match="index values in another order"):
        load_files("x.csv", ["y.csv"])
    assert decode_labelings(load_files("x.csv", ["y.csv"], id_column="1")) == {"y": mask_noise(Y)}


@pytest.mark.parametrize("sparse_rows", [[0], [3, 4, 11], range(12)])
@pytest.mark.parametrize("n_features", [3, 2000])
def test_spark_vectors_with_sparse_rows(sparse_rows, n_features):
    matrix = np.pad(np.maximum(X, 0), [(0, 0), (n_features - 3, 0)])
    matrix[4] = 0
    table = make_spark_vectors(matrix, sparse_rows)
    pq.write_table(table, "x.parquet", row_group_size=5)
    assert_rows(load_files("x.parquet").rows, matrix)
    assert_rows(open_rows(pq.ParquetFile("x.parquet")), matrix)
    assert_rows(convert_to_rows(pa.concat_tables([table[:2], table[2:]])), matrix)
    assert load_files("x.parquet").rows.sparse == (n_features == 2000 and len(sparse_rows) == 12)
    with pytest.raises(ValueError, match="length 2 in row 12"):
        convert_to_rows(pa.concat_tables([table, make_spark_vectors(X[:1, :2], [0])]))


@pytest.mark.parametrize("view", [pa.list_view, pa.large_list_view])
def test_list_views(view):
    write_stream("x.arrow", pa.table({"v": pa.array(X.tolist(), view(pa.float32()))}))
    assert_rows(load_files("x.arrow").rows, X)


@pytest.mark.parametrize("write", ["write_ipc", "write_ipc_stream", "write_parquet"])
@pytest.mark.parametrize("kind", ["String", "Categorical"])
def test_polars_string_labels_are_paired_by_id(write, kind):
    suffix = "parquet" if write == "write_parquet" else "arrow"
    words = [f"cluster {label}" for label in Y]
    labels = pl.DataFrame({"id": IDS, "y": pl.Series(words, dtype=getattr(pl, kind))})
    getattr(pl.DataFrame({"id": IDS, "v": X}), write)(f"x.{suffix}")
    getattr(labels.reverse(), write)(f"y.{suffix}")
    assert decode_labelings(load_files(f"x.{suffix}", [f"y.{suffix}"])) == {"y": words}


@pytest.mark.parametrize("name", ["x.npy", "x.parquet", "x.arrow", "x.hdf5"])
@pytest.mark.parametrize("suffix", ["", ".gzip", ".dat"])
def test_binary_format_is_detected_by_magic_number(name, suffix):
    SINGLE_ARRAY_WRITERS[name](name)
    assert_rows(load_files(Path(name).rename(f"renamed{suffix}")).rows, X)


def test_structured_array_with_vector_field():
    records = np.zeros(12, [("id", "U3"), ("v", "f4", 3), ("y", "i2")])
    records["id"], records["v"], records["y"] = IDS, X, Y
    np.save("x.npy", records)
    loaded = load_files("x.npy", labels_columns=["y"], id_column="id")
    assert_rows(loaded.rows, X)
    assert (decode_labelings(loaded), loaded.ids.tolist()) == ({"y": mask_noise(Y)}, IDS)


def test_torch_files(torch):
    vectors, labels = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    torch.save(vectors.bfloat16(), "x.pt")
    torch.save(labels, "y.pth")
    torch.save({"step": 3, "data": (vectors, labels)}, "both.pt")
    for loaded in (load_files("x.pt", ["y.pth"]), load_files("both.pt", labels_columns=["data/2"])):
        assert_rows(loaded.rows, X)
        assert decode_labels(loaded.labelings[0][1]) == mask_noise(Y)
    torch.save({"x": X}, "objects.pt")
    with pytest.raises(ValueError, match=r"objects\.pt: .*pickled objects"):
        load_files("objects.pt")
    torch.save(vectors, "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"old\.pt: .*before PyTorch 1\.6"):
        load_files("old.pt")
    Path("x.pt").write_bytes(Path("x.pt").read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"x\.pt: .*damaged"):
        load_files("x.pt")


@pytest.mark.parametrize("version", ["2.6.0", "2.9.1+cu128"])
def test_torch_before_2_10_is_rejected(torch, monkeypatch, version):
    torch.save(torch.tensor(X), "x.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.raises(ImportError, match=r"x\.pt: .*torch 2\.10 or later"):
        load_files("x.pt")


@pytest.mark.filterwarnings("ignore")  # NumPy warns of some damaged headers before it fails
@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("x.npy", range(72)),
        ("x.npz", range(48)),
        ("x.FBIN", range(8)),
        ("x.safetensors", range(48)),
    ],
)
def test_flipped_header_bit_is_rejected_or_has_no_effect(name, header):
    SINGLE_ARRAY_WRITERS[name](name)
    content = Path(name).read_bytes()
    for offset, bit in itertools.product(header, range(8)):
        damaged = bytearray(content)
        damaged[offset] ^= 1 << bit
        if b"'>f8'" in damaged:  # a valid header, of big-endian data
            continue
        Path(name).write_bytes(damaged)
        try:
            outcome = to_dense(load_files(name).rows.read(0, 12)).tolist()
        except (ValueError, TypeError) as error:
            outcome = str(error).partition(": ")[0]
        assert outcome in (name, X.tolist())


def test_npy_with_appended_arrays_is_rejected():
    with Path("x.npy").open("wb") as file:
        np.save(file, X[:6])
        np.save(file, X[6:])
    with pytest.raises(ValueError, match=r"x\.npy: .*not one \.npy array"):
        load_files("x.npy")


def test_nothing_is_unpickled(monkeypatch):
    ragged = np.fromiter([[1], [1, 2]], object)
    np.save("x.npy", ragged)
    np.savez("x.npz", ragged)
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    for name in ("x.npy", "x.npz"):
        with pytest.raises(ValueError, match="pickled objects"):
            load_files(name)


def test_errors_name_the_file_and_the_cause(monkeypatch):
    np.save("x.npy", X)
    np.save("y.npy", Y)
    np.save("short.npy", Y[:5])
    WIDE.to_parquet("x.parquet")
    Path("empty").mkdir()
    for arguments, message in [
        (["absent.npy"], "absent.npy: There is no such file"),
        (["empty"], "empty: There are no live data files"),
        (["y.npy", ["x.npy"]], "x.npy: .*vectors file comes first"),
        (["x.npy", ["short.npy"]], r"short.npy: The file has 5 rows.*\(12, 3\)"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            load_files(*arguments)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"x.parquet: .*needs pyarrow.*pip install"):
        load_files("x.parquet")
