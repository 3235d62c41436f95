"""Loads one version of an export and runs it. Every format gives a SavedModel's outputs."""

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
from tpu_utils import memory, storage
from tputrain.data.images import Unreadable
from tputrain.serving import eval_preprocessing, versions
from tputrain.serving.formats import safetensors_folder, saved_model, single_file
from tputrain.serving.serving_model import Outputs
from training import batch_of_one
from training.signatures import CLASSIFY, EMBED

# Files from `ImagePreparer`, or a uint8 batch of the model's input shape.
Images = Sequence[bytes] | np.ndarray


def open_version(folder: str) -> Runtime:
    """Loads the export in a version's folder, whatever its format."""
    file_format = versions.format_of(folder)
    if file_format is None:
        raise UserError(f"{folder} holds no model. Run `tputrain export` again.", code="no_export")
    if file_format == "saved_model":
        return _SavedModelRuntime(folder, file_format)
    return _PixelsRuntime(folder, file_format)


class Runtime:
    """A loaded export. Only one thread at a time may call `run`."""

    signatures: tuple[str, ...] = (CLASSIFY, EMBED)

    def __init__(self, folder: str, file_format: str) -> None:
        self.folder = folder
        self.file_format = file_format
        self.model_file = storage.join(folder, versions.MODEL_FILES[file_format])
        self.description = versions.description(folder)
        # A SavedModel decodes files itself. But with bands, it would pick them a second time.
        self.takes_pixels = file_format != "saved_model" or bool(self.description["bands"])
        if self.takes_pixels:
            # A caller that has threads of its own may call this on them, and pass `run` the result.
            self.preprocess = eval_preprocessing.Preprocessor(self.description)
            self._decoding_pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count())

    def run(self, images: Images, signature: str = CLASSIFY) -> Outputs:
        """Returns the outputs for a batch. Raises `Unreadable` if any file cannot be decoded."""
        raise NotImplementedError

    def _preprocess_all(self, files: Sequence[bytes]) -> np.ndarray:
        if len(files) == 1:  # Handing it to a thread would only add latency.
            return np.stack([self.preprocess(files[0])])
        return np.stack(list(self._decoding_pool.map(self.preprocess, files)))

    def _check_num_classes(self, probabilities: np.ndarray) -> None:
        num_names = len(self.description["class_names"])
        if probabilities.shape[1] != num_names:
            raise UserError(
                f"The model in {self.folder} has {probabilities.shape[1]} classes, but its "
                f"{versions.DESCRIPTION} names {num_names}. Export again, with --class_names.",
                code="wrong_class_count",
            )

    def _with_default_labels(self, outputs: Outputs) -> Outputs:
        """Adds `labels` for a multi-label model without thresholds, using evaluation's 0.5."""
        is_sigmoid = self.description["loss_type"] in ("sigmoid", "custom")
        if self.description["multi_label"] and is_sigmoid and "labels" not in outputs:
            return {**outputs, "labels": outputs["probabilities"] > 0.5}
        return outputs


class _SavedModelRuntime(Runtime):
    def __init__(self, folder: str, file_format: str) -> None:
        super().__init__(folder, file_format)
        # A single pixel is the cheapest image to decode.
        self._padding_image = tf.io.encode_png(tf.zeros([1, 1, 3], tf.uint8)).numpy()
        try:
            self._model = tf.saved_model.load(folder)
            classify = self._model.signatures[CLASSIFY]
            # An export has such variables if the Estimator or an earlier release wrote it, or if a
            # user's own layer convolves.
            self._avoids_batch_of_one = any(map(batch_of_one.is_conv_kernel, classify.variables))
            if not self.takes_pixels:
                classify(**{receiver.IMAGE_BYTES: self._batch([self._padding_image])})
        except Exception as error:  # The type of the error depends on which file is damaged.
            raise _cannot_open(folder, error) from error
        # Loading and the first call copy the graph many times. Large photos will need that memory.
        memory.release_freed()

    def run(self, images: Images, signature: str = CLASSIFY) -> Outputs:
        if self.takes_pixels and not isinstance(images, np.ndarray):
            images = self._preprocess_all(images)
        if isinstance(images, np.ndarray):
            input_name = receiver.IMAGES
            signature = saved_model.decoded_signature(signature)
        else:
            input_name = receiver.IMAGE_BYTES

        try:
            tensors = self._model.signatures[signature](**{input_name: self._batch(images)})
        except tf.errors.ResourceExhaustedError as error:
            raise Unreadable("too large for this machine's memory") from error
        # A bad image cancels the decoding of the others, and either error may come first.
        except (tf.errors.InvalidArgumentError, tf.errors.CancelledError) as error:
            reason = errors.from_graph(error.message) or "truncated or damaged"
            raise Unreadable(str(reason)) from error

        outputs = {name: tensor.numpy()[: len(images)] for name, tensor in tensors.items()}
        if "probabilities" not in outputs:
            return outputs
        self._check_num_classes(outputs["probabilities"])
        return self._with_default_labels(outputs)

    def _batch(self, images: Images) -> tf.Tensor:
        """Returns the model's input. A single image gets a second, if that is faster."""
        if len(images) > 1 or not self._avoids_batch_of_one:
            return tf.convert_to_tensor(images)
        if isinstance(images, np.ndarray):
            return tf.concat([images, images], axis=0)
        return tf.constant([images[0], self._padding_image])


class _PixelsRuntime(Runtime):
    """An export in any other format. These take pixels, so files are preprocessed here."""

    def __init__(self, folder: str, file_format: str) -> None:
        super().__init__(folder, file_format)
        class_names = self.description["class_names"]
        self._is_backbone = not class_names
        self._class_names = np.array([name.encode() for name in class_names], object)
        if file_format == "tflite" and self.description["tflite_lacks_embeddings"]:
            self.signatures = (CLASSIFY,)

        if file_format == "safetensors":
            self._model = safetensors_folder.Model(folder)
            return
        content = storage.read_bytes(self.model_file)
        format_module = single_file.module(file_format)
        options = {}
        if file_format == "onnx":
            options["int8_can_overflow"] = self.description["onnx_int8_can_overflow"]
        try:
            self._model = format_module.Model(content, **options)
        except Exception as error:  # Each library has its own error types.
            raise _cannot_open(folder, error) from error

    def run(self, images: Images, signature: str = CLASSIFY) -> Outputs:
        pixels = images if isinstance(images, np.ndarray) else self._preprocess_all(images)
        if self._is_backbone:
            (embeddings,) = self._model.predict(pixels).values()
            return {EMBED: embeddings}
        if signature == EMBED:
            return {EMBED: self._model.embed(pixels)}
        outputs = self._model.predict(pixels)
        self._check_num_classes(outputs["probabilities"])
        classes = outputs["probabilities"].argmax(-1)
        return {
            "classes": classes,
            "class_names": self._class_names[classes],
            **self._with_default_labels(outputs),
        }


def _cannot_open(folder: str, error: Exception) -> UserError:
    # Keras's message contains the entire model's config.
    first_line = str(error).strip().partition("\n")[0]
    return UserError(
        f"The model in {folder} does not open ({textwrap.shorten(first_line, 200)}). It is "
        "damaged, or another version of its library wrote it. Copy it again, or export again.",
        code="damaged_export",
    )
