"""Regenerate the API reference, the manual's tables and the speedup plot."""

import re
from pathlib import Path

from docs import result_tables, speed_tables
from docs.api_page import render_api_page

ROOT = Path(__file__).parents[1]
API_PATH = ROOT / "docs" / "api.md"
TABLES = result_tables.TABLES | speed_tables.TABLES
_TABLE_PATTERN = re.compile(r"<!-- table: (\w+) -->\n(?:\|.*\n)*")


def render_table(name):
    """Return the table `name` as Markdown, after the comment that marks it as generated."""
    header, *rows = TABLES[name]()
    lines = (f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))
    return f"<!-- table: {name} -->\n{''.join(lines)}"


def render_pages():
    """Yield each page's path, and its text with the generated parts up to date."""
    yield API_PATH, render_api_page()
    for path in (ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {API_PATH})):
        text = path.read_text(encoding="utf-8")
        yield path, _TABLE_PATTERN.sub(lambda match: render_table(match[1]), text)


if __name__ == "__main__":
    for path, text in render_pages():
        path.write_text(text, encoding="utf-8")
    speed_tables.plot_speedups(ROOT / "docs" / "speed.png")
