"""How the edge cases are scored. Libraries disagree, so one record holds the differences."""

import math
import sys
from collections.abc import Hashable
from dataclasses import dataclass, replace

from gpu_clustval._inputs.options import DEFAULT


class PresumedNoise(tuple[Hashable, ...]):
    """The default noise labels, which raise an error if they could be cluster labels."""


@dataclass(frozen=True)
class Convention:
    noise: tuple[Hashable, ...] = PresumedNoise((-1, -2))
    one_cluster_scores_zero: bool = False
    all_singletons_allowed: bool = False
    coincident_ratio: float = math.inf  # Davies-Bouldin's ratio for centroids that coincide
    no_spread_score: float | None = None  # Calinski-Harabasz; None means inf, or an error for 0/0
    scalar_metric: str = "euclidean"  # for 1-D input with no metric given
    zero_vectors_allowed: bool = False  # under cosine, at distance 1 from all other rows
    sample_within: bool = False  # sampled rows are scored among themselves
    checks_columns: bool = True  # a table's id or label column is rejected, and not scored


CONVENTIONS = {
    "default": Convention(),
    "sklearn": Convention(
        noise=(),
        coincident_ratio=0.0,
        no_spread_score=1.0,
        zero_vectors_allowed=True,
        sample_within=True,
        checks_columns=False,
    ),
    "dataframe": Convention(
        one_cluster_scores_zero=True,
        all_singletons_allowed=True,
        coincident_ratio=sys.float_info.max / 2,
        scalar_metric="sqeuclidean",
    ),
}


def resolve_convention(name: str | None, noise: object = DEFAULT) -> Convention:
    """Return the preset, with its noise labels replaced by the caller's if given."""
    if name is not None and (not isinstance(name, str) or name not in CONVENTIONS):
        raise ValueError(
            f"convention={name!r} is unknown: use 'default', 'sklearn' or 'dataframe'."
        )
    convention = CONVENTIONS[name or "default"]
    return convention if noise is DEFAULT else replace(convention, noise=parse_noise_labels(noise))


def parse_noise_labels(noise: object) -> tuple[Hashable, ...]:
    """Return `noise=` as a tuple: it may be None, one label, or a collection of labels."""
    if hasattr(noise, "tolist"):
        noise = noise.tolist()
    if noise is None:
        return ()
    if isinstance(noise, tuple):
        return noise
    if isinstance(noise, list | set | frozenset | range):
        return tuple(noise)
    if isinstance(noise, bool) or not isinstance(noise, Hashable):
        raise TypeError(f"noise={noise!r} must be a label, a list of labels, or None for no noise.")
    return (noise,)
