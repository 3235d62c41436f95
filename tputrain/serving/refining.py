"""What `export` does beyond converting: which settings it fits, and on which images."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hparams import Config
from hparams.errors import Failure, UserError
from tputrain.api.requests import Export
from tputrain.serving import answers, fitting
from tputrain.serving.answers import Head
from tputrain.serving.samples import Samples
from training import losses

# From uint8 images to logits and embeddings.
Network = Callable[[np.ndarray], tuple[Any, Any]]
_FEWEST_IMAGES = 10


@dataclasses.dataclass(frozen=True)
class Refinements:
    quantize: str | None = None
    max_loss: float = Export.max_loss
    calibrate: bool = False
    thresholds: bool = False
    unknown_rate: float | None = None
    names_split: bool = False  # Whether the user chose the split to fit on.

    @property
    def to_fit(self) -> str:
        """The flags that fit something, in words."""
        names = ("calibrate", "thresholds", "unknown_rate")
        return " and ".join(f"--{name}" for name in names if getattr(self, name))

    def check(self, config: Config, samples: Samples | None) -> None:
        if self.quantize == "int8" and not samples:
            raise UserError(
                "--quantize=int8 measures the model's activations on images. Give a --data_dir of "
                "images like those that it will see.",
                code="int8_needs_images",
            )
        if not self.to_fit:
            return
        if answers.is_backbone(config) or not samples or not samples.is_labelled:
            raise UserError(
                f"For {self.to_fit}, export a classifier with a --data_dir that has its classes, "
                "or train these weights on your images first, and export that run.",
                code="fitting_needs_labels",
            )
        if self.thresholds and not config.data.multiclass:
            raise UserError(
                "--thresholds is for data with several labels to an image, and this model gives "
                "one. Leave it out; --unknown_rate turns images away.",
                code="thresholds_need_multi_label",
            )
        if samples.split.name == "test" and not self.names_split:
            raise UserError(
                f"The data has no validation split, and fitting {self.to_fit} on its test split "
                "would flatter the test scores. Give a --data_dir of other images, or add "
                "--split=test to use it all the same.",
                code="fitting_on_test_split",
            )
        if samples.num_unseen < _FEWEST_IMAGES:
            raise UserError(
                f"For {self.to_fit}, at least {_FEWEST_IMAGES} images must be new to the model, "
                f"and the {samples.split.name} split has {samples.num_unseen}. Give a "
                "--data_dir or --split with more.",
                code="too_few_images_to_fit",
            )
        if self.unknown_rate and (samples.num_unseen + 1) * self.unknown_rate < 1:
            needed = math.ceil(1 / self.unknown_rate) - 1
            raise UserError(
                f"--unknown_rate={self.unknown_rate:g} needs {needed:,} images that are new to the "
                f"model, and the {samples.split.name} split has {samples.num_unseen}. Give a "
                "--data_dir with more, or a higher rate.",
                code="too_few_images_for_rate",
            )
        if self.unknown_rate and samples.is_one_split:
            raise UserError(
                f"--unknown_rate takes its centroids from the {samples.split.name} split, and must "
                "measure distances on other images. Give another --split.",
                code="centroids_need_other_split",
            )

    def fit(self, config: Config, network: Network, samples: Samples) -> tuple[Head, dict]:
        """The head, and its settings and figures."""
        logits, embeddings, labels = _held_out(network, samples)
        head: dict[str, Any] = {}
        figures: dict[str, Any] = {"split": samples.split.name, "num_examples": len(labels)}
        if self.calibrate:
            head["temperature"], more = fitting.calibrate(config, logits, labels)
            logits, figures = logits / np.float32(head["temperature"]), figures | more
        if self.thresholds:
            probabilities = losses.probabilities(config, logits).numpy()
            head["thresholds"], more = fitting.choose_thresholds(probabilities, labels)
            figures |= more
        if self.unknown_rate:
            batches = ((network(x["image"])[1], labels) for x, labels in samples.for_centroids())
            head["centroids"] = centres = fitting.centroids(batches, config.model.num_classes)
            head["max_distance"], more = fitting.limit_distance(
                embeddings, centres, self.unknown_rate
            )
            figures |= {"unknown_rate": self.unknown_rate, **more}
        return Head(**head), figures


def _held_out(network: Network, samples: Samples) -> list[np.ndarray]:
    """The logits, embeddings and labels of the evaluation images that are new to the model."""
    rows = []
    for features, labels in samples.to_score("Fitting"):
        is_new = ~features.get("seen", np.zeros(len(labels), bool))
        rows.append([np.asarray(each)[is_new] for each in (*network(features["image"]), labels)])
    columns = [np.concatenate(column) for column in zip(*rows, strict=True)]
    if not np.isfinite(columns[0]).all():
        raise Failure(
            "The model's outputs are not finite. Export an earlier --checkpoint.",
            code="outputs_not_finite",
        )
    return columns
