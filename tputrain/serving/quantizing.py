"""Compares a quantised export with its float32 version: accuracy, size and latency."""

from __future__ import annotations

import logging
import os
import statistics
import time
from typing import Any

import numpy as np

from hparams import Config, errors
from hparams.errors import UserError
from tputrain.serving import answers, scoring, versions
from tputrain.serving.quantization_loss import PairedAnswers
from tputrain.serving.runtimes import Runtime
from tputrain.serving.samples import Samples
from training.evaluation.examples import BATCH_SIZE

_log = logging.getLogger(__name__)
_TIMED_CALLS = 9
_REPORTED = ("acc_top1", "global_ap", "mean_ap")  # Those that were not fitted on the same images.


def compare(
    config: Config,
    float32: Runtime,
    quantized: Runtime,
    samples: Samples | None,
    calibration_images: np.ndarray | None,
    max_loss: float,
) -> dict[str, Any]:
    """The figures of both files. Raises GateFailed if the quantised one clearly loses more than
    `max_loss` points."""
    runtimes = {"float32": float32, "quantized": quantized}
    found: dict[str, Any] = {name: _cost(config, runtime) for name, runtime in runtimes.items()}
    paired = PairedAnswers(config)
    if samples and _has_evaluation_split(samples):
        scores = _score(config, runtimes, samples, paired)
        for name in scores:
            found[name] |= scores[name]
        found["split"] = samples.split.name
    elif calibration_images is not None:
        for start in range(0, len(calibration_images), BATCH_SIZE):
            images = calibration_images[start : start + BATCH_SIZE]
            paired.add(float32.run(images), quantized.run(images), labels=None)
        found["split"] = config.train.split or "train"
    else:
        # Only float16 comes here, and the self-check has held it to the float32 model.
        _log.info("The quantised model is not scored, since there are no images to score.")
        return found
    paired.check(max_loss)
    found["num_examples"] = paired.num_examples
    found["cosine_similarity" if answers.is_backbone(config) else "agreement"] = paired.agreement
    return found


def _has_evaluation_split(samples: Samples) -> bool:
    try:
        return samples.split is not None
    except UserError as error:
        errors.warn(
            f"The quantised model is not scored against labels. {error}",
            code="quantization_not_scored",
        )
        return False


def _score(
    config: Config, runtimes: dict[str, Runtime], samples: Samples, paired: PairedAnswers
) -> dict[str, dict[str, Any]]:
    """Runs both files on the evaluation split. Returns their scores, if it has their labels."""
    has_labels = samples.is_labelled and not answers.is_backbone(config)
    tallies = {}
    if has_labels:
        tallies = {name: scoring.Tally(config, samples) for name in runtimes}
    for batch in samples.to_score("Scoring"):
        features, labels = batch
        outputs = {name: runtime.run(features["image"]) for name, runtime in runtimes.items()}
        paired.add(outputs["float32"], outputs["quantized"], labels if has_labels else None)
        for name, tally in tallies.items():
            tally.add(outputs[name], batch)
    return {
        name: {key: value for key, value in tally.scores().items() if key in _REPORTED}
        for name, tally in tallies.items()
    }


def _cost(config: Config, runtime: Runtime) -> dict[str, Any]:
    size, seconds = config.eval.isize, []
    image = np.random.default_rng(0).integers(0, 256, (1, size, size, 3), np.uint8)
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        runtime.run(image)
        seconds.append(time.perf_counter() - start)
    path = os.path.join(runtime.folder, versions.MODEL_FILES[runtime.file_format])
    return {"num_bytes": os.path.getsize(path), "latency_ms": 1000 * statistics.median(seconds)}
