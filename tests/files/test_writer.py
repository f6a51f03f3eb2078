"""Every output is the old file or the new one, whatever stops the write."""

import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from gpu_clustval._files.writer import write_atomically
from tests.support import make_blobs

resource = pytest.importorskip("resource")

OUTPUTS = [
    "score x.npy y.npy --samples out.csv",
    "score x.npy y.npy --samples out.npy",
    "score x.npy y.npy --samples out.parquet",
    "score x.npy y.npy --html out.html",
    "select-k x.npy --k 2-3 --random-state 0 --labels-out out.tsv",
]
WRITE = """
import os, sys, pathlib
from gpu_clustval._files.writer import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as file:
    file.write(b"new\\n")
    file.flush()
    if sys.argv[2:]:
        os.kill(os.getpid(), 9)
print("after")
"""


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    return path


def write_bytes_atomically(path, content=b"new", **options):
    with write_atomically(path, **options) as file:
        file.write(content)


@contextmanager
def limit_file_size(n_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("line", OUTPUTS)
def test_file_size_limit_preserves_the_old_file(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, array in zip("xy", make_blobs(300, 3, 3), strict=True):
        np.save(name, array)
    out = tmp_path / line.split()[-1]
    assert main(line.split()) == 0
    size = out.stat().st_size
    out.write_bytes(b"old")
    for max_bytes in (size // 2, size - 1):
        with limit_file_size(max_bytes):
            code = main(line.split())
        assert (code, out.read_bytes()) == (1, b"old")
        assert f"{out.name} could not be written" in capsys.readouterr().err
    assert sorted(os.listdir()) == [out.name, "x.npy", "y.npy"]


def test_enospc_from_fsync_preserves_the_old_file(old_file, monkeypatch):
    def raise_enospc(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_enospc)
    with pytest.raises(OSError, match=r"out could not be written.*No space") as caught:
        cv.evaluate(*make_blobs()).to_html(old_file)
    assert caught.value.errno == errno.ENOSPC
    assert (old_file.read_bytes(), os.listdir(old_file.parent)) == (b"old", ["out"])


def test_keyboard_interrupt_preserves_the_old_file(old_file):
    with pytest.raises(KeyboardInterrupt), write_atomically(old_file) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (old_file.read_bytes(), os.listdir(old_file.parent)) == (b"old", ["out"])


def test_killed_writers_leave_one_temporary_file_until_a_later_write(old_file):
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", WRITE, old_file, "die"]).returncode == -9
        assert (old_file.read_bytes(), len(os.listdir(old_file.parent))) == (b"old", 2)
    (temporary_file,) = old_file.parent.glob(".*")
    write_bytes_atomically(old_file.with_name("other"))
    assert temporary_file.exists()
    os.utime(temporary_file, (0, 0))
    write_bytes_atomically(old_file.with_name("other"))
    assert sorted(os.listdir(old_file.parent)) == ["other", "out"]


def test_concurrent_writes_are_atomic(old_file):
    contents = [bytes([n]) * 50_000 for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda content: write_bytes_atomically(old_file, content), contents))
    assert old_file.read_bytes() in contents
    with write_atomically(old_file) as slow:
        write_bytes_atomically(old_file, b"quick")
        slow.write(b"slow")
    assert (old_file.read_bytes(), os.listdir(old_file.parent)) == (b"slow", ["out"])


def test_without_overwrite_the_first_writer_wins(tmp_path):
    path = tmp_path / "out"
    with pytest.raises(FileExistsError), write_atomically(path, overwrite=False):
        write_bytes_atomically(path, b"first", overwrite=False)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"first", ["out"])


def test_links_and_permissions_are_kept(old_file):
    link, fresh, plain = (old_file.with_name(name) for name in ("link", "n" * 255, "plain"))
    link.symlink_to(old_file.name)
    old_file.chmod(0o640)
    write_bytes_atomically(link)
    assert link.is_symlink() and old_file.read_bytes() == b"new"
    assert stat.S_IMODE(old_file.stat().st_mode) == 0o640
    write_bytes_atomically(fresh)
    plain.touch()
    assert fresh.stat().st_mode == plain.stat().st_mode


def test_unwritable_path_is_rejected(old_file, monkeypatch):
    for path in (old_file.parent, old_file.parent / "missing" / "out"):
        with pytest.raises(OSError, match="a directory that exists"):
            write_bytes_atomically(path)
    monkeypatch.setattr(
        os, "access", lambda path, mode: path != old_file
    )  # root may write anything
    with pytest.raises(PermissionError, match="read-only"):
        write_bytes_atomically(old_file)


def test_pipe_is_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(pipe.read_bytes)
        write_bytes_atomically(pipe)
    assert read.result() == b"new" and pipe.is_fifo()


def test_stdout_redirected_to_a_file_is_appended_to(old_file):
    with old_file.open("ab") as log:
        subprocess.run([sys.executable, "-c", WRITE, "/dev/stdout"], stdout=log, check=True)
    assert old_file.read_bytes() == b"oldnew\nafter\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a directory")
@pytest.mark.parametrize("overwrite", [True, False])
def test_file_is_synced_before_the_rename_and_the_directory_after(tmp_path, monkeypatch, overwrite):
    path, synced = tmp_path / "new.csv", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    with write_atomically(path, overwrite) as file:
        file.write(b"new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
