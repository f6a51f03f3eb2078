"""Splitting dense rows into compact blocks, and projecting those for lower bounds on distances."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.cpu.statistics import gather_rows
from gpu_clustval._backends.cpu.threads import Workers
from gpu_clustval._backends.products import compute_product_error_bound
from gpu_clustval._backends.rowwise import compute_row_dots
from gpu_clustval._backends.segments import split_evenly

_SAMPLE_ROWS, _SPLIT_ITERATIONS = 128, 4


class SpatialBlock(NamedTuple):
    """Row indices, and a ball that contains their rows."""

    indices: np.ndarray
    center: np.ndarray  # in the rows' dtype
    radius: float


def build_blocks(
    workers: Workers, rows: np.ndarray, max_rows: int, bisect: bool
) -> list[SpatialBlock]:
    """Split `rows` into blocks of equal size: compact ones if `bisect`, else consecutive ones."""
    n_rows, n_features = rows.shape
    underflow = n_features * float(np.finfo(rows.dtype).tiny)
    rounding = 1 + compute_product_error_bound(np, rows.dtype, n_features)

    def build_block(indices: np.ndarray) -> SpatialBlock:
        members = gather_rows(workers, "targets", rows, indices)
        sample = members[:: 1 + len(indices) // _SAMPLE_ROWS]
        center = sample.mean(axis=0, dtype=np.float64).astype(rows.dtype)
        with np.errstate(over="ignore"):
            members -= center
            square = float(compute_row_dots(members, members).max())
        return SpatialBlock(indices, center, (square * rounding + underflow) ** 0.5)

    indices = np.arange(n_rows)
    if bisect:
        return list(workers.map(build_block, _bisect_rows(rows, indices, max_rows)))
    return list(workers.map(build_block, np.array_split(indices, -(-n_rows // max_rows))))


def _bisect_rows(rows: np.ndarray, indices: np.ndarray, max_rows: int) -> Iterator[np.ndarray]:
    """Bisect `indices` recursively, along the direction that best separates two sample means."""
    n_blocks = -(-len(indices) // max_rows)
    if n_blocks == 1:
        yield indices
        return
    sample = rows[indices[:: 1 + len(indices) // min(2 * _SAMPLE_ROWS, max_rows)]].astype(
        np.float64
    )
    sample -= sample.mean(axis=0)
    sample /= np.abs(sample).max() or 1
    direction = sample[compute_row_dots(sample, sample).argmax()]
    for _ in range(_SPLIT_ITERATIONS):
        direction = np.sign(sample @ direction) @ sample / len(sample)
    direction = direction.astype(rows.dtype)
    chunks = split_evenly(0, len(indices), max_rows)
    with np.errstate(over="ignore", invalid="ignore"):
        projections = np.concatenate([rows.take(indices[c], axis=0) @ direction for c in chunks])
    n_left = len(indices) * (n_blocks // 2) // n_blocks
    for half in np.split(indices[projections.argpartition(n_left)], [n_left]):
        yield from _bisect_rows(rows, half, max_rows)


def project_block(
    rows: np.ndarray, center: np.ndarray, axes: np.ndarray, block: SpatialBlock
) -> np.ndarray:
    """Return a block's coordinates on the orthonormal float64 `axes`, packed as float32.

    The squared norms are lowered by the rounding error, so that the product of two packed rows is
    a lower bound on the squared distance between the rows.
    """
    centered = rows[block.indices] - center
    components = centered @ axes
    error = compute_row_dots(centered, centered)
    error *= compute_product_error_bound(np, np.dtype(np.float32), axes.shape[1])
    columns = components, np.ones(len(error)), compute_row_dots(components, components) - error
    return np.concatenate([c.reshape(len(error), -1) for c in columns], axis=1, dtype=np.float32)
