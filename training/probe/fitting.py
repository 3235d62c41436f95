"""Fits a run's probe: a classifier on the features of the frozen backbone.

The result is saved as the checkpoint of step 1. Fine-tuning, if any, continues from there.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hparams import Config, errors, overrides
from hparams.config import PROBE_STEP
from input_pipeline import preprocessing
from input_pipeline.source import Source, Split
from input_pipeline.sources import digests
from models.builder import CLASSIFIER_BIAS, CLASSIFIER_KERNEL, is_in_classifier
from tpu_utils import checkpoints, progress
from tpu_utils.claim import Claim
from tpu_utils.runtime import Device
from training import initial, losses
from training.device_settings import on_device
from training.engines.base import Engine
from training.evaluation.metrics import Scores
from training.plan import Plan
from training.probe import attention, features, heads, linear, out_of_fold, sampling
from training.probe.cross_validation import CrossValidation
from training.probe.workload import Workload
from training.run.folder import Run, run_at
from training.state import TrainState

_log = logging.getLogger(__name__)
# Crops help the fine-tuning that follows, so they go only for this much accuracy.
_MIN_GAIN_TO_STOP_CROPPING = 0.02


class _Probe(NamedTuple):
    fit: heads.Fit
    other_head: heads.Fit | None  # The fit that lost, if two heads were compared.
    predictions: out_of_fold.OutOfFold


def fit_probe(
    plan: Plan, device: Device, run: Run, engine: Engine, claim: Claim | None, hooks: features.Hooks
) -> Plan:
    """Reads the checkpoint of step 0, fits the classifier, and writes the probe's checkpoint.

    Returns the plan, with what the probe chose: no cropping, or an attention head.
    Every worker must call it to extract features. The chief, which has the `claim`, does the rest.
    """
    initial_prefix = checkpoints.prefix(run.folder, 0)
    variables = checkpoints.read(initial_prefix)
    workload = Workload(plan, device, width=len(variables[CLASSIFIER_KERNEL]))
    config = workload.config
    if workload.reason_to_skip_attention:
        _log.info("An attention head is not tried, since %s.", workload.reason_to_skip_attention)
    split = sampling.split_within_memory(plan, workload.memory)

    def extract_and_fit(config: Config) -> _Probe | None:
        data = features.extract(engine, device, config, plan.source, split, initial_prefix, hooks)
        return _fit_classifier(plan, split, data, variables, hooks.on_host) if claim else None

    probe = extract_and_fit(config)
    if tries_without_cropping(config):
        uncropped = extract_and_fit(overrides.apply(config, {"data.whole_image": True}))
        is_better = False
        if probe and uncropped:  # Only the chief has them.
            is_better = uncropped.fit.validation.is_clearly_better_than(
                probe.fit.validation, _MIN_GAIN_TO_STOP_CROPPING
            )
        if engine.any_worker(is_better):
            _log.info(
                "The probe is clearly better on the whole image than on its centre, so this run "
                "does not crop. --nowhole_image keeps the crops."
            )
            plan = _with_settings(plan, {"data.whole_image": True})
            probe = uncropped

    has_attention = probe is not None and isinstance(probe.fit, attention.Fit)
    if config.train.choose_pooling and engine.any_worker(has_attention):
        plan = _with_settings(plan, {"model.pooling": "attention"})
        variables = _with_attention_head(variables, on_device(plan.config, device))
    if claim and probe:
        _log_fit(probe, split, plan)
        claim.check()
        _save(probe, variables, plan, run)
    engine.barrier()
    return plan


def _with_settings(plan: Plan, settings: overrides.Overrides) -> Plan:
    return dataclasses.replace(plan, config=overrides.apply(plan.config, settings))


def _with_attention_head(variables: dict[str, np.ndarray], config: Config) -> dict[str, np.ndarray]:
    """Returns a checkpoint's variables with a new classifier, that of `config`."""
    result = {}
    for name, variable in TrainState(config).saved.items():
        result[name] = variable.numpy() if is_in_classifier(name) else variables[name]
    return result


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


def _fit_classifier(
    plan: Plan,
    split: Split,
    data: features.Features,
    variables: dict[str, np.ndarray],
    between_fits: Callable[[], None],
) -> _Probe:
    """Fits each head, with and without the pretrained classifier as its prior. Keeps the best."""
    config = plan.config
    targets = data.multi_hot(config.model.num_classes)
    missing_classes = np.flatnonzero(~targets[data.weights > 0].any(axis=0))
    if len(missing_classes):
        errors.warn(
            f"The probe has no training image for {len(missing_classes)} class(es), such as "
            f"{plan.source.class_names[missing_classes[0]]!r}. It can predict those only if the "
            "initial weights know them. Add training images for them.",
            code="probe_missing_classes",
        )
    sigmoid = losses.uses_sigmoid(config)
    examples = CrossValidation(
        targets, data.weights, data.groups, sigmoid=sigmoid, seed=config.train.seed
    )
    pretrained_prior = _pretrained_prior(plan, variables)
    priors: list[linear.Classifier | None] = [None]
    if pretrained_prior:
        priors.insert(0, pretrained_prior)

    with progress.bar("Cross-validating", None, " steps", leave=False, delay=5) as bar:

        def advance() -> None:
            bar.update()
            between_fits()

        fit, other_head = heads.fit(
            config, data, examples, priors, CLASSIFIER_BIAS in variables, advance
        )

    assert plan.source.train is not None
    held_out = fit.validation.held_out
    predictions = out_of_fold.OutOfFold(
        indexes=sampling.indexes_in(plan.source.train, split)[held_out],
        folds=fit.validation.folds,
        groups=data.groups[held_out],
        labels=data.labels[held_out],
        logits=fit.validation.logits,
    )
    return _Probe(fit, other_head, predictions)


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


def _log_fit(probe: _Probe, split: Split, plan: Plan) -> None:
    fit = probe.fit
    if fit.validation.accuracy is None:
        errors.warn(
            "No class has two images or groups to cross-validate with, so the probe uses default "
            "settings.",
            code="probe_not_cross_validated",
        )
        return
    message = f"Fitted {heads.name(fit)} to {split.num_examples:,} images"
    if isinstance(fit, linear.Fit):
        message += f", at an L2 penalty of {fit.l2:.3g}"
    # One of our runs may have trained on these images, which would make these scores too high.
    location = plan.config.train.ft_init_ckpt
    can_give_scores = not (location and run_at(location))
    is_wanted = probe.other_head is not None or not plan.evaluates
    if is_wanted and can_give_scores and not _has_only_answers(plan.source):
        message += f". Its top-1 in cross-validation is {fit.validation.accuracy:.2%}"
        if probe.other_head:
            other = probe.other_head
            message += f", and that of {heads.name(other)} is {other.validation.accuracy:.2%}"
    _log.info("%s.", message)


def _has_only_answers(source: Source) -> bool:
    """Whether every image had no label until a person answered it, as in `label`.

    Such images were chosen for being hard, or easy, so a score on them says nothing about others.
    """
    if source.manifest is None:
        return False
    from input_pipeline import image_table  # It imports pyarrow, which other data does not need.

    table = image_table.read(source.folder, source.manifest, ["was", "shard"])
    if table is None:
        return False
    given_labels = table["was"].filter(table["shard"].is_valid())
    return all(labels == [] for labels in given_labels.to_pylist())


def _save(probe: _Probe, variables: dict[str, np.ndarray], plan: Plan, run: Run) -> None:
    """Writes the probe's checkpoint, which is `variables` with the fitted classifier."""
    fitted = heads.weights(probe.fit)
    saved = {}
    for name, value in variables.items():
        new_value = fitted.get(name.removesuffix(checkpoints.EMA_SUFFIX))
        saved[name] = value if new_value is None else np.full_like(value, new_value)
    saved[checkpoints.STEP] = np.array(PROBE_STEP, np.int64)

    # The config, which says what the probe chose, is written first. If the process is killed before
    # the checkpoint is written, the run is still at step 0, and is planned anew.
    run.write(dataclasses.replace(run.read(), config=plan.config))
    out_of_fold.write(run.folder, probe.predictions)
    prefix = checkpoints.prefix(run.folder, PROBE_STEP)
    checkpoints.save(prefix, saved)
    run.publish(prefix, plan.config)
