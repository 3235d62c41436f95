"""The compiler's checks: whether the steps compile for the TPU, and whether they fit."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from tpu_utils.runtime import Device
from tputrain.checks.checks import Check
from tputrain.checks.compiler import environment
from tputrain.checks.compiler.client import Compiled, Rejected
from tputrain.checks.lowering import Steps
from tputrain.checks.sizing import BATCHES, Sizer
from training.plan import Plan

_log = logging.getLogger(__name__)
_LEFT_OUT = "That leaves out the infeed's queue, and cross-replica buffers beyond 8 cores."
_SHRINK = "Use smaller images, a smaller model, or a TPU with more memory."


def check(plan: Plan, device: Device, generation: str, search: bool) -> Iterator[Check]:
    steps = Steps(plan, device)
    try:
        yield from _check(steps, plan, device, generation, search)
    except Rejected as error:
        fix = "Write that part of the model with other ops, and with static shapes."
        yield Check("compiler", "failed", str(error), fix)


def _check(
    steps: Steps, plan: Plan, device: Device, generation: str, search: bool
) -> Iterator[Check]:
    batch, passes = steps.train_batch, steps.config.train.grad_accum_steps
    # Lowering finds most of the ops that TPUs lack, so it is worth doing with no compiler too.
    train_hlo = steps.train(batch, passes)
    eval_hlo = steps.eval() if plan.evaluates else None
    if not environment.find():
        detail = "The steps lower to XLA, but whether they compile and fit is not known."
        yield Check("compiler", "skipped", detail, f"Run `{environment.INSTALL}`.")
        return

    def compile_train(batch: int, passes: int) -> Compiled:
        what = _batch(batch, passes)
        found = steps.compiled(steps.train(batch, passes), generation, what, passes)
        _log.info("%s: %s, %s.", what, size(found.hbm_bytes), "fits" if found.fits else "too much")
        return found

    found = steps.compiled(train_hlo, generation, "the training step", passes)
    sizer = Sizer(compile_train, steps.state_bytes, found.limit_bytes)
    what = f"Training, {_batch(batch, passes)} at {steps.config.train_size} px"
    row = _row(
        what, found, hbm_bytes=found.hbm_bytes, hbm_limit_bytes=found.limit_bytes, flops=found.flops
    )
    if found.fits:
        yield row._replace(detail=f"{row.detail} {_LEFT_OUT}")
    else:
        yield _with_suggestion(row, sizer, found, batch, passes, device.replicas)
    if eval_hlo:
        scoring = steps.compiled(eval_hlo, generation, "the evaluation step")
        yield _evaluation(steps, scoring, sizer, device.replicas)
    if search:
        yield _largest(sizer.largest(batch // passes, passes, found), passes, device.replicas)


def _row(what: str, found: Compiled, **figures: float | None) -> Check:
    detail = f"{what}: {size(found.hbm_bytes)} of a core's {size(found.limit_bytes)} of HBM"
    if found.flops:
        detail += f", and {found.flops / 1e9:,.1f} GFLOP a core and step"
    detail += " (from the cache)." if found.cached else "."
    return Check("compiler", "passed" if found.fits else "failed", detail, figures=figures)


def _with_suggestion(
    row: Check, sizer: Sizer, found: Compiled, batch: int, passes: int, cores: int
) -> Check:
    better = sizer.accumulation(batch, passes, found)
    if better is None:
        return row._replace(fix=f"Even one image to a pass is too much. {_SHRINK}")
    basis = f"compiled: {size(better.hbm_bytes)}" if better.hbm_bytes else "estimated, not compiled"
    return row._replace(
        fix=f"train.grad_accum_steps={better.passes} keeps the recipe ({basis}). Or, with no "
        f"accumulation, try train.batch_size={batch // better.passes * cores}.",
        figures={**row.figures, "suggested_grad_accum_steps": better.passes},
    )


def _evaluation(steps: Steps, found: Compiled, sizer: Sizer, cores: int) -> Check:
    what = f"Evaluation, {_batch(steps.eval_batch, 1)} at {steps.config.eval.isize} px"
    row = _row(what, found, eval_hbm_bytes=found.hbm_bytes)
    if found.fits:
        return row
    most = min(sizer.extrapolated(steps.eval_batch, found), steps.eval_batch - 1)
    if not (smaller := [batch for batch in BATCHES if batch <= most]):
        return row._replace(fix=_SHRINK)
    batch = smaller[-1] * cores
    return row._replace(fix=f"eval.batch_size={batch} should fit (estimated), and scores the same.")


def _largest(images: int | None, passes: int, cores: int) -> Check:
    if images is None:
        return Check("largest batch", "failed", "No batch fits.", _SHRINK)
    total = images * passes * cores
    detail = f"train.batch_size={total} ({_batch(images * passes, passes)}) fits"
    detail += ", and the search goes no higher." if images == BATCHES[-1] else "."
    return Check("largest batch", "passed", detail, figures={"largest_batch_size": total})


def _batch(batch: int, passes: int) -> str:
    return f"{batch:,} images a core" + f" in {passes} passes" * (passes > 1)


def size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
