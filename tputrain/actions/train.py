import shlex

from tputrain.actions import early, settings
from tputrain.actions.checking import required, warn_unused
from tputrain.api import results
from tputrain.api.requests import Train


def run(request: Train) -> results.TrainedRun:
    model_dir = required(request, "model_dir")
    warn_unused(request, "eval_name", "archive_ckpt", "export_to_tpu")
    placement, choices = settings.place(request), settings.choices(request)
    if placement.is_alone:
        early.check_training(choices, model_dir)
        if request.export_dir:
            early.check_destination(request.export_dir, request.export_format)
    device = settings.connect(placement)

    from tputrain.actions import photos
    from tputrain.serving import export
    from training import planning, probe, trainer
    from training.runs import Run

    folder, destination, exported = Run(model_dir), None, {}
    if request.export_dir and device.is_chief:
        destination = export.Destination(request.export_dir, request.export_format, device.engine)
    with photos.for_training(choices, device, folder) as choices:
        plan = planning.make(choices, device, folder)
        step, scores = trainer.train(plan, device, folder, _probe_command(request))
    baseline, which = probe.scores(folder), probe.checkpoint_to_use(folder, scores)
    if destination:
        with export.on_this_machine(device):
            exported = export.from_run(folder, {}, which, destination)
    return results.TrainedRun(
        step=step,
        engine=device.engine,
        device=device.description,
        eval=results.Scores.from_json(scores) if scores else None,
        model_dir=folder.folder,
        export_path=exported.get("export_path"),
        export_step=exported.get("step"),
        probe=results.Metrics.from_json(baseline) if baseline else None,
    )


def _probe_command(request: Train) -> str:
    folder = str(request.model_dir).rstrip("/") + "-probe"
    probing = request.narrowed(Train, dataset_cfg="probe", model_dir=folder, epochs=None, lr=None)
    return shlex.join(["tputrain", *probing.command_line()])
