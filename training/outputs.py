"""What a served model answers, whichever engine exports it."""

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
    """`model` gives logits and embeddings; `images` are uint8, at the evaluation size. `head`
    takes the config and those two, and gives the probabilities and any further outputs."""
    logits, embeddings = metrics.forward(config, model, images)
    classes = tf.argmax(logits, -1)
    names = config.data.class_names or [str(i) for i in range(config.model.num_classes)]
    scores = {"probabilities": losses.probabilities(config, logits)}
    return {
        CLASSIFY: {
            "classes": classes,
            "class_names": tf.gather(tf.constant(names), classes),
            **(head(config, logits, embeddings) if head else scores),
        },
        EMBED: {"embeddings": embeddings},
    }
