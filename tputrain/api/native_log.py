"""Picks the useful lines from native libraries' output, to explain a crash."""

import re

_MOST_LINES = 40
# An INFO line of absl's or TensorFlow's C++ logging, or absl's remark on such lines.
_ROUTINE = re.compile(r"I\d{4} |[-\d]+ [\d:.]+: I |WARNING: All log messages before absl")


def crash_details(output: bytes) -> str:
    """Returns the log's relevant lines as a paragraph for a crash message, or ""."""
    lines = output.decode(errors="backslashreplace").splitlines()
    lines = [line for line in lines if line.strip() and not _ROUTINE.match(line)]
    if not lines:
        return ""
    return "\n".join([" The last output of native libraries:", *lines[-_MOST_LINES:]])
