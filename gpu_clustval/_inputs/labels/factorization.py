"""Factorization of a column of labels, from any container, into distinct values and row keys."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

import numpy as np

from gpu_clustval._backends.arrays import (
    count_keys,
    get_namespace,
    is_on_device,
    is_sparse,
    use_array_device,
)
from gpu_clustval._backends.base import Array
from gpu_clustval._inputs.containers.arrays import convert_tensor
from gpu_clustval._inputs.containers.disk_arrays import check_stored_rows
from gpu_clustval._inputs.error_formatting import format_row_location, format_value
from gpu_clustval._inputs.libraries import import_pyarrow, is_instance_of, is_pandas, is_tensor

_CHUNK_LABELS = 1 << 15  # temporaries stay in cache: 1.3 times as fast as whole arrays, with noise
_MAX_DEVICE_BINS = 1 << 16
_CATEGORY_SAMPLE_SIZE = 1 << 16  # usually contains every category, in a third of the time

type ValueOrder = Literal["ascending", "categorical", "unsorted"]


@dataclass(slots=True)
class Factors:
    """Row i has the label `values[j]` for which `value_keys[j] == keys[i] - offset`."""

    keys: Array
    values: np.ndarray  # on the host; each occurs at least once
    value_keys: np.ndarray  # ascending
    counts: np.ndarray
    order: ValueOrder
    offset: int = 0

    def expand_to_rows(self, entries: np.ndarray) -> Array:
        """Return, as int32, each row's element of `entries`, which is parallel to `values`."""
        table = np.zeros(self.value_keys[-1] + 1, np.int32)
        table[self.value_keys] = entries
        if is_on_device(self.keys):
            with use_array_device(self.keys):
                return get_namespace(self.keys).asarray(table)[self.keys]
        result = np.empty(len(self.keys), np.int32)
        for keys, out in zip(_split_chunks(self.keys), _split_chunks(result), strict=True):
            # Every key is in range, and the default mode would buffer the output.
            table.take(_subtract_offset(keys, self.offset), out=out, mode="clip")
        return result


def get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of any container without converting it. A scalar has the shape ()."""
    if (shape := getattr(value, "shape", None)) is not None:
        return tuple(shape)
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        return ()
    if isinstance(value, Sequence) and len(value) and not isinstance(value[0], tuple):
        return (len(value), *get_shape(value[0]))
    return (len(value),)


def factorize_labels(labels: Any, name: str) -> Factors:
    """Factorize one column of labels. `name` is the parameter's name, for error messages."""
    if isinstance(labels, np.ndarray):
        return _factorize_array(labels, name)
    is_collection = isinstance(labels, Iterable) or hasattr(labels, "shape") or is_tensor(labels)
    if not is_collection or isinstance(labels, str | bytes | Mapping | Set) or is_sparse(labels):
        raise TypeError(
            f"{name} is of type {type(labels).__name__}. "
            "Pass a list, an array or a column, with one label for each row."
        )
    if isinstance(labels, Sequence):
        return _factorize_sequence(labels, name)
    if shape := get_shape(labels):
        _check_shape(shape, name)
    if hasattr(labels, "to_cupy"):  # cuDF
        column = labels[labels.columns[0]] if labels.ndim == 2 else labels
        if getattr(column.dtype, "kind", "O") in "biuf" and not column.null_count:
            return _factorize_array(column.to_cupy(), name)
        return _factorize_arrow(column.to_arrow(), name)
    if is_pandas(labels):
        return _factorize_pandas(labels.iloc[:, 0] if labels.ndim == 2 else labels, name)
    if is_instance_of(labels, "polars", "DataFrame", "Series"):
        return _factorize_polars(labels.to_series() if len(shape) == 2 else labels, name)
    if is_instance_of(labels, "pyarrow", "Array", "ChunkedArray", "Table", "RecordBatch"):
        return _factorize_arrow(labels.column(0) if len(shape) == 2 else labels, name)
    if is_tensor(labels):
        check_stored_rows(labels)
        return _factorize_array(convert_tensor(labels), name)
    return _factorize_sequence(list(labels), name)


def make_missing_error(is_missing: np.ndarray, name: str) -> ValueError:
    """Return the error for labels that are None, NaN, null or masked."""
    return ValueError(
        f"{name} has a missing value in {format_row_location(is_missing)}. "
        "Drop those rows, or assign them a noise label such as -1."
    )


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 1 and shape[1:] != (1,):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but needs one label for each row. "
            "For one-hot rows or probabilities, pass their argmax(axis=1)."
        )
    if shape[0] == 0:
        raise ValueError(f"{name} is empty. Pass one label for each row.")


def _factorize_array(labels: Any, name: str) -> Factors:
    _check_shape(labels.shape, name)
    if type(labels) is not np.ndarray and isinstance(labels, np.ndarray):
        if np.ma.is_masked(labels):
            raise make_missing_error(np.ma.getmaskarray(labels), name)
        labels = np.asarray(labels)
    if labels.ndim == 2:
        labels = labels[:, 0]
    if labels.dtype.kind == "V" and labels.dtype.type.__module__ == "ml_dtypes":
        labels = labels.astype(np.float32)
    if is_on_device(labels):
        with use_array_device(labels):
            return _factorize_on_device(labels)
    kind = labels.dtype.kind
    if kind in "iub":
        return _factorize_integers(labels, labels.dtype)
    if kind == "f":
        with np.errstate(invalid="ignore"):
            integers = labels.astype(np.int64)
        if (integers == labels).all() and integers.max() < np.iinfo(np.int64).max:
            return _factorize_integers(integers, labels.dtype)
    if kind in "fcmM":
        return _factorize_by_sorting(labels, labels.dtype)
    return _factorize_objects(labels, name, labels.dtype if kind in "US" else object)


def _factorize_sequence(labels: Sequence[Any], name: str) -> Factors:
    _check_shape((len(labels),), name)
    first = labels[0]
    if isinstance(first, list):
        _check_shape(get_shape(labels), name)
        labels = [row[0] if get_shape(row) == (1,) else row for row in labels]
        return _factorize_sequence(labels, name)
    if is_instance_of(first, "torch", "Tensor"):  # tensors hash by identity
        return _factorize_sequence([label.tolist() for label in labels], name)
    is_number = isinstance(first, int | float) or is_tensor(first)
    if is_number and not isinstance(first, Enum | str | bytes):
        array = _convert_exactly(labels)
        if array is not None:
            return _factorize_array(array, name)
    return _factorize_objects(labels, name)


def _convert_exactly(labels: Sequence[Any]) -> np.ndarray | None:
    """Return `labels` as an array, or None if that would round one or convert it to a string."""
    try:
        array = np.array(labels)
    except ValueError:
        return None
    if array.dtype.kind == "f":
        return array if float(np.abs(array).max()) < 2**53 else None
    return array if array.dtype.kind in "biumM" else None


def _factorize_objects(labels: Any, name: str, dtype: Any = object) -> Factors:
    """This is as fast as `pandas.factorize`, which in pandas 2 truncates strings at a NUL."""
    items = labels
    if isinstance(labels, np.ndarray):
        items = itertools.chain.from_iterable(chunk.tolist() for chunk in _split_chunks(labels))
    key_by_label: dict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        keys = np.fromiter(map(key_by_label.__getitem__, items), np.int32, len(labels))
    except TypeError:
        for row, label in enumerate(labels):
            if not isinstance(label, Hashable):
                raise TypeError(
                    f"{name} holds {format_value(label)} in row {row}, which is not a label. "
                    "Pass one number, string or tuple for each row."
                ) from None
        raise
    return _factorize_dictionary(keys, np.fromiter(key_by_label, object).astype(dtype), "unsorted")


def _factorize_pandas(column: Any, name: str) -> Factors:
    values = getattr(column, "array", column)
    if isinstance(column.dtype, np.dtype) or getattr(values.dtype, "storage", "") == "python":
        return _factorize_array(np.asarray(values), name)
    if values.dtype.kind in "biuf" and not values.isna().any():
        return _factorize_array(values.to_numpy(), name)
    if str(getattr(values.dtype, "pyarrow_dtype", "")).startswith("dictionary"):
        return _factorize_arrow(import_pyarrow().array(values), name)
    is_categorical = hasattr(values, "categories")
    keys, distinct = (values.codes, values.categories) if is_categorical else values.factorize()
    if keys.min() < 0:
        raise make_missing_error(keys < 0, name)
    order: ValueOrder = "categorical" if is_categorical else "unsorted"
    return _factorize_dictionary(keys, distinct.to_numpy(), order)


def _factorize_arrow(column: Any, name: str) -> Factors:
    import pandas

    types = import_pyarrow().types
    if types.is_dictionary(column.type):
        try:
            return _factorize_pandas(column.to_pandas(), name)
        except ValueError:  # a dictionary may hold duplicates and nulls, which categories may not
            return _factorize_arrow(column.cast(column.type.value_type), name)
    if column.null_count:
        raise make_missing_error(column.is_null().to_numpy(zero_copy_only=False), name)
    if types.is_primitive(column.type) or types.is_nested(column.type):
        return _factorize_array(column.to_numpy(zero_copy_only=False), name)
    if types.is_string(column.type) or types.is_large_string(column.type):
        return _factorize_pandas(pandas.arrays.ArrowExtensionArray(column), name)
    return _factorize_sequence(column.to_pylist(), name)


def _factorize_polars(column: Any, name: str) -> Factors:
    """Polars' physical codes need no pyarrow, and for strings are six times as fast as Arrow's."""
    polars = sys.modules["polars"]
    if column.null_count():
        raise make_missing_error(column.is_null().to_numpy(), name)
    if "128" in str(column.dtype.base_type()):  # NumPy has no 128-bit integers
        return _factorize_sequence(column.to_list(), name)
    if column.dtype == polars.String:
        column = column.cast(polars.Categorical)
    if column.dtype not in (polars.Categorical, polars.Enum):
        return _factorize_array(column.to_numpy(), name)
    factors = _factorize_array(column.to_physical().to_numpy(), name)
    distinct = column.gather_every(1 + len(column) // _CATEGORY_SAMPLE_SIZE).unique()
    if len(distinct) < len(factors.values):
        distinct = column.unique()
    order = distinct.to_physical().to_numpy().argsort()
    factors.values = np.array(distinct.to_list(), object)[order]
    factors.order = "categorical" if column.dtype == polars.Enum else "unsorted"
    return factors


def _factorize_on_device(labels: Array) -> Factors:
    """Integers in a short range are counted in a histogram, which avoids a sort."""
    xp = get_namespace(labels)
    if labels.dtype.kind == "i":
        low, high = xp.stack([labels.min(), labels.max()]).tolist()  # one synchronization
        if high - low < _MAX_DEVICE_BINS:
            keys = xp.subtract(labels, np.int64(low), dtype=np.int64)
            counts = count_keys(keys, high - low + 1)
            bins = counts.nonzero()[0]
            return Factors(keys, (bins + low).astype(labels.dtype), bins, counts[bins], "ascending")
    values, keys, counts = xp.unique(labels, return_inverse=True, return_counts=True)
    return Factors(keys, values.get(), np.arange(len(values)), counts.get(), "ascending")


def _factorize_integers(labels: np.ndarray, dtype: np.dtype) -> Factors:
    low, high = int(labels.min()), int(labels.max())
    max_bins = max(2 * len(labels), 1024)
    if high - low > max_bins or high > np.iinfo(np.intp).max:
        return _factorize_by_sorting(labels, dtype)
    offset = 0 if low >= 0 and high <= max_bins else low
    bins, counts = _count_occurrences(labels, offset, high - offset + 1)
    return Factors(labels, (bins + offset).astype(dtype), bins, counts, "ascending", offset)


def _factorize_dictionary(keys: np.ndarray, dictionary: np.ndarray, order: ValueOrder) -> Factors:
    """Factorize dictionary-encoded labels, dropping the unused entries of `dictionary`."""
    bins, counts = _count_occurrences(keys, 0, len(dictionary))
    return Factors(keys, dictionary[bins], bins, counts, order)


def _factorize_by_sorting(labels: np.ndarray, dtype: np.dtype) -> Factors:
    values, keys, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return Factors(keys, values.astype(dtype), np.arange(len(values)), counts, "ascending")


def _count_occurrences(keys: np.ndarray, offset: int, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of `keys - offset`, and their counts."""
    counts = np.zeros(n_bins, np.int64)
    for chunk in _split_chunks(keys):
        np.add.at(counts, _subtract_offset(chunk, offset), 1)
    bins = counts.nonzero()[0]
    return bins, counts[bins]


def _split_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (array[start : start + _CHUNK_LABELS] for start in range(0, len(array), _CHUNK_LABELS))


def _subtract_offset(keys: np.ndarray, offset: int) -> np.ndarray:
    indices = keys.astype(np.intp, copy=False)
    return indices - offset if offset else indices
