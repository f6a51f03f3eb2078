"""Libraries that a machine with a GPU often lacks. Only the tests that use one then skip.

Write `from tests.optional import pl` in place of `import polars as pl`.
"""

import importlib
import importlib.util
import os

from tests.emulation.fixtures import skip_outside_ci

_LIBRARIES = {"pl": "polars", "zarr": "zarr", "ad": "anndata", "duckdb": "duckdb", "h5py": "h5py"}


class Missing:
    """A placeholder for an uninstalled library, and for any parameter derived from it."""

    def __init__(self, library):
        self.library = library

    def skip(self):
        skip_outside_ci(f"{self.library} is not installed")

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest looks for fixtures and marks among a module's values
            raise AttributeError(name)
        return self()

    def __getitem__(self, _):
        return self()

    def __call__(self, *_, **__):
        if "PYTEST_CURRENT_TEST" in os.environ:
            self.skip()
        return self


def __getattr__(name):
    """Import a library only when a test file asks for it."""
    if name not in _LIBRARIES:
        raise AttributeError(name)
    library = _LIBRARIES[name]
    installed = importlib.util.find_spec(library)
    return importlib.import_module(library) if installed else Missing(library)
