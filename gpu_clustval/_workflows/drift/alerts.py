"""Thresholds and alerts.

A signal alerts only if its effect size reaches a threshold and it is statistically significant.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from gpu_clustval._inputs.options import check_between

STATUSES = ("ok", "warning", "critical")
WARNING, CRITICAL = 1, 2
MAX_LISTED = 5


@dataclass(frozen=True)
class Thresholds:
    """The value at which each of a monitor's signals is a warning, and at which it is critical.

    Attributes
    ----------
    warning, critical : float
        The batch's Davies-Bouldin index divided by the baseline's.
    share_warning, share_critical : float
        The fraction of rows that would have to change cluster to restore the baseline's shares.
    movement_warning, movement_critical : float
        The centroids' root-mean-square displacement, in units of a cluster's radius or of the
        distance to the nearest other centroid, whichever is less. A single cluster alerts at twice
        these values.
    noise_warning, noise_critical : float
        The increase in the fraction of noise rows, and in that of zero vectors.
    far_warning, far_critical : float
        The increase in the fraction of rows that are far from every cluster, and the fraction of
        rows in a new segment.
    feature_warning, feature_critical : float
        The fraction of rows that crossed one of a feature's baseline quantiles.

    Raises
    ------
    ValueError
        If a threshold is not positive, or a warning threshold is above its critical one.

    See Also
    --------
    DriftMonitor : Takes this as `thresholds=`.

    Examples
    --------
    >>> Thresholds(warning=1.2).critical
    1.6
    """

    warning: float = 1.3
    critical: float = 1.6
    share_warning: float = 0.1
    share_critical: float = 0.25
    movement_warning: float = 0.1
    movement_critical: float = 0.5
    noise_warning: float = 0.05
    noise_critical: float = 0.15
    far_warning: float = 0.015
    far_critical: float = 0.15
    feature_warning: float = 0.15
    feature_critical: float = 0.4

    def __post_init__(self) -> None:
        for names in zip(THRESHOLD_NAMES[::2], THRESHOLD_NAMES[1::2], strict=True):
            warning, critical = (check_between(name, getattr(self, name), 0) for name in names)
            if warning > critical:
                raise ValueError(f"{names[0]}={warning} is above {names[1]}={critical}: set both.")


THRESHOLD_NAMES = tuple(field.name for field in fields(Thresholds))


class Alert(NamedTuple):
    signal: str
    level: int  # an index into STATUSES
    reason: str


def grade_signal(
    signal: str, value: float, warning: float, critical: float, reason: str
) -> list[Alert]:
    """Return one alert if `value` reaches `warning`, and otherwise none."""
    level = CRITICAL if value >= critical else WARNING
    return [Alert(signal, level, reason)] if value >= warning else []


def format_truncated_list(items: Sequence[str], total: int) -> str:
    """Join up to `MAX_LISTED` of the leading `items`, and count the rest of `total`."""
    n_omitted = total - len(items[:MAX_LISTED])
    return ", ".join(items[:MAX_LISTED]) + (f" and {n_omitted:,} more" if n_omitted else "")
