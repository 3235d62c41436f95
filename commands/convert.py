"""Turn labelled images into shuffled, sharded TFRecords and a manifest.

  tputrain convert --input=photos --data_dir=data
  tputrain convert --input=photos --labels=labels.csv --split=80/10/10 --data_dir=gs://BUCKET/data

If it is interrupted, run it again.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from commands import Result
from commands.run_flags import define_encoding, number, required, switch, text

if TYPE_CHECKING:
    from input_pipeline.convert import Summary

_MOST_LINES = 10


def define(flags: FlagValues) -> None:
    text(flags, "input", "A folder, tar or zip of images; an .npz file; CIFAR or MNIST files.")
    text(flags, "data_dir", "A new or empty folder for the records: local, gs:// or s3://.")
    text(
        flags, "labels", "A CSV of files and labels, or one label a line; else folders are classes."
    )
    text(
        flags, "class_names", "Text or JSON file that names the classes, in the order of their ids."
    )
    text(flags, "split", "Percentages to draw, such as 80/10/10; 80/20 if the input has no splits.")
    switch(flags, "resplit", "Pool the input's own splits and draw new ones.")
    number(flags, "num_shards", "Training shards; other splits get theirs in proportion.", None)
    number(flags, "max_side", "Shrink images whose longer side is over this many pixels.", None)
    number(flags, "seed", "Decides the split and the order of the records.", 0, least=0)
    switch(flags, "coarse_labels", "Take CIFAR-100's 20 superclasses as the classes.")
    text(flags, "pixel_range", "LOW,HIGH: black and white in arrays, and files of over 8 bits.")
    define_encoding(flags)


def run(flags: FlagValues, arguments: list[str]) -> Result:
    input_path, data_dir = required(flags, "input"), required(flags, "data_dir")
    from input_pipeline.convert import Options, convert

    options = Options(**{key.name: getattr(flags, key.name) for key in dataclasses.fields(Options)})
    summary = convert(input_path, data_dir, options)
    return Result(dataclasses.asdict(summary), _describe(summary))


def _describe(summary: Summary) -> str:
    verb = "Already converted:" if summary.already_done else "Converted"
    total = sum(summary.splits.values())
    lines = [f"{verb} {total:,} images of {len(summary.classes):,} classes in {summary.data_dir}"]
    for name, count in summary.splits.items():
        shards = summary.shards[name]
        lines.append(f"  {name:<10} {count:>9,} in {shards} shard{'s' * (shards > 1)}")
    if summary.pixel_range:
        lines.append(
            "Pixel range: {:.10g} is black and {:.10g} is white".format(*summary.pixel_range)
        )
    lines += _section("Skipped", [f"{s['path']}: {s['reason']}" for s in summary.skipped])
    copies = [
        f"across {' and '.join(d['across'])}: {', '.join(d['paths'])}" for d in summary.duplicates
    ]
    return "\n".join(lines + _section("Identical files, all kept", copies))


def _section(title: str, rows: list[str]) -> list[str]:
    if not rows:
        return []
    more = ["... --json lists them all."] * (len(rows) > _MOST_LINES)
    return [f"{title} ({len(rows):,}):", *(f"  {row}" for row in rows[:_MOST_LINES] + more)]
