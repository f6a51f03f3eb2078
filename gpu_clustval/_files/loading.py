"""Loading of a vectors file with its labels and ids, for the command and for a path as `X`."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._files import column_selection as selection
from gpu_clustval._files.alignment import Aligner, is_declared_id, read_id_columns
from gpu_clustval._files.names import find_column, format_names, split_names
from gpu_clustval._files.sharded_source import FileRows, check_shard_order, open_source
from gpu_clustval._files.source import Kind, Source, prefix_errors
from gpu_clustval._files.text.cells import check_label_spellings
from gpu_clustval._inputs.options import FittedRep
from gpu_clustval._inputs.pairing import NON_LABEL_INPUTS
from gpu_clustval._inputs.rows import Rows


@dataclass(frozen=True)
class LoadedFiles:
    """The contents of a vectors file and its label files."""

    rows: Rows
    labelings: list[tuple[str, Any]]  # under unique names: label files first, then columns
    ids: np.ndarray | None
    notes: list[str]  # automatic decisions, to be reported to the user
    origins: list[tuple[Path, str]]  # the file and the column of each labeling
    weights: np.ndarray | None = None


class _Labeling(NamedTuple):
    aliases: tuple[str, ...]  # its possible names, shortest first
    labels: Any
    path: Path
    column: str
    is_text: bool


def load_files(
    vectors: str | Path | list[Path],
    labels: Sequence[str | Path] = (),
    *,
    labels_columns: Sequence[str] = (),
    vector_column: str | None = None,
    id_column: str | None = None,
    weight_column: str | None = None,
    exclude: Sequence[str] = (),
    keep: Sequence[str] = (),
    shard_order: str | None = None,
    encoding: str | None = None,
    exact_labels: bool = False,
    needs_order: bool = False,
    needs_row_names: bool = True,
    max_bytes: int | None = None,
) -> LoadedFiles:
    """Open `vectors`, and read every labeling in their row order.

    The keywords are the command's flags. A name in `labels_columns` is looked up in the vectors
    file, and then in the label files. `needs_order` means that the caller pairs the rows with other
    data by position. Sparse features above `max_bytes` stay on disk if the format allows.
    """
    target = vectors if isinstance(vectors, list) else Path(vectors).expanduser()
    path = target[0].parent if isinstance(target, list) else target
    requested = list(filter(None, [*labels_columns, vector_column, id_column, weight_column]))
    header_hints = [*requested, *split_names([*exclude, *keep], ())]
    open_vectors = partial(open_source, target, header_hints, shard_order, encoding=encoding)
    with prefix_errors(path):
        source = open_vectors()
        source.max_bytes = max_bytes
        if needs_order:
            check_shard_order(source)
        label_names = _find_scalar_columns(source, labels_columns)
        external_names = [name for name in labels_columns if not find_column(name, source.kinds)]
        if external_names and not labels:
            raise selection.make_missing_column_error(source, external_names[0], "--labels-column")
        if isinstance(vector_column, FittedRep) and source.row_names is None:  # not an AnnData
            vector_column = find_column(vector_column, source.kinds)
        if not needs_row_names:
            source.row_names = None
        id_names = _find_scalar_columns(source, [id_column] if id_column else [])
        id_names = id_names or list(filter(None, [source.row_names]))
        weight_names = selection.resolve_columns(
            source, filter(None, [weight_column]), "sample_weight"
        )
        excluded = selection.resolve_columns(source, exclude, "--exclude")
        kept = selection.resolve_columns(source, keep, "--keep")
        notes, reserved = list(source.notes), [*label_names, *id_names, *weight_names, *excluded]
        if vector_column := vector_column or source.choose_default_vectors():
            features = selection.resolve_features(source, vector_column, label_names)
        else:
            features = selection.choose_features(source, reserved, kept, notes)
        if both := [name for name in excluded if name in kept or name in features]:
            raise ValueError(f"{both[0]!r} is both excluded and requested. Name it once.")
        keys = id_names or [n for n in source.kinds if labels and is_declared_id(source, n)]
        are_scalar = source.is_table and source.kinds[features[0]] is not Kind.VECTOR
        omitted = []  # numeric columns that were taken for ids because of their first rows
        if are_scalar and not vector_column:
            known = {*features, *reserved, *source.index_columns}
            omitted = [n for n, k in source.kinds.items() if n not in known and k is not Kind.OTHER]
        rows, columns = source.read(features, label_names, list(dict.fromkeys([*keys, *omitted])))
        for name in omitted:
            selection.check_omitted_id(name, columns[name])
        if rows is None:
            raise ValueError("The file has no rows.")
        for name in (*label_names, *id_names):
            _check_length(columns[name], rows, repr(name))
        weights = source.read(weight_names, (), ())[0] if weight_names else None
    notes = [f"{path}: {note}" for note in notes]
    id_values = {key: columns[key] for key in keys}
    aligner = Aligner(source, [*features, *label_names, *weight_names], id_values, id_column)
    labelings: list[_Labeling] = []
    available: list[str] = []
    for label_path in (Path(name).expanduser() for name in labels):
        with prefix_errors(label_path):
            file = open_source(label_path, requested, shard_order, rows.shape[0], encoding)
            labelings += _read_label_file(label_path, file, external_names, aligner, rows, notes)
        available += file.kinds
    if missing := [
        name for name in external_names if not any(find_column(name, [n]) for n in available)
    ]:
        raise ValueError(
            f"Neither {path} nor a label file has {missing[0]!r}. "
            f"Set --labels-column to one of {format_names(available)}."
        )
    labelings += [
        _Labeling((name, f"{path.stem}:{name}"), columns[name], path, name, source.is_text)
        for name in label_names
    ]
    for labeling in labelings:
        if labeling.is_text and not exact_labels:
            with prefix_errors(labeling.path):
                check_label_spellings(labeling.labels, labeling.column)
    with prefix_errors(path):
        if id_column is not None and not find_column(id_column, {*source.kinds, *available}):
            raise selection.make_missing_column_error(source, id_column, "--id-column")
        if are_scalar and len(source.kinds) > 1:
            by_column = [(labeling.column, labeling.labels) for labeling in labelings]
            flags = {"are_named": bool(vector_column), "has_label_column": bool(label_names)}
            selection.check_features(rows, features, by_column, kept, **flags)
    rows = rows if rows.in_memory else FileRows(path, rows)
    rows.read_id_columns = partial(read_id_columns, open_vectors, features)
    origins = [(labeling.path, labeling.column) for labeling in labelings]
    weight_values = weights.read_all() if weights else None
    return LoadedFiles(rows, _assign_names(labelings), aligner.ids, notes, origins, weight_values)


def read_paths(
    paths: Any,
    roles: Mapping[str, str] | None = None,
    use_rep: str | None = None,
    max_bytes: int | None = None,
    needs_row_names: bool = True,
) -> tuple[Rows, dict[str, Any]]:
    """Read a path that was passed as `X`, or a list of shards in the list's order.

    `roles` maps "ids", "sample_weight" and each labeling to a column name. The columns' values are
    returned under the same keys.
    """
    roles = roles or {}
    label_roles = {role: name for role, name in roles.items() if role not in NON_LABEL_INPUTS}
    loaded = load_files(
        Path(paths) if isinstance(paths, str | os.PathLike) else [*map(Path, paths)],
        labels_columns=list(label_roles.values()),
        vector_column=use_rep,
        id_column=roles.get("ids"),
        weight_column=roles.get("sample_weight"),
        needs_order=True,
        needs_row_names=needs_row_names,
        max_bytes=max_bytes,
    )
    for note in loaded.notes:
        warnings.warn(note, stacklevel=3)
    labelings = zip(loaded.origins, loaded.labelings, strict=True)
    by_column = {column: labels for (_, column), (_, labels) in labelings}
    columns = {
        role: by_column[find_column(name, by_column) or name] for role, name in label_roles.items()
    }
    columns |= {"ids": loaded.ids, "sample_weight": loaded.weights}
    return loaded.rows, {role: values for role, values in columns.items() if values is not None}


def _read_label_file(
    path: Path, source: Source, names: Sequence[str], aligner: Aligner, rows: Rows, notes: list[str]
) -> list[_Labeling]:
    file_notes, labelings = list(source.notes), []
    named = _find_scalar_columns(source, names)
    chosen = named or [selection.choose_labels(source, aligner.list_shared_ids(source), file_notes)]
    for name, labels in aligner.read_labels(source, chosen, file_notes).items():
        _check_length(labels, rows, "The file")
        aliases = (name, f"{path.stem}:{name}") if named else (path.stem, str(path))
        labelings.append(
            _Labeling((*aliases, f"{path}:{name}"), labels, path, name, source.is_text)
        )
    notes += [f"{path}: {note}" for note in file_notes]
    return labelings


def _find_scalar_columns(source: Source, names: Sequence[str]) -> list[str]:
    """Return the file's spelling of those of `names` that it has."""
    columns = [
        column for name in dict.fromkeys(names) if (column := find_column(name, source.kinds))
    ]
    if vectors := [name for name in columns if source.kinds[name] is Kind.VECTOR]:
        raise ValueError(f"{vectors[0]!r} holds vectors, not one value for each row.")
    return columns


def _check_length(column: Any, rows: Rows, subject: str) -> None:
    if len(column) != rows.shape[0]:
        raise ValueError(
            f"{subject} has {len(column):,} rows, but the vectors have shape {rows.shape}. "
            "Provide one for each vector, in the same order."
        )


def _assign_names(labelings: list[_Labeling]) -> list[tuple[str, Any]]:
    """Pair each labeling with the shortest of its aliases that no other has."""
    counts = Counter(alias for labeling in labelings for alias in set(labeling.aliases))
    return [
        (next((alias for alias in aliases if counts[alias] == 1), f"{aliases[0]} ({n})"), labels)
        for n, (aliases, labels, *_) in enumerate(labelings, 1)
    ]
