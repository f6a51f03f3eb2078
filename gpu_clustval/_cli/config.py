"""`--config FILE.yaml`. One file may serve both `select-k` and `monitor`."""

import argparse
import itertools
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpu_clustval._cli.common import check_encoding, print_message
from gpu_clustval._errors import import_extra
from gpu_clustval._files.limits import MAX_CONFIG_BYTES, check_nesting_depth
from gpu_clustval._files.shards import SHARD_ORDERS
from gpu_clustval._files.source import prefix_errors
from gpu_clustval._inputs.options import format_suggestion
from gpu_clustval._statistics.preprocessing import SCALINGS
from gpu_clustval._workflows.drift.alerts import THRESHOLD_NAMES

_SELECTION_KEYS = ("k_range", "method", "primary_index", "consensus_indices", "n_resamples")
_KMEANS_KEYS = ("n_init", "max_iter")
_MONITOR_KEYS = ("thresholds", "baseline_score")
_SCORING_KEYS = ("metric", "scale", "pca", "sample_size", "random_state")
_FILE_KEYS = ("exclude", "keep", "shard_order", "encoding")
_KEYS = _SELECTION_KEYS + _KMEANS_KEYS + _MONITOR_KEYS + _SCORING_KEYS + _FILE_KEYS
# Common synonyms of keys, for the suggestion in an error message.
_SYNONYMS = {
    "restarts": "n_init",
    "iterations": "max_iter",
    "seed": "random_state",
    "ks": "k_range",
    "k": "k_range",
}
_RANGE = re.compile(r"\s*(\d+)\s*(?:-|:|\.\.)\s*(\d+)\s*")


def parse_k_range(value: Any) -> Sequence[int]:
    """Parse an inclusive range ("2-10", [2, 10] or {min: 2, max: 10}) or a list ("2,4,8")."""
    if isinstance(value, dict) and value.keys() == {"min", "max"}:
        value = [value["min"], value["max"]]
    if isinstance(value, list):
        value = ("-" if len(value) == 2 else ",").join(map(str, value))
    if (span := _RANGE.fullmatch(str(value))) and int(span[1]) <= int(span[2]):
        return range(int(span[1]), int(span[2]) + 1)
    if all(token.strip().isdecimal() for token in str(value).split(",")):
        return [int(token) for token in str(value).split(",")]
    raise ValueError(f"Invalid k range {value!r}. Write a range as 2-10, or a list as 2,4,8.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE.yaml", help="settings; flags override them"
    )
    parser.add_argument(
        "--sample-size", type=int, metavar="N", help="use a random sample of N rows"
    )
    parser.add_argument("--random-state", type=int, metavar="SEED", help="for repeatable sampling")


def parse_count_or_fraction(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def add_preprocessing_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", choices=SCALINGS, help="scale each feature first")
    parser.add_argument(
        "--pca",
        type=parse_count_or_fraction,
        metavar="N",
        help="a component count or variance fraction",
    )


def apply_config(arguments: argparse.Namespace) -> set[str]:
    """Set the omitted flags from the `--config` file, and return their names.

    A note lists the keys that apply only to the other subcommand.
    """
    if arguments.config is None:
        return set()
    settings = _read_config(arguments.config)
    unused_keys = {key for key in settings if not hasattr(arguments, key)}
    if arguments.command == "monitor":
        report_unused_keys(unused_keys - {"thresholds"}, "select-k", "monitor")
    else:
        report_unused_keys(unused_keys, "monitor", arguments.command)
    settings |= _parse_settings(
        settings.pop("thresholds", None), THRESHOLD_NAMES, f"{arguments.config}: thresholds"
    )
    if settings.get("shard_order") not in (None, *SHARD_ORDERS):
        raise ValueError(f"{arguments.config}: shard_order must be {' or '.join(SHARD_ORDERS)}.")
    if settings.get("encoding") is not None:
        settings["encoding"] = check_encoding(str(settings["encoding"]))
    filled = {
        key: value
        for key, value in settings.items()
        if value is not None and getattr(arguments, key, True) is None
    }
    vars(arguments).update(filled)
    return set(filled)


def report_unused_keys(keys: Collection[str], owner: str, command: str) -> None:
    if names := ", ".join(sorted(keys)):
        print_message(f"note: These config keys are for {owner}, and not {command}: {names}.")


def _read_config(path: Path) -> dict[str, Any]:
    yaml = import_extra("yaml", "yaml", "--config")
    loader_class: Any = type("Loader", (yaml.SafeLoader,), {})
    for tag in ("int", "float"):  # keep as text: YAML 1.1 reads 2:10 as 130, and 010 as 8
        loader_class.add_constructor(f"tag:yaml.org,2002:{tag}", loader_class.construct_scalar)
    try:
        with prefix_errors(path), path.open("rb") as file:
            _check_size(len(content := file.read(MAX_CONFIG_BYTES + 1)))
            try:
                loader = loader_class(content.decode("utf-8-sig"))
                root = loader.get_single_node()
            except UnicodeDecodeError:
                raise ValueError("The file is not UTF-8 text. Save it as UTF-8.") from None
            except RecursionError:
                check_nesting_depth(sys.maxsize)
            _check_nodes(root)
        return _parse_settings(root and loader.construct_document(root), _KEYS, str(path))
    except yaml.YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", -1) + 1
        problem = getattr(error, "problem", error)
        raise ValueError(f"{path} is not valid YAML, at line {line}: {problem}.") from None


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_CONFIG_BYTES:
        raise ValueError(
            f"The config exceeds the limit of {MAX_CONFIG_BYTES >> 20} MiB, with its aliases "
            "expanded. Shorten it."
        )


def _check_nodes(root: Any) -> None:
    """Check the expanded size and depth of a node graph, and reject duplicate keys."""
    n_bytes, stack = 0, [(root, 0)] if root else []
    while stack:
        node, depth = stack.pop()
        check_nesting_depth(depth)
        _check_size(n_bytes := n_bytes + len(node.value))
        if node.id != "scalar":
            children = node.value if node.id == "sequence" else itertools.chain(*node.value)
            stack += [(child, depth + 1) for child in children]
        keys: dict[str, int] = {}
        for index, (key, _) in enumerate(node.value if node.id == "mapping" else ()):
            if key.id == "scalar" and keys.setdefault(_normalize_key(key.value), index) != index:
                line = key.start_mark.line + 1
                raise ValueError(f"Key {key.value!r} is set again at line {line}. Remove one.")


def _normalize_key(text: Any) -> str:
    return str(text).lower().replace("-", "_")


def _parse_settings(mapping: Any, keys: tuple[str, ...], location: str) -> dict[str, Any]:
    if not isinstance(mapping, dict | None):
        raise ValueError(f"{location} must hold keys and values, such as '{keys[0]}: ...'.")
    settings = {_normalize_key(key): value for key, value in (mapping or {}).items()}
    for key, value in settings.items():
        if key in ("exclude", "keep"):
            names = value if isinstance(value, list) else [value]
            settings[key] = [str(name) for name in names if name is not None]
        else:
            settings[key] = _parse_value(value)
        if key not in keys:
            remedy = format_suggestion(_SYNONYMS.get(key, key), keys)
            raise ValueError(f"{location} has the unknown key {key!r}: {remedy}")
    return settings


def _parse_value(value: Any) -> Any:
    """Parse a string as a number if possible, and otherwise lowercase it."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError):
        number = float(value.lower().replace(".inf", "inf"))
        return int(number) if number.is_integer() and "e" in value.lower() else number
    return value.lower()
