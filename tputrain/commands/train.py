"""`tputrain train`."""

import shlex

from hparams.config import PROBE_STEP
from hparams.errors import UserError
from tpu_utils import storage
from tputrain.api.requests import Train
from tputrain.api.results import Metrics, Scores, TrainedRun
from tputrain.commands.common import distilled, early_checks, settings
from tputrain.commands.common.flag_checks import required
from tputrain.data import outputs
from training.evaluation.summary import format_metrics, full_summary
from training.run.folder import Run


def run(request: Train) -> TrainedRun:
    model_dir = storage.absolute(required(request, "model_dir"))
    placement = settings.place(request)
    choices = settings.choices(request)
    if not storage.is_remote(model_dir):
        outputs.check_run_folder(model_dir)
    if placement.is_alone:
        early_checks.check_training(choices, model_dir)
        if request.export_dir:
            early_checks.check_destination(request.export_dir, request.export_format)
    device = settings.connect(placement)
    if storage.is_remote(model_dir):  # Reading a bucket loads TensorFlow, so it had to wait.
        outputs.check_run_folder(model_dir)

    from tputrain.commands.common import image_folders, unlabelled_folders
    from tputrain.data import overlap
    from tputrain.data.convert.photo_folder import NewClass
    from tputrain.serving import export
    from training import planning, trainer
    from training.plan import Work
    from training.probe import fitting
    from training.run.finished import FinishedRun

    folder = Run(model_dir)
    destination = None
    if request.export_dir and device.is_chief:
        destination = export.Destination(request.export_dir, request.export_format, device.engine)
    try:
        with (
            image_folders.for_training(choices, device, folder) as choices,
            unlabelled_folders.for_training(choices, device, folder) as choices,
        ):
            plan = planning.make(choices, device, folder, find_overlap=overlap.find)
            if destination:
                destination.check_model(plan.config)
            outcome = trainer.train(plan, device, folder, _probe_command(request))
    except (FinishedRun, NewClass) as refusal:
        message = f"{refusal}\n{_command_for_new_run(request, folder)}"
        raise UserError(message, code=refusal.code) from refusal
    exported = None
    if destination:
        with export.on_this_machine(device):
            exported = export.from_run(folder, {}, None, destination)
    distillation = None
    if plan.distillation and device.is_chief:
        with export.on_this_machine(device):
            distillation = distilled.result(folder, plan.unlabelled, outcome.model_scores)

    probe_scores = fitting.scores(folder)
    last_scores = outcome.last_scores if outcome.model_step != outcome.step else None
    return TrainedRun(
        step=outcome.step,
        model_step=outcome.model_step,
        already_done=plan.work is Work.NOTHING,
        engine=device.engine,
        device=device.description,
        eval=Scores.from_json(outcome.model_scores) if outcome.model_scores else None,
        model_dir=folder.folder,
        export_path=exported.export_path if exported else None,
        export_step=exported.step if exported else None,
        last=Metrics.from_json(last_scores) if last_scores else None,
        probe=Metrics.from_json(probe_scores) if probe_scores else None,
        pooling=folder.read().config.model.pooling,
        probe_only=plan.config.train.probe == "only",
        distillation=distillation,
    )


def describe(run: TrainedRun) -> str:
    if run.already_done:
        lines = [f"{run.model_dir} is up to date. Nothing was trained."]
    elif run.probe_only:
        head = "an attention head" if run.pooling == "attention" else "a linear classifier"
        lines = [f"Fitted a probe with {head} in {run.model_dir}."]
    else:
        lines = [f"Trained to step {run.step} in {run.model_dir}."]
    if run.eval and run.last:
        num_classes = len(run.eval.per_class)
        lines.append(f"The last step: {format_metrics(run.last.to_json(), num_classes)}")
    if run.model_step != run.step:
        is_probe = run.probe is not None and run.model_step == PROBE_STEP
        model = "the probe" if is_probe else f"step {run.model_step}"
        lines.append(f"The run's model is {model}, which is the best on validation.")
    if run.eval:
        lines.append(full_summary(run.eval.to_json()))
    if run.distillation:
        lines += distilled.describe(run.distillation)
    if run.export_path:
        lines.append(f"Exported to {run.export_path}")
    return "\n".join(lines)


def _probe_command(request: Train) -> str:
    """The user's command, changed to fit only a probe, in a folder beside the run."""
    folder = str(request.model_dir).rstrip("/") + "-probe"
    probing = request.copy_as(Train, dataset_cfg="probe", model_dir=folder, epochs=None, lr=None)
    return shlex.join(["tputrain", *probing.command_line()])


def _command_for_new_run(request: Train, run: Run) -> str:
    """The user's command, changed to start from the run's model in a folder that is free."""
    model_dir = str(request.model_dir).rstrip("/")
    number = 2
    while storage.exists(storage.absolute(f"{model_dir}-{number}")):
        number += 1
    new_run = request.copy_as(
        Train,
        model_dir=f"{model_dir}-{number}",
        init_from=model_dir,
        data_dir=request.data_dir or run.read().config.data.data_dir,
    )
    return shlex.join(["tputrain", *new_run.command_line()])
