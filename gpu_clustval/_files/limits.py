"""The limits on input files, which docs/inputs.md lists."""

from gpu_clustval._backends.host_memory import get_free_host_memory
from gpu_clustval._errors import JobTooLargeError
from gpu_clustval._files.source import RejectedFileError
from gpu_clustval._inputs.options import format_bytes

MAX_LINE_BYTES = 8 << 20
MAX_COLUMNS = 200_000
MAX_SHEET_CELLS = 50_000_000
MAX_NESTING_DEPTH = 32
MAX_CONFIG_BYTES = 1 << 20
# A gzipped CSV count matrix with 99.8% zeros has a ratio of about 120.
MAX_COMPRESSION_RATIO = 150
COMPRESSION_RATIO_MIN_BYTES = 128 << 20


def check_loaded_size(n_bytes: int, free_bytes: int | None = None) -> None:
    """Reject data that is read whole if its uncompressed size exceeds the free memory."""
    if n_bytes > (limit := free_bytes or get_free_host_memory()):
        raise JobTooLargeError(
            f"The uncompressed data exceeds the limit of {format_bytes(limit)}, the free memory. "
            "Save the vectors as .npy or Parquet, which are read in blocks, or use fewer rows."
        )


def check_compression_ratio(n_bytes: int, compressed_bytes: int) -> None:
    """Reject `compressed_bytes` of input that expand to too many `n_bytes`."""
    if n_bytes > max(COMPRESSION_RATIO_MIN_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise RejectedFileError(
            f"The compression ratio exceeds the limit of {MAX_COMPRESSION_RATIO} for data over "
            f"{COMPRESSION_RATIO_MIN_BYTES >> 20} MiB. If that size is expected, pass the data "
            "as an uncompressed file."
        )


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise RejectedFileError(
            f"The number of columns or arrays exceeds the limit of {MAX_COLUMNS:,}. "
            "Save the data as one array, in .npy or .npz."
        )


def check_nesting_depth(depth: int) -> None:
    if depth > MAX_NESTING_DEPTH:
        raise RejectedFileError(
            f"The nesting depth exceeds the limit of {MAX_NESTING_DEPTH}. "
            "Flatten the structure, and remove any circular reference."
        )
