"""A probe's two heads: what their fits cost, and which of them the run gets."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from hparams import Config
from hparams.image_shape import ImageSize
from hparams.model_config import ModelConfig
from models import attention_head, registry
from models.builder import CLASSIFIER_BIAS, CLASSIFIER_KERNEL, FEATURE_MAP
from tpu_utils.runtime import Device
from training.probe import attention, linear
from training.probe.cross_validation import CrossValidation
from training.probe.features import Features

Fit: TypeAlias = linear.Fit | attention.Fit

# About five minutes of one core, for which an accelerator would stand idle.
_MAX_FLOPS_TO_TRY_ATTENTION = 2e13


class FeatureSizes(NamedTuple):
    num_patches: int  # That an attention head reads.
    channels: int  # Of each patch.
    width: int  # The number of pooled features, which a linear head reads.


def reason_to_skip_attention(
    config: Config, device: Device, width: int, num_examples: int
) -> str | None:
    """Says why `train.choose_pooling` would cost too much. `width` counts the pooled features."""
    if not config.train.choose_pooling:
        return None
    if attention_flops(config, num_examples) > _MAX_FLOPS_TO_TRY_ATTENTION:
        return "it is slow with so many images and classes. model.pooling=attention asks for one"
    needed_mb = math.ceil(memory(config, device, width, num_examples) / 2**20)
    if needed_mb > config.train.probe_mb:
        return f"it needs train.probe_mb={needed_mb} or more"
    return None


def attention_flops(config: Config, num_examples: int) -> int:
    """Estimates the work of fitting an attention head."""
    num_patches, channels, _ = feature_sizes(config.model, config.eval.isize)
    return attention.flops(num_examples, num_patches, channels, config.model.num_classes)


def memory(config: Config, device: Device, width: int, num_examples: int) -> int:
    """Estimates the peak bytes of the features and of the fits."""
    num_classes = config.model.num_classes
    num_bytes = linear.memory(num_examples, width, num_classes)
    if not config.probe_reads_patches:
        return num_bytes
    num_patches, channels, _ = feature_sizes(config.model, config.eval.isize)
    num_bytes += attention.memory(num_examples, num_patches, channels, num_classes)
    if device.kind == "tpu":  # One loop may return the patches of all the images, in float32.
        num_bytes += 4 * num_examples * num_patches * channels
    return num_bytes


@functools.lru_cache(1)
def feature_sizes(config: ModelConfig, image_size: ImageSize) -> FeatureSizes:
    """Builds the model to find them, which can take seconds."""
    model = registry.build_model(config, image_size)
    feature_map = model.get_layer(FEATURE_MAP).output
    _, num_patches, channels = attention_head.patches(config, feature_map).shape
    width = registry.variables(model)[CLASSIFIER_KERNEL].shape[0]
    return FeatureSizes(num_patches, channels, width)


def fit(
    config: Config,
    data: Features,
    examples: CrossValidation,
    priors: list[linear.Classifier | None],
    has_bias: bool,
    between_fits: Callable[[], None],
) -> tuple[Fit, Fit | None]:
    """Returns the best fit, and that of the other head if two were compared.

    The linear head is fitted with each of `priors`. It is the simpler head, so it wins a tie.
    """
    if config.model.pooling == "attention":
        assert data.patches is not None
        return attention.fit(data.patches, examples, between_fits), None

    linear_fits = [
        linear.fit(data.values, examples, prior=prior, has_bias=has_bias, between_fits=between_fits)
        for prior in priors
    ]
    linear_fit = min(linear_fits, key=lambda fit: fit.validation.loss)
    if data.patches is None or not examples.can_score:
        return linear_fit, None
    attention_fit = attention.fit(data.patches, examples, between_fits)
    if _score(attention_fit, examples) > _score(linear_fit, examples):
        return attention_fit, linear_fit
    return linear_fit, attention_fit


def _score(fit: Fit, examples: CrossValidation) -> float:
    """Returns what the heads are compared by. Both cost the same to serve, so any gain counts."""
    if examples.sigmoid:  # Top-1 would ignore all but one of an image's labels.
        return -fit.validation.loss
    assert fit.validation.accuracy is not None
    return fit.validation.accuracy


def name(fit: Fit) -> str:
    return "an attention head" if isinstance(fit, attention.Fit) else "a linear classifier"


def weights(fit: Fit) -> dict[str, np.ndarray | float]:
    """Returns the values of the model's variables, by name."""
    if isinstance(fit, linear.Fit):
        return {CLASSIFIER_KERNEL: fit.kernel, CLASSIFIER_BIAS: fit.bias}
    return {
        CLASSIFIER_KERNEL: 0.0,
        CLASSIFIER_BIAS: fit.bias,
        attention_head.QUERIES_KERNEL: fit.queries,
        attention_head.VALUES_KERNEL: fit.values,
    }
