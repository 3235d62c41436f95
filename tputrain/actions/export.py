from hparams.errors import UserError
from tpu_utils import devices
from tputrain.actions import settings
from tputrain.actions.checking import required, warn_unused
from tputrain.api.requests import Export
from tputrain.api.results import Exported


def run(request: Export) -> Exported:
    export_dir = required(request, "export_dir")
    if bool(request.model_dir) == bool(request.init_from):
        raise UserError("Give either --model_dir, to export a run, or --init_from, for weights.")
    engine = devices.stay_off_tpu(request.engine).engine
    user = settings.user_overrides(request)

    from tputrain.serving import export
    from training.runs import Run

    destination = export.Destination(export_dir, request.export_format, engine)
    if request.init_from:
        warn_unused(request, "checkpoint")
        return Exported.from_json(export.from_weights(user, destination))
    folder = Run(request.model_dir)
    return Exported.from_json(export.from_run(folder, user, request.checkpoint, destination))
