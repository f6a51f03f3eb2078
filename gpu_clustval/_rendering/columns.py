"""The title, description and cell format of a table's column."""

from typing import Literal, NamedTuple

import numpy as np

from gpu_clustval._indices.registry import INDICES
from gpu_clustval._rendering.formatting import (
    escape_control_characters,
    format_number,
    format_percent,
    to_builtin,
)

Kind = Literal["name", "count", "fraction", "number"]


class Column(NamedTuple):
    title: str
    description: str = ""
    kind: Kind = "number"

    def format_cells(self, values: np.ndarray) -> list[str]:
        if self.kind == "name":
            labels = ["" if value is None else value for value in to_builtin(values)]
            return list(map(escape_control_characters, labels))
        numbers = values.astype(float)
        if self.kind == "count":
            return [f"{number:,.0f}" if np.isfinite(number) else "-" for number in numbers]
        if self.kind == "fraction":
            return [format_percent(number) for number in numbers]
        magnitudes = abs(numbers[np.isfinite(numbers)])
        # The median sets the precision, so that a few large values do not reduce it.
        largest = float(magnitudes.max(initial=0))
        magnitude = largest if largest < 1 else max(float(np.median(magnitudes)), 1.0)
        return [format_number(number, magnitude) for number in numbers]


CLUSTER = Column("Cluster", kind="name")
SIZE = Column("Rows", kind="count")

_DESCRIPTIONS = {
    "silhouette": "How much nearer rows are to their own cluster than to the next, from -1 to 1",
    "davies_bouldin": "The mean overlap of each cluster with its most similar one, from 0 up",
    "calinski_harabasz": "Between-cluster over within-cluster variance; it grows with n",
    "inertia": "The sum of squared distances to the centroids; it decreases as k grows",
    "simplified_silhouette": "The silhouette by distances to centroids, from -1 to 1",
    "dunn": "The minimum distance between clusters over the maximum diameter, from 0 up",
    "dbcv": "The density within clusters of any shape against that between them, from -1 to 1",
    "overall": "The cohesion and separation of clusters of any shape, from 0 to 1",
    "adjusted_rand": "Agreement with the true classes on pairs of rows: 0 by chance, 1 at best",
    "normalized_mutual_info": "The mutual information with the true classes, from 0 to 1",
    "adjusted_mutual_info": "The mutual information with the true classes: 0 by chance, 1 at best",
    "homogeneity": "The degree to which each cluster contains one true class, from 0 to 1",
    "completeness": "The degree to which each true class is in one cluster, from 0 to 1",
    "v_measure": "The harmonic mean of homogeneity and completeness, from 0 to 1",
    "matched_accuracy": "The accuracy under the best one-to-one matching of clusters to classes",
    "purity": "The fraction of rows in their cluster's most frequent class",
}


def describe_index(name: str) -> Column:
    index = INDICES[name]
    sentences = filter(None, [_DESCRIPTIONS.get(name), index.direction.capitalize()])
    return Column(index.title, ". ".join(sentences) + ".")


def describe_indices() -> dict[str, Column]:
    return {name: describe_index(name) for name in INDICES}
