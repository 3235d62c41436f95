"""Writes one self-contained HTML page of a run: its curves, classes, mistakes and config."""

from __future__ import annotations

from absl.flags import FlagValues

from commands import Result, run_flags
from hparams.errors import UserError
from tpu_utils import devices, storage


def define(flags: FlagValues) -> None:
    run_flags.define_checkpoint(flags)
    run_flags.text(flags, "data_dir", "Where the data is, if not where the run read it.")
    run_flags.text(flags, "split", "Such as test; by default validation, else test.")
    run_flags.text(flags, "hparam_str", "Overrides, such as train.ema_decay=0.")
    run_flags.number(flags, "max_images", "Score only this many of the split's images.", None)
    run_flags.text(flags, "output", "The file to write; by default MODEL_DIR/report.html.")


def run(flags: FlagValues, arguments: list[str]) -> Result:
    model_dir = run_flags.required(flags, "model_dir")
    devices.find(use_tpu=False)  # Leaves an attached TPU to its trainer.
    user = run_flags.user_overrides(flags)

    from training.report import page
    from training.runs import Run

    folder = Run(model_dir)
    path = storage.absolute(flags.output or storage.join(folder.folder, "report.html"))
    if not path.lower().endswith((".html", ".htm")):
        raise UserError(f"--output={flags.output} must name a file that ends in .html.")
    html, scores = page.render(folder, user, flags.checkpoint, flags.max_images)
    storage.write_bytes(path, html.encode())
    seen = {key: scores and scores[key] for key in ("num_seen", "without_seen")}
    return Result({"path": path, **seen}, f"Wrote {path}")
