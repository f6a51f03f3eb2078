"""Score one clustering, and report on its clusters and rows."""

import argparse
import operator
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_clustval._cli import common, config
from gpu_clustval._cli.common import ExitCode, UsageError
from gpu_clustval._cli.per_row import check_format, write_per_row
from gpu_clustval._indices.registry import find_index, find_indices
from gpu_clustval._inputs.labels.encoding import encode_labels
from gpu_clustval._workflows.evaluate.evaluation import evaluate
from gpu_clustval._workflows.evaluate.result import Report
from gpu_clustval._workflows.evaluate.stability import add_stability, compute_kmeans_stability

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_REQUIREMENT = re.compile(
    r"\s*([\w-]+)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
)
_NOISE_FRACTION_KEY = "noise_share"


class _Requirement(NamedTuple):
    name: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "_Requirement":
        match = _REQUIREMENT.fullmatch(text)
        if match is None:
            raise UsageError(
                f'--require {text!r} is not a comparison. Quote one like "silhouette>=0.2".'
            )
        name = match[1] if match[1] == _NOISE_FRACTION_KEY else find_index(match[1]).name
        return cls(name, match[2], float(match[3]))

    def check_report(self, report: Report) -> dict[str, object]:
        value = report.noise_share if self.name == _NOISE_FRACTION_KEY else report.scores[self.name]
        if self.name == "silhouette" and report.silhouette is not None:
            # An estimate passes only if it does so by more than its measured error.
            error = report.silhouette.cluster_error
            value += -error if ">" in self.comparison else error
        is_met = _COMPARISONS[self.comparison](value, self.bound)
        return {
            "requirement": f"{self.name}{self.comparison}{self.bound:g}",
            "value": value,
            "met": is_met,
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_data_arguments(parser)
    common.add_index_arguments(parser)
    add = parser.add_argument
    add("labels", nargs="?", metavar="LABELS", help="a file with one label for each row")
    add("--estimate", action="store_true", help="estimate each row's silhouette, in linear time")
    add("--tolerance", type=float, help="the same, within this error (default 0.001)")
    config.add_preprocessing_arguments(parser)
    add(
        "--stability", action="store_true", help="measure how well k-means finds each cluster again"
    )
    add("--random-state", type=int, metavar="SEED")
    add(
        "--samples",
        type=Path,
        metavar="OUT",
        help="write each row's silhouette: .csv, .parquet or .npy",
    )
    add(
        "--refined-labels",
        type=Path,
        metavar="OUT",
        help="write each row's label, with the advised merges and splits applied",
    )
    add("--n-exemplars", type=int, metavar="N", help="rows to show for each cluster (default 3)")
    add(
        "--require",
        action="append",
        default=[],
        metavar="TEST",
        help='exit with 3 unless a test such as "silhouette>=0.2" holds',
    )


def run(arguments: argparse.Namespace) -> int:
    requirements = [_Requirement.parse(text) for text in arguments.require]
    has_truth, has_features = arguments.truth is not None, arguments.metric != "precomputed"
    names = [index.name for index in find_indices(arguments.index, has_truth, has_features)]
    names += [
        requirement.name for requirement in requirements if requirement.name != _NOISE_FRACTION_KEY
    ]
    tolerance = 1e-3 if arguments.estimate and arguments.tolerance is None else arguments.tolerance
    outputs = arguments.samples, arguments.refined_labels
    for path in filter(None, outputs):
        check_format(path)
        names.append("silhouette")
    files = [arguments.labels] if arguments.labels else []
    with common.open_inputs(arguments, files, *outputs) as (loaded, truth):
        labels = common.get_single_labeling(loaded)
        options = common.get_common_options(arguments)
        options |= common.get_flag_values(arguments, "scale", "pca", "random_state")
        stability = None
        if arguments.stability:  # first, so that its errors do not wait for the silhouette
            stability = compute_kmeans_stability(loaded.rows, labels, **options)
        options |= common.get_flag_values(arguments, "n_exemplars")
        report = evaluate(
            loaded.rows,
            labels,
            indices=names,
            truth=truth,
            ids=loaded.ids,
            tolerance=tolerance,
            **options,
        )
        if stability is not None:
            report = add_stability(report, stability)
        if arguments.refined_labels:
            refined = {"cluster": np.asarray(report.refine_labels())}
            write_per_row(arguments.refined_labels, refined, loaded.ids)
        if arguments.samples:
            _write_samples(arguments.samples, report, labels, loaded.ids)
    outcomes = [requirement.check_report(report) for requirement in requirements]
    common.write_result(report, arguments, **({"requirements": outcomes} if outcomes else {}))
    failed = [outcome for outcome in outcomes if not outcome["met"]]
    for outcome in failed:
        common.print_message(f"failed: {outcome['requirement']}, at {outcome['value']:.6g}")
    return ExitCode.REQUIREMENT_FAILED if failed else ExitCode.OK


def _write_samples(path: Path, report: Report, labels: object, ids: np.ndarray | None) -> None:
    result = report.silhouette
    assert result is not None
    encoded = encode_labels(labels, noise=())  # `result.codes` merges all noise labels
    columns = {
        "cluster": encoded.clusters[encoded.codes],
        "neighbor": np.asarray(result.neighbor),
        "silhouette": np.asarray(result.samples),
    }
    write_per_row(path, columns, ids)
