"""BLAS's thread limit, and the memory that containers, schedulers and `ulimit` allow."""

import errno
import math
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import gpu_clustval as cv
from gpu_clustval._backends import host_memory
from gpu_clustval._backends.cpu import blas_limit
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._cli import main
from tests.support import make_blobs

MB = 10**6


@pytest.fixture(autouse=True)
def clear_blas_library_cache():
    blas_limit._find_libraries.cache_clear()


def get_blas_thread_counts():
    return {actual["num_threads"] for actual in threadpool_info() if actual["user_api"] == "blas"}


class OpenCall:
    """A job on a thread of its own, which stays in progress until it is ended."""

    def __init__(self):
        self.thread, self.stack, backend = ThreadPoolExecutor(1), ExitStack(), NumpyBackend()
        self.run_on_thread(lambda: self.stack.enter_context(backend.activate()))
        self.run_on_thread(lambda: list(backend.map(abs, range(4))))
        self.threads = self.run_on_thread(lambda: backend._workers._threads)

    def run_on_thread(self, function):
        return self.thread.submit(function).result()

    def end(self):
        self.run_on_thread(self.stack.close)


@pytest.mark.parametrize("first_out", [0, 1])
def test_overlapping_calls_respect_and_restore_the_blas_limit(first_out):
    with threadpool_limits(3, "blas"):
        calls = [OpenCall(), OpenCall()]
        assert [call.threads for call in calls] == [3, 3]
        calls[first_out].end()
        assert get_blas_thread_counts() == {1}
        calls[1 - first_out].end()
        assert get_blas_thread_counts() == {3}


def test_blas_limit_applies_after_a_call_on_a_live_thread():
    before, call = get_blas_thread_counts(), OpenCall()
    call.end()
    assert get_blas_thread_counts() == before
    with threadpool_limits(1, "blas"):
        assert get_blas_thread_counts() == {1}
        later = OpenCall()
        later.end()
        assert later.threads == 1
    assert get_blas_thread_counts() == before


def test_blas_limit_that_expires_during_a_call_is_not_restored():
    with threadpool_limits(4, "blas"):
        with threadpool_limits(2, "blas"):
            call = OpenCall()
        call.end()
        assert get_blas_thread_counts() == {4}


def test_dask_threads_restore_the_blas_limit():
    dask_array = pytest.importorskip("dask.array")
    X, labels = make_blobs(9000, 8, 3, spread=0.2)
    cv.silhouette_score(dask_array.from_array(X[:90], (30, -1)), labels[:90])  # loads the libraries
    before = get_blas_thread_counts()
    cv.silhouette_score(dask_array.from_array(X, (3000, -1)), labels)
    assert get_blas_thread_counts() == before
    with threadpool_limits(1, "blas"):
        assert get_blas_thread_counts() == {1}


class PerThreadBlas(threading.local):
    num_threads, filepath = 4, "libmkl_rt.so"

    def set_num_threads(self, count):
        self.num_threads = count


def test_thread_local_blas_limit_is_restored(monkeypatch):
    blas = PerThreadBlas()
    monkeypatch.setattr(blas_limit, "_find_libraries", lambda: blas_limit._Libraries([], [blas]))
    blas.set_num_threads(2)
    other, backend = OpenCall(), NumpyBackend()
    with backend.activate():
        assert set(backend.map(lambda _: blas.num_threads, range(8))) == {1}
        assert (backend._workers._threads, other.threads) == (2, 4)
    other.end()
    assert (blas.num_threads, other.run_on_thread(lambda: blas.num_threads)) == (2, 4)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Return a function that creates a tree of {directory: (limit, used, cache, dirty)}, in MB."""
    monkeypatch.setattr(host_memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=9e9))

    def create_tree(version, own, groups, root="/"):
        v1, mount = version == 1, tmp_path / "mount"
        kind = "cgroup cgroup rw,memory" if v1 else "cgroup2 cgroup2 rw,nsdelegate"
        (tmp_path / "cgroup").write_text(
            f"5:cpu,cpuacct:/other\n4:memory:{own}\n0::/\n" if v1 else f"0::{own}\n"
        )
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw shared:1 - ext4 /dev/root rw\n"
            f"36 20 0:32 {root} {mount} rw shared:9 - {kind}\n"
        )
        for name, (limit, used, cache, dirty) in groups.items():
            (directory := mount / name).mkdir(parents=True, exist_ok=True)
            limit = limit * MB if limit else 2**63 - 4096 if v1 else "max"
            (directory / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(f"{limit}\n")
            (directory / ("memory.usage_in_bytes" if v1 else "memory.current")).write_text(
                f"{used * MB}\n"
            )
            total, unwritten = ("total_", "total_dirty") if v1 else ("", "file_dirty")
            (directory / "memory.stat").write_text(
                f"{total}shmem {7 * MB}\n{total}active_file {cache * MB}\n"
                f"{total}inactive_file 0\n{unwritten} {dirty * MB}\n"
            )
        return mount

    return create_tree


UNLIMITED = (None, 100, 0, 0)
TREES = {
    "no limit": ("/a", {"": UNLIMITED, "a": UNLIMITED}, "/", 9000),
    "a container with active cache": ("/", {"": (2000, 1990, 1500, 100)}, "/", 1410),
    "its own group": ("/a/b", {"": UNLIMITED, "a/b": (500, 100, 0, 0)}, "/", 400),
    "a Slurm job above its step": (
        "/job/step/task",
        {"job": (800, 600, 0, 0), "job/step": (700, 100, 0, 0), "job/step/task": UNLIMITED},
        "/",
        200,
    ),
    "a container's own mount": ("/docker/f00", {"": (300, 100, 0, 0)}, "/docker/f00", 200),
    "a group outside the mount": ("/../other", {"": (300, 100, 0, 0)}, "/", 200),
    "over its limit": ("/", {"": (300, 310, 0, 0)}, "/", 0),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tree", TREES)
def test_smallest_cgroup_limit_applies(tree, version, cgroups):
    *layout, free = TREES[tree]
    cgroups(version, *layout)
    assert host_memory.get_free_host_memory() == free * MB


def test_memory_high_and_hierarchical_limits_apply(cgroups):
    mount = cgroups(2, "/", {"": UNLIMITED})
    (mount / "memory.high").write_text(f"{400 * MB}\n")
    assert host_memory.get_free_host_memory() == 300 * MB
    cgroups(1, "/", {"": UNLIMITED})
    (mount / "memory.stat").write_text(f"hierarchical_memory_limit {250 * MB}\n")
    assert host_memory.get_free_host_memory() == 150 * MB


def test_free_memory_without_cgroups(cgroups):
    assert host_memory.get_free_host_memory() == 9e9


def test_page_cache_counts_as_free_memory(cgroups):
    cgroups(2, "/", {"": (2000, 1995, 1500, 0)})
    labels = np.arange(700_000) % 2
    assert cv.silhouette_score(labels * 1.0, labels) == 1


UNDER_ULIMIT = """
import resource, numpy as np, psutil, gpu_clustval as cv

labels = np.arange(400_000) % 1000
X = np.empty((len(labels), 128), np.float32)
X.reshape(400, 1000, 128)[:] = np.random.default_rng(0).normal(size=(1000, 128))
limit = psutil.Process().memory_info().vms + 200_000_000  # less than a sorted copy of X
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(round(cv.silhouette_score(X, labels), 5))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_a_job_streams_within_ulimit():
    assert subprocess.check_output([sys.executable, "-c", UNDER_ULIMIT], timeout=200) == b"1.0\n"


@pytest.mark.parametrize(("free", "named"), [(10**9, True), (math.inf, False)])
def test_the_command_names_ulimit_when_a_file_cannot_be_mapped(free, named, monkeypatch, capsys):
    def fail(arguments):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(main.score, "run", fail)
    monkeypatch.setattr(main, "get_free_address_space", lambda: free)
    assert main.main(["score", "x.arrow"]) == 1
    assert ("ulimit" in capsys.readouterr().err) == named
