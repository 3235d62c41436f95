"""Classifies images with an export of any format."""

from __future__ import annotations

import collections
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hparams.errors import UserError, printable
from input_pipeline import pixel_range
from input_pipeline.pixel_range import Levels, PixelRange
from tpu_utils import progress, storage
from tputrain.data import files, images, in_memory, spreadsheet
from tputrain.serving import intake, runtimes, versions
from tputrain.serving.intake import Admitted, Intake, Row
from training.outputs import CLASSIFY, EMBED

Prediction = dict[str, Any]
_BATCH = 32
_OTHER_RANGE = "export again with --hparam_str='data.pixel_range={:.8g}|{:.8g}'"


class Predictor:
    """The newest version in `export_dir`, loaded."""

    def __init__(self, export_dir: str) -> None:
        self.folder = versions.newest(export_dir)
        self._runtime = runtimes.open_version(self.folder)
        self.description = self._runtime.description
        self.class_names = self.description["class_names"]
        self._intake = Intake(self._runtime)

    def predict(
        self, inputs: Sequence[Any], top_k: int = 1, embed: bool = False
    ) -> list[Prediction]:
        """One row for each image in `inputs`, or below them: its answer, or its `error`."""
        signatures, named = self._signatures(embed), list(_named(inputs))
        rows: list[Prediction] = [{"file": printable(name)} for name, _ in named]
        with progress.bar("Predicting", len(named), "image", leave=False, delay=5) as bar:
            for batch in self._batches(rows, [item for _, item in named]):
                for signature in signatures:
                    found = intake.run(self._runtime, list(batch.values()), signature)
                    for index, outputs in zip(batch, found, strict=True):
                        rows[index] |= answer(outputs, self.class_names, top_k)
                bar.update(max(batch) + 1 - bar.n)
        return rows

    def _signatures(self, embed: bool) -> list[str]:
        if embed and EMBED not in self._runtime.signatures:
            raise UserError(
                f"{self.folder} gives no embeddings. Export its run again.", code="no_embeddings"
            )
        if not (embed or self.class_names):
            raise UserError(
                f"{self.folder} is a backbone, which gives embeddings and no classes. Name a file "
                "for them with --embeddings=FILE.npz.",
                code="no_classifier",
            )
        return [CLASSIFY] * bool(self.class_names) + [EMBED] * embed

    def _batches(self, rows: list[Prediction], items: list[Any]) -> Iterator[dict[int, Admitted]]:
        """The readable images, by their row's index. The other rows get their `error`."""
        batch: dict[int, Admitted] = {}
        deep: dict[PixelRange, dict[str, Levels]] = collections.defaultdict(dict)
        for index, (row, item) in enumerate(zip(rows, items, strict=True)):
            if not (image := _admitted(row, item, self._intake)):
                continue
            if image.levels:
                used = self._intake.scale or images.lone_range(image.levels)
                deep[used][row["file"]] = image.levels
            if not intake.has_room(list(batch.values()), image, _BATCH):
                yield batch
                batch = {}
            batch[index] = image
        if batch:
            yield batch
        for used, levels in deep.items():
            pixel_range.warn_of_blank(levels, used, _OTHER_RANGE)


def _named(inputs: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for index, item in enumerate(inputs):
        if not isinstance(item, str):
            yield f"images[{index}]", item
        elif below := images.find_images(item):
            yield from zip(below, below, strict=True)
        else:
            raise UserError(
                f"{item} holds no images. Give image files, or folders of them.", code="no_images"
            )


def _admitted(row: Prediction, item: Any, inlet: Intake) -> Admitted | None:
    try:
        if not isinstance(item, str):
            return inlet.admit(in_memory.as_file(item, row["file"], inlet.scale))
        file = files.at(item)
        images.check_size(file.size)
        return inlet.admit(file.read())
    except (FileNotFoundError, tf.errors.NotFoundError):
        row["error"] = "there is no such file"
    except (images.Unreadable, OSError) as error:
        row["error"] = str(error)
    return None


def answer(outputs: Row | images.Unreadable, names: Sequence[str], top_k: int) -> Prediction:
    """What one signature's outputs add to an image's row."""
    if isinstance(outputs, images.Unreadable):
        return {"error": str(outputs)}
    if "probabilities" not in outputs:
        return {"embedding": outputs["embeddings"]}
    best, probabilities = int(outputs["classes"]), outputs["probabilities"]
    # The model's own choice comes first: a sigmoid can round different logits to the same 1.0.
    order = np.argsort(-probabilities, kind="stable")
    order = np.concatenate([[best], order[order != best]])

    def ranked(classes: np.ndarray) -> list[Prediction]:
        return [
            {"class": i, "class_name": names[i], "probability": float(probabilities[i])}
            for i in classes.tolist()
        ]

    (row,) = ranked(order[:1])
    if top_k > 1:
        row["top_k"] = ranked(order[:top_k])
    if "labels" in outputs:
        row["labels"] = ranked(order[outputs["labels"][order]])
    if "unknown" in outputs:
        row["unknown"] = bool(outputs["unknown"])
    return row


def write_csv(path: str, rows: Sequence[Prediction]) -> None:
    """One line for each file and class that was given for it."""
    lines = [line for row in rows for line in _lines(row)]
    extra = [key for key in ("above_threshold", "unknown") if any(key in line for line in lines)]
    columns = ["file", "rank", "class", "class_name", "probability", "error", *extra]
    spreadsheet.write(path, columns, lines)


def _lines(row: Prediction) -> Iterator[Prediction]:
    of_file: Prediction = {key: row[key] for key in ("file", "error", "unknown") if key in row}
    if "class" not in row:
        yield of_file
        return
    top = row.get("top_k") or [{key: row[key] for key in ("class", "class_name", "probability")}]
    labels = row.get("labels", [])
    for rank, each in enumerate(top + [label for label in labels if label not in top], 1):
        verdict = {"above_threshold": each in labels} if "labels" in row else {}
        yield {**of_file, "rank": rank, **each, **verdict}


def write_embeddings(path: str, rows: Sequence[Prediction]) -> None:
    """Of the images that could be read. With none, an earlier file stays as it is."""
    if embedded := [row for row in rows if "embedding" in row]:
        stream = io.BytesIO()
        names, vectors = ([row[key] for row in embedded] for key in ("file", "embedding"))
        np.savez(stream, files=np.array(names), embeddings=np.stack(vectors))
        storage.write_bytes(path, stream.getvalue())
