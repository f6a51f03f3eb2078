"""`Backend.find_nearest_centroids` on the tensor cores. kernels/shortlist.cuh proves its margin."""

import numpy as np

from gpu_clustval._backends.base import Array, CentroidSearch, NearestCentroids
from gpu_clustval._backends.cuda.costs import count_packed_bytes, estimate_tensor_pair_steps
from gpu_clustval._backends.cuda.launcher import THREADS, Launcher, divide_up
from gpu_clustval._backends.cuda.reductions.plan import TILE_QUERIES
from gpu_clustval._backends.cuda.sources import Kernel
from gpu_clustval._backends.cuda.tensor.error_bound import compute_product_error
from gpu_clustval._backends.cuda.tensor.packing import pack_rows
from gpu_clustval._backends.products import estimate_median
from gpu_clustval._backends.segments import split_evenly

_SUBLISTS, _SUBLIST_LENGTH = 8, 3  # as in kernels/shortlist.cuh
# As a fraction of |u|^2 + |c|^2: the five bits of a key that hold its column, and float32 rounding.
_KEY_ERROR = 1e-5


def find_nearest_centroids(
    launcher: Launcher, rows: Array, search: CentroidSearch, assigned: Array | None
) -> NearestCentroids:
    xp, (centroid_count, feature_count) = launcher.xp, search.anchors.shape
    centroids = search.anchors if search.shifts is None else search.anchors + search.shifts
    center = estimate_median(xp, centroids).astype(Kernel("pack_rows", rows.dtype).arithmetic_dtype)
    # The center is subtracted before the shift is added, which keeps the shift's digits.
    origin = xp.zeros(feature_count)
    centroids = search.anchors - center
    if search.shifts is not None:
        centroids += search.shifts
    packed_centroids = pack_rows(launcher, centroids, np.array([0, centroid_count]), origin)
    common = {
        "offsets": search.offsets,
        "centroid_count": centroid_count,
        "feature_count": feature_count,
        "arithmetic_error": compute_product_error(feature_count, launcher.is_hopper) + _KEY_ERROR,
    }

    row_steps = centroid_count * estimate_tensor_pair_steps(feature_count, 1)
    row_bytes = count_packed_bytes(feature_count, 1) + 8 * _SUBLISTS * _SUBLIST_LENGTH
    max_rows = min(launcher.scratch_bytes // (2 * row_bytes), int(launcher.max_steps / row_steps))
    result = NearestCentroids(xp.empty(len(rows), np.int32), *xp.empty((3, len(rows))))
    for span in split_evenly(0, len(rows), max(max_rows, TILE_QUERIES)):
        row_count = span.stop - span.start
        packed = pack_rows(launcher, rows[span], np.array([0, row_count]), center)
        shape = (row_count, _SUBLIST_LENGTH, _SUBLISTS)
        shortlist = {"keys": xp.empty(shape, np.float32), "indices": xp.empty(shape, np.int32)}
        launcher.launch(
            Kernel("tensor_nearest", wgmma=launcher.uses_wgmma),
            divide_up(row_count, TILE_QUERIES),
            **packed.to_arguments("row"),
            **packed_centroids.to_arguments("centroid"),
            row_count=row_count,
            **shortlist,
            **common,
        )
        launcher.launch(
            Kernel("measure_shortlist", rows.dtype),
            divide_up(row_count * _SUBLISTS, THREADS),
            rows=rows[span],
            anchors=search.anchors,
            shifts=search.shifts,
            assigned=None if assigned is None else assigned[span].astype(np.int32, copy=False),
            row_terms=packed.terms,
            centroid_terms=packed_centroids.terms,
            row_count=row_count,
            tie=search.tie_tolerance,
            needs_squares=search.needs_squares,
            nearest=result.indices[span],
            squares=result.squares[span],
            assigned_squares=result.assigned_squares[span],
            runner_up_squares=result.runner_up_squares[span],
            **shortlist,
            **common,
        )
        launcher.throttle_launches(row_count * row_steps)
        del packed, shortlist  # before the next are allocated
    return result
