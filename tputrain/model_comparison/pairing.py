"""Scores two models on the same held-out images, and builds the result and its page."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from hparams.errors import UserError
from input_pipeline.source import Source
from tputrain.api.results import ClassChange, ComparedRun, LeftOut, Page, Scores
from tputrain.model_comparison import eval_data, outcomes, verdict
from tputrain.model_comparison.contenders import Contender
from tputrain.model_comparison.held_out import HeldOut
from tputrain.model_comparison.outcomes import Outcomes, Task
from tputrain.reports import comparison, templates
from training.evaluation import intervals, metrics

_MAX_PICTURES = 12  # Of the fixed images, and again of the broken ones.


class Picture(NamedTuple):
    image: np.ndarray  # As the new model received it.
    file: str
    labels: list[str]
    old_answers: list[str]
    new_answers: list[str]


def compare(
    old: Contender,
    new: Contender,
    prepare_data: eval_data.PrepareData,
    max_images: int | None,
    margin: float | None,
    path: str,
) -> Page:
    """Returns the result, with the HTML that is to be written to `path`."""
    with eval_data.opened(old, new, prepare_data) as (old_source, source):
        pairing = _Pairing(old, new, old_source, source, max_images)
        page = pairing.result(margin, path)
        broken, fixed = pairing.pictures()
    runs = {model.name: model.run for model in (old, new) if model.run}
    html = templates.render(
        "pair.html",
        title=f"{new.name} against {old.name}",
        page=page,
        metric=verdict.METRIC_NAMES[pairing.metric],
        means=pairing.means,
        gate=verdict.gate(page),
        remarks=verdict.remarks(page),
        points=verdict.format_points,
        broken=broken,
        fixed=fixed,
        **comparison.training_sections(runs),
    )
    return dataclasses.replace(page, html=html)


class _Pairing:
    """Both models' outcomes on the held-out images."""

    def __init__(
        self,
        old: Contender,
        new: Contender,
        old_source: Source,
        source: Source,
        max_images: int | None,
    ) -> None:
        assert source.eval is not None
        self._old_model = old
        self._new_model = new
        self._source = source
        self._split_name = source.eval.name
        self._in_old = eval_data.class_ids(source.class_names, old.class_names) >= 0
        self._in_new = eval_data.class_ids(source.class_names, new.class_names) >= 0
        self._held_out = HeldOut(source, [old, new])
        self._num_read = min(max_images or source.eval.num_examples, source.eval.num_examples)
        # The first images of a split may be a biased sample, so they get no interval.
        self._has_intervals = self._num_read == source.eval.num_examples

        is_held_out = self._held_out.is_held_out[: self._num_read]
        if not is_held_out.any():
            raise self._nothing_to_compare()
        has_several_labels = source.format.max_labels > 1
        is_multi_label = has_several_labels or any(x.config.data.multiclass for x in (old, new))
        task = Task(is_held_out, self._in_old & self._in_new, is_multi_label)
        self.metric = "sample_f1" if is_multi_label else "acc_top1"
        self._old = outcomes.collect(old, old_source, task)
        self._is_compared = self._old.is_compared
        if not self._is_compared.any():
            raise self._nothing_to_compare()
        self._new = outcomes.collect(new, source, task)
        self._positions = np.flatnonzero(is_held_out)  # Of each row of the outcomes, in the split.
        self._gains = np.where(self._is_compared, self._new.values - self._old.values, 0.0)

    @property
    def means(self) -> list[float]:
        """The old model's score, and the new one's."""
        return [self._mean(self._old), self._mean(self._new)]

    def result(self, margin: float | None, path: str) -> Page:
        old, new = self._old_model, self._new_model
        gains = self._gains[self._is_compared]
        interval = self._interval(gains, self._is_compared)
        not_worse = None
        if margin is not None:
            not_worse = interval is not None and interval[0] >= -margin
        page = Page(
            path=path,
            html="",
            num_seen=None,
            without_seen=None,
            runs=[self._compared_run(old, self._old), self._compared_run(new, self._new)],
            metric=self.metric,
            num_examples=len(gains),
            num_groups=len(np.unique(self._new.groups[self._is_compared])),
            difference=float(gains.mean()),
            interval=interval,
            margin=margin,
            not_worse=not_worse,
            num_fixed=int((gains > 0).sum()),
            num_broken=int((gains < 0).sum()),
            classes=self._class_changes(),
            added_classes=eval_data.classes_only_in(new, old),
            removed_classes=eval_data.classes_only_in(old, new),
            left_out=LeftOut(
                trained_on=int(self._held_out.is_trained_on[: self._num_read].sum()),
                in_trained_group=int(self._held_out.is_in_trained_group[: self._num_read].sum()),
                of_other_class=int((~self._is_compared).sum()),
            ),
            num_relabelled=self._count_compared(self._held_out.relabelled()),
        )
        return dataclasses.replace(page, verdict=verdict.in_words(page))

    def pictures(self) -> tuple[list[Picture], list[Picture]]:
        """Returns some broken images and some fixed ones: those with the surest wrong answers."""
        broken = _most_confident(self._gains < 0, self._new)
        fixed = _most_confident(self._gains > 0, self._old)
        rows = sorted([*broken, *fixed])
        if not rows:
            return [], []
        is_wanted = np.isin(np.arange(self._num_read), self._positions[rows])
        batches = outcomes.batches(self._new_model, self._source, is_wanted)
        images = np.concatenate([features["image"] for features, _ in batches])
        by_row = {}
        for row, image in zip(rows, images, strict=True):
            labels = [self._source.class_names[x] for x in np.flatnonzero(self._new.targets[row])]
            answers = self._old.answers[row], self._new.answers[row]
            by_row[row] = Picture(image, self._new.files[row], labels, *answers)
        return [by_row[row] for row in broken], [by_row[row] for row in fixed]

    def _mean(self, found: Outcomes) -> float:
        return float(found.values[self._is_compared].mean())

    def _interval(self, gains: np.ndarray, rows: np.ndarray) -> list[float] | None:
        if not self._has_intervals:
            return None
        return intervals.paired_difference(gains, self._new.groups[rows])

    def _count_compared(self, mask: np.ndarray) -> int:
        """Counts the compared images in a mask over the whole split."""
        return int(mask[self._positions[self._is_compared]].sum())

    def _compared_run(self, model: Contender, found: Outcomes) -> ComparedRun:
        knows_seen = self._held_out.knows_training_of(model)
        scores = metrics.scores(found.totals, model.class_names, knows_seen)
        scores |= {"split": self._split_name, **model.details}
        if self._count_compared(self._held_out.chose(model)):
            scores["chose_model"] = True
        return ComparedRun(
            name=model.name,
            model_dir=model.folder,
            scores=Scores.from_json(scores),
            intervals=scores["intervals"] if self._has_intervals else {},
            intervals_without_seen={},
            sample_f1=self._mean(found) if self.metric == "sample_f1" else None,
        )

    def _class_changes(self) -> list[ClassChange]:
        """Returns the classes from the largest loss to the largest gain.

        Those that only one model has, or that have no images, come last.
        """
        changes = []
        for class_id in np.flatnonzero(self._in_old | self._in_new):
            rows = self._new.targets[:, class_id]
            was_found = self._old.predicted[rows, class_id].astype(float)
            is_found = self._new.predicted[rows, class_id].astype(float)
            has_old = self._in_old[class_id] and rows.any()
            has_new = self._in_new[class_id] and rows.any()
            gains = is_found - was_found
            changes.append(
                ClassChange(
                    class_name=self._source.class_names[class_id],
                    num_examples=len(gains),
                    old_recall=float(was_found.mean()) if has_old else None,
                    new_recall=float(is_found.mean()) if has_new else None,
                    difference=float(gains.mean()) if has_old and has_new else None,
                    interval=self._interval(gains, rows) if has_old and has_new else None,
                )
            )
        return sorted(changes, key=lambda row: np.inf if row.difference is None else row.difference)

    def _nothing_to_compare(self) -> UserError:
        return UserError(
            f"None of the {self._num_read:,} {self._split_name} images can be compared. Each was "
            f"trained on by {self._old_model.name} or {self._new_model.name}, is in a group with "
            "such an image, or is of a class that only one of them has. Give a --data_dir or "
            "--split with new images.",
            code="nothing_to_compare",
        )


def _most_confident(is_candidate: np.ndarray, wrong: Outcomes) -> list[int]:
    rows = np.flatnonzero(is_candidate)
    return rows[np.argsort(-wrong.confidences[rows], kind="stable")][:_MAX_PICTURES].tolist()
