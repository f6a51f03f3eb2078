"""From `metric=` and its keywords to what the backends compute."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Distance
from gpu_clustval._inputs.options import (
    MetricLike,
    check_between,
    format_suggestion,
)


@dataclass(frozen=True)
class Metric:
    name: str
    distance: Distance
    degree: int = 0  # scaling the data by c scales distances by c ** degree; 0 if no such rule
    is_angular: bool = False  # rows are normalized, and it is half their squared distance
    centers_rows: bool = False  # each row's own mean is subtracted first
    calls_python: bool = False
    estimated_keyword: str | None = None  # an omitted keyword, estimated from the data

    @property
    def precomputed(self) -> bool:
        return self.name == "precomputed"

    @property
    def has_features(self) -> bool:
        """Whether the rows are features, and not precomputed distances."""
        return self.distance.kind != "precomputed"

    @property
    def is_geographic(self) -> bool:
        """Whether the rows are latitudes and longitudes."""
        return self.distance.kind == "haversine"

    @property
    def is_euclidean(self) -> bool:
        """Whether the distance is Euclidean or its square, as it is on normalized rows."""
        return self.distance.kind in ("euclidean", "sqeuclidean")

    @property
    def has_coordinates(self) -> bool:
        """Whether rows that are near in Euclidean coordinates are near under this metric."""
        return self.degree > 0 or self.is_geographic

    @property
    def allows_preprocessing(self) -> bool:
        """Whether the distance keeps its meaning after `scale=` and `pca=`."""
        return self.name not in ("precomputed", "haversine", "hamming", "jaccard")

    def check_n_features(self, n_features: int) -> None:
        if self.is_geographic and n_features != 2:
            raise ValueError(
                f"metric='haversine' needs latitude and longitude in radians: X has {n_features} "
                "features."
            )

    @property
    def cpu_only(self) -> str | None:
        """The metric's description, if it has no GPU form."""
        return f"metric={self.name!r}" if self.distance.kind == "host" else None

    @property
    def keeps_sparse(self) -> bool:
        kinds = ("euclidean", "sqeuclidean", "manhattan")
        return self.distance.kind in kinds and not self.centers_rows


EUCLIDEAN = Metric("euclidean", Distance("euclidean"), degree=1)
SQUARED_EUCLIDEAN = Metric("sqeuclidean", Distance("sqeuclidean"), degree=2)
COSINE = Metric("cosine", Distance("sqeuclidean"), degree=2, is_angular=True)
_MANHATTAN = Metric("manhattan", Distance("manhattan"), degree=1)
_CHEBYSHEV = Metric("chebyshev", Distance("chebyshev"), degree=1)
_BUILT_IN = {
    "euclidean": EUCLIDEAN,
    "l2": EUCLIDEAN,
    "nan_euclidean": EUCLIDEAN,
    "sqeuclidean": SQUARED_EUCLIDEAN,
    "manhattan": _MANHATTAN,
    "cityblock": _MANHATTAN,
    "l1": _MANHATTAN,
    "chebyshev": _CHEBYSHEV,
    "cosine": COSINE,
    "correlation": replace(COSINE, name="correlation", centers_rows=True),
    "hamming": Metric("hamming", Distance("hamming")),
    "jaccard": Metric("jaccard", Distance("jaccard")),
    "haversine": Metric("haversine", Distance("haversine")),
    "precomputed": Metric("precomputed", Distance("precomputed")),
}
_BOOLEAN = ("dice", "matching", "rogerstanimoto", "russellrao", "sokalsneath", "yule", "jaccard")
_ESTIMATED = {"seuclidean": "V", "mahalanobis": "VI"}
_SCIPY_ONLY = (*_BOOLEAN, *_ESTIMATED, "braycurtis", "canberra", "jensenshannon")
_UNWEIGHTED = (*_ESTIMATED, "jensenshannon", "haversine", "precomputed", "nan_euclidean")
_SCIPY_SPELLING = {
    "l1": "cityblock",
    "manhattan": "cityblock",
    "l2": "euclidean",
    "matching": "hamming",
}
METRIC_NAMES = frozenset((*_BUILT_IN, *_SCIPY_ONLY, "minkowski"))


def resolve_metric(
    metric: MetricLike, keywords: Mapping[str, Any], default: str, scalars: bool
) -> Metric:
    """Check `metric=`. `scalars` says that X is 1-D, so that a callable receives numbers."""
    if callable(metric):
        function = partial(metric, **keywords) if keywords else metric
        name = getattr(metric, "__name__", "callable")
        pairwise = partial(
            _compute_checked_distances, name, partial(_call_pairs, function, scalars)
        )
        return Metric(f"{name}()", Distance("host", pairwise=pairwise), calls_python=True)
    if metric is None:
        metric = "minkowski" if "p" in keywords else default
    if not isinstance(metric, str) or metric not in METRIC_NAMES:
        raise ValueError(f"metric={metric!r} is unknown: {format_suggestion(metric, METRIC_NAMES)}")
    if keywords:
        _check_keywords(metric, keywords)
        keywords = {key: value for key, value in keywords.items() if value is not None}
    if "w" not in keywords:
        if metric == "minkowski":
            return _resolve_minkowski(keywords.get("p", 2))
        if metric in _BUILT_IN:
            return _BUILT_IN[metric]
    resolved = create_scipy_metric(metric, keywords)
    return resolved if keywords else replace(resolved, estimated_keyword=_ESTIMATED.get(metric))


def create_scipy_metric(name: str, keywords: Mapping[str, Any]) -> Metric:
    pairwise = partial(_compute_checked_distances, name, partial(_call_scipy, name, dict(keywords)))
    return Metric(name, Distance("host", pairwise=pairwise))


def estimate_keyword(metric: Metric, rows: np.ndarray, weights: np.ndarray | None) -> Metric:
    """Complete seuclidean or mahalanobis with the variances or covariance of all scored rows."""
    weights = np.ones(len(rows)) if weights is None else weights
    centered = rows - np.average(rows, axis=0, weights=weights)
    weighted = centered * (weights / (weights.sum() - 1))[:, None]
    if metric.estimated_keyword == "V":
        return create_scipy_metric(metric.name, {"V": (weighted * centered).sum(axis=0)})
    try:
        return create_scipy_metric(metric.name, {"VI": np.linalg.inv(weighted.T @ centered)})
    except np.linalg.LinAlgError:
        raise ValueError("X has a singular covariance: pass mahalanobis its VI=.") from None


def _check_keywords(metric: str, keywords: Mapping[str, Any]) -> None:
    allowed = [] if metric in _UNWEIGHTED else ["w"]
    allowed += ["p"] if metric == "minkowski" else []
    allowed += [_ESTIMATED[metric]] if metric in _ESTIMATED else []
    for key in keywords.keys() - allowed:
        remedy = "use metric='minkowski'" if key == "p" else "leave it out"
        raise TypeError(f"{key}= does not go with metric={metric!r}: {remedy}.")


def _resolve_minkowski(p: float) -> Metric:
    if p == math.inf:
        return _CHEBYSHEV
    p = check_between("p", p, 0)
    general = Metric("minkowski", Distance("minkowski", p), degree=1)
    return {1.0: _MANHATTAN, 2.0: EUCLIDEAN}.get(p, general)


def _call_scipy(name: str, keywords: dict[str, Any], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist

    if name in _BOOLEAN:
        a, b = a != 0, b != 0
    return cdist(a, b, _SCIPY_SPELLING.get(name, name), **keywords)


def _call_pairs(
    function: Callable[..., Any], scalars: bool, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    # Copies, so that a function that writes to its arguments cannot modify the caller's data.
    left, right = (list(rows[:, 0] if scalars else rows.copy()) for rows in (a, b))
    tile = np.array([[function(x, y) for y in right] for x in left], np.float64)
    if tile.size != len(a) * len(b):
        raise ValueError(f"metric returned shape {tile.shape[2:]}: it must return one number.")
    tile = tile.reshape(len(a), len(b))
    if tile.size > 1:
        forward, backward = tile[0, -1], np.asarray(function(right[-1], left[0]), np.float64).item()
        if abs(forward - backward) > 1e-4 * np.abs(tile).max():
            raise ValueError(
                f"metric is not symmetric: f(x, y) is {forward:g} and f(y, x) is {backward:g}. "
                "Average the two, or pass the matrix with metric='precomputed'."
            )
    return tile


def _compute_checked_distances(
    name: str, pairwise: Callable[..., np.ndarray], a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    tile = pairwise(a, b)
    lowest, highest = tile.min(), tile.max()
    # A hand-written 1 - cosine can be a rounding error below zero for equal rows.
    if not (math.isfinite(highest) and lowest >= -1e-6 * max(highest, 1)):
        value = lowest if math.isfinite(highest) else highest
        raise ValueError(
            f"metric {name} gave {value:g} for a pair of rows, but a distance is finite and not "
            "negative. Drop the rows that it is undefined for, or use another metric."
        )
    return np.maximum(tile, 0, out=tile)
