"""`--scheduler`: the workers read the file themselves, so they must see it at the same path."""

import functools
import json
import os
import threading
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import to_dense
from gpu_clustval._errors import import_extra
from gpu_clustval._files import load_files
from gpu_clustval._inputs.rows import Rows

_CHUNK_BYTES = 1 << 27
_CONNECT_TIMEOUT_SECONDS = 10


def connect_scheduler(address: str) -> Any:
    distributed = import_extra("distributed", "dask", "--scheduler")
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except OSError as error:
        raise OSError(
            f"No Dask scheduler responds at {address}: check the address and port."
        ) from error


def distribute_rows(rows: Rows, paths: Sequence[str], keywords: Mapping[str, Any]) -> Any:
    """Return the rows of a file as a Dask array."""
    import dask.array

    from gpu_clustval._execution.dask.graph import count_threads

    n_rows, n_features = rows.shape
    chunk_rows = max(
        1, min(_CHUNK_BYTES // (n_features * rows.dtype.itemsize), -(-n_rows // count_threads()))
    )
    # The UUID prevents a worker from reusing an earlier command's cached reader.
    request = json.dumps([[os.path.abspath(path) for path in paths], keywords, uuid.uuid4().hex])
    array = dask.array.map_blocks(
        functools.partial(_read_chunk, request),
        chunks=dask.array.core.normalize_chunks((chunk_rows, -1), rows.shape),
        meta=np.empty((0, 0), rows.dtype),
        dtype=rows.dtype,
    )
    return array[:, 0] if rows.one_dimensional else array


@functools.lru_cache(maxsize=8)
def _open_rows(request: str, thread_id: int) -> Rows:
    """A reader holds a file offset, so the cache has one for each `thread_id`."""
    paths, keywords, _ = json.loads(request)
    return load_files(paths[0], paths[1:], **keywords).rows


def _read_chunk(request: str, block_info: Any = None) -> np.ndarray:
    start, stop = block_info[None]["array-location"][0]
    return np.array(to_dense(_open_rows(request, threading.get_ident()).read(start, stop)))
