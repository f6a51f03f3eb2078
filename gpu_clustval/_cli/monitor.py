"""Check a batch against a saved baseline. Exits with 0 for ok, 4 for warning and 5 for critical."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_clustval._cli import common, config
from gpu_clustval._cli.common import ExitCode, UsageError
from gpu_clustval._cli.per_row import check_format, write_per_row
from gpu_clustval._files import names
from gpu_clustval._files.sharded_source import open_source
from gpu_clustval._files.source import UNNAMED_COLUMN, prefix_errors
from gpu_clustval._statistics.preprocessing import SCALINGS
from gpu_clustval._workflows.drift.alerts import THRESHOLD_NAMES, Thresholds
from gpu_clustval._workflows.drift.monitor import DriftMonitor
from gpu_clustval._workflows.drift.results import BaselineSummary, History
from gpu_clustval._workflows.drift.storage.records import encode_check

# The flags that --init saves, so that each check reads its file as the baseline's was read.
_COLUMN_FLAGS = ("vector_column", "id_column", "labels_column", "exclude", "keep")
_SAVED_FLAGS = (*_COLUMN_FLAGS, "shard_order", "exact_labels")
_CHECK_FLAGS = ("labels_out", "novelty_out", "max_novelty", "store_ids", "sample_size")
# The quantity that each pair of thresholds applies to, by the prefix of their names.
_THRESHOLD_HELP = {
    "": "Davies-Bouldin over the baseline's",
    "share": "the fraction of rows that changed cluster",
    "movement": "the centroids' displacement over their radius or spacing",
    "noise": "the increase in the fraction of noise or of zero vectors",
    "far": "the increase in the fraction of far rows, or a new segment's fraction",
    "feature": "the fraction of rows that crossed a feature's quantile",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("baseline", type=Path, metavar="BASELINE", help="the monitor's file")
    common.add_data_arguments(parser)
    config.add_arguments(parser)
    add(
        "labels",
        nargs="?",
        metavar="LABELS",
        help="without labels, rows go to the nearest centroid",
    )
    add("--init", action="store_true", help="make the baseline from these rows and labels")
    add("--overwrite", action="store_true", help="let --init replace a baseline and its history")
    add(
        "--baseline-score", type=float, metavar="X", help="the Davies-Bouldin value to compare with"
    )
    add("--scale", choices=SCALINGS, help="fitted by --init, and applied to every batch")
    add(
        "--pca",
        type=config.parse_count_or_fraction,
        metavar="N",
        help="likewise: a count, or a fraction",
    )
    add("--labels-out", type=Path, metavar="OUT", help="write each row's nearest baseline cluster")
    add("--max-novelty", type=float, metavar="X", help="in --labels-out, more novel rows are noise")
    add("--novelty-out", type=Path, metavar="OUT", help="write each row's novelty score, 0 to 1")
    add("--store-ids", action="store_true", default=None, help="save the ids of example rows")
    for name in THRESHOLD_NAMES:
        prefix, _, status = name.rpartition("_")
        text = (
            f"{status} if {_THRESHOLD_HELP[prefix]} reaches X (default {getattr(Thresholds, name)})"
        )
        add(f"--{name.replace('_', '-')}", type=float, metavar="X", help=text)


def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    from_config = config.apply_config(arguments)
    if arguments.init:
        config.report_unused_keys(from_config & {"sample_size", "random_state"}, "checks", "--init")
        _make_baseline(arguments)
        return ExitCode.OK
    return _check_batch(arguments, _load_monitor(arguments, from_config))


def _collect_options(arguments: argparse.Namespace) -> dict[str, Any]:
    own = common.get_flag_values(arguments, "scale", "pca", "baseline_score")
    return common.get_common_options(arguments) | own


def _make_baseline(arguments: argparse.Namespace) -> None:
    path, label_files = arguments.baseline, [arguments.labels] if arguments.labels else []
    thresholds = Thresholds(**common.get_flag_values(arguments, *THRESHOLD_NAMES))
    options: dict[str, Any] = _collect_options(arguments) | {"thresholds": thresholds}
    with common.open_inputs(arguments, label_files, path) as (loaded, _):
        monitor = DriftMonitor(loaded.rows, common.get_single_labeling(loaded), **options)
    flags = common.get_flag_values(arguments, *_SAVED_FLAGS)
    monitor._entries["flags"] = {name: value for name, value in flags.items() if value}
    monitor.save(path, overwrite=arguments.overwrite)
    common.write_result(BaselineSummary(monitor._baseline, path), arguments)


def _load_monitor(arguments: argparse.Namespace, from_config: set[str]) -> DriftMonitor:
    options, shared = _collect_options(arguments), from_config & {"scale", "pca"}
    if shared and "transform" not in DriftMonitor.load(arguments.baseline)._entries:
        # Format 1 has no transform, but its checks could share a config with select-k.
        common.print_message(
            f"warning: {arguments.baseline} is older than {' and '.join(sorted(shared))}, so this "
            "check uses the raw features: make a new baseline with --init."
        )
        options = {name: value for name, value in options.items() if name not in shared}
    monitor = DriftMonitor.load(arguments.baseline, **options)
    monitor.thresholds = replace(
        monitor.thresholds, **common.get_flag_values(arguments, *THRESHOLD_NAMES)
    )
    return monitor


def _check_batch(arguments: argparse.Namespace, monitor: DriftMonitor) -> int:
    from gpu_clustval._workflows.drift.storage import database  # sqlite3 is slow to import

    path, label_files = arguments.baseline, [arguments.labels] if arguments.labels else []
    labels_path, novelty_path = arguments.labels_out, arguments.novelty_out
    _apply_saved_flags(arguments, monitor._entries.get("flags", {}))
    with common.open_inputs(arguments, label_files, path, labels_path, novelty_path) as (loaded, _):
        labels = common.get_single_labeling(loaded, required=False)
        sampling = common.get_flag_values(arguments, "sample_size", "random_state")
        check = monitor.check(loaded.rows, labels, ids=loaded.ids, **sampling)
        outputs = {}  # all are computed before any is written
        if labels_path:
            predicted = monitor.predict(loaded.rows, max_novelty=arguments.max_novelty)
            outputs[labels_path] = {"cluster": np.asarray(predicted)}
        if novelty_path:
            outputs[novelty_path] = {"novelty": np.asarray(monitor.novelty_scores(loaded.rows))}
        for output_path, columns in outputs.items():
            write_per_row(output_path, columns, loaded.ids)
    # `save` would also store the flags, which apply to this check only.
    database.append_checks(path, monitor._id, [encode_check(check, arguments.store_ids)])
    stored = check if arguments.store_ids else replace(check, example_ids=())
    history = History([*monitor.history[:-1], stored], monitor.thresholds)
    if onset := history.describe_onset():
        check = replace(check, notes=(onset, *check.notes))
    common.write_result(check, arguments, history)
    return ExitCode[check.status.upper()]


def _apply_saved_flags(arguments: argparse.Namespace, saved: dict[str, Any]) -> None:
    """Fill the flags that were not given. A batch may lack the ids, labels and excluded columns."""
    flags = {name: value for name, value in saved.items() if not getattr(arguments, name, True)}
    if "exclude" in saved and arguments.exclude:
        flags["exclude"] = saved["exclude"]
    if flags.keys() & _COLUMN_FLAGS:
        shard_order = arguments.shard_order or saved.get("shard_order")
        requested = [
            value for name, value in saved.items() if name in ("vector_column", "id_column")
        ]
        columns = _read_column_names(arguments.vectors, requested, shard_order, arguments.encoding)
        for name in ("labels_column", "exclude", "keep"):
            listed = names.split_names(flags.get(name, []), columns)
            flags[name] = [column for column in listed if names.find_column(column, columns)]
        if arguments.labels or arguments.labels_column:  # these replace the saved column
            old = [
                name for name in saved.get("labels_column", []) if names.find_column(name, columns)
            ]
            flags["exclude"] += [name for name in old if name not in arguments.labels_column]
            del flags["labels_column"]
        if arguments.labels and not arguments.labels_column:
            label_file_columns = _read_column_names(
                arguments.labels, saved.get("labels_column", []), shard_order, arguments.encoding
            )
            flags["labels_column"] = [
                name
                for name in saved.get("labels_column", [])
                if names.find_column(name, label_file_columns)
                and not names.find_column(name, columns)
            ]
        if not names.find_column(flags.get("id_column", ""), columns):
            flags.pop("id_column", None)
        if UNNAMED_COLUMN in columns:  # a bare array
            flags.pop("vector_column", None)
        flags["exclude"] += arguments.exclude or []
    vars(arguments).update({name: value for name, value in flags.items() if value})


def _read_column_names(
    file: str, requested: list[str], shard_order: str | None, encoding: str | None
) -> list[str]:
    path = Path(file).expanduser()
    with prefix_errors(path):
        return list(
            open_source(
                path, names.split_names(requested, ()), shard_order, encoding=encoding
            ).kinds
        )


def _check_flags(arguments: argparse.Namespace) -> None:
    path = arguments.baseline
    for output_path in common.get_flag_values(arguments, "labels_out", "novelty_out").values():
        check_format(output_path)
    if arguments.max_novelty is not None and not arguments.labels_out:
        raise UsageError("--max-novelty applies to the predicted labels: add --labels-out OUT.")
    if arguments.init:
        for name in common.get_flag_values(arguments, *_CHECK_FLAGS):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"{flag} applies to the check of a later batch: omit it from --init.")
        if path.exists() and path.stat().st_size and not arguments.overwrite:
            raise UsageError(
                f"{path} exists, and --init would discard its contents: use another name, or add "
                "--overwrite."
            )
    elif arguments.overwrite:
        raise UsageError("--overwrite replaces the baseline, so it needs --init.")
    elif not path.exists():
        raise FileNotFoundError(
            f"There is no baseline at {path}: check the path, or make one with --init."
        )
