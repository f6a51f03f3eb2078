"""The overhead of containers and files, over converting them with their own libraries first."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import gpu_clustval as cv
from bench.data import load_embeddings, make_blobs
from bench.harness import Targets, measure_best_times
from bench.speed.matrix_inputs import make_input
from gpu_clustval._files import load_files

BINARY = ("pandas", "Polars", "Arrow", "torch", "memmap", "Parquet", "wide Parquet")


def record_worst_interface(
    targets: Targets, name: str, interfaces: tuple[str, ...], X: np.ndarray, labels: np.ndarray
) -> None:
    for score in (cv.silhouette_score, cv.davies_bouldin_score):
        ratios = {}
        for interface in interfaces:
            with tempfile.TemporaryDirectory() as directory:
                source = make_input(interface, X, labels, Path(directory))
                (seconds, result), (baseline_seconds, expected) = measure_best_times(
                    partial(score, source.X, source.labels, **source.options),
                    lambda score=score, source=source: score(*source.load()),
                    budget=2,
                )
            assert abs(result - expected) <= 1e-5 * abs(expected), (interface, result, expected)
            ratios[interface] = seconds / baseline_seconds
        detail = ", ".join(f"{interface} {ratio:.2f}" for interface, ratio in ratios.items())
        title = f"`{score.__name__}` of the slowest {name}, over converting it first"
        targets.record(title, max(ratios.values()), "x", maximum=1.5, detail=detail)


def measure_containers(targets: Targets) -> None:
    X, labels = load_embeddings()["X"], load_embeddings()["k100"]
    record_worst_interface(targets, "container or binary file", BINARY, X, labels)


def measure_streams(targets: Targets) -> None:
    interfaces = "Arrow stream", "DuckDB", "h5ad"
    record_worst_interface(targets, "stream or .h5ad", interfaces, *make_blobs(200_000, 50, 200))


def measure_csv(targets: Targets) -> None:
    for n, d in ((20_000, 384), (1_000_000, 4)):
        X, labels = make_blobs(n, d, 10)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "x.csv")
            pd.DataFrame(X).add_prefix("x").assign(cluster=labels).to_csv(path, index=False)
            targets.record_overhead(
                f"reading a CSV of {n:,} x {d} over `pandas.read_csv`",
                partial(load_files, path, labels_columns=["cluster"]),
                lambda path=path: pd.read_csv(path).iloc[:, :-1].to_numpy(),
                maximum=1.2,
            )


BENCHMARKS = {"containers": measure_containers, "streams": measure_streams, "csv": measure_csv}
