"""Packing rows in the layout of kernels/packed_rows.cuh."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Array
from gpu_clustval._backends.cuda.costs import PLANE_FEATURES, count_planes
from gpu_clustval._backends.cuda.launcher import THREADS, Launcher
from gpu_clustval._backends.cuda.reductions.plan import TILE_QUERIES, round_up
from gpu_clustval._backends.cuda.sources import Kernel
from gpu_clustval._backends.segments import compute_offsets

_SEGMENT_ALIGNMENT = 8  # rows: the period of the swizzle
_BLOCK_ROWS = THREADS // 8
_TERM_COUNT = 4  # the fields of RowTerms


@dataclass(frozen=True)
class PackedRows:
    planes: Array  # (planes, packed rows, PLANE_FEATURES) float16 bits
    terms: Array  # (rows, 4) float32, without padding
    offsets: np.ndarray  # (segments + 1,) into the packed rows

    def to_arguments(self, side: str) -> dict[str, Any]:
        """Return the kernel arguments that describe this side of a product."""
        return {
            f"{side}_planes": self.planes,
            f"{side}_terms": self.terms,
            f"packed_{side}_count": self.planes.shape[1],
        }


def pack_rows(
    launcher: Launcher,
    rows: Array,
    offsets: np.ndarray,
    centers: Array,
    *,
    with_low_parts: bool = False,
    row_indices: Array | None = None,
    weights: Array | None = None,
    totals: Array | None = None,
) -> PackedRows:
    """Pack the segments of `rows[row_indices]`.

    `centers` is one vector, or a row for each segment. `totals` holds each segment's weight.
    """
    xp, feature_count, part_count = launcher.xp, rows.shape[1], 1 + with_low_parts
    packed_offsets = compute_offsets(round_up(np.diff(offsets), _SEGMENT_ALIGNMENT))
    packed_count = round_up(int(packed_offsets[-1]) + TILE_QUERIES, _BLOCK_ROWS)
    plane_count = part_count * count_planes(feature_count)
    packed = PackedRows(
        xp.empty((plane_count, packed_count, PLANE_FEATURES), np.uint16),
        xp.empty((int(offsets[-1]), _TERM_COUNT), np.float32),
        packed_offsets,
    )
    tables = launcher.upload_tables(offsets, packed_offsets)
    launcher.launch(
        Kernel("pack_rows", rows.dtype),
        packed_count // _BLOCK_ROWS,
        rows=rows,
        row_indices=row_indices,
        weights=weights,
        totals=totals,
        centers=centers,
        offsets=tables[0],
        packed_offsets=tables[1],
        segment_count=len(offsets) - 1,
        feature_count=feature_count,
        center_stride=feature_count if centers.ndim == 2 else 0,
        part_count=part_count,
        planes=packed.planes,
        terms=packed.terms,
    )
    return packed
