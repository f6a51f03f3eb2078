"""AnnData: selection of the matrix to score, and rows from backed sparse matrices."""

from collections.abc import Collection
from typing import Any

from gpu_clustval._backends.base import Array
from gpu_clustval._backends.host_memory import get_free_host_memory
from gpu_clustval._errors import JobTooLargeError, OptionError
from gpu_clustval._inputs.containers.arrays import check_shape, convert_dtype, from_sparse
from gpu_clustval._inputs.containers.disk_arrays import SlicedRows
from gpu_clustval._inputs.libraries import is_instance_of
from gpu_clustval._inputs.options import format_bytes, format_suggestion
from gpu_clustval._inputs.rows import Rows

_MAX_RAW_VARIABLES = 50  # above this, scanpy uses the principal components instead of .X


def is_anndata(value: object) -> bool:
    return is_instance_of(value, "anndata", "AnnData")


def is_backed_sparse(value: object) -> bool:
    return is_instance_of(value, "anndata.abc", "CSRDataset", "CSCDataset")


def choose_representation(n_variables: int, names: Collection[str]) -> str:
    """Return the matrix that `scanpy.pp.neighbors` would use, or raise if it would run a PCA."""
    if "X" in names and 0 < n_variables <= _MAX_RAW_VARIABLES:
        return "X"
    if "X_pca" in names:
        return "X_pca"
    problem = f"The AnnData has {n_variables:,} variables and no 'X_pca'. Run scanpy.pp.pca first"
    choices = ", ".join(map(repr, names)) or "its matrices, once it has one"
    raise OptionError(
        f"{problem}, or set use_rep to one of {choices}.",
        f"{problem}, or set --use-rep to one of {choices}.",
    )


def select_representation(adata: Any, use_rep: str | None) -> tuple[Any, tuple[str, ...] | None]:
    """Return `.X` or a layer with `var_names`, or a matrix of `.obsm` with None."""
    # Accessing the .X of a view copies it, so it is accessed only if it is selected.
    names = ["X", *adata.obsm, *filter(None, adata.layers)]
    if use_rep is None:
        use_rep = choose_representation(adata.n_vars, names)
    if use_rep not in names:
        raise ValueError(
            f"The AnnData has no use_rep={use_rep!r}: {format_suggestion(use_rep, names)}"
        )
    if use_rep in adata.obsm:
        return adata.obsm[use_rep], None
    matrix = adata.X if use_rep == "X" else adata.layers[use_rep]
    if matrix is None:
        raise ValueError(f"The AnnData has no .X. Set use_rep to one of {names[1:]}.")
    return matrix, tuple(map(str, adata.var_names.tolist()))


def from_backed_sparse(matrix: Any, max_bytes: int | None) -> Rows:
    """Return the rows as CSR in memory if they fit, and otherwise as dense blocks from the file."""
    check_shape(matrix.shape)
    n_bytes = matrix.group["data"].shape[0] * (matrix.dtype.itemsize + 4)
    if n_bytes <= (max_bytes or get_free_host_memory() // 4):
        return from_sparse(matrix.to_memory())
    if matrix.format != "csr":
        raise JobTooLargeError(
            f"X is stored as CSC, so it must be read whole, and its {format_bytes(n_bytes)} do not "
            "fit in memory. Save it as CSR, score its principal components, or allow more memory."
        )
    return convert_dtype(_BackedCsrRows(matrix))


class _BackedCsrRows(SlicedRows):
    """Reads the three CSR arrays directly: anndata 0.12 cannot slice them with SciPy 1.17."""

    def read(self, start: int, stop: int) -> Array:
        from scipy import sparse

        group = self._array.group
        offsets = group["indptr"][start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        arrays = (group["data"][entries], group["indices"][entries], offsets - offsets[0])
        block = sparse.csr_array(arrays, shape=(stop - start, self.shape[1]))
        block.check_format(full_check=True)  # a corrupt index would crash the process
        return block.toarray()
