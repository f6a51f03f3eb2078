"""Host rows that move to the device during the first pass, and stay for the later ones."""

from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._inputs.rows import Rows


class UploadedRows(Rows):
    """Uploading in blocks overlaps each transfer with the computation on the previous block."""

    on_device = in_memory = True

    def __init__(self, source: Rows, backend: Backend) -> None:
        self.copy_metadata(source)
        self._source, self._backend, self._n_uploaded = source, backend, 0
        self._copy = backend.xp.empty(source.shape, source.dtype)

    @property
    def array(self) -> Array | None:
        """The device copy, or None until the upload is complete."""
        return self._copy if self._n_uploaded == self.shape[0] else None

    def read(self, start: int, stop: int) -> Array:
        chunk_rows = self._backend.hardware.tile_bytes // (self.shape[1] * self.dtype.itemsize)
        for chunk in split_evenly(self._n_uploaded, max(stop, self._n_uploaded), chunk_rows):
            self._copy[chunk] = self._backend.asarray(self._source.read(chunk.start, chunk.stop))
            self._n_uploaded = chunk.stop
        return self._copy[start:stop]

    def take(self, indices: Array) -> Array:
        return self.read_all()[self._backend.asarray(indices)]
