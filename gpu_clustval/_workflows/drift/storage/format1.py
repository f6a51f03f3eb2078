"""Monitor files of format 1. They have no checksum, so their tables are checked against each other.

Every intact file must always pass, so only the guarantees of the release that wrote it are checked.
"""

import json
import math
import sqlite3
from datetime import datetime
from typing import Any

import numpy as np

from gpu_clustval._inputs.conventions import CONVENTIONS
from gpu_clustval._inputs.metrics import METRIC_NAMES
from gpu_clustval._workflows.drift.alerts import STATUSES, Thresholds
from gpu_clustval._workflows.drift.profiles import Profile

TABLES = ("baseline", "profiles", "checks")
_THRESHOLD_NAMES = [
    signal + level
    for signal in ("", "share_", "movement_", "noise_")
    for level in ("warning", "critical")
]
_SIGNALS = ("davies_bouldin", "ratio", "share_change", "movement", "noise_change")
_CHECK_FIELDS = {*_SIGNALS, "status", "reasons", "n_rows", "time", "backend", "id"}
_PROFILE_QUERY = """
SELECT kind, names, sizes, centroids, variances, concentrations, n_noise, n_zero, davies_bouldin
FROM profiles
"""


def read_tables(
    database: sqlite3.Connection,
) -> tuple[str, dict[str, Any], dict[str, Profile], list[dict[str, Any]]]:
    """Return the id, settings, profiles and checks. The connection gives text as bytes."""
    ((row_id, settings),) = database.execute("SELECT id, settings FROM baseline")
    profiles = {
        kind.decode(): _decode_profile(*rest) for kind, *rest in database.execute(_PROFILE_QUERY)
    }
    _require(profiles.keys() == {"labelled", "assigned"}, "a profile is missing")
    _check_same_rows(profiles["labelled"], profiles["assigned"])
    checks = database.execute("SELECT id, result FROM checks ORDER BY rowid")
    return (
        row_id.decode(),
        _decode_settings(settings),
        profiles,
        [_decode_check(*row) for row in checks],
    )


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or value in (None, "Infinity", "-Infinity")


def _decode_settings(text: bytes) -> dict[str, Any]:
    settings = json.loads(text)
    Thresholds(**{name: settings[name] for name in _THRESHOLD_NAMES})
    required = {*_THRESHOLD_NAMES, "metric", "baseline_score", "noise"}
    _require(
        settings.keys() - {"convention", "p"} == required
        and settings["metric"] in (None, *METRIC_NAMES)
        and settings.get("convention") in (None, *CONVENTIONS)
        and _is_number(settings.get("p"))
        and (settings["baseline_score"] is None or settings["baseline_score"] > 0)
        and isinstance(settings["noise"], list),
        "its settings are not valid",
    )
    return settings


def _decode_profile(names: bytes, *columns: Any) -> Profile:
    *arrays, n_noise, n_zero, score = columns
    sizes = np.frombuffer(arrays[0], "<i8")
    centroids, variances, concentrations = (np.frombuffer(data, "<f8") for data in arrays[1:])
    clusters, score = json.loads(names), math.nan if score is None else score
    _require(
        len(clusters) == len(sizes) == len(variances) == len(concentrations) > 0
        and all(isinstance(name, str) for name in clusters)
        and isinstance(n_noise, int)
        and (sizes > 0).all()
        and n_noise >= 0
        and 0 <= n_zero <= sizes.sum()
        and np.isfinite(centroids).all()
        and (variances >= 0).all()
        and not score < 0
        and not ((concentrations <= 0) | (concentrations > 1.001)).any(),
        "a cluster's statistics are impossible",
    )
    means = centroids.reshape(len(sizes), -1)
    return Profile(clusters, sizes, means, variances, n_noise, score, concentrations, n_zero)


def _check_same_rows(labeled: Profile, assigned: Profile) -> None:
    """The profiles partition the same rows, so without noise they imply equal means and radii."""
    message = "its two profiles disagree"
    _require(
        set(assigned.names) <= set(labeled.names)
        and labeled.centroids.shape[1] == assigned.centroids.shape[1]
        and labeled.sizes.sum() + labeled.n_noise == assigned.sizes.sum() + assigned.n_noise,
        message,
    )
    if labeled.n_noise or assigned.n_noise:
        return
    statistics = ("sizes", "centroids", "variances")
    if all(np.array_equal(getattr(labeled, name), getattr(assigned, name)) for name in statistics):
        scores = labeled.davies_bouldin, assigned.davies_bouldin  # of the same partition
        _require(np.isclose(*scores, rtol=1e-3, atol=0), message)
    with np.errstate(all="ignore"):  # data at an extreme scale overflow, and then pass
        means, radii = zip(*map(_compute_mean_and_radius, (labeled, assigned)), strict=True)
        largest = min(np.abs(profile.centroids).max() for profile in (labeled, assigned))
        tolerance = 1e-4 * min(radii) + 1e-6 * largest + 1e-150
        is_inconsistent = np.abs(means[0] - means[1]).max() > tolerance
        is_inconsistent |= min(radii) < 1e100 and abs(radii[0] - radii[1]) > 10 * tolerance
    _require(not is_inconsistent and labeled.n_zero == assigned.n_zero, message)


def _compute_mean_and_radius(profile: Profile) -> tuple[np.ndarray, float]:
    squares = profile.variances + np.square(profile.centered_centroids).sum(axis=1)
    return profile.shares @ profile.centroids, math.sqrt(profile.shares @ squares)


def _decode_check(row_id: bytes, result: bytes) -> dict[str, Any]:
    check = json.loads(result)
    _require(
        check.keys() == _CHECK_FIELDS
        and check["id"] == row_id.decode()
        and check["status"] in STATUSES
        and (check["status"] == "ok") == (check["reasons"] == [])
        and all(_is_number(check[name]) for name in _SIGNALS)
        and isinstance(check["n_rows"], int)
        and check["backend"] in ("numpy", "cupy")
        and datetime.fromisoformat(check["time"]),
        "a check in its history is not valid",
    )
    return check
