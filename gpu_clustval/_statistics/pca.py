"""Principal axes. Products run on the rows' device, and eigendecompositions on the host."""

import numpy as np

from gpu_clustval._backends.arrays import move_to_same_device, to_host
from gpu_clustval._backends.base import Array

_POWER_ITERATIONS, _OVERSAMPLING = 2, 2


def compute_principal_axes(
    rows: Array, n_components: int, rng: np.random.Generator | None = None
) -> Array:
    """Return the (..., d, n_components) leading axes of centered (..., n, d) rows, in their dtype.

    With `rng`, they are found by randomized subspace iteration (Halko, Martinsson and Tropp, 2011).
    """
    rank = n_components + _OVERSAMPLING
    if rng is None or rows.shape[-1] <= rank:
        axes = decompose_scatter(_compute_scatter(rows), n_components)[1]
        return move_to_same_device(axes.astype(rows.dtype, order="C"), rows)
    sketch = rng.normal(size=(rows.shape[-2], rank)).T.astype(rows.dtype, order="C")
    basis = (move_to_same_device(sketch, rows) @ rows).swapaxes(-1, -2)
    for _ in range(_POWER_ITERATIONS):
        basis = ((rows @ basis).swapaxes(-1, -2) @ rows).swapaxes(-1, -2).astype(np.float64)
        # Orthonormalizing also rotates the basis towards the axes, in order of their variance.
        squares, vectors = decompose_scatter(_compute_scatter(basis), rank)
        norms = np.sqrt(np.maximum(squares, 1e-15 * squares[..., :1] + 1e-300))
        basis = (basis @ move_to_same_device(vectors / norms[..., None, :], basis)).astype(
            rows.dtype
        )
    return basis[..., :n_components]


def _compute_scatter(rows: Array) -> Array:
    rows = rows.astype(np.float64, copy=False)
    return rows.swapaxes(-1, -2) @ rows


def decompose_scatter(scatter: Array, n_components: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading eigenvalues and eigenvectors of (..., d, d) matrices, on the host.

    An `n_components` under 1 is a fraction of a single matrix's trace.
    """
    values, vectors = (array[..., ::-1] for array in np.linalg.eigh(to_host(scatter)))
    if n_components < 1:
        explained = values.cumsum()
        n_components = 1 + (explained < n_components * explained[-1]).sum()
    return values[..., : int(n_components)], vectors[..., : int(n_components)]
