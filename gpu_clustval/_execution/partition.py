"""Rows sorted by cluster that are in memory on the backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from gpu_clustval._backends.arrays import ArrayRecord, get_namespace
from gpu_clustval._backends.base import Array, SortedRows
from gpu_clustval._backends.segments import SegmentSlice, compute_segment_ids


@dataclass(frozen=True)
class Partition(ArrayRecord):
    """Whole clusters, or a slice of one large cluster."""

    points: SortedRows
    first_code: int  # the code of its first cluster
    totals: Array  # its clusters' total weights, the rows in other partitions included

    @property
    def n_rows(self) -> int:
        return self.points.rows.shape[0]

    @property
    def n_clusters(self) -> int:
        return len(self.points.offsets) - 1

    def compute_local_codes(self) -> Array:
        """Return each row's cluster, relative to `first_code`."""
        return compute_segment_ids(self.points.offsets, get_namespace(self.totals))

    def slice_rows(self, span: SegmentSlice) -> "Partition":
        """Return a view of the rows in `span`."""
        if span.stop - span.start == self.n_rows:
            return self
        totals = self.totals[span.first : span.last]
        return Partition(self.points.slice_rows(span), self.first_code + span.first, totals)

    def load(self) -> "Partition":
        """A partition that is already in memory serves as its own handle."""
        return self


def group_slices_by_cluster(slices: Sequence[SegmentSlice]) -> list[list[int]]:
    """Return the indices of `slices`, grouped so that those of one cluster are together."""
    return [list(group) for _, group in groupby(range(len(slices)), lambda i: slices[i].first)]
