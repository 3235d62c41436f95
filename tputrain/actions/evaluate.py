import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from hparams import Config, overrides
from hparams.errors import UserError
from hparams.resolve import Choices
from tpu_utils import devices, lazy, storage
from tputrain.actions import early, settings
from tputrain.actions.checking import output_file, required, warn_unused
from tputrain.api.requests import Evaluate
from tputrain.api.results import Scores
from training.runs import Run, Saved

# An export has made these choices, and is scored on this machine.
_NOT_FOR_EXPORTS = ["checkpoint", "model_name", "init_from", "image_size", "whole_image", "epochs"]
_NOT_FOR_EXPORTS += ["batch_size", "engine", "use_tpu", "tpu", "tta"]


def run(request: Evaluate) -> Scores:
    if request.watch and request.export_dir:
        raise UserError("--watch follows a run. Leave out --export_dir, or --watch.")
    if request.watch and request.checkpoint not in (None, "last"):
        raise UserError("--watch scores each new checkpoint. Leave out --checkpoint, or --watch.")
    if request.watch and request.csv:
        raise UserError("--csv holds one checkpoint's answers. Leave out --csv, or --watch.")
    warn_unused(
        request, "lr", "export_to_tpu", *(() if request.watch else ("eval_name", "archive_ckpt"))
    )
    return Scores.from_json(_of_export(request) if request.export_dir else _of_run(request))


def _of_run(request: Evaluate) -> dict[str, Any]:
    model_dir = required(request, "model_dir")
    placement, user = settings.place(request), settings.user_overrides(request)
    if placement.is_alone and not request.watch:  # The run to watch may not have begun.
        early.check_run(model_dir, user, request.checkpoint, needs_data=True)
    device = settings.connect(placement)

    from tputrain.actions import photos
    from tputrain.reports import answers_csv
    from training import evaluator

    folder, csv = Run(model_dir), device.is_chief and output_file(request, "csv")
    if request.watch:
        evaluator.wait_for_run(folder)  # A folder of images is converted with the run's classes.
    with photos.for_scoring(user, folder, device) as own:
        if request.watch:
            scores = evaluator.watch(folder, own, device, request.eval_name, request.archive_ckpt)
        else:
            scorer = evaluator.for_run(folder, own, device)
            prefix = folder.checkpoint(request.checkpoint)
            scores = scorer.score(prefix)
            scores |= scorer.leakage.selection(scores["step"])
            if csv:
                answers_csv.write(csv, scorer, prefix)
    return {**scores, "engine": device.engine, "device": device.description}


def _of_export(request: Evaluate) -> dict[str, Any]:
    warn_unused(request, *_NOT_FOR_EXPORTS)
    user = settings.user_overrides(request.narrowed(Evaluate, **dict.fromkeys(_NOT_FOR_EXPORTS)))
    if not (request.model_dir or user.keys() & {"data.data_dir", "data.ds_name"}):
        raise UserError("Name the images to score: give --data_dir, or the run's --model_dir.")
    devices.stay_off_tpu()
    early.check_export(export_dir := storage.absolute(request.export_dir))
    early.check_data(Choices(user=user))
    if request.model_dir:
        early.check_run(request.model_dir, {}, "last", needs_data=False)
    csv = output_file(request, "csv")
    lazy.import_tensorflow()

    from tputrain.actions import photos
    from tputrain.reports import answers, answers_csv
    from tputrain.serving import provenance, runtimes, scoring, versions, views
    from tputrain.serving.samples import Samples

    export = runtimes.open_version(versions.newest(export_dir))
    fixed = scoring.settings(export) | views.settings(export.description)
    user["data.pixel_range"] = fixed["data.pixel_range"]
    rows: list[answers.Answer] = []
    with _run_or_stand_in(request, fixed) as folder:
        is_own = bool(request.model_dir) and provenance.is_export_of(export, folder)
        # `export` may have renamed its own run's classes, but it never moves them.
        export_names = fixed.pop("data.class_names")
        order = None if is_own else provenance.class_order(export_names, folder)
        with photos.for_scoring(user, folder) as own:
            config = overrides.apply(folder.read().config, own, fixed)
            samples = Samples(config, folder if is_own else None, export.description.get("step", 0))
            tally = scoring.Tally(config, samples)
            for batch in samples.to_score("Evaluating"):
                found = provenance.in_order(export.run(batch[0]["image"]), order)
                tally.add(found, batch)
                if csv:
                    given = found["classes"], found["probabilities"], found.get("labels")
                    rows += answers.of_batch(batch, *given, samples.knows_seen)
            selection = provenance.selection(export, samples.evaluation)
    if csv:
        answers_csv.write_answers(csv, rows, samples.evaluation.class_names)
    return {**scoring.origin(export), "split": samples.split.name, **tally.scores(), **selection}


@contextlib.contextmanager
def _run_or_stand_in(request: Evaluate, of_export: dict[str, Any]) -> Iterator[Run]:
    """The run of --model_dir, or a stand-in that knows only what the export says of itself."""
    if request.model_dir:
        yield Run(request.model_dir)
        return
    with tempfile.TemporaryDirectory() as scratch:
        Run(scratch).write(Saved(overrides.apply(Config(), of_export), "auto", last_step=0))
        yield Run(scratch)
