"""Progress bars for terminals and notebooks, and plain progress lines for log files."""

from __future__ import annotations

import sys
import time
from typing import Any

from tqdm import tqdm

_TERMINAL_SECONDS = 0.2
_NOTEBOOK_SECONDS = 1
_LOG_SECONDS = 30

# Whether a person is watching standard error although it is not a terminal, as in a notebook.
is_watched = False


def bar(description: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """Returns a tqdm bar on standard error. `options` are passed to tqdm."""
    options |= {"desc": description, "total": total, "unit": unit}
    if sys.stderr.isatty():
        return tqdm(mininterval=_TERMINAL_SECONDS, dynamic_ncols=True, **options)
    if is_watched:
        return tqdm(mininterval=_NOTEBOOK_SECONDS, dynamic_ncols=True, **options)
    return _LogLines(**options)


class _LogLines(tqdm):
    """Prints a complete line now and then, and one at the end.

    tqdm redraws its bar with carriage returns and escape codes, which make a log file unreadable.
    """

    def __init__(self, *, leave: bool = True, **options: Any) -> None:
        self._has_final_line = leave
        self._has_printed = False
        self._next_line_time = time.monotonic() + _LOG_SECONDS
        super().__init__(leave=False, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        is_erasing = msg == ""
        if not is_erasing and time.monotonic() >= self._next_line_time:
            self._print_line()

    def clear(self, nolock: bool = False) -> None:
        """Does nothing. tqdm calls this to erase the bar before a log message."""

    def close(self) -> None:
        # A bar with a delay is for work that is usually too quick to mention.
        if not self.disable and self._has_final_line and (self._has_printed or not self.delay):
            self._print_line()
        super().close()

    def _print_line(self) -> None:
        print(self, file=self.fp, flush=True)
        self._has_printed = True
        self._next_line_time = time.monotonic() + _LOG_SECONDS
