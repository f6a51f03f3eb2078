"""The stages of bench.gpu. Each runs in a process of its own, and prints its results as JSON."""

import argparse
import faulthandler
import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import gpu_clustval as cv
from bench.data import make_blobs
from bench.gpu import cases as gpu_cases
from bench.gpu import costs as gpu_costs
from bench.gpu import embeddings as gpu_embeddings
from gpu_clustval._backends.cuda import launcher as cuda_launcher
from gpu_clustval._backends.cuda import self_test
from gpu_clustval._backends.cuda.backend import CudaBackend, check_kernel
from gpu_clustval._backends.cuda.self_test import list_device_kernels
from gpu_clustval._backends.cuda.self_test_cases import SELF_TESTS
from gpu_clustval._backends.cuda.sources import WGMMA_CAPABILITY, Kernel

ROOT = Path(__file__).parents[2]
RESULT_PREFIX = "RESULT "
Results = Iterator[dict[str, Any]]

_TENSOR_TESTS = "tests/inputs/test_device_tensors.py"
_SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
_SLICED_KERNELS = ("direct_reduce", "tensor_sums", "tensor_nearest", "tensor_neighbors")
_SLICE_SCRATCH_BYTES = 4096  # forces the self-tests to slice their rows


@contextmanager
def select_device(rehearsal: bool) -> Iterator[None]:
    if not rehearsal:
        yield
        return
    from tests.emulation import emulate_cupy

    with (
        emulate_cupy(),
        patch("tests.emulation.fixtures.is_nvidia_gpu_present", return_value=True),
    ):
        yield


def build_stage_command(name: str, rehearsal: bool) -> list[str]:
    command = [sys.executable, "-m", "bench.gpu.stages", name]
    return [*command, "--rehearse"] if rehearsal else command


def _catch_errors(work: str, results: Results) -> Results:
    """Yield the results under one name. An error is recorded, and the stage continues."""
    try:
        yield from ({"work": work, **result} for result in results)
    except Exception as error:
        traceback.print_exc()
        yield {"work": work, "passed": False, "error": f"{type(error).__name__}: {error}"[:300]}


def _list_checked_kernels(rehearsal: bool) -> list[Kernel]:
    """Return the instantiations, the main ones first. A rehearsal takes only those."""
    main = self_test.list_main_kernels()
    return main if rehearsal else list(dict.fromkeys([*main, *list_device_kernels()]))


def _compile_timed(kernel: Kernel) -> float:
    """Fill CuPy's cache on disk. NVRTC releases the GIL, so threads can share this work."""
    start_time = time.perf_counter()
    with suppress(Exception):  # the check will meet the same error, and report it
        cuda_launcher._compile(kernel, 0)
    return time.perf_counter() - start_time


def _check_kernels(rehearsal: bool) -> Results:
    kernels = _list_checked_kernels(rehearsal)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for kernel, compile_seconds in zip(kernels, pool.map(_compile_timed, kernels), strict=True):
            error = check_kernel(kernel)
            result = {
                "work": str(kernel),
                "passed": error is None,
                "compile_seconds": compile_seconds,
            }
            yield result | ({"error": error} if error else {})
    # Timed apart, when nothing is left to compile.
    self_test._get_self_test_errors.cache_clear()
    for kernel in self_test.list_main_kernels():
        start_time = time.perf_counter()
        check_kernel(kernel)
        yield {"work": str(kernel), "check_seconds": time.perf_counter() - start_time}


def _time_cases(cases: Iterator[gpu_cases.Case], rehearsal: bool) -> Results:
    peers = gpu_cases.find_peers(rehearsal)
    for case in cases:
        work = f"an emulated miniature of: {case.name}" if rehearsal else case.name
        for result in _catch_errors(
            work, gpu_cases.measure_case(case, peers, 0 if rehearsal else 1)
        ):
            if rehearsal:
                result.pop("meets_h100_target", None)
            yield result


def run_quick_stage(rehearsal: bool) -> Results:
    """Check every kernel, and time the H100 targets on embeddings, in under three minutes."""
    yield from _check_kernels(rehearsal)
    yield from _time_embeddings(rehearsal)


def _time_embeddings(rehearsal: bool) -> Results:
    yield from _time_cases(gpu_embeddings.list_million_cases(rehearsal), rehearsal)
    work = "an emulated miniature of k-means" if rehearsal else "k-means, 1M x 384, k = 4,096"
    yield from _catch_errors(work, gpu_embeddings.measure_kmeans(rehearsal))
    yield from _time_cases(gpu_embeddings.list_neighbor_cases(rehearsal), rehearsal)
    yield from _time_cases(gpu_embeddings.list_large_cases(rehearsal), rehearsal)


def time_blobs(rehearsal: bool) -> Results:
    """Time the H100 targets on Gaussian blobs."""
    return _time_cases(gpu_cases.list_blob_cases(rehearsal), rehearsal)


def measure_costs(rehearsal: bool) -> Results:
    """Measure each constant of the cost model."""
    return _catch_errors("the cost model", gpu_costs.measure_constants(rehearsal))


class _Outcomes:
    """A pytest plugin that counts outcomes."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.failures.append(report.nodeid)
            print(report.longreprtext)  # now, since the stage may not live to pytest's summary
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1


def _run_tests(*arguments: str) -> Results:
    import pytest

    outcomes = _Outcomes()
    options = ["-v", "-rs", "--tb=short", "--continue-on-collection-errors"]
    options += ["--disable-plugin-autoload", "-p", "xdist"]  # others may import the real CuPy
    code = pytest.main([*options, *arguments], plugins=[outcomes])
    passed = code == 0 and outcomes.counts["passed"] > 0
    yield {
        "work": "pytest",
        "passed": passed,
        "tests": outcomes.counts,
        "failures": outcomes.failures,
    }


def run_tensor_tests(rehearsal: bool) -> Results:
    """Score real torch and JAX tensors on the device, on side streams too."""
    return _run_tests(_TENSOR_TESTS, "-m", "not cuda" if rehearsal else "cuda")


def run_sanitizer_workload(rehearsal: bool) -> Results:
    """Run the sanitizer's workload. CuPy's pool is off, since its large blocks hide overruns."""
    import cupy

    cupy.cuda.set_allocator(None)
    errors = [check_kernel(kernel) for kernel in self_test.list_main_kernels()]
    self_test._get_self_test_errors.cache_clear()
    with patch.object(self_test, "_SCRATCH_BYTES", _SLICE_SCRATCH_BYTES):
        errors += [check_kernel(Kernel(name)) for name in _SLICED_KERNELS]
    cv.evaluate(*make_blobs(300, 37, 5, xp=cupy), backend="cupy")
    print("The main kernels, their rejected sums and their slices have run.")
    errors += [check_kernel(kernel) for kernel in _list_checked_kernels(rehearsal)]
    if any(errors):
        raise SystemExit(f"A kernel {next(filter(None, errors))}.")
    return iter(())


def build_sanitizer_command(program: str, tool: str) -> list[str]:
    # CuPy checks each API call itself, and libraries probe the driver with calls that may fail.
    command = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    if tool in ("racecheck", "synccheck"):  # the memory tools must see CuPy's kernels too
        command += [word for name in SELF_TESTS for word in ("--kernel-name", f"kne={name}")]
    return command


def run_sanitizer(rehearsal: bool) -> Results:
    """Run every kernel under compute-sanitizer, with CuPy's pool off."""
    workload = build_stage_command("sanitized", rehearsal)
    if rehearsal:
        passed = subprocess.run(workload).returncode == 0
        yield {"work": "the workload, with no sanitizer", "passed": passed}
        return
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    program = shutil.which("compute-sanitizer", path=search_path)
    if program is None:
        yield {"work": "compute-sanitizer", "passed": False, "error": "it is not on the PATH"}
        return
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_compile_timed, list_device_kernels()))
    for tool in _SANITIZER_TOOLS:
        start_time = time.perf_counter()
        passed = (
            subprocess.run([*build_sanitizer_command(program, tool), *workload]).returncode == 0
        )
        yield {"work": tool, "passed": passed, "seconds": time.perf_counter() - start_time}


def run_cuda_tests(rehearsal: bool) -> Results:
    """Run every other test that needs a GPU."""
    if rehearsal:  # all are collected, and a few run on the emulated CuPy
        return _run_tests("-m", "cuda", "-k", "test_large_tables or test_odd_sizes")
    workers = min(os.cpu_count() or 1, 8)
    return _run_tests("-m", "cuda", "--ignore", _TENSOR_TESTS, "-n", str(workers))


def time_other_cases(rehearsal: bool) -> Results:
    """Time the other indices and workflows, and the peers."""
    return _time_cases(gpu_cases.list_other_cases(rehearsal), rehearsal)


def try_wgmma(rehearsal: bool) -> Results:
    """Check Hopper's wgmma main loop, which the package does not use yet, and time it."""
    import cupy

    if int(cupy.cuda.Device().compute_capability) != WGMMA_CAPABILITY:
        yield {"work": "wgmma", "passed": True, "skipped": "this is not a Hopper GPU"}
        return
    for kernel in self_test.list_wgmma_kernels():
        error = check_kernel(kernel)
        yield {"work": str(kernel), "passed": error is None, "error": error}
        if error:
            return
    with patch.dict(CudaBackend.__init__.__kwdefaults__, allow_wgmma=True):
        yield from _time_embeddings(rehearsal)


class Stage(NamedTuple):
    run: Callable[[bool], Results]
    seconds: int  # planned, for dividing the time limit among the stages


STAGES = {
    "quick": Stage(run_quick_stage, 170),
    "wgmma": Stage(try_wgmma, 100),
    "blobs": Stage(time_blobs, 60),
    "costs": Stage(measure_costs, 20),
    "tensors": Stage(run_tensor_tests, 40),
    "sanitizer": Stage(run_sanitizer, 110),
    "tests": Stage(run_cuda_tests, 110),
    "timings": Stage(time_other_cases, 100),
}


def main() -> None:
    runs = {name: stage.run for name, stage in STAGES.items()} | {
        "sanitized": run_sanitizer_workload
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=runs)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    faulthandler.enable()
    with select_device(arguments.rehearse):
        if arguments.rehearse:
            print("This is an emulation on the CPU. No GPU runs.")
        for result in runs[arguments.stage](arguments.rehearse):
            print(f"\n{RESULT_PREFIX}{json.dumps(result)}")


if __name__ == "__main__":
    main()
