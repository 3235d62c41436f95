"""`tputrain convert`."""

import shlex

from hparams.errors import abbreviate, printable
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion
from tputrain.commands.common.flag_checks import required

_MOST_LINES = 10


def run(request: Convert) -> Conversion:
    input_path = required(request, "input")
    is_needed = request.extend or not request.dry_run
    data_dir = required(request, "data_dir") if is_needed else str(request.data_dir)
    from tputrain.data.convert.steps import convert

    return convert(input_path, data_dir, request)


def describe(summary: Conversion) -> str:
    if summary.dry_run:
        return _describe_dry_run(summary)
    verb = "Already converted:" if summary.already_done else "Converted"
    total = sum(summary.splits.values())
    lines = [f"{verb} {total:,} images of {len(summary.classes):,} classes in {summary.data_dir}"]
    if added := summary.added:
        lines[0] = f"Added {sum(added.values()):,} images, to make{lines[0].removeprefix(verb)}"
    for name, count in summary.splits.items():
        shards, new = summary.shards[name], f", {added.get(name, 0):,} new" if added else ""
        lines.append(f"  {name:<10} {count:>9,} in {shards} shard{'s' * (shards > 1)}{new}")
    lines += _section("New classes", summary.added_classes or [])
    if summary.pixel_range:
        lines.append(
            "Pixel range: {:.10g} is black and {:.10g} is white".format(*summary.pixel_range)
        )
    lines += _skipped(summary)
    copies = [
        f"across {' and '.join(d['across'])}: {', '.join(d['paths'])}" for d in summary.duplicates
    ]
    lines += _section("Identical files, all kept", copies)
    if summary.split_drawn:
        audit = f"tputrain audit --data_dir={shlex.quote(summary.data_dir)}"
        lines.append(f"The split was drawn at random. `{audit}` can check it for near-duplicates.")
    return "\n".join(lines)


def _describe_dry_run(summary: Conversion) -> str:
    total, is_new = sum(summary.splits.values()), summary.added is None
    about = " (about; drawn)" if summary.split_drawn and is_new else ""
    action = f"convert {total:,} images of" if is_new else f"add {total:,} images, to make"
    lines = [f"Would {action} {len(summary.classes):,} classes"]
    lines += [f"  {name:<10} {count:>9,}{about}" for name, count in summary.splits.items()]
    lines += [f"Classes: {printable(abbreviate(summary.classes, 20))}"]
    lines += [*_section("New classes", summary.added_classes or []), *(summary.taken or ())]
    lines += ["Such as:"] * bool(summary.samples)
    for sample in summary.samples or ():
        notes = [sample["split"], sample["group"] and f"group {sample['group']}"]
        notes += [f"weight {sample['weight']:g}"] * (sample["weight"] != 1)
        more = f" ({', '.join(filter(None, notes))})" if any(notes) else ""
        lines.append(f"  {sample['file']}: {' | '.join(sample['labels']) or '(no labels)'}{more}")
    ending = "No image was decoded, and nothing was written." if is_new else "Nothing was written."
    return "\n".join([*lines, *_skipped(summary), ending])


def _skipped(summary: Conversion) -> list[str]:
    return _section("Skipped", [f"{s['path']}: {s['reason']}" for s in summary.skipped])


def _section(title: str, rows: list[str]) -> list[str]:
    if not rows:
        return []
    more = ["... --json lists them all."] * (len(rows) > _MOST_LINES)
    return [f"{title} ({len(rows):,}):", *(f"  {row}" for row in rows[:_MOST_LINES] + more)]
