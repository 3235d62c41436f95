"""Writes a person's answers into a corrections file, and leaves all else in it as it is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tpu_utils import claim, storage
from tputrain.data import files, spreadsheet
from tputrain.data.convert.labels.file_index import spelling
from tputrain.data.convert.readers import review
from tputrain.data.convert.readers.sources import text_of
from tputrain.data.label.photos import Photos

Row = dict[str, str]  # Cells by column.

_COLUMNS = ("file", "label", "exclude", "split", "was", "pixel_digest")


class AnswersFile:
    """It is read again for each change, since a person or another process may have saved it."""

    def __init__(self, path: str, photos: Photos, encoding: str | None) -> None:
        self.path = path
        self._photos = photos
        self._encoding = encoding
        self._known_files = set(
            map(spelling, photos.plan.labelled.listing.table["file"].to_pylist())
        )

    def update(self, cells_by_image: Mapping[int, Row]) -> dict[int, Row | None]:
        """Fills cells in the images' rows. Returns the rows as they were, for `restore`."""
        with self._locked():
            columns, rows = self._read()
            before: dict[int, Row | None] = {}
            for image, cells in cells_by_image.items():
                row = self._row_of(image, rows)
                before[image] = dict(row) if row else None
                if row is None:
                    row = {}
                    rows.append(row)
                if row.get("label"):  # `was` stays the label that the first decision replaced.
                    cells = {column: cell for column, cell in cells.items() if column != "was"}
                row |= cells | self._identity(image)
            self._write(columns, rows)
        return before

    def restore(self, before: Mapping[int, Row | None]) -> None:
        with self._locked():
            columns, rows = self._read()
            for image, old_row in before.items():
                row = self._row_of(image, rows)
                if row is not None:
                    row.clear()
                    row |= old_row or {}
            self._write(columns, [row for row in rows if row])

    def _identity(self, image: int) -> Row:
        return {"file": self._photos.files[image], "pixel_digest": self._photos.digests[image]}

    def _row_of(self, image: int, rows: Iterable[Row]) -> Row | None:
        """Finds the row by the image's name, or else by its pixels, if the file has been moved."""
        file, digest = self._photos.files[image], self._photos.digests[image]
        name = spelling(file)
        moved = None
        for row in filter(None, rows):
            stated_digest = review.digest_in(row)
            if stated_digest not in ("", digest):
                continue
            if spelling(row["file"]) == name:
                return row
            if stated_digest and spelling(row["file"]) not in self._known_files:
                moved = row
        return moved

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        path = Path(self.path)
        path.parent.mkdir(parents=True, exist_ok=True)
        return claim.locked(path.with_name(f".{path.name}.lock"), wait=True)

    def _read(self) -> tuple[list[str], list[Row]]:
        if not storage.exists(self.path):
            return [], []
        return review.all_cells(text_of(files.at(self.path), self.path, self._encoding), self.path)

    def _write(self, columns: list[str], rows: list[Row]) -> None:
        used = [column for row in rows for column in row]
        content = spreadsheet.content(list(dict.fromkeys([*columns, *_COLUMNS, *used])), rows)
        with storage.atomic(os.path.realpath(self.path)) as partial, open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave an empty file.
