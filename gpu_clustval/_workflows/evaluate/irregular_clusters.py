"""Tiny and catch-all clusters, which give many rows a negative silhouette."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpu_clustval._engine import Dataset, RowSilhouettes, cross_tabulate, sum_by_cluster
from gpu_clustval._workflows.evaluate.verdict import format_clusters

_MAX_TINY_SIZE, _MAX_TINY_FRACTION = 3, 0.1  # in rows, and of the mean cluster's weight
_MIN_NEGATIVE_FRACTION, _MAX_WIDE_SILHOUETTE = 0.9, -0.02
_MAX_NEIGHBOR_FRACTION = 0.8


@dataclass(frozen=True)
class IrregularClusters:
    """Masks by code."""

    is_tiny: np.ndarray
    is_wide: np.ndarray  # nearly all of its rows are nearer to other clusters
    is_catch_all: np.ndarray  # wide, with several nearest clusters; an outer ring has one

    @classmethod
    def from_silhouettes(cls, data: Dataset, silhouettes: RowSilhouettes) -> "IrregularClusters":
        k, scores = data.n_clusters, silhouettes.result.cluster_scores
        is_tiny = data.sizes <= _MAX_TINY_SIZE
        is_tiny &= data.totals <= _MAX_TINY_FRACTION * data.totals.sum() / k
        cells, counts = cross_tabulate(data, silhouettes.neighbors, k)
        codes, others = np.divmod(cells, k + 1)
        is_dominant = counts > _MAX_NEIGHBOR_FRACTION * np.append(data.sizes, np.inf)[codes]
        has_one_neighbor = np.isin(np.arange(k), codes[is_dominant])
        # A tiny cluster at the center of another makes all of that cluster's silhouettes negative.
        is_host = np.isin(np.arange(k), codes[is_dominant & np.append(is_tiny, False)[others]])
        negative_fractions = sum_by_cluster(data, silhouettes.values < 0) / data.totals
        is_wide = (negative_fractions > _MIN_NEGATIVE_FRACTION) & (scores < _MAX_WIDE_SILHOUETTE)
        is_wide &= ~is_tiny & ~is_host
        return cls(is_tiny, is_wide, is_wide & ~has_one_neighbor)

    def iter_notes(self, data: Dataset) -> Iterator[str]:
        if self.is_wide.any():
            yield (
                f"Over {_MIN_NEGATIVE_FRACTION:.0%} of the rows of "
                f"{_format_by_size(data, self.is_wide)} are nearer to other clusters, as in a "
                "catch-all cluster or an outer ring. If they are unrelated, label them as noise."
            )
        if self.is_tiny.any():
            yield (
                f"Singleton, or at most {_MAX_TINY_SIZE} rows: "
                f"{_format_by_size(data, self.is_tiny)}. Such a cluster lowers the silhouettes of "
                "the rows around it. Reassign its rows or label them as noise."
            )

    def iter_sentences(self, data: Dataset, split_codes: list[int]) -> Iterator[str]:
        is_named = self.is_catch_all & ~np.isin(np.arange(data.n_clusters), split_codes)
        if is_named.any():
            yield f"Check the catch-all {_format_by_size(data, is_named)}."
        if self.is_tiny.any():
            yield f"There are too few rows in {_format_by_size(data, self.is_tiny)}."


def _format_by_size(data: Dataset, mask: np.ndarray) -> str:
    return format_clusters(data.clusters[mask][(-data.totals[mask]).argsort(kind="stable")])
