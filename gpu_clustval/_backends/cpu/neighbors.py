"""Exact Euclidean nearest neighbors on the CPU: shortlists from float32 products, then float64.

Rows are split into compact blocks, and pairs of blocks are visited nearest first, so that each
query's limit tightens early. If the queries are the targets, one tile serves both of its blocks.
Distant pairs of blocks are pruned by their bounding balls, or prefiltered by the distances between
their leading principal components, which are lower bounds.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.base import Distance, compute_near_pair_threshold
from gpu_clustval._backends.cpu.shortlists import MAX_QUERIES, Margin, Shortlists
from gpu_clustval._backends.cpu.spatial_blocks import build_blocks, project_block
from gpu_clustval._backends.cpu.statistics import gather_rows
from gpu_clustval._backends.cpu.threads import Workers
from gpu_clustval._backends.cpu.tiles import ProductTiler
from gpu_clustval._backends.neighbors import Neighbors, NeighborSearch, select_nearest
from gpu_clustval._backends.products import compute_product_error_bound, to_right_factors
from gpu_clustval._backends.rowwise import compute_norms, compute_row_dots
from gpu_clustval._backends.segments import split_evenly

_FLOAT32 = np.dtype(np.float32)
_EUCLIDEAN, _SQUARED_EUCLIDEAN = Distance("euclidean"), Distance("sqeuclidean")
# float32 tiles need the data's extent in this range, and a relative error below this.
_MIN_EXTENT, _MAX_EXTENT, _MAX_TILE_ERROR = 2.0**-45, 2.0**55, 0.03
# From this width, a relative margin alone would make the shortlists several times too long.
_MIN_WIDE_FEATURES = 512
# The fraction of the pairs of blocks that are visited before the projection is fitted.
_NEAR_FRACTION = 0.1
# With fewer rows than this, in all and for each feature, a projection costs more than it saves.
_MIN_PROJECTED_ROWS, _MIN_ROWS_PER_FEATURE = 8192, 32
_PROBE_QUERIES, _PROBE_TARGETS = 128, 2048
# A pair that is measured from its differences costs as much as this many entries of a tile.
_DIRECT_PAIR_COST = 40
_CHUNK_VALUES = 1 << 16


class _Pairs(NamedTuple):
    """Some entries of a tile."""

    rows: np.ndarray
    columns: np.ndarray
    squares: np.ndarray


class ShortlistSearch:
    """One search of dense rows under the Euclidean distance or its square."""

    def __init__(
        self,
        workers: Workers,
        queries: np.ndarray,
        targets: np.ndarray,
        search: NeighborSearch,
        tile_bytes: int,
    ) -> None:
        self._workers, self._search = workers, search
        self._queries, self._targets, self._is_symmetric = queries, targets, queries is targets
        n_targets, n_features = targets.shape
        max_rows = min(MAX_QUERIES, math.isqrt(tile_bytes // 2), tile_bytes // n_features + 1)
        self._chunk_rows = min(_CHUNK_VALUES, tile_bytes // 2) // n_features
        split = partial(build_blocks, workers, max_rows=max_rows, bisect=len(queries) > max_rows)
        self._query_blocks = split(queries)
        self._target_blocks = self._query_blocks if self._is_symmetric else split(targets)
        self._centers = np.array([block.center for block in self._target_blocks], np.float64)
        self._radii = np.array([block.radius for block in self._target_blocks])
        self._tiler = ProductTiler(workers, _SQUARED_EUCLIDEAN, n_features, _FLOAT32)
        self._components: tuple[list[np.ndarray], list[np.ndarray]] | None = None

        # A product errs by at most `error` * (|u|^2 + |v|^2), with the norms' own rounding, and
        # |v|^2 <= 2 |u|^2 + 2 |u - v|^2. As near pairs are recomputed, that is a relative error.
        error = 1.5 * compute_product_error_bound(np, _FLOAT32, n_features)
        self._near_threshold = compute_near_pair_threshold(_FLOAT32, n_features)
        relative_error = error * (3 / self._near_threshold + 2)
        blocks = self._query_blocks + self._target_blocks
        extent = max(math.dist(block.center, self._centers[0]) + block.radius for block in blocks)
        self.suits_float32 = _MIN_EXTENT < extent < _MAX_EXTENT and relative_error < _MAX_TILE_ERROR
        offset = 8 * (n_features + 2) * float(np.finfo(_FLOAT32).tiny) + 2 * search.zero_tolerance
        margins = [Margin(1 + 2.2 * relative_error, offset)]
        self._is_wide = n_features >= _MIN_WIDE_FEATURES
        if self._is_wide and self.suits_float32:  # |u| is also at most its block's radius
            max_square = max(block.radius for block in self._query_blocks) ** 2
            margins.append(Margin(1 + 4.4 * error, offset + 6.6 * error * max_square))
        self._shortlists = [
            Shortlists(len(block.indices), n_targets, search.n_neighbors, margins)
            for block in self._query_blocks
        ]

    def find_neighbors(self, progress_callback: Callable[[float], None]) -> Neighbors:
        """Return the neighbors. A query whose shortlist overflowed has the indices -1."""
        n_blocks = len(self._query_blocks)
        n_tiles = n_blocks * ((n_blocks + 1) / 2 if self._is_symmetric else len(self._centers))
        sample = self._query_blocks[:: 1 + n_blocks // 16]
        distances = [compute_norms(self._centers - block.center, _EUCLIDEAN) for block in sample]
        cutoff = np.quantile(distances, _NEAR_FRACTION)
        # Every query has a limit after the first stage, and a tight one after the second.
        for stage in ("first", "near", "far"):
            if stage == "far":
                self._components = self._project_blocks()
            visit = partial(self._visit_blocks, stage, cutoff)
            for n_visited in self._workers.map(visit, range(n_blocks)):
                progress_callback(n_visited / n_tiles)
        self._components = None

        shape = len(self._queries), self._search.n_neighbors
        result = Neighbors(np.empty(shape, np.int64), np.empty(shape))
        partials = self._workers.map(self._measure_shortlists, range(n_blocks))
        for block, neighbors in zip(self._query_blocks, partials, strict=True):
            result.indices[block.indices], result.distances[block.indices] = neighbors
        return result

    def _visit_blocks(self, stage: str, cutoff: float, index: int) -> int:
        """Search one stage's target blocks for query block `index`, and return their number."""
        block, shortlists = self._query_blocks[index], self._shortlists[index]
        distances = compute_norms(self._centers - block.center, _EUCLIDEAN)
        if self._is_symmetric:  # the later blocks visit this one
            order = np.append(index, distances[:index].argsort())
        else:
            order = distances.argsort()
        n_near = max(1, np.count_nonzero(distances[order] <= cutoff))
        visited = {"first": order[:1], "near": order[1:n_near], "far": order[n_near:]}[stage]
        gaps = distances * (1 - 1e-9) - (self._radii + block.radius)
        lower_bounds = np.maximum(gaps[visited], 0) ** 2

        rows = gather_rows(self._workers, "queries", self._queries, block.indices)
        pack_queries = cache(partial(self._tiler.prepare_left, rows, block.center))
        if self._components is not None:
            components = self._components[0][index]
            factors, max_square = to_right_factors(components.copy()), components[:, -1].max()
        for other, lower_bound in zip(visited.tolist(), lower_bounds.tolist(), strict=True):
            sides = [shortlists]
            if self._is_symmetric and other != index:
                sides.append(self._shortlists[other])
            if all(lower_bound > side.max_limit for side in sides):
                continue
            targets, pairs = self._target_blocks[other].indices, None
            if self._components is not None:
                components = self._components[1][other]
                pairs = self._prefilter_pairs(rows, factors, max_square, targets, components, sides)
            if pairs is None:
                target_rows = gather_rows(self._workers, "targets", self._targets, targets)
                right = self._tiler.prepare_right(target_rows, block.center)
                pairs = self._select_pairs(self._tiler.compute_tile(pack_queries(), right), sides)
            positions, columns, squares = pairs
            shortlists.add(positions, targets.take(columns), squares)
            for mirror in sides[1:]:
                mirror.add(columns, block.indices.take(positions), squares)
        shortlists.compact()
        return len(visited)

    def _prefilter_pairs(
        self,
        rows: np.ndarray,
        factors: np.ndarray,
        max_square: float,
        targets: np.ndarray,
        components: np.ndarray,
        sides: list[Shortlists],
    ) -> _Pairs | None:
        """Return the pairs whose lower bound is within a limit, or None if they are too many."""
        tile = self._workers.get_scratch("tile", (len(rows), len(targets)), _FLOAT32)
        np.matmul(factors, components.T, out=tile)
        if (pairs := self._find_pairs(tile, sides, tile.size // _DIRECT_PAIR_COST)) is None:
            return None
        # With all components, a bound is within the relative error, unless the pair is near.
        threshold = np.inf
        if components.shape[1] - 2 == rows.shape[1] and not self._is_wide:
            threshold = self._near_threshold * (max_square + components[:, -1].max()) / 2
        inexact = np.flatnonzero(pairs.squares <= threshold)
        pairs.squares[inexact] = self._measure_pairs(
            rows, pairs.rows[inexact], targets[pairs.columns[inexact]], _SQUARED_EUCLIDEAN
        )
        return pairs

    def _select_pairs(self, tile: np.ndarray, sides: list[Shortlists]) -> _Pairs:
        """Return `_find_pairs`, after lowering the rows' limits if they are far too high."""
        k = self._search.n_neighbors
        is_unlimited = sides[0].max_limit == np.inf and k <= tile.shape[1]
        pairs = None if is_unlimited else self._find_pairs(tile, sides, 3 * k * len(tile))
        if pairs is None:
            sides[0].lower_limits(np.partition(tile, k - 1, axis=1)[:, k - 1])
            pairs = self._find_pairs(tile, sides, tile.size)
        assert pairs is not None
        return pairs

    def _find_pairs(
        self, tile: np.ndarray, sides: list[Shortlists], max_pairs: int
    ) -> _Pairs | None:
        """Return the entries within either side's limit, or None if they are too many."""
        scratch = partial(self._workers.get_scratch, shape=tile.shape, dtype=bool)
        is_candidate = np.less_equal(tile, sides[0].limits[:, None], out=scratch("row mask"))
        for mirror in sides[1:]:
            is_candidate |= np.less_equal(tile, mirror.limits, out=scratch("column mask"))
        cells = np.flatnonzero(is_candidate)
        if len(cells) > max_pairs:
            return None
        rows = cells // tile.shape[1]
        return _Pairs(rows, cells - rows * tile.shape[1], tile.take(cells))

    def _measure_pairs(
        self, rows: np.ndarray, positions: np.ndarray, targets: np.ndarray, distance: Distance
    ) -> np.ndarray:
        """Return the distances from `rows[positions]` to `targets`, in the dtype of `rows`."""
        values = np.empty(len(positions), rows.dtype)
        for chunk in split_evenly(0, len(positions), self._chunk_rows):
            differences = gather_rows(self._workers, "differences", rows, positions[chunk])
            differences -= gather_rows(self._workers, "targets", self._targets, targets[chunk])
            values[chunk] = compute_norms(differences, distance)
        return values

    def _measure_shortlists(self, index: int) -> Neighbors:
        """Return the neighbors of query block `index`, from float64 differences."""
        positions, targets = self._shortlists[index].pop_pairs()
        rows = self._queries[self._query_blocks[index].indices].astype(np.float64, copy=False)
        counts = np.bincount(positions, minlength=len(rows))
        is_filled = np.arange(counts.max(initial=self._search.n_neighbors)) < counts[:, None]
        indices, distances = np.full(is_filled.shape, -1), np.full(is_filled.shape, np.inf)
        indices[is_filled] = targets
        distances[is_filled] = self._measure_pairs(rows, positions, targets, self._search.distance)
        return select_nearest(distances, self._search, indices)

    def _project_blocks(self) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        """Return `project_block` of the query and target blocks, or None for too few rows."""
        n_targets, n_features = self._targets.shape
        min_rows = max(_MIN_PROJECTED_ROWS, _MIN_ROWS_PER_FEATURE * n_features)
        if min(len(self._queries), n_targets) < min_rows:
            return None
        sample = self._targets[:: n_targets // max(_PROBE_TARGETS, 4 * n_features)]
        center = sample.mean(axis=0, dtype=np.float64)
        sample = sample - center
        axes = np.linalg.eigh(sample.T @ sample)[1][:, ::-1].copy()
        probes = slice(None, None, len(self._queries) // _PROBE_QUERIES)
        limits = np.concatenate([shortlists.limits for shortlists in self._shortlists])[probes]
        indices = np.concatenate([block.indices for block in self._query_blocks])[probes]
        n_components = _choose_n_components(
            (self._queries[indices] - center) @ axes, sample[:_PROBE_TARGETS] @ axes, limits
        )
        axes = axes[:, :n_components].copy()
        project = partial(project_block, self._targets, center, axes)
        targets = list(self._workers.map(project, self._target_blocks))
        if self._is_symmetric:
            return targets, targets
        project = partial(project_block, self._queries, center, axes)
        return list(self._workers.map(project, self._query_blocks)), targets


def _choose_n_components(queries: np.ndarray, targets: np.ndarray, limits: np.ndarray) -> int:
    """Return the number of leading columns with the lowest estimated cost for each pair."""
    n_features, squares = queries.shape[1], np.zeros((len(queries), len(targets)))
    spans, pass_rates = split_evenly(0, n_features, max(4, n_features // 16)), []
    for span in spans:
        u, v = queries[:, span], targets[:, span]
        squares += compute_row_dots(u, u)[:, None] + compute_row_dots(v, v) - 2 * u @ v.T
        pass_rates.append((squares <= limits[:, None]).mean())
    # The pairs that pass on all columns are mostly in the near blocks, which are already done.
    direct_costs = (np.array(pass_rates) - pass_rates[-1]) * _DIRECT_PAIR_COST * (n_features + 32)
    costs = direct_costs + [span.stop for span in spans]
    return spans[costs.argmin()].stop
