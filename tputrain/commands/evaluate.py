"""`tputrain eval`."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hparams import Config, overrides
from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from tpu_utils import devices, storage
from tputrain.api import requests
from tputrain.api.requests import Evaluate
from tputrain.api.results import FittedOn, FlagScores, Scores
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import output_file, required, warn_unused
from training.evaluation.summary import full_summary
from training.run.folder import Run, RunRecord

if TYPE_CHECKING:
    from tputrain.serving.export_data import ExportData
    from tputrain.serving.runtimes import Runtime


def run(request: Evaluate) -> Scores:
    _check_flags(request)
    if request.export_dir:
        return _evaluate_export(request)
    return _evaluate_run(request)


def _check_flags(request: Evaluate) -> None:
    if request.watch and request.export_dir:
        raise UserError(
            "--watch follows a run, not an export. Leave out --export_dir, or --watch.",
            code="conflicting_flags",
        )
    if request.watch and request.checkpoint not in (None, "last"):
        raise UserError(
            "--watch scores each new checkpoint. Leave out --checkpoint, or --watch.",
            code="conflicting_flags",
        )
    if request.watch and request.csv:
        raise UserError(
            "--csv holds the predictions of one checkpoint. Leave out --csv, or --watch.",
            code="conflicting_flags",
        )
    warn_unused(request, "lr")
    if not request.watch:
        warn_unused(request, "eval_name", "archive_ckpt")


def _evaluate_run(request: Evaluate) -> Scores:
    model_dir = required(request, "model_dir")
    placement = settings.place(request)
    user = settings.user_overrides(request)
    if placement.is_alone and not request.watch:  # The run to watch may not have begun.
        early_checks.check_run(model_dir, user, request.checkpoint, needs_data=True)
    device = settings.connect(placement)

    from tputrain.commands.common import image_folders
    from tputrain.reports import answers_csv
    from training.evaluation import evaluator

    model_run = Run(model_dir)
    csv_path = output_file(request, "csv") if device.is_chief else None
    if request.watch:
        # Converting a folder of images needs the run's classes.
        evaluator.wait_for_run(model_run)
    with image_folders.for_scoring(user, model_run, device) as with_shards:
        if request.watch:
            scores = evaluator.watch(
                model_run, with_shards, device, request.eval_name, request.archive_ckpt
            )
        else:
            scorer = evaluator.for_run(model_run, with_shards, device)
            prefix = model_run.checkpoint(request.checkpoint)
            scores = scorer.score(prefix)
            scores |= scorer.leakage.selection(scores["step"])
            if csv_path:
                answers_csv.write(csv_path, scorer, prefix)
    return dataclasses.replace(
        Scores.from_json(scores), engine=device.engine, device=device.description
    )


def _evaluate_export(request: Evaluate) -> Scores:
    user = _overrides_for_export(request)
    devices.stay_off_tpu()
    export_dir = storage.absolute(request.export_dir)
    early_checks.check_export(export_dir)
    early_checks.check_data(Choices(user=user))
    if request.model_dir:
        early_checks.check_run(request.model_dir, {}, "last", needs_data=False)
    csv_path = output_file(request, "csv")

    from tputrain.commands.common import image_folders
    from tputrain.serving import provenance, runtimes, scoring, versions
    from tputrain.serving.export_data import ExportData

    export = runtimes.open_version(versions.newest(export_dir))
    step = export.description["step"] or 0
    export_settings = scoring.to_config_overrides(export)
    user = {
        **user,
        "data.pixel_range": export_settings["data.pixel_range"],
        "data.bands": export_settings["data.bands"],
    }
    with _given_or_temporary_run(request, export_settings) as model_run:
        run_config = model_run.read().config
        is_its_run = bool(request.model_dir) and provenance.is_export_of(export, model_run)
        # The data is labelled with the run's classes. An export may have renamed the classes of
        # its own run, but it never reorders them.
        export_names = export_settings.pop("data.class_names")
        class_order = None if is_its_run else provenance.class_order(export_names, model_run)
        with image_folders.for_scoring(user, model_run) as with_shards:
            config = overrides.apply(run_config, with_shards, export_settings)
            data = ExportData(config, model_run if is_its_run else None, step)
            return _score_export(export, config, data, class_order, csv_path)


def _overrides_for_export(request: Evaluate) -> Overrides:
    """Returns the user's config overrides, without the flags that do not apply to an export."""
    # An export has fixed its model and training settings, and is scored on this machine.
    groups = (requests.MODEL, requests.TRAINING, requests.DEVICE)
    unused = [name for name, field in request.fields().items() if field.metadata["group"] in groups]
    warn_unused(request, *unused)
    user = settings.user_overrides(request.copy_as(Evaluate, **dict.fromkeys(unused, None)))
    if not (request.model_dir or "data.data_dir" in user or "data.ds_name" in user):
        raise UserError(
            "Name the images to score: give --data_dir, or the run's --model_dir.",
            code="missing_flag",
        )
    return user


@contextlib.contextmanager
def _given_or_temporary_run(request: Evaluate, export_settings: Overrides) -> Iterator[Run]:
    """Yields the run of --model_dir, or else a temporary one with only the export's settings."""
    if request.model_dir:
        yield Run(request.model_dir)
        return
    with tempfile.TemporaryDirectory() as scratch:
        Run(scratch).write(
            RunRecord(overrides.apply(Config(), export_settings), "auto", last_step=0)
        )
        yield Run(scratch)


def _score_export(
    export: "Runtime",
    config: Config,
    data: "ExportData",
    class_order: list[int] | None,
    csv_path: str | None,
) -> Scores:
    """Runs the export on the evaluation split, and writes its predictions to `csv_path`, if any."""
    from tputrain.reports import answers, answers_csv
    from tputrain.serving import provenance, scoring

    accumulator = scoring.accumulator_for(export, config, data)
    csv_rows: list[answers.Answer] = []
    for batch in data.eval_batches("Evaluating"):
        features, _ = batch
        outputs = export.run(features["image"])
        if class_order is not None:
            outputs = provenance.reorder_classes(outputs, class_order)
        accumulator.add(outputs, batch)
        if csv_path:
            csv_rows += answers.answers_from_batch(batch, outputs, data.knows_seen)
    if csv_path:
        answers_csv.write_answers(csv_path, csv_rows, data.eval_source.class_names)

    description = export.description
    fitted_on = description["fitted_on"]
    export_names = description["class_names"]
    if class_order is not None:
        export_names = [export_names[index] for index in class_order]
    return dataclasses.replace(
        Scores.from_json(accumulator.result()),
        # An export of published weights records neither of these two.
        step=description["step"] or 0,
        weights=description["weights"] or "raw",
        split=data.eval_split.name,
        export_path=export.folder,
        export_format=export.file_format,
        fitted_on=FittedOn.from_json(fitted_on) if fitted_on else None,
        num_unknown=accumulator.num_unknown,
        flagged=accumulator.flag_scores(description["flag_classes"], export_names),
        # These two are left out of the JSON unless they are true.
        tta=True if description["tta"] else None,
        probe=True if description["probe"] else None,
        chose_model=True if provenance.was_chosen_on(export, data.eval_source) else None,
    )


def describe(scores: Scores) -> str:
    lines = [full_summary(scores.to_json(), always_lists_classes=True), *_remarks(scores)]
    return "\n".join(lines)


def _remarks(scores: Scores) -> list[str]:
    lines = []
    if scores.ece is not None:
        lines.append(f"Expected calibration error: {scores.ece:.2%}")
    if scores.num_unknown is not None:
        share = scores.num_unknown / scores.num_examples
        lines.append(
            f"Unknown: {scores.num_unknown:,} images ({share:.1%}). The scores include them."
        )
    if scores.flagged:
        lines.append(_describe_flagged(scores.flagged))
    if scores.export_path:
        lines.append(f"These are the scores of {scores.export_path} ({scores.export_format}).")
    if scores.fitted_on:
        images = f"{scores.fitted_on.num_examples:,} {scores.fitted_on.split} images"
        lines.append(
            f"Its temperature or thresholds were fitted on {images}. On those images, the scores "
            "that depend on them are too optimistic."
        )
    return lines


def _describe_flagged(flagged: FlagScores) -> str:
    caught = f"{flagged.num_caught:,} of the {flagged.num_positives:,} images"
    caught += f" of {', '.join(flagged.classes)}"
    if flagged.recall is not None:
        caught += f" (recall {flagged.recall:.1%})"
    false_alarms = f"{flagged.num_false_alarms:,} of the {flagged.num_negatives:,} others"
    if flagged.false_alarm_rate is not None:
        false_alarms += f" (false alarms {flagged.false_alarm_rate:.1%})"
    return f"Flagged: {caught}, and {false_alarms}."
