"""One version of an export, opened. Every format answers as the SavedModel does."""

from __future__ import annotations

import concurrent.futures
import os
import textwrap
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hparams import errors
from hparams.errors import UserError
from input_pipeline import receiver
from tpu_utils import storage
from tputrain.data.images import Unreadable
from tputrain.serving import versions
from tputrain.serving.answers import Outputs
from tputrain.serving.formats import saved_model, single_file
from tputrain.serving.views import View
from training import lone_images
from training.outputs import CLASSIFY, EMBED

# Encoded files, or uint8 [batch, size, size, 3] that is already cropped and resized.
Images = Sequence[bytes] | np.ndarray


class Runtime:
    """One thread at a time may call `run`."""

    signatures: tuple[str, ...] = (CLASSIFY, EMBED)

    def __init__(self, folder: str, file_format: str) -> None:
        self.folder, self.file_format = folder, file_format
        self.description = versions.description(folder)

    def run(self, images: Images, signature: str = CLASSIFY) -> Outputs:
        """Raises `Unreadable` if any file cannot be decoded."""
        raise NotImplementedError

    def _completed(self, found: Outputs) -> Outputs:
        """Checks the classes. A multi-label model without thresholds gets evaluation's labels."""
        count = len(self.description["class_names"])
        if "probabilities" in found and found["probabilities"].shape[1] != count:
            raise UserError(
                f"The model in {self.folder} has {found['probabilities'].shape[1]} classes, and "
                f"its {versions.DESCRIPTION} names {count}. Export again, with --class_names.",
                code="wrong_class_count",
            )
        is_sigmoid = self.description.get("loss_type") in ("sigmoid", "custom")
        if "probabilities" in found and self.description.get("multi_label") and is_sigmoid:
            return {**found, "labels": found.get("labels", found["probabilities"] > 0.5)}
        return found


def open_version(folder: str) -> Runtime:
    file_format = versions.format_of(folder)
    if file_format is None:
        raise UserError(f"{folder} holds no model. Run `tputrain export` again.", code="no_export")
    return (_SavedModel if file_format == "saved_model" else SingleFile)(folder, file_format)


class _SavedModel(Runtime):
    def __init__(self, folder: str, file_format: str) -> None:
        super().__init__(folder, file_format)
        try:
            self._model = tf.saved_model.load(folder)
        except Exception as error:  # Protobuf's, the checkpoint reader's and the graph's.
            raise _unopened(folder, error) from error
        self._one_pixel = tf.io.encode_png(tf.zeros([1, 1, 3], tf.uint8)).numpy()

    def run(self, images: Images, signature: str = CLASSIFY) -> Outputs:
        inlet = receiver.IMAGE_BYTES
        if isinstance(images, np.ndarray):
            signature, inlet = saved_model.for_images(signature), receiver.IMAGES
        answer = self._model.signatures[signature]
        batch = images
        if len(images) == 1 and inlet == receiver.IMAGE_BYTES:
            batch = [*images, self._one_pixel]  # Its own twin could be a large photo.
        try:
            found = lone_images.paired(lambda batch: answer(**{inlet: batch}), batch)
        except tf.errors.ResourceExhaustedError as error:
            raise Unreadable("too large for this machine's memory") from error
        # An image's fault cancels the decoding of the others, and either error may come first.
        except (tf.errors.InvalidArgumentError, tf.errors.CancelledError) as error:
            reason = errors.from_graph(error.message) or "truncated or damaged"
            raise Unreadable(str(reason)) from error
        return self._completed({key: x.numpy()[: len(images)] for key, x in found.items()})


class SingleFile(Runtime):
    """These take pixels. A caller with threads of its own may apply `view` to files there."""

    def __init__(self, folder: str, file_format: str) -> None:
        super().__init__(folder, file_format)
        self.view = View(self.description)
        self._names = np.array([name.encode() for name in self.description["class_names"]], object)
        self._decoders = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
        content = storage.read_bytes(storage.join(folder, versions.MODEL_FILES[file_format]))
        opened = single_file.module(file_format).Model
        try:
            self._model = opened(content)
        except Exception as error:  # Each library has errors of its own.
            raise _unopened(folder, error) from error
        if not self._model.has_embeddings and len(self._names):
            self.signatures = (CLASSIFY,)

    def run(self, images: Images, signature: str = CLASSIFY) -> Outputs:
        if not isinstance(images, np.ndarray):
            each = self._decoders.map if len(images) > 1 else map
            images = np.stack(list(each(self.view, images)))
        if not len(self._names):  # A backbone has the one output.
            return {EMBED: next(iter(self._model.answer(images).values()))}
        if signature == EMBED:
            return {EMBED: self._model.embed(images)}
        found = self._completed(self._model.answer(images))
        classes = found["probabilities"].argmax(-1)
        return {"classes": classes, "class_names": self._names[classes], **found}


def _unopened(folder: str, error: Exception) -> UserError:
    cause = textwrap.shorten(str(error).strip().partition("\n")[0], 200)  # Keras's holds the model.
    return UserError(
        f"The model in {folder} does not open ({cause}). It is damaged, or another version of its "
        "library wrote it. Copy it again, or export again.",
        code="damaged_export",
    )
