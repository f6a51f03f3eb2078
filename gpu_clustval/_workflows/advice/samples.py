"""Samples of the rows as dense Euclidean coordinates.

Sample sizes depend on the data only. A memory limit changes how many passes draw them, and whether
they are tested on the GPU or on the host.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Array, Dataset, Device, move_to_same_device, to_host
from gpu_clustval._inputs.options import create_rng
from gpu_clustval._workflows.advice.batches import RowBatch, pad_indices
from gpu_clustval._workflows.advice.near_duplicates import (
    compute_max_group_sizes,
    find_near_duplicates,
)

MAX_FEATURES = 1024  # wider rows are hashed to this many features
MIN_CLUSTER_ROWS = 100  # the sample of each cluster, however many are tested
_TOTAL_CLUSTER_ROWS = 20_000
MIN_OVERALL_ROWS, _MAX_OVERALL_ROWS, _MAX_OVERALL_VALUES = 2000, 50_000, 1 << 21
_MEDIAN_CLUSTER_ROWS = 16
_MIN_PASS_BYTES, _MAX_PASS_BYTES = 1 << 21, 1 << 28
_MIN_ROW_VALUES = 256  # bounds the temporaries of a row, even if it has one feature
_MAX_NEAR_DUPLICATE_ROWS = 2500  # in one search, which is quadratic
_MIN_DISTINCT_ROWS, _MIN_DISTINCT_FRACTION = 16, 0.8


class CoordinateMap:
    """A picklable function from raw rows to at most `MAX_FEATURES` dense, scaled coordinates."""

    def __init__(self, data: Dataset) -> None:
        self._transform = engine.build_coordinate_map(data)
        self.n_features = 3 if data.metric.is_geographic else min(data.n_features, MAX_FEATURES)
        # On the sphere, float32 would round nearby points to a grid.
        self.dtype = np.dtype(np.float64) if data.metric.is_geographic else data.dtype
        rng = create_rng("feature hashing")
        self._signs = rng.choice(np.array([-1, 1], np.int8), data.n_features)
        self._permutation = rng.permutation(data.n_features)

    def __call__(self, device: Device, raw_rows: Array) -> Array:
        n_rows, n_features = raw_rows.shape
        coordinates = device.xp.empty((n_rows, self.n_features), self.dtype)
        stays_sparse = n_rows and engine.is_sparse(self._transform(device, raw_rows[:1]))
        for tile in device.split_into_tiles(
            n_rows, 8 * (MAX_FEATURES if stays_sparse else n_features)
        ):
            rows = self._transform(device, raw_rows[tile]).astype(self.dtype, copy=False)
            coordinates[tile] = engine.to_dense(self._hash_features(rows))
        return coordinates

    def _hash_features(self, rows: Array) -> Array:
        """Return the CountSketch of wide rows, which preserves distances in expectation."""
        n_features = rows.shape[1]
        if n_features <= MAX_FEATURES:
            return rows
        if engine.is_sparse(rows):
            from scipy.sparse import csr_array

            positions = self._permutation, np.arange(n_features) % MAX_FEATURES
            return rows @ csr_array((self._signs, positions), (n_features, MAX_FEATURES))
        terms = rows.take(move_to_same_device(self._permutation, rows), axis=1)
        terms *= move_to_same_device(self._signs, rows)
        sums = terms[:, :MAX_FEATURES]
        for start in range(MAX_FEATURES, n_features, MAX_FEATURES):
            chunk = terms[:, start : start + MAX_FEATURES]
            sums[:, : chunk.shape[1]] += chunk
        return sums


@dataclass(frozen=True, eq=False)
class CoordinateSample:
    """Sampled rows in row order. `indices` and `codes` are on the host."""

    device: Device
    coordinates: Array
    indices: np.ndarray
    codes: np.ndarray

    @classmethod
    def draw(cls, data: Dataset, rates: np.ndarray, purpose: str) -> "CoordinateSample":
        """Draw each row with the probability `rates[code]` times its weight."""
        convert = CoordinateMap(data)
        n_rows = np.minimum(rates[: data.n_clusters] * data.totals, data.sizes).sum()
        n_bytes = int(n_rows) * convert.n_features * convert.dtype.itemsize
        on_device = not data.device.is_gpu or data.grant_memory(1 / 5, n_bytes) >= n_bytes
        device, rng = data.device if on_device else Device.for_host(), data.create_rng(purpose)
        sample = engine.draw_sample(
            data, rng, rates=rates, by_weight=True, on_device=on_device, convert=convert
        )
        return cls(device, device.asarray(sample.raw_rows), sample.indices, sample.codes)

    @cached_property
    def _half_ids(self) -> np.ndarray:
        """(2, n_rows) integers that are equal where the rows' first, or second, halves are."""
        rows, (n_rows, n_features) = self.coordinates, self.coordinates.shape
        weights = create_rng("row hashing").random(n_features).astype(rows.dtype)
        weights, keys = move_to_same_device(weights, rows), np.empty((2, n_rows))
        middle = -(-n_features // 2)
        with np.errstate(all="ignore"):
            for tile in self.device.split_into_tiles(n_rows, 8 * n_features):
                terms = rows[tile] * weights
                keys[0, tile] = to_host(terms[:, :middle].sum(axis=1))
                keys[1, tile] = to_host(terms[:, middle:].sum(axis=1))
        return np.array([np.unique(half, return_inverse=True)[1] for half in keys])

    @cached_property
    def _row_ids(self) -> np.ndarray:
        first, second = self._half_ids
        return np.unique(first * len(first) + second, return_inverse=True)[1]

    @property
    def n_distinct(self) -> int:
        return int(self._row_ids.max(initial=-1)) + 1

    @cached_property
    def is_coarse(self) -> bool:
        """Whether rows are equal by coincidence, as on a grid: their halves then repeat more."""
        if self.n_distinct < _MIN_DISTINCT_ROWS:
            return True
        n_halves = self._half_ids.max() + 1
        if self.coordinates.shape[1] == 1:  # on a grid, the steps between values repeat
            n_halves = len(np.unique(np.diff(np.unique(to_host(self.coordinates)))))
        return bool(n_halves < _MIN_DISTINCT_FRACTION * self.n_distinct)

    def find_distinct_rows(self) -> np.ndarray:
        """Return the position of the first copy of each row in each cluster.

        Duplicates are not independent observations, and would leak across the folds of a cross-fit.
        """
        keys = self.codes * np.int64(self.n_distinct) + self._row_ids
        return np.sort(np.unique(keys, return_index=True)[1])

    def shuffle_rows(self, data: Dataset, positions: np.ndarray) -> np.ndarray:
        """Return `positions` in a random order that does not depend on the other sampled rows."""
        seed = int(data.create_rng("shuffling").integers(1 << 62))
        keys = engine.hash_to_uniforms(self.indices[positions].astype(np.int64), seed)
        return positions[keys.argsort(kind="stable")]

    def drop_near_duplicates(
        self, row_lists: list[np.ndarray], max_sizes: np.ndarray
    ) -> list[np.ndarray]:
        """Keep one row of each group of up to `max_sizes` near-duplicates in each shuffled list."""
        results, lengths = list(row_lists), np.array(list(map(len, row_lists)))
        searched = np.flatnonzero((max_sizes >= 2) & (lengths <= _MAX_NEAR_DUPLICATE_ROWS))
        for tests, batch, positions in self.iter_batches([row_lists[i] for i in searched]):
            is_kept = batch.host_mask & ~find_near_duplicates(batch, max_sizes[searched[tests]])
            for i, rows, mask in zip(searched[tests], positions, is_kept, strict=True):
                results[i] = rows[mask]
        return results

    def select_independent_rows(self, data: Dataset) -> "CoordinateSample":
        """Drop duplicates and near-duplicates. A search by cluster would favor some labels."""
        kept = self.shuffle_rows(data, self.find_distinct_rows())
        counts = np.bincount(self.codes[kept], minlength=data.n_clusters)[: data.n_clusters]
        max_sizes = np.median(compute_max_group_sizes(counts, data.sizes), keepdims=True)
        [kept] = self.drop_near_duplicates([kept], max_sizes)
        return self.take(np.sort(kept)) if len(kept) < len(self.codes) else self

    def take(self, positions: np.ndarray) -> "CoordinateSample":
        rows = self.coordinates[move_to_same_device(positions, self.coordinates)]
        return replace(
            self, coordinates=rows, indices=self.indices[positions], codes=self.codes[positions]
        )

    def iter_batches(
        self, row_lists: list[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, RowBatch, np.ndarray]]:
        """Yield indices into `row_lists`, about one tile of their rows, and the padded lists.

        Sorting the lists by length minimizes the padding.
        """
        rows, lengths = self.coordinates, np.array(list(map(len, row_lists)), int)
        row_bytes = max(rows.shape[1], _MIN_ROW_VALUES) * rows.dtype.itemsize
        remaining = (-lengths).argsort(kind="stable")
        while len(remaining):
            size = max(1, self.device.tile_bytes // (row_bytes * int(lengths[remaining[0]])))
            tests, remaining = remaining[:size], remaining[size:]
            positions = [row_lists[test] for test in tests]
            yield tests, RowBatch.from_indices(rows, positions), pad_indices(positions)


def compute_median_size(data: Dataset) -> int:
    return int(np.sort(data.sizes)[(data.n_clusters - 1) // 2])


def draw_overall_sample(data: Dataset) -> CoordinateSample | None:
    """Sample all rows, noise included, at one rate. Return None if there are no coordinates."""
    if not (data.n_clusters and data.metric.has_coordinates):
        return None
    n_rows = min(
        _MEDIAN_CLUSTER_ROWS * data.n_rows // compute_median_size(data),
        _MAX_OVERALL_VALUES // min(data.n_features, MAX_FEATURES),
        _MAX_OVERALL_ROWS,
    )
    rate = (
        min(max(n_rows, MIN_OVERALL_ROWS) / data.n_rows, 1) * data.sizes.sum() / data.totals.sum()
    )
    return CoordinateSample.draw(data, np.full(data.n_clusters + 1, rate), "structure sample")


class ClusterBatch(NamedTuple):
    """Tests on one cluster or on a pair. A test holds its clusters' shuffled rows in sequence."""

    tests: np.ndarray  # the tests' positions in the `codes` of `iter_batches`
    batch: RowBatch
    counts: np.ndarray  # (tests, clusters of a test)
    indices: np.ndarray  # (tests, length): row indices in X


@dataclass(frozen=True)
class ClusterSampler:
    data: Dataset
    keeps_duplicates: bool = False

    def iter_batches(self, codes: np.ndarray, max_rows: int) -> Iterator[ClusterBatch]:
        """Yield a test for each row of `codes`, with up to about `max_rows` of each cluster."""
        data = self.data
        if not len(codes):
            return
        quota = np.clip(_TOTAL_CLUSTER_ROWS // codes.size, MIN_CLUSTER_ROWS, max_rows)
        test_bytes = np.minimum(data.sizes, quota)[codes].sum(axis=1) * data.dtype.itemsize
        test_bytes *= min(data.n_features, MAX_FEATURES)
        pass_bytes = max(data.grant_memory(1 / 6, _MAX_PASS_BYTES), _MIN_PASS_BYTES)
        passes = test_bytes.cumsum() // pass_bytes
        for tests in np.split(np.arange(len(codes)), np.flatnonzero(np.diff(passes)) + 1):
            rates = np.zeros(data.n_clusters)
            rates[codes[tests]] = quota / data.totals[codes[tests]]
            sample = CoordinateSample.draw(data, rates, "cluster samples")
            for batch in self._split_into_batches(sample, codes[tests]):
                yield batch._replace(tests=tests[batch.tests])

    def _split_into_batches(
        self, sample: CoordinateSample, codes: np.ndarray
    ) -> Iterator[ClusterBatch]:
        data, all_rows = self.data, np.arange(len(sample.codes))
        kept = all_rows if self.keeps_duplicates else sample.find_distinct_rows()
        kept = sample.shuffle_rows(data, kept)
        order, offsets = Device.for_host().group(sample.codes[kept], data.n_clusters)
        cluster_rows = np.split(kept[order], offsets[1:-1])
        if not self.keeps_duplicates:
            max_sizes = compute_max_group_sizes(np.diff(offsets), data.sizes)
            cluster_rows = sample.drop_near_duplicates(cluster_rows, max_sizes)
        counts = np.array([len(rows) for rows in cluster_rows])[codes]
        tested = np.flatnonzero(counts.min(axis=1) > 0)
        row_lists = [np.concatenate([cluster_rows[code] for code in codes[i]]) for i in tested]
        for tests, batch, positions in sample.iter_batches(row_lists):
            yield ClusterBatch(
                tested[tests], batch, counts[tested[tests]], sample.indices[positions]
            )
