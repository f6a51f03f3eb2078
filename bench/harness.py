"""Timing, peak memory, targets, and the command line that the entry points share."""

import argparse
import ast
import importlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TextIO

import numpy as np
import psutil
from threadpoolctl import threadpool_info

Call = Callable[[], Any]
_N_ROUNDS = 3


def measure_best_times(*calls: Call, budget: float = 3.0) -> list[tuple[float, Any]]:
    """Return each call's minimum time over the runs that fit in `budget` seconds, and its result.

    The calls are interleaved in `_N_ROUNDS` rounds, so that machine load affects all of them.
    """
    times: list[list[float]] = [[] for _ in calls]
    results, index = [None] * len(calls), None
    while pending := [i for i in range(len(calls)) if _needs_another_run(times[i], budget)]:
        previous = index
        index = min(pending, key=lambda i: sum(times[i]) // (budget / _N_ROUNDS or 1))
        if index != previous and budget:
            _wait_for_idle_threads()
        start = time.perf_counter()
        results[index] = calls[index]()
        times[index].append(time.perf_counter() - start)
    return list(zip(map(min, times), results, strict=True))


def measure_best_time(call: Call, budget: float = 3.0) -> tuple[float, Any]:
    return measure_best_times(call, budget=budget)[0]


def _wait_for_idle_threads() -> None:
    """BLAS threads busy-wait after a call, on the cores that the next call needs."""
    for _ in range(20):
        start = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start < 0.002:
            return


def _needs_another_run(times: list[float], budget: float) -> bool:
    # A run under a second is always repeated, since one garbage collection can dominate it.
    if not times or (budget and len(times) < 3 and sum(times) < 1):
        return True
    return sum(times) + min(times) < budget and len(times) < 200


@contextmanager
def track_peak_memory() -> Iterator[SimpleNamespace]:
    """Poll the resident set size. On exit, `.extra` is its peak increase in bytes."""
    process, is_done = psutil.Process(), threading.Event()
    initial_bytes, result = process.memory_info().rss, SimpleNamespace(extra=0)

    def poll_memory() -> None:
        while not is_done.wait(0.002):
            result.extra = max(result.extra, process.memory_info().rss - initial_bytes)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield result
    finally:
        is_done.set()
        thread.join()


def import_faiss() -> ModuleType:
    """FAISS bundles an OpenBLAS that detects no recent CPU, so pass it NumPy's core type."""
    for library in threadpool_info():
        if library.get("architecture"):
            os.environ.setdefault("OPENBLAS_CORETYPE", library["architecture"])
    return importlib.import_module("faiss")


def format_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def format_header(*titles: str) -> str:
    return f"{format_row(*titles)}\n{format_row(*['---'] * len(titles))}"


class Measurement(NamedTuple):
    name: str
    value: float
    unit: str
    detail: str
    seconds: tuple[float, float] | None  # of a speedup: ours and the peer's


class Targets:
    """Prints a Markdown row for each measurement, and counts the missed targets."""

    def __init__(self, file: TextIO | None = None) -> None:
        self.n_misses, self._file = 0, file
        self.measurements: list[Measurement] = []
        print(format_header("benchmark", "measured", "target", "met", "detail"), file=file)

    def record(
        self,
        name: str,
        value: float,
        unit: str,
        *,
        minimum: float | None = None,
        maximum: float | None = None,
        detail: str = "",
        seconds: tuple[float, float] | None = None,
    ) -> None:
        """Record a value with optional bounds. NaN misses any bound."""
        is_met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
        bounds = {"at least": minimum, "at most": maximum}
        target = ", ".join(f"{key} {x:g}{unit}" for key, x in bounds.items() if x is not None)
        self.n_misses += not is_met
        self.measurements.append(Measurement(name, value, unit, detail, seconds))
        row = format_row(name, f"{value:.3g}{unit}", target, "yes" if is_met else "NO", detail)
        print(row, file=self._file, flush=True)

    def record_times(self, name: str, ours: float, peer: float, minimum: float | None) -> None:
        """Record the speedup `peer / ours` of two times in seconds."""
        detail = f"{ours:.3g} s against {peer:.3g} s"
        self.record(name, peer / ours, "x", minimum=minimum, detail=detail, seconds=(ours, peer))

    def record_speedup(
        self, name: str, ours: Call, peer: Call, minimum: float | None, rtol: float | None = 1e-4
    ) -> tuple[Any, Any]:
        """Time both calls and return their results, which must agree unless `rtol` is None."""
        (our_time, result), (peer_time, expected) = measure_best_times(ours, peer)
        if rtol is not None:
            np.testing.assert_allclose(result, expected, rtol, rtol, equal_nan=False, err_msg=name)
        self.record_times(name, our_time, peer_time, minimum)
        return result, expected

    def record_overhead(self, name: str, call: Call, baseline: Call, maximum: float) -> None:
        """Record the time of `call` as a multiple of the time of `baseline`."""
        (seconds, _), (baseline_seconds, _) = measure_best_times(call, baseline)
        detail = f"{seconds:.3g} s against {baseline_seconds:.3g} s"
        self.record(name, seconds / baseline_seconds, "x", maximum=maximum, detail=detail)


def find_subcommands(package: str) -> dict[str, str]:
    """Map each module that defines `BENCHMARKS` or `run_subcommand` to its docstring's summary.

    The modules are parsed and not imported, since each needs its own optional libraries.
    """
    subcommands = {}
    for path in sorted(Path(importlib.import_module(package).__path__[0]).glob("*.py")):
        source = path.read_text(encoding="utf-8")
        if re.search(r"^(BENCHMARKS|def run_subcommand)\b", source, re.MULTILINE):
            subcommands[path.stem] = (ast.get_docstring(ast.parse(source)) or "").split("\n")[0]
    return subcommands


def run_package(package: str, arguments: Sequence[str]) -> int:
    """Run the subcommand `arguments[0]` of a package, and return the exit code."""
    description = importlib.import_module(package).__doc__
    parser = argparse.ArgumentParser(prog=f"python -m {package}", description=description)
    subparsers = parser.add_subparsers(dest="name", required=True, metavar="SUBCOMMAND")
    for name, summary in find_subcommands(package).items():
        subparsers.add_parser(name, help=summary.replace("%", "%%"))
    name = parser.parse_args(arguments[:1] or ["--help"]).name
    module = importlib.import_module(f"{package}.{name}")
    if hasattr(module, "run_subcommand"):
        return module.run_subcommand(list(arguments[1:]))
    parser = argparse.ArgumentParser(prog=f"{parser.prog} {name}", description=module.__doc__)
    choices = "; ".join(module.BENCHMARKS)
    help_text = f"a regular expression that selects among: {choices}".replace("%", "%%")
    parser.add_argument("pattern", nargs="?", default="", help=help_text)
    pattern = parser.parse_args(arguments[1:]).pattern
    selected = [function for key, function in module.BENCHMARKS.items() if re.search(pattern, key)]
    if not selected:
        parser.error(f"{pattern!r} matches no benchmark. Choose among: {choices}")
    targets = Targets()
    for function in selected:
        function(targets)
    return int(targets.n_misses > 0)
