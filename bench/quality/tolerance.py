"""The true error of `silhouette(tolerance=)` on hard inputs, as a multiple of the tolerance."""

from functools import partial

import numpy as np

import gpu_clustval as cv
from bench.data import HARD_CASES, compute_rms, make_hard_case
from bench.harness import Targets

N_SEEDS = 5


def measure_error(n_rows: int, n_features: int, tolerance: float, targets: Targets) -> None:
    for case in HARD_CASES:
        X, labels, weights = make_hard_case(case, n_rows, n_features)
        score, is_scored = partial(cv.silhouette, X, labels, sample_weight=weights), labels >= 0
        exact = score()
        results = [score(tolerance=tolerance, random_state=seed) for seed in range(N_SEEDS)]
        row_error = max(
            compute_rms((result.samples - exact.samples)[is_scored], row_weights)
            for result in results
            for row_weights in (None, None if weights is None else weights[is_scored])
        )
        cluster_error = max(np.abs(r.cluster_scores - exact.cluster_scores).max() for r in results)
        n_exact = sum(not result.n_checked for result in results)
        targets.record(
            f"{case}, {n_rows:,} x {n_features}, maximum error over a tolerance of {tolerance:g}",
            max(row_error, cluster_error) / tolerance,
            "x",
            maximum=1,
            detail=f"rows {row_error:.2g}, clusters {cluster_error:.2g}; {n_exact} runs exact",
        )


BENCHMARKS = {
    "2 features": partial(measure_error, 60_000, 2, 1e-3),
    "32 features": partial(measure_error, 40_000, 32, 2e-3),
    "3072 features": partial(measure_error, 8_000, 3072, 2e-3),
}
