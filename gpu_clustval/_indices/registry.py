"""Every index by name. Registering one here makes it available to the workflows and the command."""

from collections.abc import Callable, Iterable
from typing import Any

from gpu_clustval._errors import OptionError
from gpu_clustval._indices import (
    calinski_harabasz,
    davies_bouldin,
    inertia,
    overall,
    simplified_silhouette,
)
from gpu_clustval._indices.agreement import matching, mutual_info, pair_counting
from gpu_clustval._indices.agreement.mutual_info import (
    compute_adjusted_mutual_info,
    compute_normalized_mutual_info,
)
from gpu_clustval._indices.base import Index
from gpu_clustval._indices.density import dbcv, dunn
from gpu_clustval._indices.silhouette import api as silhouette
from gpu_clustval._inputs.options import check_choice

_AGREEMENT: list[tuple[str, str, float, Callable[[Any], float]]] = [
    ("adjusted_rand", "Adjusted Rand", -0.5, pair_counting.compute_adjusted_rand),
    ("normalized_mutual_info", "Normalized mutual information", 0, compute_normalized_mutual_info),
    ("adjusted_mutual_info", "Adjusted mutual information", -1, compute_adjusted_mutual_info),
    ("homogeneity", "Homogeneity", 0, mutual_info.compute_homogeneity),
    ("completeness", "Completeness", 0, mutual_info.compute_completeness),
    ("v_measure", "V-measure", 0, mutual_info.compute_v_measure),
    ("matched_accuracy", "Matched accuracy", 0, matching.compute_matched_accuracy),
    ("purity", "Purity", 0, matching.compute_purity),
]
INDICES = {
    index.name: index
    for index in (
        silhouette.INDEX,
        davies_bouldin.INDEX,
        calinski_harabasz.INDEX,
        inertia.INDEX,
        simplified_silhouette.INDEX,
        dunn.INDEX,
        dbcv.INDEX,
        overall.INDEX,
        *(
            Index(name, title, low, 1, True, score, needs_truth=True)
            for name, title, low, score in _AGREEMENT
        ),
    )
}
DEFAULT_INDICES = ("silhouette", "davies_bouldin", "calinski_harabasz")
DEFAULT_AGREEMENT = ("adjusted_rand", "normalized_mutual_info")
ABBREVIATIONS = {
    "ari": "adjusted_rand",
    "nmi": "normalized_mutual_info",
    "ami": "adjusted_mutual_info",
}


def find_index(name: str) -> Index:
    """Return the index called `name`, ignoring case, hyphens and a "_score" suffix."""
    key = str(name).lower().replace("-", "_").removesuffix("_score")
    key = ABBREVIATIONS.get(key, key)
    check_choice("index", key, INDICES)
    return INDICES[key]


def find_indices(
    names: str | Iterable[str] | None, has_truth: bool = False, has_features: bool = True
) -> list[Index]:
    """Return the named indices, deduplicated. If `has_truth`, include an agreement index."""
    default = DEFAULT_INDICES if has_features else DEFAULT_INDICES[:1]
    names = default if names is None else [names] if isinstance(names, str) else names
    indices = list(dict.fromkeys(map(find_index, names)))
    if not indices:
        raise ValueError(f"indices is empty: use one or more of {', '.join(INDICES)}.")
    supervised = [index.name for index in indices if index.needs_truth]
    if supervised and not has_truth:
        cause = f"{supervised[0]} compares two labelings: pass the true labels"
        raise OptionError(f"{cause} as truth=.", f"{cause} with --truth.")
    return indices + [INDICES[name] for name in DEFAULT_AGREEMENT if has_truth and not supervised]


def get_max_cost(indices: Iterable[Index]) -> float | None:
    """Return the maximum number of distances per row among `indices`. None means all pairs."""
    costs = [index.cost for index in indices if not index.needs_truth]
    return None if None in costs else max(filter(None, costs), default=0.0)
