"""Finding rows and clusters that differ by less than the arithmetic resolves."""

import math
from dataclasses import replace
from functools import partial
from operator import add, or_

import numpy as np

from gpu_clustval._backends.arrays import is_sparse, to_host
from gpu_clustval._backends.base import Array, Backend, Distance
from gpu_clustval._execution.blocks import Block
from gpu_clustval._execution.executor import Executor
from gpu_clustval._inputs.options import create_rng
from gpu_clustval._statistics.centroids import CentroidDistances
from gpu_clustval._statistics.moments import Moments
from gpu_clustval._statistics.transforms import Transform

# The smallest difference whose square does not underflow in float64, with a safety margin.
MIN_DIFFERENCE = 1e-140


def may_hide_differences(moments: Moments, variances: np.ndarray, min_difference: float) -> bool:
    """Return whether an index could depend on differences under `min_difference`.

    It could if all clusters are narrower than that, or if two such clusters coincide.
    `variances` are the moments' own, on the host.
    """
    narrow = np.flatnonzero(variances < min_difference**2)
    if len(narrow) < 2 and len(narrow) < len(variances):
        return False
    anchors = to_host(moments.anchors)[narrow]
    # Only values this near zero can differ by less than `min_difference`.
    near_zero = np.abs(anchors) < min_difference / np.finfo(np.float64).eps
    positions = np.where(near_zero, 0, anchors)[near_zero.any(axis=1)]
    if len(narrow) == len(variances):
        return len(positions) > 0
    return len({position.tobytes() for position in positions}) < len(positions)


def check_no_underflow(executor: Executor, transform: Transform) -> None:
    """Raise if two scored rows differ only in values whose transformed squares underflow."""
    limit = math.ldexp(MIN_DIFFERENCE, -transform.exponent)
    unscaled = replace(transform, exponent=0)
    if not executor.reduce_blocks("checks", partial(_has_tiny_values, unscaled, limit), or_):
        return
    by_block = executor.reduce_blocks("checks", partial(_hash_block, unscaled, limit), add)
    exact, rounded = (len(np.unique(hashes)) for hashes in np.concatenate(by_block, axis=1))
    if rounded < exact:
        raise ValueError(
            f"X spans too many orders of magnitude: at its scale, differences under "
            f"{limit:.0e} underflow, and some rows differ by no more. Label the huge rows as "
            "noise, correct their unit, or round the tiny values to 0."
        )


def _has_tiny_values(transform: Transform, limit: float, block: Block) -> bool:
    rows = block.transform_rows(transform)
    values = rows.data if is_sparse(rows) else rows
    return bool(((values > -limit) & (values < limit) & (values != 0)).any())


def _hash_block(transform: Transform, limit: float, block: Block) -> list[np.ndarray]:
    """Return two hashes of each scored row: as it is, and with zero for values under the limit."""
    scored = np.flatnonzero(to_host(block.codes) < block.n_clusters)
    rows = to_host(block.transform_rows(transform))[scored]
    return [np.stack([_hash_rows(rows, 0), _hash_rows(rows, limit)])]


def _hash_rows(rows: Array, limit: float) -> np.ndarray:
    values = rows.data if is_sparse(rows) else rows
    bits = np.where(np.abs(values) > limit, values, 0.0).view(np.uint64)
    bits ^= bits >> np.uint64(32)  # a product alone would lose the high bits
    if is_sparse(rows):
        bits = type(rows)((bits, rows.indices, rows.indptr), rows.shape)
    return bits @ create_rng("row hash").integers(2**64, size=rows.shape[1], dtype=np.uint64)


def find_unresolved_pair(
    backend: Backend, moments: Moments, sizes: np.ndarray, min_difference: float
) -> tuple[int, int] | None:
    """Return two clusters whose rms distance is positive but under `min_difference`.

    Two singletons do not count: no index depends on how close they are.
    """
    narrow = np.flatnonzero(to_host(moments.variances) < min_difference**2)
    non_singletons = np.flatnonzero(sizes[narrow] > 1)
    if len(narrow) < 2 or not len(non_singletons):
        return None
    anchors, shifts, variances = (
        array[backend.asarray(narrow)]
        for array in (moments.anchors, moments.shifts, moments.variances)
    )
    selected = backend.asarray(non_singletons)
    table = CentroidDistances(backend, anchors, shifts, Distance("sqeuclidean"), sparse=False)
    result = table.find_nearest(anchors[selected] + shifts[selected], selected, variances)
    squares = result.nearest + variances[selected]
    has_shift = (shifts[selected] != 0).any(axis=1)  # its square may have underflowed
    is_unresolved = to_host(((squares > 0) | has_shift) & (squares < min_difference**2))
    if not is_unresolved.any():
        return None
    first = is_unresolved.argmax()
    return int(narrow[non_singletons[first]]), int(narrow[to_host(result.neighbor)[first]])
