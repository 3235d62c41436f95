"""Embeds a folder's images, and hands the embeddings over as they come.

A backbone reads records. So the images are converted a part at a time, into a temporary folder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hparams import resolve
from hparams.resolve import Choices
from models.weights.siglip_weights import TextTower
from tpu_utils.runtime import Device
from tputrain.api.requests import Convert
from tputrain.data.audit import images as audit_images
from tputrain.data.audit.embeddings import Backbone
from tputrain.data.audit.records import Records
from tputrain.data.convert import pipeline, table
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.plan import Labelled
from tputrain.data.convert.table import Listing
from tputrain.data.convert.target import ShardFolder
from tputrain.data.label import review
from tputrain.data.label.photos import Photos
from tputrain.data.label.session import Session
from training.probe.features import Hooks
from training.probe.linear import Classifier

# Each part costs some seconds to set up. The first is small, so that the first question comes soon.
_FIRST_PART_IMAGES = 256
_PART_IMAGES = 4096
_PART_BYTES = 2**30
# Records need labels, and a data set two classes. No embedding depends on them.
_PLACEHOLDER_CLASSES = Classes(["0", "1"], {})


def fill(session: Session, choices: Choices, device: Device, check: Callable[[], None]) -> None:
    """Gives the session every embedding, and its review. `check` may raise to end the work."""
    photos = session.photos
    if device.kind != "tpu":  # Each batch is handed over at once.
        choices = Choices(user={"runtime.iterations_per_loop": 1, **choices.user})
    num_to_review = int(photos.has_label.sum()) if session.awaits_review else 0
    looks: list[tuple[np.ndarray, audit_images.Images]] = []
    backbone = None
    for part in _parts(photos, num_to_review):
        check()
        with _converted(photos, part, choices) as of_part:
            records = Records.open(resolve.data_config(of_part))
            images = _images_of(records, photos, part)
            if backbone is None:
                backbone = Backbone(records, len(photos), of_part, device)
                if backbone.text_tower:
                    session.start_from(functools.partial(rows_of_names, backbone.text_tower))
            backbone.embed(records, _hooks(session, images, check))
            if part.stop <= num_to_review:
                looks.append((images, audit_images.read(records)))
        if part.stop == num_to_review:
            session.add_review(review.find(photos, looks, session.embeddings, session.multi_label))


def rows_of_names(text_tower: TextTower, names: Sequence[str]) -> Classifier:
    """Returns the zero-shot classifier. As in `train`, a mere number says nothing."""
    kernel, bias = text_tower.classifier(names)
    is_named = np.array([not name.isdecimal() for name in names])
    # The bias is far below 0. A class without it would be every image's guess.
    return Classifier(kernel * is_named, bias)


def _parts(photos: Photos, boundary: int) -> Iterator[range]:
    """Yields runs of images. None has images from both sides of `boundary`."""
    bytes_so_far = np.cumsum(table.to_numpy(photos.plan.table["size"]))
    start = 0
    while start < len(photos):
        end = boundary if start < boundary else len(photos)
        size = _PART_IMAGES if start or boundary else _FIRST_PART_IMAGES
        within_bytes = np.searchsorted(bytes_so_far, bytes_so_far[start] + _PART_BYTES)
        stop = min(end, start + size, int(within_bytes))
        if stop == end - 1:  # A lone image could not have both placeholder classes.
            stop = end
        yield range(start, stop)
        start = stop


@contextlib.contextmanager
def _converted(photos: Photos, part: range, choices: Choices) -> Iterator[Choices]:
    """Yields settings whose data is these images."""
    found = table.with_columns(
        photos.plan.table.take(np.array(part)),
        labels=table.strings(str(image % 2) for image in part),
        split=table.strings(["train"] * len(part)),
        decision=None,
        was=None,
    )
    stores = photos.plan.labelled.stores
    labelled = Labelled(Listing(found, {}, []), _PLACEHOLDER_CLASSES, [], stores)
    planned = dataclasses.replace(photos.plan, labelled=labelled, table=found)
    with tempfile.TemporaryDirectory(prefix="tputrain-shards-") as shards:
        pipeline.write_whole(planned, Convert(), ShardFolder(shards))
        yield dataclasses.replace(choices, user={**choices.user, "data.data_dir": shards})


def _images_of(records: Records, photos: Photos, part: range) -> np.ndarray:
    """Returns each record's image. Conversion has shuffled them."""
    image_by_file = {photos.files[image]: image for image in part}
    rows = audit_images.table_rows(records)
    assert rows is not None
    return np.array([image_by_file[file] for file in table.values(rows["file"])])


def _hooks(session: Session, images: np.ndarray, check: Callable[[], None]) -> Hooks:
    return Hooks(
        after_loop=lambda steps: check(),
        on_host=check,
        on_values=lambda indexes, values: session.add_embeddings(images[indexes], values),
    )
