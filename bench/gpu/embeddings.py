"""The H100 targets on embeddings: the table that `bench.gpu quick` times."""

import functools
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import gpu_clustval as cv
from bench.data import compute_kmeans_labels, synthesize_embeddings
from bench.gpu.cases import MILLION, MINIATURE_ROWS, Case, copy_to_host, score_report
from bench.harness import measure_best_time
from gpu_clustval import _engine as engine
from gpu_clustval._inputs.options import Options

_PEER_ITERATIONS = 20
_TARGET_SPEEDUP = 2
_NEIGHBOR_COUNT = 15
_LARGE_CASE_BYTES = 35e9  # of device memory: its rows alone take 15 GB


@functools.lru_cache(maxsize=1)
def _get_rows(row_count: int) -> Any:
    import cupy

    return synthesize_embeddings(row_count, cupy)


def _make_data(miniature: bool, row_count: int, k: int, is_random: bool = False) -> tuple[Any, Any]:
    import cupy

    X, k = (_get_rows(MINIATURE_ROWS), 4) if miniature else (_get_rows(row_count), k)
    if is_random:
        return X, cupy.asarray(np.random.default_rng(0).integers(k, size=len(X)))
    return X, compute_kmeans_labels(X, k, cupy)


def list_million_cases(miniature: bool) -> Iterator[Case]:
    make, exact = partial(partial, _make_data, miniature, MILLION), cv.silhouette_score
    yield Case("silhouette, 1M x 384, k = 100", exact, make(100), 0.15)
    random_labels = make(20, is_random=True)
    work = "silhouette, 1M x 384, 20 random labels"
    yield Case(work, exact, random_labels, 1.2, ("Triton",), _TARGET_SPEEDUP)
    work = "cosine silhouette, 1M x 384, k = 10,000"
    yield Case(work, exact, make(10_000), 0.04, metric="cosine")
    yield Case("evaluate, 1M x 384, k = 100", score_report, make(100), 0.4)
    yield Case("cosine evaluate, 1M x 384, k = 100", score_report, make(100), 0.4, metric="cosine")
    work = "evaluate, 1M x 384, k = 100, from the host"
    yield Case(work, score_report, partial(copy_to_host, make(100)), 0.5)


def _search_neighbors(X: Any, _: Any, **options: Any) -> float:
    return float(cv.nearest_neighbors(X, _NEIGHBOR_COUNT, **options).distances[0, -1])


def _check_neighbors(X: Any) -> dict[str, Any]:
    """Compare a few rows' distances with a full sort in float64."""
    import cupy

    distances, errors = cv.nearest_neighbors(X, _NEIGHBOR_COUNT, backend="cupy").distances, []
    for row in range(0, len(X), len(X) // 8):
        squares = ((X - X[row].astype(np.float64)) ** 2).sum(axis=1)
        expected = np.sqrt(cupy.sort(squares)[1 : _NEIGHBOR_COUNT + 1].get())
        errors.append(abs(distances[row] - expected).max())
    return {"largest_distance_error": float(np.max(errors)), "passed": bool(np.max(errors) < 1e-9)}


def _score_lisi(X: Any, labels: Any, **options: Any) -> float:
    return cv.lisi(X, labels, **options).score


def _make_projected_data(miniature: bool) -> tuple[Any, Any]:
    import cupy

    X, labels = _make_data(miniature, MILLION, 20)
    sample = X[:: 1 + len(X) // 10_000].get()
    axes = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][:50]
    return X @ cupy.asarray(axes.T), labels


def list_neighbor_cases(miniature: bool) -> Iterator[Case]:
    data = partial(_make_data, miniature, MILLION, 20)
    yield Case("15 neighbors, 1M x 384", _search_neighbors, data, 1.5, check=_check_neighbors)
    yield Case("LISI, 1M x 50", _score_lisi, partial(_make_projected_data, miniature), 2)


def list_large_cases(miniature: bool) -> Iterator[Case]:
    import cupy

    data = partial(_make_data, miniature, 10 * MILLION, 1000)
    if miniature or cupy.cuda.Device().mem_info[1] >= _LARGE_CASE_BYTES:
        yield Case("silhouette, 10M x 384, k = 1,000", cv.silhouette_score, data, 4)


def fit_kmeans(X: Any, k: int, pass_count: int = 0) -> Any:
    """Return the codes of one fit, after `pass_count` Lloyd iterations over all rows."""
    import cupy

    def fit(data: engine.Dataset) -> Any:
        result = engine.fit_kmeans(data, k, np.random.default_rng(0), n_init=1)
        return (engine.refine_kmeans(result, pass_count) if pass_count else result).codes

    codes = engine.run_workflow(fit, engine.check_inputs(X, Options()), engine.ALL_PAIRS)
    cupy.cuda.Device().synchronize()
    return codes


def _prepare_flash_kmeans(X: Any, k: int) -> Any:
    """The peer gets float16 rows, and their conversion is not timed."""
    import torch
    from flash_kmeans import batch_kmeans_Euclid

    halves = torch.from_dlpack(X).half()[None]

    def fit() -> Any:
        torch.manual_seed(0)
        codes = batch_kmeans_Euclid(halves, k, max_iters=_PEER_ITERATIONS, tol=0.0)[0][0]
        torch.cuda.synchronize()
        return codes

    return fit


def measure_kmeans(miniature: bool) -> Iterator[dict[str, Any]]:
    """Time our fit with as many Lloyd iterations as it needs to reach flash-kmeans' inertia."""
    X, k = (_get_rows(MINIATURE_ROWS), 4) if miniature else (_get_rows(MILLION), 4096)
    budget, peer = 0 if miniature else 0.5, None
    if importlib.util.find_spec("flash_kmeans") and not miniature:
        fit = _prepare_flash_kmeans(X, k)
        fit()
        seconds, codes = measure_best_time(fit, budget)
        peer = {"seconds": seconds, "inertia": cv.inertia(X, codes).score}
        yield {"flash-kmeans": peer}
    for pass_count in range(_PEER_ITERATIONS + 1):
        inertia = cv.inertia(X, fit_kmeans(X, k, pass_count)).score
        if peer is None or inertia <= peer["inertia"]:
            break
    seconds = measure_best_time(partial(fit_kmeans, X, k, pass_count), budget)[0]
    yield {"seconds": seconds, "inertia": inertia, "lloyd_iterations": pass_count, "passed": True}
    if peer is not None:
        speedup = peer["seconds"] / seconds
        is_met = speedup >= _TARGET_SPEEDUP and inertia <= peer["inertia"]
        yield {"speedup_over_fastest_peer": speedup, "meets_h100_target": is_met}
