"""Counts a data set by split and class, and finds its problems.

Reads every record and decodes every image. Exits with 2 if a problem would end a run.
With --preview, give it `train`'s data, model and recipe flags.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from commands import Result, run_flags
from hparams import resolve
from hparams.errors import UserError
from tpu_utils import storage, topologies

if TYPE_CHECKING:
    from input_pipeline.audit import Report

_log = logging.getLogger(__name__)
_MOST_CLASSES = 40  # Rows of the table; --json has them all.


def define(flags: FlagValues) -> None:
    run_flags.define_recipe(flags)
    run_flags.switch(flags, "sample", "Read only a small part of each split that a run would use.")
    run_flags.text(flags, "preview", "A .png file to draw the model's first training images in.")
    run_flags.text(flags, "tpu_type", "Preview the recipe as for this TPU, such as v4-8.")


def run(flags: FlagValues, arguments: list[str]) -> Result:
    if flags.preview is None:
        run_flags.warn_unused(flags, "tpu_type", "model_name", "init_from")
    elif not flags.preview.lower().endswith(".png"):
        raise UserError(f"--preview takes the name of a .png file, not {flags.preview!r}.")
    topology = topologies.parse(flags.tpu_type) if flags.tpu_type else None
    request = run_flags.request(flags)

    from input_pipeline.audit import audit

    report = audit(resolve.data_config(request), sample=flags.sample)
    if not report.splits:
        raise UserError(f"{report.problems[0].message} {report.problems[0].fix}".rstrip())
    data: dict[str, object] = {
        "ok": report.ok,
        "classes": report.class_names,
        "splits": {name: split.count for name, split in report.splits.items()},
        "details": {name: dataclasses.asdict(split) for name, split in report.splits.items()},
        "problems": [dataclasses.asdict(problem) for problem in report.problems],
    }
    parts = [_splits(report), _classes(report), _problems(report)]
    if flags.preview and report.ok:
        data["preview"] = path = storage.absolute(flags.preview)
        storage.write_bytes(path, _preview(request, topology))
        parts.append(f"The preview is in {path}")
    elif flags.preview:
        _log.warning("No preview is drawn until the errors are mended.")
    return Result(data, "\n\n".join(parts), 0 if report.ok else 2)


def _preview(request: resolve.Request, topology: topologies.Topology | None) -> bytes:
    from input_pipeline import preview
    from models.context import Context
    from tpu_utils.runtime import Device
    from training import plan

    kind, replicas = ("tpu", topology.replicas) if topology else ("cpu", 1)
    device = Device("strategy", kind, replicas=replicas)
    settled = plan.make(request, device, download=False)
    _log.info("Drawing the input of this run:\n%s", plan.describe(settled))
    config, source = settled.config, settled.source
    tiles = preview.first_tiles(
        config, source, replicas, lambda number: Context(config.train.seed, number).key
    )
    return preview.draw(tiles, source.class_names)


def _splits(report: Report) -> str:
    rows = [
        [name, _number(split.count), str(split.shards), _span(split.widths), _span(split.heights)]
        for name, split in report.splits.items()
    ]
    return _table([["Split", "Images", "Shards", "Width (median)", "Height (median)"], *rows])


def _classes(report: Report) -> str:
    counts = [split.class_counts for split in report.splits.values()]
    rows = [
        [name, *(_number(column[index] if column else None) for column in counts)]
        for index, name in enumerate(report.class_names[:_MOST_CLASSES])
    ]
    hidden = len(report.class_names) - len(rows)
    more = f"\nand {hidden:,} more classes, which --json lists" if hidden else ""
    return _table([["Class", *report.splits], *rows]) + more


def _problems(report: Report) -> str:
    lines = [
        f"{problem.severity.capitalize()}: {problem.message}\n  {problem.fix}".rstrip()
        for problem in report.problems
    ]
    return "\n".join(lines) or "No problems found."


def _number(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _span(span: tuple[int, int, int] | None) -> str:
    if span is None:
        return "?"
    least, median, most = span
    return str(least) if least == most else f"{least} to {most} ({median})"


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
