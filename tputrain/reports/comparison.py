"""Gathers several runs' scores, curves and settings, and fills comparison.html with them."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from hparams import overrides
from hparams.errors import UserError, warn
from hparams.overrides import Overrides
from tputrain.reports import figures, standings, templates
from training.run.folder import Run, Saved

_CURVES = (
    ("Evaluation top-1", "evaluations", "acc_top1", ".0%"),
    ("Evaluation loss", "evaluations", "loss", "g"),
    ("Learning rate", "training", "learning_rate", "g"),
    ("Training top-1", "training", "acc_top1", ".0%"),
    ("Training loss", "training", "loss", "g"),
)


def render(
    runs: Sequence[Run],
    user: Overrides,
    which: str | int | None,
    max_images: int | None,
    with_shards: Callable[[Overrides, Run], AbstractContextManager[Overrides]],
) -> tuple[str, dict[str, Any]]:
    """The page, and what it says of the scores. `with_shards` readies the data for one run."""

    errors: list[UserError] = []

    def standing(name: str, run: Run) -> standings.Standing:
        try:
            with with_shards(user, run) as own:
                return standings.score(name, run, own, which, max_images)
        except UserError as error:
            errors.append(error)
            return standings.Standing(name, run.folder, error=str(error))

    named = dict(zip(standings.names([run.folder for run in runs]), runs, strict=True))
    saved = [run.read() for run in runs]
    results = [standing(name, run) for name, run in named.items()]
    if (user or which is not None) and all(each.error for each in results):
        raise errors[0]
    warnings = []
    for code, message in standings.objections(results):
        warn(message, code=code)
        warnings.append(message)
    curves = {name: _by_epoch(run.read_metrics()) for name, run in named.items()}
    # The basis of a run's own evaluations. Before format 5, only the archive had it.
    bases = [
        curves[name]["evaluations"][-1].get("basis") or (run.archive.best() or {}).get("basis")
        for name, run in named.items()
        if curves[name]["evaluations"]
    ]
    html = templates.fill(
        "comparison.html",
        name=f"{len(runs)} runs compared",
        runs=results,
        warnings=warnings,
        user=user,
        colours={name: figures.colour(index) for index, name in enumerate(named)},
        charts=list(_charts(curves)),
        curves_compare=len(bases) < 2 or (all(bases) and len(set(bases)) == 1),
        settings=_differences(saved),
    )
    return html, {"runs": list(map(vars, results)), "warnings": warnings}


def _by_epoch(rows: Mapping[str, list[dict]]) -> dict[str, list[dict]]:
    """An evaluation records only its step. The training row that covers it has the epoch."""
    training = rows["training"]

    def with_epoch(row: dict) -> dict:
        index = bisect.bisect_left(training, row["step"], key=lambda each: each["step"])
        near = training[min(index, len(training) - 1)]
        return row | {"epoch": near["epoch"] * row["step"] / near["step"]}

    evaluations = map(with_epoch, rows["evaluations"] if training else ())
    return {"training": training, "evaluations": list(evaluations)}


def _charts(curves: Mapping[str, Mapping[str, list[dict]]]) -> Iterator[figures.Chart]:
    for title, kind, key, y_format in _CURVES:
        series = {
            name: [(row["epoch"], row[key]) for row in rows[kind] if row.get(key) is not None]
            for name, rows in curves.items()
        }
        if any(series.values()):
            yield figures.chart(title, series, y_format, x_name="epoch")


def _differences(runs: Sequence[Saved]) -> dict[str, list[Any]]:
    settings = {
        "recipe": [run.recipe for run in runs],
        **{key: [overrides.get(run.config, key) for run in runs] for key in overrides.KEYS},
    }
    return {key: values for key, values in settings.items() if len(set(values)) > 1}
