"""Rank several clusterings of the same rows."""

import argparse

from gpu_clustval._cli import common, config
from gpu_clustval._workflows.compare.comparison import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_data_arguments(parser)
    common.add_index_arguments(parser)
    parser.add_argument("labels", nargs="*", metavar="LABELS", help="one label file per candidate")
    add = parser.add_argument
    add("--tolerance", type=float, help="estimate every row's silhouette, within this rms error")
    add("--random-state", type=int, metavar="SEED", help="seeds the sampling (default 0)")
    config.add_preprocessing_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    with common.open_inputs(arguments, arguments.labels) as (loaded, truth):
        if not loaded.labelings:
            raise common.UsageError(
                "Give the candidates: LABELS files, or --labels-column for each."
            )
        candidates = dict(loaded.labelings)
        options = common.get_common_options(arguments)
        options |= common.get_flag_values(arguments, "tolerance", "scale", "pca", "random_state")
        comparison = compare(
            loaded.rows, candidates, indices=arguments.index, truth=truth, **options
        )
    common.write_result(comparison, arguments)
    return common.ExitCode.OK
