"""Writes a checkpoint as a SavedModel. Every engine gives it the same signatures."""

from __future__ import annotations

import os

import tensorflow as tf

from hparams import Config
from input_pipeline import receiver
from models import registry, serving_layers
from tpu_utils.runtime import Device
from tputrain.serving.serving_model import Postprocessing, is_backbone
from training import signatures
from training.state import restored_model


def decoded_signature(signature: str) -> str:
    """Returns the name of a signature's variant that takes pixels, as Estimator spells it."""
    return f"{receiver.IMAGES}:{signature}"


def write(
    config: Config, checkpoint: str, engine: str, scratch: str, postprocessing: Postprocessing
) -> str:
    """Writes the SavedModel in a subfolder of the local folder `scratch`, and returns its path."""
    # Estimator's `model_fn` can serve only a plain classifier.
    if engine == "estimator" and postprocessing.is_empty and not is_backbone(config):
        return _write_with_estimator(config, checkpoint, scratch)
    return _write_with_tf_functions(config, checkpoint, scratch, postprocessing)


def _write_with_estimator(config: Config, checkpoint: str, scratch: str) -> str:
    from training.engines.estimator_engine import estimator

    receiver_fn = receiver.serving_input_receiver_fn(config)
    exporter = estimator(config, Device("estimator"), scratch)
    folder = exporter.export_saved_model(scratch, receiver_fn, checkpoint_path=checkpoint)
    return os.fsdecode(folder)


def _write_with_tf_functions(
    config: Config, checkpoint: str, scratch: str, postprocessing: Postprocessing
) -> str:
    model = restored_model(config, checkpoint)
    with_embeddings = serving_layers.for_serving(registry.with_embeddings(model))
    files_spec = tf.TensorSpec([None], tf.string, receiver.IMAGE_BYTES)
    images_spec = tf.TensorSpec([None, *config.eval_shape], tf.uint8, receiver.IMAGES)

    @tf.function(input_signature=[files_spec], autograph=False)
    def decode(image_bytes: tf.Tensor) -> tf.Tensor:
        return receiver.images_from_bytes(image_bytes, config)

    @tf.function(input_signature=[images_spec], autograph=False)
    def answer(images: tf.Tensor) -> dict[str, dict[str, tf.Tensor]]:
        by_signature = signatures.by_signature(
            config, with_embeddings, images, postprocessing.outputs
        )
        if is_backbone(config):  # Its default signature gives embeddings too.
            by_signature[signatures.CLASSIFY] = by_signature[signatures.EMBED]
        return by_signature

    def trace_both_variants(name: str) -> dict[str, tf.types.experimental.ConcreteFunction]:
        from_files = tf.function(lambda files: answer(decode(files))[name], autograph=False)
        from_images = tf.function(lambda images: answer(images)[name], autograph=False)
        return {
            name: from_files.get_concrete_function(files_spec),
            decoded_signature(name): from_images.get_concrete_function(images_spec),
        }

    functions = trace_both_variants(signatures.CLASSIFY) | trace_both_variants(signatures.EMBED)
    # Only the variables, not the Keras model: the export must load without Keras or our layers.
    root = tf.Module()
    root.weights = list(answer.get_concrete_function().variables)
    folder = os.path.join(scratch, "saved_model")
    tf.saved_model.save(root, folder, functions)
    return folder
