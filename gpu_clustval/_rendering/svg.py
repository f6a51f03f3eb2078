"""The figures of a page, as inline SVG of bounded size. Text inherits the page's color."""

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np

from gpu_clustval._rendering import charts
from gpu_clustval._rendering.charts import BLUE, GRAY, GREEN, LIGHT_BLUE, ORANGE, RED, Band, Curve
from gpu_clustval._rendering.formatting import (
    abbreviate_name,
    escape_control_characters,
    format_count,
    format_number,
    format_percent,
)

PALETTE = [BLUE, ORANGE, GREEN, RED, "#a06cd5", "#e377c2", "#22bfd0", "#a5714e", "#9db82a"]
PALETTE += ["#5b63e6", "#c9356e", "#d9c27a"]
WIDTH = HEIGHT = 380  # about a phone's width, so that text is not scaled down there
PLOT_RIGHT = WIDTH - 14
FONT_SIZE, CHARACTER_WIDTH = 11, 6.5
FOREGROUND = "currentColor"
N_SHADES = 12
MAX_TOOLTIP_ROWS, MAX_ANNOTATED_ROWS = 30, 8  # of a heatmap


@dataclass(frozen=True)
class _LinearScale:
    """Maps the values [low, high] to the pixels [start, stop]."""

    low: float
    high: float
    start: float
    stop: float
    min_step: float = 1e-300  # between ticks

    def __call__(self, values: np.ndarray | float) -> np.ndarray:
        fractions = (np.asarray(values, float) - self.low) / (self.high - self.low or 1)
        return self.start + fractions * (self.stop - self.start)

    def compute_ticks(self) -> list[float]:
        """Return up to eight multiples of 1, 2 or 5 times a power of ten."""
        raw_step = max((self.high - self.low) / 7, self.min_step)
        power = 10.0 ** math.floor(math.log10(raw_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= raw_step)
        first, last = math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9)
        return [step * i for i in range(first, last + 1)]


def _make_element(tag: str, content: str = "", /, tooltip: Any = "", **attributes: Any) -> str:
    """`content` is markup, and is not escaped. `tooltip` and the attributes are."""
    tokens = [tag]
    for name, value in attributes.items():
        text = f"{value:.1f}" if isinstance(value, float | np.ndarray) else str(value)
        tokens.append(f'{name.replace("_", "-")}="{html.escape(text)}"')
    if tooltip:
        content += f"<title>{html.escape(abbreviate_name(tooltip, 80))}</title>"
    return f"<{' '.join(tokens)}>{content}</{tag}>"


def _make_svg(description: str, height: float, parts: Iterable[str]) -> str:
    attributes = {"role": "img", "aria_label": description, "viewBox": f"0 0 {WIDTH} {height:.0f}"}
    return _make_element("svg", "".join(parts), font_size=FONT_SIZE, fill=FOREGROUND, **attributes)


def _draw_text(x: Any, y: Any, label: str, anchor: str = "middle", **attributes: Any) -> str:
    """Draw text that is vertically centered on `y`."""
    content = html.escape(escape_control_characters(label))
    return _make_element("text", content, x=x, y=y, dy=".35em", text_anchor=anchor, **attributes)


def _measure_margin(names: Sequence[str], max_length: int = 16) -> float:
    return 10 + CHARACTER_WIDTH * max(len(abbreviate_name(name, max_length)) for name in names)


def _format_points(xs: Iterable[float], ys: Iterable[float]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))


def _draw_line(x1: object, y1: object, x2: object, y2: object, color: str | None = None) -> str:
    """Draw a grid line or, if `color` is given, a dashed reference line."""
    style = {"stroke_dasharray": "5 3", "stroke_width": "1.4"} if color else {"opacity": "0.15"}
    return _make_element("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=color or FOREGROUND, **style)


def _format_value(value: float, is_fraction: bool) -> str:
    return format_percent(value) if is_fraction else format_number(value)


def _format_tick(value: float, is_fraction: bool = False) -> str:
    return f"{100 * value:,.6g}%" if is_fraction else f"{value:,.6g}"


def _draw_x_axis(
    x: _LinearScale, top: float, bottom: float, label: str, is_fraction: bool = False
) -> list[str]:
    """Draw grid lines, ticks and a label, using 36 pixels below `bottom`."""
    parts = [_draw_text((x.start + x.stop) / 2, bottom + 28, label, opacity="0.75")]
    for tick in x.compute_ticks():
        parts.append(_draw_line(x(tick), top, x(tick), bottom))
        parts.append(_draw_text(x(tick), bottom + 11, _format_tick(tick, is_fraction)))
    return parts


def draw_silhouettes(bands: Sequence[Band], score: float) -> str:
    """Draw each band's values in descending order. Its height grows with its size."""
    top, bottom = 18, HEIGHT - 36
    sizes = np.array([band.size for band in bands])
    min_height = FONT_SIZE + 1
    heights = min_height + (bottom - top - min_height * len(bands)) * sizes / sizes.sum()
    outlines = [charts.sample_descending(band.values, 60) for band in bands]
    values = np.concatenate([*outlines, [-0.1, 0.5]])
    left = _measure_margin([band.name for band in bands])
    x = _LinearScale(values.min(), values.max(), left, PLOT_RIGHT)
    parts = _draw_x_axis(x, top, bottom, "silhouette")
    starts = top + heights.cumsum() - heights
    for band, outline, start, height, color in zip(
        bands, outlines, starts, heights, cycle([BLUE, LIGHT_BLUE])
    ):
        ys = np.linspace(start + 1, start + height - 1, len(outline) + 1).repeat(2)
        tooltip = f"{abbreviate_name(band.name, 40)}: {format_count(band.size, 'row')}"
        for side, fill in ((outline.clip(min=0), color), (outline.clip(max=0), RED)):
            corners = _format_points(x(np.pad(side.repeat(2), 1)), ys)
            parts.append(_make_element("polygon", tooltip=tooltip, points=corners, fill=fill))
        parts.append(_draw_text(left - 6, start + height / 2, abbreviate_name(band.name), "end"))
    parts.append(_draw_line(x(score), top - 3, x(score), bottom, FOREGROUND))
    parts.append(_draw_text(min(float(x(score)), WIDTH - 38), 7, f"mean {format_number(score)}"))
    return _make_svg("The silhouette of each cluster's rows", HEIGHT, parts)


def draw_cluster_map(coordinates: np.ndarray, codes: np.ndarray, names: Sequence[str]) -> str:
    """Draw a scatter plot in which the largest clusters each have a color and a marker.

    A marker shows its cluster's name if all names are short, and otherwise a letter of the legend.
    The other clusters are gray, with tooltips. Code `len(names)` is noise.
    """
    # Both axes share a scale from quantiles, and outliers are clipped to the frame.
    low, high = np.quantile(coordinates, [0.005, 0.995], axis=0)
    pixels = 0.9 * WIDTH * (coordinates - (low + high) / 2) / ((high - low).max() or 1)
    pixels = (WIDTH / 2 + pixels).clip(4, WIDTH - 4)
    counts = np.bincount(codes, minlength=len(names) + 1)
    order = (-counts[:-1]).argsort(kind="stable")[: np.count_nonzero(counts[:-1])].tolist()
    colors = dict(zip(order, PALETTE, strict=False))
    size = float(np.clip(150 / np.sqrt(len(codes)), 3.5, 8))
    parts = [_make_element("rect", width=WIDTH, height=HEIGHT, rx=4, fill=GRAY, opacity="0.07")]
    parts.append(_draw_dots(pixels[codes == len(names)], FOREGROUND, size / 1.8, "noise"))
    for code in reversed(order):  # the largest are drawn last, on top
        color, tooltip = colors.get(code, f"{GRAY}66"), abbreviate_name(names[code], 40)
        parts.append(_draw_dots(pixels[codes == code], color, size, tooltip))
    needs_letters = any(len(escape_control_characters(names[code])) > 2 for code in colors)
    centers, legend = np.empty((0, 2)), []
    for (code, color), letter in zip(colors.items(), "ABCDEFGHIJKL", strict=False):
        # Mark a member, since the median may lie between two modes, and avoid earlier markers.
        members = pixels[codes == code]
        candidates = np.vstack([members, members - 14, members + 14]).clip(10, WIDTH - 10)
        n_overlaps = (np.linalg.norm(candidates[:, None] - centers, axis=2) < 19).sum(axis=1)
        offsets = np.linalg.norm(candidates - np.median(members, axis=0), axis=1)
        centers = np.vstack([centers, candidates[np.lexsort([offsets, n_overlaps])[0]]])
        x, y = centers[-1]
        parts.append(_draw_marker(x, y, color, letter if needs_letters else names[code]))
        legend += [(color, letter, names[code])] if needs_letters else []
    if len(order) > len(colors):
        legend.append((GRAY, "", format_count(len(names) - len(colors), "other cluster")))
    if counts[-1]:
        legend.append((FOREGROUND, "•", "noise"))
    for index, (color, letter, name) in enumerate(legend):
        x, y = 10 + index % 2 * WIDTH / 2, HEIGHT + 16 + 21 * (index // 2)
        parts.append(_draw_marker(x, y, color, letter))
        parts.append(_draw_text(x + 14, y, abbreviate_name(name, 25), "start"))
    height = HEIGHT + 6 + 21 * math.ceil(len(legend) / 2)
    return _make_svg("A scatter plot of sampled rows by cluster", height, parts)


def _draw_marker(x: float, y: float, color: str, label: str) -> str:
    style = {"fill": "#fff" if label else color, "stroke": color, "stroke_width": "2.5"}
    return _make_element("circle", cx=x, cy=y, r=8, **style) + _draw_text(x, y, label, fill="#111")


def _draw_dots(pixels: np.ndarray, color: str, size: float, tooltip: str) -> str:
    path = "".join(f"M{x:.1f} {y:.1f}h0" for x, y in pixels)
    style = {"stroke_width": size, "stroke_linecap": "round", "opacity": "0.8"}
    return _make_element("path", tooltip=tooltip, d=path, stroke=color, **style)


def draw_heatmap(
    matrix: np.ndarray, names: Sequence[str], low: float, high: float, label: str
) -> str:
    """Draw a square matrix without its diagonal, in shades from `low` to `high`."""
    names = [abbreviate_name(name) for name in names]
    count, margin = len(matrix), _measure_margin(names)
    side = min(WIDTH - margin - 2, HEIGHT - margin - 30)
    cell = side / count
    shades = _LinearScale(low, high, 0, N_SHADES)(np.nan_to_num(matrix.clip(low, high))).round()
    parts = [_make_element("rect", x=margin, width=side, height=side, fill=GRAY, opacity="0.07")]
    np.fill_diagonal(shades, 0)
    for shade in range(1, N_SHADES + 1):
        path = "".join(f"M{j} {i}h1v1h-1z" for i, j in np.argwhere(shades == shade))
        transform = f"translate({margin}) scale({cell})"
        parts.append(_make_element("path", d=path, transform=transform, **_get_shade_style(shade)))
    centers = cell * (np.arange(count) + 0.5)
    parts.append(_make_element("path", d=f"M{margin} 0l{side} {side}", stroke=GRAY, opacity="0.4"))
    for i in charts.select_ticks(centers, FONT_SIZE - 2):
        name, size = names[i], FONT_SIZE if cell >= FONT_SIZE else FONT_SIZE - 2
        rotation = f"translate({margin + centers[i]:.1f} {side + 5:.1f}) rotate(-90)"
        parts.append(_draw_text(margin - 5, centers[i], name, "end", font_size=size))
        parts.append(_draw_text(0, 0, name, "end", font_size=size, transform=rotation))
    pairs = np.argwhere(~np.eye(count, dtype=bool)).tolist() if count <= MAX_TOOLTIP_ROWS else []
    for i, j in pairs:
        if count <= MAX_ANNOTATED_ROWS:
            parts.append(_draw_text(margin + centers[j], centers[i], f"{matrix[i, j]:z.2f}"))
        tooltip = f"{names[i]} and {names[j]}: {format_number(matrix[i, j])}"
        box = {"x": margin + cell * j, "y": cell * i, "width": cell, "height": cell}
        parts.append(_make_element("rect", tooltip=tooltip, opacity=0, **box))
    y = HEIGHT - 14
    for shade in range(N_SHADES + 1):
        box = {"x": 200 + 9 * shade, "y": y - 5, "width": 9, "height": 10}
        parts.append(_make_element("rect", **box, **_get_shade_style(shade)))
    parts.append(_draw_text(195, y, f"{label}: {format_number(low)}", "end"))
    parts.append(_draw_text(322, y, format_number(high), "start"))
    return _make_svg(f"The {label} of each pair", HEIGHT, parts)


def _get_shade_style(shade: int) -> dict[str, str]:
    return {"fill": BLUE, "opacity": f"{shade / N_SHADES:.2f}"}


def draw_bar_chart(
    names: Sequence[str],
    values: np.ndarray,
    colors: Sequence[str],
    label: str,
    high: float = 1,
    thresholds: Sequence[float] = (),
    is_fraction: bool = False,
) -> str:
    """Draw values from 0 to `high`. `thresholds` are drawn as dashed lines."""
    step = float(np.clip(320 / len(names), FONT_SIZE + 2, 28))
    left, bottom = _measure_margin(names, 26), step * len(names)
    x = _LinearScale(0, high, left, WIDTH - 42)
    parts = _draw_x_axis(x, 0, bottom, label, is_fraction)
    for i, (name, value, color) in enumerate(zip(names, values, colors, strict=True)):
        y, length = step * (i + 0.5), x(np.nan_to_num(value).clip(0)) - left
        box = {"x": left, "y": y - 0.36 * step, "width": length, "height": 0.72 * step}
        parts.append(_make_element("rect", tooltip=name, fill=color, **box))
        parts.append(_draw_text(left - 6, y, abbreviate_name(name, 26), "end"))
        parts.append(_draw_text(WIDTH, y, _format_value(value, is_fraction), "end"))
    parts += [_draw_line(x(value), 0, x(value), bottom, FOREGROUND) for value in thresholds]
    return _make_svg(label, bottom + 36, parts)


def draw_line_chart(curve: Curve) -> str:
    top, bottom = 18, 190
    low, high = curve.y_range
    y = _LinearScale(low, high + 0.06 * (high - low), bottom, top)
    ticks = {tick: _format_tick(tick, curve.is_fraction) for tick in y.compute_ticks()}
    left = _measure_margin(list(ticks.values()))
    x = _LinearScale(curve.x.min() - 0.4, curve.x.max() + 0.4, left, PLOT_RIGHT, min_step=1)
    parts = _draw_x_axis(x, top, bottom, curve.x_label)
    for tick, name in ticks.items():
        parts.append(_draw_line(left, y(tick), PLOT_RIGHT, y(tick)))
        parts.append(_draw_text(left - 6, y(tick), name, "end"))
    for status, threshold in curve.thresholds.items():
        if (level := y(threshold)) >= top:
            parts.append(_draw_line(left, level, PLOT_RIGHT, level, charts.STATUS_COLORS[status]))
            parts.append(_draw_text(left + 3, level - 7, status, "start", opacity="0.75"))
    if (selected_x := curve.selected_x) is not None:
        parts.append(_draw_line(x(selected_x), top - 3, x(selected_x), bottom, FOREGROUND))
        parts.append(_draw_text(min(float(x(selected_x)), WIDTH - 38), 7, f"chosen: {selected_x}"))
    indices = np.flatnonzero(np.isfinite(curve.y))
    xs, ys, colors = x(curve.x[indices]), y(curve.y[indices]), curve.colors
    if curve.interval is not None:
        lows, highs = y(np.where(np.isfinite(curve.interval), curve.interval, curve.y)[:, indices])
        outline = _format_points([*xs, *xs[::-1]], [*lows, *highs[::-1]])
        parts.append(_make_element("polygon", points=outline, fill=BLUE, opacity="0.2"))
    line = _format_points(xs, ys)
    parts.append(_make_element("polyline", points=line, fill="none", stroke=BLUE, stroke_width=1.5))
    for i, cx, cy in zip(indices, xs, ys, strict=True):
        value = _format_value(curve.y[i], curve.is_fraction)
        dot = {"cx": cx, "cy": cy, "r": 3.5 if len(xs) < 50 else 2, "fill": colors[i]}
        parts.append(_make_element("circle", tooltip=f"{curve.x[i]}: {value}", **dot))
    return _make_svg(f"{curve.title} by {curve.x_label}", bottom + 36, parts)
