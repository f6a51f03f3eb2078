"""Print the CPU tables of docs/performance.md. Run it on an idle machine.

Each measurement is logged to standard error with its target. A benchmark that fails, as when its
peer is not installed, is reported there and omitted from the tables, and the exit code is then 1.
"""

import argparse
import importlib
import importlib.metadata
import platform
import re
import sys
import traceback
from functools import partial

import numpy as np

import gpu_clustval as cv
from bench.data import load_embeddings
from bench.harness import Measurement, Targets, format_header, format_row, measure_best_time

# For each module, a pattern that selects among its `BENCHMARKS`.
SOURCES = {
    "speed.manual": "",
    "speed.exact": "^(?!manhattan scaling)",
    "speed.indices": "",
    "speed.approximate": "",
    "speed.workflows": "^(?!plot)",
    "speed.inputs": "",
    "scale.memory": "million|memmap|file",
    "scale.workers": "",
    "scale.process": "startup",
}
LIBRARIES = re.compile(
    "numpy|scipy|scikit.learn|pandas|dask|faiss.*|scib.metrics|.*silhouette.*|hdbscan|kdbcv|genieclust"
)


def measure_common_calls(targets: Targets) -> None:
    X, labels = load_embeddings()["X"], load_embeddings()["k100"]
    for name, call in {
        "`evaluate`": partial(cv.evaluate, X, labels),
        "`evaluate`, cosine": partial(cv.evaluate, X, labels, metric="cosine"),
        "a drift check": partial(cv.DriftMonitor(X, labels).check, X, labels),
    }.items():
        targets.record(f"{name}, embeddings, k = 100", measure_best_time(call)[0], " s")


def format_value(value: float, unit: str) -> str:
    """Two significant digits, which is all that repeats between runs."""
    return np.format_float_positional(value, 2, fractional=False, trim="-") + unit


def format_tables(measurements: list[Measurement]) -> str:
    costs, ratios = [format_header("call", "cost")], [format_header("overhead", "time ratio")]
    speedups = [format_header("benchmark; peer", "ours", "peer", "speedup")]
    for name, value, unit, _, seconds in measurements:
        times = [format_value(time, " s") for time in seconds or ()]
        row = format_row(name, *times, format_value(value, unit))
        if seconds:
            speedups.append(row)
        elif unit in (" s", " ms", " MB"):
            costs.append(row)
        elif unit == "x" and "error" not in name:
            ratios.append(row)
    return "\n\n".join("\n".join(table) for table in (costs, speedups, ratios) if len(table) > 1)


def format_versions() -> str:
    versions = {"gpu_clustval": cv.__version__, "Python": platform.python_version()}
    for distribution in importlib.metadata.distributions():
        if LIBRARIES.fullmatch(distribution.name.lower()):
            versions[distribution.name] = distribution.version
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def run_subcommand(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.speed manual", description=__doc__)
    help_text = 'a regular expression for names such as "speed.exact blobs"'
    parser.add_argument("pattern", nargs="?", default="", help=help_text)
    pattern = parser.parse_args(arguments).pattern
    modules = {source: importlib.import_module(f"bench.{source}") for source in SOURCES}
    targets, failures = Targets(sys.stderr), []
    for source, source_pattern in SOURCES.items():
        for name, function in modules[source].BENCHMARKS.items():
            if re.search(source_pattern, name) and re.search(pattern, f"{source} {name}"):
                try:
                    function(targets)
                except Exception:
                    traceback.print_exc()
                    failures.append(f"{source} {name}")
    print(format_tables(targets.measurements), format_versions(), sep="\n\n")
    if failures:
        print(f"Failed, and omitted from the tables: {'; '.join(failures)}", file=sys.stderr)
    return int(bool(failures))


BENCHMARKS = {"common calls": measure_common_calls}
