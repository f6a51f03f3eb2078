"""Parses vectors that were saved as strings, such as "[0.1, 0.2]" or Spark's "(3,[0],[0.1])"."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MAX_SPARSE_LENGTH = 1 << 24
# Sparse vectors become dense above this density, or if they are short and the matrix is small.
_MAX_SPARSE_DENSITY, _MIN_SPARSE_LENGTH, _MAX_DENSIFIED_VALUES = 0.1, 1024, 1 << 24
_DENSE = re.compile(r"(?:array|tensor)\(\[(.*)\](?:,[^\]]*)?\)|[\[({](.*)[\])}]", re.DOTALL)
_SPARSE = re.compile(r"\((\d++), *\[([\d, ]*+)\], *\[(.*)\]\)")  # length, indices, values
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*+)\)")  # NumPy 2's repr of a number in a list
_BOOLEANS = {"true": "1", "false": "0"}


def is_vector_text(cell: object) -> bool:
    """Return whether `cell` is a string of a bracketed list that starts with a number."""
    if not isinstance(cell, str) or (elements := _split_dense(cell.strip())) is None:
        return False
    try:
        return len(_parse_numbers(elements[:1])) == 1
    except ValueError:
        return False


def parse_vectors(cells: Sequence[Any], describe_cell: Callable[[int], str]) -> Any:
    """Return strings or lists as a float64 matrix, which is canonical CSR if they are sparse.

    `describe_cell` takes the index of an invalid cell, and returns the start of the error message.
    """
    first_length, indices, values = 0, [], []
    for row, cell in enumerate(cells):
        try:
            length, row_indices, row_values = _parse_vector(cell)
            if length != (first_length := first_length if row else length):
                raise ValueError(f"of length {length}. Every vector needs length {first_length}.")
        except ValueError as error:
            raise ValueError(f"{describe_cell(row)}, {error}") from None
        indices.append(row_indices)
        values.append(row_values)
    if all(row_indices is None for row_indices in indices):
        return np.stack(values)
    columns = np.concatenate([np.arange(length) if row is None else row for row in indices])
    return assemble_vectors(np.concatenate(values), columns, list(map(len, values)), length)


def assemble_vectors(values: np.ndarray, columns: np.ndarray, counts: Any, n_features: int) -> Any:
    """Return sparse vectors with `counts` entries each, as canonical CSR or as a dense matrix."""
    from scipy import sparse

    offsets = np.concatenate([[0], np.cumsum(counts)])
    matrix = sparse.csr_array((values, columns, offsets), (len(counts), n_features))
    matrix.check_format(full_check=True)
    size = len(counts) * n_features
    is_small = n_features < _MIN_SPARSE_LENGTH and size <= _MAX_DENSIFIED_VALUES
    if is_small or matrix.nnz > _MAX_SPARSE_DENSITY * size:
        return matrix.toarray()
    matrix = matrix.copy()  # `values` may be a read-only view
    matrix.sum_duplicates()  # sorts the indices
    return matrix


def _parse_vector(cell: Any) -> tuple[int, np.ndarray | None, np.ndarray]:
    """Return the length, the indices (None if the vector is dense) and the values."""
    if isinstance(cell, list):
        return len(cell), None, _parse_numbers(cell)
    text = str(cell).strip()
    if "..." in text or "\N{HORIZONTAL ELLIPSIS}" in text:
        raise ValueError(
            'truncated with "..." when it was saved. Save it again with .tolist(), or as Parquet '
            "or .npy."
        )
    if match := _SPARSE.fullmatch(text):
        if (length := int(match[1])) > MAX_SPARSE_LENGTH:
            raise ValueError(
                f"whose length exceeds the limit of {MAX_SPARSE_LENGTH:,}. Use fewer features."
            )
        indices = list(map(int, _split_elements(match[2])))
        values = _parse_numbers(_split_elements(match[3]))
        if len(set(indices)) == len(indices) == len(values) and max(indices, default=0) < length:
            return length, np.array(indices, np.int64), values
    elif (elements := _split_dense(text)) is not None:
        return len(elements), None, _parse_numbers(elements)
    raise ValueError("not a vector. Correct or remove it.")


def _split_dense(text: str) -> list[str] | None:
    match = _DENSE.fullmatch(text)
    return _split_elements(match[1] or match[2] or "") if match else None


def _split_elements(text: str) -> list[str]:
    text = _NUMPY_SCALAR.sub(r"\1", text).strip().removeprefix("[").removesuffix("]")
    return text.split(",") if "," in text else text.split()


def _parse_numbers(elements: list[Any]) -> np.ndarray:
    try:
        return np.fromiter(map(float, elements), np.float64, len(elements))
    except (ValueError, TypeError, OverflowError):
        texts = (str(item).strip().lower().replace("\N{MINUS SIGN}", "-") for item in elements)
    try:
        return np.array([float(_BOOLEANS.get(text, text)) for text in texts])
    except ValueError:
        raise ValueError("with an element that is not a number. Correct or remove it.") from None
