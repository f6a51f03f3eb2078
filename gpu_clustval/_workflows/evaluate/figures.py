"""A report's figures, and the samples that it keeps to draw them without reading the rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Array, Dataset, RowBlock, RowSilhouettes, to_host
from gpu_clustval._indices.davies_bouldin import DaviesBouldinResult
from gpu_clustval._indices.silhouette.api import SilhouetteResult
from gpu_clustval._rendering import svg
from gpu_clustval._rendering.charts import Band, compute_leaf_order
from gpu_clustval._rendering.formatting import to_builtin
from gpu_clustval._rendering.pages import Figure
from gpu_clustval._workflows.advice.batches import center_sample
from gpu_clustval._workflows.advice.projections import compute_principal_components
from gpu_clustval._workflows.advice.samples import CoordinateSample

_MAX_MAP_ROWS = 2000
_MAX_FULL_MATRIX_CLUSTERS, _N_SIMILAR_CLUSTERS = 100, 30
_TOTAL_SILHOUETTES, _SILHOUETTES_PER_CLUSTER = 200_000, (30, 3000)
_N_EXTREME_BANDS = 12


@dataclass(frozen=True, eq=False)
class ClusterMap:
    points: np.ndarray  # (m, 2) the first principal components of sampled rows, in no unit
    codes: np.ndarray

    @classmethod
    def from_sample(cls, data: Dataset, sample: CoordinateSample | None) -> "ClusterMap | None":
        if sample is None or not len(sample.codes):
            return None
        positions = data.create_rng("map").permutation(len(sample.codes))[:_MAX_MAP_ROWS]
        rows = center_sample(sample.take(positions).coordinates).astype(np.float32, copy=False)
        points = compute_principal_components(rows, 2)
        points = np.pad(points, [(0, 0), (0, 2 - points.shape[1])]).astype(np.float32)
        return cls(points, sample.codes[positions])

    def draw_figure(self, labels: np.ndarray, n_rows: int) -> Figure:
        count = "All" if len(self.codes) == n_rows else f"{len(self.codes):,} of the"
        caption = (
            f"{count} {n_rows:,} rows, on their first two principal components. "
            "Clusters that overlap here may be separated in other directions."
        )
        picture = svg.draw_cluster_map(self.points, self.codes, _format_labels(labels))
        return Figure("Map of the rows", picture, caption)


@dataclass(frozen=True, eq=False)
class Similarity:
    """Davies-Bouldin's similarity matrix of all clusters or, of many, the most similar ones."""

    clusters: np.ndarray
    matrix: np.ndarray

    @classmethod
    def from_result(cls, data: Dataset, result: DaviesBouldinResult | None) -> "Similarity | None":
        if result is None or data.n_clusters < 2 or not data.metric.has_features:
            return None
        codes = np.arange(data.n_clusters)
        if len(codes) > _MAX_FULL_MATRIX_CLUSTERS:
            # Similarity is symmetric, so a cluster's partner ranks at least as high as it does.
            codes = (-result.worst_ratio).argsort(kind="stable")[:_N_SIMILAR_CLUSTERS]
        scatter, separations = (
            result.scatter[codes],
            engine.compute_centroid_separations(data, codes),
        )
        with np.errstate(all="ignore"):
            matrix = (scatter[:, None] + scatter) / separations
        np.fill_diagonal(matrix, 0)
        return cls(data.clusters[codes], np.where(np.isnan(matrix), np.inf, matrix))

    def draw_figure(self, n_clusters: int) -> Figure:
        order = compute_leaf_order(self.matrix)
        matrix = self.matrix[np.ix_(order, order)]
        pairs = matrix[np.triu_indices(len(matrix), 1)]
        # The color scale spans at least a factor of 2, so that small differences look small.
        high = pairs.max(where=np.isfinite(pairs), initial=1)
        low = min(pairs.min(), high / 2)
        caption = (
            "The sum of two clusters' radii over the distance between their centroids: darker is "
            "more similar. Similar clusters are adjacent, so a dark square is a group."
        )
        if len(matrix) < n_clusters:
            caption += f" These are the {len(matrix)} most similar of {n_clusters:,}."
        picture = svg.draw_heatmap(
            matrix, _format_labels(self.clusters[order]), low, high, "similarity"
        )
        return Figure("Cluster similarity", picture, caption)


@dataclass(frozen=True, eq=False)
class SilhouetteSample:
    """A sample of each cluster's values. A page may be drawn after Dask's workers have exited."""

    values: np.ndarray
    codes: np.ndarray

    @classmethod
    def draw(cls, data: Dataset, silhouettes: RowSilhouettes | None) -> "SilhouetteSample | None":
        if silhouettes is None or not data.n_clusters:
            return None
        quota = np.clip(_TOTAL_SILHOUETTES / data.n_clusters, *_SILHOUETTES_PER_CLUSTER)
        seed = int(data.create_rng("silhouette plot").integers(1 << 62))
        sample_block = partial(cls._sample_block, np.append(quota / data.sizes, 0), seed)
        return engine.reduce_per_row(data, sample_block, cls._concatenate, silhouettes.values)

    @classmethod
    def _sample_block(
        cls, rates: np.ndarray, seed: int, block: RowBlock, values: Array
    ) -> "SilhouetteSample":
        xp = block.device.xp
        keys = engine.hash_to_uniforms(xp.arange(block.start, block.start + len(values)), seed)
        rows = xp.flatnonzero(keys < xp.asarray(rates.astype(np.float32))[block.codes])
        return cls(to_host(values[rows]), to_host(block.codes[rows]))

    def _concatenate(self, other: "SilhouetteSample") -> "SilhouetteSample":
        return SilhouetteSample(
            np.append(self.values, other.values), np.append(self.codes, other.codes)
        )

    def split_by_cluster(self, n_clusters: int) -> list[np.ndarray]:
        order, offsets = engine.Device.for_host().group(self.codes, n_clusters + 1)
        return np.split(self.values[order], offsets[1:-1])[:-1]

    def draw_figure(self, result: SilhouetteResult) -> Figure:
        groups, names = self.split_by_cluster(len(result.clusters)), _format_labels(result.clusters)
        best_first = (-result.cluster_scores).argsort(kind="stable")
        bands = [Band(names[i], int(result.sizes[i]), groups[i]) for i in best_first]
        middle = slice(_N_EXTREME_BANDS, -_N_EXTREME_BANDS)
        caption = (
            "Each band holds the sorted silhouettes of a cluster's rows, and the best cluster is "
            "on top. Red rows are nearer to another cluster."
        )
        if len(bands[middle]) > 1:
            bands[middle] = [_pool_bands(bands[middle])]
            caption += " Only the best and the weakest have bands of their own."
        return Figure("Silhouette plot", svg.draw_silhouettes(bands, result.score), caption)


def _pool_bands(bands: Sequence[Band]) -> Band:
    """Return one band for many clusters, each weighted by its size."""
    values = np.concatenate([band.values for band in bands])
    counts = np.array([len(band.values) for band in bands])
    sizes = np.array([band.size for band in bands])
    weights = np.repeat(sizes / counts.clip(1), counts)
    quantiles = np.quantile(values, np.linspace(0, 1, 60), weights=weights, method="inverted_cdf")
    return Band(f"{len(bands):,} others", int(sizes.sum()), quantiles)


def _format_labels(labels: Iterable[Any]) -> list[str]:
    return [str(label) for label in to_builtin(labels)]
