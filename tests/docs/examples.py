"""Runs the examples of a page or a notebook, and returns it with their current output.

On a page, a `python` block's output is the `text` block right after it. In a `console` block, a
command's output is the lines under it, and a command with none is only run. An output whose last
line is `...` is an excerpt, and keeps its number of paragraphs.
"""

import io
import math
import re
import shlex
import shutil
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
import matplotlib.pyplot as plt

from gpu_clustval._cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples" / "README.md"])
NOTEBOOK = ROOT / "examples" / "choosing_a_clustering.ipynb"

EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"|^```console\n(?P<session>.*?)^```\n",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^\$ gpu-clustval (?P<arguments>.*)\n(?P<output>(?:(?!\$ ).*\n)*)", re.M)
# The backend that ran, and the time of a drift check.
VOLATILE = re.compile(r"\b(?:numpy|cupy)\b|\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:+]*")
DECIMAL = re.compile(r"(-?\d+\.\d+)")
# The monitor's "warning" and "critical".
ALERT_EXIT_CODES = {4, 5}


@contextmanager
def enter_example_directory():
    """Change to a temporary directory that contains a copy of examples/."""
    matplotlib.use("Agg")
    with TemporaryDirectory() as directory, chdir(directory):
        shutil.copytree(ROOT / "examples", "examples")
        yield
    plt.close("all")


def is_same_output(shown, printed):
    """Return whether two outputs differ only in spacing, `VOLATILE` text and the last digit."""
    first, second = (
        DECIMAL.split(" ".join(VOLATILE.sub("", text).split())) for text in (shown, printed)
    )
    return first[::2] == second[::2] and all(
        math.isclose(float(a), float(b), abs_tol=1.5 * 10 ** -len(a.partition(".")[2]))
        for a, b in zip(first[1::2], second[1::2], strict=True)
    )


def _merge_output(shown, printed):
    """Return the output for the page, which is `shown` if that still matches `printed`."""
    printed = re.sub(r" +$", "", printed, flags=re.MULTILINE)
    if shown.endswith("\n...\n"):
        paragraphs = printed.split("\n\n")[: shown.count("\n\n") + 1]
        printed = "\n\n".join(paragraphs).rstrip("\n") + "\n...\n"
    return shown if is_same_output(shown, printed) else printed


def _run_command(match):
    with redirect_stdout(io.StringIO()) as printed:
        status = main(shlex.split(match["arguments"]))
    shown = match["output"]
    assert status == 0 or (shown and status in ALERT_EXIT_CODES), (
        f"exit code {status} from {match[0]}"
    )
    output = _merge_output(shown, printed.getvalue()) if shown else ""
    return f"$ gpu-clustval {match['arguments']}\n{output}"


def run_page(text):
    """Run a page's examples from top to bottom, in one namespace."""
    names = {}

    def run(match):
        if match["session"]:
            return f"```console\n{COMMAND.sub(_run_command, match['session'])}```\n"
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(match["code"], "<example>", "exec"), names)
        output = _merge_output(match["output"] or "", printed.getvalue())
        return f"```python\n{match['code']}```\n" + (f"\n```text\n{output}```\n" if output else "")

    with enter_example_directory():
        return EXAMPLE.sub(run, text)


def run_notebook():
    """Run the notebook in a new kernel."""
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOK, as_version=4)
    with enter_example_directory():
        client = nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.execute(cwd="examples")
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Progress bars appear only on a slow machine.
            cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
    notebook.metadata.language_info = {"name": "python"}
    return notebook
