"""Draws the first table of a Markdown page that compares Rorqual with llama.cpp, as SVG.

python tools/chart.py docs/performance.md > docs/performance.svg

The table has the columns that side_by_side.py prints. Rows that lack either figure are left out.
Each pair of bars is scaled so that llama.cpp's has the same length.
"""

from __future__ import annotations

import argparse
import html
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

Row = dict[str, str]

COLUMNS = {"File", "Test", "Depth", "Sequences", "Rorqual", "llama.cpp"}
WIDTH, BARS_LEFT, LONGEST_BAR, BAR_HEIGHT, LINE = 760, 250, 400, 12, 32
# Each has a contrast of about 4 on white and on a dark page, so the picture needs no background.
GREY, BLUE = "#787f88", "#2b7de9"


def cells(line: str) -> list[str]:
    return [cell.strip(" *").replace("`", "") for cell in line.strip()[1:-1].split("|")]


def read_table(page: str) -> Iterator[Row]:
    lines = itertools.dropwhile(lambda line: not COLUMNS <= set(cells(line)), page.splitlines())
    table = [cells(line) for line in itertools.takewhile(lambda line: line.startswith("|"), lines)]
    file = ""
    for values in table[2:]:
        row = dict(zip(table[0], values, strict=True))
        file = row["File"] or file
        if row["Rorqual"] and row["llama.cpp"]:
            yield row | {"File": file}


def ratio(row: Row) -> float:
    ours, theirs = (float(row[engine].replace(",", "")) for engine in ["Rorqual", "llama.cpp"])
    return ours / theirs


def label(row: Row) -> str:
    test, depth, sequences = row["Test"], row["Depth"], row["Sequences"]
    kind = f"Prompt of {int(test[2:]):,}" if test.startswith("pp") else "Decode"
    if sequences != "1":
        return f"{kind}, {sequences} sequences"
    return kind if depth == "0" else f"{kind} at depth {depth}"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" style="{style}">{html.escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str, words: str) -> str:
    shape = f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
    return shape + text(x + length + 6, y + BAR_HEIGHT - 2, words, f"font-size:12px;fill:{colour}")


def draw(rows: list[Row]) -> str:
    unit, y = LONGEST_BAR / max(1, *map(ratio, rows)), 16
    parts = [
        text(0, y, "Tokens a second"),
        bar(BARS_LEFT, y - 10, BAR_HEIGHT, BLUE, "Rorqual"),
        bar(BARS_LEFT + 90, y - 10, BAR_HEIGHT, GREY, "llama.cpp"),
    ]
    for file, group in itertools.groupby(rows, lambda row: row["File"]):
        parts.append(text(0, y + LINE - 6, file, "font-weight:bold"))
        y += LINE
        for row in group:
            ours = f"{row['Rorqual']} ({ratio(row):.1f}×)"
            parts.append(text(BARS_LEFT - 10, y + 17, label(row), "text-anchor:end"))
            parts.append(bar(BARS_LEFT, y, unit * ratio(row), BLUE, ours))
            parts.append(bar(BARS_LEFT, y + BAR_HEIGHT + 1, unit, GREY, row["llama.cpp"]))
            y += LINE
    frame = f'width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" role="img"'
    font = f'font-family="sans-serif" font-size="13" fill="{GREY}"'
    title = "<title>Tokens a second of Rorqual and llama.cpp</title>"
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font}>', title, *parts, "</svg>"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("page", type=Path)
    page = parser.parse_args().page
    if not (rows := list(read_table(page.read_text()))):
        sys.exit(f"{page} has no table with figures under {', '.join(sorted(COLUMNS))}")
    print(draw(rows))


if __name__ == "__main__":
    main()
