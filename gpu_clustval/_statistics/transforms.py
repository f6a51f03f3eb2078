"""From raw rows to the coordinates that distances are computed in."""

from dataclasses import dataclass

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, is_on_device, is_sparse, to_dense
from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.columns import sum_row_squares
from gpu_clustval._backends.rowwise import map_to_sphere
from gpu_clustval._inputs.metrics import Metric

# Squared norms in this range have neither overflowed nor lost digits to underflow.
_SAFE_SQUARES = (1e-200, 1e200)
# A GPU reads float32 values under 2^-126 as zero. That is negligible for norms above this.
MIN_FLOAT32_NORM = 2.0**-80
_EXPONENT_BITS = 0x7FF << 52  # of a float64


@dataclass(frozen=True, eq=False)
class Transform:
    """Converts rows to `dtype`, and scales or translates them in ways that preserve the indices."""

    dtype: np.dtype
    exponent: int = 0  # rows are multiplied by 2 ** exponent, which is exact
    origin: np.ndarray | None = None  # a raw row, subtracted before anything is rounded
    normalizes: bool = False
    centers_rows: bool = False
    keep_sparse: bool = False  # sparse rows stay so, and then have no origin
    maps_to_sphere: bool = False  # latitude and longitude become a point on the unit sphere

    @classmethod
    def from_metric(cls, metric: Metric) -> "Transform":
        """Return the transform to the metric's float64 coordinates."""
        return cls(
            np.dtype(np.float64),
            normalizes=metric.is_angular,
            centers_rows=metric.centers_rows,
            maps_to_sphere=metric.is_geographic,
        )

    def is_identity_for(self, dtype: np.dtype) -> bool:
        return dtype == self.dtype and not (
            self.exponent or self.normalizes or self.maps_to_sphere or self.origin is not None
        )

    def apply(self, backend: Backend, raw_rows: Array) -> Array:
        """Return the rows on the backend. The result may be `raw_rows` itself."""
        if not self.keep_sparse:
            raw_rows = to_dense(raw_rows)
        rows = backend.asarray(raw_rows)
        if self.is_identity_for(rows.dtype):
            return rows
        with np.errstate(all="ignore"):
            if self.maps_to_sphere:
                return map_to_sphere(backend.astype(rows, self.dtype))
            if self.normalizes:
                return self._normalize(backend, rows)
            if self.origin is not None:
                rows = _subtract_origin(rows, backend.xp.asarray(self.origin))
            elif is_on_device(rows) and self.dtype == np.float64:
                rows = to_float64(rows)
            rows = backend.astype(rows, self.dtype)
            return rows * 2.0**self.exponent if self.exponent else rows

    def compute_origin_coordinates(self) -> np.ndarray:
        """Return the float64 point that transformed rows are relative to, given an origin."""
        assert self.origin is not None
        origin = self.origin.astype(np.float64)[None]
        return (normalize_rows(self._center_rows(origin)) if self.normalizes else origin)[0]

    def to_data_units(self, values: np.ndarray, degree: int) -> np.ndarray:
        """Return host distances of the given `Metric.degree` in the data's own units."""
        return values / 2 if self.normalizes else self.undo_scaling(values, degree)

    def undo_scaling(self, values: np.ndarray, degree: int) -> np.ndarray:
        """Return host values that scale as `rows ** degree`, without the effect of `exponent`."""
        with np.errstate(over="ignore", under="ignore"):
            return np.ldexp(values, -self.exponent * degree) if self.exponent else values

    def _normalize(self, backend: Backend, rows: Array) -> Array:
        is_plain = self.origin is None and not self.centers_rows
        if is_plain and rows.dtype in (np.float32, np.float16):
            result = backend.normalize_rows(rows)
            if result is not None and bool((result[1] > MIN_FLOAT32_NORM**2).all()):
                return result[0]
        if rows.dtype == np.float16:
            rows = backend.astype(rows, np.float32)
        if self.origin is not None:
            return self._normalize_near_origin(rows)
        rows = rows.copy() if rows.dtype == np.float64 else to_float64(rows)
        return normalize_rows(self._center_rows(rows))

    def _center_rows(self, rows: Array) -> Array:
        return center_rows(rows) if self.centers_rows else rows

    def _normalize_near_origin(self, raw_rows: Array) -> Array:
        """Return unit(row) - unit(origin), accurate for any small angle and any row norm."""
        assert self.origin is not None
        xp = get_namespace(raw_rows)
        rows, row_errors = _scale_by_power_of_two(raw_rows)
        origin, origin_error = _scale_by_power_of_two(xp.asarray(self.origin[None]))
        centered, axis = self._center_rows(rows), self._center_rows(origin)
        axis_norm = xp.sqrt(compute_squared_norms(axis))
        # A row is factor * (origin + step). With a factor of 24 bits and the origin in two halves,
        # the products are exact, so the step keeps all of its digits.
        factors = _round_to_24_bits(centered @ axis[0] / axis_norm**2)[:, None]
        high = _round_to_24_bits(origin)
        steps, errors = _compute_two_sum(rows, -factors * high)
        errors += row_errors - factors * (origin - high + origin_error)
        steps = (self._center_rows(steps) + self._center_rows(errors)) / factors
        squared_steps = compute_squared_norms(steps)
        close = (factors[:, 0] > 0) & (squared_steps < axis_norm**2 / 4)
        growth = xp.where(close, 2 * (steps @ axis[0]) + squared_steps, 0)
        norms = xp.sqrt(axis_norm**2 + growth)
        shrink = growth / ((norms + axis_norm) * axis_norm)
        accurate = (steps - shrink[:, None] * axis) / norms[:, None]
        return xp.where(close[:, None], accurate, normalize_rows(centered) - axis / axis_norm)


def to_float64(values: Array) -> Array:
    """Return the values in float64, subnormal ones included, which a GPU's cast flushes to zero."""
    if not (is_on_device(values) and values.dtype == np.float32):
        return values.astype(np.float64, copy=False)
    # In a float64's fields, a float32's sign, exponent and fraction mean 2^-896 of its value.
    bits = values.view(np.int32).astype(np.int64)
    bits <<= 29
    bits &= ~(7 << 60)  # the copies of the sign
    wide = bits.view(np.float64)
    wide *= 2.0**896
    wide += values * 0  # NaN for what was not finite
    return wide


def _to_float64_with_error(values: Array) -> tuple[Array, Array | float]:
    """Return the values in float64, and what that rounds off 64-bit integers."""
    wide = to_float64(values)
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 8:
        return wide, 0.0
    high, low = (values >> 32).astype(np.float64), (values & 0xFFFFFFFF).astype(np.float64)
    return wide, (high * 2.0**32 - wide) + low


def _subtract_origin(rows: Array, origin: Array) -> Array:
    """Return rows - origin in float64, rounding 64-bit integers only after the subtraction."""
    rows, row_errors = _to_float64_with_error(rows)
    origin, origin_error = _to_float64_with_error(origin)
    return (rows - origin) + (row_errors - origin_error)


def _scale_by_power_of_two(rows: Array) -> tuple[Array, Array]:
    """Return the float64 rows and their errors, scaled exactly to a maximum norm in [1, 2)."""
    wide, errors = _to_float64_with_error(rows)
    largest = get_namespace(wide).maximum(compute_max_norms(wide), 1e-300)
    powers = (largest.view(np.int64) & _EXPONENT_BITS).view(np.float64)[:, None]
    return wide / powers, errors / powers


def _round_to_24_bits(values: Array) -> Array:
    return values.astype(np.float32).astype(np.float64)


def _compute_two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum, and exactly what the rounding lost (Knuth's two-sum)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def compute_squared_norms(rows: Array) -> Array:
    """Return each row's squared Euclidean norm."""
    if is_sparse(rows):
        return np.asarray(rows.multiply(rows).sum(axis=1)).ravel()
    return sum_row_squares(rows)


def compute_max_norms(rows: Array) -> Array:
    """Return each row's largest absolute value."""
    return to_dense(abs(rows).max(axis=1)).ravel()


def center_rows(rows: Array) -> Array:
    """Return each row minus its own mean."""
    rows = rows - rows[:, :1]  # exact under a large offset, which the mean is not
    rows -= rows.mean(axis=1, keepdims=True)
    return rows


def normalize_rows(rows: Array) -> Array:
    """Scale float64 rows to unit norm, in place. Zero rows stay zero."""
    squares = compute_squared_norms(rows)
    xp = get_namespace(squares)
    if not bool(((squares > _SAFE_SQUARES[0]) & (squares < _SAFE_SQUARES[1])).all()):
        _scale_rows(rows, 1 / xp.maximum(compute_max_norms(rows), 1e-300))
        squares = compute_squared_norms(rows)
    _scale_rows(rows, 1 / xp.sqrt(xp.where(squares == 0, 1, squares)))
    return rows


def _scale_rows(rows: Array, factors: Array) -> None:
    if is_sparse(rows):
        rows.data *= factors.repeat(np.diff(rows.indptr))
    else:
        rows *= factors[:, None]
