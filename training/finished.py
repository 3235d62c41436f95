"""What `train` does with a run that has nothing left to train.

Such a run is the answer to a command only if it was computed from the same images, labels, weights
and settings. Otherwise a probe is fitted again, and any other run is refused.
"""

from __future__ import annotations

from collections.abc import Iterator

from hparams import Config, overrides
from hparams.errors import UserError
from input_pipeline import sources
from input_pipeline.sources import digests, identity
from training import history
from training.plan import Plan
from training.runs import Run, Saved

# These say where things are, or how far to go now. The ids tell whether the things have changed.
_PLACES = ("data.data_dir", "train.ft_init_ckpt", "model.model_name", "train.max_steps")


class FinishedRun(UserError):
    """The command differs from the one that trained the run, and would train no further."""


def may_train_further(saved: Saved, config: Config, step: int) -> bool:
    """Whether the run's schedule is unfinished, or `config` lengthens it.

    More images also make more steps, but at the end of the schedule, where the rate is near 0.
    """
    before, now = saved.config.train, config.train
    was_cut_short = before.max_steps == saved.last_step
    is_lengthened = now.epochs > before.epochs or now.min_steps > before.min_steps
    return step < saved.last_step or was_cut_short or is_lengthened


def differences(run: Run, saved: Saved, plan: Plan, step: int) -> list[str]:
    """In words, what `plan` would compute the checkpoint of `step` from that it was not."""
    found = list(_changed_settings(saved.config, plan.config))
    if _has_other_data(run, saved, plan, step):
        found.append("the training images or their labels")
    began_from_scratch = not saved.config.train.ft_init_ckpt
    if plan.weights and (began_from_scratch or saved.weights_id not in (None, plan.weights_id)):
        found.append("the weights of --init_from")
    return found


def may_have_other_labels(run: Run, saved: Saved, plan: Plan, step: int) -> bool:
    """For a run from before format 5, whose data may have been converted again in place."""
    if saved.data_set_id_at(step) or _id_of_stored_data(saved, plan):
        return False
    # Nothing relabels synthetic data, a TFDS set, or the run's own shards.
    data_dir = plan.config.data.data_dir
    return bool(data_dir) and not str(data_dir).startswith(f"{run.folder}/")


def _changed_settings(before: Config, after: Config) -> Iterator[str]:
    for name in overrides.KEYS:
        old, new = overrides.get(before, name), overrides.get(after, name)
        if old == new or not _affects_training(name, before, after):
            continue
        yield "the classes" if name == "data.class_names" else f"{name}, from {old} to {new}"


def _affects_training(name: str, before: Config, after: Config) -> bool:
    if name == "eval.isize":  # A probe is fitted at this size, and training's may follow it.
        return bool(before.train.probe) or before.train_size != after.train_size
    if name == "runtime.mixed_precision":
        return True
    return name not in _PLACES and not name.startswith(("eval.", "runtime.", "data.splits.eval."))


def _has_other_data(run: Run, saved: Saved, plan: Plan, step: int) -> bool:
    trained_on = saved.data_set_id_at(step) or _id_of_stored_data(saved, plan)
    if trained_on:
        return trained_on != plan.data_set_id
    # A run from before format 5 recorded its images, but not their labels.
    assert plan.source.train is not None
    images = digests.of_split(plan.source, plan.source.train)
    return history.read(run.folder).before(step).differs_from(images)


def _id_of_stored_data(saved: Saved, plan: Plan) -> str | None:
    """Where the command names another folder than the run's, the run's may still be there."""
    if saved.config.data.data_dir == plan.config.data.data_dir:
        return None
    try:
        source = sources.open_source(saved.config, eval=False, download=False)
    except UserError:
        return None
    assert source.train is not None
    return identity.data_set_id(source, source.train)
