"""The short text that an index's result displays in a notebook or a terminal."""

import numpy as np

from gpu_clustval._indices.base import IndexResult

MAX_LISTED_CLUSTERS = 10
MAX_CELL_LENGTH = 24


def format_summary(result: IndexResult) -> str:
    """Return the scalar fields, a table of the per-cluster fields, and the other fields' shapes."""
    n_clusters, scalars, columns, shapes = len(result.clusters), [], [], []
    for name, value in vars(result).items():
        if not getattr(value, "shape", ()):
            scalars.append(f"{name}={_format_value(value)}")
        elif isinstance(value, np.ndarray) and value.shape == (n_clusters,):
            cells = [name, *map(_format_value, value[:MAX_LISTED_CLUSTERS].tolist())]
            columns.append([cell.rjust(max(map(len, cells))) for cell in cells])
        else:
            shapes.append(f"{name} {value.shape}")
    lines = [f"{type(result).__name__}({', '.join(scalars)})"]
    lines += map("  ".join, zip(*columns, strict=True))
    if n_clusters > MAX_LISTED_CLUSTERS:
        lines.append(f"({MAX_LISTED_CLUSTERS} of {n_clusters:,} clusters shown)")
    return "\n".join([*lines, f"Other fields: {', '.join(shapes)}"] if shapes else lines)


def _format_value(value: object) -> str:
    """`repr` escapes the control characters of a label."""
    text = f"{value:.6g}" if isinstance(value, float) and not value.is_integer() else repr(value)
    return text if len(text) <= MAX_CELL_LENGTH else text[: MAX_CELL_LENGTH - 3] + "..."
