"""What NVRTC makes of the kernels, for each GPU that we support."""

import pytest

from gpu_clustval._backends.cuda.self_test import list_kernels
from gpu_clustval._backends.cuda.sources import MAIN_LOOP_KERNELS, Kernel
from tests.backends.cuda import nvrtc
from tests.emulation.fixtures import skip_outside_ci

MAX_SPILLED_BYTES = 32  # ptxas parks a few values between loops, in a handful of forms
MAX_T4_SPILLED_BYTES = 96
T4_SHARED_BYTES = 64 << 10

each_architecture = pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)


@pytest.fixture(autouse=True)
def _require_nvrtc():
    skip_outside_ci(nvrtc.find_nvrtc_error())


def find_inner_loops(name, architecture):
    skip_outside_ci(None if nvrtc.find_nvdisasm() else "reading machine code needs nvdisasm")
    return nvrtc.build_kernel(Kernel(name), architecture).find_inner_loops()


def is_compiled_for(kernel, architecture):
    """Only the main loop has code that depends on the architecture. sm_75 is the oldest target."""
    is_main_form = kernel.stored_dtype == kernel.arithmetic_dtype and "euclidean" in kernel.metric
    is_specific = architecture == "sm_75" or kernel.name in MAIN_LOOP_KERNELS
    return architecture == "sm_89" or (is_main_form and is_specific)


def count_opcodes(loop, prefix):
    return sum(opcode.startswith(prefix) for opcode in loop)


@pytest.mark.parametrize(
    ("kernel", "architecture"),
    [
        (kernel, name)
        for name in nvrtc.ARCHITECTURES
        for kernel in list_kernels(int(name[3:]))
        if is_compiled_for(kernel, name)
    ],
    ids=str,
)
def test_every_instantiation_compiles(kernel, architecture):
    """Run with -rP to read each form's report."""
    build = nvrtc.build_kernel(kernel, architecture)
    print(build.registers, "registers;", build.spilled_bytes, "bytes spilled")
    assert build.registers > 0
    assert 2 * build.shared_bytes <= T4_SHARED_BYTES
    if kernel.name in MAIN_LOOP_KERNELS and architecture == "sm_75":  # not in the main loop
        assert build.spilled_bytes <= MAX_T4_SPILLED_BYTES
    else:
        assert build.spilled_bytes <= (0 if kernel.metric == "euclidean" else MAX_SPILLED_BYTES)


@each_architecture
@pytest.mark.parametrize("name", ["tensor_sums", "tensor_nearest", "tensor_neighbors"])
def test_mma_loop_multiplies_while_the_next_stage_loads(name, architecture):
    (loop,) = [loop for loop in find_inner_loops(name, architecture) if count_opcodes(loop, "HMMA")]
    product, products, load, wait = (
        ("HMMA.1688.F32", 128, "LDG.E.128", "STS.128")
        if architecture == "sm_75"
        else ("HMMA.16816.F32", 64, "LDGSTS", "DEPBAR")
    )
    assert (
        count_opcodes(loop, product),
        count_opcodes(loop, load),
        count_opcodes(loop, "LDSM"),
    ) == (products, 6, 20)
    assert count_opcodes(loop, ("LDL", "STL")) == 0
    in_order = [opcode for opcode in loop if opcode.startswith((product, load, wait))]
    assert count_opcodes(in_order[:6], load) == 6
    assert count_opcodes(in_order[: 6 + products // 2], wait) == 0


@pytest.mark.parametrize("name", MAIN_LOOP_KERNELS)
def test_wgmma_loop_neither_spills_nor_serializes_its_products(name):
    build = nvrtc.build_kernel(Kernel(name, wgmma=True), "sm_90")
    assert build.registers > 0 and build.spilled_bytes == 0 and "serialized" not in build.log


@each_architecture
@pytest.mark.parametrize("name", ["direct_reduce", "distances"])
def test_direct_loop_is_over_85_percent_arithmetic(name, architecture):
    loop = max(find_inner_loops(name, architecture), key=lambda loop: count_opcodes(loop, "FFMA"))
    assert count_opcodes(loop, ("FADD", "FFMA")) == 256 > 0.85 * len(loop)
    assert [opcode[-4:] for opcode in loop if opcode.startswith("LD")] == [".128"] * 12


@each_architecture
@pytest.mark.parametrize(
    "name", ["label_sums", "centroid_distances", "pack_rows", "direct_reduce", "distances"]
)
def test_rows_are_loaded_16_bytes_at_a_time(name, architecture):
    assert (
        max(count_opcodes(loop, "LDG.E.128") for loop in find_inner_loops(name, architecture)) >= 2
    )
