"""The keys of the feature cache. A key is a hash of all that an image's features depend on."""

from __future__ import annotations

import hashlib
import os

import keras
import numpy as np
import tensorflow as tf

from hparams import Config, architectures, auto, overrides
from hparams.keys import Affects
from models.builder import is_in_classifier
from tpu_utils import checkpoints, model_code
from tpu_utils.runtime import Device

_FORMAT_VERSION = 1  # Raise it when a model's code comes to compute other features.


def of_image(setup_key: bytes, image: np.ndarray) -> str:
    """Returns the key of an image, given as the pixels that the model receives.

    They stand for the image and for its preprocessing. So a renamed, re-tagged or losslessly
    re-saved file has the same key, and one that is shrunk or cropped in another way has not.
    """
    return hashlib.sha256(setup_key + image.tobytes()).hexdigest()[:32]


def of_setup(config: Config, device: Device, prefix: str) -> bytes:
    """Returns a hash of the backbone in a checkpoint, and of all that changes how it rounds."""
    settings = {
        name: overrides.get(config, name)
        for name in overrides.keys_affecting(Affects.VARIABLES)
        if name.startswith("model.")
    }
    settings["model.pooling"] = auto.without_attention(config.model.pooling)
    if architectures.model_file(config.model.model_name):
        settings["model.model_name"] = model_code.read(config.model.model_name)
    if not config.runtime.full_float32:
        settings["runtime.full_float32"] = False
    arithmetic = (
        config.runtime.mixed_precision,
        config.model.data_format,
        device.kind,
        device.engine,
        os.environ.get("TF_ENABLE_ONEDNN_OPTS"),
        tf.__version__,
        keras.__version__,
    )
    digest = hashlib.sha256(
        repr((_FORMAT_VERSION, settings, config.eval_shape, arithmetic)).encode()
    )

    weights = checkpoints.model_weights(prefix, prefer_ema=bool(config.train.ema_decay))
    for name in sorted(weights):
        if not is_in_classifier(name):
            digest.update(name.encode())
            digest.update(weights[name].tobytes())
    return digest.digest()
