"""The files of kernels/: their source, their parameters and their compiler options."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpu_clustval._backends.arrays import BFLOAT16_BITS, get_arithmetic_dtype

C_TYPES: dict[str, np.dtype] = {
    "double": np.dtype(np.float64),
    "float": np.dtype(np.float32),
    "int": np.dtype(np.int32),
    "Offset": np.dtype(np.int64),
    "unsigned short": np.dtype(np.uint16),
}
_STORED_TYPES = {
    np.dtype(np.float64): "double",
    np.dtype(np.float32): "float",
    np.dtype(np.float16): "Float16",
    BFLOAT16_BITS: "BFloat16",
}
MIN_TENSOR_CAPABILITY, WGMMA_CAPABILITY = 75, 90
MAIN_LOOP_KERNELS = ("tensor_sums", "tensor_spectra", "tensor_nearest", "tensor_neighbors")
MMA_SHARED_BYTES, WGMMA_SHARED_BYTES = 57 << 10, 217 << 10
METRIC_STRUCTS = {
    "euclidean": "Euclidean",
    "sqeuclidean": "SquaredEuclidean",
    "manhattan": "Manhattan",
    "chebyshev": "Chebyshev",
    "minkowski": "Minkowski",
    "hamming": "Hamming",
    "jaccard": "Jaccard",
    "haversine": "Haversine",
    "squared_dot": "SquaredDot",
}

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds the kernels inside the package, and a checkout beside it.
KERNEL_DIRECTORY = (_PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent) / "kernels"

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_PARAMETER = re.compile(r"(?:const )?([\w ]+?)(\* __restrict__)? (\w+)")


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: np.dtype
    is_array: bool


@dataclass(frozen=True)
class Kernel:
    """One instantiation of the kernel in kernels/`name`.cu."""

    name: str
    stored_dtype: np.dtype = C_TYPES["float"]  # the dtype of the rows
    metric: str = "euclidean"
    wgmma: bool = False  # Hopper's form of the tensor cores' main loop

    def __str__(self) -> str:
        dtype = "bfloat16" if self.stored_dtype == BFLOAT16_BITS else str(self.stored_dtype)
        metric = f", {self.metric}" if self.metric != "euclidean" else ""
        return f"{self.name} ({dtype}{metric}{', wgmma' * self.wgmma})"

    @property
    def arithmetic_dtype(self) -> np.dtype:
        """The dtype of the arithmetic."""
        return get_arithmetic_dtype(self.stored_dtype)

    @property
    def options(self) -> tuple[str, ...]:
        if self.stored_dtype not in _STORED_TYPES:
            raise TypeError(f"{self.name} takes floating-point rows, not {self.stored_dtype}.")
        if self.metric not in METRIC_STRUCTS:
            raise ValueError(f'The {self.metric} metric has no GPU kernel: use backend="numpy".')
        return (
            "--std=c++17",
            f"-DREAL={_STORED_TYPES[self.arithmetic_dtype]}",
            f"-DSTORED={_STORED_TYPES[self.stored_dtype]}",
            f"-DMETRIC={METRIC_STRUCTS[self.metric]}",
            *(["-DWGMMA"] if self.wgmma else []),
        )

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory of a block."""
        if self.name not in MAIN_LOOP_KERNELS:
            return 0
        return WGMMA_SHARED_BYTES if self.wgmma else MMA_SHARED_BYTES


@functools.cache
def read_source(name: str) -> str:
    """Return a kernel's text with its headers inlined, since CuPy's cache hashes only that."""
    seen: set[str] = set()

    def expand_includes(file_name: str) -> str:
        if file_name in seen:
            return ""
        seen.add(file_name)
        text = (
            (KERNEL_DIRECTORY / file_name).read_text(encoding="utf-8").replace("#pragma once", "")
        )
        return _INCLUDE.sub(lambda match: expand_includes(match[1]), text)

    return expand_includes(f"{name}.cu")


@functools.cache
def read_parameters(kernel: Kernel) -> tuple[Parameter, ...]:
    """Return the parameters, parsed from the kernel's declaration."""
    code = re.sub(r"//.*", "", read_source(kernel.name))
    declarations = code.partition("__global__")[2].partition(f" {kernel.name}(")[2]
    dtypes = {**C_TYPES, "Real": kernel.arithmetic_dtype, "Stored": kernel.stored_dtype}
    parameters = []
    for declaration in declarations.partition(")")[0].split(","):
        match = _PARAMETER.fullmatch(" ".join(declaration.split()))
        if match is None or match[1] not in dtypes:
            raise TypeError(f"{kernel.name}.cu: cannot pass the parameter {declaration.strip()!r}.")
        parameters.append(Parameter(match[3], dtypes[match[1]], is_array=bool(match[2])))
    return tuple(parameters)
