"""Renders sections and figures as terminal text, a notebook cell or a standalone HTML page."""

import base64
import hashlib
import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from gpu_clustval._rendering.formatting import escape_control_characters, truncate_text
from gpu_clustval._rendering.table import (
    NO_MATHJAX,
    Columns,
    Table,
    escape_html,
    format_html_table,
    format_text_table,
)

LINE_WIDTH = 98
MAX_SCREEN_ROWS, MAX_PAGE_ROWS = 25, 2000
MAX_BODY_BYTES = 1_750_000  # for the figures, and then as many table rows as fit
MAX_LINES, MAX_LINE_LENGTH = 50, 2000

Severity = Literal["plain", "ok", "warning", "critical"]


@dataclass(frozen=True)
class Section:
    heading: str
    lines: Sequence[str] = ()
    table: Table | None = None
    columns: Columns = field(default_factory=dict)
    summary: str = ""  # a paragraph before `lines`
    severity: Severity = "plain"  # sets the color of a verdict

    @property
    def legend(self) -> Columns:
        names = self.table.columns if self.table else ()
        columns = {name: self.columns[name] for name in names if name in self.columns}
        return {name: column for name, column in columns.items() if column.description}

    def describe_truncation(self, n_shown: int) -> list[str]:
        n_rows = len(self.table or ())
        return [f"The first {n_shown:,} of {n_rows:,} rows are shown."] if n_rows > n_shown else []


class Figure(NamedTuple):
    heading: str
    svg: str
    caption: str


def render_text(section: Section) -> str:
    lines = [*_wrap_text(section.summary), *map(escape_control_characters, section.lines)]
    if section.table:
        lines += format_text_table(section.table[:MAX_SCREEN_ROWS], section.columns, LINE_WIDTH)
    lines += section.describe_truncation(MAX_SCREEN_ROWS)
    for name, column in section.legend.items():
        lines += _wrap_text(f"* {name}: {column.description}", indent="  ")
    heading = escape_control_characters(section.heading)
    return "\n".join([heading, *(f"  {line}".rstrip() for line in lines)])


def _wrap_text(text: str, indent: str = "") -> list[str]:
    text = escape_control_characters(text)
    return textwrap.wrap(text, LINE_WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def render_cell(kind: str, sections: Sequence[Section], figures: Sequence[Figure]) -> str:
    """Return HTML for a notebook. It has no script, and its styles are scoped to its own class."""
    style, body = _read_asset("result.css"), _render_body(kind, sections, figures, MAX_SCREEN_ROWS)
    return f'<div class="clustval {NO_MATHJAX}"><style>{style}</style>\n{body}</div>'


def render_page(
    title: str, kind: str, sections: Sequence[Section], figures: Sequence[Figure]
) -> str:
    """Return a page whose content security policy allows only its own style and script."""
    style, script = _read_asset("page.css") + _read_asset("result.css"), _read_asset("page.js")
    return _read_asset("page.html").format(
        style=style,
        style_hash=_compute_hash(style),
        script=script,
        script_hash=_compute_hash(script),
        title=html.escape(escape_control_characters(truncate_text(title, MAX_LINE_LENGTH))),
        kind="" if title == kind else kind,
        body=_render_body(kind, sections, figures, MAX_PAGE_ROWS),
    )


def _read_asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text("utf-8")


def _compute_hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _render_body(
    kind: str, sections: Sequence[Section], figures: Sequence[Figure], max_rows: int
) -> str:
    figure_html = "".join(
        f"<figure>{_render_tag('h3', heading)}{svg}{_render_tag('figcaption', caption)}</figure>"
        for heading, svg, caption in figures
    )
    row_counts = [min(len(section.table or ()), max_rows) for section in sections]
    row_bytes = (MAX_BODY_BYTES - len(figure_html.encode())) / max(sum(row_counts), 1)
    verdict, *details = (
        _render_section(section, kind, n_rows, row_bytes * n_rows)
        for section, n_rows in zip(sections, row_counts, strict=True)
    )
    parts = [
        f'<section class="verdict {sections[0].severity}">{verdict}</section>',
        f'<div class="figures">{figure_html}</div>' if figures else "",
        *(f"<section>{section}</section>" for section in details),
    ]
    return "\n".join(parts)


def _render_section(section: Section, kind: str, max_rows: int, max_bytes: float) -> str:
    parts = [_render_tag("h2", "Verdict" if section.heading == kind else section.heading)]
    if section.summary:
        parts.append(_render_tag("p", section.summary))
    lines = list(section.lines[:MAX_LINES])
    if len(section.lines) > MAX_LINES:
        lines.append(f"And {len(section.lines) - MAX_LINES:,} more.")
    if lines:
        parts.append(f"<ul>{''.join(_render_tag('li', line) for line in lines)}</ul>")
    if columns := section.legend.values():
        entries = [_render_tag("dt", c.title) + _render_tag("dd", c.description) for c in columns]
        parts.append(f"<dl>{''.join(f'<div>{entry}</div>' for entry in entries)}</dl>")
    if section.table:
        table, n_shown = format_html_table(section.table[:max_rows], section.columns, max_bytes)
        parts.append(f'<div class="table" tabindex="0">{table}</div>')
        parts += [_render_tag("p", note) for note in section.describe_truncation(n_shown)]
    return "\n".join(parts)


def _render_tag(tag: str, text: str) -> str:
    return f"<{tag}>{escape_html(truncate_text(text, MAX_LINE_LENGTH))}</{tag}>"
