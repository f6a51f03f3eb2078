"""Opening of a file, or of the shards of a directory or a glob, as one `Source`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Array
from gpu_clustval._files.formats import dispatch as formats
from gpu_clustval._files.names import format_names
from gpu_clustval._files.shards import Shards, find_shards, validate_shards
from gpu_clustval._files.source import ReadResult, Source, make_option_error, prefix_errors
from gpu_clustval._inputs.column_roles import MIN_EVIDENCE_ROWS
from gpu_clustval._inputs.containers.arrays import from_sparse
from gpu_clustval._inputs.libraries import import_pyarrow
from gpu_clustval._inputs.rows import Rows, StackedRows


def open_source(
    path: Path | list[Path],
    requested: Sequence[str],
    shard_order: str | None,
    expected_rows: int | None = None,
    encoding: str | None = None,
) -> Source:
    """Open a file, or the shards of a directory, a glob or a list. See `open_file`."""
    if isinstance(path, list):
        return ShardedSource(validate_shards(path), requested, encoding)
    if formats.is_single_file(path):
        return formats.open_file(path, requested, expected_rows, encoding)
    return ShardedSource(find_shards(path, shard_order), requested, encoding)


class FileRows(Rows):
    """Rows whose read errors name `path`. With `reopen`, the file is closed between reads."""

    def __init__(self, path: Path, rows: Rows, reopen: Callable[[], Any] | None = None) -> None:
        self.copy_metadata(rows)
        self._path, self._open_rows = path, reopen or (lambda: rows)

    def read(self, start: int, stop: int) -> Array:
        with prefix_errors(self._path):
            return self._open_rows().read(start, stop)


class ShardedSource(Source):
    """The concatenation of files that have the same columns."""

    def __init__(self, shards: Shards, requested: Sequence[str], encoding: str | None) -> None:
        self.shards, paths = shards, shards.paths
        self.sizes: dict[str, int] = {}  # the row count of each shard by its key, once it is read
        self._sources = {}
        for path in paths:
            with prefix_errors(Path(path.name)):
                self._sources[path] = source = formats.open_file(path, requested, None, encoding)
                first = self._sources[paths[0]]
                if difference := sorted(source.kinds.keys() ^ first.kinds.keys()):
                    raise ValueError(
                        f"This shard and {paths[0].name} differ in {format_names(difference)}. "
                        "Every shard must have the same columns."
                    )
        self.is_table, self.kinds, self.is_text = first.is_table, first.kinds, first.is_text
        self.index_columns, self.row_names = first.index_columns, first.row_names
        self.notes = first.notes

    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str]
    ) -> ReadResult:
        shards: list[Rows] = []
        parts: dict[str, list[Any]] = {name: [] for name in (*labels, *ids)}
        for key, (path, source) in zip(self.shards.keys, self._sources.items(), strict=True):
            with prefix_errors(Path(path.name)):
                source.max_bytes = self.max_bytes and self.max_bytes // len(self._sources)
                rows, columns = source.read(features, labels, ids)
                for name, column in columns.items():
                    parts[name].append(column)
                lengths = map(len, columns.values())
                self.sizes[key] = rows.shape[0] if rows else max(lengths, default=0)
                if rows is None:
                    continue
                _check_shard(rows, columns, shards[0] if shards else rows)
            if not rows.in_memory:
                is_mapped = formats.detect_suffix(path) in formats.MAPPED_READERS
                reopen = partial(_read_features, source, features) if is_mapped else None
                rows = FileRows(Path(path.name), rows, reopen)
            shards.append(rows)
        return _stack_shards(shards), {name: _concatenate_parts(parts[name]) for name in parts}

    def read_head(self, name: str) -> np.ndarray:
        heads = []
        for source in self._sources.values():  # Spark's first shards may be empty
            heads.append(source.read_head(name))
            if sum(map(len, heads)) >= MIN_EVIDENCE_ROWS:
                break
        return _concatenate_parts(heads)

    def choose_default_vectors(self) -> str | None:
        return self._sources[self.shards.paths[0]].choose_default_vectors()


def check_shard_order(*sources: Source) -> None:
    """Reject shards in an ambiguous order, unless two sources have the same keys and sizes."""
    sharded = [source for source in sources if isinstance(source, ShardedSource)]
    if len(sharded) == 2:
        vector_sizes, label_sizes = (source.sizes for source in sharded)
        if list(vector_sizes.items()) == list(label_sizes.items()):
            return
        if len(vector_sizes) > 1 and vector_sizes.keys() == label_sizes.keys():
            for key, size in vector_sizes.items():
                if size != label_sizes[key]:
                    raise ValueError(
                        f"Shard {key!r} has {label_sizes[key]:,} labels for {size:,} vectors. "
                        "Split both in the same way, or concatenate the labels into one file."
                    )
    for source in sharded:
        if ambiguity := source.shards.ambiguity:
            raise make_option_error(
                f"Rows are paired by position, and the shard order is ambiguous: {ambiguity}.",
                "Pass the files as a list of `Path`s, in their order.",
                "Pair by --id-column, or state the order: --shard-order text is that of pandas and "
                "Arrow, and natural has part-2 before part-10.",
            )


def _read_features(source: Source, features: Sequence[str]) -> Rows | None:
    return source.read(features, (), ())[0]


def _check_shard(rows: Rows, columns: dict[str, Any], first: Rows) -> None:
    if rows.shape[1] != first.shape[1]:
        raise ValueError(
            f"This shard has {rows.shape[1]} features, and the first has {first.shape[1]}. "
            "Pass a glob that matches only the shards."
        )
    if rows.feature_names and first.feature_names not in (None, rows.feature_names):
        raise ValueError(
            "This shard's feature names differ from the first shard's, or are in another order. "
            "Concatenate the shards by name, and save them as one file."
        )
    for name, column in columns.items():
        if len(column) != rows.shape[0]:
            raise ValueError(f"{name!r} has {len(column):,} rows for {rows.shape[0]:,} vectors.")


def _stack_shards(shards: list[Rows]) -> Rows | None:
    if len(shards) < 2:
        return shards[0] if shards else None
    if not (any(shard.sparse for shard in shards) and all(shard.in_memory for shard in shards)):
        return StackedRows(shards)
    from scipy import sparse

    matrix = sparse.vstack([sparse.csr_array(shard.read_all()) for shard in shards])
    return from_sparse(matrix, shards[0].feature_names)


def _concatenate_parts(parts: list[Any]) -> Any:
    """Concatenate the shards' categorical, Arrow or NumPy parts of one column."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if all(hasattr(part, "categories") for part in parts):
        from pandas.api.types import union_categoricals

        return union_categoricals(parts, ignore_order=True)
    if hasattr(parts[0], "chunks"):
        if len({part.type for part in parts}) == 1:
            chunks = [chunk for part in parts for chunk in part.chunks]
            return import_pyarrow().chunked_array(chunks, parts[0].type)
        parts = [np.array(part.to_pylist(), object) for part in parts]
    parts = list(map(np.asarray, parts))
    is_mixed = len({part.dtype.kind for part in parts}) > 1  # promotion could round, or make text
    return np.concatenate(parts, dtype=object if is_mixed else None)
