"""Classifies images with an exported SavedModel."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hparams.errors import UserError, printable
from input_pipeline import pixel_range
from input_pipeline.pixel_range import Levels, PixelRange
from tpu_utils import checkpoints, progress, storage
from tputrain.data import files, images, in_memory, spreadsheet
from tputrain.serving import versions
from training import lone_images, outputs

Prediction = dict[str, Any]
_BATCH = 32
_OTHER_RANGE = "export again with --hparam_str='data.pixel_range={:.8g}|{:.8g}'"


class Predictor:
    """The newest version in `export_dir`, loaded."""

    def __init__(self, export_dir: str) -> None:
        checkpoints.check_folder_name("export_dir", storage.absolute(export_dir))
        self.folder = versions.newest_saved_model(storage.absolute(export_dir))
        description = versions.description(self.folder)
        self.class_names, self.image_size = description["class_names"], description["image_size"]
        ends = description.get("pixel_range")  # Not in version 1.
        self._scale = (ends[0], ends[1]) if ends else None
        self._model = tf.saved_model.load(self.folder)

    def predict(self, inputs: Sequence[Any], top_k: int = 1) -> list[Prediction]:
        """One row for each image in `inputs`, or below them: its answer, or its `error`."""
        named, rows = list(_named(inputs)), []
        deep: dict[PixelRange, dict[str, Levels]] = collections.defaultdict(dict)
        classify = self._model.signatures[outputs.CLASSIFY]
        with progress.bar("Predicting", len(named), "image", leave=False, delay=5) as bar:
            for start in range(0, len(named), _BATCH):
                readable = []
                for name, item in named[start : start + _BATCH]:
                    rows.append(row := {"file": printable(name)})
                    if image := _prepared(row, item, self._scale):
                        readable.append((row, image.content))
                        if image.levels:
                            deep[self._scale or images.lone_range(image.levels)][name] = (
                                image.levels
                            )
                if readable:
                    answers = lone_images.paired(classify, [content for _, content in readable])
                    columns = answers["classes"].numpy(), answers["probabilities"].numpy()
                    for (row, _), best, probabilities in zip(readable, *columns, strict=True):
                        row |= _answer(best, probabilities, self.class_names, top_k)
                bar.update(len(rows) - bar.n)
        for used, levels in deep.items():
            pixel_range.warn_of_blank(levels, used, _OTHER_RANGE)
        return rows


def _named(inputs: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for index, item in enumerate(inputs):
        if not isinstance(item, str):
            yield f"images[{index}]", item
        elif below := images.find_images(item):
            yield from zip(below, below, strict=True)
        else:
            raise UserError(f"{item} holds no images. Give image files, or folders of them.")


def _prepared(row: Prediction, item: Any, scale: PixelRange | None) -> images.StoredImage | None:
    """The image as `convert` would store it, so that any format gets evaluation's answer."""
    try:
        if not isinstance(item, str):
            return images.prepare(in_memory.as_file(item, row["file"], scale), scale=scale)
        file = files.at(item)
        images.check_size(file.size)
        return images.prepare(file.read(), scale=scale)
    except (FileNotFoundError, tf.errors.NotFoundError):
        row["error"] = "there is no such file"
    except (images.Unreadable, OSError) as error:
        row["error"] = str(error)
    return None


def _answer(best: int, probabilities: np.ndarray, names: Sequence[str], top_k: int) -> Prediction:
    # The model's own choice comes first: a sigmoid can round different logits to the same 1.0.
    others = [i for i in np.argsort(-probabilities, kind="stable")[:top_k] if i != best]
    ranked = [
        {"class": int(i), "class_name": names[i], "probability": float(probabilities[i])}
        for i in [best, *others][:top_k]
    ]
    return ranked[0] | ({"top_k": ranked} if top_k > 1 else {})


def write_csv(path: str, rows: Sequence[Prediction]) -> None:
    """One line for each file and rank."""
    lines = []
    for row in rows:
        ranked = [{**a, "rank": rank} for rank, a in enumerate(ranking(row), 1)]
        lines += [{"file": row["file"], **line} for line in ranked or [{"error": row["error"]}]]
    spreadsheet.write(path, ["file", "rank", "class", "class_name", "probability", "error"], lines)


def ranking(row: Prediction) -> list[Prediction]:
    if "error" in row:
        return []
    return row.get("top_k") or [{key: value for key, value in row.items() if key != "file"}]
