"""Count the host's array calls, kernel launches, synchronizations and transfers. Needs no GPU.

The real planner runs at full size on an emulated H100 with stubbed kernels and input on the device.
A synchronization is a download, a wait on an event, or a call whose result size the host needs.
The only time is a workflow's host seconds: the CPU time outside the emulation, plus `_CALL_SECONDS`
for each call, launch and transfer. The workflows need `python -m bench.quality embed`. The
benchmark "ten million" takes 13 GB and a few minutes.
"""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import gpu_clustval as cv
from bench.data import enlarge_embeddings, load_embeddings, make_blobs
from bench.gpu.embeddings import fit_kmeans
from bench.gpu.stubbed_device import stubbed_h100
from bench.harness import Targets

# From X and labels on the device to the call that is counted.
Prepare = Callable[[Any, Any], Callable[[], Any]]

# Tables that describe work to a kernel may grow a little with it. One flag a row would be 1.
_BYTES_PER_ROW = 0.5
_CALL_SECONDS = 15e-6  # about what CuPy takes to queue one kernel


def count_on_blobs(
    prepare: Prepare, n: int, d: int, k: int, spread: float = 10
) -> dict[str, float]:
    """Return the counts of one call on blobs."""
    with stubbed_h100() as device:
        import cupy

        return _count_call(device, prepare(*make_blobs(n, d, k, spread, xp=cupy)))


def _count_call(device: Any, call: Callable[[], Any]) -> dict[str, float]:
    device.reset_counters()
    device.uploads = 0
    call()
    return {
        "calls": device.array_calls,
        "launches": device.launches,
        "synchronizations": device.synchronizations,
        "uploads": device.uploads,
        "MB up": device.uploaded_bytes / 1e6,
        "MB down": device.downloaded_bytes / 1e6,
    }


def measure_workflow(
    function: Callable[[Any, dict[str, Any]], Any], X: np.ndarray, labels: dict[str, np.ndarray]
) -> dict[str, float]:
    """Return the counts and host seconds of `function(X, labels)`, with both on the device."""
    for module in ("scipy.sparse.csgraph", "scipy.special"):  # a first import is no part of a call
        import_module(module)
    with stubbed_h100() as device:
        import cupy

        device_labels = {name: cupy.asarray(values) for name, values in labels.items()}
        call = partial(function, cupy.asarray(X), device_labels)
        start = time.process_time() - device.timer.seconds
        counts = _count_call(device, call)
        seconds = time.process_time() - device.timer.seconds - start
    call_count = sum(counts[name] for name in ("calls", "launches", "synchronizations", "uploads"))
    return {"host seconds": seconds + _CALL_SECONDS * call_count, **counts}


def prepare_call(function: Callable[..., Any], **options: Any) -> Prepare:
    return lambda X, labels: partial(function, X, labels, **options)


def prepare_weighted_call(function: Callable[..., Any], **options: Any) -> Prepare:
    return lambda X, labels: partial(function, X, labels, sample_weight=1 + labels % 3, **options)


def _format_counts(counts: dict[str, float]) -> str:
    return ", ".join(f"{round(value, 2):,} {name}" for name, value in counts.items())


def _record_counts(
    targets: Targets, title: str, counts: dict[str, float], limits: dict[str, float]
) -> None:
    others = _format_counts({name: value for name, value in counts.items() if name not in limits})
    for name, limit in limits.items():
        targets.record(title, counts[name], f" {name}", maximum=limit, detail=others)
        others = ""


def record_transfers(title: str, targets: Targets) -> None:
    """Record the marginal bytes transferred for each row, which excludes per-cluster tables."""
    prepare, (n, d, k) = _NO_RESULT_PER_ROW[title], (200_000, 32, 256)
    small, large = (count_on_blobs(prepare, rows, d, k) for rows in (n // 2, n))
    megabytes = sum(large[key] - small[key] for key in ("MB up", "MB down"))
    added = 1e6 * megabytes / (n - n // 2)
    title = f"{title}, {n:,} x {d}, k = {k}"
    targets.record(
        title, added, " bytes a row", maximum=_BYTES_PER_ROW, detail=_format_counts(large)
    )


def count_silhouette_million(targets: Targets) -> None:
    counts = count_on_blobs(prepare_call(cv.silhouette_score), 1_000_000, 128, 100)
    limits = {"calls": 400, "synchronizations": 20, "MB up": 1, "MB down": 1}
    _record_counts(targets, "silhouette_score, 1M x 128, k = 100", counts, limits)


def count_silhouette_ten_million(targets: Targets) -> None:
    counts = count_on_blobs(prepare_call(cv.silhouette_score), 10_000_000, 128, 100)
    limits = {"calls": 4000, "synchronizations": 200}
    _record_counts(targets, "silhouette_score, 10M x 128, k = 100", counts, limits)


def count_tolerance(targets: Targets) -> None:
    prepare = prepare_call(cv.silhouette_score, tolerance=1e-3, random_state=0)
    counts = count_on_blobs(prepare, 1_000_000, 128, 10)
    limits = {"calls": 800, "synchronizations": 60, "MB up": 5, "MB down": 10}
    _record_counts(targets, "silhouette_score at tolerance 1e-3, 1M x 128, k = 10", counts, limits)


def count_davies_bouldin(targets: Targets) -> None:
    counts = count_on_blobs(prepare_call(cv.davies_bouldin_score), 1_000_000, 128, 100)
    limits = {"calls": 60, "launches": 8, "synchronizations": 8}
    _record_counts(targets, "Davies-Bouldin, 1M x 128, k = 100", counts, limits)


def count_dbcv(targets: Targets) -> None:
    n, k = 20_000, 20
    small, large = (
        count_on_blobs(prepare_call(cv.dbcv_score), rows, 10, k) for rows in (n // 2, n)
    )
    added = (large["calls"] - small["calls"]) / (n // 2 // k)
    unit = " calls for each row of a cluster"
    targets.record(
        f"DBCV, {n:,} x 10, k = {k}", added, unit, maximum=0.1, detail=_format_counts(large)
    )
    counts = count_on_blobs(prepare_call(cv.dbcv_score), 1_000_000, 10, 100)
    _record_counts(targets, "DBCV, 1M x 10, k = 100", counts, {"calls": 1000})


def count_kmeans(targets: Targets) -> None:
    k = 20

    # The clusters overlap, so every iteration runs.
    counts = count_on_blobs(lambda X, _: partial(fit_kmeans, X, k), 270_000, 32, k, spread=0.3)
    limits = {"calls": 1000, "uploads": 20, "synchronizations": 20}
    _record_counts(targets, f"one k-means fit, 270,000 x 32, k = {k}", counts, limits)


def prepare_drift_check(uses_labels: bool) -> Prepare:
    def prepare(X: Any, labels: Any) -> Callable[[], Any]:
        monitor = cv.DriftMonitor(X, labels)
        return partial(monitor.check, X, labels) if uses_labels else partial(monitor.check, X)

    return prepare


def record_workflow(
    title: str,
    function: Callable[[Any, dict[str, Any]], Any],
    row_count: int,
    limits: dict[str, float],
    targets: Targets,
) -> None:
    X, origins = enlarge_embeddings(row_count)
    labels = {name: load_embeddings()[name][origins] for name in ("k10", "k100", "k1000")}
    counts = measure_workflow(function, X, labels)
    _record_counts(targets, f"{title}, {row_count:,} x {X.shape[1]} embeddings", counts, limits)


def run_evaluate(metric: str, X: Any, labels: dict[str, Any]) -> Any:
    return cv.evaluate(X, labels["k100"], metric=metric)


def run_compare(X: Any, labels: dict[str, Any]) -> Any:
    return cv.compare(X, labels, metric="cosine")


def run_select_k(X: Any, _: dict[str, Any]) -> Any:
    return cv.select_k(X, [4, 8, 16], random_state=0)


# The function, the number of rows and the limits. A report holds 20 bytes a row.
_EVALUATE = 1_000_000, {"host seconds": 0.2, "MB down": 25}
_WORKFLOWS = {
    "evaluate, Euclidean, k = 100": (partial(run_evaluate, "euclidean"), *_EVALUATE),
    "evaluate, cosine, k = 100": (partial(run_evaluate, "cosine"), *_EVALUATE),
    "compare, cosine, k = 10, 100 and 1,000": (run_compare, 50_000, {"host seconds": 1}),
    "select_k, k = 4, 8 and 16": (run_select_k, 20_000, {"host seconds": 1}),
}

_NO_RESULT_PER_ROW = {
    "cosine silhouette": prepare_call(cv.silhouette_score, metric="cosine"),
    "weighted cosine silhouette": prepare_weighted_call(cv.silhouette_score, metric="cosine"),
    "weighted silhouette": prepare_weighted_call(cv.silhouette_score),
    "simplified silhouette": prepare_call(cv.simplified_silhouette_score),
    "weighted Davies-Bouldin": prepare_weighted_call(cv.davies_bouldin_score),
    "Calinski-Harabasz": prepare_call(cv.calinski_harabasz_score),
    "estimate": prepare_call(cv.estimate_silhouette, random_state=0),
    "drift baseline": prepare_call(cv.DriftMonitor),
    "drift check": prepare_drift_check(uses_labels=True),
    "drift check without labels": prepare_drift_check(uses_labels=False),
}

BENCHMARKS = {
    "one million": count_silhouette_million,
    "ten million": count_silhouette_ten_million,
    "tolerance": count_tolerance,
    "Davies-Bouldin calls": count_davies_bouldin,
    "DBCV": count_dbcv,
    "k-means": count_kmeans,
    **{title: partial(record_workflow, title, *case) for title, case in _WORKFLOWS.items()},
    **{f"transfers of {name}": partial(record_transfers, name) for name in _NO_RESULT_PER_ROW},
}
