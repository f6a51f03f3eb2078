"""AnnData files, as .h5ad or Zarr. Only the arrays that are requested are read."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpu_clustval._errors import import_extra
from gpu_clustval._files.source import Kind, ReadResult, Source, report_corruption
from gpu_clustval._inputs.containers import anndata_matrices
from gpu_clustval._inputs.containers.disk_arrays import check_stored_rows
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.libraries import is_instance_of

_CELL_NAMES = "obs_names"


class AnnDataSource(Source):
    """The matrices of .X, .obsm and .layers, and the columns of .obs."""

    is_table = False
    row_names = _CELL_NAMES

    def __init__(self, matrices: Mapping[str, Any], obs: Mapping[str, Any], var_names: Any) -> None:
        """The values of `matrices` and `obs` are HDF5 or Zarr nodes, or arrays in memory."""
        self._var_names = var_names
        self._gene_matrices = set()  # .X and the layers, whose columns are `var_names`
        self._elements = dict(obs)
        self.kinds = dict.fromkeys(obs, Kind.OTHER)
        for path, matrix in matrices.items():
            name = path.rpartition("/")[2]
            if name in self.kinds and path != name:  # a layer "counts" beside a column "counts"
                name = path
            self._elements[name], self.kinds[name] = matrix, Kind.VECTOR
            if not path.startswith("obsm/"):
                self._gene_matrices.add(name)

    def choose_default_vectors(self) -> str:
        matrices = [name for name, kind in self.kinds.items() if kind is Kind.VECTOR]
        variables = self._var_names
        n_variables = (variables if hasattr(variables, "shape") else variables["values"]).shape[0]
        return anndata_matrices.choose_representation(n_variables, matrices)

    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str]
    ) -> ReadResult:
        for name in (*features, *labels, *ids):
            _check_element(self._elements[name])
        with report_corruption("AnnData"):
            matrix = _open_matrix(self._elements[features[0]]) if features else None
            columns = {name: np.asarray(_read_element(self._elements[name])) for name in ids}
            columns |= {name: _read_element(self._elements[name]) for name in labels}
        if anndata_matrices.is_backed_sparse(matrix):
            matrix = anndata_matrices.from_backed_sparse(matrix, self.max_bytes)
        rows = None if matrix is None else convert_to_rows(matrix)
        if rows and features[0] in self._gene_matrices:
            with report_corruption("AnnData"):
                rows.feature_names = tuple(map(str, _read_element(self._var_names)))
        return rows, columns


def import_hdf5_extra(module: str, extra: str, purpose: str) -> Any:
    """Import h5py, or a module that depends on it, as `import_extra` does."""
    try:
        return import_extra(module, extra, purpose)
    except ImportError as error:
        if sys.version_info < (3, 15):
            raise
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}, which the {extra!r} extra omits on "
            "Python 3.15 and later because h5py has no wheel for it. Use Python 3.14, build h5py "
            "from source, or export the data as Parquet or .npy."
        ) from error


def is_anndata_group(root: Any) -> bool:
    return root.attrs.get("encoding-type") == "anndata"


def open_h5ad(path: Path) -> Source:
    """Open a .h5ad file, which stays open while its rows are in use."""
    anndata, h5py = _import_anndata(), import_hdf5_extra("h5py", "anndata", "Reading .h5ad")
    with report_corruption("AnnData"):
        if is_anndata_group(root := h5py.File(path, "r")):
            return open_anndata(root)
        root.close()
        # Before anndata 0.8, a column could not be read without the rest of the file.
        adata = anndata.read_h5ad(path, backed="r")
        obs = {_CELL_NAMES: adata.obs_names, **{name: adata.obs[name].values for name in adata.obs}}
        groups = {"obsm": adata.obsm, "layers": adata.layers}
        return AnnDataSource({"X": adata.X, **_flatten_groups(groups)}, obs, adata.var_names)


def open_anndata(root: Any) -> Source:
    """Open the root group of an AnnData, in HDF5 or Zarr."""
    _import_anndata()
    obs, var = root["obs"], root["var"]
    columns = {name: obs[name] for name in map(str, obs.attrs["column-order"])}
    matrices = {"X": root["X"]} if "X" in root else {}
    matrices |= _flatten_groups({name: root[name] for name in ("obsm", "layers") if name in root})
    var_names = var[var.attrs["_index"]]
    return AnnDataSource(matrices, {_CELL_NAMES: obs[obs.attrs["_index"]], **columns}, var_names)


def _import_anndata(module: str = "anndata") -> Any:
    return import_hdf5_extra(module, "anndata", "Reading AnnData")


def _flatten_groups(groups: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{name}/{key}": group[key] for name, group in groups.items() for key in sorted(group)}


def _is_on_disk(element: Any) -> bool:
    in_hdf5 = is_instance_of(element, "h5py", "Dataset", "Group")
    return in_hdf5 or is_instance_of(element, "zarr", "Array", "Group")


def _check_element(element: Any) -> None:
    """Reject missing chunks in an array, or in the arrays of a sparse matrix or a categorical."""
    if _is_on_disk(element) and not hasattr(element, "shape"):
        # A nullable column's mask is usually all False, which Zarr does not store.
        for name in {"data", "indices", "indptr", "codes", "values"}.intersection(element):
            check_stored_rows(element[name])
    else:
        check_stored_rows(element)


def _read_element(element: Any) -> Any:
    return _import_anndata("anndata.io").read_elem(element) if _is_on_disk(element) else element


def _open_matrix(element: Any) -> Any:
    """Return a lazy view of a matrix if its encoding has one, and else read it."""
    encoding = element.attrs.get("encoding-type") if _is_on_disk(element) else None
    if encoding in ("csr_matrix", "csc_matrix"):
        return _import_anndata("anndata.io").sparse_dataset(element)
    return element if encoding == "array" else _read_element(element)
