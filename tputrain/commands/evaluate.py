"""`tputrain eval`."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from hparams import Config, overrides
from hparams.errors import UserError
from hparams.resolve import Choices
from tpu_utils import devices, storage
from tputrain.api import requests
from tputrain.api.requests import Evaluate
from tputrain.api.results import Scores
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import output_file, required, warn_unused
from training.evaluation.summary import summary
from training.run.folder import Run, Saved

_MOST_CLASSES = 20


def run(request: Evaluate) -> Scores:
    if request.watch and request.export_dir:
        raise UserError(
            "--watch follows a run. Leave out --export_dir, or --watch.", code="conflicting_flags"
        )
    if request.watch and request.checkpoint not in (None, "last"):
        raise UserError(
            "--watch scores each new checkpoint. Leave out --checkpoint, or --watch.",
            code="conflicting_flags",
        )
    if request.watch and request.csv:
        raise UserError(
            "--csv holds one checkpoint's answers. Leave out --csv, or --watch.",
            code="conflicting_flags",
        )
    warn_unused(request, "lr")
    if not request.watch:
        warn_unused(request, "eval_name", "archive_ckpt")
    return Scores.from_json(_of_export(request) if request.export_dir else _of_run(request))


def _of_run(request: Evaluate) -> dict[str, Any]:
    model_dir = required(request, "model_dir")
    placement, user = settings.place(request), settings.user_overrides(request)
    if placement.is_alone and not request.watch:  # The run to watch may not have begun.
        early_checks.check_run(model_dir, user, request.checkpoint, needs_data=True)
    device = settings.connect(placement)

    from tputrain.commands.common import image_folders
    from tputrain.reports import answers_csv
    from training.evaluation import evaluator

    folder, csv = Run(model_dir), device.is_chief and output_file(request, "csv")
    if request.watch:
        evaluator.wait_for_run(folder)  # A folder of images is converted with the run's classes.
    with image_folders.for_scoring(user, folder, device) as own:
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
    # An export has made these choices, and is scored on this machine.
    groups = (requests.MODEL, requests.TRAINING, requests.DEVICE)
    unused = [name for name, field in request.fields().items() if field.metadata["group"] in groups]
    warn_unused(request, *unused)
    user = settings.user_overrides(request.copy_as(Evaluate, **dict.fromkeys(unused)))
    if not (request.model_dir or user.keys() & {"data.data_dir", "data.ds_name"}):
        raise UserError(
            "Name the images to score: give --data_dir, or the run's --model_dir.",
            code="missing_flag",
        )
    devices.stay_off_tpu()
    early_checks.check_export(export_dir := storage.absolute(request.export_dir))
    early_checks.check_data(Choices(user=user))
    if request.model_dir:
        early_checks.check_run(request.model_dir, {}, "last", needs_data=False)
    csv = output_file(request, "csv")

    from tputrain.commands.common import image_folders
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
        with image_folders.for_scoring(user, folder) as own:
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


def describe(scores: Scores) -> str:
    classes, note = scores.per_class, []
    if len(classes) > _MOST_CLASSES:
        present = [row for row in classes if row.num_examples]
        classes = sorted(present, key=lambda row: row.recall or 0)[:_MOST_CLASSES]
        note = ["These classes have the lowest recall. --json lists them all."]
    rows = [
        f"{_percent(c.precision):>9}  {_percent(c.recall):>6}  {c.num_examples:>7,}  {c.class_name}"
        for c in classes
    ]
    header = "precision  recall   images  class"
    return "\n".join([summary(scores.to_json()), *_remarks(scores), "", header, *rows, *note])


def _remarks(scores: Scores) -> Iterator[str]:
    if scores.ece is not None:
        yield f"Expected calibration error: {scores.ece:.2%}"
    if scores.num_unknown is not None:
        share = scores.num_unknown / scores.num_examples
        yield f"Unknown: {scores.num_unknown:,} images ({share:.1%}), which are scored all the same"
    if scores.export_path:
        yield f"These are the scores of {scores.export_path} ({scores.export_format})."
    if fitted := scores.fitted_on:
        yield (
            f"Its temperature or thresholds were fitted on {fitted.num_examples:,} {fitted.split} "
            "images. On those images, the figures that depend on them are fitted, and flatter it."
        )


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
