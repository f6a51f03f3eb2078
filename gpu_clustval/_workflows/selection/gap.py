"""The gap statistic (Tibshirani, Walther and Hastie, 2001)."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpu_clustval._engine import compute_feature_ranges, compute_index, fit_projection
from gpu_clustval._indices import inertia
from gpu_clustval._rendering.table import Table
from gpu_clustval._workflows.selection.sweep import Fit, Sweep


def compute_gap_statistic(
    sweep: Sweep, fit_k: Callable[[Sweep, int], Fit], table: Table, n_references: int
) -> dict[str, np.ndarray]:
    """Return the columns gap, E[log W*] - log W for each k and inertia W in `table`, and gap_error.

    The reference sets are uniform in the rows' bounding box along their principal axes.
    """
    data = sweep.data
    data.check_unweighted("The gap statistic")
    if data.metric.is_geographic:
        raise ValueError(
            "The gap statistic samples a bounding box, which is undefined for latitudes and "
            "longitudes: under metric='haversine', use another method."
        )
    data.require_memory(
        3 * data.n_rows * data.n_features * data.dtype.itemsize, "the gap statistic"
    )
    rotation = fit_projection(data, data.n_features)
    if data.metric.is_angular:  # centering would move the rows off the unit sphere
        rotation = replace(rotation, mean=np.zeros(data.n_features))
    rotated, rng = data.with_preprocessing(rotation), data.create_rng("gap references")
    lows, highs = (bounds.astype(data.dtype) for bounds in compute_feature_ranges(rotated))
    inertias = []
    with data.track_progress("reference sets") as progress_callback:
        for number in range(n_references):
            rows = rng.random((data.n_rows, len(lows)), data.dtype) * (highs - lows) + lows
            uniform = rotated.with_rows(rows[:, 0] if data.is_one_dimensional else rows)
            reference = Sweep(uniform, sweep.clusterer, sweep.on_device, name=f"gap {number}")
            fits = (fit_k(reference, k) for k in table["k"].tolist())
            inertias.append([compute_index(fit.data, inertia.compute_result).score for fit in fits])
            progress_callback(1 / n_references)
    with np.errstate(divide="ignore"):
        logs = np.log(inertias)
        gaps = logs.mean(axis=0) - np.log(table["inertia"])
    return {"gap": gaps, "gap_error": logs.std(axis=0) * math.sqrt(1 + 1 / n_references)}
