"""Why evaluation sits at chance while training does not. Each suspect is tried on a sample."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
from collections import Counter
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from hparams import Config, errors, overrides
from hparams.errors import UserError
from input_pipeline import sources
from input_pipeline.normalization import normalize
from input_pipeline.source import Source
from models import context
from tpu_utils import checkpoints
from training import device_settings, lone_images
from training.evaluation import examples
from training.evaluation.metrics import Scores
from training.run.folder import Run
from training.state import restored_model

_SAMPLE = 256
_LEAST_LEAD = 0.15  # Of training's accuracy over guessing, before there is anything to explain.
_FALSE_ALARMS = 1e-4  # The chance that luck alone gives such a lead.


def warn(run: Run, config: Config, source: Source, prefix: str, scores: Scores) -> None:
    """If `scores` are at chance and training clearly is not, adds and logs a `diagnosis`."""
    counts = [row["num_examples"] for row in scores["per_class"] if row["num_examples"]]
    # A row is the accuracy of at least one batch.
    rows = run.read_metrics(up_to=checkpoints.step_of(prefix))["training"]
    rows = rows[-max(3, math.ceil(_SAMPLE / config.train.batch_size)) :]
    if not rows or len(counts) < 2:
        return
    trained = statistics.fmean(row["acc_top1"] for row in rows)
    commonest = max(counts) / scores["num_examples"]
    lead, score, chance = trained - commonest, scores["balanced_accuracy"], 1 / len(counts)
    if config.data.multiclass:  # Its recalls depend on a threshold, which top-1 does not.
        score, chance = scores["acc_top1"], commonest
    noise = 2 * math.sqrt(chance * (1 - chance) / scores["num_examples"])
    margin = min(lead / 10 + noise, lead / 3)
    if lead < _LEAST_LEAD or score > chance + margin:
        return
    if not _beats_guessing(run, source, trained, len(rows) * config.train.batch_size, commonest):
        return
    cause = _cause(device_settings.portable(config), source, prefix, gain=lead / 3)
    scores["diagnosis"] = f"Evaluation is at chance, but training gets {trained:.0%} right. {cause}"
    errors.warn(("%s") % (scores["diagnosis"],), code="accuracy_at_chance")


def _beats_guessing(run: Run, source: Source, accuracy: float, count: int, guess: float) -> bool:
    """Whether luck, or always naming the commonest class, cannot explain training's accuracy."""
    with contextlib.suppress(UserError):  # The training data may be gone.
        split = (
            source.train or sources.open_source(run.read().config, eval=False, download=False).train
        )
        assert split is not None
        count = min(count, split.num_examples)
        guess = max(guess, max(split.class_counts or [0]) / split.num_examples)
    noise = math.sqrt(-math.log(_FALSE_ALARMS) / (2 * count))  # Hoeffding's bound.
    return accuracy - guess >= max(_LEAST_LEAD, noise)


def _cause(config: Config, source: Source, prefix: str, gain: float) -> str:
    """A suspect is guilty if taking it away adds `gain` to the sample's accuracy."""
    features, labels = zip(*examples.batches(config, source, _SAMPLE), strict=True)
    images = [batch["image"] for batch in features]
    truth = np.concatenate(labels)

    def guesses(classify: Callable[[np.ndarray], tf.Tensor]) -> np.ndarray:
        return np.concatenate([np.argmax(classify(batch), -1) for batch in images])

    def accuracy(guessed: np.ndarray) -> float:
        return float(np.mean((truth == guessed[:, None]).any(-1)))

    scored = guesses(examples.classifier(config, prefix))
    enough, sample = accuracy(scored) + gain, f"of a sample of {len(truth)}"
    raw = overrides.apply(config, {"train.ema_decay": 0})
    found = accuracy(guesses(examples.classifier(raw, prefix)) if raw != config else scored)
    if found >= enough:
        return (
            f"The weights' moving average (EMA) lags behind: the weights as trained get "
            f"{found:.0%} {sample}. Train longer, lower train.ema_decay, or evaluate and "
            "export with --hparam_str=train.ema_decay=0."
        )
    if (found := accuracy(guesses(_with_batch_statistics(raw, prefix)))) >= enough:
        return (
            "Batch norm's moving statistics do not fit these images: with each batch's own, the "
            f"model gets {found:.0%} {sample}. Lower model.bn_momentum (it is "
            f"{config.model.bn_momentum:g}) or train longer, and check that the splits look alike."
        )
    # Guesses are matched to labels on one half and tried on the other, or any guesses would fit.
    pairs = list(zip(scored.tolist(), truth[:, 0].tolist(), strict=True))
    common = [pair for pair, _ in Counter(pairs[::2]).most_common()]
    meaning, commonest = dict(reversed(common)), max(Counter(truth[:, 0]).values()) / len(truth)
    matched = statistics.fmean(meaning.get(guess) == label for guess, label in pairs[1::2])
    wrong = [(guess, label) for guess, label in common if label not in (guess, -1)]
    if wrong and matched >= max(enough, commonest + gain):
        guess, label = wrong[0]
        return (
            "The labels differ between the splits: the model tells these classes apart, but calls "
            f"{source.class_names[label]!r} {source.class_names[guess]!r}, for one. Write all "
            "splits with one class map and one label offset, as `tputrain convert` does."
        )
    return (
        "Neither the moving average nor batch norm is the cause. Either this split's labels do "
        "not belong to its images, or the model has learnt the training images by heart. "
        "`tputrain report` shows its mistakes as pictures."
    )


def _with_batch_statistics(config: Config, prefix: str) -> Callable[[np.ndarray], tf.Tensor]:
    model = restored_model(config, prefix)

    def classify(images: tf.Tensor) -> tf.Tensor:
        with context.entered(context.Context(config.train.seed, step=0)):
            pixels = normalize(tf.cast(images, tf.float32), config.model.normalization)
            return model(pixels, training=True)

    return functools.partial(lone_images.paired, classify)
