"""Text files: invalid rows and cells are rejected with their line number."""

import numpy as np
import pytest

from gpu_clustval._files import load_files
from tests.files.text.samples import (
    CLEAN,
    TABBED,
    TABLE,
    format_csv,
    format_spark_vector,
    format_vector_csv,
    write_text,
)
from tests.inputs.checks import raises_in_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b,y\n", "no rows"),
        (CLEAN + "1,2\n", "Line 14 has 2 values, where the others have 4"),
        (CLEAN + "1,2,3,4,5\n", "Line 14 has 5 values"),
        (CLEAN + "1,,3,4\n", "Line 14 has '' in column 'b'"),
        (CLEAN + "1,2,3,\n", "Line 14 has '' in column 'y', which is not a label"),
        (CLEAN + "1,2,3,NA\n", "Line 14 has 'NA' in column 'y', which is not a label"),
        (CLEAN + "1,2,3,1-\n", "Line 14 has '1-' in column 'y', which is not a label"),
        (CLEAN + "1,2,3,0.5\n", "Line 14 has '0.5' in column 'y', which is not a label"),
        (CLEAN.replace("\n", "\n#DIV/0!,2,3,4\n", 1), "Line 2 has '#DIV/0!' in column 'a'"),
        (CLEAN.replace("\n", "\n1.5,2\n", 1), "Line 2 has 2 values"),
        (CLEAN + "Group A,,,\n", "Line 14 has 'Group A'"),
        (
            format_csv(TABLE.assign(id=[*"abcdefghijk", "Total"])),
            "Line 13 has 'Total'.*row of totals",
        ),
        (format_csv(TABLE.assign(title="words")), "Column 'title' .*--id-column"),
        (
            format_csv(sep=";", decimal=",") + "1.234;2;3;4\n",
            "Line 14 has '1.234'.*mark is a comma",
        ),
        ('a,y\n"1,234",0\n"5,678",1\n', "Line 2 has 1,234, whose comma may mark"),
        ("a,b,y\n1,5,2,5,0\n3,5,4,5,1\n", "has 3 names, but line 2 has 5 values"),
        ("a,y\n1,5,0\n2,5,1\n3,5,1\n", "has 2 names, but line 2 has 3 values"),
        ("0,1,2\n4,5,6\n7,8,9\n", "may be pandas' default header"),
        (
            format_vector_csv(lambda row: str(np.resize(row, 2000))),
            r'Line 2 .* truncated with "\.\.\."',
        ),
        (format_vector_csv(str) + "[1 2],0\n", "Line 14 .* length 2"),
        (format_vector_csv(format_spark_vector) + '"(3,[3],[1.0])",0\n', "Line 14 .* not a vector"),
        (CLEAN + '1,2,3,"4\n1,2,3,4\n', "Line 14 opens a quote"),
        (CLEAN.replace("\n", "\nNA,NA,NA,1\n", 1), "Line 2 has 'NA' in column 'a'"),
        (CLEAN + "#N/A,2,3,4\n", "Line 14 has '#N/A' in column 'a'"),
        (CLEAN + "####,2,3,4\n", "Line 14 has '####' in column 'a'"),
        ("y,a\np,1.5\n# of items,2.5\nq,3.5\n", "Line 3 .* may be a comment or a row"),
        (TABBED + "1\t\t3\t4\n", "Line 14 has '' in column 'b'"),
        ("id,a,y\nr0,about 1,p\nr1,2.5,q\nr2,3.5,q\n", "Line 2 has 'about 1' in column 'a'"),
        ("a,b,y\nfailed,failed,p\n1.5,2,q\n3.5,4,q\n", "Line 2 has 'failed' in column 'a'"),
        ("id,v,y\nr0,[1 2],\nr1,[3 4],\n", "Line 2 has '' in column 'y'"),
        (format_vector_csv(str) + ",0\n", "Line 14 has '' in column 'v'"),
    ],
)
def test_error_names_the_file_the_line_and_the_value(text, message):
    with raises_in_command(rf"^x\.csv: .*{message}"):
        load_files(write_text(text), labels_columns=["y"])


@pytest.mark.parametrize("closing_text", ['A 27" monitor', 'A size of 27"'])
@pytest.mark.parametrize("rows", [(0, 1), (3, 20), (40, 700), (25_000, 25_002)])
@pytest.mark.parametrize("line_format", ["{0}\t{1}\t[0.5, 1.5]", "{1},0.5,1.5,{0}", "{0};{1};0.5"])
def test_rows_between_two_stray_quotes_are_not_lost(closing_text, rows, line_format):
    texts = [f"text {row}" for row in range(rows[1] + 50)]
    texts[rows[0]], texts[rows[1]] = '"We agree', closing_text
    lines = [line_format.format(text, row % 3) + "\n" for row, text in enumerate(texts)]
    header = line_format.replace("[0.5, 1.5]", "v").replace("0.5", "a").replace("1.5", "b")
    name = write_text(header.format("id", "y") + "\n" + "".join(lines))
    with pytest.raises(ValueError, match=f"Line {rows[0] + 2} opens a quote that encloses"):
        load_files(name, labels_columns=["y"])


@pytest.mark.parametrize("row", [2**17, 2**18])
def test_long_row_is_found_where_pandas_starts_a_chunk(row):
    text = "a,b,y\n" + "0.5,1.5,2\n" * row + "0,5,1,5\n" + "0.5,1.5,2\n"
    with pytest.raises(ValueError, match=f"Line {row + 2} has 4 values"):
        load_files(write_text(text), labels_columns=["y"])


@pytest.mark.filterwarnings("error")
def test_non_numeric_cell_in_a_later_chunk_is_rejected():
    text = "a,b,y\n" + "1,2,3\n" * 270_000 + "1,NA,3\n"
    with pytest.raises(ValueError, match="Line 270002 has 'NA' in column 'b'"):
        load_files(write_text(text), labels_columns=["y"])
