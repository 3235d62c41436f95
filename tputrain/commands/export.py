"""`tputrain export`."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from tpu_utils import devices
from tputrain.api.base import as_list
from tputrain.api.requests import Export
from tputrain.api.results import Exported, Fitted, Flagging, Quantization
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required, warn_unused
from tputrain.serving.formats.single_file import QUANTIZABLE
from training.run.folder import Run, run_at

if TYPE_CHECKING:
    from tputrain.serving.export import Destination

_SCORE_LABELS = {"acc_top1": "top-1", "global_ap": "global AP", "mean_ap": "mean AP"}


def run(request: Export) -> Exported:
    export_dir = required(request, "export_dir")
    _check_flags(request)
    engine = devices.stay_off_tpu(request.engine).engine
    user = dict(settings.user_overrides(request))
    needs_labels = bool(
        request.calibrate or request.thresholds or request.unknown_rate or request.flag_classes
    )
    if not (needs_labels or request.quantize):
        warn_unused(request, "data_dir", "split")
        user.pop("data.data_dir", None)
        user.pop("eval.split", None)
    _check_paths(request, user, needs_labels)

    from tputrain.serving import export
    from tputrain.serving.options import ExportOptions

    options = ExportOptions(
        quantize=request.quantize,
        max_loss=request.max_loss,
        calibrate=request.calibrate,
        thresholds=request.thresholds,
        unknown_rate=request.unknown_rate,
        flag_classes=tuple(as_list(request.flag_classes)),
        target_recall=request.target_recall,
        user_chose_split=bool(user.get("eval.split")),
    )
    destination = export.Destination(export_dir, request.export_format, engine, options)
    if request.model_dir:
        return _export_run(Run(request.model_dir), request.checkpoint, user, destination)
    run_and_checkpoint = run_at(user["train.ft_init_ckpt"])
    if run_and_checkpoint:
        # --init_from names a run. It is exported as one, since its weights lack its settings.
        model_run, checkpoint = run_and_checkpoint
        del user["train.ft_init_ckpt"]
        return _export_run(model_run, request.checkpoint or checkpoint, user, destination)
    return _export_weights(request, user, destination)


def _check_flags(request: Export) -> None:
    if bool(request.model_dir) == bool(request.init_from):
        raise UserError(
            "Give either --model_dir, to export a run, or --init_from, to export weights.",
            code="conflicting_flags" if request.model_dir else "missing_flag",
        )
    if request.quantize and request.export_format not in QUANTIZABLE:
        formats = " or ".join(f"--export_format={name}" for name in QUANTIZABLE)
        raise UserError(
            f"The {request.export_format} format cannot be quantised. Add {formats}.",
            code="conflicting_flags",
        )
    if not 0 <= request.max_loss <= 100:
        raise UserError(
            f"--max_loss={request.max_loss:g} must be from 0 to 100 points, such as 2.",
            code="bad_flag_value",
        )
    if not request.quantize:
        warn_unused(request, "max_loss")
    if request.unknown_rate is not None and not 0 < request.unknown_rate < 1:
        raise UserError(
            f"--unknown_rate={request.unknown_rate:g} must be between 0 and 1: it is the share of "
            "images of known classes that are rejected as unknown, such as 0.05.",
            code="bad_flag_value",
        )
    if not 0 < request.target_recall < 1:
        raise UserError(
            f"--target_recall={request.target_recall:g} must be between 0 and 1: it is the share "
            "of the flagged classes' images that is to be caught, such as 0.95.",
            code="bad_flag_value",
        )
    if "target_recall" in request.given() and not request.flag_classes:
        raise UserError(
            "--target_recall needs the classes to catch, such as --flag_classes=crack,break.",
            code="missing_flag",
        )


def _check_paths(request: Export, user: Overrides, needs_data: bool) -> None:
    """Checks the folders and files that the request names, before TensorFlow's slow import."""
    early_checks.check_destination(request.export_dir, request.export_format)
    if request.model_dir:
        early_checks.check_run(
            request.model_dir, _without_class_names(user), request.checkpoint, needs_data
        )
    else:
        early_checks.check_weights(user.get("train.ft_init_ckpt"))
        early_checks.check_data(Choices(user=user))


def _export_run(
    model_run: Run, checkpoint: str | int | None, user: Overrides, destination: "Destination"
) -> Exported:
    from tputrain.serving import export

    with _data_as_shards(user, model_run) as user:
        return export.from_run(model_run, user, checkpoint, destination)


def _export_weights(request: Export, user: Overrides, destination: "Destination") -> Exported:
    from tputrain.serving import export

    with _data_as_shards(user, None) as user:
        warn_unused(request, "checkpoint")
        try:
            return export.from_weights(user, destination)
        except export.UnknownNormalization as error:
            lines = [str(error), *_commands_with_normalization(request)]
            raise UserError("\n".join(lines), code=error.code) from error


def _commands_with_normalization(request: Export) -> list[str]:
    """Returns the user's command line twice, with each normalisation added to it."""
    commands = []
    for mode in ("torch", "tf"):
        hparam_strs = [*as_list(request.hparam_str), f"model.normalization={mode}"]
        words = request.copy_as(Export, hparam_str=hparam_strs).command_line()
        commands.append(shlex.join(["tputrain", *words]))
    return commands


def _without_class_names(user: Overrides) -> Overrides:
    """Returns the overrides for reading data. --class_names renames only the export's classes."""
    return {key: value for key, value in user.items() if key != "data.class_names"}


@contextlib.contextmanager
def _data_as_shards(user: Overrides, model_run: Run | None) -> Iterator[Overrides]:
    """Yields the overrides. If --data_dir is a folder of images, they name temporary shards."""
    from tputrain.commands.common import image_folders

    data_overrides = _without_class_names(user)
    if "data.data_dir" not in user:
        yield user
    elif model_run:
        with image_folders.for_scoring(data_overrides, model_run) as with_shards:
            yield {**user, **with_shards}
    else:
        with image_folders.for_inspection(Choices(user=data_overrides)) as choices:
            yield {**user, **choices.user}


def describe(exported: Exported) -> str:
    paragraphs = []
    fitted = exported.fitted
    if fitted and (fitted.temperature or fitted.thresholds or fitted.unknown_rate):
        paragraphs.append(_describe_fitted(fitted))
    if exported.flagging:
        paragraphs.append(_describe_flagging(exported.flagging))
    if exported.quantization:
        paragraphs.append(_describe_quantization(exported.quantization))
    last_line = f"Exported to {exported.export_path}"
    if exported.embedding_size:
        last_line += f" (embeddings of {exported.embedding_size} numbers)"
    if exported.tta:
        last_line += ", with test-time augmentation"
    paragraphs.append(last_line)
    return "\n\n".join(paragraphs)


def _describe_fitted(fitted: Fitted) -> str:
    images = f"{fitted.num_examples:,} {fitted.split} images"
    lines = [f"Fitted on {images}, with cross-validated figures:"]
    if fitted.temperature:
        lines.append(
            f"  temperature {fitted.temperature:.3g}: the expected calibration error goes from "
            f"{fitted.ece_before:.2%} to {fitted.ece_cross_validated:.2%}"
        )
    if fitted.thresholds and fitted.macro_f1_before is not None:
        lines.append(
            f"  thresholds of {min(fitted.thresholds):.2g} to {max(fitted.thresholds):.2g}: macro "
            f"F1 goes from {fitted.macro_f1_before:.2%} to {fitted.macro_f1_cross_validated:.2%}"
        )
    if fitted.unknown_rate:
        lines.append(
            f"  unknown beyond a distance of {fitted.max_distance:.3g}: "
            f"{fitted.unknown_rate_cross_validated:.1%} of these images are rejected"
        )
    return "\n".join(lines)


def _describe_flagging(flagging: Flagging) -> str:
    def with_interval(rate: float, interval: list[float]) -> str:
        return f"{rate:6.1%} ({interval[0]:.1%} to {interval[1]:.1%})"

    recall = with_interval(flagging.recall, flagging.recall_interval)
    false_alarms = with_interval(flagging.false_alarm_rate, flagging.false_alarm_interval)
    lines = [
        f"An image is flagged if the probability of {' + '.join(flagging.classes)} is at least "
        f"{flagging.threshold:.4g}. Expect, on new images:",
        f"  recall        {recall}, from {flagging.num_positives:,} images of those classes",
        f"  false alarms  {false_alarms}, from {flagging.num_negatives:,} other images",
        "These are cross-validated. The 95% intervals are for a test on as many new images.",
    ]
    if flagging.num_out_of_fold:
        lines.append(
            f"{flagging.num_out_of_fold:,} of the images are the probe's training images, each "
            "scored by a classifier that was fitted without it."
        )
    return "\n".join(lines)


def _describe_quantization(report: Quantization) -> str:
    """Returns a table with a column for float32 and one for the quantised model."""
    lines = [f"{'':<10}{'float32':>12}{report.type:>12}"]
    for key, label in _SCORE_LABELS.items():
        before = getattr(report.float32, key)
        after = getattr(report.quantized, key)
        if before is not None:
            change = 100 * (after - before)
            lines.append(f"{label:<10}{before:>12.2%}{after:>12.2%}  {change:+.2f} points")
    lines.append(
        _cost_row("size", "MB", report.float32.num_bytes / 1e6, report.quantized.num_bytes / 1e6)
    )
    lines.append(_cost_row("latency", "ms", report.float32.latency_ms, report.quantized.latency_ms))
    if report.num_examples:
        images = f"{report.num_examples:,} {report.split} images"
        if report.agreement is not None:
            lines.append(f"Both give the same class to {report.agreement:.1%} of {images}.")
        else:
            lines.append(
                f"Mean cosine similarity of their embeddings, on {images}: "
                f"{report.cosine_similarity:.4f}"
            )
    return "\n".join(lines)


def _cost_row(label: str, unit: str, before: float, after: float) -> str:
    return f"{label:<10}{before:>9.2f} {unit}{after:>9.2f} {unit}  x {after / before:.2f}"
