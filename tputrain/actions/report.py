from hparams.errors import UserError
from tpu_utils import devices, storage
from tputrain.actions import settings
from tputrain.actions.checking import required
from tputrain.api.requests import Report
from tputrain.api.results import Page


def run(request: Report) -> Page:
    model_dir = storage.absolute(
        request.runs[0] if request.runs else required(request, "model_dir")
    )
    path = storage.absolute(request.output or storage.join(model_dir, "report.html"))
    if not path.lower().endswith((".html", ".htm")):
        raise UserError(f"--output={request.output} must name a file that ends in .html.")
    devices.stay_off_tpu()
    user = settings.user_overrides(request)

    from tputrain.reports import page
    from training.runs import Run

    html, scores = page.render(Run(model_dir), user, request.checkpoint, request.max_images)
    storage.write_bytes(path, html.encode())
    return Page.from_json({**(scores or {}), "path": path, "html": html})
