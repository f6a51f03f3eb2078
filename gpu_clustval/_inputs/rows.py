"""`Rows`, the internal representation of `X`: a matrix that is read in blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from gpu_clustval._backends.arrays import decode_bfloat16, is_on_device, is_sparse, to_dense
from gpu_clustval._backends.base import Array
from gpu_clustval._inputs.row_ids import IdColumn


@dataclass(frozen=True)
class UnstableOrder:
    """Why the caller's own evaluation of `X` may return its rows in a different order."""

    cause: str
    remedy: str
    is_deferred: bool = True  # the call also returns scores, so raise only on reading per-row data

    def make_error(self) -> ValueError:
        return ValueError(
            f"{self.cause}, so per-row results could not be matched with its rows. {self.remedy}"
        )


class _UnavailableResult:
    """A placeholder for per-row results, which raises `ValueError(message)` when it is read."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __repr__(self) -> str:
        return f"<unavailable: {self._message}>"

    def _raise_error(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # pickle, NumPy and IPython probe for optional protocols
            raise AttributeError(name)
        self._raise_error()

    __array__ = __len__ = __iter__ = __getitem__ = _raise_error
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _raise_error


class Rows(ABC):
    """A real matrix on the host, a GPU or disk. This class does not check for NaN or inf."""

    shape: tuple[int, int]
    dtype: np.dtype  # of the blocks that `read` returns; bfloat16 is read as float32
    itemsize: int  # bytes per stored value
    one_dimensional: bool = False  # the caller's `X` is 1-D, and is represented as one column
    on_device: bool = False
    sparse: bool = False
    in_memory: bool = False  # `take` is cheap, and neither it nor `read` accesses a file
    feature_names: tuple[str, ...] | None = None
    # Reads the source's row index if `index_only`, and else all columns that may identify the rows.
    read_id_columns: Callable[[bool], list[IdColumn]] | None = None
    unstable_order: UnstableOrder | None = None

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Return rows `start:stop` as a NumPy, CuPy or canonical CSR array, in any layout.

        The result may be a view of the caller's data, and must not be modified. A file-backed
        source keeps about one block resident, and is fastest when read sequentially.
        """

    def read_all(self) -> Array:
        return self.read(0, self.shape[0])

    def take(self, indices: Array) -> Array:
        """Return a copy of the rows at `indices`, which are on the same device. Needs in_memory."""
        raise NotImplementedError

    def copy_metadata(self, source: "Rows") -> None:
        self.shape, self.dtype, self.itemsize = source.shape, source.dtype, source.itemsize
        self.one_dimensional, self.feature_names = source.one_dimensional, source.feature_names

    def wrap_matrix(self, matrix: Array) -> "ArrayRows":
        """Return a 2-D array as rows with this object's `one_dimensional` and `feature_names`."""
        return ArrayRows(matrix[:, 0] if self.one_dimensional else matrix, self.feature_names)

    def load_if_fits(self, max_bytes: int) -> "Rows":
        """Return these rows in memory if they fit in `max_bytes`, so a file is decoded once."""
        if self.in_memory or self.shape[0] * self.shape[1] * self.dtype.itemsize > max_bytes:
            return self
        return self.wrap_matrix(self.read_all())

    def export_result(self, values: Any) -> Any:
        """Return per-row results in the form that the caller pairs with `X` by position."""
        if self.unstable_order is None:
            return values
        if not self.unstable_order.is_deferred:
            raise self.unstable_order.make_error()
        return _UnavailableResult(str(self.unstable_order.make_error()))

    @property
    def precision(self) -> np.dtype:
        """float32 for float32 and narrower input, and float64 otherwise."""
        is_narrow = self.dtype.itemsize <= (4 if self.dtype.kind == "f" else 2)
        return np.dtype(np.float32 if is_narrow else np.float64)


class ArrayRows(Rows):
    """A 1-D or 2-D NumPy, CuPy or canonical CSR array in memory."""

    in_memory = True

    def __init__(self, array: Any, feature_names: tuple[str, ...] | None = None) -> None:
        self.one_dimensional = array.ndim == 1
        self.array = array[:, None] if self.one_dimensional else array
        self.shape, self.dtype, self.itemsize = self.array.shape, array.dtype, array.dtype.itemsize
        self.on_device, self.sparse = is_on_device(array), is_sparse(array)
        self.feature_names = feature_names

    def read(self, start: int, stop: int) -> Array:
        return self.array if stop - start == self.shape[0] else self.array[start:stop]

    def take(self, indices: Array) -> Array:
        return self.array[indices]


class ConvertedRows(Rows):
    """Rows of a dtype that the backends do not support, converted to `dtype` block by block."""

    def __init__(self, source: Rows, dtype: np.dtype, convert: Callable[[Array], Array]) -> None:
        self.copy_metadata(source)
        self._source, self.dtype, self._convert = source, dtype, convert
        self.on_device, self.in_memory = source.on_device, source.in_memory

    def read(self, start: int, stop: int) -> Array:
        return self._convert(self._source.read(start, stop))

    def take(self, indices: Array) -> Array:
        return self._convert(self._source.take(indices))

    def load_if_fits(self, max_bytes: int) -> Rows:
        return ConvertedRows(self._source.load_if_fits(max_bytes), self.dtype, self._convert)


class BFloat16Rows(ConvertedRows):
    """Rows whose `bits` have the dtype `BFLOAT16_BITS`, read as float32."""

    def __init__(self, bits: Rows) -> None:
        super().__init__(bits, np.dtype(np.float32), decode_bfloat16)
        self.bits = bits

    def load_if_fits(self, max_bytes: int) -> Rows:
        return BFloat16Rows(self.bits.load_if_fits(max_bytes))


class StackedRows(Rows):
    """The vertical concatenation of host rows, such as the shards of a directory."""

    def __init__(self, shards: Sequence[Rows]) -> None:
        self.copy_metadata(shards[0])
        self._shards = shards
        self._offsets = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self.shape = (int(self._offsets[-1]), shards[0].shape[1])
        self.dtype = np.result_type(*{shard.dtype for shard in shards})
        self.itemsize = max(shard.itemsize for shard in shards)
        self.in_memory = all(shard.in_memory for shard in shards)

    def read(self, start: int, stop: int) -> Array:
        index = int(np.searchsorted(self._offsets, start, side="right")) - 1
        if start < stop <= self._offsets[index + 1]:
            return self._read_shard(index, start, stop).astype(self.dtype, copy=False)
        block = np.empty((stop - start, self.shape[1]), self.dtype)
        row = start
        while row < stop:
            end = min(stop, int(self._offsets[index + 1]))
            block[row - start : end - start] = self._read_shard(index, row, end)
            row, index = end, index + 1
        return block

    def take(self, indices: Array) -> Array:
        shard_indices: Array = np.searchsorted(self._offsets, indices, side="right") - 1
        order = np.argsort(shard_indices, kind="stable")
        bounds = np.searchsorted(shard_indices[order], np.arange(len(self._offsets)))
        block = np.empty((len(indices), self.shape[1]), self.dtype)
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            positions = order[bounds[index] : bounds[index + 1]]
            block[positions] = self._shards[index].take(indices[positions] - self._offsets[index])
        return block

    def _read_shard(self, index: int, start: int, stop: int) -> Array:
        offset = int(self._offsets[index])
        return to_dense(self._shards[index].read(start - offset, stop - offset))
