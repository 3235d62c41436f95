"""`tputrain train`."""

import itertools
import shlex

from hparams.config import PROBE_STEP
from hparams.errors import UserError
from tpu_utils import storage
from tputrain.api import results
from tputrain.api.requests import Train
from tputrain.api.results import TrainedRun
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required
from tputrain.data import outputs
from training.evaluation.summary import figures, summary
from training.run.folder import Run


def run(request: Train) -> results.TrainedRun:
    model_dir = required(request, "model_dir")
    placement, choices = settings.place(request), settings.choices(request)
    if placement.is_alone:
        early_checks.check_training(choices, model_dir)
        if request.export_dir:
            early_checks.check_destination(request.export_dir, request.export_format)
    device = settings.connect(placement)
    if storage.is_remote(str(model_dir)):  # A local one was checked with the request.
        outputs.check_run_folder(model_dir)

    from tputrain.commands.common import image_folders
    from tputrain.data.convert.photo_folder import NewClass
    from tputrain.serving import export
    from training import planning, trainer
    from training.plan import Work
    from training.probe import fitting
    from training.run import finished

    folder, destination, exported = Run(model_dir), None, {}
    if request.export_dir and device.is_chief:
        destination = export.Destination(request.export_dir, request.export_format, device.engine)
    try:
        with image_folders.for_training(choices, device, folder) as choices:
            plan = planning.make(choices, device, folder)
            outcome = trainer.train(plan, device, folder, _probe_command(request))
    except (finished.FinishedRun, NewClass) as refusal:
        raise UserError(f"{refusal}\n{_command_to_go_on(request, folder)}") from refusal
    if destination:
        with export.on_this_machine(device):
            exported = export.from_run(folder, {}, None, destination)
    baseline = fitting.scores(folder)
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
    probing = request.copy_as(Train, dataset_cfg="probe", model_dir=folder, epochs=None, lr=None)
    return shlex.join(["tputrain", *probing.command_line()])


def _command_to_go_on(request: Train, run: Run) -> str:
    """The user's own command, from the run's model, into a folder that is free."""
    given = str(request.model_dir).rstrip("/")
    candidates = (f"{given}-{number}" for number in itertools.count(2))
    folder = next(each for each in candidates if not storage.exists(storage.absolute(each)))
    data_dir = request.data_dir or run.read().config.data.data_dir
    going_on = request.copy_as(Train, model_dir=folder, init_from=given, data_dir=data_dir)
    return shlex.join(["tputrain", *going_on.command_line()])


def describe(run: TrainedRun) -> str:
    is_probe = run.probe is not None and run.step == PROBE_STEP
    if run.already_done:
        lines = [f"{run.model_dir} is up to date, at step {run.step}. Nothing was trained."]
    elif is_probe:
        lines = [f"Fitted a probe in {run.model_dir}."]
    else:
        lines = [f"Trained to step {run.step} in {run.model_dir}."]
    if run.probe and run.model_step != PROBE_STEP:
        lines.append(f"The probe, step {PROBE_STEP}: {figures(run.probe.to_json())}")
    if run.last:
        lines.append(f"The last step: {figures(run.last.to_json())}")
    if run.model_step != run.step:
        which = (
            "the probe" if run.probe and run.model_step == PROBE_STEP else f"step {run.model_step}"
        )
        lines.append(f"The run's model is {which}, which is the best on validation.")
    if run.eval:
        lines.append(summary(run.eval.to_json()))
    if run.export_path:
        lines.append(f"Exported to {run.export_path}")
    return "\n".join(lines)
