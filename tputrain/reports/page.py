"""The report on one run: its scores, curves, mistakes and config, rendered with page.html."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hparams import Config, overrides
from hparams.errors import UserError, warn
from hparams.overrides import Overrides
from input_pipeline.source import Source
from tpu_utils import checkpoints
from tputrain.data.spreadsheet import MAX_PROBABILITY_COLUMNS
from tputrain.reports import answers, confidence, figures, heat_maps, recall_curves, templates
from training import device_settings
from training.evaluation import diagnosis, flagging
from training.evaluation.metrics import Scores
from training.run import inference
from training.run.folder import Run
from training.state import restored_model

_MAX_CLASSES_IN_TABLE = 20  # With more, the confusion matrix is shown as an image.
_MAX_NAME_IN_HEADER = 14  # If a class's name is longer, the matrix's columns are numbered.
_MAX_CONFUSED_PAIRS = 15
# Each chart's title, its key in the metrics, and the format of its y axis.
_CHARTS = (
    ("Loss", "loss", "g"),
    ("Top-1", "acc_top1", ".0%"),
    ("Learning rate", "learning_rate", "g"),
)


def render(
    run: Run,
    user_overrides: Overrides,
    checkpoint: str | int | None,
    max_images: int | None,
    flag_classes: Sequence[str] = (),
) -> tuple[str, Scores | None]:
    """Evaluates the checkpoint. Returns the page's HTML, and the scores if the data was found."""
    saved = run.read()
    config = inference.for_inference(run, saved, user_overrides)
    flagged_ids = _flagged_class_ids(config, flag_classes)
    prefix = run.checkpoint(checkpoint)
    step = checkpoints.step_of(prefix)
    values = {
        "title": posixpath.basename(run.folder),
        "config": config,
        "recipe": saved.recipe,
        "step": step,
        "is_probe": config.is_probe(step),
        "colours": {"training": figures.colour(0), "evaluation": figures.colour(1)},
        "charts": _charts(read_curves(run, config)),
        "settings": _settings_by_section(saved.config),
    }
    try:
        source = inference.open_for_scoring(config, download=False)
    except UserError as error:
        if user_overrides or flag_classes:  # They are for the evaluation, so the user expects one.
            raise
        warn(f"The report has only the curves and the config. {error}", code=error.code)
        return templates.render("page.html", summary=None, data_error=str(error), **values), None

    summary = answers.summarize(run, config, source, prefix, max_images)
    diagnosis.warn(run, config, source, prefix, summary.scores)
    values |= _evaluation_sections(config, source, prefix, summary)
    values |= _recall_section(config, source.class_names, summary, flagged_ids)
    return templates.render("page.html", summary=summary, **values), summary.scores


def read_curves(run: Run, config: Config) -> Mapping[str, list[dict]]:
    """Returns the run's `training` and `evaluations` rows. A probe alone has no curves."""
    if config.train.probe == "only":
        return {"training": [], "evaluations": []}
    return run.read_metrics()


def _evaluation_sections(
    config: Config, source: Source, prefix: str, summary: answers.Summary
) -> dict[str, Any]:
    """Returns the template's values for the sections that need the evaluation data."""
    has_many_classes = source.num_classes > _MAX_CLASSES_IN_TABLE
    confusion_image = None
    if has_many_classes and not config.data.multiclass:
        confusion_image = figures.confusion_image(summary.confusion, source.num_classes)
    return {
        "split": source.eval,
        "class_names": source.class_names,
        "class_scores": sorted(summary.scores["per_class"], key=_recall_sort_key),
        "has_many_classes": has_many_classes,
        "has_long_names": max(map(len, source.class_names)) > _MAX_NAME_IN_HEADER,
        "confusion_image": confusion_image,
        "confused_pairs": _most_confused_pairs(summary.confusion),
        "confidence": confidence.Confidence(summary.answers),
        "heat_maps": _heat_map_images(config, prefix, summary.mistakes),
        "heat_map_method": heat_maps.method(config),
    }


def _flagged_class_ids(config: Config, flag_classes: Sequence[str]) -> list[int]:
    if not flag_classes:
        return []
    if config.model.num_classes > MAX_PROBABILITY_COLUMNS:
        raise UserError(
            f"The report draws recall against false alarms for at most {MAX_PROBABILITY_COLUMNS} "
            "classes. Leave out --flag_classes here. `export` takes it for any model.",
            code="too_many_classes",
        )
    return np.flatnonzero(flagging.class_mask(config, flag_classes)).tolist()


def _recall_section(
    config: Config, class_names: Sequence[str], summary: answers.Summary, flagged_ids: list[int]
) -> dict[str, Any]:
    """Returns the values for the curve of the flagged classes, or else those of the worst ones."""
    per_class = summary.scores["per_class"]
    class_ids = range(len(class_names))
    if flagged_ids:
        class_sets = [flagged_ids]
    elif len(class_names) == 2 and not config.data.multiclass:
        # Each class's curve is the other's mirror image.
        class_sets = [[min(class_ids, key=lambda index: per_class[index]["num_examples"])]]
    else:
        worst_first = sorted(class_ids, key=lambda index: _recall_sort_key(per_class[index]))
        class_sets = [[index] for index in worst_first]

    curves = {}
    if len(class_names) <= MAX_PROBABILITY_COLUMNS:
        for curve in recall_curves.curves(summary.answers, class_sets):
            curves[" + ".join(class_names[index] for index in curve.class_ids)] = curve
    if not curves:
        return {"recall_curves": curves}
    lines = {name: curve.points() for name, curve in curves.items()}
    return {
        "recall_curves": curves,
        "recall_chart": figures.chart("Recall", lines, ".0%", "false alarms", ".0%"),
        "recall_colours": {name: figures.colour(index) for index, name in enumerate(curves)},
        "table_recalls": recall_curves.TABLE_RECALLS,
    }


def _most_confused_pairs(confusion: Counter[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """Returns (true class, predicted class, images) for the most common mistakes."""
    pairs = []
    for (true_class, predicted), count in confusion.most_common():
        if true_class != predicted:
            pairs.append((true_class, predicted, count))
    return pairs[:_MAX_CONFUSED_PAIRS]


def _heat_map_images(
    config: Config, prefix: str, mistakes: Sequence[answers.Mistake]
) -> list[np.ndarray]:
    """Returns each mistake's image, overlaid with the heat map of the predicted class."""
    if not mistakes:
        return []
    images = [mistake.image for mistake in mistakes]
    classes = [mistake.answer.predicted or 0 for mistake in mistakes]
    model = restored_model(device_settings.portable(config), prefix)
    try:
        maps = heat_maps.compute(config, model, images, classes)
    except UserError as error:
        warn(f"The report has no heat maps. {error}", code=error.code)
        return []
    return [
        figures.overlay_heat_map(image, heat_map)
        for image, heat_map in zip(images, maps, strict=True)
    ]


def _recall_sort_key(class_scores: Mapping[str, Any]) -> float:
    """Sorts the lowest recall first, and the classes that have no images last."""
    recall = class_scores["recall"]
    return np.inf if recall is None else recall


def _charts(rows: Mapping[str, list[dict]]) -> list[figures.Chart]:
    charts = []
    for title, key, y_format in _CHARTS:
        lines = {
            "training": figures.series(rows["training"], "step", key),
            "evaluation": figures.series(rows["evaluations"], "step", key),
        }
        if any(len(points) > 1 for points in lines.values()):
            charts.append(figures.chart(title, lines, y_format))
    return charts


def _settings_by_section(config: Config) -> dict[str, dict[str, Any]]:
    """Returns the config keys that are set, except the class names, which the page lists above."""
    sections: dict[str, dict[str, Any]] = {}
    for key in overrides.KEYS:
        value = overrides.get(config, key)
        if value is not None and key != "data.class_names":
            section, _, name = key.partition(".")
            sections.setdefault(section, {})[name] = value
    return sections
