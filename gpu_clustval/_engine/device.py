"""Array operations on samples that are small enough to hold in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Array, Backend, NeighborSearch
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.segments import split_into_tiles
from gpu_clustval._inputs.metrics import EUCLIDEAN
from gpu_clustval._statistics.neighbors.block import search_block


@dataclass(frozen=True)
class Device:
    """The part of a `Backend` that workflows may use. It can be pickled for Dask workers."""

    _backend: Backend

    @classmethod
    def for_host(cls) -> "Device":
        """Return a single-threaded NumPy device."""
        return cls(NumpyBackend(max_threads=1))

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def xp(self) -> Any:
        return self._backend.xp

    @property
    def is_gpu(self) -> bool:
        return self._backend.has_own_memory

    @property
    def tile_bytes(self) -> int:
        """The size of a temporary array at which array operations are fastest."""
        return self._backend.hardware.tile_bytes

    def asarray(self, array: Any) -> Array:
        return self._backend.asarray(array)

    def group(self, codes: Array, n_groups: int) -> tuple[Array, np.ndarray]:
        """Return the stable order that sorts `codes`, and the host offsets of the groups."""
        return self._backend.group_codes(codes, n_groups)

    def find_neighbors(self, rows: Array, n_neighbors: int) -> tuple[Array, Array]:
        """Return the indices and Euclidean distances of each row's nearest rows, even itself."""
        search = NeighborSearch(EUCLIDEAN.distance, n_neighbors)
        with self._backend.activate():
            return search_block(self._backend, rows, rows, search)

    def split_into_tiles(self, n_rows: int, row_bytes: int) -> list[slice]:
        return split_into_tiles(self._backend, n_rows, row_bytes)
