"""Draws docs/performance.svg from the tables of docs/performance.md: a dot for each ratio."""

import math
import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
WIDTH, LEFT, RIGHT, TOP, ROW = 860, 250, 30, 50, 40
TICKS = (0.5, 1, 2, 4, 8)
LOWEST, HIGHEST = 0.35, 10.0
AHEAD, BEHIND, INK, FAINT = "#1f6f8b", "#c0392b", "#222", "#777"


@dataclass(order=True)
class Figure:
    ratio: float
    case: str


def read_sections(page: str) -> dict[str, list[Figure]]:
    sections: dict[str, list[Figure]] = {}
    heading, has_ratios = "", False
    for line in page.splitlines():
        if line.startswith("#"):
            heading = line.lstrip("# ")
        has_ratios = line.startswith("|") and (has_ratios or "| Ratio |" in line)
        row = re.match(r"\| ([^|]+) \| ([\d.]+) \|", line)
        if has_ratios and row:
            sections.setdefault(heading, []).append(Figure(float(row[2]), row[1]))
    return sections


def x_of(ratio: float) -> float:
    share = math.log(min(max(ratio, LOWEST), HIGHEST) / LOWEST) / math.log(HIGHEST / LOWEST)
    return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)


def text(x: float, y: float, words: str, anchor: str, colour: str = INK, size: int = 13) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-size="{size}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'


def draw(sections: dict[str, list[Figure]]) -> str:
    bottom = TOP + ROW * len(sections)
    title = f"Advantage over the better peer: a dot for each case, up to {HIGHEST:g}x, with the worst named"
    parts = ['<rect width="100%" height="100%" fill="#fff"/>', text(WIDTH / 2, 24, title, "middle")]
    for tick in TICKS:
        x, colour = x_of(tick), INK if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x} {TOP - 8}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x, bottom + 18, f"{tick}x", "middle"))
    for index, (heading, figures) in enumerate(sections.items()):
        y, worst = TOP + ROW * index + 12, min(figures)
        parts.append(text(LEFT - 16, y + 4, heading, "end"))
        for figure in figures:
            colour = AHEAD if figure.ratio >= 1 else BEHIND
            parts.append(f'<circle cx="{x_of(figure.ratio)}" cy="{y}" r="5" fill="{colour}" opacity=".6"/>')
        parts.append(text(x_of(worst.ratio), y + 19, f"{worst.case}, {worst.ratio:g}x", "middle", FAINT, 11))
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" font-family="sans-serif"'
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw(read_sections((DOCS / "performance.md").read_text())))
