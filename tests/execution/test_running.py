"""Choosing a backend, staying on the device, threads, progress and interruption."""

import subprocess
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import threadpoolctl

import gpu_clustval as cv
from gpu_clustval._backends import select
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.cuda import probe as cuda_probe
from gpu_clustval._execution import progress
from tests.solvers import compute_silhouette_by
from tests.support import assert_main_indices, make_blobs


@pytest.fixture
def broken_gpu(monkeypatch):
    monkeypatch.setattr(cuda_probe, "find_cuda_error", lambda: "The driver is too old: update it.")
    monkeypatch.setattr(select, "_GPU_START_COST", -1e30)
    select._warn_once.cache_clear()
    return lambda present: monkeypatch.setattr(cuda_probe, "is_nvidia_gpu_present", lambda: present)


def test_an_unusable_gpu_is_reported_once(broken_gpu):
    broken_gpu(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [cv.silhouette(*make_blobs()).backend for _ in range(2)] == ["numpy"] * 2
    assert [(w.category, "driver is too old" in str(w.message)) for w in caught] == [
        (cv.SlowPathWarning, True)
    ]


@pytest.mark.filterwarnings("error")
def test_missing_gpu_raises_only_if_requested(broken_gpu):
    broken_gpu(False)
    assert cv.silhouette(*make_blobs()).backend == "numpy"
    with pytest.raises(cv.BackendUnavailableError, match="driver is too old"):
        cv.silhouette(*make_blobs(), backend="cupy")


def test_auto_backend_uploads_only_large_jobs(device, monkeypatch):
    monkeypatch.setattr(cuda_probe, "is_nvidia_gpu_present", lambda: True)
    assert cv.silhouette(*make_blobs()).backend == "numpy"

    def select_name(n_values, cost):
        options = {"n_values": n_values, "work": n_values * cost, "max_threads": 2}
        return select.select_backend("auto", **options).name

    assert select_name(128e6, 20) == "numpy"  # starting CUDA would take longer
    assert select_name(128e6, 1e5) == "cupy"
    assert select_name(128e6, 20) == "cupy"
    assert select_name(1e6, 20) == "numpy"


def test_device_input_stays_on_the_device(device):
    import cupy

    X, labels = make_blobs(300, 200, 3, dtype=np.float32)
    on_device = cupy.asarray(X), cupy.asarray(labels)
    device.reset_counters()
    assert cv.silhouette(*on_device).backend == cv.davies_bouldin(*on_device).backend == "cupy"
    assert device.downloaded_bytes + device.uploaded_bytes < X.nbytes / 4
    assert_main_indices(on_device[0], X, labels, on_device[1])
    assert cv.adjusted_rand_score(on_device[1], labels) == 1
    assert cv.silhouette(*on_device, backend="numpy").backend == "numpy"
    assert cv.silhouette(*on_device, metric="canberra").backend == "numpy"
    with pytest.raises(ValueError, match="CPU only"):
        cv.silhouette(*on_device, metric="canberra", backend="cupy")


def test_a_report_uploads_the_rows_once(device):
    X, labels = make_blobs(300, 800, 3, dtype=np.float32)  # wide, beside the per-row tables
    cv.compare(X, {"a": labels, "b": labels % 2}, backend="cupy")
    assert X.nbytes <= device.uploaded_bytes < 1.3 * X.nbytes


@pytest.mark.parametrize("function", [cv.evaluate, partial(compute_silhouette_by, "covariances")])
def test_launches_and_synchronizations_do_not_grow_with_k(device, function):
    counts = []
    for k in (16, 160):
        device.reset_counters()
        function(*make_blobs(960, 8, k, dtype=np.float32), backend="cupy")
        counts.append(np.array([device.launches, device.array_calls, device.synchronizations]))
    assert np.all(counts[1] <= 1.5 * counts[0])


def test_concurrent_calls_agree_and_restore_the_blas_limit():
    X, labels = make_blobs(5000, 30, 9, spread=0.5, dtype=np.float32)
    expected = cv.silhouette_score(X, labels)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(lambda _: cv.silhouette_score(X, labels), range(8)))
        assert threadpoolctl.threadpool_info() == before
    assert actual == pytest.approx([expected] * 8, abs=1e-8)


def test_interrupt_cancels_queued_tasks_and_restores_the_blas_limit(monkeypatch):
    calls, cross = [], NumpyBackend.compute_cross_sums

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return cross(*arguments)

    monkeypatch.setattr(NumpyBackend, "compute_cross_sums", interrupted)
    before = threadpoolctl.threadpool_info()
    with pytest.raises(KeyboardInterrupt):
        cv.silhouette_score(*make_blobs(40_000, 20, 2, spread=0), n_jobs=2)
    assert len(calls) < 20
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize(
    ("requested", "terminal", "shown"),
    [(None, True, True), (None, False, False), (True, False, True), (False, True, False)],
)
def test_progress_bar_visibility(requested, terminal, shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    cv.silhouette_score(*make_blobs(5000, 4, 2, spread=0), progress=requested)
    captured = capsys.readouterr()
    assert ("silhouette:" in captured.err) == shown
    assert not captured.out


@pytest.mark.parametrize("name", ["scipy.sparse", "cupy", "pandas", "polars", "pyarrow", "torch"])
def test_partially_imported_library_is_ignored(name, monkeypatch):
    X, labels = make_blobs(100, 4, 2)
    expected = cv.evaluate(X, labels, backend="numpy").scores
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert cv.evaluate(X, labels, backend="numpy").scores == expected


def test_import_loads_no_large_libraries():
    heavy = ["cupy", "matplotlib", "scipy", "pandas", "pyarrow", "dask", "sklearn", "tqdm"]
    code = f"import sys, gpu_clustval._cli.main; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
