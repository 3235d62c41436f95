"""An argument that takes one value or several."""

import io
import os
from collections.abc import Iterable
from typing import Any


def several(value: Any) -> tuple:
    """One path or image stands for a list of one. An open file stands for its content."""
    is_one = isinstance(value, str | bytes | bytearray | io.IOBase) or getattr(
        value, "ndim", 0
    ) in (2, 3)
    items = value if isinstance(value, Iterable) and not is_one else [value]
    return tuple(
        os.fspath(x) if isinstance(x, os.PathLike) else x.read() if isinstance(x, io.IOBase) else x
        for x in items
    )
