"""`tputrain inspect`: checks a data set, counts its images, and previews their augmentation."""

import dataclasses
import posixpath

from hparams import resolve
from hparams.errors import UserError, warn
from tpu_utils import storage, topologies
from tputrain.api.requests import Inspect
from tputrain.api.results import Inspection
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import output_file, warn_unused
from tputrain.commands.common.text_tables import format_table
from tputrain.data import outputs

_MAX_CLASS_ROWS = 40  # --json has all the classes.


def run(request: Inspect) -> Inspection:
    grid_path, preview_dir = _preview_paths(request)
    topology = topologies.parse(request.tpu_type) if request.tpu_type else None
    choices = settings.choices(request)
    early_checks.check_data(choices)

    # These load TensorFlow, which takes seconds, so the quick checks come first.
    from tpu_utils.runtime import Device
    from tputrain.commands.common import image_folders
    from tputrain.data import inspection, preview

    if grid_path:
        _check_outside_class_folders(posixpath.dirname(grid_path), "preview", choices)
    if preview_dir:
        _check_outside_class_folders(preview_dir, "preview_dir", choices)

    with image_folders.for_inspection(choices) as choices:
        report = inspection.inspect_or_raise(resolve.data_config(choices), sample=request.sample)
        if not grid_path and not preview_dir:
            return report
        if not report.ok:
            warn(
                "No preview was written, because the data has errors. Fix them first.",
                code="preview_skipped",
            )
            return report
        device = Device.like(topology)
        preview.write_previews(choices, device, grid_path, preview_dir, request.preview_count)
    return dataclasses.replace(report, preview=grid_path, preview_dir=preview_dir)


def _preview_paths(request: Inspect) -> tuple[str | None, str | None]:
    """Checks the preview flags, and returns the absolute paths of --preview and --preview_dir."""
    if request.preview is not None and not str(request.preview).lower().endswith(".png"):
        raise UserError(
            f"--preview takes the name of a .png file, not {request.preview!r}.",
            code="bad_flag_value",
        )
    grid_path = output_file(request, "preview")
    if request.preview_dir:
        preview_dir = storage.absolute(request.preview_dir)
        outputs.check_preview_folder(preview_dir)
        return grid_path, preview_dir

    warn_unused(request, "preview_count")
    if not grid_path:
        # These flags choose the augmentation, which only a preview shows.
        warn_unused(request, "tpu_type", "model_name", "init_from")
    return grid_path, None


def _check_outside_class_folders(folder: str, flag: str, choices: resolve.Choices) -> None:
    """Refuses to write previews where later commands would read them as images of a class.

    That is any subfolder of a --data_dir that holds class folders. --data_dir itself is safe.
    """
    from tputrain.data.convert import photo_folder

    data = resolve.data_config(choices).data
    data_dir = data.data_dir
    if not data_dir:
        return
    is_subfolder = outputs.is_inside(folder, data_dir) and not outputs.is_inside(data_dir, folder)
    if is_subfolder and photo_folder.is_one(data):
        raise UserError(
            f"--{flag} would add to the images in {data_dir}. Choose another --{flag}.",
            code="output_inside_input",
        )


def describe(report: Inspection) -> str:
    sections = [_split_table(report), _class_table(report), _problem_list(report)]
    if report.preview:
        sections.append(f"The preview is in {report.preview}")
    if report.preview_dir:
        sections.append(f"The augmented images are in {report.preview_dir}")
    return "\n\n".join(sections)


def exit_code(request: Inspect, report: Inspection) -> int:
    return 0 if report.ok else 2


def _split_table(report: Inspection) -> str:
    rows = [["Split", "Images", "Shards", "Width (median)", "Height (median)"]]
    for name, split in report.details.items():
        count = "?" if split.count is None else f"{split.count:,}"
        widths = _format_size_range(split.widths)
        heights = _format_size_range(split.heights)
        rows.append([name, count, str(split.shards), widths, heights])
    table = format_table(rows, align_right=True)
    if report.num_skipped:
        table += f"\n{report.num_skipped:,} more image(s) were left out of the shards."
    return table


def _class_table(report: Inspection) -> str:
    """Returns a table of image counts, with a row for each class and a column for each split."""
    rows = [["Class", *report.details.keys()]]
    for class_id, name in enumerate(report.classes[:_MAX_CLASS_ROWS]):
        row = [name]
        for split in report.details.values():
            row.append(f"{split.class_counts[class_id]:,}" if split.class_counts else "?")
        rows.append(row)
    table = format_table(rows, align_right=True)
    num_hidden = len(report.classes) - _MAX_CLASS_ROWS
    if num_hidden > 0:
        table += f"\nand {num_hidden:,} more classes, which --json lists"
    return table


def _problem_list(report: Inspection) -> str:
    if not report.problems:
        return "No problems found."
    lines = []
    for problem in report.problems:
        lines.append(f"{problem.severity.capitalize()}: {problem.message}")
        if problem.fix:
            lines.append(f"  {problem.fix}")
    return "\n".join(lines)


def _format_size_range(sizes: list[int] | None) -> str:
    """Formats the minimum, median and maximum of the images' widths or heights."""
    if sizes is None:
        return "?"
    minimum, median, maximum = sizes
    if minimum == maximum:
        return str(minimum)
    return f"{minimum} to {maximum} ({median})"
