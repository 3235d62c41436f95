"""The report on three or more runs: scores, curves and settings, rendered with comparison.html."""

from __future__ import annotations

import bisect
import dataclasses
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from hparams.errors import UserError, warn
from hparams.overrides import Overrides
from input_pipeline.sources import digests
from tpu_utils import checkpoints
from tputrain.api.results import ComparedRun, Notice, Scores
from tputrain.reports import answers, differing_settings, figures, page, templates
from training.evaluation import diagnosis, metrics
from training.run import archive, inference
from training.run.folder import Run

_log = logging.getLogger(__name__)
# Each chart's title, the rows of metrics that it plots, their key, and the format of its y axis.
_CHARTS = (
    ("Evaluation top-1", "evaluations", "acc_top1", ".0%"),
    ("Evaluation loss", "evaluations", "loss", "g"),
    ("Learning rate", "training", "learning_rate", "g"),
    ("Training top-1", "training", "acc_top1", ".0%"),
    ("Training loss", "training", "loss", "g"),
)


@dataclasses.dataclass(frozen=True)
class _Evaluation:
    """One run's scores, or the `error` that kept it from being scored."""

    name: str
    model_dir: str
    error: UserError | None = None
    scores: metrics.Scores = dataclasses.field(default_factory=dict)
    intervals: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    intervals_without_seen: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    is_partial: bool = False  # --max_images left out some of the split.
    data_fingerprint: tuple = ()  # Identifies the images and the labels.
    basis: str = ""  # Identifies the data and the evaluation settings together.

    def to_result(self) -> ComparedRun:
        return ComparedRun(
            name=self.name,
            model_dir=self.model_dir,
            scores=Scores.from_json(self.scores) if self.scores else None,
            intervals=self.intervals,
            intervals_without_seen=self.intervals_without_seen,
            error=str(self.error) if self.error else None,
        )


def render(
    runs: Sequence[Run],
    user_overrides: Overrides,
    checkpoint: str | int | None,
    max_images: int | None,
    prepare_data: Callable[[Overrides, Run], AbstractContextManager[Overrides]],
) -> tuple[str, list[ComparedRun]]:
    """Evaluates every run. Returns the page's HTML, and each run's result.

    `prepare_data` converts a folder of images for one run, and yields the overrides that use it.
    """
    names = short_names([run.folder for run in runs])
    evaluations = []
    for name, run in zip(names, runs, strict=True):
        try:
            with prepare_data(user_overrides, run) as run_overrides:
                evaluations.append(_evaluate(name, run, run_overrides, checkpoint, max_images))
        except UserError as error:
            evaluations.append(_Evaluation(name, run.folder, error=error))

    # Flags that work for none of the runs are a mistake in the command.
    errors = [evaluation.error for evaluation in evaluations if evaluation.error]
    if len(errors) == len(runs) and (user_overrides or checkpoint is not None):
        raise errors[0]
    warnings = _comparability_warnings(evaluations)
    for warning in warnings:
        warn(warning.message, code=warning.code)

    html = templates.render(
        "comparison.html",
        title=f"{len(runs)} runs compared",
        runs=evaluations,
        warnings=warnings,
        user_overrides=user_overrides,
        **training_sections(dict(zip(names, runs, strict=True))),
    )
    return html, [evaluation.to_result() for evaluation in evaluations]


def training_sections(runs: Mapping[str, Run]) -> dict[str, Any]:
    """Returns the values of training.html, which has the curves and the settings of named runs."""
    curves = {}
    for name, run in runs.items():
        curves[name] = _with_epochs(page.read_curves(run, run.read().config))
    return {
        "colours": {name: figures.colour(index) for index, name in enumerate(runs)},
        "charts": _charts(curves),
        "curves_are_comparable": _curves_are_comparable(curves.values()),
        "settings": differing_settings.table(list(runs.values())),
    }


def short_names(folders: Sequence[str]) -> list[str]:
    """Returns each folder's name, with as many parent folders as it takes to make it unique."""

    def last_components(folder: str, count: int) -> str:
        return "/".join(folder.split("/")[-count:])

    names = []
    for folder in folders:
        others = set(folders) - {folder}
        # The folder of an export's version is only a number.
        count = 2 if last_components(folder, 1).isdecimal() else 1
        while last_components(folder, count) in {last_components(other, count) for other in others}:
            count += 1
        names.append(last_components(folder, count))
    return names


def _evaluate(
    name: str,
    run: Run,
    user_overrides: Overrides,
    checkpoint: str | int | None,
    max_images: int | None,
) -> _Evaluation:
    config = inference.for_inference(run, run.read(), user_overrides)
    prefix = run.checkpoint(checkpoint)
    step = checkpoints.step_of(prefix)
    source = inference.open_for_scoring(config, download=False)
    assert source.eval is not None
    _log.info("Scoring %s.", name)
    scores = {
        "step": step,
        "split": source.eval.name,
        **metrics.evaluation_settings(config),
        **answers.summarize(run, config, source, prefix, max_images).scores,
    }
    if config.is_probe(step):
        scores["probe"] = True
    diagnosis.warn(run, config, source, prefix, scores)
    # The first images of a split may be a biased sample, so they get no confidence interval.
    is_partial = scores["num_examples"] < source.eval.num_examples
    without_seen = scores["without_seen"]
    return _Evaluation(
        name,
        run.folder,
        scores=scores,
        intervals={} if is_partial else scores["intervals"],
        intervals_without_seen=without_seen["intervals"] if without_seen and not is_partial else {},
        is_partial=is_partial,
        data_fingerprint=tuple(digests.fingerprint(source, source.eval)),
        basis=archive.basis(config, source),
    )


def _comparability_warnings(evaluations: Sequence[_Evaluation]) -> list[Notice]:
    """Returns each reason why the runs cannot be ranked by their scores."""
    warnings = []
    for evaluation in evaluations:
        if evaluation.error:
            message = f"{evaluation.name} was not scored. {evaluation.error}"
            warnings.append(Notice(code="run_not_scored", message=message))

    scored = [evaluation for evaluation in evaluations if evaluation.scores]
    groups_by_data = _group_by(scored, lambda evaluation: evaluation.data_fingerprint)
    if len(groups_by_data) > 1:
        message = (
            "These scores are not comparable: the runs were scored on different images, labels or "
            f"shards ({_describe_groups(groups_by_data)}). Score them all on one --split of one "
            "converted --data_dir, or compare two at a time."
        )
        warnings.append(Notice(code="different_eval_data", message=message))

    for same_data in groups_by_data:
        groups_by_setup = _group_by(same_data, lambda evaluation: evaluation.basis)
        if len(groups_by_setup) > 1:
            message = (
                "The same images were scored with different settings "
                f"({_describe_groups(groups_by_setup)}): the image size, preprocessing, EMA, type "
                "of loss or best metric differs. A gap between the scores may come from that, and "
                "not from training."
            )
            warnings.append(Notice(code="different_eval_setup", message=message))

    for evaluation in scored:
        num_seen = evaluation.scores["num_seen"]
        if num_seen:
            message = (
                f"{evaluation.name} was trained on {num_seen:,} of the images that it was scored "
                "on, so its scores are too optimistic."
            )
            warnings.append(Notice(code="evaluated_on_training_images", message=message))
    return warnings


def _group_by(
    evaluations: Sequence[_Evaluation], key: Callable[[_Evaluation], Hashable]
) -> list[list[_Evaluation]]:
    groups: dict[Hashable, list[_Evaluation]] = {}
    for evaluation in evaluations:
        groups.setdefault(key(evaluation), []).append(evaluation)
    return list(groups.values())


def _describe_groups(groups: Sequence[Sequence[_Evaluation]]) -> str:
    """Returns the runs' names, as in "a, b versus c"."""
    descriptions = []
    for group in groups:
        descriptions.append(", ".join(evaluation.name for evaluation in group))
    return " versus ".join(descriptions)


def _with_epochs(rows: Mapping[str, list[dict]]) -> dict[str, list[dict]]:
    """Adds `epoch` to each evaluation row, which records only its step.

    The epoch is worked out from the next training row, which records both.
    """
    training = rows["training"]
    if not training:
        return {"training": [], "evaluations": []}
    evaluations = []
    for row in rows["evaluations"]:
        index = bisect.bisect_left(training, row["step"], key=lambda other: other["step"])
        training_row = training[min(index, len(training) - 1)]
        epoch = training_row["epoch"] * row["step"] / training_row["step"]
        evaluations.append(row | {"epoch": epoch})
    return {"training": training, "evaluations": evaluations}


def _curves_are_comparable(curves: Iterable[Mapping[str, list[dict]]]) -> bool:
    """Whether the evaluations during training are known to share their data and settings."""
    bases = [rows["evaluations"][-1]["basis"] for rows in curves if rows["evaluations"]]
    if len(bases) < 2:
        return True
    return all(bases) and len(set(bases)) == 1


def _charts(curves: Mapping[str, Mapping[str, list[dict]]]) -> list[figures.Chart]:
    charts = []
    for title, kind, key, y_format in _CHARTS:
        lines = {name: figures.series(rows[kind], "epoch", key) for name, rows in curves.items()}
        if any(len(points) > 1 for points in lines.values()):
            charts.append(figures.chart(title, lines, y_format, x_name="epoch"))
    return charts
