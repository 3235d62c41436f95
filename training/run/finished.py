"""What `train` does with a run that has nothing left to train.

Such a run is the answer to a command only if it was computed from the same images, labels, weights
and settings. Otherwise a probe is fitted again, and any other run is refused.
"""

from __future__ import annotations

from collections.abc import Iterator

from hparams import Config, architectures, overrides
from hparams.errors import UserError
from hparams.keys import Affects
from input_pipeline import sources
from input_pipeline.sources import digests, identity
from training.plan import Plan
from training.run import history
from training.run.folder import Run, Saved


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


def with_harmless_changes(stored: Config, asked: Config) -> Config:
    """`stored`, with what a finished run may take from a command, such as the data's new place."""
    kept = [*overrides.keys_affecting(Affects.TRAINING), "train.max_steps"]
    kept.remove("model.model_name")  # A model's file may move.
    return overrides.apply(asked, {name: overrides.get(stored, name) for name in kept})


def _changed_settings(before: Config, after: Config) -> Iterator[str]:
    work = Affects.NOTHING
    if before.train.probe:
        work |= Affects.PROBE
    if before.train.probe != "only":
        work |= Affects.TRAINING
        if before.train_size != after.train_size:  # It may follow eval.isize.
            yield f"the image size, from {before.train_size} to {after.train_size}"
    for name in overrides.keys_affecting(work):
        old, new = overrides.get(before, name), overrides.get(after, name)
        # A model's file may move. `resuming` compares its content.
        is_moved_file = name == "model.model_name" and architectures.model_file(old)
        if old == new or is_moved_file:
            continue
        yield "the classes" if name == "data.class_names" else f"{name}, from {old} to {new}"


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
