"""Whether a clustering has structure: the rows form groups, and the labels follow those groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpu_clustval._engine import (
    Array,
    Dataset,
    Device,
    compute_moments,
    compute_squared_norms,
    draw_sample,
    find_nearest,
    get_namespace,
    move_to_same_device,
    split_evenly,
    to_host,
)
from gpu_clustval._workflows.advice.association import (
    are_neighbors_associated,
    find_associated_clusters,
)
from gpu_clustval._workflows.advice.batches import (
    RowBatch,
    center_rows,
    center_sample,
    clip_norms,
    compute_norms,
    compute_squared_distances,
    dither_rows,
)
from gpu_clustval._workflows.advice.dispersion import exceeds_rate_distortion_bound, run_permanova
from gpu_clustval._workflows.advice.projections import (
    build_group_masks,
    compute_principal_components,
    fit_discriminants,
    project_on_discriminants,
)
from gpu_clustval._workflows.advice.samples import (
    MIN_OVERALL_ROWS,
    CoordinateSample,
    compute_median_size,
    draw_overall_sample,
)
from gpu_clustval._workflows.advice.unimodality import (
    GroupedLines,
    Minima,
    SortedLines,
    run_log_concavity_test,
    run_spacings_test,
)

_MIN_DISTINCT_ROWS = 50  # with fewer, the tests have too little power for a negative result
_MIN_ROWS_PER_CLUSTER = 4
_N_PROBES, _N_PROBED_GROUPS, _NEIGHBORHOOD_SIZE, _N_COMPONENTS = 128, 12, 32, 32
# Evidence is a log-likelihood ratio. Each pair has the thresholds of weak and of clear evidence.
_SPACINGS_EVIDENCE, _CONCAVITY_EVIDENCE = (2.5, 4.0), (4.5, 6.0)
_MIN_ISOLATION_EVIDENCE, _MIN_CONCAVITY_EVIDENCE = 2.5, 3.0
_VALLEY_DEPTH = 0.8
_MIN_CLUMPED_FRACTION, _MIN_CLUMP_NEIGHBORS = 0.15, 3
# Below this accuracy, the labels do not partition the space, as those of a cut cloud do.
_MIN_PARTITION_ACCURACY, _N_ACCURACY_ROWS = 0.7, 400
_MAX_LINEAR_ERROR = 0.05
_MAX_LOW_DIMENSION = 10  # a line in so few features cannot overfit
_MIN_ROW_BYTES = 1024  # the temporaries of `run_spacings_test` for one value of a line


@dataclass(frozen=True)
class Structure:
    has_structure: bool | None  # None if it could not be assessed, or the evidence is weak
    evidence: str
    is_weak: bool = False

    @property
    def caveats(self) -> list[str]:
        """The evidence, if it is a reason not to trust the clusters."""
        return [self.evidence] if self.has_structure is False or self.is_weak else []


class _Lines(NamedTuple):
    """Projections of the same rows on several lines."""

    values: Array  # (lines, rows)
    mask: Array  # (lines, rows): the rows that count
    codes: np.ndarray  # (rows,)
    is_cylinder: bool = False  # only the rows near each line count


def assess_structure(data: Dataset, sample: CoordinateSample | None = None) -> Structure:
    """Test a labeling on the `sample` of `draw_overall_sample`. The fastest test is first."""
    k, sample, rng = (
        data.n_clusters,
        sample or draw_overall_sample(data),
        data.create_rng("structure"),
    )
    if not data.metric.has_coordinates:
        return _report_unassessed(f"that needs coordinates, and the metric is {data.metric.name}")
    if sample is None or k < 2:
        return Structure(False, "No structure was found: there are fewer than two clusters.")
    if len(np.unique(sample.codes[sample.codes < k])) < 2:
        return _report_unassessed("a sample holds rows of only one cluster")
    n_sampled, n_distinct = len(sample.codes), sample.n_distinct
    if _are_isolated(center_sample(sample.coordinates), sample.codes, k, rng):
        return _report_structure("most clusters are isolated")
    if not sample.is_coarse:
        sample = sample.select_independent_rows(data)
    device, codes = sample.device, sample.codes
    if _are_clumped(center_sample(sample.coordinates), codes, k, rng):
        return _report_structure("rows have closer neighbors than in one random cloud")

    rows = center_rows(dither_rows(RowBatch.from_rows(sample.coordinates))).rows[0]
    is_spherical = _is_spherical(sample.coordinates)
    spacings = _compute_spacings_evidence(device, rows, codes, k, is_spherical, rng)
    if spacings > _SPACINGS_EVIDENCE[1]:
        return _report_structure("density minima separate the clusters")
    scores = clip_norms(RowBatch.from_rows(compute_principal_components(rows, _N_COMPONENTS)), 0.9)[
        0
    ]
    scores -= scores.mean(axis=0)
    concavity = 0.0
    if not (is_spherical and rows.shape[1] <= _MAX_LOW_DIMENSION):  # the null is a solid cloud
        if exceeds_rate_distortion_bound(scores, codes):
            return _report_structure("the clusters are tighter than any partition of one cloud")
        run_test = partial(_compute_concavity_evidence, device, rows, codes, k, rng)
        if 0 < (concavity := run_test()) <= _CONCAVITY_EVIDENCE[1]:  # it varies with the folds
            concavity = (concavity + run_test() + run_test()) / 3
    if concavity > _CONCAVITY_EVIDENCE[1]:
        return _report_structure("the density falls between the clusters, though they overlap")
    if concavity > _CONCAVITY_EVIDENCE[0] or spacings > _SPACINGS_EVIDENCE[0]:
        reason = "the density minimum between the clusters is barely significant"
        return Structure(None, f"The evidence of structure is weak: {reason}.", is_weak=True)

    if n_distinct < _MIN_DISTINCT_ROWS:
        return _report_unassessed(f"there are too few distinct rows ({n_distinct})")
    rate = n_sampled / data.n_rows
    if rate < 0.9 and rate * compute_median_size(data) < _MIN_ROWS_PER_CLUSTER:
        return _report_unassessed(f"a sample of {n_sampled:,} rows holds too few of most clusters")
    if not run_permanova(scores, codes, rng):
        return Structure(
            False,
            "No structure was found: the cluster means differ no more than with shuffled labels. "
            "Check that the labels are in the rows' order.",
        )
    if _compute_centroid_accuracy(data, rng) < _MIN_PARTITION_ACCURACY:
        reason = "the cluster means differ, but the clusters overlap or intersect too much to test"
        return Structure(None, f"The evidence of structure is weak: {reason}.", is_weak=True)
    return Structure(
        False,
        "No structure was found: no density minimum separates these clusters, and a partition of "
        "one random cloud can be as tight. There may still be groups that overlap, have too few "
        "rows, or differ from these labels.",
    )


def _report_structure(reason: str) -> Structure:
    return Structure(True, f"The structure is real: {reason}.")


def _report_unassessed(reason: str) -> Structure:
    return Structure(None, f"Whether the structure is real was not assessed: {reason}.")


def _compute_centroid_accuracy(data: Dataset, rng: np.random.Generator) -> float:
    """Return the fraction of some rows that are nearest to their own cluster's centroid."""
    sample = draw_sample(data, rng, size=_N_ACCURACY_ROWS, on_device=True)
    nearest = find_nearest(data.device, compute_moments(data).centroids, sample.raw_rows)[0]
    return float(np.mean(to_host(nearest) == sample.codes))


def _select_probes(codes: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return the positions of random rows, taken from the clusters in round-robin order."""
    shuffled = rng.permutation(np.flatnonzero(codes < k))
    order = codes[shuffled].argsort(kind="stable")
    sorted_codes, ranks = codes[shuffled][order], np.empty_like(order)
    ranks[order] = np.arange(len(order)) - sorted_codes.searchsorted(sorted_codes)
    return shuffled[ranks.argsort(kind="stable")[:_N_PROBES]]


def _are_isolated(rows: Array, codes: np.ndarray, k: int, rng: np.random.Generator) -> bool:
    """Return whether, in most clusters, all rows are nearer to a probe than any other row is.

    This needs few rows. Even on a line, m uniform rows lie within 1 / t of the distance to the next
    one only with probability t ** -m.
    """
    if 2 * np.count_nonzero(codes == k) > len(codes):
        return False  # the few tightest groups of any cloud are isolated
    xp, probes = get_namespace(rows), _select_probes(codes, k, rng)
    squares = compute_squared_distances(rows[move_to_same_device(probes, rows)], rows)
    is_same = move_to_same_device(codes[probes, None], rows) == move_to_same_device(codes, rows)
    farthest = to_host(xp.where(is_same, squares, 0).max(axis=1)).astype(np.float64)
    nearest = to_host(xp.where(is_same, np.inf, squares).min(axis=1)).astype(np.float64)
    margins = np.log((nearest + 1e-12) / (farthest + 1e-12)) / 2 - np.log(1.2)
    is_isolated = (np.bincount(codes)[codes[probes]] - 1) * margins > _MIN_ISOLATION_EVIDENCE
    clusters = np.unique(codes[probes], return_inverse=True)[1]
    return bool(np.mean(2 * np.bincount(clusters, is_isolated) > np.bincount(clusters)) > 0.5)


def _are_clumped(rows: Array, codes: np.ndarray, k: int, rng: np.random.Generator) -> bool:
    """Return whether many rows have several neighbors whose cosine exceeds the universal threshold.

    In an elliptical cloud, the largest of a row's m cosines is under sqrt(2 log m) standard
    deviations. Skewed features violate that bound, so the fraction is compared with that of rows
    with independently resampled features. The labels must be associated with such neighbors.
    """
    xp, norms, probes = (
        get_namespace(rows),
        compute_norms(rows) + 1e-30,
        _select_probes(codes, k, rng),
    )

    def threshold_cosines(queries: Array) -> tuple[Array, np.ndarray]:
        """Return the (queries, rows) mask of neighbors, and how many each query has."""
        cosines = queries @ rows.T / norms
        cosines /= compute_norms(queries)[:, None] + 1e-30
        cosines *= cosines <= 0.999  # not the row itself, or its duplicates
        limits = xp.sqrt(compute_squared_norms(cosines) * float(2 * np.log(len(rows)) / len(rows)))
        is_neighbor = cosines > limits[:, None]
        return is_neighbor, to_host(is_neighbor.sum(axis=1))

    is_neighbor, counts = threshold_cosines(rows[move_to_same_device(probes, rows)])
    is_clumped = counts >= _MIN_CLUMP_NEIGHBORS
    if (excess := is_clumped.mean() - _MIN_CLUMPED_FRACTION) <= 0:
        return False
    donors = move_to_same_device(rng.integers(len(rows), size=(len(probes), rows.shape[1])), rows)
    null_counts = threshold_cosines(xp.take_along_axis(rows, donors, axis=0))[1]
    if excess <= 2 * np.mean(null_counts >= _MIN_CLUMP_NEIGHBORS):
        return False
    is_neighbor &= move_to_same_device(codes[probes, None], rows) == move_to_same_device(
        codes, rows
    )
    agreements = to_host(is_neighbor.sum(axis=1))[is_clumped] / counts[is_clumped]
    return are_neighbors_associated(agreements, codes[probes[is_clumped]], codes)


def _is_spherical(coordinates: Array) -> bool:
    """Return whether the rows have equal norms and widely different directions."""
    subset = coordinates[:MIN_OVERALL_ROWS:8].astype(np.float64)
    squares, mean = to_host(compute_squared_norms(subset)), to_host(subset.mean(axis=0))
    return bool(np.ptp(squares) < 0.01 * squares.max() and mean @ mean < 0.9 * squares.max())


def _compute_spacings_evidence(
    device: Device,
    rows: Array,
    codes: np.ndarray,
    k: int,
    is_spherical: bool,
    rng: np.random.Generator,
) -> float:
    """Return the best evidence of a density minimum that the labels follow, or the first clear."""
    best, are_curved = _SPACINGS_EVIDENCE[0], cache(partial(_are_curved, rows, codes))
    for lines in _iter_lines(device, rows, codes, k, is_spherical, rng):
        minima = run_spacings_test(lines.values, lines.mask, _VALLEY_DEPTH)
        for evidence, pair in _iter_associated_minima(minima, lines, best):
            # A cylinder may cross a hole between clusters that touch elsewhere. If a hyperplane
            # separates them, a minimum between them shows without a cylinder.
            if not lines.is_cylinder or are_curved(*pair):
                best = evidence
                break
        if best > _SPACINGS_EVIDENCE[1]:
            break
    return best


def _iter_associated_minima(
    minima: Minima, lines: _Lines, min_evidence: float
) -> Iterator[tuple[float, tuple[int, int]]]:
    """Yield the evidence and the two clusters of each associated minimum, best first."""
    for line in (-minima.evidence).argsort(kind="stable").tolist():
        if minima.evidence[line] <= min_evidence:
            return
        included = to_host(lines.mask[line])
        is_below = to_host(lines.values[line])[included] < minima.positions[line]
        if pair := find_associated_clusters(is_below, lines.codes[included]):
            yield float(minima.evidence[line]), pair


def _are_curved(rows: Array, codes: np.ndarray, first: int, second: int) -> bool:
    """Return whether Fisher's discriminant fails to separate two clusters."""
    positions = [np.flatnonzero(codes == code) for code in (first, second)]
    batch = RowBatch.from_indices(rows, [np.concatenate(positions)])
    groups = build_group_masks(batch, np.array([len(positions[0])]))
    lines = GroupedLines.from_masks(project_on_discriminants(batch, groups, fisher=True), groups)
    return bool(lines.compute_threshold_errors()[0] > _MAX_LINEAR_ERROR)


def _iter_lines(
    device: Device,
    rows: Array,
    codes: np.ndarray,
    k: int,
    is_spherical: bool,
    rng: np.random.Generator,
) -> Iterator[_Lines]:
    """Yield distances and projections that are unimodal if the rows are one cloud.

    The labels only suggest the lines. Each takes all rows of a convex region, because two clusters
    by themselves have a density minimum wherever they touch.
    """
    xp = device.xp
    is_circle = is_spherical and np.linalg.matrix_rank(to_host(rows[:_N_PROBES, :4]), tol=1e-3) <= 2
    train = test = rng.permutation(len(rows))
    if rows.shape[1] > _MAX_LOW_DIMENSION:
        train, test = train[::2], train[1::2]
    train_rows, test_rows = rows[device.asarray(train)], rows[device.asarray(test)]
    test_squares = compute_squared_norms(test_rows)
    members = _select_groups(train_rows, codes[train], k, rng)
    for tile in _split_groups(device, test_rows, len(members)):
        inside = [np.flatnonzero(mask) for mask in members[tile]]
        outside = [np.flatnonzero(~mask)[: MIN_OVERALL_ROWS // 4] for mask in members[tile]]
        positions = list(map(np.concatenate, zip(outside, inside, strict=True)))
        batch = RowBatch.from_indices(train_rows, positions)
        groups = build_group_masks(batch, np.array(list(map(len, outside))))
        means, directions = fit_discriminants(batch, groups, fisher=False)
        centers = (
            train_rows[device.asarray(members[tile].argmax(axis=1))] if is_circle else means[:, 1]
        )
        magnitudes = test_squares + compute_squared_norms(centers)[:, None]
        squares = xp.maximum(magnitudes - 2 * (centers @ test_rows.T), 0)
        yield _Lines(xp.sqrt(squares), xp.ones(squares.shape, bool), codes[test])
        if not is_spherical:  # a cylinder around the line shows the minima between curved clusters
            axial = directions @ test_rows.T - (directions * centers).sum(axis=1, keepdims=True)
            radial = squares - axial * axial
            limits = abs(xp.sort(radial, axis=1)[:, (len(test) - 1) // 5, None])
            yield _Lines(axial, radial <= limits + 1e-4 * magnitudes, codes[test], is_cylinder=True)


def _select_groups(rows: Array, codes: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return masks of some clusters, and then of neighborhoods, which find minima on curves."""
    sizes = np.bincount(codes, minlength=k)[:k]
    present = np.flatnonzero((sizes >= 2) & (sizes < len(rows)))
    clusters = codes == rng.permutation(present)[:_N_PROBED_GROUPS, None]
    if len(rows) <= 2 * _NEIGHBORHOOD_SIZE:
        return clusters
    squares = compute_squared_distances(rows[:_N_PROBED_GROUPS], rows)
    nearest = to_host(get_namespace(rows).argsort(squares, axis=1)[:, :_NEIGHBORHOOD_SIZE])
    neighborhoods = np.zeros(squares.shape, bool)
    np.put_along_axis(neighborhoods, nearest, True, axis=1)
    return np.vstack([clusters, neighborhoods])


def _split_groups(device: Device, rows: Array, n_groups: int) -> list[slice]:
    group_bytes = len(rows) * max(rows.shape[1] * rows.dtype.itemsize, _MIN_ROW_BYTES)
    return split_evenly(0, n_groups, device.tile_bytes // group_bytes)


def _compute_concavity_evidence(
    device: Device, rows: Array, codes: np.ndarray, k: int, rng: np.random.Generator
) -> float:
    """Return the best evidence against log-concavity, on lines from clusters to the other rows."""
    subset = rng.permutation(len(rows))[:MIN_OVERALL_ROWS]
    rows, codes = rows[device.asarray(subset)], codes[subset]
    sizes = np.bincount(codes, minlength=k)[:k]
    largest = (-sizes).argsort(kind="stable")[:_N_PROBED_GROUPS]
    penalty = np.log(len(largest) / 2)  # Bonferroni's, for the number of lines
    largest = largest[np.minimum(sizes, len(rows) - sizes)[largest] >= _MIN_ROWS_PER_CLUSTER]
    if not len(largest):
        return 0.0
    lines = []
    for tile in _split_groups(device, rows, len(largest)):
        orders = (codes != largest[tile, None]).argsort(axis=1, kind="stable")
        batch = RowBatch.from_indices(rows, list(orders))
        groups = build_group_masks(batch, sizes[largest[tile]])
        for fisher in (False, True):
            projected = project_on_discriminants(batch, groups, fisher)
            lines.append(np.take_along_axis(projected, orders.argsort(axis=1), axis=1))
    values = np.concatenate(lines)
    mask = np.ones(values.shape, bool)
    minima = run_log_concavity_test(SortedLines.from_mask(values, mask))
    minima.evidence[:] -= penalty
    associated = _iter_associated_minima(
        minima, _Lines(values, mask, codes), _MIN_CONCAVITY_EVIDENCE
    )
    return next((evidence for evidence, _ in associated), 0.0)
