"""The silhouette on one and two local Dask workers."""

from functools import partial

import dask.array
import numpy as np
from distributed import Client, LocalCluster

import gpu_clustval as cv
from bench.data import load_embeddings, make_blobs
from bench.harness import Targets, measure_best_time

_OPTIONS = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}


def time_on_workers(X: np.ndarray, labels: np.ndarray, n_workers: int) -> tuple[float, float]:
    with LocalCluster(n_workers=n_workers, **_OPTIONS) as cluster, Client(cluster) as client:
        chunks = np.array_split(X, 8)
        arrays = [
            dask.array.from_delayed(future, chunk.shape, chunk.dtype)
            for future, chunk in zip(client.scatter(chunks), chunks, strict=True)
        ]
        rows = dask.array.concatenate(arrays)
        return measure_best_time(partial(cv.silhouette_score, rows, labels), budget=20)


def measure_workers(targets: Targets) -> None:
    for name, (X, labels) in {
        "400,000 x 128 blobs": make_blobs(400_000, 128, 100),
        "embeddings, k = 10": (load_embeddings()["X"], load_embeddings()["k10"]),
    }.items():
        local_seconds, expected = measure_best_time(partial(cv.silhouette_score, X, labels), 8)
        (one, two), scores = zip(*(time_on_workers(X, labels, n) for n in (1, 2)), strict=True)
        assert all(abs(score - expected) < 1e-6 for score in scores), (scores, expected)
        targets.record_times(f"silhouette on two Dask workers, {name}; one worker", two, one, 1.6)
        targets.record(f"two workers over one process, {name}", two / local_seconds, "x", maximum=2)


BENCHMARKS = {"dask": measure_workers}
