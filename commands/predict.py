"""Classifies image files, or the images in folders, with the newest export in --export_dir."""

from __future__ import annotations

from absl.flags import FlagValues

from commands import Result, run_flags
from hparams.errors import UserError

ARGUMENTS = "FILE_OR_FOLDER..."


def define(flags: FlagValues) -> None:
    run_flags.text(flags, "export_dir", "The folder that `export` wrote to, or one version in it.")
    run_flags.number(flags, "top_k", "How many classes to give for each image.", 1)
    run_flags.text(flags, "csv", "Also write the answers to this CSV file.")


def run(flags: FlagValues, arguments: list[str]) -> Result:
    export_dir = run_flags.required(flags, "export_dir")
    if not arguments:
        raise UserError("Name the images to classify: tputrain predict --export_dir=DIR FILE...")

    from serving import predict

    rows = predict.predict(export_dir, arguments, flags.top_k)
    if flags.csv:
        predict.write_csv(flags.csv, rows)
    lines = []
    for row in rows:
        answers = [f"{a['class_name']} {a['probability']:.1%}" for a in predict.ranking(row)]
        lines.append(f"{row['file']}: {', '.join(answers) or 'error: ' + row['error']}")
    nothing_read = all("error" in row for row in rows)
    return Result({"predictions": rows}, "\n".join(lines), exit_code=2 if nothing_read else 0)
