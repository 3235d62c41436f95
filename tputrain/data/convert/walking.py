"""Lists a folder's files, while workers ask the disk or the bucket for their sizes."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator

from tpu_utils import storage
from tputrain.data import files
from tputrain.data.convert import tasks
from tputrain.data.files import File

_TASK_FILES = 2048


def walk(folder: str, prefix: str) -> Generator[File]:
    """Like `files.walk`, with `prefix` before each name. Closing it ends the workers."""
    top = storage.join(folder, "")
    names = files.names_below(folder)
    first = list(itertools.islice(names, _TASK_FILES))
    if len(first) < _TASK_FILES:  # Too few to be worth starting workers.
        yield from (files.at(top + name, prefix + name) for name in first)
        return

    def batches() -> Iterator[list[str]]:
        batch = first
        while batch:
            yield [top + name for name in batch]
            batch = list(itertools.islice(names, _TASK_FILES))

    with tasks.run_here(_stats, batches(), _TASK_FILES) as results:
        for stats in results:
            for path, stat in stats:
                yield files.with_stat(path, prefix + path.removeprefix(top), stat)


def _stats(paths: list[str]) -> list[tuple[str, tuple[int, int]]]:
    return [(path, files.stat(path)) for path in paths]
