"""Excel workbooks, JSON Lines and ARFF."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_clustval._files import load_files
from tests.inputs.checks import X, Y, assert_rows

pytestmark = pytest.mark.usefixtures("in_tmp_path")

WORDS = ["NA", "007", "#1"] * 4
TABLE = pd.DataFrame(X, columns=["a", "b", "date"]).assign(y=WORDS)
ARFF = "% made today\n@relation r\n@attribute a real\n@attribute b real\n@attribute c numeric\n"
ARFF += "@attribute y {p,q}\n@data\n"
ARFF_ROWS = TABLE.assign(y=["p", "q"] * 6).to_csv(header=False, index=False)


def assert_loaded(name, matrix=X, labels=WORDS):
    loaded = load_files(name, labels_columns=["y"])
    assert_rows(loaded.rows, matrix)
    assert list(loaded.labelings[0][1]) == list(labels)


def write_lines(records):
    Path("x.jsonl").write_text("".join(json.dumps(record) + "\n\n" for record in records))
    return "x.jsonl"


def write_workbook(**sheets):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter("x.xlsx") as book:
        for name, table in sheets.items():
            table.to_excel(book, sheet_name=name, index=False, startrow=2, startcol=1)
            book.sheets[name]["A1"] = "Survey of 2024"
    return "x.xlsx"


def test_workbook_with_title_margin_and_notes_sheet():
    assert_loaded(write_workbook(notes=pd.DataFrame({"read me": ["Made today."]}), data=TABLE))


def test_workbook_cell_is_never_split():
    words = ["a;b", "# c;d"] * 6
    assert_loaded(write_workbook(data=TABLE.assign(y=words)[["y", "a"]]), X[:, :1], words)


def test_workbook_with_two_tables_is_rejected():
    with pytest.raises(ValueError, match="any of 'old', 'new'"):
        load_files(write_workbook(old=TABLE, new=TABLE))


def test_invalid_workbook_cell_error_names_its_row():
    table = TABLE.astype(object)
    table.loc[4, "b"] = "none"
    with pytest.raises(ValueError, match="Line 8 has 'none' in column 'b'"):
        load_files(write_workbook(data=table), labels_columns=["y"])


def test_json_lines_keep_every_digit():
    assert_loaded(write_lines(TABLE.assign(a=X[:, 0] / 7e5).to_dict("records")), X / [7e5, 1, 1])


@pytest.mark.parametrize(
    "format_row",
    [
        list,
        lambda row: list(map(str, row)),
        lambda row: {"type": 1, "values": row},
        lambda row: {"type": 0, "size": 3, "indices": [1, 2, 0], "values": [*row[1:], row[0]]},
    ],
)
def test_json_lines_of_vectors(format_row):
    rows = enumerate(zip(X.tolist(), Y.tolist(), strict=True))
    assert_loaded(
        write_lines({"v": row if i % 2 else format_row(row), "y": y} for i, (row, y) in rows), X, Y
    )


def test_json_lines_of_top_level_arrays():
    assert_rows(load_files(write_lines(X.tolist())).rows, X)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('{"v": [1, 2', "JSON Lines .*line 3"),
        ('{"v": [1, 2]}', "Record 2 has '' in column 'y'"),
        ('{"v": [1, null], "y": 1}', "Record 2 .* not a number"),
        ('{"v": [1], "y": 1}', "Record 2 .* of length 1"),
        ('{"v": [1, 2], "y": 0, "y": 1}', "line 3: an object has a duplicate key"),
        ('{"y": 1}', "Record 2 .* not a vector"),
    ],
)
def test_invalid_json_lines_error_names_the_record(last, message):
    Path("x.jsonl").write_text('{"v": [1, 2], "y": 0}\n\n' + last)
    with pytest.raises(ValueError, match=message):
        load_files("x.jsonl", labels_columns=["y"])


def test_large_json_ids_beside_a_missing_value_keep_every_digit():
    ids = [2**60 + 1, 2**60 + 2, None]
    name = write_lines({"v": [1, 2], "id": each} for each in ids)
    assert list(load_files(name, id_column="id").ids) == [str(ids[0]), str(ids[1]), ""]


@pytest.mark.parametrize("quoted_rows", [[0], [5], range(12)])
@pytest.mark.parametrize("quote", "'\"")
def test_arff_with_quotes_in_some_rows(quoted_rows, quote):
    lines = ARFF_ROWS.splitlines()
    for row in quoted_rows:
        lines[row] = f"{lines[row][:-1]} {quote}{lines[row][-1]}{quote}"
    Path("x.arff").write_text(ARFF + "\n".join(lines))
    assert_loaded("x.arff", X, ["p", "q"] * 6)


def test_arff_string_attribute_names_the_export_method():
    Path("x.arff").write_text(ARFF.replace("{p,q}", "string") + ARFF_ROWS)
    with pytest.raises(ValueError, match=r"String attributes.*export it as CSV"):
        load_files("x.arff")


def test_arff():
    Path("x.arff").write_text(ARFF + ARFF_ROWS)
    assert_loaded("x.arff", X, ["p", "q"] * 6)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("1,2,3,?", "Record 13 has '' in column 'y'"),
        ("1,?,3,p", "Record 13 has '' in column 'b'"),
        ("1,2,3,p,4", "Line 20 .* does not have 4 plain values"),
        ("1,2,3,'p',4", "Line 20 .* does not have 4 plain values"),
        ("1,2", "Line 20 .* does not have 4 plain values"),
        ("{0 1, 3 p}", "Line 20 .*Sparse rows.*export it as CSV"),
        ("1,2,3,p,{5}", "Line 20 .*instance weights"),
        ("1,2,3,p {5}", "Line 20 .*instance weights"),
        ("1,2,3,r", "SciPy cannot read.*export it as CSV"),
    ],
)
def test_invalid_arff_row_is_rejected(last, message):
    Path("x.arff").write_text(ARFF + ARFF_ROWS + last)
    with pytest.raises(ValueError, match=message):
        load_files("x.arff", labels_columns=["y"])


@pytest.mark.parametrize("name", ["x.xlsx", "x.jsonl", "x.arff"])
def test_content_that_contradicts_the_suffix_is_rejected(name):
    pytest.importorskip("openpyxl")
    Path(name).write_text(TABLE.to_csv())
    with pytest.raises(ValueError, match=f"^{name}: "):
        load_files(name)


def test_labels_in_a_workbook_or_json_lines_pair_by_id():
    pd.DataFrame(X).add_prefix("x").assign(id=range(12)).to_csv("x.csv", index=False)
    labels = pd.DataFrame({"id": range(12), "cluster": Y})[::-1]
    for name in (write_lines(labels.to_dict("records")), write_workbook(data=labels)):
        np.testing.assert_array_equal(load_files("x.csv", [name]).labelings[0][1], Y)
