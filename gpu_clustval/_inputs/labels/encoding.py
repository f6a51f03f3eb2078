"""Encoding of labels as the codes 0..k-1, with code k for noise."""

import functools
import re
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import ArrayRecord, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._errors import OptionError
from gpu_clustval._inputs.conventions import PresumedNoise
from gpu_clustval._inputs.error_formatting import format_row_location, format_value
from gpu_clustval._inputs.labels.factorization import Factors, factorize_labels, make_missing_error

_INTEGER = re.compile(r"(0|-?[1-9][0-9]*)(\.0)?")


@dataclass(frozen=True)
class Labels(ArrayRecord):
    """One encoded labeling of the rows."""

    codes: Array  # int32, on the labels' device: the clusters are 0..k-1, and noise is k
    clusters: np.ndarray  # the caller's k values, sorted or in category order
    sizes: np.ndarray  # int64, the number of rows in each cluster
    n_noise: int
    noise_labels: tuple[Hashable, ...]  # the noise labels that occur, in the caller's type


def encode_labels(labels: Any, noise: tuple[Hashable, ...], name: str = "labels") -> Labels:
    """Encode `labels`. `noise` lists the labels to exclude, and `name` is for error messages."""
    factors = factorize_labels(labels, name)
    values, counts = factors.values, factors.counts.astype(np.int64, copy=False)
    noise_indices = _find_noise_indices(factors, noise)
    if values.dtype.kind not in "iubUS":
        _check_values(factors, noise_indices, name)
    is_cluster = np.ones(len(values), bool)
    is_cluster[noise_indices] = False
    cluster_indices = is_cluster.nonzero()[0]
    if factors.order == "unsorted":
        cluster_indices = cluster_indices[_argsort_values(factors, cluster_indices)]
    codes = np.full(len(values), len(cluster_indices), np.int32)
    codes[cluster_indices] = np.arange(len(cluster_indices))
    encoded = Labels(
        codes=factors.expand_to_rows(codes),
        clusters=values[cluster_indices],
        sizes=counts[cluster_indices],
        n_noise=sum(map(counts.item, noise_indices)),
        noise_labels=tuple(map(values.item, noise_indices)),
    )
    check_presumed_noise(encoded, noise, name)
    return encoded


def check_presumed_noise(labels: Labels, noise: tuple[Hashable, ...], name: str) -> None:
    """Reject the default noise labels -1 and -2 as ambiguous if a lower label occurs too."""
    if not (labels.noise_labels and isinstance(noise, PresumedNoise)):
        return
    clusters, min_noise = labels.clusters, min(_expand_noise_labels(noise)[1])
    if clusters.dtype.kind in "if":
        numbers = [clusters.min()] if len(clusters) else []
    else:
        numbers = [_parse_integer(cluster) for cluster in clusters.tolist()]
    if lower := [int(number) for number in numbers if number is not None and number < min_noise]:
        problem = (
            f"{name} holds {format_value(labels.noise_labels[0])}, which usually means noise, and "
            f"the lower label {min(lower)}, so it may be a cluster."
        )
        raise OptionError(
            f"{problem} Pass noise=None to keep every label, or list the noise, as in noise=[-1].",
            f"{problem} Pass --no-noise to keep every label, or list the noise with --noise.",
        )


@functools.lru_cache(maxsize=64)
def _expand_noise_labels(noise: tuple[Hashable, ...]) -> tuple[frozenset[Hashable], list[int]]:
    """Return `noise` with the int, str and bytes forms of each label, and its sorted integers."""
    numbers = sorted({number for label in noise if (number := _parse_integer(label)) is not None})
    strings = [string for number in numbers for string in (f"{number}", f"{number}.0")]
    strings += [label for label in noise if isinstance(label, str)]
    return frozenset([*noise, *numbers, *strings, *map(str.encode, strings)]), numbers


def _parse_integer(label: Any) -> int | None:
    label = label.decode("latin-1") if isinstance(label, bytes) else label
    if isinstance(label, str):
        match = _INTEGER.fullmatch(label)
        return int(match[1]) if match else None
    is_integer = isinstance(label, int) or (
        isinstance(label, Real | np.bool_) and float(label).is_integer()
    )
    return int(label) if is_integer else None


def _find_noise_indices(factors: Factors, noise: tuple[Hashable, ...]) -> list[int]:
    """Return the indices of the noise labels in `factors.values`."""
    if not noise:
        return []
    noise_forms, numbers = _expand_noise_labels(noise)
    values = factors.values
    if factors.order == "ascending" and values.dtype.kind in "iub":
        # Binary search is 1.7 times as fast as the scan below, at 50,000 clusters of 1M rows.
        # Python integers are compared, so that -1 wraps around to neither 255 nor True.
        in_range = [number for number in numbers if values.item(0) <= number <= values.item(-1)]
        indices = (int(values.searchsorted(values.dtype.type(number))) for number in in_range)
        return [i for i, number in zip(indices, in_range, strict=True) if values.item(i) == number]
    items = values if values.dtype.kind in "mM" else values.tolist()
    return [index for index, value in enumerate(items) if value in noise_forms]


def _check_values(factors: Factors, noise_indices: list[int], name: str) -> None:
    """Reject complex, missing and fractional values, and a number mixed with its string form."""
    values, kind = factors.values, factors.values.dtype.kind
    if kind == "c":
        raise TypeError(f"{name} holds complex numbers. Pass integers or strings.")
    if kind == "O" and set(map(type, values)) == {str}:
        return
    is_missing = np.array(list(map(_is_missing, values))) if kind == "O" else np.isnan(values)
    if is_missing.any():
        raise make_missing_error(to_host(factors.expand_to_rows(is_missing)) > 0, name)
    if kind == "O":
        _check_mixed_types(np.delete(values, noise_indices), name)
        values = np.array([v if isinstance(v, float | np.floating) else 0.0 for v in values])
    elif kind != "f":
        return
    if (is_fractional := np.isinf(values) | (values != np.floor(values))).any():
        row_values = to_host(factors.expand_to_rows(np.arange(len(values))))
        is_invalid = is_fractional[row_values]
        value = values[row_values[is_invalid.argmax()]]
        problem = "contains infinity" if np.isinf(value) else f"holds {format_value(value)}"
        raise ValueError(
            f"{name} {problem}, which is not an integer, in {format_row_location(is_invalid)}. "
            "Pass cluster labels, not fractional measurements or probabilities."
        )


def _is_missing(value: Any) -> bool:
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    return value is None or value is pandas_na or bool(value != value)


def _check_mixed_types(values: np.ndarray, name: str) -> None:
    numbers = {value for value in values if isinstance(value, Real)}
    for value in values:
        if isinstance(value, str) and (number := _parse_integer(value)) in numbers:
            raise ValueError(
                f"{name} mixes the number {number} and the string {value!r}. "
                "Convert the labels to one type."
            )


def _argsort_values(factors: Factors, indices: np.ndarray) -> np.ndarray:
    """Sort `factors.values[indices]`, by first appearance if the values are not comparable."""
    values = factors.values[indices]
    if values.dtype.kind != "O":
        return values.argsort()
    items = values.tolist()
    try:
        return np.array(sorted(range(len(items)), key=items.__getitem__), np.intp)
    except TypeError:
        row_values = factors.expand_to_rows(np.arange(len(factors.values)))
        return np.unique(row_values, return_index=True)[1][indices].argsort()
