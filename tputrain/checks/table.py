"""Formats the outcomes of preflight's checks for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from tputrain.api.results import CheckOutcome

_WIDTH = 100


def format_table(checks: Sequence[CheckOutcome]) -> str:
    """Returns one row for each check, followed by a summary line."""
    name_width = max(len(check.name) for check in checks)
    lines = []
    for check in checks:
        lines += _row_lines(check, name_width)
    return "\n".join([*lines, "", _summary(checks)])


def _row_lines(check: CheckOutcome, name_width: int) -> list[str]:
    status = "FAILED" if check.status == "failed" else check.status
    prefix = f"{check.name:<{name_width}}  {status:<7}  "
    paragraphs = check.detail.splitlines()
    if check.fix:
        paragraphs += f"Fix: {check.fix}".splitlines()
    # Paths and flags are never split across lines, so that they can be copied.
    wrapper = textwrap.TextWrapper(
        _WIDTH - len(prefix), break_long_words=False, break_on_hyphens=False
    )
    lines = []
    for paragraph in paragraphs:
        for line in wrapper.wrap(paragraph):
            lines.append(prefix + line)
            prefix = " " * len(prefix)
    return lines


def _summary(checks: Sequence[CheckOutcome]) -> str:
    num_failed = sum(check.status == "failed" for check in checks)
    skipped = [check.name for check in checks if check.status == "skipped"]
    summary = f"{num_failed} check(s) failed" if num_failed else "No check failed"
    if skipped:
        summary += f", and {len(skipped)} did not run: {', '.join(skipped)}"
    return f"{summary}."
