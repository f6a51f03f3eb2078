"""Rewrite the outputs in the manual and the notebook: `python -m tests.docs.refresh [FILE ...]`."""

import sys
from pathlib import Path

from tests.docs.examples import NOTEBOOK, PAGES, run_notebook, run_page


def refresh_file(path):
    before = path.read_text(encoding="utf-8")
    if path == NOTEBOOK:
        import nbformat

        after = nbformat.writes(run_notebook()) + "\n"
    else:
        after = run_page(before)
    if after != before:
        path.write_text(after, encoding="utf-8")
        print(f"Rewrote {path.name}")


if __name__ == "__main__":
    for path in [Path(name).resolve() for name in sys.argv[1:]] or [*PAGES, NOTEBOOK]:
        refresh_file(path)
