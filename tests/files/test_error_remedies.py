"""A file error names Python's keywords for a path as `X`, and flags in the command."""

import json
from pathlib import Path

import pandas as pd
import pytest

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from tests.inputs.checks import X, Y

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TABLE = pd.DataFrame(X, columns=list("abc")).assign(y=Y)
VECTORS = list(map(str, X.tolist()))


@pytest.mark.parametrize(
    ("table", "encoding", "python_remedy", "flag"),
    [
        (TABLE.drop(columns="y"), "utf-8", "Set labels to one of 'a'", "--labels-column"),
        (TABLE[["y"]], "utf-8", "List them in use_rep", "--vector-column"),
        (TABLE.assign(a=VECTORS, b=VECTORS), "utf-8", "one with use_rep", "--vector-column"),
        (TABLE.assign(title="text"), "utf-8", "labels or ids", "--exclude title"),
        (TABLE.assign(target=Y % 2), "utf-8", "only the features", "--keep target"),
        (TABLE.assign(y=["p", "P"] * 6), "utf-8", "labels as an array", "--exact-labels"),
        (TABLE.assign(y="café"), "cp1252", "read_csv", "--encoding"),
        (TABLE, "utf-16", "read_csv", "--encoding"),
    ],
)
def test_remedy_matches_the_interface(table, encoding, python_remedy, flag, capsys):
    table.to_csv("x.csv", index=False, encoding=encoding)
    with pytest.raises(ValueError, match=rf"^x\.csv: .*{python_remedy}") as caught:
        cv.silhouette_score("x.csv", "y")
    assert "--" not in str(caught.value)
    assert main(["score", "x.csv", "--labels-column", "y", "--json"]) == 1
    message = json.loads(capsys.readouterr().out)["error"]
    assert message.startswith("x.csv: ") and flag in message


def test_column_named_like_a_flag_is_quoted_unchanged():
    TABLE.assign(**{"--id-column": "text"}).to_csv("x.csv", index=False)
    with pytest.raises(ValueError, match="Column '--id-column' is not numeric"):
        cv.silhouette_score(Path("x.csv"), "y")
