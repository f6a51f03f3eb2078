"""Every function that accepts `random_state` validates it, whether or not it draws a sample."""

import inspect

import pytest
from sklearn.cluster import KMeans

import gpu_clustval as cv
import gpu_clustval.sklearn
from tests.support import make_blobs

X, LABELS = make_blobs(60, 3, 3)
ARGUMENTS = {"select_k": ([3],), "stability": (3,), "tune": (KMeans(), {"n_clusters": [2, 3]})}
FUNCTIONS = [
    function
    for module in (cv, gpu_clustval.sklearn)
    for _, function in inspect.getmembers(module, inspect.isfunction)
    if "random_state" in inspect.signature(function).parameters
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("random_state", ["abc", -1, 0.5, True])
def test_an_invalid_random_state_is_rejected(function, random_state):
    with pytest.raises(ValueError, match=f"random_state={random_state!r} must be"):
        function(X, *ARGUMENTS.get(function.__name__, (LABELS,)), random_state=random_state)
