"""A strict emulation of CuPy that runs the project's CUDA kernels on the CPU.

It checks logic, not hardware: see docs/kernels.md for what it does not model.
"""

from tests.emulation.build import find_emulation_error
from tests.emulation.module import emulate_cupy

__all__ = ["emulate_cupy", "find_emulation_error"]
