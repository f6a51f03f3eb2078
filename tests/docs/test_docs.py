"""Every example in the manual, the docstrings and examples/ runs, and prints what it shows."""

import doctest
import importlib
import importlib.util
import json
import os
import pkgutil
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval import sklearn as drop_in
from tests.docs import examples
from tests.docs.examples import NOTEBOOK, PAGES, ROOT, is_same_output, run_page
from tests.emulation.fixtures import skip_outside_ci

REFRESH = "If the new output is right, run `python -m tests.docs.refresh`."
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def example_directory():
    with examples.enter_example_directory():
        yield


def require_library(module):
    skip_outside_ci(None if importlib.util.find_spec(module) else f"{module} is not installed")


@pages
def test_examples_print_what_the_page_shows(page):
    text = page.read_text(encoding="utf-8")
    for code, _, _ in examples.EXAMPLE.findall(text):
        for library in re.findall(r"^(?:import|from) (\w+)", code, re.M):
            require_library(library)
    assert run_page(text) == text, REFRESH


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("k  3:  0.163 on numpy", True),
        ("k 3: 0.164 on cupy", True),
        ("k 3: 0.165 on numpy", False),
        ("k 3: -0.163 on numpy", False),
        ("k 4: 0.163 on numpy", False),
        ("k 3: nan on numpy", False),
        ("k 3: 0.163", False),
    ],
)
def test_only_rounding_spacing_and_the_backend_may_differ(printed, same):
    assert is_same_output("k 3: 0.163 on numpy", printed) == same


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "\n```text\na\n\nb\n```\n"),
        ("\n```text\nstale\n```\n", "\n```text\na\n\nb\n```\n"),
        ("\n```text\nstale\n...\n```\n", "\n```text\na\n...\n```\n"),
    ],
)
def test_a_missing_or_stale_output_is_rewritten(before, after):
    code = '```python\nprint("a\\n\\nb")\n```\n'
    assert run_page(code + before) == code + after


@pages
def test_links_resolve(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            slugs = [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_reference_lists_everything_public():
    text = (ROOT / "docs" / "reference.rst").read_text(encoding="utf-8")
    public = {*cv.__all__, *(f"sklearn.{name}" for name in drop_in.__all__)}
    assert public - set(re.findall(r"[\w.]*\w", text)) == set()


def test_docstrings():
    names = [
        m.name
        for m in pkgutil.walk_packages(cv.__path__, "gpu_clustval.")
        if "__main__" not in m.name and ("dask" not in m.name or importlib.util.find_spec("dask"))
    ]
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"np": np})
        for name in ["gpu_clustval", *names]
    ]
    assert (
        sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)
    )


def list_outputs(notebook):
    """Yield each output's text and MIME types."""
    for cell in notebook["cells"]:
        for output in cell.get("outputs", []):
            mime_types = output.get("data") or {"text/plain": output["text"]}
            yield "".join(mime_types["text/plain"]), set(mime_types)


def test_notebook_outputs_are_current():
    require_library("nbclient")
    shipped = list(list_outputs(json.loads(NOTEBOOK.read_text(encoding="utf-8"))))
    current = list(list_outputs(examples.run_notebook()))
    assert [mime_types for _, mime_types in shipped] == [mime_types for _, mime_types in current], (
        REFRESH
    )
    for (shown, _), (printed, _) in zip(shipped, current, strict=True):
        assert is_same_output(shown, printed), f"{printed}\n{REFRESH}"
    assert {"text/html", "image/png"} <= set().union(*(mime_types for _, mime_types in current))


def test_scores_are_logged_to_mlflow(example_directory):
    require_library("mlflow")
    environment = {**os.environ, "MLFLOW_DISABLE_TELEMETRY": "true"}
    subprocess.run([sys.executable, "examples/log_to_mlflow.py"], check=True, env=environment)
    with closing(sqlite3.connect("mlflow.db")) as store:
        logged = dict(store.execute("SELECT key, value FROM metrics"))
    assert logged == pytest.approx(
        cv.evaluate(np.load("examples/digits.npy"), np.load("examples/digits_labels.npy")).scores
    )
