import posixpath

from hparams.errors import UserError
from tpu_utils import access, storage
from tputrain.actions import settings
from tputrain.actions.checking import required, warn_unused
from tputrain.api.requests import Evaluate
from tputrain.api.results import Scores


def run(request: Evaluate) -> Scores:
    model_dir = required(request, "model_dir")
    if request.watch and request.checkpoint != "last":
        raise UserError("--watch scores each new checkpoint. Leave out --checkpoint, or --watch.")
    if request.watch and request.csv:
        raise UserError("--csv holds one checkpoint's answers. Leave out --csv, or --watch.")
    warn_unused(
        request, "lr", "export_to_tpu", *(() if request.watch else ("eval_name", "archive_ckpt"))
    )
    device = settings.connect(request)
    user = settings.user_overrides(request)

    from tputrain.actions import photos
    from tputrain.reports import answers_csv
    from training import evaluator
    from training.runs import Run

    folder = Run(model_dir)
    csv = storage.absolute(request.csv) if request.csv and device.is_chief else None
    if csv:
        if storage.is_folder(csv):
            raise UserError(f"--csv={request.csv} is a folder. Name a file, such as answers.csv.")
        access.probe(posixpath.dirname(csv), write=True)
    if request.watch:
        evaluator.wait_for_run(folder)  # A folder of images is converted with the run's classes.
    with photos.for_scoring(user, folder, device) as own:
        if request.watch:
            scores = evaluator.watch(folder, own, device, request.eval_name, request.archive_ckpt)
        else:
            scorer = evaluator.for_run(folder, own, device)
            scores = scorer.score(prefix := folder.checkpoint(request.checkpoint))
            if csv:
                answers_csv.write(csv, scorer, prefix)
    return Scores.from_json({**scores, "engine": device.engine, "device": device.description})
