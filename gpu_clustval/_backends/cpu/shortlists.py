"""The candidate neighbors of a block of queries, selected by approximate squared distances."""

import threading
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.segments import concatenate_ranges

# An entry is one int64, so that a plain sort orders the entries by query and then by distance. It
# holds the query's position, the leading bits of the float64 squared distance, and the target.
_POSITION_BITS = 10
_POSITION_SHIFT = 63 - _POSITION_BITS
MAX_QUERIES = 1 << _POSITION_BITS


class Margin(NamedTuple):
    """No true neighbor's approximate square exceeds `factor * kth_smallest_square + offset`."""

    factor: float
    offset: float


class Shortlists:
    """The candidates of up to `MAX_QUERIES` queries. Any thread may add to them.

    No neighbor's squared distance, exact or approximate, exceeds its query's entry in `limits`.
    That is -1 once the query has overflowed, because too many candidates are within the margin.
    """

    def __init__(
        self, n_queries: int, n_targets: int, n_neighbors: int, margins: list[Margin]
    ) -> None:
        self.limits = np.full(n_queries, np.inf, np.float32)
        self.max_limit = np.inf
        self._n_neighbors, self._margins = n_neighbors, margins
        self._target_mask = (1 << n_targets.bit_length()) - 1
        self._entries, self._n_pending = [np.zeros(0, np.int64)], 0
        self._lock = threading.RLock()

    def lower_limits(self, kth_squares: np.ndarray) -> None:
        """Lower `limits`, given the k-th smallest square among some targets of each query."""
        with self._lock:
            for factor, offset in self._margins:
                np.minimum(self.limits, kth_squares * factor + offset, out=self.limits)
            self.max_limit = float(self.limits.max())

    def add(self, positions: np.ndarray, targets: np.ndarray, squares: np.ndarray) -> None:
        """Add those of the (query position, target index) pairs that are within `limits`."""
        entries = squares.astype(np.float64).view(np.int64)
        entries >>= _POSITION_BITS
        entries &= ~self._target_mask
        entries |= targets
        entries |= positions << _POSITION_SHIFT
        entries = entries.compress(squares <= self.limits.take(positions))
        with self._lock:
            self._entries.append(entries)
            self._n_pending += len(entries)
            if self._n_pending > self._n_neighbors * len(self.limits):
                self.compact()

    def compact(self) -> None:
        """Lower `limits` by the pending entries, and drop the entries beyond them."""
        k, prefixes = self._n_neighbors, np.arange(len(self.limits)) << _POSITION_SHIFT
        with self._lock:
            if not self._n_pending:
                return
            entries = np.concatenate(self._entries)
            entries.sort()
            starts = entries.searchsorted(prefixes)
            is_full = np.diff(starts, append=len(entries)) >= k
            # Rounding the truncated bits up gives an upper bound.
            bits = ((entries[starts[is_full] + k - 1] - prefixes[is_full]) | self._target_mask) + 1
            kth_squares = np.full(len(starts), np.inf)
            kth_squares[is_full] = (bits << _POSITION_BITS).view(np.float64)
            self.lower_limits(kth_squares)

            bits = np.abs(self.limits, dtype=np.float64).view(np.int64) >> _POSITION_BITS
            counts = entries.searchsorted(prefixes | bits | self._target_mask, "right") - starts
            # The mean bounds the memory, so a few queries may have several times as many.
            max_mean = 2 * k + 64
            self.limits[counts > max_mean * (4 if counts.mean() <= max_mean else 1)] = -1
            counts[self.limits < 0] = 0
            self._entries, self._n_pending = [entries.take(concatenate_ranges(starts, counts))], 0

    def pop_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Remove all candidates, and return their query positions and targets in sorted order."""
        self.compact()
        entries = self._entries[0] & (-1 << _POSITION_SHIFT | self._target_mask)
        self._entries.clear()
        entries.sort()
        return entries >> _POSITION_SHIFT, entries & self._target_mask
