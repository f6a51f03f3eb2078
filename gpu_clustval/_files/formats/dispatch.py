"""Selection of a file's reader by its suffix or its magic number."""

from collections.abc import Callable, Sequence
from pathlib import Path

from gpu_clustval._files.formats import arrays
from gpu_clustval._files.formats.anndata_files import open_h5ad
from gpu_clustval._files.formats.columnar import FeatherSource, ParquetSource
from gpu_clustval._files.formats.tables import TABLE_READERS
from gpu_clustval._files.source import Source
from gpu_clustval._files.text.file import COMPRESSION_MODULES, TextFile
from gpu_clustval._files.text.reader import TextSource

# A memory map keeps its file open, and shards may outnumber the limit on open files.
MAPPED_READERS: dict[str, Callable[[Path], Source]] = {
    ".npy": arrays.open_npy,
    ".safetensors": arrays.open_safetensors,
    **dict.fromkeys(arrays.VECS_TYPES, arrays.open_vecs),
    **dict.fromkeys(arrays.BIN_TYPES, arrays.open_bin),
}
BINARY_READERS: dict[str, Callable[[Path], Source]] = {
    **MAPPED_READERS,
    ".npz": arrays.open_npz,
    ".h5ad": open_h5ad,
    ".zarr": arrays.open_zarr,
    **dict.fromkeys((".pt", ".pth"), arrays.open_torch),
    **dict.fromkeys((".h5", ".hdf5"), arrays.open_hdf5),
    **dict.fromkeys((".parquet", ".pq"), ParquetSource),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), FeatherSource),
}
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat")
# Formats that have no reader, each with the way to export it.
_EXPORT_METHODS = {
    ".mtx": "scipy.sparse.save_npz(new_path, scipy.io.mmread(path).tocsr()), with samples as rows",
    ".mat": "numpy.save(new_path, scipy.io.loadmat(path)[name])",
    ".svm": "load it with sklearn.datasets.load_svmlight_file, and use scipy.sparse.save_npz",
    ".tar": "extract it, and pass the file or the directory",
    **dict.fromkeys((".xls", ".xlsb", ".xlsm", ".ods"), "save it as .xlsx or CSV"),
    **dict.fromkeys((".rds", ".rdata"), "write it from R with write.csv or arrow::write_parquet"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "load it, and save it as .npy or Parquet"),
}
_SIGNATURES = {
    b"\x93NUMPY": ".npy",
    b"PAR1\x15": ".parquet",
    b"ARROW1\0": ".arrow",
    b"\x89HDF": ".h5",
}


def open_file(
    path: Path, requested: Sequence[str], expected_rows: int | None, encoding: str | None
) -> Source:
    """Open one file, as text if it is of no other format. See `TextSource` for the parameters."""
    suffix = detect_suffix(path)
    if suffix in BINARY_READERS:
        return BINARY_READERS[suffix](path)
    inner_suffix = _strip_compression(suffix)
    if inner_suffix in _EXPORT_METHODS:
        raise ValueError(f"{inner_suffix} is not supported: {_EXPORT_METHODS[inner_suffix]}.")
    if inner_suffix != suffix and inner_suffix in (*BINARY_READERS, ".xlsx"):
        raise ValueError(f"A compressed {inner_suffix} file is not supported. Decompress it.")
    reader = TABLE_READERS.get(inner_suffix, TextSource)
    return reader(TextFile(path, encoding), requested, expected_rows)


def detect_suffix(path: Path) -> str:
    """Return the suffix that a file's format usually has, such as ".npy" or ".csv.gz"."""
    if _is_zarr(path):
        return ".zarr"
    suffix = path.suffix.lower()
    if suffix in BINARY_READERS:
        return suffix
    with path.open("rb") as file:
        start = file.read(8)
    if suffix in COMPRESSION_MODULES:
        suffix = Path(path.stem).suffix.lower() + suffix
    return next(
        (canonical for magic, canonical in _SIGNATURES.items() if start.startswith(magic)), suffix
    )


def is_table_suffix(suffix: str) -> bool:
    """Return whether a suffix, compressed or not, is a usual one for a table that is not binary."""
    return _strip_compression(suffix) in (*_TEXT_SUFFIXES, *TABLE_READERS)


def is_single_file(path: Path) -> bool:
    """Return whether a path is a file, or a Zarr directory."""
    return path.is_file() or _is_zarr(path)


def _strip_compression(suffix: str) -> str:
    return "." + suffix[1:].partition(".")[0]


def _is_zarr(path: Path) -> bool:
    metadata_files = ("zarr.json", ".zarray", ".zgroup")
    return path.is_dir() and any((path / name).exists() for name in metadata_files)
