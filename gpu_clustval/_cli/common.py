"""The flags, input loading and output writing that the subcommands share."""

import argparse
import glob
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from gpu_clustval._backends.select import BACKEND_NAMES
from gpu_clustval._execution.arguments import LOADED_MEMORY_DIVISOR
from gpu_clustval._files import LoadedFiles, load_files, names
from gpu_clustval._files.shards import SHARD_ORDERS
from gpu_clustval._files.writer import check_writable
from gpu_clustval._indices.registry import INDICES
from gpu_clustval._inputs.conventions import CONVENTIONS
from gpu_clustval._inputs.options import parse_memory_limit
from gpu_clustval._rendering.document import Document
from gpu_clustval._rendering.formatting import escape_control_characters, to_json

PROGRAM = "gpu-clustval"


class ExitCode(IntEnum):
    OK = 0
    ERROR = 1
    USAGE = 2
    REQUIREMENT_FAILED = 3
    WARNING = 4
    CRITICAL = 5
    INTERRUPTED = 130


class UsageError(Exception):
    """The command line is invalid, regardless of the files' contents."""


def print_message(message: str) -> None:
    print(f"{PROGRAM}: {escape_control_characters(message)}", file=sys.stderr)


def _parse_label(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise UsageError(
            f"Unknown encoding {name!r}. Use a Python codec name, such as cp1252 or utf-16."
        ) from None
    return name


def add_data_arguments(parser: argparse.ArgumentParser, distributed: bool = True) -> None:
    """Add the VECTORS argument, and the flags for reading and scoring it."""
    add = parser.add_argument
    add("vectors", metavar="VECTORS", help="a file, or a directory or glob of shards")
    add("--labels-column", action="append", default=[], metavar="NAME", help="a column of labels")
    add("--vector-column", "--use-rep", metavar="NAME", help="the vectors' column, array or a,b,c")
    add("--id-column", metavar="NAME", help="the column of row ids")
    add("--exclude", action="append", metavar="NAMES", help="columns that are not features: a,b")
    add("--keep", action="append", metavar="NAMES", help="features that look like ids or labels")
    add("--encoding", type=check_encoding, metavar="NAME", help="of text files (default utf-8)")
    add("--shard-order", choices=SHARD_ORDERS, help="text as pandas, or natural: 2 before 10")
    add("--exact-labels", action="store_true", default=None, help="treat Setosa and setosa as two")
    add("--metric", metavar="M", help="euclidean (the default), cosine, manhattan, ...")
    add("--p", type=float, help="the order of the Minkowski distance")
    add("--backend", choices=BACKEND_NAMES, help="where to compute (default auto)")
    add("--convention", choices=CONVENTIONS, help="the treatment of edge cases")
    add(
        "--noise",
        action="append",
        type=_parse_label,
        metavar="LABEL",
        help="a label to exclude as noise (default -1 and -2)",
    )
    add("--no-noise", dest="noise", action="store_const", const=[], help="treat no label as noise")
    add("--memory-limit", metavar="SIZE", help="working memory, such as 2GB")
    add("--no-progress", dest="progress", action="store_false", default=None, help="hide the bar")
    add("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    add("--title", metavar="TEXT", help="the heading of the --html page")
    if distributed:
        add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def add_index_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--index", action="extend", nargs="+", metavar="NAME", help=", ".join(INDICES)
    )
    parser.add_argument("--truth", metavar="LABELS", help="true labels: a file, or else a column")


def get_flag_values(arguments: argparse.Namespace, *flags: str) -> dict[str, Any]:
    """Return the values of those `flags` that are not None, by name."""
    return {name: value for name in flags if (value := getattr(arguments, name, None)) is not None}


def get_common_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return get_flag_values(
        arguments, "metric", "p", "backend", "convention", "noise", "memory_limit", "progress"
    )


@contextmanager
def open_inputs(
    arguments: argparse.Namespace, label_files: Sequence[str], *outputs: Path | None
) -> Iterator[tuple[LoadedFiles, Any]]:
    """Yield the loaded files and the `--truth` labels, within any `--scheduler` connection."""
    if arguments.title is not None and not arguments.html:
        raise UsageError("--title is the heading of a page: add --html FILE.")
    truth: Any = getattr(arguments, "truth", None)
    files, columns = list(label_files), list(arguments.labels_column)
    truth_is_file = truth is not None and bool(_expand_path(truth))
    if truth is not None and not truth_is_file:
        columns.append(truth)
    inputs = [arguments.vectors, *files, *([truth] if truth_is_file else [])]
    _check_outputs(
        [path for path in (arguments.html, *outputs) if path],
        [*inputs, *get_flag_values(arguments, "config").values()],
    )
    flags = ("vector_column", "id_column", "exclude", "keep", "shard_order", "exact_labels")
    keywords = {"labels_columns": columns, **get_flag_values(arguments, *flags, "encoding")}
    if limit := parse_memory_limit(arguments.memory_limit):
        keywords["max_bytes"] = limit // LOADED_MEMORY_DIVISOR
    loaded = load_files(
        arguments.vectors, inputs[1:], needs_order=_writes_by_position(arguments), **keywords
    )
    for note in loaded.notes:
        print_message(f"note: {note}")
    true_labels = None
    if truth is not None:
        loaded, true_labels = _split_truth(loaded, truth, truth_is_file)
    if getattr(arguments, "scheduler", None) is None:
        yield loaded, true_labels
        return
    from gpu_clustval._cli.scheduler import connect_scheduler, distribute_rows

    with connect_scheduler(arguments.scheduler):
        yield replace(loaded, rows=distribute_rows(loaded.rows, inputs, keywords)), true_labels


def _writes_by_position(arguments: argparse.Namespace) -> bool:
    """Return whether a per-row output has no ids, and so depends on the row order."""
    flags = ("samples", "labels_out", "refined_labels", "novelty_out")
    outputs = get_flag_values(arguments, *flags).values()
    return any(arguments.id_column is None or path.suffix.lower() == ".npy" for path in outputs)


def _split_truth(loaded: LoadedFiles, truth: str, is_file: bool) -> tuple[LoadedFiles, Any]:
    """Remove the `--truth` labeling from `loaded`, identified by its file or column."""
    if is_file:
        matches = [path == Path(truth).expanduser() for path, _ in loaded.origins]
    else:
        column_name = names.find_column(truth, [column for _, column in loaded.origins])
        matches = [column == column_name for _, column in loaded.origins]
    index = max(i for i, match in enumerate(matches) if match)
    remaining = loaded.labelings[:index] + loaded.labelings[index + 1 :]
    return replace(loaded, labelings=remaining), loaded.labelings[index][1]


def _expand_path(name: str | Path) -> list[Path]:
    """Return the paths that a file name, directory or glob pattern matches."""
    path = Path(name).expanduser()
    if path.is_dir():
        return [path, *path.rglob("*")]
    return [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))


def _check_outputs(outputs: Sequence[Path], inputs: Sequence[str | Path]) -> None:
    """Reject, before any computation, an output that is unwritable or would replace data."""
    for index, path in enumerate(outputs):
        check_writable(path)
        is_input = path.exists() and any(
            path.samefile(file) for name in inputs for file in _expand_path(name)
        )
        if is_input or path.resolve() in [other.resolve() for other in outputs[:index]]:
            raise UsageError(
                f"{path} is named twice, and writing it would lose data: use another name."
            )
        if source := next((name for name in inputs if _would_be_shard(path, name)), None):
            raise UsageError(f"{path} would be read as a shard of {source}: write it elsewhere.")


def _would_be_shard(output: Path, name: str | Path) -> bool:
    pattern, output = Path(name).expanduser().resolve(), output.resolve()
    if not pattern.is_dir():
        return output != pattern and not pattern.exists() and output.match(str(pattern))
    return pattern in output.parents and any(pattern.glob(f"*{output.suffix}"))


def get_single_labeling(loaded: LoadedFiles, required: bool = True) -> Any:
    if len(loaded.labelings) > 1 or (required and not loaded.labelings):
        raise UsageError("Give one set of labels: a LABELS file, or --labels-column NAME.")
    return loaded.labelings[0][1] if loaded.labelings else None


def write_result(
    document: Document, arguments: argparse.Namespace, page: Document | None = None, /, **extra: Any
) -> None:
    """Print `document`, and write `page`, which defaults to it, to any `--html` file."""
    if arguments.html:
        (page or document).to_html(arguments.html, title=arguments.title)
    print(to_json(document.to_dict() | extra) if arguments.json else document)
