"""Turns records into batches: reads, shards, decodes and augments them.

The functions here import TensorFlow only when they are called, so that the package's other modules
can be used without it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from hparams import Config

__all__ = ["input_fn", "serving_input_receiver_fn"]


def input_fn(mode: str, params: Mapping[str, Any]) -> Any:
    """The per-host `input_fn` for your own `TPUEstimator`. `params["config"]` is the config."""
    from input_pipeline import datasets

    return datasets.input_fn(mode, params)


def serving_input_receiver_fn(config: Config) -> Callable[[], Any]:
    """The function that `TPUEstimator.export_saved_model` takes, for a model of this config."""
    from input_pipeline import receiver

    return receiver.serving_input_receiver_fn(config)
