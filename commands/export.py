"""Writes a run's checkpoint, or published weights, as the next version in --export_dir."""

from __future__ import annotations

from absl.flags import FlagValues

from commands import Result, run_flags
from hparams.errors import UserError
from tpu_utils import devices


def define(flags: FlagValues) -> None:
    run_flags.define_checkpoint(flags)
    run_flags.text(flags, "init_from", "Weights to serve as they are, in place of --model_dir.")
    run_flags.define_export(flags)
    run_flags.text(flags, "class_names", "Text or JSON file that names the classes, in order.")
    run_flags.text(flags, "hparam_str", "Overrides, such as eval.isize=288 or train.ema_decay=0.")
    run_flags.define_encoding(flags)
    run_flags.define_engine(flags)


def run(flags: FlagValues, arguments: list[str]) -> Result:
    export_dir = run_flags.required(flags, "export_dir")
    if bool(flags.model_dir) == bool(flags.init_from):
        raise UserError("Give either --model_dir, to export a run, or --init_from, for weights.")
    if flags.init_from:
        run_flags.warn_unused(flags, "checkpoint")
    engine = devices.find(flags.engine, use_tpu=False).engine
    user = run_flags.user_overrides(flags)

    from serving import export
    from training.runs import Run

    destination = export.Destination(export_dir, flags.export_format, engine)
    if flags.init_from:
        data = export.from_weights(user, destination)
    else:
        data = export.from_run(Run(flags.model_dir), user, flags.checkpoint, destination)
    return Result(data, f"Exported to {data['export_path']}")
