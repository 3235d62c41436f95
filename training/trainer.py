"""The outer training loop: start or resume, train stage by stage, and pause to evaluate."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from hparams import errors, overrides
from hparams.config import PROBE_STEP
from hparams.errors import Interrupted, UserError
from tpu_utils import checkpoints, guards, storage
from tpu_utils.claim import Claim
from tpu_utils.runtime import Device
from training import advice, batch_of_one, engines, stages, summaries
from training.device_settings import on_device
from training.distillation import labelling
from training.engines.base import Diverged, Engine
from training.evaluation.evaluator import Evaluator
from training.evaluation.metrics import Scores
from training.evaluation.summary import summary
from training.monitor import Monitor
from training.plan import Plan, Work
from training.planning import describe
from training.probe import features, fitting
from training.run import preparation
from training.run.folder import Run

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The result of training. The scores are None if the run is not evaluated."""

    step: int  # The last step.
    model_step: int  # The step of the run's model: the best on validation, or else the last.
    last_scores: Scores | None
    model_scores: Scores | None


def train(plan: Plan, device: Device, run: Run, probe_command: str) -> Outcome:
    """Carries out `plan` in the folder of `run`. Every worker must call it.

    `probe_command` is suggested to the user if fine-tuning will be slow.
    """
    device.check_reachable(model_dir=run.folder, data_dir=plan.source.folder)
    device.check_reachable(unlabelled_dir=plan.config.data.unlabelled_dir)
    _log_plan_and_warnings(plan, device)
    engine = engines.for_device(device, plan.source)
    with contextlib.ExitStack() as stack:
        stack.callback(engine.close)
        stop_requested = stack.enter_context(guards.stop_requests())
        reset_watchdog = stack.enter_context(
            guards.watchdog(plan.config.runtime.stall_minutes, device.was_preempted)
        )

        def should_stop() -> bool:
            reset_watchdog()
            return engine.any_worker(stop_requested.is_set())

        engine.barrier()  # Every worker must have its plan before the chief changes the folder.
        # A new probe is fitted in a draft folder, so the old one is usable until it is complete.
        working_run = preparation.draft_of(run) if plan.work is Work.REPLACE_PROBE else run
        claim = None
        if device.is_chief:
            claim = stack.enter_context(preparation.prepared(plan, device, run, working_run))
        engine.barrier()
        step = _first_step(run, working_run, engine)
        plan = _use_stored_model_file(plan, working_run)

        if plan.distillation:
            with _reporting_preemption(device, saved_step=lambda: step):
                plan = labelling.with_soft_labels(
                    plan, device, run, engine, claim, _stopping_if_asked(should_stop, step)
                )
            engine = engines.for_device(device, plan.training_source)
            stack.callback(engine.close)

        if plan.config.train.probe and step < PROBE_STEP:
            pace = advice.SpeedEstimator(plan, device, probe_command)
            hooks = _probe_hooks(pace, device, should_stop, reset_watchdog)
            with _reporting_preemption(device, saved_step=lambda: 0):
                # A probe is fitted to the labelled images alone.
                labelled_plan = dataclasses.replace(plan, distillation=None)
                fitted = fitting.fit_probe(labelled_plan, device, working_run, engine, claim, hooks)
            plan = dataclasses.replace(fitted, distillation=plan.distillation)
            step = PROBE_STEP
        if working_run is not run:
            _replace_with_draft(run, working_run, engine, claim)
            plan = _use_stored_model_file(plan, run)

        monitor = Monitor(plan, run, claim, step, should_stop, engine.profile)
        stack.callback(monitor.close)
        try:
            with _reporting_preemption(device, saved_step=lambda: monitor.saved_step):
                return _train_and_evaluate(plan, device, run, engine, monitor, should_stop)
        except Diverged as error:
            raise monitor.divergence_error(None) from error


def _train_and_evaluate(
    plan: Plan,
    device: Device,
    run: Run,
    engine: Engine,
    monitor: Monitor,
    should_stop: Callable[[], bool],
) -> Outcome:
    """Trains from the latest checkpoint to the last step, and evaluates on the way."""
    config = on_device(plan.config, device)
    all_stages = stages.stages(config, plan.num_images)
    evaluation_steps = stages.evaluation_steps(config, plan.num_images, plan.num_eval_images)

    def stop_if_asked() -> None:
        if should_stop():
            raise _interrupted("Stopped", monitor.saved_step)

    evaluator = Evaluator(run, config, plan.source, device, engine, stop_if_asked)

    def evaluate(step: int) -> Scores:
        scores = evaluator.score_and_archive(checkpoints.prefix(run.folder, step))
        if device.is_chief:
            summaries.write_scores(storage.join(run.folder, "eval"), scores)
        monitor.record_scores({**scores, "basis": evaluator.basis})
        return scores

    if evaluation_steps:  # Warn now, before the time for training is spent.
        evaluator.leakage.warn_if_trained_on(max(plan.last_step, monitor.saved_step))

    while monitor.saved_step < plan.last_step:
        step = monitor.saved_step
        if step in evaluation_steps and not monitor.was_evaluated(step):
            _log.info("%s", summary(evaluate(step)))
        stop_if_asked()
        stage = next(stage for stage in all_stages if stage.end > step)
        later_evaluations = [later for later in evaluation_steps if later > step]
        until = min(stage.end, plan.last_step, *later_evaluations)
        monitor.begin(until)
        engine.train(stage.config, checkpoints.prefix(run.folder, step), until, monitor.after_loop)
        if monitor.stopped:
            raise _interrupted("Stopped", monitor.saved_step)
        engine.barrier()  # The chief must have written the checkpoint before the others read it.

    # The last step is evaluated even if it has been before: the data or settings may have changed.
    # Its scores are not logged, since the command prints them as its result.
    last_scores = None
    if evaluation_steps or engine.any_worker(_watcher_chose_model(plan, run)):
        last_scores = evaluate(monitor.saved_step)
    engine.barrier()  # The chief must have stored the best checkpoint before the others look.
    return _outcome(run, evaluator, monitor.saved_step, last_scores)


def _log_plan_and_warnings(plan: Plan, device: Device) -> None:
    if plan.work is not Work.NOTHING:
        _log.info("Training on %s with the %s engine.", device.description, device.engine)
        _log.info("%s", describe(plan))
        advice.on_few_images(plan)
        advice.on_cache(plan, device)
    if plan.config.data.is_unlabelled:
        errors.warn(
            "No image has a label, so the run is not evaluated. To score the model, put some other "
            "images in class folders, and give them to `tputrain eval` as --data_dir.",
            code="no_eval_split",
        )
    elif plan.source.eval is None:
        errors.warn(
            "The data has no validation or test split, so the run is not evaluated. To get a "
            "validation split, put some images in a `validation` folder beside `train`, or use "
            "`tputrain convert` to split the images.",
            code="no_eval_split",
        )
    micro_batch_size = plan.config.train.batch_size // plan.config.train.grad_accum_steps
    batch_of_one.warn(
        device,
        micro_batch_size,
        "Raise --batch_size, or lower train.grad_accum_steps in --hparam_str",
    )
    if plan.evaluates:
        batch_of_one.warn(
            device, plan.config.eval.batch_size, "Raise eval.batch_size in --hparam_str"
        )


def _first_step(run: Run, working_run: Run, engine: Engine) -> int:
    """Returns the step of the checkpoint that the chief has prepared to start from."""
    prefix = tf.train.latest_checkpoint(working_run.folder)
    if engine.any_worker(prefix is None):
        raise UserError(
            f"Not every worker can see the files that the first worker wrote in {run.folder}. "
            "Give all of them the same --model_dir, in a bucket or on a shared disk.",
            code="model_dir_not_shared",
        )
    return checkpoints.step_of(prefix)


def _use_stored_model_file(plan: Plan, run: Run) -> Plan:
    """Points the plan at the run's copy of a model file: the user may edit the original."""
    model_name = run.read().config.model.model_name
    config = overrides.apply(plan.config, {"model.model_name": model_name})
    return dataclasses.replace(plan, config=config)


def _replace_with_draft(run: Run, draft: Run, engine: Engine, claim: Claim | None) -> None:
    if claim:
        run.replace_with(draft)
        storage.remove(draft.folder)
    engine.barrier()


def _stopping_if_asked(should_stop: Callable[[], bool], saved_step: int) -> Callable[[int], None]:
    def after_loop(steps: int) -> None:
        if should_stop():
            raise _interrupted("Stopped", saved_step)

    return after_loop


def _probe_hooks(
    pace: advice.SpeedEstimator,
    device: Device,
    should_stop: Callable[[], bool],
    reset_watchdog: Callable[[], None],
) -> features.Hooks:
    def stop_if_asked() -> None:
        if should_stop():
            raise _interrupted("Stopped", 0)

    def after_loop(steps: int) -> None:
        pace.after_loop(steps)
        stop_if_asked()

    # The chief fits the classifier alone, so it cannot ask other workers whether to stop.
    on_host = stop_if_asked if device.hosts == 1 else reset_watchdog
    return features.Hooks(before_pass=pace.pause, after_loop=after_loop, on_host=on_host)


@contextlib.contextmanager
def _reporting_preemption(device: Device, saved_step: Callable[[], int]) -> Iterator[None]:
    """Turns a TensorFlow error into `Interrupted` if its cause is that the TPU was preempted."""
    try:
        yield
    except tf.errors.OpError as error:
        if device.was_preempted():
            raise _interrupted("The TPU was preempted", saved_step()) from error
        raise


def _watcher_chose_model(plan: Plan, run: Run) -> bool:
    """Whether `eval --watch` has chosen an earlier checkpoint. The last must then compete too."""
    if plan.work is not Work.TRAIN or plan.source.eval is None:
        return False
    return run.archive.chosen() is not None


def _outcome(run: Run, evaluator: Evaluator, step: int, last_scores: Scores | None) -> Outcome:
    best = run.archive.chosen()
    model_step = best["step"] if best else step
    if last_scores is None:
        return Outcome(step, model_step, None, None)
    if model_step == step:
        model_scores = last_scores
    elif best and best["basis"] == evaluator.basis:
        model_scores = best | evaluator.probe_flag(model_step)
    else:
        model_scores = evaluator.score(run.checkpoint())
    model_scores = model_scores | evaluator.leakage.selection(model_step)
    return Outcome(step, model_step, last_scores, model_scores)


def _interrupted(reason: str, step: int) -> Interrupted:
    return Interrupted(
        f"{reason}. The checkpoint of step {step} is saved; run the same command to resume.",
        code="interrupted",
    )
