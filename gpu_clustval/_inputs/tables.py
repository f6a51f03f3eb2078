"""Separation of named columns, such as the labels, from the features of a table or an AnnData."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpu_clustval._inputs.column_roles import HEAD_ROWS, is_key_candidate, make_id_column
from gpu_clustval._inputs.containers import anndata_matrices, arrow, record_batches, streams
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.containers.queries import has_stable_order
from gpu_clustval._inputs.dask.rows import DaskRows
from gpu_clustval._inputs.libraries import is_dask, is_instance_of
from gpu_clustval._inputs.options import FittedRep, format_suggestion
from gpu_clustval._inputs.row_ids import IdColumn, IdRole, convert_to_numpy, get_row_index
from gpu_clustval._inputs.rows import Rows, UnstableOrder


def split_table(
    X: Any, names: Sequence[str], use_rep: str | None, max_bytes: int | None
) -> tuple[Any, dict[str, Any]]:
    """Return the features, and the columns `names`. Up to `max_bytes` may be read into memory."""
    if anndata_matrices.is_anndata(X):
        _check_names(names, X.obs.columns, "adata.obs")
        matrix, var_names = anndata_matrices.select_representation(X, use_rep)
        matrix, _ = split_table(matrix, (), None, max_bytes)
        rows = DaskRows(matrix) if is_dask(matrix) else convert_to_rows(matrix)
        rows.feature_names = var_names or rows.feature_names
        rows.read_id_columns = partial(
            _read_id_columns, X.obs.get, {"obs_names": X.obs_names}, (), ()
        )
        return rows, {name: X.obs[name] for name in names}
    if anndata_matrices.is_backed_sparse(X):
        X = anndata_matrices.from_backed_sparse(X, max_bytes)
    if streams.is_stream(X):
        return _split_stream(X, names, use_rep, max_bytes)
    if is_instance_of(X, "pyarrow", "Table", "RecordBatch"):
        return _split_arrow(X.schema, names, use_rep, X.select, partial(_read_table_rows, X))
    if is_instance_of(X, "pyarrow.parquet", "ParquetFile"):
        read_rows = partial(record_batches.from_parquet_file, X)
        return _split_arrow(X.schema_arrow, names, use_rep, X.read, read_rows)
    if is_instance_of(X, "pyarrow.dataset", "Dataset"):
        read_rows = partial(record_batches.from_dataset, X)
        return _split_arrow(X.schema, names, use_rep, X.to_table, read_rows)
    if not (names or use_rep):
        return X, {}
    columns = getattr(X, "columns", None) if hasattr(type(X), "shape") else None
    if (columns := X.dtype.names if isinstance(X, np.ndarray) else columns) is None:
        if not names and isinstance(use_rep, FittedRep):
            return X, {}
        raise TypeError(
            f"{names[0] if names else use_rep!r} names a column, but X is of type "
            f"{type(X).__name__} and has none. Pass the values themselves, or a table as X."
        )
    # pandas, Polars, cuDF, Dask and structured arrays can all be indexed by a name or a list.
    features = _select_features(list(columns), names, use_rep)
    selected = X[features]
    if use_rep and not (is_dask(X) or hasattr(X, "to_cupy")):
        selected = convert_to_rows(selected)
        unused = [name for name in columns if name not in features]
        indexes = {} if (index := get_row_index(X)) is None else {"index": index}
        selected.read_id_columns = partial(_read_id_columns, X.__getitem__, indexes, (), unused)
    return selected, {name: X[name] for name in names}


def _split_stream(
    stream: Any, names: Sequence[str], use_rep: str | None, max_bytes: int | None
) -> tuple[Any, dict[str, Any]]:
    reader = streams.open_stream(stream, max_bytes)
    if not hasattr(reader, "schema"):  # a single column
        return split_table(reader, names, use_rep, max_bytes)
    features = _select_arrow_features(reader.schema, names, use_rep)
    index_names = arrow.list_index_columns(reader.schema)
    other_names = list(dict.fromkeys([*names, *index_names]))
    rows, table = streams.read_stream(reader, features, other_names, max_bytes)
    rows.read_id_columns = partial(_read_id_columns, table.column, {}, index_names, ())
    if not has_stable_order(stream):  # after reading, since the check may run the query
        rows.unstable_order = UnstableOrder(
            "X is a query whose row order is not guaranteed",
            "Fetch it once, as with query.to_arrow_table(), and pass that table.",
            is_deferred=bool(names),
        )
    return rows, {name: table[name] for name in names}


def _split_arrow(
    schema: Any,
    names: Sequence[str],
    use_rep: str | None,
    read_columns: Callable[[list[str]], Any],
    read_rows: Callable[[list[str]], Rows],
) -> tuple[Rows, dict[str, Any]]:
    features = _select_arrow_features(schema, names, use_rep)
    rows, index_names = read_rows(features), arrow.list_index_columns(schema)
    used = {*features, *index_names}
    unused = [name for name in schema.names if name not in used]
    rows.read_id_columns = partial(
        _read_id_columns, lambda name: read_columns([name])[0], {}, index_names, unused
    )
    table = read_columns(list(names)) if names else {}
    return rows, {name: table[name] for name in names}


def _read_table_rows(table: Any, features: list[str]) -> Rows:
    return arrow.from_table(table.select(features))


def _read_id_columns(
    read_column: Callable[[str], Any],
    indexes: dict[str, Any],
    index_names: Sequence[str],
    other_names: Sequence[str],
    index_only: bool,
) -> list[IdColumn]:
    """Implement `Rows.read_id_columns` for a table in memory."""
    columns = [IdColumn(name, index, IdRole.INDEX) for name, index in indexes.items()]
    for name in index_names:
        columns.append(IdColumn(name, convert_to_numpy(read_column(name)), IdRole.INDEX))
    for name in () if index_only else other_names:
        values = convert_to_numpy(read_column(name))
        if is_key_candidate(values[:HEAD_ROWS]):
            columns.append(make_id_column(str(name), values))
    return columns


def _select_arrow_features(schema: Any, names: Sequence[str], use_rep: str | None) -> list[str]:
    if len(set(schema.names)) < len(schema.names):
        duplicate = Counter(schema.names).most_common(1)[0][0]
        raise ValueError(f"X has the duplicate column name {duplicate!r}. Names must be unique.")
    excluded = set(arrow.list_index_columns(schema)) - {use_rep}
    return [name for name in _select_features(schema.names, names, use_rep) if name not in excluded]


def _select_features(columns: list[Any], names: Sequence[str], use_rep: str | None) -> list[Any]:
    if isinstance(use_rep, FittedRep) and use_rep not in columns:
        use_rep = None
    _check_names([*names, use_rep] if use_rep else names, columns, "X")
    if use_rep in names:
        raise ValueError(f"Column {use_rep!r} is named both as use_rep and as labels or ids.")
    return [str(use_rep)] if use_rep else [column for column in columns if column not in names]


def _check_names(names: Sequence[str], columns: Any, table_name: str) -> None:
    for name in names:
        if name not in columns:
            remedy = format_suggestion(name, map(str, columns)) if len(columns) else "it has none."
            raise ValueError(f"{table_name} has no column {name!r}: {remedy}")
