"""Rows that do not fit in memory, in a temporary file."""

import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import IO

import numpy as np

from gpu_clustval._backends.arrays import to_dense, to_host
from gpu_clustval._backends.segments import SegmentSlice, compute_offsets
from gpu_clustval._errors import JobTooLargeError
from gpu_clustval._execution.blocks import Block, BlockReader, RowTransform
from gpu_clustval._inputs.options import format_bytes
from gpu_clustval._inputs.rows import Rows


def _open_temporary_file(n_bytes: int) -> IO[bytes]:
    directory = tempfile.gettempdir()
    free_bytes = shutil.disk_usage(directory).free
    if n_bytes > free_bytes:
        raise JobTooLargeError(
            f"This job needs {format_bytes(n_bytes)} of disk in {directory}, and "
            f"{format_bytes(free_bytes)} is free: set TMPDIR, or raise memory_limit."
        )
    return tempfile.TemporaryFile(prefix="gpu-clustval-")


class SpilledRows(Rows):
    """A copy of streamed rows that `take` can index. Each read maps the file again."""

    def __init__(self, blocks: BlockReader) -> None:
        self.copy_metadata(blocks.rows)
        self._file = _open_temporary_file(math.prod(self.shape) * self.dtype.itemsize)
        weakref.finalize(self, self._file.close)
        for _, rows in blocks.map_blocks("copying", lambda block: to_dense(block.raw_rows)):
            self._file.write(np.ascontiguousarray(to_host(rows), self.dtype).data)
        self._file.flush()
        self._lock = threading.Lock()  # `np.memmap` seeks

    def _map_file(self) -> np.ndarray:
        with self._lock:
            return np.asarray(np.memmap(self._file, self.dtype, "r", 0, self.shape))

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._map_file()[start:stop]

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._map_file()[indices]


class PartitionSpill:
    """The partitions' transformed rows, in a file that the system deletes even after a kill."""

    def __init__(
        self, blocks: BlockReader, transform: RowTransform, slices: Sequence[SegmentSlice]
    ) -> None:
        self._blocks, self._transform, self._slices = blocks, transform, slices
        self._row_bytes = blocks.rows.shape[1] * transform.dtype.itemsize
        self._file = _open_temporary_file(slices[-1].stop * self._row_bytes)

    def write(self, ranks: np.ndarray) -> None:
        """Fill the file. `ranks` gives each row's position among the sorted rows."""
        file, ends = self._file, np.array([span.stop for span in self._slices])
        cursors = [span.start for span in self._slices]
        initial_positions = np.empty(ends[-1], np.int32)  # where each sorted row is first written

        def split(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            positions = ranks[block.start : block.start + len(block.codes)]
            partition_indices = ends.searchsorted(positions, "right")
            order = partition_indices.argsort(kind="stable")
            offsets = compute_offsets(np.bincount(partition_indices, minlength=len(ends)))
            return to_host(block.transform_rows(self._transform))[order], positions[order], offsets

        # Each partition's rows are first appended in input order, and then sorted in place.
        for _, (rows, positions, offsets) in self._blocks.map_blocks("sorting", split):
            for i in np.flatnonzero(np.diff(offsets[: len(ends) + 1])).tolist():
                span_rows, count = (
                    slice(offsets[i], offsets[i + 1]),
                    int(offsets[i + 1] - offsets[i]),
                )
                file.seek(cursors[i] * self._row_bytes)
                file.write(rows[span_rows].data)
                initial_positions[positions[span_rows]] = np.arange(cursors[i], cursors[i] + count)
                cursors[i] += count
        file.flush()
        for span in self._slices:
            rows = self.read(span).take(
                initial_positions[span.start : span.stop] - span.start, axis=0
            )
            file.seek(span.start * self._row_bytes)
            file.write(rows.data)
        file.flush()

    def read(self, span: SegmentSlice) -> np.ndarray:
        """Map one partition's rows."""
        offset = span.start * self._row_bytes
        shape = span.stop - span.start, self._blocks.rows.shape[1]
        return np.asarray(np.memmap(self._file, self._transform.dtype, "r", offset, shape))

    def close(self) -> None:
        self._file.close()
