"""Grouping equal rows. They are hashed and then compared, so a collision only splits a group."""

import numpy as np

from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.segments import split_into_tiles

# The prefilter hashes this many 32-bit words of each row: one memory sector.
PREFILTER_WORDS = 8


def group_equal_rows(
    backend: Backend, rows: Array, codes: Array, min_fraction: float
) -> tuple[Array, Array] | None:
    """Return an order in which equal rows of equal `codes` are adjacent, and each group's start.

    Indices ascend within a group. Return None if the prefilter shows that at most `min_fraction`
    of the rows are duplicates.
    """
    xp = backend.xp
    # Integers compare exactly on a GPU too, where float32 subnormals are flushed to zero.
    words = rows.view(np.uint16 if rows.shape[1] * rows.itemsize % 4 else np.uint32)
    first_word = words.shape[1] // (2 * PREFILTER_WORDS) * PREFILTER_WORDS  # near the middle
    keys = xp.sort(_hash_rows(backend, words[:, first_word : first_word + PREFILTER_WORDS], codes))
    if int(xp.count_nonzero(keys[1:] == keys[:-1])) <= min_fraction * len(keys):
        return None

    # With the row index in the hash's low bits, one sort gives a stable order.
    index_mask = (1 << len(rows).bit_length()) - 1
    keys = xp.sort(_hash_rows(backend, words, codes) & ~index_mask | xp.arange(len(rows)))
    order, keys = keys & index_mask, keys & ~index_mask
    candidates = xp.flatnonzero(keys[1:] == keys[:-1]) + 1

    def compare_with_previous(tile: slice) -> Array:
        current, previous = order[candidates[tile]], order[candidates[tile] - 1]
        differs = words.take(current, axis=0) != words.take(previous, axis=0)
        return differs.any(axis=1) | (codes[current] != codes[previous])

    is_start = xp.ones(len(order), bool)
    tiles = split_into_tiles(backend, len(candidates), 9 * words.shape[1])
    for tile, differs in zip(tiles, backend.map(compare_with_previous, tiles), strict=True):
        is_start[candidates[tile]] = differs
    return order, xp.flatnonzero(is_start)


def _hash_rows(backend: Backend, words: Array, codes: Array) -> Array:
    """Return an int64 multilinear hash, modulo 2^64, of each row of `words` and its code."""
    n_words = words.shape[1]
    multipliers = np.random.default_rng(0).integers(1 << 64, size=n_words + 1, dtype=np.uint64)
    multipliers = backend.xp.asarray(multipliers[:, None] | np.uint64(1))

    def hash_tile(tile: slice) -> Array:
        # Transposed, because CuPy launches a thread block for each sum along the last axis.
        return (words[tile].T * multipliers[:-1]).sum(axis=0)

    keys = codes.astype(np.uint64) * multipliers[-1]
    tiles = split_into_tiles(backend, len(words), 8 * n_words)
    for tile, hashes in zip(tiles, backend.map(hash_tile, tiles), strict=True):
        keys[tile] += hashes
    return keys.view(np.int64)
