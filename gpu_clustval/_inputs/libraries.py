"""Type tests for the objects of optional libraries, which never import the library."""

import sys
from typing import Any

from gpu_clustval._errors import import_extra


def is_instance_of(value: object, module_name: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of the named classes of a loaded module."""
    module = sys.modules.get(module_name)
    return module is not None and any(
        isinstance(value, getattr(module, name, ())) for name in class_names
    )


def is_pandas(value: object) -> bool:
    return is_instance_of(value, "pandas", "DataFrame", "Series", "Index") or is_instance_of(
        value, "pandas.api.extensions", "ExtensionArray"
    )


def is_tensor(value: object) -> bool:
    """Return whether `value` implements an array interchange protocol."""
    protocols = ("__dlpack__", "__cuda_array_interface__", "__array__", "__array_interface__")
    return any(hasattr(value, name) for name in protocols)


def is_dask(value: object) -> bool:
    return hasattr(type(value), "__dask_graph__")


def is_dask_frame(value: object) -> bool:
    return hasattr(type(value), "to_dask_array")  # a `Delayed` instance has every attribute


def import_pyarrow(submodule: str = "") -> Any:
    name = f"pyarrow.{submodule}" if submodule else "pyarrow"
    return import_extra(name, "files", "Reading Arrow or Parquet data")
