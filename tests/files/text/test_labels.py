"""Text files: the values of label and id columns."""

import numpy as np
import pandas as pd
import pytest

from gpu_clustval._files import load_files
from tests.files.text.samples import TABLE, format_csv, format_savetxt, get_labels, write_text
from tests.inputs.checks import X, Y, assert_rows, decode_labels, mask_noise

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_quotes_after_a_space_are_not_part_of_a_label():
    loaded = load_files(write_text('a,y\n1.5,"p"\n2.5, "p"\n3.5,q\n'), labels_columns=["y"])
    assert list(loaded.labelings[0][1]) == ["p", "p", "q"]


@pytest.mark.parametrize("words", [["7", "07", "NB"], ["1", "2", "-1"]])
def test_wide_file_preserves_labels_and_rejects_a_short_line(words):
    matrix = np.tile(X, 30)
    text = format_csv(pd.DataFrame(matrix).add_prefix("x").assign(y=words * 4))
    loaded = load_files(write_text(text), labels_columns=["y"])
    assert_rows(loaded.rows, matrix)
    assert list(map(str, get_labels(loaded))) == words * 4
    with pytest.raises(ValueError, match="Line 14 has 90 values"):
        load_files(write_text(text + ",".join(["0.5"] * 90)), labels_columns=["y"])


WORDS = ["New York", "NA", "-1", "cluster 3"] * 3
HASHES = [2**64 - 1, 2**64 - 2, -1] * 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_savetxt(Y), Y),
        (format_savetxt(Y, fmt="%d"), Y),
        (format_savetxt(Y, fmt="%d").replace("2", "\N{FULLWIDTH DIGIT TWO}", 1), Y),
        (format_savetxt(np.arange(12), fmt="%d"), range(12)),
        (format_csv(pd.Series(Y)), Y),
        (format_csv(pd.Series(Y), index=True), Y),
        (format_csv(pd.Series(Y * 1.0, name="run 1")), Y),
        (" ".join(map(str, Y)), Y),
        (",".join(map(str, Y)) + "\n", Y),
        (str(Y.tolist()), Y),
        (format_savetxt(Y[None], header="k = 3"), Y),
        (", ".join(WORDS), WORDS),
        (str(WORDS), WORDS),
        ('"x"\n' + "".join(f'"{row + 1}" {label}\n' for row, label in enumerate(Y)), Y),
        ("# labels\n" + format_savetxt(Y, fmt="%d") + "#end\n", Y),
        ("\n".join(["#f00", "#0f0"] * 6), ["#f00", "#0f0"] * 6),
        ("\n".join(WORDS), WORDS),
        (format_csv(pd.Series(WORDS, name="label")), WORDS),
        (format_csv(pd.Series(WORDS, name="city")), WORDS),
        (format_csv(pd.Series(WORDS)), WORDS),
        (format_csv(pd.Series(WORDS), index=True), WORDS),
        (format_csv(pd.DataFrame({"title": list("abcdefghijkl"), "cluster": WORDS})), WORDS),
        ("\n".join(map(str, HASHES)), HASHES),
        ("\n".join(["01", "1", "001"] * 4), ["01", "1", "001"] * 4),
    ],
)
def test_label_files(text, expected):
    np.save("x.npy", X)
    assert decode_labels(load_files("x.npy", [write_text(text)]).labelings[0][1]) == mask_noise(
        expected
    )


@pytest.mark.parametrize("word", ["Total", "Grand total:", "AVERAGE", "Mean"])
@pytest.mark.parametrize("column", ["id", "y"])
@pytest.mark.parametrize("features", [{"a": X[:, 0]}, {"v": list(map(str, X.tolist()))}, {}])
def test_summary_row_is_rejected(word, column, features):
    table = pd.DataFrame({"id": list("abcdefghijkl"), **features, "y": ["p", "q"] * 6})
    table.loc[11, column] = word
    np.save("x.npy", X)
    paths = (
        [write_text(format_csv(table))] if features else ["x.npy", [write_text(format_csv(table))]]
    )
    with pytest.raises(ValueError, match=f"Line 13 has '{word}' in column '{column}'.*totals"):
        load_files(*paths, labels_columns=["y"])


def test_repeated_label_named_average_is_a_cluster():
    expected = ["good", "average"] * 6
    assert (
        get_labels(
            load_files(write_text(format_csv(TABLE.assign(y=expected))), labels_columns=["y"])
        )
        == expected
    )


@pytest.mark.parametrize(
    "words", [["C#", "F#", "None"], ["#ff0000", "#00ff00", "NA"], ["#1", "#2", "#3"]]
)
@pytest.mark.parametrize("columns", ["abcy", "yabc"])
def test_hash_signs_and_null_words_are_valid_labels(words, columns):
    text = "# made today\n" + format_csv(TABLE.assign(y=words * 4)[list(columns)]) + "# the end\n"
    loaded = load_files(write_text(text), labels_columns=["y"])
    assert_rows(loaded.rows, X)
    assert get_labels(loaded) == words * 4


def test_leading_zeros_are_preserved_late_in_a_file():
    ids = [*map(str, range(300_000)), "007"]
    text = "id,a,y\n" + "".join(f"{each},0.5,7\n" for each in ids[:-1]) + "007,0.5,07\n"
    loaded = load_files(write_text(text), labels_columns=["y"], id_column="id")
    assert list(loaded.ids) == ids
    assert set(get_labels(loaded)) == {"7", "07"}


def test_long_labels_after_short_ones_are_not_truncated():
    text = "a,y\n" + "0.5,1\n" * 300 + "0.5,123456780\n0.5,123456781\n"
    assert get_labels(load_files(write_text(text), labels_columns=["y"]))[-3:] == [
        1,
        123456780,
        123456781,
    ]


@pytest.mark.parametrize(
    "words",
    [
        ["setosa", "Setosa"],
        ["caf\u00e9", "cafe\u0301"],
        ["a b", "a\xa0b"],
        ["p", "p."],
        ["p", "p # new"],
    ],
)
def test_two_spellings_of_a_label_are_rejected(words):
    name = write_text(format_csv(TABLE.assign(y=[words[0]] * 6 + ["other"] * 5 + [words[1]])))
    with pytest.raises(ValueError, match="pass the labels as an array") as caught:
        load_files(name, labels_columns=["y"])
    message = caught.value.command_message
    assert "--exact-labels" in message
    assert all(repr(word) in message or ascii(word) in message for word in words)
    assert set(get_labels(load_files(name, labels_columns=["y"], exact_labels=True))) == {
        *words,
        "other",
    }


def test_similar_but_distinct_labels_are_accepted():
    words = ["cafe", "café", "C", "C#", "run #1", "run #2"] * 2
    assert (
        get_labels(load_files(write_text(format_csv(TABLE.assign(y=words))), labels_columns=["y"]))
        == words
    )
