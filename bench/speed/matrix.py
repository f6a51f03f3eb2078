"""Every function through every interface, at three sizes, and on shapes that nothing was tuned on.

A row gives the speedup over the peer and our time at each size, then our traced peak memory at the
last size and the exponent of our growth. Quadratic peers are not run at the large size.
"""

import argparse
import contextlib
import io
import math
import re
import tempfile
import tracemalloc
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpu_clustval as cv
from bench.harness import Call, format_header, format_row, measure_best_time, measure_best_times
from bench.speed.matrix_functions import FUNCTIONS
from bench.speed.matrix_inputs import CONTAINERS, SHAPES, TABLES, make_data, make_input
from gpu_clustval._cli.main import main

MIN_SPEEDUPS = {"small": 1, "medium": 2, "large": 2}
NEGLIGIBLE_SECONDS = 0.005  # a faster call meets its target regardless of the peer
SMALL_ROWS = 300
BUDGET_SECONDS = 0.25
LABEL_CASES = ("NumPy", "k = 2", "k = n/5", "power-law sizes", "string labels")
COMMANDS = {
    "score": ("score {x} {y}", "evaluate"),
    "compare": ("compare {x} {y} {z}", "compare"),
    "select-k": ("select-k {x} --k 2-5 --n-init 1 --random-state 0", "select_k"),
    "monitor": ("monitor {m} {x} {y}", "drift check"),
}


class Timing(NamedTuple):
    seconds: float
    ratio: float  # NaN if the peer was skipped or failed

    def meets_target(self, minimum: float) -> bool:
        return self.seconds < NEGLIGIBLE_SECONDS or math.isnan(self.ratio) or self.ratio >= minimum

    def __str__(self) -> str:
        ratio = f"{self.ratio:.2g}x" if self.ratio < 10 else f"{self.ratio:.0f}x"
        return f"{'-' if math.isnan(self.ratio) else ratio}, {1000 * self.seconds:.1f} ms"


def list_combinations() -> Iterator[tuple[str, str]]:
    for name, function in FUNCTIONS.items():
        for case in LABEL_CASES if function.accepts == "labels" else CONTAINERS + TABLES + SHAPES:
            if (name, case) == ("cosine silhouette", "d = 1"):  # scalars have only two directions
                continue
            if case not in ("sparse", "Dask", "weights") or case.lower() in function.accepts:
                yield name, case
    yield from ((name, f"command {subcommand}") for subcommand, (_, name) in COMMANDS.items())


def prepare_command(
    subcommand: str, X: np.ndarray, labels: np.ndarray, directory: Path
) -> tuple[Call, Call]:
    """Return a call of the subcommand on files, and a call that loads them for the peer."""
    paths = {key: directory / f"{key}{len(X)}.npy" for key in "xyzm"}
    for key, array in zip("xyz", (X, labels, labels), strict=True):
        np.save(paths[key], array)
    cv.DriftMonitor(X, labels).save(paths["m"], overwrite=True)
    argv = [argument.format(**paths) for argument in COMMANDS[subcommand][0].split()]

    def run_command() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(argv) == 0

    return run_command, lambda: (np.load(paths["x"]), np.load(paths["y"]))


def prepare_calls(name: str, case: str, n: int, directory: Path) -> tuple[Call, Call]:
    function, (X, labels, options) = FUNCTIONS[name], make_data(case, n)
    ours, peer = function.ours, function.peer
    if function.needs_fit:
        ours, peer = ours(X, labels), peer(X, labels)
    if case.startswith("command"):
        run_command, load = prepare_command(case.split()[1], X, labels, directory)
        return run_command, lambda: peer(*load())
    source = make_input(case, X, labels, directory, function.uses_labels)

    def run_peer() -> Any:
        rows, names = source.load()
        if case == "sparse" and not function.peer_accepts_sparse:
            rows = rows.toarray()
        if case == "60% noise" and function.uses_labels:
            rows, names = rows[names != -1], names[names != -1]
        return peer(rows, names)

    return partial(ours, source.X, source.labels, **options, **source.options), run_peer


def time_calls(ours: Call, peer: Call | None, budget: float) -> Timing:
    # hdbscan fails on duplicates. An error of ours is raised again by the last line.
    with contextlib.suppress(ValueError, OverflowError, ZeroDivisionError):
        if peer is not None:
            (our_time, _), (peer_time, _) = measure_best_times(ours, peer, budget=budget)
            return Timing(our_time, peer_time / our_time)
    return Timing(measure_best_time(ours, budget)[0], math.nan)


def trace_peak_memory(call: Call) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def count_rows(name: str, case: str) -> dict[str, int]:
    function = FUNCTIONS[name]
    # Wide rows and many clusters make every index costlier, and the peers far more so.
    is_costly = case in ("d = 2048", "d = 3072", "k = n/5")
    is_costly |= case == "sparse" and not function.is_quadratic
    medium = min(function.medium, 2000) if is_costly else function.medium
    return {"small": SMALL_ROWS, "medium": medium, "large": 10 * medium}


def get_max_exponent(name: str, case: str) -> float:
    searches_centroids = name in ("simplified_silhouette", "drift predict")
    k_grows = case == "k = n/5" or (case == "power-law sizes" and searches_centroids)
    is_quadratic = FUNCTIONS[name].is_quadratic and name != "overall_score"
    return 2.2 if is_quadratic or k_grows else 1.25


def measure_combination(
    name: str, case: str, sizes: Sequence[str], quick: bool, directory: Path
) -> tuple[list[str], bool]:
    n_rows, timings = count_rows(name, case), {}
    time_calls(*prepare_calls(name, case, SMALL_ROWS, directory), budget=0)  # imports
    for size in sizes:
        ours, peer = prepare_calls(name, case, n_rows[size], directory)
        skipped = size == "large" and (FUNCTIONS[name].is_quadratic or case == "k = n/5")
        timings[size] = time_calls(ours, None if skipped else peer, 0 if quick else BUDGET_SECONDS)
    is_met = all(timing.meets_target(MIN_SPEEDUPS[size]) for size, timing in timings.items())
    peak, growth = "-" if quick else f"{trace_peak_memory(ours) / 1e6:.0f}", "-"
    if "medium" in timings and "large" in timings:
        exponent = math.log10(timings["large"].seconds / timings["medium"].seconds)
        is_negligible = timings["large"].seconds < NEGLIGIBLE_SECONDS
        is_met &= is_negligible or exponent < get_max_exponent(name, case)
        growth = f"{exponent:.1f}"
    return [str(n_rows["medium"]), *map(str, timings.values()), peak, growth], is_met


def run_subcommand(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.speed matrix", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regex for "function, interface"')
    parser.add_argument("--sizes", nargs="+", choices=MIN_SPEEDUPS, default=list(MIN_SPEEDUPS))
    parser.add_argument("--quick", action="store_true", help="time each side once, and no memory")
    arguments, n_misses = parser.parse_args(argv), 0
    sizes = [size for size in MIN_SPEEDUPS if size in arguments.sizes]
    warnings.simplefilter("ignore")
    header = ["function", "interface or shape", "medium n", *sizes, "MB", "growth", "met"]
    print(format_header(*header))
    for name, case in list_combinations():
        if re.search(arguments.pattern, f"{name}, {case}"):
            with tempfile.TemporaryDirectory() as directory:
                cells, is_met = measure_combination(
                    name, case, sizes, arguments.quick, Path(directory)
                )
            print(format_row(name, case, *cells, "yes" if is_met else "NO"), flush=True)
            n_misses += not is_met
    return int(n_misses > 0)
