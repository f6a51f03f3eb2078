"""Files of arrays: .npy, .npz, safetensors, PyTorch, the vector-search formats, HDF5 and Zarr."""

import itertools
import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from gpu_clustval._errors import import_extra
from gpu_clustval._files import limits
from gpu_clustval._files.formats.anndata_files import (
    import_hdf5_extra,
    is_anndata_group,
    open_anndata,
)
from gpu_clustval._files.source import (
    UNNAMED_COLUMN,
    Kind,
    ReadResult,
    RejectedFileError,
    Source,
    make_corruption_error,
    make_option_error,
    report_corruption,
)
from gpu_clustval._inputs.containers.arrays import convert_tensor, from_array, from_columns
from gpu_clustval._inputs.containers.disk_arrays import FileArray, check_stored_rows
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.libraries import is_instance_of
from gpu_clustval._inputs.rows import BFloat16Rows

# Each vector is preceded by its length, as an int32.
VECS_TYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
# The numbers of rows and of columns come first, then the matrix.
BIN_TYPES = {
    ".fbin": "<f4",
    ".f16bin": "<f2",
    ".hbin": "<f2",
    ".ibin": "<i4",
    ".u8bin": "u1",
    ".i8bin": "i1",
}
_SAFETENSORS_TYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class _LazyArray:
    shape: tuple[int, ...]
    open: Callable[[], Any]
    dtype: np.dtype | None = None  # None if the format has its own types
    is_bfloat16: bool = False

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize if self.dtype else 1)

    @property
    def kind(self) -> Kind:
        if math.prod(self.shape[1:]) != 1:
            return Kind.VECTOR
        code = "O" if self.dtype is None else self.dtype.kind
        return Kind.INTEGER if code in "iu" else Kind.REAL if code in "bf" else Kind.OTHER


class ArraySource(Source):
    """Named arrays, each of which is read on demand. A structured array is a table."""

    def __init__(self, arrays: dict[str, _LazyArray]) -> None:
        self.is_table = False
        self._arrays: dict[str, _LazyArray] = {}
        for name, array in arrays.items():
            if array.shape and array.dtype is not None and array.dtype.names:
                self.is_table = True
                prefix = f"{name}/" if len(arrays) > 1 else ""
                self._arrays.update(_split_fields(array, array.dtype, prefix))
            elif array.shape:
                self._arrays[name] = array
        if not self._arrays:
            raise ValueError("The file holds no array.")
        self.kinds = {name: array.kind for name, array in self._arrays.items()}

    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str]
    ) -> ReadResult:
        columns = {name: self._read_column(name) for name in (*labels, *ids)}
        if not features or self._arrays[features[0]].shape[0] == 0:
            return None, columns
        lazy_array = self._arrays[features[0]]
        if self.is_table and (len(features) > 1 or lazy_array.kind is not Kind.VECTOR):
            if len({self._arrays[name].shape[0] for name in features}) > 1:
                problem = "The arrays differ in length. List the features in"
                raise make_option_error(problem, "use_rep.", "--vector-column.")
            return from_columns([self._read_column(name) for name in features], features), columns
        rows = convert_to_rows(lazy_array.open())
        return BFloat16Rows(rows) if lazy_array.is_bfloat16 else rows, columns

    def _read_column(self, name: str) -> np.ndarray:
        lazy_array = self._arrays[name]
        limits.check_loaded_size(lazy_array.n_bytes)
        array = lazy_array.open()
        if lazy_array.is_bfloat16:
            array = BFloat16Rows(from_array(array)).read_all()
        elif is_instance_of(array, "torch", "Tensor"):
            array = convert_tensor(array)
        elif hasattr(array, "asstr") and array.dtype.kind in "OS":
            array = array.asstr("utf-8")
        with report_corruption("valid"):
            values = np.array(array[:])
        return values if lazy_array.kind is Kind.VECTOR else values.reshape(-1)


def _split_fields(
    array: _LazyArray, dtype: np.dtype, prefix: str
) -> Iterator[tuple[str, _LazyArray]]:
    cache: list[np.ndarray] = []

    def read(name: str) -> np.ndarray:
        if not (cache or isinstance(lazy_array := array.open(), np.memmap)):
            limits.check_loaded_size(array.n_bytes)
        records = cache[0] if cache else lazy_array[:]
        if not isinstance(records, np.memmap):  # a cached map would keep its file open
            cache[:] = [records]
        return records[name]

    for name in dtype.names or ():
        field = dtype[name]
        yield (
            prefix + name,
            _LazyArray((*array.shape, *field.shape), partial(read, name), field.base),
        )


def open_npy(path: Path) -> Source:
    """Open a .npy file, which is memory-mapped."""
    with path.open("rb") as file:
        shape, fortran_order, dtype = _read_npy_header(file, path.stat().st_size)
        offset = file.tell()
    _reject_object_dtype(dtype)
    return _make_array_source(FileArray(path, dtype, shape, offset, fortran_order))


def open_npz(path: Path) -> Source:
    """Open an archive of NumPy arrays, or the one that `scipy.sparse.save_npz` writes."""

    def read(name: str, dtype: np.dtype) -> np.ndarray:
        _reject_object_dtype(dtype)
        limits.check_loaded_size(arrays[name].n_bytes)
        with report_corruption(".npz"), np.load(path) as archive:
            return archive[name]

    arrays: dict[str, _LazyArray] = {}
    with report_corruption(".npz"), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:  # opening checks the name against its second copy
                if (name := member.filename.removesuffix(".npy")) != member.filename:
                    shape, _, dtype = _read_npy_header(file, member.file_size)
                    arrays[name] = _LazyArray(shape, partial(read, name, dtype), dtype)
    if {"format", "shape", "data"} <= arrays.keys():
        from scipy import sparse

        limits.check_loaded_size(sum(array.n_bytes for array in arrays.values()))
        with report_corruption(".npz"):
            matrix = sparse.load_npz(path)
        arrays = {UNNAMED_COLUMN: _LazyArray(matrix.shape, lambda: matrix)}
    return ArraySource(arrays)


def open_safetensors(path: Path) -> Source:
    """Open a safetensors file. Its library validates it, and the tensors are memory-mapped."""
    safetensors = import_extra("safetensors", "files", "Reading safetensors")
    with (
        report_corruption("safetensors"),
        safetensors.safe_open(path, "numpy"),
        path.open("rb") as file,
    ):
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)

    def read(entry: dict[str, Any]) -> np.ndarray:
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise TypeError(f"The tensor has type {entry['dtype']}. Save it as float16 or wider.")
        offset = data_start + entry["data_offsets"][0]
        return np.memmap(path, _SAFETENSORS_TYPES[entry["dtype"]], "r", offset, (*entry["shape"],))

    arrays = {
        name: _LazyArray((*entry["shape"],), partial(read, entry), None, entry["dtype"] == "BF16")
        for name, entry in header.items()
    }
    return ArraySource(arrays)


def open_torch(path: Path) -> Source:
    """Open what `torch.save` wrote: a tensor, or tensors in dicts, lists and tuples."""
    try:
        import torch
    except ImportError as error:
        raise ImportError("Reading a .pt file needs torch: run pip install torch.") from error
    if torch.__version__ < "2.10":  # TorchVersion compares as a version
        raise ImportError(
            f"Reading a .pt file needs torch 2.10 or later: in {torch.__version__}, loading one "
            "can execute code. Upgrade torch, or save the tensors as .safetensors or .npy."
        )
    if not zipfile.is_zipfile(path):  # recent releases of torch cannot load any other form safely
        raise ValueError(
            "The file is damaged, or in the format from before PyTorch 1.6. If you trust it, load "
            "it with torch and save it again with torch.save's defaults."
        )
    with report_corruption("a PyTorch file"):
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            content = None  # torch's message advises turning the check off
    if content is None:
        raise ValueError(
            "The file is damaged, or holds pickled objects, which can execute code and are never "
            "loaded. Save tensors alone: torch.as_tensor(array) makes one."
        )

    def list_children(node: Any) -> Iterable[tuple[Any, Any]]:
        if not isinstance(node, dict | list | tuple):
            return ()
        pairs = node.items() if isinstance(node, dict) else enumerate(node, 1)
        return (pair for pair in pairs if isinstance(pair[1], dict | list | tuple | torch.Tensor))

    tensors = [pair for pair in _walk_tree(content, list_children) if torch.is_tensor(pair[1])]
    return ArraySource({name: _LazyArray((*node.shape,), node.detach) for name, node in tensors})


def open_vecs(path: Path) -> Source:
    """Open a .fvecs, .ivecs or .bvecs file."""
    suffix = path.suffix.lower()
    n_features, size = int.from_bytes(_read_prefix(path, 4), "little"), path.stat().st_size
    dtype = np.dtype(VECS_TYPES[suffix])
    record_bytes = 4 + n_features * dtype.itemsize
    if n_features == 0 or size % record_bytes:
        raise make_corruption_error(suffix, f"{size:,} bytes is not a multiple of {record_bytes:,}")
    n_rows = size // record_bytes
    # Checking every length would read the whole file, and an incorrect one shifts all that follow.
    for offset in np.linspace(0, n_rows - 1, 8, dtype=int) * record_bytes:
        if np.fromfile(path, "<i4", 1, offset=offset)[0] != n_features:
            raise make_corruption_error(suffix, f"not every vector has length {n_features}")
    return _make_array_source(FileArray(path, dtype, (n_rows, n_features), 0, row_prefix=4))


def open_bin(path: Path) -> Source:
    """Open a file of `BIN_TYPES`. As in cuVS, its size shows if the header is 32- or 64-bit."""
    suffix = path.suffix.lower()
    dtype, size = np.dtype(BIN_TYPES[suffix]), path.stat().st_size
    for header_bytes in (8, 16):
        header = np.frombuffer(_read_prefix(path, header_bytes), f"<u{header_bytes // 2}")
        shape = tuple(header.tolist())
        if header_bytes + math.prod(shape) * dtype.itemsize == size:
            return _make_array_source(FileArray(path, dtype, shape, header_bytes))
    raise make_corruption_error(suffix, f"{size:,} bytes does not match the shape in its header")


def _make_array_source(array: FileArray) -> Source:
    return ArraySource({UNNAMED_COLUMN: _LazyArray(array.shape, array.open_array, array.dtype)})


def open_hdf5(path: Path) -> Source:
    """Open an HDF5 file, which stays open while its rows are in use."""
    h5py = import_hdf5_extra("h5py", "files", "Reading HDF5")
    return _open_tree(partial(h5py.File, path, "r"), "HDF5")


def open_zarr(path: Path) -> Source:
    """Open a Zarr array or group."""
    zarr = import_extra("zarr", "files", "Reading Zarr")
    return _open_tree(partial(zarr.open, str(path), mode="r"), "Zarr")


def _open_tree(open_root: Callable[[], Any], format_name: str) -> Source:
    with report_corruption(format_name):
        if is_anndata_group(root := open_root()):
            return open_anndata(root)
        arrays = {
            name: _LazyArray(node.shape or (), partial(_check_node, node), node.dtype)
            for name, node in _walk_tree(root, _list_members)
            if hasattr(node, "shape")
        }
    return ArraySource(arrays)


def _list_members(node: Any) -> Iterator[tuple[str, Any]]:
    if "pandas_type" in node.attrs:  # its arrays are blocks of columns by dtype, some pickled
        raise RejectedFileError(
            "pandas' to_hdf format is not supported. "
            f"Export it: pandas.read_hdf(path, {node.name!r}).to_parquet(new_path)."
        )
    for key in sorted(node.keys()) if hasattr(node, "keys") else ():
        if (member := node.get(key)) is None:
            raise RejectedFileError(f"The target of link {key!r} is missing. Restore or delete it.")
        yield key, member


def _check_node(node: Any) -> Any:
    check_stored_rows(node)
    return node


def _walk_tree(
    root: Any, list_children: Callable[[Any], Iterable[tuple[Any, Any]]]
) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each node. Links can make a tree cyclic or exponential."""
    node_counter = itertools.count(1)

    def visit(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        limits.check_nesting_depth(len(keys))
        limits.check_column_count(next(node_counter))
        yield "/".join(keys) or UNNAMED_COLUMN, node
        for key, child in list_children(node):
            yield from visit(child, (*keys, str(key)))

    return visit(root, ())


def _read_npy_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read a header, and check it against the file's `size`: a damaged one may still parse."""
    with report_corruption(".npy"):
        is_first_version = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    expected_size = file.tell() + math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and size != expected_size:
        cause = f"it has {size:,} bytes, and its header implies {expected_size:,}"
        raise make_corruption_error("one .npy array", cause)
    return shape, fortran_order, dtype


def _reject_object_dtype(dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise ValueError(
            "The array holds pickled objects, which can execute code and are never loaded. "
            "Save np.stack(vectors), or labels.astype(str), instead."
        )


def _read_prefix(path: Path, n_bytes: int) -> bytes:
    with path.open("rb") as file:
        return file.read(n_bytes).ljust(n_bytes, b"\0")
