"""Splitting label-sorted rows into slices of bounded size."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from gpu_clustval._backends.base import Array, Backend

# Below this many rows, reading the centroids dominates the time of a matrix product.
_MIN_TILE_ROWS = 48


class SegmentSlice(NamedTuple):
    """Rows `start:stop`: either the whole segments `first:last`, or one piece of a long one."""

    start: int
    stop: int
    first: int
    last: int

    def get_local_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Return the segments' boundaries, counted from this slice's first row."""
        local = offsets[self.first : self.last + 1] - self.start
        local[0], local[-1] = 0, self.stop - self.start
        return local


def split_segments(
    offsets: np.ndarray, max_rows: int, max_segments: int | None = None, max_unsplit_rows: int = 0
) -> list[SegmentSlice]:
    """Cover the segments in order, joining short ones and splitting long ones into equal pieces.

    A segment of up to `max_unsplit_rows` rows is not split, even if it exceeds `max_rows`.
    """
    spans = []
    first, n_segments = 0, len(offsets) - 1
    while first < n_segments:
        start = int(offsets[first])
        last = int(offsets.searchsorted(start + max_rows, side="right")) - 1
        if last > first:
            last = min(last, first + (max_segments or n_segments))
            spans.append(SegmentSlice(start, int(offsets[last]), first, last))
        else:
            last = first + 1
            pieces = split_evenly(start, int(offsets[last]), max(max_rows, max_unsplit_rows))
            spans.extend(SegmentSlice(piece.start, piece.stop, first, last) for piece in pieces)
        first = last
    return [span for span in spans if span.stop > span.start]


def split_evenly(start: int, stop: int, max_length: int) -> list[slice]:
    """Split `start:stop` into the fewest slices, of nearly equal length."""
    length = stop - start
    count = -(-length // max(1, max_length))
    return [
        slice(start + length * i // count, start + length * (i + 1) // count) for i in range(count)
    ]


def split_into_tiles(backend: "Backend", n_rows: int, row_bytes: int) -> list[slice]:
    """Split `n_rows` rows into tiles of about `tile_bytes`, at `row_bytes` for each row."""
    tile_bytes = backend.hardware.tile_bytes
    min_rows = min(_MIN_TILE_ROWS, 8 * tile_bytes // row_bytes)
    return split_evenly(0, n_rows, max(min_rows, tile_bytes // row_bytes))


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    """Return the boundaries of consecutive segments of the given sizes."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def compute_segment_ids(offsets: np.ndarray, xp: Any = np) -> "Array":
    """Return the segment of each row, as an `xp` array."""
    if xp is np:
        return np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])
    # Before 14.1, CuPy cannot repeat by an array of counts.
    return xp.searchsorted(xp.asarray(offsets[1:]), xp.arange(int(offsets[-1])), side="right")


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + length)`."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)
