"""The emulation detects races, divergent barriers and out-of-bounds reads."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.emulation import find_emulation_error
from tests.emulation.fixtures import skip_outside_ci

# In a subprocess, since an access to a guard page kills the process.
CHILD = """
import resource, sys
from gpu_clustval._backends.cuda import launcher as cuda_launcher
from gpu_clustval._backends.cuda import self_test
from gpu_clustval._backends.cuda.backend import CudaBackend
from tests.backends import cases
from tests.emulation import emulate_cupy

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
kernel, original, replacement = sys.argv[1:]
read = cuda_launcher.read_source
assert original in read(kernel), "the original text is not in the source"
modified = read(kernel).replace(original, replacement)
cuda_launcher.read_source = lambda name: modified if name == kernel else read(name)
self_test.run_self_test = lambda *_: None
with emulate_cupy(both_orders=True):
    rows, work = cases.make_normal_rows(150, 72), cases.make_query_list(150, [100])
    backend = CudaBackend(tensor_cores=kernel == "tensor_sums")
    cases.check_reduce_to_clusters(backend, rows, cases.make_sorted_rows(rows, [150]), work)
"""
RACE = "depends on the order of threads"


def run_modified_kernel(kernel, original, replacement):
    skip_outside_ci(find_emulation_error())
    command = [sys.executable, "-c", CHILD, kernel, original, replacement]
    return subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)


@pytest.mark.parametrize("kernel", ["direct_reduce", "tensor_sums"])
def test_the_unchanged_kernel_passes(kernel):
    child = run_modified_kernel(kernel, "", "")
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize(
    ("kernel", "original", "replacement", "message"),
    [
        ("direct_reduce", "__syncthreads();  // the stage is full", "", RACE),
        ("direct_reduce", "__syncthreads();  // the stage has been read", "", RACE),
        (
            "direct_reduce",
            "  if (threadIdx.x == 0)\n",
            "  if (threadIdx.x > 200) return;\n  if (threadIdx.x == 0)\n",
            "diverged",
        ),
        ("tensor_sums", "__syncthreads();  // the current stage", "//", RACE),
    ],
)
def test_missing_barrier_is_detected(kernel, original, replacement, message):
    child = run_modified_kernel(kernel, original, replacement)
    assert child.returncode == 1 and message in child.stderr, child.stderr


def test_out_of_bounds_read_is_detected():
    child = run_modified_kernel(
        "direct_reduce",
        "int(item.targets) - first_target,",
        "int(item.targets) - first_target + 1,",
    )
    assert child.returncode == -signal.SIGSEGV, child.stderr
