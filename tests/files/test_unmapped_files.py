"""Files that cannot be memory-mapped under `ulimit -v` are read in blocks."""

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._files import load_files
from gpu_clustval._inputs.containers import disk_arrays
from tests.support import make_blobs

X, LABELS = make_blobs(90, 5, 3, dtype=np.float32)
WRITERS = {
    "rows.npy": lambda path: np.save(path, X),
    "columns.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big_endian.npy": lambda path: np.save(path, X.astype(">f8")),
    "x.fvecs": lambda path: np.insert(X.view("<i4"), 0, 5, axis=1).tofile(path),
    "x.fbin": lambda path: path.write_bytes(np.array(X.shape, "<u4").tobytes() + X.tobytes()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_block_reads_match_the_array(name, tmp_path, monkeypatch):
    WRITERS[name](tmp_path / name)
    np.save(tmp_path / "y.npy", LABELS)
    monkeypatch.setattr(disk_arrays, "get_free_address_space", lambda: 0)
    monkeypatch.setattr("numpy.memmap", None)
    loaded = load_files(str(tmp_path / name), [str(tmp_path / "y.npy")])
    np.testing.assert_array_equal(loaded.rows.read(7, 31), X[7:31])
    assert loaded.rows.read(0, 0).shape == (0, 5)
    assert cv.silhouette_score(loaded.rows, loaded.labelings[0][1]) == pytest.approx(
        cv.silhouette_score(X, LABELS)
    )


def test_structured_array(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.rec.fromarrays([*X.T, LABELS], names="a,b,c,d,e,y"))
    monkeypatch.setattr(disk_arrays, "get_free_address_space", lambda: 0)
    loaded = load_files(tmp_path / "x.npy", labels_columns=["y"])
    np.testing.assert_array_equal(loaded.rows.read(0, 90), X)
