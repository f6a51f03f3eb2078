"""The suite's own rules: deprecations fail, CI cannot skip, and optional libraries are optional."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OPTIONAL_LIBRARIES = [
    *("anndata", "dask", "deltalake", "distributed", "duckdb", "h5py", "numpydoc", "openpyxl"),
    *(
        "polars",
        "zarr",
        "cupy",
        "hdbscan",
        "jax",
        "scanpy",
        "scib_metrics",
        "torch",
        "torchmetrics",
    ),
]
PYTEST_WITHOUT_LIBRARIES = f"""
import sys
from importlib.machinery import PathFinder

class FilteringFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {OPTIONAL_LIBRARIES} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = FilteringFinder
import pytest
sys.exit(pytest.main())
"""


def run_pytest(*arguments, is_ci):
    """Run pytest in a process that cannot find any optional library."""
    options = ["-q", "-p", "xdist", "-p", "no:cacheprovider"]
    command = [sys.executable, "-c", PYTEST_WITHOUT_LIBRARIES, *options, *arguments]
    # Zarr's pytest plugin would import Zarr.
    environment = os.environ | {"CI": str(is_ci).lower(), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    del environment["PYTEST_CURRENT_TEST"]  # tests.optional reads it to detect a running test
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_deprecated_call_in_package_is_error(category):
    with pytest.raises(category):
        warnings.warn_explicit("deprecated", category, "base.py", 1, "gpu_clustval._indices.base")


def test_every_module_collects_without_optional_libraries():
    result = run_pytest("--collect-only", "-q", is_ci=False)
    assert result.returncode == pytest.ExitCode.OK, result.stdout[-4000:] + result.stderr


@pytest.mark.parametrize(
    ("test_id", "library"),
    [
        ("tests/indices/test_other_definitions.py::test_against_torchmetrics", "torchmetrics"),
        ("tests/docs/test_public_surface.py", "numpydoc"),
    ],
)
def test_missing_library_fails_in_ci(test_id, library):
    result = run_pytest(test_id, is_ci=True)
    assert result.returncode != pytest.ExitCode.OK
    assert f"CI=true forbids this: Skipped: could not import '{library}" in result.stdout
