"""The overall score, which ranks clusterings of any shape. docs/indices.md has its formula."""

import math
from operator import add
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._execution.executor import LabelBlock
from gpu_clustval._execution.memory import MemoryBudget
from gpu_clustval._execution.preparation import FEW_DISTANCES
from gpu_clustval._indices.base import Index, run_index
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options, Seed
from gpu_clustval._statistics.neighbors.distances import RowDistances
from gpu_clustval._statistics.neighbors.graph import N_NEIGHBORS, NeighborGraph, plan_graph_tiles
from gpu_clustval._statistics.neighbors.patches import (
    Queries,
    find_sampled_neighbors,
    gather_labels,
    sample_by_cluster,
)
from gpu_clustval._statistics.per_row import reduce_per_row
from gpu_clustval._statistics.statistics import Statistics, check_scorable

TERMS = ("community", "isolation", "separation")
SAMPLE_SIZE = 2048
# A cluster with fewer sampled rows is measured in a patch: a local graph of its rows and their
# surroundings, sampled at the rate that gives it this many rows.
MIN_SAMPLED_CLUSTER_SIZE = 32
MAX_PATCHES = 256
MIN_CLUSTER_FRACTION = 0.05
# Between these intrinsic dimensions, the community term moves from modularity to the map equation.
MAX_MODULARITY_DIMENSION, MIN_MAP_DIMENSION = 3, 4
# The map equation's gain, as a fraction of 16 bits, has the weight of three terms.
MAX_MAP_GAIN, MAP_WEIGHT = 16 * math.log(2), 3


def overall_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    random_state: Seed = 0,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    use_rep: str | None = None,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> float:
    """Compute the score by which `compare` ranks clusterings, convex or not.

    It is a weighted mean of three terms on the 10-nearest-neighbor graph. Community is the
    modularity or, above three intrinsic dimensions, the code length that the map equation saves.
    Isolation is the fraction of neighbors in the same cluster, adjusted for chance. Separation is
    the silhouette under the density-connectivity distance. Noise rows count as 0. The score is from
    0 to 1, and higher is better.

    It orders clusterings of the same rows. It does not test for structure, and is not comparable
    between data sets. Above 2,048 rows it is estimated from a seeded sample, in linear time.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    random_state : int, Generator, RandomState or None, default 0
        Seeds the sample, as in `compare`.
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    convention : {"default", "sklearn", "dataframe"}, optional
        Which library to follow in edge cases, such as noise or a single cluster.
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.
    memory_limit : int or str, optional
        The working memory, in bytes or as "2GB". By default, most of the free memory.
    progress : bool, optional
        Whether to show a progress bar. By default, after one second in a terminal or notebook.
    n_jobs : int, optional
        The maximum number of CPU threads. By default, the BLAS thread count.
    **metric_kwargs
        Keyword arguments of the metric, such as `p=` for "minkowski".

    Returns
    -------
    float
        The score. It is at most the fraction of rows that are not noise.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    compare : Ranks several clusterings by this score, and reports its terms.
    silhouette_score : Exact, for convex clusters, with no penalty for noise.
    dbcv_score : Exact, for clusters that density minima separate.

    References
    ----------
    M. Newman and M. Girvan, "Finding and evaluating community structure in networks", Physical
    Review E 69, 2004.

    M. Rosvall and C. T. Bergstrom, "Maps of random walks on complex networks reveal community
    structure", PNAS 105(4), 2008.

    A. Beer, L. Krieger, P. Weber and others, the DISCO index, arXiv:2503.00127, 2025.

    Examples
    --------
    >>> X = [0, 1, 2, 10, 11, 12]
    >>> round(overall_score(X, [0, 0, 0, 1, 1, 1]), 2)
    0.79
    >>> round(overall_score(X, [0, 0, -1, 1, 1, -1]), 2)
    0.29
    """
    options = Options.from_arguments(locals())
    return run_index(_compute_overall, X, labels, options, INDEX.cost)


def _compute_overall(stats: Statistics) -> float:
    return SampledGraph(stats).compute_score(stats).score if check_scorable(stats) else 0.0


class OverallScore(NamedTuple):
    """The three terms are means over the clustered rows, already multiplied by their weights."""

    coverage: float  # the fraction of the weight that is not noise
    community: float
    isolation: float
    separation: float
    term_weight: float  # of isolation, and of separation
    balance_penalty: float  # what the score would gain if the balance factor were 1
    standard_error: float  # from measuring only `MAX_PATCHES` of the small clusters

    @property
    def score(self) -> float:
        return max(0.0, self.coverage * (self.community + self.isolation + self.separation))


class _ClusterMeans(NamedTuple):
    """Means over the rows of each cluster, in each sample of a graph."""

    samples: np.ndarray
    codes: np.ndarray
    purity: np.ndarray  # the fraction of a row's neighbors that are in its cluster
    cohesion: np.ndarray  # the fraction of its cluster that intra-cluster links connect it to
    separation: np.ndarray  # its silhouette under the density-connectivity distance

    def select(self, mask: np.ndarray) -> "_ClusterMeans":
        return _ClusterMeans(*(column[mask] for column in self))


def _concatenate(parts: list[_ClusterMeans]) -> _ClusterMeans:
    return _ClusterMeans(*map(np.concatenate, zip(*parts, strict=True)))


class SampledGraph:
    """The neighbor graph of a uniform sample. It ignores the labels, so all labelings share it."""

    def __init__(self, stats: Statistics) -> None:
        rng, n_rows = stats.create_rng("overall score"), stats.clustering.n_rows
        self._distances, self._seed = RowDistances(stats), int(rng.integers(1 << 62))
        n_weighted, self._total_weight = reduce_per_row(stats.executor, _sum_weights, add)
        self._rate = min(1.0, SAMPLE_SIZE / n_weighted)
        drawn = rng.choice(n_rows, round(self._rate * n_rows), replace=False)
        indices = np.sort(drawn)
        has_weight = gather_labels(stats.executor, indices)[1] > 0
        self._indices = indices[has_weight]
        self._draw_order = drawn.argsort()[has_weight].argsort()
        [(_, self._graph)] = self._distances.build_graphs([self._indices])
        dimensions = MAX_MODULARITY_DIMENSION, MIN_MAP_DIMENSION
        dimension = _estimate_intrinsic_dimension(self._graph.radii)
        self._map_fraction = float(np.interp(dimension, dimensions, (0, 1)))

    def compute_score(self, stats: Statistics) -> OverallScore:
        """Score a labeling that is not degenerate."""
        fractions = stats.clustering.totals / self._total_weight
        codes, weights = gather_labels(stats.executor, self._indices)
        means = _compute_cluster_means(stats, self._graph, codes, weights)
        # Each cluster's probability of being measured, and the fraction of the rows it represents.
        probabilities, masses = np.ones(len(fractions)), fractions
        is_small = stats.clustering.sizes * self._rate < MIN_SAMPLED_CLUSTER_SIZE
        in_small, small_mass = np.append(is_small, False)[codes], fractions[is_small].sum()
        if self._rate < 1 and small_mass > MIN_CLUSTER_FRACTION and in_small.any():
            rows = self._draw_order[in_small[self._draw_order]]
            patched, rate = self._sample_patches(stats, rows, codes[rows])
            means = _concatenate([patched, means.select(~is_small[means.codes])])
            probabilities[is_small] = 1 - (1 - rate) ** stats.clustering.sizes[is_small]
            masses = fractions / probabilities  # the Hájek estimator
            masses[is_small] *= small_mass / masses[patched.codes].sum()
        masses, variance_factors = masses[means.codes], 1 - probabilities[means.codes]
        terms, balance = _compute_terms(means, fractions[means.codes], masses, self._map_fraction)
        term_weight = 1 / (3 + (MAP_WEIGHT - 1) * self._map_fraction)
        balanced = term_weight * terms * [np.ones(len(masses)), balance, balance]
        coverage = float(f"{fractions.sum():.12g}")  # exactly 1 without noise, despite rounding
        community, isolation, separation = (balanced @ masses / coverage).tolist()
        residuals = masses * (balanced.sum(axis=0) - (community + isolation + separation))
        error = float(np.sqrt(variance_factors @ residuals**2))
        penalty = float((term_weight * terms - balanced).sum(axis=0) @ masses)
        return OverallScore(coverage, community, isolation, separation, term_weight, penalty, error)

    def _sample_patches(
        self, stats: Statistics, rows: np.ndarray, codes: np.ndarray
    ) -> tuple[_ClusterMeans, float]:
        """Measure the first `MAX_PATCHES` clusters among the shuffled sample positions `rows`.

        Also return the fraction of all rows that was drawn before another cluster appeared.
        """
        firsts = np.sort(np.unique(codes, return_index=True)[1])
        n_used = firsts[MAX_PATCHES] if len(firsts) > MAX_PATCHES else len(rows)
        firsts = firsts[:MAX_PATCHES]
        firsts = firsts[rows[firsts].argsort()]
        means = self._measure_patches(stats, self._indices[rows[firsts]], codes[firsts])
        return means, self._rate * n_used / len(rows)

    def _measure_patches(
        self, stats: Statistics, centers: np.ndarray, clusters: np.ndarray
    ) -> _ClusterMeans:
        """Measure each of `clusters` in its own patch. `centers` holds a row index of each."""
        executor, sizes = stats.executor, stats.clustering.sizes
        rates = np.zeros(len(sizes) + 1)
        rates[clusters] = np.minimum(1, MIN_SAMPLED_CLUSTER_SIZE / sizes[clusters])
        members = np.union1d(sample_by_cluster(executor, rates, self._seed), centers)
        member_codes = gather_labels(executor, members)[0]
        # With the members' neighbors, their edges equal those of the full sample at that rate. The
        # rows around the center reach other clusters, however distant.
        neighbors, surroundings = find_sampled_neighbors(
            self._distances,
            [
                Queries(members, rates[member_codes], N_NEIGHBORS + 1),
                Queries(centers, rates[clusters], 3 * MIN_SAMPLED_CLUSTER_SIZE),
            ],
            self._seed,
        )
        patches = [  # each member is its own first neighbor
            np.union1d(neighbors[member_codes == cluster], surrounding)
            for cluster, surrounding in zip(clusters, surroundings, strict=True)
        ]
        indices = np.unique(np.concatenate(patches))
        codes, weights = gather_labels(executor, indices)
        parts = []
        for batch, graph in self._distances.build_graphs(patches):
            positions = indices.searchsorted(np.concatenate(patches[batch]))
            means = _compute_cluster_means(stats, graph, codes[positions], weights[positions])
            parts.append(means.select(means.codes == clusters[batch][means.samples]))
        return _concatenate(parts)


def _sum_weights(block: LabelBlock) -> np.ndarray:
    """Return the number of positive weights, and their sum."""
    if block.weights is None:
        return np.array([len(block.codes)] * 2, np.float64)
    return np.array([float((block.weights > 0).sum()), float(block.weights.sum())])


def _estimate_intrinsic_dimension(radii: np.ndarray) -> float:
    """Return d from E[log(r10 / r4)] = (1/4 + ... + 1/9) / d, for the neighbor distances `radii`.

    Unlike the nearest neighbor's distance, r4 is insensitive to near-duplicate rows. The result is
    0 for a graph too small to have `N_NEIGHBORS` neighbors.
    """
    if len(radii) <= N_NEIGHBORS**2:
        return 0.0
    mean_log_ratio = np.diff(np.log(radii.clip(np.finfo(float).tiny))).mean()
    return sum(1 / rank for rank in range(4, N_NEIGHBORS)) / max(mean_log_ratio, 1e-9)


def _compute_terms(
    means: _ClusterMeans, fractions: np.ndarray, masses: np.ndarray, map_fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3, n_clusters) `TERMS`, and the balance factor of the last two."""
    from scipy.special import xlogy

    modularity, exits = means.purity - fractions, (1 - means.purity).clip(0)
    # Each cluster's part of the one-level minus the two-level code length, per unit of its mass.
    map_gain = (
        2 * xlogy(exits, exits * fractions)
        - xlogy(1 + exits, (1 + exits) * fractions)
        - xlogy(exits, masses @ exits)
    )
    map_term = MAP_WEIGHT * np.minimum(map_gain / MAX_MAP_GAIN, 1)
    community = means.cohesion * ((1 - map_fraction) * modularity + map_fraction * map_term)
    isolation = modularity / np.maximum(1 - fractions, np.finfo(float).eps)
    # Splitting off a few outliers would otherwise give the rest a perfect isolation.
    internal_edges = masses * means.purity
    balance = np.clip((internal_edges.sum() - internal_edges) / MIN_CLUSTER_FRACTION, 0, 1)
    return np.array([community, isolation, means.separation]), balance


class _Cells(NamedTuple):
    """A cell is the rows of one cluster at one point. Without duplicates it is one row."""

    points: np.ndarray
    groups: np.ndarray  # a group is the rows of one cluster in one sample
    weights: np.ndarray


def _compute_cluster_means(
    stats: Statistics, graph: NeighborGraph, codes: np.ndarray, weights: np.ndarray
) -> _ClusterMeans:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    k, point_weights = stats.clustering.n_clusters, np.bincount(graph.points, weights)
    row_points, row_weights = graph.points[codes < k], weights[codes < k]
    keys, row_groups = np.unique(
        graph.samples[row_points] * k + codes[codes < k], return_inverse=True
    )
    if not len(keys):
        return _ClusterMeans(keys, keys, *np.zeros((3, 0)))
    cell_keys, row_cells = np.unique(row_points * len(keys) + row_groups, return_inverse=True)
    points, groups = np.divmod(cell_keys, len(keys))
    cells = _Cells(points, groups, np.bincount(row_cells, row_weights))
    totals, fractions = np.bincount(groups, cells.weights), cells.weights / point_weights[points]

    composition = csr_array((fractions, (points, groups)), (len(point_weights), len(keys)))
    purity = (graph.neighbors @ composition)[points, groups]
    purity /= np.diff(graph.neighbors.indptr)[points]
    # The copies of a frequent row are each other's neighbors, and may form a cluster.
    sample_weights = np.bincount(graph.samples, point_weights)[graph.samples[points]]
    min_weights = np.maximum(N_NEIGHBORS, MIN_CLUSTER_FRACTION * sample_weights)
    is_frequent = point_weights[points] > min_weights
    purity[is_frequent] = fractions[is_frequent]

    links = graph.links[points][:, points].tocoo()
    links.data = groups[links.row] == groups[links.col]
    links.eliminate_zeros()
    components = connected_components(links, directed=False)[1]
    cohesion = np.bincount(components, cells.weights)[components] / totals[groups]

    intra, nearest = _compute_connectivity_distances(graph, cells, keys // k, stats.context.memory)
    other_weights = totals[groups] - cells.weights
    intra /= np.where(other_weights > 0, other_weights, 1)
    larger = np.maximum(intra, nearest)
    is_defined = ((other_weights > 0) | is_frequent) & (larger > 0) & np.isfinite(nearest)
    separation = np.divide(nearest - intra, larger, out=np.zeros(len(points)), where=is_defined)
    sums = [np.bincount(groups, cells.weights * each) for each in (purity, cohesion, separation)]
    return _ClusterMeans(*np.divmod(keys, k), *(sums / totals))


def _compute_connectivity_distances(
    graph: NeighborGraph, cells: _Cells, group_samples: np.ndarray, memory: MemoryBudget
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's distance sum to its own group, and its least mean distance to another.

    The distance is density-connectivity. The second is infinite if the sample has no other group.
    """
    xp, point_count, cell_count = memory.backend.xp, len(graph.heights), len(cells.points)
    group_columns = np.arange(len(group_samples)) - group_samples.searchsorted(group_samples)
    columns = group_columns[cells.groups]
    # Multiples of these have exact sums in any order. A parallel scan's rounding error would
    # otherwise be multiplied by the distance to a far noise row.
    quanta = np.spacing(2 * np.bincount(columns, cells.weights))[columns]
    cell_weights = np.maximum(np.rint(cells.weights / quanta), 1) * quanta
    totals = np.zeros((graph.samples[-1] + 1, group_columns.max() + 1))
    totals[group_samples, group_columns] = np.bincount(cells.groups, cell_weights)
    points, samples = xp.asarray(cells.points), xp.asarray(graph.samples[cells.points])
    intra, nearest = np.empty(cell_count), xp.full(cell_count, np.inf)
    for tile in plan_graph_tiles(memory, totals.shape[1], max(point_count, cell_count)):
        members = np.flatnonzero((tile.start <= columns) & (columns < tile.stop))
        rows, assigned_columns = xp.asarray(members), xp.asarray(columns[members] - tile.start)
        weights = xp.zeros((point_count, tile.stop - tile.start))
        weights[points[rows], assigned_columns] = xp.asarray(cell_weights[members])
        sums = graph.sum_connectivity_distances(weights).take(points, axis=0)
        intra[members] = to_host(sums[rows, assigned_columns])
        sums[rows, assigned_columns] = np.inf
        with np.errstate(invalid="ignore"):  # 0 / 0 where a sample has fewer groups
            sums /= xp.asarray(totals[:, tile]).take(samples, axis=0)
        xp.minimum(nearest, xp.fmin(sums, np.inf, out=sums).min(axis=1), out=nearest)
    return intra, to_host(nearest)


INDEX = Index("overall", "Overall score", 0, 1, True, _compute_overall, FEW_DISTANCES)
