"""Scores a run's checkpoint on every example of a split, or follows a running job."""

from __future__ import annotations

from typing import Any

from absl.flags import FlagValues

from commands import Result, run_flags
from hparams.errors import UserError

_MOST_CLASSES_SHOWN = 20


def define(flags: FlagValues) -> None:
    run_flags.define_checkpoint(flags)
    run_flags.text(flags, "split", "Such as test; by default validation, else test.")
    run_flags.switch(flags, "watch", "Score each new checkpoint until the run ends.")
    run_flags.define_watch(flags)
    run_flags.define_recipe(flags)
    run_flags.define_device(flags)


def run(flags: FlagValues, arguments: list[str]) -> Result:
    model_dir = run_flags.required(flags, "model_dir")
    if flags.watch and flags.checkpoint != "last":
        raise UserError("--watch scores each new checkpoint. Leave out --checkpoint, or --watch.")
    only_watching = () if flags.watch else ("eval_name", "archive_ckpt")
    run_flags.warn_unused(flags, "export_to_tpu", *only_watching)
    device = run_flags.connect(flags)
    user = run_flags.user_overrides(flags)

    from training import evaluator
    from training.runs import Run

    folder = Run(model_dir)
    if flags.watch:
        scores = evaluator.watch(folder, user, device, flags.eval_name, flags.archive_ckpt)
    else:
        scores = evaluator.for_run(folder, user, device).score(folder.checkpoint(flags.checkpoint))
    data = {**scores, "engine": device.engine, "device": device.description}
    return Result(data, f"{evaluator.summary(scores)}\n\n{_table(scores['per_class'])}")


def _table(classes: list[dict[str, Any]]) -> str:
    def percent(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}"

    note = []
    if len(classes) > _MOST_CLASSES_SHOWN:
        present = [row for row in classes if row["num_examples"]]
        classes = sorted(present, key=lambda row: row["recall"])[:_MOST_CLASSES_SHOWN]
        note = ["These classes have the lowest recall. --json lists them all."]
    rows = [
        f"{percent(row['precision']):>9}  {percent(row['recall']):>6}  {row['num_examples']:>7,}  "
        + row["class_name"]
        for row in classes
    ]
    return "\n".join(["precision  recall   images  class", *rows, *note])
