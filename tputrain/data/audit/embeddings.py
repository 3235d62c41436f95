"""Computes every image's embedding, in one pass of a backbone."""

from __future__ import annotations

import logging
import math
import tempfile

import numpy as np

from hparams import overrides
from hparams.errors import UserError
from hparams.resolve import Choices
from models.builder import CLASSIFIER_KERNEL
from tpu_utils import checkpoints
from tpu_utils.runtime import Device
from tputrain.data.audit.records import Records
from training import device_settings, engines, initial, planning
from training.probe import features, heads, linear

_log = logging.getLogger(__name__)


class Backbone:
    """Pretrained weights, set up as a probe would be, so that it finds their features cached."""

    def __init__(self, sample: Records, num_images: int, choices: Choices, device: Device) -> None:
        """Checks the weights, and the memory for `num_images` images like those of `sample`."""
        if device.hosts > 1:
            raise UserError(
                f"This command runs on one machine, and {device.description} has {device.hosts}. "
                "Add --nouse_tpu, or unset TF_CONFIG.",
                code="needs_one_host",
            )
        data_overrides = {
            "train.split": sample.splits[0].name,
            "data.num_classes": sample.source.num_classes,
        }
        probe_choices = Choices("probe", {**choices.user, **data_overrides})
        plan = planning.make(probe_choices, device, download=False)
        config = device_settings.on_device(plan.config, device)
        self._state = initial.state(config, plan.weights)
        width, classes = self._state.saved[CLASSIFIER_KERNEL].shape
        needed = math.ceil(linear.memory(num_images, width, classes) / 2**20)
        if needed > config.train.probe_mb:
            raise UserError(
                f"The embeddings of {num_images:,} images need {needed:,} MiB, and the limit is "
                f"{config.train.probe_mb:,}. Add --hparam_str=train.probe_mb={needed}.",
                code="probe_too_large",
            )

        # No patches are needed here, but a later probe will find them in the feature cache.
        if heads.reason_to_skip_attention(config, device, width, num_images):
            config = overrides.apply(config, {"train.choose_pooling": False})
        self._config = config
        self._device = device
        self.text_tower = plan.weights.text_tower if plan.weights else None
        _log.info(
            "Passing %s images through %s at %s px, on %s.",
            f"{num_images:,}",
            config.model.model_name,
            config.eval.isize,
            device.description,
        )

    def embed(self, records: Records, hooks: features.Hooks = features.NO_HOOKS) -> np.ndarray:
        with tempfile.TemporaryDirectory(prefix="tputrain-backbone-") as folder:
            prefix = checkpoints.prefix(folder, 0)
            checkpoints.save(prefix, self._state.saved)
            engine = engines.for_device(self._device, records.source)
            return features.extract(
                engine, self._device, self._config, records.source, records.pooled, prefix, hooks
            ).values
