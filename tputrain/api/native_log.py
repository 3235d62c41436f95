"""What is worth showing of native libraries' output, once one of them has ended the process."""

import re

_MOST_LINES = 40
# An INFO line of absl's or TensorFlow's C++ logging, or absl's remark on such lines.
_ROUTINE = re.compile(r"I\d{4} |[-\d]+ [\d:.]+: I |WARNING: All log messages before absl")


def last_words(output: bytes) -> str:
    """A paragraph to put after a sentence about the crash, or nothing."""
    lines = output.decode(errors="backslashreplace").splitlines()
    lines = [line for line in lines if line.strip() and not _ROUTINE.match(line)]
    if not lines:
        return ""
    return "\n".join([" The last output of native libraries:", *lines[-_MOST_LINES:]])
