"""Detects scores that are too optimistic: the images were used for training or selection."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from hparams import errors
from input_pipeline.source import Source, Split
from input_pipeline.sources import digests, identity
from training.run import history
from training.run.folder import Run


def images_id(source: Source, images: digests.Digests | None) -> str:
    """Hashes the evaluation images. If their digests, `images`, are known, labels are ignored.

    The id is a hash of their files, and after a `+` one of their pixels, if those are known.
    Compare two ids with `are_same_images`.
    """
    assert source.eval is not None
    if images is None:
        return identity.data_set_id(source, source.eval)
    known = [images.values]
    if images.pixels is not None:
        known.append(images.pixels)
    # Stored ids were computed from little-endian bytes.
    contents = [np.sort(values).astype("<u8").tobytes() for values in known]
    return "+".join(identity.short_hash([content]) for content in contents)


def are_same_images(one_id: str, other_id: str) -> bool:
    """Whether two results of `images_id` have the same files or the same pixels."""
    return not set(one_id.split("+")).isdisjoint(other_id.split("+"))


def best_if_selected(run: Run, step: int) -> dict | None:
    """Returns the archived scores of `step`, if it was selected as the best of several checkpoints.

    A run that was evaluated only once, such as a probe, has selected nothing.
    """
    best = run.archive.best()
    if best is None or best["step"] != step:
        return None
    evaluated_steps = [row["step"] for row in run.read_metrics()["evaluations"]]
    return None if evaluated_steps == [step] else best


class Leakage:
    """Compares the images of `source.eval` with those that a run was trained or selected on."""

    def __init__(self, run: Run, source: Source) -> None:
        self._run = run
        self._source = source
        self._reported_counts: set[int] = set()

    @property
    def _split(self) -> Split:
        assert self._source.eval is not None
        return self._source.eval

    @functools.cached_property
    def _digests(self) -> digests.Digests | None:
        return digests.of_split(self._source, self._split)

    @functools.cached_property
    def images_id(self) -> str:
        return images_id(self._source, self._digests)

    def selection(self, step: int) -> dict[str, bool]:
        """Returns {"chose_model": True} if the best checkpoint was selected on these images."""
        best = best_if_selected(self._run, step)
        if best is None:
            return {}
        if best["images_id"] is None:  # The split's name and size are then the best evidence.
            is_same_split = (
                best["split"] == self._split.name
                and best["num_examples"] == self._split.num_examples
            )
        else:
            is_same_split = are_same_images(best["images_id"], self.images_id)
        return {"chose_model": True} if is_same_split else {}

    def marked_split(self, step: int) -> tuple[Split, bool]:
        """Flags the examples that the checkpoint of `step` was trained on, and warns of any.

        Returns the evaluation split with its `seen` set, and whether that could be determined.
        """
        trained_on = history.read(self._run.folder).before(step)
        self._warn_once(trained_on)
        seen = trained_on.has_seen(self._digests)
        if seen is None:
            return self._split, False
        if not seen.any():
            return self._split, True
        return dataclasses.replace(self._split, seen=seen.tobytes()), True

    def warn_if_trained_on(self, step: int) -> None:
        """Warns if the training data up to `step` includes any of the evaluation images."""
        self._warn_once(history.read(self._run.folder).before(step))

    def _warn_once(self, trained_on: history.History) -> None:
        if not self._digests:
            return
        num_seen = int(trained_on.matches(self._digests).sum())
        if num_seen == 0 or num_seen in self._reported_counts:
            return
        self._reported_counts.add(num_seen)
        how_many = f"{num_seen:,}"
        if trained_on.has_seen(self._digests) is None:
            how_many = f"At least {how_many}"
        errors.warn(
            f"{how_many} of the {self._split.num_examples:,} {self._split.name} images are also in "
            "the run's current or earlier training data, so the scores are too optimistic. "
            "Give a --data_dir or --split with images that the run was not trained on.",
            code="evaluated_on_training_images",
        )
