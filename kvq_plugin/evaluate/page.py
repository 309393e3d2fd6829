"""The frame of a report: one HTML page that loads nothing."""

import re
from collections.abc import Iterable, Sequence
from html import escape

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
td, th { padding: .3rem .9rem; text-align: right; border-bottom: 1px solid #ccc }
td:first-child, th:first-child { text-align: left; padding-left: 0 }
td:first-child, th:first-child { position: sticky; left: 0; background: Canvas }
table { border-collapse: collapse; display: block; overflow-x: auto }
img { width: 100%; max-width: 36rem } h1, p, li { overflow-wrap: anywhere }
h1 { font-size: 1.5rem; line-height: 1.25 } h2 { font-size: 1.15rem } ul { padding-left: 1.2rem }
code { white-space: nowrap }
.verdict { font-size: 1.15rem; font-weight: 600; padding: .5rem .8rem; background: #8882 }
"""


def document(title: str, *markup: str) -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{_STYLE}</style><h1>{escape(title)}</h1>{''.join(markup)}</html>\n"
    )


def paragraph(text: str) -> str:
    return f"<p>{escape(text, quote=False)}</p>"


def headline(text: str) -> str:
    return f'<p class="verdict">{escape(text, quote=False)}</p>'


def bullets(items: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{_with_code(item)}</li>" for item in items) + "</ul>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return f"<table>{_row('th', header)}{''.join(_row('td', row) for row in rows)}</table>"


def _with_code(text: str) -> str:
    """Flags and `commands`, which a browser would otherwise break at a hyphen."""
    return re.sub(r"`([\w ]+)`|(--[a-z-]+)", r"<code>\1\2</code>", escape(text, quote=False))


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
