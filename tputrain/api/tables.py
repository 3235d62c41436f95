"""Renders results as HTML tables for notebooks. All text is escaped, since users supply it."""

import html
from typing import Any

_MOST_ROWS = 50


def as_html(value: Any) -> str:
    if isinstance(value, dict):
        return _table([f"<th>{_text(k)}</th><td>{as_html(v)}</td>" for k, v in value.items()])
    if isinstance(value, list) and value and isinstance(value[0], dict):
        shown = value[:_MOST_ROWS]
        columns = list(dict.fromkeys(key for row in shown for key in row))
        rows = ["".join(f"<td>{as_html(row.get(key))}</td>" for key in columns) for row in shown]
        return _table(
            ["".join(f"<th>{_text(key)}</th>" for key in columns), *rows]
        ) + _omitted_note(value)
    if isinstance(value, list):
        return ", ".join(map(as_html, value[:_MOST_ROWS])) + _omitted_note(value)
    if isinstance(value, str) and "\n" in value:
        return f"<pre>{_text(value)}</pre>"
    if value is None:
        return "–"
    return f"{value:.4g}" if isinstance(value, float) else _text(value)


def wrap_in_iframe(page: str) -> str:
    """Wraps an HTML page in an iframe, to isolate the page from the notebook's styles."""
    style = "width: 100%; height: 800px; border: 0"
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="{style}"></iframe>'


def _table(rows: list[str]) -> str:
    # The classes keep MathJax from reading what lies between two dollar signs.
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'


def _omitted_note(items: list) -> str:
    return f" and {len(items) - _MOST_ROWS:,} more" if len(items) > _MOST_ROWS else ""


def _text(value: object) -> str:
    return html.escape(str(value))
