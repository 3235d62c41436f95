"""Opens the images that two models are compared on, and matches their classes to the data's."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hparams import Config, overrides
from hparams.errors import OtherClasses, UserError, abbreviate
from hparams.overrides import Overrides
from input_pipeline import sources
from input_pipeline.source import Source
from tputrain.model_comparison.contenders import Contender
from training import initial
from training.run import inference

# Converts a folder of images for a model's config, and yields the overrides that name the shards.
PrepareData = Callable[[Config], contextlib.AbstractContextManager[Overrides]]


@contextlib.contextmanager
def opened(
    old: Contender, new: Contender, prepare_data: PrepareData
) -> Iterator[tuple[Source, Source]]:
    """Yields the data for each model. By default it is the new one's, which has the latest labels.

    Both have the same images in the same order. Their pixels differ only if the models take other
    bands or another pixel range.
    """
    all_classes = (*new.class_names, *classes_only_in(old, new))
    with contextlib.ExitStack() as stack:

        def open_for(model: Contender) -> Source:
            data = dataclasses.replace(
                new.config.data,
                pixel_range=model.config.data.pixel_range,
                bands=model.config.data.bands,
                multiclass=old.config.data.multiclass or new.config.data.multiclass,
            )
            config = dataclasses.replace(new.config, data=data)
            to_shards = stack.enter_context(prepare_data(_with_classes(config, all_classes)))
            config = overrides.apply(config, to_shards)
            source = _open_with_any_classes(config)
            if _should_use_test_split(config, source, [old, new]):
                return _open_with_any_classes(overrides.apply(config, {"eval.split": "test"}))
            return source

        for_new = open_for(new)
        _check_classes(for_new, old, new)
        yield (for_new if _pixel_settings(old) == _pixel_settings(new) else open_for(old)), for_new


def class_ids(names: Sequence[str], other_names: Sequence[str]) -> np.ndarray:
    """Returns the id that each of `names` has among `other_names`, or -1 if it has none."""
    matches = initial.match_class_names(names, other_names)
    return np.array([matches.get(index, -1) for index in range(len(names))])


def classes_only_in(model: Contender, other: Contender) -> list[str]:
    ids = class_ids(model.class_names, other.class_names)
    return [name for name, other_id in zip(model.class_names, ids, strict=True) if other_id < 0]


def _pixel_settings(model: Contender) -> tuple:
    return model.config.data.pixel_range, model.config.data.bands


def _with_classes(config: Config, names: tuple[str, ...] | None) -> Config:
    count = len(names) if names else None
    return overrides.apply(config, {"data.class_names": names, "data.num_classes": count})


def _open_with_any_classes(config: Config) -> Source:
    """The model's names are tried first, since data with numbered classes needs them."""
    try:
        return inference.open_for_scoring(config, download=False)
    except OtherClasses:
        return inference.open_for_scoring(_with_classes(config, None), download=False)


def _should_use_test_split(config: Config, source: Source, models: Sequence[Contender]) -> bool:
    """Validation images favour the checkpoint that they chose. Test images have chosen nothing."""
    if config.eval.split or source.manifest is None or "test" not in source.manifest.splits:
        return False
    return any(model.chosen_on_split or model.was_chosen_on(source) for model in models)


def _check_classes(source: Source, old: Contender, new: Contender) -> None:
    assert source.eval is not None
    if len(classes_only_in(new, old)) == len(new.class_names):
        raise UserError(
            f"{old.name} ({abbreviate(list(old.class_names))}) and {new.name} "
            f"({abbreviate(list(new.class_names))}) share no class, so they cannot be compared. "
            "Classes are matched by name. `tputrain eval` scores each model alone.",
            code="no_shared_classes",
        )
    in_old = class_ids(source.class_names, old.class_names) >= 0
    in_new = class_ids(source.class_names, new.class_names) >= 0
    is_unknown = ~in_old & ~in_new
    if is_unknown.any():
        is_unknown &= np.array(sources.class_counts(source, source.eval)) > 0
    if is_unknown.any():
        names = [source.class_names[class_id] for class_id in np.flatnonzero(is_unknown)]
        raise UserError(
            f"{source.folder} has images of {abbreviate(names)}, which is a class of neither "
            "model. Classes are matched by name. Give a --data_dir with the models' classes.",
            code="unknown_class",
        )
