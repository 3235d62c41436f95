"""Lays out the tables in commands' descriptions of their results."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], align_right: bool = False) -> str:
    """Returns the rows as text, in columns. The first column is always aligned to the left."""
    columns = zip(*rows, strict=True)
    widths = [max(map(len, column)) for column in columns]
    pad = str.rjust if align_right else str.ljust
    lines = []
    for row in rows:
        cells = [pad(cell, width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
