"""Copy each entry of shared_docstrings.txt into the docstrings that contain its heading.

The text is maintained in one file, and copied into the source so that editors show it. Text after
a blank line in an entry is specific to that function, and is kept. With --check, nothing is
written, and a stale file is an error.
"""

import argparse
import re
import sys
import textwrap
from pathlib import Path

CI_DIRECTORY = Path(__file__).parent
LINE_LENGTH = 100


def read_shared_entries() -> dict[str, str]:
    text = (CI_DIRECTORY / "shared_docstrings.txt").read_text(encoding="utf-8")
    entries = re.findall(r"^(\S.*)\n((?: .*\n)+)", text, re.MULTILINE)
    return {heading: " ".join(description.split()) for heading, description in entries}


def fill_docstrings(source: str, entries: dict[str, str]) -> str:
    headings = "|".join(map(re.escape, entries))
    entry = re.compile(rf"^( +)({headings})\n(?:\1 .*\n)*", re.MULTILINE)

    def fill_entry(match: re.Match[str]) -> str:
        margin, heading = match.groups()
        indent = margin + "    "
        description = textwrap.fill(
            entries[heading], LINE_LENGTH, initial_indent=indent, subsequent_indent=indent
        )
        return f"{margin}{heading}\n{description}\n"

    return re.sub(r'""".*?"""', lambda doc: entry.sub(fill_entry, doc[0]), source, flags=re.DOTALL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="by default, the whole package")
    parser.add_argument("--check", action="store_true", help="report stale files; write nothing")
    arguments = parser.parse_args()
    entries, stale_count = read_shared_entries(), 0
    for path in arguments.paths or sorted((CI_DIRECTORY.parent / "gpu_clustval").rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        if (filled := fill_docstrings(source, entries)) == source:
            continue
        if arguments.check:
            stale_count += 1
            print(f"{path} differs from the shared text: run python .ci/docstrings.py")
        else:
            path.write_text(filled, encoding="utf-8")
    return int(stale_count > 0)


if __name__ == "__main__":
    sys.exit(main())
