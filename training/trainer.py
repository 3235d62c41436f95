"""The outer loop: start or resume, train stage by stage, and pause to evaluate."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

import tensorflow as tf

from hparams.config import PROBE_STEP
from hparams.errors import Interrupted, UserError
from input_pipeline.sources import digests
from tpu_utils import access, checkpoints, guards, storage
from tpu_utils.claim import Claim, claimed
from tpu_utils.runtime import Device
from training import (
    advice,
    engines,
    evaluator,
    history,
    initial,
    lone_images,
    probe,
    stages,
    summaries,
)
from training.description import describe, summary
from training.device_settings import on_device
from training.engine import Diverged, Engine
from training.metrics import Scores
from training.monitor import Monitor
from training.plan import Plan
from training.runs import Run, Saved
from training.state import check_one_model

_log = logging.getLogger(__name__)


def train(plan: Plan, device: Device, run: Run, probe_command: str) -> tuple[int, Scores | None]:
    """Returns the step reached, and its scores if there is data to evaluate on.

    `probe_command` is what the user is offered where tuning would take long.
    """
    device.check_reachable(model_dir=run.folder, data_dir=plan.source.folder)
    _log.info("Training on %s with the %s engine.", device.description, device.engine)
    _log.info("%s", describe(plan))
    advice.on_few_images(plan)
    advice.on_cache(plan, device)
    if plan.source.eval is None:
        _log.warning("The data has no validation or test split, so the run is not evaluated.")
    micro_batch_size = plan.config.train.batch_size // plan.config.train.grad_accum_steps
    lone_images.warn(
        device, micro_batch_size, "Raise train.batch_size or lower train.grad_accum_steps"
    )
    if plan.evaluates:
        lone_images.warn(device, plan.config.eval.batch_size, "Raise eval.batch_size")
    engine = engines.for_device(device, plan.source)
    with contextlib.ExitStack() as stack:
        stack.callback(engine.close)
        stop = stack.enter_context(guards.stop_requests())
        minutes = plan.config.runtime.stall_minutes
        alive = stack.enter_context(guards.watchdog(minutes, device.was_preempted))

        def should_stop() -> bool:
            alive()
            return engine.any_worker(stop.is_set())

        engine.barrier()  # Every worker has made its plan before the chief changes the folder.
        claim = _open(plan, device, run, stack) if device.is_chief else None
        engine.barrier()
        start = tf.train.latest_checkpoint(run.folder)
        if engine.any_worker(start is None):
            raise UserError(
                f"Not every worker sees the chief's files in {run.folder}. Give all of them one "
                "--model_dir, in a bucket or on a shared disk."
            )
        step = checkpoints.step_of(start)
        if plan.config.train.probe and step < PROBE_STEP:
            hooks = _probe_hooks(
                advice.Pace(plan, device, probe_command), device, should_stop, alive
            )
            with _noticing_preemption(device, lambda: 0):
                plan, step = probe.take_step(plan, device, run, engine, claim, hooks), PROBE_STEP
        monitor = Monitor(plan, run, claim, step, should_stop, engine.profile)
        stack.callback(monitor.close)
        try:
            with _noticing_preemption(device, lambda: monitor.saved_step):
                return _run(plan, device, run, engine, monitor, should_stop)
        except Diverged as error:
            raise monitor.divergence(None) from error


def _probe_hooks(
    pace: advice.Pace, device: Device, should_stop: Callable[[], bool], alive: Callable[[], None]
) -> probe.Hooks:
    def stop_if_asked() -> None:
        if should_stop():
            raise _interrupted("Stopped", 0)

    def after_loop(steps: int) -> None:
        pace.after_loop(steps)
        stop_if_asked()

    # The chief fits alone, so it cannot ask other workers whether to stop.
    return probe.Hooks(pace.pause, after_loop, stop_if_asked if device.hosts == 1 else alive)


@contextlib.contextmanager
def _noticing_preemption(device: Device, saved_step: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if device.was_preempted():
            raise _interrupted("The TPU was preempted", saved_step()) from error
        raise


def _open(plan: Plan, device: Device, run: Run, stack: contextlib.ExitStack) -> Claim:
    """Claims the folder, and leaves its `checkpoint` file pointing at the one to start from."""
    check_one_model(plan.config, plan.image_sizes)
    source = None if run.has_trained() else plan.source
    state = initial.state(on_device(plan.config, device), plan.weights, source)
    access.probe(run.folder, write=True)
    claim = stack.enter_context(claimed(run.folder))
    if run.has_trained():
        prefix = run.checkpoint("last")
        checkpoints.check_fit(prefix, state.saved)
        if prefix.startswith(run.archive.folder + "/"):  # All others are damaged.
            prefix = checkpoints.copy(prefix, run.folder)
        _log.info("Going on from step %d.", checkpoints.step_of(prefix))
    else:
        prefix = checkpoints.prefix(run.folder, 0)
    for folder in (run.folder, run.archive.folder):
        checkpoints.remove_unfinished(folder)
    _record_images(plan, run, checkpoints.step_of(prefix))
    run.write(Saved(plan.config, plan.recipe, plan.last_step))
    if not run.has_trained():
        checkpoints.save(prefix, state.saved)
    checkpoints.point_at(prefix)
    return claim


def _record_images(plan: Plan, run: Run, step: int) -> None:
    assert plan.source.train is not None
    is_finished = step >= plan.last_step
    if is_finished and plan.config.train.probe != "only":
        return
    if step:
        past = history.read(run.folder).before(step)
    else:
        past = initial.inherited_history(plan.config.train.ft_init_ckpt)
    now = past.then(step, digests.of_split(plan.source, plan.source.train))
    if not is_finished:
        history.write(run.folder, now)
    elif now is not past:
        _log.warning("A probe is fitted once. To fit one to these images, give a new --model_dir.")


def _run(
    plan: Plan,
    device: Device,
    run: Run,
    engine: Engine,
    monitor: Monitor,
    should_stop: Callable[[], bool],
) -> tuple[int, Scores | None]:
    config = on_device(plan.config, device)
    all_stages = stages.stages(config, plan.num_images)
    pauses = stages.evaluation_steps(config, plan.num_images, plan.num_eval_images)

    def stop_if_asked() -> None:
        if should_stop():
            raise _interrupted("Stopped", monitor.saved_step)

    scorer = evaluator.Evaluator(run, config, plan.source, device, engine, stop_if_asked)
    if pauses:  # Warns of images that were trained on now, before the time is spent.
        scorer.leakage.marked_split(max(plan.last_step, monitor.saved_step))
    while True:
        step = monitor.saved_step
        prefix = checkpoints.prefix(run.folder, step)
        finished, scores = step >= plan.last_step, None
        # The last step is always scored anew: the data or the settings may have changed.
        if pauses and (finished or step in pauses and not monitor.scores_at(step)):
            scores = scorer.score_and_archive(prefix)
            is_probe = bool(config.train.probe) and step == PROBE_STEP
            _log.info("%s%s", "The probe's scores. " * is_probe, summary(scores))
            if device.is_chief:
                summaries.write_scores(storage.join(run.folder, "eval"), scores)
            monitor.record_scores(scores)
        if finished:
            return step, scores
        stop_if_asked()
        stage = next(stage for stage in all_stages if stage.end > step)
        until = min(stage.end, plan.last_step, *(pause for pause in pauses if pause > step))
        monitor.begin(until)
        engine.train(stage.config, prefix, until, monitor.after_loop)
        if monitor.stopped:
            raise _interrupted("Stopped", monitor.saved_step)
        engine.barrier()  # The chief has written the checkpoint that the others will read.


def _interrupted(reason: str, step: int) -> Interrupted:
    return Interrupted(
        f"{reason}. The checkpoint of step {step} is saved; run the same command to go on."
    )
