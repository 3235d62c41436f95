"""The outer loop: start or resume, train stage by stage, and pause to evaluate."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from hparams import errors, overrides
from hparams.config import PROBE_STEP
from hparams.errors import Interrupted, UserError
from input_pipeline.sources import digests
from tpu_utils import access, checkpoints, guards, storage
from tpu_utils.claim import Claim, claimed
from tpu_utils.runtime import Device
from training import advice, engines, initial, lone_images, stages, summaries
from training.description import describe
from training.device_settings import on_device
from training.engines.base import Diverged, Engine
from training.evaluation import evaluator
from training.evaluation.metrics import Scores
from training.evaluation.summary import summary
from training.monitor import Monitor
from training.plan import Plan, Work
from training.probe import fitting
from training.run import archive, finished, history
from training.run.folder import Run, Saved
from training.state import check_one_model

_log = logging.getLogger(__name__)
_DRAFT = ".tputrain-refit"  # In a probe's folder, while it is fitted again.


class Outcome(NamedTuple):
    """The scores are None where the run is not evaluated."""

    step: int
    model_step: int
    last_scores: Scores | None
    model_scores: Scores | None


def train(plan: Plan, device: Device, run: Run, probe_command: str) -> Outcome:
    """`probe_command` is what the user is offered where tuning would take long."""
    device.check_reachable(model_dir=run.folder, data_dir=plan.source.folder)
    if plan.work is not Work.NOTHING:
        _log.info("Training on %s with the %s engine.", device.description, device.engine)
        _log.info("%s", describe(plan))
        advice.on_few_images(plan)
        advice.on_cache(plan, device)
    if plan.source.eval is None:
        errors.warn(
            "The data has no validation or test split, so the run is not evaluated.",
            code="no_eval_split",
        )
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
        # A probe is fitted again beside the old one, which stays whole until the new one is.
        target = Run(storage.join(run.folder, _DRAFT)) if plan.work is Work.REPLACE_PROBE else run
        claim = _open(plan, device, run, target, stack) if device.is_chief else None
        engine.barrier()
        start = tf.train.latest_checkpoint(target.folder)
        if engine.any_worker(start is None):
            raise UserError(
                f"Not every worker sees the chief's files in {run.folder}. Give all of them one "
                "--model_dir, in a bucket or on a shared disk.",
                code="model_dir_not_shared",
            )
        step, plan = checkpoints.step_of(start), _with_stored_model(plan, target)
        if plan.config.train.probe and step < PROBE_STEP:
            hooks = _probe_hooks(
                advice.Pace(plan, device, probe_command), device, should_stop, alive
            )
            with _noticing_preemption(device, lambda: 0):
                plan, step = (
                    fitting.take_step(plan, device, target, engine, claim, hooks),
                    PROBE_STEP,
                )
        if target is not run:
            if claim:
                run.replace_with(target)
                storage.remove(target.folder)
            engine.barrier()
            plan = _with_stored_model(plan, run)
        monitor = Monitor(plan, run, claim, step, should_stop, engine.profile)
        stack.callback(monitor.close)
        try:
            with _noticing_preemption(device, lambda: monitor.saved_step):
                return _run(plan, device, run, engine, monitor, should_stop)
        except Diverged as error:
            raise monitor.divergence(None) from error


def _with_stored_model(plan: Plan, run: Run) -> Plan:
    """The model is built many times, and the user may edit its file in between."""
    name = {"model.model_name": run.read().config.model.model_name}
    return dataclasses.replace(plan, config=overrides.apply(plan.config, name))


def _probe_hooks(
    pace: advice.Pace, device: Device, should_stop: Callable[[], bool], alive: Callable[[], None]
) -> fitting.Hooks:
    def stop_if_asked() -> None:
        if should_stop():
            raise _interrupted("Stopped", 0)

    def after_loop(steps: int) -> None:
        pace.after_loop(steps)
        stop_if_asked()

    # The chief fits alone, so it cannot ask other workers whether to stop.
    return fitting.Hooks(pace.pause, after_loop, stop_if_asked if device.hosts == 1 else alive)


@contextlib.contextmanager
def _noticing_preemption(device: Device, saved_step: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if device.was_preempted():
            raise _interrupted("The TPU was preempted", saved_step()) from error
        raise


def _open(plan: Plan, device: Device, run: Run, target: Run, stack: contextlib.ExitStack) -> Claim:
    """Claims the run's folder, and leaves the `checkpoint` file of `target`, which is the run or
    its draft, pointing at the one to start from."""
    check_one_model(plan.config, plan.image_sizes)
    is_new = target is not run or not run.has_trained()
    weights, source = (plan.weights, plan.source) if is_new else (None, None)
    state = initial.state(on_device(plan.config, device), weights, source)
    access.probe(run.folder, write=True)
    claim = stack.enter_context(claimed(run.folder))
    storage.remove(storage.join(run.folder, _DRAFT))
    for folder in (run.folder, run.archive.folder):
        checkpoints.remove_unfinished(folder)
    if target.has_trained():
        prefix = run.checkpoint("last")
        checkpoints.check_fit(prefix, state.saved)
        if prefix.startswith(run.archive.folder + "/"):  # Its other copy is damaged.
            prefix = checkpoints.copy(prefix, run.folder)
        _record_resume(plan, run, checkpoints.step_of(prefix))
    else:
        prefix = checkpoints.prefix(target.folder, 0)
        _record_start(plan, target)
        checkpoints.save(prefix, state.saved)
    checkpoints.point_at(prefix)
    return claim


def _record_start(plan: Plan, run: Run) -> None:
    past = initial.inherited_history(plan.config.train.ft_init_ckpt)
    history.write(run.folder, past.then(0, _training_images(plan)))
    config = run.keep_model_code(plan.config)
    saved = Saved(config, plan.recipe, plan.last_step, _new_run_id(), plan.weights_id)
    run.write(saved.with_data_set(0, plan.data_set_id))


def _record_resume(plan: Plan, run: Run, step: int) -> None:
    saved = run.read()
    if plan.work is Work.NOTHING:
        config = finished.with_harmless_changes(saved.config, plan.config)
        # An older run gets no copy here: nothing shows that it trained with today's file.
        if run.has_model_code(saved.config):
            config = run.keep_model_code(config)
        run.write(dataclasses.replace(saved, config=config))
        return
    _log.info("Going on from step %d.", step)
    past = history.read(run.folder).before(step)
    history.write(run.folder, past.then(step, _training_images(plan)))
    run_id = saved.run_id or _new_run_id()
    config = run.keep_model_code(plan.config)
    saved = dataclasses.replace(saved, config=config, last_step=plan.last_step, run_id=run_id)
    run.write(saved.with_data_set(step, plan.data_set_id))
    split = plan.source.eval
    if not (split and plan.evaluates and archive.chooses_model(split.name)):
        run.archive.withdraw_choice()


def _training_images(plan: Plan) -> digests.Digests | None:
    assert plan.source.train is not None
    return digests.of_split(plan.source, plan.source.train)


def _new_run_id() -> str:
    return secrets.token_hex(8)


def _run(
    plan: Plan,
    device: Device,
    run: Run,
    engine: Engine,
    monitor: Monitor,
    should_stop: Callable[[], bool],
) -> Outcome:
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
        is_finished, scores = step >= plan.last_step, None
        if is_finished:  # It is always scored anew: the data or the settings may have changed.
            is_due = bool(pauses) or engine.any_worker(_is_watched(plan, run))
        else:
            is_due = step in pauses and not monitor.scores_at(step)
        if is_due:
            scores = scorer.score_and_archive(prefix)
            is_probe = bool(config.train.probe) and step == PROBE_STEP
            _log.info("%s%s", "The probe's scores. " * is_probe, summary(scores))
            if device.is_chief:
                summaries.write_scores(storage.join(run.folder, "eval"), scores)
            monitor.record_scores(scores | {"basis": scorer.basis})
        if is_finished:
            engine.barrier()  # The chief has stored the run's choice.
            return _outcome(run, scorer, step, scores)
        stop_if_asked()
        stage = next(stage for stage in all_stages if stage.end > step)
        until = min(stage.end, plan.last_step, *(pause for pause in pauses if pause > step))
        monitor.begin(until)
        engine.train(stage.config, prefix, until, monitor.after_loop)
        if monitor.stopped:
            raise _interrupted("Stopped", monitor.saved_step)
        engine.barrier()  # The chief has written the checkpoint that the others will read.


def _is_watched(plan: Plan, run: Run) -> bool:
    """Whether `eval --watch` has chosen among earlier checkpoints, so the last must compete too."""
    return plan.work is Work.TRAIN and bool(plan.source.eval and run.archive.chosen())


def _outcome(run: Run, scorer: evaluator.Evaluator, step: int, scores: Scores | None) -> Outcome:
    chosen = run.archive.chosen()
    model_step = chosen["step"] if chosen else step
    if scores is None:
        return Outcome(step, model_step, None, None)
    if model_step == step:
        model_scores = scores
    elif chosen and chosen["basis"] == scorer.basis:
        model_scores = chosen
    else:
        model_scores = scorer.score(run.checkpoint())
    return Outcome(step, model_step, scores, model_scores | scorer.leakage.selection(model_step))


def _interrupted(reason: str, step: int) -> Interrupted:
    return Interrupted(
        f"{reason}. The checkpoint of step {step} is saved; run the same command to go on.",
        code="interrupted",
    )
