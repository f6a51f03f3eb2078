import datetime
import enum
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_clustval as cv
from gpu_clustval._inputs.labels.encoding import encode_labels
from gpu_clustval._inputs.labels.factorization import get_shape
from tests.inputs.checks import NOISE, X, Y, decode_labels, mask_noise
from tests.optional import pl

WORDS = ["pear", "-1", "apple", "fig", "apple", "pear"]
HASHES = [2**62 + 1, -1, 2**62 + 2, 2**62 + 1, -(2**63), 2**62]


def make_chunked_array(values):
    return pa.chunked_array([values[:3], values[3:]])


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "iterator": iter,
    "nested": lambda values: [[value] for value in values],
    "objects": lambda values: np.array(values, object),
    "pandas": pd.Series,
    "pandas table": lambda values: pd.DataFrame({"y": values}),
    "pandas nullable": pd.array,
    "pandas arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
    "pandas categorical": lambda values: pd.Series(pd.Categorical(pd.array(values))),
    "polars": pl.Series,
    "polars table": lambda values: pl.DataFrame({"y": values}),
    "arrow": pa.array,
    "arrow chunks": make_chunked_array,
    "arrow table": lambda values: pa.table({"y": values}),
    "arrow dictionaries": lambda values: pa.chunked_array(
        [chunk.dictionary_encode() for chunk in make_chunked_array(values).chunks]
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("values", [WORDS, HASHES, [7, -2, 900, 7, -1, 3], [3.0, -1.0, 0.0, 3.0]])
def test_clusters_preserve_label_values_and_types(container, values):
    make = CONTAINERS[container]
    assert decode_labels(make(values)) == mask_noise(values)
    clusters = encode_labels(make(values), NOISE).clusters.tolist()
    assert clusters == sorted(clusters) or container == "arrow dictionaries"
    assert {type(cluster) for cluster in clusters} == {type(values[0])}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("label", ["a", 1])
def test_missing_label_names_its_row(container, label):
    labels = CONTAINERS[container]([label, label, None, label, None])
    with pytest.raises(ValueError, match=r"truth has a missing value in row 2 \(2 such rows\)"):
        encode_labels(labels, NOISE, "truth")


@pytest.mark.parametrize(
    "labels",
    [
        np.array(WORDS),
        np.array(WORDS, np.dtypes.StringDType())[:, None],
        pd.Series(WORDS, dtype="string[python]"),
        pd.Index(WORDS),
        pl.Series(["unused", *WORDS], dtype=pl.Categorical)[1:],
        pa.DictionaryArray.from_arrays(range(6), WORDS),
        pa.array(WORDS, pa.string_view()),
    ],
)
def test_string_labels_are_sorted(labels):
    assert decode_labels(labels) == mask_noise(WORDS)
    assert encode_labels(labels, NOISE).clusters.tolist() == ["apple", "fig", "pear"]


LEIDEN = [str(number) for number in range(12)]
CATEGORIES = pd.Categorical([*LEIDEN[::-1], "-1"], ["unused", "-1", *LEIDEN])


@pytest.mark.parametrize(
    "make",
    [
        pd.Series,
        pd.Index,
        pa.array,
        lambda values: make_chunked_array(pa.array(values)),
        lambda values: pa.array(values).cast(pa.dictionary(pa.uint32(), pa.string())),
        lambda values: pd.arrays.ArrowExtensionArray(pa.array(values)),
        lambda values: pl.Series(list(values), dtype=pl.Enum(list(values.categories))),
    ],
)
def test_category_order_is_preserved(make):
    assert decode_labels(make(CATEGORIES)) == mask_noise(CATEGORIES)
    assert encode_labels(make(CATEGORIES), NOISE).clusters.tolist() == LEIDEN


def test_noise_is_found_among_numbered_categories_in_any_order():
    labels = pd.Categorical([5, -1, 2, 7], [5, 7, -1, 2])
    assert decode_labels(labels) == [5, None, 2, 7]
    assert encode_labels(labels, NOISE).clusters.tolist() == [5, 7, 2]


@pytest.mark.parametrize("kind", [int, float, str, "S", object])
def test_default_noise_with_lower_labels_is_rejected(kind):
    rows, labels = np.arange(14) ** 2, np.arange(-3, 4).repeat(2).astype(kind)
    with pytest.raises(ValueError, match=r"lower label -3.*noise=None") as caught:
        cv.davies_bouldin_score(rows, labels)
    assert "--no-noise" in caught.value.command_message
    with pytest.raises(ValueError, match="lower label -3"):
        cv.DriftMonitor(rows, labels)
    counts = [len(cv.silhouette(rows, labels, noise=noise).clusters) for noise in (None, -1, NOISE)]
    assert counts == [7, 6, 5]
    assert len(cv.silhouette(rows, labels, convention="sklearn").clusters) == 7
    assert len(cv.silhouette(rows[2:], labels[2:]).clusters) == 4
    assert len(cv.silhouette(rows[:6], np.array([-7, 0, 7]).repeat(2).astype(kind)).clusters) == 3


def test_arrays_and_lists_of_labels_do_not_import_pandas():
    program = """
import sys, numpy as np, gpu_clustval as cv
for labels in (np.array([0, 0, 2**60, 2**60]), [0, 0, 1, 1], list("aabb")):
    cv.evaluate([0, 1, 5, 6], labels, truth=labels)
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("dtype", ["i1", ">i2", "i4", "i8", "u1", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("count", [50, 70_000])
def test_every_numeric_dtype_over_its_full_range(dtype, count):
    limits = np.iinfo(np.int8 if dtype[0] == "f" else dtype)
    for pool in ([limits.min, 1, limits.max], [limits.max - 3, limits.max], [0, 1, 5]):
        labels = np.array(pool, dtype)[np.random.default_rng(0).integers(len(pool), size=count)]
        encoded = encode_labels(labels, NOISE)
        np.testing.assert_array_equal(encoded.clusters[encoded.codes], labels)
        np.testing.assert_array_equal(encoded.sizes, np.unique(labels, return_counts=True)[1])


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u8"])
def test_integers_on_a_device(device, dtype):
    import cupy

    limits = np.iinfo(dtype)
    for pool in (
        [limits.min, 1, limits.max],
        [limits.min, limits.min + 3],
        [limits.max, limits.max - 3],
    ):
        labels = np.array(pool, dtype)[np.random.default_rng(0).integers(len(pool), size=50)]
        encoded = encode_labels(cupy.asarray(labels), NOISE)
        np.testing.assert_array_equal(encoded.clusters[encoded.codes.get()], labels)
        np.testing.assert_array_equal(encoded.sizes, np.unique(labels, return_counts=True)[1])


def test_rare_category_among_many_rows():
    words = ["pear", "rare", *["fig"] * 70_000]
    assert decode_labels(pl.Series(words, dtype=pl.Categorical)) == words


def test_many_labels_in_a_wide_range():
    labels = np.random.default_rng(0).integers(-1, 30_000, 60_000) ** 3
    assert decode_labels(labels) == mask_noise(labels.tolist())


class Color(enum.Enum):
    RED = 2
    BLUE = 1


@pytest.mark.parametrize(
    "values",
    [
        [(1, "b"), (1, "a"), (1, "b")],
        [datetime.date(2024, 5, 1), datetime.date(2023, 1, 1)],
        [b"b", b"a", b"a\0"],
        ["a", "a\0b", "\ud800"],
        [True, False, True],
        [1, True, 1.0, 0, "True"],
        [2**64 - 1, 2**64 - 2, -1, 2**70, 10**400],
        [2**63 + 1, 2**63 + 2, -1],
        [2**60 + 1, 2**60 + 2, 1.0],
        [0, "-1", -1, "other"],
    ],
)
def test_any_hashable_is_a_label(values):
    assert decode_labels(values) == mask_noise(values)


@pytest.mark.parametrize("values", [[Color.RED, Color.BLUE], ["z", 3, (1,)]])
def test_incomparable_labels_are_ordered_by_first_appearance(values):
    assert encode_labels(values, NOISE).clusters.tolist() == values


@pytest.mark.parametrize(
    ("labels", "noise", "expected"),
    [
        (["a", "-1.0", "-2", "-10"], NOISE, ("-1.0", "-2")),
        (np.array([b"-1", b"0"]), NOISE, (b"-1",)),
        (Y, ("-1", 2), (-1, 2)),
        (Y, (), ()),
        (["a", "other"], ("other",), ("other",)),
        (np.array([255, 254, 0], np.uint8), NOISE, ()),
        (np.array([2**64 - 1, 0], np.uint64), NOISE, ()),
        (np.array([True, False]), NOISE, ()),
        (np.array([-1, 3], "timedelta64[ns]"), (7,), ()),
        ([-1, -1], NOISE, (-1,)),
        (["-1"], NOISE, ("-1",)),
    ],
)
def test_noise_label_matching(labels, noise, expected):
    encoded = encode_labels(labels, noise)
    assert encoded.noise_labels == expected
    assert encoded.n_noise == sum(label in expected for label in list(labels))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.array([0, np.nan, np.nan]), r"missing value in row 1 \(2 such rows\)"),
        (["a", float("nan"), float("nan")], r"missing value in row 1 \(2 such rows\)"),
        (["a", pd.NA], "missing value in row 1"),
        (np.ma.masked_array([0, 1], [0, 1]), "missing value in row 1"),
        (np.array(["2024", "NaT"], "datetime64[D]"), "missing value in row 1"),
        (pa.DictionaryArray.from_arrays([0, 1], ["a", None]), "missing value in row 1"),
        ([1, "1", 2], "mixes the number 1 and the string '1'"),
        ([0, 0.75, 0.5], "0.75, which is not an integer, in row 1"),
        (["a", 0.5], "0.5, which is not an integer, in row 1"),
        (np.array([0, np.inf]), "infinity, which is not an integer"),
        (np.array([1j]), "complex"),
        (X, r"shape \(12, 3\)"),
        (X.tolist(), r"shape \(12, 3\)"),
        (list(X), r"shape \(12, 3\)"),
        (pd.DataFrame(X), r"shape \(12, 3\)"),
        (pl.Series(X), "shape|not a label"),
        (pd.Series(X.tolist()), "in row 0, which is not a label"),
        ([], "is empty"),
        (pd.Series([], dtype=str), "is empty"),
        (None, "type NoneType"),
        ("abc", "type str"),
        ({0: 1}, "type dict"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        encode_labels(labels, NOISE)


def test_get_shape_of_each_container():
    for matrix in (X, X.tolist(), list(X), pa.table(pd.DataFrame(X))):
        assert get_shape(matrix) == (12, 3)
    assert get_shape(WORDS) == get_shape(pa.array(WORDS)) == get_shape([(1, 2)] * 6) == (6,)
    assert get_shape(None) == ()


def test_get_shape_of_a_polars_table():
    assert get_shape(pl.DataFrame(X)) == (12, 3)
