import re

from hparams.errors import UserError
from hparams.resolve import Choices
from tpu_utils import devices, lazy, storage
from tputrain.actions import early, settings
from tputrain.actions.checking import required
from tputrain.api.requests import Report
from tputrain.api.results import Page
from tputrain.data import outputs
from training.runs import Run


def run(request: Report) -> Page:
    named = request.runs or [required(request, "model_dir")]
    given = [storage.check_utf8(folder, "--model_dir=") for folder in named]
    if request.output and not storage.absolute(request.output).lower().endswith((".html", ".htm")):
        raise UserError(f"--output={request.output} must name a file that ends in .html.")
    devices.stay_off_tpu()
    user = settings.user_overrides(request)
    folders = dict.fromkeys(storage.absolute(each) for text in given for each in _folders(text))
    if len(folders) == 1:
        early.check_run(next(iter(folders)), user, request.checkpoint, needs_data=False)
    else:  # A run that the settings do not suit is compared without its scores.
        early.check_data(Choices(user=user))
        for folder in folders:
            early.check_run(folder, {}, "last", needs_data=False)
    lazy.import_tensorflow()

    from tputrain.actions import photos
    from tputrain.reports import comparison, page

    runs, how = [Run(folder) for folder in folders], (request.checkpoint, request.max_images)
    name = "report.html" if len(runs) == 1 else "comparison.html"
    output = request.output or storage.join(runs[0].folder, name)
    path = outputs.file_to_write(output, outputs.REPORT, "output")
    if len(runs) == 1:
        with photos.for_scoring(user, runs[0]) as own:
            html, found = page.render(runs[0], own, *how)
    else:
        html, found = comparison.render(runs, user, *how, photos.for_scoring)
    storage.write_bytes(path, html.encode())
    return Page.from_json({**(found or {}), "path": path, "html": html})


def _folders(text: str) -> list[str]:
    """A,B is two folders, unless there is one of that name."""
    if not re.search(",.*://", text) and (
        "," not in text or storage.exists(storage.absolute(text))
    ):
        return [text]
    return [part for part in text.split(",") if part] or [text]
