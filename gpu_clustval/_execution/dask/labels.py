"""Encoding of labels in a Dask array. Only each chunk's distinct values return to the client."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import dask
import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._execution.dask.graph import (
    concatenate_chunks,
    defer_call,
    list_chunks,
    rechunk_rows,
)
from gpu_clustval._inputs.dask.rows import restore_categories
from gpu_clustval._inputs.labels.encoding import Labels, check_presumed_noise, encode_labels
from gpu_clustval._inputs.libraries import is_dask


def encode_chunked_labels(
    labels: Any, lengths: Sequence[int], noise: tuple[Hashable, ...], name: str
) -> Labels:
    """Encode lazy or in-memory labels, with the codes as a Dask array in chunks of `lengths`."""
    if not is_dask(labels):
        encoded = encode_labels(labels, noise, name)
        return replace(encoded, codes=rechunk_rows(to_host(encoded.codes), lengths))
    names = [name, *(f"{name}, counting from row {row}," for row in accumulate(lengths[:-1]))]
    pairs = zip(list_chunks(rechunk_rows(labels, lengths)), names, strict=True)
    chunks = dask.persist(
        *(defer_call(encode_labels, chunk, noise, subject) for chunk, subject in pairs)
    )
    summaries = dask.compute(*(defer_call(partial(replace, codes=None), chunk) for chunk in chunks))
    # `codes` maps the concatenation of the chunks' clusters to the global clusters.
    clusters, codes = summaries[0].clusters, np.zeros(0, np.int32)
    if values := [summary.clusters for summary in summaries if len(summary.clusters)]:
        is_mixed = len({array.dtype.kind for array in values}) > 1
        distinct = np.concatenate(values, dtype=object if is_mixed else None)
        merged = encode_labels(restore_categories(distinct, labels), (), name)
        clusters, codes = merged.clusters, merged.codes
    tables = np.split(codes, np.cumsum([len(summary.clusters) for summary in summaries])[:-1])
    recoded = [
        defer_call(_map_codes, chunk, np.append(table, np.int32(len(clusters))))
        for chunk, table in zip(chunks, tables, strict=True)
    ]
    sizes = np.concatenate([summary.sizes for summary in summaries])
    encoded = Labels(
        codes=concatenate_chunks(recoded, lengths, np.int32),
        clusters=clusters,
        sizes=np.bincount(codes, sizes, len(clusters)).astype(np.int64),
        n_noise=sum(summary.n_noise for summary in summaries),
        noise_labels=tuple(dict.fromkeys(label for s in summaries for label in s.noise_labels)),
    )
    check_presumed_noise(encoded, noise, name)
    return encoded


def _map_codes(labels: Labels, table: np.ndarray) -> np.ndarray:
    return table[to_host(labels.codes)]
