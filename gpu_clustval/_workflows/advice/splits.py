"""Which clusters to split, and the side of each of their rows."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_clustval._engine import (
    Array,
    Dataset,
    PerRow,
    RowBlock,
    compute_principal_axes,
    compute_squared_norms,
    map_blocks,
    move_to_same_device,
    to_host,
)
from gpu_clustval._inputs.options import create_rng
from gpu_clustval._workflows.advice.batches import (
    RowBatch,
    compute_means,
    dither_rows,
)
from gpu_clustval._workflows.advice.exemplars import select_exemplars
from gpu_clustval._workflows.advice.merges import CentroidGraph
from gpu_clustval._workflows.advice.projections import fit_two_means
from gpu_clustval._workflows.advice.samples import ClusterBatch, CoordinateMap
from gpu_clustval._workflows.advice.unimodality import (
    MAX_VALLEY_DENSITY,
    GroupedLines,
    run_spacings_test,
)

_MIN_SPLIT_SIZE = 16
_VALLEY_DEPTH, _MIN_EVIDENCE = 0.7, 3.0
# Real classes have subtopics, with density minima of their own. So a split also needs one of:
_MIN_WARD_RATIO = 1.75  # to the median Ward cost of a cluster and its nearest neighbor
_MIN_SEPARATION = 4.5  # in standard deviations along the sides' first principal axis
# An empty valley, whose evidence is weighted by the fraction of variance that the sides explain.
_MIN_WEIGHTED_EVIDENCE, _MAX_EMPTY_DENSITY = 8.0, 0.05


class Split(NamedTuple):
    code: int
    fraction: float  # of the rows on the smaller side
    density: float
    normal: np.ndarray  # the smaller side has `coordinates @ normal > threshold`
    threshold: float
    larger_exemplars: np.ndarray  # row indices
    smaller_exemplars: np.ndarray


def find_splits(
    data: Dataset, graph: CentroidGraph, clusters: ClusterBatch, batch: RowBatch, n_exemplars: int
) -> list[Split]:
    """Test each cluster of a batch along the normal of its best 2-means boundary.

    `batch` is `clusters.batch` after `center_rows`.
    """
    batch = dither_rows(batch)
    normals = fit_two_means(batch)
    values = (batch.rows @ normals)[:, :, 0]
    evidence, positions = run_spacings_test(values, batch.mask, _VALLEY_DEPTH)
    tests = np.flatnonzero((evidence > _MIN_EVIDENCE) & (batch.counts >= _MIN_SPLIT_SIZE))
    if not len(tests):
        return []

    codes, batch = clusters.tests[tests], batch.select_tests(tests)
    rows, values = clusters.batch.select_tests(tests).rows, to_host(values)[tests]
    is_above = (values > positions[tests, None]) & batch.host_mask
    is_flipped = 2 * is_above.sum(axis=1) > batch.counts
    is_smaller = is_above ^ is_flipped[:, None]
    sides = np.stack([~is_smaller, is_smaller], axis=1) & batch.host_mask[:, None]
    fractions = sides[:, 1].sum(axis=1) / batch.counts
    densities = GroupedLines.from_masks(values, sides).compute_densities()

    means = compute_means(rows, sides)
    squares = to_host(compute_squared_norms(means[:, 1] - means[:, 0])).astype(np.float64)
    between = fractions * (1 - fractions) * squares
    is_distinct = evidence[tests] * between > _MIN_WEIGHTED_EVIDENCE * graph.variances[codes]
    is_distinct &= densities < _MAX_EMPTY_DENSITY
    is_distinct |= _compute_separations(batch, sides) > _MIN_SEPARATION
    is_costly = data.totals[codes] * between >= _MIN_WARD_RATIO * graph.median_ward_cost
    is_distinct |= is_costly & (squares >= graph.median_squared_distance)
    if not len(advised := np.flatnonzero(is_distinct & (densities < MAX_VALLEY_DENSITY))):
        return []

    # The thresholds apply to the rows as they were before centering and dithering.
    signs, normals = (
        np.where(is_flipped, -1.0, 1.0)[:, None],
        normals[move_to_same_device(tests, rows)],
    )
    values, normals = (signs * to_host(each)[:, :, 0] for each in (rows @ normals, normals))
    thresholds = values.max(axis=1, where=sides[:, 0], initial=-np.inf) / 2
    thresholds += values.min(axis=1, where=sides[:, 1], initial=np.inf) / 2
    larger, smaller = (
        select_exemplars(batch, clusters.indices[tests], n_exemplars, sides[:, side])
        for side in (0, 1)
    )
    return [
        Split(
            codes[i], fractions[i], densities[i], normals[i], thresholds[i], larger[i], smaller[i]
        )
        for i in advised
    ]


def _compute_separations(batch: RowBatch, sides: np.ndarray) -> np.ndarray:
    """Return the distance between the sides' means over the largest deviation within the sides."""
    means = compute_means(batch.rows, sides)
    memberships = move_to_same_device(sides.swapaxes(1, 2).astype(means.dtype, order="C"), means)
    residuals = batch.rows * batch.mask[:, :, None] - memberships @ means
    scores = residuals @ compute_principal_axes(residuals, 1, create_rng("sketch"))
    variances = to_host(compute_squared_norms(scores[:, :, 0])) / batch.counts
    return np.sqrt(to_host(compute_squared_norms(means[:, 1] - means[:, 0])) / (variances + 1e-30))


def apply_splits(data: Dataset, splits: list[Split]) -> PerRow:
    """Return each row's code, or k + 1 + i on the smaller side of split i. It takes one pass."""
    positions = np.full(data.n_clusters + 1, -1)
    positions[[split.code for split in splits]] = np.arange(len(splits))
    planes = np.array([[*split.normal, split.threshold] for split in splits])
    assign = partial(_assign_sides, CoordinateMap(data), positions, planes)
    return to_host(map_blocks(data, "splitting", assign, [np.int32])[0])


def _assign_sides(
    convert: CoordinateMap, positions: np.ndarray, planes: np.ndarray, block: RowBlock
) -> list[Array]:
    device, codes = block.device, block.codes.astype(np.int32)
    splits, planes = device.asarray(positions)[codes], device.asarray(planes)
    selected = device.xp.flatnonzero(splits >= 0)
    for tile in device.split_into_tiles(len(selected), 8 * block.raw_rows.shape[1]):
        rows = selected[tile]
        coordinates = convert(device, block.raw_rows[move_to_same_device(rows, block.raw_rows)])
        plane = planes[splits[rows]]
        is_moved = (coordinates * plane[:, :-1]).sum(axis=1) > plane[:, -1]
        codes[rows] = device.xp.where(is_moved, len(positions) + splits[rows], codes[rows])
    return [codes]
