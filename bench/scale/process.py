"""The time to import the package, to print `--help`, and to exit after Ctrl-C."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench.data import make_blobs
from bench.harness import Targets, measure_best_time


def measure_startup(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode, which a checkout may lack.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        run = partial(subprocess.check_output, env=env)
        # Each public name is imported on first access.
        for name, maximum in (("__version__", 100), ("silhouette_score", None), ("evaluate", None)):
            code = f"import numpy, time; t = time.process_time(); from gpu_clustval import {name}"
            command = [sys.executable, "-c", f"{code}; print(time.process_time() - t)"]
            milliseconds = 1000 * min(float(run(command)) for _ in range(5))
            title = f"importing `{name}`, CPU time beyond NumPy's"
            targets.record(title, milliseconds, " ms", maximum=maximum)
        run(command := [sys.executable, "-m", "gpu_clustval", "--help"])
        seconds, _ = measure_best_time(partial(run, command))
    targets.record("`gpu-clustval --help`", seconds, " s", maximum=0.5)


def measure_interrupt(targets: Targets) -> None:
    delays, restore_sigint = [], partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with tempfile.TemporaryDirectory() as directory:
        paths = [str(Path(directory, name)) for name in ("x.npy", "y.npy")]
        for spread, flags in (
            (0, ""),
            (10, ""),
            (0, "--metric chebyshev"),
            (1, "--metric manhattan"),
            (1, "--index dbcv"),
            (0, "--index dunn"),
        ):
            for path, array in zip(paths, make_blobs(400_000, 256, 10, spread), strict=True):
                np.save(path, array)
            command = [sys.executable, "-m", "gpu_clustval", "score", *paths, *flags.split()]
            options = {"stderr": subprocess.DEVNULL, "preexec_fn": restore_sigint}
            with subprocess.Popen(command, **options) as process:
                time.sleep(3)
                process.send_signal(signal.SIGINT)
                delay, exit_code = measure_best_time(process.wait, budget=0)
            assert exit_code == 130, exit_code
            delays.append(delay)
    detail = ", ".join(f"{delay:.2f}" for delay in delays)
    targets.record("Ctrl-C to exit, slowest job", max(delays), " s", maximum=1, detail=detail)


BENCHMARKS = {"startup": measure_startup, "interrupt": measure_interrupt}
