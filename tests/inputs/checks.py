"""Data and assertions shared by the tests of the input layer."""

import re
from contextlib import contextmanager

import numpy as np
import pytest

from gpu_clustval._backends.arrays import to_dense, to_host
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.labels.encoding import encode_labels
from gpu_clustval._inputs.tables import split_table

NOISE = (-1, -2)
# Quarters are exact in every float type and in text.
X = np.random.default_rng(0).integers(-60, 60, (12, 3)) / 4 + 0.25
Y = np.array([2, 0, -1, 1, 1, 0, 2, 2, -1, 0, 1, 2])


def open_rows(table):
    """Return any table or stream, with no column named, as rows."""
    return convert_to_rows(split_table(table, (), None, None)[0])


@contextmanager
def raises_in_command(pattern):
    """Expect a `ValueError` whose message, as the command prints it, matches `pattern`."""
    with pytest.raises(ValueError) as caught:
        yield
    message = getattr(caught.value, "command_message", str(caught.value))
    assert re.search(pattern, message), message


def assert_rows(rows, expected):
    """Assert that `rows` equal `expected` when read whole, in blocks and by index."""
    n = len(expected)
    assert rows.shape == expected.shape
    assert rows.dtype.kind in "iuf"
    assert rows.dtype.isnative
    for start, stop in [(0, n), (0, 5), (5, n), (n - 1, n), (1, n - 2)]:
        block = rows.read(start, stop)
        assert block.dtype == rows.dtype
        np.testing.assert_array_equal(to_dense(to_host(block)), expected[start:stop])
    if rows.in_memory and not rows.on_device:
        indices = np.array([n - 1, 0, 3, 3])
        np.testing.assert_array_equal(to_dense(rows.take(indices)), expected[indices])


def decode_labels(labels, noise=NOISE):
    """Return each row's label after encoding and decoding, with None for noise."""
    encoded = encode_labels(labels, noise)
    codes = to_host(encoded.codes)
    assert (codes.dtype, encoded.sizes.dtype) == (np.int32, np.int64)
    counts = np.bincount(codes, minlength=len(encoded.clusters) + 1)
    assert counts.tolist() == [*encoded.sizes, encoded.n_noise]
    assert encoded.sizes.all()
    values = [*encoded.clusters.tolist(), None]
    assert len(set(values)) == len(values)
    return [values[code] for code in codes]


def mask_noise(labels):
    return [None if label in (-1, -2, "-1") else label for label in list(labels)]
