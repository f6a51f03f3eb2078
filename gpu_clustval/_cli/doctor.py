"""Report the backend in use, and compare the GPU's results with the CPU's."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

import numpy as np

import gpu_clustval as cv
from gpu_clustval._cli.common import ExitCode
from gpu_clustval._rendering.formatting import escape_control_characters, to_json
from gpu_clustval._rendering.table import Table

# The accuracy contract: each silhouette value, their mean, and the other indices.
_TOLERANCES = {"float32": (2e-5, 1e-6, 1e-6), "float64": (1e-10, 1e-12, 1e-10)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=20_000, help="row count of the comparison")


def _compare_backends(n_rows: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    labels = np.arange(n_rows) % 12
    points = rng.normal(size=(12, 96))[labels] / 2 + rng.normal(size=(n_rows, 96)) + 100
    points[-24:] = points[-48:-24]  # duplicates, for the near-pair guard
    cases = [
        ("euclidean", labels),
        ("euclidean", labels % 2 ^ (labels > 5)),
        ("cosine", labels),
        ("manhattan", labels),
    ]
    for dtype, (sample_limit, mean_limit, index_limit) in _TOLERANCES.items():
        X = points.astype(dtype)
        for metric, case_labels in cases:
            gpu, cpu = (
                cv.evaluate(X, case_labels, metric=metric, backend=name)
                for name in ("cupy", "numpy")
            )
            values: Any = [getattr(report.silhouette, "samples", None) for report in (gpu, cpu)]
            errors = {"each silhouette": (float(np.abs(np.subtract(*values)).max()), sample_limit)}
            for name, score in cpu.scores.items():
                error = abs(gpu.scores[name] - score)
                errors[name] = (
                    (error, mean_limit) if name == "silhouette" else (error / score, index_limit)
                )
            for name, (error, limit) in errors.items():
                check = {"check": name, "error": error, "limit": limit, "passed": error <= limit}
                yield {"case": f"{dtype}, {metric}, k = {len(cpu.clusters)}", **check}


def _run_checks(n_rows: int) -> dict[str, Any]:
    from gpu_clustval._backends.cuda.backend import check_kernel
    from gpu_clustval._backends.cuda.probe import describe_device, is_nvidia_gpu_present
    from gpu_clustval._backends.cuda.self_test import list_main_kernels

    device = describe_device()
    kernels, checks, problems = [], [], []
    if "problem" not in device:
        kernels = [{"kernel": str(k), "problem": check_kernel(k)} for k in list_main_kernels()]
        problems = [f"The kernel {k['kernel']} {k['problem']}." for k in kernels if k["problem"]]
        try:
            checks = list(_compare_backends(n_rows))
        except cv.BackendUnavailableError as error:
            problems = problems or [str(error)]
    elif is_nvidia_gpu_present():
        problems = ["The GPU cannot be used, so everything runs on the CPU."]
    if not all(check["passed"] for check in checks):
        problems.append("The GPU DISAGREES with the CPU: use --backend numpy.")
    return {
        "backend": "cupy" if checks else "numpy",
        "gpu": device,
        "kernels": kernels,
        "checks": checks,
        "problems": problems,
        "healthy": not problems,
    }


def _print_report(report: dict[str, Any]) -> None:
    for name, value in (report["versions"] | report["gpu"]).items():
        print(f"{name}: {escape_control_characters(value)}")
    if checks := report["checks"]:
        print(Table({key: [check[key] for check in checks] for key in checks[0]}))
    if kernels := report["kernels"]:
        passed = sum(kernel["problem"] is None for kernel in kernels)
        print(f"{passed} of {len(kernels)} kernels passed their first-use check.")
    for problem in report["problems"]:
        print(escape_control_characters(problem))
    if report["healthy"]:
        print("The GPU agrees with the CPU." if checks else "Everything runs on the CPU here.")
    elif kernels and not checks:
        print('A call that needs a failed kernel runs on the CPU, unless backend="cupy".')


def run(arguments: argparse.Namespace) -> int:
    versions = {"gpu_clustval": cv.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("numpy", "scipy")}
    report: dict[str, Any] = {"versions": versions, **_run_checks(max(arguments.rows, 96))}
    if arguments.json:
        print(to_json(report))
    else:
        _print_report(report)
    return ExitCode.OK if report["healthy"] else ExitCode.ERROR
