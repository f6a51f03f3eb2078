"""Selection of a file's feature and label columns, and rejection of ambiguous ones."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from gpu_clustval._files.names import find_column, format_argument, format_names, split_names
from gpu_clustval._files.source import UNNAMED_COLUMN, Kind, Source, make_option_error
from gpu_clustval._inputs import column_roles as roles
from gpu_clustval._inputs import column_validation as validation
from gpu_clustval._inputs.row_ids import convert_to_numpy
from gpu_clustval._inputs.rows import Rows

_KEYWORD_BY_FLAG = {"--labels-column": "labels", "--id-column": "ids", "--vector-column": "use_rep"}
_MAX_LABEL_CODES = 30  # a named column with more distinct values is more likely an age or a count
_PYTHON_REMEDY = "Read the file, and pass only the features as X."


def resolve_columns(source: Source, lists: Iterable[str], flag: str) -> list[str]:
    """Return the file's spelling of each name in `lists`, which are the values of `flag`."""
    columns = []
    for name in split_names(lists, source.kinds):
        if (column := find_column(name, source.kinds)) is None:
            raise make_missing_column_error(source, name, flag)
        columns.append(column)
    return columns


def make_missing_column_error(source: Source, name: str, flag: str) -> ValueError:
    if UNNAMED_COLUMN in source.kinds:
        return _make_flag_error(f"The file is one array, with no column {name!r}. Omit", flag, ".")
    is_vector = flag == "--vector-column"
    choices = [key for key, kind in source.kinds.items() if (kind is Kind.VECTOR) == is_vector]
    choices = choices or list(source.kinds)
    choices = list(dict.fromkeys([*difflib.get_close_matches(name, choices), *choices]))
    return _make_flag_error(
        f"There is no {name!r}. Set", flag, f" to one of {format_names(choices)}."
    )


def choose_features(
    source: Source, reserved: Sequence[str], keep: Sequence[str], notes: list[str]
) -> list[str]:
    """Return the feature columns among those not `reserved`. Each omission is added to `notes`."""
    columns = [name for name in source.kinds if name not in reserved]
    vectors = [name for name in columns if source.kinds[name] is Kind.VECTOR]
    if vectors or not source.is_table:
        if len(features := vectors or columns) != 1:
            problem = f"The vectors could be any of {format_names(features or source.kinds)}."
            raise _make_flag_error(f"{problem} Choose one with", "--vector-column", ".")
        if others := [name for name in columns if name != features[0]]:
            notes.append(f"The vectors are {features[0]!r}. Left out: {format_names(others)}.")
        return features
    features = []
    for name in columns:
        if name in keep or not _is_named_key(source, name):
            features.append(name)
        else:
            is_index = name in source.index_columns or roles.is_index_name(name)
            role = "a row index" if is_index else "an id"
            notes.append(f"Column {name!r} is left out of the features: it is {role}.")
    _check_numeric(source, features)
    return features


def resolve_features(source: Source, vector_column: str, labels: Collection[str]) -> list[str]:
    """Return the columns that `vector_column` names."""
    features = resolve_columns(source, [vector_column], "--vector-column")
    if both := [name for name in features if name in labels]:
        raise _make_flag_error(
            f"{both[0]!r} holds the labels. Remove it from", "--vector-column", "."
        )
    if source.is_table:
        _check_numeric(source, features)
    elif len(features) > 1:
        raise _make_flag_error("The vectors are one array. Set", "--vector-column", " to one name.")
    return features


def choose_labels(source: Source, id_names: Sequence[str], notes: list[str]) -> str:
    """Return the label column of a label file, for which the user named none."""
    if not (columns := source.list_scalar_columns()):
        raise ValueError(
            "The file holds vectors, not one label for each row. The vectors file comes first."
        )
    if len(columns) > 1:
        columns = [n for n in columns if n not in id_names and not _is_id(source, n)] or columns
    if len(columns) == 1:
        if columns[0] in id_names or _is_named_key(source, columns[0]):
            raise ValueError(f"The file has only {columns[0]!r}. Add a column of labels.")
        return columns[0]
    heads = {name: source.read_head(name) for name in columns}
    discrete = [name for name, head in heads.items() if not _is_continuous(head)]
    candidates = [name for name in discrete if roles.is_label_name(name)]
    if len(candidates) == 1 and "cluster" not in roles.split_words(candidates[0]):
        # "class" may be the ground truth, beside a clustering of any name.
        candidates += [n for n in discrete if n not in candidates and _has_few_values(heads[n])]
    if len(candidates) != 1:
        raise ValueError(
            f"The labels could be any of {format_names(candidates or columns)}. "
            "Choose one with --labels-column."
        )
    notes.append(f"The labels are column {candidates[0]!r}. Choose another with --labels-column.")
    return candidates[0]


def is_key_column(source: Source, name: str) -> bool:
    """Return whether a column is a named key, or a first column that counts from 0 or 1."""
    if source.kinds[name] is Kind.VECTOR:
        return False
    if _is_named_key(source, name):
        return True
    if not (source.is_table and len(source.kinds) > 1 and name == next(iter(source.kinds))):
        return False
    head = source.read_head(name)
    is_numeric = len(head) >= roles.MIN_EVIDENCE_ROWS and head.dtype.kind in "iuf"
    return bool(is_numeric and head[0] in (0, 1) and (np.diff(head) == 1).all())


def check_omitted_id(name: str, column: Any) -> None:
    """Reject a column that was omitted as an id because of its head, unless all of it is unique."""
    if not roles.is_unique_key(convert_to_numpy(column)):
        raise _make_ambiguity_error({name: "may be an id, but its values repeat"})


def check_features(
    rows: Rows,
    features: Sequence[str],
    labelings: Sequence[tuple[str, Any]],
    keep: Collection[str],
    *,
    are_named: bool,
    has_label_column: bool,
) -> None:
    """Raise an error that names every feature outside `keep` that may be an id or labels.

    `labelings` are pairs of a column name and its labels. If the features `are_named` by the user,
    only those that hold the labels are rejected.
    """
    if not validation.has_integer_column(rows):
        return
    row_indices, values = sample = validation.sample_blocks(rows, is_large=True)
    integers = dict(compress(zip(features, values.T, strict=True), roles.is_integer_valued(values)))
    id_names, label_copies = validation.find_id_columns(rows, features, sample), set()
    for _, labels in labelings:
        sampled = convert_to_numpy(labels.take(row_indices)).tolist()
        label_copies.update(validation.find_label_columns(features, values, sampled, True))
    label_names = [name for name, _ in labelings if not name.isdecimal()]
    problems = {}
    for name in integers:
        if name in keep or (are_named and name not in label_copies):
            continue
        if name in label_copies:
            problems[name] = "holds the labels"
        elif roles.is_label_name(name) or find_column(name, label_names):
            problems[name] = "may be labels, given its name and its integer values"
        elif name in id_names:
            problems[name] = "may be an id"
        elif len(features) > 1 and roles.is_key_name(name):
            problems[name] = "may be an id of groups of rows"
        elif not has_label_column and _is_code_column(name, features, integers):
            problems[name] = "may be labels, since it holds a few consecutive integers"
    if problems:
        raise _make_ambiguity_error(problems)


def _is_code_column(name: str, features: Sequence[str], integers: Mapping[str, np.ndarray]) -> bool:
    """Return whether a column holds codes 0, 1, 2, ... at either end of a table of real numbers."""
    is_outer = name in (features[0], features[-1]) and 2 * len(integers) < len(features)
    if not (is_outer or (name.lower() == "y" and "x" not in map(str.lower, features))):
        return False
    codes = np.unique(integers[name]).astype(np.float64)
    is_compact = codes[0] in (-2, -1, 0, 1) and codes[-1] < 2 * len(codes)
    is_few = name.isdecimal() or len(codes) <= _MAX_LABEL_CODES
    return bool(is_compact and is_few and 2 <= len(codes) <= len(integers[name]) // 2)


def _is_named_key(source: Source, name: str) -> bool:
    """Return whether a column is a declared index, or has a key's name and a unique head."""
    return name in source.index_columns or (
        roles.is_key_name(name) and roles.is_unique_key(source.read_head(name))
    )


def _is_id(source: Source, name: str) -> bool:
    """Return whether a label file's column is an id under any name, and so not the labels."""
    head = source.read_head(name)
    is_unique = len(head) >= roles.MIN_EVIDENCE_ROWS and roles.is_unique_key(head)
    return (is_unique and not roles.is_label_name(name)) or is_key_column(source, name)


def _is_continuous(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and not roles.is_integer_valued(values[~np.isnan(values)])


def _has_few_values(values: np.ndarray) -> bool:
    return 2 * len(set(map(str, values.tolist()))) <= len(values)


def _check_numeric(source: Source, features: Sequence[str]) -> None:
    if not features:
        problem = f"No features remain among {format_names(source.kinds)}."
        raise _make_flag_error(f"{problem} List them in", "--vector-column", ", as a,b,c.")
    if others := [name for name in features if source.kinds[name] is Kind.OTHER]:
        argument = format_argument(others)
        raise make_option_error(
            f"Column {others[0]!r} is not numeric.",
            "Name it as labels or ids, or read the file and pass only the features as X.",
            f"Name it in --labels-column or --id-column, or add --exclude {argument}.",
        )


def _make_ambiguity_error(problems: Mapping[str, str]) -> ValueError:
    first, *others = problems
    also = f" Also ambiguous: {format_names(others)}." if others else ""
    argument = format_argument(problems)
    return make_option_error(
        f"Column {first!r} {problems[first]}.{also}",
        _PYTHON_REMEDY,
        f"Add --exclude {argument} for non-features, or --keep {argument} for features.",
    )


def _make_flag_error(before: str, flag: str, after: str) -> ValueError:
    """Return an error that names `flag` in the command, and its keyword in Python."""
    return make_option_error(before, _KEYWORD_BY_FLAG.get(flag, flag) + after, flag + after)
