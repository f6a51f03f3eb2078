"""Chart data and colors, shared by the SVG and matplotlib renderers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# Each color has enough contrast on both light and dark backgrounds.
BLUE, LIGHT_BLUE, GRAY = "#2f86c9", "#6db6e8", "#8a8f98"
GREEN, ORANGE, RED = "#1a9e77", "#e69f00", "#dc5a2a"
STATUS_COLORS = {"ok": BLUE, "warning": ORANGE, "critical": RED}


@dataclass(frozen=True)
class Curve:
    """A line chart of one quantity against integer x values."""

    title: str
    description: str
    x_label: str
    x: np.ndarray
    y: np.ndarray
    direction: str = ""  # such as "higher is better"
    y_includes: Sequence[float] = (0,)  # the y axis includes these, so noise is not magnified
    interval: tuple[np.ndarray, np.ndarray] | None = None
    selected_x: int | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)  # by status
    statuses: Sequence[str] = ()  # of each point
    is_fraction: bool = False

    @property
    def y_range(self) -> tuple[float, float]:
        values = np.concatenate([self.y, self.y_includes, *(self.interval or ())])
        values = values[np.isfinite(values)]
        low, high = float(values.min()), float(values.max())
        return low, high if high > low else low + 1

    @property
    def colors(self) -> list[str]:
        return [STATUS_COLORS[status] for status in self.statuses or ["ok"] * len(self.x)]


class Band(NamedTuple):
    """The silhouette values of one cluster, or of several pooled."""

    name: str
    size: int
    values: np.ndarray  # unsorted, and possibly a sample


def sample_descending(values: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced order statistics, in descending order."""
    indices = np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)
    return np.sort(values)[::-1][indices]


def compute_leaf_order(similarity: np.ndarray) -> np.ndarray:
    """Return the leaf order of average linkage, in which similar items are adjacent."""
    from scipy.cluster import hierarchy

    if len(similarity) < 3:
        return np.arange(len(similarity))
    pairs = similarity[np.triu_indices(len(similarity), 1)]
    distances = 1 / (1 + np.nan_to_num(pairs).clip(0))
    # Optimal leaf ordering takes cubic time.
    tree = hierarchy.linkage(distances, "average", optimal_ordering=len(similarity) <= 200)
    return hierarchy.leaves_list(tree)


def select_ticks(positions: np.ndarray, spacing: float) -> list[int]:
    """Return the indices of increasing `positions` that are at least `spacing` apart."""
    indices = [0]
    for i in range(1, len(positions)):
        if positions[i] - positions[indices[-1]] >= spacing:
            indices.append(i)
    return indices
