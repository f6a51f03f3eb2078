"""Correctness beyond 32-bit indices, and the size of a report's page on large inputs."""

import numpy as np

import gpu_clustval as cv
from bench.data import make_blobs
from bench.harness import Targets, measure_best_time


def measure_overflow(targets: Targets) -> None:
    # Repeating rows equals weighting them, so a small input gives the expected scores.
    (X, labels), n_copies = make_blobs(1000, 1024, 10, spread=3), 2100
    X, weights = X.astype(np.int8), np.full(1000, n_copies)
    result = cv.evaluate(np.tile(X, (n_copies, 1)), np.tile(labels, n_copies), metric="sqeuclidean")
    expected = cv.evaluate(X, labels, metric="sqeuclidean", sample_weight=weights).scores
    error = max(abs(result.scores[name] / expected[name] - 1) for name in expected)
    targets.record("relative error with more than 2^31 values", error, "", maximum=1e-6)

    X, labels = make_blobs(150_000, 8, 15_000)
    samples, errors = cv.silhouette_samples(X, labels), []
    for row in range(0, len(X), 7919):
        means = np.bincount(labels, np.linalg.norm(X.astype(float) - X[row], axis=1)) / 10
        a, b = means[labels[row]] * 10 / 9, np.delete(means, labels[row]).min()
        errors.append(abs(samples[row] - (b - a) / max(a, b)))
    targets.record("error with n * k above 2^31, k = 15,000", max(errors), "", maximum=2e-5)

    indices = np.arange(10_000_000)
    error = abs(cv.adjusted_rand_score(indices % 2, indices % 4) - 0.5)
    targets.record("error of ARI at 10M rows, against its limit", error, "", maximum=1e-6)


def measure_page_size(targets: Targets) -> None:
    for n, k in ((10_000_000, 20), (100_000, 1000), (150_000, 50_000)):
        report = cv.evaluate(*make_blobs(n, 8, k), metric="sqeuclidean")
        seconds, page = measure_best_time(report.to_html, budget=0)
        name, detail = f"page of {n:,} rows in {k:,} clusters", f"written in {seconds:.2g} s"
        targets.record(name, len(page.encode()) / 1e6, " MB", maximum=2, detail=detail)


BENCHMARKS = {"overflow": measure_overflow, "page size": measure_page_size}
