"""Scores several runs afresh, and finds what keeps those scores from comparing."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence

from hparams.overrides import Overrides
from input_pipeline.sources import digests
from tpu_utils import checkpoints
from tputrain.reports import answers, intervals
from training.evaluation import diagnosis, metrics
from training.evaluation.metrics import Scores
from training.run import archive, inference
from training.run.folder import Run

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Standing:
    """A run's scores, or the `error` that kept it from being scored."""

    name: str
    model_dir: str
    scores: Scores | None = None
    intervals: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    intervals_without_seen: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    error: str | None = None
    is_partial: bool = False
    fingerprint: tuple = ()
    basis: str = ""


def names(folders: Sequence[str]) -> list[str]:
    """Each folder's name, with as many of its parents as tell it from the others."""

    def tail(folder: str, depth: int) -> str:
        return "/".join(folder.split("/")[-depth:])

    def shortest(folder: str) -> str:
        others = set(folders) - {folder}
        depths = itertools.count(1)
        depth = next(d for d in depths if all(tail(o, d) != tail(folder, d) for o in others))
        return tail(folder, depth)

    return [shortest(folder) for folder in folders]


def score(
    name: str, run: Run, user: Overrides, which: str | int | None, limit: int | None
) -> Standing:
    config = inference.for_inference(run, run.read(), user)
    prefix = run.checkpoint(which)
    source = inference.open_for_scoring(config, download=False)
    assert source.eval is not None
    _log.info("Scoring %s.", name)
    scores = {
        "step": checkpoints.step_of(prefix),
        "split": source.eval.name,
        **metrics.scored_how(config),
        **answers.collect(run, config, source, prefix, limit).scores,
    }
    diagnosis.warn(run, config, source, prefix, scores)
    is_partial = scores["num_examples"] < source.eval.num_examples
    return Standing(
        name,
        run.folder,
        scores,
        {} if is_partial else intervals.of_scores(scores),
        {} if is_partial else intervals.of_scores(scores["without_seen"]),
        is_partial=is_partial,
        fingerprint=tuple(digests.fingerprint(source, source.eval)),
        basis=archive.basis(config, source),
    )


def objections(standings: Sequence[Standing]) -> Iterator[tuple[str, str]]:
    """Each reason why the runs cannot be ranked by their scores."""
    scored = [each for each in standings if each.scores]
    for each in standings:
        if each.error:
            yield "run_not_scored", f"{each.name} was not scored. {each.error}"
    if groups := _unequal((each.name, each.fingerprint) for each in scored):
        yield (
            "different_eval_data",
            (
                f"These scores do not compare: the runs were scored on different images, labels or "
                f"shards ({groups}). Give --data_dir and --split to score them all on the same."
            ),
        )
    for fingerprint in dict.fromkeys(each.fingerprint for each in scored):
        if groups := _unequal((e.name, e.basis) for e in scored if e.fingerprint == fingerprint):
            yield (
                "different_eval_setup",
                (
                    f"The same images were scored in different ways ({groups}): the image size, "
                    "preprocessing, EMA, kind of loss or best metric differs. A gap between the "
                    "scores may come from that, and not from training."
                ),
            )
    for each in scored:
        if each.scores and (count := each.scores["num_seen"]):
            yield (
                "scored_on_training_images",
                (
                    f"{each.name} was trained on {count:,} of the images that it was scored on, so "
                    "its scores flatter it."
                ),
            )


def _unequal(keyed: Iterable[tuple[str, Hashable]]) -> str:
    """The names, grouped by their keys, unless the keys are all the same."""
    groups: dict[Hashable, list[str]] = {}
    for name, key in keyed:
        groups.setdefault(key, []).append(name)
    return " versus ".join(map(", ".join, groups.values())) if len(groups) > 1 else ""
