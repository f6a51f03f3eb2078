"""Text files: encodings, compression and binary content."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_clustval._files import load_files
from tests.files.text.samples import CLEAN, TABLE, format_savetxt, get_labels, write_text
from tests.inputs.checks import X, assert_rows, raises_in_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["café", "cafè"]),
        ("cp1251", ["Москва", "Киев"]),
        ("cp1250", ["Łódź", "Plzeň"]),
        ("cp932", ["東京", "表示"]),
        ("cp866", ["Омск", "Омска"]),
        ("utf-16", ["€ 5", "Ærø"]),
        ("utf-32", ["€ 5", "Ærø"]),
    ],
)
@pytest.mark.parametrize("row_count", [0, 30_000])
def test_other_encodings_are_rejected_unless_stated(encoding, words, row_count):
    expected = ["plain"] * row_count + words
    text = "a,y\n" + "".join(f"{row}.5,{word}\n" for row, word in enumerate(expected))
    Path("x.csv").write_text(text, encoding)
    with raises_in_command(r"^x\.csv: .*--encoding"):
        load_files("x.csv", labels_columns=["y"])
    assert get_labels(load_files("x.csv", labels_columns=["y"], encoding=encoding)) == expected


@pytest.mark.parametrize("encoding", [None, "UTF8", "utf-8-sig"])
def test_byte_order_mark_is_not_part_of_the_first_cell(encoding):
    assert_rows(load_files(write_text("\ufeff" + format_savetxt(X)), encoding=encoding).rows, X)


@pytest.mark.parametrize(
    "damage",
    [
        "0.\0\0005,1,p\n0.5,1,p\n",
        "0.5,1,p\0\0q\n0.5,1,p\n",
        "0.5,1\0\0002,p\n0.5,1,p\n",
        "0.5,1" + "\0" * 99,
    ],
)
def test_nul_bytes_after_the_first_lines_are_rejected(damage):
    with pytest.raises(ValueError, match="NUL bytes"):
        load_files(
            write_text("a,y,id\n" + "0.5,1,p\n" * 50_000 + damage),
            labels_columns=["y"],
            id_column="id",
        )


@pytest.mark.parametrize(
    "name", ["x.csv.gz", "x.TSV.GZ", "x.bz2", "x.csv.xz", "x.zip", "x.data", "x"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_any_suffix_and_compression(name, encoding):
    TABLE.rename(columns={"a": "größe"}).to_csv(name, index=False, encoding=encoding)
    assert_rows(load_files(name, labels_columns=["y"], encoding=encoding).rows, X)


def test_zstandard_is_read_from_python_3_14():
    if sys.version_info < (3, 14):
        with pytest.raises(ImportError, match=r"\.zst needs Python 3\.14"):
            load_files(write_text("", "x.csv.zst"))
    else:
        Path("x.csv.zst").write_bytes(
            pytest.importorskip("compression.zstd").compress(CLEAN.encode())
        )
        assert_rows(load_files("x.csv.zst", labels_columns=["y"]).rows, X)


def test_zip_needs_one_file_besides_macos_metadata():
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.mkdir("data")
        for name in ("__MACOSX/data/._x.csv", "data/.DS_Store"):
            archive.writestr(name, b"\0\5")
        archive.writestr("data/x.csv", CLEAN)
    assert_rows(load_files("x.zip", labels_columns=["y"]).rows, X)
    with zipfile.ZipFile("x.zip", "a") as archive:
        archive.writestr("y.csv", CLEAN)
    with pytest.raises(ValueError, match=r"one file, and contains 'data/x\.csv', 'y\.csv'"):
        load_files("x.zip")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x.mtx.gz", "mmread"),
        ("x.XLS", "save it as .xlsx"),
        ("x.tar.gz", "extract it"),
        ("x.npy.gz", "Decompress it"),
    ],
)
def test_unsupported_format_names_the_export_method(name, message):
    with pytest.raises(ValueError, match=f"is not supported.*{message}"):
        load_files(write_text(CLEAN, name))


@pytest.mark.parametrize("name", ["x.csv.gz", "x.csv.bz2", "x.csv.xz"])
def test_truncated_compressed_file_is_rejected(name):
    pd.DataFrame(np.random.default_rng(0).random((8000, 3))).add_prefix("x").to_csv(
        name, index=False
    )
    Path(name).write_bytes(Path(name).read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name}: The file is truncated"):
        load_files(name)


def test_binary_file_is_rejected():
    Path("x.csv").write_bytes(X.tobytes())
    with pytest.raises(ValueError, match="it is binary"):
        load_files("x.csv")
