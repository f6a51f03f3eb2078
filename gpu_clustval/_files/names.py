"""Lookup of user-supplied column names, and their formatting in error messages."""

import re
import shlex
from collections.abc import Collection, Iterable


def find_column(name: str, names: Collection[str]) -> str | None:
    """Return `name` if it is in `names`, or else its one match ignoring case and separators."""
    if name in names:
        return name
    matches = [other for other in names if _normalize_name(other) == _normalize_name(name)]
    return matches[0] if len(matches) == 1 else None


def split_names(lists: Iterable[str], names: Collection[str]) -> list[str]:
    """Return the names in strings such as "a,b,c". A string that is in `names` is not split."""
    return [
        name for text in lists for name in ([text] if find_column(text, names) else text.split(","))
    ]


def format_argument(names: Collection[str]) -> str:
    """Return up to 20 names as a shell-quoted, comma-separated list."""
    argument = shlex.quote(",".join(list(names)[:20]))
    return argument if len(names) <= 20 else f"{argument},..."


def format_names(names: Collection[str]) -> str:
    """Return up to 6 quoted names, and the count of the others."""
    text = ", ".join(repr(name) for name in list(names)[:6])
    return text if len(names) <= 6 else f"{text} and {len(names) - 6:,} more"


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip(" /")
