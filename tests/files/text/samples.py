"""Writers of the text files that these tests read."""

import io
from pathlib import Path

import numpy as np
import pandas as pd

from tests.inputs.checks import X, Y

TABLE = pd.DataFrame(X, columns=list("abc")).assign(y=Y)


def format_csv(table=TABLE, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n", **options})


def format_savetxt(array, **options):
    text = io.StringIO()
    np.savetxt(text, array, **options)
    return text.getvalue()


def format_vector_csv(format_row):
    return format_csv(pd.DataFrame({"v": [format_row(row) for row in X], "y": Y}))


def write_text(text, name="x.csv"):
    Path(name).write_bytes(text.encode())
    return name


def format_spark_vector(row):
    """Every other vector is sparse, with its entries in another order than the dense ones'."""
    return str(row.tolist()) if row[0] > 0 else f"(3,[2,0,1],{row[[2, 0, 1]].tolist()})"


CLEAN = format_csv()
TABBED = format_csv(sep="\t")


def get_labels(loaded):
    return list(loaded.labelings[0][1])
