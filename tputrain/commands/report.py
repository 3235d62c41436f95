"""`tputrain report`."""

import re

from hparams.errors import UserError
from hparams.resolve import Choices
from tpu_utils import devices, storage
from tputrain.api.requests import Report
from tputrain.api.results import ComparedRun, Page
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required
from tputrain.data import outputs
from training.run.folder import Run


def run(request: Report) -> Page:
    named = request.runs or [required(request, "model_dir")]
    given = [storage.check_utf8(folder, "--model_dir=") for folder in named]
    if request.output and not storage.absolute(request.output).lower().endswith((".html", ".htm")):
        raise UserError(
            f"--output={request.output} must name a file that ends in .html.", code="bad_flag_value"
        )
    devices.stay_off_tpu()
    user = settings.user_overrides(request)
    folders = dict.fromkeys(storage.absolute(each) for text in given for each in _folders(text))
    if len(folders) == 1:
        early_checks.check_run(next(iter(folders)), user, request.checkpoint, needs_data=False)
    else:  # A run that the settings do not suit is compared without its scores.
        early_checks.check_data(Choices(user=user))
        for folder in folders:
            early_checks.check_run(folder, {}, "last", needs_data=False)

    from tputrain.commands.common import image_folders
    from tputrain.reports import comparison, page

    runs, how = [Run(folder) for folder in folders], (request.checkpoint, request.max_images)
    name = "report.html" if len(runs) == 1 else "comparison.html"
    output = request.output or storage.join(runs[0].folder, name)
    path = outputs.file_to_write(output, outputs.REPORT, "output")
    if len(runs) == 1:
        with image_folders.for_scoring(user, runs[0]) as own:
            html, found = page.render(runs[0], own, *how)
    else:
        html, found = comparison.render(runs, user, *how, image_folders.for_scoring)
    storage.write_bytes(path, html.encode())
    return Page.from_json({**(found or {}), "path": path, "html": html})


def _folders(text: str) -> list[str]:
    """A,B is two folders, unless there is one of that name."""
    if not re.search(",.*://", text) and (
        "," not in text or storage.exists(storage.absolute(text))
    ):
        return [text]
    return [part for part in text.split(",") if part] or [text]


def describe(page: Page) -> str:
    return "\n".join([*map(_line, page.runs or ()), f"Wrote {page.path}"])


def _line(run: ComparedRun) -> str:
    if run.scores is None:
        return f"{run.name}: not scored"
    ends = run.intervals.get("acc_top1")
    interval = f" (95% interval {ends[0]:.1%} to {ends[1]:.1%})" if ends else ""
    count = f"{run.scores.num_examples:,} {run.scores.split} images"
    return f"{run.name}: top-1 {run.scores.acc_top1:.1%}{interval} on {count}"
