import itertools
import shlex

from hparams.errors import UserError
from tpu_utils import storage
from tputrain.actions import early, settings
from tputrain.actions.checking import required, warn_unused
from tputrain.api import results
from tputrain.api.requests import Train
from tputrain.data import outputs
from training.runs import Run


def run(request: Train) -> results.TrainedRun:
    model_dir = required(request, "model_dir")
    warn_unused(request, "eval_name", "archive_ckpt", "export_to_tpu")
    placement, choices = settings.place(request), settings.choices(request)
    if placement.is_alone:
        early.check_training(choices, model_dir)
        if request.export_dir:
            early.check_destination(request.export_dir, request.export_format)
    device = settings.connect(placement)
    if storage.is_remote(str(model_dir)):  # A local one was checked with the request.
        outputs.check_run_folder(model_dir)

    from tputrain.actions import photos
    from tputrain.data.convert.photo_folder import NewClass
    from tputrain.serving import export
    from training import finished, planning, probe, trainer
    from training.plan import Work

    folder, destination, exported = Run(model_dir), None, {}
    if request.export_dir and device.is_chief:
        destination = export.Destination(request.export_dir, request.export_format, device.engine)
    try:
        with photos.for_training(choices, device, folder) as choices:
            plan = planning.make(choices, device, folder)
            outcome = trainer.train(plan, device, folder, _probe_command(request))
    except (finished.FinishedRun, NewClass) as refusal:
        raise UserError(f"{refusal}\n{_command_to_go_on(request, folder)}") from refusal
    if destination:
        with export.on_this_machine(device):
            exported = export.from_run(folder, {}, None, destination)
    baseline = probe.scores(folder)
    last_scores = outcome.last_scores if outcome.model_step != outcome.step else None
    return results.TrainedRun(
        step=outcome.step,
        model_step=outcome.model_step,
        already_done=plan.work is Work.NOTHING,
        engine=device.engine,
        device=device.description,
        eval=results.Scores.from_json(outcome.model_scores) if outcome.model_scores else None,
        model_dir=folder.folder,
        export_path=exported.get("export_path"),
        export_step=exported.get("step"),
        last=results.Metrics.from_json(last_scores) if last_scores else None,
        probe=results.Metrics.from_json(baseline) if baseline else None,
    )


def _probe_command(request: Train) -> str:
    folder = str(request.model_dir).rstrip("/") + "-probe"
    probing = request.narrowed(Train, dataset_cfg="probe", model_dir=folder, epochs=None, lr=None)
    return shlex.join(["tputrain", *probing.command_line()])


def _command_to_go_on(request: Train, run: Run) -> str:
    """The user's own command, from the run's model, into a folder that is free."""
    given = str(request.model_dir).rstrip("/")
    candidates = (f"{given}-{number}" for number in itertools.count(2))
    folder = next(each for each in candidates if not storage.exists(storage.absolute(each)))
    data_dir = request.data_dir or run.read().config.data.data_dir
    going_on = request.narrowed(Train, model_dir=folder, init_from=given, data_dir=data_dir)
    return shlex.join(["tputrain", *going_on.command_line()])
