"""Turns `audit`'s findings about the labelled images into things for a person to look at."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tputrain.data.audit import findings
from tputrain.data.audit.images import Images
from tputrain.data.label.photos import Photos
from tputrain.data.label.session import Card

_MAX_SIDE_BY_SIDE = 6  # A larger set of near-duplicates is shown in parts.


def find(
    photos: Photos,
    looks: Sequence[tuple[np.ndarray, Images]],
    embeddings: np.ndarray,
    multi_label: bool,
) -> list[Card]:
    """Returns the suspect labels, worst first, then the near-duplicates, then the poor images.

    `looks` has the labelled images in parts: their numbers, and what an audit read of them.
    """
    images = _joined(photos, looks)
    names = photos.class_names
    found = findings.find(images, embeddings[: len(images)], len(names), multi_label)

    listed = []
    for suspect in found.label_check.suspects:
        suggested = tuple(sorted(names[class_id] for class_id in suspect.suggested))
        listed.append(Card("suspect", [suspect.image], suggested))
    for members in found.duplicate_sets:
        num_parts = -(-len(members) // _MAX_SIDE_BY_SIDE)
        listed += [Card("duplicates", x.tolist()) for x in np.array_split(members, num_parts)]
    for flaw, measures in found.flawed.items():
        listed += [Card(flaw.removesuffix("s"), [image]) for image in measures]
    return listed


def _joined(photos: Photos, looks: Sequence[tuple[np.ndarray, Images]]) -> Images:
    order = np.argsort(np.concatenate([numbers for numbers, _ in looks]))
    count = len(order)
    class_ids = {name: class_id for class_id, name in enumerate(photos.class_names)}
    return Images(
        files=photos.files[:count],
        pixel_digests=photos.digests[:count],
        labels=[[class_ids[name] for name in labels or ()] for labels in photos.labels[:count]],
        is_decided=photos.is_decided[:count],
        is_train=photos.splits[:count] == "train",
        is_excluded=np.zeros(count, bool),
        group_keys=photos.groups[:count],
        pixel_keys=np.concatenate([part.pixel_keys for _, part in looks])[order],
        thumbnails=np.concatenate([part.thumbnails for _, part in looks])[order],
        qualities=np.concatenate([part.qualities for _, part in looks])[order],
    )
