"""Prepares a run's folder for training, and records what the run is about to train on."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Iterator

from tpu_utils import access, checkpoints, storage
from tpu_utils.claim import Claim, claimed
from tpu_utils.runtime import Device
from training import initial
from training.device_settings import on_device
from training.plan import Plan, Work
from training.run import archive, finished, history
from training.run.folder import Run, RunRecord
from training.state import TrainState, check_weights_fit_all_sizes

_log = logging.getLogger(__name__)


def draft_of(run: Run) -> Run:
    """Returns the temporary run, inside `run`, in which a probe is fitted again."""
    return Run(storage.join(run.folder, ".tputrain-refit"))


@contextlib.contextmanager
def prepared(plan: Plan, device: Device, run: Run, working_run: Run) -> Iterator[Claim]:
    """Locks the folder of `run`, and prepares the checkpoint to start from. Only for the chief.

    `working_run` is `run` or its draft. Its `checkpoint` file will point at that checkpoint.
    """
    # The model is built first, so that nothing is written if that fails.
    check_weights_fit_all_sizes(plan.config, plan.image_shapes)
    config = on_device(plan.config, device)
    if working_run is run and run.has_trained():
        state = initial.state(config, weights=None)
    else:
        state = initial.state(config, plan.weights, plan.training_source)

    access.check(run.folder, write=True)
    with claimed(run.folder) as claim:
        storage.remove(draft_of(run).folder)
        checkpoints.remove_unfinished(run.folder)
        checkpoints.remove_unfinished(run.archive.folder)
        if working_run.has_trained():
            prefix = _prepare_resume(plan, run, state)
        else:
            prefix = _prepare_start(plan, working_run, state)
        checkpoints.write_state_file(prefix)
        del state  # The engine builds its own, and this one would be held until training ends.
        yield claim


def _prepare_start(plan: Plan, run: Run, state: TrainState) -> str:
    """Writes a new run's history, config and first checkpoint. Returns the checkpoint's prefix."""
    inherited = initial.inherited_history(plan.config.train.ft_init_ckpt)
    if plan.distillation:
        inherited = inherited.followed_by(plan.distillation.teacher_history)
    history.write(run.folder, inherited.with_training_on(0, plan.training_digests))
    config = run.keep_model_code(plan.config)
    saved = RunRecord(
        config,
        plan.recipe,
        plan.last_step,
        _new_run_id(),
        plan.weights_id,
        shards_id=plan.shards_id,
    )
    run.write(saved.with_data_set(0, plan.data_set_id))
    prefix = checkpoints.prefix(run.folder, 0)
    checkpoints.save(prefix, state.saved)
    return prefix


def _prepare_resume(plan: Plan, run: Run, state: TrainState) -> str:
    """Updates an existing run's records. Returns the prefix of the checkpoint to resume from."""
    prefix = run.checkpoint("last")
    checkpoints.check_fit(prefix, state.saved)
    if prefix.startswith(run.archive.folder + "/"):  # The copy outside the archive is damaged.
        prefix = checkpoints.copy(prefix, run.folder)
    if plan.work is Work.NOTHING:
        _update_finished_run(plan, run)
    else:
        _record_resume(plan, run, checkpoints.step_of(prefix))
    return prefix


def _update_finished_run(plan: Plan, run: Run) -> None:
    """Stores the command's settings that do not affect training, such as where the data is now."""
    saved = run.read()
    config = finished.with_harmless_changes(saved.config, plan.config)
    # A run without a copy of its model file gets none here: the file may have changed since.
    if run.has_model_code(saved.config):
        config = run.keep_model_code(config)
    run.write(dataclasses.replace(saved, config=config))


def _record_resume(plan: Plan, run: Run, step: int) -> None:
    saved = run.read()
    _log.info("Going on from step %d.", step)
    so_far = history.read(run.folder).before(step)
    history.write(run.folder, so_far.with_training_on(step, plan.training_digests))
    saved = dataclasses.replace(
        saved,
        config=run.keep_model_code(plan.config),
        last_step=plan.last_step,
        run_id=saved.run_id or _new_run_id(),
        shards_id=plan.shards_id,
    )
    run.write(saved.with_data_set(step, plan.data_set_id))

    split = plan.source.eval
    will_validate = split is not None and plan.evaluates and archive.chooses_model(split.name)
    if not (will_validate and plan.config.eval.choose_best):
        run.archive.withdraw_choice()


def _new_run_id() -> str:
    return secrets.token_hex(8)
