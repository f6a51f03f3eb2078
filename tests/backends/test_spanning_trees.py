"""Core distances and Prim's trees, against their definitions."""

import ctypes
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Distance
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.reductions import mst as cuda_mst
from gpu_clustval._backends.segments import compute_offsets
from tests.backends import reference
from tests.emulation.launch import RawKernel
from tests.support import make_blobs

EUCLIDEAN = Distance("euclidean")


def build_reference_tree(rows, distance):
    """Return one cluster's core distances, parents and edge lengths."""
    n, d = rows.shape
    squares = reference.compute_distances(rows, rows, distance) ** 2
    cores = np.zeros(n, squares.dtype)
    for i, row_squares in enumerate(squares):
        if row_squares.any():
            logs = np.sort(-d * np.log(row_squares[row_squares > 0]))
            cores[i] = np.exp((np.log(n - 1) - np.logaddexp.reduce(logs)) / d)
    # In float32, values that are equal but for their rounding are equal.
    reachability = np.maximum(squares, np.maximum.outer(cores, cores))
    ranks = reachability.astype(np.float32)
    parents, outside = np.zeros(n, int), np.arange(1, n)
    while len(outside):
        row = outside[ranks[outside, parents[outside]].argmin()]
        outside = outside[outside != row]
        parents[outside[ranks[outside, row] < ranks[outside, parents[outside]]]] = row
    return cores, parents, np.append(0, reachability[np.arange(n), parents][1:])


def compute_trees(backend, rows, offsets, distance=EUCLIDEAN):
    fractions = []
    order = np.random.default_rng(0).permutation(len(rows))
    shuffled, order = backend.asarray(rows[order.argsort()]), backend.asarray(order)
    result = backend.compute_minimum_spanning_trees(
        shuffled, order, offsets, distance, 1 << 24, fractions.append
    )
    assert sum(fractions) == pytest.approx(1, abs=0.01)
    return [to_host(array) for array in result]


def check_trees(backend, rows, sizes, distance=EUCLIDEAN):
    offsets = compute_offsets(np.array(sizes))
    cores, parents, lengths = compute_trees(backend, rows, offsets, distance)
    for start, size in zip(offsets, sizes, strict=False):
        members = slice(start, start + size)
        expected = build_reference_tree(rows[members], distance)
        np.testing.assert_allclose(cores[members], expected[0].astype(float), rtol=1e-10)
        np.testing.assert_array_equal(parents[members] - start, expected[1])
        np.testing.assert_allclose(lengths[members], expected[2].astype(float), rtol=1e-10)


def make_rows(n, d):
    return np.random.default_rng(n).normal(size=(n, d))


@pytest.mark.parametrize("n_features", [1, 2, 11, 40])
def test_clusters_of_different_sizes(backend, n_features):
    sizes = [3, 1, 70, 2, 130, 9]
    check_trees(backend, make_rows(sum(sizes), n_features), sizes)


@pytest.mark.parametrize(
    "distance",
    [Distance(kind) for kind in ("manhattan", "chebyshev", "hamming", "jaccard", "haversine")]
    + [Distance("minkowski", 3)],
    ids=lambda distance: distance.kind,
)
def test_other_metrics(backend, distance):
    rows = make_rows(45, 2) / 3 if distance.kind == "haversine" else np.rint(2 * make_rows(45, 9))
    check_trees(backend, rows, [30, 15], distance)


def test_ties_and_duplicates_in_a_cluster_of_several_slices(backend):
    rows = np.rint(3 * make_rows(320, 2))
    rows[-20:] = 1
    check_trees(backend, rows, [300, 20])


def test_state_is_carried_across_launches(backend, monkeypatch):
    monkeypatch.setattr(cuda_mst, "PROCESSOR_STEPS", 4e6)
    check_trees(backend, make_rows(240, 3), [20, 150, 70])


def test_concurrent_thread_blocks(device, monkeypatch, tmp_path):
    """Two copies of the kernel's library, on two threads, share the tasks of each launch."""
    run_serially = RawKernel._run

    def run_concurrently(self, grid, block, args, shared_mem, reverse):
        if self.name != "prim":
            return run_serially(self, grid, block, args, shared_mem, reverse)
        slots = np.zeros(len(args), np.uint64)
        for i, argument in enumerate(args):
            value = argument if np.isscalar(argument) else np.uint64(argument.data.ptr)
            slots[i:].view(value.dtype)[0] = value
        library_copy = tmp_path / "library_copy.so"
        if not library_copy.exists():
            shutil.copy(self._library._name, library_copy)
        libraries = [self._library, ctypes.CDLL(str(library_copy))]
        launch = (1, block[0], 0, int(reverse), ctypes.c_void_p(slots.ctypes.data))
        with ThreadPoolExecutor(2) as threads:
            assert not any(threads.map(lambda library: library.run_kernel(*launch), libraries))
        return []

    monkeypatch.setattr(RawKernel, "_run", run_concurrently)
    rows, offsets = np.rint(4 * make_rows(330, 2)), np.array([0, 290, 330])
    result, expected = (compute_trees(b, rows, offsets) for b in (CudaBackend(), NumpyBackend()))
    np.testing.assert_array_equal(result[1], expected[1])


def test_host_call_count_is_independent_of_row_count(device):
    counts = []
    for n in (520, 1040):
        X, labels = make_blobs(n, 2, 4, spread=30)
        device.reset_counters()
        cv.dbcv_score(X, labels, backend="cupy")
        counts.append(device.array_calls + device.launches)
    assert counts[1] < counts[0] + 40


def test_launch_duration_is_bounded(device, monkeypatch):
    """A T4 has 40 processors. A row of Prim's costs at least its 128 features, at 32 steps each."""
    device.processors, steps = 40, []
    monkeypatch.setattr(
        cuda_mst.Launcher,
        "launch",
        lambda _, kernel, blocks, **given: steps.append(
            (given["stop_step"] - given["first_step"]) * 40_000
            if kernel.name == "prim"
            else blocks * 128 * (min(given["stop_target"], 20_000) - given["first_target"])
        ),
    )
    backend = CudaBackend()
    rows = backend.xp.empty((40_000, 128))
    offsets = np.array([0, 20_000, 40_000])
    cuda_mst.build_spanning_trees(backend._launcher, rows, offsets, EUCLIDEAN, lambda share: None)
    assert max(steps) * 128 * 32 <= 40 * cuda_mst.PROCESSOR_STEPS
    assert len(steps) < 60
