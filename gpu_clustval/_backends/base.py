"""The interface between the indices and the hardware.

An `Array` is on the backend, and an `np.ndarray` on the host. `offsets` is always on the host, so
that planning needs no synchronization. Segment i is `offsets[i]:offsets[i + 1]`, and may be empty.
Every reduction runs in a fixed order, so equal calls give bitwise equal results.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import ArrayRecord
from gpu_clustval._backends.neighbors import Neighbors, NeighborSearch, search_tiles
from gpu_clustval._backends.segments import SegmentSlice

type Array = Any
type Reduction = Literal["sum", "min", "max"]

REDUCTION_IDENTITIES = {"sum": 0.0, "min": np.inf, "max": -np.inf}


@dataclass(frozen=True)
class Distance:
    """The function of two rows that a tile contains.

    `kind` is euclidean, sqeuclidean, manhattan, chebyshev, minkowski (of order `p`), hamming (the
    fraction of features that differ), jaccard (nonzero is true; 0 for two zero rows), haversine,
    squared_dot (the square of the dot product), or host: `pairwise(a, b)`, on the CPU only.
    """

    kind: str
    p: float = 2.0
    pairwise: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True)
class TreeRules:
    """The choices in which implementations of DBCV differ."""

    squared_cores: bool = True  # a core distance is a power mean of squares, not of distances
    lowest_parent: bool = False  # tied edges go to the lowest parent index, not the earliest added


DBCV_RULES = TreeRules()  # as in its authors' code


@dataclass(frozen=True)
class SortedRows(ArrayRecord):
    """Rows sorted by cluster, with one segment for each cluster."""

    rows: Array  # (n, d) float32 or float64, C order; CSR on the CPU, and 16-bit on a GPU
    offsets: np.ndarray  # (k + 1,) int64, from 0 to n
    centroids: Array  # (k, d) dense, in the arithmetic's dtype: near each cluster's mean
    weights: Array | None = None  # (n,) float64

    @property
    def sizes(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def slice_rows(self, span: SegmentSlice) -> "SortedRows":
        """Return the rows in `span`, without a copy."""
        rows, offsets = slice(span.start, span.stop), span.get_local_offsets(self.offsets)
        weights = None if self.weights is None else self.weights[rows]
        return SortedRows(self.rows[rows], offsets, self.centroids[span.first : span.last], weights)


@dataclass(frozen=True)
class QueryList:
    """Pairs of a query row and a target cluster, grouped by the cluster."""

    rows: Array  # (entries,) int64, into the queries
    offsets: np.ndarray  # (k + 1,) int64: segment c of `rows` is reduced over cluster c


class CentroidSearch(NamedTuple):
    """The centroids `anchors + shifts`, both (k, d) float64, of a nearest-centroid search."""

    anchors: Array
    shifts: Array | None = None
    offsets: Array | None = None  # (k,) float64, not negative: added to the squared distances
    tie_tolerance: float = 0  # the first centroid within this fraction of the nearest is taken
    needs_squares: bool = True  # otherwise `NearestCentroids.squares` may be upper bounds


class NearestCentroids(NamedTuple):
    """For each row. The squared distances are float64, and include the offsets."""

    indices: Array  # int32; -1 where the shortlist of centroids overflowed
    squares: Array
    assigned_squares: Array  # to the row's assigned centroid, or 0 if it has none
    runner_up_squares: Array  # a lower bound for all the other centroids


@dataclass(frozen=True)
class Hardware:
    """The parameters of a backend for block sizes and the cost model."""

    tile_bytes: int  # the size of a temporary at which array code is fastest
    max_cross_rows: int  # the maximum rows on one side of a `compute_cross_sums` call
    tile_rows: int  # the cost of a cluster is that of its size rounded up to a multiple of this
    call_cost: float  # the fixed cost of one array call, in float32 multiply-adds of a tile
    element_cost: float  # likewise, the cost of one element of an elementwise call
    batch_cost: float  # likewise, about a second's work
    thread_fraction: float = 1  # of `batch_cost`, for one thread
    product_cost: float = 1  # one multiply-add of a plain matrix product
    transfer_byte_cost: float = 0  # moving one byte to or from the host
    host_cholesky_cost: float = 0  # times d^3: the time of a Cholesky factorization on the host

    def with_memory_limit(self, memory: int, strict: bool) -> "Hardware":
        """Return a copy whose `tile_bytes` is a small fraction of `memory`."""
        tile_bytes = min(self.tile_bytes, memory // (128 if strict else 64))
        return replace(self, tile_bytes=max(tile_bytes, 1024))


def compute_near_pair_threshold(dtype: np.dtype, n_features: int) -> float:
    """Return the fraction of |u|^2 below which |u|^2 + |r|^2 - 2 u.r is recomputed from u - r.

    The product's rounding error grows as sqrt(d) * eps * |u|^2, so this caps the relative error of
    a distance that is kept.
    """
    return min(0.25, n_features**0.5 / (128 if dtype == np.float32 else 1024))


class Backend(ABC):
    """One call's access to a CPU or GPU. Instances can be pickled, for Dask workers."""

    name: str
    xp: Any
    hardware: Hardware
    has_own_memory: bool  # its arrays need a host-device transfer
    # Its Euclidean reductions read float16 and `BFLOAT16_BITS` rows, and compute in float32.
    takes_16_bit_rows = False
    # Its float32 distances meet the accuracy contract only as a mean over many distinct rows.
    float32_needs_averaging = False

    def limit_temporaries(self, memory: int, strict: bool) -> None:
        """Size tiles and scratch for `memory` bytes. `strict` means that the user set the limit."""
        self.hardware = self.hardware.with_memory_limit(memory, strict)

    @abstractmethod
    def activate(self) -> AbstractContextManager[object]:
        """Return the re-entrant context for all work. Its exit frees threads and scratch memory."""

    @abstractmethod
    def asarray(self, array: Any) -> Array:
        """Return a NumPy or CuPy array on this backend, in its own dtype and in C order."""

    def astype(self, array: Array, dtype: Any) -> Array:
        """Convert a backend array to float32 or float64. The result may be `array` itself."""
        return array.astype(dtype, copy=False)

    @abstractmethod
    def get_free_memory(self) -> int:
        """Return the bytes that this backend could still allocate."""

    @abstractmethod
    def estimate_pair_cost(self, n_features: int, kind: str, dtype: Any) -> float:
        """Return the cost of one pair in a sum of distances, in the units of `Hardware`."""

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` in order, in parallel if the backend has threads."""
        return map(function, items)

    @abstractmethod
    def group_codes(self, codes: Array, n_groups: int) -> tuple[Array, np.ndarray]:
        """Return the stable int64 order that sorts codes in [0, n_groups), and their offsets."""

    @abstractmethod
    def reduce_segments(self, values: Array, offsets: np.ndarray, reduction: Reduction) -> Array:
        """Reduce floats of shape (n,) or (n, m) over segments of the first axis, in float64.

        An empty segment gives the reduction's identity.
        """

    @abstractmethod
    def compute_label_sums(
        self, rows: Array, order: Array, offsets: np.ndarray, anchors: Array, weights: Array | None
    ) -> tuple[Array, Array]:
        """Return each segment's sums of w * r, (k, d), and of w * |r|^2, (k,), all in float64.

        Segment c holds `rows[order[offsets[c]:offsets[c + 1]]]`, and r is such a row minus the
        float64 `anchors[c]`. `weights` is indexed as `rows` is. NaN and inf propagate.
        """

    @abstractmethod
    def compute_centroid_distances(
        self,
        rows: Array,
        order: Array,
        offsets: np.ndarray,
        anchors: Array,
        shifts: Array,
        distance: Distance,
    ) -> Array:
        """Return the float64 distance of `rows[order[i]]` to its centroid, for i < `offsets[-1]`.

        Centroid c is `anchors[c] + shifts[c]`, both float64. It must not be rounded to the rows'
        dtype before the subtraction; the differences may be.
        """

    @abstractmethod
    def compute_distances(self, a: Array, b: Array, distance: Distance) -> Array:
        """Return the tile of distances from each row of `a` to each row of `b`, in their dtype."""

    @abstractmethod
    def reduce_to_clusters(
        self,
        queries: Array,
        targets: SortedRows,
        work: QueryList,
        distance: Distance,
        reduction: Reduction = "sum",
    ) -> Array:
        """Reduce, for each entry of `work`, the distances from its row to its cluster's rows.

        Returns float64. A sum is weighted by `targets.weights`. For a minimum or a maximum they
        are core distances instead: max(distance, core distance) is reduced.
        """

    def normalize_rows(self, rows: Array) -> tuple[Array, Array] | None:
        """Return the float64 unit rows and the squared norms of float32 or 16-bit rows.

        Returns None if the caller's own array calls are as fast.
        """
        return None

    def find_nearest_centroids(
        self, rows: Array, search: CentroidSearch, assigned: Array | None = None
    ) -> NearestCentroids | None:
        """Return each row's nearest centroid other than its `assigned` one, with no (n, k) array.

        Returns None if the caller's own matrix product is as fast.
        """
        return None

    def find_neighbors(
        self,
        queries: Array,
        targets: Array,
        search: NeighborSearch,
        progress_callback: Callable[[float], None],
    ) -> Neighbors:
        """Return each query's nearest targets, in the order that `select_nearest` defines.

        There are at least `search.n_neighbors` targets, and `queries` may be `targets`. No target
        is excluded. Distances are computed in float64, for rows of any dtype.
        """

        def compute_tile(rows: slice, columns: slice) -> Array:
            a, b = self.astype(queries[rows], np.float64), self.astype(targets[columns], np.float64)
            return self.compute_distances(a, b, search.distance)

        shape = queries.shape[0], targets.shape[0]
        row_values = 1 + targets.size // shape[1]  # a sparse array's size counts stored values
        return search_tiles(self, compute_tile, shape, row_values, search, progress_callback)

    def get_max_intra_cluster_rows(self, n_features: int) -> int:
        """Return the row limit of `compute_intra_cluster_sums`, or 0 if that is no faster."""
        return 0

    def compute_intra_cluster_sums(
        self, points: SortedRows, distance: Distance, progress_callback: Callable[[float], None]
    ) -> Array:
        """Return each row's weighted float64 sum of distances to the rows of its own cluster."""
        all_rows = QueryList(self.xp.arange(points.rows.shape[0]), points.offsets)
        sums = self.reduce_to_clusters(points.rows, points, all_rows, distance)
        progress_callback(1)
        return sums

    @abstractmethod
    def compute_cross_sums(
        self, a: SortedRows, b: SortedRows, distance: Distance
    ) -> tuple[Array, Array]:
        """Return weighted float64 sums of distances, computing each distance once.

        The first, (clusters of b, rows of a), is from each row of `a` to each cluster of `b`; the
        second, (clusters of a, rows of b), is the reverse. `a` may be `b`.
        """

    @abstractmethod
    def compute_minimum_spanning_trees(
        self,
        rows: Array,
        order: Array,
        offsets: np.ndarray,
        distance: Distance,
        memory: int,
        progress_callback: Callable[[float], None],
        rules: TreeRules = DBCV_RULES,
    ) -> tuple[Array, Array, Array]:
        """Return the core distance, parent and edge length of each of the float64 `rows[order]`.

        Prim's algorithm runs on each segment under mutual reachability, in squared distances. It
        starts at the first row, which is its own parent, and takes the first of equal edges. It may
        store `memory` bytes of distances. `progress_callback` receives each finished fraction.
        """
