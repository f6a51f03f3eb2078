"""The package's own exceptions and warnings."""

import importlib
from types import ModuleType

# The pip requirement of each module whose distribution has another name.
_PACKAGES = {
    "cupy": "cupy-cuda12x (or cupy-cuda13x, for CUDA 13)",
    "distributed": '"dask[array,distributed]"',
    "yaml": "pyyaml",
}


class DegenerateClusteringError(ValueError):
    """The labels leave an index undefined: one cluster, say, or every row in its own.

    It is a `ValueError`. Catch it to skip such a candidate in a search of your own.
    """


class ZeroVectorsError(ValueError):
    """Some rows are zero vectors, so angular distances to them are undefined."""


class OptionError(ValueError):
    """An error that names an option, which Python and the command spell differently."""

    def __init__(self, message: str, command_message: str | None = None) -> None:
        super().__init__(message)
        self.command_message = command_message or message


class BackendUnavailableError(RuntimeError):
    """The requested backend cannot run.

    It is a `RuntimeError`, and names the cause. `backend="auto"` uses the CPU instead.
    """


class JobTooLargeError(MemoryError):
    """The job was rejected before it started, because it cannot fit in memory or on disk.

    It is a `MemoryError`, and says how much is needed.
    """


class SlowPathWarning(UserWarning):
    """The result is correct, but a faster method could not be used.

    The message names the cause, such as a GPU that is installed but unusable.
    """


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an error with its pip command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {name}, of the {extra!r} extra: run pip install "
            f"{_PACKAGES.get(name, name)}."
        ) from error


class KernelCheckError(BackendUnavailableError):
    """A kernel did not compile, did not run or disagreed with the CPU in its self-test."""
