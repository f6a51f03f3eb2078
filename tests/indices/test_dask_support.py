"""A public function's `X` entry lists Dask exactly if it accepts a distributed array."""

import inspect
import re

import numpy as np
import pytest
from sklearn.cluster import KMeans

import gpu_clustval as cv
from tests.support import make_blobs

da = pytest.importorskip("dask.array")

X, LABELS = make_blobs(120, 2, 2, spread=10)
REQUIRED_ARGUMENTS = {
    "labels": LABELS,
    "batch": np.arange(120) % 3,
    "candidates": {"two": LABELS, "three": np.arange(120) % 3},
    "clusterer": KMeans(2),
    "param_grid": {"n_clusters": [2]},
}
FUNCTIONS = [
    function
    for function in (getattr(cv, name) for name in cv.__all__)
    if callable(function) and re.search("^X : ", inspect.getdoc(function) or "", re.MULTILINE)
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_docstring_lists_dask_only_if_accepted(function):
    entry = re.search(r"^X : .*\n((?: .*\n)+)", inspect.getdoc(function), re.MULTILINE)[1]
    names = inspect.signature(function).parameters.keys() & REQUIRED_ARGUMENTS.keys()
    arguments = {name: REQUIRED_ARGUMENTS[name] for name in names}
    rows = da.from_array(X, chunks=(60, -1))
    if "Dask" in entry:
        assert function(rows, **arguments) is not None
    else:
        with pytest.raises(ValueError, match=r"(?i)distributed|dask"):
            function(rows, **arguments)
