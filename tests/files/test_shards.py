"""Directories and globs: the live files, in an unambiguous order."""

import json
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpu_clustval as cv
from gpu_clustval._files import load_files, read_paths
from tests.inputs.checks import X, Y, assert_rows, decode_labels, mask_noise, raises_in_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TABLE = pd.DataFrame(X, columns=list("abc")).assign(id=np.arange(12) * 7)
UUIDS = [uuid.uuid5(uuid.NAMESPACE_OID, str(number)) for number in range(12)]
AMBIGUOUS_NAMES = {
    "unpadded": [f"part-{number}" for number in range(12)],
    "uuids": [f"{name.hex}-0" for name in UUIDS],
    "appended by Spark": [f"part-0000{n % 2}-{name}-c000" for n, name in enumerate(UUIDS[:4])],
    "words": ["train", "test"],
}


def write_shards(names, table=TABLE, suffix=".parquet", directory="x"):
    paths = [Path(directory, f"{name}{suffix}") for name in names]
    for path, rows in zip(paths, np.array_split(np.arange(len(table)), len(paths)), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        part = table.iloc[rows].reset_index(drop=True)
        (part.to_feather if suffix == ".arrow" else part.to_parquet)(path)
    return paths


def load_labels(*arguments, **options):
    return decode_labels(load_files(*arguments, **options).labelings[0][1])


@pytest.mark.parametrize("pattern", ["x", "x/*.parquet"])
@pytest.mark.parametrize("names", AMBIGUOUS_NAMES)
def test_pairing_by_position_needs_a_stated_order(names, pattern):
    paths = write_shards(AMBIGUOUS_NAMES[names])
    np.save("y.npy", Y)
    pd.Series(Y, name="y").to_csv("y.csv")
    for labels in ("y.npy", "y.csv"):
        with raises_in_command(r"shard order is ambiguous.*--shard-order"):
            load_files(pattern, [labels])
    as_pandas_reads = pd.read_parquet("x")[list("abc")].to_numpy()
    assert_rows(load_files(pattern, ["y.npy"], shard_order="text").rows, as_pandas_reads)
    with pytest.raises(ValueError, match="list of `Path`s"):
        read_paths(pattern)
    with pytest.warns(UserWarning, match="'id' is left out"):
        assert_rows(read_paths(paths)[0], X)


def test_natural_order_can_be_stated():
    write_shards(AMBIGUOUS_NAMES["unpadded"])
    np.save("y.npy", Y)
    assert_rows(load_files("x", ["y.npy"], shard_order="natural").rows, X)


@pytest.mark.parametrize(
    "names",
    [
        [f"part-{number:02}" for number in range(12)],
        [f"part-{number}" for number in range(10)],
        [f"part-0000{number}-{UUIDS[0]}-c000.snappy" for number in range(3)],
        [f"train-0000{n}-of-00003-{name.hex[:16]}" for n, name in enumerate(UUIDS[:3])],
        [UUIDS[0].hex],
    ],
)
def test_numbered_shards_need_no_shard_order(names):
    write_shards(names)
    np.save("y.npy", Y)
    assert_rows(load_files("x", ["y.npy"]).rows, X)


@pytest.mark.parametrize("names", AMBIGUOUS_NAMES)
def test_shard_order_is_not_needed_with_ids_or_label_columns(names):
    write_shards(AMBIGUOUS_NAMES[names], TABLE.assign(y=Y))
    TABLE.assign(y=Y)[["id", "y"]].to_csv("y.csv", index=False)
    expected = dict(zip(X @ [1, 100, 10_000], mask_noise(Y), strict=True))
    for loaded in (
        load_files("x", labels_columns=["y"]),
        load_files("x", ["y.csv"], exclude=["y"]),
    ):
        result = zip(
            loaded.rows.read(0, 12) @ [1, 100, 10_000],
            decode_labels(loaded.labelings[0][1]),
            strict=True,
        )
        assert dict(result) == expected


def test_label_shards_are_matched_by_key_and_size():
    labels = pd.DataFrame({"y": Y})
    write_shards(["x_train", "x_test"])
    write_shards(["y_train", "y_test"], labels, directory="y")
    assert load_labels("x", ["y"]) == mask_noise(np.roll(Y, 6))
    write_shards(AMBIGUOUS_NAMES["uuids"][:2], labels, directory="random")
    with pytest.raises(ValueError, match="ambiguous"):
        load_files("x", ["random"])
    labels[:5].to_parquet("y/y_train.parquet")
    labels[5:].to_parquet("y/y_test.parquet")
    with pytest.raises(ValueError, match="7 labels for 6 vectors"):
        load_files("x", ["y"])


@pytest.mark.parametrize("pattern", ["x", "x/*.arrow", "x/*", "**/*.arrow"])
def test_hugging_face_directory_follows_state_json(pattern):
    live = write_shards(["data-00000-of-00002", "data-00001-of-00002"], suffix=".arrow")
    write_shards(["data-00000-of-00001", "cache-0123456789abcdef"], TABLE * 2, ".arrow")
    state = {"_data_files": [{"filename": path.name} for path in live]}
    Path("x/state.json").write_text(json.dumps(state))
    Path("x/dataset_info.json").write_text("{}")
    assert_rows(load_files(pattern, needs_order=True).rows, X)
    np.save("x/mine.npy", X)
    assert_rows(load_files("x/*.npy").rows, X)
    live[1].unlink()
    with pytest.raises(ValueError, match=r"00001-of-00002\.arrow .*missing"):
        load_files(pattern)


@pytest.fixture
def deltalake():
    """Write a table at x, whose first version has been overwritten."""
    library = pytest.importorskip("deltalake")
    library.write_deltalake("x", TABLE * 2)
    library.write_deltalake("x", TABLE, mode="overwrite")
    return library


@pytest.mark.parametrize("pattern", ["x", "x/*.parquet", "x/**/*.parquet"])
def test_delta_table_is_read_at_its_latest_version(deltalake, pattern):
    write_shards(["uncommitted"], TABLE * 3)
    deltalake.DeltaTable("x").create_checkpoint()
    Path(f"x/_delta_log/{0:020}.json").unlink()
    assert_rows(load_files(pattern, needs_order=True).rows, X)
    deltalake.write_deltalake("x", TABLE.assign(id=TABLE["id"] + 1), mode="append")
    assert_rows(load_files(pattern).rows, np.r_[X, X])
    with pytest.raises(ValueError, match="Delta table's readers"):
        load_files(pattern, needs_order=True)


def test_list_with_a_removed_delta_file_is_rejected(deltalake):
    with pytest.raises(ValueError, match=r"not in the current version.*file_uris"):
        load_files(sorted(Path("x").glob("*.parquet")))
    assert_rows(load_files([*map(Path, deltalake.DeltaTable("x").file_uris())]).rows, X)


def make_add_action(path, data_file):
    TABLE.to_parquet(data_file)
    fields = {"partitionValues": {}, "modificationTime": 1, "dataChange": True}
    return {"add": {"path": path, "size": Path(data_file).stat().st_size, **fields}}


def make_protocol_action(feature):
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}


@pytest.mark.parametrize(
    "make_action",
    [
        lambda: make_add_action(str(Path("outside.parquet").resolve()), "outside.parquet"),
        lambda: make_add_action(Path("outside.parquet").resolve().as_uri(), "outside.parquet"),
        lambda: make_add_action("../outside.parquet", "outside.parquet"),
        lambda: make_add_action("_hidden.parquet", "x/_hidden.parquet"),
        lambda: make_protocol_action("futureFeature"),
        lambda: make_protocol_action("deletionVectors"),
    ],
)
def test_delta_table_is_rejected_if_its_files_are_not_its_rows(deltalake, make_action):
    Path(f"x/_delta_log/{2:020}.json").write_text(json.dumps(make_action()))
    with pytest.raises(ValueError, match=r"^x: .*Export it: .*DeltaTable\(path\)\.scan"):
        load_files("x")


def test_delta_table_names_its_extra(monkeypatch):
    write_shards(["part-0"])
    Path("x/_delta_log").mkdir()
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match="deltalake, of the 'delta' extra"):
        load_files("x")


@pytest.mark.parametrize(
    "marker_path", ["metadata/v1.metadata.json", ".hoodie/a", "_spark_metadata/0"]
)
def test_unsupported_table_formats_are_rejected(marker_path):
    write_shards(["data/part-0"])
    Path("x", marker_path).parent.mkdir()
    Path("x", marker_path).touch()
    with pytest.raises(ValueError, match="may hold stale rows"):
        load_files("x/data")


@pytest.mark.parametrize("pattern", ["_x", "_x/*", "_x/**", "_x/**/*.parquet"])
def test_hidden_and_non_data_files_are_skipped(pattern):
    write_shards(["part-0", "part-1"], directory="_x")
    write_shards(["_temporary/0/task_1/part-1"], directory="_x")
    Path("_x/plots").mkdir()
    for name in ("README.md", "notes.txt", "plots/a.png"):
        Path("_x", name).write_text("words")
    assert_rows(load_files(pattern, needs_order=True).rows, X)


@pytest.mark.parametrize("pattern", ["x", "x/*"])
def test_data_in_a_subdirectory_needs_a_glob(pattern):
    write_shards(["a", "more/b"])
    with pytest.raises(ValueError, match=r"subdirectory 'more' holds data too.*/\*\*/\*\.parquet"):
        load_files(pattern)
    assert_rows(load_files("x/**/*.parquet").rows, X)
    assert_rows(load_files("x/*.parquet").rows, X[:6])


def test_shard_of_another_format_is_not_skipped():
    write_shards(["part-0", "part-1"])
    Path("x/part-0.txt").write_text("about part 0")
    assert_rows(load_files("x").rows, X)
    TABLE.to_csv("x/part-2.csv")
    with pytest.raises(ValueError, match=r"part-2\.csv is numbered like the shards"):
        load_files("x")


def test_shard_with_no_suffix_is_not_skipped():
    write_shards(["part-0.parquet", "part-1"], suffix="")
    assert_rows(load_files("x").rows, X)
    Path("text").mkdir()
    np.savetxt("text/part-00000", X[:5])
    np.savetxt("text/part-00001", X[5:])
    assert_rows(load_files("text").rows, X)


def test_inconsistent_shards_are_rejected():
    paths = write_shards(["part-0", "part-1"])
    with pytest.raises(ValueError, match="listed twice"):
        cv.silhouette_score([*paths, paths[0]], Y)
    TABLE.drop(columns="c").to_parquet(paths[1])
    with pytest.raises(ValueError, match=r"part-1\.parquet: .*differ in 'c'"):
        cv.silhouette_score("x", Y)
    np.save("x/part-2.npy", X)
    with pytest.raises(ValueError, match=r"mix of '\.npy', '\.parquet'"):
        cv.silhouette_score("x", Y)


def test_directory_with_only_subdirectories_is_rejected():
    write_shards(["train/part-0", "test/part-0"])
    with pytest.raises(ValueError, match="in subdirectories such as 'test'"):
        cv.silhouette_score("x", Y)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_label_types_may_differ_between_shards(suffix):
    Path("x").mkdir()
    labels = [2**60 + 1, 2**60 + 2] * 3 + ["p", "q"] * 3
    for index, rows in enumerate([slice(6), slice(6, 12)]):
        table = TABLE[list("abc")][rows].assign(y=labels[rows])
        getattr(table, f"to_{suffix}")(f"x/part-{index}.{suffix}", index=False)
    assert load_labels("x", labels_columns=["y"]) == labels
