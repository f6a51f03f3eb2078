"""No kernel runs for a caller before it has agreed with the CPU."""

import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._backends.cuda import launcher as cuda_launcher
from gpu_clustval._backends.cuda import probe as cuda_probe
from gpu_clustval._backends.cuda import self_test
from gpu_clustval._backends.cuda import sources as cuda_sources
from gpu_clustval._backends.cuda.backend import CudaBackend, check_kernel
from gpu_clustval._backends.cuda.self_test import list_device_kernels
from gpu_clustval._backends.cuda.self_test_cases import SELF_TESTS
from gpu_clustval._backends.cuda.sources import Kernel
from gpu_clustval._cli.main import main
from tests.emulation.fixtures import skip_without_gpu
from tests.support import make_blobs

pytestmark = pytest.mark.usefixtures("self_tests")
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
X, LABELS = make_blobs(120, 6, 3, dtype=np.float32)

# A kernel, a fragment of its source, and an incorrect replacement.
BUGS = [
    (
        Kernel("segment_reduce"),
        "+ thread % column_count;",
        "+ thread % column_count * sizeof(Real) / 8;",
    ),
    (Kernel("segment_reduce", FLOAT64), "double result =", "float result ="),
    (Kernel("label_sums"), "square += weight[i] * norm", "square += norm"),
    (Kernel("centroid_distances"), "low + split.segment", "high + split.segment"),
    (Kernel("distances"), "feature + f < feature_count ?", "feature + f + 1 < feature_count ?"),
    (Kernel("distances", FLOAT64, "manhattan"), "+= fabs(x - y)", "+= float(fabs(x - y))"),
    (Kernel("direct_reduce"), "fmax(weight[j], distance)", "distance"),
    (Kernel("direct_reduce"), "weighted += weights[get_tile_row(i)] *", "weighted +="),
    (Kernel("direct_reduce"), "__syncthreads();  // the stage is full", ""),
    (Kernel("merge_items"), "other < stop", "other == index"),
    (
        Kernel("normalize_rows"),
        "sum_lanes(squared_norm, WARP_LANES)",
        "sum_lanes(squared_norm, 16)",
    ),
    (Kernel("pack_rows"), "(lane ^ packed_row % 8)", "lane"),
    (Kernel("tensor_sums"), "has_low ? 1 : NO_LOW_TERM", "NO_LOW_TERM"),
    (Kernel("tensor_sums"), "if (distance == 0) continue;", "continue;"),
    (Kernel("tensor_sums"), "if (near_masks[i]) rows.sums[i][1] = MAX_ADDEND;", ""),
    (Kernel("tensor_sums"), "row.root_weight);", "column.root_weight);"),
    (Kernel("tensor_sums"), "has_columns ? has_diagonal :", "has_columns ? 0 :"),
    (Kernel("tensor_spectra"), "= mean + sqrt(variance * (count - 1)) +", "= 0 *"),
    (Kernel("tensor_nearest"), "terms.squared_norm + offset -", "terms.squared_norm -"),
    (Kernel("measure_shortlist"), "SUBLISTS) + 2 * margin", "SUBLISTS) - 2 * margin"),
    (Kernel("tensor_neighbors"), "product_count, divide_up", "1, divide_up"),
    (Kernel("merge_neighbors"), "(list[other] < index)", "(list[other] > index)"),
    (
        Kernel("core_distances", FLOAT64, "sqeuclidean"),
        "total.sum / (size - 1)",
        "total.sum / size",
    ),
    (
        Kernel("prim", FLOAT64, "sqeuclidean"),
        "core_distances[row], core_distances[last_added]",
        "0.0, core_distances[row]",
    ),
    (
        Kernel("prim", FLOAT64, "sqeuclidean"),
        "{as_volatile(slice_lengths[other])",
        "{2 * slice_lengths[other]",
    ),
]


@pytest.fixture
def inject_bug(device, monkeypatch):
    def replace_source(name, original, replacement):
        read = cuda_launcher.read_source
        assert original in read(name), "the original text is not in the source"
        monkeypatch.setattr(
            cuda_launcher,
            "read_source",
            lambda requested: (
                read(requested).replace(original, replacement)
                if requested == name
                else read(requested)
            ),
        )

    return replace_source


@pytest.fixture
def faulty_label_sums(inject_bug, monkeypatch):
    """A GPU that "auto" chooses for any job, and whose label_sums kernel is wrong."""
    inject_bug("label_sums", "square += weight[i] * norm", "square += norm")
    monkeypatch.setattr("gpu_clustval._backends.select._GPU_START_COST", -np.inf)
    monkeypatch.setattr("gpu_clustval._backends.cuda.probe.is_nvidia_gpu_present", lambda: True)


@pytest.mark.parametrize("platform_name", ["emulated", "cuda"])
def test_every_instantiation_passes(request, platform_name):
    request.getfixturevalue("device") if platform_name == "emulated" else skip_without_gpu()
    assert {str(k): problem for k in list_device_kernels() if (problem := check_kernel(k))} == {}


def test_every_kernel_has_self_test_and_injected_bug():
    names = {path.stem for path in cuda_sources.KERNEL_DIRECTORY.glob("*.cu")}
    assert names == set(SELF_TESTS) == {kernel.name for kernel, _, _ in BUGS}


@pytest.mark.parametrize(("kernel", "original", "replacement"), BUGS, ids=str)
def test_self_test_detects_injected_bug(inject_bug, kernel, original, replacement):
    inject_bug(kernel.name, original, replacement)
    assert check_kernel(kernel) == "disagreed with the CPU in its self-test"


def test_kernel_without_self_test_cannot_be_launched(device, monkeypatch, tmp_path):
    directory = shutil.copytree(cuda_sources.KERNEL_DIRECTORY, tmp_path / "kernels")
    (directory / "untested.cu").write_text('extern "C" __global__ void untested(int count) {}')
    monkeypatch.setattr(cuda_sources, "KERNEL_DIRECTORY", directory)
    with pytest.raises(NotImplementedError, match="untested has no self-test"):
        CudaBackend()._launcher.launch(Kernel("untested"), 1, count=0)
    monkeypatch.setitem(SELF_TESTS, "untested", lambda _: [])
    with pytest.raises(cv.BackendUnavailableError, match="not launched by its self-test"):
        CudaBackend()._launcher.launch(Kernel("untested"), 1, count=0)
    assert device.launches == 0


def test_only_launched_kernels_are_tested_once(device, monkeypatch):
    tested, find_problem = [], self_test.run_self_test
    monkeypatch.setattr(
        self_test,
        "run_self_test",
        lambda kernel, factory: tested.append(kernel) or find_problem(kernel, factory),
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: cv.calinski_harabasz_score(X, LABELS, backend="cupy"), range(4)))
    assert len(tested) == len(set(tested))
    assert {kernel.name for kernel in tested} == {"label_sums", "segment_reduce"}


def test_memory_error_is_not_cached_as_failure(device):
    memory_bytes, device.memory_bytes = device.memory_bytes, 1024
    with pytest.raises(MemoryError):
        check_kernel(Kernel("label_sums"))
    device.memory_bytes = memory_bytes
    assert check_kernel(Kernel("label_sums")) is None


def check_drift(X, labels, **options):
    return cv.DriftMonitor(X, labels, **options).check(X + 1, sample_size=90, random_state=0)


CALLS = {
    "silhouette": cv.silhouette_score,
    "Davies-Bouldin": cv.davies_bouldin_score,
    "Calinski-Harabasz": cv.calinski_harabasz_score,
    "simplified": cv.simplified_silhouette_score,
    "inertia": lambda *a, **k: cv.inertia(*a, **k).score,
    "Dunn": cv.dunn_score,
    "DBCV": cv.dbcv_score,
    "estimate": lambda *a, **k: cv.estimate_silhouette(*a, random_state=0, **k).score,
    "evaluate": lambda X, y, **k: cv.evaluate(X, y, truth=y, **k).scores,
    "compare": lambda X, y, **k: cv.compare(X, {"only": y}, **k).to_dict() | {"backend": None},
    "select_k": lambda X, _, **k: cv.select_k(X, [2, 3, 4], random_state=0, **k).labels.tolist(),
    "drift": lambda *a, **k: check_drift(*a, **k).davies_bouldin,
}


@pytest.mark.parametrize("module_name", ["numpy", "cupy"])
@pytest.mark.parametrize("name", CALLS)
def test_auto_backend_falls_back_with_warning(faulty_label_sums, name, module_name):
    device_arrays = [sys.modules[module_name].asarray(array) for array in (X, LABELS)]
    with pytest.warns(cv.SlowPathWarning, match=r"runs on the CPU.*label_sums.*disagreed"):
        result = CALLS[name](*device_arrays)
    assert result == CALLS[name](X, LABELS, backend="numpy")


@pytest.mark.parametrize("name", CALLS)
def test_explicit_cupy_backend_raises(faulty_label_sums, name):
    with pytest.raises(cv.BackendUnavailableError, match=r"cannot run.*label_sums.*disagreed"):
        CALLS[name](X, LABELS, backend="cupy")


def test_fallback_sets_report_backend_and_warns_once(faulty_label_sums):
    with pytest.warns(cv.SlowPathWarning):
        assert cv.evaluate(X, LABELS).backend == "numpy"
    with warnings.catch_warnings(action="error"):
        assert cv.evaluate(X, LABELS).backend == "numpy"


def test_agreement_needs_no_kernel(faulty_label_sums, device):
    labels = sys.modules["cupy"].asarray(LABELS)
    assert cv.adjusted_rand_score(labels, labels, backend="cupy") == 1
    assert device.launches == 0


def compute_agreement(_, labels, **options):
    return cv.adjusted_mutual_info_score(labels[1:], labels[:-1], **options)


@pytest.mark.parametrize(
    "call", [compute_agreement, CALLS["evaluate"], CALLS["select_k"], CALLS["drift"]]
)
def test_device_input_falls_back_without_nvrtc(device, monkeypatch, call):
    cupy, halves = sys.modules["cupy"], X.astype(np.float16)
    device_arrays = cupy.asarray(halves), cupy.asarray(LABELS)
    monkeypatch.setattr(cuda_probe, "_find_library_error", lambda _: "CuPy cannot use NVRTC.")
    device.reset_counters()
    with pytest.warns(cv.SlowPathWarning, match="runs on the CPU. CuPy cannot use NVRTC"):
        assert call(*device_arrays) == call(halves, LABELS, backend="numpy")
    assert device.launches == 0 and device.array_calls <= (call is CALLS["drift"])  # X + 1
    with pytest.raises(cv.BackendUnavailableError, match="NVRTC"):
        call(*device_arrays, backend="cupy")


def test_dask_device_chunks_fall_back(faulty_label_sums):
    chunks = pytest.importorskip("dask.array").from_array(X, chunks=(50, -1))
    cupy = sys.modules["cupy"]
    on_device = chunks.map_blocks(cupy.asarray, meta=cupy.asarray(X[:0]))
    with pytest.warns(cv.SlowPathWarning, match="label_sums"):
        result = cv.davies_bouldin_score(on_device, LABELS)
    assert result == cv.davies_bouldin_score(chunks, LABELS, backend="numpy")


def test_nested_failure_restarts_outer_call(inject_bug):
    inject_bug("centroid_distances", "low + split.segment", "high + split.segment")
    options = {"scale": "standard", "random_state": 0}
    with pytest.warns(cv.SlowPathWarning, match="centroid_distances"):
        result = cv.select_k(sys.modules["cupy"].asarray(X), [2, 3, 4], **options)
    expected = cv.select_k(X, [2, 3, 4], backend="numpy", **options)
    tables = (selection.to_dict()["table"] for selection in (result, expected))
    np.testing.assert_equal(*([row | {"fit_seconds": 0} for row in table] for table in tables))


def test_warning_includes_compiler_error(inject_bug):
    inject_bug("centroid_distances", "constexpr int SPLIT_ROWS", "#error no such GPU\n")
    with pytest.warns(cv.SlowPathWarning, match="centroid_distances.*could not run.*no such GPU"):
        result = cv.davies_bouldin_score(sys.modules["cupy"].asarray(X), LABELS)
    assert result == cv.davies_bouldin_score(X, LABELS, backend="numpy")


def test_sticky_cuda_error_falls_back(faulty_label_sums, monkeypatch):
    """After an illegal address, every CUDA call of the process fails."""

    def fail(*_, **__):
        raise RuntimeError("cudaErrorIllegalAddress")

    def crash(*_, **__):
        monkeypatch.setattr("cupy.cuda.Device.mem_info", property(fail))
        fail()

    monkeypatch.setattr("tests.emulation.launch.RawKernel.__call__", crash)
    for reason in ("could not run", "restart Python"):
        with pytest.warns(cv.SlowPathWarning, match=reason):
            assert cv.evaluate(X, LABELS).backend == "numpy"


def test_doctor_names_the_kernel_that_failed(faulty_label_sums, capsys):
    assert main(["doctor", "--rows", "96"]) == 1
    printed = capsys.readouterr().out
    assert "The kernel label_sums (float32) disagreed" in printed and "runs on the CPU" in printed
