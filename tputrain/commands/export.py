"""`tputrain export`."""

import contextlib
import shlex
from collections.abc import Iterator

from hparams import overrides
from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from tpu_utils import devices
from tputrain.api.requests import Export
from tputrain.api.results import Exported, Fitted, Quantization
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required, warn_unused
from tputrain.serving.formats.single_file import QUANTIZABLE
from training.run.folder import Run

_REFINEMENTS = ("quantize", "calibrate", "thresholds", "unknown_rate")

_SCORES = {"top-1": "acc_top1", "global AP": "global_ap", "mean AP": "mean_ap"}


def run(request: Export) -> Exported:
    export_dir = required(request, "export_dir")
    _check(request)
    engine = devices.stay_off_tpu(request.engine).engine
    user = settings.user_overrides(request)
    wanted = {name: value for name, value in request.given().items() if name in _REFINEMENTS}
    if not wanted:
        warn_unused(request, "data_dir", "split")
        user = {key: x for key, x in user.items() if key not in ("data.data_dir", "eval.split")}
    _check_early(request, user, needs_data=bool(wanted.keys() - {"quantize"}))

    from tputrain.serving import export
    from training import initial

    wanted |= {"max_loss": request.max_loss, "names_split": bool(user.get("eval.split"))}
    destination = export.Destination(export_dir, request.export_format, engine, **wanted)
    folder, which = Run(request.model_dir) if request.model_dir else None, request.checkpoint
    ours = initial.run_at(user["train.ft_init_ckpt"]) if request.init_from else None
    if ours:  # A run knows more than its weights do, such as its loss.
        del user["train.ft_init_ckpt"]
        folder, which = ours[0], which or ours[1]
    with _with_shards(user, folder) as changes:
        if folder:
            found = export.from_run(folder, changes, which, destination)
        else:
            warn_unused(request, "checkpoint")
            try:
                found = export.from_weights(changes, destination)
            except export.UnknownNormalization as refusal:
                commands = _commands_with_normalization(request)
                raise UserError(
                    "\n".join([str(refusal), *commands]), code=refusal.code
                ) from refusal
    return Exported.from_json(found)


def _commands_with_normalization(request: Export) -> list[str]:
    """The user's own command for each reading. There is none where a file holds the overrides."""
    given = str(request.hparam_str or "")
    if overrides.is_yaml_file(given):
        return []
    commands = []
    for mode in ("torch", "tf"):
        pairs = ",".join(filter(None, [given, f"model.normalization={mode}"]))
        words = request.copy_as(Export, hparam_str=pairs).command_line()
        commands.append(shlex.join(["tputrain", *words]))
    return commands


def _check(request: Export) -> None:
    if bool(request.model_dir) == bool(request.init_from):
        raise UserError(
            "Give either --model_dir, to export a run, or --init_from, for weights.",
            code="conflicting_flags",
        )
    if request.quantize and request.export_format not in QUANTIZABLE:
        formats = " or ".join(f"--export_format={name}" for name in QUANTIZABLE)
        raise UserError(
            f"The {request.export_format} format is not quantised. Add {formats}.",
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
            "familiar images that are turned away, such as 0.05.",
            code="bad_flag_value",
        )


def _check_early(request: Export, user: Overrides, needs_data: bool) -> None:
    early_checks.check_destination(request.export_dir, request.export_format)
    if request.model_dir:
        early_checks.check_run(
            request.model_dir, _without_names(user), request.checkpoint, needs_data
        )
    else:
        early_checks.check_weights(user.get("train.ft_init_ckpt"))
        early_checks.check_data(Choices(user=user))


def _without_names(user: Overrides) -> Overrides:
    """--class_names is for the export, not for the data."""
    return {key: value for key, value in user.items() if key != "data.class_names"}


@contextlib.contextmanager
def _with_shards(user: Overrides, folder: Run | None) -> Iterator[Overrides]:
    """--data_dir may be a folder of images."""
    from tputrain.commands.common import image_folders

    of_data = _without_names(user)
    if "data.data_dir" not in user:
        yield user
    elif folder:
        with image_folders.for_scoring(of_data, folder) as found:
            yield {**user, **found}
    else:
        with image_folders.for_a_look(Choices(user=of_data)) as choices:
            yield {**user, **choices.user}


def describe(exported: Exported) -> str:
    what = f" (embeddings of {exported.embedding_size} numbers)" * bool(exported.embedding_size)
    what += ", with test-time augmentation" * bool(exported.tta)
    lines = [*_fitted(exported.fitted), ""] if exported.fitted else []
    lines += [*_quantized(exported.quantization), ""] if exported.quantization else []
    return "\n".join([*lines, f"Exported to {exported.export_path}{what}"])


def _fitted(fitted: Fitted) -> Iterator[str]:
    yield f"Fitted on {fitted.num_examples:,} {fitted.split} images, with cross-validated figures:"
    if fitted.temperature:
        yield (
            f"  temperature {fitted.temperature:.3g}: the expected calibration error goes from "
            f"{fitted.ece_before:.2%} to {fitted.ece_cross_validated:.2%}"
        )
    if fitted.thresholds and fitted.macro_f1_before is not None:
        yield (
            f"  thresholds of {min(fitted.thresholds):.2g} to {max(fitted.thresholds):.2g}: macro "
            f"F1 goes from {fitted.macro_f1_before:.2%} to {fitted.macro_f1_cross_validated:.2%}"
        )
    if fitted.unknown_rate:
        yield (
            f"  unknown beyond a distance of {fitted.max_distance:.3g}: "
            f"{fitted.unknown_rate_cross_validated:.1%} of them are turned away"
        )


def _quantized(found: Quantization) -> Iterator[str]:
    before, after = found.float32, found.quantized
    yield f"{'':<10}{'float32':>12}{found.type:>12}"
    for title, key in _SCORES.items():
        if (old := getattr(before, key)) is not None:
            new = getattr(after, key)
            yield f"{title:<10}{old:>12.2%}{new:>12.2%}  {100 * (new - old):+.2f} points"
    for title, unit, old, new in (
        ("size", "MB", before.num_bytes / 1e6, after.num_bytes / 1e6),
        ("latency", "ms", before.latency_ms, after.latency_ms),
    ):
        yield f"{title:<10}{old:>9.2f} {unit}{new:>9.2f} {unit}  x {new / old:.2f}"
    if found.num_examples:
        images = f"{found.num_examples:,} {found.split} images"
        if found.agreement is not None:
            yield f"Both give the same class to {found.agreement:.1%} of {images}."
        else:
            yield f"The mean cosine of their embeddings of {images}: {found.cosine_similarity:.4f}"
