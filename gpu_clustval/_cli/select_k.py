"""Cluster the rows for a range of k, and choose the best."""

import argparse
from pathlib import Path

from gpu_clustval._cli import common, config
from gpu_clustval._cli.per_row import check_format, write_per_row
from gpu_clustval._indices.registry import DEFAULT_INDICES
from gpu_clustval._workflows.selection.select_k import select_k
from gpu_clustval._workflows.selection.stability import DEFAULT_SWEEP_RESAMPLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_data_arguments(parser, distributed=False)
    config.add_arguments(parser)
    add = parser.add_argument
    add(
        "--k-range",
        "--k",
        metavar="RANGE",
        help="such as 2-10, or 2,4,8 (default: a log-scale search)",
    )
    add("--method", help="auto (the default), consensus, elbow, gap, stability, or an index")
    add("--stability", action="store_true", help="compute the clusters' bootstrap stability")
    resamples_help = f"bootstrap resamples for stability (default {DEFAULT_SWEEP_RESAMPLES})"
    add("--n-resamples", type=int, metavar="N", help=resamples_help)
    add("--consensus-indices", nargs="+", metavar="NAME", help="the indices that vote")
    add("--primary-index", metavar="NAME", help="the index that breaks a tie in the vote")
    config.add_preprocessing_arguments(parser)
    add("--n-init", type=int, metavar="N", help="k-means initializations (default 3)")
    add("--max-iter", type=int, metavar="N", help="k-means iterations (default 300)")
    add("--labels-out", type=Path, metavar="OUT", help="write the labels: .npy, .csv or .parquet")


def run(arguments: argparse.Namespace) -> int:
    config.apply_config(arguments)
    names = ("method", "scale", "pca", "n_init", "max_iter", "sample_size", "random_state")
    options = common.get_common_options(arguments)
    options |= common.get_flag_values(arguments, *names, "n_resamples")
    if arguments.stability:
        options.setdefault("n_resamples", DEFAULT_SWEEP_RESAMPLES)
    if arguments.k_range is not None:
        options["ks"] = config.parse_k_range(arguments.k_range)
    if arguments.consensus_indices or arguments.primary_index:
        voters = arguments.consensus_indices or DEFAULT_INDICES
        voters = voters.replace(",", " ").split() if isinstance(voters, str) else list(voters)
        options["indices"] = [arguments.primary_index or voters[0], *voters]
    if arguments.labels_out:
        check_format(arguments.labels_out)
    with common.open_inputs(arguments, [], arguments.labels_out) as (loaded, _):
        selection = select_k(loaded.rows, **options)
    if arguments.labels_out:
        write_per_row(arguments.labels_out, {"cluster": selection.labels}, loaded.ids)
    common.write_result(selection, arguments)
    return common.ExitCode.OK
