"""The readers' one interface. A format is a module with `read(source) -> Listing | None`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from input_pipeline.text import decode_text
from tputrain.api.requests import Convert
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.convert.listing import Listing
from tputrain.data.files import File


@dataclass(frozen=True)
class Source:
    """One --input, or one --labels."""

    path: str  # As the user gave it.
    files: Sequence[File]  # All that an --input holds, or the one file of a --labels.
    request: Convert = Convert()
    images: FileIndex = field(default_factory=lambda: FileIndex([]))  # What labels may name.
    class_names: Collection[str] = ()  # Those of --class_names.
    split: str | None = None  # That of all its images, if the command says so.
    top: str = ""  # Starts the names of an input's files, where there are several inputs.

    @functools.cached_property
    def text(self) -> str:
        """A label file's content."""
        return decode_text(self.files[0].read(), self.path, self.request.encoding)


Reader = Callable[[Source], Listing | None]  # None if the source is not in the reader's format.
