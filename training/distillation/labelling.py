"""Runs the teacher before the student's first step, and stores all that the run needs of it."""

from __future__ import annotations

import dataclasses
import logging

from tpu_utils import storage
from tpu_utils.claim import Claim
from tpu_utils.runtime import Device
from training.distillation.planning import Distillation
from training.distillation.stored import Stored
from training.distillation.teacher import AfterLoop
from training.engines.base import Engine
from training.evaluation.summary import summary
from training.plan import Plan, Work
from training.run import history
from training.run.folder import Run

_log = logging.getLogger(__name__)


def with_soft_labels(
    plan: Plan, device: Device, run: Run, engine: Engine, claim: Claim | None, after_loop: AfterLoop
) -> Plan:
    """Computes whichever of the teacher's scores and soft labels the run has not stored.

    Every worker must call it. The chief, which has the `claim`, writes the files.
    """
    distillation = plan.distillation
    assert distillation is not None
    teacher = distillation.teacher
    stored = Stored(run)
    lacks_scores = plan.source.eval is not None and distillation.record.scores is None
    lacks_soft_labels = distillation.soft_labels is None and plan.work is not Work.NOTHING
    if claim:
        claim.check()
        _store_inputs(distillation, stored)
    if teacher is None or not (lacks_scores or lacks_soft_labels):
        return plan

    teacher.prepare(device, stored.scratch_folder)
    engine.barrier()
    if lacks_scores:
        scores = teacher.scores(plan.source, device, after_loop)
        _log.info("The teacher: %s", summary(scores))
        record = dataclasses.replace(distillation.record, scores=scores)
        distillation = dataclasses.replace(distillation, record=record)
        if claim:
            claim.check()
            stored.write_teacher(record)
    if lacks_soft_labels:
        _log.info("Computing the teacher's soft labels for %s images.", f"{plan.num_images:,}")
        soft_labels = teacher.soft_labels(plan.training_source, device, after_loop)
        distillation = dataclasses.replace(distillation, soft_labels=soft_labels)
        if claim:
            claim.check()
            stored.write_soft_labels(soft_labels, distillation.soft_labels_key)
    engine.barrier()
    if claim:
        storage.remove(stored.scratch_folder)
    return dataclasses.replace(plan, distillation=distillation)


def _store_inputs(distillation: Distillation, stored: Stored) -> None:
    """Records which teacher and which unlabelled images the run learns from."""
    if distillation.unlabelled:
        stored.write_selection(distillation.unlabelled.selection)
    if distillation.record == stored.read_teacher():
        return
    if distillation.teacher:
        distillation.teacher.describe_in(stored.teacher_run)
        history.write(stored.teacher_run.folder, distillation.teacher_history)
    stored.write_teacher(distillation.record)
