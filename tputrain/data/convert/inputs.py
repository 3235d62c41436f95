"""Tells what kind of input the user gave, and lists its examples."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import posixpath
from collections.abc import Iterator

from hparams.errors import UserError, abbreviate, printable
from tpu_utils import storage
from tputrain.data import files, images
from tputrain.data.convert import archives, cifar, folders, idx, label_file, npz
from tputrain.data.convert.listing import Listing, Skipped

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def opened(
    input_path: str,
    labels: str | None,
    class_names: list[str] | None,
    coarse_labels: bool,
    encoding: str | None,
) -> Iterator[Listing]:
    """The listing's files can be read until the block ends."""
    path = storage.absolute(input_path)
    if path.startswith("s3://"):
        raise UserError(f"--input must be local or on gs://. Download {input_path} first.")
    if not storage.exists(path):
        raise UserError(f"There is no file or folder {input_path}. Check --input.")
    with contextlib.ExitStack() as stack:
        skipped: list[Skipped] = []
        if storage.is_folder(path):
            found = files.walk(path)
        elif path.lower().endswith(".npz"):
            found = [files.at(path)]
        else:
            found, skipped = stack.enter_context(archives.unpacked(files.at(path), encoding))
        listing = _from_arrays(found, input_path, labels, coarse_labels, encoding)
        if not listing:
            pictures = images_among(found, input_path)
            if labels:
                listing = label_file.read(labels, pictures, class_names or (), encoding)
            else:
                listing = folders.read(pictures, input_path, encoding)
        yield dataclasses.replace(listing, skipped=skipped + listing.skipped)


def _from_arrays(
    found: list[files.File],
    input_path: str,
    labels: str | None,
    coarse_labels: bool,
    encoding: str | None,
) -> Listing | None:
    listing = cifar.read(found, coarse_labels, encoding)
    if coarse_labels and not listing:
        raise UserError(f"--coarse_labels is for CIFAR-100, which {input_path} is not. Drop it.")
    listing = listing or idx.read(found) or npz.read(found, encoding)
    if listing and labels:
        raise UserError(f"{input_path} has its own labels. Drop --labels.")
    return listing


def images_among(found: list[files.File], input_path: str) -> list[files.File]:
    kept = []
    others: collections.Counter[str] = collections.Counter()
    for file in found:
        if images.is_image(file):
            kept.append(file)
        else:
            others[printable(posixpath.splitext(file.name)[1]) or "without extension"] += 1
    kinds = abbreviate([f"{count:,} {kind}" for kind, count in others.most_common()])
    if not kept:
        raise UserError(
            f"{input_path} holds no images{f', only other files ({kinds})' if kinds else ''}. "
            "--input takes a folder or an archive with a folder of images for each class."
        )
    if kinds:
        _log.info("Leaving out the files that are not images: %s.", kinds)
    return kept
