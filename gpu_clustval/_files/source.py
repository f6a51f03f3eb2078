"""`Source`, the interface of every file reader, and the errors that the readers share."""

import errno
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from gpu_clustval._errors import JobTooLargeError, OptionError
from gpu_clustval._inputs.column_roles import HEAD_ROWS
from gpu_clustval._inputs.rows import Rows

UNNAMED_COLUMN = "(array)"  # the one column of a file that holds a single array
_PREFIXED_ERRORS = (
    *(FileNotFoundError, PermissionError, OSError),
    *(ImportError, JobTooLargeError, MemoryError, ValueError, TypeError),
)

# The features, or None if there are none, and the other columns by name.
type ReadResult = tuple[Rows | None, dict[str, Any]]


class Kind(Enum):
    """The type of a column's cells."""

    VECTOR = auto()
    INTEGER = auto()
    REAL = auto()
    OTHER = auto()


class Source(ABC):
    """An open file with named columns. If it is not a table, its arrays are the columns."""

    is_table = True  # each numeric column is one feature
    kinds: dict[str, Kind]  # by column name, in the file's order
    index_columns: Sequence[str] = ()  # those that the file declares as an index
    notes: Sequence[str] = ()
    is_text = False  # its labels may have been typed by hand
    row_names: str | None = None  # the column that the format reserves for ids
    max_bytes: int | None = None  # of features in memory, if the format can also stream them

    @abstractmethod
    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str]
    ) -> ReadResult:
        """Read the columns `features` as rows, and the columns `labels` and `ids` by name."""

    def read_ids(self, names: Sequence[str]) -> dict[str, Any]:
        return self.read((), (), names)[1] if names else {}

    def read_head(self, name: str) -> np.ndarray:
        """Return the first `HEAD_ROWS` values of a scalar column."""
        return self.read_ids([name])[name][:HEAD_ROWS]

    def list_scalar_columns(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind is not Kind.VECTOR]

    def choose_default_vectors(self) -> str | None:
        """Return the column that holds the vectors by the format's convention, if it has one."""
        return None


class RejectedFileError(ValueError):
    """An error that already names its cause, which `report_corruption` does not wrap."""


def make_option_error(problem: str, python_remedy: str, command_remedy: str) -> OptionError:
    return OptionError(f"{problem} {python_remedy}", f"{problem} {command_remedy}")


def make_corruption_error(format_name: str, cause: object) -> ValueError:
    detail = " ".join(str(cause).split())[:160].rstrip(".")
    return RejectedFileError(
        f"The file is truncated, damaged or not {format_name} ({detail}). Save or copy it again."
    )


@contextmanager
def report_corruption(format_name: str) -> Iterator[None]:
    """Report any exception of a format's library as corruption: a flipped bit can cause any."""
    try:
        yield
    except Exception as error:
        is_system_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_system_error or isinstance(error, MemoryError | ImportError | RejectedFileError):
            raise
        raise make_corruption_error(format_name, error) from error


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Prefix `path` to the message of any error that reading it raises."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path}: {make_corruption_error('valid', error)}") from error
    except OptionError as error:
        raise make_option_error(f"{path}:", str(error), error.command_message) from error
    except _PREFIXED_ERRORS as error:
        error_type = next(base for base in _PREFIXED_ERRORS if isinstance(error, base))
        message = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise error_type(f"{path}: {message}") from error
