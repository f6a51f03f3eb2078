"""Compiling the kernels for real GPUs with NVRTC, which needs no GPU."""

import functools
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from gpu_clustval._backends.cuda.sources import read_source
from tests.emulation.build import get_cached_file

ARCHITECTURES = ("sm_75", "sm_80", "sm_89", "sm_90")


@functools.cache
def find_nvrtc_error():
    try:
        _get_nvrtc_version()
    except Exception as error:
        return f"compiling the kernels needs cuda-bindings and NVRTC ({error!r})"
    return None


@functools.cache
def _get_nvrtc_version():
    from cuda.bindings import nvrtc

    return nvrtc.nvrtcVersion()[1:]


def _run_nvrtc(source, options):
    """Return the cubin, and the compiler's log."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return cubin, log.decode().rstrip("\0")


@dataclass(frozen=True)
class Build:
    cubin: Path
    log: str

    def _sum_matches(self, pattern):
        return sum(map(int, re.findall(pattern, self.log)))

    @property
    def registers(self):
        return self._sum_matches(r"Used (\d+) registers")

    @property
    def spilled_bytes(self):
        return self._sum_matches(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self):
        return self._sum_matches(r"(\d+) bytes stack frame")

    @property
    def shared_bytes(self):
        return self._sum_matches(r"(\d+) bytes smem")

    def find_inner_loops(self):
        """Return the instructions of each loop that holds no other."""
        command = [find_nvdisasm(), "-c", self.cubin]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
        opcodes, labels, loops = [], {}, []
        for line in listing.splitlines():
            if label := re.match(r"(\.L_\w+):", line):
                labels[label[1]] = len(opcodes)
            elif instruction := re.search(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)(.*);", line):
                opcodes.append(instruction[1])
                target = re.search(r"\.L_\w+", instruction[2])
                if instruction[1] == "BRA" and target[0] in labels:
                    loops.append((labels[target[0]], len(opcodes)))
        return [
            opcodes[start:stop]
            for start, stop in loops
            if not any(start <= other and end < stop for other, end in loops)
        ]


def build_kernel(kernel, architecture):
    source = read_source(kernel.name)
    # CuPy adds -ftz=true to whatever it is given.
    options = (
        *kernel.options,
        "-ftz=true",
        f"-arch={architecture}{'a' * kernel.wgmma}",
        "--ptxas-options=-v",
    )
    contents = (source, options, _get_nvrtc_version())
    compile_once = functools.cache(lambda: _run_nvrtc(source, options))
    cubin = get_cached_file(contents, ".cubin", lambda path: path.write_bytes(compile_once()[0]))
    log = get_cached_file(contents, ".log", lambda path: path.write_text(compile_once()[1]))
    return Build(cubin, log.read_text())


def find_nvdisasm():
    in_wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    return next(in_wheels, None) or shutil.which("nvdisasm")
