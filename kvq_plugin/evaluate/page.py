"""The frame of a report: one HTML page that loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
td, th { padding: .3rem .9rem; text-align: right; border-bottom: 1px solid #ccc }
td:first-child, th:first-child { text-align: left; padding-left: 0 }
table { border-collapse: collapse; display: block; overflow-x: auto }
img { max-width: 100% } h1, p { overflow-wrap: anywhere }
"""


def document(title: str, *markup: str) -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{_STYLE}</style><h1>{escape(title)}</h1>{''.join(markup)}</html>\n"
    )


def paragraph(text: str) -> str:
    return f"<p>{escape(text, quote=False)}</p>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return f"<table>{_row('th', header)}{''.join(_row('td', row) for row in rows)}</table>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
