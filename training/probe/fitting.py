"""A linear probe as a run's first step: the classifier, fitted to a frozen backbone's features."""

from __future__ import annotations

import collections
import dataclasses
import functools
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
from models.parts import CLASSIFIER_BIAS, CLASSIFIER_KERNEL
from tpu_utils import checkpoints, progress
from tpu_utils.claim import Claim
from tpu_utils.runtime import Device
from training import initial, known_classes, losses
from training.device_settings import on_device
from training.engines.base import Engine
from training.evaluation.metrics import Scores
from training.plan import Plan
from training.probe import features, linear
from training.run.folder import Run

_log = logging.getLogger(__name__)
# The whole image is clearly better with this much more accuracy, and a loss that is lower by this
# many standard errors.
_CLEAR_GAIN = 0.02
_CLEAR_ERRORS = 2
_ENOUGH_EXPECTED = 20  # A class that a sample should have this many images of will not be missed.


class Hooks(NamedTuple):
    before_pass: Callable[[], None]
    after_loop: Callable[[int], None]  # Hears of each loop's number of steps.
    between_fits: Callable[[], None]  # Only the chief calls it.


def take_step(
    plan: Plan, device: Device, run: Run, engine: Engine, claim: Claim | None, hooks: Hooks
) -> Plan:
    """From the checkpoint of step 0 to the probe's. Returns the plan, with the view that won.

    Every worker must call it. The chief, which holds the claim, fits and writes.
    """
    start = checkpoints.prefix(run.folder, 0)
    values = checkpoints.read(start)
    split = _sample(plan, width=len(values[CLASSIFIER_KERNEL]))

    def fit(plan: Plan) -> linear.Fit | None:
        config = on_device(plan.config, device)
        hooks.before_pass()
        kept = features.extract(engine, device, config, split, start, hooks.after_loop)
        return _fitted(plan, kept, values, hooks.between_fits) if claim else None

    found = fit(plan)
    if tries_both_views(plan.config):
        config = overrides.apply(plan.config, {"data.whole_image": True})
        uncropped = dataclasses.replace(plan, config=config)
        whole = fit(uncropped)
        if engine.any_worker(bool(whole and found and is_clearly_better(whole, found))):
            _log.info(
                "The probe is clearly better on the whole image than on its centre, so this run "
                "does not crop. --nowhole_image keeps the crops."
            )
            plan, found = uncropped, whole
    if claim and found:
        _report(found, split, plan)
        claim.check()
        _save(found, values, plan, run)
    engine.barrier()
    return plan


def tries_both_views(config: Config) -> bool:
    return config.data.whole_image is None and preprocessing.evaluation_crops(config)


def scores(run: Run) -> Scores | None:
    """Those of the probe that the run began with, if it has any that compare with the latest."""
    if not run.read().config.train.probe:
        return None
    chosen = run.archive.chosen()
    if chosen and chosen["step"] == PROBE_STEP:
        return chosen  # The archive scores it again after a resume on other data.
    rows = run.read_metrics()["evaluations"]
    if rows and rows[0]["step"] == PROBE_STEP and rows[0].get("basis") == rows[-1].get("basis"):
        return rows[0]
    return None


def is_clearly_better(one: linear.Fit, other: linear.Fit) -> bool:
    """Of two fits to the same examples, compared example by example."""
    if one.accuracy is None or other.accuracy is None:
        return False
    gain = other.loss - one.loss
    error = np.linalg.norm(one.shares * (other.losses - one.losses - gain))
    return bool(one.accuracy - other.accuracy >= _CLEAR_GAIN and gain > _CLEAR_ERRORS * error)


def _sample(plan: Plan, width: int) -> Split:
    """The training split, or a sample of it with every class, to stay within `train.probe_mb`."""
    split, classes = plan.source.train, plan.config.model.num_classes
    assert split is not None
    needed = functools.partial(linear.memory, width=width, classes=classes)
    room = ((plan.config.train.probe_mb << 20) - needed(0)) // (needed(1) - needed(0))
    room, fewest = min(room, features.MAX_EXAMPLES), min(plan.num_images, linear.FOLDS * classes)
    if room < fewest:
        raise UserError(
            f"A probe of {classes:,} classes on {width:,} features needs at least "
            f"{math.ceil(needed(fewest) / 2**20):,} MiB. Raise train.probe_mb, which is "
            f"{plan.config.train.probe_mb:,}, or do without one with train.probe=None.",
            code="probe_exceeds_memory",
        )
    if room >= plan.num_images:
        return split
    for stride in itertools.count(math.ceil(plan.num_images / room)):
        # Records may take the classes in turn, and a common factor would then skip some altogether.
        if math.gcd(stride, classes) > 1:
            continue
        shards = _sampled_shards(plan.source, stride)
        if count(shards) <= room:
            break
    errors.warn(
        (
            "The probe uses one in %d of the training images, and more of any rare class. All of them "
            "need train.probe_mb=%d."
        )
        % (
            stride,
            math.ceil(needed(plan.num_images) / 2**20),
        ),
        code="probe_subsampled",
    )
    # A plain split, since TFDS's would give the hosts all of its records.
    return Split(split.name, shards, sources.class_counts(plan.source, split))


def _sampled_shards(source: Source, stride: int) -> tuple[Shard, ...]:
    """Every `stride`-th training record, and single ones that give each class an image a fold."""
    split = source.train
    assert split is not None
    regular = split.dealt(0, stride)
    totals = np.array(sources.class_counts(source, split))
    if totals[totals > 0].min(initial=split.num_examples) >= _ENOUGH_EXPECTED * stride:
        return regular  # Spares reading the labels of a large split.
    sampled: collections.Counter[int] = collections.Counter()
    for shard in regular:
        sampled.update(sources.shard_labels(source, split, shard)[0].tolist())
    taken = {shard.path: shard.records for shard in regular}
    singles = []
    for shard in split.shards:
        classes, owners = sources.shard_labels(source, split, shard)
        is_short = np.isin(classes, [x for x in range(len(totals)) if sampled[x] < linear.FOLDS])
        for record in np.unique(owners[is_short]).tolist():
            start, stop = np.searchsorted(owners, [record, record + 1])
            own = classes[start:stop].tolist()
            is_needed = any(sampled[each] < linear.FOLDS for each in own)
            if is_needed and record not in taken.get(shard.path, ()):
                sampled.update(own)
                place = shard.records.index(record)
                singles.append(shard.part(place, place + 1))
    # These come first: a record is numbered by the first shard whose span holds it.
    return (*singles, *regular)


def _fitted(
    plan: Plan,
    kept: features.Features,
    start: dict[str, np.ndarray],
    between_fits: Callable[[], None],
) -> linear.Fit:
    """Where the weights know some classes, their rows are tried as the prior."""
    config = plan.config
    hot = kept.hot(config.model.num_classes)
    if len(absent := np.flatnonzero(~hot[kept.weights > 0].any(0))):
        errors.warn(
            ("The probe has no image of %d class(es), such as %r.")
            % (*(len(absent), plan.source.class_names[absent[0]]),),
            code="probe_missing_classes",
        )
    priors: list[linear.Classifier | None] = [None]
    rows = known_classes.rows(config, plan.weights) if plan.weights else {}
    if rows and not _weights_know_images(plan):
        known = np.isin(np.arange(hot.shape[1]), list(rows))
        bias = start.get(CLASSIFIER_BIAS, np.float32(0))
        priors.insert(0, linear.Classifier(start[CLASSIFIER_KERNEL] * known, bias * known))
    with progress.bar("Cross-validating", None, " fits", leave=False, delay=5) as bar:

        def advance() -> None:
            bar.update()
            between_fits()

        fit = functools.partial(
            linear.fit,
            *(kept.values, hot, kept.weights, kept.groups),
            sigmoid=losses.uses_sigmoid(config),
            seed=config.train.seed,
            has_bias=CLASSIFIER_BIAS in start,
            between_fits=advance,
        )
        return min((fit(prior=prior) for prior in priors), key=lambda each: each.loss)


def _weights_know_images(plan: Plan) -> bool:
    """Whether they are a run's that trained on most of these images. Its classifier would win any
    cross-validation, and so keep the mistakes that corrected labels are meant to undo."""
    past = initial.inherited_history(plan.config.train.ft_init_ckpt)
    assert plan.source.train is not None
    images = digests.of_split(plan.source, plan.source.train) if past.changes else None
    return images is not None and past.matches(images).mean() > 0.5


def _report(found: linear.Fit, split: Split, plan: Plan) -> None:
    if found.accuracy is None:
        errors.warn(
            "No class has two images or groups to cross-validate with, so the probe takes a usual "
            "L2 penalty.",
            code="probe_not_cross_validated",
        )
        return
    location = plan.config.train.ft_init_ckpt
    # One of our runs may have trained on these images, which would flatter the score.
    is_wanted = not (plan.evaluates or location and initial.run_at(location))
    _log.info(
        "Fitted a probe to %s images, at an L2 penalty of %.3g.%s",
        *(f"{split.num_examples:,}", found.l2),
        f" Its top-1 in cross-validation is {found.accuracy:.2%}." * is_wanted,
    )


def _save(found: linear.Fit, start: dict[str, np.ndarray], plan: Plan, run: Run) -> None:
    head = {CLASSIFIER_KERNEL: found.kernel, CLASSIFIER_BIAS: found.bias}
    head |= {name + checkpoints.AVERAGE: value for name, value in head.items()}
    head[checkpoints.STEP] = np.array(PROBE_STEP, np.int64)
    # The view comes first: a run that has no checkpoint past step 0 is planned anew.
    run.write(dataclasses.replace(run.read(), config=plan.config))
    prefix = checkpoints.prefix(run.folder, PROBE_STEP)
    checkpoints.save(prefix, {name: head.get(name, value) for name, value in start.items()})
    run.publish(prefix, plan.config)
