"""Fits a run's linear probe: a classifier on the features of the frozen backbone.

The result is saved as the checkpoint of step 1. Fine-tuning, if any, continues from there.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hparams import Config, errors, overrides
from hparams.config import PROBE_STEP
from hparams.errors import UserError
from input_pipeline import preprocessing, sources
from input_pipeline.source import Shard, Source, Split, count
from input_pipeline.sources import digests
from models.builder import CLASSIFIER_BIAS, CLASSIFIER_KERNEL
from tpu_utils import checkpoints, progress
from tpu_utils.claim import Claim
from tpu_utils.runtime import Device
from training import initial, losses
from training.device_settings import on_device
from training.engines.base import Engine
from training.evaluation.metrics import Scores
from training.plan import Plan
from training.probe import features, linear
from training.run.folder import Run, run_at

_log = logging.getLogger(__name__)
# One fit is clearly better than another if it gains this much accuracy, and its loss is lower by
# this many standard errors.
_MIN_ACCURACY_GAIN = 0.02
_MIN_STANDARD_ERRORS = 2
# A sample is very unlikely to miss a class of which it is expected to hold this many images.
_SAFE_EXPECTED_COUNT = 20


class Hooks(NamedTuple):
    """Callbacks through which the trainer measures speed and stops when it is asked to."""

    before_pass: Callable[[], None]  # Before each pass over the data.
    after_loop: Callable[[int], None]  # Gets the loop's number of steps.
    between_fits: Callable[[], None]  # Only the chief calls it.


def fit_probe(
    plan: Plan, device: Device, run: Run, engine: Engine, claim: Claim | None, hooks: Hooks
) -> Plan:
    """Reads the checkpoint of step 0, fits the classifier, and writes the probe's checkpoint.

    Returns the plan, with cropping turned off if the probe is clearly better without it.
    Every worker must call it to extract features. The chief, which has the `claim`, does the rest.
    """
    initial_prefix = checkpoints.prefix(run.folder, 0)
    variables = checkpoints.read(initial_prefix)
    split = _split_within_memory(plan, num_features=len(variables[CLASSIFIER_KERNEL]))

    def extract_and_fit(plan: Plan) -> linear.Fit | None:
        config = on_device(plan.config, device)
        hooks.before_pass()
        data = features.extract(engine, device, config, split, initial_prefix, hooks.after_loop)
        return _fit_classifier(plan, data, variables, hooks.between_fits) if claim else None

    fit = extract_and_fit(plan)
    if tries_without_cropping(plan.config):
        uncropped_config = overrides.apply(plan.config, {"data.whole_image": True})
        uncropped_plan = dataclasses.replace(plan, config=uncropped_config)
        uncropped_fit = extract_and_fit(uncropped_plan)
        is_better = False
        if fit and uncropped_fit:  # Only the chief has them.
            is_better = is_clearly_better(uncropped_fit, fit)
        if engine.any_worker(is_better):
            _log.info(
                "The probe is clearly better on the whole image than on its centre, so this run "
                "does not crop. --nowhole_image keeps the crops."
            )
            plan = uncropped_plan
            fit = uncropped_fit
    if claim and fit:
        _log_fit(fit, split, plan)
        claim.check()
        _save(fit, variables, plan, run)
    engine.barrier()
    return plan


def tries_without_cropping(config: Config) -> bool:
    """Whether the probe is fitted twice, to compare centre crops with uncropped images."""
    return config.data.whole_image is None and preprocessing.evaluation_crops(config)


def scores(run: Run) -> Scores | None:
    """Returns the scores of the run's probe, if they are comparable with its latest scores."""
    if not run.read().config.train.probe:
        return None
    best = run.archive.chosen()
    if best and best["step"] == PROBE_STEP:
        return best  # These are up to date: the archive is scored again when the data changes.
    rows = run.read_metrics()["evaluations"]
    if rows and rows[0]["step"] == PROBE_STEP and rows[0]["basis"] == rows[-1]["basis"]:
        return rows[0]
    return None


def is_clearly_better(fit: linear.Fit, other: linear.Fit) -> bool:
    """Compares two fits to the same examples, by accuracy and by a paired test of their losses."""
    if fit.accuracy is None or other.accuracy is None:
        return False
    accuracy_gain = fit.accuracy - other.accuracy
    loss_gain = other.loss - fit.loss
    standard_error = np.linalg.norm(fit.shares * (other.losses - fit.losses - loss_gain))
    return bool(
        accuracy_gain >= _MIN_ACCURACY_GAIN and loss_gain > _MIN_STANDARD_ERRORS * standard_error
    )


def _split_within_memory(plan: Plan, num_features: int) -> Split:
    """Returns the training split, or a sample with every class if it exceeds `train.probe_mb`."""
    split = plan.source.train
    assert split is not None
    num_classes = plan.config.model.num_classes
    budget_mb = plan.config.train.probe_mb

    def bytes_needed(num_examples: int) -> int:
        return linear.memory(num_examples, width=num_features, classes=num_classes)

    bytes_per_example = bytes_needed(1) - bytes_needed(0)
    max_examples = (budget_mb * 2**20 - bytes_needed(0)) // bytes_per_example
    max_examples = min(max_examples, features.MAX_EXAMPLES)
    min_examples = min(plan.num_images, linear.FOLDS * num_classes)
    if max_examples < min_examples:
        raise UserError(
            f"A probe of {num_classes:,} classes on {num_features:,} features needs at least "
            f"{math.ceil(bytes_needed(min_examples) / 2**20):,} MiB. Raise train.probe_mb, which "
            f"is {budget_mb:,}, or train without a probe by setting train.probe=None. Both keys "
            "go in --hparam_str.",
            code="probe_exceeds_memory",
        )
    if max_examples >= plan.num_images:
        return split

    for stride in itertools.count(math.ceil(plan.num_images / max_examples)):
        # If records cycle through the classes, a stride with a common factor would skip some.
        if math.gcd(stride, num_classes) > 1:
            continue
        shards = _sample_records(plan.source, stride)
        if count(shards) <= max_examples:
            break
    errors.warn(
        f"To fit in memory, the probe uses one in {stride} of the training images, and more of any "
        "rare class. To use them all, set "
        f"train.probe_mb={math.ceil(bytes_needed(plan.num_images) / 2**20)}.",
        code="probe_subsampled",
    )
    # This must be a plain `Split`, since a TFDS split would read all of its records.
    return Split(split.name, shards, sources.class_counts(plan.source, split))


def _sample_records(source: Source, stride: int) -> tuple[Shard, ...]:
    """Takes every `stride`-th training record, and extra records of any rare class."""
    split = source.train
    assert split is not None
    strided = split.interleaved_part(0, stride)
    class_counts = np.array(sources.class_counts(source, split))
    rarest_count = class_counts[class_counts > 0].min(initial=split.num_examples)
    if rarest_count >= _SAFE_EXPECTED_COUNT * stride:
        return strided  # This avoids reading all the labels of a large split.
    extra = _records_of_rare_classes(source, split, strided, num_classes=len(class_counts))
    # The extra records must come first: a record is numbered by the first shard that spans it.
    return (*extra, *strided)


def _records_of_rare_classes(
    source: Source, split: Split, sample: tuple[Shard, ...], num_classes: int
) -> list[Shard]:
    """Finds the records to add to `sample` so that each class has an image for each fold."""
    sampled_counts: collections.Counter[int] = collections.Counter()
    for shard in sample:
        labels, _ = sources.shard_labels(source, split, shard)
        sampled_counts.update(labels.tolist())
    sampled_records = {shard.path: shard.records for shard in sample}

    def needs_more(label: int) -> bool:
        return sampled_counts[label] < linear.FOLDS

    extra = []
    for shard in split.shards:
        labels, record_indexes = sources.shard_labels(source, split, shard)
        rare_classes = [label for label in range(num_classes) if needs_more(label)]
        candidates = np.unique(record_indexes[np.isin(labels, rare_classes)])
        for record in candidates.tolist():
            if record in sampled_records.get(shard.path, ()):
                continue
            start, stop = np.searchsorted(record_indexes, [record, record + 1])
            record_labels = labels[start:stop].tolist()
            if any(needs_more(label) for label in record_labels):
                sampled_counts.update(record_labels)
                position = shard.records.index(record)
                extra.append(shard.part(position, position + 1))
    return extra


def _fit_classifier(
    plan: Plan,
    data: features.Features,
    variables: dict[str, np.ndarray],
    between_fits: Callable[[], None],
) -> linear.Fit:
    """Fits with and without the pretrained classifier as the prior. Returns the better fit."""
    config = plan.config
    targets = data.multi_hot(config.model.num_classes)
    missing_classes = np.flatnonzero(~targets[data.weights > 0].any(axis=0))
    if len(missing_classes):
        errors.warn(
            f"The probe has no training image for {len(missing_classes)} class(es), such as "
            f"{plan.source.class_names[missing_classes[0]]!r}. It cannot learn those classes. "
            "Add training images for them.",
            code="probe_missing_classes",
        )
    pretrained_prior = _pretrained_prior(plan, variables)
    priors = [pretrained_prior, None] if pretrained_prior else [None]

    fits = []
    with progress.bar("Cross-validating", None, " fits", leave=False, delay=5) as bar:

        def advance() -> None:
            bar.update()
            between_fits()

        for prior in priors:
            fit = linear.fit(
                data.values,
                targets,
                data.weights,
                data.groups,
                sigmoid=losses.uses_sigmoid(config),
                seed=config.train.seed,
                prior=prior,
                has_bias=CLASSIFIER_BIAS in variables,
                between_fits=advance,
            )
            fits.append(fit)
    return min(fits, key=lambda fit: fit.loss)


def _pretrained_prior(plan: Plan, variables: dict[str, np.ndarray]) -> linear.Classifier | None:
    """Returns the pretrained classifier, with zeros for new classes, if it is usable as a prior."""
    if not plan.weights:
        return None
    shared = initial.shared_classes(plan.config, plan.weights)
    # A classifier that was trained on these images would win any cross-validation, and would so
    # keep the mistakes that corrected labels are meant to undo.
    if not shared or _was_pretrained_on_most_images(plan):
        return None
    is_shared = np.isin(np.arange(plan.config.model.num_classes), list(shared))
    bias = variables.get(CLASSIFIER_BIAS, np.float32(0))
    return linear.Classifier(variables[CLASSIFIER_KERNEL] * is_shared, bias * is_shared)


def _was_pretrained_on_most_images(plan: Plan) -> bool:
    """Whether --init_from names a run that trained on more than half of these training images."""
    pretrained_on = initial.inherited_history(plan.config.train.ft_init_ckpt)
    if not pretrained_on.changes:
        return False
    assert plan.source.train is not None
    images = digests.of_split(plan.source, plan.source.train)
    return images is not None and pretrained_on.matches(images).mean() > 0.5


def _log_fit(fit: linear.Fit, split: Split, plan: Plan) -> None:
    if fit.accuracy is None:
        errors.warn(
            "No class has two images or groups to cross-validate with, so the probe uses a default "
            "L2 penalty.",
            code="probe_not_cross_validated",
        )
        return
    message = f"Fitted a probe to {split.num_examples:,} images, at an L2 penalty of {fit.l2:.3g}."
    # One of our runs may have trained on these images, which would make this score too high.
    location = plan.config.train.ft_init_ckpt
    starts_from_our_run = bool(location and run_at(location))
    if not plan.evaluates and not starts_from_our_run:
        message += f" Its top-1 in cross-validation is {fit.accuracy:.2%}."
    _log.info("%s", message)


def _save(fit: linear.Fit, variables: dict[str, np.ndarray], plan: Plan, run: Run) -> None:
    """Writes the probe's checkpoint, which is `variables` with the fitted classifier."""
    updates = {
        CLASSIFIER_KERNEL: fit.kernel,
        CLASSIFIER_BIAS: fit.bias,
        CLASSIFIER_KERNEL + checkpoints.EMA_SUFFIX: fit.kernel,
        CLASSIFIER_BIAS + checkpoints.EMA_SUFFIX: fit.bias,
        checkpoints.STEP: np.array(PROBE_STEP, np.int64),
    }
    # The config, which says whether to crop, is written first. If the process is killed before the
    # checkpoint is written, the run is still at step 0, and is planned anew.
    run.write(dataclasses.replace(run.read(), config=plan.config))
    prefix = checkpoints.prefix(run.folder, PROBE_STEP)
    checkpoints.save(prefix, {name: updates.get(name, value) for name, value in variables.items()})
    run.publish(prefix, plan.config)
