"""Classifies image files with an exported SavedModel."""

from __future__ import annotations

import collections
import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hparams.errors import UserError, printable
from input_pipeline import pixel_range
from input_pipeline.pixel_range import Levels, PixelRange
from tpu_utils import checkpoints, progress, storage
from tputrain.data import files, images
from tputrain.serving import versions
from training import lone_images, outputs

Prediction = dict[str, Any]
_BATCH = 32
_OTHER_RANGE = "export again with --hparam_str='data.pixel_range={:.8g}|{:.8g}'"


def predict(export_dir: str, paths: Sequence[str], top_k: int = 1) -> list[Prediction]:
    """One row for each image file in `paths`, or below them: its answer, or its `error`."""
    checkpoints.check_folder_name("export_dir", storage.absolute(export_dir))
    folder = versions.newest_saved_model(storage.absolute(export_dir))
    description = versions.description(folder)
    names, ends = description["class_names"], description.get("pixel_range")  # Not in version 1.
    scale = (ends[0], ends[1]) if ends else None
    deep: dict[PixelRange, dict[str, Levels]] = collections.defaultdict(dict)
    rows: list[Prediction] = [{"file": path} for path in _image_files(paths)]
    model = tf.saved_model.load(folder)
    classify = model.signatures[outputs.CLASSIFY]
    with progress.bar("Predicting", len(rows), "image", leave=False, delay=5) as bar:
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            readable = [(row, image) for row in batch if (image := _prepared(row, scale))]
            for row, image in readable:
                if image.levels:
                    deep[scale or images.lone_range(image.levels)][row["file"]] = image.levels
            if readable:
                answers = lone_images.paired(classify, [image.content for _, image in readable])
                columns = answers["classes"].numpy(), answers["probabilities"].numpy()
                for (row, _), best, probabilities in zip(readable, *columns, strict=True):
                    row |= _answer(best, probabilities, names, top_k)
            bar.update(len(batch))
    for used, levels in deep.items():
        pixel_range.warn_of_blank(levels, used, _OTHER_RANGE)
    return [row | {"file": printable(row["file"])} for row in rows]


def _image_files(paths: Sequence[str]) -> list[str]:
    found = []
    for path in paths:
        if not (below := images.find_images(path)):
            raise UserError(f"{path} holds no images. Give image files, or folders of them.")
        found += below
    return found


def _prepared(row: Prediction, scale: PixelRange | None) -> images.StoredImage | None:
    """The file as `convert` would store it, so that any format gets evaluation's answer."""
    try:
        file = files.at(row["file"])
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
    text = io.StringIO()
    writer = csv.DictWriter(text, ["file", "rank", "class", "class_name", "probability", "error"])
    writer.writeheader()
    for row in rows:
        ranked = [{**a, "rank": rank} for rank, a in enumerate(ranking(row), 1)]
        for line in ranked or [{"error": row["error"]}]:
            writer.writerow({k: _inert(v) for k, v in {"file": row["file"], **line}.items()})
    # The byte order mark is what makes spreadsheets read the file as UTF-8.
    storage.write_bytes(storage.absolute(path), text.getvalue().encode("utf-8-sig"))


def ranking(row: Prediction) -> list[Prediction]:
    if "error" in row:
        return []
    return row.get("top_k") or [{key: value for key, value in row.items() if key != "file"}]


def _inert(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
