"""Text files: delimiters, headers, comments, quotes and vector notations."""

import io

import numpy as np
import pandas as pd
import pytest

from gpu_clustval._files import load_files
from tests.files.text.samples import (
    CLEAN,
    TABBED,
    TABLE,
    format_csv,
    format_savetxt,
    format_spark_vector,
    format_vector_csv,
    get_labels,
    write_text,
)
from tests.inputs.checks import X, Y, assert_rows, decode_labels, mask_noise

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def change_line(text, number, change):
    lines = text.split("\n")
    lines[number - 1] = change(lines[number - 1])
    return "\n".join(lines)


R_TABLE = TABLE.set_axis([str(3 * row + 2) for row in range(12)])
DIALECTS = {
    "clean": CLEAN,
    "tabs": format_csv(sep="\t"),
    "spaces": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "semicolons and decimal commas": format_csv(sep=";", decimal=","),
    "quoted decimal commas": format_csv(decimal=","),
    "all quoted": format_csv(quoting=1),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "title": "Survey of 2024, part 2\n\n" + CLEAN,
    "padded title": "Survey,,,\n" + CLEAN,
    "excel's hint": "sep=;\n" + format_csv(sep=";"),
    "units": CLEAN.replace("\n", "\ncm,cm,kg,-\n", 1),
    "units with a blank": CLEAN.replace("\n", "\ncm,,kg,\n", 1),
    "no units": CLEAN.replace("\n", "\n-,-,-,-\n", 1),
    "comments everywhere": "## a, b\n" + CLEAN.replace("\n", '\n# one, "two, 3, 4\n#five\n'),
    "many comments": "##key=value\n" * 300 + CLEAN,
    "a row commented out": CLEAN + "#1,2,3,4\n# 1,2,3,4\n",
    "a comment after a row": change_line(CLEAN, 4, lambda line: line + "  # odd, this"),
    "a comment after spaces": change_line(format_csv(sep=" "), 2, lambda line: line + " #odd"),
    "commented header": "#" + CLEAN,
    "a title with an open quote": 'Sizes,"in inches\nand feet"\n' + CLEAN,
    "a doubled tab": change_line(TABBED, 5, lambda line: line.replace("\t", "\t\t", 1)),
    "a doubled tab in the header": TABBED.replace("\t", "\t\t", 1),
    "aligned tabs": TABBED.replace("5\t", "5\t\t"),
    "write.table of words": format_csv(
        R_TABLE.astype({"y": str}), sep=" ", index=True, index_label=False, quoting=2
    ),
    "spaces for tabs": change_line(TABBED, 2, lambda line: line.replace("\t", "  ")),
    "a space for a tab": change_line(TABBED, 9, lambda line: line.replace("\t", " ", 1)),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "write.table": format_csv(R_TABLE, sep=" ", index=True, index_label=False, quoting=2),
    "write.table unquoted": format_csv(TABLE.set_axis(range(1, 13)), index=True, index_label=False),
    "write.table of names": format_csv(
        R_TABLE.rename("r{}".format), sep="\t", index=True, index_label=False
    ),
    "spark": format_vector_csv(format_spark_vector),
    "upper case": CLEAN.upper(),
    "typeset minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "pandas index": format_csv(index=True),
    "pandas index saved twice": format_csv(
        pd.read_csv(io.StringIO(format_csv(index=True))), index=True
    ),
    "pandas default header": format_csv(pd.DataFrame(X).assign(y=Y)),
    "numpy header": format_savetxt(TABLE, header="a b c y"),
    "lists": format_vector_csv(lambda row: str(row.tolist())),
    "arrays": format_vector_csv(str),
    "arrays over lines": format_vector_csv(lambda row: np.array2string(row, max_line_width=9)),
    "lists of numpy scalars": format_vector_csv(lambda row: str(list(row))),
    "array reprs": format_vector_csv(lambda row: repr(row.astype(np.float32))),
}


@pytest.mark.parametrize("form", DIALECTS)
def test_every_dialect_gives_the_same_rows_and_labels(form):
    loaded = load_files(write_text(DIALECTS[form]), labels_columns=["y"])
    assert_rows(loaded.rows, X)
    assert decode_labels(loaded.labelings[0][1]) == mask_noise(Y)


@pytest.mark.parametrize(
    "text",
    [
        format_savetxt(X),
        format_savetxt(X, delimiter=",", header="made today"),
        "Vectors\n" + format_savetxt(X, delimiter="\t"),
        format_csv(pd.DataFrame(X)),
        format_csv(pd.DataFrame(X), index=True),
        format_csv(pd.DataFrame(X), sep=";", decimal=",", header=False),
        "\n".join(map(str, X.tolist())),
    ],
)
def test_vectors_without_column_names(text):
    assert_rows(load_files(write_text(text, "x.TXT")).rows, X)


def test_file_of_many_chunks():
    matrix = np.random.default_rng(0).random((300, 200))
    loaded = load_files(
        write_text(format_csv(pd.DataFrame(matrix).assign(y=range(300)))), labels_columns=["y"]
    )
    assert_rows(loaded.rows, matrix)
    assert decode_labels(loaded.labelings[0][1]) == list(range(300))


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_properly_quoted_text_is_read(delimiter):
    ids = [f'"{row}, a\tb, c\td, e\tf, g\th\n27", x' for row in range(12)]
    name = write_text(format_csv(TABLE.assign(id=ids), sep=delimiter))
    assert list(load_files(name, labels_columns=["y"], id_column="id").ids) == ids


def test_hash_after_a_number_in_a_text_cell_is_not_a_comment():
    ids, labels = [f"{2000 + row} #news" for row in range(12)], ["#ff0000", "#aabbcc"] * 6
    name = write_text(
        format_csv(TABLE.assign(y=labels).set_axis(ids), sep="\t", index=True, index_label="id")
    )
    loaded = load_files(name, labels_columns=["y"], id_column="id")
    assert (list(loaded.ids), get_labels(loaded)) == (ids, labels)
    assert (
        get_labels(
            load_files(
                write_text(format_csv(TABLE.assign(y=labels), sep="\t")), labels_columns=["y"]
            )
        )
        == labels
    )


@pytest.mark.parametrize(
    "comment", ["# sorted by cluster", "#sorted by cluster", "# sorted,by,cluster", "## a b c"]
)
@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_comment_is_not_a_header(comment, delimiter):
    loaded = load_files(write_text(comment + "\n" + format_savetxt(X, delimiter=delimiter)))
    assert_rows(loaded.rows, X)
    assert loaded.rows.feature_names is None


def test_quoted_line_is_not_a_comment():
    ids = [f"text\n# heading {row}\n\nmore" for row in range(12)]
    text = format_csv(TABLE.assign(id=ids)) + "# the end\n"
    assert list(load_files(write_text(text), labels_columns=["y"], id_column="id").ids) == ids


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
@pytest.mark.parametrize("ending", ["", "# the end\n"])
def test_every_digit_is_read(options, ending):
    matrix = np.random.default_rng(0).normal(size=(50, 3)) * [1, 1e-4, 1e-300]
    text = format_csv(pd.DataFrame(matrix, columns=list("abc")), **options) + ending
    assert_rows(load_files(write_text(text)).rows, matrix)


def test_wide_arrays_over_many_lines():
    matrix = np.random.default_rng(0).integers(-99, 99, (40, 900)) / 64
    text = format_csv(pd.DataFrame({"v": list(map(str, matrix)), "y": range(40)}))
    assert_rows(load_files(write_text(text), labels_columns=["y"]).rows, matrix)


def test_empty_column_is_not_a_doubled_tab():
    name = write_text(format_csv(TABLE.assign(remarks=""), sep="\t", index=True))
    assert_rows(load_files(name, labels_columns=["y"], vector_column="a,b,c").rows, X)


def test_duplicate_column_names_are_both_features():
    assert_rows(load_files(write_text(CLEAN.replace("a,b", "a,a")), labels_columns=["y"]).rows, X)


TOKENS = ["the", ",", '"', "#", "null", "1984", "'s", "##ing", "a,b", ";", "nan", "of"]
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(TOKENS, X, strict=True))


@pytest.mark.parametrize("text", [GLOVE, "12 3\n" + GLOVE.replace("\n", " \n"), GLOVE + "# end\n"])
def test_word_vectors(text):
    assert_rows(load_files(write_text(text, "x.txt")).rows, X)
    assert list(load_files("x.txt", id_column="1").ids) == TOKENS


def test_word2vec_with_numbers_for_words_or_too_few_rows():
    rows = format_savetxt(np.c_[np.arange(12)[::-1], X], fmt="%g")
    assert_rows(load_files(write_text("12 3\n" + rows)).rows, X)
    with pytest.raises(ValueError, match="declares 13 vectors, but 12 follow"):
        load_files(write_text("13 3\n" + rows))
