"""Rows from NumPy, CuPy, SciPy, torch and DLPack arrays, and from Python sequences."""

import sys
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import BFLOAT16_BITS, is_on_device
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.select import move_off_unusable_gpu
from gpu_clustval._errors import import_extra
from gpu_clustval._inputs.containers.disk_arrays import MappedRows, find_memory_map
from gpu_clustval._inputs.containers.vector_text import is_vector_text, parse_vectors
from gpu_clustval._inputs.error_formatting import format_row_location, format_value
from gpu_clustval._inputs.libraries import is_instance_of
from gpu_clustval._inputs.rows import ArrayRows, BFloat16Rows, ConvertedRows, Rows

_SUPPORTED_DTYPES = frozenset(np.dtype(code) for code in "bBhHiIlLqQefd")
_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged


def check_shape(shape: tuple[int, ...]) -> None:
    """Reject any shape other than that of a non-empty vector or matrix."""
    if len(shape) == 0:
        raise ValueError("X is a single value. Pass one row of features for each sample.")
    if len(shape) > 2:
        raise ValueError(
            f"X has shape {tuple(shape)}, but needs one row for each sample. "
            "Pool the extra axes, or flatten them with X.reshape(len(X), -1)."
        )
    if 0 in shape:
        axis_name = "rows" if shape[0] == 0 else "features"
        raise ValueError(f"X has no {axis_name}: its shape is {tuple(shape)}.")


def from_array(array: Any, feature_names: tuple[str, ...] | None = None) -> Rows:
    """Return the rows of a NumPy or CuPy array."""
    check_shape(array.shape)
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray:
            array = _remove_mask(array)
        if array.dtype.kind == "O":
            return from_array(stack_objects(array), feature_names)
        if array.dtype.names and array.ndim == 1:
            return from_columns([array[name] for name in array.dtype.names], array.dtype.names)
        if (memory_map := find_memory_map(array)) is not None:
            return convert_dtype(MappedRows(array, memory_map))
    return convert_dtype(ArrayRows(array, feature_names))


def from_columns(columns: Sequence[np.ndarray], names: Sequence[object]) -> Rows:
    """Return the rows of a table, given a vector or a matrix for each of its columns."""
    for name, column in zip(names, columns, strict=True):
        if column.dtype.kind not in "biuf":
            raise make_non_numeric_error(name, column.dtype)
        if column.ndim == 2 and len(columns) > 1:
            raise ValueError(
                f"Column {name!r} holds vectors, and X has other columns too. "
                "Pass that column alone, or name it as use_rep."
            )
    if len(columns) == 1 and columns[0].ndim == 2:
        return from_array(columns[0])
    check_shape((len(columns[0]) if columns else 0, len(columns)))
    matrix = np.stack(columns).T if len(columns) > 1 else columns[0][:, None]
    return from_array(matrix, tuple(map(str, names)))


def make_non_numeric_error(column: object, dtype: object) -> TypeError:
    return TypeError(f"Column {column!r} of X holds {dtype}, not numbers. Drop or convert it.")


def convert_dtype(rows: Rows) -> Rows:
    """Return rows whose blocks are native-endian integers or floats of at most 64 bits."""
    dtype = rows.dtype
    if dtype in _SUPPORTED_DTYPES:
        return rows
    if dtype.kind == "c":
        raise _make_complex_error(rows)
    if dtype.kind == "b":
        return ConvertedRows(rows, np.dtype(np.uint8), lambda block: block.view(np.uint8))
    if dtype.name == "bfloat16":
        return BFloat16Rows(ConvertedRows(rows, BFLOAT16_BITS, lambda block: block.view(np.uint16)))
    is_ml_dtype = dtype.type.__module__ == "ml_dtypes"
    if not is_ml_dtype and dtype.kind not in "iuf":
        content = "text" if dtype.kind in "USTO" else f"values of type {dtype}"
        raise TypeError(f"X holds {content}, not real numbers. Convert or embed it first.")
    target_dtype = np.dtype("f4" if is_ml_dtype else f"{dtype.kind}{min(dtype.itemsize, 8)}")

    def convert_block(block: Array) -> Array:
        with np.errstate(over="ignore"):  # the inf is reported later, with its row
            return block.astype(target_dtype)

    return ConvertedRows(rows, target_dtype, convert_block)


def from_sparse(matrix: Any, feature_names: tuple[str, ...] | None = None) -> Rows:
    """Return a SciPy sparse array as canonical CSR rows, without modifying `matrix`."""
    from scipy import sparse

    check_shape(matrix.shape)
    if matrix.ndim == 1:
        return from_array(matrix.toarray())
    if matrix.dtype.kind == "c":
        raise _make_complex_error(ArrayRows(sparse.csr_array(matrix)))
    # A new object over the same buffers, since `has_canonical_format` caches its result in place.
    sparse_format = matrix.format if matrix.format in ("csr", "csc") else "coo"
    matrix = getattr(sparse, f"{sparse_format}_array")(matrix)
    result = matrix.tocsr()
    if not result.has_canonical_format:
        result = result.copy()
        result.sum_duplicates()
    if result.nnz < matrix.nnz and matrix.dtype.kind in "iu":  # the sums may have overflowed
        entries = matrix.tocoo()
        result = sparse.csr_array((entries.data.astype(np.float64), entries.coords), matrix.shape)
    if result.dtype not in _SUPPORTED_DTYPES:
        result = result.astype(np.uint8 if result.dtype.kind == "b" else np.float64)
    return ArrayRows(result, feature_names)


def from_tensor(tensor: Any) -> Rows:
    """Return the rows of a torch, JAX, DLPack or CUDA-array-interface object."""
    bits = None
    if is_instance_of(tensor, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if tensor.layout != torch.strided:
            return _from_sparse_torch(tensor.detach())
        if tensor.dtype == torch.bfloat16:
            bits = convert_tensor(tensor.detach().resolve_neg().view(torch.int16)).view(np.uint16)
    elif _is_on_cuda(tensor) and str(getattr(tensor, "dtype", "")) == "bfloat16":
        bits = convert_tensor(tensor.view(np.uint16))  # avoids a dependency on ml_dtypes
    return from_array(convert_tensor(tensor)) if bits is None else BFloat16Rows(from_array(bits))


def convert_tensor(tensor: Any) -> Any:
    """Return `tensor` as a CuPy array if it is on a usable GPU, and else as a NumPy array."""
    if is_on_device(tensor):
        array = tensor
    elif is_instance_of(tensor, "torch", "Tensor"):
        array = _convert_torch_tensor(tensor)
    elif _is_on_cuda(tensor):
        # Unlike the CUDA array interface, DLPack always synchronizes the two libraries' streams.
        array = _import_cupy().from_dlpack(tensor)
    elif hasattr(tensor, "__cuda_array_interface__"):
        array = _import_cupy().asarray(tensor)
    elif hasattr(tensor, "__dlpack__") and not hasattr(tensor, "__array__"):
        array = np.from_dlpack(tensor)
    else:
        array = np.asarray(tensor)
    return move_off_unusable_gpu(array)


def stack_objects(values: Any, subject: str = "X") -> Any:
    """Return a list or an object array, of numbers or of vectors, as a numeric array.

    Vectors may be strings. If those are long and sparse, the result is canonical CSR. `subject`
    names `values` in error messages.
    """
    items = values.tolist() if isinstance(values, np.ndarray) else values
    if len(items) and isinstance(items[0], np.ma.MaskedArray):
        return _remove_mask(np.ma.stack(items))
    if len(items) and is_vector_text(items[0]):
        return parse_vectors(
            items, lambda row: f"{subject} has {format_value(items[row])} in row {row}"
        )
    try:
        array = np.array(items)
    except ValueError:
        array = None
    if array is None:
        if _get_length(items[0]) == 1 and _get_length(items[0][0]) > 0:  # one column of vectors
            items = [item[0] if _get_length(item) == 1 else item for item in items]
        check_lengths(np.array(list(map(_get_length, items))))
        raise ValueError(f"{subject} holds nested lists. Pass one flat vector for each sample.")
    if array.ndim == 3 and array.shape[1] == 1 and getattr(values, "ndim", 0) == 2:
        array = array[:, 0]  # one column of vectors
    if array.dtype.kind not in "OUS":
        return array
    check_shape(array.shape)
    cells = np.array(items, dtype=object).reshape(array.shape)
    is_invalid = ~np.vectorize(lambda cell: isinstance(cell, Real | Decimal | np.bool_))(cells)
    if is_invalid.any():
        raise TypeError(
            f"{subject} holds {format_value(cells[is_invalid][0])}, which is not a number, in "
            f"{format_row_location(is_invalid)}. Convert the values, or drop those rows."
        )
    return cells.astype(np.float64)


def check_lengths(lengths: np.ndarray, n_features: int | None = None, first_row: int = 0) -> int:
    """Return the common length of a column of vectors. A missing vector has length -1."""
    if (is_missing := lengths < 0).any():
        raise ValueError(
            f"X has no vector in {format_row_location(is_missing, first_row)}. Drop those rows."
        )
    if n_features is None:
        n_features = int(np.median(lengths if len(lengths) % 2 else lengths[:-1]))
    if (is_ragged := lengths != n_features).any():
        raise ValueError(
            f"X has a vector of length {lengths[is_ragged][0]} in "
            f"{format_row_location(is_ragged, first_row)}. Every vector needs length {n_features}."
        )
    return n_features


def _get_length(item: Any) -> int:
    return len(item) if hasattr(item, "__len__") and not isinstance(item, str) else -1


def _remove_mask(array: np.ndarray) -> np.ndarray:
    if hasattr(array, "mask") and np.ma.is_masked(array):
        raise ValueError(
            f"X has masked values in {format_row_location(np.ma.getmaskarray(array))}. "
            "Fill them, or drop those rows."
        )
    return np.asarray(array)


def _make_complex_error(rows: Rows) -> ValueError:
    problem = f"has type {rows.dtype}"
    if rows.in_memory and not rows.on_device:
        is_complex = np.asarray((rows.read_all().imag != 0).sum(axis=1)) > 0
        if is_complex.any():
            problem = f"has complex values in {format_row_location(is_complex)}"
    return ValueError(
        f"X {problem}. Pass X.real, or the real and imaginary parts as separate features."
    )


def _is_on_cuda(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in _DLPACK_CUDA


def _import_cupy() -> Any:
    return import_extra("cupy", "cuda12", "Input on a GPU")


def _convert_torch_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_floating_point() and (tensor.dtype == torch.bfloat16 or tensor.itemsize == 1):
        tensor = tensor.float()
    if not tensor.is_cuda:
        return tensor.cpu().numpy()
    # In the DLPack exchange, each library uses a stream of its own current device.
    with torch.cuda.device(tensor.device), _import_cupy().cuda.Device(tensor.device.index):
        return _import_cupy().from_dlpack(tensor)


def _from_sparse_torch(tensor: Any) -> Rows:
    from scipy import sparse

    check_shape(tensor.shape)
    entries = tensor.cpu().to_sparse_coo()
    if entries.dense_dim():
        raise TypeError("X is a hybrid sparse tensor, whose rows are dense. Pass X.to_dense().")
    # The public accessors need `coalesce`, which lets sums of small integers overflow.
    values, indices = _convert_torch_tensor(entries._values()), entries._indices().numpy()
    if values.dtype == np.float16:  # SciPy has no sparse float16
        values = values.astype(np.float32)
    return from_sparse(sparse.coo_array((values, tuple(indices)), shape=tuple(tensor.shape)))
