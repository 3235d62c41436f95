"""Progress bars that also read well in a log file."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

is_watched = False  # Whether standard error reaches a person, though it is no terminal.


def bar(description: str, total: int | None, unit: str, **options: Any) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 1 if is_watched else 30
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        mininterval=interval,
        maxinterval=max(interval, 10),
        dynamic_ncols=True,
        **options,
    )
