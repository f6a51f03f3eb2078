"""What `help()` and an editor show of every public name."""

import ast
import dataclasses
import inspect
import textwrap

import pytest

import gpu_clustval as cv
from gpu_clustval import sklearn as drop_in

NumpyDocString = pytest.importorskip("numpydoc.docscrape").NumpyDocString
validate = pytest.importorskip("numpydoc.validate").validate

# numpydoc's rules on where the quotes go, and on an extended summary and examples for everything.
IGNORED_RULES = {"GL01", "GL02", "ES01", "EX01", "SA01", "SA04", "PR08", "RT04"}

NAMES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (cv, drop_in)
    for name in module.__all__
    if callable(getattr(module, name))
}
FUNCTIONS = {name: value for name, value in NAMES.items() if inspect.isfunction(value)}
CLASSES = {name: value for name, value in NAMES.items() if inspect.isclass(value)}
METHODS = {
    f"{owner}.{name}": method
    for owner, cls in CLASSES.items()
    for name, method in inspect.getmembers(cls, inspect.isroutine)
    if not name.startswith("_") and (getattr(method, "__module__", "") or "").startswith("gpu_")
}


def list_docstring_errors(name, ignored=()):
    errors = validate(name)["errors"]
    return [error for error in errors if error[0] not in {*IGNORED_RULES, *ignored}]


@pytest.mark.parametrize("name", [*FUNCTIONS, *METHODS])
def test_docstrings_are_valid_and_list_the_signature(name):
    assert list_docstring_errors(name) == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_have_every_section(name):
    sections = ["Extended Summary", "Parameters", "Returns", "Raises", "See Also", "Examples"]
    if not name.rpartition(".")[2].startswith(("plot_", "make_")):
        sections.append("References")
    doc = NumpyDocString(inspect.getdoc(FUNCTIONS[name]))
    assert [section for section in sections if not doc[section]] == []


@pytest.mark.parametrize("name", CLASSES)
def test_classes_describe_their_fields(name):
    cls = CLASSES[name]
    doc = NumpyDocString(inspect.getdoc(cls))
    if not dataclasses.is_dataclass(cls):
        assert list_docstring_errors(name, ["PR01"] if issubclass(cls, Exception) else []) == []
        return
    entries = [*doc["Attributes"], *doc["Parameters"]]
    described = {field for entry in entries if entry.desc for field in entry.name.split(", ")}
    public = {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    assert public - described == set()
    assert doc["See Also"]


@pytest.mark.parametrize("name", [*FUNCTIONS, *METHODS, "gpu_clustval.DriftMonitor"])
def test_only_metric_kwargs_is_variadic(name):
    parameters = inspect.signature({**NAMES, **METHODS}[name]).parameters.values()
    unnamed = {
        parameter.name for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD
    }
    assert unnamed <= {"metric_kwargs"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstrings_are_not_modified_at_runtime(name):
    definition = ast.parse(textwrap.dedent(inspect.getsource(FUNCTIONS[name]))).body[0]
    assert ast.get_docstring(definition) == inspect.getdoc(FUNCTIONS[name])
