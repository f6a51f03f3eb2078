"""Compiling a kernel with g++ behind shim.h, once for each distinct source."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EMULATION_DIRECTORY = Path(__file__).parent
CACHE = EMULATION_DIRECTORY.parents[1] / ".pytest_cache" / "kernels"
FLAGS = (
    "-std=c++17",
    "-O2",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fsanitize=bounds,alignment,signed-integer-overflow",
    "-fsanitize-undefined-trap-on-error",
    "-U_FORTIFY_SOURCE",  # its longjmp refuses to change stacks
    "-fcf-protection=none",  # and so does a shadow stack
)


class CompileException(Exception):
    """Emulates `cupy.cuda.compiler.CompileException`."""


@functools.cache
def find_emulation_error():
    """Return why kernels cannot be emulated on this machine, or None."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "kernel emulation needs Linux on x86-64"
    if shutil.which("g++") is None:
        return "kernel emulation needs g++"
    if (
        not _get_compiler_version()[0].isdigit()
        or int(_get_compiler_version().partition(".")[0]) < 12
    ):
        return "kernel emulation needs g++ 12 or later, for _Float16"
    return None


@functools.cache
def _get_compiler_version():
    return subprocess.check_output(["g++", "-dumpfullversion"], text=True).strip()


def get_cached_file(contents, suffix, write):
    """Return the file that `write(path)` makes from `contents`, making it only once.

    The lock keeps parallel test processes from doing the same work, and the rename from reading
    half a file.
    """
    import fcntl

    CACHE.mkdir(parents=True, exist_ok=True)
    path = CACHE / (hashlib.sha256(repr(contents).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=CACHE) as directory:
                    write(Path(directory) / path.name)
                    os.replace(Path(directory) / path.name, path)
    return path


@functools.cache
def load_kernel(code, options, name, compute_capability):
    """Return the library that exports one kernel instantiation."""
    source = f'#include "shim.h"\n{code}\nEXPORT_KERNEL({name})\n'
    flags = [*FLAGS, *(option for option in options if option.startswith(("-D", "-I")))]
    if "__CUDA_ARCH__" in code:
        # The kernels tell apart only the GPUs before sm_80 and those from it on.
        flags.append(f"-D__CUDA_ARCH__={min(int(compute_capability), 80)}0")

    def compile_to(path):
        command = ["g++", *flags, f"-I{EMULATION_DIRECTORY}", "-xc++", "-", "-o", str(path)]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode != 0:
            raise CompileException(result.stderr)

    headers = [header.read_text() for header in sorted(EMULATION_DIRECTORY.glob("*.h"))]
    contents = (source, flags, headers, _get_compiler_version())
    return ctypes.CDLL(str(get_cached_file(contents, ".so", compile_to)))
