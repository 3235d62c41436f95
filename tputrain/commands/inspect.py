"""`tputrain inspect`."""

import dataclasses
import posixpath
from collections.abc import Sequence

from hparams import resolve
from hparams.errors import UserError, warn
from tpu_utils import storage, topologies
from tputrain.api.requests import Inspect
from tputrain.api.results import Inspection
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import output_file, warn_unused
from tputrain.data import outputs

_MOST_CLASSES = 40  # Rows of the table; --json has them all.


def run(request: Inspect) -> Inspection:
    if request.preview is not None and not str(request.preview).lower().endswith(".png"):
        raise UserError(
            f"--preview takes the name of a .png file, not {request.preview!r}.",
            code="bad_flag_value",
        )
    grid = output_file(request, "preview")
    folder = storage.absolute(request.preview_dir) if request.preview_dir else None
    if folder:
        outputs.check_preview_folder(folder)
    else:
        warn_unused(request, "preview_count", *("tpu_type", "model_name", "init_from") * (not grid))
    topology = topologies.parse(request.tpu_type) if request.tpu_type else None
    choices = settings.choices(request)
    early_checks.check_data(choices)

    from tpu_utils.runtime import Device
    from tputrain.commands.common import image_folders
    from tputrain.data import inspection, preview

    if grid:
        _check_apart_from_images(posixpath.dirname(grid), "preview", choices)
    if folder:
        _check_apart_from_images(folder, "preview_dir", choices)
    with image_folders.for_a_look(choices) as choices:
        found = inspection.inspect_or_raise(resolve.data_config(choices), sample=request.sample)
        if (grid or folder) and found.ok:
            preview.of_run(choices, Device.like(topology), grid, folder, request.preview_count)
            return dataclasses.replace(found, preview=grid, preview_dir=folder)
    if grid or folder:
        warn("No preview is drawn until the errors are mended.", code="preview_skipped")
    return found


def _check_apart_from_images(folder: str, flag: str, choices: resolve.Choices) -> None:
    """In a folder below --data_dir, previews would be taken for images of a class."""
    from tputrain.data.convert import photo_folder

    data = resolve.data_config(choices).data
    top = data.data_dir
    if not top or outputs.is_inside(top, folder):
        return
    if outputs.is_inside(folder, top) and photo_folder.find(data):
        raise UserError(
            f"--{flag} would add to the images in {top}. Choose another --{flag}.",
            code="output_among_data",
        )


def describe(report: Inspection) -> str:
    preview = [f"The preview is in {report.preview}"] * bool(report.preview)
    preview += [f"The augmented images are in {report.preview_dir}"] * bool(report.preview_dir)
    return "\n\n".join([_splits(report), _classes(report), _problems(report), *preview])


def exit_code(request: Inspect, report: Inspection) -> int:
    return 0 if report.ok else 2


def _splits(report: Inspection) -> str:
    rows = [
        [name, _number(split.count), str(split.shards), _span(split.widths), _span(split.heights)]
        for name, split in report.details.items()
    ]
    return _table([["Split", "Images", "Shards", "Width (median)", "Height (median)"], *rows])


def _classes(report: Inspection) -> str:
    counts = [split.class_counts for split in report.details.values()]
    rows = [
        [name, *(_number(column[index] if column else None) for column in counts)]
        for index, name in enumerate(report.classes[:_MOST_CLASSES])
    ]
    hidden = len(report.classes) - len(rows)
    more = f"\nand {hidden:,} more classes, which --json lists" if hidden else ""
    return _table([["Class", *report.details], *rows]) + more


def _problems(report: Inspection) -> str:
    lines = [
        f"{problem.severity.capitalize()}: {problem.message}\n  {problem.fix}".rstrip()
        for problem in report.problems
    ]
    return "\n".join(lines) or "No problems found."


def _number(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _span(span: list[int] | None) -> str:
    if span is None:
        return "?"
    least, median, most = span
    return str(least) if least == most else f"{least} to {most} ({median})"


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
