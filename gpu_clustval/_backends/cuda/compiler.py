"""Compiling a kernel for the current device, with a cache on disk."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any


def compile_module(source: str, options: tuple[str, ...], is_hopper_only: bool) -> Any:
    """Return a `cupy.RawModule`."""
    import cupy

    if is_hopper_only:
        return cupy.RawModule(path=str(_compile_for_hopper(source, options)))
    return cupy.RawModule(code=source, options=options)


def _compile_for_hopper(source: str, options: tuple[str, ...]) -> Path:
    """Return the path of a cubin for sm_90a. CuPy's own compiler call always targets sm_90."""
    from cupy.cuda import nvrtc

    options = (*options, "-ftz=true", "-arch=sm_90a")
    digest = hashlib.sha256(repr((source, options, nvrtc.getVersion())).encode()).hexdigest()
    directory = Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache")
    path = directory / f"gpu_clustval_{digest[:40]}.cubin"
    if not path.exists():
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, list(options))
            cubin = nvrtc.getCUBIN(program) + b"\0"  # the binding drops the last byte
        finally:
            nvrtc.destroyProgram(program)
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            temporary_file = Path(temporary_directory, path.name)
            temporary_file.write_bytes(cubin)
            temporary_file.replace(path)
    return path
