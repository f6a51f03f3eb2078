"""Parsing `candidates=` into labelings by name."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from gpu_clustval._inputs.labels.factorization import get_shape


def parse_candidates(candidates: Any) -> dict[Hashable, Any]:
    """Return each labeling by its name. A labeling may itself be a column name."""
    items = _list_items([candidates] if isinstance(candidates, str) else candidates)
    if not items:
        raise TypeError(
            "candidates must map names to labels, as in {'kmeans': a, 'hdbscan': b}, or be a "
            "table or matrix with one labeling per column, a list of labelings, or a list of "
            "column names."
        )
    name, count = Counter(name for name, _ in items).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} candidates are named {name!r}. Candidate names must be unique.")
    return dict(items)


def _list_items(candidates: Any) -> list[tuple[Hashable, Any]]:
    """Return (name, labeling) pairs, or none if the type of `candidates` is unsupported."""
    if isinstance(candidates, Mapping):
        return list(candidates.items())
    if hasattr(candidates, "columns"):  # in Arrow, `columns` holds the values
        names = candidates.column_names if hasattr(candidates, "num_rows") else candidates.columns
        return [(name, candidates[name]) for name in names]
    if getattr(candidates, "ndim", None) == 2:
        n_rows, n_columns = candidates.shape
        # Candidates never outnumber the rows, so a wide matrix holds one labeling per row.
        matrix = candidates.T if n_columns > n_rows else candidates
        return [(column, matrix[:, column]) for column in range(matrix.shape[1])]
    if not isinstance(candidates, list | tuple) and not hasattr(candidates, "inferred_type"):
        return []  # among 1-D arrays, only a pandas Index is accepted, as column names
    if all(isinstance(name, str) for name in candidates):
        return [(name, name) for name in candidates]
    return list(enumerate(candidates)) if all(map(get_shape, candidates)) else []
