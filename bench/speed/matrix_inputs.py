"""The inputs of `bench.speed matrix`: interfaces, and shapes that nothing was tuned on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import dask.array
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from bench.data import make_blobs, make_tf_idf

CONTAINERS = ("NumPy", "pandas", "Arrow", "torch", "float16", "memmap", "Parquet", "sparse", "Dask")
# These also hold the labels, which are passed by column name.
TABLES = ("named columns", "AnnData", "h5ad", "Arrow stream", "DuckDB")
SHAPES = (
    "d = 1",
    "d = 3",
    "d = 50",
    "d = 2048",
    "d = 3072",
    "k = 2",
    "k = 2 in float64",
    "k = n/5",
    "power-law sizes",
    "60% noise",
    "heavy duplicates",
    "common offset",
    "string labels",
    "weights",
)


@dataclass(frozen=True)
class Input:
    """Our arguments, and `load`, which converts them to an array and labels for the peer."""

    X: Any
    labels: Any
    load: Callable[[], tuple[Any, Any]]
    options: dict[str, Any] = field(default_factory=dict)


def make_data(name: str, n: int) -> tuple[Any, np.ndarray, dict[str, Any]]:
    rng, d, k = np.random.default_rng(1), 48, 12
    if name.startswith("d = "):
        d = int(name[4:])
    if name.startswith("k = "):
        k = n // 5 if name == "k = n/5" else 2
    elif name == "power-law sizes":
        k = max(k, n // 100)
    X, labels = make_blobs(n, d, k, spread=8 / math.sqrt(d), seed=1)
    options: dict[str, Any] = {}
    if name == "power-law sizes":
        labels = (k ** rng.random(n)).astype(int) - 1
        X = (rng.normal(size=(k, d))[labels] + rng.normal(size=(n, d))).astype(np.float32)
    elif name.endswith("float64"):
        X = X.astype(np.float64)
    elif name == "60% noise":
        labels[rng.random(n) < 0.6] = -1
    elif name == "heavy duplicates":
        source_indices = rng.integers(5 * k, size=n)
        X, labels = X[source_indices], labels[source_indices]
    elif name == "common offset":
        X += 1000
    elif name == "string labels":
        labels = np.array([f"topic {label}" for label in range(k)], object)[labels]
    elif name == "weights":
        options["sample_weight"] = rng.integers(1, 4, n)
    elif name == "sparse":
        X, labels = make_tf_idf(n, 2000, k)
    return X, labels, options


def _to_list_array(X: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])


def _to_matrix(table: pa.Table) -> np.ndarray:
    return table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def make_container(interface: str, X: Any, directory: Path) -> tuple[Any, Callable[[], Any]]:
    """Return the container, and a function that converts it to an array with its own library."""
    if interface in ("pandas", "Polars"):
        frame = (pd if interface == "pandas" else pl).DataFrame(X)
        return frame, frame.to_numpy
    if interface == "wide Parquet":
        pq.write_table(pl.DataFrame(X).to_arrow(), path := directory / "wide.parquet")
        return path, lambda: pq.read_table(path).to_pandas().to_numpy()
    if interface == "Arrow":
        table = pa.table({"vector": _to_list_array(X)})
        return table, partial(_to_matrix, table)
    if interface == "Parquet":
        pq.write_table(pa.table({"vector": _to_list_array(X)}), path := directory / "x.parquet")
        return path, lambda: _to_matrix(pq.read_table(path))
    if interface == "memmap":
        np.save(path := directory / f"{len(X)}.npy", X)
        return np.load(path, mmap_mode="r"), partial(np.load, path, mmap_mode="r")
    if interface == "Dask":
        lazy = dask.array.from_array(X, (len(X) // 4, -1), name=False)
        return lazy, lazy.compute
    if interface == "float16":
        half_precision = X.astype(np.float16)
        return half_precision, lambda: half_precision.astype(np.float32)
    return (torch.from_numpy(X) if interface == "torch" else X), lambda: X


class _Stream:
    """Implements only the Arrow stream protocol, with a new reader for each call."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._table.to_reader(16_384).__arrow_c_stream__(requested_schema)


def _read_stream(stream: Any) -> tuple[np.ndarray, np.ndarray]:
    table = pa.table(stream)
    return _to_matrix(table), table["kind"].to_numpy()


def _read_anndata(adata: anndata.AnnData) -> tuple[np.ndarray, Any]:
    return adata.obsm["X_pca"], adata.obs["kind"].to_numpy()


def make_input(
    interface: str, X: Any, labels: np.ndarray, directory: Path, uses_labels: bool = True
) -> Input:
    if interface not in TABLES:
        container, to_array = make_container(interface, X, directory)
        return Input(container, labels, lambda: (to_array(), labels))
    if interface == "named columns":
        frame = pd.DataFrame(X).add_prefix("x")
        names = list(frame)
        frame = frame.assign(kind=labels) if uses_labels else frame
        return Input(frame, "kind", lambda: (frame[names].to_numpy(), labels))
    if interface in ("AnnData", "h5ad"):
        adata = anndata.AnnData(obs={"kind": pd.Categorical(labels)}, obsm={"X_pca": X})
        options = {"use_rep": "X_pca"}
        if interface == "AnnData":
            return Input(adata, "kind", partial(_read_anndata, adata), options)
        for axis in (adata.obs, adata.var):  # anndata 0.12 cannot write the strings of pandas 3
            axis.index = axis.index.astype(object)
        adata.write_h5ad(path := directory / f"{len(X)}.h5ad")
        return Input(path, "kind", lambda: _read_anndata(anndata.read_h5ad(path)), options)
    table = pa.table({"vector": _to_list_array(X), "kind": labels})
    stream: Any = _Stream(table)
    if interface == "DuckDB":
        database = duckdb.connect()
        database.from_arrow(table).create("vectors")
        stream = database.table("vectors")
    return Input(stream, "kind", partial(_read_stream, stream), {"use_rep": "vector"})
