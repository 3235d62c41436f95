"""One pass over the images, and all the checks on what it keeps of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import PIL.Image

from tpu_utils import progress
from tputrain.data import near_duplicates, neighbours
from tputrain.data.audit import flaws
from tputrain.data.audit.labels import Verdict, judge
from tputrain.data.audit.records import Image, Records


@dataclass(frozen=True)
class Findings:
    """An image is its place in the records."""

    files: list[str]
    labels: list[list[int]]
    twins: list[list[int]]  # Sets of near-duplicates. Those that leak come first.
    is_leaked: np.ndarray  # Whether an image is outside training, and has a near-duplicate inside.
    flawed: dict[str, dict[int, float]]  # By kind that was checked: image to measure, worst first.
    verdict: Verdict


def find(records: Records, embed: Callable[[], np.ndarray] | None) -> Findings:
    count = records.pooled.num_examples
    images = progress.bar("Looking", count, "image", iterable=records.images(), delay=2)
    kept = zip(*map(_kept, images, range(count)), strict=True)
    files, classes, stated_groups, digests, thumbnails, qualities = kept
    embeddings = embed() if embed else None
    flawed = flaws.spoilt(np.array(qualities))
    alike = [near_duplicates.thumbnail_links(np.array(thumbnails)).pairs]
    if embeddings is not None:
        near = neighbours.nearest(embeddings)
        alike.append(near_duplicates.links(near, near_duplicates.BY_EMBEDDING).pairs)
    # Blank images have no pattern to compare, so only equal ones are near-duplicates.
    linked = [pairs[~np.isin(pairs, list(flawed["blank"])).any(1)] for pairs in alike]
    linked.append(near_duplicates.equal_pairs(np.array(digests)))
    group_of = near_duplicates.groups(count, linked)

    if embeddings is not None and count >= flaws.FEWEST_FOR_OUTLIERS:
        spoilt = set().union(*flawed.values())
        flawed["outliers"] = {
            i: x for i, x in flaws.outliers(near, group_of).items() if i not in spoilt
        }
    verdict = Verdict([], None)
    if embeddings is not None:
        hot = np.zeros((count, records.source.num_classes), bool)
        for row, ids in zip(hot, classes, strict=True):
            row[ids] = True
        stated = near_duplicates.equal_pairs(np.array(stated_groups))
        together = near_duplicates.groups(count, [*linked, stated])
        verdict = judge(embeddings, hot, together, records.is_multi_label)

    in_train = (records.split_of == 0) & records.has_train
    is_leaked = ~in_train & np.isin(group_of, group_of[in_train])
    sets = near_duplicates.members(group_of)
    sets.sort(key=lambda each: (-is_leaked[each].sum(), -len(each)))
    return Findings(list(files), list(classes), sets, is_leaked, flawed, verdict)


def _kept(image: Image, place: int) -> tuple:
    pixels, group = image.pixels, hash(image.group or place)
    digest = hash((pixels.shape, pixels.tobytes()))
    thumbnail = np.frombuffer(near_duplicates.thumbnail(PIL.Image.fromarray(pixels)), np.uint8)
    return image.file, image.labels, group, digest, thumbnail, flaws.quality(pixels)
