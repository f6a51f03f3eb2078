"""`scale=` and `pca=`: one transform, fitted once and applied to any later rows."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import (
    get_namespace,
    is_on_device,
    is_sparse,
    move_to_same_device,
    to_dense,
    use_array_device,
)
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._execution.preparation import PreparedInput
from gpu_clustval._inputs.dask.rows import DaskRows
from gpu_clustval._inputs.metrics import COSINE
from gpu_clustval._inputs.options import check_between, check_choice, check_count
from gpu_clustval._inputs.rows import ArrayRows, ConvertedRows, Rows
from gpu_clustval._statistics.feature_statistics import (
    compute_centers_and_scales,
    compute_feature_ranges,
    describe_dominant_feature,
    fit_principal_axes,
    fit_sparse_principal_axes,
    subtract_row_vector,
)
from gpu_clustval._statistics.statistics import Statistics, create_unlabeled_statistics
from gpu_clustval._statistics.transforms import (
    center_rows,
    compute_squared_norms,
    normalize_rows,
    to_float64,
)

SCALINGS = ("standard", "minmax", "robust")
_ARRAY_FIELDS = ("centres", "scales", "mean", "components")
_HOST_TILE_VALUES, _DEVICE_TILE_VALUES = 1 << 17, 1 << 23
_RESIDENT_FRACTION = 0.35
# Above this many features, Lanczos iteration on sparse rows is faster than a dense decomposition.
_MAX_DENSE_PCA_FEATURES = 2048
# Exact quartiles of Dask input would move every value to the client.
_DASK_QUARTILE_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """Aligns the columns, scales them, and projects the rows. Each step is optional.

    Under cosine and correlation the rows are normalized before each step, so that no result depends
    on their norms.
    """

    n_features: int
    feature_names: tuple[str, ...] | None = None
    scale: str | None = None
    pca: float | None = None
    angle: str | None = None  # "cosine" or "correlation", if rows are normalized before projection
    # Spelled as in monitor files. None if centering would change no distance between sparse rows.
    centres: np.ndarray | None = None
    scales: np.ndarray | None = None
    mean: np.ndarray | None = None  # of the rows that are projected
    components: np.ndarray | None = None  # (features, components)
    dominance: tuple[str, ...] = ()  # the note on the features that a projection hides
    input_angle: str | None = None  # like `angle`, if rows are normalized before they are scaled

    def apply(self, prepared: PreparedInput) -> PreparedInput:
        """Return the transformed input, whose rows are cached if they fit in the budget."""
        context, memory = prepared.context, prepared.context.memory
        rows = self.create_view(prepared.inputs.rows)
        if rows is prepared.inputs.rows:
            return prepared
        # Under correlation, each row was centered before it was projected.
        metric = COSINE if self.angle == "correlation" else prepared.inputs.metric
        inputs = replace(prepared.inputs, rows=rows, metric=metric)
        if prepared.rows is not prepared.inputs.rows:
            rows = self.create_view(prepared.rows)
        n_bytes = rows.shape[0] * rows.shape[1] * rows.dtype.itemsize
        if isinstance(rows, _TransformedRows) and memory.can_fit(_RESIDENT_FRACTION, n_bytes):
            rows = rows.wrap_matrix(rows.read_all())
            context = replace(context, memory=memory.with_reserved(n_bytes))
        return PreparedInput(inputs, context, rows, prepared.keep_sparse and rows.sparse)

    def create_view(self, rows: Rows) -> Rows:
        """Return the rows, transformed a block at a time as they are read."""
        order = self._match_columns(rows)
        if self._is_identity and order is None:
            return rows
        dtype = rows.dtype if self._is_identity else rows.precision
        n_outputs = self.n_features if self.components is None else self.components.shape[1]
        names = (self.feature_names or rows.feature_names) if self.components is None else None
        keeps_zeros = self._supports_sparse and self.centres is None and self.components is None
        if rows.sparse and keeps_zeros:
            matrix = (
                rows.read_all() if order is None else rows.read_all()[:, order].sorted_indices()
            )
            return ArrayRows(matrix if self._is_identity else self._scale_sparse(matrix), names)
        convert = partial(self._transform_block, order, dtype, n_outputs)
        view: Rows
        if isinstance(rows, DaskRows):
            view, array = copy.copy(rows), rows.dask_array
            chunks, meta = (array.chunks[0], (n_outputs,)), array._meta.astype(dtype)
            view.dask_array = array.map_blocks(convert, chunks=chunks, meta=meta)
        else:
            view = _TransformedRows(rows, dtype, convert)
        view.shape, view.feature_names = (rows.shape[0], n_outputs), names
        view.dtype, view.itemsize = dtype, dtype.itemsize
        return view

    def transform_array(self, array: Array, feature_names: tuple[str, ...] | None = None) -> Array:
        """Return the transformed rows of an in-memory array."""
        return self.create_view(ArrayRows(array, feature_names)).read_all()

    @property
    def _is_identity(self) -> bool:
        return self.scales is None and self.components is None and self.input_angle is None

    @property
    def _supports_sparse(self) -> bool:
        return "correlation" not in (self.angle, self.input_angle)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return settings that JSON can hold, and arrays by name."""
        fields = dict(vars(self))
        if self.input_angle is None:  # releases that lack this field can then load the transform
            del fields["input_angle"]
        settings = {name: value for name, value in fields.items() if name not in _ARRAY_FIELDS}
        return settings, {name: fields[name] for name in _ARRAY_FIELDS if fields[name] is not None}

    @classmethod
    def from_stored(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> "Preprocessing":
        """Return the transform that `to_stored` described."""
        lists = {name: tuple(value) for name, value in settings.items() if isinstance(value, list)}
        fitted = cls(**{**settings, **lists, **arrays})
        lengths = {len(array) for array in arrays.values()}
        has_scales = fitted.scale is None or fitted.scales is not None
        has_axes = fitted.pca is None or (fitted.mean is not None and fitted.components is not None)
        if not (has_scales and has_axes and lengths <= {fitted.n_features}):
            raise ValueError("The stored transform's arrays do not match its settings.")
        return fitted

    def _match_columns(self, rows: Rows) -> np.ndarray | None:
        """Return the positions of the fitted columns in `rows`, or None if the order is equal."""
        fitted, given = self.feature_names, rows.feature_names
        if not (fitted and given) or fitted == given:
            if rows.shape[1] != self.n_features:
                raise ValueError(
                    f"X has {rows.shape[1]} features, and the fitted rows had {self.n_features}: "
                    "pass the same features, with one row for each sample."
                )
            return None
        positions, known = {name: position for position, name in enumerate(given)}, set(fitted)
        problems = []
        if missing := [name for name in fitted if name not in positions]:
            problems.append(f"lacks {_format_columns(missing)}")
        if unknown := [name for name in given if name not in known]:
            problems.append(f"has {_format_columns(unknown)}, which the fitted rows lacked")
        if not problems and not len(given) == len(positions) == len(fitted):
            problems.append("cannot be matched by name, since a column's name is repeated")
        if problems:
            raise ValueError(
                f"X {' and '.join(problems)}: pass exactly the fitted columns, in any order."
            )
        return np.array([positions[name] for name in fitted])

    def _transform_block(
        self, order: np.ndarray | None, dtype: np.dtype, n_outputs: int, rows: Array
    ) -> Array:
        """Return a dense block of transformed rows, on the device of `rows`."""
        xp = get_namespace(rows)
        tile_values = _DEVICE_TILE_VALUES if is_on_device(rows) else _HOST_TILE_VALUES
        with use_array_device(rows), np.errstate(all="ignore"):  # the caller rejects NaN
            if order is not None:
                rows = rows[:, move_to_same_device(order, rows)]
            if self._is_identity:
                return to_dense(rows)
            if is_sparse(rows) and self._supports_sparse and self.mean is not None:
                operator, is_nonzero = self._prepare_sparse(rows)
                projected = subtract_row_vector(operator, self.mean) @ self.components
                return (projected * is_nonzero).astype(dtype, copy=False)
            result = xp.empty((rows.shape[0], n_outputs), dtype)
            for tile in split_evenly(0, rows.shape[0], tile_values // self.n_features):
                values = to_float64(to_dense(rows[tile])).copy()
                result[tile] = self._project(self._prepare_dense(values))
            return result

    def _prepare_dense(self, rows: Array) -> Array:
        """Apply the steps before the projection to float64 rows, which may be modified."""
        rows = _normalize_rows(rows, self.input_angle)
        if self.centres is not None:
            centers = move_to_same_device(self.centres, rows)
            rows -= centers * _flag_nonzero_rows(rows) if self.input_angle else centers
        if self.scales is not None:
            rows /= move_to_same_device(self.scales, rows)
        return _normalize_rows(rows, self.angle)

    def _project(self, rows: Array) -> Array:
        if self.components is None or self.mean is None:
            return rows
        centered = rows - move_to_same_device(self.mean, rows)
        projected = centered @ move_to_same_device(self.components, rows)
        return projected * _flag_nonzero_rows(rows) if self.angle else projected

    def _scale_sparse(self, matrix: Any) -> Any:
        """Return a float64 copy, scaled but not centered."""
        matrix = _normalize_rows(matrix.astype(np.float64), self.input_angle)
        if self.scales is not None:
            matrix.data /= self.scales[matrix.indices]
        return matrix

    def _prepare_sparse(self, matrix: Any) -> tuple[Any, Array]:
        """Return `_prepare_dense` as a `LinearOperator`, and a mask that keeps zero rows zero."""
        from scipy.sparse import diags_array
        from scipy.sparse.linalg import aslinearoperator

        matrix, shift = self._scale_sparse(matrix), np.zeros(self.n_features)
        if self.centres is not None and self.scales is not None:
            shift = self.centres / self.scales
        elif self.angle:
            matrix = normalize_rows(matrix)  # so that the squares below cannot overflow
        operator = subtract_row_vector(matrix, shift)
        if not self.angle:
            return operator, 1
        squared_norms = compute_squared_norms(matrix) - 2 * (matrix @ shift) + shift @ shift
        is_nonzero = squared_norms > 0
        if self.input_angle:
            is_nonzero &= compute_squared_norms(matrix) > 0
        factors = is_nonzero / np.sqrt(np.where(is_nonzero, squared_norms, 1))
        return aslinearoperator(diags_array(factors)) @ operator, is_nonzero[:, None]


def _normalize_rows(rows: Array, angle: str | None) -> Array:
    rows = center_rows(rows) if angle == "correlation" else rows
    return normalize_rows(rows) if angle else rows


def _flag_nonzero_rows(normalized: Array) -> Array:
    """Return an (n_rows, 1) mask that keeps zero vectors zero after centering."""
    return (compute_squared_norms(normalized) != 0)[:, None]


def fit_preprocessing(
    prepared: PreparedInput, scale: str | None, pca: float | None
) -> Preprocessing:
    """Fit `scale=` and `pca=` to all rows, with their weights."""
    rows, metric = prepared.inputs.rows, prepared.inputs.metric
    fitted = Preprocessing(rows.shape[1], rows.feature_names)
    if scale is None and pca is None:
        return fitted
    if scale is not None:
        check_choice("scale", scale, SCALINGS)
    if pca is not None:
        pca = check_between("pca", pca, 0, 1) if isinstance(pca, float) else check_count("pca", pca)
        if pca > rows.shape[1]:
            raise ValueError(f"pca={pca} is more than the {rows.shape[1]} features of X.")
    if not metric.allows_preprocessing:
        raise ValueError(
            f"metric={metric.name!r} needs the values of X as they are: leave out scale= and pca=."
        )
    stats = create_unlabeled_statistics(prepared)
    if not stats.clustering.n_clusters:
        raise ValueError("sample_weight is 0 in every row: scale= and pca= need a positive weight.")
    if scale is not None:
        fitted = _fit_scaling(fitted, prepared, scale)
    if pca is not None:
        fitted = add_projection(fitted, stats, pca)
    return fitted


def _fit_scaling(fitted: Preprocessing, prepared: PreparedInput, scale: str) -> Preprocessing:
    inputs, metric = prepared.inputs, prepared.inputs.metric
    fitted = replace(fitted, input_angle=metric.name if metric.is_angular else None)
    sample_fraction = _DASK_QUARTILE_ROWS / inputs.rows.shape[0] if inputs.is_distributed else 1
    stats = create_unlabeled_statistics(fitted.apply(prepared))
    centers, scales = compute_centers_and_scales(stats, scale, min(1, sample_fraction))
    is_translation_invariant = metric.degree and not metric.is_angular
    stays_sparse = inputs.rows.sparse and (is_translation_invariant or not centers.any())
    return replace(fitted, scale=scale, centres=None if stays_sparse else centers, scales=scales)


def add_projection(fitted: Preprocessing, stats: Statistics, pca: float) -> Preprocessing:
    """Return the transform, followed by a projection on the principal components."""
    rows, metric = stats.clustering.rows, stats.clustering.metric
    fitted = replace(fitted, pca=pca, angle=metric.name if metric.is_angular else None)
    measured, unit = fitted, 1.0
    if fitted.scale is None:
        minimums, maximums = compute_feature_ranges(stats)
        fitted = replace(fitted, dominance=tuple(describe_dominant_feature(stats)))
        if not metric.is_angular:  # measure in one common unit, whose squares cannot overflow
            unit = 2.0 ** np.frexp((maximums - minimums).max())[1]
            measured = replace(fitted, scales=np.full(fitted.n_features, unit))
    is_wide = rows.shape[1] > _MAX_DENSE_PCA_FEATURES
    if rows.sparse and is_wide and fitted._supports_sparse and 1 <= pca < min(rows.shape):
        operator, _ = measured._prepare_sparse(rows.read_all())
        mean, components = fit_sparse_principal_axes(stats, operator, int(pca))
    else:
        mean, components = fit_principal_axes(stats, measured._prepare_dense, pca)
    return replace(fitted, mean=mean * unit, components=components)


class _TransformedRows(ConvertedRows):
    """Converts in slices: after a projection, the source's rows are far larger than the result."""

    def read(self, start: int, stop: int) -> Array:
        if self.in_memory or self.on_device:
            return self._convert(self._source.read(start, stop))
        return self._convert_in_slices(
            stop - start, lambda span: self._source.read(start + span.start, start + span.stop)
        )

    def take(self, indices: Array) -> Array:
        return self._convert_in_slices(len(indices), lambda span: self._source.take(indices[span]))

    def _convert_in_slices(self, n_rows: int, read: Callable[[slice], Array]) -> Array:
        tile_values = _DEVICE_TILE_VALUES if self.on_device else _HOST_TILE_VALUES
        max_rows = max(tile_values, n_rows * self.shape[1]) // self._source.shape[1]
        spans = split_evenly(0, n_rows, max_rows)
        if len(spans) < 2:
            return self._convert(read(slice(0, n_rows)))
        result = get_namespace(self._source.read(0, 0)).empty((n_rows, self.shape[1]), self.dtype)
        for span in spans:
            result[span] = self._convert(read(span))
        return result

    def load_if_fits(self, max_bytes: int) -> Rows:
        return Rows.load_if_fits(self, max_bytes)


def _format_columns(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"the column{'s' if len(names) > 1 else ''} {', '.join(map(repr, names[:5]))}{more}"
