"""The sparse contingency table of two labelings."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import count_keys, is_on_device, to_host
from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._backends.select import select_backend
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._inputs.conventions import parse_noise_labels
from gpu_clustval._inputs.labels.encoding import encode_labels
from gpu_clustval._inputs.labels.factorization import get_shape
from gpu_clustval._inputs.libraries import is_dask
from gpu_clustval._inputs.pairing import pair_inputs

Cells = tuple[np.ndarray, np.ndarray]  # flat indices into the table, ascending, and their counts


@dataclass(frozen=True)
class Contingency:
    """The nonzero cells. Rows that are noise in either labeling are excluded."""

    rows: np.ndarray
    columns: np.ndarray
    counts: np.ndarray
    # The labels of the table's rows and columns, if it was built from labels.
    classes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    clusters: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def from_cells(cls, cells: Cells, classes: np.ndarray, clusters: np.ndarray) -> "Contingency":
        flat_indices, counts = cells
        rows, columns = np.divmod(flat_indices, len(clusters) + 1)
        scored = (rows < len(classes)) & (columns < len(clusters))
        if not scored.any():
            raise DegenerateClusteringError(
                "Every row is noise in at least one labeling. To keep the noise rows, pass "
                "noise=None (in the command, --no-noise)."
            )
        return cls(rows[scored], columns[scored], counts[scored], classes, clusters)

    @cached_property
    def total(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def row_sums(self) -> np.ndarray:
        return np.bincount(self.rows, self.counts).astype(np.int64)

    @cached_property
    def column_sums(self) -> np.ndarray:
        return np.bincount(self.columns, self.counts).astype(np.int64)


def count_cells(backend: Backend, a: Array, b: Array, shape: tuple[int, int]) -> Cells:
    """Cross-tabulate two arrays of codes. `shape` excludes the noise, which has the last code."""
    xp, n_columns = backend.xp, shape[1] + 1
    size = (shape[0] + 1) * n_columns
    tile_rows = backend.hardware.tile_bytes // 8

    def compute_flat_indices(tile: slice) -> Array:
        cells = xp.multiply(backend.asarray(a[tile]), n_columns, dtype=np.int64)
        cells += backend.asarray(b[tile])
        return cells

    with backend.activate():
        if size > max(1024, len(a)):  # a dense table would be mostly empty
            cells, counts = xp.unique(compute_flat_indices(slice(None)), return_counts=True)
            return to_host(cells), to_host(counts).astype(np.int64, copy=False)
        tiles = split_evenly(0, len(a), max(tile_rows, 4 * size))
        tables = backend.map(lambda tile: count_keys(compute_flat_indices(tile), size), tiles)
        table: Any = sum(tables)
    cells = table.nonzero()[0]
    return cells, table[cells].astype(np.int64, copy=False)


def merge_cells(a: Cells, b: Cells) -> Cells:
    cells, inverse = np.unique(np.concatenate([a[0], b[0]]), return_inverse=True)
    return cells, np.bincount(inverse, np.concatenate([a[1], b[1]])).astype(np.int64)


def build_contingency(true: Any, predicted: Any, noise: Any, backend_name: str) -> Contingency:
    """Validate two labelings of the same rows, and return their contingency table."""
    true, predicted = pair_inputs({"labels_true": true, "labels_pred": predicted}).values()
    noise = parse_noise_labels(noise)
    _check_shapes(get_shape(true), get_shape(predicted))
    if is_dask(true) or is_dask(predicted):
        return _tabulate_chunks(true, predicted, noise, select_backend(backend_name, max_threads=1))
    a = encode_labels(true, noise, "labels_true")
    b = encode_labels(predicted, noise, "labels_pred")
    _check_shapes(a.codes.shape, b.codes.shape)
    device_array = next((side.codes for side in (a, b) if is_on_device(side.codes)), None)
    backend = select_backend(backend_name, device_array=device_array)
    cells = count_cells(backend, a.codes, b.codes, (len(a.clusters), len(b.clusters)))
    return Contingency.from_cells(cells, a.clusters, b.clusters)


def _tabulate_chunks(
    true: Any, predicted: Any, noise: tuple[Hashable, ...], backend: Backend
) -> Contingency:
    """Cross-tabulate two labelings on the Dask workers. At least one is a Dask array."""
    from gpu_clustval._execution.dask.graph import defer_call, list_chunks, reduce_tree
    from gpu_clustval._execution.dask.labels import encode_chunked_labels

    lengths = (true if is_dask(true) else predicted).chunks[0]
    a = encode_chunked_labels(true, lengths, noise, "labels_true")
    b = encode_chunked_labels(predicted, lengths, noise, "labels_pred")
    shape = len(a.clusters), len(b.clusters)
    pairs = zip(list_chunks(a.codes), list_chunks(b.codes), strict=True)
    tables = [defer_call(count_cells, backend, *pair, shape) for pair in pairs]
    return Contingency.from_cells(reduce_tree(merge_cells, tables), a.clusters, b.clusters)


def _check_shapes(true: tuple[int, ...], predicted: tuple[int, ...]) -> None:
    """The messages begin like scikit-learn's. A shape of () is not known yet."""
    for name, shape in (("labels_true", true), ("labels_pred", predicted)):
        if shape[1:] not in ((), (1,)):
            raise ValueError(
                f"{name} must be 1D: shape is {shape}, but it needs one label for each row. "
                "For one-hot rows or probabilities, pass their argmax(axis=1)."
            )
    if true and predicted and true[0] != predicted[0]:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: [{true[0]}, "
            f"{predicted[0]}]. labels_true has shape {true} and labels_pred has shape {predicted}: "
            "both need one label per row."
        )
