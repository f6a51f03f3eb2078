"""The fastest plain recipe for the silhouette: one fused float16 kernel, with no accuracy guard."""

from typing import Any

import torch
import triton
import triton.language as tl

_CONFIGURATIONS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps, num_stages=stages)
    for rows, columns, warps, stages in ((128, 128, 4, 3), (128, 256, 8, 3), (256, 128, 8, 4))
]
_STEP_FEATURES = 64


@triton.autotune(_CONFIGURATIONS, key=["FEATURES"])
@triton.jit
def _sum_distances(
    rows, norms, offsets, sums, row_count, FEATURES: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    cluster, features = tl.program_id(1), tl.arange(0, STEP)
    queries = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    valid_queries, stop = tl.minimum(queries, row_count - 1), tl.load(offsets + cluster + 1)
    query_norms, totals = tl.load(norms + valid_queries), tl.zeros((ROWS,), tl.float32)
    for start in range(tl.load(offsets + cluster), stop, COLUMNS):
        targets = start + tl.arange(0, COLUMNS)
        valid_targets = tl.minimum(targets, row_count - 1)
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, FEATURES, STEP):
            a = tl.load(rows + valid_queries[:, None] * FEATURES + first + features[None, :])
            b = tl.load(rows + valid_targets[None, :] * FEATURES + first + features[:, None])
            products = tl.dot(a, b, products)
        squares = query_norms[:, None] + tl.load(norms + valid_targets)[None, :] - 2 * products
        distances = tl.sqrt(tl.maximum(squares, 0))
        totals += tl.sum(tl.where(targets[None, :] < stop, distances, 0), axis=1)
    tl.store(sums + cluster * row_count + queries, totals, mask=queries < row_count)


def compute_triton_silhouette(X: Any, labels: Any) -> float:
    """Return the mean silhouette. `X` has fewer than 2^31 values, in whole steps of features."""
    if X.shape[1] % _STEP_FEATURES:
        raise RuntimeError(f"The Triton peer needs a multiple of {_STEP_FEATURES} features.")
    _, codes, sizes = torch.unique(
        torch.from_dlpack(labels), return_inverse=True, return_counts=True
    )
    codes, order = codes.sort()
    rows = torch.from_dlpack(X).half()[order]
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32) ** 2
    offsets = torch.cat([sizes[:1] * 0, sizes.cumsum(0)]).int()
    sums = torch.empty((len(sizes), len(rows)), device=rows.device)
    _sum_distances[lambda settings: (triton.cdiv(len(rows), settings["ROWS"]), len(sizes))](
        rows, norms, offsets, sums, len(rows), rows.shape[1], _STEP_FEATURES
    )
    a = sums.gather(0, codes[None])[0] / (sizes[codes] - 1)
    b = (sums / sizes[:, None]).scatter(0, codes[None], torch.inf).amin(0)
    return float(((b - a) / torch.maximum(a, b)).nan_to_num().double().mean())
