"""Gathers a run's records and its answers, and fills page.html with them."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hparams import Config, overrides
from hparams.errors import UserError, warn
from hparams.overrides import Overrides
from tpu_utils import checkpoints
from tputrain.reports import answers, confidence, figures, grad_cam, templates
from training import device_settings
from training.evaluation import diagnosis
from training.evaluation.metrics import Scores
from training.run import inference
from training.run.folder import Run
from training.state import restored_model

_MOST_CLASSES_IN_TABLE = 20
_MOST_PAIRS = 15


def render(
    run: Run, user: Overrides, which: str | int | None, max_images: int | None
) -> tuple[str, Scores | None]:
    """The page, and the scores on it."""
    saved = run.read()
    config = inference.for_inference(run, saved, user)
    prefix, rows = run.checkpoint(which), run.read_metrics()
    results = _results(run, config, prefix, max_images, must_score=bool(user))
    html = templates.fill(
        "page.html",
        name=posixpath.basename(run.folder),
        config=config,
        recipe=saved.recipe,
        step=checkpoints.step_of(prefix),
        colours={"training": figures.colour(0), "evaluation": figures.colour(1)},
        charts=list(_charts(rows["training"], rows["evaluations"])),
        settings=_settings(saved.config),
        **results,
    )
    return html, results["found"] and results["found"].scores


def _results(
    run: Run, config: Config, prefix: str, max_images: int | None, must_score: bool
) -> dict[str, Any]:
    try:
        source = inference.open_for_scoring(config, download=False)
    except UserError as error:
        if must_score:
            raise
        warn(f"The report has only the curves and the config. {error}", code=error.code)
        return {"found": None, "obstacle": str(error)}
    found = answers.collect(run, config, source, prefix, max_images)
    diagnosis.warn(run, config, source, prefix, found.scores)
    is_small = source.num_classes <= _MOST_CLASSES_IN_TABLE
    errors = [(*pair, n) for pair, n in found.confusion.most_common() if pair[0] != pair[1]]
    return {
        "found": found,
        "looks": _looks(config, prefix, found.mistakes),
        "confidence": confidence.Confidence(found.answers),
        "split": source.eval,
        "names": source.class_names,
        "classes": sorted(found.scores["per_class"], key=_worst_first),
        "heat_map": None if is_small else figures.heat_map(found.confusion, source.num_classes),
        "pairs": errors[:_MOST_PAIRS],
    }


def _looks(
    config: Config, prefix: str, mistakes: Sequence[tuple[answers.Answer, np.ndarray]]
) -> list[np.ndarray]:
    """Each mistake's image, lit where it speaks for the model's answer."""
    if not mistakes:
        return []
    images, guesses = [image for _, image in mistakes], [a.guess or 0 for a, _ in mistakes]
    model = restored_model(device_settings.portable(config), prefix)
    try:
        heat = grad_cam.heat_maps(config, model, images, guesses)
    except UserError as error:
        warn(f"The report does not show where the model looked. {error}", code=error.code)
        return []
    return list(map(figures.with_heat, images, heat))


def _worst_first(row: Mapping[str, Any]) -> tuple[bool, float]:
    return row["recall"] is None, row["recall"] or 0


def _charts(training: Sequence[Mapping], evaluations: Sequence[Mapping]) -> Iterator[figures.Chart]:
    kinds = [("Loss", "loss", "g"), ("Top-1", "acc_top1", ".0%")]
    for title, key, y_format in [*kinds, ("Learning rate", "learning_rate", "g")]:
        series = {
            name: [(row["step"], row[key]) for row in rows if row.get(key) is not None]
            for name, rows in (("training", training), ("evaluation", evaluations))
        }
        if any(series.values()):
            yield figures.chart(title, series, y_format)


def _settings(config: Config) -> dict[str, dict[str, Any]]:
    """The keys that are set, by section."""
    sections: dict[str, dict[str, Any]] = {}
    for name in overrides.KEYS:
        section, _, key = name.partition(".")
        if (value := overrides.get(config, name)) is not None and name != "data.class_names":
            sections.setdefault(section, {})[key] = value
    return sections
