from tputrain.actions import settings
from tputrain.actions.checking import required, warn_unused
from tputrain.api import results
from tputrain.api.requests import Train


def run(request: Train) -> results.TrainedRun:
    model_dir = required(request, "model_dir")
    warn_unused(request, "eval_name", "archive_ckpt", "export_to_tpu")
    device = settings.connect(request)
    choices = settings.choices(request)

    from tputrain.actions import photos
    from tputrain.serving import export
    from training import planning, trainer
    from training.runs import Run

    folder, destination, export_path = Run(model_dir), None, None
    if request.export_dir and device.is_chief:
        destination = export.Destination(request.export_dir, request.export_format, device.engine)
    with photos.for_training(choices, device, folder) as choices:
        step, scores = trainer.train(planning.make(choices, device, folder), device, folder)
    if destination:
        with export.on_this_machine(device):
            export_path = export.from_run(folder, {}, "last", destination)["export_path"]
    return results.TrainedRun(
        step=step,
        engine=device.engine,
        device=device.description,
        eval=results.Scores.from_json(scores) if scores else None,
        model_dir=folder.folder,
        export_path=export_path,
    )
