"""`tputrain report`: writes an HTML page about one run, or one that compares models."""

import functools
import re

from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from tpu_utils import devices, storage
from tputrain.api.base import as_list
from tputrain.api.requests import Report
from tputrain.api.results import ComparedRun, Metrics, Page
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required, warn_unused
from tputrain.data import outputs
from tputrain.model_comparison import verdict
from tputrain.serving import versions
from training.evaluation.summary import format_interval
from training.run.folder import Run


def run(request: Report) -> Page:
    arguments = request.runs or [required(request, "model_dir")]
    arguments = [storage.check_utf8(argument, "--model_dir=") for argument in arguments]
    if request.output and not storage.absolute(request.output).lower().endswith((".html", ".htm")):
        raise UserError(
            f"--output={request.output} must name a file that ends in .html.", code="bad_flag_value"
        )
    devices.stay_off_tpu()
    user_overrides = settings.user_overrides(request)
    folders = _run_folders(arguments)
    _check_margin(request, len(folders))
    if len(folders) == 1:
        return _report_one_run(request, folders[0], user_overrides)
    warn_unused(request, "flag_classes")
    if len(folders) == 2:
        return _compare_pair(request, folders, user_overrides)
    return _compare_runs(request, folders, user_overrides)


def _check_margin(request: Report, num_models: int) -> None:
    if request.margin is None:
        return
    if not 0 <= request.margin < 1:
        raise UserError(
            f"--margin={request.margin:g} must be at least 0 and below 1. For 2 points, "
            "give --margin=0.02.",
            code="bad_flag_value",
        )
    if num_models != 2:
        raise UserError(
            "--margin compares two different models: tputrain report OLD NEW --margin=0.02.",
            code="conflicting_flags",
        )
    if request.max_images:
        raise UserError(
            "A split's first images may be a biased sample. Leave out --max_images, or --margin.",
            code="conflicting_flags",
        )


def _report_one_run(request: Report, folder: str, user_overrides: Overrides) -> Page:
    early_checks.check_run(folder, user_overrides, request.checkpoint, needs_data=False)
    saved_run = Run(folder)
    path = _output_path(request, saved_run.folder, "report.html")

    # These load TensorFlow, which is slow, so the checks come first.
    from tputrain.commands.common import image_folders
    from tputrain.reports import page

    with image_folders.for_scoring(user_overrides, saved_run) as run_overrides:
        html, scores = page.render(
            saved_run,
            run_overrides,
            request.checkpoint,
            request.max_images,
            as_list(request.flag_classes),
        )
    storage.write_bytes(path, html.encode())
    if scores is None:
        return Page(path=path, html=html, num_seen=None, without_seen=None)
    without_seen = Metrics.from_json(scores["without_seen"]) if scores["without_seen"] else None
    return Page(path=path, html=html, num_seen=scores["num_seen"], without_seen=without_seen)


def _compare_pair(request: Report, folders: list[str], user_overrides: Overrides) -> Page:
    exports = [folder for folder in folders if _is_export(folder)]
    runs = [Run(folder) for folder in folders if folder not in exports]
    _, new_folder = folders
    if new_folder in exports and not {"data.data_dir", "data.ds_name"} & set(user_overrides):
        raise UserError(
            f"{new_folder} is an export, which has no data. Name the images to compare on, with "
            "--data_dir.",
            code="missing_flag",
        )
    early_checks.check_data(Choices(user=user_overrides))
    for folder in exports:
        early_checks.check_export(folder)
    for each in runs:
        needs_data = each.folder == new_folder
        early_checks.check_run(each.folder, user_overrides, request.checkpoint, needs_data)
    if not runs:
        warn_unused(request, "checkpoint")
    path = _output_path(request, runs[0].folder if runs else ".", "comparison.html")

    # These load TensorFlow, which is slow, so the checks come first.
    from tputrain.commands.common import image_folders
    from tputrain.model_comparison import contenders, pairing
    from tputrain.reports import comparison

    def contender(name: str, folder: str) -> contenders.Contender:
        if folder in exports:
            return contenders.ExportContender(name, folder, user_overrides)
        return contenders.RunContender(name, Run(folder), user_overrides, request.checkpoint)

    old, new = map(contender, comparison.short_names(folders), folders)
    prepare_data = functools.partial(image_folders.for_model, user_overrides, model_dir=new_folder)
    page = pairing.compare(old, new, prepare_data, request.max_images, request.margin, path)
    storage.write_bytes(path, page.html.encode())
    return page


def _is_export(folder: str) -> bool:
    """A run's folder may hold exports too. It then means the run."""
    return not Run(folder).exists() and versions.find_newest(folder) is not None


def _compare_runs(request: Report, folders: list[str], user_overrides: Overrides) -> Page:
    early_checks.check_data(Choices(user=user_overrides))
    for folder in folders:
        # The flags are not checked against each run: one that they do not suit is still compared,
        # without its scores.
        early_checks.check_run(folder, {}, "last", needs_data=False)
    runs = [Run(folder) for folder in folders]
    path = _output_path(request, runs[0].folder, "comparison.html")

    # These load TensorFlow, which is slow, so the checks come first.
    from tputrain.commands.common import image_folders
    from tputrain.reports import comparison

    html, compared_runs = comparison.render(
        runs, user_overrides, request.checkpoint, request.max_images, image_folders.for_scoring
    )
    storage.write_bytes(path, html.encode())
    return Page(path=path, html=html, num_seen=None, without_seen=None, runs=compared_runs)


def _output_path(request: Report, default_folder: str, default_name: str) -> str:
    """Returns --output, or a file in the default folder, after checking that it is writable."""
    output = request.output or storage.join(default_folder, default_name)
    return outputs.file_to_write(output, outputs.REPORT, "output")


def _run_folders(arguments: list[str]) -> list[str]:
    """Returns the absolute path of each run that the arguments name, without repeats."""
    folders = []
    for argument in arguments:
        for folder in _split_at_commas(argument):
            path = storage.absolute(folder)
            if path not in folders:
                folders.append(path)
    return folders


def _split_at_commas(argument: str) -> list[str]:
    """Splits `A,B` into two folders, unless a folder with the name `A,B` exists."""
    if "," not in argument:
        return [argument]
    has_url_after_comma = re.search(",.*://", argument)  # That cannot be one path.
    if not has_url_after_comma and storage.exists(storage.absolute(argument)):
        return [argument]
    folders = [part for part in argument.split(",") if part]
    return folders if folders else [argument]


def describe(page: Page) -> str:
    lines = verdict.describe(page) if page.verdict else []
    lines += [_describe_run(compared_run) for compared_run in page.runs or []]
    gate = verdict.gate(page)
    if gate:
        lines.append(gate)
    lines.append(f"Wrote {page.path}")
    return "\n".join(lines)


def _describe_run(compared_run: ComparedRun) -> str:
    scores = compared_run.scores
    if scores is None:
        return f"{compared_run.name}: not scored"
    if compared_run.sample_f1 is not None:
        score = f"mean F1 {compared_run.sample_f1:.1%}"
    else:
        score = f"top-1 {scores.acc_top1:.1%}"
        if "acc_top1" in compared_run.intervals:
            score += f" (95% interval {format_interval(compared_run.intervals['acc_top1'])})"
    return f"{compared_run.name}: {score} on {scores.num_examples:,} {scores.split} images"


def exit_code(request: Report, page: Page) -> int:
    """A page of three or more runs is written even if one of them could not be scored."""
    if any(compared_run.error for compared_run in page.runs or []):
        return 2
    return 3 if page.not_worse is False else 0
