"""Indices, k-means and preprocessing, applied to a `Dataset`."""

from collections.abc import Callable
from typing import Concatenate, NamedTuple

import numpy as np

from gpu_clustval._engine.dataset import Dataset
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._indices.silhouette.api import (
    SilhouetteResult,
    build_result,
    compute_row_silhouettes,
)
from gpu_clustval._statistics import feature_statistics, preprocessing
from gpu_clustval._statistics.kmeans.fitting import KMeans
from gpu_clustval._statistics.kmeans.rows import KMeansRows
from gpu_clustval._statistics.neighbors import search
from gpu_clustval._statistics.per_row import move_per_row
from gpu_clustval._statistics.preprocessing import Preprocessing
from gpu_clustval._statistics.statistics import Statistics


class RowSilhouettes(NamedTuple):
    """The per-row arrays are on the device that `reduce_per_row` uses."""

    result: SilhouetteResult
    values: PerRow
    neighbors: PerRow  # the code of each row's nearest other cluster
    is_exact: bool


def compute_index[**Arguments, Result](
    data: Dataset,
    function: Callable[Concatenate[Statistics, Arguments], Result],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> Result:
    """Call a function from `_indices`, such as `Index.score`, on the cached statistics."""
    return function(data.statistics, *args, **kwargs)


def compute_silhouette(data: Dataset, tolerance: float | None = None) -> RowSilhouettes:
    """Return every row's silhouette, exact or with an rms error of at most `tolerance`."""
    stats = data.statistics
    rows = compute_row_silhouettes(stats, tolerance)
    values, neighbors = (move_per_row(stats.executor, column) for column in rows[:2])
    return RowSilhouettes(build_result(stats, *rows), values, neighbors, rows.error is None)


def find_neighbors(
    data: Dataset,
    n_neighbors: int,
    queries: np.ndarray | None = None,
    targets: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and distances of each query's nearest targets other than itself.

    `queries` and `targets` are sorted row indices, by default those of all rows.
    """
    return search.find_neighbors(data.statistics, n_neighbors, queries, targets)


def fit_kmeans(
    data: Dataset, k: int, rng: np.random.Generator, n_init: int = 3, max_iter: int = 300
) -> Dataset:
    """Return the rows labeled by the best of `n_init` k-means fits, which depend only on `rng`."""
    return data.with_labels(_create_kmeans(data, rng).fit(k, n_init, max_iter), noise=())


def refine_kmeans(fit: Dataset, max_iter: int = 300) -> Dataset:
    """Continue a mini-batch fit with Lloyd iterations over all rows."""
    k, kmeans = fit.n_clusters, _create_kmeans(fit, fit.create_rng("k-means"))
    return fit.with_codes(kmeans.refine(fit.codes % k, k, max_iter), fit.clusters)


def uses_mini_batches(data: Dataset, k: int) -> bool:
    return _create_kmeans(data, data.create_rng("k-means")).uses_mini_batches(k)


def _create_kmeans(data: Dataset, rng: np.random.Generator) -> KMeans:
    data = data.unlabeled
    data.kmeans_rows = data.kmeans_rows or KMeansRows(data.statistics)
    return KMeans(data.kmeans_rows, rng)


def fit_preprocessing(data: Dataset, scale: str | None, pca: float | None) -> Preprocessing:
    """Validate `scale=` and `pca=`, and fit them to all rows."""
    return preprocessing.fit_preprocessing(data.prepared, scale, pca)


def fit_projection(data: Dataset, n_components: int) -> Preprocessing:
    """Fit a projection on the principal axes, under any metric that has features."""
    identity = Preprocessing(data.n_features)
    return preprocessing.add_projection(identity, data.unlabeled.statistics, n_components)


def describe_dominance(data: Dataset, fitted: Preprocessing) -> list[str]:
    """Return a note if one feature dominates the distances. `data` is the output of `fitted`."""
    if fitted.scale is None and fitted.pca is None:
        return feature_statistics.describe_dominant_feature(data.statistics)
    return list(fitted.dominance)


def compute_feature_ranges(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's minimum and maximum, noise included."""
    return feature_statistics.compute_feature_ranges(data.statistics)


def compute_feature_scales(data: Dataset) -> np.ndarray:
    """Return each feature's standard deviation, noise included, or 1 if it is constant."""
    return feature_statistics.compute_centers_and_scales(data.statistics, "standard")[1]
