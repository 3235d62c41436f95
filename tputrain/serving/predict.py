"""Classifies or embeds images with an export of any format, and writes the results to files."""

from __future__ import annotations

import collections
import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hparams.errors import UserError, printable
from input_pipeline import pixel_range
from input_pipeline.pixel_range import Levels, PixelRange
from tpu_utils import progress, storage
from tputrain.api.results import Answer, Prediction
from tputrain.data import files, images, spreadsheet
from tputrain.serving import image_inputs, runtimes, versions
from tputrain.serving.image_inputs import ImageOutputs, ImagePreparer, PreparedImage
from training.signatures import CLASSIFY, EMBED

_BATCH_SIZE = 32
_PIXEL_RANGE_ADVICE = "export again with --hparam_str='data.pixel_range={:.8g}|{:.8g}'"
_CSV_COLUMNS = ["file", "rank", "class", "class_name", "probability", "error"]


@dataclasses.dataclass
class ImageResult:
    """The model's outputs for one image, or the reason why there are none."""

    file: str
    outputs: ImageOutputs = dataclasses.field(default_factory=dict)
    error: str | None = None

    def add(self, outcome: ImageOutputs | images.Unreadable) -> None:
        """Records one of the results of `image_inputs.run_batch`."""
        if isinstance(outcome, images.Unreadable):
            self.error = str(outcome)
        else:
            self.outputs |= outcome

    def probability_cells(self, columns: Sequence[str]) -> dict[str, float]:
        """Returns each class's probability, by its name in `spreadsheet.probability_columns`."""
        if not columns or "probabilities" not in self.outputs:
            return {}
        return dict(zip(columns, self.outputs["probabilities"].tolist(), strict=True))

    def to_prediction(self, class_names: Sequence[str], top_k: int) -> Prediction:
        """Names the most probable classes. An image that was only embedded has just `file`."""
        if "probabilities" not in self.outputs:
            return Prediction(file=self.file, error=self.error)
        probabilities = self.outputs["probabilities"]

        def answer(index: int) -> Answer:
            return Answer(
                class_id=int(index),
                class_name=class_names[index],
                probability=float(probabilities[index]),
            )

        # The model's own choice comes first: a sigmoid can round different logits to the same 1.0.
        best = answer(int(self.outputs["classes"]))
        ranking = np.argsort(-probabilities, kind="stable")
        ranking = np.concatenate([[best.class_id], ranking[ranking != best.class_id]])

        top_answers = None
        if top_k > 1:
            top_answers = [answer(index) for index in ranking[:top_k]]
        labels = None
        if "labels" in self.outputs:
            is_label = self.outputs["labels"][ranking]
            labels = [answer(index) for index in ranking[is_label]]
        return Prediction(
            file=self.file,
            class_id=best.class_id,
            class_name=best.class_name,
            probability=best.probability,
            top_k=top_answers,
            labels=labels,
            unknown=bool(self.outputs["unknown"]) if "unknown" in self.outputs else None,
            flagged=bool(self.outputs["flagged"]) if "flagged" in self.outputs else None,
            error=self.error,
        )


class Predictor:
    """Loads the newest version in `export_dir`, and runs it on images."""

    def __init__(self, export_dir: str) -> None:
        self.folder = versions.newest(export_dir)
        self._runtime = runtimes.open_version(self.folder)
        self.description = self._runtime.description
        self.class_names = self.description["class_names"]
        self._intake = ImagePreparer(self._runtime)

    def run(self, inputs: Sequence[Any], embed: bool = False) -> Iterator[ImageResult]:
        """Yields a result for each image. An input is a file, a folder or an image in memory."""
        signatures = self._signatures(embed)
        named_images = _list_images(inputs)
        with progress.bar("Predicting", len(named_images), "image", leave=False, delay=5) as bar:
            for results, batch in self._batches(named_images):
                readable = [result for result in results if result.error is None]
                for signature in signatures:
                    outcomes = (
                        image_inputs.run_batch(self._runtime, batch, signature) if batch else []
                    )
                    for result, outcome in zip(readable, outcomes, strict=True):
                        result.add(outcome)
                yield from results
                bar.update(len(results))

    def _signatures(self, embed: bool) -> list[str]:
        """Returns the signatures to run on each batch."""
        signatures = []
        if self.class_names:
            signatures.append(CLASSIFY)
        if embed:
            if EMBED not in self._runtime.signatures:
                raise UserError(
                    f"{self.folder} gives no embeddings. Export its run again.",
                    code="no_embeddings",
                )
            signatures.append(EMBED)
        if not signatures:
            raise UserError(
                f"{self.folder} is a backbone, which gives embeddings and no classes. Name a file "
                "for them with --embeddings=FILE.npz.",
                code="no_classifier",
            )
        return signatures

    def _batches(
        self, named_images: list[tuple[str, Any]]
    ) -> Iterator[tuple[list[ImageResult], list[PreparedImage]]]:
        """Yields the results of consecutive images, and a batch of those that could be read.

        The result of an image that could not be read already has its `error`.
        """
        results: list[ImageResult] = []
        batch: list[PreparedImage] = []
        # For images of over 8 bits: by the range that scaled them, the levels of each file.
        scaled_files: dict[PixelRange, dict[str, Levels]] = collections.defaultdict(dict)
        for name, item in named_images:
            try:
                image = self._prepare(name, item)
            except (FileNotFoundError, tf.errors.NotFoundError):
                results.append(ImageResult(name, error="there is no such file"))
                continue
            except (images.Unreadable, OSError) as error:
                results.append(ImageResult(name, error=str(error)))
                continue
            if image.levels:
                range_used = self._intake.options.scale or images.lone_range(image.levels)
                scaled_files[range_used][name] = image.levels
            if not image_inputs.fits_in_batch(batch, image, _BATCH_SIZE):
                yield results, batch
                results = []
                batch = []
            results.append(ImageResult(name))
            batch.append(image)
        yield results, batch
        for range_used, levels in scaled_files.items():
            pixel_range.warn_of_blank(levels, range_used, _PIXEL_RANGE_ADVICE)

    def _prepare(self, name: str, item: Any) -> PreparedImage:
        if not isinstance(item, str):
            return self._intake.prepare_in_memory(item, name)
        file = files.at(item)
        images.check_size(file.size)
        return self._intake.prepare(file.read())


def _list_images(inputs: Sequence[Any]) -> list[tuple[str, Any]]:
    """Expands folders. Returns each image's name for the results, and its path or its content."""
    named_images = []
    for index, item in enumerate(inputs):
        if not isinstance(item, str):
            named_images.append((f"images[{index}]", item))
            continue
        paths = images.find_images(item)
        if not paths:
            raise UserError(
                f"{item} holds no images. Give image files, or folders of them.", code="no_images"
            )
        named_images += [(printable(path), path) for path in paths]
    return named_images


def write_csv(
    path: str,
    predictions: Sequence[Prediction],
    probabilities: Sequence[Mapping[str, float]],
) -> None:
    """Writes a row for each file and predicted class.

    `probabilities` has each prediction's result of `ImageResult.probability_cells`.
    """
    columns = list(_CSV_COLUMNS)
    if any(prediction.labels is not None for prediction in predictions):
        columns.append("above_threshold")
    if any(prediction.unknown is not None for prediction in predictions):
        columns.append("unknown")
    if any(prediction.flagged is not None for prediction in predictions):
        columns.append("flagged")
    columns += next((list(cells) for cells in probabilities if cells), [])
    rows = []
    for prediction, cells in zip(predictions, probabilities, strict=True):
        rows += [row | dict(cells) for row in _csv_rows(prediction)]
    spreadsheet.write(path, columns, rows)


def _csv_rows(prediction: Prediction) -> list[dict[str, Any]]:
    """Returns rows for the top k classes, and then for any other labels."""
    file_cells: dict[str, Any] = {"file": prediction.file, "error": prediction.error}
    if prediction.unknown is not None:
        file_cells["unknown"] = prediction.unknown
    if prediction.flagged is not None:
        file_cells["flagged"] = prediction.flagged
    if prediction.class_id is None or prediction.class_name is None:
        return [file_cells]
    assert prediction.probability is not None
    best = Answer(
        class_id=prediction.class_id,
        class_name=prediction.class_name,
        probability=prediction.probability,
    )
    top_answers = prediction.top_k or [best]
    other_labels = [label for label in prediction.labels or [] if label not in top_answers]

    rows = []
    for rank, answer in enumerate(top_answers + other_labels, 1):
        row = {**file_cells, "rank": rank, **answer.to_json()}
        if prediction.labels is not None:
            row["above_threshold"] = answer in prediction.labels
        rows.append(row)
    return rows


def write_embeddings(path: str, names: Sequence[str], embeddings: Sequence[np.ndarray]) -> None:
    """Writes an .npz file. If no image could be read, an earlier file is left as it is."""
    if not names:
        return
    stream = io.BytesIO()
    np.savez(stream, files=np.array(names), embeddings=np.stack(embeddings))
    storage.write_bytes(path, stream.getvalue())
