from hparams.errors import UserError
from tputrain.actions import settings
from tputrain.actions.checking import required, warn_unused
from tputrain.api.requests import Evaluate
from tputrain.api.results import Scores


def run(request: Evaluate) -> Scores:
    model_dir = required(request, "model_dir")
    if request.watch and request.checkpoint != "last":
        raise UserError("--watch scores each new checkpoint. Leave out --checkpoint, or --watch.")
    warn_unused(
        request, "lr", "export_to_tpu", *(() if request.watch else ("eval_name", "archive_ckpt"))
    )
    device = settings.connect(request)
    user = settings.user_overrides(request)

    from training import evaluator
    from training.runs import Run

    folder = Run(model_dir)
    if request.watch:
        scores = evaluator.watch(folder, user, device, request.eval_name, request.archive_ckpt)
    else:
        scores = evaluator.for_run(folder, user, device).score(
            folder.checkpoint(request.checkpoint)
        )
    return Scores.from_json({**scores, "engine": device.engine, "device": device.description})
