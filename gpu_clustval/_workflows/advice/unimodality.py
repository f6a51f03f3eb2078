"""Tests for a density minimum among projected rows, each on a batch of lines at once.

A convex cloud, such as a uniform or a Gaussian one, has a log-concave density, and so has each of
its projections. A minimum of the projected density is therefore evidence of two groups.
"""

from typing import NamedTuple

import numpy as np

from gpu_clustval._engine import Array, get_namespace, is_on_device, to_host
from gpu_clustval._workflows.advice.batches import sort_masked, take_per_test

# A lower `GroupedLines.compute_densities` separates two groups. A projected ring gives 0.57.
MAX_VALLEY_DENSITY = 0.3
_MIN_PEAK_SPACINGS = 4
_BINS, _WINDOW_BINS = 48, (4, 6, 8, 11, 14, 18)
_DENSITY_WINDOWS = 25
_ONE_DEVIATION_QUANTILES = np.array([0.16, 0.5, 0.84])


class Minima(NamedTuple):
    """The most significant density minimum of each line."""

    evidence: np.ndarray  # a log-likelihood ratio less a multiplicity penalty
    positions: np.ndarray


def run_spacings_test(values: Array, mask: Array, depth: float) -> Minima:
    """Test each line of `values` for an interval with under `depth` times the density of two peaks.

    Spacings between sorted values are close to exponential. A valley of s spacings with width W
    is compared with the narrowest p spacings on each side, of which the wider has width V, for s
    and p of every scale. Each scale is penalized for its number of positions (as in Dumbgen and
    Spokoiny, 2001).
    """
    xp, values = get_namespace(values), sort_masked(values, mask)
    is_distinct = xp.isfinite(values)
    is_distinct[:, 1:] &= values[:, 1:] != values[:, :-1]
    counts = to_host(is_distinct.sum(axis=1))
    values = sort_masked(values, is_distinct)[:, : counts.max()].astype(np.float64)
    peak_sizes = _list_doublings(_MIN_PEAK_SPACINGS, counts.max() // 2 - 1)
    if not len(peak_sizes):
        return Minima(np.full(len(counts), -np.inf), np.zeros(len(counts)))
    valley_sizes = _list_doublings(1, max(1, counts.max() // 8))
    ratios, starts = _scan_valleys(values, valley_sizes, peak_sizes)

    m, s, p = counts[:, None, None], valley_sizes[:, None], peak_sizes
    ratios = np.maximum(depth * ratios, s / p)  # W / V, where s / p is no evidence
    evidence = (s + p) * np.log((ratios + 1) / (s + p)) + p * np.log(p) - s * np.log(ratios / s)
    evidence -= np.log(np.maximum(m, 1) ** 2 / (s * p))
    evidence[(p >= m // 2) | (s > np.maximum(1, m // 8))] = -np.inf
    valleys, peaks = np.divmod(evidence.reshape(len(counts), -1).argmax(axis=1), len(p))
    best = np.arange(len(counts)), valleys, peaks
    ends = np.column_stack([starts[best], starts[best] + valley_sizes[valleys]])
    return Minima(evidence[best], to_host(take_per_test(values, ends)).mean(axis=1))


def _scan_valleys(
    values: Array, valley_sizes: np.ndarray, peak_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the greatest W / V, and the start of its valley, as (lines, valleys, peaks).

    `values` are sorted and distinct, and padded with infinity.
    """
    xp = get_namespace(values)
    finite = xp.where(xp.isfinite(values), values, 0)
    widths = xp.full((2, len(values), len(peak_sizes), values.shape[1]), np.inf)
    for scale, size in enumerate(peak_sizes.tolist()):
        xp.subtract(values[:, size:], finite[:, :-size], out=widths[0, :, scale, size:])
        widths[1, :, scale, size:] = widths[0, :, scale, : size - 1 : -1]
    before, reversed_after = _accumulate_minimum(widths)
    after = xp.ascontiguousarray(reversed_after[:, :, ::-1])
    maxima, starts = [], []
    for size in valley_sizes.tolist():
        ratios = xp.maximum(before[:, :, :-size], after[:, :, size:])
        xp.divide((finite[:, size:] - finite[:, :-size])[:, None], ratios, out=ratios)
        maxima.append(ratios.max(axis=2))
        starts.append(ratios.argmax(axis=2))
    return to_host(xp.stack(maxima, axis=1)), to_host(xp.stack(starts, axis=1))


def _accumulate_minimum(values: Array) -> Array:
    """Return the running minimum along the last axis, in place."""
    if not is_on_device(values):
        return np.minimum.accumulate(values, axis=-1, out=values)
    # CuPy has no `minimum.accumulate`, so this is the Hillis-Steele scan.
    for shift in _list_doublings(1, values.shape[-1] - 1).tolist():
        values[..., shift:] = get_namespace(values).minimum(
            values[..., shift:], values[..., :-shift]
        )
    return values


def _list_doublings(first: int, maximum: int) -> np.ndarray:
    return first << np.arange((max(int(maximum), 0) // first).bit_length())


class SortedLines(NamedTuple):
    """Each line's values on the host, ascending and padded with infinity."""

    values: np.ndarray
    counts: np.ndarray  # (lines, 1), all positive

    @classmethod
    def from_mask(cls, values: np.ndarray, mask: np.ndarray) -> "SortedLines":
        counts = np.count_nonzero(mask, axis=1, keepdims=True)
        return cls(sort_masked(values, mask)[:, : counts.max(initial=1)], counts)

    def get_ranks(self, ranks: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.values, ranks, axis=1)

    def get_quantiles(self, quantiles: np.ndarray) -> np.ndarray:
        """Return the (quantiles, lines) values, without interpolation."""
        return self.get_ranks((self.counts * quantiles).astype(np.int64)).T

    def count_below(self, thresholds: np.ndarray) -> np.ndarray:
        """Return how many of a line's values are under each of its `thresholds`."""
        counts = list(map(np.ndarray.searchsorted, self.values, thresholds))
        return np.reshape(counts, thresholds.shape)


def run_log_concavity_test(lines: SortedLines) -> Minima:
    """Run a likelihood-ratio test of each line against a log-concave density.

    Of three adjacent windows of equal width, the middle one then holds at least the geometric mean
    of the other two. That detects a shallow minimum with far fewer rows than `run_spacings_test`
    needs. Heavy tails are not log-concave either, so the middle window must hold the fewest values.
    """
    trimmed = lines.counts // 50
    low, high = (
        lines.get_ranks(ranks).astype(np.float64) for ranks in (trimmed, lines.counts - 1 - trimmed)
    )
    edges = low + (high - low) * np.arange(-_BINS // 6, _BINS + _BINS // 6 + 1) / _BINS
    below = lines.count_below(edges)
    widths, starts = np.array(
        [(width, start) for width in _WINDOW_BINS for start in range(edges.shape[1] - 3 * width)]
    ).T
    counts = np.diff(below[:, starts + np.arange(4)[:, None] * widths], axis=1).swapaxes(0, 1)
    is_minimum = counts[1] < 0.95 * np.minimum(counts[0], counts[2])
    a, b, c = counts[:, is_minimum]
    # The maximum-likelihood log-concave counts move this many values in from either side.
    linear = a + 4 * b + c
    moved = (np.sqrt(linear**2 + 12 * (a * c - b * b)) - linear) / 6
    evidence = np.zeros(is_minimum.shape)
    evidence[is_minimum] = (
        a * np.log(a / (a - moved))
        + c * np.log(c / (c - moved))
        + b * np.log(np.maximum(b, 1) / (b + 2 * moved))
    )
    evidence -= 2 * np.log(_WINDOW_BINS[-1] / widths)  # a narrow window has more positions
    best = evidence.argmax(axis=1)
    middle_edges = starts[best, None] + widths[best, None] * [1, 2]
    return Minima(evidence.max(axis=1), np.take_along_axis(edges, middle_edges, 1).mean(axis=1))


class GroupedLines(NamedTuple):
    """Two groups of values on each line."""

    first: SortedLines
    second: SortedLines

    @classmethod
    def from_masks(cls, values: np.ndarray, groups: np.ndarray) -> "GroupedLines":
        """`groups` has the shape (lines, 2, length)."""
        return cls(*(SortedLines.from_mask(values, groups[:, side]) for side in (0, 1)))

    def compute_densities(self, second_weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the minimum density between the groups, relative to the lower adjacent peak.

        It is 0 across an empty interval, and 1 without a minimum. Two equal Gaussians 4
        standard deviations apart give 0.46. Each value of `second` has weight `second_weights`.
        """
        quartiles = np.array([group.get_quantiles(np.arange(1, 4) / 4) for group in self], float)
        low, high = np.sort(quartiles[:, 1], axis=0)
        widths, distance = quartiles[:, 2] - quartiles[:, 0], high - low
        # Windows from one median to the other, half that distance wide, or less for distant groups.
        radii = np.clip(0.75 * widths.max(axis=0), distance / 12, distance / 4)[:, None]
        centers = low[:, None] + distance[:, None] * np.linspace(0, 1, _DENSITY_WINDOWS)
        edges = np.hstack([centers - radii, centers + radii])
        weights = np.reshape(second_weights, (-1, 1))
        first, second = (
            np.subtract(*np.hsplit(group.count_below(edges), 2)[::-1]) for group in self
        )
        counts = first + weights * second
        peaks = np.maximum.accumulate(counts, axis=1)
        peaks = np.minimum(peaks, np.maximum.accumulate(counts[:, ::-1], axis=1)[:, ::-1])
        densities = np.divide(counts, peaks, out=np.ones(peaks.shape), where=peaks > 0).min(axis=1)
        return np.where(distance <= widths.min(axis=0) / 2, 1.0, densities)

    def compute_separations(self) -> np.ndarray:
        """Return Ashman's D: the groups' distance in standard deviations, from quantiles."""
        low, median, high = np.stack(
            [group.get_quantiles(_ONE_DEVIATION_QUANTILES) for group in self], axis=1, dtype=float
        )
        return 4 * abs(median[1] - median[0]) / np.maximum((high - low).sum(axis=0), 1e-30)

    def compute_threshold_errors(self) -> np.ndarray:
        """Return the balanced error rate of the threshold that best separates the groups."""
        thresholds = np.hstack([group.values for group in self])
        first, second = (group.count_below(thresholds) / group.counts for group in self)
        return (1 - abs(first - second).max(axis=1)) / 2
