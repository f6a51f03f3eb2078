"""A subset of rows that is read from its source on demand."""

import numpy as np

from gpu_clustval._backends.arrays import move_to_same_device
from gpu_clustval._backends.base import Array
from gpu_clustval._inputs.rows import Rows

_MIN_READ_VALUES = 1 << 17


def take_rows(source: Rows, indices: Array) -> Array:
    """Return `source.take(indices)` for indices on any device."""
    return source.take(move_to_same_device(indices, source.read(0, 0)))


class RowSubset(Rows):
    """The rows of `source` at increasing `indices`. A sparse source must be read all at once."""

    def __init__(self, source: Rows, indices: np.ndarray) -> None:
        self._source, self._indices = source, move_to_same_device(indices, source.read(0, 0))
        self.copy_metadata(source)
        self.shape = (len(indices), source.shape[1])
        self.on_device, self.in_memory = source.on_device, source.in_memory

    def read(self, start: int, stop: int) -> Array:
        indices = self._indices[start:stop]
        if self.in_memory:
            return self._source.take(indices)
        result = np.empty((len(indices), self.shape[1]), self.dtype)
        block_rows = max(1, len(indices) // 4, _MIN_READ_VALUES // self.shape[1])
        begin = 0
        while begin < len(indices):
            first_row = int(indices[begin])
            end = int(indices.searchsorted(first_row + block_rows))
            block = self._source.read(first_row, int(indices[end - 1]) + 1)
            result[begin:end] = block[indices[begin:end] - first_row]
            begin = end
        return result

    def take(self, indices: Array) -> Array:
        return self._source.take(self._indices[indices])
