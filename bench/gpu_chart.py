"""Draws the first table of docs/performance.md, so that the figures are kept in one place: python bench/gpu_chart.py"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
WIDTH, LEFT, UNIT, TOP, ROW = 760, 230, 195, 48, 26
_ROW = re.compile(r"^\| ([^|]+) \| [\d.]+ \| [\d.]+ \| \*\*([\d.]+)\*\* \|", re.MULTILINE)


def chart(rows: list[tuple[str, float]]) -> str:
    bottom = TOP + ROW * len(rows)
    shapes = [
        f'<rect width="{WIDTH}" height="{bottom + 34}" fill="#fff"/>',
        '<text x="16" y="26" font-weight="600" font-size="15">Times faster than compiled, graphed diffusers</text>',
    ]
    for index, (name, ratio) in enumerate(rows):
        y = TOP + ROW * index
        shapes += [
            f'<text x="{LEFT - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{UNIT}" height="19" fill="#c9d1d9"/>',
            f'<rect x="{LEFT + UNIT}" y="{y}" width="{(ratio - 1) * UNIT:.1f}" height="19" fill="#2f7fd0"/>',
            f'<text x="{LEFT + ratio * UNIT + 8:.1f}" y="{y + 14}">{ratio:.2f}x</text>',
        ]
    key = "Grey is compiled diffusers' speed, and blue is what Impasto adds."
    shapes.append(f'<text x="{LEFT}" y="{bottom + 18}" fill="#59636e">{key}</text>')
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#1c2128"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 34}" {style}>'
    return "\n".join([head, *shapes, "</svg>\n"])


if __name__ == "__main__":
    paragraphs = (DOCS / "performance.md").read_text("utf-8").split("\n\n")
    found = _ROW.findall(next(text for text in paragraphs if text.startswith("|")))
    (DOCS / "images/gpu.svg").write_text(chart([(name, float(ratio)) for name, ratio in found]))
