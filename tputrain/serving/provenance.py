"""Whether an export was made from a run, and how to score it on the data of one that it was not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hparams import errors, overrides
from hparams.errors import UserError, abbreviate
from input_pipeline.source import Source
from input_pipeline.sources import digests
from tputrain.serving import scoring, self_check, views
from tputrain.serving.answers import Outputs
from tputrain.serving.runtimes import Runtime
from training import losses
from training.evaluation import examples, leakage
from training.run.folder import Run

# Of a logit, over the largest. Rounding to 8 bits moves them as far as other weights may.
_TOLERANCES = {None: 1e-3, "float16": 1e-2}


def is_export_of(export: Runtime, run: Run) -> bool:
    """Refuses a run that is known not to be the export's. False means that it is not known."""
    description, saved = export.description, run.read()
    if description.get("run_id") is None:
        if _has_its_weights(export, run):
            return True
        errors.warn(
            f"{export.folder} names no run, and its weights are not found in {run.folder}. Their "
            "classes are matched by name, and which images it was trained on is not known.",
            code="export_origin_unknown",
        )
        return False
    # A copy of a run has its id, and may have gone on with other data.
    has_its_data = description["data_set_id"] == saved.data_set_id_at(description["step"])
    if description["run_id"] == saved.run_id and has_its_data:
        return True
    raise UserError(
        f"{export.folder} was not exported from the run that {run.folder} holds now. Give the "
        "--model_dir that was exported, or --data_dir in its place.",
        code="export_of_other_run",
    )


def class_order(export_names: Sequence[str], run: Run) -> list[int] | None:
    """The export's index of each of the run's classes, by name. None if the order is the same."""
    names = run.read().config.data.class_names or ()
    if tuple(export_names) == names:
        return None
    if sorted(export_names) != sorted(set(names)):
        raise UserError(
            f"The export's classes ({abbreviate(list(export_names))}) are not those of "
            f"{run.folder} ({abbreviate(list(names))}). Give the --model_dir that was exported, or "
            "--data_dir in its place.",
            code="other_classes",
        )
    indexes = {name: index for index, name in enumerate(export_names)}
    return [indexes[name] for name in names]


def in_order(found: Outputs, order: list[int] | None) -> Outputs:
    """An export's outputs, with its classes in the `class_order` of a run."""
    if order is None:
        return found
    by_class = {
        name: found[name][:, order] for name in ("probabilities", "labels") if name in found
    }
    return found | by_class | {"classes": np.argsort(order)[found["classes"]]}


def selection(export: Runtime, source: Source) -> dict[str, bool]:
    """What an export's scores say if the evaluation split of `source` chose its checkpoint."""
    chosen_on = export.description.get("chosen_on")
    if chosen_on is None:
        return {}
    assert source.eval is not None
    images_id = leakage.images_id(source, digests.of_split(source, source.eval))
    return {"chose_model": True} if images_id == chosen_on else {}


def _has_its_weights(export: Runtime, run: Run) -> bool:
    """Whether the run's checkpoint of the export's step gives the export's answers. That holds
    in every format, whatever the converter has made of the weights."""
    description, config = export.description, run.read().config
    tolerance = _TOLERANCES.get(description.get("quantize"))
    is_alike = len(description["class_names"]) == config.model.num_classes
    if not (tolerance and is_alike and "step" in description):
        return False
    settings = views.settings(description) | {"eval.tta": bool(description.get("tta"))}
    if description.get("weights") == "raw":
        settings["train.ema_decay"] = 0
    config = overrides.apply(config, settings)
    try:
        classify = examples.classifier(config, run.checkpoint(description["step"]))
    except UserError:  # The run no longer has that step, or its model does not take this size.
        return False
    view = views.View(description)
    images = np.stack([view(file) for file in self_check.sample_files(config.eval.isize)])
    logits = classify(images) / description.get("temperature", 1.0)
    expected = scoring.logits_of(config, losses.probabilities(config, logits).numpy())
    found = scoring.logits_of(config, export.run(images)["probabilities"])
    return bool(np.abs(found - expected).max() <= tolerance * max(1, np.abs(expected).max()))
