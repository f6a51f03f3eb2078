"""Importing the package loads its modules on first access."""

import subprocess
import sys

import pytest

import gpu_clustval as cv


def list_loaded_modules(code):
    program = f"import sys, gpu_clustval as cv; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_import_loads_no_submodule():
    assert {name for name in list_loaded_modules("pass") if "gpu_clustval." in name} == set()


def test_scoring_an_array_loads_no_workflow_or_optional_library():
    modules = list_loaded_modules("cv.silhouette_score([0, 1, 9, 10], [0, 0, 1, 1])")
    assert "gpu_clustval._indices" in modules
    assert not modules & {"gpu_clustval._workflows", "gpu_clustval._rendering", "pandas", "dask"}


def test_every_public_name_is_listed_and_resolves():
    exec("from gpu_clustval import *", namespace := {})
    assert {"evaluate", "Table", "INDICES"} <= set(cv.__all__) <= namespace.keys() & set(dir(cv))


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="silhouete"):
        _ = cv.silhouete
