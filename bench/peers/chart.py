"""Draws the times of several libraries as an SVG chart, with a panel for each workload."""

from collections.abc import Mapping
from html import escape

COLUMNS = 3
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH = 290, 96, 122
MARGIN, HEADER, ROW = 12, 50, 19
OURS, THEIRS = "#0072b2", "#b0b7bf"


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def _panel(left: int, top: int, title: str, times: Mapping[str, float]) -> list[str]:
    """A bar's length is its speed, so the fastest library has the longest."""
    parts = [_text(left, top + 13, title, ' font-weight="bold"')]
    for row, name in enumerate(sorted(times, key=times.__getitem__), start=1):
        x, y = left + LABEL_WIDTH, top + ROW * row + 2
        width = BAR_WIDTH * min(times.values()) / times[name]
        color = OURS if name == "flexattn" else THEIRS
        parts += [
            _text(x - 6, y + 11, name, ' text-anchor="end"'),
            f'<rect x="{x}" y="{y}" width="{width:.1f}" height="14" fill="{color}"/>',
            _text(x + width + 5, y + 11, f"{figure(times[name] * 1e3)} ms"),
        ]
    return parts


def svg(machine: str, seconds: Mapping[str, Mapping[str, float]]) -> str:
    """`seconds` has, for each workload's title, each library's time."""
    panel_height = ROW * (max(map(len, seconds.values()), default=0) + 2)
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = HEADER + panel_height * -(-len(seconds) // COLUMNS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(MARGIN, 20, f"Speed of one call on {machine}", ' font-size="15" font-weight="bold"'),
        _text(MARGIN, 38, "A longer bar is faster. Each library runs in its fastest set-up."),
    ]
    for index, (title, times) in enumerate(seconds.items()):
        row, column = divmod(index, COLUMNS)
        parts += _panel(MARGIN + column * PANEL_WIDTH, HEADER + row * panel_height, title, times)
    return "\n".join([*parts, "</svg>\n"])
