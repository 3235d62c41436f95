"""How evaluation images may flatter a checkpoint: it was trained on them, or chosen on them."""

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
    """Of the evaluation images, whatever their labels. `images` are their digests, if known."""
    assert source.eval is not None
    if images is None:
        return identity.data_set_id(source, source.eval)
    return identity.short_hash([np.sort(images.values).tobytes()])


def choice_among_several(run: Run, step: int) -> dict | None:
    """The archive's record, if this step won against other checkpoints. A probe has no rival."""
    best = run.archive.best()
    if best is None or best["step"] != step:
        return None
    evaluated = [row["step"] for row in run.read_metrics()["evaluations"]]
    return None if evaluated == [step] else best


class Leakage:
    def __init__(self, run: Run, source: Source) -> None:
        self._run, self._source = run, source
        self._warned_of = {0}

    @functools.cached_property
    def _images(self) -> digests.Digests | None:
        assert self._source.eval is not None
        return digests.of_split(self._source, self._source.eval)

    @functools.cached_property
    def images_id(self) -> str:
        return images_id(self._source, self._images)

    def selection(self, step: int) -> dict[str, bool]:
        """What a checkpoint's scores say if these images chose it from among others."""
        chosen = choice_among_several(self._run, step)
        if chosen is None:
            return {}
        assert self._source.eval is not None
        if "images_id" in chosen:
            is_same = chosen["images_id"] == self.images_id
        else:  # Before format 5, a run recorded only the split's name and size.
            split = self._source.eval
            is_same = (chosen["split"], chosen["num_examples"]) == (split.name, split.num_examples)
        return {"chose_model": True} if is_same else {}

    def marked_split(self, step: int) -> tuple[Split, bool]:
        """The evaluation split with its `seen`, and whether that could be known."""
        split = self._source.eval
        assert split is not None
        past = history.read(self._run.folder).before(step)
        seen = past.has_seen(self._images)
        count = int(past.matches(self._images).sum()) if self._images else 0
        if count not in self._warned_of:
            self._warned_of.add(count)
            errors.warn(
                (
                    "%s of the %s %s images are among those that the run trains or has trained on, "
                    "so their scores flatter it. Evaluate on images that were kept apart."
                )
                % (
                    *(
                        "At least " * (seen is None) + f"{count:,}",
                        f"{split.num_examples:,}",
                        split.name,
                    ),
                ),
                code="evaluated_on_training_images",
            )
        if seen is None or not count:
            return split, seen is not None
        return dataclasses.replace(split, seen=seen.tobytes()), True
