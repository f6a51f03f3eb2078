"""What bench.gpu times, and how."""

import functools
import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import gpu_clustval as cv
from bench.data import EMBEDDINGS_PATH, load_embeddings, make_blobs
from bench.harness import measure_best_time
from gpu_clustval._backends.cuda import launcher as cuda_launcher
from gpu_clustval._backends.cuda.tensor import sums as tensor_sums

Data = Callable[[], tuple[Any, Any]]
Peer = Callable[[Any, Any], float]

MILLION = 1_000_000
MINIATURE_ROWS = 120
_CHECKED_ROWS = 8
_WARM_UP_ROWS = 65_536  # enough for a peer's autotuner to choose as it would at full size
_ROW_TOLERANCE = 2e-5  # the contract, for float32
_PEER_TOLERANCE = 1e-4
_ALL_PEERS = ("torch.cdist", "cuML", "Triton")


class Case(NamedTuple):
    name: str
    function: Callable[..., float]  # of X, labels and backend=
    data: Data
    target_seconds: float | None = None  # on an H100
    peer_names: tuple[str, ...] = ()
    target_speedup: float | None = None  # over the fastest peer
    metric: str | None = None
    check: Callable[[Any], dict[str, Any]] | None = None  # of X, against a reference


def compute_torch_silhouette(X: Any, labels: Any) -> float:
    """The usual recipe: chunked cdist, summed by cluster with a product."""
    import torch

    X, codes = torch.from_dlpack(X), torch.unique(torch.from_dlpack(labels), return_inverse=True)[1]
    members = torch.nn.functional.one_hot(codes).to(X.dtype)
    sizes, total = members.sum(0), 0.0
    for rows in torch.arange(len(X), device=X.device).split(max(1, (1 << 28) // len(X))):
        means, assigned = torch.cdist(X[rows], X) @ members / sizes, codes[rows, None]
        a = (means.gather(1, assigned) * sizes[assigned] / (sizes[assigned] - 1))[:, 0]
        b = means.scatter(1, assigned, torch.inf).amin(1)
        total += float(((b - a) / torch.maximum(a, b)).nan_to_num().double().sum())
    return total / len(X)


def compute_cuml_silhouette(X: Any, labels: Any) -> float:
    from cuml.metrics.cluster import silhouette_score

    return float(silhouette_score(X, labels.astype(np.int32), chunksize=20_000))


def find_peers(rehearsal: bool) -> dict[str, Peer]:
    result: dict[str, Peer] = {}
    if importlib.util.find_spec("torch"):
        import torch

        if rehearsal:
            result["torch.cdist"] = lambda X, labels: compute_torch_silhouette(
                X.get(), labels.get()
            )
        elif torch.cuda.is_available():
            result["torch.cdist"] = compute_torch_silhouette
            if importlib.util.find_spec("triton"):
                from bench.gpu.triton_peer import compute_triton_silhouette

                result["Triton"] = compute_triton_silhouette
    if importlib.util.find_spec("cuml") and not rehearsal:
        result["cuML"] = compute_cuml_silhouette
    return result


def compute_centroid_indices(X: Any, labels: Any, **options: Any) -> float:
    names = ["davies_bouldin", "calinski_harabasz"]
    return cv.evaluate(X, labels, indices=names, **options).scores["davies_bouldin"]


def _make_score_function(function: Callable[..., Any], **fixed: Any) -> Callable[..., float]:
    return lambda X, labels, **options: function(X, labels, **fixed, **options).score


def _make_agreement_function(score: Callable[..., float]) -> Callable[..., float]:
    return lambda _, labels, **options: score(labels[1:], labels[:-1], **options)


def score_report(X: Any, labels: Any, **options: Any) -> float:
    return cv.evaluate(X, labels, **options).scores["silhouette"]


def _select_k(X: Any, _: Any, **options: Any) -> float:
    return cv.select_k(X, range(2, 7), random_state=0, **options).best_k


def _check_drift(X: Any, labels: Any, **options: Any) -> float:
    return cv.DriftMonitor(X, labels, **options).check(X).davies_bouldin


@functools.lru_cache(maxsize=1)  # consecutive cases share their data
def _make_blobs(miniature: bool, n: int, d: int, k: int, spread: float) -> tuple[Any, Any]:
    import cupy

    n, k = (MINIATURE_ROWS, min(k, 4)) if miniature else (n, k)
    return make_blobs(n, d, k, spread, xp=cupy)


def _make_blob_factory(miniature: bool) -> Callable[..., Data]:
    return lambda n, d, k, spread=10: partial(_make_blobs, miniature, n, d, k, spread)


def _upload_embeddings(miniature: bool, labeling: str) -> tuple[Any, Any]:
    import cupy

    X, labels = load_embeddings()["X"], load_embeddings()[labeling]
    if miniature:
        X, labels = X[:MINIATURE_ROWS], labels[:MINIATURE_ROWS] % 4
    return cupy.asarray(X), cupy.asarray(labels)


def copy_to_host(data: Data) -> tuple[Any, Any]:
    X, labels = data()
    return X.get(), labels.get()


def _repeat_rows(data: Data, times: int) -> tuple[Any, Any]:
    """Copies on the device take a moment, where so many new rows would take minutes."""
    import cupy

    X, labels = data()
    return cupy.concatenate([X] * times), cupy.concatenate([labels] * times)


def list_blob_cases(miniature: bool) -> Iterator[Case]:
    make_data, exact = _make_blob_factory(miniature), cv.silhouette_score
    large = make_data(10 * MILLION, 128, 100)
    yield Case("silhouette, 1M x 128 blobs, k = 100", exact, make_data(MILLION, 128, 100), 0.1)
    yield Case(
        "Davies-Bouldin and Calinski-Harabasz, 10M x 128", compute_centroid_indices, large, 0.008
    )
    yield Case("Davies-Bouldin, 10M x 128", cv.davies_bouldin_score, large, 0.015)
    yield Case("silhouette, 10M x 128 blobs, k = 100", exact, large, 5)
    every_row = partial(exact, tolerance=1e-3, random_state=0)
    work = "every row at tolerance 1e-3, 50M x 128, k = 10"
    yield Case(
        work,
        every_row,
        partial(_repeat_rows, make_data(MILLION, 128, 10, 0.5), 2 if miniature else 50),
        3,
    )


def list_other_cases(miniature: bool) -> Iterator[Case]:
    make_data, exact = _make_blob_factory(miniature), cv.silhouette_score
    for name in ("k10", "k100", "k1000", "random20") if EMBEDDINGS_PATH.exists() else ():
        data = partial(_upload_embeddings, miniature, name)
        yield Case(f"silhouette, embeddings, {name}", exact, data, peer_names=_ALL_PEERS)
    yield Case(
        "silhouette, 60,000 x 128, k = 100",
        exact,
        make_data(60_000, 128, 100),
        peer_names=_ALL_PEERS,
    )
    million_blobs = make_data(MILLION, 128, 100)
    yield Case("evaluate, 1M x 128", score_report, million_blobs)
    yield Case(
        "evaluate, 1M x 128, from the host", score_report, partial(copy_to_host, million_blobs)
    )
    yield Case("cosine silhouette, 1M x 128", partial(exact, metric="cosine"), million_blobs)
    yield Case("simplified silhouette, 1M x 128", cv.simplified_silhouette_score, million_blobs)
    yield Case("inertia, 1M x 128", _make_score_function(cv.inertia), million_blobs)
    yield Case("drift, baseline and one check, 1M x 128", _check_drift, million_blobs)
    estimate = _make_score_function(cv.estimate_silhouette, random_state=0)
    yield Case("estimate, 1M x 128, overlapping", estimate, make_data(MILLION, 128, 100, 0.5))
    manhattan = partial(exact, metric="manhattan")
    yield Case("Manhattan silhouette, 100,000 x 128", manhattan, make_data(100_000, 128, 100))
    yield Case("select_k from 2 to 6, 270,000 x 128", _select_k, make_data(270_000, 128, 4))
    yield Case("Dunn, 30,000 x 128, k = 50", cv.dunn_score, make_data(30_000, 128, 50))
    for k in (100, 2000):
        for score in (cv.adjusted_rand_score, cv.adjusted_mutual_info_score):
            work = f"{score.__name__}, 5M labels, k = {k}"
            yield Case(work, _make_agreement_function(score), make_data(5 * MILLION, 1, k))
    yield Case("DBCV, 1M x 10, k = 10,000", cv.dbcv_score, make_data(MILLION, 10, 10_000))
    yield Case("DBCV, 300,000 x 128, k = 3", cv.dbcv_score, make_data(300_000, 128, 3))
    yield Case("silhouette, 1M x 128 blobs, k = 100", exact, million_blobs, peer_names=_ALL_PEERS)


@contextmanager
def record_kernel_times() -> Iterator[dict[str, dict[str, float]]]:
    """Time our kernels by device events. Afterwards the dict holds each one's total."""
    import cupy

    compile_kernel, events, totals = cuda_launcher.compile_kernel, [], {}

    def compile_timed(kernel: Any, *settings: Any) -> Callable[..., None]:
        function = compile_kernel(kernel, *settings)

        def launch(*arguments: Any, **keywords: Any) -> None:
            stream = cupy.cuda.get_current_stream()
            start = stream.record(cupy.cuda.Event())  # the event it makes itself keeps no time
            function(*arguments, **keywords)
            events.append((kernel.name, start, stream.record(cupy.cuda.Event())))

        return launch

    with patch.object(cuda_launcher, "compile_kernel", compile_timed):
        yield totals
    cupy.cuda.Device().synchronize()
    for name, start, end in events:
        total = totals.setdefault(name, {"launches": 0, "seconds": 0.0})
        total["launches"] += 1
        total["seconds"] += cupy.cuda.get_elapsed_time(start, end) / 1000


@contextmanager
def count_product_pairs() -> Iterator[dict[str, int]]:
    """Count the (query, target) pairs that each method gets. Rejected ones go to the next."""
    finish_pass, counts = (
        tensor_sums.finish_pass,
        {"one": 0, "three": 0, "rejected by one": 0, "rejected by three": 0},
    )

    def finish_counted(*arguments: Any) -> Any:
        result, method = finish_pass(*arguments), "one" if arguments[-1] == 1 else "three"
        counts[method] += result.pair_count
        counts[f"rejected by {method}"] += result.rejected_pair_count
        return result

    with patch.object(tensor_sums, "finish_pass", finish_counted):
        yield counts


def compute_reference_silhouette(X: Any, labels: Any, row: int, metric: str | None = None) -> float:
    """Return one row's value in float64, by array calls alone. The labels count from 0."""
    import cupy

    codes, point = labels.get(), X[row].astype(np.float64)

    def compute_distances(rows: Any) -> Any:
        if metric == "cosine":
            return 1 - rows @ point / cupy.sqrt((rows * rows).sum(axis=1) * (point @ point))
        return cupy.sqrt(((rows - point) ** 2).sum(axis=1))

    blocks = (
        X[start : start + (1 << 18)].astype(np.float64) for start in range(0, len(X), 1 << 18)
    )
    distances = cupy.concatenate(list(map(compute_distances, blocks))).get()
    sums, sizes, assigned = np.bincount(codes, distances), np.bincount(codes), codes[row]
    if sizes[assigned] == 1:
        return 0.0
    others = (sizes > 0) & (np.arange(len(sizes)) != assigned)
    a, b = sums[assigned] / (sizes[assigned] - 1), (sums[others] / sizes[others]).min()
    return float((b - a) / max(a, b))


def _check_rows(X: Any, labels: Any, metric: str | None) -> dict[str, Any]:
    """The self-tests are small, and some faults show only at full size."""
    samples = cv.silhouette_samples(X, labels, metric=metric, backend="cupy")
    rows = np.linspace(0, len(X) - 1, _CHECKED_ROWS).astype(int).tolist()
    errors = [
        abs(float(samples[row]) - compute_reference_silhouette(X, labels, row, metric))
        for row in rows
    ]
    error = float(np.max(errors))
    return {"largest_row_error": error, "passed": error <= _ROW_TOLERANCE}


def _time_peer(peer: Peer, X: Any, labels: Any, score: float, budget: float) -> dict[str, Any]:
    try:
        peer(X[:_WARM_UP_ROWS], labels[:_WARM_UP_ROWS])
        seconds, result = measure_best_time(partial(peer, X, labels), budget)
    except (MemoryError, RuntimeError) as error:
        return {"error": str(error)[:200]}
    return {"seconds": seconds, "score": result, "agrees": abs(result - score) <= _PEER_TOLERANCE}


def measure_case(
    case: Case, peer_functions: dict[str, Peer], budget: float
) -> Iterator[dict[str, Any]]:
    """Yield a case's figures as they come. A score is a host float, so a call waits for it."""
    X, labels = case.data()
    options = {"metric": case.metric} if case.metric else {}
    call = partial(case.function, X, labels, backend="cupy", **options)  # "auto" could time the CPU
    first, _ = measure_best_time(call, budget=0)
    seconds, score = measure_best_time(call, budget)
    result = {"score": score, "seconds": seconds, "first_call_seconds": first}
    if case.target_seconds:
        result["h100_target_seconds"] = case.target_seconds
        result["meets_h100_target"] = seconds <= case.target_seconds
    yield result | {"passed": math.isfinite(score)}

    with record_kernel_times() as kernels, count_product_pairs() as pairs:
        start_time = time.perf_counter()
        call()
        wall_seconds = time.perf_counter() - start_time
    in_kernels = sum(total["seconds"] for total in kernels.values())
    yield {"profile": {"wall_seconds": wall_seconds, "kernel_seconds": in_kernels, **kernels}}
    if pairs["one"]:
        yield {"pairs": pairs, "one_product_fraction": 1 - pairs["rejected by one"] / pairs["one"]}
    if case.function is cv.silhouette_score:
        yield _check_rows(X, labels, case.metric)
    if case.check:
        yield case.check(X)

    peer_seconds = []
    for name in filter(peer_functions.__contains__, case.peer_names):
        yield {name: (timing := _time_peer(peer_functions[name], X, labels, score, budget))}
        peer_seconds += [timing["seconds"]] if "seconds" in timing else []
    if peer_seconds:
        speedup = min(peer_seconds) / seconds
        yield {"speedup_over_fastest_peer": speedup}
        if case.target_speedup:
            met = result["meets_h100_target"] and speedup >= case.target_speedup
            yield {"h100_target_speedup": case.target_speedup, "meets_h100_target": met}
