"""Discovery of the data files of a directory or a glob, and of their order."""

import glob
import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from gpu_clustval._errors import import_extra
from gpu_clustval._files.formats import dispatch as formats
from gpu_clustval._files.names import format_names
from gpu_clustval._files.source import report_corruption
from gpu_clustval._inputs.libraries import import_pyarrow

SHARD_ORDERS = ("text", "natural")
_RANDOM_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{16,}")
_HUGGING_FACE_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
# Table formats that keep replaced files beside live ones, by a pattern in their root directory.
_UNSUPPORTED_TABLES = {
    "metadata/*.metadata.json": "an Iceberg table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}
_MANIFEST_SUFFIXES = (".arrow", ".parquet")  # of the files that a table's manifest can list
_DELTA_EXPORT = (
    "Export it: pyarrow.parquet.write_table(pyarrow.table(deltalake.DeltaTable(path).scan()), ...)."
)


@dataclass(frozen=True)
class Shards:
    """Files in the order in which they are read."""

    paths: Sequence[Path]
    ambiguity: str | None = None  # why another program may read them in a different order

    @property
    def keys(self) -> list[str]:
        """Each path without the common prefix and suffix: "train" for x_train.npy."""
        paths = [str(path) for path in self.paths]
        start = _measure_common_prefix(paths)
        end = _measure_common_prefix([path[start:][::-1] for path in paths])
        return [path[start : len(path) - end] for path in paths]


def find_shards(path: Path, order: str | None) -> Shards:
    """Return the live files of a directory or a glob. `order` is one of `SHARD_ORDERS`, or None."""
    if path.is_dir():
        entries = list(path.iterdir())
    elif not (entries := list({Path(match) for match in glob.glob(str(path), recursive=True)})):
        raise FileNotFoundError("There is no such file. Check the path.")
    entries = [entry for entry in entries if not _is_hidden(entry, path)]
    files = [entry for entry in entries if formats.is_single_file(entry)]
    subdirectories = sorted(set(entries).difference(files))
    parents = {file.parent for file in files if file.suffix in _MANIFEST_SUFFIXES}
    manifests = _find_manifests({path} if path.is_dir() else parents)
    if (path / "dataset_info.json").is_file() and not manifests:
        files = [file for file in files if not _HUGGING_FACE_CACHE.fullmatch(file.name)]
    for root, live in manifests.items():
        # A glob may select the user's own files, of another format, inside the table's directory.
        suffixes = {file.suffix for file in (files if root == path.resolve() else live)}
        stale = _find_stale_files(files, root, live, suffixes or _MANIFEST_SUFFIXES)
        files = [file for file in files if file not in stale]
    files = _select_data_files(files, subdirectories, path)
    if not (live := manifests.get(path.resolve(), {})).keys() <= set(map(_resolve_parent, files)):
        raise ValueError(f"Some of the table's files are hidden or nested. {_DELTA_EXPORT}")
    if live and (path / "state.json").is_file():  # Hugging Face's order
        return Shards(sorted(files, key=lambda file: live[_resolve_parent(file)]))
    text_order, natural_order = sorted(files, key=str), sorted(files, key=_make_natural_key)
    if order is not None or len(files) == 1:
        return Shards(text_order if order == "text" else natural_order)
    if any((root / "_delta_log").is_dir() for root in manifests):
        return Shards(natural_order, "a Delta table's readers each have their own order")
    return Shards(natural_order, _describe_ambiguity(natural_order, text_order))


def validate_shards(paths: list[Path]) -> Shards:
    """Return a caller's list as shards, unless a path is a duplicate or a table's removed file."""
    if len(set(map(_resolve_parent, paths))) < len(paths):
        raise ValueError("A shard is listed twice. List each once.")
    parents = {path.parent for path in paths if path.suffix in _MANIFEST_SUFFIXES}
    for root, live in _find_manifests(parents).items():
        if stale := _find_stale_files(paths, root, live, _MANIFEST_SUFFIXES):
            raise ValueError(
                f"{min(stale).name} is not in the current version of the table at {root}. List "
                "only the files of deltalake.DeltaTable(path).file_uris(), or of its state.json."
            )
    return Shards(paths)


def _find_stale_files(
    files: list[Path], root: Path, live: dict[Path, int], suffixes: Collection[str]
) -> set[Path]:
    resolved = {file: _resolve_parent(file) for file in files if file.suffix in suffixes}
    return {file for file, path in resolved.items() if root in path.parents and path not in live}


def _is_hidden(path: Path, pattern: Path) -> bool:
    """Spark and Hadoop leave _SUCCESS, .crc files and a _temporary directory beside the data."""
    return any(part.startswith(("_", ".")) and part not in pattern.parts for part in path.parts)


def _select_data_files(files: list[Path], subdirectories: list[Path], pattern: Path) -> list[Path]:
    """Return the files of the one data format, without others such as a README."""
    if partitions := sorted(path.name for path in subdirectories if "=" in path.name):
        raise ValueError(
            f"The directory is partitioned ({partitions[0]}), so its files lack that column. Write "
            "it without partitions, or pass a glob such as 'directory/*/*.parquet' to ignore it."
        )
    suffixes = {file: formats.detect_suffix(file) for file in files}
    present = set(suffixes.values())
    selected = (
        present & formats.BINARY_READERS.keys()
        or {suffix for suffix in present if formats.is_table_suffix(suffix)}
        or present - {".json", ".md"}
    )
    if len(selected) > 1:
        raise ValueError(
            f"The files are a mix of {format_names(sorted(selected))}. "
            "Pass one file, or a glob such as 'directory/*.npy'."
        )
    suffix = next(iter(selected), None)
    for directory in subdirectories:
        for file in directory.rglob("*"):
            if file in suffixes or not formats.is_single_file(file) or _is_hidden(file, pattern):
                continue
            if suffix is None:
                raise ValueError(
                    f"The files are in subdirectories such as {directory.name!r}. Pass one of "
                    "those, or a glob such as 'directory/*/*.parquet'."
                )
            if formats.detect_suffix(file) == suffix:
                raise ValueError(
                    f"The subdirectory {directory.name!r} holds data too. Pass "
                    f"'directory/*{suffix}' for the top level, or 'directory/**/*{suffix}' for all."
                )
    if suffix is None:
        raise ValueError("There are no live data files. Check the path.")
    shards = [file for file in files if suffixes[file] == suffix]
    stems = {shard.name.partition(".")[0] for shard in shards}
    templates = set(map(_mask_numbers, stems))
    for file in sorted(files):
        if (stem := file.name.partition(".")[0]) not in stems and _mask_numbers(stem) in templates:
            raise ValueError(
                f"{file.name} is numbered like the shards, but has another format. Convert it, or "
                f"exclude it with a glob such as 'directory/*{shards[0].suffix}'."
            )
    return shards


def _find_manifests(directories: set[Path]) -> dict[Path, dict[Path, int]]:
    """Return the live files of each table whose root is one of `directories` or their parents."""
    resolved = {directory.resolve() for directory in directories}
    roots = resolved.union(*(directory.parents for directory in resolved))
    return {root: live for root in roots if (live := _read_manifest(root)) is not None}


def _read_manifest(root: Path) -> dict[Path, int] | None:
    """Return the position of each file in a Delta log or a state.json, if `root` has one."""
    for pattern, table in _UNSUPPORTED_TABLES.items():
        if glob.glob(pattern, root_dir=root):
            raise ValueError(
                f"This is {table}, whose files may hold stale rows. Read it with its own library, "
                "and write the rows to a new Parquet file."
            )
    if os.path.isdir(root / "_delta_log"):
        names = _list_delta_files(root)
    elif all(os.path.isfile(root / name) for name in ("state.json", "dataset_info.json")):
        with report_corruption("a Hugging Face dataset"):
            state = json.loads((root / "state.json").read_bytes())
            names = [entry["filename"] for entry in state["_data_files"]]
    else:
        return None
    for name in names:
        if not (root / name).is_file() or not _resolve_parent(root / name).is_relative_to(root):
            raise ValueError(
                f"{name} is part of this data, but is missing from its directory. Restore it. "
                + (_DELTA_EXPORT if name.endswith(".parquet") else "")
            )
    return {root / name: position for position, name in enumerate(names)}


def _list_delta_files(directory: Path) -> list[str]:
    """Return the data files of the table's latest version, relative to `directory`."""
    deltalake = import_extra("deltalake", "delta", "Reading a Delta table")
    import_pyarrow("dataset")
    try:
        # This call rejects the features under which the files' rows are not the table's rows.
        return deltalake.DeltaTable(directory).to_pyarrow_dataset().files
    except deltalake.exceptions.DeltaError as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(f"The Delta table cannot be read ({cause}). {_DELTA_EXPORT}") from error


def _describe_ambiguity(natural_order: list[Path], text_order: list[Path]) -> str | None:
    """The order is unambiguous if the files are numbered, and both sort orders agree."""
    names = [_RANDOM_NAME.sub("", str(path)) for path in natural_order]
    has_one_template = len(set(map(_mask_numbers, names))) == 1
    if not has_one_template or names != sorted(set(names), key=_make_natural_key):
        return f"names such as {natural_order[0]} and {natural_order[-1]} are not a sequence"
    for natural, text in zip(natural_order, text_order, strict=True):
        if natural != text:
            return f"pandas and Arrow read {text} before {natural}"
    return None


def _make_natural_key(path: Path | str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", str(path).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _mask_numbers(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)


def _resolve_parent(file: Path) -> Path:
    return file.parent.resolve() / file.name  # in a cache, the file itself may be a symbolic link


def _measure_common_prefix(strings: Sequence[str]) -> int:
    columns = zip(*strings, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
