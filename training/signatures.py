"""The signatures of an exported model and their outputs. They are the same for every engine."""

from __future__ import annotations

from collections.abc import Callable

import keras
import tensorflow as tf

from hparams import Config
from training import losses
from training.evaluation import metrics

CLASSIFY = "serving_default"
EMBED = "embeddings"


def by_signature(
    config: Config, model: keras.Model, images: tf.Tensor, head: Callable[..., dict] | None = None
) -> dict[str, dict[str, tf.Tensor]]:
    """Runs the model, and returns the named outputs of each signature.

    `model` returns logits and embeddings. `images` are uint8, at the evaluation size.
    `head(config, logits, embeddings)`, if given, returns the probabilities and any extra outputs.
    """
    logits, embeddings = metrics.forward(config, model, images)
    classes = tf.argmax(logits, -1)
    numbers = [str(index) for index in range(config.model.num_classes)]
    class_names = tf.constant(config.data.class_names or numbers)
    classification = {"classes": classes, "class_names": tf.gather(class_names, classes)}
    if head:
        classification.update(head(config, logits, embeddings))
    else:
        classification["probabilities"] = losses.probabilities(config, logits)
    return {CLASSIFY: classification, EMBED: {"embeddings": embeddings}}
