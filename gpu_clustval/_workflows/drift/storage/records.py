"""Conversion between a monitor's objects and the settings, entries and checks of its file."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_clustval._engine import Preprocessing
from gpu_clustval._inputs.conventions import PresumedNoise
from gpu_clustval._inputs.options import DEFAULT, Options
from gpu_clustval._rendering.formatting import to_builtin
from gpu_clustval._rendering.table import make_object_column
from gpu_clustval._workflows.drift.alerts import THRESHOLD_NAMES
from gpu_clustval._workflows.drift.baseline import Baseline
from gpu_clustval._workflows.drift.novelty import NoveltyModel
from gpu_clustval._workflows.drift.profiles import Profile
from gpu_clustval._workflows.drift.results import SIGNAL_COLUMNS, DriftCheck
from gpu_clustval._workflows.drift.signals.distances import DistanceProfile
from gpu_clustval._workflows.drift.signals.features import FeatureProfile

_COORDINATE_SETTINGS, _TRANSFORM_SETTINGS = (
    ("normalised", "spherical"),
    ("scale", "pca", "input_angle"),
)
_OPTION_SETTINGS = ("metric", "convention", "noise", "presumed_noise", "p", "use_rep")
# A setting changes what a check means, so a file with an unknown one is rejected.
_KNOWN_SETTINGS = {
    *_COORDINATE_SETTINGS + _TRANSFORM_SETTINGS + _OPTION_SETTINGS + THRESHOLD_NAMES,
    "baseline_score",
}
# The fields of `Baseline` that are one entry each, and those that are a group of entries.
_FIELD_ENTRIES = {
    name.removeprefix("features/"): name
    for name in (
        *("overfit", "notes", "predicts_as_k_means", "centroid_accuracy", "duplicate_counts"),
        *("design_effect", "features/precision"),
    )
}
_GROUPS = {"distances": DistanceProfile, "features": FeatureProfile, "novelty": NoveltyModel}


def encode_settings(options: Options, baseline: Baseline) -> dict[str, Any]:
    """Return the settings other than the thresholds and the baseline score."""
    noise = to_builtin(list(options.noise))
    if not all(isinstance(label, int | float | str) for label in noise):
        raise TypeError(f"noise={noise!r} cannot be saved: use numbers or text as noise labels.")
    optional = {
        "convention": options.convention,
        "p": to_builtin(options.metric_kwargs.get("p")),
        "use_rep": options.use_rep,
        "presumed_noise": isinstance(options.noise, PresumedNoise),
        **{name: baseline.coordinates == name for name in _COORDINATE_SETTINGS},
        **{name: getattr(baseline.preprocessing, name) for name in _TRANSFORM_SETTINGS},
    }
    return {"metric": options.metric, "noise": noise} | {k: v for k, v in optional.items() if v}


def decode_options(
    path: Path, settings: Mapping[str, Any], given: Options, scale: str | None, pca: float | None
) -> Options:
    """Return the `given` options with the saved ones, or raise if they contradict the baseline."""
    for name in settings.keys() - _KNOWN_SETTINGS:
        raise ValueError(
            f"{path} has the setting {name!r}, which this release cannot apply: upgrade "
            "gpu_clustval."
        )
    p = math.inf if settings.get("p") == "Infinity" else settings.get("p")
    for name, requested, saved in (
        ("metric", given.metric, settings["metric"] or "euclidean"),
        ("convention", given.convention, settings.get("convention") or "default"),
        ("p", given.metric_kwargs.get("p"), p),
        ("scale", scale, settings.get("scale")),
        ("pca", pca, settings.get("pca")),
    ):
        if requested not in (None, saved):
            origin = f"without {name}" if saved is None else f"with another {name}, {saved!r}"
            raise ValueError(
                f"The baseline in {path} was made {origin}: make a new one with {name} "
                f"{requested!r}, or omit {name}."
            )
    noise = (PresumedNoise if settings.get("presumed_noise") else tuple)(settings["noise"])
    return replace(
        given,
        metric=settings["metric"],  # None stays None, since the default depends on the rows
        metric_kwargs=({} if p is None else {"p": p}) | dict(given.metric_kwargs),
        convention=settings.get("convention"),
        noise=noise if given.noise is DEFAULT else given.noise,
        use_rep=settings.get("use_rep"),
    )


def encode_baseline(baseline: Baseline) -> dict[str, Any]:
    """Return the entries of a new baseline, other than its two profiles."""
    transform, arrays = baseline.preprocessing.to_stored()
    entries = {key: getattr(baseline, name) for name, key in _FIELD_ENTRIES.items()}
    entries["labels"] = (
        to_builtin(baseline.labels) if baseline.labels.dtype == object else baseline.labels
    )
    groups = {name: vars(value) for name in _GROUPS if (value := getattr(baseline, name))}
    for group, values in (groups | {"transform": arrays}).items():
        entries |= {f"{group}/{name}": value for name, value in values.items()}
    entries["transform"] = transform
    return {key: value for key, value in entries.items() if value is not None}


def decode_baseline(
    settings: Mapping[str, Any], profiles: Mapping[str, Profile], entries: Mapping[str, Any]
) -> Baseline:
    def read_group(group: str, cls: Any) -> dict[str, Any]:
        keys = {field.name: f"{group}/{field.name}" for field in fields(cls)}
        return {name: entries[key] for name, key in keys.items() if key in entries}

    labeled, labels = profiles["labelled"], entries.get("labels")
    preprocessing = Preprocessing(labeled.centroids.shape[1])
    if "transform" in entries:
        arrays = {k.removeprefix("transform/"): v for k, v in entries.items() if "transform/" in k}
        preprocessing = Preprocessing.from_stored(entries["transform"], arrays)
    if labels is None:  # format 1 has only text, in which integers have their canonical form
        names = labeled.names
        is_integer = [
            name.removeprefix("-").isdecimal() and str(int(name)) == name for name in names
        ]
        labels = np.array(list(map(int, names)) if all(is_integer) else names)
    elif isinstance(labels, list):
        labels = make_object_column(
            [tuple(label) if isinstance(label, list) else label for label in labels]
        )
    optional = {name: entries[key] for name, key in _FIELD_ENTRIES.items() if key in entries}
    for name, cls in _GROUPS.items():
        optional[name] = cls(**values) if (values := read_group(name, cls)) else None
    coordinates = next(filter(settings.get, _COORDINATE_SETTINGS), "stored")
    return Baseline(preprocessing, coordinates, labeled, profiles["assigned"], labels, **optional)


def encode_check(check: DriftCheck, store_ids: bool) -> dict[str, Any]:
    """Return the check's record, without the fields that have their default values."""
    defaults = {field.name: field.default for field in fields(check)}
    values = vars(check if store_ids else replace(check, example_ids=()))
    return {name: value for name, value in values.items() if value is not defaults[name]}


def decode_check(record: Mapping[str, Any]) -> DriftCheck:
    values: dict[str, Any] = {}
    for field in fields(DriftCheck):
        if field.name in record or field.default is MISSING:
            value = record[field.name]
            if field.name in ("davies_bouldin", *SIGNAL_COLUMNS):  # JSON lacks NaN and infinity
                value = math.nan if value is None else float(value)
            values[field.name] = tuple(value) if isinstance(value, list) else value
    return DriftCheck(**values)
