"""Time and peak memory on large inputs. It needs 20 GB of memory, and as much in TMPDIR.

BENCH_FILE_ROWS sets the row count of the "file" benchmark, and its time target in proportion.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpu_clustval as cv
from bench.data import make_blobs, make_labeled_embeddings, make_tf_idf
from bench.harness import Targets, measure_best_time, track_peak_memory

_FILE_ROWS, _FILE_SECONDS, _BLOCK_ROWS = 10_000_000, 240, 250_000


def _measure_call(make_arguments: Callable, function: Callable) -> tuple[float, float, Any]:
    arguments = make_arguments()
    with track_peak_memory() as peak:
        seconds, result = measure_best_time(partial(function, *arguments), budget=0)
    return seconds, peak.extra / 1e6, result


def measure_in_subprocess(make_arguments: Callable, function: Callable) -> tuple[float, float, Any]:
    """Return the seconds, extra megabytes and result of `function(*make_arguments())`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_call, make_arguments, function).result()


def compute_scores(X: Any, labels: Any, **options: Any) -> dict[str, float]:
    return cv.evaluate(X, labels, **options).scores


def measure_million_rows(targets: Targets) -> None:
    make_arguments, name = partial(make_blobs, 1_000_000, 128, 100), "silhouette, 1M x 128, k = 100"
    seconds, megabytes, _ = measure_in_subprocess(make_arguments, cv.silhouette_score)
    targets.record(name, seconds, " s", maximum=30)
    targets.record(f"{name}: peak memory", megabytes, " MB", maximum=812)


def measure_many_clusters(targets: Targets) -> None:
    for score in (cv.silhouette_score, cv.davies_bouldin_score):
        megabytes = measure_in_subprocess(partial(make_blobs, 100_000, 64, 20_000), score)[1]
        name = f"`{score.__name__}`, 100,000 x 64, k = 20,000: peak memory"
        targets.record(name, megabytes, " MB", maximum=500)


def measure_sparse(targets: Targets) -> None:
    for metric in ("cosine", "euclidean"):
        seconds, megabytes, _ = measure_in_subprocess(
            partial(make_tf_idf, 100_000, 100_000, 50), partial(compute_scores, metric=metric)
        )
        name = f"`evaluate`, {metric}, TF-IDF of 100,000 x 100,000 (80 GB if dense): peak memory"
        targets.record(name, megabytes, " MB", maximum=2000, detail=f"{seconds:.3g} s")


def _load_arrays(directory: str, mmap_mode: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.load(Path(directory, "x.npy"), mmap_mode), np.load(Path(directory, "y.npy"))


def measure_memmap(targets: Targets) -> None:
    scores = {
        "Davies-Bouldin": cv.davies_bouldin_score,
        "cosine silhouette": partial(cv.silhouette_score, metric="cosine"),
        "Euclidean silhouette": cv.silhouette_score,
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, array in zip("xy", make_blobs(2_600_000, 768, 2000), strict=True):
            np.save(Path(directory, name), array)
        del array
        read_arrays, map_arrays = (partial(_load_arrays, directory, mode) for mode in (None, "r"))
        for name, score in scores.items():
            baseline_seconds, _, expected = measure_in_subprocess(read_arrays, score)
            map_arrays()[0].max()  # fills the page cache
            limited_score = partial(score, memory_limit="1GB")
            seconds, megabytes, result = measure_in_subprocess(map_arrays, limited_score)
            assert abs(result - expected) < 1e-6, (result, expected)
            title = f'{name} of an 8 GB file, `memory_limit="1GB"`'
            ratio = seconds / baseline_seconds
            targets.record(f"{title}, over the same in memory", ratio, "x", maximum=1.5)
            targets.record(f"{title}: peak memory", megabytes, " MB", maximum=1250)


def measure_file(targets: Targets) -> None:
    n_rows, labels = int(os.getenv("BENCH_FILE_ROWS", _FILE_ROWS)), []
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "rows.npy")).open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (n_rows, 384)}
            np.lib.format.write_array_header_1_0(file, header)
            for start in range(0, n_rows, _BLOCK_ROWS):
                count = min(_BLOCK_ROWS, n_rows - start)
                rows, block_labels = make_labeled_embeddings(count, seed=start)
                rows.tofile(file)
                labels.append(block_labels)
        seconds, megabytes, _ = _measure_call(
            lambda: (path, np.concatenate(labels)),
            partial(cv.evaluate, tolerance=1e-3, random_state=0, memory_limit="2GB"),
        )
    name = f'`evaluate(tolerance=1e-3, memory_limit="2GB")`, a file of {n_rows:,} x 384'
    targets.record(name, seconds, " s", maximum=_FILE_SECONDS * n_rows / _FILE_ROWS)
    targets.record(f"{name}: peak memory", megabytes, " MB", maximum=2000)


BENCHMARKS = {
    "million rows": measure_million_rows,
    "many clusters": measure_many_clusters,
    "sparse": measure_sparse,
    "memmap": measure_memmap,
    "file": measure_file,
}
