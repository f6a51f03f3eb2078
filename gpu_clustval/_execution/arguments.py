"""The first step of every call: locating `X` and its named columns, and validating arguments."""

import os
from collections.abc import Mapping
from typing import Any

from gpu_clustval._errors import JobTooLargeError
from gpu_clustval._inputs.containers.streams import check_stable_order, is_stream
from gpu_clustval._inputs.conventions import resolve_convention
from gpu_clustval._inputs.dask.rows import DaskRows
from gpu_clustval._inputs.metrics import resolve_metric
from gpu_clustval._inputs.options import Options, parse_memory_limit, parse_n_jobs
from gpu_clustval._inputs.pairing import pair_with_rows
from gpu_clustval._inputs.rows import Rows
from gpu_clustval._inputs.tables import split_table
from gpu_clustval._inputs.validated import Inputs

MAX_ROWS = 2**31 - 1  # on one machine
LOADED_MEMORY_DIVISOR = 4  # features that are loaded at once may take a quarter of `memory_limit`


def check_inputs(X: Any, options: Options, per_row: Mapping[str, Any] | None = None) -> Inputs:
    """Validate a call's arguments. `per_row` names its labels and ids, which the result holds.

    A `str` among them is the name of a column of `X`. A stream is consumed, so call this once.
    """
    convention = resolve_convention(options.convention, options.noise)
    by_role = {**(per_row or {}), "sample_weight": options.sample_weight}
    features, columns = _split_named_columns(X, by_role, options)
    # The columns of a `Rows` object have already been selected and validated.
    checks_columns = convention.checks_columns and options.has_features and not isinstance(X, Rows)
    rows, paired = pair_with_rows(features, by_role | columns, checks_columns)
    n_rows, n_features = rows.shape
    default = convention.scalar_metric if rows.one_dimensional else "euclidean"
    metric = resolve_metric(options.metric, options.metric_kwargs, default, rows.one_dimensional)
    metric.check_n_features(n_features)
    if n_rows > MAX_ROWS and not isinstance(rows, DaskRows):
        raise JobTooLargeError(
            f"X has {n_rows} rows, and the limit on one machine is {MAX_ROWS}: use Dask."
        )
    memory_limit = parse_memory_limit(options.memory_limit)
    max_threads = parse_n_jobs(options.n_jobs)
    return Inputs(rows, paired, metric, convention, options, memory_limit, max_threads)


def _split_named_columns(
    X: Any, by_role: Mapping[str, Any], options: Options
) -> tuple[Any, dict[str, Any]]:
    """Return the features, and by role the columns that are given by name."""
    names = {role: value for role, value in by_role.items() if isinstance(value, str)}
    use_rep = None if isinstance(X, Rows) else options.use_rep
    if not isinstance(use_rep, str | None):
        raise TypeError(f"use_rep={use_rep!r} must be a name, such as 'X_pca'.")
    if not (names or use_rep) and (isinstance(X, Rows) or type(X).__module__ == "numpy"):
        return X, {}
    limit = parse_memory_limit(options.memory_limit)
    max_bytes = None if limit is None else limit // LOADED_MEMORY_DIVISOR
    if _is_path_input(X):
        from gpu_clustval._files import read_paths  # deferred, because it is slow to import

        # Decoding the names of an AnnData's cells can take longer than the index does.
        needs_row_names = "ids" in by_role and by_role["ids"] is None
        return read_paths(X, names, use_rep, max_bytes, needs_row_names)
    if is_stream(X) and any(by_role[role] is not None for role in by_role.keys() - names):
        check_stable_order(X, "X")
    features, columns = split_table(X, list(dict.fromkeys(names.values())), use_rep, max_bytes)
    return features, {role: columns[name] for role, name in names.items()}


def _is_path_input(X: Any) -> bool:
    if isinstance(X, list | tuple):
        return len(X) > 0 and all(isinstance(item, os.PathLike) for item in X)
    return isinstance(X, str | os.PathLike)
