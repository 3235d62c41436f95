"""Runs every check on the images."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tputrain.data import near_duplicates, neighbours
from tputrain.data.audit import flaws, labels
from tputrain.data.audit.images import Images
from tputrain.data.audit.labels import LabelCheck


@dataclass(frozen=True)
class Findings:
    """An image is its index in the records. The lists leave out the excluded ones."""

    duplicate_sets: list[list[int]]  # Those that leak come first.
    leaks_by_set: list[int]  # Each set's evaluation images, if it has a training image too.
    num_leaked: int  # Excluded images count here, since they leak until they are removed.
    flawed: dict[str, dict[int, float]]  # For each flaw that was checked: measures, worst first.
    label_check: LabelCheck


def find(
    images: Images, embeddings: np.ndarray | None, num_classes: int, multi_label: bool
) -> Findings:
    flawed = flaws.low_quality(images.qualities)
    nearest = None if embeddings is None else neighbours.nearest(embeddings)
    pairs = _duplicate_pairs(images, nearest, blank=list(flawed["blank"]))
    set_of = near_duplicates.groups(len(images), pairs)

    if nearest is not None and len(images) >= flaws.MIN_IMAGES_FOR_OUTLIERS:
        low_quality = set().union(*flawed.values())
        flawed["outliers"] = _without(flaws.outliers(nearest, set_of), low_quality)
    excluded = set(np.flatnonzero(images.is_excluded).tolist())
    # Whoever decided an image's label has seen the image, and kept it.
    seen = excluded | set(np.flatnonzero(images.is_decided).tolist())
    flawed = {flaw: _without(measures, seen) for flaw, measures in flawed.items()}

    label_check = LabelCheck([], None)
    if embeddings is not None:
        label_check = _check_labels(images, embeddings, pairs, num_classes, multi_label)

    is_train = images.is_train

    def count_leaks(members: list[int]) -> int:
        return int((~is_train[members]).sum()) if is_train[members].any() else 0

    all_sets = near_duplicates.members(set_of)
    remaining = [[image for image in members if image not in excluded] for members in all_sets]
    sets = [members for members in remaining if len(members) > 1]
    sets.sort(key=lambda members: (-count_leaks(members), -len(members)))
    return Findings(
        duplicate_sets=sets,
        leaks_by_set=[count_leaks(members) for members in sets],
        num_leaked=sum(count_leaks(members) for members in all_sets),
        flawed=flawed,
        label_check=label_check,
    )


def _duplicate_pairs(
    images: Images, nearest: neighbours.Neighbours | None, blank: list[int]
) -> list[np.ndarray]:
    similar = [near_duplicates.thumbnail_links(images.thumbnails).pairs]
    if nearest is not None:
        similar.append(near_duplicates.links(nearest, near_duplicates.BY_EMBEDDING).pairs)
    # Blank images have no pattern to compare, so only equal ones are near-duplicates.
    similar = [pairs[~np.isin(pairs, blank).any(axis=1)] for pairs in similar]
    return [*similar, near_duplicates.equal_pairs(images.pixel_keys)]


def _check_labels(
    images: Images,
    embeddings: np.ndarray,
    duplicate_pairs: list[np.ndarray],
    num_classes: int,
    multi_label: bool,
) -> LabelCheck:
    group_pairs = near_duplicates.equal_pairs(images.group_keys)
    groups = near_duplicates.groups(len(images), [*duplicate_pairs, group_pairs])
    targets = np.zeros((len(images), num_classes), bool)
    for image, class_ids in enumerate(images.labels):
        targets[image, class_ids] = True

    kept = np.flatnonzero(~images.is_excluded)
    # A review may give an image several labels, or none, in data that had one to each.
    multi_label = multi_label or bool((targets[kept].sum(axis=1) != 1).any())
    suspects, accuracy = labels.check(
        embeddings[kept], targets[kept], groups[kept], images.is_decided[kept], multi_label
    )
    suspects = [suspect._replace(image=int(kept[suspect.image])) for suspect in suspects]
    return LabelCheck(suspects, accuracy)


def _without(measures: dict[int, float], unwanted: set[int]) -> dict[int, float]:
    return {image: measure for image, measure in measures.items() if image not in unwanted}
