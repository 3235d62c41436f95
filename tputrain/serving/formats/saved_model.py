"""Writes a checkpoint as a SavedModel. Every engine gives it the same signatures."""

from __future__ import annotations

import os

import tensorflow as tf

from hparams import Config
from input_pipeline import receiver
from models import registry
from tpu_utils.runtime import Device
from tputrain.serving import answers
from tputrain.serving.answers import Head
from training import outputs
from training.state import restored_model


def for_images(signature: str) -> str:
    """The name of a signature's twin for decoded images, in Estimator's spelling."""
    return f"{receiver.IMAGES}:{signature}"


def write(
    config: Config, checkpoint: str, engine: str, scratch: str, head: Head | None = None
) -> str:
    """Writes somewhere under the local folder `scratch`, and returns where."""
    head = head or Head()
    # Estimator's `model_fn` is a plain classifier's.
    if engine == "estimator" and head.is_empty and not answers.is_backbone(config):
        return _with_estimator(config, checkpoint, scratch)
    return _with_functions(config, checkpoint, scratch, head)


def _with_estimator(config: Config, checkpoint: str, scratch: str) -> str:
    from training.engines.estimator_engine import estimator

    receiver_fn = receiver.serving_input_receiver_fn(config)
    exporter = estimator(config, Device("estimator"), scratch)
    return os.fsdecode(
        exporter.export_saved_model(scratch, receiver_fn, checkpoint_path=checkpoint)
    )


def _with_functions(config: Config, checkpoint: str, scratch: str, head: Head) -> str:
    model = restored_model(config, checkpoint)
    served, size = registry.with_embeddings(model), config.eval.isize
    files = tf.TensorSpec([None], tf.string, receiver.IMAGE_BYTES)
    images = tf.TensorSpec([None, size, size, 3], tf.uint8, receiver.IMAGES)

    @tf.function(input_signature=[files], autograph=False)
    def decode(image_bytes: tf.Tensor) -> tf.Tensor:
        return receiver.images_from_bytes(image_bytes, config)

    @tf.function(input_signature=[images], autograph=False)
    def answer(images: tf.Tensor) -> dict[str, dict[str, tf.Tensor]]:
        found = outputs.by_signature(config, served, images, head.outputs)
        if answers.is_backbone(config):
            return dict.fromkeys(found, found[outputs.EMBED])
        return found

    def pair(name: str) -> dict[str, tf.types.experimental.ConcreteFunction]:
        from_files = tf.function(lambda x: answer(decode(x))[name], autograph=False)
        from_images = tf.function(lambda x: answer(x)[name], autograph=False)
        return {
            name: from_files.get_concrete_function(files),
            for_images(name): from_images.get_concrete_function(images),
        }

    # The bare variables, not the Keras model: the export must load without Keras or our layers.
    root = tf.Module()
    root.weights = list(registry.variables(model).values())
    folder = os.path.join(scratch, "saved_model")
    tf.saved_model.save(root, folder, pair(outputs.CLASSIFY) | pair(outputs.EMBED))
    return folder
