"""Arrays that stay on disk and are read in blocks of rows, and their integrity checks."""

import math
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gpu_clustval._backends.base import Array
from gpu_clustval._backends.host_memory import get_free_address_space
from gpu_clustval._inputs.libraries import is_instance_of
from gpu_clustval._inputs.rows import Rows

# A page fault also maps adjacent pages, up to a huge page, so pages are released in these units.
_RELEASE_BYTES = 2 << 20
_SCAN_BLOCK_VALUES = 1 << 24


class SlicedRows(Rows):
    """An array-like whose slices are NumPy arrays, such as a Zarr, h5py or memory-mapped array."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.one_dimensional = len(array.shape) == 1
        self.shape = (int(array.shape[0]), 1 if self.one_dimensional else int(array.shape[1]))
        self.dtype = np.dtype(array.dtype)
        self.itemsize = self.dtype.itemsize

    def read(self, start: int, stop: int) -> Array:
        block = np.asarray(self._array[start:stop])
        return block[:, None] if self.one_dimensional else block


class MappedRows(SlicedRows):
    """A memory-mapped array. A block's pages are released when its last view is deleted."""

    def __init__(self, array: np.ndarray, memory_map: mmap.mmap) -> None:
        super().__init__(array)
        self._memory_map = memory_map
        buffer = np.frombuffer(memory_map, np.uint8)
        self._address = byte_bounds(buffer)[0]
        # Dropping the pages of a copy-on-write map would undo the caller's changes.
        self._can_release = not buffer.flags.writeable and hasattr(mmap, "MADV_DONTNEED")

    def read(self, start: int, stop: int) -> Array:
        block = super().read(start, stop)
        if not (self._can_release and block.size):
            return block
        return np.asarray(_BlockOwner(block, self)).view(self.dtype)

    def release_pages(self, block: np.ndarray) -> None:
        """Drop the pages of `block`. Reading them again costs only a page fault."""
        low, high = byte_bounds(block)
        start = max(low - low % _RELEASE_BYTES - self._address, 0)
        stop = min(high + -high % _RELEASE_BYTES - self._address, len(self._memory_map))
        self._memory_map.madvise(mmap.MADV_DONTNEED, start, stop - start)


class _BlockOwner:
    """The `base` of a block and of all its views, whose finalizer releases the block's pages."""

    def __init__(self, block: np.ndarray, rows: MappedRows) -> None:
        self._block, self._rows = block, rows
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        with suppress(OSError, ValueError):  # locked pages, or a map that its owner has closed
            self._rows.release_pages(self._block)


def find_memory_map(array: np.ndarray) -> mmap.mmap | None:
    """Return the memory map that `array` is a view of, if there is one."""
    owner: object = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, mmap.mmap) else None


@dataclass(frozen=True)
class FileArray:
    """The location and layout of an array in a file. Slicing reads rows into memory."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    fortran_order: bool = False
    row_prefix: int = 0  # bytes to skip before each row

    def open_array(self) -> Any:
        """Return a memory map, or `self` if `ulimit -v`, which counts unread pages, is too low."""
        if self.path.stat().st_size > get_free_address_space() / 4 or 0 in self.shape:
            return self
        if self.row_prefix:
            row = [("prefix", "u1", self.row_prefix), ("values", self.dtype, self.shape[1:])]
            return np.memmap(self.path, row, "r", self.offset, self.shape[:1])["values"]
        order: Any = "F" if self.fortran_order else "C"
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        n_rows, n_features = stop - start, math.prod(self.shape[1:])
        itemsize = self.dtype.itemsize
        with self.path.open("rb") as file:
            if self.fortran_order:
                columns = np.empty((n_features, n_rows), self.dtype)
                for column in range(n_features):
                    file.seek(self.offset + (column * self.shape[0] + start) * itemsize)
                    columns[column] = np.fromfile(file, self.dtype, n_rows)
                return columns.reshape(*self.shape[:0:-1], n_rows).T
            row_bytes = self.row_prefix + n_features * itemsize
            file.seek(self.offset + start * row_bytes)
            block = np.fromfile(file, np.uint8, n_rows * row_bytes).reshape(n_rows, row_bytes)
        return block[:, self.row_prefix :].view(self.dtype).reshape(n_rows, *self.shape[1:])


class SpillFile:
    """Host arrays in an anonymous temporary file, for an `X` that can be computed only once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="gpu-clustval-")  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append_array(self, array: np.ndarray) -> int:
        """Write `array` at the end of the file, and return its byte offset."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            try:
                self._file.write(np.ascontiguousarray(array).data.cast("B"))
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"The copy of X does not fit in {tempfile.gettempdir()} ({error.strerror}). "
                    "Set TMPDIR to a larger directory, or write X to Parquet and pass that."
                ) from error
        return offset

    def read_array(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array


def check_stored_rows(array: Any) -> None:
    """Reject an h5py or Zarr array whose missing chunks or sources would read as fill values."""
    if is_instance_of(array, "zarr", "Array") and array.shape and array.size:
        remedy = 'write it unsharded, with config={"write_empty_chunks": True}'
        if array.store.supports_listing and array.nchunks_initialized < array.nchunks:
            _check_fill_rows(array, (array.shards or array.chunks)[0], array.fill_value, remedy)
        if array.shards:  # an interrupted write can stop within the last shard, which is listed
            last_start = (array.shape[0] - 1) // array.chunks[0] * array.chunks[0]
            _check_fill_rows(array, array.chunks[0], array.fill_value, remedy, last_start)
    elif is_instance_of(array, "h5py", "Dataset") and array.shape and array.size:
        if array.is_virtual:
            _check_virtual_sources(array)
        elif not _is_fully_allocated(array):
            _check_fill_rows(array, (array.chunks or [1])[0], array.fillvalue, "assign them")


def _is_fully_allocated(dataset: Any) -> bool:
    if dataset.chunks is None:
        return dataset.id.get_storage_size() > 0
    grid = (-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return dataset.id.get_num_chunks() >= math.prod(grid)


def _check_fill_rows(
    array: Any, chunk_rows: int, fill_value: Any, remedy: str, first_row: int = 0
) -> None:
    """Reject an array that lacks chunks if one row of its chunk grid is all `fill_value`."""

    def is_fill(values: np.ndarray) -> bool:
        fill = np.zeros((), values.dtype) if fill_value is None else fill_value
        return bool(((values == fill) | ((values != values) & (fill != fill))).all())

    for start in range(first_row, array.shape[0], chunk_rows):
        stop = min(start + chunk_rows, array.shape[0])
        step = max(1, _SCAN_BLOCK_VALUES // math.prod(array.shape[1:]))
        blocks = (array[row : min(row + step, stop)] for row in range(start, stop, step))
        if all(map(is_fill, blocks)):
            raise ValueError(
                f"Array {array.name!r} has missing chunks, and rows {start:,} to {stop - 1:,} hold "
                f"only its fill value. Write or copy it again. If those values are real, {remedy}."
            )


def _check_virtual_sources(dataset: Any, parents: Iterable[Any] = ()) -> None:
    sources = dataset.virtual_sources()
    if sum(source.vspace.get_select_npoints() for source in sources) < dataset.size:
        raise ValueError(
            f"Virtual dataset {dataset.name!r} has values that no source maps to. Map every row."
        )
    for source in sources:
        target = _open_virtual_source(dataset, source)
        if target is None or target in (dataset, *parents):
            raise ValueError(
                f"Virtual dataset {dataset.name!r} needs {source.dset_name!r} in "
                f"{source.file_name}, which is missing or circular. Restore that file."
            )
        if target.is_virtual:
            _check_virtual_sources(target, (dataset, *parents))
        else:
            check_stored_rows(target)


def _open_virtual_source(dataset: Any, source: Any) -> Any:
    """Return the source's dataset or None, searching the directories in HDF5's order."""
    if source.file_name == ".":
        return dataset.file.get(source.dset_name)
    path = Path(source.file_name)
    prefix = dataset.id.get_access_plist().get_virtual_prefix().decode()
    directories = [*filter(None, [prefix]), Path(dataset.file.filename).parent, "."]
    candidates = [Path(root, path.name if path.is_absolute() else path) for root in directories]
    for candidate in [path, *candidates] if path.is_absolute() else candidates:
        with suppress(OSError):
            return sys.modules["h5py"].File(candidate, "r").get(source.dset_name)
    return None
